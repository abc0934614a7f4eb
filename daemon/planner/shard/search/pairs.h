/* The solver chooses between two savings for each block. This finds which two to offer it. */
#pragma once

#include "daemon/planner/shard/space/model.h"

typedef struct sp_saving_pair {
    sp_saving fast, lean;
} sp_saving_pair;

/* Given layouts, brought within a limit by the savings of one pair. */
typedef struct sp_fitting {
    bool fits;
    sp_saving_pair pair;
    double ticks; /* about */
} sp_fitting;

static inline bool sp_same_pair(sp_saving_pair a, sp_saving_pair b)
{
    return a.fast == b.fast && a.lean == b.lean;
}

/* The fastest and the leanest that the request allows. */
sp_saving_pair sp_widest_pair(const sp_space *space);
/* For a search without a limit. Its two are one, unless blocks must be offloaded: rerunning what
 * is cheap may then take less time than copying it. */
sp_saving_pair sp_fastest_pair(const sp_space *space);
bool sp_has_several_pairs(const sp_space *space);
/* NULL if every block keeps all. */
const sp_block_cases *sp_cases_of_pair(const sp_space *space, sp_saving_pair pair);
/* Two sets that hold every allowed saving, for a bound that comes near `chosen`. */
const sp_block_cases *sp_cases_for_bound(const sp_space *space, const sp_saving *chosen);

sp_fitting sp_fit_savings(const sp_model *model, const int *choice, int64_t limit);
/* Its first blocks are lean, and as few as fit. */
sp_decisions sp_fitted_decisions(const sp_model *model, const int *choice, sp_saving_pair pair,
                                 int64_t limit);
/* A pair under which other layouts may win, or else `pair`, whose answer `savings` is. */
sp_saving_pair sp_neighbouring_pair(const sp_space *space, sp_saving_pair pair,
                                    const sp_saving *savings);

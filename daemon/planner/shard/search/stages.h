/* The questions that a search puts to the solver. Their times and peaks are the solver's own. */
#pragma once

#include "daemon/planner/shard/search/pairs.h"
#include "daemon/planner/shard/shard.h"

typedef SP_LIST(sp_decisions) sp_decisions_list;

typedef struct sp_plan_search {
    sp_arena *arena;
    const sp_shard_request *request;
    const sp_plan_settings *settings;
    const sp_model *model;
    const sp_model *device_model; /* the first, in which the host has no share */
    sp_solver_memo *memo;
    sp_decisions_list starts;
    int starts_without_limit; /* the first so many do not depend on the memory limit */
    bool is_side_search;      /* a plan is at hand, so it is not worth the general solver */
    int64_t most_work;        /* for one solve; 0: what its purpose deserves */
    int64_t reported_bound;
    bool cut_short;
} sp_plan_search;

typedef struct sp_outcome {
    /* If nothing fits, the decisions are those with the smallest peak found. */
    bool exists, fits;
    sp_decisions decisions;
    int64_t ticks, bound;
    bool is_limited; /* its search minded a memory limit */
    /* If its two differ, `bound` holds only for plans with these savings. */
    sp_saving_pair pair;
} sp_outcome;

sp_plan_search sp_search_begin(const sp_model *model, const sp_shard_request *request);
/* Whether the graph is so small that no gap is left. */
bool sp_is_exact(const sp_plan_search *s);
/* Enough for a problem that is not hard. A baseline's has few options. */
int64_t sp_brief_work(const sp_plan_search *s, bool has_all_options);
double sp_gap_of(sp_outcome outcome);
/* Whether its gap is within what a search aims for. */
bool sp_is_close(sp_outcome outcome);
bool sp_is_allowed(const sp_plan_search *s, const bool *const *allowed, sp_decisions decisions);
int64_t sp_counted_peak(const sp_model *model, sp_decisions decisions);

/* The fastest of a family, whatever the pins and the memory limit. */
bool sp_solve_baseline(sp_plan_search *s, sp_family family, sp_outcome *found, sp_error *error);
/* `model` is the search's, or differs from it in its holds or its overlap. */
bool sp_solve_plan(sp_plan_search *s, const sp_model *model, const bool *const *allowed,
                   int64_t limit, sp_outcome *found, sp_error *error);
/* `looser` is the answer under a higher limit, or none. */
bool sp_solve_within(sp_plan_search *s, const bool *const *allowed, int64_t limit,
                     sp_outcome looser, sp_outcome *best, sp_error *error);
/* Every block saves as little as the request allows. */
bool sp_solve_by_layouts_alone(sp_plan_search *s, const bool *const *allowed, int64_t limit,
                               sp_outcome *found, sp_error *error);
/* The smallest peak. It does not depend on the limit. */
bool sp_solve_leanest(sp_plan_search *s, const sp_model *model, const bool *const *allowed,
                      sp_outcome *found, sp_error *error);
bool sp_solve_random(sp_plan_search *s, const bool *const *allowed, sp_outcome *best,
                     sp_error *error);
/* With the layouts of a plan for other sizes. */
bool sp_solve_as_earlier(sp_plan_search *s, const sp_plan *earlier, sp_outcome *best,
                         sp_error *error);
/* Nothing that the solver counts as within `limit` is simulated in fewer seconds. */
bool sp_bound_simulated_time(sp_plan_search *s, const bool *const *allowed, int64_t limit,
                             sp_decisions chosen, double *bound, sp_error *error);

/* Two layouts together cut a tensor into cells: boxes in which every element has the same holders
 * and is wanted by the same ranks. */
#pragma once

#include "daemon/planner/layout/indices.h"

enum { SP_NO_RANK = -1 };

/* A cell's place among those of one rank. It is exact for even splits and near for others, and it
 * does not depend on whose cells are being listed. */
typedef struct sp_cell_place {
    int lowest_rank;
    uint64_t number, count;
} sp_cell_place;

typedef struct sp_cell {
    sp_cell_place held, wanted;
    bool is_held, is_wanted; /* by the filter's ranks; both true without a filter */
    int64_t size[SP_MAX_RANK], offset[SP_MAX_RANK];
    int64_t held_at[SP_MAX_RANK], wanted_at[SP_MAX_RANK]; /* in the local tensors */
} sp_cell;

/* The cells that one rank holds or another wants. Either may be SP_NO_RANK. */
typedef struct sp_cell_filter {
    int holder, wanter;
} sp_cell_filter;

typedef bool sp_cell_visitor(void *context, const sp_cell *cell);

/* Visits cells in row-major order, in time that grows with their number alone. `filter` may be
 * NULL. False if the visitor says so, or if there are more than `most`. */
bool sp_visit_cells(sp_arena *arena, const sp_distribution *from, const sp_distribution *to,
                    const sp_cell_filter *filter, int64_t most, sp_cell_visitor *visit,
                    void *context);

/* Follows one piece of one step through its neighbours, to find the steps that can run in a loop
 * over it. The others move before or after that loop. */
#pragma once

#include "daemon/planner/program/cut.h"
#include "daemon/planner/program/memory.h"

typedef enum sp_region_place { SP_UNPLACED, SP_BEFORE, SP_INSIDE, SP_AFTER } sp_region_place;

typedef struct sp_region_step {
    int stamp; /* the rest holds only if this is the region's */
    sp_region_place place;
    sp_factor_piece piece;
    bool feeds_loop;
} sp_region_step;

/* One serves for many seeds in turn, so that each costs only the steps that it reaches. */
typedef struct sp_region {
    const sp_program *program;
    const sp_usage *usage;
    sp_region_step *steps;
    int stamp;
    /* Of the latest seed. */
    int64_t extent;
    int first, last; /* the outermost steps inside; every step between them has a place */
    int inside_count;
    /* Not 0: the region ended where it spans two factors, and this is its part in the first. */
    int64_t major;
} sp_region;

sp_region sp_region_create(sp_arena *arena, const sp_program *program, const sp_usage *usage);
/* Places the steps from `low` to `high`. The seed's piece must be sliceable. */
void sp_region_follow(sp_region *region, sp_seed seed, int low, int high);
/* The memory that is held while the region's loop runs, besides the loop's own. */
int64_t sp_region_held_bytes(const sp_region *region, sp_arena *scratch);
/* The region's loop as a step of its program, with one chunk for the whole extent. */
sp_instruction sp_region_make_loop(const sp_region *region, sp_arena *arena);

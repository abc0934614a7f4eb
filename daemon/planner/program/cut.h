/* Carries a cut through one step: from a tensor's dimension to a piece of a factor, and back. */
#pragma once

#include "daemon/planner/program/program.h"

/* Where a region starts from. */
typedef struct sp_seed {
    int step;
    sp_factor_piece piece;
    int64_t extent;
} sp_seed;

static inline bool sp_dim_cut_equal(sp_dim_cut a, sp_dim_cut b)
{
    return a.dim == b.dim && a.outer == b.outer && a.inner == b.inner;
}

/* The piece that `cut`, of `extent`, is in a tensor that the step binds as `bound`.
 * False if there is none. When that is because the cut spans several factors, `*major` becomes the
 * extent of the cut's part that lies in the first of them. */
bool sp_piece_of_cut(const sp_instruction *step, const sp_rule_tensor *bound, sp_dim_cut cut,
                     int64_t extent, sp_factor_piece *piece, int64_t *major);
/* The other way. The cut's dim is -1 if the tensor lacks the factor. False if no cut of one
 * dimension matches the piece. */
bool sp_cut_of_piece(const sp_instruction *step, const sp_rule_tensor *bound,
                     const sp_local_tensor *tensor, sp_factor_piece piece, sp_dim_cut *cut);
/* That cut's dim and outer, if there is such a cut. */
sp_dim_cut sp_start_of_piece(const sp_instruction *step, const sp_rule_tensor *bound,
                             sp_factor_piece piece);
/* Whether the step can run on slices of the piece, with its results joined or reduced. */
bool sp_piece_is_sliceable(const sp_program *program, const sp_instruction *step,
                           sp_factor_piece piece);

/* These write at most `room` sliceable seeds, and return how many. One for each of a step's
 * factors; and the two parts of a seed whose first has the extent `major`, if that is not 0. */
int sp_seeds_of_step(const sp_program *program, int step, sp_seed *seeds, int room);
int sp_seeds_of_parts(const sp_program *program, sp_seed whole, int64_t major, sp_seed *seeds,
                      int room);

/* The layouts that chunks must agree on: of tensors that cross a cut, and of tied ones. They are
 * fixed before any cut is, so that every chunk can be planned by itself. */
#pragma once

#include "daemon/planner/pipeline/chunk_planner.h"

/* `sample` is a plan of the model's sample on the stage mesh, or NULL if none fits. */
bool sp_fix_boundaries(sp_chunk_planner *planner, const sp_plan *sample, sp_error *error);

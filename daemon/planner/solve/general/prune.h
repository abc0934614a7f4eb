/* Rules options out. `alive` holds a flag per option. */
#pragma once

#include "daemon/planner/solve/model.h"

/* Drops the options that no feasible choice among the living uses: those without an allowed partner
 * on some edge, and those that cannot fit. False when there is no feasible choice at all. */
bool sp_prune_infeasible(sp_arena *scratch, const sp_solver_model *model, bool *alive,
                         sp_meter *meter);

/* Drops the options that another one can always replace at no more cost and memory. */
void sp_prune_dominated(const sp_solver_model *model, bool *alive, sp_meter *meter);

/* Whether the node at the far end of `arc` has one best answer to each living option of this end,
 * whatever its other neighbours do. If so, `answers` holds it; -1 where no answer is allowed. */
bool sp_find_answers(const sp_solver_model *model, const bool *alive, const sp_arc *arc,
                     int *answers, sp_meter *meter);

/* Layouts through one op, for callers who hold its operands in given layouts. */
#pragma once

#include "daemon/planner/layout/layout.h"
#include "daemon/planner/ops/rule.h"

typedef struct sp_propagated {
    /* The op cannot run on the given layouts; `operands` are the nearest on which it can. */
    bool needs_redistribution;
    bool sync; /* there are collectives inside the op */
    const sp_layout *operands, *outputs;
    /* Whether or not a gradient flows: where operands' gradients leave and outputs' arrive. */
    const sp_layout *operand_gradients, *output_gradients;
} sp_propagated;

/* `given` has a normalised layout for each operand of the rule. `outputs` is an array. */
sp_propagated sp_propagate(sp_arena *arena, const sp_mesh *mesh, const sp_rule *rule,
                           const sp_meta *const *operands, const sp_meta *outputs,
                           const sp_layout *given);

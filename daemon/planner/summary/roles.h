/* What each mesh axis does in a plan, going by the flops of its products with weights. */
#pragma once

#include "daemon/planner/program/plan.h"

typedef enum sp_axis_role {
    SP_ROLE_NONE, /* its ranks repeat the work */
    SP_ROLE_DATA,
    SP_ROLE_CONTEXT,
    SP_ROLE_TENSOR,
    SP_ROLE_EXPERT,
    SP_ROLE_PIPELINE,
    SP_ROLE_END
} sp_axis_role;

typedef struct sp_axis_roles {
    sp_mesh mesh;
    /* Each axis of several devices has one main role. Experts may have another's axes as well. */
    sp_axis_set main[SP_ROLE_END];
    sp_axis_set minor[SP_ROLE_END]; /* for a tenth of the flops or more */
    sp_axis_set sharding;           /* data and context axes that split most stored parameters */
    bool is_sequence_parallel;
} sp_axis_roles;

/* `plans` are the only one, or a pipeline's chunks. `mesh` and `rows` are the whole model's. */
sp_axis_roles sp_find_axis_roles(sp_arena *arena, const sp_plan *const *plans, int count,
                                 const sp_mesh *mesh, int64_t rows);

static inline int sp_role_degree(const sp_axis_roles *roles, sp_axis_role role)
{
    return sp_mesh_group_size(&roles->mesh, roles->main[role]);
}

/* "dp", "dp+ep", or "" */
const char *sp_axis_role_text(sp_arena *arena, const sp_axis_roles *roles, int axis);

/* Autocast does not reach the experts of transformers' models, which loop over float32 weights
 * and read their groups' ends on the host. With bfloat16 weights they make one grouped product. */
#pragma once

#include "daemon/planner/graph/build_calls.h"

/* That loop or the kernel, of rows, matrices and the groups' ends. */
bool sp_is_grouped_product(const sp_node *node);
/* Makes such a loop a product in bfloat16, as autocast does a linear layer's. Graph version 1 casts
 * the result back. Leaves other calls alone. */
bool sp_build_fuse_experts(sp_graph_builder *builder, sp_draft_call *call);

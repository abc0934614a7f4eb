/* Autocast does not reach the experts of transformers' models, which loop over float32 weights
 * and read their groups' ends on the host. With bfloat16 weights they make one grouped product. */
#pragma once

#include "daemon/planner/graph/build_calls.h"

/* Makes such a loop a product in bfloat16, whose result is cast back. Leaves other calls alone. */
bool sp_build_fuse_experts(sp_graph_builder *builder, sp_draft_call *call);

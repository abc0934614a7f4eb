/* Brings attention to the form that its best kernel wants: without a dense mask, and without
 * repeated keys. See docs/attention.md. */
#pragma once

#include "daemon/planner/graph/build_calls.h"

/* Leaves any other call as it is. It comes before autocast's casts. */
bool sp_build_simplify_attention(sp_graph_builder *builder, sp_draft_call *call);

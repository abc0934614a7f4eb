/* Recognises a mixture's experts by their structure, and makes them one op (ops/routed.h):
 *
 *     order = argsort(ids.flatten())
 *     rows = body(tokens[order // choices])
 *     (unsort(rows, order).view(-1, choices, columns) * weights.unsqueeze(-1)).sum(1) */
#pragma once

#include "daemon/planner/graph/build_calls.h"

/* Makes such a sum a cast of the op's result. Leaves other calls alone. */
bool sp_build_route_experts(sp_graph_builder *builder, sp_draft_call *call);
/* Fails if the options need such an op, and there is none. */
bool sp_build_check_experts(sp_graph_builder *builder);

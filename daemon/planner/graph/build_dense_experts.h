/* Recognises experts that are written as if each saw every token, as Llama 4's are:
 *
 *     scores = sigmoid(full(-inf).scatter(1, ids, best))          one choice for each token
 *     rows = tokens.repeat(experts, 1) * scores.T.reshape(-1, 1)
 *     gate, up = bmm(rows.view(experts, -1, columns), first).chunk(2, -1)
 *     bmm(up * silu(gate), second).sum(0)
 *
 * An expert that was not chosen gets a row of zeros, gives zeros, and learns nothing from it. So
 * this is the op of ops/routed.h on tokens * sigmoid(best), with weights of 1. */
#pragma once

#include "daemon/planner/graph/build_calls.h"

/* Makes such a sum a cast of the op's result. Leaves other calls alone. */
bool sp_build_route_dense_experts(sp_graph_builder *builder, sp_draft_call *call);

/* Recognises a mixture's experts by their structure, and makes them one op (ops/routed.h):
 *
 *     order = argsort(ids.flatten())
 *     rows = body(tokens[order // choices])
 *     (unsort(rows, order).view(-1, choices, columns) * weights.unsqueeze(-1)).sum(1) */
#pragma once

#include "daemon/planner/graph/build_calls.h"
#include "daemon/planner/graph/expert_steps.h"

/* Makes such a sum a cast of the op's result. Leaves other calls alone. */
bool sp_build_route_experts(sp_graph_builder *builder, sp_draft_call *call);
/* Fails if the options need such an op, and there is none. */
bool sp_build_check_experts(sp_graph_builder *builder);

/* For other ways to write experts. */

/* The earliest value with the same elements in the same order and the same gradient. */
int sp_before_reshapes(const sp_graph_builder *builder, int value);
/* Whether the call is a plain sum over that one of its operand's three dimensions. */
bool sp_sums_over(sp_graph_builder *builder, const sp_draft_call *call, int dim);
/* Marks the nodes between `value` and `operands`, to be dropped if nothing reads them. */
void sp_build_bypass(sp_graph_builder *builder, int value, const int *operands, int count);
/* Adds the op for `steps`, which `text` spells, and makes the sum a cast of its result. */
bool sp_build_replace_sum(sp_graph_builder *builder, sp_draft_call *call, sp_expert_steps *steps,
                          const char *text, int ids, int weights);

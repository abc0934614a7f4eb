/* Attention whose keys and values are split along the sequence, as its queries are. The ranks that
 * share a sequence bring them together inside the op, in one of three ways (docs/attention.md). */
#pragma once

#include "daemon/planner/ops/sequence.h"
#include "daemon/planner/shard/strategy/strategy.h"

/* To the node's strategies that split the queries, adds those that split the keys too. If
 * `breadth` asks for one way, only that is kept, unless there is none of it. */
void sp_list_split_attention(sp_pair_table *table, const sp_op_site *site, sp_breadth breadth,
                             bool is_pinned, sp_strategy_list *list);
/* Whether the strategy is what a request for this way means. */
bool sp_attends_by(const sp_rule *rule, const sp_strategy *strategy, sp_attention_way way);

/* Why the call cannot run this way on query, key and value in these layouts, or NULL. */
const char *sp_split_attention_fault(const sp_op_site *site, const sp_mesh *mesh,
                                     sp_attention_way way, const sp_layout *const *layouts);
/* The layout of key or value that the rule knows: with all of the sequence. */
sp_layout sp_with_whole_sequence(sp_layout layout);

const char *sp_attention_way_name(sp_attention_way way);

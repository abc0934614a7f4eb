/* Ops that write an argument become functional ops, followed by a write. */
#pragma once

#include "daemon/planner/graph/build_calls.h"

bool sp_build_in_place(sp_graph_builder *builder, sp_scope *scope, const sp_source_node *source,
                       const sp_op_entry *op);
bool sp_build_with_out(sp_graph_builder *builder, sp_scope *scope, const sp_source_node *source,
                       const sp_op_entry *op);
/* `result` as a write leaves it: in the shape and dtype of `self`. -1 on failure. */
int sp_build_fit(sp_graph_builder *builder, int result, int self);

/* Reads the arguments of the export's nodes. */
#pragma once

#include "daemon/planner/graph/build_calls.h"

/* Reads a node's arguments, and the current values of the tensors among them. */
bool sp_build_read_call(sp_graph_builder *builder, const sp_scope *scope,
                        const sp_source_node *node, sp_draft_call *call);

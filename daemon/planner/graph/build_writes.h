/* Makes writes explicit. A write through a view gives each tensor on the way to its root a new
 * value; the root's other views are taken again when they are next read. */
#pragma once

#include "daemon/planner/graph/build_names.h"

sp_object *sp_build_new_tensor(sp_graph_builder *builder, int value,
                               const sp_source_meta *recorded);
/* The object for a node's result: a view of `first`, the first operand's, if the op gives one. */
sp_object *sp_build_result(sp_graph_builder *builder, const sp_node *node, int output,
                           sp_object *first, const sp_source_meta *recorded);
/* Its value now, which takes a view again if its base was written. -1 on failure. */
int sp_build_read(sp_graph_builder *builder, sp_object *tensor);
bool sp_build_write(sp_graph_builder *builder, sp_object *tensor, int value);

/* The export's names: defining them, and looking them up. */
#pragma once

#include "daemon/planner/graph/builder.h"

/* What one of the export's names stands for. A tensor keeps its object when it is written, and
 * gets a new value. */
struct sp_object {
    const struct sp_number *number; /* NULL for a tensor */
    int value;
    /* Of a root: how often it was written. Of a view: the root's when `value` was computed. */
    int version;
    sp_object *root, *base; /* `base` is what a view was taken of, else NULL */
    sp_object *became;      /* after an op that changes its meta in place: detach_ */
    int view_node, view_output, depth;
    bool contiguous;
    const sp_source_meta *recorded;
};

bool sp_build_define(sp_graph_builder *builder, sp_scope *scope, const char *name,
                     sp_object *object);
sp_object *sp_build_lookup(sp_graph_builder *builder, const sp_scope *scope, const char *name);
/* Also refuses a number. */
sp_object *sp_build_lookup_tensor(sp_graph_builder *builder, const sp_scope *scope,
                                  const char *name);
void sp_build_name_value(sp_graph_builder *builder, int value, const char *name);
void sp_build_add_name(sp_graph_builder *builder, int value, const char *name, const char *target);

/* The draft that the build_*.c files work on while they turn a source into a graph. Each of them
 * calls only those before it:
 *
 *     names, metas, numbers, calls, writes, arguments, in_place, attention, experts, routing,
 *     inputs, finish */
#pragma once

#include "base/intern.h"
#include "base/text.h"
#include "daemon/planner/graph/build.h"

typedef struct sp_object sp_object;
typedef sp_intern_table sp_scope; /* name -> sp_object */

typedef struct sp_mode {
    bool grad_enabled;
    sp_dtype autocast; /* SP_NO_DTYPE: off */
    int depth;         /* of subgraphs */
    const char *module;
    uint32_t checkpoint;
} sp_mode;

/* A name is loose if we made it up or took it from a subgraph: it may have to give way. */
typedef struct sp_draft_value {
    sp_value value;
    bool loose;
    bool bypassed; /* a reader does without it: if no other needs it, it is not computed */
} sp_draft_value;

typedef struct sp_draft_name {
    sp_other_name name;
    bool loose;
} sp_draft_name;

typedef struct sp_node_origin {
    bool loose;
    bool added;  /* by us, and dropped if nothing reads it */
    bool lowers; /* a cast to autocast's dtype */
} sp_node_origin;

typedef struct sp_graph_builder {
    sp_arena *arena, *scratch; /* the latter is emptied after each node */
    sp_error *error;
    const sp_source *source;
    sp_graph_options options;
    sp_symbols *symbols;
    bool has_unknowns; /* the source declares symbols that the data decides */
    bool error_names_node;
    sp_mode mode;
    int visited;
    sp_scope main_scope;
    sp_intern_table ops, metas, calls, signatures, casts, mask_forms;
    sp_text key;

    SP_LIST(sp_draft_value) values; /* the placeholders come first */
    SP_LIST(sp_node) nodes;
    SP_LIST(sp_node_origin) origins; /* by node */
    SP_LIST(sp_draft_name) other_names;
    SP_LIST(sp_object *) placeholders; /* by value */
    SP_LIST(int) inputs, outputs;
    SP_LIST(sp_write) writes;
} sp_graph_builder;

static inline const sp_meta *sp_build_meta_of(const sp_graph_builder *builder, int value)
{
    return builder->values.items[value].value.meta;
}

/* What the build*.c files share while they turn a source into a graph. */
#pragma once

#include "base/intern.h"
#include "base/text.h"
#include "daemon/planner/graph/build.h"

/* A number that the graph computes from sizes. */
typedef struct sp_number {
    enum {
        SP_NUMBER_BOOL,
        SP_NUMBER_INT,
        SP_NUMBER_RATIO, /* a float that is size / denominator: rounding it needs no guard */
        SP_NUMBER_REAL,
    } kind;
    sp_size size, denominator;
    double real;
    bool from_data; /* a bool or real whose value only the data decides */
} sp_number;

/* What one of the export's names stands for. A tensor keeps its object when it is written, and
 * gets a new value. */
typedef struct sp_object {
    const sp_number *number; /* NULL for a tensor */
    int value;
    /* Of a root: how often it was written. Of a view: the root's when `value` was computed. */
    int version;
    struct sp_object *root, *base; /* `base` is what a view was taken of, else NULL */
    struct sp_object *became;      /* after an op that changes its meta in place: detach_ */
    int view_node, view_output, depth;
    bool contiguous;
    const sp_source_meta *recorded;
} sp_object;

typedef sp_intern_table sp_scope; /* name -> sp_object */

typedef enum sp_op_role {
    SP_ROLE_CALL,
    SP_ROLE_IN_PLACE,
    SP_ROLE_ASSERTION,
    SP_ROLE_ARITHMETIC,
    SP_ROLE_GRAD_WRAPPER,
    SP_ROLE_AUTOCAST_WRAPPER,
    SP_ROLE_HIGHER_ORDER,
} sp_op_role;

/* What is known of an op, looked up once. */
typedef struct sp_op_entry {
    const char *name, *user_rule;
    const sp_op *op;
    sp_op_role role;
} sp_op_entry;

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
    sp_intern_table ops, metas, calls, signatures, casts;
    sp_text key;

    SP_LIST(sp_draft_value) values; /* the placeholders come first */
    SP_LIST(sp_node) nodes;
    SP_LIST(sp_node_origin) origins; /* by node */
    SP_LIST(sp_draft_name) other_names;
    SP_LIST(sp_object *) placeholders; /* by value */
    SP_LIST(int) inputs, outputs;
    SP_LIST(sp_write) writes;
} sp_graph_builder;

/* A call on values, before binding. */
typedef struct sp_draft_call {
    const sp_op_entry *op;
    const char *name;
    int argument_count, operand_count;
    const sp_argument *arguments;
    int *operands;
    /* Of the export's own nodes; NULL for those that we add. */
    const sp_source_node *source;
    sp_object **objects; /* by operand */
} sp_draft_call;

static inline const sp_meta *sp_build_meta_of(const sp_graph_builder *builder, int value)
{
    return builder->values.items[value].value.meta;
}

static inline sp_argument sp_tensor_argument(int operand)
{
    return (sp_argument){.kind = SP_ARG_TENSOR, .operand = operand};
}

static inline sp_argument sp_size_argument(sp_size size)
{
    return (sp_argument){.kind = SP_ARG_INT, .integer = size};
}

/* build_names.c */
bool sp_build_define(sp_graph_builder *builder, sp_scope *scope, const char *name,
                     sp_object *object);
sp_object *sp_build_lookup(sp_graph_builder *builder, const sp_scope *scope, const char *name);
/* Also refuses a number. */
sp_object *sp_build_lookup_tensor(sp_graph_builder *builder, const sp_scope *scope,
                                  const char *name);
void sp_build_name_value(sp_graph_builder *builder, int value, const char *name);
void sp_build_add_name(sp_graph_builder *builder, int value, const char *name, const char *target);
/* Reads a node's arguments, and the current values of the tensors among them. */
bool sp_build_read_call(sp_graph_builder *builder, const sp_scope *scope,
                        const sp_source_node *node, sp_draft_call *call);

/* build_inputs.c */
bool sp_build_declare_inputs(sp_graph_builder *builder);
bool sp_build_check_bindings(sp_graph_builder *builder);
bool sp_build_read_size(sp_graph_builder *builder, sp_source_size source, sp_size *size);
bool sp_build_read_meta(sp_graph_builder *builder, const sp_source_meta *source, sp_meta *meta);
/* Equal metas become one pointer. NULL if the tensor cannot exist. */
const sp_meta *sp_build_intern_meta(sp_graph_builder *builder, const sp_meta *meta);

/* build_calls.c */
const sp_op_entry *sp_build_op(sp_graph_builder *builder, const char *name);
/* Adds a node with loosely named results, and returns it or NULL. An op that turns out to give a
 * number adds none: `number` is then set, if it is not NULL. */
const sp_node *sp_build_emit(sp_graph_builder *builder, const sp_draft_call *call,
                             const sp_argument **number);
/* A node of our own with one result. Its value, or -1. */
int sp_build_add(sp_graph_builder *builder, const char *op, const char *name,
                 const sp_argument *arguments, int argument_count, const int *operands);
int sp_build_cast(sp_graph_builder *builder, int value, sp_dtype dtype);
bool sp_build_autocast(sp_graph_builder *builder, sp_draft_call *call);

/* build_in_place.c */
bool sp_build_in_place(sp_graph_builder *builder, sp_scope *scope, const sp_source_node *source,
                       const sp_op_entry *op);
bool sp_build_with_out(sp_graph_builder *builder, sp_scope *scope, const sp_source_node *source,
                       const sp_op_entry *op);
/* `result` as a write leaves it: in the shape and dtype of `self`. -1 on failure. */
int sp_build_fit(sp_graph_builder *builder, int result, int self);

/* build_writes.c */
sp_object *sp_build_new_tensor(sp_graph_builder *builder, int value,
                               const sp_source_meta *recorded);
/* The object for a node's result: a view of `first`, the first operand's, if the op gives one. */
sp_object *sp_build_result(sp_graph_builder *builder, const sp_node *node, int output,
                           sp_object *first, const sp_source_meta *recorded);
/* Its value now, which takes a view again if its base was written. -1 on failure. */
int sp_build_read(sp_graph_builder *builder, sp_object *tensor);
bool sp_build_write(sp_graph_builder *builder, sp_object *tensor, int value);

/* build_numbers.c */
bool sp_op_is_arithmetic(const char *op);
bool sp_build_evaluate(sp_graph_builder *builder, sp_scope *scope, const sp_source_node *node);
bool sp_build_assert(sp_graph_builder *builder, const sp_scope *scope, const sp_source_node *node);
bool sp_build_define_number(sp_graph_builder *builder, sp_scope *scope, const char *name,
                            sp_number number);
bool sp_build_read_number(sp_graph_builder *builder, const sp_scope *scope, const sp_item *item,
                          sp_number *number);
bool sp_number_to_argument(sp_graph_builder *builder, const sp_number *number,
                           sp_argument *argument);
/* What a result recorded, or a new unknown. */
sp_number sp_build_unknown_number(sp_graph_builder *builder, const sp_source_result *result);
/* Has the next unknown size take the export's name for it. False if this size is none. */
bool sp_build_expect_unknown(sp_graph_builder *builder, const sp_source_size *recorded);

/* build_finish.c */
const sp_graph *sp_build_finish(sp_graph_builder *builder);

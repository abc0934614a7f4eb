/* Turns calls into nodes. Calls that are alike are bound and inferred once. */
#pragma once

#include "daemon/planner/graph/builder.h"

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

const sp_op_entry *sp_build_op(sp_graph_builder *builder, const char *name);
/* Adds a node with loosely named results, and returns it or NULL. An op that turns out to give a
 * number adds none: `number` is then set, if it is not NULL. */
const sp_node *sp_build_emit(sp_graph_builder *builder, const sp_draft_call *call,
                             const sp_argument **number);
/* A node of our own with one result. Its value, or -1. */
int sp_build_add(sp_graph_builder *builder, const char *op, const char *name,
                 const sp_argument *arguments, int argument_count, const int *operands);
int sp_build_cast(sp_graph_builder *builder, int value, sp_dtype dtype);
/* A cast to autocast's dtype, in which a parameter that has no other reader then arrives. */
int sp_build_lower(sp_graph_builder *builder, int value);
bool sp_build_autocast(sp_graph_builder *builder, sp_draft_call *call);

/* Evaluates the export's arithmetic on sizes, and its assertions. Neither leaves a node. */
#pragma once

#include "daemon/planner/graph/builder.h"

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

/* What an export's main graph reads, makes and writes, with names resolved to numbers. */
#pragma once

#include "base/intern.h"
#include "daemon/planner/graph/source.h"
#include "daemon/planner/partition/grouping.h"

/* A tensor or a number. */
typedef struct sp_dataflow_value {
    const char *name;
    int producer;   /* -1 for an input */
    sp_dtype dtype; /* as recorded, if it is */
    bool is_tensor;
    bool is_result; /* of the graph */
} sp_dataflow_value;

typedef struct sp_read {
    int value;
    bool written; /* the node may write it in place */
    bool aliased; /* the node's results may share its memory */
} sp_read;

/* What a caller says of a node, in place of what its op's name tells. */
typedef struct sp_node_effects {
    int written_count, aliased_count;
    const uint32_t *written, *aliased; /* indices of arguments */
    bool is_barrier;                   /* it keeps its place among all nodes */
} sp_node_effects;

typedef struct sp_dataflow {
    const sp_source_body *body;
    const sp_node_effects *effects; /* by node, or NULL */
    sp_intern_table names;          /* numbered as the values are */
    SP_LIST(sp_dataflow_value) values;
    SP_LIST(sp_read) reads;
    /* By node, with one more for the end: where its reads and its results begin. */
    int *first_read, *first_result;
    /* Those of data, and those that keep reads and writes of one memory in their order. */
    SP_LIST(sp_dependency) dependencies;
} sp_dataflow;

bool sp_dataflow_build(sp_arena *arena, const sp_source *source, const sp_node_effects *effects,
                       sp_dataflow *flow, sp_error *error);

/* What the graph around a node tells about it, whatever the layouts: where gradients flow, which
 * results are views, and how long each tensor's memory is needed.
 *
 * Time counts ops. Node n runs forward at time n; the results are read at time node_count; n runs
 * backward at 2 * node_count - n; the optimizer follows. */
#pragma once

#include "daemon/planner/shard/strategy/strategy.h"

/* Something that needs a tensor's values. */
typedef struct sp_reader {
    enum { SP_READ_BY_NODE, SP_READ_AS_RESULT, SP_READ_FOR_WRITE } kind;
    int index;   /* of the node, result or write */
    int operand; /* of the node */
    int time;
    int forward_end, end; /* until when it needs the memory, through views of it too */
    bool gives_gradient;
    /* In the step that is priced. The logits beside a loss have a way back, but it is not taken. */
    bool sends_gradient;
} sp_reader;

typedef struct sp_value_flow {
    SP_LIST(sp_reader) readers; /* in order of time */
    int forward_end, end;       /* the last of its readers', and of its producer's */
    int producer_end;           /* until when the producer itself needs it */
    bool has_gradient;
    bool may_be_partial;
    bool from_inputs; /* it depends on the user's inputs */
    bool is_dense;
    bool has_heads_inside; /* [batch, heads, sequence, width] as fused attention lays it out */
} sp_value_flow;

typedef struct sp_flow {
    const sp_graph *graph;
    sp_value_flow *values;
    sp_op_site *sites; /* by node */
    int *block_first, *block_last;
    int end_of_step;
} sp_flow;

const sp_flow *sp_trace_flow(sp_arena *arena, const sp_graph *graph);

/* Whether what is needed until `end` outlives the forward pass. */
static inline bool sp_lives_into_backward(const sp_graph *graph, int end)
{
    return end > graph->node_count + 1;
}

static inline int sp_backward_time(const sp_graph *graph, int forward_time)
{
    return 2 * graph->node_count - forward_time;
}

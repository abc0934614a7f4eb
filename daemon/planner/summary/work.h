/* The work that a graph asks for, whatever the plan: what MFU and tokens a second count. */
#pragma once

#include "daemon/planner/cost/cluster.h"
#include "daemon/planner/shard/strategy/flow.h"

typedef struct sp_useful_work {
    /* Of products, convolutions and attention, forward and backward, without masked scores. */
    double flops;
    double peak_flops; /* of one device, in the dtype that most of them have */
    int64_t rows;      /* of the batch; 0 if no input has any */
    int64_t length;    /* of a row, where rows are tokens; else 0 */
} sp_useful_work;

sp_useful_work sp_count_useful_work(const sp_flow *flow, const sp_cluster *cluster);

/* The input whose first dimension is the batch: the tokens, or else the first that has one. -1 if
 * there is none. */
int sp_batch_input(const sp_graph *graph);

/* Forward, and as much again for each side that gets a gradient. A bias's costs nothing. */
struct sp_op_site;
int sp_passes_of(const struct sp_op_site *site);

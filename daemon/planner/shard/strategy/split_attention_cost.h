/* What split attention does on the busiest rank: the collectives, kernels and buffers of the
 * runtime's split_attention.py, in their order. */
#pragma once

#include "daemon/planner/shard/strategy/strategy.h"

typedef struct sp_attention_message {
    sp_step_kind kind;
    int64_t bytes; /* that change rank, summed over all ranks */
    double seconds;
} sp_attention_message;

/* Its messages start, its kernels run, and then the messages are awaited. */
typedef struct sp_attention_round {
    int repeats, message_count;
    sp_attention_message messages[2];
    double kernel_seconds, kernel_host_seconds;
} sp_attention_round;

typedef struct sp_attention_pass {
    SP_LIST(sp_attention_round) rounds;
    double copying_seconds;       /* before the rounds and after them */
    double seconds, host_seconds; /* of all */
} sp_attention_pass;

typedef struct sp_split_attention {
    sp_attention_way way;
    bool is_balanced;
    sp_axis_set axes;
    sp_attention_pass forward, backward;
    int64_t scratch_bytes[SP_SCRATCH_BACKWARD + 1]; /* by life, in place of the rule's */
} sp_split_attention;

/* `layouts` are those of query, key and value, in which sp_split_attention_fault finds none. */
const sp_split_attention *sp_price_split_attention(sp_arena *arena, const sp_network *network,
                                                   const sp_op_site *site,
                                                   const sp_layout *const *layouts,
                                                   sp_attention_way way, bool is_balanced);

/* Each message of a pass as a step, in the order in which they start. */
sp_step_list sp_attention_steps(sp_arena *arena, const sp_split_attention *attention,
                                const sp_attention_pass *pass);

sp_axis_set sp_axes_of_dim(const sp_layout *layout, int dim);
/* Of a sequence that the layout splits plainly. */
int64_t sp_shortest_shard(const sp_layout *layout, const sp_mesh *mesh, int64_t length);

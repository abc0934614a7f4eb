/* What a plan keeps in the host's memory. An offloaded block's saved tensors travel beside the next
 * block, both ways:
 *
 *     compute      forward 0   forward 1   forward 2   backward 2   backward 1   backward 0
 *     host link                0 leaves    1 leaves    1 returns    0 returns
 */
#pragma once

#include "daemon/planner/program/memory.h"
#include "daemon/planner/program/order.h"

/* One block's tensors on their way, in one direction. */
typedef struct sp_host_copy {
    int block, tensor_count;
    int64_t bytes;
    int start, finish; /* the instructions that these come before */
} sp_host_copy;

/* In the order in which they run. None starts before the one before it has finished. */
typedef SP_LIST(sp_host_copy) sp_host_copies;

/* Takes the offloaded tensors out of `changes`, which has what each instruction adds to memory. */
sp_host_copies sp_offload_activations(sp_arena *arena, const sp_plan *plan,
                                      const sp_program *program, const sp_usage *usage,
                                      sp_memory *changes);

double sp_host_copy_seconds(const sp_cluster *cluster, double bytes);
int64_t sp_host_limit(const sp_plan_settings *settings);
/* A rank's optimizer state, if it is offloaded. */
int64_t sp_offloaded_state_bytes(const sp_work_order *order);
/* Whether it offloads only what its options allow, and what a runtime can. */
bool sp_verify_offload(const sp_plan *plan, sp_error *error);

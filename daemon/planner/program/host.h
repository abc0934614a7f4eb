/* The host's side of a step: how long Python, the dispatcher and autograd take to issue work. */
#pragma once

#include "daemon/planner/program/order.h"
#include "daemon/planner/shard/strategy/strategy.h"

/* Of one op, whatever its strategy, without the collectives inside it. */
double sp_op_host_seconds(const sp_cluster *cluster, const sp_op_site *site, bool is_backward);
/* Of an action, without its collectives. `first` is its first instruction. */
double sp_action_host_seconds(const sp_plan *plan, const sp_instruction *first);
/* Of the optimizer's ops, which take lists: `members` is the sum of the lists' lengths. */
double sp_update_host_seconds(const sp_cluster *cluster, double members);
double sp_collective_host_seconds(const sp_cluster *cluster, sp_step_kind kind);
double sp_offload_host_seconds(const sp_cluster *cluster, int tensors);
/* Whether the host waits for the device first, to learn how many rows each expert has. */
bool sp_host_reads_counts(const sp_instruction *step);

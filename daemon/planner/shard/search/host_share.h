/* Where the host cannot keep the device busy, a step is the longest of three paths:
 *
 *     forward     device   host     host
 *     backward    device   device   host
 *
 * The solver can only minimise a sum, so it gets a weighted mean of them, which is also a lower
 * bound. These functions find the weights, from the plans that are known. */
#pragma once

#include "daemon/planner/shard/space/model.h"

typedef SP_LIST(sp_pass_seconds) sp_known_times;

double sp_longest_path(sp_pass_seconds times);
/* The shares at which the best of the known plans takes longest. The device keeps `least_device`.
 */
sp_host_shares sp_hardest_shares(const sp_known_times *known, double least_device);
double sp_best_known_mean(const sp_known_times *known, sp_host_shares shares);

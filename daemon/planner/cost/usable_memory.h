/* The default memory limit: what a job's tensors can really take of a device. */
#pragma once

#include "daemon/planner/cost/cluster.h"

/* `free_bytes` is what a running job has found free on each of its devices; 0 if there is none. */
int64_t sp_usable_memory(const sp_cluster *cluster, int64_t free_bytes);

/* The default memory limit: what a job's tensors can really take of a device. */
#pragma once

#include "daemon/planner/cost/cluster.h"

/* What a running job has found on its devices. Zeroed, there is no such job. */
typedef struct sp_found_memory {
    int64_t free_bytes;
    bool has_expandable_segments; /* PyTorch's allocator is set so */
} sp_found_memory;

int64_t sp_usable_memory(const sp_cluster *cluster, sp_found_memory found);

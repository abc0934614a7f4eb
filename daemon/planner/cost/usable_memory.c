/* docs/cost-model.md says where each figure comes from. */
#include "daemon/planner/cost/usable_memory.h"

#include "base/checked.h"

#define MIB (INT64_C(1) << 20)

/* What is gone before a job can ask: the CUDA context, and NCCL's first communicator. */
static const int64_t START_UP_BYTES = 1280 * MIB;
/* What comes later: the other communicators, and kernels as they are loaded. */
static const int64_t LIBRARY_BYTES = 2048 * MIB;
/* The share of its segments that PyTorch's caching allocator cannot hand out. */
static const double FRAGMENTATION = 0.15;
/* Free memory differs a little from launch to launch, and the limit is a part of a plan's key. */
enum { SIGNIFICANT_BITS = 8 };

/* The room is an estimate for large jobs, and must leave a small one something to try. */
static int64_t less_room(int64_t bytes, int64_t room)
{
    return bytes - sp_min(room, bytes / 4);
}

static int64_t rounded_down(int64_t bytes)
{
    int dropped = 0;
    while (bytes >> dropped >> SIGNIFICANT_BITS)
        dropped++;
    return bytes >> dropped << dropped;
}

int64_t sp_usable_memory(const sp_cluster *cluster, int64_t free_bytes)
{
    const int64_t total = cluster->memory_bytes;
    if (!cluster->is_gpu)
        return free_bytes ? rounded_down(sp_min(free_bytes, total)) : total;
    const int64_t found = free_bytes ? sp_min(free_bytes, total) : less_room(total, START_UP_BYTES);
    const int64_t reserved = less_room(found, LIBRARY_BYTES);
    return rounded_down(reserved - (int64_t)(FRAGMENTATION * (double)reserved));
}

/* docs/cost-model.md says where each figure comes from. */
#include "daemon/planner/cost/usable_memory.h"

#include "base/checked.h"

#define MIB (INT64_C(1) << 20)

/* What is gone before a job can ask: the CUDA context, and NCCL's first communicator. */
static const int64_t START_UP_BYTES = 1280 * MIB;
/* What comes later: the other communicators, and kernels as they are loaded. */
static const int64_t LIBRARY_BYTES = 2048 * MIB;
/* The share of its segments that PyTorch's caching allocator cannot hand out. Expandable segments
 * give their free pages back. */
static const double FRAGMENTATION = 0.19, EXPANDABLE_FRAGMENTATION = 0.03;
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

int64_t sp_usable_memory(const sp_cluster *cluster, sp_found_memory found)
{
    const int64_t total = cluster->memory_bytes, free_bytes = sp_min(found.free_bytes, total);
    if (!cluster->is_gpu)
        return free_bytes ? rounded_down(free_bytes) : total;
    const int64_t reserved =
        less_room(free_bytes ? free_bytes : less_room(total, START_UP_BYTES), LIBRARY_BYTES);
    const double lost = found.has_expandable_segments ? EXPANDABLE_FRAGMENTATION : FRAGMENTATION;
    return rounded_down(reserved - (int64_t)(lost * (double)reserved));
}

/* NCCL for a rank whose peers do not exist. Calls move nothing, and are listed. */
#include "tests/null_gpu/null_gpu.h"

#include <stdlib.h>
#include <string.h>

enum { NCCL_VERSION = 22907, CUDA_FAILED = 1, NO_COLOR = -1, LISTED_CALLS = 1 << 16 };

typedef struct communicator {
    int ranks; /* 0 after a split, which only the other ranks could tell */
    int rank;
} communicator;

typedef struct unique_id {
    char bytes[128];
} unique_id;

typedef struct nccl_call {
    const char *name;
    int64_t bytes; /* of the count that NCCL is given */
    int ranks;
} nccl_call;

/* The latest calls, as a ring. Making a communicator is listed, but is not among `nccl_calls`. */
nccl_call null_gpu_nccl_list[LISTED_CALLS];
atomic_long null_gpu_nccl_listed;

static _Thread_local int group_depth;
static _Thread_local bool group_has_launch;

static void list(const char *name, int64_t bytes, int ranks)
{
    null_gpu_nccl_list[null_gpu_nccl_listed++ % LISTED_CALLS] = (nccl_call){name, bytes, ranks};
}

static int call(const char *name, size_t count, unsigned type, const communicator *among)
{
    /* By ncclDataType_t. */
    static const int sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    if (type >= sizeof sizes / sizeof *sizes)
        return CUDA_FAILED;
    list(name, (int64_t)count * sizes[type], among->ranks);
    null_gpu_counts.nccl_calls++;
    null_gpu_counts.nccl_launches += !group_has_launch;
    group_has_launch = group_depth > 0;
    return SUCCESS;
}

int ncclGroupStart(void)
{
    group_depth++;
    return SUCCESS;
}

int ncclGroupEnd(void)
{
    if (--group_depth == 0)
        group_has_launch = false;
    return SUCCESS;
}

int ncclGetVersion(int *version)
{
    *version = NCCL_VERSION;
    return SUCCESS;
}

int ncclGetUniqueId(unique_id *id)
{
    memset(id, 0, sizeof *id);
    return SUCCESS;
}

static int open_communicator(communicator **out, int ranks, int rank)
{
    if (!null_gpu_take(null_gpu_card.communicator_bytes) || !(*out = malloc(sizeof **out)))
        return CUDA_FAILED;
    **out = (communicator){ranks, rank};
    return SUCCESS;
}

int ncclCommInitRankConfig(communicator **out, int ranks, unique_id id, int rank)
{
    list("init", 0, ranks);
    return open_communicator(out, ranks, rank);
}

int ncclCommInitRankScalable(communicator **out, int ranks, int rank)
{
    return ncclCommInitRankConfig(out, ranks, (unique_id){0}, rank);
}

int ncclCommSplit(const communicator *parent, int color, int key, communicator **out)
{
    list("split", 0, parent->ranks);
    *out = NULL;
    return color == NO_COLOR ? SUCCESS : open_communicator(out, 0, key);
}

int ncclCommDestroy(communicator *closed)
{
    null_gpu_take(-null_gpu_card.communicator_bytes);
    free(closed);
    return SUCCESS;
}

int ncclCommGetAsyncError(const communicator *of, int *error)
{
    *error = SUCCESS;
    return SUCCESS;
}

int ncclCommCount(const communicator *of, int *ranks)
{
    *ranks = of->ranks;
    return SUCCESS;
}

int ncclCommUserRank(const communicator *of, int *rank)
{
    *rank = of->rank;
    return SUCCESS;
}

int ncclAllReduce(void *from, void *to, size_t count, unsigned type, int op, communicator *among)
{
    return call("all_reduce", count, type, among);
}

int ncclReduceScatter(void *from, void *to, size_t count, unsigned type, int op,
                      communicator *among)
{
    return call("reduce_scatter", count, type, among);
}

int ncclReduce(void *from, void *to, size_t count, unsigned type, int op, int root,
               communicator *among)
{
    return call("reduce", count, type, among);
}

int ncclAllGather(void *from, void *to, size_t count, unsigned type, communicator *among)
{
    return call("all_gather", count, type, among);
}

int ncclAlltoAll(void *from, void *to, size_t count, unsigned type, communicator *among)
{
    return call("all_to_all", count, type, among);
}

int ncclBroadcast(void *from, void *to, size_t count, unsigned type, int root, communicator *among)
{
    return call("broadcast", count, type, among);
}

int ncclBcast(void *buffer, size_t count, unsigned type, int root, communicator *among)
{
    return call("broadcast", count, type, among);
}

int ncclSend(void *from, size_t count, unsigned type, int peer, communicator *among)
{
    return call("send", count, type, among);
}

int ncclRecv(void *to, size_t count, unsigned type, int peer, communicator *among)
{
    return call("recv", count, type, among);
}

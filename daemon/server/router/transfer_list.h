/* Builds the message that tells workers how one tensor moves. */
#pragma once

#include "daemon/planner/layout/lower.h"
#include "shardplan/v1/transfer.pb-c.h"

/* Start with `sp_transfer_list list = {arena, dims}`. */
typedef struct sp_transfer_list {
    sp_arena *arena;
    int dims;
    SP_LIST(Shardplan__V1__Shard *) shards;
    SP_LIST(Shardplan__V1__BoxTransfer *) transfers;
} sp_transfer_list;

/* Returns the shard's index. */
int sp_transfer_list_add_shard(sp_transfer_list *list, int process, const int64_t *shape);
/* `source` and `target` are shards' indices. */
void sp_transfer_list_add(sp_transfer_list *list, int source, int target,
                          const sp_transfer *transfer);
Shardplan__V1__TensorTransfers *sp_transfer_list_message(const sp_transfer_list *list, char *name,
                                                         sp_dtype dtype);

#include "daemon/server/router/transfer_list.h"

#include "proto/message.h"

static int64_t *per_dim(const sp_transfer_list *list, const int64_t *values, size_t *count)
{
    *count = (size_t)list->dims;
    return sp_copy(list->arena, values, *count, sizeof *values);
}

int sp_transfer_list_add_shard(sp_transfer_list *list, int process, const int64_t *shape)
{
    Shardplan__V1__Shard *shard = sp_message_new(list->arena, &shardplan__v1__shard__descriptor);
    shard->rank = (uint32_t)process;
    shard->shape = per_dim(list, shape, &shard->n_shape);
    *SP_PUSH(list->arena, &list->shards) = shard;
    return list->shards.count - 1;
}

void sp_transfer_list_add(sp_transfer_list *list, int source, int target,
                          const sp_transfer *transfer)
{
    Shardplan__V1__BoxTransfer *box =
        sp_message_new(list->arena, &shardplan__v1__box_transfer__descriptor);
    box->source = (uint32_t)source;
    box->target = (uint32_t)target;
    box->source_offset = per_dim(list, transfer->source_offset, &box->n_source_offset);
    box->target_offset = per_dim(list, transfer->target_offset, &box->n_target_offset);
    box->size = per_dim(list, transfer->size, &box->n_size);
    box->terms = transfer->terms > 1 ? (uint32_t)transfer->terms : 0;
    box->second_phase = transfer->second_phase;
    *SP_PUSH(list->arena, &list->transfers) = box;
}

Shardplan__V1__TensorTransfers *sp_transfer_list_message(const sp_transfer_list *list, char *name,
                                                         sp_dtype dtype)
{
    Shardplan__V1__TensorTransfers *tensor =
        sp_message_new(list->arena, &shardplan__v1__tensor_transfers__descriptor);
    tensor->name = name;
    tensor->dtype = (char *)sp_dtype_name(dtype);
    tensor->n_shards = (size_t)list->shards.count;
    tensor->shards = list->shards.items;
    tensor->n_transfers = (size_t)list->transfers.count;
    tensor->transfers = list->transfers.items;
    return tensor;
}

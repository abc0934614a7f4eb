#include "daemon/server/router/change.h"
#include "daemon/server/router/handlers.h"
#include "daemon/server/router/transfer_list.h"

enum { EVERY_PROCESS = -1 };

typedef struct lister {
    const sp_lowering *lowering;
    int64_t only;
    sp_transfer_list list;
    int *source_shards, *target_shards; /* by rank: its shard's index + 1, once it is listed */
} lister;

static int shard_of(lister *self, bool in_target, int rank)
{
    const sp_lowering *lowering = self->lowering;
    int *known = in_target ? &self->target_shards[rank] : &self->source_shards[rank];
    if (!*known) {
        const sp_extents shape = sp_rank_shape(in_target ? &lowering->to : &lowering->from, rank);
        const int process = (in_target ? sp_target_process : sp_source_process)(lowering, rank);
        *known = 1 + sp_transfer_list_add_shard(&self->list, process, shape.size);
    }
    return *known - 1;
}

static bool is_wanted(const lister *self, int process)
{
    return self->only == EVERY_PROCESS || self->only == process;
}

static void add_transfer(void *context, const sp_transfer *transfer)
{
    lister *self = context;
    if (!is_wanted(self, transfer->source_process) && !is_wanted(self, transfer->target_process))
        return;
    const int source = shard_of(self, transfer->second_phase, transfer->source);
    sp_transfer_list_add(&self->list, source, shard_of(self, true, transfer->target), transfer);
}

static Shardplan__V1__TensorTransfers *list_tensor(sp_arena *arena, sp_arena *scratch,
                                                   const Shardplan__V1__TransfersRequest *asked,
                                                   size_t index, sp_error *error)
{
    sp_change change;
    if (!sp_change_decode(scratch, asked->changes[index], asked->hosts, asked->n_hosts, &change,
                          error))
        return NULL;
    const sp_lowering *lowering = &change.lowering;
    const int sources = sp_mesh_devices(lowering->from.mesh);
    const int targets = sp_mesh_devices(lowering->to.mesh);
    const bool filtered = asked->filter_case == SHARDPLAN__V1__TRANSFERS_REQUEST__FILTER_RANK;
    lister self = {lowering,
                   filtered ? (int64_t)asked->rank : EVERY_PROCESS,
                   {arena, change.shape.rank},
                   SP_NEW(scratch, int, sources),
                   SP_NEW(scratch, int, targets)};
    for (int rank = 0; rank < sources; rank++)
        if (is_wanted(&self, sp_source_process(lowering, rank)))
            shard_of(&self, false, rank);
    for (int rank = 0; rank < targets; rank++)
        if (is_wanted(&self, sp_target_process(lowering, rank)))
            shard_of(&self, true, rank);
    if (!sp_lower(scratch, lowering, add_transfer, &self, error))
        return NULL;

    Shardplan__V1__TensorTransfers *tensor =
        sp_transfer_list_message(&self.list, asked->changes[index]->name, change.dtype);
    SP_EACH_AXIS (axis, sp_layout_axes(&change.from, SP_PARTIAL))
        tensor->reduction = change.from.axis[axis].reduction;
    return tensor;
}

bool sp_handle_list_transfers(sp_request *request, const void *message, sp_error *error)
{
    const Shardplan__V1__TransfersRequest *asked = message;
    sp_arena *arena = sp_request_arena(request), *scratch = sp_arena_child(arena);
    const sp_stop stop = sp_request_stop(request);
    Shardplan__V1__TransferBatch batch = SHARDPLAN__V1__TRANSFER_BATCH__INIT;
    batch.n_tensors = asked->n_changes;
    batch.tensors = SP_NEW(arena, Shardplan__V1__TensorTransfers *, asked->n_changes);
    for (size_t index = 0; index < asked->n_changes; index++) {
        if (sp_stop_cancelled(&stop))
            return sp_fail(error, SP_CANCELLED, "cancelled");
        if (!(batch.tensors[index] = list_tensor(arena, scratch, asked, index, error)))
            return sp_fail_in(error, "tensor '%s'", asked->changes[index]->name);
        sp_arena_reset(scratch);
    }
    sp_request_send(request, &batch);
    return true;
}

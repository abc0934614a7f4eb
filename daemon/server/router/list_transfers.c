#include "base/checked.h"
#include "base/intern.h"
#include "base/text.h"
#include "daemon/server/router/change.h"
#include "daemon/server/router/handlers.h"
#include "daemon/server/router/transfer_list.h"

#include <string.h>

/* Field numbers in transfer.proto. */
enum { TENSORS_FIELD = 1, NAME_FIELD = 1 };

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
    return self->only == SP_EVERY_PROCESS || self->only == process;
}

static void add_transfer(void *context, const sp_transfer *transfer)
{
    lister *self = context;
    const int source = shard_of(self, transfer->second_phase, transfer->source);
    sp_transfer_list_add(&self->list, source, shard_of(self, true, transfer->target), transfer);
}

/* Without its name. */
static Shardplan__V1__TensorTransfers *list_tensor(sp_arena *scratch,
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
                   filtered ? (int64_t)asked->rank : SP_EVERY_PROCESS,
                   {scratch, change.shape.rank},
                   SP_NEW(scratch, int, sources),
                   SP_NEW(scratch, int, targets)};
    for (int rank = 0; rank < sources; rank++)
        if (is_wanted(&self, sp_source_process(lowering, rank)))
            shard_of(&self, false, rank);
    for (int rank = 0; rank < targets; rank++)
        if (is_wanted(&self, sp_target_process(lowering, rank)))
            shard_of(&self, true, rank);
    if (!sp_lower_for(scratch, lowering, self.only, add_transfer, &self, error))
        return NULL;

    Shardplan__V1__TensorTransfers *tensor = sp_transfer_list_message(&self.list, "", change.dtype);
    SP_EACH_AXIS (axis, sp_layout_axes(&change.from, SP_PARTIAL))
        tensor->reduction = change.from.axis[axis].reduction;
    return tensor;
}

/* Equal for changes that differ only in their names. */
static sp_text key_of(sp_arena *arena, const Shardplan__V1__LayoutChange *change)
{
    const sp_bytes fields[] = {
        {change->shape, change->n_shape * sizeof *change->shape},
        {change->mesh, change->n_mesh * sizeof *change->mesh},
        {change->to_mesh, change->n_to_mesh * sizeof *change->to_mesh},
        {change->from_ranks, change->n_from_ranks * sizeof *change->from_ranks},
        {change->to_ranks, change->n_to_ranks * sizeof *change->to_ranks},
        {change->dtype, strlen(change->dtype)},
        {change->from, strlen(change->from)},
        {change->to, strlen(change->to)},
    };
    sp_text key = {arena};
    for (int index = 0; index < SP_COUNT_OF(fields); index++) {
        sp_text_append(&key, &fields[index].length, sizeof fields[index].length);
        sp_text_append(&key, fields[index].data, fields[index].length);
    }
    return key;
}

/* A model has few kinds of tensors, so each kind is listed and packed once. */
bool sp_handle_list_transfers(sp_request *request, const void *message, sp_error *error)
{
    const Shardplan__V1__TransfersRequest *asked = message;
    sp_arena *arena = sp_request_arena(request), *scratch = sp_arena_child(arena);
    const sp_stop stop = sp_request_stop(request);
    sp_intern_table kinds = {arena};
    SP_LIST(sp_bytes) parts = {0};
    for (size_t index = 0; index < asked->n_changes; index++, sp_arena_reset(scratch)) {
        if (sp_stop_cancelled(&stop))
            return sp_fail(error, SP_CANCELLED, "cancelled");
        const sp_bytes name = {asked->changes[index]->name, strlen(asked->changes[index]->name)};
        const sp_text key = key_of(scratch, asked->changes[index]);
        void **known = sp_intern_value(&kinds, key.bytes, key.length);
        if (!*known) {
            const Shardplan__V1__TensorTransfers *tensor =
                list_tensor(scratch, asked, index, error);
            if (!tensor)
                return sp_fail_in(error, "tensor '%s'", asked->changes[index]->name);
            const sp_bytes packed = sp_message_pack(arena, tensor);
            *known = sp_copy(arena, &packed, 1, sizeof packed);
        }
        const sp_bytes *list = *known;
        const sp_bytes name_header = sp_message_field_header(arena, NAME_FIELD, name.length);
        const sp_bytes pieces[] = {
            sp_message_field_header(arena, TENSORS_FIELD,
                                    name_header.length + name.length + list->length),
            name_header, name, *list};
        for (int piece = 0; piece < SP_COUNT_OF(pieces); piece++)
            *SP_PUSH(arena, &parts) = pieces[piece];
    }
    sp_request_send_packed(request, parts.items, parts.count);
    return true;
}

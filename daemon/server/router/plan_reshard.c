/* Takes tensors from the pieces of a checkpoint to a layout. Each byte is read from storage once,
 * by a rank that wants it, and that rank sends it to its replicas. The pieces may also be the
 * shards of live ranks: each then comes from the holder nearest to the rank that wants it. */
#include "base/checked.h"
#include "daemon/server/router/change.h"
#include "daemon/server/router/handlers.h"
#include "daemon/server/router/transfer_list.h"

#include <string.h>

typedef Shardplan__V1__StoredTensor stored_tensor;
typedef Shardplan__V1__StoredTensor__Piece stored_piece;
typedef Shardplan__V1__ReshardResponse__Tensor moved_tensor;

typedef struct resharder {
    sp_arena *arena;
    sp_mesh mesh, live_mesh;
    bool dedup;
    int64_t *load;   /* by rank: the bytes that it reads */
    int64_t entries; /* shards and transfers so far */

    /* Of the tensor at hand. */
    sp_extents shape;
    sp_dtype dtype;
    sp_layout layout, live_layout;
    sp_distribution to;
    sp_axis_set replicas;
    sp_transfer_list list;
    int *reader;     /* by the lowest rank that holds a shard: the rank that reads it */
    int *shard;      /* by rank: its new shard's index, or -1 */
    int *live_shard; /* by live rank: its shard's index + 1, once it is listed. NULL for files */
    int holder;      /* the lowest live rank that has the piece at hand */
} resharder;

static bool count_entries(resharder *self, int64_t count, sp_error *error)
{
    return (self->entries += count) <= SP_MAX_TRANSFERS ||
           sp_fail(error, SP_TOO_LARGE,
                   "the checkpoint needs more than the limit of %d shards and transfers; use a "
                   "smaller mesh, or store replicas once",
                   SP_MAX_TRANSFERS);
}

static int replica(const resharder *self, int lowest, int index)
{
    return lowest + sp_mesh_member(&self->mesh, self->replicas, index);
}

/* Gives each shard to its least busy replica, and lists the ranks that get one. */
static void choose_readers(resharder *self)
{
    const sp_axis_set split = sp_layout_axes(&self->layout, SP_SPLIT);
    const int copies = sp_mesh_group_size(&self->mesh, self->replicas);
    for (int index = 0; index < sp_mesh_group_size(&self->mesh, split); index++) {
        const int lowest = sp_mesh_member(&self->mesh, split, index);
        int best = lowest;
        for (int copy = 0; copy < copies; copy++) {
            const int rank = replica(self, lowest, copy);
            self->shard[rank] = self->dedup ? -1 : 0;
            best = self->load[rank] < self->load[best] ? rank : best;
        }
        const sp_extents local = sp_rank_shape(&self->to, lowest);
        self->load[best] = sp_saturating_add(self->load[best], sp_extents_elements(&local) *
                                                                   sp_dtype_bytes(self->dtype));
        self->reader[lowest] = best;
        self->shard[best] = 0;
    }
}

static void add_targets(resharder *self, moved_tensor *moved)
{
    SP_LIST(int64_t) offsets = {0};
    for (int rank = 0; rank < sp_mesh_devices(&self->mesh); rank++) {
        if (self->shard[rank] < 0)
            continue;
        sp_extents local = {self->shape.rank};
        for (int dim = 0; dim < local.rank; dim++) {
            const sp_indices held = sp_indices_of(&self->to, rank, dim);
            local.size[dim] = held.count;
            /* Readers tell shards apart by their offsets, so an empty one starts past the end. */
            *SP_PUSH(self->arena, &offsets) =
                held.count ? sp_indices_run(&held, 0).begin : self->shape.size[dim];
        }
        self->shard[rank] = sp_transfer_list_add_shard(&self->list, rank, local.size);
    }
    moved->targets = (uint32_t)self->list.shards.count;
    moved->offsets = offsets.items;
    moved->n_offsets = (size_t)offsets.count;
}

/* The holder that has the coordinates of `wanting` on the axes where all have a copy. */
static int nearest_holder(const resharder *self, int wanting)
{
    const sp_mesh *mesh = &self->live_mesh;
    int holder = self->holder;
    for (int axis = 0; axis < mesh->axis_count; axis++)
        if (self->live_layout.axis[axis].kind == SP_WHOLE)
            holder += sp_mesh_coordinate(mesh, wanting % sp_mesh_devices(mesh), axis) *
                      sp_mesh_stride(mesh, axis);
    return holder;
}

static bool add_live_box(resharder *self, const stored_piece *piece, sp_transfer box, int rank,
                         sp_error *error)
{
    const sp_axis_set partial = sp_layout_axes(&self->live_layout, SP_PARTIAL);
    const int first = nearest_holder(self, rank);
    box.terms = sp_mesh_group_size(&self->live_mesh, partial);
    if (!count_entries(self, 1 + box.terms, error))
        return false;
    for (int term = 0; term < box.terms; term++) {
        const int holder = first + sp_mesh_member(&self->live_mesh, partial, term);
        if (!self->live_shard[holder])
            self->live_shard[holder] =
                1 + sp_transfer_list_add_shard(&self->list, holder, piece->shape);
        sp_transfer_list_add(&self->list, self->live_shard[holder] - 1, self->shard[rank], &box);
    }
    return true;
}

static bool add_box(resharder *self, const stored_piece *piece, const sp_transfer *box, int lowest,
                    sp_error *error)
{
    const int reader = self->reader[lowest];
    const int copies = self->dedup ? 1 : sp_mesh_group_size(&self->mesh, self->replicas);
    if (!piece->span) {
        for (int copy = 0; copy < copies; copy++)
            if (!add_live_box(self, piece, *box, self->dedup ? reader : replica(self, lowest, copy),
                              error))
                return false;
        return true;
    }
    if (!count_entries(self, 1 + copies, error))
        return false;
    const int source = sp_transfer_list_add_shard(&self->list, reader, piece->shape);
    self->list.shards.items[source]->span = piece->span;
    for (int copy = 0; copy < copies; copy++) {
        const int rank = self->dedup ? reader : replica(self, lowest, copy);
        sp_transfer_list_add(&self->list, source, self->shard[rank], box);
    }
    return true;
}

/* Cuts the piece where shards meet, from `dim` on. `lowest` is due to the dimensions before. */
static bool cut_piece(resharder *self, const stored_piece *piece, sp_transfer *box, int dim,
                      int lowest, sp_error *error)
{
    if (dim == self->shape.rank)
        return add_box(self, piece, box, lowest, error);
    for (int64_t done = 0; done < piece->shape[dim]; done += box->size[dim]) {
        const sp_location at = sp_index_locate(&self->to, dim, piece->offset[dim] + done);
        box->source_offset[dim] = done;
        box->target_offset[dim] = at.position;
        box->size[dim] = sp_min(at.run, piece->shape[dim] - done);
        if (!cut_piece(self, piece, box, dim + 1, lowest + at.rank, error))
            return false;
    }
    return true;
}

static bool add_piece(resharder *self, const stored_piece *piece, sp_error *error)
{
    const size_t dims = (size_t)self->shape.rank;
    if (!piece->span || piece->n_offset != dims || piece->n_shape != dims)
        return sp_fail(error, SP_INVALID,
                       "a piece needs a span, and an offset and a shape of %zu dimensions", dims);
    bool empty = false;
    for (size_t dim = 0; dim < dims; dim++) {
        if (piece->offset[dim] < 0 || piece->shape[dim] < 0 ||
            piece->shape[dim] > self->shape.size[dim] - piece->offset[dim])
            return sp_fail(error, SP_INVALID, "a piece lies outside dimension %zu", dim);
        empty |= !piece->shape[dim];
    }
    return empty || cut_piece(self, piece, &(sp_transfer){0}, 0, 0, error);
}

static bool add_live_pieces(resharder *self, const stored_tensor *tensor, sp_error *error)
{
    const sp_mesh *mesh = &self->live_mesh;
    if (tensor->n_pieces)
        return sp_fail(error, SP_INVALID, "with a live_mesh, it has a live_layout and no pieces");
    if (!sp_layout_parse(tensor->live_layout, &self->shape, mesh, &self->live_layout, error))
        return sp_fail_in(error, "live_layout");
    memset(self->live_shard, 0, (size_t)sp_mesh_devices(mesh) * sizeof *self->live_shard);
    const sp_distribution from = {&self->shape, mesh, &self->live_layout};
    const sp_axis_set split = sp_layout_axes(&self->live_layout, SP_SPLIT);
    for (int index = 0; index < sp_mesh_group_size(mesh, split); index++) {
        self->holder = sp_mesh_member(mesh, split, index);
        int64_t offset[SP_MAX_RANK] = {0};
        sp_extents local = sp_rank_shape(&from, self->holder);
        if (!sp_extents_elements(&local))
            continue;
        for (int dim = 0; dim < local.rank; dim++) {
            const sp_indices held = sp_indices_of(&from, self->holder, dim);
            const sp_span run = sp_indices_run(&held, 0);
            if (run.length != held.count)
                return sp_fail(error, SP_INVALID,
                               "in the live_layout '%s' a rank has several boxes",
                               tensor->live_layout);
            offset[dim] = run.begin;
        }
        const stored_piece piece = {.offset = offset, .shape = local.size};
        if (!cut_piece(self, &piece, &(sp_transfer){0}, 0, 0, error))
            return false;
    }
    return true;
}

static bool move_tensor(resharder *self, const stored_tensor *tensor, moved_tensor *moved,
                        sp_error *error)
{
    if (!sp_tensor_type_decode(tensor->shape, tensor->n_shape, tensor->dtype, &self->shape,
                               &self->dtype, error) ||
        !sp_layout_parse(tensor->layout, &self->shape, &self->mesh, &self->layout, error))
        return false;
    if (!sp_layout_is_storable(&self->layout))
        return sp_fail(error, SP_INVALID,
                       "a checkpoint cannot hold the layout '%s': it has one box for each rank, "
                       "and no pending reduction; use plain splits, as in S0R",
                       tensor->layout);
    if (!count_entries(self, sp_mesh_devices(&self->mesh), error))
        return false;
    self->replicas = sp_layout_axes(&self->layout, SP_WHOLE);
    self->list = (sp_transfer_list){self->arena, self->shape.rank};
    choose_readers(self);
    add_targets(self, moved);
    if (self->live_shard && !add_live_pieces(self, tensor, error))
        return false;
    if (!self->live_shard && *tensor->live_layout)
        return sp_fail(error, SP_INVALID, "it has a live_layout, but there is no live_mesh");
    for (size_t index = 0; index < tensor->n_pieces; index++)
        if (!add_piece(self, tensor->pieces[index], error))
            return false;
    moved->list = sp_transfer_list_message(&self->list, tensor->name, self->dtype);
    SP_EACH_AXIS (axis, sp_layout_axes(&self->live_layout, SP_PARTIAL))
        moved->list->reduction = self->live_layout.axis[axis].reduction;
    return true;
}

bool sp_handle_plan_reshard(sp_request *request, const void *message, sp_error *error)
{
    const Shardplan__V1__ReshardRequest *asked = message;
    const sp_stop stop = sp_request_stop(request);
    resharder self = {sp_request_arena(request), .dedup = asked->dedup};
    if (!sp_mesh_make(asked->mesh, asked->n_mesh, &self.mesh, error))
        return false;
    if (asked->n_live_mesh) {
        if (!sp_mesh_make(asked->live_mesh, asked->n_live_mesh, &self.live_mesh, error))
            return sp_fail_in(error, "live_mesh");
        self.live_shard = SP_NEW(self.arena, int, sp_mesh_devices(&self.live_mesh));
    }
    self.to = (sp_distribution){&self.shape, &self.mesh, &self.layout};
    self.load = SP_NEW(self.arena, int64_t, sp_mesh_devices(&self.mesh));
    self.reader = SP_NEW(self.arena, int, sp_mesh_devices(&self.mesh));
    self.shard = SP_NEW(self.arena, int, sp_mesh_devices(&self.mesh));

    Shardplan__V1__ReshardResponse answer = SHARDPLAN__V1__RESHARD_RESPONSE__INIT;
    answer.n_tensors = asked->n_tensors;
    answer.tensors = sp_messages_new(
        self.arena, &shardplan__v1__reshard_response__tensor__descriptor, asked->n_tensors);
    for (size_t index = 0; index < asked->n_tensors; index++) {
        if (sp_stop_cancelled(&stop))
            return sp_fail(error, SP_CANCELLED, "cancelled");
        if (!move_tensor(&self, asked->tensors[index], answer.tensors[index], error))
            return sp_fail_in(error, "tensor '%s'", asked->tensors[index]->name);
    }
    sp_request_send(request, &answer);
    return true;
}

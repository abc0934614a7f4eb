#include "daemon/server/meta/describe.h"

#include "daemon/planner/shard/strategy/layout_pair.h"
#include "daemon/server/codec/cluster_codec.h"

#include <string.h>

bool sp_size_decode(sp_symbols *symbols, const Shardplan__V1__Size *message, sp_size *size,
                    sp_error *error)
{
    if (message->kind_case == SHARDPLAN__V1__SIZE__KIND_EXPRESSION)
        return sp_size_parse(symbols, message->expression, SP_CALLERS_NAMES, size, error);
    *size = sp_constant(message->kind_case ? message->value : 0);
    return true;
}

const sp_meta *sp_meta_decode(sp_arena *arena, sp_symbols *symbols,
                              const Shardplan__V1__TensorMeta *message, sp_error *error)
{
    sp_meta *meta = SP_NEW(arena, sp_meta, 1);
    bool read = message->n_shape <= SP_MAX_RANK ||
                sp_fail(error, SP_TOO_LARGE, "a tensor has %zu dimensions; the limit is %d",
                        message->n_shape, SP_MAX_RANK);
    for (size_t i = 0; read && i < message->n_shape; i++)
        read =
            sp_size_decode(symbols, message->shape[i], &meta->shape.dim[meta->shape.rank++], error);
    meta->requires_grad = message->requires_grad;
    return read && sp_dtype_decode(message->dtype, &meta->dtype, error) &&
                   sp_meta_check(arena, symbols, meta, error)
               ? meta
               : NULL;
}

bool sp_distribution_decode(sp_meta_walk *walk, int value,
                            const Shardplan__V1__Distribution *message, sp_error *error)
{
    sp_mesh *mesh = SP_NEW(walk->arena, sp_mesh, 1);
    if (!sp_mesh_make(message->mesh, message->n_mesh, mesh, error))
        return false;
    if (walk->mesh && (mesh->axis_count != walk->mesh->axis_count ||
                       memcmp(mesh->size, walk->mesh->size, message->n_mesh * sizeof(int)) != 0))
        return sp_fail(error, SP_INVALID, "it is on mesh %s, but another tensor is on %s",
                       sp_mesh_text(walk->arena, mesh), sp_mesh_text(walk->arena, walk->mesh));
    sp_layout *layout = SP_NEW(walk->arena, sp_layout, 1);
    const sp_extents shape = sp_extents_of(&walk->metas[value]->shape);
    walk->mesh = mesh;
    walk->layouts[value] = layout;
    if (!sp_layout_parse(message->layout, &shape, mesh, layout, error))
        return false;
    sp_meta_walk_local_shape(walk, walk->metas[value], layout); /* for its guards */
    return true;
}

static Shardplan__V1__Size **encode_shape(const sp_meta_walk *walk, const sp_shape *shape)
{
    Shardplan__V1__Size **sizes = SP_NEW(walk->arena, Shardplan__V1__Size *, shape->rank);
    for (int i = 0; i < shape->rank; i++)
        sizes[i] =
            sp_size_encode(walk->arena, walk->part.graph->symbols, shape->dim[i], SP_CALLERS_NAMES);
    return sizes;
}

static void encode_tensor(const sp_meta_walk *walk, const sp_meta *meta, const sp_layout *layout,
                          Shardplan__V1__DescribedTensor *tensor)
{
    tensor->meta = sp_message_new(walk->arena, &shardplan__v1__tensor_meta__descriptor);
    tensor->meta->n_shape = (size_t)meta->shape.rank;
    tensor->meta->shape = encode_shape(walk, &meta->shape);
    tensor->meta->dtype = (char *)sp_dtype_name(meta->dtype);
    tensor->meta->requires_grad = meta->requires_grad;
    if (!walk->mesh)
        return;
    const sp_shape local = sp_meta_walk_local_shape(walk, meta, layout);
    Shardplan__V1__Distribution *distribution = tensor->distribution =
        sp_message_new(walk->arena, &shardplan__v1__distribution__descriptor);
    sp_mesh_encode(walk->arena, walk->mesh, &distribution->mesh, &distribution->n_mesh);
    distribution->layout = (char *)sp_layout_text(walk->arena, layout, local.rank);
    distribution->n_local_shape = (size_t)local.rank;
    distribution->local_shape = encode_shape(walk, &local);
}

void sp_describe(sp_describer *describer, const sp_meta *meta, const sp_layout *layout,
                 Shardplan__V1__DescribedTensor *tensor)
{
    const void *const key[] = {meta, layout};
    void **first = sp_intern_value(&describer->described, key, sizeof key);
    if (!*first)
        encode_tensor(describer->walk, meta, layout, *first = tensor);
    tensor->meta = ((const Shardplan__V1__DescribedTensor *)*first)->meta;
    tensor->distribution = ((const Shardplan__V1__DescribedTensor *)*first)->distribution;
}

void sp_describe_value(sp_describer *describer, int value, Shardplan__V1__DescribedTensor *tensor)
{
    sp_describe(describer, describer->walk->metas[value], describer->walk->layouts[value], tensor);
}

void sp_describe_gradient(sp_describer *describer, int value, const sp_layout *layout,
                          Shardplan__V1__DescribedTensor *tensor)
{
    sp_meta meta = *describer->walk->metas[value];
    meta.requires_grad = false;
    if (layout)
        encode_tensor(describer->walk, &meta, layout, tensor);
}

static void encode_redistribution(const sp_meta_walk *walk, const sp_network *network,
                                  const sp_needed_layout *needed,
                                  Shardplan__V1__NeededRedistribution *message)
{
    const sp_node *node = &walk->part.graph->nodes[needed->node];
    const int value = node->operands[needed->operand];
    const sp_meta *meta = walk->metas[value];
    const sp_routed_tensor tensor = {network, sp_extents_of(&meta->shape),
                                     sp_dtype_bytes(meta->dtype)};
    message->tensor = (char *)walk->part.graph->values[value].name;
    message->consumer = (char *)node->name;
    message->operand = (uint32_t)needed->operand;
    message->from = (char *)sp_layout_text(walk->arena, walk->layouts[value], meta->shape.rank);
    message->to = (char *)sp_layout_text(walk->arena, needed->layout, meta->shape.rank);
    sp_meta_walk_local_shape(walk, meta, needed->layout); /* for its guards */
    sp_route route;
    if (sp_route_find(&tensor, walk->layouts[value], needed->layout, &route)) {
        message->n_steps = (size_t)route.step_count;
        message->steps = sp_steps_encode(walk->arena, &route, meta->shape.rank);
    }
}

Shardplan__V1__NeededRedistribution **sp_describe_redistributions(const sp_meta_walk *walk,
                                                                  size_t *count)
{
    sp_cluster cluster;
    sp_error never;
    *count = (size_t)walk->needed.count;
    if (!*count)
        return NULL;
    sp_cluster_decode(NULL, &cluster, &never);
    const sp_network network = sp_network_make(&cluster, walk->mesh);
    Shardplan__V1__NeededRedistribution **messages =
        sp_messages_new(walk->arena, &shardplan__v1__needed_redistribution__descriptor, *count);
    for (size_t i = 0; i < *count; i++)
        encode_redistribution(walk, &network, &walk->needed.items[i], messages[i]);
    return messages;
}

Shardplan__V1__Symbol **sp_describe_symbols(const sp_meta_walk *walk, size_t *count)
{
    const sp_symbols *symbols = walk->part.graph->symbols;
    *count = (size_t)sp_symbol_count(symbols);
    Shardplan__V1__Symbol **messages =
        sp_messages_new(walk->arena, &shardplan__v1__symbol__descriptor, *count);
    for (size_t i = 0; i < *count; i++) {
        const sp_symbol *symbol = sp_symbol_at(symbols, (int)i);
        messages[i]->name = (char *)symbol->name;
        messages[i]->hint = symbol->hint;
        messages[i]->min = symbol->range.low;
        messages[i]->max = symbol->range.high;
        if (symbol->has_hint)
            messages[i]->example_case = SHARDPLAN__V1__SYMBOL__EXAMPLE_HINT;
        if (symbol->range.high != INT64_MAX)
            messages[i]->upper_case = SHARDPLAN__V1__SYMBOL__UPPER_MAX;
    }
    return messages;
}

char **sp_describe_guards(const sp_meta_walk *walk, size_t *count)
{
    sp_symbols *symbols = walk->part.graph->symbols;
    *count = (size_t)sp_guard_count(symbols);
    char **guards = SP_NEW(walk->arena, char *, *count);
    for (size_t i = 0; i < *count; i++)
        guards[i] = (char *)sp_guard_text(symbols, (int)i);
    return guards;
}

#include "daemon/server/codec/cluster_codec.h"

#include "base/checked.h"
#include "proto/message.h"

static void replace_if_given(double *figure, double given)
{
    if (given != 0)
        *figure = given;
}

static void decode_link(const Shardplan__V1__Link *message, double efficiency, sp_link *link)
{
    replace_if_given(&link->efficiency, efficiency);
    if (message) {
        replace_if_given(&link->efficiency, message->efficiency);
        replace_if_given(&link->bytes_per_second, message->bytes_per_second);
        replace_if_given(&link->latency_seconds, message->latency_seconds);
    }
}

bool sp_cluster_decode(const Shardplan__V1__Cluster *message, sp_cluster *cluster, sp_error *error)
{
    if (!sp_cluster_builtin(message && *message->profile ? message->profile : "h100", cluster,
                            error))
        return false;
    if (!message)
        return true;
    if (message->devices_per_host)
        cluster->devices_per_host = (int)sp_min(message->devices_per_host, INT32_MAX);
    if (message->memory_bytes)
        cluster->memory_bytes = message->memory_bytes;
    replace_if_given(&cluster->memory_bytes_per_second, message->memory_bytes_per_second);
    if (message->host_memory_bytes)
        cluster->host_memory_bytes = message->host_memory_bytes;
    replace_if_given(&cluster->offload_bytes_per_second, message->offload_bytes_per_second);
    replace_if_given(&cluster->float16_flops, message->float16_flops);
    replace_if_given(&cluster->float32_flops, message->float32_flops);
    replace_if_given(&cluster->float64_flops, message->float64_flops);
    replace_if_given(&cluster->flops_efficiency, message->flops_efficiency);
    replace_if_given(&cluster->bandwidth_efficiency, message->bandwidth_efficiency);
    replace_if_given(&cluster->attention_efficiency, message->attention_efficiency);
    replace_if_given(&cluster->host_op_seconds, message->host_op_seconds);
    replace_if_given(&cluster->host_collective_seconds, message->host_collective_seconds);
    replace_if_given(&cluster->launch_seconds, message->launch_seconds);
    replace_if_given(&cluster->collective_seconds, message->collective_seconds);
    if (message->overlap_if_given_case == SHARDPLAN__V1__CLUSTER__OVERLAP_IF_GIVEN_OVERLAP)
        cluster->overlap = message->overlap;
    if (message->switch_reduction != 0 ||
        (message->within_host && message->within_host->bytes_per_second != 0))
        cluster->switch_reduction = message->switch_reduction;
    decode_link(message->within_host, message->bandwidth_efficiency, &cluster->within_host);
    decode_link(message->between_hosts, message->bandwidth_efficiency, &cluster->between_hosts);
    return sp_cluster_check(cluster, error);
}

static Shardplan__V1__Link *encode_link(sp_arena *arena, const sp_link *link)
{
    Shardplan__V1__Link *message = sp_message_new(arena, &shardplan__v1__link__descriptor);
    message->bytes_per_second = link->bytes_per_second;
    message->latency_seconds = link->latency_seconds;
    message->efficiency = link->efficiency;
    return message;
}

Shardplan__V1__Cluster *sp_cluster_encode(sp_arena *arena, const sp_cluster *cluster)
{
    Shardplan__V1__Cluster *message = sp_message_new(arena, &shardplan__v1__cluster__descriptor);
    message->profile = sp_strdup(arena, cluster->name);
    message->devices_per_host = (uint32_t)cluster->devices_per_host;
    message->memory_bytes = cluster->memory_bytes;
    message->memory_bytes_per_second = cluster->memory_bytes_per_second;
    message->float16_flops = cluster->float16_flops;
    message->float32_flops = cluster->float32_flops;
    message->float64_flops = cluster->float64_flops;
    message->flops_efficiency = cluster->flops_efficiency;
    message->bandwidth_efficiency = cluster->bandwidth_efficiency;
    message->attention_efficiency = cluster->attention_efficiency;
    message->host_op_seconds = cluster->host_op_seconds;
    message->host_collective_seconds = cluster->host_collective_seconds;
    message->launch_seconds = cluster->launch_seconds;
    message->collective_seconds = cluster->collective_seconds;
    message->overlap_if_given_case = SHARDPLAN__V1__CLUSTER__OVERLAP_IF_GIVEN_OVERLAP;
    message->overlap = cluster->overlap;
    message->switch_reduction = cluster->switch_reduction;
    message->offload_bytes_per_second = cluster->offload_bytes_per_second;
    message->host_memory_bytes = cluster->host_memory_bytes;
    message->within_host = encode_link(arena, &cluster->within_host);
    message->between_hosts = encode_link(arena, &cluster->between_hosts);
    return message;
}

void sp_mesh_encode(sp_arena *arena, const sp_mesh *mesh, int64_t **sizes, size_t *count)
{
    *count = (size_t)mesh->axis_count;
    *sizes = SP_NEW(arena, int64_t, *count);
    for (int axis = 0; axis < mesh->axis_count; axis++)
        (*sizes)[axis] = mesh->size[axis];
}

Shardplan__V1__Step **sp_steps_encode(sp_arena *arena, const sp_route *route, int rank)
{
    Shardplan__V1__Step **messages =
        sp_messages_new(arena, &shardplan__v1__step__descriptor, (size_t)route->step_count);
    for (int index = 0; index < route->step_count; index++) {
        const sp_step *step = &route->steps[index];
        Shardplan__V1__Step *message = messages[index];
        message->kind = (Shardplan__V1__Step__Kind)step->kind;
        message->axes = SP_NEW(arena, uint32_t, SP_MAX_AXES);
        SP_EACH_AXIS (axis, step->axes)
            message->axes[message->n_axes++] = (uint32_t)axis;
        message->to = (char *)sp_layout_text(arena, &step->to, rank);
        message->bytes = step->bytes;
        message->seconds = step->seconds;
    }
    return messages;
}

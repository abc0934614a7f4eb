/* What a mesh's groups get from a cluster's links. Ranks fill the hosts in order. */
#include "daemon/planner/cost/cluster.h"

#include "base/checked.h"

#include <math.h>

/* The share of a ring's rate that a tree reaches. */
static const double TREE_EFFICIENCY = 0.35;

/* How many members of a group are sure to share a host. */
static int members_per_host(const sp_mesh *mesh, sp_axis_set axes, int devices_per_host)
{
    if (sp_mesh_devices(mesh) <= devices_per_host)
        return sp_mesh_group_size(mesh, axes);
    int members = 1, room = devices_per_host;
    for (int axis = mesh->axis_count - 1; axis >= 0;) {
        /* Neighbouring axes that are all in the group, or all outside it, act as one. */
        const bool inside = sp_axis_in(axes, axis);
        int size = 1;
        while (axis >= 0 && (sp_axis_in(axes, axis) == inside || mesh->size[axis] == 1))
            size *= mesh->size[axis--];
        const int together = (int)sp_gcd(size, room);
        members *= inside ? together : 1;
        room = together == size ? room / size : 1;
    }
    return members;
}

/* A tree's depth. In integers, so that it is the same with every C library. */
static int hops(int members)
{
    int depth = 0;
    while (1 << depth < members)
        depth++;
    return depth;
}

/* NCCL passes shares round rings, as many as a host has members, each of which leaves the host by
 * another member's port. The ranks move in step, at the pace of the slowest hop. */
static void use_rings(const sp_cluster *cluster, int per_host, double near, double far,
                      struct sp_group *group)
{
    const bool leaves_host = per_host < group->size;
    const sp_link *slowest = leaves_host ? &cluster->between_hosts : &cluster->within_host;
    group->bytes_per_second =
        leaves_host ? (per_host > 1 ? fmin(near, per_host * far) : far) : near;
    group->latency_seconds =
        cluster->collective_seconds + (group->size - 1) * slowest->latency_seconds;
}

static struct sp_group group_of(const sp_cluster *cluster, int size, int per_host)
{
    const double near = cluster->within_host.bytes_per_second * cluster->within_host.efficiency;
    const double far = cluster->between_hosts.bytes_per_second * cluster->between_hosts.efficiency;
    if (size == 1)
        return (struct sp_group){1, near, near, near};
    const int hosts = size / per_host;
    /* For each byte that a member contributes. In a gather it fetches one from each other host,
     * over its own link, and then the members of a host exchange what they fetched. */
    const double gather = (hosts - 1) / far + (size - hosts) / near;
    /* In an all-to-all every byte has one receiver, and both kinds of link work at once. */
    const double all_to_all = fmax((size - per_host) / far, (per_host - 1) / near);
    const double tree_latency = cluster->collective_seconds +
                                hops(per_host) * cluster->within_host.latency_seconds +
                                hops(hosts) * cluster->between_hosts.latency_seconds;
    struct sp_group group = {
        .size = size,
        .bytes_per_second = (size - 1) / gather,
        .all_to_all_bytes_per_second = (size - 1) / all_to_all,
        .direct_bytes_per_second = hosts > 1 ? far : near,
        .latency_seconds = tree_latency,
        .tree_latency_seconds = tree_latency,
        .is_in_one_host = hosts == 1,
    };
    if (cluster->is_gpu)
        use_rings(cluster, per_host, near, far, &group);
    return group;
}

sp_network sp_network_make(const sp_cluster *cluster, const sp_mesh *mesh)
{
    sp_network network = {cluster, *mesh};
    for (sp_axis_set axes = 0; axes < 1U << SP_MAX_AXES; axes++)
        network.group[axes] = group_of(cluster, sp_mesh_group_size(mesh, axes),
                                       members_per_host(mesh, axes, cluster->devices_per_host));
    return network;
}

/* A reduce-scatter and a gather, started once; or up and down a tree, or through the host's
 * switch, whichever is fastest. */
double sp_all_reduce_seconds(const sp_network *network, sp_axis_set axes, double bytes)
{
    const struct sp_group *group = &network->group[axes];
    if (group->size == 1)
        return 0;
    const double sending = bytes / group->bytes_per_second;
    const double ring = group->latency_seconds + sending * (group->size - 1) / group->size;
    const double tree = group->tree_latency_seconds + sending / TREE_EFFICIENCY;
    const sp_cluster *cluster = network->cluster;
    const double seconds = 2 * fmin(ring, tree) - cluster->collective_seconds;
    const double switched = cluster->switch_reduction * cluster->within_host.bytes_per_second;
    if (!group->is_in_one_host || !(switched > 0))
        return seconds;
    return fmin(seconds,
                2 * group->latency_seconds - cluster->collective_seconds + bytes / switched);
}

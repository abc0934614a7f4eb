/* Clusters, meshes and steps, to and from their messages. */
#pragma once

#include "daemon/planner/layout/route.h"
#include "shardplan/v1/plan.pb-c.h"

/* Fills in what the message leaves out, and checks the result. NULL is the default cluster. */
bool sp_cluster_decode(const Shardplan__V1__Cluster *message, sp_cluster *cluster, sp_error *error);
/* With every figure. */
Shardplan__V1__Cluster *sp_cluster_encode(sp_arena *arena, const sp_cluster *cluster);

/* Fills a repeated field. sp_mesh_make is the way back. */
void sp_mesh_encode(sp_arena *arena, const sp_mesh *mesh, int64_t **sizes, size_t *count);

/* For a repeated field of route->step_count steps, of a tensor with `rank` dimensions. */
Shardplan__V1__Step **sp_steps_encode(sp_arena *arena, const sp_route *route, int rank);

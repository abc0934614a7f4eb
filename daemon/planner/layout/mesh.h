/* A mesh of devices. Ranks are numbered row-major; the last axis has the fastest links. */
#pragma once

#include "base/arena.h"

enum { SP_MAX_AXES = 4, SP_MAX_DEVICES = 1 << 20 };

typedef unsigned sp_axis_set; /* bit a: mesh axis a */

typedef struct sp_mesh {
    int axis_count;
    int size[SP_MAX_AXES];
} sp_mesh;

/* Checks sizes that came from a user. */
bool sp_mesh_make(const int64_t *sizes, size_t count, sp_mesh *mesh, sp_error *error);
const char *sp_mesh_text(sp_arena *arena, const sp_mesh *mesh);
int sp_mesh_devices(const sp_mesh *mesh);
/* How many devices a group over these axes has. */
int sp_mesh_group_size(const sp_mesh *mesh, sp_axis_set axes);
/* How far apart the ranks of two neighbours along `axis` are. */
int sp_mesh_stride(const sp_mesh *mesh, int axis);
int sp_mesh_coordinate(const sp_mesh *mesh, int rank, int axis);
/* Member `index` of rank 0's group over these axes, in ascending order. Ranks add up: any group's
 * members are its first rank plus these. */
int sp_mesh_member(const sp_mesh *mesh, sp_axis_set axes, int index);

static inline bool sp_axis_in(sp_axis_set axes, int axis)
{
    return axes >> axis & 1;
}

/* Runs the next statement with `axis` set to each of `axes`, ascending. */
#define SP_EACH_AXIS(axis, axes)                                                                   \
    for (int rest_##axis = (int)(axes), axis;                                                      \
         rest_##axis && ((axis) = __builtin_ctz(rest_##axis) % SP_MAX_AXES, true);                 \
         rest_##axis &= rest_##axis - 1)

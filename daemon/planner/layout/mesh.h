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

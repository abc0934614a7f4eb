/* A LayoutChange message, checked and ready to lower. */
#pragma once

#include "daemon/planner/layout/lower.h"
#include "shardplan/v1/route.pb-c.h"

typedef struct sp_change {
    sp_extents shape;
    sp_dtype dtype;
    sp_mesh mesh, to_mesh;
    sp_layout from, to;
    sp_lowering lowering; /* points into this struct */
    bool same_ranks;
    int process_count; /* above every process's number */
} sp_change;

/* A tensor whose bytes fit 63 bits. An empty dtype is float32. */
bool sp_tensor_type_decode(const int64_t *sizes, size_t rank, const char *dtype_name,
                           sp_extents *shape, sp_dtype *dtype, sp_error *error);
bool sp_change_decode(sp_arena *arena, const Shardplan__V1__LayoutChange *message,
                      const uint32_t *hosts, size_t host_count, sp_change *change, sp_error *error);

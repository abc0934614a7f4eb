/* One member's part in a change of layout: its list, its data, and what it must end up with. */
#pragma once

#include "daemon/planner/layout/lower.h"
#include "tests/gpu/crew.h"

typedef struct change {
    sp_extents shape;
    sp_dtype dtype;
    sp_mesh mesh, to_mesh;
    sp_layout from, to; /* `to` has no partials */
    /* With `to_mesh`: the process of its rank 0. */
    int first_receiver;
    const int *hosts;
} change;

/* NULL for `to_mesh` means the same ranks; another mesh's processes follow the first's. */
change change_of(const char *shape, const char *mesh, const char *from, const char *to_mesh,
                 const char *to);

typedef struct part {
    Shardplan__V1__TensorTransfers *list;
    /* Every member has both, but they may be empty. */
    char *source, *target, *expected;
    size_t source_bytes, target_bytes;
} part;

part part_of(const member *self, sp_arena *arena, const change *wanted);

typedef struct prepared {
    sp_batch *batch;
    void **shards;
} prepared;

prepared prepare_parts(const member *self, sp_arena *arena, const part *parts, int count);
/* Where the member's engine finds this memory. */
void *shard_at(const member *self, void *memory);
/* Compares the target, and the guard bytes behind it. It then spoils the target for another run. */
bool has_arrived(const part *mine);

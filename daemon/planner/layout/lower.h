/* Lowers a change of layout to transfers of boxes, within a mesh or between two.
 *
 * Each rank receives exactly what it lacks, once, from a rank on its own host if possible.
 * Replicas take turns at sending. A reduction has two phases: the ranks that want a box each reduce
 * a part of it, from its terms in rank order, and then pass their parts on. Nothing needs scratch
 * memory.
 *
 * Lowered by itself, a route's step sends exactly its bytes. A whole route sends no more. */
#pragma once

#include "daemon/planner/layout/indices.h"

enum { SP_EVERY_PROCESS = -1 };

/* The most transfers, local ones included, that one lowering makes. */
enum { SP_MAX_TRANSFERS = 1 << 22 };

typedef struct sp_lowering {
    /* Of one shape. With the same `mesh` pointer and no `to_processes`, they are the same ranks:
     * only then can an axis stay partial. */
    sp_distribution from, to;
    /* By rank, its process. NULL: the ranks' own numbers, and for another mesh those that follow
     * the first mesh's. */
    const int *from_processes, *to_processes;
    /* By process, its host. With this, a box crosses to a host once, and is passed on there. */
    const int *hosts;
    /* Without `hosts`: processes fill hosts of this size in order. 0: there is one host. */
    int processes_per_host;
} sp_lowering;

int sp_source_process(const sp_lowering *lowering, int rank);
int sp_target_process(const sp_lowering *lowering, int rank);
int sp_process_host(const sp_lowering *lowering, int process);

typedef struct sp_transfer {
    int source, target; /* ranks */
    int source_process, target_process;
    /* `source` is a rank of `to`, and passes on what it got in the first phase. */
    bool second_phase;
    int terms; /* 2 or more: one of as many consecutive transfers that are reduced into one box */
    int64_t size[SP_MAX_RANK], offset[SP_MAX_RANK];
    int64_t source_offset[SP_MAX_RANK], target_offset[SP_MAX_RANK]; /* in the local tensors */
} sp_transfer;

typedef void sp_transfer_sink(void *context, const sp_transfer *transfer);

/* Gives `sink` every transfer, also those within a process. Where `to` becomes a partial sum, the
 * elements that no transfer writes must be zero. */
bool sp_lower(sp_arena *arena, const sp_lowering *lowering, sp_transfer_sink *sink, void *context,
              sp_error *error);
/* Those of the same transfers that `process` sends or receives, in the same order, without working
 * out the others. The limit is on these alone. */
bool sp_lower_for(sp_arena *arena, const sp_lowering *lowering, int64_t process,
                  sp_transfer_sink *sink, void *context, sp_error *error);

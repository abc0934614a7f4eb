/* Chunking: runs parts of a forward pass slice by slice, so that its activations keep to a budget.
 * See docs/chunking.md. */
#pragma once

#include "base/stop.h"
#include "daemon/planner/cost/cluster.h"
#include "daemon/planner/graph/graph.h"
#include "daemon/planner/program/program.h"

/* Part of the cache key. Raise it when an answer changes. */
enum { SP_CHUNK_VERSION = 2 };

typedef struct sp_chunking {
    sp_program program; /* with its loops */
    int64_t peak_bytes_before, peak_bytes;
    double extra_seconds;
} sp_chunking;

/* A loop of the caller's choice: along a dimension of a value, within a range of nodes. */
typedef struct sp_chunk_pin {
    int first_node, last_node, value, dim;
    int64_t chunk_size;
} sp_chunk_pin;

/* The graph's program, unless its tensors are too large to count. */
bool sp_chunkable_program(sp_arena *arena, const sp_graph *graph, sp_program *program,
                          sp_error *error);

/* The fastest loops found that keep to the budget. False if it finds none. */
bool sp_chunk_within(sp_arena *arena, const sp_cluster *cluster, const sp_stop *stop,
                     const sp_program *program, int64_t budget, sp_chunking *chunking);
/* The same, or else the loops with the smallest peak found; any budget from that peak on is met. */
sp_chunking sp_chunk(sp_arena *arena, const sp_cluster *cluster, const sp_stop *stop,
                     const sp_program *program, int64_t budget);
/* `program` is the graph's. */
bool sp_chunk_as_pinned(sp_arena *arena, const sp_cluster *cluster, const sp_graph *graph,
                        const sp_program *program, const sp_chunk_pin *pin, sp_chunking *chunking,
                        sp_error *error);
/* Says where the peak is, and what is held whole there and why. */
const char *sp_chunk_obstacles(sp_arena *arena, const sp_cluster *cluster, const sp_graph *graph,
                               const sp_chunking *chunking);

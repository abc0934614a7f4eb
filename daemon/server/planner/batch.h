/* A graph with a symbolic batch, at any number of rows. */
#pragma once

#include "daemon/planner/graph/build.h"

typedef struct sp_batched_source {
    sp_source source;
    sp_graph_options options;
    SP_LIST(const char *) symbols; /* that are the batch */
} sp_batched_source;

/* `graph` is the source's under `options`. Fails unless its batch is a symbol. */
bool sp_find_batch(sp_arena *arena, const sp_source *source, const sp_graph_options *options,
                   const sp_graph *graph, sp_batched_source *batched, sp_error *error);
bool sp_graph_of_rows(sp_arena *arena, const sp_batched_source *batched, int64_t rows,
                      const sp_graph **graph, sp_error *error);
bool sp_is_batch_symbol(const sp_batched_source *batched, const char *name);

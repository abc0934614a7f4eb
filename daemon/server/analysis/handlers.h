/* The RPCs of analysis.proto, and what they share. */
#pragma once

#include "daemon/planner/graph/graph.h"
#include "daemon/planner/program/program.h"
#include "daemon/server/service.h"
#include "shardplan/v1/analysis.pb-c.h"

bool sp_handle_trace(sp_request *request, const void *message, sp_error *error);
bool sp_handle_chunk(sp_request *request, const void *message, sp_error *error);
bool sp_handle_partition(sp_request *request, const void *message, sp_error *error);

/* The graph of one forward pass without gradients. */
bool sp_forward_graph_parse(sp_arena *arena, sp_bytes message,
                            const Shardplan__V1__GraphOptions *options, const sp_graph **graph,
                            sp_error *error);
/* `message` may be NULL. In a graph without nodes, `*last` is -1. */
bool sp_node_range_decode(sp_arena *arena, const sp_graph *graph,
                          const Shardplan__V1__NodeRange *message, int *first, int *last,
                          sp_error *error);

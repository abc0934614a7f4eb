/* Between the messages of graph.proto and the planner's structs. Strings are shared, not copied. */
#pragma once

#include "daemon/planner/graph/build.h"
#include "proto/message.h"
#include "shardplan/v1/graph.pb-c.h"

/* For a packed method: unpacks a request but for its field `graph`, which stays packed. */
void *sp_graph_request_unpack(sp_arena *arena, const ProtobufCMessageDescriptor *type,
                              sp_bytes request, sp_bytes *graph, sp_error *error);
/* Reads a packed Graph. An empty one is an error. */
bool sp_source_parse(sp_arena *arena, sp_bytes message, sp_source *source, sp_error *error);
/* sp_source_parse, then sp_graph_build. */
bool sp_graph_parse(sp_arena *arena, sp_bytes message, const sp_graph_options *options,
                    const sp_graph **graph, sp_error *error);

/* `message` may be NULL. What it has no field for is left zeroed. */
sp_graph_options sp_graph_options_decode(sp_arena *arena,
                                         const Shardplan__V1__GraphOptions *message);

bool sp_dtype_decode(const char *name, sp_dtype *dtype, sp_error *error);
/* Without "torch.ops."; "aten.relu" becomes "aten.relu.default". */
const char *sp_op_decode(sp_arena *arena, const char *name);
sp_source_symbol sp_symbol_decode(const Shardplan__V1__Symbol *message);

/* For plans: tensors become Item.operand, and symbolic sizes are spelt canonically. */
Shardplan__V1__Argument *sp_argument_encode(sp_arena *arena, sp_symbols *symbols,
                                            const sp_argument *argument);
Shardplan__V1__Size *sp_size_encode(sp_arena *arena, sp_symbols *symbols, sp_size size,
                                    sp_spelling spelling);

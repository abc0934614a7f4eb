/* Graphs for C tests; link `graphs_dep`. Unless they take an error, these fail the test.
 *
 * The text form has a statement a line, or ';' between statements:
 *
 *     symbol s0 = 8 in 2..64        the hint and the range are optional
 *     input x f32[s0,16]            also: param (requires grad), buffer, constant
 *     input y bf16[4] grad
 *     param w f32[32,16]            its target is its name; may end `frozen`, `tied NAME`
 *     h = linear(x, w) @layers.0    "linear" is aten.linear.default; @ gives the module
 *     a, b = split.Tensor(h, 16, dim=1)
 *     c = my.op.default(a) : f32[s0,16]          recorded meta
 *     mutate y c                    as a functionalised export's signature says it
 *     return c, b
 *
 * Arguments: names, integers, 2.0, true, false, none, "text", float32, [lists]. A line `body`
 * starts a subgraph, whose inputs have no type; `body1` as an argument is the first. */
#pragma once

#include "daemon/planner/graph/build.h"

/* "gpt2" is tests/data/models/gpt2.pt2; a name with .pt2 is a path. `options` may be NULL. */
const char *test_model_path(sp_arena *arena, const char *name);
const sp_source *test_model_source(sp_arena *arena, const char *name);
const sp_graph *test_model(sp_arena *arena, const char *name, const sp_graph_options *options);

const sp_source *test_source(sp_arena *arena, const char *text);
const sp_graph *test_graph(sp_arena *arena, const char *text, const sp_graph_options *options);

/* A line a node, "h = aten.linear.default(x, w) : float32[s0,32]", then writes and results. */
const char *test_graph_text(sp_arena *arena, const sp_graph *graph);

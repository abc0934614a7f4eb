/* Plans, to and from the messages of plan.proto. */
#pragma once

#include "daemon/planner/program/order.h"
#include "proto/plan_check.h"
#include "shardplan/v1/planner.pb-c.h"

/* All but the key, cluster, options and names. */
Shardplan__V1__Plan *sp_plan_encode(sp_arena *arena, const sp_plan *plan);
Shardplan__V1__PlanNames *sp_names_encode(sp_arena *arena, const sp_graph *graph);
/* `pin_numbers` is from sp_resolve_pins. */
void sp_pin_names_encode(sp_arena *arena, const sp_graph *graph, const sp_plan_settings *settings,
                         const int *pin_numbers, Shardplan__V1__PlanNames *names);
Shardplan__V1__Strategy *sp_strategy_encode(sp_arena *arena, const sp_graph *graph,
                                            const sp_plan_strategy *strategy);
Shardplan__V1__ListedStrategy *sp_listed_strategy_encode(sp_arena *arena, const sp_graph *graph,
                                                         const sp_plan_strategy *strategy);
Shardplan__V1__TensorType *sp_placed_type_encode(sp_arena *arena, const sp_plan *plan, int value);
/* A tensor's type alone, whole on every rank. */
Shardplan__V1__TensorType *sp_type_encode(sp_arena *arena, sp_symbols *symbols, const sp_meta *meta,
                                          sp_value_kind kind);

/* Reads the decisions and figures, against `graph`, but checks only that they are in range. */
bool sp_plan_decode(sp_arena *arena, const Shardplan__V1__Plan *message, const sp_graph *graph,
                    sp_plan *plan, sp_error *error);
/* Whether a decoded plan's tensors have the graph's types and attributes. */
bool sp_plan_check_tensors(sp_arena *arena, const Shardplan__V1__Plan *message, sp_plan *plan,
                           sp_error *error);
/* Reads all of it, and checks it. Returns its order, or NULL. A plan without a program gets one.
 * `*peak_bytes` is as simulated, or 0. */
const sp_work_order *sp_plan_read(sp_arena *arena, const Shardplan__V1__Plan *message,
                                  const sp_graph *graph, const sp_plan_settings *settings,
                                  int64_t *peak_bytes, sp_error *error);

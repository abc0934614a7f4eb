/* Plans, to and from the messages of plan.proto. */
#pragma once

#include "daemon/planner/program/plan.h"
#include "shardplan/v1/planner.pb-c.h"

enum { SP_PLAN_FORMAT_VERSION = 1 };

/* All but the key, cluster, options and names. */
Shardplan__V1__Plan *sp_plan_encode(sp_arena *arena, const sp_plan *plan);
Shardplan__V1__PlanNames *sp_names_encode(sp_arena *arena, const sp_graph *graph);
Shardplan__V1__Strategy *sp_strategy_encode(sp_arena *arena, const sp_graph *graph,
                                            const sp_plan_strategy *strategy);
Shardplan__V1__ListedStrategy *sp_listed_strategy_encode(sp_arena *arena, const sp_graph *graph,
                                                         const sp_plan_strategy *strategy);
/* A tensor's type alone, whole on every rank. */
Shardplan__V1__TensorType *sp_type_encode(sp_arena *arena, sp_symbols *symbols, const sp_meta *meta,
                                          sp_value_kind kind);

/* Reads what the verifier checks, against `graph`. Afterwards every index is in range. */
bool sp_plan_decode(sp_arena *arena, const Shardplan__V1__Plan *message, const sp_graph *graph,
                    sp_plan *plan, sp_error *error);
/* Whether the message's shapes, dtypes and arguments are the graph's. It has been decoded. */
bool sp_plan_matches_graph(sp_arena *arena, const Shardplan__V1__Plan *message, const sp_plan *plan,
                           sp_error *error);

/* PlanOptions, to and from the planner's settings. */
#pragma once

#include "daemon/planner/graph/build.h"
#include "daemon/planner/program/settings.h"
#include "shardplan/v1/plan.pb-c.h"

typedef struct sp_decoded_options {
    sp_plan_settings settings;
    sp_graph_options graph;
    /* With defaults filled in, one spelling for each value, and no pins. */
    Shardplan__V1__PlanOptions *normal;
} sp_decoded_options;

/* Any of the messages may be NULL. */
bool sp_options_decode(sp_arena *arena, const Shardplan__V1__PlanOptions *options,
                       const Shardplan__V1__GraphOptions *graph_options,
                       const Shardplan__V1__Cluster *cluster, sp_decoded_options *decoded,
                       sp_error *error);

/* Adds a warning for each option that has nothing to act on. */
void sp_warn_of_idle_options(sp_arena *arena, const sp_graph *graph,
                             const sp_plan_settings *settings, Shardplan__V1__PlanNames *names);

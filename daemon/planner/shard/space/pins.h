/* Resolves the user's pins, from names to values. */
#pragma once

#include "daemon/planner/graph/graph.h"
#include "daemon/planner/layout/layout.h"
#include "daemon/planner/program/settings.h"

/* By value: its normalised layout, or NULL. NULL altogether on an error.
 * `*numbers` says by value which pin that is, from 1. */
const sp_layout *const *sp_resolve_pins(sp_arena *arena, const sp_graph *graph, const sp_mesh *mesh,
                                        const sp_plan_settings *settings, const int **numbers,
                                        sp_error *error);

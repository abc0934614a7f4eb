/* Planning in tests: on the h100 profile, for graphs in the notation of tests/support/graphs.h. */
#pragma once

#include "daemon/planner/shard/shard.h"
#include "tests/support/graphs.h"
#include "tests/support/test.h"

sp_plan_settings test_settings(void);
sp_mesh test_mesh(const char *text);
/* `pins` is "GLOB=LAYOUT GLOB=LAYOUT". NULL on failure. */
const sp_plan *try_plan(sp_arena *arena, const sp_graph *graph, const char *mesh, const char *pins,
                        sp_plan_settings settings, sp_error *error);
/* With the default settings; fails the test. */
const sp_plan *plan_of(sp_arena *arena, const char *graph, const char *mesh, const char *pins);

const char *layout_of(sp_arena *arena, const sp_plan *plan, const char *tensor);
/* Each redistribution of the tensor as "FROM>TO steps / backward steps", with "; " between. */
const char *moves_of(sp_arena *arena, const sp_plan *plan, const char *tensor);

/* A Plan message from a file or a peer may hold anything. */
#pragma once

#include "base/error.h"
#include "shardplan/v1/plan.pb-c.h"

enum { SP_NEWEST_PLAN_FORMAT = 3 };
/* See PlanOptions.graph_version. */
enum { SP_NEWEST_GRAPH_VERSION = 2 };

/* Afterwards its parts are there and its indices are in range; so are those of its names, if it
 * has any. NULL is an error, and so is a newer format. */
bool sp_plan_check_indices(const Shardplan__V1__Plan *plan, sp_error *error);

/* What a plan recomputes and offloads, for the reports. */
#pragma once

#include "client/cli/planner/report.h"

/* Of entry `i` of its recomputed blocks. */
const char *sp_recomputation_level(const sp_plan_message *plan, size_t i);
void sp_print_savings(sp_cli *cli, const sp_plan_message *plan);
/* The keys `recomputed_blocks`, `recomputation`, `offload` and `host_bytes`. */
void sp_json_savings(sp_json *json, const sp_plan_message *plan);

/* A plan's stages, and the candidates that it beat. */
#pragma once

#include "client/cli/command.h"
#include "client/cli/planner/view.h"

/* `pipeline`, `microbatches`, `microbatch_size` and `candidates`, into an open object. */
void sp_json_pipeline_keys(sp_json *json, const sp_plan_message *plan);

/* A table for the text and for the page. It has no cells where the plan has nothing to show. */
typedef struct sp_report_table {
    const char *title;
    const char *columns; /* as for sp_table_create */
    int column_count;
    SP_LIST(const char *) cells;
} sp_report_table;

sp_report_table sp_stage_table(sp_arena *arena, const sp_plan_message *plan);
sp_report_table sp_candidate_table(sp_arena *arena, const sp_plan_message *plan);
/* "4 microbatches, 1f1b: start+0-5 | 6-11+end" */
const char *sp_spread_text(sp_arena *arena, const sp_plan_message *plan);
void sp_print_pipeline(sp_cli *cli, const sp_plan_message *plan);

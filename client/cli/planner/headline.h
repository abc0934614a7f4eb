/* What the text report and the page both open with, and the legend of their notation. */
#pragma once

#include "client/cli/planner/view.h"

/* "HSDP 8 x 8, selective recomputation" */
const char *sp_scheme_of(const sp_plan_message *plan);
/* "1 (tp)"; just "1" if it has no role. */
const char *sp_axis_label(sp_arena *arena, const sp_plan_message *plan, size_t axis);
/* "444,903" */
const char *sp_count_text(sp_arena *arena, double count);
/* "64 rows x 8,192 tokens, in 4 microbatches"; "" if it is not known. */
const char *sp_batch_text(sp_arena *arena, const sp_plan_message *plan);
/* "444,903 tokens a second, 36.2% MFU, 1.18 s a step with its update" */
const char *sp_speed_text(sp_arena *arena, const sp_plan_message *plan);

typedef struct sp_legend_entry {
    const char *term, *meaning;
} sp_legend_entry;

typedef SP_LIST(sp_legend_entry) sp_legend;
/* The notation of layouts on this mesh, and the roles that its axes have. */
sp_legend sp_plan_legend(sp_arena *arena, const sp_plan_message *plan);

#include "client/cli/planner/headline.h"

#include "base/checked.h"
#include "base/text.h"

#include <string.h>

static const sp_legend_entry ROLES[] = {
    {"dp", "data parallel: each rank has its own rows of the batch"},
    {"cp", "context parallel: each rank has a part of every sequence"},
    {"tp", "tensor parallel: each rank multiplies by a part of a matrix"},
    {"ep", "expert parallel: each rank has its own experts"},
    {"pp", "pipeline parallel: each rank has its own layers"},
};

const char *sp_scheme_of(const sp_plan_message *plan)
{
    return plan->summary && *plan->summary->scheme ? plan->summary->scheme
                                                   : "A plan from an earlier version";
}

const char *sp_axis_label(sp_arena *arena, const sp_plan_message *plan, size_t axis)
{
    const char *role = sp_axis_role_of(plan, axis);
    return *role ? sp_format(arena, "%zu (%s)", axis, role) : sp_format(arena, "%zu", axis);
}

const char *sp_count_text(sp_arena *arena, double count)
{
    const char *digits = sp_format(arena, "%.0f", count);
    sp_text text = {arena};
    for (size_t left = strlen(digits); left; left--, digits++)
        sp_text_printf(&text, "%c%s", *digits, left > 1 && left % 3 == 1 ? "," : "");
    return sp_text_string(&text);
}

const char *sp_batch_text(sp_arena *arena, const sp_plan_message *plan)
{
    const Shardplan__V1__Summary *summary = plan->summary;
    if (!summary || !summary->rows)
        return "";
    sp_text text = {arena};
    sp_text_printf(&text, "%s row%s", sp_count_text(arena, (double)summary->rows),
                   summary->rows == 1 ? "" : "s");
    if (summary->length)
        sp_text_printf(&text, " x %s tokens", sp_count_text(arena, (double)summary->length));
    if (plan->options->microbatches > 1)
        sp_text_printf(&text, ", in %u microbatches", plan->options->microbatches);
    return sp_text_string(&text);
}

const char *sp_speed_text(sp_arena *arena, const sp_plan_message *plan)
{
    const Shardplan__V1__Summary *summary = plan->summary;
    sp_text text = {arena};
    if (summary && summary->length)
        sp_text_printf(&text, "%s tokens a second, ",
                       sp_count_text(arena, summary->tokens_per_second));
    if (summary && summary->useful_flops > 0)
        sp_text_printf(&text, "%.1f%% MFU, ", 100 * summary->mfu);
    sp_text_printf(&text, "%s a step%s",
                   sp_seconds_text(arena, plan->step_seconds + plan->update_seconds),
                   plan->update_seconds > 0 ? " with its update" : "");
    return sp_text_string(&text);
}

static void add_entry(sp_arena *arena, sp_legend *legend, const char *term, const char *meaning)
{
    *SP_PUSH(arena, legend) = (sp_legend_entry){term, meaning};
}

static void explain_layouts(sp_arena *arena, const sp_plan_message *plan, sp_legend *legend)
{
    const size_t first = plan->pipeline && plan->n_mesh > 1, last = plan->n_mesh - 1;
    add_entry(arena, legend, sp_format(arena, "S%zuR", first),
              "a layout: one R or S for each dimension of a tensor");
    add_entry(arena, legend, "R", "the dimension is whole on every rank");
    for (size_t axis = first; axis <= last; axis++)
        add_entry(arena, legend, sp_format(arena, "S%zu", axis),
                  sp_format(arena, "it is split %lld ways, over mesh axis %s",
                            (long long)plan->mesh[axis], sp_axis_label(arena, plan, axis)));
    if (last > first)
        add_entry(arena, legend, sp_format(arena, "S%zu%zu", first, last),
                  sp_format(arena, "it is split over axis %zu, and each part again over axis %zu",
                            first, last));
    add_entry(arena, legend, sp_format(arena, "+P%zu", last),
              sp_format(arena, "partial: the ranks of axis %zu hold terms of a sum", last));
    for (size_t t = 0; t < plan->n_types; t++)
        if (strchr(plan->types[t]->layout, '{')) {
            add_entry(arena, legend, sp_format(arena, "S%zu{3*_}", last),
                      "the dimension is seen as 3 x n, and n is split");
            break;
        }
}

sp_legend sp_plan_legend(sp_arena *arena, const sp_plan_message *plan)
{
    sp_legend legend = {0};
    explain_layouts(arena, plan, &legend);
    for (int r = 0; r < SP_COUNT_OF(ROLES); r++) {
        bool is_used = false;
        for (size_t axis = 0; axis < plan->n_mesh; axis++)
            is_used |= strstr(sp_axis_role_of(plan, axis), ROLES[r].term) != NULL;
        if (is_used)
            *SP_PUSH(arena, &legend) = ROLES[r];
    }
    if (plan->summary && plan->summary->useful_flops > 0)
        add_entry(arena, &legend, "MFU",
                  sp_format(arena, "the model's flops, as a share of %.4g Tflop/s a device",
                            plan->summary->peak_flops / 1e12));
    return legend;
}

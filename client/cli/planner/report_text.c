#include "base/text.h"
#include "client/cli/analysis/regions.h"
#include "client/cli/planner/headline.h"
#include "client/cli/planner/report.h"
#include "client/cli/planner/report_pipeline.h"
#include "client/cli/planner/report_savings.h"
#include "client/cli/table.h"

#include <string.h>

enum { SHOWN_MESHES = 5, SHOWN_NAMES = 8, SHOWN_GROUPS = 60 };

static void print_headline(sp_cli *cli, const sp_plan_response *response)
{
    const sp_plan_message *plan = response->plan;
    sp_arena *arena = sp_cli_arena(cli);
    const char *batch = sp_batch_text(arena, plan), *gain = sp_gain_text(arena, plan);
    sp_cli_print(cli, "%s\n", sp_scheme_of(plan));
    if (*batch)
        sp_cli_print(cli, "  Batch: %s\n", batch);
    sp_cli_print(cli, "  Predicted: %s\n", sp_speed_text(arena, plan));
    if (*gain)
        sp_cli_print(cli, "  %s\n", gain);
    sp_cli_print(cli, "\nPlan %.12s: %zu nodes on %s\n", plan->key, plan->names->n_nodes,
                 sp_plan_setting_text(arena, plan));
    if (response->planning_seconds > 0)
        sp_cli_print(cli, "%s in %s\n", response->cached ? "Answered from the cache" : "Planned",
                     sp_seconds_text(arena, response->planning_seconds));
}

void sp_print_legend(sp_cli *cli, const sp_plan_message *plan)
{
    const sp_legend legend = sp_plan_legend(sp_cli_arena(cli), plan);
    sp_table *table = sp_table_create(cli, "|");
    for (int i = 0; i < legend.count; i++) {
        sp_table_cell(table, "%s", legend.items[i].term);
        sp_table_cell(table, "%s", legend.items[i].meaning);
    }
    sp_cli_print(cli, "\nLegend\n");
    sp_table_print(table, 2);
}

static void print_meshes(sp_cli *cli, const sp_plan_response *response)
{
    sp_arena *arena = sp_cli_arena(cli);
    sp_table *table = sp_table_create(cli, "mesh|>step time|>peak memory");
    for (size_t i = 0; i < response->n_meshes && i < SHOWN_MESHES; i++) {
        const Shardplan__V1__MeshCandidate *tried = response->meshes[i];
        sp_table_cell(table, "%s", sp_sizes_text(arena, tried->mesh, tried->n_mesh));
        sp_table_cell(table, "%s", tried->fits ? sp_seconds_text(arena, tried->step_seconds) : "-");
        sp_table_cell(table, "%s",
                      tried->fits ? sp_bytes_text(arena, tried->peak_bytes) : "no fit");
    }
    sp_cli_print(cli, "\nThe best of %zu meshes\n", response->n_meshes);
    sp_table_print(table, 2);
}

static void print_parameters(sp_cli *cli, const sp_plan_message *plan)
{
    const sp_parameter_groups groups = sp_group_parameters(sp_cli_arena(cli), plan);
    if (!groups.count)
        return;
    sp_table *table = sp_table_create(cli, "name|>count|shape|stored|used as");
    for (int g = 0; g < groups.count && g < SHOWN_GROUPS; g++) {
        const sp_parameter_group *group = &groups.items[g];
        sp_table_cell(table, "%s", group->pattern);
        sp_table_cell(table, "%d", group->count);
        sp_table_cell(table, "%s", group->shape);
        sp_table_cell(table, "%s", group->stored);
        sp_table_cell(table, "%s", group->used);
    }
    sp_cli_print(cli, "\nParameters\n");
    sp_table_print(table, 2);
    if (groups.count > SHOWN_GROUPS)
        sp_cli_print(cli, "  and %d more rows; --json lists them all\n",
                     groups.count - SHOWN_GROUPS);
}

static void print_inputs(sp_cli *cli, const sp_plan_message *plan)
{
    sp_text inputs = {sp_cli_arena(cli)};
    for (size_t i = 0, shown = 0; i < plan->n_inputs && shown < SHOWN_NAMES; i++)
        if (plan->inputs[i] >= 0)
            sp_text_printf(&inputs, "%s%s %s", shown++ ? ", " : "",
                           sp_tensor_label(plan, (size_t)plan->inputs[i]),
                           sp_shown_layout(sp_type_of(plan, (size_t)plan->inputs[i])->layout));
    if (inputs.length)
        sp_cli_print(cli, "\nInputs: %s\n", sp_text_string(&inputs));
}

static void print_traffic(sp_cli *cli, const sp_plan_message *plan)
{
    sp_arena *arena = sp_cli_arena(cli);
    sp_table *table = sp_table_create(cli, "mesh axis|>devices|>into a device|>link time");
    for (size_t a = 0; a < plan->n_traffic; a++) {
        sp_table_cell(table, "%s", sp_axis_label(arena, plan, a));
        sp_table_cell(table, "%lld", (long long)plan->mesh[a]);
        sp_table_cell(table, "%s", sp_bytes_text(arena, plan->traffic[a]->bytes));
        sp_table_cell(table, "%s", sp_seconds_text(arena, plan->traffic[a]->seconds));
    }
    sp_cli_print(cli, "\nTraffic in a step (%zu redistributions)\n", plan->n_redistributions);
    sp_table_print(table, 2);
    for (size_t u = 0; u < plan->n_attention; u++) {
        const Shardplan__V1__AttentionUse *use = plan->attention[u];
        sp_cli_print(cli, "  attention over a split sequence: %s on %s", use->way,
                     use->n_axes == 1 ? "axis" : "axes");
        for (size_t a = 0; a < use->n_axes; a++)
            sp_cli_print(cli, "%s %u", a ? "," : "", use->axes[a]);
        sp_cli_print(cli, " (%u call%s)\n", use->calls, use->calls == 1 ? "" : "s");
    }
}

static void print_memory(sp_cli *cli, const sp_plan_message *plan)
{
    sp_arena *arena = sp_cli_arena(cli);
    sp_text parts = {arena};
    for (int part = 0; part < SP_MEMORY_PARTS; part++)
        if (sp_memory_part(plan->memory_at_peak, part))
            sp_text_printf(&parts, "%s%s %s", parts.length ? ", " : "", sp_memory_part_names[part],
                           sp_bytes_text(arena, sp_memory_part(plan->memory_at_peak, part)));
    sp_cli_print(cli, "\nPeak memory: %s of %s\n  %s\n", sp_bytes_text(arena, plan->peak_bytes),
                 sp_bytes_text(arena, plan->options->memory_bytes), sp_text_string(&parts));
    const char *warning = sp_optimizer_state_warning(arena, plan);
    if (*warning)
        sp_cli_print(cli, "  %s\n", warning);
    sp_print_savings(cli, plan);
    for (size_t i = 0; plan->summary && i < plan->summary->n_experts; i++) {
        const Shardplan__V1__ExpertLayers *layers = plan->summary->experts[i];
        sp_cli_print(
            cli, "  in %u layers, %lld experts lie on %lld ranks; %s, at an imbalance of %g%s\n",
            layers->layers, (long long)layers->experts, (long long)layers->ranks,
            layers->n_routed_axes ? "tokens are routed" : "each rank sees all tokens",
            layers->imbalance,
            !*layers->rerun                  ? ""
            : strcmp(layers->rerun, "cheap") ? "; all but their last product runs again"
                                             : "; their ops without flops run again");
    }
}

static void add_time_row(sp_arena *arena, sp_table *table, const char *name, double seconds,
                         int64_t peak_bytes, const char *remark)
{
    sp_table_cell(table, "%s", name);
    sp_table_cell(table, "%s", sp_seconds_text(arena, seconds));
    sp_table_cell(table, "%s", peak_bytes < 0 ? "" : sp_bytes_text(arena, peak_bytes));
    sp_table_cell(table, "%s", remark);
}

static void print_times(sp_cli *cli, const sp_plan_message *plan)
{
    sp_arena *arena = sp_cli_arena(cli);
    sp_table *table = sp_table_create(cli, "plan|>step time|>peak memory|");
    const char *host = plan->host_wait_seconds > 0.01 * plan->step_seconds
                           ? sp_format(arena, ", waiting for the host %s",
                                       sp_seconds_text(arena, plan->host_wait_seconds))
                           : "";
    const char *bubble = plan->pipeline
                             ? sp_format(arena, ", bubble %s",
                                         sp_seconds_text(arena, plan->pipeline->bubble_seconds))
                             : "";
    add_time_row(arena, table, "this one", plan->step_seconds, plan->peak_bytes,
                 sp_format(arena, "compute %s, exposed traffic %s%s%s",
                           sp_seconds_text(arena, plan->compute_seconds),
                           sp_seconds_text(arena, plan->exposed_traffic_seconds), host, bubble));
    add_time_row(arena, table, "lower bound", plan->lower_bound_seconds, -1,
                 sp_format(arena, "search gap %.2f%%", 100 * sp_plan_gap(plan)));
    for (size_t b = 0; b < plan->n_baselines; b++) {
        const Shardplan__V1__Baseline *baseline = plan->baselines[b];
        const char *does = sp_baseline_text(arena, baseline);
        add_time_row(
            arena, table, baseline->name, baseline->step_seconds, baseline->peak_bytes,
            baseline->fits ? does : sp_format(arena, "does not fit%s%s", *does ? "; " : "", does));
    }
    sp_cli_print(cli, "\nPredicted step time\n");
    sp_table_print(table, 2);
    if (plan->update_seconds > 0)
        sp_cli_print(cli, "  The optimizer's update takes %s more.\n",
                     sp_seconds_text(arena, plan->update_seconds));
}

static void print_opaque_parts(sp_cli *cli, const sp_plan_message *plan)
{
    size_t count = 0;
    sp_opaque_part part;
    for (size_t n = 0; n < plan->n_nodes; n++)
        if (sp_opaque_part_of(plan, n, &part) && count++ < SHOWN_NAMES)
            sp_cli_print(cli, count == 1 ? "\nThese run eagerly:\n  %s: %s\n" : "  %s: %s\n",
                         *sp_module_of(plan, n) ? sp_module_of(plan, n) : plan->names->nodes[n],
                         part.reason);
    if (count > SHOWN_NAMES)
        sp_cli_print(cli, "  and %zu more\n", count - SHOWN_NAMES);
}

static void print_caveats(sp_cli *cli, const sp_plan_message *plan)
{
    size_t fallbacks = 0;
    for (size_t n = 0; n < plan->n_nodes; n++)
        if (sp_strategy_of(plan, n)->fallback && fallbacks++ < SHOWN_NAMES)
            sp_cli_print(
                cli,
                fallbacks == 1
                    ? "\nThese run replicated, for want of a rule (see --rule):\n  %s (%s)\n"
                    : "  %s (%s)\n",
                plan->names->nodes[n], sp_strategy_of(plan, n)->op);
    if (fallbacks > SHOWN_NAMES)
        sp_cli_print(cli, "  and %zu more\n", fallbacks - SHOWN_NAMES);
    for (size_t g = 0; g < plan->n_guards; g++)
        sp_cli_print(cli, g ? "  %s\n" : "\nThe plan holds while\n  %s\n",
                     sp_guard_in_callers_names(sp_cli_arena(cli), plan, plan->guards[g]));
    if (plan->cut_short)
        sp_cli_print(cli, "\nThe time limit ended the search, so this plan is not cached.\n");
}

void sp_print_plan(sp_cli *cli, const sp_plan_response *response)
{
    const sp_plan_message *plan = response->plan;
    print_headline(cli, response);
    sp_print_pipeline(cli, plan);
    if (response->n_meshes && !plan->n_candidates)
        print_meshes(cli, response);
    print_inputs(cli, plan);
    print_parameters(cli, plan);
    print_traffic(cli, plan);
    if (plan->chunking) {
        sp_cli_print(cli, "\nRegions that run in slices\n");
        sp_print_regions(cli, plan->chunking, plan->names, 2);
    }
    print_memory(cli, plan);
    print_times(cli, plan);
    print_opaque_parts(cli, plan);
    print_caveats(cli, plan);
    sp_print_legend(cli, plan);
}

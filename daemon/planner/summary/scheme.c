#include "daemon/planner/summary/scheme.h"

#include "base/text.h"
#include "daemon/planner/shard/strategy/layout_pair.h"

static const char *const ROLE_NAMES[SP_ROLE_END] = {"replicated", "DP", "CP", "TP", "EP", "PP"};

static void append_degree(sp_text *text, const char *name, int degree)
{
    if (degree > 1)
        sp_text_printf(text, "%s%s %d", text->length ? " + " : "", name, degree);
}

static void append_data_parallelism(sp_text *text, const sp_axis_roles *roles)
{
    const sp_axis_set data = roles->main[SP_ROLE_DATA];
    const int shards = sp_mesh_group_size(&roles->mesh, data & roles->sharding);
    const int replicas = sp_mesh_group_size(&roles->mesh, data & ~roles->sharding);
    append_degree(text, shards == 1 ? "DDP" : "HSDP", replicas);
    if (replicas > 1 && shards > 1)
        sp_text_printf(text, " x %d", shards);
    else
        append_degree(text, "FSDP", shards);
}

static void append_degrees(sp_text *text, const sp_axis_roles *roles)
{
    append_degree(text, ROLE_NAMES[SP_ROLE_PIPELINE], sp_role_degree(roles, SP_ROLE_PIPELINE));
    append_data_parallelism(text, roles);
    for (sp_axis_role role = SP_ROLE_CONTEXT; role <= SP_ROLE_EXPERT; role++)
        append_degree(text, ROLE_NAMES[role], sp_role_degree(roles, role));
    const sp_axis_set idle = roles->main[SP_ROLE_NONE] & ~roles->main[SP_ROLE_EXPERT];
    append_degree(text, ROLE_NAMES[SP_ROLE_NONE], sp_mesh_group_size(&roles->mesh, idle));
    if (!text->length)
        sp_text_puts(text, "one device");
    for (sp_axis_role role = SP_ROLE_NONE; role < SP_ROLE_END; role++)
        if (roles->minor[role])
            sp_text_printf(text, ", partly %s %d", ROLE_NAMES[role],
                           sp_mesh_group_size(&roles->mesh, roles->minor[role]));
    if (roles->is_sequence_parallel)
        sp_text_puts(text, ", sequence parallelism");
    if (roles->sharding & roles->main[SP_ROLE_CONTEXT])
        sp_text_printf(text, ", parameters sharded over %d",
                       sp_mesh_group_size(&roles->mesh, roles->sharding));
}

/* What the plans do to save memory or traffic, added up. */
typedef struct habits {
    int blocks, selective_blocks, full_blocks, offloaded_blocks;
    int expert_layers, rerun_expert_layers;
    double held, kept, gathered_again; /* elements of gathered parameters */
    bool has_loops, trains;
} habits;

static void count_habits(const sp_plan *plan, sp_axis_set sharding, habits *sum)
{
    sum->blocks += plan->block_count;
    for (int b = 0; b < plan->block_count; b++) {
        const sp_saving level = sp_level_of(plan->savings[b]);
        sum->selective_blocks += level != SP_KEEP && level != SP_RERUN_FULL;
        sum->full_blocks += level == SP_RERUN_FULL;
        sum->offloaded_blocks += sp_is_offloaded(plan->savings[b]);
    }
    for (int n = 0; n < plan->graph->node_count; n++) {
        sum->expert_layers += plan->graph->nodes[n].rule->routing != NULL;
        sum->rerun_expert_layers +=
            plan->strategies.items[plan->nodes[n].strategy].expert_rerun != SP_EXPERTS_SAVE_ALL;
    }
    sum->trains = !plan->settings->inference;
    sum->has_loops |= plan->chunked != NULL;
    for (int r = 0; r < plan->redistributions.count && !plan->settings->inference; r++) {
        const sp_redistribution *copy = &plan->redistributions.items[r];
        const sp_conversion *conversion = &plan->conversions.items[copy->conversion];
        const sp_axis_set gathered = sharding & sp_layout_axes(conversion->from, SP_SPLIT) &
                                     ~sp_layout_axes(conversion->to, SP_SPLIT);
        const sp_extents shape = sp_extents_of(&plan->graph->values[copy->value].meta->shape);
        if (copy->overlapped && gathered)
            *(copy->held           ? &sum->held
              : copy->gather_again ? &sum->gathered_again
                                   : &sum->kept) += (double)sp_extents_elements(&shape);
    }
}

static void append_blocks(sp_text *text, const char *habit, int count, int blocks)
{
    if (count)
        sp_text_printf(text, ", %s", habit);
    if (count && count < blocks)
        sp_text_printf(text, " in %d of %d blocks", count, blocks);
}

static void append_habits(sp_text *text, const habits *sum)
{
    if (sum->held > sum->kept + sum->gathered_again)
        sp_text_puts(text, ", parameters held for the step (ZeRO-1)");
    else if (sum->held + sum->kept > sum->gathered_again)
        sp_text_puts(text, ", parameters kept for backward (ZeRO-2)");
    append_blocks(text, "selective recomputation", sum->selective_blocks, sum->blocks);
    append_blocks(text, "full recomputation", sum->full_blocks, sum->blocks);
    append_blocks(text, "recomputation within experts", sum->rerun_expert_layers,
                  sum->expert_layers);
    append_blocks(text, "activation offload", sum->offloaded_blocks, sum->blocks);
    if (sum->has_loops)
        sp_text_puts(text, sum->trains ? ", chunked loss" : ", chunked activations");
}

const char *sp_scheme_text(sp_arena *arena, const sp_axis_roles *roles, const sp_plan *const *plans,
                           int count)
{
    habits sum = {0};
    for (int p = 0; p < count; p++)
        count_habits(plans[p], roles->sharding, &sum);
    sp_text text = {arena};
    append_degrees(&text, roles);
    append_habits(&text, &sum);
    return sp_text_string(&text);
}

/* Reads a plan that may have been changed since it was made, and trusts none of it. */
#include "daemon/planner/graph/symbols.h"
#include "daemon/planner/program/schedule.h"
#include "daemon/planner/program/verify.h"
#include "daemon/planner/shard/strategy/flow.h"
#include "daemon/server/codec/graph_decode.h"
#include "daemon/server/codec/plan_codec.h"
#include "daemon/server/codec/program_codec.h"
#include "proto/message.h"

#include "base/checked.h"
#include "daemon/planner/program/context.h"

#include <math.h>
#include <string.h>

typedef struct reader {
    sp_arena *arena;
    const Shardplan__V1__Plan *message;
    sp_plan *plan;
    sp_error *error;
} reader;

static bool check_types(const reader *r)
{
    const sp_graph *graph = r->plan->graph;
    for (int v = 0; v < graph->value_count; v++) {
        const Shardplan__V1__TensorType *type = r->message->types[r->message->tensors[v]];
        Shardplan__V1__TensorType *expected = sp_placed_type_encode(r->arena, r->plan, v);
        expected->layout = type->layout;
        expected->gradient_layout = type->gradient_layout;
        if (sp_messages_equal(r->arena, type, expected))
            continue;
        expected->n_local_shape = type->n_local_shape;
        expected->local_shape = type->local_shape;
        if (sp_messages_equal(r->arena, type, expected))
            return sp_fail(r->error, SP_INVALID, "tensor '%s': layout %s gives another local shape",
                           graph->values[v].name, type->layout);
        return sp_fail(r->error, SP_INVALID,
                       "tensor '%s' has another shape, dtype, kind or requires-grad in the plan",
                       graph->values[v].name);
    }
    return true;
}

/* A runtime finds tensors by these names. A graph in other names altogether is the same graph. */
static bool check_targets(const reader *r)
{
    const sp_graph *graph = r->plan->graph;
    int same = 0, differing = -1;
    for (int v = 0; r->message->names && v < graph->value_count; v++) {
        const char *target = graph->values[v].target, *planned = r->message->names->targets[v];
        if (graph->values[v].kind != SP_VALUE_PARAMETER && graph->values[v].kind != SP_VALUE_BUFFER)
            continue;
        if (target && strcmp(target, planned) == 0)
            same++;
        else if (target)
            differing = v;
    }
    return !same || differing < 0 ||
           sp_fail(r->error, SP_INVALID, "the plan takes '%s' from the attribute '%s'",
                   graph->values[differing].target, r->message->names->targets[differing]);
}

bool sp_plan_check_tensors(sp_arena *arena, const Shardplan__V1__Plan *message, sp_plan *plan,
                           sp_error *error)
{
    const reader r = {arena, message, plan, error};
    return check_types(&r) && check_targets(&r);
}

static bool same_arguments(const reader *r, const sp_node *node,
                           const Shardplan__V1__Strategy *strategy)
{
    bool same = strategy->n_arguments == (size_t)node->argument_count;
    for (int i = 0; i < node->argument_count && same; i++)
        same = sp_messages_equal(
            r->arena, strategy->arguments[i],
            sp_argument_encode(r->arena, r->plan->graph->symbols, &node->arguments[i]));
    return same;
}

static double share_kept(const sp_mesh *mesh, int64_t size, sp_axis_set axes)
{
    return (double)sp_ceil_div(size, sp_mesh_group_size(mesh, axes)) / (double)size;
}

static bool is_size_of(const reader *r, const Shardplan__V1__Size *size, const sp_factor *factor)
{
    return sp_messages_equal(
        r->arena, size,
        sp_size_encode(r->arena, r->plan->graph->symbols, factor->size, SP_CANONICAL_NAMES));
}

/* 0 unless it is a factor, or a piece of one. */
static int64_t value_of(const reader *r, const sp_rule *rule, const Shardplan__V1__Size *size)
{
    for (int f = 0; f < rule->factor_count; f++)
        if (is_size_of(r, size, &rule->factors[f]))
            return rule->factors[f].size.value;
    const bool is_number =
        size && size->kind_case == SHARDPLAN__V1__SIZE__KIND_VALUE && size->value > 0;
    for (int f = 0; f < rule->factor_count && is_number; f++)
        if (rule->factors[f].size.value % size->value == 0)
            return size->value;
    return 0;
}

/* For rewrites that need only the shard's size: a factor may be split piece by piece. */
static bool splits_as_much(const reader *r, const sp_rule *rule,
                           const Shardplan__V1__Rewrite *message, const sp_split *const *splits,
                           int count)
{
    const sp_mesh *mesh = &r->plan->mesh;
    sp_axis_set stated = 0, needed = 0;
    double ratio = 1;
    for (size_t f = 0; f < message->n_factors; f++) {
        const Shardplan__V1__SplitFactor *factor = message->factors[f];
        sp_axis_set axes = 0;
        for (size_t i = 0; i < factor->n_axes; i++) {
            if (factor->axes[i] >= (uint32_t)mesh->axis_count ||
                sp_axis_in(stated, (int)factor->axes[i]))
                return false;
            axes |= 1U << factor->axes[i];
            stated |= axes;
        }
        const int64_t size = value_of(r, rule, factor->size);
        if (!axes || size < 1)
            return false;
        ratio *= share_kept(mesh, size, axes);
    }
    for (int s = 0; s < count; s++) {
        sp_axis_set axes = 0;
        for (int i = 0; i < splits[s]->axis_count; i++)
            axes |= 1U << splits[s]->axes[i];
        needed |= axes;
        ratio /= share_kept(mesh, splits[s]->size.value, axes);
    }
    return stated == needed && fabs(ratio - 1) < 1e-9;
}

/* For those that need its place too: whole factors, with their axes in order. */
static bool splits_alike(const reader *r, const sp_rule *rule,
                         const Shardplan__V1__Rewrite *message, const sp_split *const *splits,
                         int count)
{
    size_t f = 0, axis = 0;
    for (int s = 0; s < count; s++) {
        if (s && splits[s]->factor != splits[s - 1]->factor) {
            f++;
            axis = 0;
        }
        const Shardplan__V1__SplitFactor *factor =
            f < message->n_factors ? message->factors[f] : NULL;
        if (!factor || !is_size_of(r, factor->size, &rule->factors[splits[s]->factor]))
            return false;
        for (int i = 0; i < splits[s]->axis_count; i++, axis++)
            if (axis >= factor->n_axes || factor->axes[axis] != (uint32_t)splits[s]->axes[i])
                return false;
    }
    return true;
}

static bool same_rewrites(const reader *r, const sp_rule *rule, const sp_plan_strategy *strategy,
                          const Shardplan__V1__Strategy *message)
{
    size_t next = 0;
    for (const sp_rewrite *rewrite = rule->rewrites; rewrite < rule->rewrites + rule->rewrite_count;
         rewrite++) {
        const sp_split *splits[SP_MAX_AXES];
        int count = 0;
        sp_factor_set split = 0;
        for (int s = 0; s < strategy->split_count; s++)
            if (rewrite->factors >> strategy->splits[s].factor & 1) {
                splits[count++] = &strategy->splits[s];
                split |= (sp_factor_set)1 << strategy->splits[s].factor;
            }
        if (!count && rewrite->kind != SP_REWRITE_RANDOM)
            continue;
        const Shardplan__V1__Rewrite *stated =
            next < message->n_rewrites ? message->rewrites[next++] : NULL;
        if (!stated || (int)stated->kind != (int)rewrite->kind ||
            stated->amount != rewrite->amount ||
            strcmp(stated->argument, rewrite->argument ? rewrite->argument : "") != 0 ||
            strcmp(stated->variant, rewrite->variant ? rewrite->variant : "") != 0 ||
            !splits_as_much(r, rule, stated, splits, count))
            return false;
        if (!(split & ~sp_plain_factors(rule)) && !splits_alike(r, rule, stated, splits, count))
            return false;
    }
    return next == message->n_rewrites;
}

static bool check_strategy(const reader *r, int s)
{
    sp_plan_strategy *strategy = &r->plan->strategies.items[s];
    const Shardplan__V1__Strategy *message = r->message->strategies[s];
    const sp_node *node = &r->plan->graph->nodes[strategy->node];
    sp_recover_splits(r->arena, r->plan, strategy);
    if (strategy->attention && !sp_recover_split_attention(r->arena, r->plan, strategy, r->error))
        return false;
    const char *other = !same_arguments(r, node, message)                   ? "arguments"
                        : (bool)message->grad_enabled != node->grad_enabled ? "grad_enabled"
                        : !same_rewrites(r, node->rule, strategy, message)  ? "rewrites"
                                                                            : NULL;
    return !other || sp_fail(r->error, SP_INVALID, "%s needs other %s than the plan gives it",
                             sp_node_label(r->arena, node), other);
}

static bool check_strategies(const reader *r)
{
    for (int s = 0; s < r->plan->strategies.count; s++)
        if (r->plan->strategies.items[s].name && !check_strategy(r, s))
            return false;
    return true;
}

static int64_t total_of(const Shardplan__V1__Memory *parts)
{
    return sp_memory_total(&(sp_memory){{parts->parameters, parts->gradients, parts->optimizer,
                                         parts->activations, parts->temporaries}});
}

static bool check_memory_parts(const reader *r)
{
    int64_t fullest = 0;
    for (size_t i = 0; i < r->message->n_memory_timeline; i++)
        fullest = sp_max(fullest, total_of(r->message->memory_timeline[i]));
    return (total_of(r->message->memory_at_peak) == r->plan->peak_bytes &&
            fullest <= r->plan->peak_bytes) ||
           sp_fail(r->error, SP_INVALID,
                   "its peak_bytes is not that of its memory_at_peak and memory_timeline");
}

static const sp_work_order *read_program(const reader *r)
{
    const Shardplan__V1__Plan *message = r->message;
    if (!message->program) {
        const sp_work_order *order = sp_find_order(r->arena, r->plan);
        r->plan->schedule = sp_make_schedule(r->arena, order, SP_BUCKETS_OF_OPS);
        return order;
    }
    if (message->chunking && !sp_chunking_decode(r->arena, message->chunking, r->plan, r->error)) {
        sp_error_prefix(r->error, "its chunking");
        return NULL;
    }
    if (!sp_program_decode(r->arena, message->program, r->plan, r->error))
        return NULL;
    const sp_work_order *order = sp_find_order(r->arena, r->plan);
    return sp_verify_schedule(r->arena, order, r->error) ? order : NULL;
}

const sp_work_order *sp_plan_read(sp_arena *arena, const Shardplan__V1__Plan *message,
                                  const sp_graph *graph, const sp_plan_settings *settings,
                                  int64_t *peak_bytes, sp_error *error)
{
    const reader r = {arena, message, SP_NEW(arena, sp_plan, 1), error};
    if (!sp_plan_decode(arena, message, graph, r.plan, error))
        return NULL;
    r.plan->settings = settings;
    r.plan->flow = sp_trace_flow(arena, graph);
    if (!sp_plan_check_tensors(arena, message, r.plan, error) ||
        !sp_verify_plan(arena, r.plan, NULL, error) || !check_strategies(&r))
        return NULL;
    const sp_work_order *order = read_program(&r);
    /* Loops of format 1 do not say where they slice, so they can be neither checked nor simulated.
     */
    const bool can_simulate = message->program || !message->chunking;
    *peak_bytes = 0;
    if (!order || (can_simulate && !sp_verify_figures(arena, order, peak_bytes, error)))
        return NULL;
    return check_memory_parts(&r) ? order : NULL;
}

#include "daemon/planner/shard/space/attention_request.h"

#include "daemon/planner/shard/strategy/split_attention.h"

static bool refuse(const sp_space *space, int n, sp_error *error)
{
    const sp_op_site *site = &space->flow->sites[n];
    const sp_sequence *sequence = site->rule->sequence;
    const sp_attention_way way = space->settings->attention;
    const char *name = sp_attention_way_name(way);
    const char *label = sp_node_label(space->arena, &space->graph->nodes[n]);
    const char *mesh = sp_mesh_text(space->arena, &space->network.mesh);
    const sp_factor *queries = &site->rule->factors[sequence->queries];
    if (!sp_factor_may_split(queries))
        return sp_fail(error, SP_INVALID,
                       "attention: '%s' cannot run %s, which needs all its queries; use auto", name,
                       label);
    if (sequence->obstacle && way != SP_ATTENTION_GATHER)
        return sp_fail(error, SP_INVALID, "attention: '%s' cannot run %s: %s; use gather or auto",
                       name, label, sequence->obstacle);
    const sp_shape *query = &site->operands[0]->shape, *key = &site->operands[1]->shape;
    return sp_fail(error, SP_INFEASIBLE,
                   "attention: '%s' cannot run %s on mesh %s: no axis gives each of its ranks some "
                   "of the %lld queries and %lld keys%s; use another mesh, or auto",
                   name, label, mesh, (long long)queries->size.value,
                   (long long)key->dim[key->rank - 2].value,
                   way != SP_ATTENTION_HEADS
                       ? ""
                       : sp_format(space->arena, ", and an equal share of the %lld heads",
                                   (long long)query->dim[SP_HEADS_DIM].value));
}

bool sp_space_attends_as_asked(const sp_space *space, sp_error *error)
{
    const sp_attention_way way = space->settings->attention;
    bool is_met = !way;
    for (int n = 0; n < space->graph->node_count && way; n++) {
        const sp_rule *rule = space->graph->nodes[n].rule;
        if (!rule->sequence)
            continue;
        if (!sp_attends_by(rule, space->variables.items[space->op_variables[n]].options->strategies,
                           way))
            return refuse(space, n, error);
        is_met = true;
    }
    return is_met ||
           sp_fail(error, SP_INVALID,
                   "attention: '%s' needs calls of scaled_dot_product_attention, and the graph has "
                   "none; give the model attn_implementation=\"sdpa\", or use auto. Attention that "
                   "is written out counts only with sinks or a cap",
                   sp_attention_way_name(way));
}

bool sp_space_may_split_keys(const sp_space *space)
{
    for (int n = 0; n < space->graph->node_count; n++) {
        if (!space->graph->nodes[n].rule->sequence)
            continue;
        /* Those are listed last. */
        const sp_options *options = space->variables.items[space->op_variables[n]].options;
        if (options->strategies[options->count - 1].split_attention)
            return true;
    }
    return false;
}

/* The RPCs that look at a graph or a plan without searching. */
#include "base/checked.h"
#include "base/suggest.h"
#include "daemon/planner/program/guards.h"
#include "daemon/planner/shard/strategy/describe.h"
#include "daemon/server/codec/cluster_codec.h"
#include "daemon/server/codec/graph_decode.h"
#include "daemon/server/codec/options.h"
#include "daemon/server/codec/pipeline_codec.h"
#include "daemon/server/codec/plan_codec.h"
#include "daemon/server/planner/batch.h"
#include "daemon/server/planner/handlers.h"
#include "proto/plan_check.h"

static const double VERIFIED_BYTES_PER_SECOND = 20e6;

static bool refuse_node_name(sp_arena *arena, const sp_graph *graph, const char *name,
                             sp_error *error)
{
    if (sp_graph_find_value(graph, name) >= 0)
        return sp_fail(error, SP_INVALID,
                       "'%s' is an input or a parameter, and only ops have strategies; name a node "
                       "that reads it",
                       name);
    sp_suggestion suggestion = {name};
    for (int n = 0; n < graph->node_count; n++)
        sp_suggestion_offer(&suggestion, graph->nodes[n].name);
    return sp_fail(error, SP_INVALID, "the graph has no node '%s'%s", name,
                   sp_suggestion_text(arena, &suggestion));
}

bool sp_handle_list_strategies(sp_request *request, const void *message, sp_error *error)
{
    sp_arena *arena = sp_request_arena(request);
    sp_bytes packed_graph;
    const Shardplan__V1__StrategiesRequest *asked =
        sp_graph_request_unpack(arena, &shardplan__v1__strategies_request__descriptor,
                                *(const sp_bytes *)message, &packed_graph, error);
    if (!asked)
        return false;
    sp_graph_options options = sp_graph_options_decode(arena, asked->graph_options);
    options.inference = asked->inference;
    sp_mesh mesh;
    sp_cluster cluster;
    const sp_graph *graph;
    if (!sp_mesh_make(asked->mesh, asked->n_mesh, &mesh, error) ||
        !sp_cluster_decode(asked->cluster, &cluster, error) ||
        !sp_graph_parse(arena, packed_graph, &options, &graph, error))
        return false;
    const int node = sp_graph_find_node(graph, asked->node);
    if (node < 0)
        return refuse_node_name(arena, graph, asked->node, error);

    const sp_strategy_listing listing =
        sp_list_node_strategies(arena, graph, node, &mesh, &cluster);
    Shardplan__V1__StrategiesResponse response = SHARDPLAN__V1__STRATEGIES_RESPONSE__INIT;
    response.strategies = SP_NEW(arena, Shardplan__V1__ListedStrategy *, listing.count);
    for (int s = 0; s < listing.count; s++)
        response.strategies[response.n_strategies++] =
            sp_listed_strategy_encode(arena, graph, &listing.items[s]);
    sp_request_send(request, &response);
    return true;
}

/* Unless the caller binds symbols, they get the values that the plan was made for. A batch that the
 * search chose always does. */
static bool parse_as_planned(sp_arena *arena, sp_bytes packed, const sp_graph_options *options,
                             const Shardplan__V1__Plan *plan, const sp_graph **graph,
                             sp_error *error)
{
    sp_source source;
    if (!sp_source_parse(arena, packed, &source, error) ||
        !sp_graph_build(arena, &source, options, graph, error))
        return false;
    const int named = options->binding_count || !plan->names ? 0 : (int)plan->names->n_symbols;
    sp_binding *bindings = SP_NEW(arena, sp_binding, named);
    sp_graph_options bound = *options;
    bound.bindings = named ? bindings : options->bindings;
    for (int i = 0; i < named && i < sp_symbol_count((*graph)->symbols); i++) {
        const sp_symbol *symbol = sp_symbol_at((*graph)->symbols, i);
        const int64_t planned = plan->names->symbols[i]->value;
        if (symbol->has_hint && symbol->hint != planned)
            bindings[bound.binding_count++] = (sp_binding){symbol->name, planned};
    }
    sp_batched_source batched;
    if (plan->microbatch_size)
        return sp_find_batch(arena, &source, &bound, *graph, &batched, error) &&
               sp_graph_of_rows(arena, &batched, plan->microbatch_size, graph, error);
    return bound.binding_count == options->binding_count ||
           sp_graph_build(arena, &source, &bound, graph, error);
}

static bool check_plan(sp_arena *arena, const Shardplan__V1__Plan *plan, const sp_graph *graph,
                       const sp_plan_settings *settings, int64_t *peak_bytes, sp_error *error)
{
    int64_t rows;
    if (settings->global_batch &&
        (!sp_checked_mul(plan->microbatch_size, settings->microbatches, &rows) ||
         rows != settings->global_batch))
        return sp_fail(error, SP_INVALID, "its microbatches do not add up to its global batch");
    if (plan->pipeline) {
        const sp_pipeline *pipeline = sp_pipeline_read(arena, plan, graph, settings, error);
        *peak_bytes = pipeline ? pipeline->peak_bytes : 0;
        return pipeline != NULL;
    }
    const sp_work_order *order = sp_plan_read(arena, plan, graph, settings, peak_bytes, error);
    /* Other versions have other rules, and spell guards otherwise. */
    return order &&
           (order->plan->planner_version != SP_PLANNER_VERSION ||
            sp_verify_guards(arena, order->plan, plan->guards, (int)plan->n_guards, error));
}

static bool verify_plan(sp_request *request, const void *message, sp_error *error)
{
    sp_arena *arena = sp_request_arena(request);
    sp_bytes packed_graph;
    const Shardplan__V1__VerifyRequest *asked =
        sp_graph_request_unpack(arena, &shardplan__v1__verify_request__descriptor,
                                *(const sp_bytes *)message, &packed_graph, error);
    if (!asked)
        return false;
    sp_decoded_options options;
    const sp_graph *graph;
    if (!sp_plan_check_indices(asked->plan, error) ||
        !sp_options_decode(arena, asked->plan->options, asked->graph_options, asked->plan->cluster,
                           &options, error) ||
        !parse_as_planned(arena, packed_graph, &options.graph, asked->plan, &graph, error))
        return false;
    Shardplan__V1__VerifyResponse response = SHARDPLAN__V1__VERIFY_RESPONSE__INIT;
    if (!check_plan(arena, asked->plan, graph, &options.settings, &response.simulated_peak_bytes,
                    error))
        return false;
    response.nodes = (uint32_t)graph->node_count;
    response.redistributions = (uint32_t)asked->plan->n_redistributions;
    sp_request_send(request, &response);
    return true;
}

bool sp_handle_verify_plan(sp_request *request, const void *message, sp_error *error)
{
    const double seconds = (double)((const sp_bytes *)message)->length / VERIFIED_BYTES_PER_SECOND;
    return sp_request_continue(
        request, &(sp_continuation){SP_LANE_BULK, verify_plan, message, seconds}, error);
}

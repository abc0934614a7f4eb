#include "base/suggest.h"
#include "daemon/server/analysis/handlers.h"
#include "daemon/server/codec/graph_decode.h"

bool sp_forward_graph_parse(sp_arena *arena, sp_bytes message,
                            const Shardplan__V1__GraphOptions *options, const sp_graph **graph,
                            sp_error *error)
{
    sp_graph_options decoded = sp_graph_options_decode(arena, options);
    decoded.inference = true;
    return sp_graph_parse(arena, message, &decoded, graph, error);
}

/* Leaves `*node` as it is for an empty name. */
static bool find_node(sp_arena *arena, const sp_graph *graph, const char *name, int *node,
                      sp_error *error)
{
    if (!*name)
        return true;
    *node = sp_graph_find_node(graph, name);
    if (*node >= 0)
        return true;
    sp_suggestion suggestion = {name};
    for (int n = 0; n < graph->node_count; n++)
        sp_suggestion_offer(&suggestion, graph->nodes[n].name);
    return sp_fail(error, SP_NOT_FOUND, "the graph has no node '%s'%s", name,
                   sp_suggestion_text(arena, &suggestion));
}

bool sp_node_range_decode(sp_arena *arena, const sp_graph *graph,
                          const Shardplan__V1__NodeRange *message, int *first, int *last,
                          sp_error *error)
{
    *first = 0;
    *last = graph->node_count - 1;
    if (!message || (!*message->first && !*message->last))
        return true;
    if (!find_node(arena, graph, message->first, first, error) ||
        !find_node(arena, graph, message->last, last, error))
        return false;
    return *first <= *last ||
           sp_fail(error, SP_INVALID, "the range is empty: node '%s' comes after node '%s'",
                   graph->nodes[*first].name, graph->nodes[*last].name);
}

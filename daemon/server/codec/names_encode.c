/* The part of an answer that is made anew for each caller. */
#include "base/intern.h"
#include "daemon/planner/graph/masks.h"
#include "daemon/planner/graph/symbols.h"
#include "daemon/server/codec/plan_codec.h"
#include "proto/message.h"

#include <string.h>

static char *or_empty(const char *text)
{
    return (char *)(text ? text : "");
}

static void name_nodes(sp_arena *arena, const sp_graph *graph, Shardplan__V1__PlanNames *names)
{
    sp_intern_table modules = {arena};
    names->n_nodes = names->n_node_modules = (size_t)graph->node_count;
    names->nodes = SP_NEW(arena, char *, graph->node_count);
    names->node_modules = SP_NEW(arena, uint32_t, graph->node_count);
    for (int n = 0; n < graph->node_count; n++) {
        const sp_node *node = &graph->nodes[n];
        names->nodes[n] = (char *)node->name;
        names->node_modules[n] =
            (uint32_t)sp_intern(&modules, node->module, strlen(node->module), NULL);
    }
    names->modules = SP_NEW(arena, char *, modules.keys.count);
    for (int m = 0; m < modules.keys.count; m++)
        names->modules[names->n_modules++] = (char *)modules.keys.items[m].bytes;
}

static void name_tensors(sp_arena *arena, const sp_graph *graph, Shardplan__V1__PlanNames *names)
{
    names->n_tensors = names->n_targets = (size_t)graph->value_count;
    names->tensors = SP_NEW(arena, char *, graph->value_count);
    names->targets = SP_NEW(arena, char *, graph->value_count);
    for (int v = 0; v < graph->value_count; v++) {
        names->tensors[v] = (char *)graph->values[v].name;
        names->targets[v] = or_empty(graph->values[v].target);
    }
    names->n_others = (size_t)graph->other_name_count;
    names->others =
        sp_messages_new(arena, &shardplan__v1__plan_names__other__descriptor, names->n_others);
    for (int i = 0; i < graph->other_name_count; i++) {
        names->others[i]->tensor = (uint32_t)graph->other_names[i].value;
        names->others[i]->name = or_empty(graph->other_names[i].name);
        names->others[i]->target = or_empty(graph->other_names[i].target);
    }
    names->n_unused = (size_t)graph->unused_count;
    names->unused =
        sp_messages_new(arena, &shardplan__v1__plan_names__unused__descriptor, names->n_unused);
    for (int i = 0; i < graph->unused_count; i++) {
        const sp_unused *unused = &graph->unused[i];
        names->unused[i]->name = or_empty(unused->name);
        names->unused[i]->target = or_empty(unused->target);
        names->unused[i]->type = sp_type_encode(arena, graph->symbols, unused->meta, unused->kind);
    }
}

Shardplan__V1__PlanNames *sp_names_encode(sp_arena *arena, const sp_graph *graph)
{
    Shardplan__V1__PlanNames *names = sp_message_new(arena, &shardplan__v1__plan_names__descriptor);
    name_tensors(arena, graph, names);
    name_nodes(arena, graph, names);
    const char *warning = sp_dense_mask_warning(arena, graph);
    names->warnings = sp_copy(arena, &warning, 1, sizeof warning);
    names->n_warnings = warning != NULL;
    names->n_symbols = (size_t)sp_symbol_count(graph->symbols);
    names->symbols =
        sp_messages_new(arena, &shardplan__v1__plan_names__symbol__descriptor, names->n_symbols);
    for (size_t i = 0; i < names->n_symbols; i++) {
        const sp_symbol *symbol = sp_symbol_at(graph->symbols, (int)i);
        names->symbols[i]->name = (char *)symbol->name;
        names->symbols[i]->value = symbol->hint;
    }
    return names;
}

void sp_pin_names_encode(sp_arena *arena, const sp_graph *graph, const sp_plan_settings *settings,
                         const int *pin_numbers, Shardplan__V1__PlanNames *names)
{
    names->n_pins = (size_t)settings->pin_count;
    names->pins =
        sp_messages_new(arena, &shardplan__v1__plan_names__pinned__descriptor, names->n_pins);
    for (int p = 0; p < settings->pin_count; p++) {
        SP_LIST(uint32_t) tensors = {0};
        for (int v = 0; v < graph->value_count; v++)
            if (pin_numbers[v] == p + 1)
                *SP_PUSH(arena, &tensors) = (uint32_t)v;
        names->pins[p]->pin =
            sp_format(arena, "%s=%s", settings->pins[p].glob, settings->pins[p].layout);
        names->pins[p]->tensors = tensors.items;
        names->pins[p]->n_tensors = (size_t)tensors.count;
    }
}

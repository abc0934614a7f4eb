#include "daemon/planner/meta/part.h"

#include "base/intern.h"
#include "base/suggest.h"

#include <fnmatch.h>
#include <string.h>

sp_part sp_part_whole(sp_arena *arena, const sp_graph *graph)
{
    sp_part part = {graph,
                    {SP_NEW(arena, int, graph->node_count), graph->node_count, graph->node_count}};
    for (int n = 0; n < graph->node_count; n++)
        part.nodes.items[n] = n;
    for (int v = 0; v < graph->value_count && graph->values[v].kind != SP_VALUE_COMPUTED; v++)
        *SP_PUSH(arena, &part.inputs) = v;
    for (int i = 0; i < graph->output_count; i++)
        if (graph->outputs[i] >= 0)
            *SP_PUSH(arena, &part.outputs) = graph->outputs[i];
    return part;
}

static bool is_within(const char *path, const char *module, size_t length)
{
    return strncmp(path, module, length) == 0 && (!path[length] || path[length] == '.');
}

/* The length of the start of `path` that ends in `module`, or 0. */
static size_t length_through(const char *path, const char *module)
{
    const size_t length = strlen(module);
    for (const char *at = path; at; at = strchr(at, '.'), at += at != NULL)
        if (is_within(at, module, length))
            return (size_t)(at - path) + length;
    return 0;
}

static bool no_such_module(sp_arena *arena, const sp_graph *graph, const char *module,
                           sp_error *error)
{
    sp_suggestion suggestion = {module};
    sp_intern_table offered = {arena};
    for (int n = 0; n < graph->node_count; n++) {
        const char *path = graph->nodes[n].module;
        bool added = true;
        for (size_t length = strlen(path); added && length; length--) {
            if (path[length] && path[length] != '.')
                continue;
            const int number = sp_intern(&offered, path, length, &added);
            if (added)
                sp_suggestion_offer(&suggestion, offered.keys.items[number].bytes);
        }
    }
    return sp_fail(error, SP_INVALID, "no node of the graph is in a module '%s'%s", module,
                   sp_suggestion_text(arena, &suggestion));
}

static bool resolve_module(sp_arena *arena, const sp_graph *graph, const char **module,
                           sp_error *error)
{
    const char *found = NULL;
    for (int n = 0; n < graph->node_count; n++)
        if (is_within(graph->nodes[n].module, *module, strlen(*module)))
            return true;
    for (int n = 0; n < graph->node_count; n++) {
        const char *path = graph->nodes[n].module;
        const size_t length = length_through(path, *module);
        if (length && !found)
            found = sp_strndup(arena, path, length);
        else if (length && !is_within(path, found, strlen(found)))
            return sp_fail(error, SP_INVALID,
                           "'%s' names several modules, such as '%s' and '%.*s'; give more of its "
                           "path",
                           *module, found, (int)length, path);
    }
    if (!found)
        return no_such_module(arena, graph, *module, error);
    *module = found;
    return true;
}

static void find_outputs(sp_arena *arena, sp_part *part, const bool *inside)
{
    const sp_graph *graph = part->graph;
    bool *needed = SP_NEW(arena, bool, graph->value_count);
    for (int n = 0; n < graph->node_count; n++)
        for (int i = 0; !inside[n] && i < graph->nodes[n].operand_count; i++)
            needed[graph->nodes[n].operands[i]] = true;
    for (int i = 0; i < graph->output_count; i++)
        if (graph->outputs[i] >= 0)
            needed[graph->outputs[i]] = true;
    for (int v = 0; v < graph->value_count; v++)
        if (needed[v] && graph->values[v].producer >= 0 && inside[graph->values[v].producer])
            *SP_PUSH(arena, &part->outputs) = v;
}

bool sp_part_of_module(sp_arena *arena, const sp_graph *graph, const char *module, sp_part *part,
                       sp_error *error)
{
    if (!resolve_module(arena, graph, &module, error))
        return false;
    *part = (sp_part){graph};
    bool *inside = SP_NEW(arena, bool, graph->node_count);
    bool *listed = SP_NEW(arena, bool, graph->value_count);
    for (int n = 0; n < graph->node_count; n++) {
        const sp_node *node = &graph->nodes[n];
        if (!(inside[n] = is_within(node->module, module, strlen(module))))
            continue;
        *SP_PUSH(arena, &part->nodes) = n;
        for (int i = 0; i < node->operand_count; i++) {
            const int value = node->operands[i], producer = graph->values[value].producer;
            if (!listed[value] && (producer < 0 || !inside[producer]))
                *SP_PUSH(arena, &part->inputs) = value;
            listed[value] = true;
        }
    }
    find_outputs(arena, part, inside);
    return true;
}

bool sp_part_of_call(sp_arena *arena, sp_symbols *symbols, const sp_call *call, sp_part *part,
                     const sp_argument **scalar, sp_error *error)
{
    sp_call bound = *call;
    sp_inferred inferred;
    const int *operands;
    if (!sp_call_bind(arena, &bound, &operands, error) ||
        !sp_op_infer(arena, symbols, &bound, &inferred, error))
        return false;
    const int value_count = call->operand_count + inferred.output_count;
    sp_value *values = SP_NEW(arena, sp_value, value_count);
    int *outputs = SP_NEW(arena, int, inferred.output_count);
    for (int i = 0; i < call->operand_count; i++)
        values[i] = (sp_value){"", NULL, SP_VALUE_INPUT, call->operands[i], .producer = -1};
    for (int i = 0; i < inferred.output_count; i++) {
        outputs[i] = call->operand_count + i;
        values[outputs[i]] = (sp_value){"", .meta = &inferred.outputs[i], .output = i};
    }
    const sp_node node = {.name = "",
                          .module = "",
                          .op_name = sp_op_name(call->op),
                          .op = call->op,
                          .argument_count = bound.argument_count,
                          .operand_count = bound.operand_count,
                          .output_count = inferred.output_count,
                          .arguments = bound.arguments,
                          .operands = operands,
                          .outputs = outputs,
                          .grad_enabled = call->grad_enabled,
                          .rule = inferred.rule};
    const sp_graph graph = {.symbols = symbols,
                            .value_count = value_count,
                            .node_count = 1,
                            .values = values,
                            .nodes = sp_copy(arena, &node, 1, sizeof node),
                            .output_count = inferred.output_count,
                            .outputs = outputs};
    *part = sp_part_whole(arena, sp_copy(arena, &graph, 1, sizeof graph));
    *scalar = inferred.scalar;
    return true;
}

static bool is_called(const char *glob, const char *name, const char *target)
{
    const char *const names[] = {name, target};
    for (int i = 0; i < 2 && names[i]; i++)
        if (strcmp(glob, names[i]) == 0 || fnmatch(glob, names[i], 0) == 0)
            return true;
    return false;
}

bool sp_part_match_inputs(sp_arena *arena, const sp_part *part, const char *glob,
                          sp_index_list *values, sp_error *error)
{
    const sp_graph *graph = part->graph;
    sp_suggestion wanted = {glob};
    sp_intern_table by_other_name = {arena};
    for (int i = 0; i < graph->other_name_count; i++)
        if (is_called(glob, graph->other_names[i].name, graph->other_names[i].target))
            sp_intern(&by_other_name, &graph->other_names[i].value, sizeof(int), NULL);
    *values = (sp_index_list){0};
    for (const int *v = part->inputs.items, *end = v + part->inputs.count; v < end; v++)
        if (is_called(glob, graph->values[*v].name, graph->values[*v].target) ||
            sp_intern_find(&by_other_name, v, sizeof *v) >= 0)
            *SP_PUSH(arena, values) = *v;
    bool found = values->count;
    for (int i = 0; !found && i < graph->unused_count; i++)
        found = is_called(glob, graph->unused[i].name, graph->unused[i].target);
    for (int i = 0; !found && i < part->inputs.count; i++) {
        const sp_value *value = &graph->values[part->inputs.items[i]];
        sp_suggestion_offer(&wanted, value->target ? value->target : value->name);
    }
    return found || sp_fail(error, SP_INVALID, "'%s' matches no input or parameter%s", glob,
                            sp_suggestion_text(arena, &wanted));
}

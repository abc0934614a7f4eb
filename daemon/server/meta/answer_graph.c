/* The meta of a graph, or of one of its layers. */
#include "daemon/server/meta/answers.h"
#include "daemon/server/meta/describe.h"

enum { MAX_GLOB_TRIALS = 10 * 1000 * 1000 };

static const char *shown_name(const sp_value *value)
{
    return value->target ? value->target : value->name;
}

/* Metas come first, since a layout is read against its tensor's shape. */
static bool apply_given(sp_meta_walk *walk, const Shardplan__V1__GraphMetaRequest *request,
                        sp_error *error)
{
    const sp_graph *graph = walk->part.graph;
    const Shardplan__V1__Distribution **distributions =
        SP_NEW(walk->arena, const Shardplan__V1__Distribution *,
               request->n_given ? graph->value_count : 0);
    for (size_t i = 0; i < request->n_given; i++) {
        const Shardplan__V1__DescribedTensor *given = request->given[i];
        const sp_meta *meta = NULL;
        sp_index_list values;
        if (!sp_part_match_inputs(walk->arena, &walk->part, given->name, &values, error))
            return false;
        if (given->meta &&
            !(meta = sp_meta_decode(walk->arena, graph->symbols, given->meta, error)))
            return sp_fail_in(error, "'%s'", given->name);
        for (const int *v = values.items, *end = v + values.count; v < end; v++) {
            walk->metas[*v] = meta ? meta : walk->metas[*v];
            distributions[*v] = given->distribution ? given->distribution : distributions[*v];
        }
    }
    for (int v = 0; request->n_given && v < graph->value_count; v++)
        if (distributions[v] && !sp_distribution_decode(walk, v, distributions[v], error))
            return sp_fail_in(error, "'%s'", shown_name(&graph->values[v]));
    return true;
}

typedef struct tensor_list {
    sp_describer *describer;
    Shardplan__V1__GraphMeta *answer;
    bool *listed; /* by value */
} tensor_list;

static Shardplan__V1__DescribedTensor *add_name(tensor_list *list, const char *name,
                                                const char *target)
{
    Shardplan__V1__GraphMeta *answer = list->answer;
    if (target) {
        answer->attributes[answer->n_attributes]->target = (char *)target;
        answer->attributes[answer->n_attributes++]->tensor = (char *)name;
    }
    answer->tensors[answer->n_tensors]->name = (char *)name;
    return answer->tensors[answer->n_tensors++];
}

static void add_value(tensor_list *list, int v)
{
    const sp_value *value = &list->describer->walk->part.graph->values[v];
    if (!list->listed[v])
        sp_describe_value(list->describer, v, add_name(list, value->name, value->target));
    list->listed[v] = true;
}

/* Values that we made up are left out, unless the answer names them elsewhere. */
static void describe_tensors(sp_describer *describer, bool is_whole,
                             Shardplan__V1__GraphMeta *answer)
{
    static const sp_layout whole;
    const sp_meta_walk *walk = describer->walk;
    const sp_part *part = &walk->part;
    const sp_graph *graph = part->graph;
    const size_t others = (size_t)graph->other_name_count + (size_t)graph->unused_count;
    tensor_list list = {describer, answer, SP_NEW(walk->arena, bool, graph->value_count)};
    answer->tensors = sp_messages_new(walk->arena, &shardplan__v1__described_tensor__descriptor,
                                      (size_t)graph->value_count + others);
    answer->attributes =
        sp_messages_new(walk->arena, &shardplan__v1__graph_meta__attribute__descriptor,
                        (size_t)part->inputs.count + others);
    for (int i = 0; i < part->inputs.count; i++)
        add_value(&list, part->inputs.items[i]);
    for (int at = 0; at < part->nodes.count; at++) {
        const sp_node *node = &graph->nodes[part->nodes.items[at]];
        for (int i = 0; i < node->output_count; i++)
            if (walk->mesh || !graph->values[node->outputs[i]].made_up)
                add_value(&list, node->outputs[i]);
    }
    for (int i = 0; i < part->outputs.count; i++)
        add_value(&list, part->outputs.items[i]);
    for (int i = 0; i < graph->other_name_count; i++) {
        const sp_other_name *other = &graph->other_names[i];
        if (list.listed[other->value])
            sp_describe_value(describer, other->value, add_name(&list, other->name, other->target));
    }
    for (int i = 0; is_whole && i < graph->unused_count; i++)
        sp_describe(describer, graph->unused[i].meta, &whole,
                    add_name(&list, graph->unused[i].name, graph->unused[i].target));
}

static void name_the_ends(const sp_meta_walk *walk, Shardplan__V1__GraphMeta *answer)
{
    const sp_part *part = &walk->part;
    const sp_value *values = part->graph->values;
    answer->inputs = SP_NEW(walk->arena, char *, part->inputs.count);
    for (int i = 0; i < part->inputs.count; i++)
        if (!values[part->inputs.items[i]].target)
            answer->inputs[answer->n_inputs++] = (char *)values[part->inputs.items[i]].name;
    answer->outputs = SP_NEW(walk->arena, char *, part->outputs.count);
    for (int i = 0; i < part->outputs.count; i++)
        answer->outputs[answer->n_outputs++] = (char *)values[part->outputs.items[i]].name;
}

static void name_fallbacks(const sp_meta_walk *walk, Shardplan__V1__GraphMeta *answer)
{
    SP_LIST(char *) names = {0};
    for (int at = 0; at < walk->part.nodes.count; at++) {
        const sp_node *node = &walk->part.graph->nodes[walk->part.nodes.items[at]];
        if (!node->op)
            *SP_PUSH(walk->arena, &names) = (char *)node->name;
    }
    answer->fallbacks = names.items;
    answer->n_fallbacks = (size_t)names.count;
}

static bool describe_gradients(sp_describer *describer,
                               const Shardplan__V1__GraphMetaRequest *request,
                               Shardplan__V1__GraphMeta *answer, sp_error *error)
{
    if (!request->n_gradients)
        return true;
    const sp_meta_walk *walk = describer->walk;
    const sp_layout **layouts = sp_meta_walk_gradients(walk);
    bool *listed = SP_NEW(walk->arena, bool, walk->part.graph->value_count);
    answer->gradients = sp_messages_new(walk->arena, &shardplan__v1__described_tensor__descriptor,
                                        (size_t)walk->part.inputs.count);
    for (size_t i = 0; i < request->n_gradients; i++) {
        sp_index_list values;
        if (!sp_part_match_inputs(walk->arena, &walk->part, request->gradients[i], &values, error))
            return false;
        for (const int *v = values.items, *end = v + values.count; v < end; listed[*v++] = true) {
            if (listed[*v])
                continue;
            Shardplan__V1__DescribedTensor *gradient = answer->gradients[answer->n_gradients++];
            gradient->name = (char *)walk->part.graph->values[*v].name;
            sp_describe_gradient(describer, *v, layouts[*v], gradient);
        }
    }
    return true;
}

static bool find_part(sp_arena *arena, const Shardplan__V1__GraphMetaRequest *request,
                      sp_bytes packed, sp_part *part, sp_error *error)
{
    sp_graph_options options = sp_graph_options_decode(arena, request->graph_options);
    options.meta_only = true;
    options.inference = request->inference;
    const sp_graph *graph;
    if (!sp_graph_parse(arena, packed, &options, &graph, error))
        return false;
    if (*request->layer)
        return sp_part_of_module(arena, graph, request->layer, part, error);
    *part = sp_part_whole(arena, graph);
    return true;
}

bool sp_answer_graph(sp_arena *arena, const Shardplan__V1__GraphMetaRequest *request,
                     sp_bytes graph, const sp_stop *stop, Shardplan__V1__GraphMeta *answer,
                     sp_error *error)
{
    sp_part part;
    if (!find_part(arena, request, graph, &part, error))
        return false;
    const size_t names = (size_t)part.inputs.count + (size_t)part.graph->other_name_count +
                         (size_t)part.graph->unused_count;
    if ((request->n_given + request->n_gradients) * names > MAX_GLOB_TRIALS)
        return sp_fail(
            error, SP_TOO_LARGE,
            "a graph with %zu inputs and parameters takes at most %zu globs; use wider ones", names,
            MAX_GLOB_TRIALS / names);
    sp_meta_walk walk = sp_meta_walk_start(arena, &part);
    sp_describer describer = {&walk, {arena}};
    if (!apply_given(&walk, request, error) ||
        (request->n_given && !sp_meta_walk_run(&walk, stop, error)) ||
        !describe_gradients(&describer, request, answer, error))
        return false;
    describe_tensors(&describer, !*request->layer, answer);
    name_the_ends(&walk, answer);
    name_fallbacks(&walk, answer);
    answer->redistributions = sp_describe_redistributions(&walk, &answer->n_redistributions);
    answer->symbols = sp_describe_symbols(&walk, &answer->n_symbols);
    answer->guards = sp_describe_guards(&walk, &answer->n_guards);
    return true;
}

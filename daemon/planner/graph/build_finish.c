#include "daemon/planner/graph/build_finish.h"

#include "daemon/planner/graph/blocks.h"

#include <string.h>

typedef struct finisher {
    sp_graph_builder *builder;
    sp_arena *arena;
    sp_graph *graph;
    sp_value *values;
    /* By draft value. */
    int *reads;
    int *stand_in; /* the parameter that takes a cast's place, or 0 */
    int *number;   /* in the graph, or -1 */
    /* By draft node. */
    bool *dropped;
} finisher;

/* Whether it served only what was bypassed, and leaving it out changes nothing else. */
static bool is_left_over(const sp_graph_builder *builder, const sp_node *node)
{
    if (node->output_count != 1 || !builder->values.items[node->outputs[0]].bypassed || !node->op ||
        node->user_rule || node->op == sp_op_opaque() ||
        sp_dims_from_data(builder->symbols, &sp_build_meta_of(builder, node->outputs[0])->shape))
        return false;
    for (int r = 0; r < node->rule->rewrite_count; r++)
        if (node->rule->rewrites[r].kind == SP_REWRITE_RANDOM)
            return false;
    for (int i = 0; i < node->operand_count; i++)
        if (node->rule->operands[i].updated)
            return false;
    return true;
}

/* Also drops the nodes that we added in vain, and those that are left over. */
static void count_reads(finisher *end)
{
    const sp_graph_builder *builder = end->builder;
    for (int i = 0; i < builder->outputs.count; i++)
        if (builder->outputs.items[i] >= 0)
            end->reads[builder->outputs.items[i]]++;
    for (int i = 0; i < builder->writes.count; i++) {
        end->reads[builder->writes.items[i].target]++;
        end->reads[builder->writes.items[i].source]++;
    }
    for (int n = builder->nodes.count - 1; n >= 0; n--) {
        const sp_node *node = &builder->nodes.items[n];
        const bool left_over = is_left_over(builder, node);
        bool needed = !builder->origins.items[n].added && !left_over;
        for (int i = 0; !needed && i < node->output_count; i++)
            needed = end->reads[node->outputs[i]];
        end->dropped[n] = !needed;
        for (int i = 0; i < node->operand_count; i++) {
            end->reads[node->operands[i]] += needed;
            builder->values.items[node->operands[i]].bypassed |= left_over && !needed;
        }
    }
}

/* A parameter that is only ever lowered arrives in the compute dtype, and so travels in it. */
static void lower_parameters(finisher *end)
{
    sp_graph_builder *builder = end->builder;
    for (int n = 0; builder->options.compute_dtype && n < builder->nodes.count; n++) {
        if (!builder->origins.items[n].lowers || end->dropped[n])
            continue;
        const int operand = builder->nodes.items[n].operands[0];
        const int cast = builder->nodes.items[n].outputs[0];
        sp_value *parameter = &builder->values.items[operand].value;
        const sp_meta *lowered = sp_build_meta_of(builder, cast);
        if (parameter->kind != SP_VALUE_PARAMETER || end->reads[operand] != 1 ||
            lowered->requires_grad != parameter->meta->requires_grad)
            continue;
        parameter->meta = lowered;
        end->stand_in[cast] = 1 + operand;
        end->dropped[n] = true;
    }
}

static int number_value(finisher *end, int draft)
{
    if (draft < 0)
        return -1;
    if (end->stand_in[draft])
        draft = end->stand_in[draft] - 1;
    if (end->number[draft] < 0) {
        end->number[draft] = end->graph->value_count;
        end->values[end->graph->value_count++] = end->builder->values.items[draft].value;
    }
    return end->number[draft];
}

static void number_placeholder(finisher *end, int draft)
{
    if (draft >= 0 && (draft < end->builder->placeholders.count || end->stand_in[draft]))
        number_value(end, draft);
}

static void number_placeholders(finisher *end)
{
    sp_graph_builder *builder = end->builder;
    /* An input that only lends its sizes is kept: a runtime reads the symbols from it. */
    for (int *input = builder->inputs.items, i = 0; i < builder->inputs.count; i++)
        input[i] = input[i] >= 0 && (end->reads[input[i]] ||
                                     sp_meta_is_symbolic(sp_build_meta_of(builder, input[i])))
                       ? number_value(end, input[i])
                       : -1;
    for (int n = 0; n < builder->nodes.count; n++)
        for (int i = 0; !end->dropped[n] && i < builder->nodes.items[n].operand_count; i++)
            number_placeholder(end, builder->nodes.items[n].operands[i]);
    for (int i = 0; i < builder->outputs.count; i++)
        number_placeholder(end, builder->outputs.items[i]);
    for (int i = 0; i < builder->writes.count; i++) {
        number_placeholder(end, builder->writes.items[i].target);
        number_placeholder(end, builder->writes.items[i].source);
    }
}

/* Closes the gaps in the builder's own lists. */
static void number_nodes(finisher *end)
{
    sp_graph_builder *builder = end->builder;
    sp_graph *graph = end->graph;
    int *signatures = SP_NEW(builder->scratch, int, builder->signatures.keys.count);
    for (int n = 0; n < builder->nodes.count; n++) {
        if (end->dropped[n])
            continue;
        builder->origins.items[graph->node_count] = builder->origins.items[n];
        sp_node *node = &builder->nodes.items[graph->node_count];
        *node = builder->nodes.items[n];
        int *operands = (int *)node->operands, *outputs = (int *)node->outputs;
        for (int i = 0; i < node->operand_count; i++) {
            operands[i] = number_value(end, operands[i]);
            end->values[operands[i]].use_count++;
        }
        for (int i = 0; i < node->output_count; i++) {
            outputs[i] = number_value(end, outputs[i]);
            end->values[outputs[i]].producer = graph->node_count;
        }
        if (!signatures[node->signature])
            signatures[node->signature] = ++graph->signature_count;
        node->signature = signatures[node->signature] - 1;
        graph->node_count++;
    }
    for (int i = 0; i < builder->outputs.count; i++)
        builder->outputs.items[i] = number_value(end, builder->outputs.items[i]);
    for (sp_write *write = builder->writes.items, *last = write + graph->write_count; write < last;
         write++)
        *write = (sp_write){number_value(end, write->target), number_value(end, write->source)};
}

static void list_uses(finisher *end)
{
    const sp_graph *graph = end->graph;
    size_t total = 0;
    for (int v = 0; v < graph->value_count; v++)
        total += (size_t)end->values[v].use_count;
    sp_use *next = SP_NEW(end->arena, sp_use, total);
    for (sp_value *value = end->values; value < end->values + graph->value_count; value++) {
        value->uses = next;
        next += value->use_count;
        value->use_count = 0;
    }
    for (int n = 0; n < graph->node_count; n++) {
        for (int i = 0; i < graph->nodes[n].operand_count; i++) {
            sp_value *value = &end->values[graph->nodes[n].operands[i]];
            ((sp_use *)value->uses)[value->use_count++] = (sp_use){n, i};
        }
    }
}

/* `name`, or it with the first free number after it. */
static const char *claim(sp_intern_table *taken, sp_intern_table *tried, const char *name)
{
    bool added;
    sp_intern(taken, name, strlen(name), &added);
    if (added)
        return name;
    void **entry = sp_intern_value(tried, name, strlen(name));
    int *count = *entry = *entry ? *entry : SP_NEW(tried->arena, int, 1);
    for (;;) {
        const char *numbered = sp_format(taken->arena, "%s_%d", name, ++*count);
        sp_intern(taken, numbered, strlen(numbered), &added);
        if (added)
            return numbered;
    }
}

static void settle_names(finisher *end)
{
    sp_graph_builder *builder = end->builder;
    sp_intern_table tried = {builder->scratch}, node_names = {end->arena};
    for (int v = 0; v < builder->values.count; v++) {
        sp_value *value = end->number[v] < 0 ? NULL : &end->values[end->number[v]];
        if (value && builder->values.items[v].loose)
            value->name = claim(&builder->main_scope, &tried, value->name);
    }
    bool any_loose = false;
    for (int n = 0; n < end->graph->node_count; n++)
        any_loose |= builder->origins.items[n].loose;
    tried = (sp_intern_table){builder->scratch};
    for (int pass = 0; any_loose && pass < 2; pass++)
        for (int n = 0; n < end->graph->node_count; n++)
            if (builder->origins.items[n].loose == pass)
                builder->nodes.items[n].name =
                    claim(&node_names, &tried, builder->nodes.items[n].name);
}

/* The one used parameter of that shape and dtype, or -1. */
static int only_parameter_like(const finisher *end, sp_intern_table *by_type,
                               const sp_meta **drafted, int draft)
{
    const sp_graph_builder *builder = end->builder;
    for (int v = by_type->keys.count ? builder->placeholders.count : 0;
         v < builder->placeholders.count; v++) {
        if (builder->values.items[v].value.kind != SP_VALUE_PARAMETER || end->number[v] < 0)
            continue;
        void **entry = sp_intern_value(by_type, &drafted[v], sizeof *drafted);
        *entry = *entry ? (void *)by_type : &end->number[v];
    }
    const void *found = *sp_intern_value(by_type, &drafted[draft], sizeof *drafted);
    return found && found != by_type ? *(const int *)found : -1;
}

static void list_other_names(finisher *end, const sp_meta **drafted)
{
    sp_graph_builder *builder = end->builder;
    SP_LIST(sp_other_name) others = {0};
    SP_LIST(sp_unused) unused = {0};
    sp_intern_table by_type = {builder->scratch};
    for (int v = 0; v < builder->placeholders.count; v++) {
        const sp_value *value = &builder->values.items[v].value;
        if (end->number[v] >= 0)
            continue;
        const int tied = value->kind == SP_VALUE_PARAMETER && !builder->source->ties_known
                             ? only_parameter_like(end, &by_type, drafted, v)
                             : -1;
        if (tied >= 0)
            *SP_PUSH(end->arena, &others) = (sp_other_name){value->name, value->target, tied};
        else
            *SP_PUSH(end->arena, &unused) =
                (sp_unused){value->name, value->target, value->kind, value->meta};
    }
    for (int i = 0; i < builder->other_names.count; i++) {
        const sp_draft_name *other = &builder->other_names.items[i];
        const sp_value *value = &builder->values.items[other->name.value].value;
        const int number = end->number[other->name.value];
        bool is_free = !other->loose;
        if (other->loose)
            sp_intern(&builder->main_scope, other->name.name, strlen(other->name.name), &is_free);
        if (is_free && number >= 0)
            *SP_PUSH(end->arena, &others) =
                (sp_other_name){other->name.name, other->name.target, number};
        else if (!other->loose && value->kind != SP_VALUE_COMPUTED)
            *SP_PUSH(end->arena, &unused) =
                (sp_unused){other->name.name, other->name.target, value->kind, value->meta};
    }
    end->graph->other_names = others.items;
    end->graph->other_name_count = others.count;
    end->graph->unused = unused.items;
    end->graph->unused_count = unused.count;
}

const sp_graph *sp_build_finish(sp_graph_builder *builder)
{
    const int count = builder->values.count;
    finisher end = {builder,
                    builder->arena,
                    SP_NEW(builder->arena, sp_graph, 1),
                    SP_NEW(builder->arena, sp_value, count),
                    SP_NEW(builder->scratch, int, count),
                    SP_NEW(builder->scratch, int, count),
                    SP_NEW(builder->scratch, int, count),
                    SP_NEW(builder->scratch, bool, builder->nodes.count)};
    memset(end.number, -1, (size_t)count * sizeof(int));
    *end.graph = (sp_graph){.symbols = builder->symbols,
                            .values = end.values,
                            .nodes = builder->nodes.items,
                            .input_count = builder->inputs.count,
                            .inputs = builder->inputs.items,
                            .output_count = builder->outputs.count,
                            .outputs = builder->outputs.items,
                            .write_count = builder->writes.count,
                            .writes = builder->writes.items};
    /* Ties are guessed from the export's metas, which lowering changes. */
    const sp_meta **drafted =
        SP_NEW(builder->scratch, const sp_meta *, builder->placeholders.count);
    for (int v = 0; v < builder->placeholders.count; v++)
        drafted[v] = sp_build_meta_of(builder, v);

    count_reads(&end);
    lower_parameters(&end);
    number_placeholders(&end);
    number_nodes(&end);
    list_uses(&end);
    end.graph->block_count = sp_number_blocks(builder->scratch, end.graph, builder->nodes.items);
    settle_names(&end);
    list_other_names(&end, drafted);
    return end.graph;
}

#include "daemon/planner/pipeline/subgraph.h"

typedef SP_LIST(int) int_list;

typedef struct cutter {
    sp_arena *arena, *scratch;
    const sp_units *units;
    const sp_graph *whole;
    int first, end;
    bool *has_node;
    int *numbers; /* by the whole graph's value: 1 + its own number, or 0 */
    int_list values, nodes;
    sp_graph *graph;
} cutter;

/* What no chunk's own node makes is the last chunk's to hand out or to write. */
static bool is_ours(const cutter *c, int v)
{
    const int producer = c->whole->values[v].producer;
    return producer < 0 || c->units->is_repeatable[producer]
               ? c->end == c->whole->node_count
               : c->first <= producer && producer < c->end;
}

static void need_value(cutter *c, int v)
{
    const int producer = c->whole->values[v].producer;
    if (producer >= 0 && c->units->is_repeatable[producer])
        c->has_node[producer] = true;
}

static void choose_nodes(cutter *c)
{
    const sp_graph *whole = c->whole;
    for (int i = 0; i < whole->output_count; i++)
        if (whole->outputs[i] >= 0 && is_ours(c, whole->outputs[i]))
            need_value(c, whole->outputs[i]);
    for (int n = c->end - 1; n >= 0; n--) {
        c->has_node[n] |= n >= c->first && !c->units->is_repeatable[n];
        for (int i = 0; c->has_node[n] && i < whole->nodes[n].operand_count; i++)
            need_value(c, whole->nodes[n].operands[i]);
    }
    for (int n = 0; n < c->end; n++)
        if (c->has_node[n])
            *SP_PUSH(c->arena, &c->nodes) = n;
}

static int number(cutter *c, int v)
{
    if (!c->numbers[v]) {
        *SP_PUSH(c->arena, &c->values) = v;
        c->numbers[v] = c->values.count;
    }
    return c->numbers[v] - 1;
}

/* All that its nodes read, and that it hands out or writes, in that order. */
static int_list list_reads(const cutter *c)
{
    const sp_graph *whole = c->whole;
    int_list reads = {0};
    for (int n = 0; n < c->nodes.count; n++)
        for (int i = 0; i < whole->nodes[c->nodes.items[n]].operand_count; i++)
            *SP_PUSH(c->scratch, &reads) = whole->nodes[c->nodes.items[n]].operands[i];
    for (int i = 0; i < whole->output_count; i++)
        if (whole->outputs[i] >= 0 && is_ours(c, whole->outputs[i]))
            *SP_PUSH(c->scratch, &reads) = whole->outputs[i];
    for (int w = 0; w < whole->write_count; w++)
        if (is_ours(c, whole->writes[w].source)) {
            *SP_PUSH(c->scratch, &reads) = whole->writes[w].target;
            *SP_PUSH(c->scratch, &reads) = whole->writes[w].source;
        }
    return reads;
}

static void number_given_values(cutter *c)
{
    const sp_graph *whole = c->whole;
    const int_list reads = list_reads(c);
    bool *is_read = SP_NEW(c->scratch, bool, whole->value_count);
    for (int i = 0; i < reads.count; i++)
        is_read[reads.items[i]] = true;
    int_list inputs = {0};
    for (int i = 0; i < whole->input_count; i++) {
        const int v = whole->inputs[i];
        /* A runtime reads the symbols from the inputs. */
        const bool is_kept = v >= 0 && (is_read[v] || sp_meta_is_symbolic(whole->values[v].meta));
        *SP_PUSH(c->arena, &inputs) = is_kept ? number(c, v) : -1;
    }
    for (int i = 0; i < reads.count; i++) {
        const int v = reads.items[i], producer = whole->values[v].producer;
        if (producer >= 0 && !c->has_node[producer] && !c->numbers[v])
            *SP_PUSH(c->arena, &inputs) = number(c, v);
    }
    for (int i = 0; i < reads.count; i++)
        if (whole->values[reads.items[i]].producer < 0)
            number(c, reads.items[i]);
    c->graph->inputs = inputs.items;
    c->graph->input_count = inputs.count;
}

static const int *numbered(cutter *c, const int *values, int count)
{
    int *own = SP_NEW(c->arena, int, count);
    for (int i = 0; i < count; i++)
        own[i] = number(c, values[i]);
    return own;
}

static void copy_nodes(cutter *c)
{
    sp_graph *graph = c->graph;
    sp_node *nodes = SP_NEW(c->arena, sp_node, c->nodes.count);
    int *signatures = SP_NEW(c->scratch, int, c->whole->signature_count);
    for (int n = 0, block = -1; n < c->nodes.count; n++) {
        sp_node *node = &nodes[n];
        *node = c->whole->nodes[c->nodes.items[n]];
        node->operands = numbered(c, node->operands, node->operand_count);
        node->outputs = numbered(c, node->outputs, node->output_count);
        if (!signatures[node->signature])
            signatures[node->signature] = ++graph->signature_count;
        node->signature = signatures[node->signature] - 1;
        if (c->nodes.items[n] < c->first) {
            node->block = -1;
            node->checkpoint = 0;
        }
        graph->block_count += node->block >= 0 && node->block != block;
        block = node->block;
        node->block = block < 0 ? -1 : graph->block_count - 1;
    }
    graph->nodes = nodes;
    graph->node_count = c->nodes.count;
}

static void copy_values(cutter *c)
{
    sp_graph *graph = c->graph;
    sp_value *values = SP_NEW(c->arena, sp_value, c->values.count);
    sp_use **uses = SP_NEW(c->scratch, sp_use *, c->values.count);
    int *counts = SP_NEW(c->scratch, int, c->values.count);
    for (int n = 0; n < graph->node_count; n++)
        for (int i = 0; i < graph->nodes[n].operand_count; i++)
            counts[graph->nodes[n].operands[i]]++;
    for (int v = 0; v < c->values.count; v++) {
        values[v] = c->whole->values[c->values.items[v]];
        if (values[v].producer >= 0 && !c->has_node[values[v].producer]) {
            values[v].kind = SP_VALUE_INPUT;
            values[v].output = 0;
        }
        values[v].producer = -1;
        values[v].use_count = 0;
        values[v].uses = uses[v] = SP_NEW(c->arena, sp_use, counts[v]);
    }
    for (int n = 0; n < graph->node_count; n++) {
        const sp_node *node = &graph->nodes[n];
        for (int i = 0; i < node->operand_count; i++)
            uses[node->operands[i]][values[node->operands[i]].use_count++] = (sp_use){n, i};
        for (int i = 0; i < node->output_count; i++)
            values[node->outputs[i]].producer = n;
    }
    graph->values = values;
    graph->value_count = c->values.count;
}

/* From the whole graph's results, or from its later nodes. */
static bool gets_gradient(const cutter *c, int v, bool as_result)
{
    const sp_value_flow *flow = &c->units->flow->values[v];
    for (const sp_reader *reader = flow->readers.items;
         reader < flow->readers.items + flow->readers.count; reader++)
        if (reader->sends_gradient &&
            (as_result ? reader->kind == SP_READ_AS_RESULT
                       : reader->kind == SP_READ_BY_NODE && reader->index >= c->end))
            return true;
    return false;
}

static void list_results(cutter *c)
{
    const sp_graph *whole = c->whole;
    int_list outputs = {0};
    SP_LIST(bool) starts_backward = {0};
    for (int i = 0; i < whole->output_count; i++) {
        const int v =
            whole->outputs[i] >= 0 && is_ours(c, whole->outputs[i]) ? whole->outputs[i] : -1;
        *SP_PUSH(c->arena, &outputs) = v < 0 ? -1 : number(c, v);
        *SP_PUSH(c->arena, &starts_backward) = v >= 0 && gets_gradient(c, v, true);
    }
    for (int own = 0; own < c->values.count; own++) {
        const int v = c->values.items[own];
        const sp_value *value = &whole->values[v];
        if (value->producer < c->first || c->units->is_repeatable[value->producer] ||
            !value->use_count || value->uses[value->use_count - 1].node < c->end)
            continue;
        *SP_PUSH(c->arena, &outputs) = own;
        *SP_PUSH(c->arena, &starts_backward) = gets_gradient(c, v, false);
    }
    c->graph->outputs = outputs.items;
    c->graph->output_count = outputs.count;
    c->graph->starts_backward = outputs.count ? starts_backward.items : SP_NEW(c->arena, bool, 1);

    SP_LIST(sp_write) writes = {0};
    for (const sp_write *write = whole->writes; write < whole->writes + whole->write_count; write++)
        if (is_ours(c, write->source))
            *SP_PUSH(c->arena, &writes) =
                (sp_write){number(c, write->target), number(c, write->source)};
    c->graph->writes = writes.items;
    c->graph->write_count = writes.count;
}

const sp_subgraph *sp_make_subgraph(sp_arena *arena, const sp_units *units, int first_unit,
                                    int end_unit)
{
    sp_arena *scratch = sp_arena_child(arena);
    cutter c = {.arena = arena,
                .scratch = scratch,
                .units = units,
                .whole = units->graph,
                .first = units->first[first_unit],
                .end = units->first[end_unit],
                .has_node = SP_NEW(scratch, bool, units->graph->node_count),
                .numbers = SP_NEW(scratch, int, units->graph->value_count),
                .graph = SP_NEW(arena, sp_graph, 1)};
    c.graph->symbols = c.whole->symbols;
    choose_nodes(&c);
    number_given_values(&c);
    copy_nodes(&c);
    list_results(&c);
    copy_values(&c);
    sp_arena_destroy(scratch);
    const sp_subgraph part = {c.graph, c.first, c.end, c.values.items, c.nodes.items};
    return sp_copy(arena, &part, 1, sizeof part);
}

#include "daemon/planner/partition/dataflow.h"

#include <string.h>

static bool define(sp_arena *arena, sp_dataflow *flow, sp_dataflow_value value, sp_error *error)
{
    bool added;
    sp_intern(&flow->names, value.name, strlen(value.name), &added);
    if (!added)
        return sp_fail(error, SP_INVALID, "the name '%s' is defined twice", value.name);
    *SP_PUSH(arena, &flow->values) = value;
    return true;
}

static bool look_up(const sp_dataflow *flow, const char *name, int *value, sp_error *error)
{
    *value = sp_intern_find(&flow->names, name, strlen(name));
    return *value >= 0 ||
           sp_fail(error, SP_INVALID, "'%s' is not an input or an earlier node's result", name);
}

static bool names_value(const sp_item *item)
{
    return item->kind == SP_ITEM_TENSOR || item->kind == SP_ITEM_SCALAR;
}

/* Whether the node calls subgraphs. `*writes` is set if one of them may write in place. */
static bool calls_subgraph(const sp_source_node *node, const bool *body_writes, bool *writes)
{
    bool calls = false;
    for (int a = 0; a < node->argument_count; a++)
        for (int i = 0; i < node->arguments[a].count; i++)
            if (node->arguments[a].items[i].kind == SP_ITEM_BODY) {
                calls = true;
                *writes |= body_writes[node->arguments[a].items[i].integer];
            }
    return calls;
}

/* By subgraph: whether it may write in place. One that is not judged yet counts as writing. */
static const bool *find_writing_bodies(sp_arena *arena, const sp_source *source)
{
    bool *body_writes = SP_NEW(arena, bool, source->body_count);
    memset(body_writes, true, (size_t)source->body_count * sizeof *body_writes);
    for (int b = source->body_count - 1; b > 0; b--) {
        bool writes = false;
        for (int n = 0; n < source->bodies[b].node_count; n++) {
            const sp_source_node *node = &source->bodies[b].nodes[n];
            if (!calls_subgraph(node, body_writes, &writes))
                for (int a = 0; a < node->argument_count; a++)
                    writes |= sp_source_writes(node, a);
        }
        body_writes[b] = writes;
    }
    return body_writes;
}

/* By argument. NULL if the node lacks one of them. */
static bool *flag_arguments(sp_arena *arena, const sp_source_node *node, const uint32_t *indices,
                            int count, sp_error *error)
{
    bool *flags = SP_NEW(arena, bool, node->argument_count);
    for (int i = 0; i < count; i++) {
        if (indices[i] >= (uint32_t)node->argument_count) {
            sp_error_set(error, SP_INVALID, "its effects name argument %u, and it has %d",
                         indices[i], node->argument_count);
            return NULL;
        }
        flags[indices[i]] = true;
    }
    return flags;
}

static bool add_node(sp_arena *arena, sp_dataflow *flow, int n, const bool *body_writes,
                     sp_error *error)
{
    const sp_source_node *node = &flow->body->nodes[n];
    bool subgraph_writes = false;
    const bool wraps = calls_subgraph(node, body_writes, &subgraph_writes);
    const sp_node_effects *stated = flow->effects ? &flow->effects[n] : NULL;
    const bool *written = NULL, *aliased = NULL;
    if (stated &&
        (!(written = flag_arguments(arena, node, stated->written, stated->written_count, error)) ||
         !(aliased = flag_arguments(arena, node, stated->aliased, stated->aliased_count, error))))
        return false;
    for (int a = 0; a < node->argument_count; a++) {
        for (int i = 0; i < node->arguments[a].count; i++) {
            const sp_item *item = &node->arguments[a].items[i];
            if (!names_value(item))
                continue;
            sp_read *read = SP_PUSH(arena, &flow->reads);
            if (!look_up(flow, item->text, &read->value, error))
                return false;
            if (item->kind != SP_ITEM_TENSOR)
                continue;
            if (stated) {
                read->written = written[a];
                read->aliased = aliased[a] || (a == 0 && sp_source_aliases(node));
                continue;
            }
            read->written = wraps ? subgraph_writes : sp_source_writes(node, a);
            read->aliased = wraps || (a == 0 && sp_source_aliases(node)) ||
                            (read->written && !strcmp(node->arguments[a].name, "out"));
        }
    }
    for (int r = 0; r < node->result_count; r++) {
        const sp_source_result *result = &node->results[r];
        const sp_dataflow_value value = {
            result->name, n, result->meta ? result->meta->dtype : SP_NO_DTYPE, !result->is_scalar};
        if (*result->name && !define(arena, flow, value, error))
            return false;
    }
    return true;
}

static bool mark_result(sp_dataflow *flow, const char *name, sp_error *error)
{
    int value;
    if (!look_up(flow, name, &value, error))
        return sp_fail_in(error, "the graph's results");
    flow->values.items[value].is_result = true;
    return true;
}

/* Values that may share memory are one set, in a union-find forest. */
static int memory_of(int *parent, int value)
{
    while (parent[value] != value)
        value = parent[value] = parent[parent[value]];
    return value;
}

static void share_memory(int *parent, int a, int b)
{
    const int root = memory_of(parent, a);
    parent[memory_of(parent, b)] = root;
}

static int *find_shared_memory(sp_arena *arena, const sp_dataflow *flow)
{
    int *parent = SP_NEW(arena, int, flow->values.count);
    for (int v = 0; v < flow->values.count; v++)
        parent[v] = v;
    for (int i = 0; i < flow->body->input_count; i++) {
        const char *tie = flow->body->inputs[i].tied_to;
        const int tied = sp_intern_find(&flow->names, tie, strlen(tie));
        if (tied >= 0)
            share_memory(parent, tied, i);
    }
    for (int n = 0; n < flow->body->node_count; n++) {
        const int first = flow->first_result[n], end = flow->first_result[n + 1];
        bool aliases = false;
        for (int r = flow->first_read[n]; r < flow->first_read[n + 1] && first < end; r++) {
            if (flow->reads.items[r].aliased)
                share_memory(parent, flow->reads.items[r].value, first);
            aliases |= flow->reads.items[r].aliased;
        }
        for (int v = first + 1; v < end && aliases; v++)
            share_memory(parent, first, v);
    }
    return parent;
}

/* Who has touched one memory, as the nodes go by. */
typedef struct history {
    bool ever_written;
    bool ever_reshaped;   /* in place, which makes the order of its views matter too */
    int writer;           /* the latest one, plus 1 */
    SP_LIST(int) readers; /* since then */
} history;

static void depend(sp_arena *arena, sp_dataflow *flow, int from, int to)
{
    if (from >= 0 && from != to)
        *SP_PUSH(arena, &flow->dependencies) = (sp_dependency){from, to};
}

/* A read follows the latest write, and a write follows every read since then. */
static void keep_order(sp_arena *arena, sp_dataflow *flow, history *past, int node, bool writes)
{
    depend(arena, flow, past->writer - 1, node);
    if (!writes) {
        *SP_PUSH(arena, &past->readers) = node;
        return;
    }
    for (int i = 0; i < past->readers.count; i++)
        depend(arena, flow, past->readers.items[i], node);
    past->readers.count = 0;
    past->writer = node + 1;
}

static void find_dependencies(sp_arena *arena, sp_dataflow *flow)
{
    int *parent = find_shared_memory(arena, flow);
    history *histories = SP_NEW(arena, history, flow->values.count);
    for (int n = 0; n < flow->body->node_count; n++) {
        for (int r = flow->first_read[n]; r < flow->first_read[n + 1]; r++) {
            if (!flow->reads.items[r].written)
                continue;
            history *past = &histories[memory_of(parent, flow->reads.items[r].value)];
            past->ever_written = true;
            past->ever_reshaped |= sp_op_is_view(flow->body->nodes[n].op);
        }
    }
    history global_state = {0};
    for (int n = 0; n < flow->body->node_count; n++) {
        if (flow->effects)
            keep_order(arena, flow, &global_state, n, flow->effects[n].is_barrier);
        for (int r = flow->first_read[n]; r < flow->first_read[n + 1]; r++) {
            const sp_read read = flow->reads.items[r];
            depend(arena, flow, flow->values.items[read.value].producer, n);
            history *past = &histories[memory_of(parent, read.value)];
            if (past->ever_reshaped ||
                (past->ever_written && !sp_op_is_view(flow->body->nodes[n].op)))
                keep_order(arena, flow, past, n, read.written);
        }
    }
}

bool sp_dataflow_build(sp_arena *arena, const sp_source *source, const sp_node_effects *effects,
                       sp_dataflow *flow, sp_error *error)
{
    const sp_source_body *body = &source->bodies[0];
    *flow = (sp_dataflow){body, effects, {arena}};
    flow->first_read = SP_NEW(arena, int, body->node_count + 1);
    flow->first_result = SP_NEW(arena, int, body->node_count + 1);
    for (int i = 0; i < body->input_count; i++) {
        const sp_source_meta *meta = body->inputs[i].meta;
        const sp_dataflow_value value = {body->inputs[i].name, -1, meta ? meta->dtype : SP_NO_DTYPE,
                                         meta != NULL};
        if (!define(arena, flow, value, error))
            return false;
    }
    const bool *body_writes = find_writing_bodies(arena, source);
    for (int n = 0; n <= body->node_count; n++) {
        flow->first_read[n] = flow->reads.count;
        flow->first_result[n] = flow->values.count;
        if (n < body->node_count && !add_node(arena, flow, n, body_writes, error))
            return sp_fail_in(error, "node '%s'", body->nodes[n].name);
    }
    for (int o = 0; o < body->output_count; o++)
        if (names_value(&body->outputs[o]) && !mark_result(flow, body->outputs[o].text, error))
            return false;
    for (int m = 0; m < source->mutation_count; m++)
        if (!mark_result(flow, source->mutations[m].value, error))
            return false;
    find_dependencies(arena, flow);
    return true;
}

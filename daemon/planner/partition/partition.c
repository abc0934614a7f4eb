#include "daemon/planner/partition/partition.h"

#include "base/checked.h"
#include "daemon/planner/graph/build.h"

#include <string.h>

enum { MAX_DOUBTED_OPS = 1024 };

/* What the lists say of one op. */
typedef struct listing {
    sp_dtype_set supported, unsupported, single, non_compute;
    bool never_computes;
} listing;

typedef struct judge {
    sp_arena *arena;
    const sp_source *source;
    sp_dataflow *flow;
    sp_op_list supported, unsupported, single, non_compute;
    sp_intern_table listings; /* by op */
    bool dtypes_inferred;
} judge;

static const listing *listing_of(judge *j, const char *op)
{
    void **slot = sp_intern_value(&j->listings, op, strlen(op));
    if (!*slot) {
        const listing found = {
            j->supported.ops.keys.count ? sp_op_list_dtypes(&j->supported, op) : SP_ANY_DTYPE,
            sp_op_list_dtypes(&j->unsupported, op), sp_op_list_dtypes(&j->single, op),
            sp_op_list_dtypes(&j->non_compute, op),
            sp_op_is_assertion(op) || !strncmp(op, "aten.view.", strlen("aten.view."))};
        *slot = sp_copy(j->arena, &found, 1, sizeof found);
    }
    return *slot;
}

static void set_dtype(sp_dataflow *flow, const char *name, const sp_meta *meta)
{
    const int value = sp_intern_find(&flow->names, name, strlen(name));
    if (value >= 0 && flow->values.items[value].dtype == SP_NO_DTYPE)
        flow->values.items[value].dtype = meta->dtype;
}

/* For a graph that records no metas. */
static bool infer_dtypes(judge *j, sp_error *error)
{
    const sp_graph *graph;
    if (!sp_graph_build(j->arena, j->source, &(sp_graph_options){.meta_only = true}, &graph, error))
        return false;
    for (int v = 0; v < graph->value_count; v++)
        set_dtype(j->flow, graph->values[v].name, graph->values[v].meta);
    for (int i = 0; i < graph->other_name_count; i++)
        set_dtype(j->flow, graph->other_names[i].name,
                  graph->values[graph->other_names[i].value].meta);
    j->dtypes_inferred = true;
    return true;
}

/* Of a node's operands and results: all, and those that it computes in. Indices and masks beside
 * floating-point tensors are not among the latter. */
typedef struct node_dtypes {
    sp_dtype_set all, computed;
} node_dtypes;

static bool find_dtypes(judge *j, int node, node_dtypes *dtypes, sp_error *error)
{
    const sp_dataflow *flow = j->flow;
    const int read_count = flow->first_read[node + 1] - flow->first_read[node];
    const int result_count = flow->first_result[node + 1] - flow->first_result[node];
    for (int i = 0; i < read_count + result_count; i++) {
        const sp_dataflow_value *value =
            &flow->values.items[i < read_count ? flow->reads.items[flow->first_read[node] + i].value
                                               : flow->first_result[node] + i - read_count];
        if (value->is_tensor && value->dtype == SP_NO_DTYPE && !j->dtypes_inferred &&
            !infer_dtypes(j, error))
            return false;
        if (value->dtype == SP_NO_DTYPE)
            continue;
        dtypes->all |= (sp_dtype_set)1 << value->dtype;
        if (sp_dtype_class_of(value->dtype) >= SP_FLOATING)
            dtypes->computed |= (sp_dtype_set)1 << value->dtype;
    }
    if (!dtypes->computed)
        dtypes->computed = dtypes->all;
    return true;
}

static bool is_limited(sp_dtype_set listed)
{
    return listed != 0 && listed != SP_ANY_DTYPE;
}

static bool covers(sp_dtype_set listed, node_dtypes dtypes)
{
    return listed != 0 && !(dtypes.computed & ~listed);
}

static bool judge_node(judge *j, const sp_partition_options *options, int node, sp_dag_node *role,
                       sp_error *error)
{
    const listing *listed = listing_of(j, j->flow->body->nodes[node].op);
    node_dtypes dtypes = {0};
    if ((is_limited(listed->supported) || is_limited(listed->unsupported) ||
         is_limited(listed->single) || is_limited(listed->non_compute)) &&
        !find_dtypes(j, node, &dtypes, error))
        return false;
    const bool excluded = listed->unsupported == SP_ANY_DTYPE || listed->unsupported & dtypes.all;
    const bool non_compute = covers(listed->non_compute, dtypes);
    *role = (sp_dag_node){.supported = covers(listed->supported, dtypes) && !excluded &&
                                       (options->mask_count == 0 || options->mask[node]),
                          .trimmable = options->trim && non_compute,
                          .weight = !(non_compute || listed->never_computes) +
                                    covers(listed->single, dtypes)};
    return true;
}

static void add_warnings(const judge *j, const sp_op_list *list, sp_partition_problem *problem)
{
    for (int i = 0; i < sp_min(list->ops.keys.count, MAX_DOUBTED_OPS); i++) {
        const char *doubt = sp_op_list_doubt(j->arena, list, i, &j->listings);
        if (doubt)
            *SP_PUSH(j->arena, &problem->warnings) = doubt;
    }
}

bool sp_partition_pose(sp_arena *arena, const sp_source *source,
                       const sp_partition_options *options, sp_partition_problem *problem,
                       sp_error *error)
{
    const int node_count = source->bodies[0].node_count;
    if (options->mask_count != 0 && options->mask_count != node_count)
        return sp_fail(error, SP_INVALID, "the mask has %d entries, but the graph has %d nodes",
                       options->mask_count, node_count);
    if (options->effects_count != 0 && options->effects_count != node_count)
        return sp_fail(error, SP_INVALID, "effects are given for %d nodes, but the graph has %d",
                       options->effects_count, node_count);
    *problem = (sp_partition_problem){.least_weight = options->allow_single_node ? 0 : 2};
    judge j = {arena, source, &problem->flow, .listings = {arena}};
    if (!sp_op_list_parse(arena, options->supported, &j.supported, error) ||
        !sp_op_list_parse(arena, options->unsupported, &j.unsupported, error) ||
        !sp_op_list_parse(arena, options->single_node_ops, &j.single, error) ||
        !sp_op_list_parse(arena, options->non_compute_ops, &j.non_compute, error) ||
        !sp_dataflow_build(arena, source, options->effects_count ? options->effects : NULL,
                           &problem->flow, error))
        return false;
    sp_dag_node *roles = SP_NEW(arena, sp_dag_node, node_count);
    for (int n = 0; n < node_count; n++)
        if (!judge_node(&j, options, n, &roles[n], error))
            return false;
    problem->dag = (sp_dag){node_count, problem->flow.dependencies.count, roles,
                            problem->flow.dependencies.items};
    const sp_op_list *lists[] = {&j.supported, &j.unsupported, &j.single, &j.non_compute};
    for (int i = 0; i < SP_COUNT_OF(lists); i++)
        add_warnings(&j, lists[i], problem);
    return true;
}

void sp_partition_hash(const sp_partition_problem *problem, sp_hasher *hasher)
{
    const sp_dag *dag = &problem->dag;
    sp_hash_int(hasher, SP_PARTITION_VERSION);
    sp_hash_int(hasher, problem->least_weight);
    sp_hash_int(hasher, dag->node_count);
    for (int n = 0; n < dag->node_count; n++)
        sp_hash_int(hasher, dag->nodes[n].weight << 2 | dag->nodes[n].trimmable << 1 |
                                dag->nodes[n].supported);
    if (dag->dependency_count > 0)
        sp_hash_bytes(hasher, dag->dependencies,
                      (size_t)dag->dependency_count * sizeof *dag->dependencies);
}

sp_grouping sp_partition_solve(sp_arena *arena, const sp_partition_problem *problem)
{
    return sp_dag_group(arena, &problem->dag, problem->least_weight);
}

const sp_partition_border *sp_partition_borders(sp_arena *arena, const sp_dataflow *flow,
                                                const sp_grouping *grouping)
{
    sp_partition_border *borders = SP_NEW(arena, sp_partition_border, grouping->partition_count);
    bool *escapes = SP_NEW(arena, bool, flow->values.count);
    /* By value: the latest partition that took it in, plus 1. */
    int *taken_by = SP_NEW(arena, int, flow->values.count);
    for (int i = 0; i < flow->body->node_count; i++) {
        const int node = grouping->order[i], partition = grouping->partition[node];
        for (int r = flow->first_read[node]; r < flow->first_read[node + 1]; r++) {
            const int value = flow->reads.items[r].value;
            const int producer = flow->values.items[value].producer;
            if (producer >= 0 && grouping->partition[producer] == partition)
                continue;
            escapes[value] = true;
            if (partition >= 0 && taken_by[value] != partition + 1) {
                taken_by[value] = partition + 1;
                *SP_PUSH(arena, &borders[partition].inputs) = value;
            }
        }
    }
    for (int v = 0; v < flow->values.count; v++) {
        const sp_dataflow_value *value = &flow->values.items[v];
        if (value->producer >= 0 && grouping->partition[value->producer] >= 0 &&
            (escapes[v] || value->is_result))
            *SP_PUSH(arena, &borders[grouping->partition[value->producer]].outputs) = v;
    }
    return borders;
}

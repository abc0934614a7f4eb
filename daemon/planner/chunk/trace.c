#include "daemon/planner/chunk/trace.h"

#include "base/disjoint_sets.h"
#include "daemon/planner/chunk/region.h"
#include "daemon/planner/program/cut.h"

#include <string.h>

enum { MAX_SEEDS = 32 };

static sp_traced_dim *dims_of(sp_arena *arena, const sp_graph *graph, sp_trace *trace, int value)
{
    if (!trace->values[value])
        trace->values[value] = SP_NEW(arena, sp_traced_dim, graph->values[value].meta->shape.rank);
    return trace->values[value];
}

static void mark_computed(sp_arena *arena, sp_traced_dim *dim, int node)
{
    if (dim->computed_by.count == 0 || dim->computed_by.items[dim->computed_by.count - 1] != node)
        *SP_PUSH(arena, &dim->computed_by) = node;
}

static void add_source(sp_arena *arena, sp_traced_dim *dim, sp_value_dim source)
{
    /* mul(x, x) names a source twice in a row. */
    const int count = dim->sources.count;
    if (count == 0 || dim->sources.items[count - 1].value != source.value ||
        dim->sources.items[count - 1].dim != source.dim)
        *SP_PUSH(arena, &dim->sources) = source;
}

/* A dimension's own factors, and those that they are cut or computed from. */
static sp_factor_set with_sources(const sp_rule *rule, const sp_dim_factors *dim)
{
    sp_factor_set factors = sp_factors_of_dim(dim);
    for (int i = 0; i < dim->count; i++)
        factors |= rule->factors[dim->factor[i]].sources;
    return factors;
}

static void trace_node(sp_arena *arena, const sp_graph *graph, sp_trace *trace, int n)
{
    const sp_node *node = &graph->nodes[n];
    const sp_rule *rule = node->rule;
    sp_factor_set computed = 0;
    for (int f = 0; f < rule->factor_count; f++)
        computed |= (sp_factor_set)(rule->factors[f].kind != SP_FACTOR_PASS) << f;

    for (int o = 0; o < node->operand_count; o++) {
        sp_traced_dim *dims = dims_of(arena, graph, trace, node->operands[o]);
        const sp_shape *shape = &graph->values[node->operands[o]].meta->shape;
        for (int d = 0; d < shape->rank && !rule->operands[o].meta_only; d++) {
            const sp_factor_set factors = sp_factors_of_dim(&rule->operands[o].dim[d]);
            if (factors ? (factors & computed) != 0 : shape->dim[d].value > 1)
                mark_computed(arena, &dims[d], n);
        }
    }
    for (int r = 0; r < node->output_count; r++) {
        sp_traced_dim *dims = dims_of(arena, graph, trace, node->outputs[r]);
        for (int d = 0; d < rule->outputs[r].rank; d++) {
            const sp_factor_set factors = with_sources(rule, &rule->outputs[r].dim[d]);
            if (factors & computed || !node->op)
                mark_computed(arena, &dims[d], n);
            for (int o = 0; o < node->operand_count && factors; o++)
                for (int from = 0; from < rule->operands[o].rank; from++)
                    if (factors & sp_factors_of_dim(&rule->operands[o].dim[from]))
                        add_source(arena, &dims[d], (sp_value_dim){node->operands[o], from});
        }
    }
}

/* A factor that the op needs whole, as a sort does, may move elements along it. A row of sections
 * has a factor that is not its index. */
static bool is_plain_index(const sp_rule *rule, const sp_rule_tensor *tensor, int d)
{
    const sp_dim_factors *dim = &tensor->dim[d];
    for (int i = 0; i < dim->count; i++)
        if (rule->factors[dim->factor[i]].kind == SP_FACTOR_WHOLE)
            return false;
    return dim->count && !(tensor->section_count && tensor->section_dim == d);
}

/* Joins the node's dimensions that have the same factors. Until they are numbered, a dimension's
 * `index` is its member of the sets. */
static void join_indices(const sp_node *node, const sp_trace *trace, int *sets)
{
    const sp_rule *rule = node->rule;
    struct {
        const sp_dim_factors *factors;
        int member;
    } seen[SP_MAX_FACTORS] = {0}; /* by the major factor */
    for (int t = 0; t < node->operand_count + node->output_count; t++) {
        const int r = t - node->operand_count;
        const sp_rule_tensor *tensor = r < 0 ? &rule->operands[t] : &rule->outputs[r];
        const sp_traced_dim *dims = trace->values[r < 0 ? node->operands[t] : node->outputs[r]];
        for (int d = 0; d < tensor->rank; d++) {
            const sp_dim_factors *own = &tensor->dim[d];
            if (!is_plain_index(rule, tensor, d))
                continue;
            const sp_dim_factors *other = seen[own->factor[0]].factors;
            if (!other) {
                seen[own->factor[0]].factors = own;
                seen[own->factor[0]].member = dims[d].index;
            } else if (other->count == own->count &&
                       !memcmp(other->factor, own->factor, own->count)) {
                const int root = sp_set_root(sets, seen[own->factor[0]].member);
                sets[sp_set_root(sets, dims[d].index)] = root;
            }
        }
    }
}

static void number_indices(sp_arena *arena, const sp_graph *graph, const sp_trace *trace, int first,
                           int last)
{
    SP_LIST(sp_traced_dim *) dims = {0};
    for (int v = 0; v < graph->value_count; v++)
        for (int d = 0; trace->values[v] && d < graph->values[v].meta->shape.rank; d++) {
            trace->values[v][d].index = dims.count;
            *SP_PUSH(arena, &dims) = &trace->values[v][d];
        }
    int *sets = sp_sets_create(arena, dims.count);
    for (int n = first; n <= last; n++)
        join_indices(&graph->nodes[n], trace, sets);
    int *numbers = SP_NEW(arena, int, dims.count); /* by root: its number, from 1 */
    for (int member = 0, count = 0; member < dims.count; member++) {
        int *number = &numbers[sp_set_root(sets, member)];
        *number = *number ? *number : ++count;
        dims.items[member]->index = *number;
    }
}

static int compare_dims(sp_value_dim a, sp_value_dim b)
{
    return a.value != b.value ? (a.value > b.value) - (a.value < b.value) : a.dim - b.dim;
}

static sp_value_dim_list merged(sp_arena *arena, sp_value_dim_list a, sp_value_dim_list b)
{
    if (!a.count || !b.count || a.items == b.items)
        return a.count ? a : b;
    sp_value_dim_list both = {SP_NEW(arena, sp_value_dim, a.count + b.count)};
    for (int i = 0, k = 0; i < a.count || k < b.count;) {
        const int order = i == a.count   ? 1
                          : k == b.count ? -1
                                         : compare_dims(a.items[i], b.items[k]);
        both.items[both.count++] = order <= 0 ? a.items[i] : b.items[k];
        i += order <= 0;
        k += order >= 0;
    }
    return both;
}

void sp_trace_origins(sp_arena *arena, const sp_graph *graph, sp_trace *trace, int first, int last)
{
    for (int v = 0; v < graph->value_count; v++)
        for (int d = 0; trace->values[v] && d < graph->values[v].meta->shape.rank; d++)
            if (graph->values[v].producer < first)
                *SP_PUSH(arena, &trace->values[v][d].origins) = (sp_value_dim){v, d};
    for (int n = first; n <= last; n++)
        for (int r = 0; r < graph->nodes[n].output_count; r++)
            for (int d = 0; d < graph->nodes[n].rule->outputs[r].rank; d++) {
                sp_traced_dim *dim = &trace->values[graph->nodes[n].outputs[r]][d];
                for (int s = 0; s < dim->sources.count; s++) {
                    const sp_value_dim source = dim->sources.items[s];
                    dim->origins = merged(arena, dim->origins,
                                          trace->values[source.value][source.dim].origins);
                }
            }
}

static void find_loops(sp_arena *arena, sp_program program, sp_trace *trace, int first, int last)
{
    /* Regions need the tensors' uses; the times that come with them are not read. */
    sp_cluster any;
    sp_cluster_builtin("cpu", &any, &(sp_error){0});
    const sp_usage usage = sp_program_measure(arena, &any, &program);
    sp_region region = sp_region_create(arena, &program, &usage);
    sp_seed seeds[MAX_SEEDS];
    int count = sp_seeds_of_step(&program, last, seeds, MAX_SEEDS);
    for (int i = 0; i < count; i++) {
        sp_region_follow(&region, seeds[i], first, last);
        *SP_PUSH(arena, &trace->loops) = sp_region_make_loop(&region, arena);
        count +=
            sp_seeds_of_parts(&program, seeds[i], region.major, seeds + count, MAX_SEEDS - count);
    }
}

sp_trace sp_trace_graph(sp_arena *arena, const sp_graph *graph, const sp_program *program,
                        int first, int last)
{
    sp_trace trace = {SP_NEW(arena, sp_traced_dim *, graph->value_count)};
    for (int n = first; n <= last; n++)
        trace_node(arena, graph, &trace, n);
    number_indices(arena, graph, &trace, first, last);
    if (first <= last)
        find_loops(arena, *program, &trace, first, last);
    return trace;
}

#include "daemon/planner/chunk/trace.h"

#include "daemon/planner/chunk/region.h"
#include "daemon/planner/program/cut.h"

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
    if (first <= last)
        find_loops(arena, *program, &trace, first, last);
    return trace;
}

#include "daemon/planner/solve/elimination/branching.h"

#include "daemon/planner/solve/problem.h"

#include <math.h>

static const int *mixed_choice(const sp_pricing *p, const sp_subproblem *part, int k)
{
    return p->pool.choices.items[part->mixed[k].number].choice;
}

/* The mean distance of the mixed choices' values from their mean. */
static double spread_of(const sp_subproblem *part, const double *values)
{
    double mean = 0, spread = 0;
    bool differ = false;
    for (int k = 0; k < part->mixed_count; k++) {
        mean += part->mixed[k].weight * values[k];
        differ |= values[k] != values[0];
    }
    for (int k = 0; k < part->mixed_count && differ; k++)
        spread += part->mixed[k].weight * fabs(values[k] - mean);
    return spread;
}

static bool cases_differ(const sp_pricing *p, const sp_subproblem *part, int node)
{
    const int size = sp_case_size(&p->problem->nodes[node]);
    for (int k = 1; k < part->mixed_count; k++)
        if ((mixed_choice(p, part, k)[node] < size) != (mixed_choice(p, part, 0)[node] < size))
            return true;
    return false;
}

/* The node's options that pay less for memory than the mixture does. NULL unless that parts the
 * mixture. */
static const bool *lean_options(sp_pricing *p, const sp_subproblem *part, int node)
{
    const sp_problem *problem = p->problem;
    const int count = problem->nodes[node].option_count;
    double *paid = SP_NEW(p->arena, double, count), mean = 0;
    for (const sp_problem_hold *hold = problem->holds; hold < problem->holds + problem->hold_count;
         hold++)
        for (int o = 0; hold->node == node && o < count; o++)
            paid[o] += sp_hold_price(&part->prices, hold) * (double)hold->usage[o];
    for (int k = 0; k < part->mixed_count; k++)
        mean += part->mixed[k].weight * paid[mixed_choice(p, part, k)[node]];
    bool *lean = SP_NEW(p->arena, bool, count);
    for (int o = 0; o < count; o++)
        lean[o] = paid[o] < mean;
    int lean_count = 0;
    for (int k = 0; k < part->mixed_count; k++)
        lean_count += lean[mixed_choice(p, part, k)[node]];
    return lean_count > 0 && lean_count < part->mixed_count ? lean : NULL;
}

/* Without `allowed`, by the case of the node's group. */
static const sp_condition *both_sides(sp_pricing *p, const sp_subproblem *part, int node,
                                      const bool *allowed)
{
    const int count = p->problem->nodes[node].option_count;
    bool *others = allowed ? SP_NEW(p->arena, bool, count) : NULL;
    for (int o = 0; allowed && o < count; o++)
        others[o] = !allowed[o];
    const sp_condition sides[] = {{part->conditions, node, allowed},
                                  {part->conditions, node, others, .second = true}};
    return sp_copy(p->arena, sides, 2, sizeof *sides);
}

static sp_branching_record *record_of(sp_pricing *p, int node, bool by_case)
{
    const intptr_t kind = by_case ? 0 : (intptr_t)p->problem->nodes[node].cost;
    void **record = sp_intern_value(&p->branchings, &kind, sizeof kind);
    if (!*record)
        *record = SP_NEW(p->arena, sp_branching_record, 1);
    return *record;
}

/* A kind that has not been tried is taken to gain all of its spread. */
static double expected_gain(const sp_branching_record *record, double spread)
{
    return record->spread > 0 ? spread * record->gained / record->spread : spread;
}

void sp_note_gains(const sp_branching *branching, double first, double second)
{
    if (!branching->record)
        return;
    const double least = branching->spread * 1e-4;
    branching->record->gained += sqrt(fmax(first, least) * fmax(second, least));
    branching->record->spread += branching->spread;
}

sp_branching sp_branch_on_cut(sp_pricing *p, const sp_subproblem *part)
{
    return (sp_branching){both_sides(p, part, part->doubt.node, part->doubt.allowed)};
}

sp_branching sp_branch_on_mixture(sp_pricing *p, const sp_subproblem *part)
{
    const sp_problem *problem = p->problem;
    const ptrdiff_t count = part->mixed_count;
    sp_arena *scratch = sp_arena_child(p->arena);
    double *by_node = SP_NEW(scratch, double, problem->node_count *count);
    double *by_group = SP_NEW(scratch, double, (problem->node_count + 1) * count);
    for (const sp_problem_hold *hold = problem->holds; hold < problem->holds + problem->hold_count;
         hold++) {
        const double price = sp_hold_price(&part->prices, hold);
        for (int k = 0; k < count && price > 0; k++) {
            const double paid = price * (double)hold->usage[mixed_choice(p, part, k)[hold->node]];
            by_node[hold->node * count + k] += paid;
            by_group[problem->nodes[hold->node].group * count + k] += paid;
        }
    }
    p->work_left -= problem->hold_count * count * 4 * SP_ENTRY_STEPS;
    int node = -1;
    bool by_case = false;
    double most = 0;
    sp_branching best = {0};
    for (int n = 0; n < problem->node_count; n++) {
        const bool differs = cases_differ(p, part, n);
        const double spread =
            fmax(spread_of(part, by_node + n * count),
                 differs ? spread_of(part, by_group + problem->nodes[n].group * count) : 0);
        sp_branching_record *record = spread > 0 ? record_of(p, n, differs) : NULL;
        if (record && expected_gain(record, spread) > most) {
            most = expected_gain(record, spread);
            best = (sp_branching){.record = record, .spread = spread};
            node = n;
            by_case = differs;
        }
    }
    sp_arena_destroy(scratch);
    const bool *lean = node >= 0 && !by_case ? lean_options(p, part, node) : NULL;
    best.sides = by_case || lean ? both_sides(p, part, node, lean) : NULL;
    return best;
}

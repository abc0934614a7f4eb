#include "daemon/planner/solve/elimination/tables.h"

#include "daemon/planner/solve/problem.h"

#include <math.h>

typedef struct tabulated_node {
    sp_open_cases open;
    sp_case_vectors vectors;
} tabulated_node;

/* Lists and vectors are found by their contents, so that other problems meet the same addresses. */
static const sp_open_options *open_options(sp_arena *arena, sp_algebra *algebra,
                                           const int64_t *cost, int size, const bool *subset)
{
    int *key = SP_NEW(arena, int, size + 2), count = 0;
    bool lasts = true;
    for (int o = 0; o < size; o++) {
        lasts &= subset || cost[o] < SP_FORBIDDEN;
        if (cost[o] < SP_FORBIDDEN && (!subset || subset[o]))
            key[2 + count++] = o;
    }
    if (!count)
        return NULL;
    key[0] = -1;
    key[1] = lasts;
    const int number = sp_intern(&algebra->contents, key, sizeof *key * (size_t)(2 + count), NULL);
    sp_interned *same = &algebra->contents.keys.items[number];
    if (!same->value) {
        const sp_open_options made = {count, (const int *)same->bytes + 2, lasts};
        same->value = sp_copy(sp_algebra_arena(algebra, true), &made, 1, sizeof made);
    }
    return same->value;
}

static const sp_cost_vector *own_vector(sp_arena *arena, sp_algebra *algebra, const int64_t *cost,
                                        const sp_open_options *open)
{
    int64_t *key = SP_NEW(arena, int64_t, open->count + 1);
    key[0] = open->lasts;
    for (int o = 0; o < open->count; o++)
        key[1 + o] = cost[open->options[o]];
    void **known =
        sp_intern_value(&algebra->contents, key, sizeof *key * (size_t)(1 + open->count));
    if (!*known) {
        sp_cost_vector *vector = *known = sp_cost_vector_new(algebra, true, open->count);
        vector->lasts = open->lasts;
        for (int o = 0; o < open->count; o++)
            vector->entries[o] = (double)key[1 + o];
    }
    return *known;
}

static const tabulated_node *tabulate_node(sp_intern_table *known, sp_algebra *algebra,
                                           const sp_problem_node *node, const bool *subset)
{
    const int size = sp_case_size(node);
    const intptr_t key[] = {(intptr_t)node->cost, node->option_count, size, (intptr_t)subset};
    void **slot = sp_intern_value(known, key, sizeof key);
    if (*slot)
        return *slot;
    tabulated_node *made = *slot = SP_NEW(known->arena, tabulated_node, 1);
    for (int c = 0; c < (node->group ? 2 : 1); c++) {
        const int64_t *cost = node->cost + (ptrdiff_t)c * size;
        made->open.of[c] = open_options(known->arena, algebra, cost, size, subset);
        if (made->open.of[c])
            made->vectors.of[c] = own_vector(known->arena, algebra, cost, made->open.of[c]);
    }
    return made;
}

/* `costs` has `stride` columns, which become the rows if it is `turned`. */
static const sp_cost_table *own_table(sp_algebra *algebra, const int64_t *costs, int64_t stride,
                                      bool turned, const sp_open_options *rows,
                                      const sp_open_options *columns)
{
    void **known =
        sp_algebra_recall(algebra, true, SP_OWN_TABLE, costs, rows, columns, 2 * stride + turned);
    if (*known)
        return *known;
    sp_cost_table *table = *known = sp_cost_table_new(algebra, true, rows->count, columns->count);
    for (int i = 0; i < rows->count; i++) {
        const int64_t *from = costs + rows->options[i] * (turned ? 1 : stride);
        float *row = sp_table_row(table, i);
        for (int j = 0; j < columns->count; j++) {
            const int64_t cost = from[columns->options[j] * (turned ? stride : 1)];
            row[j] = cost < SP_FORBIDDEN ? (float)cost : INFINITY;
        }
    }
    return table;
}

static sp_case_tables tabulate_edge(const sp_problem_tables *made, const sp_problem_edge *edge)
{
    const bool turned = edge->from > edge->to;
    const sp_open_cases low = made->open[turned ? edge->to : edge->from];
    const sp_open_cases high = made->open[turned ? edge->from : edge->to];
    const int stride = sp_case_size(&made->problem->nodes[edge->to]);
    sp_case_tables tables = {0};
    for (int a = 0; a < 2; a++)
        for (int b = 0; b < 2 && low.of[a]; b++) {
            const int64_t *costs = sp_case_costs(made->problem, edge, a, b);
            if (costs && high.of[b])
                tables.of[a][b] =
                    own_table(made->algebra, costs, stride, turned, low.of[a], high.of[b]);
        }
    return tables;
}

const sp_problem_tables *sp_tabulate(sp_arena *arena, sp_algebra *algebra,
                                     const sp_problem *problem, const bool *const *subset,
                                     const sp_stop *stop)
{
    sp_problem_tables *made = SP_NEW(arena, sp_problem_tables, 1);
    *made = (sp_problem_tables){problem, algebra, SP_NEW(arena, sp_open_cases, problem->node_count),
                                SP_NEW(arena, sp_case_vectors, problem->node_count),
                                SP_NEW(arena, sp_case_tables, problem->edge_count)};
    sp_intern_table known = {arena};
    for (int n = 0; n < problem->node_count; n++) {
        const tabulated_node *node =
            tabulate_node(&known, algebra, &problem->nodes[n], subset ? subset[n] : NULL);
        if (!node->open.of[0] && !node->open.of[1])
            return NULL;
        made->open[n] = node->open;
        made->vectors[n] = node->vectors;
    }
    int64_t checked_at = algebra->work;
    for (int e = 0; e < problem->edge_count; e++) {
        made->tables[e] = tabulate_edge(made, &problem->edges[e]);
        if (sp_algebra_is_stopped(algebra, stop, &checked_at))
            return NULL;
    }
    return made;
}

bool sp_meets_conditions(const sp_problem *problem, const sp_condition *conditions,
                         const int *choice)
{
    for (const sp_condition *c = conditions; c; c = c->next) {
        const int option = choice[c->node];
        if (c->allowed ? !c->allowed[option]
                       : (option >= sp_case_size(&problem->nodes[c->node])) != c->second)
            return false;
    }
    return true;
}

/* Where the usage is zero throughout, the vector stays itself, and so does all made of it. */
static const sp_cost_vector *add_priced(sp_algebra *algebra, const sp_cost_vector *vector,
                                        const sp_open_options *open, const int64_t *usage,
                                        double price)
{
    const union {
        double price;
        uint64_t bits;
    } key = {price};
    /* The key drops the price's last bits, far less than sp_eliminate allows for rounding. */
    void **known =
        sp_algebra_recall(algebra, false, SP_PRICED, vector, open, usage, (int64_t)(key.bits >> 8));
    if (*known)
        return *known;
    int64_t any = 0;
    for (int o = 0; o < open->count; o++)
        any |= usage[open->options[o]];
    if (!any)
        return *known = (void *)vector;
    sp_cost_vector *sum = *known = sp_cost_vector_new(algebra, false, open->count);
    for (int o = 0; o < open->count; o++)
        sum->entries[o] = vector->entries[o] + price * (double)usage[open->options[o]];
    return sum;
}

static void apply_condition(const sp_problem_tables *tables, const sp_condition *condition,
                            sp_case_vectors *vectors)
{
    const sp_problem *problem = tables->problem;
    const int node = condition->node, size = sp_case_size(&problem->nodes[node]);
    for (int n = 0; n < problem->node_count && !condition->allowed; n++)
        if (problem->nodes[n].group == problem->nodes[node].group)
            vectors[n].of[!condition->second] = NULL;
    for (int c = 0; c < 2 && condition->allowed; c++) {
        const sp_open_options *open = tables->open[node].of[c];
        if (!vectors[node].of[c])
            continue;
        sp_cost_vector *left = sp_cost_vector_new(tables->algebra, false, open->count);
        for (int o = 0; o < open->count; o++)
            left->entries[o] = condition->allowed[c * size + open->options[o]]
                                   ? vectors[node].of[c]->entries[o]
                                   : INFINITY;
        vectors[node].of[c] = left;
    }
}

sp_case_vectors *sp_priced_vectors(const sp_problem_tables *tables, const sp_memory_prices *prices,
                                   const sp_condition *conditions)
{
    const sp_problem *problem = tables->problem;
    sp_case_vectors *vectors = sp_copy(sp_algebra_arena(tables->algebra, false), tables->vectors,
                                       (size_t)problem->node_count, sizeof *vectors);
    for (int h = 0; h < problem->hold_count && prices->count; h++) {
        const sp_problem_hold *hold = &problem->holds[h];
        const double price = sp_hold_price(prices, hold);
        const sp_cost_vector **of = vectors[hold->node].of;
        for (int c = 0; c < 2 && price > 0; c++)
            if (of[c])
                of[c] = add_priced(
                    tables->algebra, of[c], tables->open[hold->node].of[c],
                    hold->usage + (ptrdiff_t)c * sp_case_size(&problem->nodes[hold->node]), price);
    }
    for (const sp_condition *condition = conditions; condition; condition = condition->next)
        apply_condition(tables, condition, vectors);
    return vectors;
}

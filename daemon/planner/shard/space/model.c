#include "daemon/planner/shard/space/model.h"

#include "base/disjoint_sets.h"
#include "daemon/planner/shard/space/link_tables.h"

#include <math.h>
#include <string.h>

/* The kinds of array that are made once and shared. */
enum { OWN_TICKS, LINK_TICKS, NODE_COST, REPEATED_LINK_TICKS, FREE_EDGE, USAGE, EDGES, HOLDS };

static const double PICOSECOND = 1e-12;
/* Far enough under SP_FORBIDDEN for plans much slower than running unsplit. */
static const double TICKS_OF_UNSPLIT_STEP = 1e15;

static int64_t sum_of(int64_t a, int64_t b)
{
    return a + b < SP_FORBIDDEN ? a + b : SP_FORBIDDEN;
}

static const sp_variable *variable_of(const sp_model *model, int variable)
{
    return &model->space->variables.items[variable];
}

static int64_t strategy_ticks(const sp_model *model, const sp_strategy *strategy, bool forward_only)
{
    const double seconds =
        strategy->forward_seconds + (forward_only ? 0 : strategy->backward_seconds);
    return sp_ticks_of(seconds * model->space->settings->microbatches, model->tick_seconds);
}

static const int64_t *own_ticks(const sp_model *model, const sp_options *options, bool forward_only)
{
    const intptr_t key[] = {OWN_TICKS, (intptr_t)options, forward_only};
    void **known = sp_intern_value(model->arrays, key, sizeof key);
    if (*known)
        return *known;
    int64_t *cost = *known = SP_NEW(model->space->arena, int64_t, options->count);
    for (int o = 0; options->strategies && o < options->count; o++)
        cost[o] = strategy_ticks(model, &options->strategies[o], forward_only);
    return cost;
}

const int64_t *sp_variable_ticks(const sp_model *model, int variable)
{
    return own_ticks(model, variable_of(model, variable)->options, false);
}

static const int64_t *link_ticks(const sp_model *model, const sp_tensor_link *link,
                                 sp_link_tables *ordered)
{
    const sp_options *to = variable_of(model, link->to)->options;
    const struct {
        intptr_t kind, offered, wanted, modes;
        sp_link_pricing pricing;
    } key = {LINK_TICKS, (intptr_t)link->offered, (intptr_t)link->wanted, (intptr_t)to->modes,
             sp_price_link(model->space, &model->overlap, link)};
    void **known = sp_intern_value(model->arrays, &key, sizeof key);
    if (!*known)
        *known = sp_order_link_table(model->space, ordered, (sp_link_table){link, key.pricing});
    return *known;
}

/* Inside a block that is recomputed, the conversion runs again too. */
static bool link_runs_twice(const sp_model *model, const sp_tensor_link *link,
                            const bool *recomputed)
{
    const int block = variable_of(model, link->from)->block;
    return link->kind == SP_LINK_ROUTE && block >= 0 &&
           block == variable_of(model, link->to)->block && recomputed[block];
}

int64_t sp_decisions_ticks(const sp_model *model, sp_decisions decisions)
{
    const sp_space *space = model->space;
    const int *choice = decisions.choice;
    int64_t sum = 0;
    for (int v = 0; v < space->variables.count; v++) {
        const sp_variable *variable = variable_of(model, v);
        if (!variable->options->strategies)
            continue;
        const sp_strategy *strategy = &variable->options->strategies[choice[v]];
        sum = sum_of(sum, strategy_ticks(model, strategy, false));
        if (variable->block >= 0 && decisions.recomputed[variable->block])
            sum = sum_of(sum, strategy_ticks(model, strategy, true));
    }
    for (int l = 0; l < space->links.count; l++) {
        const sp_tensor_link *link = &space->links.items[l];
        const int i = choice[link->from], j = choice[link->to];
        int64_t cost =
            model->edges[l].cost[(size_t)i * variable_of(model, link->to)->options->count + j];
        if (cost && link_runs_twice(model, link, decisions.recomputed)) {
            const sp_link_table twice = {link, sp_price_link(space, &model->overlap, link), true};
            cost = sp_link_table_entry(space, &twice, model->tick_seconds, i, j);
        }
        sum = sum_of(sum, cost);
    }
    return sum;
}

static double unsplit_seconds(const sp_space *space)
{
    double seconds = 0;
    for (int n = 0; n < space->graph->node_count; n++) {
        const sp_strategy *unsplit =
            space->variables.items[space->op_variables[n]].options->strategies;
        seconds += unsplit->forward_seconds + unsplit->backward_seconds;
    }
    return seconds * space->settings->microbatches;
}

const sp_model *sp_build_model_until(const sp_space *space, int threads, const sp_stop *stop)
{
    sp_arena *arena = space->arena;
    sp_model *model = SP_NEW(arena, sp_model, 1);
    sp_problem_edge *edges = SP_NEW(arena, sp_problem_edge, space->links.count);
    *model = (sp_model){space,
                        sp_find_overlap(space),
                        sp_list_holds(space),
                        fmax(PICOSECOND, unsplit_seconds(space) / TICKS_OF_UNSPLIT_STEP),
                        threads,
                        sp_copy(arena, &(sp_intern_table){arena}, 1, sizeof(sp_intern_table)),
                        edges};
    sp_link_tables ordered = {0};
    for (int l = 0; l < space->links.count; l++) {
        const sp_tensor_link *link = &space->links.items[l];
        edges[l] = (sp_problem_edge){link->from, link->to, link_ticks(model, link, &ordered)};
        if (sp_stop_gives_up(stop))
            return NULL;
    }
    return sp_fill_link_tables(space, &ordered, model->tick_seconds, threads, stop) ? model : NULL;
}

const sp_model *sp_model_with_overlap(const sp_model *model, sp_overlap overlap)
{
    const sp_space *space = model->space;
    sp_model *other = sp_copy(space->arena, model, 1, sizeof *model);
    sp_problem_edge *edges =
        sp_copy(space->arena, model->edges, (size_t)space->links.count, sizeof *edges);
    other->overlap = overlap;
    other->edges = edges;
    sp_link_tables ordered = {0};
    for (int l = 0; l < space->links.count; l++)
        if (space->graph->values[space->links.items[l].value].kind == SP_VALUE_PARAMETER)
            edges[l].cost = link_ticks(other, &space->links.items[l], &ordered);
    sp_fill_link_tables(space, &ordered, model->tick_seconds, model->threads, NULL);
    return other;
}

const sp_model *sp_build_model(const sp_space *space)
{
    return sp_build_model_until(space, 1, NULL);
}

typedef struct poser {
    const sp_model *model;
    const sp_restriction *restriction;
    sp_arena *arena;
    int *groups; /* by block */
    SP_LIST(sp_problem_edge) edges;
    sp_link_tables ordered;
} poser;

/* How many times the variable has each option. */
static int cases_of(const poser *p, int variable)
{
    return p->restriction->recompute && variable_of(p->model, variable)->block >= 0 ? 2 : 1;
}

static sp_problem_node pose_node(const poser *p, int variable)
{
    const sp_variable *posed = variable_of(p->model, variable);
    const int count = posed->options->count, cases = cases_of(p, variable);
    const bool *allowed = p->restriction->allowed[variable];
    const sp_policy policy = cases == 2 ? p->restriction->recompute[posed->block] : SP_NEVER;
    const intptr_t key[] = {NODE_COST, (intptr_t)posed->options, (intptr_t)allowed, cases, policy};
    const int number = sp_intern(p->model->arrays, key, sizeof key, NULL);
    if (!p->model->arrays->keys.items[number].value) {
        const int64_t *once = own_ticks(p->model, posed->options, false);
        const int64_t *again = own_ticks(p->model, posed->options, true);
        void **known = &p->model->arrays->keys.items[number].value;
        int64_t *cost = *known = SP_NEW(p->arena, int64_t, cases * count);
        for (int o = 0; o < cases * count; o++) {
            const bool recomputed = o >= count;
            const bool is_open =
                (!allowed || allowed[o % count]) && policy != (recomputed ? SP_NEVER : SP_ALWAYS);
            cost[o] =
                is_open ? sum_of(once[o % count], recomputed ? again[o % count] : 0) : SP_FORBIDDEN;
        }
    }
    return (sp_problem_node){cases * count, p->model->arrays->keys.items[number].value,
                             cases == 2 ? p->groups[posed->block] : 0};
}

static sp_problem_edge pose_edge(poser *p, int l)
{
    const sp_tensor_link *link = &p->model->space->links.items[l];
    const sp_variable *from = variable_of(p->model, link->from);
    const sp_variable *to = variable_of(p->model, link->to);
    sp_problem_edge edge = p->model->edges[l];
    if (from->block < 0 || from->block != to->block)
        return edge;
    edge.second_cost = edge.cost;
    if (link->kind != SP_LINK_ROUTE)
        return edge;
    const intptr_t key[] = {REPEATED_LINK_TICKS, (intptr_t)edge.cost};
    void **known = sp_intern_value(p->model->arrays, key, sizeof key);
    if (!*known)
        *known = sp_order_link_table(
            p->model->space, &p->ordered,
            (sp_link_table){link, sp_price_link(p->model->space, &p->model->overlap, link), true});
    edge.second_cost = *known;
    return edge;
}

static void tie_cases(poser *p, int from, int to)
{
    const int rows = variable_of(p->model, from)->options->count;
    const int columns = variable_of(p->model, to)->options->count;
    const intptr_t key[] = {FREE_EDGE, rows, columns};
    void **known = sp_intern_value(p->model->arrays, key, sizeof key);
    if (!*known)
        *known = SP_NEW(p->arena, int64_t, (size_t)rows * columns);
    *SP_PUSH(p->arena, &p->edges) = (sp_problem_edge){from, to, *known, *known};
}

/* Parts of a block that no link joins must still be recomputed together. */
static void tie_loose_parts(poser *p)
{
    const sp_space *space = p->model->space;
    int *parents = sp_sets_create(p->arena, space->variables.count);
    for (int l = 0; l < space->links.count; l++) {
        const sp_tensor_link *link = &space->links.items[l];
        if (variable_of(p->model, link->from)->block == variable_of(p->model, link->to)->block)
            parents[sp_set_root(parents, link->from)] = sp_set_root(parents, link->to);
    }
    for (int v = 0, previous = -1; v < space->variables.count; v++) {
        if (variable_of(p->model, v)->block < 0)
            continue;
        if (previous >= 0 &&
            variable_of(p->model, previous)->block == variable_of(p->model, v)->block &&
            sp_set_root(parents, previous) != sp_set_root(parents, v)) {
            parents[sp_set_root(parents, previous)] = sp_set_root(parents, v);
            tie_cases(p, previous, v);
        }
        previous = v;
    }
}

static const int64_t *usage_of(const poser *p, const sp_hold *hold)
{
    if (cases_of(p, hold->variable) == 1)
        return hold->when == SP_IF_RECOMPUTED ? NULL : hold->bytes;
    const int count = variable_of(p->model, hold->variable)->options->count;
    const intptr_t key[] = {USAGE, (intptr_t)hold->bytes, hold->when};
    void **known = sp_intern_value(p->model->arrays, key, sizeof key);
    if (!*known) {
        int64_t *usage = *known = SP_NEW(p->arena, int64_t, 2 * count);
        if (hold->when != SP_IF_RECOMPUTED)
            memcpy(usage, hold->bytes, sizeof *usage * (size_t)count);
        if (hold->when != SP_IF_KEPT)
            memcpy(usage + count, hold->bytes, sizeof *usage * (size_t)count);
    }
    return *known;
}

/* Those of every problem that may recompute, so they are made once. */
static const sp_problem *edges_with_cases(poser *p)
{
    const sp_model *model = p->model;
    const intptr_t key[] = {EDGES, (intptr_t)model->edges};
    const sp_problem *known = *sp_intern_value(model->arrays, key, sizeof key);
    if (known)
        return known;
    for (int l = 0; l < model->space->links.count; l++) {
        const sp_problem_edge edge = pose_edge(p, l);
        *SP_PUSH(p->arena, &p->edges) = edge;
    }
    tie_loose_parts(p);
    sp_fill_link_tables(model->space, &p->ordered, model->tick_seconds, model->threads, NULL);
    const sp_problem made = {.edge_count = p->edges.count, .edges = p->edges.items};
    return *sp_intern_value(model->arrays, key, sizeof key) =
               sp_copy(p->arena, &made, 1, sizeof made);
}

/* Likewise the same for every limit. */
static const sp_problem *posed_holds(const poser *p)
{
    const sp_hold_list *listed = &p->model->holds;
    const intptr_t key[] = {HOLDS, (intptr_t)listed->items, !p->restriction->recompute};
    const sp_problem *known = *sp_intern_value(p->model->arrays, key, sizeof key);
    if (known)
        return known;
    sp_problem_hold *holds = SP_NEW(p->arena, sp_problem_hold, listed->count);
    sp_problem made = {.holds = holds};
    for (const sp_hold *hold = listed->items; hold < listed->items + listed->count; hold++) {
        const int64_t *usage = usage_of(p, hold);
        if (usage)
            holds[made.hold_count++] =
                (sp_problem_hold){hold->variable, hold->span.start, hold->span.end, usage};
    }
    return *sp_intern_value(p->model->arrays, key, sizeof key) =
               sp_copy(p->arena, &made, 1, sizeof made);
}

const sp_problem *sp_pose_problem(const sp_model *model, const sp_restriction *restriction)
{
    const sp_space *space = model->space;
    poser p = {model, restriction, space->arena,
               SP_NEW(space->arena, int, space->graph->block_count)};
    sp_problem_node *nodes = SP_NEW(p.arena, sp_problem_node, space->variables.count);
    for (int v = 0; v < space->variables.count; v++) {
        const int block = variable_of(model, v)->block;
        if (block >= 0 && !p.groups[block])
            p.groups[block] = v + 1;
        nodes[v] = pose_node(&p, v);
    }
    sp_problem problem = {.edge_count = space->links.count, .edges = model->edges};
    if (restriction->recompute)
        problem = *edges_with_cases(&p);
    problem.node_count = space->variables.count;
    problem.nodes = nodes;
    problem.usage_limit = restriction->memory_bytes;
    if (restriction->memory_bytes != SP_NO_LIMIT) {
        const sp_problem *held = posed_holds(&p);
        problem.hold_count = held->hold_count;
        problem.holds = held->holds;
    }
    return sp_copy(p.arena, &problem, 1, sizeof problem);
}

sp_decisions sp_read_choice(const sp_model *model, const int *choice)
{
    const sp_space *space = model->space;
    int *options = SP_NEW(space->arena, int, space->variables.count);
    bool *recomputed = SP_NEW(space->arena, bool, space->graph->block_count);
    for (int v = 0; v < space->variables.count; v++) {
        const sp_variable *variable = variable_of(model, v);
        options[v] = choice[v] % variable->options->count;
        if (choice[v] >= variable->options->count)
            recomputed[variable->block] = true;
    }
    return (sp_decisions){options, recomputed};
}

const int *sp_write_choice(const sp_model *model, sp_decisions decisions)
{
    const sp_space *space = model->space;
    int *choice = SP_NEW(space->arena, int, space->variables.count);
    for (int v = 0; v < space->variables.count; v++) {
        const sp_variable *variable = variable_of(model, v);
        const bool recomputed = variable->block >= 0 && decisions.recomputed[variable->block];
        choice[v] = decisions.choice[v] + (recomputed ? variable->options->count : 0);
    }
    return choice;
}

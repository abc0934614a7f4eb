/* The runners-up of each node: what another strategy would cost if its neighbours kept theirs. */
#include "daemon/planner/shard/search/extract.h"

#include "base/checked.h"
#include "base/text.h"
#include "daemon/planner/shard/strategy/describe.h"

enum { RUNNERS_UP = 3 };

typedef SP_LIST(int) link_list;

typedef struct finder {
    const sp_model *model;
    const sp_space *space;
    const int *choice;
    sp_plan *plan;
    link_list *links; /* by variable */
    sp_intern_table known;
} finder;

/* A link's ticks as one end sees them: by its own option, then by the other end's. */
typedef struct link_view {
    const int64_t *ticks;
    intptr_t own_stride, other_stride;
} link_view;

/* What a link costs an op, with the far end's choice fixed. A copy made for this op alone lies
 * between them, and follows the op. */
typedef struct neighbour {
    link_view near, far; /* far.ticks is NULL without such a copy */
    intptr_t copy_options, far_choice;
} neighbour;

static int option_count(const finder *f, int variable)
{
    return f->space->variables.items[variable].options->count;
}

static link_view view_from(const finder *f, int l, int variable, int *other)
{
    const sp_problem_edge *edge = &f->model->edges[l];
    const int columns = option_count(f, edge->to);
    *other = edge->from == variable ? edge->to : edge->from;
    return edge->from == variable ? (link_view){edge->cost, columns, 1}
                                  : (link_view){edge->cost, 1, columns};
}

static neighbour neighbour_through(const finder *f, int l, int variable)
{
    int other;
    neighbour found = {view_from(f, l, variable, &other)};
    const link_list *beyond = &f->links[other];
    if (f->space->variables.items[other].feeding_link >= 0 && beyond->count == 2) {
        found.copy_options = option_count(f, other);
        found.far = view_from(f, beyond->items[beyond->items[0] == l], other, &other);
    }
    found.far_choice = f->choice[other];
    return found;
}

static int64_t ticks_of(const neighbour *n, int option)
{
    const int64_t *near = n->near.ticks + option * n->near.own_stride;
    if (!n->far.ticks)
        return near[n->far_choice * n->near.other_stride];
    const int64_t *far = n->far.ticks + n->far_choice * n->far.other_stride;
    int64_t least = SP_FORBIDDEN;
    for (int c = 0; c < n->copy_options; c++)
        least = sp_min(least, near[c * n->near.other_stride] + far[c * n->far.own_stride]);
    return least;
}

static int64_t footprint(const finder *f, int n, const sp_strategy *strategy)
{
    const sp_op_site *site = &f->space->flow->sites[n];
    return sp_saturating_add(sp_output_bytes(site, strategy),
                             sp_saved_bytes(site, strategy, &f->plan->mesh));
}

static void add_runners_up(finder *f, int n, const neighbour *neighbours, int neighbour_count)
{
    const int variable = f->space->op_variables[n], chosen = f->choice[variable];
    const sp_options *options = f->space->variables.items[variable].options;
    const int64_t *own = sp_variable_ticks(f->model, variable);
    int64_t *total = sp_copy(f->space->arena, own, (size_t)options->count, sizeof *own);
    for (int o = 0; o < options->count; o++)
        for (int i = 0; i < neighbour_count; i++)
            total[o] = sp_min(total[o] + ticks_of(&neighbours[i], o), SP_FORBIDDEN);
    const int64_t chosen_total = total[chosen];
    total[chosen] = SP_FORBIDDEN;
    for (int rank = 0; rank < RUNNERS_UP; rank++) {
        int best = chosen;
        for (int o = 0; o < options->count; o++)
            best = total[o] < total[best] ? o : best;
        if (total[best] == SP_FORBIDDEN)
            break;
        const int64_t compute = own[best] - own[chosen];
        *SP_PUSH(f->space->arena, &f->plan->alternatives) = (sp_alternative){
            sp_strategy_name(f->space->arena, f->space->graph->nodes[n].rule,
                             &options->strategies[best]),
            (double)compute * f->model->scale.tick_seconds,
            (double)(total[best] - chosen_total - compute) * f->model->scale.tick_seconds,
            footprint(f, n, &options->strategies[best]) -
                footprint(f, n, &options->strategies[chosen])};
        total[best] = SP_FORBIDDEN;
    }
}

static void find_for_node(finder *f, int n)
{
    const int variable = f->space->op_variables[n];
    const link_list *links = &f->links[variable];
    neighbour *neighbours = SP_NEW(f->space->arena, neighbour, links->count);
    for (int i = 0; i < links->count; i++)
        neighbours[i] = neighbour_through(f, links->items[i], variable);
    sp_plan_node *node = &f->plan->nodes[n];
    sp_text key = {f->space->arena};
    sp_text_append(&key, &node->strategy, sizeof node->strategy);
    sp_text_append(&key, neighbours, sizeof *neighbours * (size_t)links->count);
    void **alike = sp_intern_value(&f->known, key.bytes, key.length);
    if (!*alike) {
        *alike = node;
        node->first_alternative = f->plan->alternatives.count;
        add_runners_up(f, n, neighbours, links->count);
        node->alternative_count = f->plan->alternatives.count - node->first_alternative;
    }
    node->first_alternative = ((sp_plan_node *)*alike)->first_alternative;
    node->alternative_count = ((sp_plan_node *)*alike)->alternative_count;
}

void sp_find_alternatives(const sp_model *model, sp_decisions decisions, sp_plan *plan)
{
    const sp_space *space = model->space;
    finder f = {model,
                space,
                decisions.choice,
                plan,
                SP_NEW(space->arena, link_list, space->variables.count),
                {space->arena}};
    for (int l = 0; l < space->links.count; l++) {
        *SP_PUSH(space->arena, &f.links[space->links.items[l].from]) = l;
        *SP_PUSH(space->arena, &f.links[space->links.items[l].to]) = l;
    }
    for (int n = 0; n < space->graph->node_count; n++)
        find_for_node(&f, n);
}

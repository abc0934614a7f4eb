#include "daemon/planner/shard/space/model.h"

#include "base/disjoint_sets.h"
#include "base/text.h"
#include "daemon/planner/shard/space/savings.h"

#include <math.h>
#include <string.h>

/* The kinds of array that are made once and shared. */
enum {
    OWN_TICKS,
    LINK_TICKS,
    NODE_COST,
    REPEATED_LINK_TICKS,
    FREE_EDGE,
    USAGE,
    CASES,
    EDGES,
    HOLDS
};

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

static bool covers(sp_saving_set set, sp_saving_set savings)
{
    return (set & savings) == savings;
}

/* Under all of `savings`. */
static bool link_runs_twice(const sp_tensor_link *link, sp_saving_set savings)
{
    return link->kind == SP_LINK_ROUTE && covers(link->reruns, savings);
}

static sp_saving_set chosen_saving(const sp_model *model, sp_decisions decisions, int variable)
{
    return sp_saving_bit(sp_saving_of(model->space, decisions.savings, variable));
}

/* What a variable's block adds to its time. */
typedef struct surcharge {
    bool runs_twice;
    const sp_link_seconds *copies; /* by option, or NULL */
} surcharge;

/* A set of several savings is only posed with ideal overlap, under which copies are free. */
static surcharge surcharge_of(const sp_model *model, int v, sp_saving_set savings)
{
    const sp_variable *variable = variable_of(model, v);
    return (surcharge){variable->kind == SP_OP &&
                           covers(model->space->reruns[variable->subject], savings),
                       model->overlap.is_ideal || !model->offload
                           ? NULL
                           : sp_offload_seconds(model->offload, v, sp_fastest_saving(savings))};
}

static sp_pass_seconds option_seconds(const sp_model *model, const sp_variable *variable,
                                      int option, surcharge added)
{
    sp_pass_seconds times = {0};
    if (variable->options->strategies) {
        const sp_strategy *strategy = &variable->options->strategies[option];
        const double microbatches = model->space->settings->microbatches;
        times = (sp_pass_seconds){
            {microbatches * strategy->forward_seconds, microbatches * strategy->backward_seconds},
            sp_op_on_host(model->space, variable->subject, strategy)};
    }
    if (added.runs_twice)
        times = sp_with_forward_again(times);
    if (added.copies) {
        times.device.forward += added.copies[option].forward;
        times.device.backward += added.copies[option].backward;
    }
    return times;
}

/* Nodes with one list of options are alike on the host too. */
static const int64_t *own_ticks(const sp_model *model, int v, sp_saving_set savings)
{
    const sp_variable *variable = variable_of(model, v);
    const surcharge added = surcharge_of(model, v, savings);
    const intptr_t key[] = {OWN_TICKS, (intptr_t)variable->options, added.runs_twice,
                            (intptr_t)added.copies};
    void **known = sp_intern_value(model->arrays, key, sizeof key);
    if (*known)
        return *known;
    int64_t *cost = *known = SP_NEW(model->space->arena, int64_t, variable->options->count);
    for (int o = 0; o < variable->options->count; o++)
        cost[o] = sp_ticks_of(&model->scale, option_seconds(model, variable, o, added));
    return cost;
}

const int64_t *sp_variable_ticks(const sp_model *model, int variable)
{
    return own_ticks(model, variable, sp_saving_bit(SP_KEEP));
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

static sp_pass_seconds chosen_on_link(const sp_model *model, const sp_tensor_link *link,
                                      sp_decisions decisions)
{
    const sp_link_table table = {link, sp_price_link(model->space, &model->overlap, link),
                                 link_runs_twice(link, chosen_saving(model, decisions, link->to))};
    return sp_link_table_entry(model->space, &table, &model->scale.host,
                               decisions.choice[link->from], decisions.choice[link->to]);
}

static void add_seconds(sp_pass_seconds *sum, sp_pass_seconds added)
{
    sum->device.forward += added.device.forward;
    sum->device.backward += added.device.backward;
    sum->host.forward += added.host.forward;
    sum->host.backward += added.host.backward;
}

/* Each node's links and then the node, and last the results' links. */
static int part_count(const sp_model *model)
{
    return 2 * model->space->graph->node_count + 1;
}

static const sp_pass_seconds *seconds_by_part(sp_arena *arena, const sp_model *model,
                                              sp_decisions decisions)
{
    const sp_space *space = model->space;
    sp_pass_seconds *times = SP_NEW(arena, sp_pass_seconds, part_count(model));
    /* Other variables go with the op before them. An optimizer's state travels after the step. */
    for (int v = 0, part = 0; v < space->variables.count; v++) {
        const sp_variable *variable = variable_of(model, v);
        part = variable->kind == SP_OP ? 2 * variable->subject + 1 : part;
        if (variable->kind != SP_STORED)
            add_seconds(&times[part],
                        option_seconds(model, variable, decisions.choice[v],
                                       surcharge_of(model, v, chosen_saving(model, decisions, v))));
    }
    for (int l = 0; l < space->links.count; l++) {
        const sp_tensor_link *link = &space->links.items[l];
        add_seconds(times + (ptrdiff_t)2 * link->reader->time,
                    chosen_on_link(model, link, decisions));
    }
    return times;
}

sp_pass_seconds sp_decisions_seconds(const sp_model *model, sp_decisions decisions)
{
    sp_arena *scratch = sp_arena_child(model->space->arena);
    const sp_pass_seconds *times = seconds_by_part(scratch, model, decisions);
    sp_pass_seconds sum = {0};
    for (int n = 0; n < part_count(model); n++)
        add_seconds(&sum, times[n]);
    sp_arena_destroy(scratch);
    return sum;
}

/* Each gradient pays its share of a full bucket's collective, but a few need a whole one too. */
static double unpaid_reduction_seconds(const sp_model *model, sp_decisions decisions)
{
    const sp_space *space = model->space;
    const sp_host_prices collectives = {.all_reduce = model->scale.host.all_reduce,
                                        .other_collective = model->scale.host.other_collective};
    double paid = 0;
    for (int l = 0; l < space->links.count && paid < collectives.all_reduce; l++) {
        const sp_tensor_link *link = &space->links.items[l];
        if (variable_of(model, link->to)->kind != SP_PARAMETER_COPY)
            continue;
        const sp_link_table table = {link, sp_price_link(space, &model->overlap, link)};
        paid += sp_link_table_entry(space, &table, &collectives, decisions.choice[link->from],
                                    decisions.choice[link->to])
                    .host.backward;
    }
    return paid > 0 ? fmax(0, collectives.all_reduce - paid) : 0;
}

double sp_estimated_step_seconds(const sp_model *model, sp_decisions decisions)
{
    sp_arena *scratch = sp_arena_child(model->space->arena);
    const sp_pass_seconds *times = seconds_by_part(scratch, model, decisions);
    double host = 0, device = 0;
    for (int n = 0; n < part_count(model); n++) {
        host += times[n].host.forward;
        device = fmax(device, host) + times[n].device.forward;
    }
    for (int n = part_count(model) - 1; n >= 0; n--) {
        host += times[n].host.backward;
        device = fmax(device, host) + times[n].device.backward;
    }
    sp_arena_destroy(scratch);
    return fmax(device, host + unpaid_reduction_seconds(model, decisions));
}

int64_t sp_decisions_ticks(const sp_model *model, sp_decisions decisions)
{
    const sp_space *space = model->space;
    const int *choice = decisions.choice;
    int64_t sum = 0;
    for (int v = 0; v < space->variables.count; v++)
        if (variable_of(model, v)->options->strategies || model->offload)
            sum = sum_of(sum, own_ticks(model, v, chosen_saving(model, decisions, v))[choice[v]]);
    for (int l = 0; l < space->links.count; l++) {
        const sp_tensor_link *link = &space->links.items[l];
        const size_t columns = (size_t)variable_of(model, link->to)->options->count;
        int64_t cost = model->edges[l].cost[choice[link->from] * columns + choice[link->to]];
        if (cost && link_runs_twice(link, chosen_saving(model, decisions, link->to)))
            cost = sp_ticks_of(&model->scale, chosen_on_link(model, link, decisions));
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

/* Gives the model edges of its own. False if `stop` calls for giving up first. */
static bool price_edges(sp_model *model, const sp_stop *stop)
{
    const sp_space *space = model->space;
    sp_problem_edge *edges = SP_NEW(space->arena, sp_problem_edge, space->links.count);
    const sp_problem_edge *kept = model->edges;
    sp_link_tables ordered = {0};
    model->edges = edges;
    for (int l = 0; l < space->links.count; l++) {
        const sp_tensor_link *link = &space->links.items[l];
        edges[l] = kept && space->graph->values[link->value].kind != SP_VALUE_PARAMETER
                       ? kept[l]
                       : (sp_problem_edge){link->from, link->to, link_ticks(model, link, &ordered)};
        if (sp_stop_gives_up(stop))
            return false;
    }
    return sp_fill_link_tables(space, &ordered, &model->scale, model->threads, stop);
}

static sp_intern_table *no_arrays(sp_arena *arena)
{
    return sp_copy(arena, &(sp_intern_table){arena}, 1, sizeof(sp_intern_table));
}

const sp_model *sp_build_model_until(const sp_space *space, int threads, const sp_stop *stop)
{
    sp_model *model = SP_NEW(space->arena, sp_model, 1);
    const double tick_seconds = fmax(PICOSECOND, unsplit_seconds(space) / TICKS_OF_UNSPLIT_STEP);
    *model = (sp_model){.space = space,
                        .overlap = sp_find_overlap(space),
                        .holds = sp_list_holds(space),
                        .scale = {tick_seconds, .host = sp_find_host_prices(space)},
                        .threads = threads,
                        .arrays = no_arrays(space->arena)};
    model->offload = sp_time_offload(space, &model->holds);
    return price_edges(model, stop) ? model : NULL;
}

const sp_model *sp_model_with_overlap(const sp_model *model, sp_overlap overlap)
{
    sp_model *other = sp_copy(model->space->arena, model, 1, sizeof *model);
    other->overlap = overlap;
    /* Only parameters overlap, but an ideal host does less for the others too. */
    if (overlap.is_ideal && model->scale.shares.forward > 0)
        other->edges = NULL;
    price_edges(other, NULL);
    return other;
}

const sp_model *sp_model_with_shares(const sp_model *model, sp_host_shares shares)
{
    if (shares.forward == model->scale.shares.forward &&
        shares.backward == model->scale.shares.backward)
        return model;
    sp_model *other = sp_copy(model->space->arena, model, 1, sizeof *model);
    other->scale.shares = shares;
    other->arrays = no_arrays(model->space->arena);
    other->edges = NULL;
    price_edges(other, NULL);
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

static sp_block_cases cases_in(const sp_model *model, const sp_block_cases *cases, int variable)
{
    const int block = variable_of(model, variable)->block;
    return cases && block >= 0 ? cases[block] : (sp_block_cases){sp_saving_bit(SP_KEEP)};
}

static sp_block_cases cases_of(const poser *p, int variable)
{
    return cases_in(p->model, p->restriction->cases, variable);
}

static sp_problem_node pose_node(const poser *p, int variable)
{
    const sp_model *model = p->model;
    const sp_variable *posed = variable_of(model, variable);
    const sp_block_cases cases = cases_of(p, variable);
    const int count = posed->options->count, total = cases.second ? 2 * count : count;
    const bool *allowed = p->restriction->allowed[variable];
    const int64_t *first = own_ticks(model, variable, cases.first);
    const int64_t *second = cases.second ? own_ticks(model, variable, cases.second) : NULL;
    const intptr_t key[] = {NODE_COST, (intptr_t)first, (intptr_t)second, (intptr_t)allowed};
    void **known = sp_intern_value(model->arrays, key, sizeof key);
    if (!*known) {
        int64_t *cost = *known = SP_NEW(p->arena, int64_t, total);
        for (int o = 0; o < count; o++) {
            const bool is_open = !allowed || allowed[o];
            cost[o] = is_open ? first[o] : SP_FORBIDDEN;
            if (second)
                cost[count + o] = is_open ? second[o] : SP_FORBIDDEN;
        }
    }
    return (sp_problem_node){total, *known, second ? p->groups[posed->block] : 0};
}

static const int64_t *link_ticks_under(poser *p, int l, sp_saving_set savings)
{
    const sp_tensor_link *link = &p->model->space->links.items[l];
    if (!link_runs_twice(link, savings))
        return p->model->edges[l].cost;
    const intptr_t key[] = {REPEATED_LINK_TICKS, (intptr_t)p->model->edges[l].cost};
    void **known = sp_intern_value(p->model->arrays, key, sizeof key);
    if (!*known)
        *known = sp_order_link_table(
            p->model->space, &p->ordered,
            (sp_link_table){link, sp_price_link(p->model->space, &p->model->overlap, link), true});
    return *known;
}

static sp_problem_edge pose_edge(poser *p, int l)
{
    sp_problem_edge edge = p->model->edges[l];
    if (variable_of(p->model, edge.from)->block != variable_of(p->model, edge.to)->block)
        return edge;
    const sp_block_cases cases = cases_of(p, edge.to);
    edge.cost = link_ticks_under(p, l, cases.first);
    edge.second_cost = cases.second ? link_ticks_under(p, l, cases.second) : NULL;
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
        if (!cases_of(p, v).second)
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
    const sp_block_cases cases = cases_of(p, hold->variable);
    const bool in_first = covers(hold->when, cases.first);
    if (!cases.second)
        return in_first ? hold->bytes : NULL;
    const bool in_second = covers(hold->when, cases.second);
    if (!in_first && !in_second)
        return NULL;
    const int count = variable_of(p->model, hold->variable)->options->count;
    const intptr_t key[] = {USAGE, (intptr_t)hold->bytes, in_first, in_second};
    void **known = sp_intern_value(p->model->arrays, key, sizeof key);
    if (!*known) {
        int64_t *usage = *known = SP_NEW(p->arena, int64_t, 2 * count);
        if (in_first)
            memcpy(usage, hold->bytes, sizeof *usage * (size_t)count);
        if (in_second)
            memcpy(usage + count, hold->bytes, sizeof *usage * (size_t)count);
    }
    return *known;
}

/* The same for equal cases. */
static int cases_number(const poser *p)
{
    const sp_block_cases *cases = p->restriction->cases;
    if (!cases)
        return -1;
    sp_arena *scratch = sp_arena_child(p->arena);
    sp_text key = {scratch};
    sp_text_append(&key, &(intptr_t){CASES}, sizeof(intptr_t));
    sp_text_append(&key, cases, sizeof *cases * (size_t)p->model->space->graph->block_count);
    const int number = sp_intern(p->model->arrays, key.bytes, key.length, NULL);
    sp_arena_destroy(scratch);
    return number;
}

/* Those of every problem with these cases, so they are made once. */
static const sp_problem *edges_with_cases(poser *p)
{
    const sp_model *model = p->model;
    const intptr_t key[] = {EDGES, (intptr_t)model->edges, cases_number(p)};
    const sp_problem *known = *sp_intern_value(model->arrays, key, sizeof key);
    if (known)
        return known;
    for (int l = 0; l < model->space->links.count; l++) {
        const sp_problem_edge edge = pose_edge(p, l);
        *SP_PUSH(p->arena, &p->edges) = edge;
    }
    tie_loose_parts(p);
    sp_fill_link_tables(model->space, &p->ordered, &model->scale, model->threads, NULL);
    const sp_problem made = {.edge_count = p->edges.count, .edges = p->edges.items};
    return *sp_intern_value(model->arrays, key, sizeof key) =
               sp_copy(p->arena, &made, 1, sizeof made);
}

/* Likewise the same for every limit. */
static const sp_problem *posed_holds(const poser *p)
{
    const sp_hold_list *listed = &p->model->holds;
    const intptr_t key[] = {HOLDS, (intptr_t)listed->items, cases_number(p)};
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
    if (restriction->cases)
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

sp_decisions sp_read_choice(const sp_model *model, const sp_block_cases *cases, const int *choice)
{
    const sp_space *space = model->space;
    int *options = SP_NEW(space->arena, int, space->variables.count);
    sp_saving *savings = SP_NEW(space->arena, sp_saving, space->graph->block_count);
    for (int v = 0; v < space->variables.count; v++) {
        const sp_variable *variable = variable_of(model, v);
        const sp_block_cases own = cases_in(model, cases, v);
        options[v] = choice[v] % variable->options->count;
        if (variable->block >= 0)
            savings[variable->block] =
                sp_fastest_saving(choice[v] == options[v] ? own.first : own.second);
    }
    return (sp_decisions){options, savings};
}

const int *sp_write_choice(const sp_model *model, const sp_block_cases *cases,
                           sp_decisions decisions)
{
    const sp_space *space = model->space;
    int *choice = SP_NEW(space->arena, int, space->variables.count);
    for (int v = 0; v < space->variables.count; v++) {
        const sp_block_cases own = cases_in(model, cases, v);
        const sp_saving saving = sp_saving_of(space, decisions.savings, v);
        const bool is_second = own.second && (sp_has_saving(own.second, saving) ||
                                              saving > sp_leanest_saving(own.first));
        choice[v] = decisions.choice[v] + (is_second ? variable_of(model, v)->options->count : 0);
    }
    return choice;
}

#include "daemon/planner/solve/general/reduce.h"

#include "base/intern.h"
#include "daemon/planner/solve/general/prune.h"

#include <stdlib.h>

enum { MOST_ROUNDS = 40 };

/* A round that leaves more than this share of the model is the last. */
static const double STALLED = 0.98;

/* Nodes are grouped under leaders. A leader's option decides those of all its followers. */
typedef struct grouping {
    sp_arena *arena;
    const sp_solver_model *model;
    const bool *alive;
    int *living; /* options per node */
    int *leader; /* -1: not in a group yet */
    bool *bound; /* follows or is followed */
    int **picks; /* per living option of the leader; -1 where that option proves impossible */
    int *members, *answers;
    sp_meter *meter;
} grouping;

/* A follower's other edges grow to its leader's size. That must not outweigh the edge saved. */
static bool worth_following(const grouping *g, int leader, const sp_arc *arc)
{
    const sp_vertex *node = &g->model->nodes[arc->to];
    const int64_t growth = g->living[leader] - g->living[arc->to];
    const int64_t allowed = 2 * (int64_t)g->living[leader] * g->living[arc->to] + 4 * SP_VISIT_WORK;
    int64_t added = 0;
    for (int e = node->first_arc; e < node->end_arc && growth > 0 && added <= allowed; e++)
        if (g->leader[g->model->arcs[e].to] != leader)
            added += growth * g->living[g->model->arcs[e].to];
    return added <= allowed;
}

static void gather_followers(grouping *g, int leader)
{
    const sp_solver_model *model = g->model;
    const int options = g->living[leader];
    int count = 0;
    g->members[count++] = leader;
    for (int m = 0; m < count; m++) {
        const int member = g->members[m];
        for (int e = model->nodes[member].first_arc; e < model->nodes[member].end_arc; e++) {
            const sp_arc *arc = &model->arcs[e];
            if (g->bound[arc->to] || arc->to == leader || g->living[arc->to] == 1 ||
                sp_meter_spent(g->meter) || !worth_following(g, leader, arc) ||
                !sp_find_answers(model, g->alive, arc, g->answers, g->meter))
                continue;
            int *picks = g->picks[arc->to] = SP_NEW(g->arena, int, options);
            for (int a = 0; a < options; a++)
                picks[a] = g->picks[member][a] < 0 ? -1 : g->answers[g->picks[member][a]];
            g->leader[arc->to] = leader;
            g->bound[arc->to] = g->bound[leader] = true;
            g->members[count++] = arc->to;
        }
    }
    /* With no allowed answer, any option keeps the leader's forbidden. */
    for (int m = 1; m < count; m++) {
        const bool *alive = g->alive + model->nodes[g->members[m]].at;
        int any = 0;
        while (!alive[any])
            any++;
        for (int *pick = g->picks[g->members[m]]; pick < g->picks[g->members[m]] + options; pick++)
            *pick = *pick < 0 ? any : *pick;
    }
}

static int compare_keys(const void *left, const void *right)
{
    const int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

/* Nodes with more options lead first, since they can decide those with fewer. */
static void form_groups(grouping *g)
{
    const sp_solver_model *model = g->model;
    int64_t *order = SP_NEW(g->arena, int64_t, model->node_count);
    for (int i = 0; i < model->node_count; i++) {
        for (int a = 0; a < model->nodes[i].options; a++)
            g->living[i] += g->alive[model->nodes[i].at + a];
        g->leader[i] = -1;
        order[i] = (int64_t)(model->widest - g->living[i]) << 32 | i;
    }
    qsort(order, (size_t)model->node_count, sizeof *order, compare_keys);
    for (int o = 0; o < model->node_count; o++) {
        const int i = (int)(order[o] & INT32_MAX);
        if (g->leader[i] >= 0)
            continue;
        g->leader[i] = i;
        g->picks[i] = SP_NEW(g->arena, int, g->living[i]);
        for (int a = 0, count = 0; a < model->nodes[i].options; a++)
            if (g->alive[model->nodes[i].at + a])
                g->picks[i][count++] = a;
        if (g->living[i] > 1)
            gather_followers(g, i);
    }
}

static const int *shared_picks(sp_intern_table *lists, const int *picks, int count)
{
    const int number = sp_intern(lists, picks, (size_t)count * sizeof *picks, NULL);
    return lists->keys.items[number].bytes;
}

static sp_merger plan_merger(sp_arena *arena, const sp_solver_model *model, const bool *alive,
                             sp_fate *fates, sp_meter *meter)
{
    const int count = model->node_count;
    grouping g = {arena,
                  model,
                  alive,
                  .living = SP_NEW(arena, int, count),
                  .leader = SP_NEW(arena, int, count),
                  .bound = SP_NEW(arena, bool, count),
                  .picks = SP_NEW(arena, int *, count),
                  .members = SP_NEW(arena, int, count),
                  .answers = SP_NEW(arena, int, model->widest),
                  .meter = meter};
    form_groups(&g);
    int *option_counts = SP_NEW(arena, int, count), *numbers = SP_NEW(arena, int, count);
    int kept = 0;
    for (int i = 0; i < count; i++)
        if (g.leader[i] == i) {
            numbers[i] = g.living[i] > 1 ? kept : -1;
            if (g.living[i] > 1)
                option_counts[kept++] = g.living[i];
        }
    sp_intern_table lists = {arena};
    for (int i = 0; i < count; i++)
        fates[i] = (sp_fate){numbers[g.leader[i]],
                             shared_picks(&lists, g.picks[i], g.living[g.leader[i]])};
    return (sp_merger){fates, kept, option_counts};
}

void sp_reduced_chain(sp_arena *arena, const sp_reduced *first, sp_reduced *second)
{
    sp_fate *fates = SP_NEW(arena, sp_fate, first->source_count);
    sp_intern_table composed = {arena};
    for (int i = 0; i < first->source_count; i++) {
        const sp_fate *before = &first->fates[i];
        const sp_fate *after = before->into < 0 ? NULL : &second->fates[before->into];
        const int into = after ? after->into : -1;
        const int *const key[] = {before->picks, after ? after->picks : NULL};
        void **known = sp_intern_value(&composed, key, sizeof key);
        if (!*known) {
            const int count = into < 0 ? 1 : second->model->nodes[into].options;
            int *picks = *known = SP_NEW(arena, int, count);
            for (int a = 0; a < count; a++)
                picks[a] = before->picks[after ? after->picks[a] : 0];
        }
        fates[i] = (sp_fate){into, *known};
    }
    second->source_count = first->source_count;
    second->fates = fates;
}

static bool reduce_once(sp_arena *arena, const sp_solver_model *model, bool *alive, int64_t cutoff,
                        sp_reduced *reduced, sp_meter *meter)
{
    if (!sp_prune_infeasible(arena, model, alive, meter))
        return false;
    sp_prune_dominated(model, alive, meter);
    if (sp_meter_cancelled(meter))
        return false;
    reduced->source_count = model->node_count;
    reduced->fates = SP_NEW(arena, sp_fate, model->node_count);
    const sp_merger merger = plan_merger(arena, model, alive, reduced->fates, meter);
    if (sp_meter_cancelled(meter))
        return false;
    reduced->model = sp_merge(arena, model, &merger, cutoff, meter);
    return reduced->model->constant < cutoff && !sp_meter_cancelled(meter);
}

static double size_of(const sp_solver_model *model)
{
    return (double)model->sweep_work + (double)model->span_count * SP_VISIT_WORK;
}

bool sp_reduce_problem(sp_arena *arena, const sp_solver_model *source, bool *alive, int64_t cutoff,
                       sp_reduced *reduced, sp_meter *meter)
{
    sp_arena *owner = sp_arena_child(arena);
    if (!reduce_once(owner, source, alive, cutoff, reduced, meter))
        return false;
    for (int round = 1; round < MOST_ROUNDS && !sp_meter_spent(meter); round++) {
        sp_arena *next_owner = sp_arena_child(arena);
        sp_reduced next;
        if (!reduce_once(next_owner, reduced->model, sp_model_allowed(owner, reduced->model),
                         cutoff, &next, meter))
            return false;
        const bool stalled = size_of(next.model) >= STALLED * size_of(reduced->model);
        sp_reduced_chain(next_owner, reduced, &next);
        sp_arena_destroy(owner);
        owner = next_owner;
        *reduced = next;
        if (stalled)
            break;
    }
    sp_model_vectorise(owner, reduced->model, meter);
    return !sp_meter_cancelled(meter);
}

void sp_reduced_lift(const sp_reduced *reduced, const int *choice, int *source_choice)
{
    for (int i = 0; i < reduced->source_count; i++) {
        const sp_fate *fate = &reduced->fates[i];
        source_choice[i] = fate->picks[fate->into < 0 ? 0 : choice[fate->into]];
    }
}

int *sp_reduced_project(sp_arena *arena, const sp_reduced *reduced, const int *source_choice)
{
    const sp_solver_model *model = reduced->model;
    int *votes = SP_NEW(arena, int, model->option_slots);
    for (int i = 0; i < reduced->source_count; i++) {
        const sp_fate *fate = &reduced->fates[i];
        for (int a = 0; fate->into >= 0 && a < model->nodes[fate->into].options; a++)
            votes[model->nodes[fate->into].at + a] += fate->picks[a] == source_choice[i];
    }
    int *choice = SP_NEW(arena, int, model->node_count);
    for (int i = 0; i < model->node_count; i++)
        for (int a = 1; a < model->nodes[i].options; a++)
            if (votes[model->nodes[i].at + a] > votes[model->nodes[i].at + choice[i]])
                choice[i] = a;
    return choice;
}

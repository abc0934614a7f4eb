#include "daemon/planner/solve/general/branch.h"

#include "base/checked.h"
#include "daemon/planner/solve/general/bound.h"
#include "daemon/planner/solve/general/polish.h"
#include "daemon/planner/solve/general/prune.h"
#include "daemon/planner/solve/general/rounding.h"
#include "daemon/planner/solve/general/split.h"

#include <math.h>
#include <string.h>

enum { MOST_BRANCHES = 1 << 19, MOST_SNAPSHOTS = 4096, SNAPSHOT_BYTES = 96 << 20 };
enum { STAGES = 2, ITERATIONS = 12, BRANCHES_PER_ROUNDING = 2, ROUNDS = 12, POLISH_SWEEPS = 6 };

/* Temperatures, in units of the gap per node. Until a choice is known, the gap is taken to be this
 * share of the scale. */
static const double HOT = 0.3, COLD = 0.1, WIDEST_GAP = 0.1;
static const double MOMENTUM = 0.7;
/* A bound this share of the gap below the parent's calls for a restart. */
static const double SETBACK = 0.3, RESTART_HOT = 10;
enum { RESTART_ITERATIONS = 36 };

/* A part of the search space: its parent's, with some of one node's options. */
typedef struct branch {
    int parent; /* -1 at the root */
    sp_option_split split;
    bool favoured; /* which side of the split */
    int64_t bound;
    int snapshot; /* where its state was saved */
} branch;

/* What exploring a branch left, for its children to start from. The oldest are overwritten. */
typedef struct snapshot {
    int owner;
    bool *alive;
    float *messages;
    double *prices;
    double damping;
} snapshot;

struct sp_branch_tree {
    sp_arena *arena, *scratch;
    const sp_solver_model *model;
    const sp_relaxation *root;
    sp_relaxation *relaxation;
    sp_walk *walk;
    SP_LIST(branch) branches;
    SP_LIST(int) open; /* a heap, lowest bound first */
    snapshot *snapshots;
    int snapshot_count, explored;
    int64_t cutoff;
};

/* Among equal bounds the newest goes first, which dives towards a leaf. */
static bool precedes(const sp_branch_tree *tree, int a, int b)
{
    const int64_t left = tree->branches.items[a].bound, right = tree->branches.items[b].bound;
    return left != right ? left < right : a > b;
}

static void open_branch(sp_branch_tree *tree, int index)
{
    *SP_PUSH(tree->arena, &tree->open) = index;
    int *heap = tree->open.items, at = tree->open.count - 1;
    for (; at && precedes(tree, index, heap[(at - 1) / 2]); at = (at - 1) / 2)
        heap[at] = heap[(at - 1) / 2];
    heap[at] = index;
}

static int take_lowest(sp_branch_tree *tree)
{
    int *heap = tree->open.items;
    const int count = --tree->open.count, lowest = heap[0], moved = heap[count];
    int at = 0;
    for (int child = 1; child < count; at = child, child = 2 * at + 1) {
        child += child + 1 < count && precedes(tree, heap[child + 1], heap[child]);
        if (!precedes(tree, heap[child], moved))
            break;
        heap[at] = heap[child];
    }
    heap[at] = moved;
    return lowest;
}

static void add_branch(sp_branch_tree *tree, branch added)
{
    *SP_PUSH(tree->arena, &tree->branches) = added;
    open_branch(tree, tree->branches.count - 1);
}

sp_branch_tree *sp_branch_tree_create(sp_arena *arena, const sp_relaxation *root, int64_t bound,
                                      sp_relaxation *trial, sp_walk *walk)
{
    const sp_solver_model *model = root->model;
    const int64_t bytes = model->option_slots + 4 * model->message_slots + 8 * model->point_count;
    const int snapshots = (int)sp_min(SNAPSHOT_BYTES / (bytes + 1) + 1, MOST_SNAPSHOTS);
    sp_branch_tree *tree = SP_NEW(arena, sp_branch_tree, 1);
    *tree = (sp_branch_tree){.arena = arena,
                             .scratch = sp_arena_child(arena),
                             .model = model,
                             .root = root,
                             .relaxation = trial,
                             .walk = walk,
                             .snapshots = SP_NEW(arena, snapshot, snapshots),
                             .snapshot_count = snapshots,
                             .cutoff = SP_FORBIDDEN};
    add_branch(tree, (branch){.parent = -1, .bound = bound});
    return tree;
}

static void save_state(sp_branch_tree *tree, int index)
{
    const sp_solver_model *model = tree->model;
    const sp_relaxation *relaxation = tree->relaxation;
    const int place = tree->explored % tree->snapshot_count;
    snapshot *saved = &tree->snapshots[place];
    if (!saved->alive) {
        saved->alive = SP_NEW(tree->arena, bool, model->option_slots);
        saved->messages = SP_NEW(tree->arena, float, model->message_slots);
        saved->prices = SP_NEW(tree->arena, double, model->point_count);
    }
    memcpy(saved->alive, relaxation->alive, (size_t)model->option_slots);
    memcpy(saved->messages, relaxation->messages, (size_t)model->message_slots * sizeof(float));
    memcpy(saved->prices, relaxation->prices, (size_t)model->point_count * sizeof(double));
    saved->damping = relaxation->damping;
    saved->owner = index;
    tree->branches.items[index].snapshot = place;
}

/* Starts from the nearest ancestor whose state is still saved, and applies the splits since. */
static void load_state(sp_branch_tree *tree, int index)
{
    const branch *branches = tree->branches.items;
    int ancestor = branches[index].parent;
    while (ancestor >= 0 && tree->snapshots[branches[ancestor].snapshot].owner != ancestor)
        ancestor = branches[ancestor].parent;
    sp_relaxation start = *tree->root;
    if (ancestor >= 0) {
        const snapshot *saved = &tree->snapshots[branches[ancestor].snapshot];
        start.alive = saved->alive;
        start.messages = saved->messages;
        start.prices = saved->prices;
        start.damping = saved->damping;
    }
    sp_relaxation_copy(tree->relaxation, &start);
    for (int at = index; at > 0 && at != ancestor; at = branches[at].parent) {
        const sp_vertex *node = &tree->model->nodes[branches[at].split.node];
        for (int a = 0; a < node->options; a++)
            tree->relaxation->alive[node->at + a] &=
                branches[at].split.favoured[a] == branches[at].favoured;
    }
}

static double gap_above(const sp_branch_tree *tree, int64_t bound)
{
    return fmin((double)(tree->cutoff - bound), WIDEST_GAP * tree->relaxation->scale);
}

/* False if no option is left to some node. */
static bool propagate(sp_branch_tree *tree)
{
    sp_relaxation *relaxation = tree->relaxation;
    const bool open = sp_prune_infeasible(tree->scratch, tree->model, relaxation->alive,
                                          &relaxation->effort->meter);
    sp_relaxation_refresh(relaxation);
    return open;
}

/* Proves a bound for the branch. The temperature follows the gap that is left above `known`. */
static int64_t tighten(sp_branch_tree *tree, int64_t known, double hot, int iterations)
{
    sp_relaxation *relaxation = tree->relaxation;
    relaxation->momentum = MOMENTUM;
    int64_t bound = 0;
    for (int stage = 0; bound < tree->cutoff; stage++, hot = HOT) {
        if (!propagate(tree))
            return tree->cutoff;
        if (stage == STAGES)
            break;
        const double gap = gap_above(tree, sp_max(known, bound)) / relaxation->scale;
        sp_relaxation_anneal(relaxation, hot * gap, COLD * gap, iterations);
        bound = sp_max(bound, sp_prove_bound(tree->scratch, relaxation, tree->cutoff, true));
    }
    return bound;
}

/* A split can throw the prices far off, and the branch's descendants would inherit that. One that
 * proves clearly less than its parent did starts again from the root's state, hotter and longer. */
static int64_t bound_branch(sp_branch_tree *tree, int64_t inherited)
{
    sp_relaxation *relaxation = tree->relaxation;
    const int64_t bound = tighten(tree, inherited, HOT, ITERATIONS);
    if ((double)(inherited - bound) <= SETBACK * gap_above(tree, inherited) ||
        sp_meter_spent(&relaxation->effort->meter))
        return sp_max(inherited, bound);
    sp_relaxation start = *tree->root;
    start.alive = sp_copy(tree->scratch, relaxation->alive, (size_t)tree->model->option_slots, 1);
    sp_relaxation_copy(relaxation, &start);
    return sp_max(inherited, tighten(tree, inherited, RESTART_HOT, RESTART_ITERATIONS));
}

static void look_for_choice(sp_branch_tree *tree, sp_incumbent *found)
{
    sp_relaxation *relaxation = tree->relaxation;
    const size_t points = (size_t)tree->model->point_count;
    const double *prices = sp_copy(tree->scratch, relaxation->prices, points, sizeof *prices);
    const bool thorough = tree->explored % BRANCHES_PER_ROUNDING == 0;
    relaxation->momentum = MOMENTUM / 2;
    if (!sp_round(tree->scratch, relaxation, thorough ? ROUNDS : 1))
        return;
    sp_walk_start(tree->walk, relaxation->fixed);
    if (thorough)
        sp_walk_settle(tree->scratch, tree->walk, prices, relaxation->scale, POLISH_SWEEPS);
    sp_incumbent_offer(found, tree->walk);
}

static void offer_leaf(sp_branch_tree *tree, sp_incumbent *found)
{
    int *choice = SP_NEW(tree->scratch, int, tree->model->node_count);
    for (int i = 0; i < tree->model->node_count; i++)
        while (!tree->relaxation->alive[tree->model->nodes[i].at + choice[i]])
            choice[i]++;
    sp_walk_start(tree->walk, choice);
    sp_incumbent_offer(found, tree->walk);
}

bool sp_branch_tree_step(sp_branch_tree *tree, int64_t cutoff, sp_incumbent *found)
{
    tree->cutoff = sp_min(tree->cutoff, cutoff);
    if (sp_branch_tree_bound(tree) >= tree->cutoff || tree->branches.count >= MOST_BRANCHES)
        return false;
    sp_arena_reset(tree->scratch);
    const int index = take_lowest(tree);
    load_state(tree, index);
    const int64_t bound = bound_branch(tree, tree->branches.items[index].bound);
    tree->branches.items[index].bound = bound;
    if (bound >= tree->cutoff)
        return true;
    if (sp_meter_spent(&tree->relaxation->effort->meter)) {
        open_branch(tree, index);
        return true;
    }
    save_state(tree, index);
    const sp_option_split split =
        sp_choose_split(tree->arena, tree->relaxation, gap_above(tree, bound));
    if (split.node >= 0) {
        add_branch(tree, (branch){index, split, false, bound});
        add_branch(tree, (branch){index, split, true, bound});
        look_for_choice(tree, found);
    } else {
        offer_leaf(tree, found);
    }
    tree->cutoff = sp_min(tree->cutoff, found->cost);
    tree->explored++;
    return true;
}

int64_t sp_branch_tree_bound(const sp_branch_tree *tree)
{
    return tree->open.count ? sp_min(tree->cutoff, tree->branches.items[tree->open.items[0]].bound)
                            : tree->cutoff;
}

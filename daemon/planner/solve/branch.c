#include "daemon/planner/solve/branch.h"

#include "base/checked.h"
#include "daemon/planner/solve/bound.h"
#include "daemon/planner/solve/polish.h"
#include "daemon/planner/solve/prune.h"
#include "daemon/planner/solve/rounding.h"

#include <math.h>
#include <string.h>

enum { MOST_BRANCHES = 1 << 19, MOST_SNAPSHOTS = 4096, SNAPSHOT_BYTES = 96 << 20 };

/* A part of the search space: its parent's, with some of one node's options. */
typedef struct branch {
    int parent; /* -1 at the root */
    int node;
    const bool *kept;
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

struct sp_tree {
    sp_arena *arena, *scratch;
    const sp_model *model;
    const sp_relaxation *root;
    sp_relaxation *relaxation;
    sp_walk *walk;
    SP_LIST(branch) branches;
    SP_LIST(int) open; /* a heap, lowest bound first */
    snapshot *snapshots;
    int snapshot_count, explored;
    int64_t cutoff;
    float *priced;
};

bool sp_incumbent_offer(sp_incumbent *incumbent, const sp_walk *walk)
{
    if (walk->cost >= incumbent->cost || !sp_walk_fits(walk))
        return false;
    incumbent->cost = (int64_t)walk->cost;
    memcpy(incumbent->choice, walk->choice, (size_t)walk->model->node_count * sizeof(int));
    return true;
}

/* Among equal bounds the newest goes first, which dives towards a leaf. */
static bool precedes(const sp_tree *tree, int a, int b)
{
    const int64_t left = tree->branches.items[a].bound, right = tree->branches.items[b].bound;
    return left != right ? left < right : a > b;
}

static void open_branch(sp_tree *tree, int index)
{
    *SP_PUSH(tree->arena, &tree->open) = index;
    int *heap = tree->open.items, at = tree->open.count - 1;
    for (; at && precedes(tree, index, heap[(at - 1) / 2]); at = (at - 1) / 2)
        heap[at] = heap[(at - 1) / 2];
    heap[at] = index;
}

static int take_lowest(sp_tree *tree)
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

static void add_branch(sp_tree *tree, branch added)
{
    *SP_PUSH(tree->arena, &tree->branches) = added;
    open_branch(tree, tree->branches.count - 1);
}

sp_tree *sp_tree_create(sp_arena *arena, const sp_relaxation *root, int64_t bound,
                        sp_effort *effort)
{
    const sp_model *model = root->model;
    const int64_t bytes = model->option_slots + 4 * model->message_slots + 8 * model->point_count;
    const int snapshots = (int)sp_min(SNAPSHOT_BYTES / (bytes + 1) + 1, MOST_SNAPSHOTS);
    sp_tree *tree = SP_NEW(arena, sp_tree, 1);
    *tree = (sp_tree){.arena = arena,
                      .scratch = sp_arena_child(arena),
                      .model = model,
                      .root = root,
                      .relaxation = sp_relaxation_create(arena, model, effort),
                      .walk = sp_walk_create(arena, model, effort),
                      .snapshots = SP_NEW(arena, snapshot, snapshots),
                      .snapshot_count = snapshots,
                      .cutoff = SP_FORBIDDEN,
                      .priced = SP_NEW(arena, float, model->widest)};
    add_branch(tree, (branch){.parent = -1, .bound = bound});
    return tree;
}

static void save_state(sp_tree *tree, int index)
{
    const sp_model *model = tree->model;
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
static void load_state(sp_tree *tree, int index)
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
        const sp_vertex *node = &tree->model->nodes[branches[at].node];
        for (int a = 0; a < node->options; a++)
            tree->relaxation->alive[node->at + a] &= branches[at].kept[a];
    }
}

/* How a node's living options spread under its belief. */
typedef struct doubt {
    int living, favourite;
    double unsure;          /* the odds of the others */
    double mean, deviation; /* of the priced usage, which is left in `priced` */
} doubt;

static doubt find_doubt(sp_tree *tree, int i)
{
    const sp_relaxation *relaxation = tree->relaxation;
    const sp_vertex *node = &tree->model->nodes[i];
    const float *belief = relaxation->beliefs + node->at;
    const bool *alive = relaxation->alive + node->at;
    doubt d = {.favourite = -1};
    for (int a = 0; a < node->options; a++) {
        d.living += alive[a];
        if (alive[a] && (d.favourite < 0 || belief[a] < belief[d.favourite]))
            d.favourite = a;
    }
    if (d.living < 2)
        return d;
    memset(tree->priced, 0, (size_t)node->width * sizeof(float));
    sp_add_priced_usage(relaxation->effort->kernels, tree->model, node, relaxation->prices_before,
                        tree->priced);
    const double heat = sp_relaxation_heat(relaxation, i);
    double total = 0, sum = 0, squares = 0;
    for (int a = 0; a < node->options; a++) {
        const double odds = alive[a] ? sp_rough_exp2((belief[d.favourite] - belief[a]) / heat) : 0;
        const double departure = tree->priced[a] - tree->priced[d.favourite];
        total += odds;
        sum += odds * departure;
        squares += odds * departure * departure;
    }
    d.unsure = 1 - 1 / total;
    d.mean = tree->priced[d.favourite] + sum / total;
    d.deviation = sqrt(fmax(0, squares / total - sum * sum / (total * total)));
    return d;
}

/* The node whose doubt hides most, or -1 when each has one option left. */
static int choose_node(sp_tree *tree)
{
    int chosen = -1;
    double most = -1;
    for (int i = 0; i < tree->model->node_count; i++) {
        const doubt d = find_doubt(tree, i);
        const double score =
            d.deviation + TUNE("BDOUBT", 1) * d.unsure * sp_relaxation_heat(tree->relaxation, i);
        if (d.living > 1 && score > most) {
            most = score;
            chosen = i;
        }
    }
    tree->relaxation->effort->meter.work += tree->model->option_slots * 4 * SP_SCALAR_WORK;
    return chosen;
}

/* Parts the lean options from the greedy ones, or else the favourite from the rest. */
static void split(sp_tree *tree, int index, int i)
{
    const sp_vertex *node = &tree->model->nodes[i];
    const bool *alive = tree->relaxation->alive + node->at;
    const doubt d = find_doubt(tree, i);
    int lean = 0;
    for (int a = 0; a < node->options; a++)
        lean += alive[a] && tree->priced[a] <= d.mean;
    const bool by_usage =
        lean > 0 && lean < d.living &&
        d.deviation > TUNE("BDOUBT", 1) * d.unsure * sp_relaxation_heat(tree->relaxation, i);
    for (int side = 0; side < 2; side++) {
        bool *kept = SP_NEW(tree->arena, bool, node->options);
        for (int a = 0; a < node->options; a++)
            kept[a] = side == (by_usage ? tree->priced[a] <= d.mean : a == d.favourite);
        add_branch(tree, (branch){index, i, kept, tree->branches.items[index].bound});
    }
}

/* Raises the branch's bound. The temperature follows the gap that is left to close. */
static int64_t tighten(sp_tree *tree, int64_t bound)
{
    sp_relaxation *relaxation = tree->relaxation;
    sp_meter *meter = &relaxation->effort->meter;
    for (int stage = 0; stage < TUNE("BSTAGES", 2) && bound < tree->cutoff; stage++) {
        if (!sp_prune_infeasible(tree->scratch, tree->model, relaxation->alive, meter))
            return tree->cutoff;
        sp_relaxation_refresh(relaxation);
        const double gap = fmin((double)(tree->cutoff - bound) / relaxation->scale, 0.1);
        sp_relaxation_anneal(relaxation, TUNE("BHOT", 4) * gap, TUNE("BCOLD", 0.5) * gap,
                             TUNE("BITS", 12));
        bound = sp_max(bound, sp_prove_bound(tree->scratch, relaxation, tree->cutoff, true));
    }
    if (bound < tree->cutoff &&
        !sp_prune_infeasible(tree->scratch, tree->model, relaxation->alive, meter))
        return tree->cutoff;
    sp_relaxation_refresh(relaxation);
    return bound;
}

static void look_for_choice(sp_tree *tree, sp_incumbent *incumbent)
{
    sp_relaxation *relaxation = tree->relaxation;
    const bool thorough = tree->explored % (int)TUNE("BTHOR", 8) == 0;
    sp_round(tree->scratch, relaxation, thorough ? 12 : 1);
    if (sp_meter_cancelled(&relaxation->effort->meter))
        return;
    sp_walk_start(tree->walk, relaxation->fixed);
    if (thorough)
        sp_walk_settle(tree->scratch, tree->walk, tree->root->prices, relaxation->scale, 6);
    sp_incumbent_offer(incumbent, tree->walk);
    tree->cutoff = sp_min(tree->cutoff, incumbent->cost);
}

bool sp_tree_step(sp_tree *tree, int64_t cutoff, sp_incumbent *incumbent)
{
    tree->cutoff = sp_min(tree->cutoff, sp_min(cutoff, incumbent->cost));
    if (sp_tree_bound(tree) >= tree->cutoff || tree->branches.count >= MOST_BRANCHES)
        return false;
    sp_arena_reset(tree->scratch);
    const int index = take_lowest(tree);
    load_state(tree, index);
    branch *explored = &tree->branches.items[index];
    explored->bound = tighten(tree, explored->bound);
    if (explored->bound >= tree->cutoff)
        return true;
    if (sp_meter_spent(&tree->relaxation->effort->meter)) {
        open_branch(tree, index);
        return true;
    }
    save_state(tree, index);
    const int node = choose_node(tree);
    if (node >= 0) {
        split(tree, index, node);
        look_for_choice(tree, incumbent);
    } else {
        for (int i = 0; i < tree->model->node_count; i++)
            tree->walk->choice[i] = find_doubt(tree, i).favourite;
        sp_walk_start(tree->walk, tree->walk->choice);
        sp_incumbent_offer(incumbent, tree->walk);
        tree->cutoff = sp_min(tree->cutoff, incumbent->cost);
    }
    tree->explored++;
    return true;
}

int64_t sp_tree_bound(const sp_tree *tree)
{
    return tree->open.count ? sp_min(tree->cutoff, tree->branches.items[tree->open.items[0]].bound)
                            : tree->cutoff;
}

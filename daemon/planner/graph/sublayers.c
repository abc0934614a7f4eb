#include "daemon/planner/graph/sublayers.h"

#include "base/checked.h"
#include "base/intern.h"

#include <string.h>

/* A sum that bridges more products in series than this bridges a network, not a sublayer. */
enum { DEEPEST_BRANCH = 12 };

/* Totals over the nodes before one. */
typedef struct totals {
    int heavy;
    int depth;            /* the longest path, in heavy nodes */
    uint64_t fingerprint; /* a sum over the heavy nodes, so a difference tells a range's */
} totals;

typedef struct value_facts {
    bool from_inputs, from_parameters;
    bool is_summed; /* a branch that forks from it has been found */
    int depth;
    int storage; /* the value that it is a view of, or itself */
} value_facts;

typedef struct finder {
    sp_arena *arena;
    const sp_graph *graph;
    value_facts *values;
    totals *before; /* by node, and one more */
    sp_intern_table fingerprints, kinds;
    sp_sublayers residuals;
    SP_LIST(sp_sublayer) last_of_kind; /* among branches that are added to their own input */
    int last_repeat;                   /* where the latest pair of alike ones starts */
} finder;

static bool reads_values(const sp_node *node, int operand)
{
    return !node->rule->operands[operand].meta_only;
}

static bool reads_activation(const finder *f, const sp_node *node, int operand)
{
    return reads_values(node, operand) && f->values[node->operands[operand]].from_inputs;
}

static bool reads_matrix(const finder *f, const sp_node *node, int operand)
{
    const int v = node->operands[operand];
    return reads_values(node, operand) && !f->values[v].from_inputs &&
           f->values[v].from_parameters && f->graph->values[v].meta->shape.rank > 1;
}

/* A product, a lookup in a table, or unknown code that reads a weight matrix. */
static bool is_heavy(const finder *f, const sp_node *node)
{
    if (node->rule->flops > 0)
        return true;
    for (int i = 0; i < node->operand_count; i++)
        if (reads_matrix(f, node, i) &&
            (!node->op || node->op == sp_op_opaque() || node->rule->operands[i].sparse_read))
            return true;
    return false;
}

/* `reads_again` tells attention over its own sequence from attention over another. Symbolic sizes
 * are left out, since each layer of experts has its own. */
static uint64_t fingerprint_of(finder *f, const sp_node *node, bool reads_again)
{
    int64_t key[2 + 2 * SP_MAX_RANK] = {
        reads_again, sp_intern(&f->fingerprints, node->op_name, strlen(node->op_name), NULL)};
    for (int i = 0; i < node->operand_count && i < 2; i++) {
        const sp_shape *shape = &f->graph->values[node->operands[i]].meta->shape;
        for (int d = 0; d < shape->rank; d++)
            key[2 + i * SP_MAX_RANK + d] = shape->dim[d].expr ? -1 : shape->dim[d].value;
    }
    const int number = sp_intern(&f->fingerprints, key, sizeof key, NULL);
    return f->fingerprints.keys.items[number].hash;
}

static void trace_values(finder *f)
{
    const sp_graph *graph = f->graph;
    for (int v = 0; v < graph->value_count; v++)
        f->values[v] = (value_facts){.from_inputs = graph->values[v].kind == SP_VALUE_INPUT,
                                     .from_parameters = graph->values[v].kind == SP_VALUE_PARAMETER,
                                     .storage = v};
    int last_read = -1;
    for (int n = 0; n < graph->node_count; n++) {
        const sp_node *node = &graph->nodes[n];
        value_facts made = {0};
        int read = -1;
        for (int i = node->operand_count - 1; i >= 0; i--) {
            if (!reads_values(node, i))
                continue;
            const value_facts *operand = &f->values[node->operands[i]];
            made.from_inputs |= operand->from_inputs;
            made.from_parameters |= operand->from_parameters;
            made.depth = (int)sp_max(made.depth, operand->depth);
            read = operand->from_inputs ? operand->storage : read;
        }
        totals *after = &f->before[n + 1];
        *after = f->before[n];
        if (made.from_inputs && is_heavy(f, node)) {
            after->heavy++;
            after->depth = (int)sp_max(after->depth, ++made.depth);
            after->fingerprint += fingerprint_of(f, node, read == last_read);
            last_read = read;
        }
        for (int i = 0; i < node->output_count; i++) {
            made.storage =
                node->rule->alias != SP_ALIAS_NONE && read >= 0 ? read : node->outputs[i];
            f->values[node->outputs[i]] = made;
        }
    }
}

static int kind_of(finder *f, int first, int end)
{
    const uint64_t fingerprint = f->before[end].fingerprint - f->before[first].fingerprint;
    return sp_intern(&f->kinds, &fingerprint, sizeof fingerprint, NULL);
}

/* The operands that the node adds up, if they are two or more activations of its result's shape. */
static uint64_t summed_operands(const finder *f, const sp_node *node)
{
    for (int s = 0; s < node->rule->linear_count && node->output_count == 1; s++) {
        const sp_meta *sum = f->graph->values[node->outputs[0]].meta;
        uint64_t terms = 0;
        for (int i = 0; i < node->operand_count && i < 64; i++) {
            if (!(node->rule->linear[s] >> i & 1) || !reads_activation(f, node, i))
                continue;
            sp_meta term = *f->graph->values[node->operands[i]].meta;
            term.dtype = sum->dtype;
            terms |= (uint64_t)sp_meta_same_type(&term, sum) << i;
        }
        if (terms & (terms - 1))
            return terms;
    }
    return 0;
}

/* The one activation that a value is computed from, or -1. */
static int sole_source(const finder *f, int v)
{
    const int producer = f->graph->values[v].producer;
    if (producer < 0 || f->graph->nodes[producer].output_count > 1)
        return -1;
    const sp_node *node = &f->graph->nodes[producer];
    int source = -1, count = 0;
    for (int i = 0; i < node->operand_count; i++)
        if (reads_activation(f, node, i)) {
            source = node->operands[i];
            count++;
        }
    return count == 1 ? source : -1;
}

static int first_reader(const sp_graph *graph, int v)
{
    const sp_use *use = graph->values[v].uses;
    while (!reads_values(&graph->nodes[use->node], use->operand))
        use++;
    return use->node;
}

static void note_repeat(finder *f, sp_sublayer branch)
{
    while (f->last_of_kind.count <= branch.kind)
        *SP_PUSH(f->arena, &f->last_of_kind) = (sp_sublayer){.first = -1};
    sp_sublayer *last = &f->last_of_kind.items[branch.kind];
    if (last->end <= branch.first)
        f->last_repeat = (int)sp_max(f->last_repeat, last->first);
    *last = branch;
}

/* Branches that overlap become one. */
static void add_residual(finder *f, sp_sublayer branch)
{
    sp_sublayers *found = &f->residuals;
    while (found->count && found->items[found->count - 1].end > branch.first)
        branch.first = (int)sp_min(branch.first, found->items[--found->count].first);
    *SP_PUSH(f->arena, found) = branch;
}

/* Follows a term of a sum back to where it forked, through a projection if there is one. Only a
 * value's first sum counts: a bias that every layer adds is no branch, nor is a long skip. */
static void find_branch(finder *f, int sum, int term)
{
    int fork = term;
    bool is_projected = false;
    while (f->graph->values[fork].use_count == 1) {
        const int producer = f->graph->values[fork].producer;
        if ((fork = sole_source(f, fork)) < 0)
            return;
        is_projected |= f->before[producer + 1].heavy > f->before[producer].heavy;
    }
    if (f->values[fork].is_summed)
        return;
    f->values[fork].is_summed = true;
    sp_sublayer branch = {first_reader(f->graph, fork), sum + 1, SP_SUBLAYER_RESIDUAL};
    const totals *from = &f->before[branch.first], *to = &f->before[branch.end];
    if (to->heavy == from->heavy || to->depth - from->depth > DEEPEST_BRANCH ||
        branch.first <= f->last_repeat)
        return;
    branch.kind = kind_of(f, branch.first, branch.end);
    if (!is_projected)
        note_repeat(f, branch);
    add_residual(f, branch);
}

static sp_sublayer_form plain_form(const finder *f, const sp_node *node)
{
    for (int i = 0; i < node->operand_count; i++)
        if (reads_matrix(f, node, i) && node->rule->operands[i].sparse_read)
            return SP_SUBLAYER_LOOKUP;
    return SP_SUBLAYER_PRODUCT;
}

static void add_plain(const finder *f, int first, int end, sp_sublayers *all)
{
    for (int n = first, last_depth = -1; n < end; n++) {
        const sp_node *node = &f->graph->nodes[n];
        if (f->before[n + 1].heavy == f->before[n].heavy || !node->output_count)
            continue;
        const sp_sublayer_form form = plain_form(f, node);
        const int depth = f->values[node->outputs[0]].depth;
        if (depth == last_depth && all->items[all->count - 1].form == form)
            all->items[all->count - 1].end = n + 1;
        else
            *SP_PUSH(f->arena, all) = (sp_sublayer){n, n + 1, form};
        last_depth = depth;
    }
}

sp_sublayers sp_find_sublayers(sp_arena *arena, const sp_graph *graph)
{
    finder f = {.arena = arena,
                .graph = graph,
                .values = SP_NEW(arena, value_facts, graph->value_count),
                .before = SP_NEW(arena, totals, graph->node_count + 1),
                .fingerprints = {arena},
                .kinds = {arena},
                .last_repeat = -1};
    trace_values(&f);
    for (int n = 0; n < graph->node_count; n++)
        for (uint64_t terms = summed_operands(&f, &graph->nodes[n]); terms; terms &= terms - 1)
            find_branch(&f, n, graph->nodes[n].operands[__builtin_ctzll(terms)]);

    sp_sublayers all = {0};
    int next = 0;
    for (int r = 0; r < f.residuals.count; r++) {
        add_plain(&f, next, f.residuals.items[r].first, &all);
        *SP_PUSH(arena, &all) = f.residuals.items[r];
        next = f.residuals.items[r].end;
    }
    add_plain(&f, next, graph->node_count, &all);
    f.kinds = (sp_intern_table){arena};
    for (int s = 0; s < all.count; s++)
        all.items[s].kind = kind_of(&f, all.items[s].first, all.items[s].end);
    return all;
}

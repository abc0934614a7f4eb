#include "daemon/planner/graph/blocks.h"

#include "base/checked.h"
#include "daemon/planner/graph/sublayers.h"

#include <limits.h>

enum {
    LONGEST_BLOCK = 16, /* in sublayers */
    SHORTEST_STACK = 3, /* fewer products in a row, all different, are a stem or a head */
    LONGEST_BULGE = 3
};

typedef struct kind_facts {
    int lead, tail;   /* nodes before and after it that go with it: a norm, an activation */
    int block_length; /* of the last block that it began, in sublayers; or 0 */
    sp_sublayer_form block_ending;
} kind_facts;

typedef struct grouper {
    const sp_graph *graph;
    const sp_sublayer *sublayers;
    int count;
    kind_facts *kinds;
} grouper;

/* By node: how many values are made before it and read from it on. Bytes would give a dynamic
 * graph other blocks at other sizes. */
static const int *count_live_values(sp_arena *arena, const sp_graph *graph)
{
    int *live = SP_NEW(arena, int, graph->node_count + 2);
    for (const sp_value *value = graph->values; value < graph->values + graph->value_count; value++)
        if (value->producer >= 0 && value->use_count) {
            live[value->producer + 1]++;
            live[value->uses[value->use_count - 1].node + 1]--;
        }
    for (int n = 1; n <= graph->node_count; n++)
        live[n] += live[n - 1];
    return live;
}

/* Two sublayers part at the last place between them that the fewest values cross. Each takes no
 * more than all of its kind can, which leaves out a mask before the first layer and a norm after
 * the last. */
static void share_out_gaps(sp_arena *arena, const grouper *g)
{
    const sp_graph *graph = g->graph;
    const int *live = count_live_values(arena, graph);
    for (int k = 0; k < g->count; k++)
        g->kinds[k] = (kind_facts){.lead = INT_MAX, .tail = INT_MAX};
    for (int s = 0; s <= g->count; s++) {
        const int from = s > 0 ? g->sublayers[s - 1].end : 0;
        const int to = s < g->count ? g->sublayers[s].first : graph->node_count;
        int cut = from;
        for (int n = from; n <= to; n++)
            cut = live[n] <= live[cut] ? n : cut;
        if (s > 0) {
            kind_facts *earlier = &g->kinds[g->sublayers[s - 1].kind];
            earlier->tail = (int)sp_min(earlier->tail, cut - from);
        }
        if (s < g->count) {
            kind_facts *later = &g->kinds[g->sublayers[s].kind];
            later->lead = (int)sp_min(later->lead, to - cut);
        }
    }
}

static bool is_among(const grouper *g, int first, int end, int kind)
{
    for (int s = first; s < end; s++)
        if (g->sublayers[s].kind == kind)
            return true;
    return false;
}

static bool is_in_a_stack(const grouper *g, int s)
{
    int row = 0;
    for (int i = (int)sp_max(0, s - SHORTEST_STACK + 1);
         i < g->count && i < s + SHORTEST_STACK && row < SHORTEST_STACK; i++)
        row = g->sublayers[i].form == SP_SUBLAYER_PRODUCT ? row + 1 : 0;
    return row == SHORTEST_STACK;
}

/* Elements of a sublayer's result, for each point of the symbolic sizes. */
static int64_t width_after(const grouper *g, int s)
{
    const sp_node *last = &g->graph->nodes[g->sublayers[s].end - 1];
    const sp_shape *shape = &g->graph->values[last->outputs[0]].meta->shape;
    int64_t width = 1;
    for (int d = 0; d < shape->rank; d++)
        width = shape->dim[d].expr ? width : sp_saturating_mul(width, shape->dim[d].value);
    return width;
}

/* A product that widens its input goes with those that narrow it again, so that a recomputed block
 * keeps no wide tensor. */
static int bulge_length(const grouper *g, int first, int end)
{
    for (int s = first; first > 0 && s < end && s < first + LONGEST_BULGE &&
                        g->sublayers[s].form == SP_SUBLAYER_PRODUCT;
         s++)
        if (width_after(g, s) <= width_after(g, first - 1))
            return s - first + 1;
    return 1;
}

/* The last block of a stage ends as the one before it did. */
static int closing_length(const grouper *g, int first, int end)
{
    const kind_facts *kind = &g->kinds[g->sublayers[first].kind];
    int length = (int)sp_min(end - first, kind->block_length);
    while (length > 1 && g->sublayers[first + length - 1].form != kind->block_ending)
        length--;
    return length;
}

/* How many sublayers the block that begins at `first` has; 0 if none begins there. */
static int block_length(const grouper *g, int first)
{
    const sp_sublayer *head = &g->sublayers[first];
    if (head->form == SP_SUBLAYER_LOOKUP)
        return 0;
    const int limit = (int)sp_min(g->count, first + LONGEST_BLOCK + 1);
    int end = first + 1;
    while (end < limit && g->sublayers[end].form != SP_SUBLAYER_LOOKUP &&
           !g->kinds[g->sublayers[end].kind].block_length &&
           !is_among(g, first, end, g->sublayers[end].kind))
        end++;
    const int next = end < limit ? g->sublayers[end].kind : -1;
    if (next == head->kind)
        return end - first;
    if (g->kinds[head->kind].block_length)
        return closing_length(g, first, end);
    /* One layer of another sort, amid layers that are known. */
    if (next >= 0 && g->kinds[next].block_length == end - first)
        return end - first;
    if (head->form == SP_SUBLAYER_RESIDUAL)
        return 1;
    return is_in_a_stack(g, first) ? bulge_length(g, first, end) : 0;
}

static void mark_structure(sp_arena *scratch, const sp_graph *graph, sp_node *nodes)
{
    const sp_sublayers found = sp_find_sublayers(scratch, graph);
    const grouper g = {graph, found.items, found.count, SP_NEW(scratch, kind_facts, found.count)};
    share_out_gaps(scratch, &g);
    for (int n = 0; n < graph->node_count; n++)
        nodes[n].block = -1;
    for (int s = 0; s < g.count;) {
        const int length = block_length(&g, s);
        if (length) {
            const sp_sublayer *head = &g.sublayers[s], *last = &g.sublayers[s + length - 1];
            const int end = last->end + g.kinds[last->kind].tail;
            for (int n = head->first - g.kinds[head->kind].lead; n < end; n++)
                nodes[n].block = s;
            g.kinds[head->kind].block_length = length;
            g.kinds[head->kind].block_ending = last->form;
        }
        s += length ? length : 1;
    }
}

int sp_number_blocks(sp_arena *scratch, const sp_graph *graph, sp_node *nodes)
{
    mark_structure(scratch, graph, nodes);
    int count = 0;
    int64_t previous = -1;
    for (sp_node *node = nodes; node < nodes + graph->node_count; node++) {
        const int64_t mark = node->checkpoint ? -1 - (int64_t)node->checkpoint : node->block;
        count += mark != -1 && mark != previous;
        node->block = mark == -1 ? -1 : count - 1;
        previous = mark;
    }
    return count;
}

#include "daemon/planner/solve/elimination/order.h"

#include "base/intern.h"

/* Leaves go first, then the node that stands for the fewest others. So all layers shrink in step,
 * each in the same way, before anything that differs between them is built. */
static int64_t urgency(const sp_order *order, int n)
{
    const sp_order_node *node = &order->nodes[n];
    int64_t weight = node->degree == 2 ? node->weight + 1 : 0;
    for (int i = 0; i < node->edges.count && node->degree == 2; i++)
        weight += order->edges.items[node->edges.items[i]].weight;
    return weight << 32 | n;
}

static void forget_gone_edges(const sp_order *order, sp_order_node *node)
{
    int kept = 0;
    for (int i = 0; i < node->edges.count; i++)
        if (!order->edges.items[node->edges.items[i]].is_gone)
            node->edges.items[kept++] = node->edges.items[i];
    node->edges.count = kept;
}

static void enqueue(sp_order *order, int n)
{
    if (order->nodes[n].degree > 2)
        return;
    forget_gone_edges(order, &order->nodes[n]);
    const int64_t key = urgency(order, n);
    SP_PUSH(order->arena, &order->queue);
    int64_t *heap = order->queue.items;
    int at = order->queue.count - 1;
    for (; at > 0 && heap[(at - 1) / 2] > key; at = (at - 1) / 2)
        heap[at] = heap[(at - 1) / 2];
    heap[at] = key;
}

static int64_t dequeue(sp_order *order)
{
    int64_t *heap = order->queue.items;
    const int count = --order->queue.count;
    const int64_t first = heap[0], last = heap[count];
    int at = 0;
    for (int child = 1; child < count; at = child, child = 2 * at + 1) {
        child += child + 1 < count && heap[child + 1] < heap[child];
        if (heap[child] >= last)
            break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return first;
}

sp_order *sp_order_create(sp_arena *arena, int node_count)
{
    const sp_order order = {
        arena, node_count, node_count, .nodes = SP_NEW(arena, sp_order_node, node_count),
        .edge_between = sp_copy(arena, &(sp_intern_table){arena}, 1, sizeof(sp_intern_table))};
    return sp_copy(arena, &order, 1, sizeof order);
}

static int **edge_between(sp_order *order, int low, int high)
{
    const int ends[] = {low, high};
    return (int **)sp_intern_value(order->edge_between, ends, sizeof ends);
}

static void attach(sp_order *order, int edge, int **known)
{
    const int ends[] = {order->edges.items[edge].low, order->edges.items[edge].high};
    *known = sp_copy(order->arena, &edge, 1, sizeof edge);
    for (int i = 0; i < 2; i++) {
        *SP_PUSH(order->arena, &order->nodes[ends[i]].edges) = edge;
        order->nodes[ends[i]].degree++;
    }
}

sp_order *sp_order_copy(sp_arena *arena, const sp_order *order)
{
    sp_order *copy = sp_order_create(arena, order->node_count);
    copy->nodes_left = order->nodes_left;
    /* With room for what the nodes that are left will add. */
    copy->edges.capacity = order->edges.count + order->nodes_left;
    copy->edges.items = SP_NEW(arena, sp_order_edge, copy->edges.capacity);
    copy->steps.capacity = order->steps.count + 4 * order->nodes_left;
    copy->steps.items = SP_NEW(arena, sp_elimination_step, copy->steps.capacity);
    for (; copy->steps.count < order->steps.count; copy->steps.count++)
        copy->steps.items[copy->steps.count] = order->steps.items[copy->steps.count];
    for (int n = 0; n < order->node_count; n++)
        copy->nodes[n] =
            (sp_order_node){.weight = order->nodes[n].weight, .is_gone = order->nodes[n].is_gone};
    for (int e = 0; e < order->edges.count; e++) {
        copy->edges.items[copy->edges.count++] = order->edges.items[e];
        if (!order->edges.items[e].is_gone)
            attach(copy, e,
                   edge_between(copy, order->edges.items[e].low, order->edges.items[e].high));
    }
    return copy;
}

static void add_step(sp_order *order, sp_elimination_step step)
{
    *SP_PUSH(order->arena, &order->steps) = step;
}

static void add_edge(sp_order *order, int low, int high, int weight)
{
    const int added = order->edges.count;
    *SP_PUSH(order->arena, &order->edges) = (sp_order_edge){low, high, weight};
    int **known = edge_between(order, low, high);
    if (*known && !order->edges.items[**known].is_gone) {
        add_step(order, (sp_elimination_step){SP_MERGE_EDGES, -1, **known, added});
        order->edges.items[**known].weight += weight;
        order->edges.items[added].is_gone = true;
        return;
    }
    attach(order, added, known);
}

void sp_order_add_edge(sp_order *order, int low, int high)
{
    add_edge(order, low, high, 0);
}

static sp_order_edge remove_edge(sp_order *order, int e)
{
    sp_order_edge *edge = &order->edges.items[e];
    edge->is_gone = true;
    order->nodes[edge->low].degree--;
    order->nodes[edge->high].degree--;
    return *edge;
}

static void drop_leaf(sp_order *order, int n, int e)
{
    const sp_order_edge edge = remove_edge(order, e);
    const int neighbour = sp_other_end(&edge, n);
    add_step(order, (sp_elimination_step){SP_DROP_LEAF, n, e});
    order->nodes[neighbour].weight += order->nodes[n].weight + edge.weight + 1;
    enqueue(order, neighbour);
}

static void drop_between(sp_order *order, int n, const int edges[2])
{
    const sp_order_edge a = remove_edge(order, edges[0]), b = remove_edge(order, edges[1]);
    const int ends[] = {sp_other_end(&a, n), sp_other_end(&b, n)};
    const bool swap = ends[0] > ends[1];
    add_step(order, (sp_elimination_step){SP_DROP_BETWEEN, n, edges[swap], edges[!swap],
                                          order->edges.count});
    add_edge(order, ends[swap], ends[!swap], a.weight + b.weight + order->nodes[n].weight + 1);
    enqueue(order, ends[0]);
    enqueue(order, ends[1]);
}

void sp_order_extend(sp_order *order)
{
    for (int n = 0; n < order->node_count; n++)
        if (!order->nodes[n].is_gone)
            enqueue(order, n);
    while (order->queue.count) {
        const int64_t key = dequeue(order);
        const int n = (int)(key & INT32_MAX);
        sp_order_node *node = &order->nodes[n];
        if (node->is_gone || key != urgency(order, n))
            continue;
        node->is_gone = true;
        order->nodes_left--;
        if (node->degree == 0)
            add_step(order, (sp_elimination_step){SP_DROP_ALONE, n});
        else if (node->degree == 1)
            drop_leaf(order, n, node->edges.items[0]);
        else
            drop_between(order, n, node->edges.items);
    }
}

void sp_order_cut(sp_order *order, int edge)
{
    remove_edge(order, edge);
    order->cut_count++;
    add_step(order, (sp_elimination_step){SP_CUT_EDGE, -1, edge});
}

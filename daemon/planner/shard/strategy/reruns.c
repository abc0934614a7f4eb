/* The bytes to keep are a minimum cut. The network has a vertex for each node and each value:
 *
 *     source ─► a value from outside, or of a node that may not run again     its bytes
 *     node   ─► its result, or what its kernel saves besides                  its bytes
 *     value  ─► a node that reads it and may run again                        unlimited
 *     value  ─► sink, if backward needs it                                    unlimited
 *
 * Nodes on the sink's side run again. Of equal cuts, the one nearest the sink runs the fewest. */
#include "daemon/planner/shard/strategy/reruns.h"

#include "base/checked.h"
#include "daemon/planner/graph/symbols.h"
#include "daemon/planner/ops/routed.h"
#include "daemon/planner/shard/strategy/op_cost.h"

#include <string.h>

enum { SOURCE, SINK, FIRST_NODE };
static const int64_t UNLIMITED = INT64_MAX / 2, LARGEST_TENSOR = INT64_C(1) << 46;

/* No padding: a network's arcs are a key. */
typedef struct arc {
    int from, to;
    int64_t room;
} arc;

typedef struct network {
    int vertex_count;
    SP_LIST(arc) arcs; /* each followed by its reverse */
} network;

typedef struct finder {
    sp_arena *arena;
    const sp_flow *flow;
    int *storage;          /* by value: the value whose memory it lies in */
    int *vertex, *stamp;   /* by value: its vertex, in the network with that stamp */
    sp_intern_table known; /* alike blocks are cut once */
    network net;
    int networks;
} finder;

bool sp_makes_a_choice(const sp_graph *graph, int n)
{
    const sp_node *node = &graph->nodes[n];
    bool reads_reals = false, reads_data_size = false, gives_places = false,
         gives_data_size = false;
    for (int i = 0; i < node->operand_count; i++) {
        const sp_meta *meta = graph->values[node->operands[i]].meta;
        reads_reals |=
            !node->rule->operands[i].meta_only && sp_dtype_class_of(meta->dtype) == SP_FLOATING;
        reads_data_size |= sp_dims_from_data(graph->symbols, &meta->shape) != 0;
    }
    for (int i = 0; i < node->output_count; i++) {
        const sp_meta *meta = graph->values[node->outputs[i]].meta;
        gives_places |= meta->dtype == SP_INT64;
        gives_data_size |= sp_dims_from_data(graph->symbols, &meta->shape) != 0;
    }
    return gives_places && (reads_reals || (gives_data_size && !reads_data_size));
}

bool sp_may_rerun(const sp_graph *graph, int n, sp_saving level)
{
    const sp_node *node = &graph->nodes[n];
    if (level == SP_KEEP || node->rule->runs_once)
        return false;
    if (level == SP_RERUN_FULL)
        return true;
    /* The user's own code has a price that no rule knows. */
    if (!node->op || node->rule->backward_may_be_nonlinear || sp_makes_a_choice(graph, n))
        return false;
    return level == SP_RERUN_CHEAP ? node->rule->flops == 0
                                   : node->rule->kernel != SP_KERNEL_FUSED_ATTENTION;
}

static void add_arc(finder *f, int from, int to, int64_t room)
{
    *SP_PUSH(f->arena, &f->net.arcs) = (arc){from, to, room};
    *SP_PUSH(f->arena, &f->net.arcs) = (arc){to, from, 0};
}

/* Nothing, if it stays in memory whatever this block does. */
static int64_t bytes_to_keep(const finder *f, int v, int last_node)
{
    const sp_graph *graph = f->flow->graph;
    const sp_value *base = &graph->values[f->storage[v]];
    if (base->producer < 0 || f->flow->values[f->storage[v]].forward_end > last_node + 1)
        return 0;
    const int64_t elements = sp_shape_elements(graph->symbols, &base->meta->shape).value;
    return sp_min(sp_saturating_mul(elements, sp_dtype_bytes(base->meta->dtype)), LARGEST_TENSOR);
}

static int64_t saved_scratch_bytes(const sp_rule *rule)
{
    int64_t sum =
        rule->routing ? sp_routed_scratch_bytes(rule, sp_unsplit_shard(rule), SP_SCRATCH_SAVED) : 0;
    for (const sp_scratch *s = rule->scratch; s < rule->scratch + rule->scratch_count; s++) {
        int64_t bytes = s->life == SP_SCRATCH_SAVED ? s->element_bytes : 0;
        for (int i = 0; i < rule->factor_count; i++)
            bytes = sp_saturating_mul(bytes, s->factors >> i & 1 ? rule->factors[i].size.value : 1);
        sum = sp_saturating_add(sum, bytes);
    }
    return sp_min(sum, LARGEST_TENSOR);
}

/* A value that is new to the network comes from `maker`. */
static int vertex_of(finder *f, int v, int maker, int last_node)
{
    if (f->stamp[v] != f->networks) {
        f->stamp[v] = f->networks;
        f->vertex[v] = f->net.vertex_count++;
        add_arc(f, maker, f->vertex[v], bytes_to_keep(f, v, last_node));
    }
    return f->vertex[v];
}

static void build_network(finder *f, int first, int last, sp_saving level)
{
    const sp_graph *graph = f->flow->graph;
    f->networks++;
    f->net.arcs.count = 0;
    f->net.vertex_count = FIRST_NODE + last - first + 1;
    for (int n = first; n <= last; n++) {
        const sp_node *node = &graph->nodes[n];
        const bool saves = sp_site_has_backward(&f->flow->sites[n]);
        const int own = sp_may_rerun(graph, n, level) ? FIRST_NODE + n - first : SOURCE;
        for (int i = 0; i < node->operand_count; i++) {
            const int read = vertex_of(f, node->operands[i], SOURCE, last);
            if (own != SOURCE)
                add_arc(f, read, own, UNLIMITED);
            if (saves && node->rule->operands[i].saved)
                add_arc(f, read, SINK, UNLIMITED);
        }
        for (int i = 0; i < node->output_count; i++) {
            const int made = vertex_of(f, node->outputs[i], own, last);
            if (saves && node->rule->outputs[i].saved)
                add_arc(f, made, SINK, UNLIMITED);
        }
        if (saves && own != SOURCE)
            add_arc(f, own, SINK, saved_scratch_bytes(node->rule));
    }
}

/* By vertex: whether it is on the sink's side. Edmonds and Karp's method, from the sink. */
static const bool *cut_nearest_sink(sp_arena *arena, network *net)
{
    const int count = net->vertex_count;
    arc *arcs = net->arcs.items;
    /* Lists of the arcs into each vertex, numbered from 1. */
    int *first_in = SP_NEW(arena, int, count), *next_in = SP_NEW(arena, int, net->arcs.count);
    for (int a = 0; a < net->arcs.count; a++) {
        next_in[a] = first_in[arcs[a].to];
        first_in[arcs[a].to] = a + 1;
    }
    bool *reaches = SP_NEW(arena, bool, count);
    int *queue = SP_NEW(arena, int, count), *way = SP_NEW(arena, int, count);
    for (;;) {
        memset(reaches, 0, (size_t)count);
        reaches[queue[0] = SINK] = true;
        for (int head = 0, tail = 1; head < tail && !reaches[SOURCE]; head++)
            for (int a = first_in[queue[head]] - 1; a >= 0; a = next_in[a] - 1)
                if (arcs[a].room && !reaches[arcs[a].from]) {
                    reaches[queue[tail++] = arcs[a].from] = true;
                    way[arcs[a].from] = a;
                }
        if (!reaches[SOURCE])
            return reaches;
        int64_t least = UNLIMITED;
        for (int at = SOURCE; at != SINK; at = arcs[way[at]].to)
            least = sp_min(least, arcs[way[at]].room);
        for (int at = SOURCE; at != SINK; at = arcs[way[at]].to) {
            arcs[way[at]].room -= least;
            arcs[way[at] ^ 1].room += least;
        }
    }
}

static void mark_level(finder *f, int first, int last, sp_saving level, sp_saving_set *reruns)
{
    build_network(f, first, last, level);
    /* An empty arc, so that the key has the network's size. */
    add_arc(f, SOURCE, f->net.vertex_count++, 0);
    void **known =
        sp_intern_value(&f->known, f->net.arcs.items, sizeof(arc) * (size_t)f->net.arcs.count);
    if (!*known)
        *known = (void *)cut_nearest_sink(f->arena, &f->net);
    const bool *is_with_sink = *known;
    for (int n = first; n <= last; n++)
        reruns[n] |= is_with_sink[FIRST_NODE + n - first] ? sp_level_bits(level) : 0;
}

const sp_saving_set *sp_find_reruns(sp_arena *arena, const sp_flow *flow, bool has_levels)
{
    const sp_graph *graph = flow->graph;
    sp_saving_set *reruns = SP_NEW(arena, sp_saving_set, graph->node_count);
    for (int n = 0; n < graph->node_count; n++)
        if (graph->nodes[n].block >= 0 && !(has_levels && sp_makes_a_choice(graph, n)))
            reruns[n] = sp_level_bits(SP_RERUN_FULL);
    if (!has_levels)
        return reruns;

    sp_arena *scratch = sp_arena_child(arena);
    finder f = {.arena = scratch,
                .flow = flow,
                .storage = SP_NEW(scratch, int, graph->value_count),
                .vertex = SP_NEW(scratch, int, graph->value_count),
                .stamp = SP_NEW(scratch, int, graph->value_count),
                .known = {scratch}};
    for (int v = 0; v < graph->value_count; v++)
        f.storage[v] = v;
    for (int n = 0; n < graph->node_count; n++)
        for (int i = 0; i < graph->nodes[n].output_count && flow->sites[n].is_view; i++)
            f.storage[graph->nodes[n].outputs[i]] = f.storage[graph->nodes[n].operands[0]];
    for (int b = 0; b < graph->block_count; b++)
        for (int level = SP_RERUN_CHEAP; level < SP_RERUN_FULL; level++)
            mark_level(&f, flow->block_first[b], flow->block_last[b], (sp_saving)level, reruns);
    sp_arena_destroy(scratch);
    return reruns;
}

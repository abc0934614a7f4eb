#include "daemon/planner/shard/strategy/split_attention_cost.h"

#include "base/checked.h"
#include "daemon/planner/ops/sequence.h"
#include "daemon/planner/program/host.h"
#include "daemon/planner/shard/strategy/attention_tiles.h"
#include "daemon/planner/shard/strategy/op_cost.h"

#include <math.h>

/* Around each call of a kernel, its operands are sliced and its results merged or added up: so many
 * kernels in all, and so many pointwise ops of the host's time. */
enum { KERNELS_OF_CALL = 6, HOST_OPS_OF_CALL = 13 };
static const double BACKWARD_WORK = 2.5;

/* Queries, results, or keys with their values. */
typedef struct rows {
    int64_t length, longest, shortest; /* of the sequence, and of its shards */
    int64_t heads;                     /* on this rank */
    double bytes;                      /* of the longest shard */
    int64_t bytes_of_place;            /* of one place in the sequence, over all groups */
} rows;

typedef struct pricer {
    sp_arena *arena;
    const sp_network *network;
    const sp_op_site *site;
    const sp_sequence *sequence;
    sp_split_attention *priced;
    int members, hops;
    int64_t batch;
    rows q, y, kv;
    double widening; /* of a tensor that is summed up, in float32 at least */
    /* What one step works on: so many queries of so many heads, and keys of so many bytes. */
    int64_t queries, keys, heads, key_heads;
    double key_bytes;
} pricer;

sp_axis_set sp_axes_of_dim(const sp_layout *layout, int dim)
{
    sp_axis_set axes = 0;
    SP_EACH_AXIS (axis, sp_layout_axes(layout, SP_SPLIT))
        axes |= (unsigned)(layout->axis[axis].dim == dim) << axis;
    return axes;
}

static int64_t last_chunk(int64_t length, int parts)
{
    return sp_max(0, length - sp_ceil_div(length, parts) * (parts - 1));
}

/* Nested cuts give many lengths, and a shorter one may have the longer last chunk. */
static int64_t shortest_chunk(const sp_mesh *mesh, const int *axes, int count, int64_t length)
{
    if (!count)
        return length;
    const int parts = mesh->size[axes[0]];
    return sp_min(shortest_chunk(mesh, axes + 1, count - 1, sp_ceil_div(length, parts)),
                  shortest_chunk(mesh, axes + 1, count - 1, last_chunk(length, parts)));
}

int64_t sp_shortest_shard(const sp_layout *layout, const sp_mesh *mesh, int64_t length)
{
    int axes[SP_MAX_AXES];
    const int count = sp_layout_dim_axes(layout, SP_SEQUENCE_DIM, axes);
    return shortest_chunk(mesh, axes, count, length);
}

static int64_t width_of(const pricer *p, int operand)
{
    return p->site->operands[operand]->shape.dim[SP_WIDTH_DIM].value;
}

static int element_bytes(const pricer *p)
{
    return sp_dtype_bytes(p->site->operands[0]->dtype);
}

static rows rows_of(const pricer *p, int operand, const sp_layout *layout, int64_t width)
{
    const sp_mesh *mesh = &p->network->mesh;
    const sp_extents whole = sp_extents_of(&p->site->operands[operand]->shape);
    const sp_extents local = sp_layout_local_shape(layout, &whole, mesh);
    const int64_t row_bytes = sp_saturating_mul(width, element_bytes(p));
    const int replicas =
        sp_mesh_devices(mesh) / sp_mesh_group_size(mesh, sp_layout_axes(layout, SP_SPLIT));
    const int64_t heads = sp_saturating_mul(whole.size[SP_BATCH_DIM], whole.size[SP_HEADS_DIM]);
    return (rows){.length = whole.size[SP_SEQUENCE_DIM],
                  .longest = local.size[SP_SEQUENCE_DIM],
                  .shortest = sp_shortest_shard(layout, mesh, whole.size[SP_SEQUENCE_DIM]),
                  .heads = local.size[SP_HEADS_DIM],
                  .bytes = (double)local.size[SP_BATCH_DIM] * (double)local.size[SP_HEADS_DIM] *
                           (double)local.size[SP_SEQUENCE_DIM] * (double)row_bytes,
                  .bytes_of_place =
                      sp_saturating_mul(sp_saturating_mul(heads, replicas), row_bytes)};
}

static rows times(rows r, int64_t factor)
{
    r.bytes *= (double)factor;
    r.bytes_of_place = sp_saturating_mul(r.bytes_of_place, factor);
    return r;
}

/* A shard visits only the ranks that see some of it. */
static int ring_hops(const pricer *p)
{
    if (p->priced->is_balanced || p->q.length != p->kv.length)
        return p->members - 1;
    return (int)sp_min(p->members - 1,
                       sp_ceil_div(sp_max(0, -p->sequence->lowest), p->kv.shortest) +
                           sp_ceil_div(sp_max(0, p->sequence->highest), p->kv.shortest));
}

static void measure(pricer *p, const sp_layout *const *layouts)
{
    const sp_attention_way way = p->priced->way;
    const sp_extents whole = sp_extents_of(&p->site->operands[0]->shape);
    p->batch = sp_layout_local_shape(layouts[0], &whole, &p->network->mesh).size[SP_BATCH_DIM];
    p->members = p->network->group[p->priced->axes].size;
    p->q = rows_of(p, 0, layouts[0], width_of(p, 0));
    p->y = rows_of(p, 0, layouts[0], width_of(p, 2));
    p->kv = rows_of(p, 1, layouts[1], sp_saturating_add(width_of(p, 1), width_of(p, 2)));
    p->widening = fmax(1, 4.0 / element_bytes(p));
    p->hops = way == SP_ATTENTION_RING ? ring_hops(p) : 0;
    p->queries = way == SP_ATTENTION_HEADS ? p->q.length : p->q.longest;
    p->keys = way == SP_ATTENTION_RING ? p->kv.longest : p->kv.length;
    p->heads = way == SP_ATTENTION_HEADS ? p->q.heads / p->members : p->q.heads;
    p->key_heads =
        way == SP_ATTENTION_HEADS ? p->kv.heads / sp_gcd(p->kv.heads, p->members) : p->kv.heads;
    p->key_bytes = p->kv.bytes * (double)p->keys / (double)p->kv.longest * (double)p->key_heads /
                   (double)p->kv.heads;
}

/* Messages */

/* `senders` ranks of each group pass `places` of their shard to another: one hop. */
static sp_attention_message passing(const pricer *p, rows r, int64_t places, int senders)
{
    const sp_cluster *cluster = p->network->cluster;
    const struct sp_group *group = &p->network->group[p->priced->axes];
    const sp_link *link = group->is_in_one_host ? &cluster->within_host : &cluster->between_hosts;
    return (sp_attention_message){
        SP_STEP_PERMUTE, sp_saturating_mul(sp_saturating_mul(r.bytes_of_place, places), senders),
        cluster->collective_seconds + link->latency_seconds +
            r.bytes * (double)places / (double)r.longest / group->direct_bytes_per_second};
}

static sp_attention_message all_to_all(const pricer *p, rows r)
{
    const struct sp_group *group = &p->network->group[p->priced->axes];
    const int64_t moved = sp_saturating_mul(r.bytes_of_place / p->members, p->members - 1);
    return (sp_attention_message){SP_STEP_ALL_TO_ALL, sp_saturating_mul(moved, r.length),
                                  group->latency_seconds + r.bytes * (1 - 1.0 / p->members) /
                                                               group->all_to_all_bytes_per_second};
}

static sp_attention_message with_all(const pricer *p, sp_step_kind kind)
{
    const struct sp_group *group = &p->network->group[p->priced->axes];
    return (sp_attention_message){
        kind,
        sp_saturating_mul(sp_saturating_mul(p->kv.bytes_of_place, p->kv.length), p->members - 1),
        group->latency_seconds + p->kv.bytes * (p->members - 1) / group->bytes_per_second};
}

/* Kernels */

static double scores_in_band(const pricer *p, int64_t length, int64_t keys, int64_t queries)
{
    const bool is_tiled = p->sequence->runs_in_tiles || p->sequence->kernel == SP_ATTENTION_MATH;
    const double overhang = is_tiled ? SP_QUERY_TILE / 2.0 : 0;
    const sp_band band = {.keys = (double)keys,
                          .lowest = (double)p->sequence->lowest - overhang,
                          .highest = (double)p->sequence->highest + overhang};
    return sp_busiest_share(&band, (double)length, (double)queries) * (double)queries *
           (double)keys;
}

/* Of one head, over all steps. */
static double all_scores(const pricer *p)
{
    if (!p->priced->is_balanced)
        return scores_in_band(p, p->q.length, p->kv.length, p->queries);
    return (double)p->queries * (double)p->kv.length / 2;
}

static double calls_of_step(const pricer *p)
{
    const double whole = p->priced->is_balanced ? 2 : 1;
    return p->sequence->runs_in_tiles ? fmax(whole, (double)sp_ceil_div(p->queries, SP_QUERY_TILE))
                                      : whole;
}

/* The kernels' operands and results, and the passes that add those to the sums. */
static double traffic_of_step(const pricer *p, bool is_backward)
{
    const double q = p->q.bytes, y = p->y.bytes, kv = p->key_bytes, wide = p->widening;
    if (!is_backward)
        return q + kv + 2 * y + 4 * wide * y;
    return 3 * (q + kv) + 2 * y + 4 * wide * q + (p->hops ? 6 : 3) * wide * kv;
}

static sp_attention_round step_of(const pricer *p, double scores, bool meets_edge, bool is_backward)
{
    const sp_cluster *cluster = p->network->cluster;
    const double bytes = traffic_of_step(p, is_backward);
    if (p->sequence->kernel == SP_ATTENTION_MATH) {
        const sp_tiled_seconds seconds =
            sp_price_tiles(cluster, p->site,
                           (sp_tiled_work){.queries = p->queries,
                                           .heads = (double)p->batch * (double)p->heads,
                                           .scores = scores,
                                           .bytes = bytes,
                                           .is_backward = is_backward});
        return (sp_attention_round){
            .repeats = 1, .kernel_seconds = seconds.device, .kernel_host_seconds = seconds.host};
    }
    const double all = scores * (double)p->batch * (double)p->heads;
    const double calls = calls_of_step(p), work = is_backward ? BACKWARD_WORK : 1;
    const sp_attention_shape shape = {
        .flops = 2 * all * ((double)width_of(p, 0) + (double)width_of(p, 2)) * work,
        .share = meets_edge ? fmin(1, scores / (double)p->queries / (double)p->keys) : 1,
        .keys = p->keys,
        .width = width_of(p, 0)};
    const sp_dtype dtype = p->site->operands[0]->dtype;
    return (sp_attention_round){
        .repeats = 1,
        .kernel_seconds = sp_attention_seconds(cluster, shape, dtype, bytes) +
                          (calls * KERNELS_OF_CALL - 1) * cluster->launch_seconds,
        .kernel_host_seconds = calls * HOST_OPS_OF_CALL * cluster->host_op_seconds};
}

/* Passes */

/* As the simulator finds it, where the links are free and the host is ahead. */
static double seconds_of_round(const sp_cluster *cluster, const sp_attention_round *round)
{
    double now = round->kernel_seconds, arrival = 0;
    for (int i = 0; i < round->message_count; i++) {
        const double seconds = round->messages[i].seconds;
        arrival += seconds;
        const double exposed = fmax(0, arrival - now);
        now += exposed + (1 - cluster->overlap) * fmax(0, seconds - exposed);
    }
    return now;
}

static void add_round(const pricer *p, sp_attention_pass *pass, sp_attention_round round)
{
    if (round.repeats <= 0)
        return;
    *SP_PUSH(p->arena, &pass->rounds) = round;
    pass->seconds += round.repeats * seconds_of_round(p->network->cluster, &round);
    pass->host_seconds += round.repeats * round.kernel_host_seconds;
    for (int i = 0; i < round.message_count; i++)
        pass->host_seconds +=
            round.repeats * sp_collective_host_seconds(p->network->cluster, round.messages[i].kind);
}

static sp_attention_round beside(sp_attention_round round, sp_attention_message message)
{
    round.messages[round.message_count++] = message;
    return round;
}

static sp_attention_round repeated(sp_attention_round round, int repeats)
{
    round.repeats = repeats;
    return round;
}

static void wait_for(const pricer *p, sp_attention_pass *pass, sp_attention_message message)
{
    add_round(p, pass, beside((sp_attention_round){.repeats = 1}, message));
}

/* To where they are worked on, or back. In a group of odd size, one rank trades with itself. */
static void move_rows(const pricer *p, sp_attention_pass *pass, rows r)
{
    if (p->priced->way == SP_ATTENTION_HEADS)
        wait_for(p, pass, all_to_all(p, r));
    else if (p->priced->is_balanced && r.shortest > 1)
        wait_for(p, pass, passing(p, r, r.shortest / 2, p->members - p->members % 2));
}

static void go_round(const pricer *p, sp_attention_pass *pass, bool is_backward)
{
    const double all = all_scores(p);
    const double own = p->priced->is_balanced || p->q.length != p->kv.length
                           ? all / p->members
                           : fmin(all, scores_in_band(p, p->queries, p->keys, p->queries));
    const sp_attention_round first = step_of(p, own, true, is_backward);
    if (!p->hops) {
        add_round(p, pass, first);
        return;
    }
    const sp_attention_round later =
        step_of(p, (all - own) / p->hops, !p->priced->is_balanced, is_backward);
    const sp_attention_message keys = passing(p, p->kv, p->kv.longest, p->members);
    add_round(p, pass, beside(first, keys));
    if (!is_backward) {
        add_round(p, pass, repeated(beside(later, keys), p->hops - 1));
        add_round(p, pass, later);
        return;
    }
    const sp_attention_message sums =
        passing(p, times(p->kv, (int64_t)p->widening), p->kv.longest, p->members);
    add_round(p, pass, repeated(beside(later, keys), p->hops > 1));
    add_round(p, pass, repeated(beside(beside(later, sums), keys), p->hops - 2));
    add_round(p, pass, p->hops > 1 ? beside(later, sums) : later);
    wait_for(p, pass, sums);
}

/* In backward, their gradients go back too. */
static void meet_keys(const pricer *p, sp_attention_pass *pass, bool is_backward)
{
    const sp_attention_way way = p->priced->way;
    const rows sent =
        way == SP_ATTENTION_HEADS ? times(p->kv, p->key_heads * p->members / p->kv.heads) : p->kv;
    if (way == SP_ATTENTION_GATHER)
        wait_for(p, pass, with_all(p, SP_STEP_GATHER));
    else
        move_rows(p, pass, sent);
    if (way == SP_ATTENTION_RING)
        go_round(p, pass, is_backward);
    else
        add_round(p, pass, step_of(p, all_scores(p), true, is_backward));
    if (is_backward && way == SP_ATTENTION_GATHER)
        wait_for(p, pass, with_all(p, SP_STEP_REDUCE_SCATTER));
    else if (is_backward)
        move_rows(p, pass, sent);
}

/* Joining key and value, clearing and casting the sums, and packing the rows that move. */
static double copying_seconds(const pricer *p, bool is_backward)
{
    const double q = p->q.bytes, y = p->y.bytes, kv = p->key_bytes;
    const double summed = is_backward ? q + kv : y;
    const double moved = is_backward ? 2 * (q + y + kv) : q + y + kv;
    const bool moves = p->priced->way == SP_ATTENTION_HEADS || p->priced->is_balanced;
    const double bytes =
        (is_backward ? 4 : 2) * p->kv.bytes + (2 * p->widening + 1) * summed + 2 * moves * moved;
    return sp_memory_seconds(p->network->cluster, bytes);
}

static void price_pass(const pricer *p, sp_attention_pass *pass, bool is_backward)
{
    pass->seconds = pass->copying_seconds = copying_seconds(p, is_backward);
    move_rows(p, pass, p->q);
    for (int i = 0; i < 2 && is_backward; i++) /* the result, and its gradient */
        move_rows(p, pass, p->y);
    meet_keys(p, pass, is_backward);
    move_rows(p, pass, is_backward ? p->q : p->y);
}

/* Memory */

/* What the largest call of a kernel allocates, its results included. */
static double call_bytes(const pricer *p, bool is_backward)
{
    const sp_attention_kernel kernel = p->sequence->kernel;
    const bool is_halved = p->priced->is_balanced;
    double queries = (double)p->queries / (1 + is_halved);
    double keys = (double)p->keys / (1 + (is_halved && p->priced->way == SP_ATTENTION_RING));
    /* The other kernels take a causal mask's diagonal in a call of its own. */
    if (kernel != SP_ATTENTION_FLASH && p->sequence->highest <= 0 && keys >= 2 * queries)
        keys -= queries;
    if (kernel == SP_ATTENTION_MATH || p->sequence->runs_in_tiles)
        queries = fmin(queries, SP_QUERY_TILE);
    keys = fmin(keys, queries + (double)p->sequence->highest - (double)p->sequence->lowest);
    if (kernel == SP_ATTENTION_MATH)
        keys = fmin(keys, (double)sp_key_tile(p->network->cluster->is_gpu));
    const double q = p->q.bytes * queries / (double)p->queries;
    const double kv = p->key_bytes * fmax(1, keys) / (double)p->keys;
    const double results = is_backward ? q + kv : p->y.bytes * queries / (double)p->queries;
    const double places = (double)p->batch * queries * fmax(1, keys);
    const double spread =
        p->heads > p->key_heads ? kv * (double)p->heads / (double)p->key_heads : 0;
    if (kernel == SP_ATTENTION_MATH) {
        const bool is_capped = p->sequence->is_capped;
        const double copy = is_capped ? 1 : p->widening;
        const int score = sp_bytes_of_score(p->site->operands[0]->dtype, is_capped, is_backward);
        /* A product spreads key or value over the query's heads. The scores go before the last. */
        return copy * spread / 2 + fmax(places * (double)p->heads * score, copy * results);
    }
    const double mask = p->sequence->runs_in_tiles ? places * (2 + element_bytes(p)) : 0;
    if (kernel == SP_ATTENTION_CPU_FLASH)
        return results + mask;
    /* CUDA's sum the query's gradient in float32, and give each of its heads their own keys'. */
    const int copies = is_backward + (kernel == SP_ATTENTION_EFFICIENT);
    /* Repeated keys are gone by the time that their gradients are summed. */
    const double later = copies == 2 && spread > 0 ? kv : 0;
    return results - later + mask + copies * spread + is_backward * p->widening * q;
}

/* The keys that a rank holds at once, their gradients, and a kernel's own. */
static double working_bytes(const pricer *p, bool is_backward)
{
    const double kv = p->key_bytes, call = call_bytes(p, is_backward);
    const double sums = is_backward ? p->widening * kv : 0;
    if (p->priced->way != SP_ATTENTION_RING) {
        const bool lands_in_place = p->network->cluster->is_gpu && p->batch == 1;
        return fmax(kv + sums + call, (lands_in_place ? 2 : 3) * kv);
    }
    /* Sums stay at home, leave, arrive and are made; keys are in use, and arrive. */
    if (p->hops > 1)
        return 4 * sums + (is_backward && p->hops == 2 ? 1 : 2) * kv + call;
    return p->hops ? fmax(3 * sums, fmax(2 * kv + sums, kv + 2 * sums) + call) : kv + sums + call;
}

static int64_t whole_bytes(double bytes)
{
    return (int64_t)fmin(ceil(fmax(0, bytes)), (double)SP_MOST_BYTES);
}

static void count_scratch(const pricer *p)
{
    const sp_rule *rule = p->site->rule;
    const double q = p->q.bytes, y = p->y.bytes, kv = p->kv.bytes, wide = p->widening;
    const bool moves = p->priced->way == SP_ATTENTION_HEADS || p->priced->is_balanced;
    const double forward = moves * q + wide * y + fmax(working_bytes(p, false), (wide > 1) * y);
    const double backward =
        moves * (q + 2 * y) + wide * q + fmax(working_bytes(p, true), kv + (wide > 1) * q);
    const double keys = kv * (double)width_of(p, 1) / (double)(width_of(p, 1) + width_of(p, 2));
    /* The rule of a call that would hold all scores does not know that these are saved. */
    const double unstated = !rule->operands[0].saved * q + !rule->operands[1].saved * keys +
                            !rule->operands[2].saved * (kv - keys) + !rule->outputs[0].saved * y;
    int64_t *bytes = p->priced->scratch_bytes;
    bytes[SP_SCRATCH_FORWARD] = whole_bytes(forward - y);
    bytes[SP_SCRATCH_BACKWARD] = whole_bytes(backward - q - kv);
    bytes[SP_SCRATCH_SAVED] = whole_bytes(wide * y / (double)width_of(p, 2) +
                                          (sp_site_has_backward(p->site) ? unstated : 0));
}

const sp_split_attention *sp_price_split_attention(sp_arena *arena, const sp_network *network,
                                                   const sp_op_site *site,
                                                   const sp_layout *const *layouts,
                                                   sp_attention_way way, bool is_balanced)
{
    sp_split_attention *priced = SP_NEW(arena, sp_split_attention, 1);
    *priced = (sp_split_attention){way, is_balanced, sp_axes_of_dim(layouts[0], SP_SEQUENCE_DIM)};
    pricer p = {arena, network, site, site->rule->sequence, priced};
    measure(&p, layouts);
    price_pass(&p, &priced->forward, false);
    if (sp_site_has_backward(site))
        price_pass(&p, &priced->backward, true);
    count_scratch(&p);
    return priced;
}

sp_step_list sp_attention_steps(sp_arena *arena, const sp_split_attention *attention,
                                const sp_attention_pass *pass)
{
    sp_step_list steps = {0};
    for (int r = 0; r < pass->rounds.count; r++) {
        const sp_attention_round *round = &pass->rounds.items[r];
        for (int i = 0; i < round->repeats * round->message_count; i++) {
            const sp_attention_message *message = &round->messages[i % round->message_count];
            *SP_PUSH(arena, &steps) = (sp_step){.kind = message->kind,
                                                .axes = attention->axes,
                                                .bytes = message->bytes,
                                                .seconds = message->seconds};
        }
    }
    return steps;
}

/* Scaled dot-product attention: q[..., l, e], k[..., s, e] and v[..., s, w] give y[..., l, w]. */
#include "daemon/planner/ops/attention_memory.h"

#include <math.h>
#include <pthread.h>
#include <string.h>

/* Query heads are [key heads, group]. */
static void bind_grouped_heads(sp_builder *b, sp_attention *a)
{
    const int q_dim = a->q->rank - 3, k_dim = a->k->rank - 3, v_dim = a->v->rank - 3;
    const sp_size heads = a->q->size[q_dim], shared = a->k->size[k_dim];
    const sp_size value_heads = a->v->size[v_dim];
    sp_require(b,
               shared.value > 0 && value_heads.value > 0 &&
                   sp_size_divides(b->symbols, shared, heads) &&
                   sp_size_divides(b->symbols, value_heads, heads),
               "the heads of key and value must divide the %s heads of query", sp_show(b, heads));
    if (!sp_equal(b, shared, value_heads)) {
        sp_rule_carry(b, a->q, q_dim, a->y, SP_FACTOR_WHOLE);
        return;
    }
    const int kv = sp_rule_dim(b, a->k, k_dim, SP_FACTOR_PASS);
    sp_rule_bind(a->v, v_dim, kv);
    sp_rule_append_pair(b, a->y, kv, sp_rule_factor(b, sp_over(b, heads, shared), SP_FACTOR_PASS));
    sp_rule_align(b, a->q, q_dim, a->y, a->y->rank - 1);
}

static void bind_batch(sp_builder *b, sp_attention *a, bool may_group)
{
    sp_tensor *all[] = {a->q, a->k, a->v};
    for (int i = 0; i < 3; i++) {
        sp_require_rank(b, all[i], may_group ? 3 : 2, SP_MAX_RANK);
        sp_require_same_dtype(b, all[i], a->q);
    }
    bool grouped = false;
    for (int i = 1; i < 3 && may_group; i++)
        grouped =
            grouped || !sp_equal(b, all[i]->size[all[i]->rank - 3], a->q->size[a->q->rank - 3]);
    sp_rule_broadcast(b, all, 3, grouped ? 3 : 2, a->y);
    a->is_grouped = grouped;
    if (grouped)
        bind_grouped_heads(b, a);
}

/* With an empty operand, PyTorch checks no sizes and returns zeros. */
static bool is_degenerate(const sp_attention *a)
{
    const bool empty =
        sp_tensor_is_empty(a->q) || sp_tensor_is_empty(a->k) || sp_tensor_is_empty(a->v);
    return empty && a->q->rank >= 2 && a->k->rank >= 2 && a->v->rank >= 2 &&
           a->k->dtype == a->q->dtype && a->v->dtype == a->q->dtype;
}

/* The integral of min(max(t, 0), keys) up to `end`. */
static double keys_up_to(double end, double keys)
{
    const double rising = fmin(fmax(end, 0), keys);
    return rising * rising / 2 + keys * fmax(end - keys, 0);
}

/* A band is widest for the first queries, the middle ones or the last. */
double sp_busiest_share(const sp_band *band, double length, double queries)
{
    double most = 0;
    for (int place = 0; place <= 2; place++) {
        const double first = (length - queries) * place / 2, end = first + queries;
        most = fmax(most, keys_up_to(end + band->highest, band->keys) -
                              keys_up_to(first + band->highest, band->keys) -
                              keys_up_to(end + band->lowest - 1, band->keys) +
                              keys_up_to(first + band->lowest - 1, band->keys));
    }
    return most > 0 ? fmin(1, most / (queries * band->keys)) : 1;
}

double sp_band_share(const sp_rule *rule, int64_t queries)
{
    return sp_busiest_share(rule->band, (double)rule->factors[rule->band->queries].size.value,
                            (double)queries);
}

/* Kernels skip the keys outside a band, except the one that holds all scores. */
static void describe_band(sp_builder *b, const sp_attention *a, sp_attention_kernel kernel)
{
    const double length = (double)b->factors[a->length].size.value;
    const double keys = (double)b->factors[a->keys].size.value;
    const bool skips = kernel != SP_ATTENTION_MATH || a->is_merged;
    const bool has_tiles = sp_attention_runs_in_tiles(a, kernel) || kernel == SP_ATTENTION_MATH;
    const double overhang = has_tiles ? SP_QUERY_TILE / 2.0 : 0;
    const double lowest = a->has_lowest && skips ? (double)a->lowest.value : -length;
    const double highest = a->has_highest && skips ? (double)a->highest.value : keys;
    const sp_band band = {.queries = a->length,
                          .keys = keys,
                          .lowest = fmin(fmax(lowest - overhang, -length), keys),
                          .highest = fmin(fmax(highest + overhang, -length), keys),
                          .slices_need_mask = !skips || b->call->device == SP_ANY_DEVICE,
                          .slices_are_merged = skips && !a->is_merged && b->call->device != SP_GPU};
    b->rule->band = sp_copy(b->arena, &band, 1, sizeof band);
    b->rule->flop_share = sp_busiest_share(&band, length, length);
}

/* Blocks of keys are merged by our own backward, which knows bands and vectors only. */
static const char *obstacle_to_splitting_keys(const sp_builder *b, const sp_attention *a)
{
    if (a->caller != SP_CALLS_PYTORCHS_OP && a->caller != SP_CALLS_OUR_OP)
        return "it calls one kernel by its name";
    if (a->drops)
        return "it has dropout";
    if (a->mask)
        return "its mask is dense";
    if (sp_arg_given(b, "scale") && !(sp_arg_real(b, "scale") > 0))
        return "its scale is not positive";
    const sp_size *q = a->q->size, *k = a->k->size, *v = a->v->size;
    bool is_usual = a->q->rank == 4 && a->k->rank == 4 && a->v->rank == 4 &&
                    sp_size_same(q[SP_BATCH_DIM], k[SP_BATCH_DIM]) &&
                    (a->is_grouped || sp_size_same(q[SP_HEADS_DIM], k[SP_HEADS_DIM]));
    for (int d = 0; d < SP_WIDTH_DIM && is_usual; d++)
        is_usual = sp_size_same(k[d], v[d]);
    return is_usual ? NULL
                    : "its operands are not all batch x heads x sequence x width, or one of "
                      "them is broadcast";
}

static void describe_sequence(sp_builder *b, const sp_attention *a)
{
    sp_sequence *sequence = SP_NEW(b->arena, sp_sequence, 1);
    b->rule->sequence = sequence;
    *sequence = (sp_sequence){a->length, a->keys, obstacle_to_splitting_keys(b, a)};
    if (sequence->obstacle)
        return;
    const int64_t length = a->q->size[SP_SEQUENCE_DIM].value;
    const int64_t keys = a->k->size[SP_SEQUENCE_DIM].value;
    sequence->lowest = a->has_lowest ? sp_min(sp_max(a->lowest.value, -length), keys) : -length;
    sequence->highest = a->has_highest ? sp_min(sp_max(a->highest.value, -length), keys) : keys;
    sp_attention ours = *a;
    ours.caller = SP_CALLS_OUR_OP;
    sequence->kernel = sp_attention_kernel_of(b, &ours);
    sequence->is_capped = a->is_capped;
    sequence->always_holds_scores = a->is_merged && sequence->kernel == SP_ATTENTION_MATH;
    /* Only short documents run in tiles, and those take less than a long one. */
    sequence->runs_in_tiles = a->has_lowest && sequence->kernel != SP_ATTENTION_FLASH;
}

/* Batch x keys, where the batch may be 1. */
static void bind_vector(sp_builder *b, const sp_attention *a, sp_tensor *vector)
{
    if (!vector)
        return;
    sp_require_rank(b, vector, 2, 2);
    sp_require(b, sp_dtype_class_of(vector->dtype) < SP_FLOATING, "%s must not be floating",
               vector->name);
    if (!sp_always(vector->size[0], 1))
        sp_rule_align(b, vector, 0, a->y, 0);
    sp_rule_match(b, vector, 1, a->keys);
    sp_rule_save(vector);
}

static void bind_scores(sp_builder *b, sp_attention *a)
{
    a->scores = *a->y;
    a->keys = sp_rule_carry(b, a->k, a->k->rank - 2, &a->scores, SP_FACTOR_WHOLE);
    const int features = sp_rule_dim(b, a->q, a->q->rank - 1, SP_FACTOR_WHOLE);
    const int width = sp_rule_carry(b, a->v, a->v->rank - 1, a->y, SP_FACTOR_WHOLE);
    sp_rule_align(b, a->k, a->k->rank - 1, a->q, a->q->rank - 1);
    sp_rule_align(b, a->v, a->v->rank - 2, a->k, a->k->rank - 2);
    sp_rule_align_broadcast(b, a->mask, &a->scores);
    sp_rule_align_broadcast(b, a->sinks, &a->scores);
    sp_rule_save(a->sinks);
    bind_vector(b, a, a->key_mask);
    bind_vector(b, a, a->segments);
    sp_rule_no_empty_shard(b, a->rows);
    sp_rule_count_flops(b, a->rows | sp_only(a->keys) | sp_only(features));
    sp_rule_count_flops(b, a->rows | sp_only(a->keys) | sp_only(width));
}

static sp_attention read_attention(sp_builder *b)
{
    sp_attention a = {
        .q = sp_arg_at(b, 0),
        .k = sp_arg_at(b, 1),
        .v = sp_arg_at(b, 2),
        .mask = sp_arg_tensor(b, sp_arg_given(b, "attn_bias") ? "attn_bias" : "attn_mask"),
        .key_mask = sp_arg_tensor(b, "key_mask"),
        .segments = sp_arg_tensor(b, "segments"),
        .sinks = sp_arg_tensor(b, "sinks"),
        .has_lowest = sp_arg_given(b, "lowest"),
        .has_highest = sp_arg_given(b, "highest") || sp_arg_flag(b, "is_causal"),
        .lowest = sp_arg_size(b, "lowest"),
        .highest = sp_arg_size(b, "highest"),
        .caller = (sp_attention_caller)b->variant,
        .drops = sp_arg_real(b, "dropout_p") > 0};
    sp_require_floating(b, a.q);
    sp_require(b,
               !a.mask || a.mask->dtype == SP_BOOL || a.mask->dtype == SP_FLOAT32 ||
                   a.mask->dtype == a.q->dtype,
               "attn_mask must be bool, float32 or of query's dtype");
    for (int i = 0; i < 3 && a.caller != SP_CALLS_PYTORCHS_OP && a.caller != SP_CALLS_CPU_KERNEL;
         i++)
        sp_require_rank(b, sp_arg_at(b, i), 4, 4);
    if (a.caller == SP_CALLS_FLASH_KERNEL) /* its causal mask ends at the bottom right */
        a.highest = sp_minus(b, a.k->size[2], a.q->size[2]);
    if (a.sinks) {
        sp_require_floating(b, a.sinks);
        sp_require_rank(b, a.sinks, 4, 4);
        for (int d = 0; d < 4; d++)
            sp_require_size(b, a.sinks, d, d == SP_HEADS_DIM ? a.q->size[d] : sp_constant(1));
    }
    if (a.caller == SP_CALLS_OUR_OP) {
        sp_require(b, !a.mask || !(a.key_mask || a.segments || a.has_lowest || a.has_highest),
                   "attn_mask cannot go with another kind of mask");
        sp_require(b, !a.key_mask || a.key_mask->dtype == SP_BOOL, "key_mask must be bool");
        if (a.segments)
            sp_require_size(b, a.q, 2, a.k->size[2]);
    }
    return a;
}

static void add_bookkeeping(sp_builder *b, sp_dtype dtype, int rank, int64_t size)
{
    sp_tensor *t = sp_rule_output(b, dtype);
    t->detached = true;
    if (rank)
        sp_rule_extend(b, t, sp_constant(size));
}

/* The log of each row's sum of exponentials, and the state of the generator. A plan has no use for
 * the results that are None or numbers. */
static void add_kernels_results(sp_builder *b, const sp_attention *a)
{
    enum { EFFICIENT_ROW_BLOCK = 32 };
    sp_tensor *sums = sp_rule_output_like(b, a->y, sp_accumulator_dtype(a->q->dtype));
    sums->detached = sums->rule.saved = true;
    sp_require(b, !sp_arg_flag(b, "return_debug_mask"), "return_debug_mask must be False");
    if (a->caller == SP_CALLS_FLASH_KERNEL) {
        add_bookkeeping(b, SP_UINT64, 1, 2);
        add_bookkeeping(b, SP_UINT64, 0, 0);
        add_bookkeeping(b, a->q->dtype, 1, 0);
    } else if (a->caller != SP_CALLS_CPU_KERNEL) {
        add_bookkeeping(b, SP_INT64, 0, 0);
        add_bookkeeping(b, SP_INT64, 0, 0);
    }
    if (a->caller == SP_CALLS_CUDNN_KERNEL)
        sp_rule_extend(b, sums, sp_constant(1));
    if (a->caller == SP_CALLS_EFFICIENT_KERNEL) {
        const sp_size block = sp_constant(EFFICIENT_ROW_BLOCK);
        sums->rule.dim[2].count = 0;
        sums->size[2] = sp_arg_flag(b, "compute_log_sumexp")
                            ? sp_times(b, sp_over_up(b, sums->size[2], block), block)
                            : sp_constant(0);
    }
}

static void bind_attention(sp_builder *b, sp_attention a)
{
    const bool is_kernel = a.caller >= SP_CALLS_CPU_KERNEL;
    a.y = sp_rule_output(b, a.q->dtype);
    if (!is_kernel && is_degenerate(&a)) {
        for (int d = 0; d < a.q->rank; d++)
            sp_rule_extend(b, a.y, d < a.q->rank - 1 ? a.q->size[d] : a.v->size[a.v->rank - 1]);
        return;
    }
    const bool is_placed = a.has_lowest || a.has_highest || a.segments;
    const bool needs_all_queries =
        a.caller == SP_CALLS_EFFICIENT_KERNEL || (is_placed && (is_kernel || a.mask));
    bind_batch(b, &a, a.caller != SP_CALLS_PYTORCHS_OP || sp_arg_flag(b, "enable_gqa"));
    a.length = sp_rule_carry(b, a.q, a.q->rank - 2, a.y,
                             needs_all_queries ? SP_FACTOR_WHOLE : SP_FACTOR_PASS);
    a.rows = sp_rule_factors_of(a.y);
    if (is_kernel)
        add_kernels_results(b, &a);
    bind_scores(b, &a);

    const sp_attention_kernel kernel = sp_attention_kernel_of(b, &a);
    if (is_placed) {
        describe_band(b, &a, kernel);
        sp_rule_rewrite(b, SP_REWRITE_CAUSAL_OFFSET, sp_only(a.length));
    }
    if (a.drops)
        sp_rule_rewrite(b, SP_REWRITE_RANDOM, a.rows);
    describe_sequence(b, &a);
    sp_attention_account_memory(b, &a, kernel);
}

static void attention_rule(sp_builder *b)
{
    bind_attention(b, read_attention(b));
}

static void merged_rule(sp_builder *b)
{
    sp_attention a = read_attention(b);
    a.is_merged = true;
    a.is_capped = sp_arg_given(b, "cap");
    sp_require(b, !a.is_capped || sp_arg_real(b, "cap") > 0, "cap must be positive");
    bind_attention(b, a);
}

/* Its functions of batch, head, query and key are told where a shard's batch and heads start. The
 * tensors that they read stay whole. */
static void flex_rule(sp_builder *b)
{
    sp_attention a = read_attention(b);
    a.y = sp_rule_output(b, a.q->dtype);
    sp_require_size(b, a.k, 0, a.q->size[0]);
    sp_require_size(b, a.v, 1, a.k->size[1]);
    bind_batch(b, &a, true);
    a.length = sp_rule_carry(b, a.q, 2, a.y, SP_FACTOR_WHOLE);
    a.rows = sp_rule_factors_of(a.y);
    if (sp_arg_flag(b, "returns_sums"))
        sp_rule_output_like(b, a.y, sp_accumulator_dtype(a.q->dtype))->rule.saved = true;
    bind_scores(b, &a);

    const sp_dim_factors *heads = &a.y->rule.dim[1];
    const int64_t group =
        heads->count > 1 ? sp_size_fix(b->symbols, b->factors[heads->factor[1]].size) : 1;
    if (heads->count > 1)
        sp_rule_keep_whole(b, sp_only(heads->factor[1]));
    if (heads->count)
        sp_rule_rewrite(b, SP_REWRITE_OFFSET_ARGUMENT, sp_only(heads->factor[0]), "first_head",
                        group);
    sp_rule_rewrite(b, SP_REWRITE_OFFSET_ARGUMENT, sp_rule_factors_of_dim(a.y, 0), "first_row", 1);
    int count = sp_arg(b, "blocks")->list.count;
    sp_tensor **blocks = count ? sp_arg_tensors(b, "blocks", &count) : NULL;
    for (int i = 0; i < count; i++) {
        sp_require_rank(b, blocks[i], 3, 4);
        for (int d = 0; d < 2; d++)
            if (!sp_always(blocks[i]->size[d], 1))
                sp_rule_align(b, blocks[i], d, a.y, d);
    }
    for (int i = 0; i < b->call->operand_count; i++)
        sp_rule_save(&b->operands[i]);
    describe_sequence(b, &a);
    sp_attention_account_memory(b, &a, sp_attention_kernel_of(b, &a));
}

static const sp_op_row rows[] = {
    {"scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, "
     "float dropout_p=0.0, bool is_causal=False, *, float? scale=None, bool enable_gqa=False)",
     attention_rule, SP_CALLS_PYTORCHS_OP, .autocast = SP_AUTOCAST_LOWER},
    {"_scaled_dot_product_flash_attention_for_cpu(Tensor query, Tensor key, Tensor value, float "
     "dropout_p=0.0, bool is_causal=False, *, Tensor? attn_mask=None, float? scale=None)",
     attention_rule, SP_CALLS_CPU_KERNEL},
    {"_scaled_dot_product_flash_attention(Tensor query, Tensor key, Tensor value, float "
     "dropout_p=0.0, bool is_causal=False, bool return_debug_mask=False, *, float? scale=None)",
     attention_rule, SP_CALLS_FLASH_KERNEL, .autocast = SP_AUTOCAST_LOWER},
    {"_scaled_dot_product_efficient_attention(Tensor query, Tensor key, Tensor value, Tensor? "
     "attn_bias, bool compute_log_sumexp, float dropout_p=0.0, bool is_causal=False, *, float? "
     "scale=None)",
     attention_rule, SP_CALLS_EFFICIENT_KERNEL},
    {"_scaled_dot_product_cudnn_attention(Tensor query, Tensor key, Tensor value, Tensor? "
     "attn_bias, bool compute_log_sumexp, float dropout_p=0.0, bool is_causal=False, bool "
     "return_debug_mask=False, *, float? scale=None)",
     attention_rule, SP_CALLS_CUDNN_KERNEL},
};
SP_FAMILY(attention, "Attention", rows);

static const sp_op_row runtime_rows[] = {
    {"attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float "
     "dropout_p=0.0, float? scale=None, Tensor? key_mask=None, Tensor? segments=None, SymInt? "
     "lowest=None, SymInt? highest=None)",
     attention_rule, SP_CALLS_OUR_OP, .autocast = SP_AUTOCAST_LOWER},
    {"flex_attention(Tensor query, Tensor key, Tensor value, Tensor[] blocks, Tensor[] captured, "
     "str settings, bool is_compiled, bool returns_sums, SymInt first_row=0, SymInt first_head=0)",
     flex_rule, SP_CALLS_FLEX, .autocast = SP_AUTOCAST_LOWER_THREE},
    {"merged_attention(Tensor query, Tensor key, Tensor value, Tensor? sinks=None, float? "
     "cap=None, "
     "float? scale=None, Tensor? key_mask=None, Tensor? segments=None, SymInt? lowest=None, "
     "SymInt? highest=None)",
     merged_rule, SP_CALLS_OUR_OP, .autocast = SP_AUTOCAST_LOWER_THREE},
};
static sp_op runtime_ops[] = {{SP_ATTENTION_OP, &runtime_rows[0]},
                              {"shardplan.flex_attention.default", &runtime_rows[1]},
                              {SP_MERGED_ATTENTION_OP, &runtime_rows[2]}};

static void read_runtime_schemas(void)
{
    static sp_parameter parameters[SP_COUNT_OF(runtime_ops)][SP_MAX_PARAMETERS];
    for (int i = 0; i < SP_COUNT_OF(runtime_ops); i++)
        runtime_ops[i].schema = (sp_schema){
            sp_schema_parse(sp_op_schema(&runtime_ops[i]), parameters[i]), parameters[i]};
}

const sp_op *sp_op_of_runtime(const char *name)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_runtime_schemas);
    for (int i = 0; i < SP_COUNT_OF(runtime_ops); i++)
        if (strcmp(name, runtime_ops[i].name) == 0)
            return &runtime_ops[i];
    return NULL;
}

/* Scaled dot-product attention: q[..., l, e], k[..., s, e] and v[..., s, w] give y[..., l, w]. */
#include "daemon/planner/ops/builder.h"

typedef struct attention {
    sp_tensor *q, *k, *v, *mask, *y;
    sp_tensor scores; /* [..., l, s]; never an output */
} attention;

/* Query heads are [key heads, group]. */
static void bind_grouped_heads(sp_builder *b, attention *a)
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

static void bind_batch(sp_builder *b, attention *a, bool may_group)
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
    if (grouped)
        bind_grouped_heads(b, a);
}

/* Whether PyTorch has a kernel that never holds the scores. */
static bool is_fused(const attention *a)
{
    return a->q->rank == 4 && a->k->rank == 4 && a->v->rank == 4 &&
           sp_size_same(a->q->size[0], a->k->size[0]) &&
           sp_size_same(a->q->size[3], a->v->size[3]) && !(a->mask && a->mask->requires_grad);
}

static void account_memory(sp_builder *b, attention *a, sp_factor_set rows)
{
    const sp_dtype accumulator = sp_accumulator_dtype(a->q->dtype);
    const bool converts_mask = a->mask && a->mask->dtype == SP_BOOL;
    if (!is_fused(a)) {
        /* The probabilities, and scaled copies of query and key. */
        const sp_factor_set scores = sp_rule_factors_of(&a->scores);
        const int bytes = sp_dtype_bytes(accumulator);
        sp_rule_save_like(b, &a->scores, accumulator);
        sp_rule_intermediate(b, sp_rule_factors_of(a->q), bytes);
        sp_rule_intermediate(b, sp_rule_factors_of(a->k), bytes);
        sp_rule_save(a->v);
        sp_rule_scratch(b, scores, sp_rule_has_backward(b) ? bytes : 2 * bytes, SP_SCRATCH_FORWARD);
        sp_rule_scratch(b, scores, 2 * bytes, SP_SCRATCH_BACKWARD);
        return;
    }
    b->rule->kernel = SP_KERNEL_FUSED_ATTENTION;
    b->rule->result_order = SP_ORDER_HEADS_INSIDE;
    a->q->rule.saved = a->k->rule.saved = a->v->rule.saved = a->y->rule.saved = true;
    if (b->outputs.count == 1)
        sp_rule_scratch(b, rows, sp_dtype_bytes(accumulator), SP_SCRATCH_SAVED);
    if (converts_mask)
        sp_rule_intermediate(b, sp_rule_factors_of(a->mask), sp_dtype_bytes(a->q->dtype));
    else
        sp_rule_save(a->mask);
}

/* With an empty operand, PyTorch checks no sizes and returns zeros. */
static bool is_degenerate(const attention *a)
{
    const bool empty =
        sp_tensor_is_empty(a->q) || sp_tensor_is_empty(a->k) || sp_tensor_is_empty(a->v);
    return empty && a->q->rank >= 2 && a->k->rank >= 2 && a->v->rank >= 2 &&
           a->k->dtype == a->q->dtype && a->v->dtype == a->q->dtype;
}

enum { RETURNS_STATISTICS = 1 };

static void attention_rule(sp_builder *b)
{
    attention a = {sp_arg_at(b, 0), sp_arg_at(b, 1), sp_arg_at(b, 2),
                   sp_arg_tensor(b, "attn_mask")};
    const bool causal = sp_arg_flag(b, "is_causal"), is_kernel = b->variant & RETURNS_STATISTICS;
    sp_require_floating(b, a.q);
    sp_require(b,
               !a.mask || a.mask->dtype == SP_BOOL || a.mask->dtype == SP_FLOAT32 ||
                   a.mask->dtype == a.q->dtype,
               "attn_mask must be bool, float32 or of query's dtype");
    a.y = sp_rule_output(b, a.q->dtype);
    if (!is_kernel && is_degenerate(&a)) {
        for (int d = 0; d < a.q->rank; d++)
            sp_rule_extend(b, a.y, d < a.q->rank - 1 ? a.q->size[d] : a.v->size[a.v->rank - 1]);
        return;
    }
    bind_batch(b, &a, is_kernel || sp_arg_flag(b, "enable_gqa"));
    const int length = sp_rule_carry(b, a.q, a.q->rank - 2, a.y,
                                     causal && is_kernel ? SP_FACTOR_WHOLE : SP_FACTOR_PASS);
    const sp_factor_set rows = sp_rule_factors_of(a.y);
    if (is_kernel) {
        sp_tensor *statistics = sp_rule_output_like(b, a.y, sp_accumulator_dtype(a.q->dtype));
        statistics->detached = statistics->rule.saved = true;
    }
    a.scores = *a.y;
    const int keys = sp_rule_carry(b, a.k, a.k->rank - 2, &a.scores, SP_FACTOR_WHOLE);
    const int features = sp_rule_dim(b, a.q, a.q->rank - 1, SP_FACTOR_WHOLE);
    const int width = sp_rule_carry(b, a.v, a.v->rank - 1, a.y, SP_FACTOR_WHOLE);
    sp_rule_align(b, a.k, a.k->rank - 1, a.q, a.q->rank - 1);
    sp_rule_align(b, a.v, a.v->rank - 2, a.k, a.k->rank - 2);
    sp_rule_align_broadcast(b, a.mask, &a.scores);
    sp_rule_no_empty_shard(b, rows);

    sp_rule_count_flops(b, rows | sp_only(keys) | sp_only(features));
    sp_rule_count_flops(b, rows | sp_only(keys) | sp_only(width));
    if (causal) {
        b->rule->flop_share = 0.5;
        sp_rule_rewrite(b, SP_REWRITE_CAUSAL_OFFSET, sp_only(length));
    }
    if (sp_arg_real(b, "dropout_p") > 0)
        sp_rule_rewrite(b, SP_REWRITE_RANDOM, rows);
    account_memory(b, &a, rows);
}

static const sp_op_row rows[] = {
    {"scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, "
     "float dropout_p=0.0, bool is_causal=False, *, float? scale=None, bool enable_gqa=False)",
     attention_rule, .autocast = SP_AUTOCAST_LOWER},
    {"_scaled_dot_product_flash_attention_for_cpu(Tensor query, Tensor key, Tensor value, float "
     "dropout_p=0.0, bool is_causal=False, *, Tensor? attn_mask=None, float? scale=None)",
     attention_rule, RETURNS_STATISTICS},
};
SP_FAMILY(attention, "Attention", rows);

/* Matrix and vector products. */
#include "daemon/planner/ops/builder.h"

/* What every product of x and w shares, once its factors are bound. */
static void finish_product(sp_builder *b, sp_tensor *x, sp_tensor *w, sp_tensor *bias,
                           sp_factor_set contracted)
{
    const sp_tensor *y = b->outputs.items[0];
    if (y->dtype == SP_BOOL)
        sp_rule_keep_whole(b, contracted);
    if (contracted)
        sp_rule_count_flops(b, sp_rule_factors_of(y) | contracted);
    sp_rule_align_broadcast(b, bias, y);
    sp_rule_add_once(b, bias, contracted);
    sp_rule_linear(b, x, bias);
    sp_rule_linear(b, w, bias);
    sp_rule_save_for(x, w);
    sp_rule_save_for(w, x);
}

/* y[..., n] = x[..., k] · w[n, k] + bias[n] */
static void linear_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *w = sp_arg_at(b, 1), *bias = sp_arg_tensor(b, "bias");
    sp_require_rank(b, x, 1, SP_MAX_RANK);
    sp_require_rank(b, w, 1, 2);
    sp_require_same_dtype(b, w, x);
    const int last = x->rank - 1;
    sp_require(b, sp_equal(b, w->size[w->rank - 1], x->size[last]),
               "weight has %s input features, input has %s", sp_show(b, w->size[w->rank - 1]),
               sp_show(b, x->size[last]));
    sp_tensor *y = sp_rule_output(b, x->dtype);
    sp_rule_pass(b, x, 0, last, y);
    sp_rule_pass(b, w, 0, w->rank - 1, y);
    const int k = sp_rule_dim(b, x, last, SP_FACTOR_REDUCE);
    sp_rule_bind(w, w->rank - 1, k);
    finish_product(b, x, w, bias, sp_only(k));
    b->rule->named_weight = 1;
}

/* y[..., m, n] = x[..., m, k] · w[..., k, n] + bias, where a vector has no m or n */
static void multiply(sp_builder *b, sp_tensor *x, sp_tensor *w, sp_tensor *bias)
{
    sp_require_same_dtype(b, w, x);
    sp_tensor *y = sp_rule_output(b, sp_arg_dtype(b, "out_dtype", x->dtype));
    sp_rule_broadcast(b, (sp_tensor *[]){x, w}, 2, 2, y);
    if (x->rank > 1)
        sp_rule_carry(b, x, x->rank - 2, y, SP_FACTOR_PASS);
    if (w->rank > 1)
        sp_rule_carry(b, w, w->rank - 1, y, SP_FACTOR_PASS);
    const int k = sp_rule_dim(b, x, x->rank - 1, SP_FACTOR_REDUCE);
    sp_rule_align(b, w, w->rank > 1 ? w->rank - 2 : 0, x, x->rank - 1);
    finish_product(b, x, w, bias, sp_only(k));
}

static void matmul_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *w = sp_arg_at(b, 1);
    sp_require_rank(b, x, 1, SP_MAX_RANK);
    sp_require_rank(b, w, 1, SP_MAX_RANK);
    multiply(b, x, w, NULL);
}

#define RANKS(left, right) ((left) | (right) << 2)
enum { ADDS = 16 }; /* the first argument is added to the product of the next two */

static void fixed_rank_rule(sp_builder *b)
{
    const int first = b->variant & ADDS ? 1 : 0;
    const int left = b->variant & 3, right = b->variant >> 2 & 3;
    sp_tensor *x = sp_arg_at(b, first), *w = sp_arg_at(b, first + 1);
    sp_tensor *bias = first ? sp_arg_at(b, 0) : NULL;
    sp_require_rank(b, x, left, left);
    sp_require_rank(b, w, right, right);
    sp_require_same_dtype(b, bias, x);
    if (left == 3)
        sp_require_size(b, w, 0, x->size[0]);
    multiply(b, x, w, bias);
}

static void outer_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *w = sp_arg_at(b, 1);
    sp_require_rank(b, x, 1, 1);
    sp_require_rank(b, w, 1, 1);
    sp_tensor *y = sp_rule_output(b, sp_promote(b, x->dtype, w->dtype));
    sp_rule_pass(b, x, 0, 1, y);
    sp_rule_pass(b, w, 0, 1, y);
    finish_product(b, x, w, NULL, 0);
}

/* Lets a factor that two tensors share be split only into whole blocks. */
static void split_in_blocks(sp_builder *b, int factor, int block, sp_tensor *const users[2])
{
    const sp_size size = b->factors[factor].size;
    if (size.expr || size.value % block != 0) {
        sp_rule_keep_whole(b, sp_only(factor));
        return;
    }
    b->factors[factor].size = sp_constant(size.value / block);
    const int within = sp_rule_factor(b, sp_constant(block), SP_FACTOR_WHOLE);
    for (int i = 0; i < 2; i++)
        for (int d = 0; d < users[i]->rank; d++)
            if (sp_rule_factors_of_dim(users[i], d) & sp_only(factor))
                sp_rule_bind(users[i], d, within);
}

/* One matrix product for each group. A 3-D operand has a matrix a group; `offs` cuts a 2-D one
 * into groups, along the dimension that the other operand's matrices do not share. */
static void grouped_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *w = sp_arg_at(b, 1), *ends = sp_arg_tensor(b, "offs");
    sp_require_rank(b, x, 2, 3);
    sp_require_rank(b, w, 2, 3);
    sp_require_rank(b, ends, 1, 1);
    sp_require_floating(b, x);
    sp_require_same_dtype(b, w, x);
    sp_require(b, (ends != NULL) == (x->rank == 2 || w->rank == 2),
               "offs must be given if, and only if, an operand has 2 dimensions");
    sp_require(b, !ends || ends->dtype == SP_INT32, "offs must be int32");
    sp_require(b, !sp_arg_given(b, "bias"), "a bias is not supported");
    sp_require(b, sp_arg_dtype(b, "out_dtype", x->dtype) == x->dtype, "out_dtype must be self's");
    sp_tensor *y = sp_rule_output(b, x->dtype);
    if (!ends) {
        sp_rule_carry(b, x, 0, y, SP_FACTOR_PASS);
        sp_rule_align(b, w, 0, x, 0);
    } else if (x->rank == w->rank) {
        sp_rule_carry(b, ends, 0, y, SP_FACTOR_WHOLE);
    } else {
        sp_require_size(b, x->rank == 3 ? x : w, 0, ends->size[0]);
    }
    sp_rule_carry(b, x, x->rank - 2, y, x->rank < w->rank ? SP_FACTOR_WHOLE : SP_FACTOR_PASS);
    const int n =
        sp_rule_carry(b, w, w->rank - 1, y, w->rank < x->rank ? SP_FACTOR_WHOLE : SP_FACTOR_PASS);
    const bool k_is_cut = x->rank == 2 && w->rank == 2;
    const int k = sp_rule_dim(b, x, x->rank - 1, k_is_cut ? SP_FACTOR_WHOLE : SP_FACTOR_REDUCE);
    sp_rule_align(b, w, w->rank - 2, x, x->rank - 1);
    finish_product(b, x, w, NULL, sp_only(k));
    if (k_is_cut && y->size[0].value > 0)
        b->rule->flops /= (double)y->size[0].value;
    sp_rule_save(ends);
    /* The kernel wants every stride to be a multiple of 16 bytes. */
    split_in_blocks(b, n, 16 / sp_dtype_bytes(x->dtype), (sp_tensor *[]){w, y});
    split_in_blocks(b, k, 16 / sp_dtype_bytes(x->dtype), (sp_tensor *[]){x, w});
    sp_rule_no_empty_shard(b, SP_ALL_FACTORS);
}

static const sp_op_row rows[] = {
    {"linear(Tensor input, Tensor weight, Tensor? bias=None)", linear_rule,
     .autocast = SP_AUTOCAST_LOWER},
    {"matmul(Tensor self, Tensor other)", matmul_rule, .autocast = SP_AUTOCAST_LOWER},
    {"dot(Tensor self, Tensor tensor)", fixed_rank_rule, RANKS(1, 1),
     .autocast = SP_AUTOCAST_WIDEST},
    {"mv(Tensor self, Tensor vec)", fixed_rank_rule, RANKS(2, 1), .autocast = SP_AUTOCAST_LOWER},
    {"mm(Tensor self, Tensor mat2)", fixed_rank_rule, RANKS(2, 2), .autocast = SP_AUTOCAST_LOWER},
    {"bmm(Tensor self, Tensor mat2)", fixed_rank_rule, RANKS(3, 3), .autocast = SP_AUTOCAST_LOWER},
    {"addmv(Tensor self, Tensor mat, Tensor vec, *, Scalar beta=1, Scalar alpha=1)",
     fixed_rank_rule, RANKS(2, 1) | ADDS, .in_place = "addmv_", .autocast = SP_AUTOCAST_LOWER},
    {"addmm(Tensor self, Tensor mat1, Tensor mat2, *, Scalar beta=1, Scalar alpha=1)",
     fixed_rank_rule, RANKS(2, 2) | ADDS, .in_place = "addmm_", .autocast = SP_AUTOCAST_LOWER},
    {"baddbmm(Tensor self, Tensor batch1, Tensor batch2, *, Scalar beta=1, Scalar alpha=1)",
     fixed_rank_rule, RANKS(3, 3) | ADDS, .in_place = "baddbmm_", .autocast = SP_AUTOCAST_LOWER},
    {"outer(Tensor self, Tensor vec2)", outer_rule},
    {"_grouped_mm(Tensor self, Tensor mat2, Tensor? offs=None, Tensor? bias=None, ScalarType? "
     "out_dtype=None)",
     grouped_rule},
};
SP_FAMILY(products, "Matrix products", rows);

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
    sp_rule_product_kernel(b, x, w, contracted);
    sp_rule_align_broadcast(b, bias, y);
    sp_rule_add_once(b, bias, contracted);
    sp_rule_linear(b, x, bias);
    sp_rule_linear(b, w, bias);
    sp_rule_save_for(x, w);
    sp_rule_save_for(w, x);
}

/* Sums over one dimension of each. */
static sp_factor_set contract(sp_builder *b, sp_tensor *x, int x_dim, sp_tensor *w, int w_dim)
{
    const int factor = sp_rule_dim(b, x, x_dim, SP_FACTOR_REDUCE);
    sp_rule_align(b, w, w_dim, x, x_dim);
    return sp_only(factor);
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
    finish_product(b, x, w, bias, contract(b, x, last, w, w->rank - 1));
    b->rule->named_weight = 1;
}

/* The kernel takes one batch dimension. An operand that has only some of the batch's cannot be
 * viewed so, and it is its expanded copy that is kept: the keys of multi-query attention. */
static void copy_if_partly_broadcast(sp_builder *b, sp_tensor *t, sp_factor_set batch)
{
    const sp_factor_set own = sp_rule_factors_of(t);
    if (!(own & batch) || !(batch & ~own))
        return;
    sp_rule_scratch(b, own | batch, sp_dtype_bytes(t->dtype),
                    t->rule.saved ? SP_SCRATCH_SAVED : SP_SCRATCH_FORWARD);
    t->rule.saved = false;
}

/* y[..., m, n] = x[..., m, k] · w[..., k, n] + bias, where a vector has no m or n */
static void multiply(sp_builder *b, sp_tensor *x, sp_tensor *w, sp_tensor *bias)
{
    sp_require_same_dtype(b, w, x);
    sp_tensor *y = sp_rule_output(b, sp_arg_dtype(b, "out_dtype", x->dtype));
    sp_rule_broadcast(b, (sp_tensor *[]){x, w}, 2, 2, y);
    sp_factor_set batch = 0;
    for (int d = 0; d < y->rank; d++)
        batch |= sp_always(y->size[d], 1) ? 0 : sp_rule_factors_of_dim(y, d);
    if (x->rank > 1)
        sp_rule_carry(b, x, x->rank - 2, y, SP_FACTOR_PASS);
    if (w->rank > 1)
        sp_rule_carry(b, w, w->rank - 1, y, SP_FACTOR_PASS);
    finish_product(b, x, w, bias, contract(b, x, x->rank - 1, w, w->rank > 1 ? w->rank - 2 : 0));
    copy_if_partly_broadcast(b, x, batch);
    copy_if_partly_broadcast(b, w, batch);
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
    const int first = b->variant & ADDS ? 1 : 0;
    sp_tensor *x = sp_arg_at(b, first), *w = sp_arg_at(b, first + 1);
    sp_tensor *bias = first ? sp_arg_at(b, 0) : NULL;
    sp_require_rank(b, x, 1, 1);
    sp_require_rank(b, w, 1, 1);
    sp_tensor *y = sp_rule_output(b, sp_result_type(b, (sp_tensor *[]){x, w, bias}, 3));
    sp_rule_pass(b, x, 0, 1, y);
    sp_rule_pass(b, w, 0, 1, y);
    finish_product(b, x, w, bias, 0);
}

/* The sum of a batch of products. */
static void summed_batch_rule(sp_builder *b)
{
    sp_tensor *bias = sp_arg_at(b, 0), *x = sp_arg_at(b, 1), *w = sp_arg_at(b, 2);
    sp_require_rank(b, x, 3, 3);
    sp_require_rank(b, w, 3, 3);
    sp_require_same_dtype(b, w, x);
    sp_require_same_dtype(b, bias, x);
    sp_tensor *y = sp_rule_output(b, x->dtype);
    sp_rule_pass(b, x, 1, 2, y);
    sp_rule_pass(b, w, 2, 3, y);
    finish_product(b, x, w, bias, contract(b, x, 0, w, 0) | contract(b, x, 2, w, 1));
}

/* Passes the dimensions that no contraction has bound. */
static void pass_the_rest(sp_builder *b, sp_tensor *t, sp_dim_set contracted, sp_tensor *y)
{
    for (int d = 0; d < t->rank; d++)
        if (!(contracted >> d & 1))
            sp_rule_pass(b, t, d, d + 1, y);
}

static void tensordot_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *w = sp_arg_at(b, 1), *y = sp_rule_output(b, x->dtype);
    const sp_sizes left = sp_arg_sizes(b, "dims_self"), right = sp_arg_sizes(b, "dims_other");
    sp_require_same_dtype(b, w, x);
    sp_require(b, left.count == right.count && left.count <= sp_min(x->rank, w->rank),
               "dims_self and dims_other must pair up dimensions of the two tensors");
    pass_the_rest(b, x, sp_arg_dims(b, "dims_self", x->rank), y);
    pass_the_rest(b, w, sp_arg_dims(b, "dims_other", w->rank), y);
    sp_factor_set contracted = 0;
    for (int i = 0; i < left.count; i++) {
        const int x_dim = sp_wrap_dim(b, left.at[i].value, x->rank);
        const int w_dim = sp_wrap_dim(b, right.at[i].value, w->rank);
        if (!sp_always(x->size[x_dim], 1) && !sp_always(w->size[w_dim], 1))
            contracted |= contract(b, x, x_dim, w, w_dim);
    }
    finish_product(b, x, w, NULL, contracted);
}

static void inner_rule(sp_builder *b)
{
    sp_tensor *both[] = {sp_arg_at(b, 0), sp_arg_at(b, 1)}, *x = both[0], *w = both[1];
    sp_tensor *y = sp_rule_output(b, sp_result_type(b, both, 2));
    const int contracts = x->rank > 0 && w->rank > 0;
    if (contracts)
        sp_require_same_dtype(b, w, x);
    sp_rule_pass(b, x, 0, x->rank - contracts, y);
    sp_rule_pass(b, w, 0, w->rank - contracts, y);
    finish_product(b, x, w, NULL, contracts ? contract(b, x, x->rank - 1, w, w->rank - 1) : 0);
}

/* y[..., n] = x1[..., i] · w[n, i, j] · x2[..., j] + bias[n] */
static void bilinear_rule(sp_builder *b)
{
    sp_tensor *sides[] = {sp_arg_at(b, 0), sp_arg_at(b, 1), sp_arg_at(b, 2)}, *w = sides[2];
    sp_tensor *bias = sp_arg_tensor(b, "bias"), *y = sp_rule_output(b, w->dtype);
    const int last = sides[0]->rank - 1;
    sp_require_rank(b, sides[0], 1, SP_MAX_RANK);
    sp_require_rank(b, sides[1], last + 1, last + 1);
    sp_require_rank(b, w, 3, 3);
    sp_rule_pass(b, sides[0], 0, last, y);
    for (int d = 0; d < last; d++)
        sp_rule_align(b, sides[1], d, y, d);
    sp_rule_pass(b, w, 0, 1, y);
    const sp_factor_set contracted =
        contract(b, sides[0], last, w, 1) | contract(b, sides[1], last, w, 2);
    sp_rule_count_flops(b, SP_ALL_FACTORS);
    sp_require_rank(b, bias, 1, 1);
    sp_rule_align(b, bias, 0, y, last);
    sp_rule_add_once(b, bias, contracted);
    for (int i = 0; i < 3; i++) {
        sp_require_same_dtype(b, sides[i], w);
        sp_rule_linear(b, sides[i], bias);
        sp_rule_save(sides[i]);
    }
    sp_rule_no_empty_shard(b, SP_ALL_FACTORS);
}

/* Each dimension of the result is x's times w's. */
static void kronecker_rule(sp_builder *b)
{
    sp_tensor *both[] = {sp_arg_at(b, 0), sp_arg_at(b, 1)};
    sp_tensor *y = sp_rule_output(b, sp_promote(b, both[0]->dtype, both[1]->dtype));
    for (int back = (int)sp_max(both[0]->rank, both[1]->rank); back > 0; back--) {
        int factors[2];
        for (int i = 0; i < 2; i++)
            factors[i] = back <= both[i]->rank
                             ? sp_rule_dim(b, both[i], both[i]->rank - back, SP_FACTOR_PASS)
                             : sp_rule_factor(b, sp_constant(1), SP_FACTOR_PASS);
        sp_rule_append_pair(b, y, factors[0], factors[1]);
    }
    finish_product(b, both[0], both[1], NULL, 0);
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

/* Whether the matrices lie by rows or by columns is not known here, so either will do. */
static void require_aligned(sp_builder *b, const sp_tensor *t, int block)
{
    bool aligned = false;
    for (int d = t->rank - 1; d >= t->rank - 2 && !aligned; d--)
        aligned =
            t->size[d].value > 0 && sp_size_divides(b->symbols, sp_constant(block), t->size[d]);
    sp_require(b, aligned, "the rows or the columns of %s must take a multiple of 16 bytes",
               t->name);
}

/* One matrix product for each group. A 3-D operand has a matrix a group; `offs` cuts a 2-D one
 * into groups, along the dimension that the other operand's matrices do not share. */
static void grouped_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *w = sp_arg_at(b, 1), *ends = sp_arg_tensor(b, "offs");
    sp_require_rank(b, x, 2, 3);
    sp_require_rank(b, w, 2, 3);
    sp_require_rank(b, ends, 1, 1);
    sp_require(b, x->dtype == SP_BFLOAT16 || x->dtype == SP_FLOAT16 || x->dtype == SP_FLOAT32,
               "self must be bfloat16, float16 or float32");
    sp_require_same_dtype(b, w, x);
    const int block = 16 / sp_dtype_bytes(x->dtype);
    require_aligned(b, x, block);
    require_aligned(b, w, block);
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
    const int m = sp_rule_carry(b, x, x->rank - 2, y, SP_FACTOR_PASS);
    if (x->rank < w->rank)
        sp_rule_rewrite(b, SP_REWRITE_GROUP_ENDS, sp_only(m), "offs");
    const int n =
        sp_rule_carry(b, w, w->rank - 1, y, w->rank < x->rank ? SP_FACTOR_WHOLE : SP_FACTOR_PASS);
    const bool k_is_cut = x->rank == 2 && w->rank == 2;
    const int k = sp_rule_dim(b, x, x->rank - 1, k_is_cut ? SP_FACTOR_WHOLE : SP_FACTOR_REDUCE);
    if (!k_is_cut) /* where it is, only `offs` says how much of each is read */
        sp_rule_align(b, w, w->rank - 2, x, x->rank - 1);
    finish_product(b, x, w, NULL, sp_only(k));
    if (k_is_cut && y->size[0].value > 0)
        b->rule->flops /= (double)y->size[0].value;
    sp_rule_save(ends);
    /* The kernel wants every stride to be a multiple of 16 bytes. */
    split_in_blocks(b, n, block, (sp_tensor *[]){w, y});
    split_in_blocks(b, k, block, (sp_tensor *[]){x, w});
    sp_rule_no_empty_shard(b, SP_ALL_FACTORS);
}

/* Whether a scale is one number, or one for each of `size` along its dimension `dim`. */
static bool scales_lines(sp_builder *b, const sp_tensor *scale, int dim, sp_size size)
{
    return sp_always(sp_tensor_elements(b, scale, 0, scale->rank), 1) ||
           (scale->rank == 2 && sp_always(scale->size[!dim], 1) &&
            sp_equal(b, scale->size[dim], size));
}

/* A product of 8-bit floats, each with a scale. Scales of blocks lie in an order of the kernel's
 * own, so with those nothing is split. */
static void scaled_rule(sp_builder *b)
{
    enum { ALIGNMENT = 16 };
    sp_tensor *x = sp_arg_at(b, 0), *w = sp_arg_at(b, 1), *bias = sp_arg_tensor(b, "bias");
    sp_tensor *scales[] = {sp_arg_at(b, 2), sp_arg_at(b, 3)};
    sp_require_rank(b, x, 2, 2);
    sp_require_rank(b, w, 2, 2);
    sp_require_floating(b, x);
    sp_require_floating(b, w);
    sp_tensor *y = sp_rule_output(b, sp_arg_dtype(b, "out_dtype", x->dtype));
    sp_rule_carry(b, x, 0, y, SP_FACTOR_PASS);
    const int n = sp_rule_carry(b, w, 1, y, SP_FACTOR_PASS);
    const int k = sp_rule_dim(b, x, 1, SP_FACTOR_REDUCE);
    sp_rule_align(b, w, 0, x, 1);
    sp_rule_align_broadcast(b, bias, y);
    sp_rule_count_flops(b, sp_rule_factors_of(y) | sp_only(k));
    sp_rule_product_kernel(b, x, w, sp_only(k));
    sp_rule_add_once(b, bias, sp_only(k));
    if (!scales_lines(b, scales[0], 0, y->size[0]) || !scales_lines(b, scales[1], 1, y->size[1])) {
        sp_rule_keep_whole(b, SP_ALL_FACTORS);
        return;
    }
    /* Partial sums would each be rounded to 8 bits. */
    if (sp_dtype_bytes(y->dtype) == 1)
        sp_rule_keep_whole(b, sp_only(k));
    split_in_blocks(b, n, ALIGNMENT, (sp_tensor *[]){w, y});
    split_in_blocks(b, k, ALIGNMENT, (sp_tensor *[]){x, w});
    sp_rule_no_empty_shard(b, SP_ALL_FACTORS);
    for (int i = 0; i < 2; i++)
        if (scales[i]->rank == 2 && !sp_always(scales[i]->size[i], 1))
            scales[i]->rule.dim[i] = y->rule.dim[i];
    if (bias && bias->rank && !sp_always(bias->size[bias->rank - 1], 1))
        bias->rule.dim[bias->rank - 1] = y->rule.dim[1];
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
    {"_scaled_mm(Tensor self, Tensor mat2, Tensor scale_a, Tensor scale_b, Tensor? bias=None, "
     "Tensor? scale_result=None, ScalarType? out_dtype=None, bool use_fast_accum=False)",
     scaled_rule},
    {"_grouped_mm(Tensor self, Tensor mat2, Tensor? offs=None, Tensor? bias=None, ScalarType? "
     "out_dtype=None)",
     grouped_rule},
    {"linalg_matmul(Tensor self, Tensor other)", matmul_rule, .autocast = SP_AUTOCAST_LOWER},
    {"vdot(Tensor self, Tensor other)", fixed_rank_rule, RANKS(1, 1),
     .autocast = SP_AUTOCAST_WIDEST},
    {"addr(Tensor self, Tensor vec1, Tensor vec2, *, Scalar beta=1, Scalar alpha=1)", outer_rule,
     ADDS, .autocast = SP_AUTOCAST_LOWER},
    {"addbmm(Tensor self, Tensor batch1, Tensor batch2, *, Scalar beta=1, Scalar alpha=1)",
     summed_batch_rule, .autocast = SP_AUTOCAST_LOWER},
    {"tensordot(Tensor self, Tensor other, int[] dims_self, int[] dims_other)", tensordot_rule,
     .autocast = SP_AUTOCAST_WIDEST},
    {"inner(Tensor self, Tensor other)", inner_rule},
    {"bilinear(Tensor input1, Tensor input2, Tensor weight, Tensor? bias=None)", bilinear_rule,
     .autocast = SP_AUTOCAST_WIDEST},
    {"kron(Tensor self, Tensor other)", kronecker_rule},
};
SP_FAMILY(products, "Matrix products", rows);

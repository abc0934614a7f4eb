/* Distances, angles and products between vectors that lie along one dimension. */
#include "daemon/planner/ops/builder.h"

/* Two tensors of vectors, broadcast against each other. */
typedef struct vectors {
    sp_tensor *both[2], shape;
    int dim;
    sp_dtype dtype;
} vectors;

static vectors read_vectors(sp_builder *b, int64_t dim, sp_factor_kind kind)
{
    vectors v = {{sp_arg_at(b, 0), sp_arg_at(b, 1)}};
    sp_rule_broadcast(b, v.both, 2, 0, &v.shape);
    v.dim = sp_wrap_dim(b, dim, v.shape.rank);
    v.dtype = sp_result_type(b, v.both, 2);
    if (v.shape.rank)
        b->factors[v.shape.rule.dim[v.dim].factor[0]].kind = kind;
    return v;
}

/* One number for each pair of vectors. */
static sp_tensor *add_numbers(sp_builder *b, const vectors *v)
{
    sp_tensor *y = sp_rule_output(b, v->dtype);
    for (int d = 0; d < v->shape.rank; d++) {
        if (d != v->dim)
            sp_rule_append(b, y, v->shape.rule.dim[d].factor[0]);
        else if (sp_arg_flag(b, "keepdim"))
            sp_rule_extend(b, y, sp_constant(1));
    }
    return y;
}

static void save_as_product(sp_builder *b, sp_tensor *const both[2])
{
    for (int i = 0; i < 2; i++) {
        sp_rule_save_for(both[i], both[1 - i]);
        sp_rule_linear(b, both[i]);
    }
}

static void dot_rule(sp_builder *b)
{
    const vectors v = read_vectors(b, sp_arg_int(b, "dim"), SP_FACTOR_REDUCE);
    sp_require_floating(b, v.both[0]);
    sp_require_same_dtype(b, v.both[1], v.both[0]);
    add_numbers(b, &v);
    save_as_product(b, v.both);
}

static void cosine_rule(sp_builder *b)
{
    const vectors v = read_vectors(b, sp_arg_int(b, "dim"), SP_FACTOR_WHOLE);
    sp_require(b, sp_is_floating(v.dtype), "the operands must be floating point");
    add_numbers(b, &v);
    for (int i = 0; i < 2; i++) {
        sp_rule_save(v.both[i]);
        sp_rule_intermediate(b, sp_rule_factors_of(&v.shape), sp_dtype_bytes(v.dtype));
    }
}

static void pairwise_rule(sp_builder *b)
{
    vectors v = read_vectors(b, -1, SP_FACTOR_WHOLE);
    v.dtype = sp_floating_dtype(v.dtype);
    sp_rule_save(add_numbers(b, &v));
    sp_rule_intermediate(b, sp_rule_factors_of(&v.shape), sp_dtype_bytes(v.dtype));
}

/* Without a dimension, it takes the first of size 3. */
static void cross_rule(sp_builder *b)
{
    const sp_tensor *x = sp_arg_at(b, 0);
    sp_require_rank(b, x, 1, SP_MAX_RANK);
    sp_require_rank(b, sp_arg_at(b, 1), x->rank, x->rank);
    sp_require_same_dtype(b, sp_arg_at(b, 1), x);
    int64_t dim = sp_arg_int(b, "dim");
    const bool searches = !sp_arg_given(b, "dim");
    while (searches && dim < x->rank - 1 && !sp_is(b, x->size[dim], 3))
        dim++;
    const vectors v = read_vectors(b, dim, SP_FACTOR_WHOLE);
    for (int i = 0; i < 2; i++)
        sp_require_size(b, v.both[i], v.dim, sp_constant(3));
    for (int d = 0; searches && d < v.dim; d++) /* a shard of it could have size 3 */
        sp_rule_keep_whole(b, sp_rule_factors_of_dim(&v.shape, d));
    sp_rule_output_like(b, &v.shape, v.dtype);
    save_as_product(b, v.both);
}

/* y[..., m, n] is the distance from x1[..., m, :] to x2[..., n, :]. */
static void all_pairs_rule(sp_builder *b)
{
    sp_tensor *both[] = {sp_arg_at(b, 0), sp_arg_at(b, 1)}, *y = sp_rule_output(b, both[0]->dtype);
    for (int i = 0; i < 2; i++) {
        sp_require_rank(b, both[i], 2, SP_MAX_RANK);
        sp_require_floating(b, both[i]);
    }
    sp_require(b, sp_arg_real(b, "p") >= 0, "p must not be negative");
    sp_rule_broadcast(b, both, 2, 2, y);
    for (int i = 0; i < 2; i++) {
        sp_rule_carry(b, both[i], both[i]->rank - 2, y, SP_FACTOR_PASS);
        sp_rule_save(both[i]);
    }
    sp_rule_dim(b, both[0], both[0]->rank - 1, SP_FACTOR_WHOLE);
    sp_rule_align(b, both[1], both[1]->rank - 1, both[0], both[0]->rank - 1);
    sp_rule_no_empty_shard(b, SP_ALL_FACTORS);
    sp_rule_save(y);
    sp_rule_temporary_like(b, y, y->dtype);
}

static const sp_op_row rows[] = {
    {"linalg_vecdot(Tensor x, Tensor y, *, int dim=-1)", dot_rule, .autocast = SP_AUTOCAST_LOWER},
    {"cosine_similarity(Tensor x1, Tensor x2, int dim=1, float eps=1e-08)", cosine_rule,
     .autocast = SP_AUTOCAST_FLOAT32},
    {"pairwise_distance(Tensor x1, Tensor x2, float p=2.0, float eps=1e-06, bool keepdim=False)",
     pairwise_rule, .autocast = SP_AUTOCAST_FLOAT32},
    {"cross(Tensor self, Tensor other, int? dim=None)", cross_rule, .autocast = SP_AUTOCAST_WIDEST},
    {"linalg_cross(Tensor self, Tensor other, *, int dim=-1)", cross_rule},
    {"cdist(Tensor x1, Tensor x2, float p=2.0, int? compute_mode=None)", all_pairs_rule,
     .autocast = SP_AUTOCAST_FLOAT32},
    {"_cdist_forward(Tensor x1, Tensor x2, float p, int? compute_mode)", all_pairs_rule},
};
SP_FAMILY(distances, "Distances", rows);

/* Ops whose results have a size that only the data decides. */
#include "daemon/planner/ops/builder.h"

static sp_size count_of_selected(sp_builder *b, const sp_tensor *t)
{
    return sp_size_unknown(b->symbols, 0, sp_tensor_elements(b, t, 0, t->rank).value);
}

static void nonzero_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *y = sp_rule_output(b, SP_INT64);
    sp_rule_extend(b, y, count_of_selected(b, x));
    sp_rule_extend(b, y, sp_constant(x->rank));
}

/* One vector of positions for each dimension. */
static void nonzero_columns_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *y = sp_rule_output(b, SP_INT64);
    sp_rule_append(b, y, sp_rule_factor(b, count_of_selected(b, x), SP_FACTOR_WHOLE));
    for (int d = 1; d < x->rank; d++)
        sp_rule_output_like(b, y, SP_INT64);
}

static void masked_select_rule(sp_builder *b)
{
    sp_tensor *both[] = {sp_arg_at(b, 0), sp_arg_at(b, 1)}, shape = {0};
    sp_require(b, both[1]->dtype == SP_BOOL, "mask must be bool");
    sp_rule_broadcast(b, both, 2, 0, &shape);
    sp_rule_keep_whole(b, SP_ALL_FACTORS);
    sp_rule_extend(b, sp_rule_output(b, both[0]->dtype), count_of_selected(b, &shape));
    both[0]->rule.saved = both[1]->rule.saved = true;
}

static void bincount_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *weights = sp_arg_tensor(b, "weights");
    const int64_t least = sp_arg_int(b, "minlength");
    sp_require_rank(b, x, 1, 1);
    sp_require_rank(b, weights, 1, 1);
    sp_require(b, sp_dtype_class_of(x->dtype) == SP_INTEGRAL, "self must hold integers");
    sp_require(b, least >= 0, "minlength must not be negative");
    sp_require_size(b, weights, 0, x->size[0]);
    const sp_dtype dtype = !weights                       ? SP_INT64
                           : weights->dtype == SP_FLOAT32 ? SP_FLOAT32
                                                          : SP_FLOAT64;
    sp_rule_extend(b, sp_rule_output(b, dtype), sp_size_unknown(b->symbols, least, INT64_MAX));
}

/* The distinct values, each element's place among them, and their counts. */
static void unique_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    const sp_size count = count_of_selected(b, x), none = sp_constant(0);
    const bool counts = sp_arg_flag(b, "return_counts");
    sp_rule_extend(b, sp_rule_output(b, x->dtype), count);
    if (sp_arg_flag(b, "return_inverse") || counts)
        sp_rule_along(b, x, SP_INT64, SP_ALL_DIMS, SP_FACTOR_WHOLE);
    else
        sp_rule_extend(b, sp_rule_output(b, SP_INT64), none);
    sp_rule_extend(b, sp_rule_output(b, SP_INT64), counts ? count : none);
}

/* The sum of `repeats`. */
static sp_size repeated_length(sp_builder *b, const sp_tensor *repeats)
{
    sp_require_index(b, repeats);
    sp_require_rank(b, repeats, 0, 1);
    return sp_arg_given(b, "output_size") ? sp_arg_size(b, "output_size")
                                          : sp_size_unknown(b->symbols, 0, INT64_MAX);
}

static void repeat_positions_rule(sp_builder *b)
{
    const sp_tensor *repeats = sp_arg_at(b, 0);
    sp_rule_extend(b, sp_rule_output(b, repeats->dtype), repeated_length(b, repeats));
}

static void repeat_each_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *y = sp_rule_output(b, x->dtype);
    const sp_size length = repeated_length(b, sp_arg_at(b, 1));
    if (sp_arg_given(b, "dim") && x->rank > 0) {
        const int dim = sp_arg_dim(b, "dim", x->rank);
        sp_rule_pass(b, x, 0, dim, y);
        sp_rule_resize(b, x, dim, y, length);
        sp_rule_pass(b, x, dim + 1, x->rank, y);
    } else {
        sp_rule_extend(b, y, length);
    }
    sp_rule_linear(b, x);
}

static const sp_op_row rows[] = {
    {"nonzero(Tensor self)", nonzero_rule},
    {"nonzero_numpy(Tensor self)", nonzero_columns_rule},
    {"where(Tensor condition)", nonzero_columns_rule},
    {"masked_select(Tensor self, Tensor mask)", masked_select_rule},
    {"argwhere(Tensor self)", nonzero_rule},
    {"bincount(Tensor self, Tensor? weights=None, SymInt minlength=0)", bincount_rule},
    {"_unique2(Tensor self, bool sorted=True, bool return_inverse=False, bool return_counts=False)",
     unique_rule},
    {"repeat_interleave.Tensor(Tensor repeats, *, SymInt? output_size=None)",
     repeat_positions_rule},
    {"repeat_interleave.self_Tensor(Tensor self, Tensor repeats, int? dim=None, *, SymInt? "
     "output_size=None)",
     repeat_each_rule},
};
SP_FAMILY(selections, "Data-dependent sizes", rows);

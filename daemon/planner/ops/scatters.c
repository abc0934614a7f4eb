/* Ops that give a copy of a tensor with elements written, or added, by index or by mask. */
#include "daemon/planner/ops/lookups.h"

enum { ADDS = 1 };

/* The factors run over the updates. Only sums of updates can be made in parts. */
static void combine_updates(sp_builder *b, sp_tensor *x, sp_factor_set updates, bool adds)
{
    for (int f = 0; f < b->factor_count; f++)
        if (updates & sp_only(f) && b->factors[f].kind != SP_FACTOR_WHOLE)
            b->factors[f].kind = adds ? SP_FACTOR_REDUCE : SP_FACTOR_WHOLE;
    if (adds)
        sp_rule_add_once(b, x, updates);
}

static void check_reduce(sp_builder *b)
{
    static const char *const older[] = {"add", "multiply", NULL};
    static const char *const newer[] = {"sum", "prod", "mean", "amax", "amin", NULL};
    const bool is_newer = sp_arg_given(b, "include_self");
    for (const char *const *name = is_newer ? newer : older; *name; name++)
        if (sp_arg_is(b, "reduce", *name))
            return;
    sp_refuse(b, "reduce must be %s",
              is_newer ? "'sum', 'prod', 'mean', 'amax' or 'amin'" : "'add' or 'multiply'");
}

static void scatter_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *index = sp_arg_at(b, 2), *source = sp_arg_tensor(b, "src");
    const int dim = sp_arg_dim(b, "dim", x->rank);
    const bool reduces = sp_arg_given(b, "reduce");
    if (reduces)
        check_reduce(b);
    sp_require_same_dtype(b, source, x);
    if (!sp_tensor_is_empty(index)) {
        sp_require_index(b, index);
        sp_require_index_rank(b, x, index);
        if (source)
            sp_require_index_rank(b, source, index);
        for (int d = 0; d < index->rank; d++) {
            sp_rule_dim(b, index, d, SP_FACTOR_PASS);
            if (d != dim)
                sp_rule_align_index(b, x, index, d);
            if (source)
                sp_rule_align_index(b, source, index, d);
        }
        combine_updates(b, x, index->rank ? sp_rule_factors_of_dim(index, dim) : 0,
                        b->variant & ADDS);
    }
    if (x->rank)
        sp_rule_dim(b, x, dim, SP_FACTOR_WHOLE);
    sp_tensor *y = sp_rule_output_like(b, x, x->dtype);
    sp_rule_save(index);
    if (sp_arg_given(b, "include_self")) {
        x->rule.saved = y->rule.saved = true;
        sp_rule_save(source);
    }
    if (source && !reduces)
        sp_rule_linear(b, x, source);
}

/* index_add, index_copy and index_fill: whole slices along one dimension. */
static void index_slices_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *index = sp_arg_at(b, 2), *source = sp_arg_tensor(b, "source");
    const int dim = sp_arg_dim(b, "dim", x->rank);
    sp_require_index(b, index);
    sp_require_rank(b, index, 0, 1);
    sp_rule_along(b, x, x->dtype, 1U << dim, SP_FACTOR_WHOLE);
    sp_rule_save(index);
    if (!source)
        return;
    sp_require_same_dtype(b, source, x);
    sp_require_rank(b, source, x->rank, x->rank);
    for (int d = 0; d < x->rank; d++)
        if (d != dim)
            sp_rule_align(b, source, d, x, d);
    if (x->rank && index->rank) {
        sp_rule_match(b, source, dim, sp_rule_dim(b, index, 0, SP_FACTOR_PASS));
        combine_updates(b, x, sp_rule_factors_of(index), b->variant & ADDS);
    } else if (x->rank) {
        sp_require_size(b, source, dim, sp_constant(1));
    } else if (index->rank) {
        sp_require_size(b, index, 0, sp_constant(1));
    }
    sp_rule_save_for(source, source);
    if (sp_arg_given(b, "reduce"))
        x->rule.saved = source->rule.saved = b->outputs.items[0]->rule.saved = true;
    else
        sp_rule_linear(b, x, source);
}

static bool has_one_mask(sp_builder *b)
{
    int count, masks = 0, given = 0;
    sp_tensor **indices = sp_arg_tensors(b, "indices", &count);
    for (int i = 0; i < count; i++) {
        given += indices[i] != NULL;
        masks += indices[i] && indices[i]->dtype == SP_BOOL;
    }
    return given == 1 && masks == 1;
}

static void index_put_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *values = sp_arg_at(b, 2), selected = {0};
    /* One value under one mask runs as masked_fill, which converts it. */
    if (!values->is_number && (values->rank > 0 || !has_one_mask(b)))
        sp_require_same_dtype(b, values, x);
    const sp_factor_set updates = sp_rule_index(b, x, &selected).factors;
    /* Leading dimensions of size 1 in the values are dropped. */
    for (int d = selected.rank; d < values->rank; d++) {
        for (int i = selected.rank++; i > 0; i--) {
            selected.size[i] = selected.size[i - 1];
            selected.rule.dim[i] = selected.rule.dim[i - 1];
        }
        selected.size[0] = sp_constant(1);
        selected.rule.dim[0].count = 0;
    }
    /* How many elements a mask selects is not known, so the values are taken to fit. */
    for (int back = 1; back <= values->rank; back++) {
        const int dim = selected.rank - back, own = values->rank - back;
        const bool is_count = selected.rule.dim[dim].count == 1 && selected.size[dim].expr &&
                              b->factors[selected.rule.dim[dim].factor[0]].kind == SP_FACTOR_WHOLE;
        if (is_count) {
            selected.size[dim] = values->size[own];
            selected.rule.dim[dim].count = 0;
        }
    }
    sp_rule_align_broadcast(b, values, &selected);
    combine_updates(b, x, updates, sp_arg_flag(b, "accumulate"));
    for (int d = 0; d < x->rank; d++)
        if (x->rule.dim[d].count == 0)
            sp_rule_dim(b, x, d, SP_FACTOR_WHOLE);
    sp_rule_output_like(b, x, x->dtype);
    sp_rule_linear(b, x, values);
}

/* Where an element comes from depends on all of the mask before it. */
static void masked_scatter_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *mask = sp_arg_at(b, 1), *source = sp_arg_at(b, 2);
    sp_require(b, mask->dtype == SP_BOOL, "mask must be bool");
    sp_require_same_dtype(b, source, x);
    sp_rule_broadcast(b, (sp_tensor *[]){x, mask}, 2, 0, sp_rule_output(b, x->dtype));
    sp_rule_keep_whole(b, SP_ALL_FACTORS);
    sp_rule_save(mask);
    sp_rule_linear(b, x, source);
}

static const sp_op_row rows[] = {
    {"scatter.src(Tensor self, int dim, Tensor index, Tensor src)", scatter_rule,
     .in_place = "scatter_.src"},
    {"scatter.value(Tensor self, int dim, Tensor index, Scalar value)", scatter_rule,
     .in_place = "scatter_.value"},
    {"scatter.reduce(Tensor self, int dim, Tensor index, Tensor src, *, str reduce)", scatter_rule,
     .in_place = "scatter_.reduce"},
    {"scatter.value_reduce(Tensor self, int dim, Tensor index, Scalar value, *, str reduce)",
     scatter_rule, .in_place = "scatter_.value_reduce"},
    {"scatter_reduce.two(Tensor self, int dim, Tensor index, Tensor src, str reduce, *, bool "
     "include_self=True)",
     scatter_rule, .in_place = "scatter_reduce_.two"},
    {"scatter_add(Tensor self, int dim, Tensor index, Tensor src)", scatter_rule, ADDS,
     .in_place = "scatter_add_", .autocast = SP_AUTOCAST_WIDEST},
    {"index_add(Tensor self, int dim, Tensor index, Tensor source, *, Scalar alpha=1)",
     index_slices_rule, ADDS, .in_place = "index_add_"},
    {"index_copy(Tensor self, int dim, Tensor index, Tensor source)", index_slices_rule,
     .in_place = "index_copy_"},
    {"index_fill.int_Scalar(Tensor self, int dim, Tensor index, Scalar value)", index_slices_rule,
     .in_place = "index_fill_.int_Scalar"},
    {"index_put(Tensor self, Tensor?[] indices, Tensor values, bool accumulate=False)",
     index_put_rule, .in_place = "index_put_", .autocast = SP_AUTOCAST_WIDEST},
    {"_unsafe_index_put(Tensor self, Tensor?[] indices, Tensor values, bool accumulate=False)",
     index_put_rule},
    {"masked_scatter(Tensor self, Tensor mask, Tensor source)", masked_scatter_rule,
     .in_place = "masked_scatter_"},
    {"index_fill.int_Tensor(Tensor self, int dim, Tensor index, Tensor value)", index_slices_rule,
     .in_place = "index_fill_.int_Tensor"},
    {"index_reduce(Tensor self, int dim, Tensor index, Tensor source, str reduce, *, bool "
     "include_self=True)",
     index_slices_rule, .in_place = "index_reduce_"},
};
SP_FAMILY(scatters, "Scatters", rows);

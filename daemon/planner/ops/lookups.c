/* Ops that read elements by index or by mask. */
#include "daemon/planner/ops/lookups.h"

/* Each rank looks up the indices that fall into its part of dimension `dim`, and gives zeros for
 * the others. The indices' dimensions are the result's from `place` on. */
static void split_table(sp_builder *b, sp_tensor *table, int dim, const char *indices, int place)
{
    table->rule.sparse_read = true;
    if (table->dtype == SP_BOOL)
        return;
    const sp_factor_set entries = sp_only(sp_rule_dim(b, table, dim, SP_FACTOR_REDUCE));
    sp_rule_rewrite(b, SP_REWRITE_MASKED_LOOKUP, entries, indices, place);
    sp_rule_no_empty_shard(b, entries);
}

static void embedding_rule(sp_builder *b)
{
    sp_tensor *table = sp_arg_at(b, 0), *indices = sp_arg_at(b, 1);
    sp_require_rank(b, table, 2, 2);
    sp_require_index(b, indices);
    sp_tensor *y = sp_rule_output(b, table->dtype);
    sp_rule_pass(b, indices, 0, indices->rank, y);
    sp_rule_carry(b, table, 1, y, SP_FACTOR_PASS);
    split_table(b, table, 0, "indices", 0);
    sp_rule_no_empty_shard(b, sp_rule_factors_of(table));
    /* The gradient then depends on how often each index stands in the whole batch. */
    if (sp_arg_flag(b, "scale_grad_by_freq"))
        sp_rule_keep_whole(b, sp_rule_factors_of(indices) | sp_rule_factors_of_dim(table, 0));
    sp_rule_save(indices);
    sp_rule_linear(b, table);
}

static void index_select_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *index = sp_arg_at(b, 2), *y = sp_rule_output(b, x->dtype);
    const int dim = sp_arg_dim(b, "dim", x->rank);
    sp_require_index(b, index);
    sp_require_rank(b, index, 0, 1);
    sp_rule_save(index);
    sp_rule_linear(b, x);
    if (x->rank == 0) {
        if (index->rank)
            sp_require_size(b, index, 0, sp_constant(1));
        return;
    }
    sp_rule_pass(b, x, 0, dim, y);
    if (index->rank)
        sp_rule_carry(b, index, 0, y, SP_FACTOR_PASS);
    else
        sp_rule_extend(b, y, sp_constant(1));
    sp_rule_pass(b, x, dim + 1, x->rank, y);
    x->rule.sparse_read = true;
    if (index->rank)
        split_table(b, x, dim, "index", dim);
}

void sp_require_index_rank(sp_builder *b, const sp_tensor *t, const sp_tensor *index)
{
    sp_require(b, sp_max(t->rank, 1) == sp_max(index->rank, 1),
               "index %s must have as many dimensions as %s %s", sp_tensor_shape_text(b, index),
               t->name, sp_tensor_shape_text(b, t));
}

void sp_rule_align_index(sp_builder *b, sp_tensor *t, const sp_tensor *index, int d)
{
    const sp_size size = t->rank ? t->size[d] : sp_constant(1);
    sp_require(b, sp_at_most(b, index->size[d], size),
               "dimension %d of index %s is larger than that of %s %s", d,
               sp_tensor_shape_text(b, index), t->name, sp_tensor_shape_text(b, t));
    if (t->rank && sp_size_same(index->size[d], size))
        sp_rule_align(b, t, d, index, d);
    else
        sp_rule_keep_whole(b, sp_rule_factors_of_dim(index, d));
}

static void gather_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *index = sp_arg_at(b, 2);
    const int dim = sp_arg_dim(b, "dim", x->rank);
    sp_rule_elementwise(b, index, x->dtype);
    sp_rule_save(x);
    sp_rule_save(index);
    if (sp_tensor_is_empty(index)) {
        sp_rule_keep_whole(b, SP_ALL_FACTORS);
        return;
    }
    sp_require_index(b, index);
    sp_require_index_rank(b, x, index);
    for (int d = 0; d < index->rank; d++)
        if (d != dim)
            sp_rule_align_index(b, x, index, d);
    if (x->rank && index->rank)
        split_table(b, x, dim, "index", 0);
    x->rule.sparse_read = true;
    sp_rule_linear(b, x);
}

static void take_along_dim_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *index = sp_arg_at(b, 1), *y = sp_rule_output(b, x->dtype);
    sp_require(b, index->dtype == SP_INT64, "indices must be int64");
    sp_rule_save(x);
    sp_rule_save(index);
    sp_rule_linear(b, x);
    if (!sp_arg_given(b, "dim")) {
        sp_rule_extend(b, y, sp_tensor_elements(b, index, 0, index->rank));
        return;
    }
    sp_require_rank(b, x, 1, SP_MAX_RANK);
    sp_require_rank(b, index, x->rank, x->rank);
    const int dim = sp_arg_dim(b, "dim", x->rank);
    /* Apart from `dim`, the two broadcast. */
    sp_tensor others = *x;
    others.size[dim] = sp_constant(1);
    sp_rule_broadcast(b, (sp_tensor *[]){&others, index}, 2, 0, y);
    for (int d = 0; d < x->rank; d++)
        if (d != dim)
            x->rule.dim[d] = others.rule.dim[d];
}

/* A mask addresses as many dimensions as it has. It counts as a vector of the positions that it
 * selects, whose length only the data decides. */
static sp_tensor *mask_as_vector(sp_builder *b, const sp_tensor *x, int first,
                                 const sp_tensor *mask)
{
    for (int d = 0; d < mask->rank; d++)
        sp_require_size(b, mask, d, x->size[first + d]);
    sp_tensor *vector = SP_NEW(b->arena, sp_tensor, 1);
    vector->name = mask->name;
    const int64_t most = sp_tensor_elements(b, mask, 0, mask->rank).value;
    sp_rule_extend(b, vector, most ? sp_size_unknown(b->symbols, 0, most) : sp_constant(0));
    return vector;
}

sp_addressing sp_rule_index(sp_builder *b, sp_tensor *x, sp_tensor *selected)
{
    int count, next = 0;
    sp_tensor **indices = sp_arg_tensors(b, "indices", &count), *mask = NULL;
    sp_dim_set addressed = 0;
    for (int i = 0; i < count; i++) {
        sp_tensor *index = indices[i];
        const bool is_mask = index && (index->dtype == SP_BOOL || index->dtype == SP_UINT8);
        const int span = is_mask ? index->rank : 1;
        sp_require(b, next + span <= x->rank, "there are too many indices for self %s",
                   sp_tensor_shape_text(b, x));
        if (is_mask)
            indices[i] = mask = mask_as_vector(b, x, next, index);
        else
            sp_require_index(b, index);
        if (index)
            addressed |= ((1U << span) - 1) << next;
        sp_rule_save(index);
        next += span;
    }
    /* The indices' shape stands where they do, or first if other dimensions lie between them. */
    const int lowest = addressed ? __builtin_ctz(addressed) : 0;
    const sp_dim_set run = addressed >> lowest;
    const int place = run & (run + 1) ? 0 : lowest;
    const sp_factor_set before = sp_rule_pass(b, x, 0, place, selected);
    sp_rule_broadcast(b, indices, count, 0, selected);
    const sp_factor_set from_indices = sp_rule_factors_of(selected) & ~before;
    if (mask)
        sp_rule_keep_whole(b, from_indices);
    for (int d = place; d < x->rank; d++)
        if (!(addressed >> d & 1))
            sp_rule_pass(b, x, d, d + 1, selected);
    return (sp_addressing){from_indices, addressed && !mask ? lowest : -1, place};
}

static bool has_number_as_index(const sp_builder *b)
{
    const sp_argument *indices = sp_arg(b, "indices");
    for (int i = 0; i < indices->list.count; i++)
        if (indices->list.items[i].kind != SP_ARG_TENSOR &&
            indices->list.items[i].kind != SP_ARG_NONE)
            return true;
    return false;
}

static void index_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    const sp_addressing by = sp_rule_index(b, x, sp_rule_output(b, x->dtype));
    if (by.first_dim >= 0 && sp_is_floating(x->dtype) && !has_number_as_index(b))
        split_table(b, x, by.first_dim, "indices", by.place);
    x->rule.sparse_read = true;
    sp_rule_linear(b, x);
}

static void one_hot_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    const sp_size classes = sp_arg_size(b, "num_classes");
    sp_require(b, x->dtype == SP_INT64, "self must be int64");
    sp_require(b, classes.value > 0, "num_classes must be given, or the data decides the shape");
    sp_rule_extend(b, sp_rule_elementwise(b, x, SP_INT64), classes);
}

/* Indices into the flattened tensor. */
static void take_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *index = sp_arg_at(b, 1);
    sp_require(b, index->dtype == SP_INT64, "index must be int64");
    sp_rule_elementwise(b, index, x->dtype);
    x->rule.sparse_read = x->rule.saved = index->rule.saved = true;
    sp_rule_linear(b, x);
}

/* Offsets count from the start of all indices, so only the table's columns can be split. The three
 * results for backward are as on an accelerator; the CPU's kernels leave out or pad some. */
static void embedding_bag_rule(sp_builder *b)
{
    enum { MODE_MAX = 2 };
    sp_tensor *table = sp_arg_at(b, 0), *indices = sp_arg_at(b, 1), *offsets = sp_arg_at(b, 2);
    sp_tensor *weights = sp_arg_tensor(b, "per_sample_weights");
    sp_require_rank(b, table, 2, 2);
    sp_require_floating(b, table);
    sp_require_same_dtype(b, weights, table);
    for (int i = 1; i < 3; i++) {
        sp_require_rank(b, sp_arg_at(b, i), 1, 1);
        sp_require_index(b, sp_arg_at(b, i));
    }
    const sp_size last = sp_constant(sp_arg_flag(b, "include_last_offset"));
    const sp_dtype index = sp_promote(b, indices->dtype, offsets->dtype);
    sp_tensor *y = sp_rule_output(b, table->dtype);
    sp_rule_resize(b, offsets, 0, y, sp_minus(b, offsets->size[0], last));
    sp_rule_no_empty_shard(b, sp_rule_pass(b, table, 1, 2, y));
    sp_rule_along(b, indices, index, SP_ALL_DIMS, SP_FACTOR_WHOLE);
    sp_rule_output_like(b, offsets, index);
    if (sp_arg_int(b, "mode") == MODE_MAX)
        sp_rule_output_like(b, y, index);
    else
        sp_rule_extend(b, sp_rule_output(b, index), sp_constant(0));
    for (int i = 1; i < b->outputs.count; i++)
        sp_rule_save(b->outputs.items[i]);
    table->rule.sparse_read = indices->rule.saved = offsets->rule.saved = true;
    sp_rule_save(weights);
    sp_rule_save_for(table, weights);
}

static const sp_op_row rows[] = {
    {"embedding(Tensor weight, Tensor indices, SymInt padding_idx=-1, bool "
     "scale_grad_by_freq=False, bool sparse=False)",
     embedding_rule},
    {"index_select(Tensor self, int dim, Tensor index)", index_select_rule},
    {"gather(Tensor self, int dim, Tensor index, *, bool sparse_grad=False)", gather_rule},
    {"take_along_dim(Tensor self, Tensor indices, int? dim=None)", take_along_dim_rule},
    {"index.Tensor(Tensor self, Tensor?[] indices)", index_rule},
    {"_unsafe_index.Tensor(Tensor self, Tensor?[] indices)", index_rule},
    {"one_hot(Tensor self, int num_classes=-1)", one_hot_rule},
    {"take(Tensor self, Tensor index)", take_rule},
    {"embedding_bag.padding_idx(Tensor weight, Tensor indices, Tensor offsets, bool "
     "scale_grad_by_freq, int mode, bool sparse, Tensor? per_sample_weights, bool "
     "include_last_offset, int? padding_idx)",
     embedding_bag_rule},
    {"_embedding_bag(Tensor weight, Tensor indices, Tensor offsets, bool scale_grad_by_freq=False, "
     "int mode=0, bool sparse=False, Tensor? per_sample_weights=None, bool "
     "include_last_offset=False, int padding_idx=-1)",
     embedding_bag_rule},
};
SP_FAMILY(lookups, "Lookups", rows);

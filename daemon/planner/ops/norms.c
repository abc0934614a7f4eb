/* Normalisation layers. */
#include "daemon/planner/ops/builder.h"

enum {
    RETURNS_STATISTICS = 1, /* the mean and the inverse deviation are outputs */
    ROOT_MEAN_SQUARE = 2,
    RETURNS_RUNNING = 4, /* the new running statistics are outputs, and the operands unchanged */
    DIFFERENTIABLE_STATISTICS = 8,
};

/* Kernels take a low-precision input with float32 parameters. */
static sp_dtype statistics_dtype(const sp_tensor *x, const sp_tensor *parameter)
{
    return parameter && parameter->dtype == SP_FLOAT32 && sp_dtype_bytes(x->dtype) == 2 ? SP_FLOAT32
                                                                                        : x->dtype;
}

/* The mean and the inverse deviation, which backward needs, are shaped like `shape`. */
static void keep_statistics(sp_builder *b, const sp_tensor *shape, sp_dtype dtype)
{
    for (int i = 0; i < 2; i++) {
        if (!(b->variant & RETURNS_STATISTICS)) {
            sp_rule_save_like(b, shape, dtype);
            continue;
        }
        sp_tensor *statistic = sp_rule_output_like(b, shape, dtype);
        statistic->detached = !(b->variant & DIFFERENTIABLE_STATISTICS);
        statistic->rule.saved = true;
    }
}

static void name_by_channels(sp_builder *b, const sp_tensor *weight)
{
    b->rule->named_dims = 2;
    b->rule->named_weight = weight ? 1 : 0;
}

static void layer_norm_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    sp_tensor *affine[] = {sp_arg_tensor(b, "weight"), sp_arg_tensor(b, "bias")};
    const sp_sizes normalized = sp_arg_sizes(b, "normalized_shape");
    const int first = x->rank - normalized.count;
    sp_require_floating(b, x);
    sp_require(b, normalized.count > 0, "normalized_shape must not be empty");
    sp_require_rank(b, x, normalized.count, SP_MAX_RANK);
    sp_rule_along(b, x, x->dtype, SP_ALL_DIMS << first, SP_FACTOR_WHOLE);
    b->rule->kernel = SP_KERNEL_ROWS;
    sp_tensor rows = *x;
    for (int d = first; d < x->rank; d++) {
        sp_require_size(b, x, d, normalized.at[d - first]);
        rows.size[d] = sp_constant(1);
        rows.rule.dim[d].count = 0;
    }
    for (int i = 0; i < 2; i++) {
        sp_require_rank(b, affine[i], normalized.count, normalized.count);
        for (int d = first; d < x->rank; d++)
            sp_rule_align(b, affine[i], d - first, x, d);
        sp_rule_save(affine[i]);
    }
    sp_rule_save(x);
    b->rule->named_weight = affine[0] ? 1 : 0;
    if (!(b->variant & ROOT_MEAN_SQUARE)) {
        keep_statistics(b, &rows, statistics_dtype(x, affine[0] ? affine[0] : affine[1]));
        return;
    }
    sp_rule_save_like(b, &rows, sp_accumulator_dtype(x->dtype));
    if (b->call->device == SP_GPU && (!affine[0] || affine[0]->dtype == x->dtype))
        return;
    /* Where no kernel fuses it: the normalised input, and a narrow input's wide copies. */
    const sp_dtype wide = sp_accumulator_dtype(x->dtype);
    if (affine[0] && affine[0]->requires_grad)
        sp_rule_save_like(b, x, wide);
    else
        sp_rule_temporary_like(b, x, wide);
    for (int i = 0; i < 2 && sp_dtype_bytes(x->dtype) < sp_dtype_bytes(wide); i++)
        sp_rule_temporary_like(b, x, i ? x->dtype : wide);
}

static void check_running_statistic(sp_builder *b, const sp_tensor *t)
{
    sp_require_rank(b, t, 1, 1);
    if (!sp_arg_given(b, "use_input_stats")) /* instance_norm converts them */
        sp_require_floating(b, t);
    sp_require_no_gradient(b, t);
}

/* Binds the parameters and running statistics to x's channels. Returns the first that is there. */
static const sp_tensor *bind_per_channel(sp_builder *b, const sp_tensor *x)
{
    static const char *const names[] = {"weight", "bias", "running_mean", "running_var"};
    const sp_tensor *first = NULL;
    for (int i = 0; i < SP_COUNT_OF(names); i++) {
        sp_tensor *t = sp_arg_tensor(b, names[i]);
        if (!t)
            continue;
        first = first ? first : t;
        if (t->rank == 1)
            sp_rule_align(b, t, 0, x, 1);
        else
            sp_rule_keep_whole(b, sp_rule_factors_of_dim(x, 1));
        sp_require(b, sp_equal(b, sp_tensor_elements(b, t, 0, t->rank), x->size[1]),
                   "%s %s must have one element for each of the %s channels", t->name,
                   sp_tensor_shape_text(b, t), sp_show(b, x->size[1]));
        if (i >= 2 && !sp_tensor_is_empty(x))
            check_running_statistic(b, t);
        t->rule.saved = i != 1;
        t->rule.no_gradient = i >= 2;
    }
    sp_rule_no_empty_shard(b, sp_rule_factors_of_dim(x, 1));
    return first;
}

/* Returns whether there are any. */
static bool use_running_statistics(sp_builder *b, bool training)
{
    sp_tensor *mean = sp_arg_tensor(b, "running_mean"), *variance = sp_arg_tensor(b, "running_var");
    sp_require(b, !mean == !variance, "running_mean and running_var must be given together");
    sp_require(b, mean || training, "running_mean and running_var are needed in evaluation");
    if (!mean)
        return false;
    mean->rule.updated = variance->rule.updated = training && !(b->variant & RETURNS_RUNNING);
    return true;
}

static void batch_norm_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *y = sp_rule_output(b, x->dtype), channels = {0};
    const bool training = sp_arg_flag(b, "training");
    sp_require_floating(b, x);
    if (x->rank == 1 && sp_tensor_is_empty(x) && !(b->variant & RETURNS_STATISTICS)) {
        sp_rule_pass(b, x, 0, 1, y);
        return;
    }
    sp_require_rank(b, x, 2, SP_MAX_RANK);
    const bool synchronised = training && !(b->variant & RETURNS_RUNNING);
    const sp_factor_kind spatial = training ? SP_FACTOR_WHOLE : SP_FACTOR_PASS;
    const int batch = sp_rule_carry(b, x, 0, y, synchronised ? SP_FACTOR_SYNC : spatial);
    const int channel = sp_rule_carry(b, x, 1, y, SP_FACTOR_PASS);
    for (int d = 2; d < x->rank; d++)
        sp_rule_carry(b, x, d, y, spatial);
    const sp_dtype dtype = statistics_dtype(x, bind_per_channel(b, x));
    const bool has_running = use_running_statistics(b, training);
    if (training)
        sp_rule_append(b, &channels, channel);
    else
        sp_rule_extend(b, &channels, sp_constant(0));
    if (training || b->variant & RETURNS_STATISTICS)
        keep_statistics(b, &channels, dtype);
    for (int i = 0; has_running && b->variant & RETURNS_RUNNING && i < 2; i++) {
        const sp_tensor *running = sp_arg_tensor(b, i ? "running_var" : "running_mean");
        sp_rule_output_like(b, running, running->dtype)->detached = true;
    }
    sp_rule_save(x);
    b->rule->kernel = training ? SP_KERNEL_ROWS : SP_KERNEL_OTHER;
    b->rule->result_order = training ? SP_ORDER_ROW_MAJOR : SP_ORDER_AS_OPERAND;
    name_by_channels(b, sp_arg_tensor(b, "weight"));
    if (!synchronised) {
        sp_rule_no_empty_shard(b, SP_ALL_FACTORS);
        return;
    }
    const sp_dtype accumulator = sp_accumulator_dtype(x->dtype);
    sp_rule_rewrite(b, SP_REWRITE_SYNC_STATISTICS, sp_only(batch));
    sp_rule_exchange(b, sp_only(batch), sp_only(channel), 2,
                     SP_FLOAT64); /* sums, and sums of squares */
    sp_rule_exchange(b, sp_only(batch), sp_only(channel), 2, accumulator, .backward = true);
    b->rule->sync_name = "SYNC_BN";
}

static void instance_norm_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    const bool own_statistics = sp_arg_flag(b, "use_input_stats");
    sp_require_floating(b, x);
    sp_require_rank(b, x, 2, SP_MAX_RANK);
    sp_rule_along(b, x, x->dtype, own_statistics ? SP_ALL_DIMS << 2 : 0, SP_FACTOR_WHOLE);
    b->rule->kernel = SP_KERNEL_ROWS;
    sp_tensor instances = *x;
    instances.rank = 2;
    keep_statistics(b, &instances, statistics_dtype(x, bind_per_channel(b, x)));
    /* Running statistics average over the batch. */
    if (use_running_statistics(b, own_statistics) && own_statistics)
        sp_rule_keep_whole(b, sp_rule_factors_of_dim(x, 0));
    sp_rule_no_empty_shard(b, SP_ALL_FACTORS);
    sp_rule_save(x);
    name_by_channels(b, sp_arg_tensor(b, "weight"));
}

/* native_group_norm is told its input's sizes. */
static void restate_sizes(sp_builder *b, const sp_tensor *x, int batch, int group)
{
    sp_require_size(b, x, 0, sp_arg_size(b, "N"));
    sp_require_size(b, x, 1, sp_arg_size(b, "C"));
    sp_require(b,
               sp_tensor_is_empty(x) ||
                   sp_equal(b, sp_tensor_elements(b, x, 2, x->rank), sp_arg_size(b, "HxW")),
               "HxW does not match input %s", sp_tensor_shape_text(b, x));
    sp_rule_rewrite(b, SP_REWRITE_SCALE_ARGUMENT, sp_only(batch), "N");
    sp_rule_rewrite(b, SP_REWRITE_SCALE_ARGUMENT, sp_only(group), "C");
}

static void group_norm_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *y = sp_rule_output(b, x->dtype), statistics = {0};
    const char *name = b->variant & RETURNS_STATISTICS ? "group" : "num_groups";
    const sp_size groups = sp_arg_size(b, name);
    sp_require_floating(b, x);
    sp_require_rank(b, x, 2, SP_MAX_RANK);
    sp_require_rank(b, sp_arg_tensor(b, "weight"), 1, 1);
    sp_require_rank(b, sp_arg_tensor(b, "bias"), 1, 1);
    sp_require(b, groups.value > 0 && sp_size_divides(b->symbols, groups, x->size[1]),
               "%s groups do not divide %s channels", sp_show(b, groups), sp_show(b, x->size[1]));
    const int batch = sp_rule_append(b, &statistics, sp_rule_carry(b, x, 0, y, SP_FACTOR_PASS));
    const int group = sp_rule_append(b, &statistics, sp_rule_factor(b, groups, SP_FACTOR_PASS));
    sp_rule_append_pair(b, y, group,
                        sp_rule_factor(b, sp_over(b, x->size[1], groups), SP_FACTOR_WHOLE));
    sp_rule_align(b, x, 1, y, 1);
    for (int d = 2; d < x->rank; d++)
        sp_rule_carry(b, x, d, y, SP_FACTOR_WHOLE);
    keep_statistics(b, &statistics, statistics_dtype(x, bind_per_channel(b, x)));
    sp_rule_rewrite(b, SP_REWRITE_SCALE_ARGUMENT, sp_only(group), name);
    if (b->variant & RETURNS_STATISTICS)
        restate_sizes(b, x, batch, group);
    sp_rule_no_empty_shard(b, SP_ALL_FACTORS);
    sp_rule_save(x);
    b->rule->kernel = SP_KERNEL_ROWS;
    name_by_channels(b, sp_arg_tensor(b, "weight"));
}

/* w = g * v / |v|, with one norm for each index of `dim` */
static void weight_norm_rule(sp_builder *b)
{
    sp_tensor *v = sp_arg_at(b, 0), *g = sp_arg_at(b, 1);
    sp_require_floating(b, v);
    sp_require_rank(b, v, 1, SP_MAX_RANK);
    const sp_dim_set kept = sp_arg_int(b, "dim") == -1 ? 0 : 1U << sp_arg_dim(b, "dim", v->rank);
    sp_rule_align_broadcast(b, g, sp_rule_along(b, v, v->dtype, ~kept, SP_FACTOR_WHOLE));
    b->rule->kernel = SP_KERNEL_ROWS;
    sp_rule_no_empty_shard(b, SP_ALL_FACTORS);
    sp_rule_save(v);
    sp_rule_save(g);
    sp_rule_save_like(b, g, sp_accumulator_dtype(g->dtype));
}

static const sp_op_row rows[] = {
    {"layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, Tensor? bias=None, "
     "float eps=1e-05, bool cudnn_enable=True)",
     layer_norm_rule, .autocast = SP_AUTOCAST_FLOAT32},
    {"native_layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight, Tensor? bias, "
     "float eps)",
     layer_norm_rule, RETURNS_STATISTICS, .autocast = SP_AUTOCAST_FLOAT32},
    {"rms_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, float? eps=None)",
     layer_norm_rule, ROOT_MEAN_SQUARE, .autocast = SP_AUTOCAST_FLOAT32},
    {"batch_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? "
     "running_var, bool training, float momentum, float eps, bool cudnn_enabled)",
     batch_norm_rule},
    {"native_batch_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? "
     "running_var, bool training, float momentum, float eps)",
     batch_norm_rule, RETURNS_STATISTICS},
    {"_native_batch_norm_legit(Tensor input, Tensor? weight, Tensor? bias, Tensor running_mean, "
     "Tensor running_var, bool training, float momentum, float eps)",
     batch_norm_rule, RETURNS_STATISTICS},
    {"_native_batch_norm_legit.no_stats(Tensor input, Tensor? weight, Tensor? bias, bool training, "
     "float momentum, float eps)",
     batch_norm_rule, RETURNS_STATISTICS},
    {"_native_batch_norm_legit_no_training(Tensor input, Tensor? weight, Tensor? bias, Tensor "
     "running_mean, Tensor running_var, float momentum, float eps)",
     batch_norm_rule, RETURNS_STATISTICS},
    {"_native_batch_norm_legit_functional(Tensor input, Tensor? weight, Tensor? bias, Tensor "
     "running_mean, Tensor running_var, bool training, float momentum, float eps)",
     batch_norm_rule, RETURNS_STATISTICS | RETURNS_RUNNING},
    {"instance_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? "
     "running_var, bool use_input_stats, float momentum, float eps, bool cudnn_enabled)",
     instance_norm_rule},
    {"group_norm(Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None, float "
     "eps=1e-05, bool cudnn_enabled=True)",
     group_norm_rule, .autocast = SP_AUTOCAST_FLOAT32},
    {"native_group_norm(Tensor input, Tensor? weight, Tensor? bias, SymInt N, SymInt C, SymInt "
     "HxW, int group, float eps)",
     group_norm_rule, RETURNS_STATISTICS | DIFFERENTIABLE_STATISTICS},
    {"_weight_norm(Tensor v, Tensor g, int dim=0)", weight_norm_rule},
};
SP_FAMILY(norms, "Normalisation", rows);

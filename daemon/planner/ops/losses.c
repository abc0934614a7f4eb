/* Loss functions. */
#include "daemon/planner/ops/builder.h"

typedef enum loss_reduction { LOSS_NONE, LOSS_MEAN, LOSS_SUM } loss_reduction;

enum { FROM_LOGITS = 1, BROADCASTS = 2, SAVES_DIFFERENCE = 4 };

static loss_reduction read_reduction(sp_builder *b)
{
    const int64_t reduction = sp_arg_int(b, "reduction");
    sp_require(b, reduction >= LOSS_NONE && reduction <= LOSS_SUM,
               "reduction must be 0 (none), 1 (mean) or 2 (sum)");
    return (loss_reduction)reduction;
}

/* The result is `losses`, or their sum or mean. Returns the factors that are summed. */
static sp_factor_set reduce_losses(sp_builder *b, const sp_tensor *losses, sp_dtype dtype)
{
    if (read_reduction(b) == LOSS_NONE) {
        sp_rule_output_like(b, losses, dtype);
        return 0;
    }
    sp_rule_output(b, dtype);
    const sp_factor_set summed = sp_rule_factors_of(losses);
    for (int f = 0; f < b->factor_count; f++)
        if (summed & sp_only(f))
            b->factors[f].kind = SP_FACTOR_REDUCE;
    return summed;
}

static void reduce_plain_losses(sp_builder *b, const sp_tensor *losses, sp_dtype dtype)
{
    const sp_factor_set summed = reduce_losses(b, losses, dtype);
    if (read_reduction(b) == LOSS_MEAN)
        sp_rule_rewrite(b, SP_REWRITE_MEAN, summed);
}

static void elementwise_loss_rule(sp_builder *b)
{
    sp_tensor *both[] = {sp_arg_at(b, 0), sp_arg_at(b, 1)}, losses = {0};
    const sp_dtype dtype = sp_result_type(b, both, 2);
    sp_require(b, sp_is_floating(dtype), "a loss needs floating-point operands");
    if (!(b->variant & BROADCASTS)) {
        sp_require_rank(b, both[1], both[0]->rank, both[0]->rank);
        for (int d = 0; d < both[0]->rank; d++)
            sp_require_size(b, both[1], d, both[0]->size[d]);
    }
    sp_rule_broadcast(b, both, 2, 0, &losses);
    for (int i = 0; i < 2; i++) {
        sp_tensor *weight = sp_arg_tensor(b, i ? "pos_weight" : "weight");
        sp_rule_align_broadcast(b, weight, &losses);
        sp_rule_save(weight);
        both[i]->rule.saved = !(b->variant & SAVES_DIFFERENCE);
    }
    if (b->variant & SAVES_DIFFERENCE)
        sp_rule_save_like(b, &losses, dtype);
    reduce_plain_losses(b, &losses, b->variant & FROM_LOGITS ? both[1]->dtype : dtype);
    if (read_reduction(b) != LOSS_NONE)
        sp_rule_scratch(b, sp_rule_factors_of(&losses), sp_dtype_bytes(dtype), SP_SCRATCH_FORWARD);
}

/* The target gives each class's probability, so a mean is over the rows alone. */
static void soft_target_loss(sp_builder *b, sp_tensor *x, sp_tensor *target, const sp_tensor *rows)
{
    sp_require_floating(b, target);
    sp_require(b, sp_arg_int(b, "ignore_index") < 0,
               "ignore_index needs a target of class indices");
    for (int d = 0; d < x->rank; d++)
        sp_rule_align(b, target, d, x, d);
    sp_tensor *all[] = {x, target, sp_arg_tensor(b, "weight")};
    reduce_plain_losses(b, rows, sp_result_type(b, all, 3));
}

static void index_target_loss(sp_builder *b, sp_tensor *x, sp_tensor *target, const sp_tensor *rows,
                              int classes)
{
    sp_require(b, target->dtype == SP_INT64 || target->dtype == SP_UINT8,
               "target must be int64, not %s", sp_dtype_name(target->dtype));
    sp_require_same_dtype(b, sp_arg_tensor(b, "weight"), x);
    sp_require_rank(b, target, rows->rank, rows->rank ? rows->rank : 1);
    for (int d = 0; d < rows->rank; d++)
        sp_rule_align(b, target, d, rows, d);
    if (target->rank > rows->rank)
        sp_require_size(b, target, 0, sp_constant(1));
    const sp_factor_set summed = reduce_losses(b, rows, x->dtype);
    const bool is_mean = read_reduction(b) == LOSS_MEAN, logits = b->variant & FROM_LOGITS;
    const sp_factor_set counted = is_mean ? summed : 0;
    if (sp_arg_real(b, "label_smoothing") > 0 || x->rank == 1) {
        sp_rule_keep_whole(b, counted);
        return;
    }
    const sp_dtype accumulator = sp_accumulator_dtype(x->dtype);
    b->factors[classes].kind = SP_FACTOR_REDUCE;
    sp_rule_no_empty_shard(b, sp_only(classes));
    sp_rule_rewrite(b, SP_REWRITE_CLASS_LOSS, counted | sp_only(classes), NULL, 0,
                    logits ? "logits" : "log_probabilities");
    for (int i = 0; logits && i < 2; i++) /* each row's maximum, and its sum of exponentials */
        sp_rule_exchange(b, sp_only(classes), sp_rule_factors_of(rows), 1, accumulator);
    if (counted)
        sp_rule_exchange(b, counted, 0, 1, accumulator);
}

/* x[n, c, ...] scores each class c; the loss is over the other dimensions, its rows. */
static void class_loss_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *target = sp_arg_at(b, 1), rows = {.name = "self's rows"};
    sp_tensor *weight = sp_arg_tensor(b, "weight");
    sp_require_floating(b, x);
    sp_require_rank(b, x, 1, SP_MAX_RANK);
    sp_require(b, sp_arg_real(b, "label_smoothing") <= 1, "label_smoothing must be at most 1");
    const int class_dim = x->rank > 1;
    sp_rule_pass(b, x, 0, class_dim, &rows);
    const int classes = sp_rule_dim(b, x, class_dim, SP_FACTOR_WHOLE);
    sp_rule_pass(b, x, class_dim + 1, x->rank, &rows);
    sp_require_rank(b, weight, 1, 1);
    if (weight)
        sp_require_size(b, weight, 0, x->size[class_dim]);

    bool same_shape = target->rank == x->rank;
    for (int d = 0; same_shape && d < x->rank; d++)
        same_shape = sp_equal(b, target->size[d], x->size[d]);
    if (same_shape && b->variant & FROM_LOGITS)
        soft_target_loss(b, x, target, &rows);
    else
        index_target_loss(b, x, target, &rows, classes);

    sp_rule_save(target);
    sp_rule_save(weight);
    if (!(b->variant & FROM_LOGITS)) {
        sp_rule_save(x);
        return;
    }
    /* The log-probabilities, and in backward their gradient. */
    const int bytes = sp_dtype_bytes(x->dtype);
    sp_rule_scratch(b, sp_rule_factors_of(x), bytes,
                    sp_rule_has_backward(b) ? SP_SCRATCH_SAVED : SP_SCRATCH_FORWARD);
    sp_rule_scratch(b, sp_rule_factors_of(x), bytes, SP_SCRATCH_BACKWARD);
}

static const sp_op_row rows[] = {
    {"cross_entropy_loss(Tensor self, Tensor target, Tensor? weight=None, int reduction=1, SymInt "
     "ignore_index=-100, float label_smoothing=0.0)",
     class_loss_rule, FROM_LOGITS, .autocast = SP_AUTOCAST_FLOAT32},
    {"nll_loss_nd(Tensor self, Tensor target, Tensor? weight=None, int reduction=1, SymInt "
     "ignore_index=-100)",
     class_loss_rule, .autocast = SP_AUTOCAST_FLOAT32},
    {"nll_loss(Tensor self, Tensor target, Tensor? weight=None, int reduction=1, SymInt "
     "ignore_index=-100)",
     class_loss_rule, .autocast = SP_AUTOCAST_FLOAT32},
    {"mse_loss(Tensor self, Tensor target, int reduction=1)", elementwise_loss_rule, BROADCASTS,
     .autocast = SP_AUTOCAST_FLOAT32},
    {"smooth_l1_loss(Tensor self, Tensor target, int reduction=1, float beta=1.0)",
     elementwise_loss_rule, BROADCASTS, .autocast = SP_AUTOCAST_FLOAT32},
    {"huber_loss(Tensor self, Tensor target, int reduction=1, float delta=1.0)",
     elementwise_loss_rule, BROADCASTS, .autocast = SP_AUTOCAST_FLOAT32},
    {"l1_loss(Tensor self, Tensor target, int reduction=1)", elementwise_loss_rule,
     BROADCASTS | SAVES_DIFFERENCE, .autocast = SP_AUTOCAST_FLOAT32},
    {"binary_cross_entropy(Tensor self, Tensor target, Tensor? weight=None, int reduction=1)",
     elementwise_loss_rule},
    {"binary_cross_entropy_with_logits(Tensor self, Tensor target, Tensor? weight=None, Tensor? "
     "pos_weight=None, int reduction=1)",
     elementwise_loss_rule, FROM_LOGITS | BROADCASTS, .autocast = SP_AUTOCAST_FLOAT32},
};
SP_FAMILY(losses, "Losses", rows);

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
    sp_require(b, !sp_arg_given(b, "delta") || sp_arg_real(b, "delta") > 0,
               "delta must be positive");
    sp_rule_broadcast(b, both, 2, 0, &losses);
    b->rule->result_order = SP_ORDER_AS_OPERAND;
    for (int i = 0; i < 2; i++) {
        if (b->variant & FROM_LOGITS)
            sp_require_floating(b, both[i]);
        sp_tensor *weight = sp_arg_tensor(b, i ? "pos_weight" : "weight");
        sp_require_no_gradient(b, weight);
        sp_rule_align_broadcast(b, weight, &losses);
        sp_rule_save(weight);
        both[i]->rule.saved = !(b->variant & SAVES_DIFFERENCE);
    }
    if (b->variant & SAVES_DIFFERENCE)
        sp_rule_save_like(b, &losses, dtype);
    reduce_plain_losses(b, &losses, b->variant & FROM_LOGITS ? both[1]->dtype : dtype);
    if (read_reduction(b) != LOSS_NONE)
        sp_rule_temporary_like(b, &losses, dtype);
}

/* Each rank adds up the terms of its own classes, and of its own rows if those are summed. */
static void split_classes(sp_builder *b, const sp_tensor *x, const sp_tensor *rows, int classes,
                          sp_factor_set summed)
{
    const bool logits = b->variant & FROM_LOGITS;
    b->factors[classes].kind = SP_FACTOR_REDUCE;
    sp_rule_no_empty_shard(b, sp_only(classes));
    sp_rule_rewrite(b, SP_REWRITE_CLASS_LOSS,
                    (read_reduction(b) == LOSS_MEAN ? summed : 0) | sp_only(classes), NULL, 0,
                    logits ? "logits" : "log_probabilities");
    /* Each row's maximum and sum of exponentials; in backward, the sum of its gradient. */
    for (int i = 0; logits && i < 2 + x->requires_grad; i++)
        sp_rule_exchange(b, sp_only(classes), sp_rule_factors_of(rows), 1,
                         sp_accumulator_dtype(x->dtype), .backward = i == 2);
}

/* The target gives each class's probability, so a mean is over the rows alone. */
static void soft_target_loss(sp_builder *b, sp_tensor *x, sp_tensor *target, const sp_tensor *rows,
                             int classes)
{
    sp_require_floating(b, target);
    sp_require(b, sp_arg_int(b, "ignore_index") < 0,
               "ignore_index needs a target of class indices");
    for (int d = 0; d < x->rank; d++)
        sp_rule_align(b, target, d, x, d);
    sp_tensor *all[] = {x, target, sp_arg_tensor(b, "weight")};
    const sp_dtype dtype = sp_result_type(b, all, 3);
    if (x->rank > 1 && dtype == x->dtype)
        split_classes(b, x, rows, classes, reduce_losses(b, rows, dtype));
    else
        reduce_plain_losses(b, rows, dtype);
}

static void index_target_loss(sp_builder *b, sp_tensor *x, sp_tensor *target, const sp_tensor *rows,
                              int classes)
{
    sp_require(b, target->dtype == SP_INT64 || target->dtype == SP_UINT8,
               "target must be int64, not %s", sp_dtype_name(target->dtype));
    sp_require(b, target->dtype == SP_INT64 || x->rank <= 2, "target must be int64");
    sp_require_same_dtype(b, sp_arg_tensor(b, "weight"), x);
    sp_require_no_gradient(b, sp_arg_tensor(b, "weight"));
    sp_require_rank(b, target, rows->rank, rows->rank ? rows->rank : 1);
    for (int d = 0; d < rows->rank; d++)
        sp_rule_align(b, target, d, rows, d);
    if (target->rank > rows->rank)
        sp_require_size(b, target, 0, sp_constant(1));
    const sp_factor_set summed = reduce_losses(b, rows, x->dtype);
    if (x->rank == 1)
        return;
    split_classes(b, x, rows, classes, summed);
    /* The rows' total weight; each rank knows the weights of its own classes only. */
    if (read_reduction(b) == LOSS_MEAN)
        sp_rule_exchange(b, summed | (sp_arg_given(b, "weight") ? sp_only(classes) : 0), 0, 1,
                         sp_accumulator_dtype(x->dtype));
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
    sp_rule_align(b, weight, 0, x, class_dim);

    bool same_shape = target->rank == x->rank;
    for (int d = 0; same_shape && d < x->rank; d++)
        same_shape = sp_equal(b, target->size[d], x->size[d]);
    if (same_shape && b->variant & FROM_LOGITS)
        soft_target_loss(b, x, target, &rows, classes);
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
    sp_rule_intermediate(b, sp_rule_factors_of(x), bytes);
    sp_rule_scratch(b, sp_rule_factors_of(x), bytes, SP_SCRATCH_BACKWARD);
}

static void ranking_loss_rule(sp_builder *b)
{
    sp_tensor *all[] = {sp_arg_at(b, 0), sp_arg_at(b, 1), sp_arg_at(b, 2)}, losses = {0};
    const sp_dtype dtype = sp_floating_dtype(sp_result_type(b, all, 3));
    for (int i = 1; i < 3; i++)
        sp_require_rank(b, all[i], all[0]->rank, all[0]->rank);
    sp_rule_broadcast(b, all, 3, 0, &losses);
    sp_rule_save_like(b, &losses, dtype);
    reduce_plain_losses(b, &losses, dtype);
}

enum { TRIPLET = 8 };

/* A loss for each pair, or triplet, of vectors. */
static void embedding_loss_rule(sp_builder *b)
{
    sp_tensor *all[] = {sp_arg_at(b, 0), sp_arg_at(b, 1), sp_arg_at(b, 2)}, rows = {0};
    const int vectors = b->variant & TRIPLET ? 3 : 2;
    sp_require_rank(b, all[0], 1, b->variant & TRIPLET ? SP_MAX_RANK : 2);
    for (int i = 1; i < 3; i++)
        sp_require_rank(b, all[i], all[0]->rank - (i == vectors), all[0]->rank - (i == vectors));
    sp_rule_broadcast(b, all, vectors, 0, &rows);
    sp_rule_keep_whole(b, sp_rule_factors_of_dim(&rows, --rows.rank));
    if (vectors == 2)
        sp_rule_align_broadcast(b, all[2], &rows);
    for (int i = 0; i < vectors; i++)
        sp_rule_save(all[i]);
    reduce_plain_losses(b, &rows, sp_floating_dtype(sp_result_type(b, all, vectors)));
}

/* log_probs[time, batch, classes]. The batch can be split if the targets have a row each and the
 * lengths are tensors. */
static void ctc_loss_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *targets = sp_arg_at(b, 1), rows = {.name = "the batch"};
    sp_require_floating(b, x);
    sp_require_rank(b, x, 2, 3);
    sp_require_rank(b, targets, 1, 2);
    const sp_factor_set batch = sp_rule_pass(b, x, 1, x->rank - 1, &rows);
    reduce_plain_losses(b, &rows, x->dtype);
    for (int i = 1; i < 4 && batch; i++) {
        sp_tensor *t = b->call->arguments[i].kind == SP_ARG_TENSOR ? sp_arg_at(b, i) : NULL;
        if (t && t->rank == (i == 1 ? 2 : 1))
            sp_rule_align(b, t, 0, &rows, 0);
        else
            sp_rule_keep_whole(b, batch);
    }
    sp_rule_no_empty_shard(b, batch);
    sp_rule_save(x);
    sp_rule_save(targets);
    /* The forward variables: for each time, twice the longest target. */
    if (targets->rank == 2)
        sp_rule_scratch(b,
                        batch | sp_only(sp_rule_dim(b, x, 0, SP_FACTOR_WHOLE)) |
                            sp_only(sp_rule_dim(b, targets, 1, SP_FACTOR_WHOLE)),
                        2 * sp_dtype_bytes(x->dtype), SP_SCRATCH_SAVED);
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
    {"kl_div(Tensor self, Tensor target, int reduction=1, *, bool log_target=False)",
     elementwise_loss_rule, BROADCASTS, .autocast = SP_AUTOCAST_FLOAT32},
    {"soft_margin_loss(Tensor self, Tensor target, int reduction=1)", elementwise_loss_rule,
     BROADCASTS, .autocast = SP_AUTOCAST_FLOAT32},
    {"hinge_embedding_loss(Tensor self, Tensor target, float margin=1.0, int reduction=1)",
     elementwise_loss_rule, BROADCASTS, .autocast = SP_AUTOCAST_FLOAT32},
    {"poisson_nll_loss(Tensor input, Tensor target, bool log_input, bool full, float eps, int "
     "reduction)",
     elementwise_loss_rule, BROADCASTS, .autocast = SP_AUTOCAST_FLOAT32},
    {"margin_ranking_loss(Tensor input1, Tensor input2, Tensor target, float margin=0.0, int "
     "reduction=1)",
     ranking_loss_rule, .autocast = SP_AUTOCAST_FLOAT32},
    {"cosine_embedding_loss(Tensor input1, Tensor input2, Tensor target, float margin=0.0, int "
     "reduction=1)",
     embedding_loss_rule, .autocast = SP_AUTOCAST_FLOAT32},
    {"triplet_margin_loss(Tensor anchor, Tensor positive, Tensor negative, float margin=1.0, float "
     "p=2.0, float eps=1e-06, bool swap=False, int reduction=1)",
     embedding_loss_rule, TRIPLET, .autocast = SP_AUTOCAST_FLOAT32},
    {"ctc_loss.Tensor(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor "
     "target_lengths, int blank=0, int reduction=1, bool zero_infinity=False)",
     ctc_loss_rule},
    {"ctc_loss.IntList(Tensor log_probs, Tensor targets, int[] input_lengths, int[] "
     "target_lengths, int blank=0, int reduction=1, bool zero_infinity=False)",
     ctc_loss_rule},
};
SP_FAMILY(losses, "Losses", rows);

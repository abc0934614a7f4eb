/* A walk back from the weights. Each step takes the value at hand to its maker's operand. */
#include "daemon/planner/graph/written_attention.h"

#include "daemon/planner/graph/elements.h"

#include <math.h>

enum { BATCH, HEADS, QUERIES, KEYS, RANK };

typedef struct walker {
    const sp_graph_builder *builder;
    sp_dtype dtype;
    sp_written_attention *found;
} walker;

static const sp_shape *shape_of(const walker *w, int value)
{
    return &sp_build_meta_of(w->builder, value)->shape;
}

static bool is_number(const sp_argument *argument, int64_t number)
{
    return argument->kind == SP_ARG_INT && sp_size_same(argument->integer, sp_constant(number));
}

static bool names_keys(const sp_node *node)
{
    return sp_named_dim(sp_node_argument(node, "dim"), RANK) == KEYS;
}

static bool pass_over(const walker *w, int value)
{
    if (w->found->between_count == SP_MOST_WRITTEN_VALUES)
        return false;
    w->found->between[w->found->between_count++] = value;
    return true;
}

/* Its maker, if one op could stand for that: it neither stops gradients nor rounds more coarsely.
 */
static const sp_node *maker_of(const walker *w, int value)
{
    const sp_node *node = sp_maker_of(w->builder, value);
    const sp_meta *meta = sp_build_meta_of(w->builder, value);
    const bool suits = node && node->operand_count &&
                       node->grad_enabled == w->builder->mode.grad_enabled &&
                       meta->shape.rank == RANK && sp_dtype_class_of(meta->dtype) == SP_FLOATING &&
                       sp_dtype_bytes(meta->dtype) >= sp_dtype_bytes(w->dtype);
    return suits ? node : NULL;
}

static bool keeps_values(const walker *w, const sp_node *node)
{
    if (sp_op_is_among(node->op_name, " dropout ")) {
        const sp_argument *p = sp_node_argument(node, "p");
        return !sp_node_argument(node, "train")->flag || is_number(p, 0) ||
               (p->kind == SP_ARG_FLOAT && p->real == 0);
    }
    return (sp_node_is_cast(node) || sp_op_is_among(node->op_name, " clone contiguous alias ")) &&
           sp_dtype_class_of(sp_build_meta_of(w->builder, node->operands[0])->dtype) == SP_FLOATING;
}

static int before_copies(const walker *w, int value)
{
    for (const sp_node *node;
         (node = maker_of(w, value)) && keeps_values(w, node) && pass_over(w, value);)
        value = node->operands[0];
    return value;
}

/* NULL unless, but for copies, one of `stems` made `*value`. If so, goes on to its first operand.
 */
static const sp_node *step_back(const walker *w, int *value, const char *stems)
{
    *value = before_copies(w, *value);
    const sp_node *node = maker_of(w, *value);
    if (!node || !sp_op_is_among(node->op_name, stems) || !pass_over(w, *value))
        return NULL;
    *value = node->operands[0];
    return node;
}

static bool drops_last_key(const walker *w, const sp_node *slice)
{
    const sp_argument *start = sp_node_argument(slice, "start");
    const sp_size with_sink =
        sp_size_add(w->builder->symbols, shape_of(w, slice->outputs[0])->dim[KEYS], sp_constant(1));
    return names_keys(slice) && (start->kind == SP_ARG_NONE || is_number(start, 0)) &&
           is_number(sp_node_argument(slice, "step"), 1) &&
           sp_size_same(shape_of(w, slice->operands[0])->dim[KEYS], with_sink);
}

static bool is_plain_sum(const sp_node *node)
{
    return node->operand_count == 2 && is_number(sp_node_argument(node, "alpha"), 1);
}

/* x - x.max(-1, keepdim=True), which softmax does not notice. */
static bool subtracts_largest(const walker *w, const sp_node *difference)
{
    if (!is_plain_sum(difference))
        return false;
    const int largest = difference->operands[1];
    const sp_value *value = &w->builder->values.items[largest].value;
    const sp_node *node = value->producer < 0 ? NULL : &w->builder->nodes.items[value->producer];
    return node && node->op && !node->user_rule && sp_op_is_among(node->op_name, " max amax ") &&
           node->outputs[0] == largest && node->operand_count == 1 &&
           node->operands[0] == difference->operands[0] && shape_of(w, largest)->rank == RANK &&
           sp_size_same(shape_of(w, largest)->dim[KEYS], sp_constant(1)) && pass_over(w, largest);
}

static bool read_sinks(const walker *w, int column)
{
    const sp_shape *joined = shape_of(w, column);
    if (joined->rank != RANK || !sp_size_same(joined->dim[KEYS], sp_constant(1)))
        return false;
    step_back(w, &column, " expand ");
    const sp_meta *sinks = sp_build_meta_of(w->builder, w->found->sinks = column);
    bool is_by_head = sinks->shape.rank == RANK && sp_dtype_class_of(sinks->dtype) == SP_FLOATING;
    for (int d = 0; d < RANK && is_by_head; d++)
        is_by_head =
            sp_size_same(sinks->shape.dim[d], d == HEADS ? joined->dim[d] : sp_constant(1));
    return is_by_head;
}

/* Goes back over products with positive numbers. Returns theirs, or 0 after any other. */
static double read_factors(const walker *w, int *value)
{
    double factor = 1;
    for (const sp_node *node; (node = step_back(w, value, " mul div "));) {
        if (node->argument_count != 2)
            return 0;
        const sp_argument *by = &node->arguments[1];
        const bool is_integer = by->kind == SP_ARG_INT && !by->integer.expr;
        if (!is_integer && by->kind != SP_ARG_FLOAT)
            return 0;
        const double number = is_integer ? (double)by->integer.value : by->real;
        factor = sp_op_is_among(node->op_name, " div ") ? factor / number : factor * number;
        if (!(factor > 0) || !isfinite(factor))
            return 0;
    }
    return factor;
}

static bool read_scale_and_cap(const walker *w, int *scores)
{
    sp_written_attention *found = w->found;
    found->scale = read_factors(w, scores);
    if (step_back(w, scores, " tanh ")) {
        found->cap = found->scale;
        found->scale *= read_factors(w, scores);
    }
    return found->scale > 0 && isfinite(found->scale);
}

static bool same_shape(const sp_shape *a, const sp_shape *b)
{
    bool same = a->rank == b->rank;
    for (int d = 0; d < a->rank && same; d++)
        same = sp_size_same(a->dim[d], b->dim[d]);
    return same;
}

static bool read_scores(const walker *w, int scores)
{
    sp_written_attention *found = w->found;
    const sp_shape *shape = shape_of(w, scores);
    const sp_node *masking = step_back(w, &scores, " add ");
    if (masking && (!is_plain_sum(masking) ||
                    sp_dtype_class_of(sp_build_meta_of(w->builder, masking->operands[1])->dtype) !=
                        SP_FLOATING))
        return false;
    found->mask = masking ? masking->operands[1] : -1;
    const sp_node *product =
        read_scale_and_cap(w, &scores) ? step_back(w, &scores, " matmul ") : NULL;
    if (!product || !same_shape(shape_of(w, product->outputs[0]), shape))
        return false;
    found->query = product->operands[0];
    found->key = product->operands[1];
    const sp_node *turn = step_back(w, &found->key, " transpose permute ");
    for (int d = 0; d < RANK && turn; d++)
        if (sp_dim_before_permuting(turn, RANK, d) != (d < QUERIES ? d : QUERIES + KEYS - d))
            return false;
    return turn != NULL;
}

bool sp_recognise_written_attention(const sp_graph_builder *builder, int weights, sp_dtype dtype,
                                    sp_written_attention *found)
{
    const walker w = {builder, dtype, found};
    *found = (sp_written_attention){.sinks = -1};
    const sp_node *slice = step_back(&w, &weights, " slice ");
    if (slice && !drops_last_key(&w, slice))
        return false;
    const sp_node *softmax = step_back(&w, &weights, " softmax _softmax ");
    if (!softmax || !names_keys(softmax))
        return false;
    const sp_node *shift = step_back(&w, &weights, " sub ");
    if (shift && !subtracts_largest(&w, shift))
        return false;
    if (!slice)
        return read_scores(&w, weights) && found->cap > 0;
    const sp_node *join = step_back(&w, &weights, " cat concat concatenate ");
    return join && join->operand_count == 2 && names_keys(join) &&
           read_sinks(&w, join->operands[1]) && read_scores(&w, weights);
}

void sp_bypass_written_attention(sp_graph_builder *builder, const sp_written_attention *found)
{
    for (int i = 0; i < found->between_count; i++) {
        sp_draft_value *value = &builder->values.items[found->between[i]];
        /* The second drops even the maximum, which has two results. */
        value->bypassed = builder->origins.items[value->value.producer].added = true;
    }
}

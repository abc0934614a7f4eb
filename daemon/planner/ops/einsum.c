/* einsum, whose letters are its factors. */
#include "daemon/planner/ops/equation.h"

#include <string.h>

/* Slots are the letters, then the ellipsis's dimensions counted from its last. */
enum { SLOTS = SP_MAX_FACTORS };

typedef struct slots {
    int factor[SLOTS]; /* or -1 */
    int ellipsis_rank;
} slots;

/* The slot of each of t's dimensions. */
static void find_slots(sp_builder *b, const sp_subscripts *term, const sp_tensor *t, int *slot_of)
{
    const int spread = sp_term_ellipsis_rank(b, term, t);
    for (int i = 0; i < term->count; i++) {
        const int label = term->dim[i].factor[0];
        if (label != SP_ELLIPSIS)
            *slot_of++ = label;
        for (int back = spread - 1; label == SP_ELLIPSIS && back >= 0; back--)
            *slot_of++ = SP_ELLIPSIS + back;
    }
}

static void size_slots(sp_builder *b, slots *s, const sp_subscripts *term, const sp_tensor *t)
{
    int slot_of[SP_MAX_RANK] = {0};
    find_slots(b, term, t, slot_of);
    for (int d = 0; d < t->rank; d++) {
        int *factor = &s->factor[slot_of[d]];
        if (*factor < 0)
            *factor = sp_rule_factor(b, t->size[d], SP_FACTOR_REDUCE);
        else if (sp_always(b->factors[*factor].size, 1))
            b->factors[*factor].size = t->size[d];
        s->ellipsis_rank = (int)sp_max(s->ellipsis_rank, slot_of[d] - SP_ELLIPSIS + 1);
    }
}

/* Returns the factors of diagonals: letters that the operand has twice. */
static sp_factor_set bind_operand(sp_builder *b, const slots *s, const sp_subscripts *term,
                                  sp_tensor *t)
{
    int slot_of[SP_MAX_RANK] = {0};
    find_slots(b, term, t, slot_of);
    sp_factor_set diagonals = 0;
    for (int d = 0; d < t->rank; d++) {
        const int factor = s->factor[slot_of[d]];
        int first = 0;
        while (slot_of[first] != slot_of[d])
            first++;
        if (first < d) {
            sp_require_size(b, t, d, t->size[first]);
            diagonals |= sp_only(factor);
        } else if (!sp_always(t->size[d], 1) || sp_always(b->factors[factor].size, 1)) {
            sp_rule_match(b, t, d, factor);
        }
    }
    return diagonals;
}

/* Without "->": the ellipsis, then the letters that stand once, in alphabetical order. */
static sp_subscripts implied_output(sp_builder *b, const sp_equation *equation)
{
    int uses[SP_MAX_LABELS + 1] = {0};
    for (int i = 0; i < equation->operands.count; i++)
        for (int d = 0; d < equation->operands.items[i].count; d++)
            uses[equation->operands.items[i].dim[d].factor[0]]++;
    sp_subscripts term = {1, {{1, {SP_ELLIPSIS}}}};
    for (int letter = 'A'; letter <= 'z'; letter++) {
        for (int label = 0; label < equation->label_count; label++) {
            if (equation->labels[label][0] != letter || uses[label] != 1)
                continue;
            sp_require(b, term.count <= SP_MAX_RANK, "the result has too many dimensions");
            term.dim[term.count++] = (sp_dim_factors){1, {(uint8_t)label}};
        }
    }
    return term;
}

static void keep_slot(sp_builder *b, sp_tensor *y, int factor)
{
    sp_require(b, factor >= 0, "the result has a letter that no operand has");
    sp_require(b, b->factors[factor].kind == SP_FACTOR_REDUCE, "the result has a letter twice");
    b->factors[sp_rule_append(b, y, factor)].kind = SP_FACTOR_PASS;
}

static void bind_output(sp_builder *b, const slots *s, const sp_subscripts *term, sp_tensor *y)
{
    for (int i = 0; i < term->count; i++) {
        const int label = term->dim[i].factor[0];
        if (label != SP_ELLIPSIS)
            keep_slot(b, y, s->factor[label]);
        for (int back = s->ellipsis_rank - 1; label == SP_ELLIPSIS && back >= 0; back--)
            keep_slot(b, y, s->factor[SP_ELLIPSIS + back]);
    }
}

/* PyTorch multiplies from left to right, and first sums what only one side has. A step that
 * contracts something is a matrix product. Returns the factors that such steps contract. */
static sp_factor_set count_steps(sp_builder *b, sp_tensor *const *operands, int count,
                                 const sp_tensor *y)
{
    sp_factor_set trivial = 0, all_contracted = 0;
    for (int f = 0; f < b->factor_count; f++)
        if (sp_always(b->factors[f].size, 1))
            trivial |= sp_only(f);
    sp_factor_set *needed_after = SP_NEW(b->arena, sp_factor_set, count);
    needed_after[count - 1] = sp_rule_factors_of(y);
    for (int i = count - 1; i > 0; i--)
        needed_after[i - 1] = needed_after[i] | sp_rule_factors_of(operands[i]);
    sp_factor_set left = sp_rule_factors_of(operands[0]);
    for (int i = 1; i < count; i++) {
        const sp_factor_set right = sp_rule_factors_of(operands[i]);
        const sp_factor_set contracted = left & right & ~needed_after[i] & ~trivial;
        left = (left | right) & needed_after[i];
        if (contracted)
            sp_rule_count_flops(b, left | contracted);
        if (i < count - 1)
            sp_rule_intermediate(b, left, sp_dtype_bytes(y->dtype));
        all_contracted |= contracted;
    }
    return all_contracted;
}

/* Of a chain of products, the first and the last operand stand for all. */
static void state_kernel(sp_builder *b, sp_tensor *const *operands, int count,
                         sp_factor_set contracted)
{
    const sp_tensor *left = NULL, *right = NULL;
    for (int i = 0; i < count; i++)
        if (sp_rule_factors_of(operands[i]) & contracted)
            *(left ? &right : &left) = operands[i];
    if (right)
        sp_rule_product_kernel(b, left, right, ~sp_rule_factors_of(b->outputs.items[0]));
    if (b->rule->kernel == SP_KERNEL_PRODUCT)
        b->rule->result_order = SP_ORDER_BY_GROUPS;
}

static void einsum_rule(sp_builder *b)
{
    int count;
    sp_tensor **operands = sp_arg_tensors(b, "tensors", &count);
    sp_equation equation;
    sp_error error;
    if (!sp_equation_parse(b->arena, sp_arg(b, "equation")->text, false, &equation, &error))
        sp_refuse(b, "%s", error.message);
    sp_require(b, equation.operands.count == count && equation.outputs.count <= 1,
               "the equation must name the %d operands and one result", count);

    slots s = {0};
    memset(s.factor, -1, sizeof s.factor);
    sp_factor_set diagonals = 0;
    for (int i = 0; i < count; i++)
        size_slots(b, &s, &equation.operands.items[i], operands[i]);
    for (int i = 0; i < count; i++)
        diagonals |= bind_operand(b, &s, &equation.operands.items[i], operands[i]);
    const sp_subscripts result =
        equation.outputs.count ? equation.outputs.items[0] : implied_output(b, &equation);
    sp_tensor *y = sp_rule_output(b, sp_result_type(b, operands, count));
    bind_output(b, &s, &result, y);

    const sp_factor_set contracted = count_steps(b, operands, count, y);
    state_kernel(b, operands, count, contracted);
    const sp_factor_set summed = ~sp_rule_factors_of(y) & ~contracted;
    bool sums = false;
    for (int f = 0; f < b->factor_count; f++)
        sums = sums || (summed & sp_only(f) && (count == 1 || b->factors[f].size.value != 1));
    if (sums && !sp_is_floating(y->dtype))
        y->dtype = SP_INT64;
    sp_rule_keep_whole(b, diagonals | (y->dtype == SP_BOOL ? contracted : 0));
    if (count == 1 && !sums && operands[0]->operand == 0)
        b->rule->alias = SP_ALIAS_STRIDED;
    int gradients = 0;
    for (int i = 0; i < count; i++)
        gradients += operands[i]->requires_grad;
    for (int i = 0; i < count; i++) {
        if (count == 2 && contracted)
            sp_require_same_dtype(b, operands[i], operands[0]);
        operands[i]->rule.saved = gradients > operands[i]->requires_grad;
        sp_rule_linear(b, operands[i]);
    }
}

static const sp_op_row rows[] = {
    {"einsum(str equation, Tensor[] tensors, *, int[]? path=None)", einsum_rule,
     .autocast = SP_AUTOCAST_LOWER},
};
SP_FAMILY(einsum, "Einsum", rows);

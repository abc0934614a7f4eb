/* Users' rules for their own ops, written as equations. */
#include "daemon/planner/ops/equation.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

/* In these rules a label's number is its factor's; the ellipsis's factors come after. */
typedef struct labelling {
    uint64_t sized;  /* the labels whose size is known */
    sp_tensor batch; /* the dimensions that the ellipsis stands for */
} labelling;

static bool is_ellipsis(const sp_dim_factors *dim)
{
    return dim->count == 1 && dim->factor[0] == SP_ELLIPSIS;
}

/* Learns the size of the dimension's label, if just one of them lacks it. */
static void learn_size(sp_builder *b, labelling *l, const sp_dim_factors *labels, sp_size size)
{
    int unknown = -1;
    sp_size known = sp_constant(1);
    for (int i = 0; i < labels->count; i++) {
        const int label = labels->factor[i];
        if (l->sized & sp_only(label))
            known = sp_times(b, known, b->factors[label].size);
        else if (unknown >= 0)
            return;
        else
            unknown = label;
    }
    if (unknown < 0 || known.value == 0)
        return;
    b->factors[unknown].size = sp_over(b, size, known);
    l->sized |= sp_only(unknown);
}

static void learn_sizes(sp_builder *b, labelling *l, const sp_subscripts *term, const sp_tensor *t)
{
    const int spread = sp_term_ellipsis_rank(b, term, t);
    for (int i = 0, d = 0; i < term->count; i++) {
        if (is_ellipsis(&term->dim[i]))
            d += spread;
        else
            learn_size(b, l, &term->dim[i], t->size[d++]);
    }
}

static sp_size product_of(sp_builder *b, const sp_dim_factors *labels)
{
    sp_size size = sp_constant(1);
    for (int i = 0; i < labels->count; i++)
        size = sp_times(b, size, b->factors[labels->factor[i]].size);
    return size;
}

static void bind_operand(sp_builder *b, labelling *l, const sp_subscripts *term, sp_tensor *t,
                         bool defines_batch)
{
    const int spread = sp_term_ellipsis_rank(b, term, t);
    for (int i = 0, d = 0; i < term->count; i++) {
        if (!is_ellipsis(&term->dim[i])) {
            sp_require_size(b, t, d, product_of(b, &term->dim[i]));
            t->rule.dim[d++] = term->dim[i];
            continue;
        }
        if (defines_batch)
            sp_rule_pass(b, t, d, d + spread, &l->batch);
        sp_require(b, spread == l->batch.rank, "the ellipsis is %s, which %s %s does not have",
                   sp_tensor_shape_text(b, &l->batch), t->name, sp_tensor_shape_text(b, t));
        for (int within = 0; within < spread; within++)
            sp_rule_align(b, t, d++, &l->batch, within);
    }
}

static void add_output(sp_builder *b, const labelling *l, const sp_subscripts *term, sp_dtype dtype)
{
    sp_tensor *y = sp_rule_output(b, dtype);
    for (int i = 0; i < term->count; i++) {
        if (!is_ellipsis(&term->dim[i]))
            y->rule.dim[sp_rule_extend(b, y, product_of(b, &term->dim[i]))] = term->dim[i];
        for (int d = 0; is_ellipsis(&term->dim[i]) && d < l->batch.rank; d++)
            y->rule.dim[sp_rule_extend(b, y, l->batch.size[d])] = l->batch.rule.dim[d];
    }
}

/* Passed if every result has it, summed if none has, and otherwise whole. */
static sp_factor_set classify_factors(sp_builder *b, uint64_t whole)
{
    sp_factor_set in_all = SP_ALL_FACTORS, in_any = 0, summed = 0;
    for (int i = 0; i < b->outputs.count; i++) {
        in_all &= sp_rule_factors_of(b->outputs.items[i]);
        in_any |= sp_rule_factors_of(b->outputs.items[i]);
    }
    for (int f = 0; f < b->factor_count; f++) {
        if (!((in_any | whole) & sp_only(f))) {
            b->factors[f].kind = SP_FACTOR_REDUCE;
            summed |= sp_only(f);
        }
    }
    sp_rule_keep_whole(b, whole | (in_any & ~in_all));
    return summed;
}

/* A number is its own size. A name that only results have takes the size that was recorded. */
static void size_labels(sp_builder *b, labelling *l, sp_tensor *const *operands)
{
    const sp_equation *equation = b->call->op->equation;
    for (int label = 0; label < equation->label_count; label++) {
        const char *name = equation->labels[label];
        const bool is_number = isdigit((unsigned char)*name);
        sp_rule_factor(b, sp_constant(is_number ? strtoll(name, NULL, 10) : 1), SP_FACTOR_PASS);
        l->sized |= is_number ? sp_only(label) : 0;
    }
    for (int round = 0; round <= equation->label_count; round++)
        for (int i = 0; i < equation->operands.count; i++)
            learn_sizes(b, l, &equation->operands.items[i], operands[i]);
    for (int i = 0; i < b->call->recorded_count; i++) {
        const sp_shape *shape = &b->call->recorded[i].shape;
        sp_tensor recorded = {"the recorded result", shape->rank};
        memcpy(recorded.size, shape->dim, sizeof recorded.size);
        learn_sizes(b, l, &equation->outputs.items[i], &recorded);
    }
    for (int label = 0; label < equation->label_count; label++)
        sp_require(b, l->sized & sp_only(label), "no tensor tells the size of '%s' in its rule",
                   equation->labels[label]);
}

static void check_against_record(sp_builder *b, const sp_tensor *y, const sp_shape *recorded)
{
    bool agrees = y->rank == recorded->rank;
    for (int d = 0; agrees && d < y->rank; d++)
        agrees =
            y->size[d].expr || recorded->dim[d].expr || y->size[d].value == recorded->dim[d].value;
    sp_require(b, agrees, "its rule gives the result %s, but the graph records another shape",
               sp_tensor_shape_text(b, y));
}

/* An operand without a summed label would count on every rank, unless it is a bias marked so. */
static void bind_sums(sp_builder *b, sp_tensor *const *operands, sp_factor_set summed)
{
    const sp_equation *equation = b->call->op->equation;
    int multiplied = 0;
    for (int i = 0; i < equation->operands.count; i++) {
        const sp_factor_set lacked = summed & ~sp_rule_factors_of(operands[i]);
        const bool is_added = equation->operands.items[i].is_added;
        multiplied += !is_added;
        if (is_added)
            sp_rule_add_once(b, operands[i], lacked);
        else
            sp_rule_keep_whole(b, lacked);
    }
    if (summed && multiplied > 1)
        sp_rule_count_flops(b, SP_ALL_FACTORS);
}

/* The operands, named as their arguments are. */
static sp_tensor **name_operands(sp_builder *b)
{
    const sp_equation *equation = b->call->op->equation;
    const int count = b->call->operand_count;
    sp_require(b, equation->operands.count == count,
               "its rule names %d tensors, but it is given %d", equation->operands.count, count);
    sp_tensor **operands = SP_NEW(b->arena, sp_tensor *, count);
    for (int i = 0; i < b->call->argument_count; i++) {
        const sp_argument *argument = &b->call->arguments[i];
        if (argument->kind == SP_ARG_TENSOR && argument->name && *argument->name)
            operands[argument->operand] = sp_arg_at(b, i);
    }
    for (int i = 0; i < count; i++) {
        if (operands[i])
            continue;
        sp_require(b, !equation->operands.items[i].is_added,
                   "operand %d is marked with +, so it must be an argument with a name", i);
        operands[i] = &b->operands[i];
        operands[i]->name = sp_format(b->arena, "operand %d", i);
    }
    return operands;
}

static void user_rule(sp_builder *b)
{
    const sp_equation *equation = b->call->op->equation;
    const int count = b->call->operand_count, recorded = b->call->recorded_count;
    sp_require(b, !recorded || recorded == equation->outputs.count,
               "its rule names %d results, but it has %d", equation->outputs.count, recorded);
    sp_tensor **operands = name_operands(b);
    labelling l = {.batch.name = "the ellipsis"};
    size_labels(b, &l, operands);

    sp_factor_set given = 0;
    bool has_batch = false;
    for (int i = 0; i < count; i++) {
        bind_operand(b, &l, &equation->operands.items[i], operands[i], !has_batch);
        has_batch = has_batch || equation->operands.items[i].has_ellipsis;
        given |= sp_rule_factors_of(operands[i]);
        operands[i]->rule.saved = !equation->operands.items[i].is_added;
    }
    for (int i = 0; i < equation->outputs.count; i++) {
        add_output(b, &l, &equation->outputs.items[i],
                   recorded ? b->call->recorded[i].dtype : sp_result_type(b, operands, count));
        if (recorded)
            check_against_record(b, b->outputs.items[i], &b->call->recorded[i].shape);
    }
    bind_sums(b, operands, classify_factors(b, equation->whole | ~given));
    sp_rule_no_empty_shard(b, SP_ALL_FACTORS);
}

/* "bsk,nk->bsn" has letters for labels; a space between two names, or any mark, means words. */
static bool uses_words(const char *text)
{
    if (strpbrk(text, "()!+_0123456789"))
        return true;
    bool after_name = false, after_space = false;
    for (; *text; text++) {
        if (isspace((unsigned char)*text)) {
            after_space = true;
            continue;
        }
        const bool in_name = isalpha((unsigned char)*text) || *text == '.';
        if (in_name && after_name && after_space)
            return true;
        after_name = in_name;
        after_space = false;
    }
    return false;
}

static bool check_term(const sp_equation *equation, const sp_subscripts *term, uint64_t allowed,
                       sp_error *error)
{
    uint64_t seen = 0;
    for (int d = 0; d < term->count; d++) {
        for (int i = 0; i < term->dim[d].count; i++) {
            const int label = term->dim[d].factor[i];
            const char *name = label == SP_ELLIPSIS ? "..." : equation->labels[label];
            if (seen & sp_only(label))
                return sp_fail(error, SP_INVALID, "one tensor has '%s' twice", name);
            if (!(allowed & sp_only(label)) && label == SP_ELLIPSIS)
                return sp_fail(error, SP_INVALID, "a result has '...', but no operand");
            if (!(allowed & sp_only(label)))
                return sp_fail(
                    error, SP_INVALID,
                    "a result has '%s', but no operand; write '!%s' if it is a new dimension", name,
                    name);
            seen |= sp_only(label);
        }
    }
    return true;
}

static bool read_rule(sp_arena *arena, const char *text, sp_equation *equation, sp_error *error)
{
    if (!sp_equation_parse(arena, text, uses_words(text), equation, error))
        return false;
    if (equation->outputs.count == 0)
        return sp_fail(error, SP_INVALID, "'->' is missing; write it like 'b k, n k -> b n'");
    uint64_t known = 0;
    for (int i = 0; i < equation->operands.count; i++) {
        if (!check_term(equation, &equation->operands.items[i], UINT64_MAX, error))
            return false;
        known |= sp_term_labels(&equation->operands.items[i]);
    }
    for (int i = 0; i < equation->outputs.count; i++)
        if (!check_term(equation, &equation->outputs.items[i], known | equation->whole, error))
            return false;
    return true;
}

const sp_op *sp_op_from_text(sp_arena *arena, const char *name, const char *rule, sp_error *error)
{
    static const sp_op_row row = {"(...)", user_rule};
    sp_equation *equation = SP_NEW(arena, sp_equation, 1);
    if (!read_rule(arena, rule, equation, error)) {
        sp_error_prefix(error, "the rule for %s", name);
        return NULL;
    }
    sp_op *op = SP_NEW(arena, sp_op, 1);
    *op = (sp_op){.name = sp_strdup(arena, name), .row = &row, .equation = equation};
    return op;
}

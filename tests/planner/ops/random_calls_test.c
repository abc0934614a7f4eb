/* Calls drawn at random from each op's schema, most of them nonsense. */
#include "base/random.h"
#include "daemon/planner/graph/symbols.h"
#include "daemon/planner/ops/table.h"
#include "tests/support/test.h"

#include <math.h>
#include <stdlib.h>

enum { SIZES = 3, MAX_ITEMS = 4, CALLS_PER_OP = 300 };

typedef struct drawer {
    sp_arena *arena;
    sp_random random;
    const sp_size *sizes; /* what shapes and most integers are made of */
    bool wild;            /* now and then, a number at the edge of its range */
    int rank;             /* most tensors of one call agree in rank and dtype */
    sp_dtype dtype;
    SP_LIST(const sp_meta *) operands;
} drawer;

#define ONE_OF(d, choices) ((choices)[sp_random_below(&(d)->random, SP_COUNT_OF(choices))])

static bool one_in(drawer *d, int count)
{
    return sp_random_below(&d->random, count) == 0;
}

static sp_size draw_integer(drawer *d)
{
    static const int64_t small[] = {-2, -1, 0, 0, 1, 1, 1, 2, 2, 3};
    static const int64_t edges[] = {INT64_MIN, INT64_MIN + 1, -(1LL << 32),
                                    1LL << 31, 1LL << 62,     INT64_MAX};
    if (d->wild && one_in(d, 4))
        return sp_constant(ONE_OF(d, edges));
    return one_in(d, 4) ? d->sizes[sp_random_below(&d->random, SIZES)]
                        : sp_constant(ONE_OF(d, small));
}

static sp_dtype draw_dtype(drawer *d)
{
    static const sp_dtype dtypes[] = {SP_FLOAT32,   SP_FLOAT32,    SP_FLOAT32, SP_INT64,
                                      SP_INT64,     SP_INT32,      SP_BOOL,    SP_BFLOAT16,
                                      SP_COMPLEX64, SP_FLOAT8_E5M2};
    return ONE_OF(d, dtypes);
}

static sp_argument draw_tensor(drawer *d)
{
    static const int64_t odd_sizes[] = {0, 1, 1, 2, 1LL << 20};
    sp_meta *meta = SP_NEW(d->arena, sp_meta, 1);
    meta->shape.rank = one_in(d, 2) ? d->rank : sp_random_below(&d->random, 4);
    for (int dim = 0, large = 0; dim < meta->shape.rank; dim++) {
        sp_size size = d->sizes[one_in(d, 2) ? 0 : sp_random_below(&d->random, SIZES)];
        if (one_in(d, 8))
            size =
                sp_constant(odd_sizes[sp_random_below(&d->random, d->wild && large < 2 ? 5 : 4)]);
        large += size.value > 1000;
        meta->shape.dim[dim] = size;
    }
    meta->dtype = one_in(d, 4) ? draw_dtype(d) : d->dtype;
    meta->requires_grad = one_in(d, 3) && sp_dtype_class_of(meta->dtype) >= SP_FLOATING;
    *SP_PUSH(d->arena, &d->operands) = meta;
    return (sp_argument){.kind = SP_ARG_TENSOR, .operand = d->operands.count - 1};
}

static sp_argument draw_item(drawer *d, sp_argument_kind kind)
{
    static const double reals[] = {0, 0.5, 1, 2, -1.5, 1e300, INFINITY, NAN};
    static const char *const texts[] = {"",          "none",      "same",     "valid", "reflect",
                                        "constant",  "sum",       "circular", "add",   "floor",
                                        "...i,...i", "ij,jk->ik", "ii"};
    static const sp_argument_kind numbers[] = {SP_ARG_BOOL, SP_ARG_INT, SP_ARG_INT, SP_ARG_FLOAT};
    if (kind == SP_ARG_NONE || (kind == SP_ARG_TENSOR && one_in(d, 30)))
        kind = ONE_OF(d, numbers);
    switch (kind) {
    case SP_ARG_TENSOR:
        return draw_tensor(d);
    case SP_ARG_BOOL:
        return (sp_argument){.kind = kind, .flag = one_in(d, 2)};
    case SP_ARG_INT:
        return (sp_argument){.kind = kind, .integer = draw_integer(d)};
    case SP_ARG_FLOAT:
        return (sp_argument){.kind = kind, .real = ONE_OF(d, reals)};
    case SP_ARG_DTYPE:
        return (sp_argument){.kind = kind, .dtype = draw_dtype(d)};
    default:
        return (sp_argument){.kind = kind, .text = ONE_OF(d, texts)};
    }
}

static sp_argument draw_argument(drawer *d, const sp_parameter *parameter)
{
    if (parameter->has_default && !one_in(d, 3))
        return parameter->default_value;
    if (parameter->optional && (one_in(d, 2) || !parameter->type->accepted))
        return (sp_argument){.kind = SP_ARG_NONE};
    if (!parameter->is_list)
        return draw_item(d, parameter->type->kind);
    const int count = parameter->length && one_in(d, 2)
                          ? parameter->length
                          : sp_random_below(&d->random, MAX_ITEMS + 1);
    sp_argument *items = SP_NEW(d->arena, sp_argument, count);
    for (int i = 0; i < count; i++)
        if (!parameter->optional_items || !one_in(d, 3))
            items[i] = draw_item(d, parameter->type->kind);
    return (sp_argument){.kind = SP_ARG_LIST, .list = {count, items}};
}

/* One seed gives one call, whatever the sizes are. */
static sp_call draw_call(sp_arena *arena, const sp_op *op, uint64_t seed, const sp_size *sizes,
                         bool wild)
{
    drawer d = {arena, {seed}, sizes, wild};
    d.rank = wild && one_in(&d, 10) ? SP_MAX_RANK : sp_random_below(&d.random, 6);
    d.dtype = draw_dtype(&d);
    sp_argument *arguments = SP_NEW(arena, sp_argument, op->schema.count);
    for (int i = 0; i < op->schema.count; i++)
        arguments[i] = draw_argument(&d, &op->schema.parameters[i]);
    return (sp_call){op, op->schema.count, d.operands.count, arguments, d.operands.items, true};
}

static bool infer(sp_arena *arena, sp_symbols *symbols, sp_call *call, sp_inferred *inferred)
{
    sp_error error = {0};
    if (sp_op_bind(arena, call, &error) && sp_op_infer(arena, symbols, call, inferred, &error))
        return true;
    if (error.code != SP_INVALID || !*error.message)
        FAIL_TEST("%s is refused without a reason", call->op->name);
    return false;
}

static void check_factors(const sp_call *call, const sp_rule *rule, const sp_rule_tensor *tensor,
                          const sp_shape *shape)
{
    assert_int_equal(tensor->rank, shape->rank);
    for (int d = 0; d < shape->rank; d++) {
        const sp_dim_factors *dim = &tensor->dim[d];
        double product = 1;
        for (int i = 0; i < dim->count; i++) {
            assert_in_range(dim->factor[i], 0, rule->factor_count - 1);
            product *= (double)rule->factors[dim->factor[i]].size.value;
        }
        const bool has_sections = tensor->section_count && tensor->section_dim == d;
        const double size = (double)shape->dim[d].value;
        if (size < 0 || (dim->count && !has_sections && fabs(product - size) > 1e-12 * size))
            FAIL_TEST("%s: a dimension of %g has factors of %g", call->op->name, size, product);
    }
}

static int calls_per_op(void)
{
    const char *text = getenv("SHARDPLAN_RANDOM_CALLS");
    return text ? (int)strtol(text, NULL, 10) : CALLS_PER_OP;
}

static void any_call_is_refused_or_has_factors_that_make_its_shapes(void **state)
{
    const sp_size sizes[SIZES] = {{4}, {3}, {6}};
    int accepted = 0;
    for (int i = 0; i < sp_op_count() * calls_per_op(); i++) {
        sp_arena_reset(*state);
        sp_call call = draw_call(*state, sp_op_at(i / calls_per_op()), i, sizes, i % 2);
        sp_inferred inferred;
        if (!infer(*state, sp_symbols_create(*state), &call, &inferred))
            continue;
        accepted++;
        const sp_rule *rule = inferred.rule;
        for (int t = 0; t < rule->operand_count; t++)
            check_factors(&call, rule, &rule->operands[t], &call.operands[t]->shape);
        for (int t = 0; t < rule->output_count; t++)
            check_factors(&call, rule, &rule->outputs[t], &inferred.outputs[t].shape);
        assert_true(rule->alias == SP_ALIAS_NONE || rule->operand_count > 0);
    }
    assert_true(accepted > sp_op_count() * calls_per_op() / 4);
}

static sp_symbols *symbols_at(sp_arena *arena, const sp_size *hints, sp_size *sizes)
{
    sp_symbols *symbols = sp_symbols_create(arena);
    for (int i = 0; i < SIZES; i++) {
        sp_symbol *symbol = sp_symbol_declare(symbols, sp_format(arena, "s%d", i));
        symbol->hint = hints[i].value;
        symbol->has_hint = true;
        symbol->range = (sp_range){1, 4096};
        sizes[i] = sp_symbol_use(symbols, symbol);
    }
    return symbols;
}

/* False if the guards do not hold at `others`. */
static bool compare_at(sp_arena *arena, const sp_op *op, uint64_t seed, sp_symbols *symbols,
                       const sp_inferred *symbolic, const sp_size *others)
{
    sp_size unused[SIZES];
    sp_symbols *there = symbols_at(arena, others, unused);
    for (int g = 0; g < sp_guard_count(symbols); g++)
        if (!sp_guard_holds(there, sp_guard_spell(symbols, g, SP_CANONICAL_NAMES)))
            return false;
    sp_call call = draw_call(arena, op, seed, others, false);
    sp_inferred plain;
    if (!infer(arena, sp_symbols_create(arena), &call, &plain) ||
        plain.output_count != symbolic->output_count)
        FAIL_TEST("%s, seed %d: the guards hold, but the call has another answer", op->name,
                  (int)seed);
    for (int t = 0; t < plain.output_count; t++) {
        const sp_shape *shape = &symbolic->outputs[t].shape, *expected = &plain.outputs[t].shape;
        assert_int_equal(shape->rank, expected->rank);
        for (int d = 0; d < shape->rank; d++) {
            const char *text = sp_size_spell(symbols, shape->dim[d], SP_CANONICAL_NAMES);
            sp_size size;
            sp_error error;
            assert_ok(sp_size_parse(there, text, SP_CANONICAL_NAMES, &size, &error), error);
            if (size.value != expected->dim[d].value)
                FAIL_TEST("%s, seed %d: a size is not %s", op->name, (int)seed, text);
        }
    }
    return true;
}

static void a_symbolic_answer_is_right_wherever_its_guards_hold(void **state)
{
    static const sp_size hints[SIZES] = {{4}, {3}, {6}};
    static const sp_size others[][SIZES] = {
        {{8}, {5}, {12}}, {{1}, {1}, {1}}, {{4}, {4}, {2}}, {{5}, {1}, {7}}};
    const int count = calls_per_op() / 4;
    int compared = 0;
    for (int i = 0; i < sp_op_count() * count; i++) {
        sp_arena_reset(*state);
        sp_size sizes[SIZES];
        sp_symbols *symbols = symbols_at(*state, hints, sizes);
        sp_call call = draw_call(*state, sp_op_at(i / count), i, sizes, false);
        sp_inferred symbolic;
        if (!infer(*state, symbols, &call, &symbolic) || sp_symbol_count(symbols) > SIZES)
            continue;
        for (int o = 0; o < SP_COUNT_OF(others); o++)
            compared += compare_at(*state, call.op, i, symbols, &symbolic, others[o]);
    }
    assert_true(compared > sp_op_count() * count / 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ARENA_TEST(any_call_is_refused_or_has_factors_that_make_its_shapes),
        ARENA_TEST(a_symbolic_answer_is_right_wherever_its_guards_hold),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* Symbolic sizes: their canonical form, and the guards under which answers hold. */
#include "base/checked.h"
#include "base/random.h"
#include "base/text.h"
#include "daemon/planner/graph/symbols.h"
#include "tests/support/test.h"

enum { SYMBOLS = 3, LOW = 2, HIGH = 40 };

/* The symbols a, b and c, in that canonical order. */
static sp_symbols *symbols_at(sp_arena *arena, const int64_t hints[SYMBOLS])
{
    static const char *const names[] = {"a", "b", "c"};
    sp_symbols *symbols = sp_symbols_create(arena);
    for (int i = 0; i < SYMBOLS; i++) {
        sp_symbols_constrain(symbols, names[i], (sp_range){LOW, HIGH}, &hints[i]);
        sp_symbol_use(symbols, sp_symbol_find(symbols, names[i]));
    }
    return symbols;
}

static sp_size parse(sp_symbols *symbols, const char *text)
{
    sp_size size;
    sp_error error;
    assert_ok(sp_size_parse(symbols, text, SP_CALLERS_NAMES, &size, &error), error);
    return size;
}

static void equal_sizes_have_one_spelling(void **state)
{
    static const char *const cases[][2] = {
        {"b*a + a*b", "2*a*b"},
        {"(a + 1)*(a - 1)", "a*a - 1"},
        {"(a*b*6)//(2*b)", "3*a"},
        {"(a*b + b)//(a + 1)", "b"},
        {"(4*a + 2)//2", "2*a + 1"},
        {"((a - 1)//2)//2", "(a + 3)//4 - 1"},
        {"(8*a + 3) % 4", "3"},
        {"max(b, a)", "max(a, b)"},
        {"min(a, 9223372036854775807)", "a"},
        {"max(a, 1)", "a"},
        {"min(a, a + b)", "a"},
        {"a//64", "0"},
        {"Add(Mul(Integer(2), Symbol('a', positive=True, integer=True)), Integer(-1))", "2*a - 1"},
        {"Pow(Symbol('b'), Integer(2))", "b*b"},
    };
    sp_symbols *symbols = symbols_at(*state, (int64_t[]){8, 5, 3});
    for (int i = 0; i < SP_COUNT_OF(cases); i++)
        assert_string_equal(sp_size_text(symbols, parse(symbols, cases[i][0])), cases[i][1]);
    assert_int_equal(sp_guard_count(symbols), 0);
}

static void only_what_the_ranges_leave_open_is_a_guard(void **state)
{
    sp_symbols *symbols = symbols_at(*state, (int64_t[]){16, 16, 3});
    const sp_size a = parse(symbols, "a"), b = parse(symbols, "b");
    assert_false(sp_size_eq(symbols, a, sp_constant(1)));
    assert_true(sp_size_divides(symbols, sp_constant(2), parse(symbols, "4*c")));
    assert_int_equal(sp_guard_count(symbols), 0);
    assert_true(sp_size_divides(symbols, sp_constant(8), a));
    assert_true(sp_size_eq(symbols, b, a) && sp_size_eq(symbols, a, b));
    assert_true(sp_size_lt(symbols, sp_constant(9), a));
    assert_int_equal(sp_guard_count(symbols), 3);
    assert_string_equal(sp_guard_text(symbols, 0), "a % 8 == 0");
    assert_string_equal(sp_guard_text(symbols, 1), "a == b");
    assert_string_equal(sp_guard_text(symbols, 2), "a > 9");
}

static void bad_expressions_are_refused(void **state)
{
    static const char *const cases[][2] = {
        {"", "a number or a symbol is missing"},
        {"d", "no symbol 'd'"},
        {"(a", "')' is missing"},
        {"a / 2", "not integer arithmetic"},
        {"a//(b - b)", "divides by zero"},
        {"a**63", "overflows"},
        {"99999999999999999999", "too large"},
        {"sin(a)", "'sin' is no integer arithmetic"},
    };
    sp_symbols *symbols = symbols_at(*state, (int64_t[]){8, 5, 3});
    sp_size size;
    sp_error error;
    for (int i = 0; i < SP_COUNT_OF(cases); i++) {
        assert_false(sp_size_parse(symbols, cases[i][0], SP_CALLERS_NAMES, &size, &error));
        assert_contains(error.message, cases[i][1]);
    }
    const char *deep = memset(sp_alloc(*state, 5001, 1), '(', 5000);
    assert_false(sp_size_parse(symbols, deep, SP_CALLERS_NAMES, &size, &error));
    assert_contains(error.message, "nested too deeply");
}

static const char *random_expression(sp_arena *arena, sp_random *random, int depth)
{
    static const char *const leaves[] = {"a", "b", "c", "a", "b", "1", "2", "3", "8", "(-2)"};
    static const char *const forms[][3] = {
        {"(", " + ", ")"}, {"(", " - ", ")"},   {"(", "*", ")"},    {"(", "//", ")"},
        {"(", " % ", ")"}, {"min(", ", ", ")"}, {"max(", ", ", ")"}};
    if (!depth || !sp_random_below(random, 5))
        return leaves[sp_random_below(random, SP_COUNT_OF(leaves))];
    const char *const *form = forms[sp_random_below(random, SP_COUNT_OF(forms))];
    const char *left = random_expression(arena, random, depth - 1);
    return sp_format(arena, "%s%s%s%s%s", form[0], left, form[1],
                     random_expression(arena, random, depth - 1), form[2]);
}

/* With the symbols as constants, so that nothing is simplified. False on a division by zero. */
static bool evaluate(sp_arena *arena, const char *text, const int64_t *point, int64_t *value)
{
    sp_symbols *symbols = sp_symbols_create(arena);
    for (int i = 0; i < SYMBOLS; i++)
        sp_symbols_constrain(symbols, (char[]){(char)('a' + i), 0}, (sp_range){point[i], point[i]},
                             &point[i]);
    sp_size size;
    sp_error error;
    const bool defined = sp_size_parse(symbols, text, SP_CALLERS_NAMES, &size, &error);
    *value = size.value;
    return defined;
}

static void random_point(sp_random *random, int64_t *point)
{
    for (int i = 0; i < SYMBOLS; i++)
        point[i] = LOW + sp_random_below(random, sp_random_below(random, 2) ? 4 : HIGH - LOW + 1);
}

static bool guards_hold(sp_arena *arena, sp_symbols *symbols, const int64_t *point)
{
    sp_symbols *elsewhere = symbols_at(arena, point);
    for (int i = 0; i < sp_guard_count(symbols); i++)
        if (!sp_guard_holds(elsewhere, sp_guard_spell(symbols, i, SP_CANONICAL_NAMES)))
            return false;
    return true;
}

static void forms_ranges_and_comparisons_hold_wherever_the_guards_do(void **state)
{
    sp_random random = {1};
    int checked = 0;
    for (int trial = 0; trial < 3000; trial++, sp_arena_reset(*state)) {
        int64_t point[SYMBOLS], value, other_value, spelt;
        const char *text = random_expression(*state, &random, 3);
        const char *other = random_expression(*state, &random, 2);
        random_point(&random, point);
        if (!evaluate(*state, text, point, &value) || !evaluate(*state, other, point, &other_value))
            continue;
        sp_symbols *symbols = symbols_at(*state, point);
        const sp_size size = parse(symbols, text);
        assert_int_equal(size.value, value);
        const bool less = sp_size_lt(symbols, size, parse(symbols, other));
        assert_true(guards_hold(*state, symbols, point));
        for (int again = 0; again < 4; again++) {
            random_point(&random, point);
            if (!guards_hold(*state, symbols, point) || !evaluate(*state, text, point, &value) ||
                !evaluate(*state, other, point, &other_value))
                continue;
            if (!evaluate(*state, sp_size_text(symbols, size), point, &spelt) || spelt != value)
                FAIL_TEST("%s is not %s", text, sp_size_text(symbols, size));
            assert_true(sp_size_range(size).low <= value && value <= sp_size_range(size).high);
            assert_int_equal(less, value < other_value);
            checked++;
        }
    }
    assert_true(checked > 5000);
}

static const char *reduced(sp_arena *arena, const char *guards)
{
    sp_symbols *symbols = symbols_at(arena, (int64_t[]){24, 24, 3});
    char *rest = sp_strdup(arena, guards);
    while (rest)
        assert_true(sp_guard_adopt(symbols, strsep(&rest, ",")));
    sp_guards_reduce(symbols);
    sp_text text = {arena};
    for (int i = 0; i < sp_guard_count(symbols); i++)
        sp_text_printf(&text, "%s%s", i ? ", " : "", sp_guard_text(symbols, i));
    return sp_text_string(&text);
}

static void guards_that_others_imply_are_dropped(void **state)
{
    static const char *const cases[][2] = {
        {"s0 % 2 == 0, s0 % 8 == 0, (4*s0) % 8 == 0, (s0*s2) % 8 == 0, (s0//2) % 4 == 0",
         "a % 8 == 0, a <= 40, b <= 40, c <= 40"},
        {"s0 % 4 == 0, s0 % 6 == 0, s0 != 7, s0 != 12",
         "a % 12 == 0, a != 12, a <= 40, b <= 40, c <= 40"},
        {"s0 % 8 == 0, s0*s2 == 72, s0 == 24, s2 == 3, s2 < s0", "a == 24, c == 3, b <= 40"},
        {"s0 > 4, s0 >= 9, s0 < 30, s0 != 35", "a >= 9, a < 30, b <= 40, c <= 40"},
        {"s0 == s1, s0 % 8 == 0, s1 % 4 == 0", "a == b, a % 8 == 0, a <= 40, c <= 40"},
        {"s0 % 4 == 0, (s0*s2) % 8 == 0", "a % 4 == 0, (a*c) % 8 == 0, a <= 40, b <= 40, c <= 40"}};
    for (int i = 0; i < SP_COUNT_OF(cases); i++)
        assert_string_equal(reduced(*state, cases[i][0]), cases[i][1]);
}

static void reduced_guards_admit_the_same_sizes(void **state)
{
    enum { POINTS = 24 };
    sp_random random = {2};
    int admitted = 0, dropped = 0;
    for (int trial = 0; trial < 500; trial++, sp_arena_reset(*state)) {
        int64_t hints[SYMBOLS], points[POINTS][SYMBOLS];
        random_point(&random, hints);
        sp_symbols *symbols = symbols_at(*state, hints);
        for (int i = 0; i < 4; i++) {
            const sp_size size = parse(symbols, random_expression(*state, &random, 1));
            const sp_size other = parse(symbols, random_expression(*state, &random, 0));
            const int question = (int)sp_random_below(&random, 6);
            if (question == 0)
                sp_size_fix(symbols, size);
            else
                (question == 1   ? sp_size_eq
                 : question == 2 ? sp_size_lt
                                 : sp_size_divides)(symbols, other, size);
        }
        bool held[POINTS];
        for (int p = 0; p < POINTS; p++) {
            random_point(&random, points[p]);
            points[p][p % SYMBOLS] = hints[p % SYMBOLS];
            admitted += held[p] = guards_hold(*state, symbols, points[p]);
        }
        const int before = sp_guard_count(symbols) + SYMBOLS;
        sp_guards_reduce(symbols);
        dropped += before - sp_guard_count(symbols);
        for (int p = 0; p < POINTS; p++)
            assert_int_equal(guards_hold(*state, symbols, points[p]), held[p]);
    }
    assert_true(admitted > 2000 && dropped > 100);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ARENA_TEST(equal_sizes_have_one_spelling),
        ARENA_TEST(only_what_the_ranges_leave_open_is_a_guard),
        ARENA_TEST(bad_expressions_are_refused),
        ARENA_TEST(forms_ranges_and_comparisons_hold_wherever_the_guards_do),
        ARENA_TEST(guards_that_others_imply_are_dropped),
        ARENA_TEST(reduced_guards_admit_the_same_sizes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

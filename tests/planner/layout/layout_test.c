#include "tests/planner/layout/reference.h"

#include "base/checked.h"
#include "base/file.h"
#include "base/text.h"
#include "daemon/planner/layout/indices.h"

typedef struct shared_case {
    const char *field[5];
} shared_case;
typedef SP_LIST(shared_case) shared_cases;

/* The lines of a file that the Python client's tests read too. */
static shared_cases read_cases(sp_arena *arena, const char *path)
{
    sp_bytes contents;
    sp_error error;
    assert_ok(sp_file_read(arena, path, 1 << 20, &contents, &error), error);
    shared_cases cases = {0};
    for (char *rest = sp_strdup(arena, contents.data), *line; (line = strsep(&rest, "\n"));) {
        if (!*line || *line == '#')
            continue;
        shared_case *added = SP_PUSH(arena, &cases);
        for (int index = 0; index < SP_COUNT_OF(added->field); index++)
            added->field[index] = line ? strsep(&line, "|") : "";
    }
    assert_true(cases.count > 0);
    return cases;
}

/* Each rank's runs in dimension 0: "0:3 6:9, 3:6". */
static const char *runs_text(sp_arena *arena, const sp_distribution *tensor)
{
    sp_text text = {arena};
    for (int rank = 0; tensor->shape->rank && rank < sp_mesh_devices(tensor->mesh); rank++) {
        const sp_indices indices = sp_indices_of(tensor, rank, 0);
        sp_text_puts(&text, rank ? "," : "");
        for (int64_t at = 0; at < indices.count;) {
            const sp_span run = sp_indices_run(&indices, at);
            sp_text_printf(&text, "%s%d:%d", rank || at ? " " : "", (int)run.begin,
                           (int)(run.begin + run.length));
            at += run.length;
        }
    }
    return sp_text_string(&text);
}

static void shared_layouts_have_their_spelling_and_their_elements(void **state)
{
    const shared_cases cases = read_cases(*state, SP_TEST_LAYOUTS "/read.txt");
    for (int index = 0; index < cases.count; index++) {
        const char *const *field = cases.items[index].field;
        const sp_extents shape = shape_of(field[0]);
        const sp_mesh mesh = mesh_of(field[1]);
        const sp_layout layout = layout_of(field[2], &shape, &mesh);
        assert_string_equal(sp_layout_text(*state, &layout, shape.rank), field[3]);
        assert_string_equal(runs_text(*state, &(sp_distribution){&shape, &mesh, &layout}),
                            field[4]);
    }
}

static void assert_refused(const char *text, const char *cause)
{
    const sp_extents shape = shape_of("12x8");
    const sp_mesh mesh = mesh_of("2x2");
    sp_layout layout;
    sp_error error;
    assert_false(sp_layout_parse(text, &shape, &mesh, &layout, &error));
    assert_contains(error.message, cause);
}

static void shared_malformed_texts_are_refused_with_the_cause(void **state)
{
    const shared_cases cases = read_cases(*state, SP_TEST_LAYOUTS "/refused.txt");
    for (int index = 0; index < cases.count; index++)
        assert_refused(cases.items[index].field[0], cases.items[index].field[1]);
}

static void layouts_beyond_the_shape_or_a_limit_are_refused(void **state)
{
    (void)state;
    static const char *const CASES[][2] = {
        {"S0", "it has 1 dimension and the tensor has 2"},
        {"S2R", "the mesh has no axis 2"},
        {"S0{5*_}R", "do not divide dimension 0"},
        {"S0{4294967296*_*4294967296}R", "do not divide dimension 0"},
        {"S0{99999999999999999999*_}R", "too large"},
        {"S0{2*_}1R", "or separate ones, major first"},
        {"S0{8+8}R", "add up to 16"},
        {"S0{1+1+1+1+1+1+1+1+4}R", "limit of 8 sections"},
        {"RRRRRRRRRRRRRR", "limit of 12 dimensions"},
        {"R\x1b", "layout 'R...': expected R or S, not the byte 0x1b"},
    };
    for (int index = 0; index < SP_COUNT_OF(CASES); index++)
        assert_refused(CASES[index][0], CASES[index][1]);
}

static void bad_meshes_are_refused(void **state)
{
    (void)state;
    sp_mesh mesh;
    sp_error error;
    assert_false(sp_mesh_make((int64_t[]){2, 0}, 2, &mesh, &error));
    assert_contains(error.message, "axis 1 has size 0");
    assert_false(sp_mesh_make((int64_t[]){2, 2, 2, 2, 2}, 5, &mesh, &error));
    assert_contains(error.message, "1 to 4 axes");
    assert_false(sp_mesh_make((int64_t[]){4, INT64_MAX}, 2, &mesh, &error));
    assert_int_equal(error.code, SP_TOO_LARGE);
}

/* `raw` is the tensor's layout before it was normalised. */
static void check_indices(const sp_distribution *tensor, const sp_layout *raw, int rank, int dim)
{
    const sp_indices indices = sp_indices_of(tensor, rank, dim);
    int64_t position = 0;
    for (int64_t index = 0; index < tensor->shape->size[dim]; index++) {
        assert_int_equal(sp_indices_below(&indices, index), position);
        const int holder = sp_index_holder(tensor, dim, index);
        assert_true(holds_index(raw, tensor->shape, tensor->mesh, holder, dim, index));
        if (!holds_index(raw, tensor->shape, tensor->mesh, rank, dim, index))
            continue;
        const sp_span run = sp_indices_run(&indices, position++);
        assert_int_equal(run.begin, index);
        assert_true(run.length > 0 && holder <= rank);
        assert_int_equal(sp_indices_below(&indices, index + run.length), position - 1 + run.length);
    }
    assert_int_equal(indices.count, position);
    const int64_t largest =
        sp_layout_local_shape(tensor->layout, tensor->shape, tensor->mesh).size[dim];
    assert_true(rank ? position <= largest : position == largest);
}

static void random_layouts_keep_their_meaning_in_every_form(void **state)
{
    sp_random random = {1};
    for (int round = 0; round < 4000; round++) {
        const sp_extents shape = random_shape(&random);
        const sp_mesh mesh = random_mesh(&random);
        const sp_layout raw = random_layout(&random, &shape, &mesh);
        sp_layout layout = raw;
        sp_layout_normalize(&layout, &shape, &mesh);
        const sp_layout read =
            layout_of(sp_layout_text(*state, &layout, shape.rank), &shape, &mesh);
        if (!sp_layout_equal(&read, &layout))
            FAIL_TEST("%s", case_text(*state, &shape, &mesh, &layout, &read));
        for (int rank = 0; rank < sp_mesh_devices(&mesh); rank++)
            for (int dim = 0; dim < shape.rank; dim++)
                check_indices(&(sp_distribution){&shape, &mesh, &layout}, &raw, rank, dim);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ARENA_TEST(shared_layouts_have_their_spelling_and_their_elements),
        ARENA_TEST(shared_malformed_texts_are_refused_with_the_cause),
        ARENA_TEST(layouts_beyond_the_shape_or_a_limit_are_refused),
        ARENA_TEST(bad_meshes_are_refused),
        ARENA_TEST(random_layouts_keep_their_meaning_in_every_form),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

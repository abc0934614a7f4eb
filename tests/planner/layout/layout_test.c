#include "tests/planner/layout/reference.h"

#include "base/checked.h"
#include "base/text.h"
#include "daemon/planner/layout/indices.h"

/* Each rank's runs in dimension 0: "0:3 | 3:5". */
static const char *runs_text(sp_arena *arena, const char *shape_text, const char *mesh_text,
                             const char *layout_text)
{
    const sp_extents shape = shape_of(shape_text);
    const sp_mesh mesh = mesh_of(mesh_text);
    const sp_layout layout = layout_of(layout_text, &shape, &mesh);
    sp_text text = {arena};
    for (int rank = 0; rank < sp_mesh_devices(&mesh); rank++) {
        const sp_indices indices =
            sp_indices_of(&(sp_distribution){&shape, &mesh, &layout}, rank, 0);
        sp_text_puts(&text, rank ? " |" : "");
        for (int64_t at = 0; at < indices.count;) {
            const sp_span run = sp_indices_run(&indices, at);
            sp_text_printf(&text, " %d:%d", (int)run.begin, (int)(run.begin + run.length));
            at += run.length;
        }
    }
    return sp_text_string(&text) + 1;
}

static void uneven_splits_chunk_one_axis_after_the_other(void **state)
{
    assert_string_equal(runs_text(*state, "10", "2x2", "S01"), "0:3 | 3:5 | 5:8 | 8:10");
    assert_string_equal(runs_text(*state, "10", "4", "S0"), "0:3 | 3:6 | 6:9 | 9:10");
    assert_string_equal(runs_text(*state, "5x3", "4", "S0R"), "0:2 | 2:4 | 4:5 |");
}

static void fused_splits_cut_each_section(void **state)
{
    assert_string_equal(runs_text(*state, "16", "2", "S0{8+4+4}"),
                        "0:4 8:10 12:14 | 4:8 10:12 14:16");
    assert_contains(runs_text(*state, "16", "4", "S0{8+4+4}"), "0:2 8:9 12:13 |");
    assert_string_equal(runs_text(*state, "12x4", "2", "S0{2*_}R"), "0:3 6:9 | 3:6 9:12");
}

static void equal_layouts_have_one_spelling(void **state)
{
    static const char *const CASES[][4] = {
        {"8x8", "2x4", " s0 r + p1 ", "S0R+P1"},
        {"8", "2x4", "R+Psum0+P1", "R+P01"},
        {"8", "2x4", "R+PAVG1", "R+Pmean1"},
        {"8x8", "1x4", "S0S1", "RS1"},
        {"8x8", "1x4", "S1R+P0", "S1R"},
        {"64", "2", "S0{_*8}", "S0"},
        {"24", "2", "S0{_*8}", "S0{_*8}"},
        {"12", "2", "S0{4+4+4}", "S0{3*_}"},
        {"12", "2", "S0{12+0}", "S0"},
        {"12", "1", "S0{8+4}", "R"},
        {"64", "2x2", "S0{_*32}1{2*_}", "S01"},
        {"64", "2x2", "S1{_*8}0{8*_*2}", "S1{_*8}0{8*_}"},
        {"0x4", "2", "S0{3*_}R", "S0R"},
        {"", "2x2", "+Pmax1", "+Pmax1"},
        {"", "2", "", ""},
    };
    for (int index = 0; index < SP_COUNT_OF(CASES); index++) {
        const sp_extents shape = shape_of(CASES[index][0]);
        const sp_mesh mesh = mesh_of(CASES[index][1]);
        const sp_layout layout = layout_of(CASES[index][2], &shape, &mesh);
        assert_string_equal(sp_layout_text(*state, &layout, shape.rank), CASES[index][3]);
    }
}

static void bad_layouts_are_refused_with_the_cause(void **state)
{
    (void)state;
    static const char *const CASES[][2] = {
        {"S0", "it has 1 dimension and the tensor has 2"},
        {"S2R", "the mesh has no axis 2"},
        {"S0S0", "mesh axis 0 is used twice"},
        {"S0R+P0", "mesh axis 0 is used twice"},
        {"SR", "expected a mesh axis"},
        {"XR", "expected R or S, not 'X'"},
        {"RR+Q0", "expected P after '+'"},
        {"RR+P0R", "expected '+' or the end"},
        {"RR+P0+Pmax1", "of one kind"},
        {"S0{5*_}R", "do not divide dimension 0"},
        {"S0{0*_}R", "do not divide dimension 0"},
        {"S0{4294967296*_*4294967296}R", "do not divide dimension 0"},
        {"S0{99999999999999999999*_}R", "too large"},
        {"S0{2*_}1R", "or separate ones, major first"},
        {"S0{8+8}R", "add up to 16"},
        {"S0{8+4}S1{4+4}", "only one list of sections"},
        {"S0{1+1+1+1+1+1+1+1+4}R", "limit of 8 sections"},
        {"S0{8+4}1{2*_}R", "both sections and factors"},
        {"S0{3*_R", "expected '}'"},
        {"RRRRRRRRRRRRRR", "limit of 12 dimensions"},
        {"R\x1b", "layout 'R...': expected R or S, not the byte 0x1b"},
    };
    const sp_extents shape = shape_of("12x8");
    const sp_mesh mesh = mesh_of("2x2");
    for (int index = 0; index < SP_COUNT_OF(CASES); index++) {
        sp_layout layout;
        sp_error error;
        assert_false(sp_layout_parse(CASES[index][0], &shape, &mesh, &layout, &error));
        assert_contains(error.message, CASES[index][1]);
    }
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
        ARENA_TEST(uneven_splits_chunk_one_axis_after_the_other),
        ARENA_TEST(fused_splits_cut_each_section),
        ARENA_TEST(equal_layouts_have_one_spelling),
        ARENA_TEST(bad_layouts_are_refused_with_the_cause),
        ARENA_TEST(bad_meshes_are_refused),
        ARENA_TEST(random_layouts_keep_their_meaning_in_every_form),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

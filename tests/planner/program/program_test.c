#include "base/checked.h"
#include "base/text.h"
#include "daemon/planner/program/schedule.h"
#include "daemon/planner/program/simulate.h"
#include "daemon/planner/program/verify.h"
#include "daemon/planner/shard/search/extract.h"
#include "daemon/planner/shard/search/host_share.h"
#include "daemon/planner/shard/search/stages.h"
#include "tests/planner/shard/planning.h"

#include <math.h>

static const char TWO_LAYERS[] =
    "input x f32[4096,1024]; param v f32[1024,1024]; param w f32[1024,1024];"
    "a = mm(x, v); b = mm(a, w); loss = sum(b); return loss";

static const sp_plan *fsdp_plan(sp_arena *arena, sp_plan_settings settings)
{
    sp_error error;
    settings.family = SP_FSDP;
    settings.gather_again = SP_ALWAYS;
    const sp_plan *plan =
        try_plan(arena, test_graph(arena, TWO_LAYERS, NULL), "4", "", settings, &error);
    assert_ok(plan, error);
    return plan;
}

static const char *spelt(sp_arena *arena, const sp_plan *plan, const sp_action_list *actions)
{
    static const char *const verbs[] = {[SP_START_GATHER] = "gather", "have", "reduce", "keep"};
    sp_text text = {arena};
    for (const sp_action *a = actions->items; a < actions->items + actions->count; a++) {
        if (a->kind == SP_RUN_NODE)
            sp_text_printf(&text, "%s; ", plan->graph->nodes[a->subject].name);
        if (a->kind < SP_START_GATHER)
            continue;
        const int slot = plan->schedule.buckets.items[a->subject].items[0];
        sp_text_printf(&text, "%s %s; ", verbs[a->kind],
                       plan->graph->values[sp_slot_value(plan, slot)].name);
    }
    return sp_text_string(&text);
}

static void parameters_travel_beside_the_op_before_them(void **state)
{
    const sp_plan *plan = fsdp_plan(*state, test_settings());
    assert_string_equal(spelt(*state, plan, &plan->schedule.forward),
                        "gather v; have v; gather w; a; have w; b; loss; ");
    /* x needs no gradient, so backward never reads v. */
    assert_string_equal(spelt(*state, plan, &plan->schedule.backward),
                        "loss; gather w; have w; b; reduce w; a; reduce v; keep w; keep v; ");
}

static void only_the_share_that_overlaps_is_hidden(void **state)
{
    sp_plan_settings settings = test_settings();
    settings.cluster.host_op_seconds = settings.cluster.host_collective_seconds = 0;
    settings.cluster.overlap = 0;
    const sp_plan *serial = fsdp_plan(*state, settings);
    const double sum = serial->compute_seconds + serial->traffic[0].seconds;
    assert_true(fabs(serial->step_seconds / sum - 1) < 0.05);
    settings.cluster.overlap = 1;
    const sp_plan *hidden = fsdp_plan(*state, settings);
    assert_true(hidden->step_seconds < 0.9 * sum && hidden->step_seconds > hidden->compute_seconds);
}

static void a_schedule_with_two_actions_swapped_is_refused_or_still_right(void **state)
{
    const sp_plan *plan = fsdp_plan(*state, test_settings());
    sp_text accepted = {*state};
    for (int i = 0; i + 1 < plan->schedule.backward.count; i++) {
        sp_plan damaged = *plan;
        sp_action_list *actions = &damaged.schedule.backward;
        actions->items = sp_copy(*state, actions->items, (size_t)actions->count, sizeof(sp_action));
        actions->items[i] = plan->schedule.backward.items[i + 1];
        actions->items[i + 1] = plan->schedule.backward.items[i];
        sp_error error;
        if (sp_verify_schedule(*state, sp_find_order(*state, &damaged), &error))
            sp_text_printf(&accepted, "%s\n", spelt(*state, &damaged, actions));
    }
    assert_string_equal(sp_text_string(&accepted),
                        "loss; gather w; have w; b; a; reduce w; reduce v; keep w; keep v; \n"
                        "loss; gather w; have w; b; reduce w; a; keep w; reduce v; keep v; \n"
                        "loss; gather w; have w; b; reduce w; a; reduce v; keep v; keep w; \n");
}

/* The bound is the least cost under ideal overlap, on the device, the host or both. So no such cost
 * may exceed a simulation. */
static void no_plan_is_simulated_faster_than_under_ideal_overlap(void **state)
{
    const char *const models[] = {"tiny-with-weights", "attention-eager", "batchnorm", "mlp"};
    const char *const meshes[] = {"3", "2x2", "3x2"};
    sp_plan_settings settings = test_settings();
    for (settings.random_seed = 1; settings.random_seed <= 60; settings.random_seed++) {
        sp_arena *arena = sp_arena_child(*state);
        const sp_graph *graph = test_model(arena, models[settings.random_seed % 4], NULL);
        settings.microbatches = 1 + (int)(settings.random_seed / 4 % 2);
        settings.cluster.overlap = (double)(settings.random_seed % 5) / 4;
        const sp_shard_request request = {
            graph, test_mesh(meshes[settings.random_seed % 3]), &settings,
            SP_NEW(arena, const sp_layout *, graph->value_count), .threads = 1};
        const sp_model *model =
            sp_build_model(sp_build_space(arena, graph, &request.mesh, &settings, request.pins));
        sp_plan_search search = sp_search_begin(model, &request);
        sp_outcome found;
        sp_error error;
        assert_ok(sp_solve_random(&search,
                                  SP_NEW(arena, const bool *, model->space->variables.count),
                                  &found, &error),
                  error);
        sp_plan *plan = sp_extract_plan(model, found.decisions);
        sp_schedule_plan(arena, plan, false);
        sp_overlap ideal = model->overlap;
        ideal.is_ideal = true;
        const double least = sp_longest_path(
            sp_decisions_seconds(sp_model_with_overlap(model, ideal), found.decisions));
        assert_true(least > 0 && least <= plan->step_seconds * (1 + 1e-5));
        sp_arena_destroy(arena);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ARENA_TEST(parameters_travel_beside_the_op_before_them),
        ARENA_TEST(only_the_share_that_overlaps_is_hidden),
        ARENA_TEST(a_schedule_with_two_actions_swapped_is_refused_or_still_right),
        ARENA_TEST(no_plan_is_simulated_faster_than_under_ideal_overlap),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

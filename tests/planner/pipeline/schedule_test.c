/* Pipeline schedules, against the papers' formulas and a slow replay of their lists. */
#include "base/checked.h"
#include "base/random.h"
#include "daemon/planner/pipeline/schedule.h"
#include "tests/support/test.h"

#include <math.h>

typedef struct job {
    sp_pipeline_shape shape;
    sp_chunk_cost *chunks;
    SP_LIST(sp_chunk_link) links;
} job;

static sp_pipeline_costs costs_of(const job *j)
{
    return (sp_pipeline_costs){j->chunks, j->links.count, j->links.items};
}

/* A chain whose passes take 1 s forward and 2 s backward, and whose sends are free. */
static job even_job(sp_arena *arena, sp_pipeline_schedule schedule, int stages, int stage_chunks,
                    int microbatches)
{
    job j = {{schedule, stages, stage_chunks, microbatches},
             SP_NEW(arena, sp_chunk_cost, stages * stage_chunks)};
    for (int i = 0; i < sp_count_chunks(&j.shape); i++) {
        j.chunks[i] =
            (sp_chunk_cost){.forward_seconds = 1, .backward_seconds = 2, .weight_seconds = 1};
        if (i)
            *SP_PUSH(arena, &j.links) =
                (sp_chunk_link){.from = i - 1, .to = i, .has_gradient = true};
    }
    return j;
}

/* Whole seconds, none among them, so that many events fall together. */
static job random_job(sp_arena *arena, sp_random *random)
{
    const sp_pipeline_schedule schedule = SP_SCHEDULE_1F1B + sp_random_below(random, 3);
    const int stage_chunks = schedule == SP_SCHEDULE_1F1B  ? 1
                             : schedule == SP_SCHEDULE_ZBV ? 2
                                                           : 1 + sp_random_below(random, 4);
    const int stages = 1 + sp_random_below(random, 7);
    job j = even_job(arena, schedule, stages, stage_chunks, 1 + sp_random_below(random, 20));
    j.shape.forward_only = sp_random_below(random, 8) == 0;
    j.links.count = 0;
    for (int to = 0; to < sp_count_chunks(&j.shape); to++) {
        sp_chunk_cost *chunk = &j.chunks[to];
        chunk->forward_seconds = sp_random_below(random, 4);
        chunk->weight_seconds = sp_random_below(random, 3);
        chunk->backward_seconds = chunk->weight_seconds + sp_random_below(random, 4);
        for (int from = 0; from < to; from++) {
            if (sp_random_below(random, 10) >= (from == to - 1 ? 9 : 1))
                continue;
            sp_chunk_link *link = SP_PUSH(arena, &j.links);
            *link = (sp_chunk_link){from, to, .has_gradient = sp_random_below(random, 5) > 0};
            link->seconds = link->gradient_seconds = sp_random_below(random, 3);
        }
    }
    return j;
}

static sp_timetable timetable_of(sp_arena *arena, const job *j)
{
    const sp_timetable work = sp_order_work(arena, &j->shape);
    const sp_pipeline_costs costs = costs_of(j);
    return sp_add_transfers(arena, &work, &costs);
}

static sp_pipeline_time time_of(sp_arena *arena, const job *j)
{
    const sp_timetable work = sp_order_work(arena, &j->shape);
    const sp_pipeline_costs costs = costs_of(j);
    return sp_simulate_pipeline(arena, &work, &costs, NULL);
}

static bool verify(sp_arena *arena, const job *j, const sp_timetable *timetable, sp_error *error)
{
    return sp_verify_timetable(arena, timetable, j->links.items, j->links.count, error);
}

static void even_chunks_have_the_published_bubbles(void **state)
{
    for (int stages = 1; stages <= 8; stages++)
        for (int microbatches = 1; microbatches <= 4 * stages; microbatches++) {
            job j = even_job(*state, SP_SCHEDULE_1F1B, stages, 1, microbatches);
            assert_int_equal(time_of(*state, &j).step_seconds, 3 * (microbatches + stages - 1));
            assert_int_equal(time_of(*state, &j).bubble_seconds, 3 * (stages - 1));
            j = even_job(*state, SP_SCHEDULE_INTERLEAVED, stages, 3, microbatches);
            if (microbatches >= stages)
                assert_int_equal(time_of(*state, &j).step_seconds,
                                 3 * (3 * microbatches + stages - 1));
            /* Only the wait for the first forward pass is left. */
            j = even_job(*state, SP_SCHEDULE_ZBV, stages, 2, microbatches);
            if (microbatches >= 2 * stages - 1)
                assert_int_equal(time_of(*state, &j).step_seconds, 6 * microbatches + stages - 1);
        }
}

static void gathers_hide_in_the_fill_and_ties_come_last(void **state)
{
    const job j = even_job(*state, SP_SCHEDULE_1F1B, 2, 1, 4);
    j.chunks[0].gather_seconds = 2;
    j.chunks[1].gather_seconds = 3;
    j.chunks[0].reduce_seconds = 4;
    j.chunks[1].reduce_seconds = 6;
    j.chunks[1].tie_seconds = 7;
    assert_int_equal(time_of(*state, &j).step_seconds, 2 + 15 + 4 + 7);
}

static void in_flight_counts_are_the_published_ones(void **state)
{
    enum { STAGES = 4 };
    for (sp_pipeline_schedule schedule = SP_SCHEDULE_1F1B; schedule <= SP_SCHEDULE_ZBV;
         schedule++) {
        const job j = even_job(*state, schedule, STAGES, schedule == SP_SCHEDULE_1F1B ? 1 : 2, 16);
        for (int i = 0; i < sp_count_chunks(&j.shape); i++)
            j.chunks[i] = (sp_chunk_cost){.resident_bytes = 1000,
                                          .saved_bytes = 10,
                                          .deferred_bytes = 10,
                                          .forward_bytes = 11};
        const sp_timetable work = sp_order_work(*state, &j.shape);
        const sp_pipeline_costs costs = costs_of(&j);
        const int *counts = sp_in_flight_at_peak(*state, &work),
                  *most = sp_most_in_flight(*state, &work);
        const int64_t *peaks = sp_pipeline_peaks(*state, &work, &costs);
        for (int stage = 0; stage < STAGES; stage++) {
            const int expected[] = {STAGES - stage, 2 * (STAGES - 1 - stage) + STAGES + 1,
                                    2 * STAGES};
            int total = 0;
            for (int slot = 0; slot < j.shape.stage_chunks; slot++) {
                const int chunk = sp_chunk_of_stage(&j.shape, stage, slot);
                assert_true(counts[chunk] <= most[chunk]);
                total += counts[chunk];
            }
            assert_int_equal(total, expected[schedule - SP_SCHEDULE_1F1B]);
            assert_int_equal(peaks[stage], 1000 * j.shape.stage_chunks + 10 * total + 1);
        }
    }
}

static void gradients_count_from_the_first_backward(void **state)
{
    for (int microbatches = 1; microbatches <= 2; microbatches++) {
        const job j = even_job(*state, SP_SCHEDULE_1F1B, 1, 1, microbatches);
        j.chunks[0] = (sp_chunk_cost){
            .resident_bytes = 100, .gradient_bytes = 30, .forward_bytes = 50, .backward_bytes = 5};
        const sp_timetable work = sp_order_work(*state, &j.shape);
        const sp_pipeline_costs costs = costs_of(&j);
        assert_int_equal(sp_pipeline_peaks(*state, &work, &costs)[0],
                         microbatches == 1 ? 120 : 150);
    }
}

static void buffers_count_while_they_travel(void **state)
{
    job j = even_job(*state, SP_SCHEDULE_1F1B, 2, 1, 8);
    j.shape.forward_only = true;
    j.links.items[0].bytes = 100;
    j.chunks[0].forward_bytes = j.chunks[1].forward_bytes = 101;
    const sp_timetable timetable = timetable_of(*state, &j);
    const sp_pipeline_costs costs = costs_of(&j);
    assert_int_equal(sp_pipeline_peaks(*state, &timetable, &costs)[0], 101 + SP_SEND_LAG * 100);
}

static int place_in(const sp_timetable *timetable, sp_stage_action wanted)
{
    const sp_stage_action_list *list =
        &timetable->stages[sp_stage_of_chunk(&timetable->shape, wanted.chunk)];
    for (int i = 0; i < list->count; i++)
        if (!memcmp(&list->items[i], &wanted, sizeof wanted))
            return i;
    FAIL_TEST("an action is missing");
}

/* When each action of a list is reached and done. Times only rise, until nothing changes. */
typedef struct replay {
    const job *job;
    const sp_timetable *timetable;
    double **reached, **done;
} replay;

static double when(const replay *r, double **times, sp_stage_action action)
{
    return times[sp_stage_of_chunk(&r->job->shape, action.chunk)][place_in(r->timetable, action)];
}

static double send_ends(const replay *r, int stage, int place)
{
    const sp_stage_action *list = r->timetable->stages[stage].items, send = list[place];
    double start = fmax(r->reached[stage][place], when(r, r->reached, sp_transfer_partner(send)));
    for (int i = 0; i < place; i++)
        if (list[i].kind == SP_STAGE_SEND &&
            sp_stage_of_chunk(&r->job->shape, list[i].peer_chunk) ==
                sp_stage_of_chunk(&r->job->shape, send.peer_chunk))
            start = fmax(start, r->done[stage][i]);
    const sp_chunk_link *link = r->job->links.items;
    while (link->from != sp_min(send.chunk, send.peer_chunk) ||
           link->to != sp_max(send.chunk, send.peer_chunk))
        link++;
    return start + link->seconds;
}

static double pass_ends(const replay *r, int stage, int place)
{
    const sp_stage_action *list = r->timetable->stages[stage].items, pass = list[place];
    double start = r->reached[stage][place];
    for (int i = place - 1, passes = 0; i >= 0; passes += sp_is_stage_pass(list[i--].kind)) {
        const bool is_input =
            list[i].kind == SP_STAGE_RECEIVE && list[i].chunk == pass.chunk &&
            list[i].microbatch == pass.microbatch &&
            pass.kind == (sp_carries_gradient(list[i]) ? SP_STAGE_BACKWARD : SP_STAGE_FORWARD);
        if (is_input)
            start = fmax(start, when(r, r->done, sp_transfer_partner(list[i])));
        if (list[i].kind == SP_STAGE_SEND && passes >= SP_SEND_LAG)
            start = fmax(start, r->done[stage][i]);
    }
    const sp_chunk_cost *cost = &r->job->chunks[pass.chunk];
    const double deferred = r->job->shape.schedule == SP_SCHEDULE_ZBV ? cost->weight_seconds : 0;
    const double seconds[] = {cost->forward_seconds, cost->backward_seconds - deferred, deferred};
    return start + seconds[pass.kind - SP_STAGE_FORWARD];
}

/* Here a transfer starts only when both of its ends have been reached. */
static double replayed_seconds(sp_arena *arena, const job *j, const sp_timetable *timetable)
{
    const int stages = j->shape.stages;
    const replay r = {j, timetable, SP_NEW(arena, double *, stages),
                      SP_NEW(arena, double *, stages)};
    for (int stage = 0; stage < stages; stage++) {
        r.reached[stage] = SP_NEW(arena, double, timetable->stages[stage].count);
        r.done[stage] = SP_NEW(arena, double, timetable->stages[stage].count);
    }
    double end = 0;
    for (bool changed = true; changed;) {
        changed = false;
        for (int stage = 0; stage < stages; stage++) {
            double now = 0;
            for (int i = 0; i < timetable->stages[stage].count; i++) {
                const sp_stage_action_kind kind = timetable->stages[stage].items[i].kind;
                const double before = r.reached[stage][i] + r.done[stage][i];
                r.reached[stage][i] = now;
                if (kind == SP_STAGE_SEND)
                    r.done[stage][i] = send_ends(&r, stage, i);
                else if (sp_is_stage_pass(kind))
                    now = r.done[stage][i] = pass_ends(&r, stage, i);
                changed |= r.reached[stage][i] + r.done[stage][i] != before;
            }
            end = fmax(end, now);
        }
    }
    return end;
}

static void random_pipelines_verify_and_take_the_simulated_time(void **state)
{
    sp_random random = {1};
    sp_error error;
    int replayed = 0;
    for (int i = 0; i < 600; i++) {
        sp_arena_reset(*state);
        const job j = random_job(*state, &random);
        const sp_timetable timetable = timetable_of(*state, &j);
        assert_ok(verify(*state, &j, &timetable, &error), error);
        if (sp_count_chunks(&j.shape) * j.shape.microbatches > 60)
            continue;
        assert_int_equal(replayed_seconds(*state, &j, &timetable),
                         time_of(*state, &j).step_seconds);
        replayed++;
    }
    assert_true(replayed > 200);
}

static void lists_verify_with_the_last_microbatches_or_backward_left_out(void **state)
{
    sp_random random = {2};
    sp_error error;
    for (int i = 0; i < 200; i++) {
        sp_arena_reset(*state);
        const job j = random_job(*state, &random);
        sp_timetable timetable = timetable_of(*state, &j);
        timetable.shape.microbatches = 1 + sp_random_below(&random, j.shape.microbatches);
        timetable.shape.forward_only |= i % 2;
        for (sp_stage_action_list *list = timetable.stages;
             list < timetable.stages + j.shape.stages; list++) {
            int kept = 0;
            for (int k = 0; k < list->count; k++) {
                const sp_stage_action action = list->items[k];
                const bool is_forward =
                    sp_is_stage_transfer(action.kind)
                        ? !sp_carries_gradient(action)
                        : action.kind == SP_STAGE_FORWARD || action.kind == SP_STAGE_GATHER;
                if (action.microbatch < timetable.shape.microbatches &&
                    (is_forward || !timetable.shape.forward_only))
                    list->items[kept++] = action;
            }
            list->count = kept;
        }
        assert_ok(verify(*state, &j, &timetable, &error), error);
    }
}

static void a_changed_or_missing_action_is_refused(void **state)
{
    sp_random random = {3};
    sp_error error;
    for (int i = 0; i < 600; i++) {
        sp_arena_reset(*state);
        const job j = random_job(*state, &random);
        const sp_timetable timetable = timetable_of(*state, &j);
        sp_stage_action_list *list = &timetable.stages[sp_random_below(&random, j.shape.stages)];
        sp_stage_action *action = &list->items[sp_random_below(&random, list->count)];
        const int change = sp_random_below(&random, 2) ? -1 : 1 + sp_random_below(&random, 3);
        if (i % 5 == 0)
            memmove(action, action + 1,
                    (size_t)(list->items + --list->count - action) * sizeof *action);
        action->kind += i % 5 == 1 ? change : 0;
        action->chunk += i % 5 == 2 ? change : 0;
        action->microbatch += i % 5 == 3 ? change : 0;
        action->peer_chunk += i % 5 == 4 ? change : 0;
        assert_false(verify(*state, &j, &timetable, &error));
    }
}

static void swap(const sp_timetable *timetable, sp_stage_action one, sp_stage_action other)
{
    sp_stage_action *list =
        timetable->stages[sp_stage_of_chunk(&timetable->shape, one.chunk)].items;
    const int first = place_in(timetable, one), second = place_in(timetable, other);
    list[first] = other;
    list[second] = one;
}

static void lists_that_need_a_buffer_are_refused(void **state)
{
    const job j = even_job(*state, SP_SCHEDULE_1F1B, 2, 1, 2);
    const sp_stage_action forward = {SP_STAGE_FORWARD, 1, 0}, backward = {SP_STAGE_BACKWARD, 1, 0};
    const sp_stage_action send = {SP_STAGE_SEND, 1, 0, 0}, receive = {SP_STAGE_RECEIVE, 1, 1, 0};
    sp_timetable timetable = timetable_of(*state, &j);
    sp_error error;
    swap(&timetable, forward, backward);
    assert_false(verify(*state, &j, &timetable, &error));
    assert_contains(error.message, "chunk 1's backward pass for microbatch 0 comes before");
    /* Both stages send first, which works only while the messages are small. */
    timetable = timetable_of(*state, &j);
    sp_stage_action *list = timetable.stages[1].items;
    for (int i = place_in(&timetable, receive); i < place_in(&timetable, send); i++)
        swap(&timetable, list[i], list[i + 1]);
    assert_false(verify(*state, &j, &timetable, &error));
    assert_contains(error.message,
                    "can deadlock: stage 0 waits at chunk 0's send to chunk 1 for microbatch 1");
}

static void bad_shapes_are_named(void **state)
{
    (void)state;
    sp_error error;
    assert_false(sp_check_pipeline_shape(&(sp_pipeline_shape){SP_SCHEDULE_ZBV, 4, 3, 8}, &error));
    assert_contains(error.message, "zbv has two chunks");
    assert_false(sp_check_pipeline_shape(
        &(sp_pipeline_shape){SP_SCHEDULE_INTERLEAVED, INT32_MAX, INT32_MAX, INT32_MAX}, &error));
    assert_int_equal(error.code, SP_TOO_LARGE);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ARENA_TEST(even_chunks_have_the_published_bubbles),
        ARENA_TEST(gathers_hide_in_the_fill_and_ties_come_last),
        ARENA_TEST(in_flight_counts_are_the_published_ones),
        ARENA_TEST(gradients_count_from_the_first_backward),
        ARENA_TEST(buffers_count_while_they_travel),
        ARENA_TEST(random_pipelines_verify_and_take_the_simulated_time),
        ARENA_TEST(lists_verify_with_the_last_microbatches_or_backward_left_out),
        ARENA_TEST(a_changed_or_missing_action_is_refused),
        ARENA_TEST(lists_that_need_a_buffer_are_refused),
        ARENA_TEST(bad_shapes_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

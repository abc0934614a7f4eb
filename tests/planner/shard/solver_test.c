/* The solver on the planner's own problems: two mesh axes, a memory limit and recomputation. */
#include "base/checked.h"
#include "base/random.h"
#include "base/text.h"
#include "daemon/planner/shard/search/pairs.h"
#include "daemon/planner/shard/space/restrict.h"
#include "daemon/planner/solve/elimination/search.h"
#include "daemon/planner/solve/problem.h"
#include "tests/planner/shard/planning.h"

enum { BUDGET = 1500000000 };

static sp_problem posed(sp_arena *arena, const sp_graph *graph, const char *mesh_text)
{
    const sp_mesh mesh = test_mesh(mesh_text);
    sp_plan_settings *settings = SP_NEW(arena, sp_plan_settings, 1);
    *settings = test_settings();
    const sp_layout **no_pins = SP_NEW(arena, const sp_layout *, graph->value_count);
    const sp_model *model = sp_build_model(sp_build_space(arena, graph, &mesh, settings, no_pins));
    const sp_restriction all = {sp_allow_family(model, SP_ANY_PLAN),
                                sp_cases_of_pair(model->space, sp_widest_pair(model->space)),
                                settings->memory_bytes};
    return *sp_pose_problem(model, &all);
}

static sp_solution solved(sp_arena *arena, const sp_problem *problem, double gap)
{
    sp_solution solution;
    sp_error error;
    assert_ok(
        sp_solve(arena, problem, &(sp_solve_options){gap, BUDGET, .threads = 1}, &solution, &error),
        error);
    return solution;
}

static bool recomputes(const sp_problem *problem, const int *choice)
{
    for (int n = 0; n < problem->node_count; n++)
        if (choice[n] >= sp_case_size(&problem->nodes[n]))
            return true;
    return false;
}

typedef struct enumeration {
    const sp_problem *problem;
    int *choice;
    int64_t *loads; /* by time */
    int64_t *floor; /* by node: the least that it and the later ones cost by themselves */
    int64_t best;
} enumeration;

static bool add_loads(enumeration *e, int node, int sign)
{
    bool fits = true;
    for (int h = 0; h < e->problem->hold_count; h++) {
        const sp_problem_hold *hold = &e->problem->holds[h];
        for (int64_t time = hold->start; hold->node == node && time < hold->end; time++)
            fits &=
                (e->loads[time] += sign * hold->usage[e->choice[node]]) <= e->problem->usage_limit;
    }
    return fits;
}

/* Every choice, but for those whose beginning is already too slow or too large. */
static void enumerate(enumeration *e, int node, int64_t cost)
{
    const sp_problem *problem = e->problem;
    if (node == problem->node_count) {
        e->best = cost;
        return;
    }
    for (int o = 0; o < problem->nodes[node].option_count; o++) {
        e->choice[node] = o;
        int64_t sum = cost + problem->nodes[node].cost[o];
        for (int i = 0; i < problem->edge_count && sum < e->best; i++) {
            const sp_problem_edge *edge = &problem->edges[i];
            if (sp_max(edge->from, edge->to) == node)
                sum += sp_edge_cost(problem, edge, e->choice[edge->from], e->choice[edge->to]);
        }
        if (sum + e->floor[node + 1] >= e->best)
            continue;
        if (add_loads(e, node, 1))
            enumerate(e, node + 1, sum);
        add_loads(e, node, -1);
    }
}

/* The least cost under `ceiling`, or `ceiling`. */
static int64_t exhaustive_cost(sp_arena *arena, const sp_problem *problem, int64_t ceiling)
{
    int64_t end = 0;
    for (int h = 0; h < problem->hold_count; h++)
        end = sp_max(end, problem->holds[h].end);
    enumeration e = {problem, SP_NEW(arena, int, problem->node_count), SP_NEW(arena, int64_t, end),
                     SP_NEW(arena, int64_t, problem->node_count + 1), ceiling};
    for (int n = problem->node_count - 1; n >= 0; n--) {
        int64_t least = SP_FORBIDDEN;
        for (int o = 0; o < problem->nodes[n].option_count; o++)
            least = sp_min(least, problem->nodes[n].cost[o]);
        e.floor[n] = e.floor[n + 1] + least;
    }
    enumerate(&e, 0, 0);
    return e.best;
}

/* A block that saves more than it takes or gives, and then ops that save more. Blocks that are
 * found by their structure are too large to search exhaustively, so this one is declared. */
static const sp_graph *small_graph(sp_arena *arena, sp_random *random)
{
    static const char *const ops[] = {"sin(a)", "mul.Tensor(a, a)", "softmax.int(a, 0)"};
    const int size = 600000 + sp_random_below(random, 3000000);
    const char *text = sp_format(arena,
                                 "param w f32[%d]; a = sin(w); b = %s; c = cos(b);"
                                 "d = sin(c); e = sin(d); f = sin(e); g = sum(f); return g",
                                 size, ops[sp_random_below(random, SP_COUNT_OF(ops))]);
    sp_graph *graph = sp_copy(arena, test_graph(arena, text, NULL), 1, sizeof *graph);
    sp_node *nodes = sp_copy(arena, graph->nodes, (size_t)graph->node_count, sizeof *nodes);
    nodes[0].block = nodes[1].block = nodes[2].block = 0;
    graph->nodes = nodes;
    graph->block_count = 1;
    return graph;
}

static void bound_and_optimum_are_those_of_exhaustive_search(void **state)
{
    sp_random random = {5};
    int recomputing = 0, limited = 0, refused = 0, closed = 0;
    for (int round = 0; round < 4; round++) {
        sp_arena *arena = sp_arena_child(*state);
        sp_problem problem = posed(arena, small_graph(arena, &random), round % 2 ? "3x2" : "2x2");
        for (int tightened = 0; tightened < 12; tightened++) {
            const sp_solution exact = solved(arena, &problem, 0);
            const int64_t optimum =
                exhaustive_cost(arena, &problem, exact.feasible ? exact.cost + 1 : SP_FORBIDDEN);
            sp_solution rough;
            const bool is_done =
                sp_solve_by_elimination(arena, &problem, &(sp_solve_options){0.01, BUDGET}, &rough);
            assert_true(rough.lower_bound <= optimum);
            if (!exact.feasible) {
                assert_int_equal(optimum, SP_FORBIDDEN);
                refused++;
                break;
            }
            assert_int_equal(exact.cost, optimum);
            assert_int_equal(exact.lower_bound, optimum);
            assert_true(!is_done ||
                        (rough.feasible && (double)rough.cost * 0.99 <= (double)optimum));
            closed += is_done;
            recomputing += recomputes(&problem, exact.choice);
            limited += tightened > 0;
            problem.usage_limit = exact.peak - 1 - exact.peak / 20 * (round > 0);
        }
        sp_arena_destroy(arena);
    }
    assert_true(recomputing >= 2 && limited >= 4 && refused >= 1 && 2 * closed > limited);
}

/* Elimination counts times one by one, so it leaves a problem with large ones alone. */
static sp_problem with_large_times(sp_arena *arena, sp_problem problem)
{
    sp_problem_hold *holds =
        sp_copy(arena, problem.holds, (size_t)problem.hold_count, sizeof *holds);
    for (int h = 0; h < problem.hold_count; h++) {
        holds[h].start <<= 20;
        holds[h].end <<= 20;
    }
    problem.holds = holds;
    return problem;
}

static void the_general_search_agrees_with_elimination(void **state)
{
    sp_text text = {*state};
    sp_text_puts(&text, "input h0 f32[6000,512]");
    for (int l = 0; l < 3; l++)
        sp_text_printf(&text,
                       "; param u%d f32[2048,512]; param d%d f32[512,2048];"
                       "a%d = linear(h%d, u%d) @layers.%d; b%d = gelu(a%d) @layers.%d;"
                       "c%d = linear(b%d, d%d) @layers.%d; h%d = add.Tensor(h%d, c%d) @layers.%d",
                       l, l, l, l, l, l, l, l, l, l, l, l, l, l + 1, l, l, l);
    sp_text_puts(&text, "; return h3");
    sp_problem problem = posed(*state, test_graph(*state, sp_text_string(&text), NULL), "3x2");
    const int64_t ample = solved(*state, &problem, 0.02).peak;
    problem.usage_limit = 1;
    const int64_t least = solved(*state, &problem, 0.02).peak;
    int recomputing = 0;
    for (int eighths = 1; eighths < 8; eighths += 3) {
        problem.usage_limit = least + (ample - least) * eighths / 8;
        const sp_problem stretched = with_large_times(*state, problem);
        const sp_solve_options options = {0.02, BUDGET};
        sp_solution eliminated;
        assert_false(sp_solve_by_elimination(*state, &stretched, &options, &eliminated));
        assert_null(eliminated.choice);
        assert_true(sp_solve_by_elimination(*state, &problem, &options, &eliminated));
        const sp_solution general = solved(*state, &stretched, 0.02);
        assert_true(general.feasible && eliminated.feasible);
        assert_true(general.lower_bound <= eliminated.cost &&
                    eliminated.lower_bound <= general.cost);
        assert_true((double)general.cost * 0.98 <= (double)eliminated.cost);
        assert_true(sp_problem_peak(*state, &problem, general.choice) <= problem.usage_limit);
        recomputing += recomputes(&problem, general.choice);
    }
    assert_true(recomputing > 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ARENA_TEST(bound_and_optimum_are_those_of_exhaustive_search),
        ARENA_TEST(the_general_search_agrees_with_elimination),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* Each round measures the program, finds candidates, and takes the disjoint set of them that
 * relieves the most, and of those the fastest. Steps that had to move out of a loop's way and are
 * still over the budget get their turn in the next round. */
#include "daemon/planner/chunk/search.h"

#include "base/checked.h"
#include "daemon/planner/chunk/candidates.h"
#include "daemon/planner/program/cut.h"

enum { MAX_ROUNDS = 8 };

/* The best choice among the steps before some boundary. */
typedef struct choice {
    double relief, extra_seconds;
    const sp_candidate *latest; /* the one that ends at the boundary, or NULL */
} choice;

static bool is_better(const choice *a, const choice *b)
{
    const double noise = 1e-12 * b->relief;
    return a->relief > b->relief + noise ||
           (a->relief >= b->relief - noise && a->extra_seconds < b->extra_seconds);
}

/* Weighted interval scheduling. Returns, by step, the chosen candidate that begins there. */
static const sp_candidate **choose(sp_arena *arena, const sp_candidates *candidates, int step_count)
{
    int *ending = SP_NEW(arena, int, step_count), *next = SP_NEW(arena, int, candidates->count + 1);
    for (int c = candidates->count; c > 0; c--) {
        next[c] = ending[candidates->items[c - 1].last];
        ending[candidates->items[c - 1].last] = c;
    }
    choice *best = SP_NEW(arena, choice, step_count + 1);
    for (int s = 0; s < step_count; s++) {
        best[s + 1] = (choice){best[s].relief, best[s].extra_seconds};
        for (int c = ending[s]; c; c = next[c]) {
            const sp_candidate *candidate = &candidates->items[c - 1];
            const choice with = {best[candidate->first].relief + candidate->relief,
                                 best[candidate->first].extra_seconds + candidate->extra_seconds,
                                 candidate};
            if (is_better(&with, &best[s + 1]))
                best[s + 1] = with;
        }
    }
    const sp_candidate **beginning = SP_NEW(arena, const sp_candidate *, step_count);
    for (int end = step_count; end > 0;) {
        const sp_candidate *latest = best[end].latest;
        if (latest)
            beginning[latest->first] = latest;
        end = latest ? latest->first : end - 1;
    }
    return beginning;
}

int sp_region_arrange(const sp_region *region, sp_instruction loop, sp_instruction *steps)
{
    int count = 0;
    for (int s = region->first; s <= region->last; s++)
        if (region->steps[s].place == SP_BEFORE)
            steps[count++] = region->program->steps[s];
    steps[count++] = loop;
    for (int s = region->first; s <= region->last; s++)
        if (region->steps[s].place == SP_AFTER)
            steps[count++] = region->program->steps[s];
    return count;
}

static bool build_loop(const sp_chunk_search *search, sp_arena *arena, sp_region *region,
                       const sp_candidate *candidate, int64_t budget, sp_instruction *loop)
{
    const sp_seed seed = candidate->seed;
    if (!sp_piece_is_sliceable(region->program, &region->program->steps[seed.step], seed.piece))
        return false;
    sp_region_follow(region, seed, candidate->low, candidate->high);
    if (region->first != candidate->first || region->last != candidate->last)
        return false;
    *loop = sp_region_make_loop(region, arena);
    double seconds;
    return sp_loop_fit(search, arena, region->program, loop,
                       budget - sp_region_held_bytes(region, arena), true, &seconds);
}

/* Whether it added any. */
static bool add_loops(const sp_chunk_search *search, sp_arena *arena, sp_arena *scratch,
                      sp_program *program, const sp_usage *usage, int64_t budget)
{
    sp_region region = sp_region_create(scratch, program, usage);
    const sp_candidates candidates = sp_candidates_find(search, scratch, &region, budget);
    if (candidates.count == 0)
        return false;
    const sp_candidate **beginning = choose(scratch, &candidates, program->step_count);
    sp_instruction *steps = SP_NEW(arena, sp_instruction, program->step_count);
    int count = 0;
    bool added = false;
    for (int s = 0; s < program->step_count; s++) {
        sp_instruction loop;
        if (beginning[s] && build_loop(search, arena, &region, beginning[s], budget, &loop)) {
            count += sp_region_arrange(&region, loop, steps + count);
            s = region.last;
            added = true;
        } else {
            steps[count++] = program->steps[s];
        }
    }
    program->steps = steps;
    program->step_count = count;
    return added;
}

/* One loop's outputs can change the strides that the next one meets, and with them its copies. */
static bool refit_loops(const sp_chunk_search *search, sp_arena *arena, const sp_program *program,
                        const sp_usage *usage, int64_t budget, bool *changed)
{
    for (int s = 0; s < program->step_count; s++) {
        if (!program->steps[s].loop || usage->steps[s].peak_bytes <= budget)
            continue;
        double seconds;
        *changed = true;
        if (!sp_loop_fit(search, arena, program, &program->steps[s],
                         budget - usage->steps[s].live_bytes, true, &seconds))
            return false;
    }
    return true;
}

bool sp_program_fit(const sp_chunk_search *search, sp_arena *arena, sp_program *program,
                    int64_t budget)
{
    sp_arena *scratch = sp_arena_child(arena);
    bool fits = false;
    for (int round = 0; round <= MAX_ROUNDS && !sp_stop_cancelled(search->stop); round++) {
        sp_arena_reset(scratch);
        const sp_usage usage = sp_program_measure(scratch, search->cluster, program);
        fits = usage.peak_bytes <= budget;
        bool refitted = false;
        if (fits || round == MAX_ROUNDS || usage.steps[program->step_count].live_bytes > budget ||
            !refit_loops(search, arena, program, &usage, budget, &refitted) ||
            (!refitted && !add_loops(search, arena, scratch, program, &usage, budget)))
            break;
    }
    sp_arena_destroy(scratch);
    return fits;
}

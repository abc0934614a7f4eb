#include "daemon/planner/shard/search/pairs.h"

#include "daemon/planner/shard/space/savings.h"

#include <math.h>

/* Blocks count as all of one kind if no more than one, and this share, are not. */
static const double SHARE_OF_EXCEPTIONS = 0.05;

sp_saving_pair sp_widest_pair(const sp_space *space)
{
    const sp_saving_set possible = sp_possible_savings(space);
    return (sp_saving_pair){sp_fastest_saving(possible), sp_leanest_saving(possible)};
}

/* The next level that is possible, upwards or downwards; or else `from`. */
static sp_saving next_level(sp_saving_set possible, sp_saving from, int direction)
{
    for (int s = from + direction; s >= 0 && s / SP_LEVELS == from / SP_LEVELS; s += direction)
        if (sp_has_saving(possible, s))
            return (sp_saving)s;
    return from;
}

sp_saving_pair sp_fastest_pair(const sp_space *space)
{
    const sp_saving_set possible = sp_possible_savings(space);
    const sp_saving fast = sp_fastest_saving(possible);
    return (sp_saving_pair){fast, sp_is_offloaded(fast) ? next_level(possible, fast, 1) : fast};
}

bool sp_has_several_pairs(const sp_space *space)
{
    return __builtin_popcount(sp_possible_savings(space)) > 2;
}

const sp_block_cases *sp_cases_of_pair(const sp_space *space, sp_saving_pair pair)
{
    sp_block_cases *cases = SP_NEW(space->arena, sp_block_cases, space->graph->block_count);
    bool saves = false;
    for (int b = 0; b < space->graph->block_count; b++) {
        const sp_saving fast = sp_nearest_saving(space, b, pair.fast);
        const sp_saving lean = sp_nearest_saving(space, b, pair.lean);
        cases[b] = (sp_block_cases){sp_saving_bit(fast), lean == fast ? 0 : sp_saving_bit(lean)};
        saves |= fast != SP_KEEP || lean != SP_KEEP;
    }
    return saves ? cases : NULL;
}

const sp_block_cases *sp_cases_for_bound(const sp_space *space, const sp_saving *chosen)
{
    const int count = space->graph->block_count;
    sp_saving_set light = sp_saving_bit(SP_KEEP);
    for (int b = 0; b < count; b++)
        if (sp_level_of(chosen[b]) > SP_RERUN_CHEAP && __builtin_popcount(space->savings[b]) > 1)
            light = sp_level_bits(SP_KEEP) | sp_level_bits(SP_RERUN_CHEAP);
    sp_block_cases *cases = SP_NEW(space->arena, sp_block_cases, count);
    for (int b = 0; b < count; b++) {
        const sp_saving_set allowed = space->savings[b];
        const sp_saving_set first =
            allowed & light ? allowed & light : sp_saving_bit(sp_fastest_saving(allowed));
        cases[b] = (sp_block_cases){first, allowed & (sp_saving_set)~first};
    }
    return cases;
}

/* The peak and the time of a mixture are taken to lie on a line between its two ends'. */
sp_fitting sp_fit_savings(const sp_model *model, const int *choice, int64_t limit)
{
    const sp_space *space = model->space;
    const sp_saving_set possible = sp_possible_savings(space);
    sp_arena *scratch = sp_arena_child(space->arena);
    double excess[SP_SAVINGS] = {0}, ticks[SP_SAVINGS] = {0};
    sp_fitting best = {.ticks = INFINITY};
    for (int s = SP_SAVINGS - 1; s >= 0; s--) {
        if (!sp_has_saving(possible, s))
            continue;
        const sp_saving *savings = sp_uniform_savings(scratch, space, s);
        excess[s] = (double)(sp_peak_of_holds(space, &model->holds, choice, savings) - limit);
        best.fits |= excess[s] <= 0;
    }
    for (int s = 0; s < SP_SAVINGS && best.fits; s++)
        if (sp_has_saving(possible, s))
            ticks[s] = (double)sp_decisions_ticks(
                model, (sp_decisions){choice, sp_uniform_savings(scratch, space, s)});
    for (int lean = 0; lean < SP_SAVINGS && best.fits; lean++)
        for (int fast = 0; fast < SP_SAVINGS; fast++) {
            if (fast == lean || !sp_has_saving(possible, fast) || !sp_has_saving(possible, lean) ||
                excess[lean] > 0 || (excess[fast] <= 0 && fast > lean))
                continue;
            const double share =
                excess[fast] <= 0 ? 0 : excess[fast] / (excess[fast] - excess[lean]);
            const double mixed = ticks[fast] + share * (ticks[lean] - ticks[fast]);
            if (mixed < best.ticks)
                best = (sp_fitting){true, {(sp_saving)fast, (sp_saving)lean}, mixed};
        }
    best.fits = best.ticks < INFINITY;
    sp_arena_destroy(scratch);
    return best;
}

sp_decisions sp_fitted_decisions(const sp_model *model, const int *choice, sp_saving_pair pair,
                                 int64_t limit)
{
    const sp_space *space = model->space;
    const int count = space->graph->block_count;
    sp_saving *savings = SP_NEW(space->arena, sp_saving, count);
    for (int too_few = -1, enough = count;;) {
        const bool is_found = enough - too_few == 1;
        const int lean = is_found ? enough : (too_few + enough) / 2;
        for (int b = 0; b < count; b++)
            savings[b] = sp_nearest_saving(space, b, b < lean ? pair.lean : pair.fast);
        if (is_found)
            return (sp_decisions){choice, savings};
        *(sp_peak_of_holds(space, &model->holds, choice, savings) > limit ? &too_few : &enough) =
            lean;
    }
}

/* While blocks of both kinds are left, memory has the price that this pair sets, and a level beyond
 * it would pay more or gain less. */
sp_saving_pair sp_neighbouring_pair(const sp_space *space, sp_saving_pair pair,
                                    const sp_saving *savings)
{
    int open = 0, lean = 0;
    for (int b = 0; b < space->graph->block_count; b++) {
        const sp_saving own = sp_nearest_saving(space, b, pair.lean);
        const bool is_open = own != sp_nearest_saving(space, b, pair.fast);
        open += is_open;
        lean += is_open && savings[b] == own;
    }
    const sp_saving_set possible = sp_possible_savings(space);
    const sp_saving lighter = next_level(possible, pair.fast, -1);
    const sp_saving heavier = next_level(possible, pair.lean, 1);
    if (open - lean <= 1 + SHARE_OF_EXCEPTIONS * open && lean && heavier != pair.lean)
        return (sp_saving_pair){pair.lean, heavier};
    if (!lean)
        return lighter != pair.fast
                   ? (sp_saving_pair){lighter, pair.fast}
                   : (sp_saving_pair){pair.fast, next_level(possible, pair.fast, 1)};
    /* Rerunning products costs so much that quite other layouts may do better without. */
    return sp_level_of(pair.fast) >= SP_RERUN_PRODUCTS ? (sp_saving_pair){lighter, pair.lean}
                                                       : pair;
}

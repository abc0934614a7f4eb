#include "daemon/planner/pipeline/balance.h"

#include "base/checked.h"

#include <math.h>

/* In chunks weighed. */
enum { MOST_WORK = 4000000 };
static const double ROUNDING = 1e-9;

typedef struct balancer {
    const sp_pipeline_shape *shape;
    int chunk_count;
    const double *sums; /* of the units before each */
    double *loads;      /* by stage */
    int *starts;
    int64_t work;
} balancer;

/* In order of importance. */
typedef struct unevenness {
    double measures[3];
    int busiest;
} unevenness;

static unevenness weigh(balancer *b)
{
    unevenness found = {0};
    for (int stage = 0; stage < b->shape->stages; stage++)
        b->loads[stage] = 0;
    for (int c = 0; c < b->chunk_count; c++) {
        const double weight = b->sums[b->starts[c + 1]] - b->sums[b->starts[c]];
        b->loads[sp_stage_of_chunk(b->shape, c)] += weight;
        found.measures[2] += weight * weight;
    }
    for (int stage = 0; stage < b->shape->stages; stage++) {
        found.busiest = b->loads[stage] > found.measures[0] ? stage : found.busiest;
        found.measures[0] = fmax(found.measures[0], b->loads[stage]);
        found.measures[1] += b->loads[stage] * b->loads[stage];
    }
    b->work += b->chunk_count;
    return found;
}

static bool is_more_even(const unevenness *a, const unevenness *b)
{
    for (int i = 0; i < SP_COUNT_OF(a->measures); i++)
        if (fabs(a->measures[i] - b->measures[i]) > ROUNDING * b->measures[i])
            return a->measures[i] < b->measures[i];
    return false;
}

bool sp_shift_unit(int *starts, int from, int to)
{
    if (from == to || starts[from + 1] - starts[from] < 2)
        return false;
    for (int c = from + 1; c <= to; c++)
        starts[c]--;
    for (int c = to + 1; c <= from; c++)
        starts[c]++;
    return true;
}

/* Each chunk ends where its stage comes nearest to its share so far, and all to theirs. */
static void cut_greedily(balancer *b, int unit_count)
{
    const double share = b->sums[unit_count] / b->chunk_count;
    for (int c = 0; c < b->chunk_count; c++) {
        double *load = &b->loads[sp_stage_of_chunk(b->shape, c)];
        const int first = b->starts[c], last = unit_count - (b->chunk_count - 1 - c);
        const int round = c / b->shape->stages + 1;
        const double target = (b->sums[first] + round * share - *load + (c + 1) * share) / 2;
        int end = c + 1 < b->chunk_count ? first + 1 : last;
        while (end < last && b->sums[end + 1] - target <= target - b->sums[end])
            end++;
        b->starts[c + 1] = end;
        *load += b->sums[end] - b->sums[first];
    }
}

/* Takes the best shift from the chunks of the busiest stage, or of all. */
static bool improve(balancer *b, unevenness *best, bool from_all)
{
    const int busiest = best->busiest;
    int best_from = -1, best_to = -1;
    for (int from = 0; from < b->chunk_count; from++) {
        if (!from_all && sp_stage_of_chunk(b->shape, from) != busiest)
            continue;
        for (int to = 0; to < b->chunk_count && b->work < MOST_WORK; to++) {
            if (!sp_shift_unit(b->starts, from, to))
                continue;
            const unevenness tried = weigh(b);
            sp_shift_unit(b->starts, to, from);
            if (is_more_even(&tried, best)) {
                *best = tried;
                best_from = from;
                best_to = to;
            }
        }
    }
    return best_from >= 0 && sp_shift_unit(b->starts, best_from, best_to);
}

int *sp_balance_cut(sp_arena *arena, const double *weights, int unit_count,
                    const sp_pipeline_shape *shape)
{
    double *sums = SP_NEW(arena, double, unit_count + 1);
    for (int u = 0; u < unit_count; u++)
        sums[u + 1] = sums[u] + weights[u];
    balancer b = {shape, sp_count_chunks(shape), sums, SP_NEW(arena, double, shape->stages),
                  SP_NEW(arena, int, sp_count_chunks(shape) + 1)};
    cut_greedily(&b, unit_count);
    unevenness best = weigh(&b);
    while (improve(&b, &best, false) || improve(&b, &best, true))
        continue;
    return b.starts;
}

int sp_count_cuts(int unit_count, int chunk_count, int most)
{
    int64_t count = 1;
    const int64_t places = unit_count - 1,
                  chosen = sp_min(chunk_count - 1, unit_count - chunk_count);
    for (int i = 1; i <= chosen && count < most; i++)
        count = count * (places - chosen + i) / i;
    return (int)sp_min(count, most);
}

int *sp_first_cut(sp_arena *arena, int unit_count, int chunk_count)
{
    int *starts = SP_NEW(arena, int, chunk_count + 1);
    for (int c = 0; c < chunk_count; c++)
        starts[c] = c;
    starts[chunk_count] = unit_count;
    return starts;
}

bool sp_next_cut(int *starts, int chunk_count)
{
    int c = chunk_count - 1;
    while (c > 0 && starts[c] + (chunk_count - c) == starts[chunk_count])
        c--;
    if (!c)
        return false;
    starts[c]++;
    for (c++; c < chunk_count; c++)
        starts[c] = starts[c - 1] + 1;
    return true;
}

#include "daemon/planner/chunk/candidates.h"

#include "base/checked.h"
#include "base/intern.h"
#include "base/random.h"
#include "daemon/planner/program/cut.h"

#include <stdlib.h>

enum {
    MAX_DEPTH = 3, /* of loops within loops */
    REACH = 96,    /* steps from its seed within which a window's end is near */
    MAX_NEAR_ENDS = 6,
    MAX_FAR_ENDS = 2,
    MAX_PIECES = 12,  /* of one step */
    MANY_CHUNKS = 16, /* from here on, two loops may be faster than one */
};

static bool fits_at(const sp_chunk_search *search, sp_arena *arena, const sp_program *program,
                    const sp_instruction *step, int64_t chunk_size, int64_t room,
                    sp_loop_usage *usage)
{
    sp_loop_resize(step->loop, chunk_size);
    *usage = sp_loop_measure(arena, search->cluster, program, step);
    return usage->peak_bytes <= room;
}

/* The chunk size, at most `size`, that deals the extent out most evenly. */
static int64_t even_out(const sp_loop *loop, int64_t size)
{
    return sp_ceil_div(loop->extent, sp_ceil_div(loop->extent, size));
}

/* The peak is nearly linear in the chunk size, so interpolation finds the largest in a few tries.
 * Single slices fit, with the peak `low_peak`. */
static int64_t largest_chunk(const sp_chunk_search *search, sp_arena *arena,
                             const sp_program *program, const sp_instruction *step, int64_t room,
                             int64_t low_peak)
{
    int64_t low = 1, high = even_out(step->loop, step->loop->extent - 1);
    sp_loop_usage usage;
    if (high == 1 || fits_at(search, arena, program, step, high, room, &usage))
        return high;
    int64_t high_peak = usage.peak_bytes;
    for (int tries = 0; tries < 6 && low + 1 < high; tries++) {
        const double share = (double)(room - low_peak) / (double)(high_peak - low_peak);
        const int64_t size = sp_min(low + (int64_t)(share * (double)(high - low)), high - 1);
        if (even_out(step->loop, size) <= low && tries > 0)
            break;
        const int64_t tried = sp_max(size, low + 1);
        if (fits_at(search, arena, program, step, tried, room, &usage)) {
            low = tried;
            low_peak = usage.peak_bytes;
        } else {
            high = tried;
            high_peak = usage.peak_bytes;
        }
    }
    return even_out(step->loop, low);
}

static bool holds_loop(const sp_program *program)
{
    for (int s = 0; s < program->step_count; s++)
        if (program->steps[s].loop)
            return true;
    return false;
}

bool sp_loop_fit(const sp_chunk_search *search, sp_arena *arena, const sp_program *program,
                 const sp_instruction *step, int64_t room, bool may_nest, double *seconds)
{
    sp_loop *loop = step->loop;
    sp_loop_usage usage;
    if (holds_loop(&loop->body)) {
        usage = sp_loop_measure(arena, search->cluster, program, step);
    } else if (fits_at(search, arena, program, step, 1, room, &usage)) {
        const int64_t size = largest_chunk(search, arena, program, step, room, usage.peak_bytes);
        if (!fits_at(search, arena, program, step, size, room, &usage))
            fits_at(search, arena, program, step, 1, room, &usage);
    }
    if (usage.peak_bytes > room) {
        const sp_chunk_search inner = {search->cluster, search->stop, search->depth + 1};
        if (!may_nest || inner.depth >= MAX_DEPTH || usage.output_bytes >= room ||
            !sp_program_fit(&inner, arena, &loop->body, room - usage.output_bytes))
            return false;
        usage = sp_loop_measure(arena, search->cluster, program, step);
    }
    *seconds = usage.seconds;
    return true;
}

/* Where windows may end on one side of a seed. */
typedef struct ends {
    int near_count, far_count;
    int near[MAX_NEAR_ENDS], far[MAX_FAR_ENDS];
} ends;

/* What was found around a seed, to be repeated around others in the same surroundings. */
typedef struct finding {
    int seed_step, first_candidate, candidate_count;
    SP_LIST(int) covered;
} finding;

typedef struct finder {
    const sp_chunk_search *search;
    sp_arena *arena, *scratch;
    sp_region *region;
    const sp_instruction_usage *usage;
    int64_t budget;
    sp_candidates found;
    bool *covered;            /* by step: it is inside a near candidate */
    uint64_t *fingerprints;   /* by step: the sum of a hash of each step before it */
    sp_intern_table findings; /* by surroundings */
    sp_intern_table tried;    /* regions, and pieces that a far region has passed through */
} finder;

/* The boundaries, going out from `start`, at which clearly less is live than at any nearer one. */
static ends find_ends(const finder *f, int start, int direction)
{
    const int end = direction < 0 ? 0 : f->region->program->step_count;
    ends found = {0};
    int64_t bar = f->budget;
    for (int at = start;; at += direction) {
        const int64_t live = f->usage[at].live_bytes;
        if (live <= bar || (at == end && live <= f->budget)) {
            bar = live - live / 16 - 1;
            /* When there are too many, the last gives way: the farthest holds the least. */
            if (abs(at - start) <= REACH) {
                found.near_count -= found.near_count == MAX_NEAR_ENDS;
                found.near[found.near_count++] = at;
            }
            if (found.far_count == MAX_FAR_ENDS)
                found.far[0] = found.far[--found.far_count];
            found.far[found.far_count++] = at;
        }
        if (at == end)
            return found;
    }
}

/* The windows around one seed, and the roomiest of those in which no single loop fits. */
typedef struct attempt {
    sp_seed seed;
    finding *finding; /* NULL for far windows */
    int64_t major;
    int64_t fewest_chunks;
    int64_t most_room;
    int roomy_low, roomy_high, roomy_count;
} attempt;

static bool is_new_region(finder *f, const sp_seed *seed)
{
    const sp_region *region = f->region;
    const int64_t key[] = {seed->step,    seed->piece.factor, seed->piece.outer,   seed->extent,
                           region->first, region->last,       region->inside_count};
    bool added;
    sp_intern(&f->tried, key, sizeof key, &added);
    return added;
}

static void add_candidate(finder *f, attempt *a, int low, int high, double seconds)
{
    const sp_region *region = f->region;
    sp_candidate candidate = {a->seed, low, high, region->first, region->last, 0, seconds};
    for (int s = region->first; s <= region->last; s++) {
        if (region->steps[s].place != SP_INSIDE)
            continue;
        candidate.relief += (double)sp_max(0, f->usage[s].peak_bytes - f->budget);
        candidate.extra_seconds -= f->usage[s].seconds;
        if (a->finding && !f->covered[s]) {
            f->covered[s] = true;
            *SP_PUSH(f->arena, &a->finding->covered) = s;
        }
    }
    *SP_PUSH(f->arena, &f->found) = candidate;
}

/* Of the region that was just followed. */
static void try_region(finder *f, attempt *a, int low, int high, bool may_nest)
{
    sp_arena_reset(f->scratch);
    const sp_program *program = f->region->program;
    const int64_t room = f->budget - sp_region_held_bytes(f->region, f->scratch);
    if (room <= 0)
        return;
    const sp_instruction step = sp_region_make_loop(f->region, f->scratch);
    int64_t body_room = room;
    for (int o = 0; o < step.output_count; o++)
        body_room -= sp_tensor_bytes(&program->tensors[step.outputs[o]]);
    if (body_room <= 0)
        return;
    double seconds;
    if (sp_loop_fit(f->search, f->scratch, program, &step, room, may_nest, &seconds)) {
        add_candidate(f, a, low, high, seconds);
        a->fewest_chunks =
            sp_min(a->fewest_chunks, sp_ceil_div(step.loop->extent, step.loop->chunk_size));
    } else if (body_room > a->most_room ||
               (body_room == a->most_room && f->region->inside_count > a->roomy_count)) {
        a->most_room = body_room;
        a->roomy_low = low;
        a->roomy_high = high;
        a->roomy_count = f->region->inside_count;
    }
}

static void try_window(finder *f, attempt *a, int low, int high)
{
    sp_region_follow(f->region, a->seed, low, high);
    if (f->region->major)
        a->major = f->region->major;
    if (is_new_region(f, &a->seed))
        try_region(f, a, low, high, false);
}

static void try_nesting(finder *f, attempt *a)
{
    if (a->most_room == 0 || f->search->depth + 1 >= MAX_DEPTH)
        return;
    sp_region_follow(f->region, a->seed, a->roomy_low, a->roomy_high);
    try_region(f, a, a->roomy_low, a->roomy_high, true);
}

static void search_near(finder *f, int s, const ends *left, const ends *right, finding *found)
{
    const sp_program *program = f->region->program;
    sp_seed seeds[MAX_PIECES];
    attempt attempts[MAX_PIECES];
    int count = sp_seeds_of_step(program, s, seeds, MAX_PIECES);
    int64_t fewest_chunks = INT64_MAX;
    for (int i = 0; i < count; i++) {
        attempts[i] = (attempt){seeds[i], found, .fewest_chunks = INT64_MAX};
        for (int l = 0; l < left->near_count; l++)
            for (int r = 0; r < right->near_count; r++)
                try_window(f, &attempts[i], left->near[l], right->near[r] - 1);
        fewest_chunks = sp_min(fewest_chunks, attempts[i].fewest_chunks);
        count += sp_seeds_of_parts(program, seeds[i], attempts[i].major, seeds + count,
                                   MAX_PIECES - count);
    }
    if (fewest_chunks > (f->search->depth == 0 ? MANY_CHUNKS : INT64_MAX - 1))
        for (int i = 0; i < count; i++)
            if (attempts[i].fewest_chunks == INT64_MAX)
                try_nesting(f, &attempts[i]);
}

/* Repeated layers are searched once. A wrong match costs only time, since a candidate is followed
 * and fitted again when it is chosen. */
static void repeat_finding(finder *f, const finding *earlier, int s)
{
    const int shift = s - earlier->seed_step;
    for (int i = 0; i < earlier->candidate_count; i++) {
        sp_candidate moved = f->found.items[earlier->first_candidate + i];
        moved.seed.step += shift;
        moved.low += shift;
        moved.high += shift;
        moved.first += shift;
        moved.last += shift;
        *SP_PUSH(f->arena, &f->found) = moved;
    }
    for (int i = 0; i < earlier->covered.count; i++)
        f->covered[earlier->covered.items[i] + shift] = true;
}

static void find_near(finder *f, int s, const ends *left, const ends *right)
{
    if (left->near_count == 0 || right->near_count == 0)
        return;
    const int low = left->near[left->near_count - 1], end = right->near[right->near_count - 1];
    const int64_t surroundings[] = {f->region->program->steps[s].signature, s - low, end - s,
                                    (int64_t)(f->fingerprints[end] - f->fingerprints[low])};
    void **slot = sp_intern_value(&f->findings, surroundings, sizeof surroundings);
    if (*slot) {
        repeat_finding(f, *slot, s);
        return;
    }
    finding *found = *slot = SP_NEW(f->arena, finding, 1);
    *found = (finding){s, f->found.count};
    search_near(f, s, left, right, found);
    found->candidate_count = f->found.count - found->first_candidate;
}

/* Whether no far region has passed through this piece yet; from now on one has. */
static bool claim_piece(finder *f, int step, sp_factor_piece piece, int64_t extent)
{
    const int64_t key[] = {step, piece.factor, piece.outer, extent};
    bool added;
    sp_intern(&f->tried, key, sizeof key, &added);
    return added;
}

/* A region that crosses the whole program, as a batch does, is the same from any of its steps. */
static void find_far(finder *f, int s, const ends *left, const ends *right)
{
    if (left->far_count == 0 || right->far_count == 0)
        return;
    const int low = left->far[left->far_count - 1], high = right->far[right->far_count - 1] - 1;
    if (s - low <= REACH && high - s <= REACH)
        return;
    sp_region *region = f->region;
    sp_seed seeds[MAX_PIECES];
    int count = sp_seeds_of_step(region->program, s, seeds, MAX_PIECES);
    for (int i = 0; i < count; i++) {
        if (!claim_piece(f, s, seeds[i].piece, seeds[i].extent))
            continue;
        /* A short look first, since most regions end nearby. */
        sp_region_follow(region, seeds[i], (int)sp_max(low, s - 2 * REACH),
                         (int)sp_min(high, s + 2 * REACH));
        const bool is_long = region->last - region->first > REACH;
        if (is_long)
            sp_region_follow(region, seeds[i], low, high);
        count += sp_seeds_of_parts(region->program, seeds[i], region->major, seeds + count,
                                   MAX_PIECES - count);
        for (int t = region->first; t <= region->last; t++)
            if (region->steps[t].place == SP_INSIDE && f->usage[t].peak_bytes > f->budget)
                claim_piece(f, t, region->steps[t].piece, region->extent);
        if (!is_long)
            continue;
        attempt far = {seeds[i], .fewest_chunks = INT64_MAX};
        for (int l = 0; l < left->far_count; l++)
            for (int r = 0; r < right->far_count; r++)
                try_window(f, &far, left->far[l], right->far[r] - 1);
        if (far.fewest_chunks == INT64_MAX)
            try_nesting(f, &far);
    }
}

typedef struct hot_step {
    int64_t peak_bytes;
    int step;
} hot_step;

static int hotter_first(const void *left, const void *right)
{
    const hot_step *a = left, *b = right;
    return a->peak_bytes != b->peak_bytes ? (a->peak_bytes < b->peak_bytes ? 1 : -1)
                                          : a->step - b->step;
}

static uint64_t fingerprint(const sp_instruction *step, const sp_instruction_usage *usage)
{
    sp_random mixer = {(uint64_t)step->signature};
    mixer.state = sp_random_next(&mixer) + (uint64_t)usage->live_bytes;
    mixer.state = sp_random_next(&mixer) + (uint64_t)usage->peak_bytes;
    return sp_random_next(&mixer);
}

sp_candidates sp_candidates_find(const sp_chunk_search *search, sp_arena *arena, sp_region *region,
                                 int64_t budget)
{
    const sp_program *program = region->program;
    finder f = {search, arena, sp_arena_child(arena), region, region->usage->steps, budget};
    f.covered = SP_NEW(arena, bool, program->step_count);
    f.fingerprints = SP_NEW(arena, uint64_t, program->step_count + 1);
    f.findings.arena = f.tried.arena = arena;
    hot_step *hot = SP_NEW(arena, hot_step, program->step_count);
    int hot_count = 0;
    for (int s = 0; s < program->step_count; s++) {
        const sp_instruction_usage *usage = &f.usage[s];
        f.fingerprints[s + 1] = f.fingerprints[s] + fingerprint(&program->steps[s], usage);
        if (usage->peak_bytes > sp_max(budget, usage->live_bytes) && !program->steps[s].barrier)
            hot[hot_count++] = (hot_step){usage->peak_bytes, s};
    }
    qsort(hot, (size_t)hot_count, sizeof *hot, hotter_first);
    for (int i = 0; i < hot_count && !sp_stop_cancelled(search->stop); i++) {
        const int s = hot[i].step;
        if (f.covered[s])
            continue;
        const ends left = find_ends(&f, s, -1), right = find_ends(&f, s + 1, 1);
        find_near(&f, s, &left, &right);
        find_far(&f, s, &left, &right);
    }
    sp_arena_destroy(f.scratch);
    return f.found;
}

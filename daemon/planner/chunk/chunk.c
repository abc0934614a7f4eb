#include "daemon/planner/chunk/chunk.h"

#include "base/checked.h"
#include "daemon/planner/chunk/search.h"
#include "daemon/planner/program/cut.h"

#include <math.h>

/* The smallest peak is sought to within this ratio. */
static const double peak_precision = 1.03;

bool sp_chunkable_program(sp_arena *arena, const sp_graph *graph, sp_program *program,
                          sp_error *error)
{
    *program = sp_program_of_graph(arena, graph);
    return sp_program_is_countable(program) ||
           sp_fail(error, SP_TOO_LARGE,
                   "the graph's tensors have more than 256 PiB between them; use smaller sizes");
}

static sp_chunking measure(sp_arena *arena, const sp_cluster *cluster, sp_program original,
                           sp_program chunked)
{
    const sp_usage before = sp_program_measure(arena, cluster, &original);
    const sp_usage after = sp_program_measure(arena, cluster, &chunked);
    return (sp_chunking){chunked, before.peak_bytes, after.peak_bytes,
                         fmax(0, after.seconds - before.seconds)};
}

/* The arena that holds the loops of `*fitted`, or NULL if none keep to the budget. */
static sp_arena *try_budget(const sp_chunk_search *search, sp_arena *parent,
                            const sp_program *program, int64_t budget, sp_program *fitted)
{
    sp_arena *arena = sp_arena_child(parent);
    sp_program tried = *program;
    if (!sp_program_fit(search, arena, &tried, budget)) {
        sp_arena_destroy(arena);
        return NULL;
    }
    *fitted = tried;
    return arena;
}

/* Bisects between what the results alone take and the peak without loops. It never sees the
 * caller's budget, so its answer is the same for all of them. */
static sp_program smallest_peak(const sp_chunk_search *search, sp_arena *arena,
                                const sp_program *program)
{
    sp_program best = *program;
    sp_arena *holder = NULL;
    const sp_usage usage = sp_program_measure(arena, search->cluster, &best);
    int64_t low = sp_max(usage.steps[program->step_count].live_bytes, usage.peak_bytes >> 20);
    int64_t high = usage.peak_bytes;
    while ((double)high > peak_precision * (double)low + 1 && !sp_stop_cancelled(search->stop)) {
        const int64_t middle = sp_max(low + 1, (int64_t)sqrt((double)low * (double)high));
        sp_arena *found = try_budget(search, arena, program, middle, &best);
        if (!found) {
            low = middle;
            continue;
        }
        if (holder)
            sp_arena_destroy(holder);
        holder = found;
        high = sp_program_measure(holder, search->cluster, &best).peak_bytes;
    }
    return best;
}

bool sp_chunk_within(sp_arena *arena, const sp_cluster *cluster, const sp_stop *stop,
                     const sp_program *program, int64_t budget, sp_chunking *chunking)
{
    const sp_chunk_search search = {cluster, stop};
    sp_program chunked = *program;
    /* Where it can, it leaves a little for what kernels allocate without the rules' knowing. */
    const int64_t cautious = budget - budget / 64;
    if (sp_program_measure(arena, cluster, &chunked).peak_bytes > budget &&
        !try_budget(&search, arena, program, cautious, &chunked) &&
        !try_budget(&search, arena, program, budget, &chunked))
        return false;
    *chunking = measure(arena, cluster, *program, chunked);
    return true;
}

sp_chunking sp_chunk(sp_arena *arena, const sp_cluster *cluster, const sp_stop *stop,
                     const sp_program *program, int64_t budget)
{
    sp_chunking chunking;
    if (sp_chunk_within(arena, cluster, stop, program, budget, &chunking))
        return chunking;
    const sp_chunk_search search = {cluster, stop};
    return measure(arena, cluster, *program, smallest_peak(&search, arena, program));
}

static bool seed_of_pin(const sp_graph *graph, const sp_program *program, const sp_chunk_pin *pin,
                        sp_seed *seed, sp_error *error)
{
    const sp_value *value = &graph->values[pin->value];
    const int rank = value->meta->shape.rank;
    if (value->producer < pin->first_node || value->producer > pin->last_node)
        return sp_fail(error, SP_INVALID, "no node of the region makes '%s'", value->name);
    if (pin->dim < -rank || pin->dim >= rank)
        return sp_fail(error, SP_INVALID, "'%s' has %d dimensions, so none is number %d",
                       value->name, rank, pin->dim);
    if (pin->chunk_size < 1)
        return sp_fail(error, SP_INVALID, "the chunk size must be at least 1");
    const int dim = (pin->dim + rank) % rank;
    const sp_instruction *step = &program->steps[value->producer];
    const sp_rule_tensor *bound = &step->rule->outputs[value->output];
    *seed = (sp_seed){value->producer, .extent = value->meta->shape.dim[dim].value};
    /* Of a dimension that a reshape has joined, the major part. */
    int64_t major = 0;
    const sp_dim_cut cut = {dim, 1, 1};
    bool found =
        seed->extent > 1 && sp_piece_of_cut(step, bound, cut, seed->extent, &seed->piece, &major);
    if (!found && major > 1) {
        seed->extent = major;
        found = sp_piece_of_cut(step, bound, cut, major, &seed->piece, &major);
    }
    if (!found || !sp_piece_is_sliceable(program, step, seed->piece))
        return sp_fail(error, SP_INFEASIBLE,
                       "node '%s' cannot make '%s' in slices of dimension %d; `shardplan trace` "
                       "lists the dimensions that can be chunked",
                       graph->nodes[value->producer].name, value->name, dim);
    return true;
}

bool sp_chunk_as_pinned(sp_arena *arena, const sp_cluster *cluster, const sp_graph *graph,
                        const sp_program *program, const sp_chunk_pin *pin, sp_chunking *chunking,
                        sp_error *error)
{
    sp_seed seed;
    if (!seed_of_pin(graph, program, pin, &seed, error))
        return false;
    sp_program original = *program;
    const sp_usage usage = sp_program_measure(arena, cluster, &original);
    sp_region region = sp_region_create(arena, &original, &usage);
    sp_region_follow(&region, seed, pin->first_node, pin->last_node);
    const sp_instruction loop = sp_region_make_loop(&region, arena);
    sp_loop_resize(loop.loop, sp_min(pin->chunk_size, seed.extent));

    sp_program chunked = original;
    chunked.steps = sp_copy(arena, original.steps, (size_t)original.step_count, sizeof loop);
    chunked.step_count =
        region.first + sp_region_arrange(&region, loop, chunked.steps + region.first);
    for (int s = region.last + 1; s < original.step_count; s++)
        chunked.steps[chunked.step_count++] = original.steps[s];
    *chunking = measure(arena, cluster, original, chunked);
    return true;
}

#include "daemon/planner/chunk/head.h"

#include "base/checked.h"
#include "daemon/planner/chunk/search.h"
#include "daemon/planner/program/training_loop.h"
#include "daemon/planner/shard/strategy/flow.h"

/* Each chunk adds a weight's gradient to its sum. So chunks shrink only until they are as small as
 * those sums. */
enum { FEWEST_CHUNKS = 4, MOST_CHUNKS = 32 };
/* Regions start from the steps whose results are this share of the largest. */
enum { SEED_SHARE = 4, MOST_SEEDS = 16, MOST_SEED_STEPS = 16 };
/* A step holds its result, the gradient that arrives and the one that it passes on. */
enum { WITH_ITS_GRADIENTS = 3 };

typedef struct finder {
    sp_arena *arena;
    const sp_plan *plan;
    sp_program local, tail;
    sp_region region;
    sp_chunked_head best;
    int64_t best_bytes_left;
} finder;

static bool is_inside(const sp_loop *loop, int node)
{
    for (int s = 0; s < loop->body.step_count; s++)
        if (loop->body.steps[s].origin == node)
            return true;
    return false;
}

static bool gets_gradient(const sp_plan *plan, const sp_loop *loop, int v)
{
    const sp_value_flow *flow = &plan->flow->values[v];
    for (const sp_reader *r = flow->readers.items; r < flow->readers.items + flow->readers.count;
         r++)
        if (r->sends_gradient && (r->kind != SP_READ_BY_NODE || !is_inside(loop, r->index)))
            return true;
    return false;
}

/* Gradients in float16 need the loss's scale, which only backward learns. */
static int loss_of(const sp_plan *plan, const sp_instruction *step)
{
    const sp_loop *loop = step->loop;
    for (int t = 0; t < loop->body.tensor_count; t++)
        if (loop->body.tensors[t].dtype == SP_FLOAT16)
            return 0;
    int loss = 0;
    for (int o = 0; o < step->output_count; o++) {
        const sp_local_tensor *output = &loop->body.tensors[loop->outputs[o].tensor];
        if (!gets_gradient(plan, loop, output->origin))
            continue;
        if (loss || output->rank)
            return 0;
        loss = o + 1;
    }
    return loss;
}

/* Sliced outputs are allocated before the first chunk; in backward, so are their gradients. */
static int64_t output_bytes(const finder *f, const sp_instruction *step)
{
    int64_t bytes = 0;
    for (int o = 0; o < step->output_count; o++) {
        const sp_local_tensor *output = &f->local.tensors[step->outputs[o]];
        bytes += sp_tensor_bytes(output) * (1 + gets_gradient(f->plan, step->loop, output->origin));
    }
    return bytes;
}

static void adopt(finder *f, sp_instruction step, sp_chunked_head head)
{
    const sp_region *region = &f->region;
    sp_program *chunked = sp_copy(f->arena, &f->local, 1, sizeof f->local);
    chunked->steps = sp_copy(f->arena, f->local.steps, (size_t)f->local.step_count, sizeof step);
    sp_instruction *first = chunked->steps + (f->tail.steps - f->local.steps) + region->first;
    sp_instruction *end = first + sp_region_arrange(region, step, first);
    for (int s = region->last + 1; s < f->tail.step_count; s++)
        *end++ = f->tail.steps[s];
    chunked->step_count = (int)(end - chunked->steps);
    while (!first->loop)
        first++;
    head.program = chunked;
    head.loop = first;
    f->best = head;
}

static int64_t made_bytes(const finder *f, const sp_instruction *step)
{
    if (step->barrier || !step->output_count || f->plan->flow->sites[step->origin].is_view)
        return 0;
    const sp_local_tensor *output = &f->local.tensors[step->outputs[0]];
    return f->plan->flow->values[output->origin].has_gradient ? sp_tensor_bytes(output) : 0;
}

/* A loss makes no large result, but holds large tensors of its own. */
static int64_t size_of_work(const finder *f, const sp_instruction *step)
{
    return step->barrier
               ? 0
               : sp_max(made_bytes(f, step), sp_step_scratch_bytes(step, SP_SCRATCH_SAVED));
}

/* Roughly the most that the tail holds with this loop: in it, or at a step that it leaves out. */
static int64_t bytes_left(const finder *f, const sp_instruction *loop, int64_t chunked_bytes)
{
    int64_t most = chunked_bytes;
    for (int i = 0; i < loop->operand_count; i++)
        if (loop->loop->inputs[i].cut.dim >= 0)
            most += sp_tensor_bytes(&f->local.tensors[loop->operands[i]]);
    for (const sp_instruction *step = f->tail.steps; step < f->tail.steps + f->tail.step_count;
         step++)
        if (!step->copy && !is_inside(loop->loop, step->origin))
            most = sp_max(most, sp_saturating_mul(size_of_work(f, step), WITH_ITS_GRADIENTS));
    return most;
}

static void try_seed(finder *f, sp_seed seed)
{
    sp_region_follow(&f->region, seed, 0, f->tail.step_count - 1);
    const sp_instruction step = sp_region_make_loop(&f->region, f->arena);
    step.loop->loss = loss_of(f->plan, &step);
    sp_error unfit;
    if (!step.output_count || !sp_verify_training_loop(f->plan, &step, &unfit))
        return;
    sp_chunked_head head = {0};
    const sp_loop_memory whole = sp_training_loop_memory(f->arena, f->plan, &f->local, &step);
    const int64_t wanted = whole.chunk_bytes / sp_max(whole.sum_bytes, 1);
    const int64_t chunks = sp_min(sp_max(wanted, FEWEST_CHUNKS), MOST_CHUNKS);
    sp_loop_resize(step.loop, sp_ceil_div(seed.extent, chunks));
    const int64_t outputs = output_bytes(f, &step);
    head.whole_bytes = whole.chunk_bytes + outputs;
    head.chunked_bytes = sp_training_loop_memory(f->arena, f->plan, &f->local, &step).chunk_bytes +
                         whole.sum_bytes + outputs;
    for (int i = 0; i < step.operand_count; i++)
        if (step.loop->inputs[i].cut.dim >= 0 && sp_loop_input_has_gradient(f->plan, &step, i))
            head.chunked_bytes += sp_tensor_bytes(&f->local.tensors[step.operands[i]]);
    const int64_t left = bytes_left(f, &step, head.chunked_bytes);
    if (head.chunked_bytes >= head.whole_bytes || (f->best.program && left >= f->best_bytes_left))
        return;
    f->best_bytes_left = left;
    adopt(f, step, head);
}

static void try_step(finder *f, int s)
{
    sp_seed seeds[MOST_SEEDS];
    int count = sp_seeds_of_step(&f->tail, s, seeds, MOST_SEEDS);
    for (int i = 0; i < count; i++) {
        try_seed(f, seeds[i]);
        count += sp_seeds_of_parts(&f->tail, seeds[i], f->region.major, seeds + count,
                                   MOST_SEEDS - count);
    }
}

sp_chunked_head sp_chunk_head(sp_arena *arena, const sp_plan *plan)
{
    finder f = {arena, plan, sp_local_program(arena, plan)};
    if (!sp_program_is_countable(&f.local))
        return f.best;
    int first = f.local.step_count;
    for (; first > 0; first--) {
        const sp_instruction *step = &f.local.steps[first - 1];
        if (!step->copy && plan->graph->nodes[step->origin].block >= 0)
            break;
    }
    f.tail = f.local;
    f.tail.steps += first;
    f.tail.step_count -= first;
    sp_arena *scratch = sp_arena_child(arena);
    const sp_usage usage = sp_program_measure(scratch, &plan->settings->cluster, &f.tail);
    f.region = sp_region_create(scratch, &f.tail, &usage);
    int64_t largest = 1;
    for (int s = 0; s < f.tail.step_count; s++)
        largest = sp_max(largest, size_of_work(&f, &f.tail.steps[s]));
    for (int s = f.tail.step_count - 1, tried = 0; s >= 0 && tried < MOST_SEED_STEPS; s--)
        if (size_of_work(&f, &f.tail.steps[s]) >= sp_ceil_div(largest, SEED_SHARE)) {
            try_step(&f, s);
            tried++;
        }
    sp_arena_destroy(scratch);
    return f.best;
}

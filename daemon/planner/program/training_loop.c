#include "daemon/planner/program/training_loop.h"

#include "base/checked.h"
#include "daemon/planner/graph/symbols.h"
#include "daemon/planner/program/memory.h"
#include "daemon/planner/program/temporaries.h"
#include "daemon/planner/shard/strategy/flow.h"
#include "daemon/planner/shard/strategy/op_cost.h"

#include <math.h>

typedef SP_LIST(int) tensor_list;

static const sp_op_site *site_of(const sp_plan *plan, const sp_instruction *step)
{
    return &plan->flow->sites[step->origin];
}

bool sp_loop_input_has_gradient(const sp_plan *plan, const sp_instruction *loop, int input)
{
    const sp_program *body = &loop->loop->body;
    for (const sp_instruction *step = body->steps; step < body->steps + body->step_count; step++)
        for (int i = 0; i < step->operand_count; i++)
            if (step->operands[i] == loop->loop->inputs[input].tensor &&
                site_of(plan, step)->operand_gradient[i])
                return true;
    return false;
}

bool sp_verify_training_loop(const sp_plan *plan, const sp_instruction *loop, sp_error *error)
{
    const sp_graph *graph = plan->graph;
    const sp_program *body = &loop->loop->body;
    for (const sp_instruction *step = body->steps; step < body->steps + body->step_count; step++)
        if (step->loop || graph->nodes[step->origin].block >= 0)
            return sp_fail(error, SP_INVALID,
                           "in training, a loop can hold neither a loop nor a block's nodes");
    for (const sp_local_tensor *t = body->tensors; t < body->tensors + body->tensor_count; t++)
        if (t->rank && sp_dims_from_data(graph->symbols, &graph->values[t->origin].meta->shape))
            return sp_fail(error, SP_INVALID, "the data decides a size of '%s' in a loop",
                           graph->values[t->origin].name);
    for (int o = 0; o < loop->output_count; o++) {
        const sp_loop_port *port = &loop->loop->outputs[o];
        const sp_local_tensor *output = &body->tensors[port->tensor];
        const bool is_sum = port->cut.dim < 0 && port->reduction == SP_SUM;
        if (graph->values[output->origin].meta->requires_grad && port->cut.dim < 0 && !is_sum)
            return sp_fail(error, SP_INVALID, "'%s' is an extreme, so its chunks have no gradients",
                           graph->values[output->origin].name);
        if (loop->loop->loss == o + 1 && (!is_sum || output->rank))
            return sp_fail(error, SP_INVALID, "'%s' is no scalar sum, and so no loop's loss",
                           graph->values[output->origin].name);
    }
    return true;
}

/* One chunk's way there and back, as a program of its own. */
typedef struct chunk_builder {
    sp_emitter e;
    const sp_plan *plan;
    const sp_program *body;
    int *gradients; /* by tensor of the body, from 1; 0: none */
    int *scratch;   /* by step, likewise */
} chunk_builder;

static void add_backward(chunk_builder *b, int s)
{
    const sp_instruction *step = &b->body->steps[s];
    const sp_op_site *site = site_of(b->plan, step);
    tensor_list reads = {0}, made = {0};
    for (int o = 0; o < step->output_count; o++)
        if (b->gradients[step->outputs[o]])
            *SP_PUSH(b->e.arena, &reads) = b->gradients[step->outputs[o]] - 1;
    if (!reads.count || !sp_site_has_backward(site))
        return;
    for (int o = 0; o < step->output_count; o++)
        if (site->rule->outputs[o].saved)
            *SP_PUSH(b->e.arena, &reads) = step->outputs[o];
    if (b->scratch[s])
        *SP_PUSH(b->e.arena, &reads) = b->scratch[s] - 1;
    for (int i = 0; i < step->operand_count; i++) {
        const int operand = step->operands[i];
        if (site->rule->operands[i].saved)
            *SP_PUSH(b->e.arena, &reads) = operand;
        if (!site->operand_gradient[i])
            continue;
        const int gradient = sp_emit_like(&b->e, operand, SP_TEMPORARIES);
        *SP_PUSH(b->e.arena, &made) = gradient;
        if (!b->gradients[operand])
            b->gradients[operand] = gradient + 1;
    }
    sp_instruction *kernel = sp_emit(&b->e, reads.items, reads.count, made.items, made.count);
    kernel->aliases = site->is_whole_view;
    kernel->temporary_bytes = sp_backward_temporary_bytes(b->body, step, site->operand_gradient);
}

static sp_program chunk_both_ways(sp_arena *arena, const sp_plan *plan, const sp_instruction *loop)
{
    const sp_program *body = &loop->loop->body;
    chunk_builder b = {{arena},
                       plan,
                       body,
                       SP_NEW(arena, int, body->tensor_count),
                       SP_NEW(arena, int, body->step_count)};
    for (int t = 0; t < body->tensor_count; t++)
        *SP_PUSH(arena, &b.e.tensors) = body->tensors[t];
    for (int s = 0; s < body->step_count; s++) {
        *SP_PUSH(arena, &b.e.steps) = body->steps[s];
        const int64_t saved = sp_step_scratch_bytes(&body->steps[s], SP_SCRATCH_SAVED);
        if (!saved || !sp_site_has_backward(site_of(plan, &body->steps[s])))
            continue;
        const int buffer = sp_emit_buffer(&b.e, saved, SP_ACTIVATIONS);
        sp_emit(&b.e, NULL, 0, &buffer, 1);
        b.scratch[s] = buffer + 1;
    }
    /* Autograd holds what it starts from, and gives all gradients at once. */
    tensor_list ends = {0};
    for (int o = 0; o < loop->output_count; o++) {
        const int output = loop->loop->outputs[o].tensor;
        if (loop->loop->loss ? loop->loop->loss != o + 1
                             : !plan->flow->values[body->tensors[output].origin].has_gradient)
            continue;
        b.gradients[output] = sp_emit_like(&b.e, output, SP_TEMPORARIES) + 1;
        *SP_PUSH(arena, &ends) = output;
    }
    for (int s = body->step_count - 1; s >= 0; s--)
        add_backward(&b, s);
    for (int i = 0; i < loop->operand_count; i++)
        if (b.gradients[loop->loop->inputs[i].tensor])
            *SP_PUSH(arena, &ends) = b.gradients[loop->loop->inputs[i].tensor] - 1;
    sp_emit(&b.e, ends.items, ends.count, NULL, 0);
    return (sp_program){b.e.tensors.count, b.e.steps.count, b.e.tensors.items, b.e.steps.items,
                        .is_body = true};
}

/* Many small terms vanish from a sum in 16 bits. */
static sp_local_tensor sum_of_gradients(const sp_instruction *loop, int input, sp_local_tensor like)
{
    if (loop->loop->inputs[input].cut.dim < 0 && sp_dtype_bytes(like.dtype) < 4)
        like.dtype = SP_FLOAT32;
    like.kind = SP_TEMPORARIES;
    like.result = false;
    sp_tensor_make_contiguous(&like);
    return like;
}

sp_loop_memory sp_training_loop_memory(sp_arena *arena, const sp_plan *plan,
                                       const sp_program *program, const sp_instruction *loop)
{
    const sp_cluster *cluster = &plan->settings->cluster;
    sp_arena *scratch = sp_arena_child(arena);
    sp_loop_measure(scratch, cluster, program, loop);
    sp_program chunk = chunk_both_ways(scratch, plan, loop);
    sp_loop_memory memory = {sp_program_measure(scratch, cluster, &chunk).peak_bytes};
    sp_arena_destroy(scratch);
    for (int i = 0; i < loop->operand_count; i++) {
        const sp_local_tensor sum = sum_of_gradients(loop, i, program->tensors[loop->operands[i]]);
        if (loop->loop->inputs[i].cut.dim < 0 && sp_loop_input_has_gradient(plan, loop, i))
            memory.sum_bytes = sp_saturating_add(memory.sum_bytes, sp_tensor_bytes(&sum));
    }
    return memory;
}

static double chunks_of(const sp_instruction *loop)
{
    return (double)sp_ceil_div(loop->loop->extent, loop->loop->chunk_size);
}

/* A mean's count is summed over the ranks once, after the loop. */
static bool sums_count(const sp_plan_strategy *strategy, const sp_step *exchange)
{
    return exchange->axes & sp_layout_axes(strategy->inputs[1], SP_SPLIT);
}

/* Of the nodes as planned, in one pass, with the launches that chunks add. */
static double run_nodes(sp_emitter *e, const sp_instruction *loop, sp_pass pass)
{
    const sp_plan *plan = e->order->plan;
    const sp_cluster *cluster = e->network->cluster;
    const sp_program *body = &loop->loop->body;
    const double more = chunks_of(loop) - 1;
    double seconds = 0;
    for (const sp_instruction *step = body->steps; step < body->steps + body->step_count; step++) {
        const sp_plan_strategy *strategy = sp_strategy_of_node(plan, step->origin);
        const bool is_backward = pass == SP_BACKWARD;
        double own = is_backward ? strategy->backward_seconds : strategy->forward_seconds;
        const sp_step *exchanges =
            is_backward ? strategy->backward_exchanges.items : strategy->exchanges.items;
        const int count =
            is_backward ? strategy->backward_exchanges.count : strategy->exchanges.count;
        for (int i = 0; i < count; i++) {
            sp_step all_chunks = exchanges[i];
            own -= all_chunks.seconds;
            if (!sums_count(strategy, &all_chunks))
                all_chunks.seconds += more * sp_all_reduce_seconds(e->network, all_chunks.axes, 0);
            else if (pass == SP_FORWARD_AGAIN)
                continue;
            sp_emit_exchange(e, &all_chunks);
        }
        seconds += own > 0 ? own + more * cluster->launch_seconds : 0;
    }
    /* Each chunk reads again what is not sliced. */
    for (int i = 0; i < loop->operand_count; i++)
        if (loop->loop->inputs[i].cut.dim < 0)
            seconds += more * sp_memory_seconds(cluster, (double)sp_tensor_bytes(
                                                             &e->tensors.items[loop->operands[i]]));
    return seconds;
}

static void add_copying(sp_emitter *e, const sp_instruction *loop, double bytes, double *seconds)
{
    *seconds += chunks_of(loop) * sp_memory_seconds(e->network->cluster, bytes / chunks_of(loop));
}

/* Appends to `made` the sums of the inputs' gradients, and returns them by input. */
static int *add_sums(sp_emitter *e, const sp_instruction *loop, tensor_list *made, double *seconds)
{
    int *sums = SP_NEW(e->arena, int, loop->operand_count);
    for (int i = 0; i < loop->operand_count; i++) {
        sums[i] = -1;
        if (!sp_loop_input_has_gradient(e->order->plan, loop, i))
            continue;
        const sp_local_tensor input = e->order->local.tensors[loop->operands[i]];
        const sp_local_tensor sum = sum_of_gradients(loop, i, input);
        sums[i] = *SP_PUSH(e->arena, made) = sp_emit_tensor(e, sum);
        /* A chunk's gradient is written and read; a whole input's sum is too. */
        const double both = 2 * (double)(sp_tensor_bytes(&input) + sp_tensor_bytes(&sum));
        add_copying(e, loop,
                    loop->loop->inputs[i].cut.dim < 0 ? (chunks_of(loop) - 1) * both : both / 2,
                    seconds);
    }
    return sums;
}

const int *sp_emit_loop_forward(sp_emitter *e, const sp_instruction *loop, const int *operands,
                                const int *outputs)
{
    const sp_program *local = &e->order->local;
    tensor_list made = {0};
    double seconds = run_nodes(e, loop, SP_FORWARD);
    for (int o = 0; o < loop->output_count; o++) {
        *SP_PUSH(e->arena, &made) = outputs[o];
        add_copying(e, loop, 2 * (double)sp_tensor_bytes(&e->tensors.items[outputs[o]]), &seconds);
    }
    const int *sums = NULL;
    int64_t chunk_bytes;
    if (loop->loop->loss) {
        seconds += run_nodes(e, loop, SP_BACKWARD);
        sums = add_sums(e, loop, &made, &seconds);
        chunk_bytes = sp_training_loop_memory(e->arena, e->order->plan, local, loop).chunk_bytes;
    } else {
        const sp_loop_usage usage = sp_loop_measure(e->arena, e->network->cluster, local, loop);
        chunk_bytes = usage.peak_bytes - usage.output_bytes;
    }
    sp_instruction *kernel = sp_emit(e, operands, loop->operand_count, made.items, made.count);
    kernel->seconds = seconds;
    kernel->temporary_bytes = chunk_bytes;
    return sums;
}

const int *sp_emit_loop_backward(sp_emitter *e, const sp_instruction *loop, const int *reads,
                                 int read_count, const int *early)
{
    tensor_list made = {0}, held = {0};
    const int *sums = early;
    if (!early) {
        double seconds = run_nodes(e, loop, SP_FORWARD_AGAIN) + run_nodes(e, loop, SP_BACKWARD);
        sums = add_sums(e, loop, &made, &seconds);
        const sp_loop_memory memory =
            sp_training_loop_memory(e->arena, e->order->plan, &e->order->local, loop);
        sp_instruction *kernel = sp_emit(e, reads, read_count, made.items, made.count);
        kernel->seconds = seconds;
        kernel->temporary_bytes = memory.chunk_bytes;
    }
    for (int i = 0; i < read_count; i++)
        *SP_PUSH(e->arena, &held) = reads[i];
    int *gradients = SP_NEW(e->arena, int, loop->operand_count);
    for (int i = 0; i < loop->operand_count; i++) {
        gradients[i] = sums[i];
        if (sums[i] < 0)
            continue;
        *SP_PUSH(e->arena, &held) = sums[i];
        const sp_dtype dtype = e->order->local.tensors[loop->operands[i]].dtype;
        if (!early) {
            gradients[i] = sp_emit_cast(e, sums[i], dtype);
            continue;
        }
        /* It is scaled by the loss's own gradient. */
        gradients[i] = sp_emit_like(e, sums[i], SP_TEMPORARIES);
        e->tensors.items[gradients[i]].dtype = dtype;
        const double seconds = sp_cast_seconds(e, sums[i], dtype);
        sp_emit(e, &sums[i], 1, &gradients[i], 1)->seconds = seconds;
    }
    sp_emit(e, held.items, held.count, NULL, 0);
    return gradients;
}

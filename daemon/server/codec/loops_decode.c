/* Builds the loops anew from the plan's nodes and from where each says it is sliced. The message is
 * right if every tensor reaches its reader cut as that reader needs it, and if the loops encode to
 * the same message. */
#include "daemon/planner/program/cut.h"
#include "daemon/planner/program/local_program.h"
#include "daemon/planner/program/training_loop.h"
#include "daemon/server/codec/program_codec.h"
#include "proto/message.h"

#include <string.h>

enum { MOST_LEVELS = 16 };

typedef Shardplan__V1__ChunkStep step_message;
typedef Shardplan__V1__ChunkRegion region_message;

/* One of the plan's slots, as the loops around it have cut it. */
typedef struct view {
    bool exists;
    int slot;
    sp_local_tensor tensor;
    sp_dim_cut cuts[MOST_LEVELS];
    /* Bit l: each chunk of loop l makes a term of it, and reductions[l] joins them. */
    unsigned partial_levels;
    sp_reduction reductions[MOST_LEVELS];
} view;

typedef struct decoder {
    sp_arena *arena;
    const Shardplan__V1__Chunking *message;
    const sp_plan *plan;
    sp_program local;
    const sp_instruction **nodes, **copies; /* NULL once they have run */
    int last_ordered;
    size_t regions_seen;
    const region_message *around[MOST_LEVELS];
    int depth;
    sp_error *error;
} decoder;

static bool damaged(const decoder *d, const char *what)
{
    return sp_fail(d->error, SP_INVALID, "%s", what);
}

static bool same_cuts(const decoder *d, const view *a, const view *b)
{
    bool same = a->exists && a->slot == b->slot;
    for (int level = 0; level < d->depth; level++)
        same &= sp_dim_cut_equal(a->cuts[level], b->cuts[level]);
    return same;
}

static void cut_view(view *cut, int level, sp_dim_cut by, int64_t chunk_size)
{
    cut->cuts[level] = by;
    if (by.dim >= 0)
        cut->tensor.size[by.dim] = by.outer * chunk_size * by.inner;
}

static const sp_rule_tensor *bound_of(const sp_instruction *step, int t)
{
    return t < step->operand_count ? &step->rule->operands[t]
                                   : &step->rule->outputs[t - step->operand_count];
}

/* The step within one more loop. `views` are of its operands and outputs. */
static const sp_instruction *slice_step(const decoder *d, const sp_instruction *step, int level,
                                        const Shardplan__V1__ChunkSlice *slice, view *views)
{
    const region_message *region = d->around[level];
    const int count = step->operand_count + step->output_count;
    sp_program own = {count, .tensors = SP_NEW(d->arena, sp_local_tensor, count)};
    int *ends = SP_NEW(d->arena, int, count);
    for (int t = 0; t < count; t++)
        own.tensors[ends[t] = t] = views[t].tensor;
    sp_instruction *sliced = sp_copy(d->arena, step, 1, sizeof *step);
    sliced->operands = ends;
    sliced->outputs = ends + step->operand_count;
    int64_t major;
    if (slice->tensor >= (uint32_t)count || slice->outer < 1 ||
        slice->dim >= (uint32_t)own.tensors[slice->tensor].rank ||
        !sp_piece_of_cut(step, bound_of(step, (int)slice->tensor),
                         (sp_dim_cut){(int)slice->dim, slice->outer}, region->extent,
                         &sliced->piece, &major) ||
        !sp_piece_is_sliceable(&own, sliced, sliced->piece))
        return NULL;
    const sp_factor_piece piece = sliced->piece;
    for (int t = 0; t < count; t++) {
        sp_dim_cut cut;
        sp_cut_of_piece(step, bound_of(step, t), &own.tensors[t], piece, &cut);
        cut_view(&views[t], level, cut, region->chunk_size);
        views[t].partial_levels |= (unsigned)(t >= step->operand_count && cut.dim < 0) << level;
        views[t].reductions[level] = step->rule->factors[piece.factor].reduction;
    }
    sliced->factor_sizes =
        sp_copy(d->arena, step->factor_sizes, (size_t)step->rule->factor_count, sizeof(int64_t));
    sliced->factor_sizes[piece.factor] = piece.outer * region->chunk_size * piece.inner;
    sliced->shifted |= (sp_factor_set)1 << piece.factor;
    sliced->outside = step;
    return sliced;
}

static const sp_instruction *take_node(decoder *d, uint32_t node)
{
    if (node >= (uint32_t)d->plan->graph->node_count || !d->nodes[node] ||
        (d->nodes[node]->ordered && (int)node < d->last_ordered))
        return NULL;
    const sp_instruction *step = d->nodes[node];
    d->nodes[node] = NULL;
    d->last_ordered = step->ordered ? (int)node : d->last_ordered;
    return step;
}

static bool define(const decoder *d, view *slots, size_t slot_count, uint32_t slot, view made)
{
    if (slot >= slot_count || slots[slot].exists)
        return damaged(d, "a loop's tensor is made twice, or has no slot");
    slots[slot] = made;
    return true;
}

static bool decode_sliced_node(decoder *d, const step_message *message, view *slots,
                               size_t slot_count, sp_instruction *decoded)
{
    const sp_instruction *step = take_node(d, message->node);
    if (!step || message->n_slices != (size_t)d->depth ||
        message->n_operands != (size_t)step->operand_count ||
        message->n_outputs != (size_t)step->output_count)
        return damaged(d, "a loop runs a node out of turn, or with other tensors than its own");
    const char *label = sp_node_label(d->arena, &d->plan->graph->nodes[message->node]);
    view *views = SP_NEW(d->arena, view, step->operand_count + step->output_count);
    for (int t = 0; t < step->operand_count + step->output_count; t++) {
        const int slot =
            t < step->operand_count ? step->operands[t] : step->outputs[t - step->operand_count];
        views[t] = (view){true, slot, d->local.tensors[slot]};
    }
    for (int level = 0; level < d->depth && step; level++)
        step = slice_step(d, step, level, message->slices[level], views);
    if (!step)
        return sp_fail(d->error, SP_INVALID, "%s cannot run on such chunks", label);
    for (int i = 0; i < step->operand_count; i++) {
        const uint32_t slot = message->operands[i];
        if (slot >= slot_count || !same_cuts(d, &slots[slot], &views[i]) ||
            slots[slot].partial_levels)
            return sp_fail(d->error, SP_INVALID, "%s does not get its chunk of operand %d", label,
                           i);
    }
    for (int i = 0; i < step->output_count; i++)
        if (!define(d, slots, slot_count, message->outputs[i], views[step->operand_count + i]))
            return false;
    *decoded = *step;
    return true;
}

static bool decode_region(decoder *d, uint32_t number, const view *inputs, view *outputs,
                          sp_instruction *decoded);

static const region_message *region_at(const decoder *d, uint32_t number)
{
    return number == d->regions_seen && number < d->message->n_regions ? d->message->regions[number]
                                                                       : NULL;
}

static bool decode_inner_region(decoder *d, const step_message *message, view *slots,
                                size_t slot_count, sp_instruction *decoded)
{
    const region_message *region = region_at(d, message->region);
    if (!region || message->n_operands != region->n_inputs ||
        message->n_outputs != region->n_outputs)
        return damaged(d, "a loop does not fit into the one around it");
    view *inputs = SP_NEW(d->arena, view, region->n_inputs);
    view *outputs = SP_NEW(d->arena, view, region->n_outputs);
    for (size_t i = 0; i < region->n_inputs; i++)
        if (message->operands[i] < slot_count)
            inputs[i] = slots[message->operands[i]];
    if (!decode_region(d, message->region, inputs, outputs, decoded))
        return false;
    for (size_t i = 0; i < region->n_outputs; i++)
        if (!define(d, slots, slot_count, message->outputs[i], outputs[i]))
            return false;
    return true;
}

static bool enter(const decoder *d, const Shardplan__V1__ChunkPort *port, view *input)
{
    const region_message *region = d->around[d->depth - 1];
    const sp_dim_cut cut = {port->dim, port->outer, port->inner};
    int64_t size = 0;
    if (!input->exists || input->partial_levels || cut.dim < -1 || cut.dim >= input->tensor.rank ||
        (cut.dim >= 0 && (cut.outer < 1 || __builtin_mul_overflow(cut.outer, cut.inner, &size) ||
                          __builtin_mul_overflow(size, region->extent, &size) ||
                          size != input->tensor.size[cut.dim])))
        return damaged(d, "a loop's input is not there yet, or has another size");
    cut_view(input, d->depth - 1, cut, region->chunk_size);
    return true;
}

static sp_loop_port leave(const decoder *d, uint32_t slot, view *output)
{
    const int level = d->depth - 1;
    const sp_loop_port port = {(int)slot, output->cuts[level], output->reductions[level]};
    cut_view(output, level, port.cut, d->around[level]->extent);
    output->partial_levels &= ~(1U << level);
    return port;
}

static bool decode_body(decoder *d, const region_message *region, view *slots, size_t slot_count,
                        sp_program *body)
{
    body->steps = SP_NEW(d->arena, sp_instruction, region->n_steps);
    for (size_t s = 0; s < region->n_steps; s++) {
        const step_message *message = region->steps[s];
        sp_instruction *step = &body->steps[body->step_count++];
        if (message->kind_case == SHARDPLAN__V1__CHUNK_STEP__KIND_REGION
                ? !decode_inner_region(d, message, slots, slot_count, step)
            : message->kind_case == SHARDPLAN__V1__CHUNK_STEP__KIND_NODE
                ? !decode_sliced_node(d, message, slots, slot_count, step)
                : !damaged(d, "a loop holds something else than nodes and loops"))
            return false;
        step->operands = (const int *)message->operands;
        step->outputs = (const int *)message->outputs;
    }
    body->tensor_count = (int)slot_count;
    body->tensors = SP_NEW(d->arena, sp_local_tensor, slot_count);
    for (size_t slot = 0; slot < slot_count; slot++)
        body->tensors[slot] = slots[slot].tensor;
    return true;
}

/* An inner loop's own tensors keep their slots in the outer one. */
static size_t slots_needed(const decoder *d, const region_message *region)
{
    size_t count = 0;
    for (size_t i = 0; i < region->n_inputs; i++)
        count = count > region->inputs[i]->slot ? count : (size_t)region->inputs[i]->slot + 1;
    for (size_t s = 0; s < region->n_steps; s++)
        for (size_t i = 0; i < region->steps[s]->n_outputs; i++)
            if (count <= region->steps[s]->outputs[i])
                count = (size_t)region->steps[s]->outputs[i] + 1;
    return count <= 2 * (size_t)d->local.tensor_count + region->n_inputs ? count : 0;
}

static bool decode_region(decoder *d, uint32_t number, const view *inputs, view *outputs,
                          sp_instruction *decoded)
{
    const region_message *region = d->message->regions[number];
    if (d->depth == MOST_LEVELS || !region->n_steps || region->chunk_size < 1 ||
        region->chunk_size > region->extent)
        return damaged(d, "a loop is empty, or its chunks are larger than its extent");
    d->regions_seen++;
    d->around[d->depth++] = region;
    const size_t slot_count = slots_needed(d, region);
    view *slots = SP_NEW(d->arena, view, slot_count);
    sp_loop_port *ports = SP_NEW(d->arena, sp_loop_port, region->n_inputs + region->n_outputs);
    sp_loop *loop = SP_NEW(d->arena, sp_loop, 1);
    *loop = (sp_loop){
        region->extent, region->chunk_size, {.is_body = true}, ports, ports + region->n_inputs};
    for (size_t i = 0; i < region->n_inputs; i++) {
        view input = inputs[i];
        if (!enter(d, region->inputs[i], &input) ||
            !define(d, slots, slot_count, region->inputs[i]->slot, input))
            return false;
        ports[i] = (sp_loop_port){(int)region->inputs[i]->slot, input.cuts[d->depth - 1]};
    }
    if (!decode_body(d, region, slots, slot_count, &loop->body))
        return false;
    for (size_t i = 0; i < region->n_outputs; i++) {
        const uint32_t slot = region->outputs[i]->slot;
        bool is_made_inside = slot < slot_count && slots[slot].exists;
        for (size_t j = 0; j < region->n_inputs; j++)
            is_made_inside &= slot != region->inputs[j]->slot;
        if (!is_made_inside)
            return damaged(d, "a loop does not make one of its outputs");
        outputs[i] = slots[slot];
        ports[region->n_inputs + i] = leave(d, slot, &outputs[i]);
    }
    d->depth--;
    *decoded = (sp_instruction){.origin = loop->body.steps[0].origin,
                                .operand_count = (int)region->n_inputs,
                                .output_count = (int)region->n_outputs,
                                .barrier = true,
                                .loop = loop};
    return true;
}

static bool decode_outer_region(decoder *d, uint32_t number, sp_instruction *decoded)
{
    const region_message *region = region_at(d, number);
    if (!region)
        return damaged(d, "a loop is missing, or runs twice");
    view *views = SP_NEW(d->arena, view, region->n_inputs + region->n_outputs);
    for (size_t i = 0; i < region->n_inputs; i++) {
        const Shardplan__V1__ChunkPort *port = region->inputs[i];
        const int64_t slot = port->redistribution < 0
                                 ? port->tensor
                                 : (int64_t)d->plan->graph->value_count + port->redistribution;
        if (slot < d->local.tensor_count)
            views[i] = (view){true, (int)slot, d->local.tensors[slot]};
    }
    if (!decode_region(d, number, views, views + region->n_inputs, decoded))
        return false;
    int *ends = SP_NEW(d->arena, int, region->n_inputs + region->n_outputs);
    for (size_t i = 0; i < region->n_inputs + region->n_outputs; i++)
        ends[i] = views[i].slot;
    decoded->operands = ends;
    decoded->outputs = ends + region->n_inputs;
    if (d->plan->settings->inference)
        return true;
    if (region->n_losses && region->losses[0] < region->n_outputs)
        decoded->loop->loss = (int)region->losses[0] + 1;
    return sp_verify_training_loop(d->plan, decoded, d->error);
}

static bool decode_outer_step(decoder *d, const step_message *message, sp_instruction *decoded)
{
    if (message->kind_case == SHARDPLAN__V1__CHUNK_STEP__KIND_REGION)
        return decode_outer_region(d, message->region, decoded);
    const sp_instruction *step = NULL;
    if (message->kind_case == SHARDPLAN__V1__CHUNK_STEP__KIND_NODE) {
        step = take_node(d, message->node);
    } else if (message->redistribution < (uint32_t)d->plan->redistributions.count) {
        step = d->copies[message->redistribution];
        d->copies[message->redistribution] = NULL;
    }
    if (step)
        *decoded = *step;
    return step || damaged(d, "a node or a redistribution runs twice, or out of turn");
}

/* Every slot is made before it is read, and no node is left out. */
static bool check_completeness(const decoder *d, const sp_program *chunked)
{
    const sp_graph *graph = d->plan->graph;
    bool *is_made = SP_NEW(d->arena, bool, chunked->tensor_count);
    for (int v = 0; v < graph->value_count; v++)
        is_made[v] = graph->values[v].producer < 0;
    int missing = -1;
    for (const sp_instruction *step = chunked->steps; step < chunked->steps + chunked->step_count;
         step++) {
        for (int i = 0; i < step->operand_count; i++)
            missing = is_made[step->operands[i]] ? missing : step->operands[i];
        for (int i = 0; i < step->output_count; i++)
            is_made[step->outputs[i]] = true;
    }
    for (int slot = 0; slot < chunked->tensor_count; slot++)
        missing = chunked->tensors[slot].result && !is_made[slot] ? slot : missing;
    if (missing >= 0)
        return sp_fail(d->error, SP_INVALID, "'%s' is needed before it is made",
                       graph->values[sp_slot_value(d->plan, missing)].name);
    for (int n = 0; n < graph->node_count; n++)
        if (d->nodes[n])
            return sp_fail(d->error, SP_INVALID, "%s never runs",
                           sp_node_label(d->arena, &graph->nodes[n]));
    return true;
}

bool sp_chunking_decode(sp_arena *arena, const Shardplan__V1__Chunking *message, sp_plan *plan,
                        sp_error *error)
{
    decoder d = {arena,
                 message,
                 plan,
                 sp_local_program(arena, plan),
                 SP_NEW(arena, const sp_instruction *, plan->graph->node_count),
                 SP_NEW(arena, const sp_instruction *, plan->redistributions.count),
                 .error = error};
    if ((!plan->settings->inference && plan->settings->graph_version < 2) ||
        !sp_program_is_countable(&d.local))
        return damaged(&d, "such a plan cannot have loops");
    for (const sp_instruction *step = d.local.steps; step < d.local.steps + d.local.step_count;
         step++)
        *(step->copy ? &d.copies[step->copy - 1] : &d.nodes[step->origin]) = step;
    sp_program *chunked = sp_copy(arena, &d.local, 1, sizeof d.local);
    chunked->step_count = (int)message->n_steps;
    chunked->steps = SP_NEW(arena, sp_instruction, message->n_steps);
    for (size_t s = 0; s < message->n_steps; s++)
        if (!decode_outer_step(&d, message->steps[s], &chunked->steps[s]))
            return false;
    if (!check_completeness(&d, chunked))
        return false;
    plan->chunked = chunked;
    return sp_messages_equal(arena, message, sp_chunking_encode(arena, chunked)) ||
           damaged(&d, "a loop's rewrites or ports are not those that its nodes need");
}

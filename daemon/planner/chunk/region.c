#include "daemon/planner/chunk/region.h"

#include "base/checked.h"
#include "base/intern.h"
#include "daemon/planner/program/cut.h"

sp_region sp_region_create(sp_arena *arena, const sp_program *program, const sp_usage *usage)
{
    return (sp_region){program, usage, SP_NEW(arena, sp_region_step, program->step_count)};
}

static sp_region_step *state_of(sp_region *region, int step)
{
    sp_region_step *state = &region->steps[step];
    if (state->stamp != region->stamp)
        *state = (sp_region_step){region->stamp};
    return state;
}

static sp_region_place place_of(const sp_region *region, int step)
{
    return step >= 0 && region->steps[step].stamp == region->stamp ? region->steps[step].place
                                                                   : SP_UNPLACED;
}

/* The cut of a tensor that a step inside makes. */
static sp_dim_cut made_cut(const sp_region *region, int tensor)
{
    const sp_tensor_usage *use = &region->usage->tensors[tensor];
    const sp_instruction *step = &region->program->steps[use->producer];
    sp_dim_cut cut;
    sp_cut_of_piece(step, &step->rule->outputs[use->output], &region->program->tensors[tensor],
                    region->steps[use->producer].piece, &cut);
    return cut;
}

/* The cut that a step wants of its operand, to run on `piece`. */
static sp_dim_cut wanted_cut(const sp_region *region, const sp_instruction *step,
                             sp_factor_piece piece, int operand)
{
    sp_dim_cut cut;
    sp_cut_of_piece(step, &step->rule->operands[operand],
                    &region->program->tensors[step->operands[operand]], piece, &cut);
    return cut;
}

/* A step that reads the loop's slices joins it if they all are slices of one piece. */
static sp_region_place place_reader(sp_region *region, const sp_instruction *step,
                                    sp_factor_piece *piece)
{
    sp_region_place place = SP_UNPLACED;
    for (int o = 0; o < step->operand_count; o++) {
        const int tensor = step->operands[o];
        const sp_region_place source = place_of(region, region->usage->tensors[tensor].producer);
        if (source == SP_AFTER || (source == SP_INSIDE && !step->rule))
            return SP_AFTER;
        if (source != SP_INSIDE)
            continue;
        const sp_dim_cut cut = made_cut(region, tensor);
        if (cut.dim < 0)
            return SP_AFTER;
        if (place == SP_UNPLACED && !(sp_piece_of_cut(step, &step->rule->operands[o], cut,
                                                      region->extent, piece, &region->major) &&
                                      sp_piece_is_sliceable(region->program, step, *piece)))
            return SP_AFTER;
        if (!sp_dim_cut_equal(cut, wanted_cut(region, step, *piece, o)))
            return SP_AFTER;
        place = SP_INSIDE;
    }
    return place;
}

/* Places what depends on the seed, and returns the last step inside. */
static int sweep_forward(sp_region *region, int seed, int high)
{
    int last = seed, last_reader = seed;
    bool order_deferred = false;
    for (int s = seed; s <= high && s <= last_reader; s++) {
        const sp_instruction *step = &region->program->steps[s];
        sp_region_step *state = state_of(region, s);
        if (s > seed)
            state->place = place_reader(region, step, &state->piece);
        if (step->ordered) {
            order_deferred |= state->place == SP_AFTER;
            state->place = order_deferred ? SP_AFTER : SP_BEFORE;
        }
        if (state->place != SP_INSIDE)
            continue;
        last = s;
        for (int o = 0; o < step->output_count; o++)
            last_reader =
                (int)sp_max(last_reader, region->usage->tensors[step->outputs[o]].last_use);
    }
    return last;
}

/* A reader wants `cut` of `tensor`. Its producer joins the loop if all readers agree. */
static void demand(sp_region *region, int tensor, sp_dim_cut cut)
{
    const sp_tensor_usage *use = &region->usage->tensors[tensor];
    const sp_instruction *step = &region->program->steps[use->producer];
    sp_region_step *state = state_of(region, use->producer);
    if (state->place == SP_UNPLACED) {
        const bool sliced = cut.dim >= 0 && step->rule &&
                            sp_piece_of_cut(step, &step->rule->outputs[use->output], cut,
                                            region->extent, &state->piece, &region->major) &&
                            sp_piece_is_sliceable(region->program, step, state->piece);
        state->place = sliced ? SP_INSIDE : SP_BEFORE;
    } else if (state->place == SP_INSIDE && !sp_dim_cut_equal(cut, made_cut(region, tensor))) {
        state->place = SP_BEFORE;
    }
    state->feeds_loop = true;
}

/* A view that nothing in the loop reads is better taken of the finished tensor, unless it is only
 * a part of it. */
static bool is_trailing_view(const sp_region *region, int s)
{
    const sp_instruction *step = &region->program->steps[s];
    if (region->steps[s].feeds_loop || step->rule->alias == SP_ALIAS_NONE || !step->operand_count)
        return false;
    const sp_tensor_usage *tensors = region->usage->tensors;
    int64_t elements = 0;
    for (int o = 0; o < step->output_count; o++) {
        if (tensors[step->outputs[o]].storage != tensors[step->operands[0]].storage)
            return false;
        elements = sp_saturating_add(
            elements, sp_local_elements(&region->program->tensors[step->outputs[o]]));
    }
    return elements >= sp_local_elements(&region->program->tensors[step->operands[0]]);
}

/* Places what the loop depends on. Whatever it does not depend on waits until after it. */
static void sweep_backward(sp_region *region, int seed, int low, int last)
{
    int earliest = seed;
    region->last = -1;
    region->inside_count = 0;
    for (int s = last; s >= earliest; s--) {
        const sp_instruction *step = &region->program->steps[s];
        sp_region_step *state = state_of(region, s);
        if (state->place == SP_UNPLACED)
            state->place = step->ordered ? SP_BEFORE : SP_AFTER;
        if (state->place == SP_INSIDE && s > seed && is_trailing_view(region, s))
            state->place = SP_AFTER;
        if (state->place == SP_AFTER || (state->place == SP_BEFORE && region->last < 0))
            continue;
        if (state->place == SP_INSIDE) {
            region->first = s;
            region->last = (int)sp_max(region->last, s);
            region->inside_count++;
        }
        for (int o = 0; o < step->operand_count; o++) {
            const int producer = region->usage->tensors[step->operands[o]].producer;
            if (producer < low)
                continue;
            demand(region, step->operands[o],
                   state->place == SP_INSIDE ? wanted_cut(region, step, state->piece, o)
                                             : (sp_dim_cut){.dim = -1});
            if (region->steps[producer].place == SP_INSIDE)
                earliest = (int)sp_min(earliest, producer);
        }
    }
}

void sp_region_follow(sp_region *region, sp_seed seed, int low, int high)
{
    region->stamp++;
    region->extent = seed.extent;
    region->major = 0;
    region->steps[seed.step] = (sp_region_step){region->stamp, SP_INSIDE, seed.piece};
    sweep_backward(region, seed.step, low, sweep_forward(region, seed.step, high));
}

/* Of the storages that steps before the loop make or read, those that are needed later are held. */
int64_t sp_region_held_bytes(const sp_region *region, sp_arena *scratch)
{
    const sp_tensor_usage *tensors = region->usage->tensors;
    int64_t held = region->usage->steps[region->first].live_bytes;
    sp_intern_table seen = {scratch};
    for (int pass = 0; pass < 2; pass++) {
        for (int s = region->first; s <= region->last; s++) {
            const sp_instruction *step = &region->program->steps[s];
            const bool before = region->steps[s].place == SP_BEFORE;
            if (before != (pass == 1))
                continue;
            if (before)
                held += region->usage->steps[s].made_bytes;
            for (int i = 0; i < step->operand_count + (before ? step->output_count : 0); i++) {
                const int tensor = i < step->operand_count ? step->operands[i]
                                                           : step->outputs[i - step->operand_count];
                const int storage = tensors[tensor].storage;
                const int producer = tensors[storage].producer;
                if (tensors[storage].storage_end > region->last ||
                    !tensors[storage].storage_bytes ||
                    (producer >= region->first && region->steps[producer].place != SP_BEFORE))
                    continue;
                bool first_sight;
                sp_intern(&seen, &storage, sizeof storage, &first_sight);
                if (before && first_sight)
                    held -= tensors[storage].storage_bytes;
            }
        }
    }
    return held;
}

/* A loop while its body is gathered. Tensors that steps inside make come first in the body. */
typedef struct loop_builder {
    const sp_region *region;
    sp_arena *arena;
    sp_loop *loop;
    sp_dim_cut *cuts;
    int *first_output; /* by step from the region's first: its output 0 in the body */
    sp_intern_table input_keys;
    SP_LIST(int) operands, outputs;
    SP_LIST(sp_loop_port) input_ports, output_ports;
} loop_builder;

static int add_tensor(loop_builder *builder, int tensor, sp_dim_cut cut)
{
    sp_program *body = &builder->loop->body;
    const int added = body->tensor_count++;
    body->tensors[added] = builder->region->program->tensors[tensor];
    body->tensors[added].result = false;
    body->tensors[added].given_bytes = 0;
    builder->cuts[added] = cut;
    return added;
}

/* The body's number for a tensor that a step inside makes, or -1. */
static int made_inside(const loop_builder *builder, int tensor)
{
    const sp_region *region = builder->region;
    const sp_tensor_usage *use = &region->usage->tensors[tensor];
    if (use->producer < region->first || region->steps[use->producer].place != SP_INSIDE)
        return -1;
    return builder->first_output[use->producer - region->first] + use->output;
}

static int read_tensor(loop_builder *builder, int tensor, sp_dim_cut cut)
{
    const int made = made_inside(builder, tensor);
    if (made >= 0)
        return made;
    const int64_t key[] = {tensor, cut.dim, cut.outer, cut.inner};
    bool added;
    const int input = sp_intern(&builder->input_keys, key, sizeof key, &added);
    if (added) {
        *SP_PUSH(builder->arena, &builder->operands) = tensor;
        const int sliced = add_tensor(builder, tensor, cut);
        *SP_PUSH(builder->arena, &builder->input_ports) = (sp_loop_port){sliced, cut};
    }
    return builder->input_ports.items[input].tensor;
}

static void export_tensor(loop_builder *builder, int tensor)
{
    const int made = made_inside(builder, tensor);
    if (made < 0 || builder->loop->body.tensors[made].result)
        return;
    builder->loop->body.tensors[made].result = true;
    const int producer = builder->region->usage->tensors[tensor].producer;
    const sp_rule *rule = builder->region->program->steps[producer].rule;
    *SP_PUSH(builder->arena, &builder->outputs) = tensor;
    *SP_PUSH(builder->arena, &builder->output_ports) =
        (sp_loop_port){made, builder->cuts[made],
                       rule->factors[builder->region->steps[producer].piece.factor].reduction};
}

static void add_step(loop_builder *builder, int s)
{
    const sp_region *region = builder->region;
    const sp_instruction *step = &region->program->steps[s];
    const sp_factor_piece piece = region->steps[s].piece;
    sp_program *body = &builder->loop->body;
    int *ends = SP_NEW(builder->arena, int, step->operand_count + step->output_count);
    for (int o = 0; o < step->operand_count; o++)
        ends[o] = read_tensor(builder, step->operands[o], wanted_cut(region, step, piece, o));
    builder->first_output[s - region->first] = body->tensor_count;
    for (int o = 0; o < step->output_count; o++) {
        const int tensor = step->outputs[o];
        ends[step->operand_count + o] = add_tensor(builder, tensor, made_cut(region, tensor));
        if (region->program->tensors[tensor].result ||
            region->usage->tensors[tensor].last_use > region->last)
            export_tensor(builder, tensor);
    }
    sp_instruction *added = &body->steps[body->step_count++];
    *added = *step;
    added->operands = ends;
    added->outputs = ends + step->operand_count;
    added->factor_sizes = sp_copy(builder->arena, step->factor_sizes,
                                  (size_t)step->rule->factor_count, sizeof *step->factor_sizes);
    added->shifted |= (sp_factor_set)1 << piece.factor;
    added->piece = piece;
    added->outside = step;
}

sp_instruction sp_region_make_loop(const sp_region *region, sp_arena *arena)
{
    const sp_instruction *steps = region->program->steps;
    int most_tensors = 0;
    for (int s = region->first; s <= region->last; s++)
        if (region->steps[s].place == SP_INSIDE)
            most_tensors += steps[s].operand_count + steps[s].output_count;

    sp_loop *loop = SP_NEW(arena, sp_loop, 1);
    loop_builder builder = {region,
                            arena,
                            loop,
                            SP_NEW(arena, sp_dim_cut, most_tensors),
                            SP_NEW(arena, int, region->last - region->first + 1),
                            {arena}};
    *loop = (sp_loop){.extent = region->extent, .chunk_size = region->extent, .cuts = builder.cuts};
    loop->body = (sp_program){.tensors = SP_NEW(arena, sp_local_tensor, most_tensors),
                              .steps = SP_NEW(arena, sp_instruction, region->inside_count),
                              .is_body = true};
    for (int s = region->first; s <= region->last; s++) {
        if (region->steps[s].place == SP_INSIDE)
            add_step(&builder, s);
        else if (region->steps[s].place == SP_AFTER)
            for (int o = 0; o < steps[s].operand_count; o++)
                export_tensor(&builder, steps[s].operands[o]);
    }
    loop->inputs = builder.input_ports.items;
    loop->outputs = builder.output_ports.items;
    return (sp_instruction){.origin = loop->body.steps[0].origin,
                            .signature = -1,
                            .operand_count = builder.operands.count,
                            .output_count = builder.outputs.count,
                            .operands = builder.operands.items,
                            .outputs = builder.outputs.items,
                            .barrier = true,
                            .loop = loop};
}

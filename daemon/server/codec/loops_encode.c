#include "daemon/server/codec/program_codec.h"

#include "daemon/planner/program/cut.h"
#include "proto/message.h"

typedef struct encoder {
    sp_arena *arena;
    SP_LIST(Shardplan__V1__ChunkRegion *) regions;
} encoder;

static Shardplan__V1__ChunkPort **encode_ports(sp_arena *arena, const sp_program *body,
                                               const sp_loop_port *ports, int count,
                                               bool are_outputs)
{
    Shardplan__V1__ChunkPort **messages =
        sp_messages_new(arena, &shardplan__v1__chunk_port__descriptor, (size_t)count);
    for (int i = 0; i < count; i++) {
        const sp_local_tensor *tensor = &body->tensors[ports[i].tensor];
        messages[i]->tensor = (uint32_t)tensor->origin;
        messages[i]->redistribution = tensor->copy - 1;
        messages[i]->slot = (uint32_t)ports[i].tensor;
        messages[i]->dim = ports[i].cut.dim;
        messages[i]->outer = ports[i].cut.outer;
        messages[i]->inner = ports[i].cut.inner;
        if (are_outputs && ports[i].cut.dim < 0)
            messages[i]->reduction = ports[i].reduction == SP_MIN   ? "min"
                                     : ports[i].reduction == SP_MAX ? "max"
                                                                    : "sum";
    }
    return messages;
}

static int output_dim_of(const sp_rule *rule, int factor)
{
    for (int d = 0; rule->output_count > 0 && d < rule->outputs[0].rank; d++)
        if (sp_factors_of_dim(&rule->outputs[0].dim[d]) >> factor & 1)
            return d;
    return -1;
}

/* `depth` loops lie around the step. */
static void encode_rewrites(sp_arena *arena, const sp_instruction *step, int depth,
                            Shardplan__V1__ChunkStep *message)
{
    SP_LIST(Shardplan__V1__ChunkRewrite *) rewrites = {0};
    for (int r = 0; r < step->rule->rewrite_count; r++) {
        const sp_rewrite *rewrite = &step->rule->rewrites[r];
        const sp_instruction *sliced = step;
        for (int level = depth - 1; level >= 0; level--, sliced = sliced->outside) {
            const int factor = sliced->piece.factor;
            /* A reshape names the whole shape of its result, whatever is sliced. */
            if (!(rewrite->factors >> factor & 1) && rewrite->kind != SP_REWRITE_RESHAPE)
                continue;
            Shardplan__V1__ChunkRewrite *added = *SP_PUSH(arena, &rewrites) =
                sp_message_new(arena, &shardplan__v1__chunk_rewrite__descriptor);
            added->kind = rewrite->kind;
            if (rewrite->argument)
                added->argument = (char *)rewrite->argument;
            added->amount = rewrite->amount;
            added->level = (uint32_t)level;
            added->factor_size = sliced->outside->factor_sizes[factor];
            added->dim = output_dim_of(step->rule, factor);
        }
    }
    message->rewrites = rewrites.items;
    message->n_rewrites = (size_t)rewrites.count;
}

/* By the first of its tensors that has the factor. */
static void encode_slice(const sp_instruction *sliced, Shardplan__V1__ChunkSlice *message)
{
    const sp_rule *rule = sliced->rule;
    for (int t = 0; t < rule->operand_count + rule->output_count; t++) {
        const sp_rule_tensor *bound =
            t < rule->operand_count ? &rule->operands[t] : &rule->outputs[t - rule->operand_count];
        const sp_dim_cut cut = sp_start_of_piece(sliced->outside, bound, sliced->piece);
        if (cut.dim < 0)
            continue;
        message->tensor = (uint32_t)t;
        message->dim = (uint32_t)cut.dim;
        message->outer = cut.outer;
        return;
    }
}

static Shardplan__V1__ChunkStep **encode_steps(encoder *e, const sp_program *program, int depth);

static uint32_t add_region(encoder *e, const sp_instruction *step, int depth)
{
    const sp_loop *loop = step->loop;
    const int number = e->regions.count;
    Shardplan__V1__ChunkRegion *region = *SP_PUSH(e->arena, &e->regions) =
        sp_message_new(e->arena, &shardplan__v1__chunk_region__descriptor);
    region->extent = loop->extent;
    region->chunk_size = loop->chunk_size;
    region->n_inputs = (size_t)step->operand_count;
    region->inputs = encode_ports(e->arena, &loop->body, loop->inputs, step->operand_count, false);
    region->n_outputs = (size_t)step->output_count;
    region->outputs = encode_ports(e->arena, &loop->body, loop->outputs, step->output_count, true);
    region->n_losses = loop->loss > 0;
    region->losses = sp_copy(e->arena, &(uint32_t){(uint32_t)loop->loss - 1}, 1, sizeof(uint32_t));
    region->n_steps = (size_t)loop->body.step_count;
    region->steps = encode_steps(e, &loop->body, depth + 1);
    return (uint32_t)number;
}

static Shardplan__V1__ChunkStep **encode_steps(encoder *e, const sp_program *program, int depth)
{
    Shardplan__V1__ChunkStep **messages = sp_messages_new(
        e->arena, &shardplan__v1__chunk_step__descriptor, (size_t)program->step_count);
    for (int s = 0; s < program->step_count; s++) {
        const sp_instruction *step = &program->steps[s];
        Shardplan__V1__ChunkStep *message = messages[s];
        if (step->loop) {
            message->kind_case = SHARDPLAN__V1__CHUNK_STEP__KIND_REGION;
            message->region = add_region(e, step, depth);
        } else if (step->copy) {
            message->kind_case = SHARDPLAN__V1__CHUNK_STEP__KIND_REDISTRIBUTION;
            message->redistribution = (uint32_t)step->copy - 1;
        } else {
            message->kind_case = SHARDPLAN__V1__CHUNK_STEP__KIND_NODE;
            message->node = (uint32_t)step->origin;
        }
        if (depth == 0)
            continue;
        message->n_operands = (size_t)step->operand_count;
        message->operands = (uint32_t *)step->operands;
        message->n_outputs = (size_t)step->output_count;
        message->outputs = (uint32_t *)step->outputs;
        if (step->loop)
            continue;
        encode_rewrites(e->arena, step, depth, message);
        message->n_slices = (size_t)depth;
        message->slices =
            sp_messages_new(e->arena, &shardplan__v1__chunk_slice__descriptor, message->n_slices);
        for (int level = depth - 1; level >= 0; level--, step = step->outside)
            encode_slice(step, message->slices[level]);
    }
    return messages;
}

Shardplan__V1__Chunking *sp_chunking_encode(sp_arena *arena, const sp_program *program)
{
    encoder e = {arena};
    Shardplan__V1__Chunking *message = sp_message_new(arena, &shardplan__v1__chunking__descriptor);
    message->n_steps = (size_t)program->step_count;
    message->steps = encode_steps(&e, program, 0);
    message->n_regions = (size_t)e.regions.count;
    message->regions = e.regions.items;
    return message;
}

Shardplan__V1__ChunkRegion *sp_region_encode(sp_arena *arena, const sp_instruction *loop)
{
    encoder e = {arena};
    add_region(&e, loop, 0);
    return e.regions.items[0];
}

#include "daemon/planner/program/memory.h"

#include "base/checked.h"
#include "daemon/planner/program/attention_scratch.h"
#include "daemon/planner/program/strides.h"
#include "daemon/planner/program/temporaries.h"

static double traffic_seconds(const sp_cluster *cluster, double bytes)
{
    return sp_memory_seconds(cluster, bytes) - sp_memory_seconds(cluster, 0);
}

/* The flops that a causal kernel skips, and one with an explicit mask does not. */
static double unskipped_seconds(const sp_cluster *cluster, const sp_program *program,
                                const sp_instruction *step)
{
    double flops = step->rule->flops * (1 - step->rule->flop_share);
    for (int f = 0; f < step->rule->factor_count; f++)
        if (step->rule->factors[f].size.value > 0)
            flops *= (double)step->factor_sizes[f] / (double)step->rule->factors[f].size.value;
    return sp_kernel_seconds(cluster, flops, program->tensors[step->operands[0]].dtype, 0) -
           cluster->launch_seconds;
}

/* Of a step that allocates its outputs. Its peak is counted from what was live before it. */
static sp_instruction_usage measure_kernel(const sp_cluster *cluster, sp_program *program,
                                           const sp_instruction *step)
{
    sp_strides_of_results(program, step);
    sp_instruction_usage usage = {.seconds = cluster->launch_seconds + step->startup_seconds};
    for (int o = 0; o < step->output_count; o++)
        usage.made_bytes = sp_saturating_add(usage.made_bytes,
                                             sp_tensor_bytes(&program->tensors[step->outputs[o]]));
    int64_t temporary = step->temporary_bytes;
    double read = 0;
    if (step->rule) {
        temporary = sp_temporary_bytes(program, step);
        if (sp_needs_explicit_mask(step))
            usage.seconds += unskipped_seconds(cluster, program, step);
        for (int o = 0; o < step->operand_count; o++)
            if (!step->rule->operands[o].meta_only && !step->rule->operands[o].sparse_read)
                read += (double)sp_tensor_bytes(&program->tensors[step->operands[o]]);
    }
    usage.peak_bytes = sp_saturating_add(usage.made_bytes, temporary);
    usage.seconds +=
        traffic_seconds(cluster, read + (double)usage.made_bytes + 2 * (double)temporary);
    return usage;
}

/* Sums of 16-bit floats are kept in float32 until the loop ends. */
static int64_t accumulator_bytes(const sp_local_tensor *output)
{
    const bool widened =
        sp_dtype_class_of(output->dtype) == SP_FLOATING && sp_dtype_bytes(output->dtype) < 4;
    return widened ? sp_saturating_mul(sp_local_elements(output), 4) : sp_tensor_bytes(output);
}

sp_loop_usage sp_loop_measure(sp_arena *arena, const sp_cluster *cluster, const sp_program *program,
                              const sp_instruction *step)
{
    sp_loop *loop = step->loop;
    const double chunks = (double)sp_ceil_div(loop->extent, loop->chunk_size);
    const double full_chunks = (double)loop->extent / (double)loop->chunk_size;
    double copied = 0;
    for (int i = 0; i < step->operand_count; i++) {
        sp_local_tensor *slice = &loop->body.tensors[loop->inputs[i].tensor];
        const bool viewed =
            sp_strides_of_slice(&program->tensors[step->operands[i]], loop->inputs[i].cut, slice);
        slice->given_bytes = viewed ? 0 : sp_tensor_bytes(slice);
        copied += 2 * full_chunks * (double)slice->given_bytes;
    }
    sp_loop_usage usage = {0};
    int64_t widest_term = 0; /* a 16-bit chunk is cast before it is added */
    for (int o = 0; o < step->output_count; o++) {
        const sp_local_tensor *output = &program->tensors[step->outputs[o]];
        const bool reduced = loop->outputs[o].cut.dim < 0;
        const int64_t bytes = reduced ? accumulator_bytes(output) : sp_tensor_bytes(output);
        usage.output_bytes = sp_saturating_add(usage.output_bytes, bytes);
        if (bytes > sp_tensor_bytes(output))
            widest_term = sp_max(widest_term, bytes);
        copied += (reduced ? 3 * chunks : 2) * (double)bytes;
    }
    const sp_usage body = sp_program_measure(arena, cluster, &loop->body);
    usage.peak_bytes =
        sp_saturating_add(usage.output_bytes, sp_saturating_add(body.peak_bytes, widest_term));
    /* A short last chunk moves less, but launches as much. */
    const double launches = (chunks - full_chunks) * loop->body.step_count +
                            chunks * (step->operand_count + step->output_count);
    usage.seconds = full_chunks * body.seconds + launches * cluster->launch_seconds +
                    traffic_seconds(cluster, copied);
    return usage;
}

static sp_instruction_usage measure_loop(sp_arena *arena, const sp_cluster *cluster,
                                         sp_program *program, const sp_instruction *step)
{
    const sp_loop_usage loop = sp_loop_measure(arena, cluster, program, step);
    sp_instruction_usage usage = measure_kernel(cluster, program, step);
    usage.peak_bytes = loop.peak_bytes;
    usage.seconds = loop.seconds;
    return usage;
}

/* Lays out each step's outputs, and notes how long each storage is held. */
static void follow_storages(sp_arena *arena, const sp_cluster *cluster, sp_program *program,
                            sp_usage *usage)
{
    sp_tensor_usage *tensors = usage->tensors;
    for (int s = 0; s < program->step_count; s++) {
        const sp_instruction *step = &program->steps[s];
        for (int o = 0; o < step->operand_count; o++) {
            tensors[step->operands[o]].last_use = s;
            tensors[tensors[step->operands[o]].storage].storage_end = s;
        }
        const bool viewed = step->aliases || sp_strides_of_views(program, step);
        usage->steps[s] = viewed       ? (sp_instruction_usage){.seconds = cluster->launch_seconds}
                          : step->loop ? measure_loop(arena, cluster, program, step)
                                       : measure_kernel(cluster, program, step);
        for (int o = 0; o < step->output_count; o++) {
            const int made = step->outputs[o];
            tensors[made] = (sp_tensor_usage){s, o, s, made, 0, s};
            if (viewed)
                tensors[made].storage = tensors[step->operands[0]].storage;
            else
                tensors[made].storage_bytes = sp_tensor_bytes(&program->tensors[made]);
        }
    }
    for (int t = 0; t < program->tensor_count && !program->is_body; t++)
        if (program->tensors[t].result)
            tensors[tensors[t].storage].storage_end = program->step_count;
}

sp_usage sp_program_measure(sp_arena *arena, const sp_cluster *cluster, sp_program *program)
{
    sp_usage usage = {SP_NEW(arena, sp_tensor_usage, program->tensor_count),
                      SP_NEW(arena, sp_instruction_usage, program->step_count + 1)};
    int64_t live = 0;
    for (int t = 0; t < program->tensor_count; t++) {
        usage.tensors[t] = (sp_tensor_usage){
            .producer = -1, .storage = t, .storage_bytes = program->tensors[t].given_bytes};
        live += program->tensors[t].given_bytes;
    }
    follow_storages(arena, cluster, program, &usage);

    int64_t *freed = SP_NEW(arena, int64_t, program->step_count + 1);
    for (int t = 0; t < program->tensor_count; t++)
        freed[usage.tensors[t].storage_end] += usage.tensors[t].storage_bytes;
    for (int s = 0; s <= program->step_count; s++) {
        sp_instruction_usage *step = &usage.steps[s];
        step->live_bytes = live;
        step->peak_bytes = sp_saturating_add(step->peak_bytes, live);
        if (step->peak_bytes > usage.peak_bytes) {
            usage.peak_bytes = step->peak_bytes;
            usage.peak_step = s;
        }
        usage.seconds += step->seconds;
        live += step->made_bytes - freed[s];
    }
    return usage;
}

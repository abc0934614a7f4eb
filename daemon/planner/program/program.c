#include "daemon/planner/program/program.h"

#include "base/checked.h"
#include "daemon/planner/ops/routed.h"

int64_t sp_local_elements(const sp_local_tensor *tensor)
{
    int64_t elements = 1;
    for (int d = 0; d < tensor->rank; d++)
        elements = sp_saturating_mul(elements, tensor->size[d]);
    return elements;
}

int64_t sp_tensor_bytes(const sp_local_tensor *tensor)
{
    return sp_saturating_mul(sp_local_elements(tensor), sp_dtype_bytes(tensor->dtype));
}

void sp_tensor_make_contiguous(sp_local_tensor *tensor)
{
    int64_t stride = 1;
    for (int d = tensor->rank - 1; d >= 0; d--) {
        tensor->stride[d] = stride;
        stride = sp_saturating_mul(stride, tensor->size[d]);
    }
}

bool sp_tensor_is_contiguous(const sp_local_tensor *tensor)
{
    int64_t stride = 1;
    for (int d = tensor->rank - 1; d >= 0; d--) {
        if (tensor->size[d] > 1 && tensor->stride[d] != stride)
            return false;
        stride = sp_saturating_mul(stride, tensor->size[d]);
    }
    return true;
}

void sp_loop_resize(sp_loop *loop, int64_t chunk_size)
{
    loop->chunk_size = chunk_size;
    for (int t = 0; t < loop->body.tensor_count; t++) {
        const sp_dim_cut cut = loop->cuts[t];
        if (cut.dim >= 0)
            loop->body.tensors[t].size[cut.dim] = cut.outer * chunk_size * cut.inner;
    }
    for (int s = 0; s < loop->body.step_count; s++) {
        const sp_instruction *step = &loop->body.steps[s];
        step->factor_sizes[step->piece.factor] = step->piece.outer * chunk_size * step->piece.inner;
    }
}

static int64_t routed_scratch_bytes(const sp_instruction *step, int life)
{
    const sp_routing *routing = step->rule->routing;
    const sp_routed_shard shard = {.tokens = step->factor_sizes[routing->tokens],
                                   .experts = step->factor_sizes[routing->experts],
                                   .width =
                                       routing->width < 0 ? 0 : step->factor_sizes[routing->width],
                                   .ranks = 1 + step->routed_ranks,
                                   .rerun = step->expert_rerun};
    return sp_routed_scratch_bytes(step->rule, shard, life);
}

int64_t sp_step_scratch_bytes(const sp_instruction *step, int life)
{
    if (step->scratch_bytes)
        return step->scratch_bytes[life];
    int64_t total = step->rule->routing ? routed_scratch_bytes(step, life) : 0;
    for (int s = 0; s < step->rule->scratch_count; s++) {
        const sp_scratch *scratch = &step->rule->scratch[s];
        int64_t bytes = (int)scratch->life == life ? scratch->element_bytes : 0;
        for (int f = 0; f < step->rule->factor_count; f++)
            if (scratch->factors >> f & 1)
                bytes = sp_saturating_mul(bytes, step->factor_sizes[f]);
        total = sp_saturating_add(total, bytes);
    }
    return total;
}

bool sp_program_is_countable(const sp_program *program)
{
    int64_t total = 0;
    for (int t = 0; t < program->tensor_count; t++)
        total = sp_saturating_add(total, sp_tensor_bytes(&program->tensors[t]));
    return total <= INT64_C(1) << 58;
}

#include "daemon/planner/program/attention_scratch.h"

#include "base/checked.h"

bool sp_needs_explicit_mask(const sp_instruction *step)
{
    const sp_rewrite *rewrites = step->rule->rewrites;
    for (int r = 0; r < step->rule->rewrite_count; r++)
        if (rewrites[r].kind == SP_REWRITE_CAUSAL_OFFSET && rewrites[r].factors & step->shifted)
            return true;
    return false;
}

/* Queries by keys, as booleans and again in the queries' dtype. */
static int64_t explicit_mask_bytes(const sp_program *program, const sp_instruction *step)
{
    const sp_local_tensor *query = &program->tensors[step->operands[0]];
    const sp_local_tensor *key = &program->tensors[step->operands[1]];
    return sp_saturating_mul(
        sp_saturating_mul(query->size[query->rank - 2], key->size[key->rank - 2]),
        1 + sp_dtype_bytes(query->dtype));
}

/* One thread's tile of scores and results, and a mask whose rows are not dense. */
static int64_t fused_attention_bytes(const sp_program *program, const sp_instruction *step)
{
    const sp_local_tensor *query = &program->tensors[step->operands[0]];
    const sp_local_tensor *key = &program->tensors[step->operands[1]];
    const int64_t length = query->size[2];
    const int64_t rows = sp_min(length, length >= 768 ? 256 : length >= 192 ? 64 : 32);
    const int64_t columns = sp_min(key->size[2], 512) + query->size[3] + 2;
    const int64_t tile = sp_saturating_mul(rows * sp_max(4, sp_dtype_bytes(query->dtype)), columns);
    const sp_local_tensor *mask = &program->tensors[step->operands[step->operand_count - 1]];
    const bool copied =
        step->operand_count == 4 && mask->rank > 0 && mask->stride[mask->rank - 1] > 1;
    return sp_saturating_add(tile, copied ? sp_tensor_bytes(mask) : 0);
}

int64_t sp_attention_workspace_bytes(const sp_program *program, const sp_instruction *step)
{
    const bool is_fused = step->rule->kernel == SP_KERNEL_FUSED_ATTENTION;
    return sp_saturating_add(is_fused ? fused_attention_bytes(program, step) : 0,
                             sp_needs_explicit_mask(step) ? explicit_mask_bytes(program, step) : 0);
}

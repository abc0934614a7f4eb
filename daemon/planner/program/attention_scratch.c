#include "daemon/planner/program/attention_scratch.h"

#include "base/checked.h"

static const sp_band *band_of_slice(const sp_instruction *step)
{
    /* A strategy with scratch of its own has counted all this. */
    const sp_band *band = step->scratch_bytes ? NULL : step->rule->band;
    return band && step->shifted >> band->queries & 1 ? band : NULL;
}

bool sp_needs_explicit_mask(const sp_instruction *step)
{
    const sp_band *band = band_of_slice(step);
    return band && band->slices_need_mask;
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

static int64_t slice_bytes(const sp_program *program, const sp_instruction *step)
{
    const sp_band *band = band_of_slice(step);
    if (!band)
        return 0;
    /* The second result, and three numbers for each of its rows. */
    const sp_local_tensor *result = &program->tensors[step->outputs[0]];
    const int64_t rows = sp_local_elements(result) / sp_max(1, result->size[result->rank - 1]);
    const int64_t merged =
        sp_saturating_add(sp_tensor_bytes(result),
                          sp_saturating_mul(rows, 3 * sp_max(4, sp_dtype_bytes(result->dtype))));
    return sp_max(band->slices_need_mask ? explicit_mask_bytes(program, step) : 0,
                  band->slices_are_merged ? merged : 0);
}

int64_t sp_attention_workspace_bytes(const sp_program *program, const sp_instruction *step)
{
    const bool is_fused = step->rule->kernel == SP_KERNEL_FUSED_ATTENTION;
    return sp_saturating_add(is_fused ? fused_attention_bytes(program, step) : 0,
                             slice_bytes(program, step));
}

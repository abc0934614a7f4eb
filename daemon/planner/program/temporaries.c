#include "daemon/planner/program/temporaries.h"

#include "base/checked.h"
#include "daemon/planner/program/strides.h"

/* oneDNN reads an image with no more channels than this where it lies. */
enum { PLAIN_CHANNELS = 3 };

static bool has_rewrite(const sp_rule *rule, sp_rewrite_kind kind, sp_factor_set factors)
{
    for (int r = 0; r < rule->rewrite_count; r++)
        if (rule->rewrites[r].kind == kind && rule->rewrites[r].factors & factors)
            return true;
    return false;
}

bool sp_needs_explicit_mask(const sp_instruction *step)
{
    return has_rewrite(step->rule, SP_REWRITE_CAUSAL_OFFSET, step->shifted);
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

static int64_t kernel_scratch_bytes(const sp_instruction *step)
{
    int64_t total = 0;
    for (int s = 0; s < step->rule->scratch_count; s++) {
        const sp_scratch *scratch = &step->rule->scratch[s];
        int64_t bytes = scratch->life == SP_SCRATCH_BACKWARD ? 0 : scratch->element_bytes;
        for (int f = 0; f < step->rule->factor_count; f++)
            if (scratch->factors >> f & 1)
                bytes = sp_saturating_mul(bytes, step->factor_sizes[f]);
        total = sp_saturating_add(total, bytes);
    }
    return total;
}

static int64_t bytes_as(const sp_local_tensor *tensor, sp_dtype dtype)
{
    return sp_saturating_mul(sp_local_elements(tensor), sp_dtype_bytes(dtype));
}

/* Operands are promoted to the result's dtype first. Booleans are taken for masks, which are not.
 */
static int64_t pointwise_bytes(const sp_program *program, const sp_instruction *step)
{
    const sp_local_tensor *result = &program->tensors[step->outputs[0]];
    /* Dropout's mask, as booleans and promoted. */
    if (has_rewrite(step->rule, SP_REWRITE_RANDOM, ~(sp_factor_set)0) &&
        !step->rule->operands[0].no_gradient)
        return sp_tensor_bytes(result) + sp_local_elements(result);
    int64_t bytes = 0;
    int read = 0;
    for (int o = 0; o < step->operand_count; o++) {
        const sp_local_tensor *operand = &program->tensors[step->operands[o]];
        if (step->rule->operands[o].meta_only)
            continue;
        read++;
        if (operand->dtype != result->dtype && operand->dtype != SP_BOOL)
            bytes = sp_saturating_add(bytes, bytes_as(operand, result->dtype));
    }
    return read > 1 && result->dtype != SP_BOOL ? bytes : 0;
}

/* The operand is cast first, if the sum is kept in another dtype. */
static int64_t reduction_bytes(const sp_program *program, const sp_instruction *step)
{
    const sp_local_tensor *operand = &program->tensors[step->operands[0]];
    sp_dtype dtype = program->tensors[step->outputs[0]].dtype;
    if (has_rewrite(step->rule, SP_REWRITE_MEAN, ~(sp_factor_set)0) && sp_dtype_bytes(dtype) < 4)
        dtype = SP_FLOAT32;
    return dtype == operand->dtype || dtype == SP_BOOL ? 0 : bytes_as(operand, dtype);
}

/* The weight and the image are copied to a blocked layout, and then the result from it. */
static int64_t convolution_bytes(const sp_program *program, const sp_instruction *step)
{
    const sp_local_tensor *image = &program->tensors[step->operands[0]];
    const bool reordered = image->rank > 1 && image->size[1] > PLAIN_CHANNELS;
    const int64_t operands =
        sp_saturating_add(sp_tensor_bytes(&program->tensors[step->operands[1]]),
                          reordered ? sp_tensor_bytes(image) : 0);
    return sp_max(operands, sp_tensor_bytes(&program->tensors[step->outputs[0]]));
}

/* One thread's tile of scores and results, and a mask whose rows are not dense. */
static int64_t fused_attention_bytes(const sp_program *program, const sp_instruction *step)
{
    const sp_local_tensor *query = &program->tensors[step->operands[0]];
    const sp_local_tensor *key = &program->tensors[step->operands[1]];
    if (query->rank != 4 || key->rank != 4)
        return 0;
    const int64_t length = query->size[2];
    const int64_t rows = sp_min(length, length >= 768 ? 256 : length >= 192 ? 64 : 32);
    const int64_t columns = sp_min(key->size[2], 512) + query->size[3] + 2;
    const int64_t tile = sp_saturating_mul(rows * sp_max(4, sp_dtype_bytes(query->dtype)), columns);
    const sp_local_tensor *mask = &program->tensors[step->operands[step->operand_count - 1]];
    const bool copied =
        step->operand_count == 4 && mask->rank > 0 && mask->stride[mask->rank - 1] > 1;
    return sp_saturating_add(tile, copied ? sp_tensor_bytes(mask) : 0);
}

/* The kind of kernel is told by the kinds of its factors. */
static int64_t conversion_bytes(const sp_program *program, const sp_instruction *step)
{
    const sp_rule *rule = step->rule;
    if (rule->alias != SP_ALIAS_NONE || step->operand_count == 0 || step->output_count == 0)
        return 0;
    bool reduces = false, needs_whole = false;
    for (int f = 0; f < rule->factor_count; f++) {
        reduces |= rule->factors[f].kind == SP_FACTOR_REDUCE;
        needs_whole |=
            rule->factors[f].kind == SP_FACTOR_WHOLE || rule->factors[f].kind == SP_FACTOR_SYNC;
    }
    if (rule->flops > 0 && needs_whole && step->operand_count > 1)
        return reduces ? convolution_bytes(program, step) : fused_attention_bytes(program, step);
    if (rule->flops > 0 || needs_whole)
        return 0;
    if (reduces)
        return step->operand_count == 1 ? reduction_bytes(program, step) : 0;
    return pointwise_bytes(program, step);
}

int64_t sp_temporary_bytes(const sp_program *program, const sp_instruction *step)
{
    const int64_t parts[] = {kernel_scratch_bytes(step), sp_operand_copy_bytes(program, step),
                             conversion_bytes(program, step),
                             sp_needs_explicit_mask(step) ? explicit_mask_bytes(program, step) : 0};
    int64_t total = 0;
    for (int i = 0; i < SP_COUNT_OF(parts); i++)
        total = sp_saturating_add(total, parts[i]);
    return total;
}

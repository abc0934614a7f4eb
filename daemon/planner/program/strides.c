#include "daemon/planner/program/strides.h"

#include "base/checked.h"

#include <string.h>

/* Where each of a rule's factors lies in one tensor's memory. */
typedef struct factor_strides {
    sp_factor_set present;
    int64_t stride[SP_MAX_FACTORS];
} factor_strides;

static void locate_factors(const sp_instruction *step, const sp_rule_tensor *bound,
                           const sp_local_tensor *tensor, factor_strides *located)
{
    located->present = 0;
    for (int d = 0; d < bound->rank; d++) {
        int64_t stride = tensor->stride[d];
        for (int i = bound->dim[d].count - 1; i >= 0; i--) {
            const int factor = bound->dim[d].factor[i];
            located->present |= (sp_factor_set)1 << factor;
            located->stride[factor] = stride;
            stride = sp_saturating_mul(stride, step->factor_sizes[factor]);
        }
    }
}

/* Factors that are joined into one dimension, from the minor one outwards. */
typedef struct joined {
    int count;
    bool broken; /* they do not lie one inside the other */
    int64_t stride, next_stride;
} joined;

static void join(joined *group, int64_t stride, int64_t size)
{
    if (group->count++ == 0)
        group->stride = stride;
    else if (stride != group->next_stride)
        group->broken = true;
    group->next_stride = sp_saturating_mul(stride, size);
}

static bool view_by_factors(const sp_instruction *step, const factor_strides *source,
                            const sp_rule_tensor *bound, sp_local_tensor *view)
{
    sp_factor_set used = 0;
    bool possible = true;
    for (int d = 0; d < view->rank; d++) {
        const sp_dim_factors *dim = &bound->dim[d];
        joined group = {0};
        for (int i = dim->count - 1; i >= 0 && view->size[d] > 1; i--) {
            const int factor = dim->factor[i];
            const sp_factor_set bit = (sp_factor_set)1 << factor;
            if (dim->count == 1 || step->factor_sizes[factor] > 1)
                join(&group, source->present & bit ? source->stride[factor] : 0,
                     step->factor_sizes[factor]);
            /* A factor in two dimensions stands for a reshape that no finer factors describe. */
            possible &= !(used & bit);
            used |= bit;
        }
        possible &= !group.broken;
        view->stride[d] = group.stride;
    }
    return possible;
}

bool sp_strides_of_views(sp_program *program, const sp_instruction *step)
{
    const sp_rule *rule = step->rule;
    if (!rule || rule->alias == SP_ALIAS_NONE || step->operand_count == 0)
        return false;
    const sp_local_tensor *operand = &program->tensors[step->operands[0]];
    const bool contiguous = sp_tensor_is_contiguous(operand);
    if (rule->result_order == SP_ORDER_CONTIGUOUS && !contiguous)
        return false;
    factor_strides source;
    locate_factors(step, &rule->operands[0], operand, &source);
    for (int o = 0; o < step->output_count; o++) {
        sp_local_tensor *view = &program->tensors[step->outputs[o]];
        const bool reshaped = rule->alias != SP_ALIAS_STRIDED &&
                              sp_local_elements(view) == sp_local_elements(operand) &&
                              (view->rank != operand->rank || rule->alias == SP_ALIAS_IF_DENSE);
        if (reshaped && contiguous)
            sp_tensor_make_contiguous(view);
        else if (!view_by_factors(step, &source, &rule->outputs[o], view) &&
                 rule->alias != SP_ALIAS_STRIDED) {
            if (!contiguous)
                return false;
            sp_tensor_make_contiguous(view);
        }
    }
    return true;
}

/* Dense strides, with the dimensions of higher `weight` outside. */
static void lay_out_by(sp_local_tensor *tensor, const int64_t *weight)
{
    int order[SP_MAX_RANK] = {0};
    for (int d = 0; d < tensor->rank; d++) {
        int at = d;
        for (; at > 0 && weight[order[at - 1]] < weight[d]; at--)
            order[at] = order[at - 1];
        order[at] = d;
    }
    int64_t stride = 1;
    for (int i = tensor->rank - 1; i >= 0; i--) {
        tensor->stride[order[i]] = stride;
        stride = sp_saturating_mul(stride, tensor->size[order[i]]);
    }
}

static bool has_same_shape(const sp_local_tensor *a, const sp_local_tensor *b)
{
    return a->rank == b->rank && !memcmp(a->size, b->size, (size_t)a->rank * sizeof *a->size);
}

/* The first operand that has the result's shape without being broadcast. */
static const sp_local_tensor *leading_operand(const sp_program *program, const sp_instruction *step,
                                              const sp_local_tensor *result)
{
    for (int o = 0; o < step->operand_count; o++) {
        const sp_local_tensor *operand = &program->tensors[step->operands[o]];
        bool full = has_same_shape(operand, result);
        for (int d = 0; full && d < operand->rank; d++)
            full = operand->size[d] == 1 || operand->stride[d] != 0;
        if (full)
            return operand;
    }
    return NULL;
}

static void lay_out_product(const sp_instruction *step, sp_local_tensor *result)
{
    const sp_product *matmul = &step->rule->product;
    const sp_factor_set left = sp_factors_of_tensor(&step->rule->operands[matmul->left]);
    int64_t weight[SP_MAX_RANK];
    for (int d = 0; d < result->rank; d++) {
        const sp_dim_factors *dim = &step->rule->outputs[0].dim[d];
        const sp_factor_set bit = dim->count ? (sp_factor_set)1 << dim->factor[0] : 0;
        weight[d] = (matmul->batch & bit) ? 2 : (left & bit) != 0;
    }
    lay_out_by(result, weight);
}

void sp_strides_of_results(sp_program *program, const sp_instruction *step)
{
    const sp_result_order order = step->rule ? step->rule->result_order : SP_ORDER_CONTIGUOUS;
    for (int o = 0; o < step->output_count; o++) {
        sp_local_tensor *result = &program->tensors[step->outputs[o]];
        const sp_local_tensor *leading =
            order == SP_ORDER_AS_OPERAND || order == SP_ORDER_HEADS_INSIDE
                ? leading_operand(program, step, result)
                : NULL;
        if (leading && !sp_tensor_is_contiguous(leading))
            lay_out_by(result, leading->stride);
        else if (order == SP_ORDER_BY_GROUPS)
            lay_out_product(step, result);
        else
            sp_tensor_make_contiguous(result);
    }
}

/* BLAS reads an operand in place if its batch, kept and contracted dimensions each join into one,
 * and one of the last two is dense. */
static bool blas_reads_in_place(const sp_instruction *step, int operand,
                                const sp_local_tensor *tensor)
{
    const sp_product *matmul = &step->rule->product;
    const sp_rule_tensor *bound = &step->rule->operands[operand];
    joined batch = {0}, kept = {0}, contracted = {0};
    for (int d = tensor->rank - 1; d >= 0; d--) {
        if (tensor->size[d] == 1 || bound->dim[d].count == 0)
            continue;
        const sp_factor_set bit = (sp_factor_set)1 << bound->dim[d].factor[0];
        join((matmul->batch & bit)        ? &batch
             : (matmul->contracted & bit) ? &contracted
                                          : &kept,
             tensor->stride[d], tensor->size[d]);
    }
    return !batch.broken && !kept.broken && !contracted.broken &&
           (!kept.count || !contracted.count || kept.stride == 1 || contracted.stride == 1);
}

/* Row-major, or with the channels innermost. */
static bool convolution_reads_in_place(const sp_local_tensor *tensor)
{
    if (sp_tensor_is_contiguous(tensor))
        return true;
    sp_local_tensor channels_last = *tensor;
    for (int d = 1; d < tensor->rank; d++) {
        const int from = d + 1 < tensor->rank ? d + 1 : 1;
        channels_last.size[d] = tensor->size[from];
        channels_last.stride[d] = tensor->stride[from];
    }
    return tensor->rank >= 4 && sp_tensor_is_contiguous(&channels_last);
}

static bool copies_operand(const sp_instruction *step, int operand, const sp_local_tensor *tensor)
{
    const sp_rule *rule = step->rule;
    switch (rule->kernel) {
    case SP_KERNEL_PRODUCT:
        return (operand == rule->product.left || operand == rule->product.right) &&
               !blas_reads_in_place(step, operand, tensor);
    case SP_KERNEL_CONVOLUTION:
        return !convolution_reads_in_place(tensor);
    case SP_KERNEL_ROWS:
        return operand == 0 && !sp_tensor_is_contiguous(tensor);
    default:
        return false;
    }
}

int64_t sp_operand_copy_bytes(const sp_program *program, const sp_instruction *step)
{
    int64_t bytes = 0;
    for (int o = 0; step->rule && o < step->operand_count; o++) {
        const sp_local_tensor *tensor = &program->tensors[step->operands[o]];
        if (copies_operand(step, o, tensor))
            bytes = sp_saturating_add(bytes, sp_tensor_bytes(tensor));
    }
    return bytes;
}

bool sp_strides_of_slice(const sp_local_tensor *whole, sp_dim_cut cut, sp_local_tensor *slice)
{
    memcpy(slice->stride, whole->stride, sizeof slice->stride);
    if (cut.dim < 0 || cut.outer == 1 || slice->size[cut.dim] == whole->size[cut.dim])
        return true;
    if (slice->size[cut.dim] == cut.outer) {
        slice->stride[cut.dim] *= whole->size[cut.dim] / cut.outer;
        return true;
    }
    sp_tensor_make_contiguous(slice);
    return false;
}

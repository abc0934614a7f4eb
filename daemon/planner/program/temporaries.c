#include "daemon/planner/program/temporaries.h"

#include "base/checked.h"
#include "daemon/planner/program/attention_scratch.h"
#include "daemon/planner/program/strides.h"

static int64_t sum_of(const int64_t *parts, int count)
{
    int64_t total = 0;
    for (int i = 0; i < count; i++)
        total = sp_saturating_add(total, parts[i]);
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
    if (step->rule->kernel == SP_KERNEL_MEAN && sp_dtype_bytes(dtype) < 4)
        dtype = SP_FLOAT32;
    return dtype == operand->dtype || dtype == SP_BOOL ? 0 : bytes_as(operand, dtype);
}

/* The mask, as booleans and promoted. */
static int64_t dropout_bytes(const sp_program *program, const sp_instruction *step)
{
    const sp_local_tensor *result = &program->tensors[step->outputs[0]];
    return sp_saturating_add(sp_tensor_bytes(result), sp_local_elements(result));
}

/* oneDNN keeps channels in blocks, but reads an image of very few where it lies. PyTorch does
 * without it for a single image of few elements. */
enum { CHANNEL_BLOCK = 16, PLAIN_CHANNELS = 3, SMALL_IMAGE = 20480, SMALL_WINDOW = 3 };

typedef struct convolution {
    sp_convolution form;
    const sp_local_tensor *image, *weight, *result;
    int channel; /* the dimension */
    int64_t batch, groups, window;
    int64_t column_bytes; /* one image's patches of one group, side by side as a matrix */
} convolution;

static int64_t elements_from(const sp_local_tensor *tensor, int first)
{
    int64_t elements = 1;
    for (int d = first; d < tensor->rank; d++)
        elements = sp_saturating_mul(elements, tensor->size[d]);
    return elements;
}

static convolution convolution_of(const sp_program *program, const sp_instruction *step)
{
    convolution c = {.form = step->rule->convolution,
                     .image = &program->tensors[step->operands[0]],
                     .weight = &program->tensors[step->operands[1]],
                     .result = &program->tensors[step->outputs[0]]};
    c.channel = c.image->rank - c.weight->rank + 1;
    c.batch = c.channel ? c.image->size[0] : 1;
    c.window = elements_from(c.weight, 2);
    const sp_local_tensor *patched = c.form.transposed ? c.result : c.image;
    const sp_local_tensor *other = c.form.transposed ? c.image : c.result;
    c.groups = sp_max(1, patched->size[c.channel] / sp_max(1, c.weight->size[1]));
    const int64_t positions = elements_from(other, c.channel + 1);
    if (c.window > 1 || c.form.transposed || positions != elements_from(patched, c.channel + 1))
        c.column_bytes = sp_saturating_mul(sp_saturating_mul(elements_from(c.weight, 1), positions),
                                           sp_dtype_bytes(c.image->dtype));
    return c;
}

static int64_t pad_to_blocks(int64_t bytes, int64_t channels)
{
    const int64_t padded = sp_saturating_mul(sp_ceil_div(channels, CHANNEL_BLOCK), CHANNEL_BLOCK);
    return channels ? sp_saturating_mul(bytes / channels, padded) : 0;
}

/* The image and the weight are copied to a blocked layout, and then the result from it. */
static int64_t blocked_bytes(const convolution *c)
{
    const int64_t inputs = c->image->size[c->channel], outputs = c->result->size[c->channel];
    const bool is_plain = inputs <= PLAIN_CHANNELS && c->groups == 1 && !c->form.transposed;
    const int64_t result = pad_to_blocks(sp_tensor_bytes(c->result), outputs);
    int64_t weight = pad_to_blocks(sp_tensor_bytes(c->weight), outputs);
    if (!is_plain && c->groups == 1)
        weight = pad_to_blocks(weight, inputs);
    const bool unfolds =
        (c->window == 1 && c->form.strided) || (c->groups > 1 && c->groups < inputs);
    const int64_t parts[] = {is_plain ? 0 : pad_to_blocks(sp_tensor_bytes(c->image), inputs),
                             weight, unfolds ? c->column_bytes : 0,
                             result - sp_tensor_bytes(c->result)};
    /* A strided transposed one is reordered once more. */
    const int64_t results = sp_saturating_mul(result, 1 + (c->form.transposed && c->form.strided));
    return sp_max(sum_of(parts, SP_COUNT_OF(parts)), results);
}

/* PyTorch's own kernel unfolds the whole batch. It runs group by group, and joins the results. */
static int64_t unfolded_bytes(const convolution *c)
{
    const int64_t columns = sp_saturating_mul(c->column_bytes, c->batch);
    if (c->groups == 1)
        return columns;
    return sp_max(sp_saturating_add(columns, sp_tensor_bytes(c->image) / c->groups),
                  sp_tensor_bytes(c->result));
}

static int64_t convolution_bytes(const sp_program *program, const sp_instruction *step)
{
    const convolution c = convolution_of(program, step);
    const int last = c.weight->rank - 1;
    const bool has_large_window =
        last > 2 && sp_min(c.weight->size[last], c.weight->size[last - 1]) > SMALL_WINDOW;
    /* PyTorch leaves a volume's width out of this count. */
    const int64_t elements =
        sp_local_elements(c.image) / (last == 4 ? sp_max(1, c.image->size[c.image->rank - 1]) : 1);
    const bool is_small =
        c.batch == 1 && c.groups == 1 && !has_large_window && elements <= SMALL_IMAGE;
    if (is_small || sp_dtype_bytes(c.image->dtype) > 4)
        return unfolded_bytes(&c);
    /* Only some processors have oneDNN's 16-bit kernels. */
    return sp_max(blocked_bytes(&c), c.image->dtype == SP_FLOAT32 ? 0 : unfolded_bytes(&c));
}

/* cuDNN's fast kernels have the channels innermost, and it reorders all that does not. PyTorch has
 * its own kernel for a window to each channel. */
static int64_t cudnn_bytes(const sp_program *program, const sp_instruction *step)
{
    const convolution c = convolution_of(program, step);
    if (c.groups > 1 && c.groups == c.image->size[c.channel])
        return 0;
    const int64_t parts[] = {sp_tensor_bytes(c.image), sp_tensor_bytes(c.weight),
                             sp_tensor_bytes(c.result)};
    return sum_of(parts, SP_COUNT_OF(parts));
}

/* CUDA's kernels convert elements as they read them, but for a reduction only to float32. */
static int64_t gpu_workspace_bytes(const sp_program *program, const sp_instruction *step)
{
    const sp_local_tensor *operand = &program->tensors[step->operands[0]];
    switch (step->rule->kernel) {
    case SP_KERNEL_SUM:
    case SP_KERNEL_MEAN: {
        const sp_dtype dtype = program->tensors[step->outputs[0]].dtype;
        const bool widens = dtype == SP_FLOAT32 &&
                            sp_dtype_class_of(operand->dtype) == SP_FLOATING &&
                            sp_dtype_bytes(operand->dtype) == 2;
        return widens || dtype == operand->dtype || dtype == SP_BOOL ? 0 : bytes_as(operand, dtype);
    }
    case SP_KERNEL_CONVOLUTION:
        return cudnn_bytes(program, step);
    default:
        return 0;
    }
}

static int64_t workspace_bytes(const sp_program *program, const sp_instruction *step)
{
    if (step->rule->alias != SP_ALIAS_NONE || step->operand_count == 0)
        return 0;
    if (step->on_gpu)
        return gpu_workspace_bytes(program, step);
    switch (step->rule->kernel) {
    case SP_KERNEL_POINTWISE:
        return pointwise_bytes(program, step);
    case SP_KERNEL_DROPOUT:
        return dropout_bytes(program, step);
    case SP_KERNEL_SUM:
    case SP_KERNEL_MEAN:
        return reduction_bytes(program, step);
    case SP_KERNEL_CONVOLUTION:
        return convolution_bytes(program, step);
    case SP_KERNEL_FUSED_ATTENTION:
    case SP_KERNEL_OTHER:
    case SP_KERNEL_ROWS:
    case SP_KERNEL_PRODUCT:
        break;
    }
    return 0;
}

static bool is_rewritten(const sp_instruction *step, sp_rewrite_kind kind)
{
    const sp_rewrite *rewrites = step->rule->rewrites;
    for (int r = 0; r < step->rule->rewrite_count; r++)
        if (rewrites[r].kind == kind && rewrites[r].factors & step->shifted)
            return true;
    return false;
}

static int64_t widened_bytes(const sp_local_tensor *tensor)
{
    return sp_max(sp_tensor_bytes(tensor), bytes_as(tensor, SP_FLOAT32));
}

/* In a kernel's place, the runtime runs several. It keeps statistics in float32. */
static int64_t rewrite_bytes(const sp_program *program, const sp_instruction *step)
{
    if (is_rewritten(step, SP_REWRITE_MASKED_LOOKUP))
        return sp_tensor_bytes(&program->tensors[step->outputs[0]]);
    if (!is_rewritten(step, SP_REWRITE_SYNC_STATISTICS) &&
        !is_rewritten(step, SP_REWRITE_SYNC_SOFTMAX))
        return 0;
    const sp_local_tensor *result = &program->tensors[step->outputs[0]];
    return widened_bytes(result) > sp_tensor_bytes(result) ? widened_bytes(result) : 0;
}

int64_t sp_temporary_bytes(const sp_program *program, const sp_instruction *step)
{
    const int64_t parts[] = {sp_step_scratch_bytes(step, SP_SCRATCH_FORWARD),
                             sp_step_scratch_bytes(step, SP_SCRATCH_SAVED),
                             sp_operand_copy_bytes(program, step),
                             workspace_bytes(program, step),
                             rewrite_bytes(program, step),
                             sp_attention_workspace_bytes(program, step)};
    return sum_of(parts, SP_COUNT_OF(parts));
}

/* A gradient that takes a product is made like the result, and then summed or cast to its operand.
 */
static int64_t pointwise_gradient_bytes(const sp_program *program, const sp_instruction *step,
                                        const bool *gets_gradient)
{
    const sp_local_tensor *result = &program->tensors[step->outputs[0]];
    bool saves = false;
    int64_t bytes = 0;
    for (int o = 0; o < step->operand_count; o++) {
        saves |= step->rule->operands[o].saved;
        if (gets_gradient[o] &&
            sp_tensor_bytes(&program->tensors[step->operands[o]]) < sp_tensor_bytes(result))
            bytes = sp_saturating_add(bytes, sp_tensor_bytes(result));
    }
    return saves ? bytes : 0;
}

/* CUDA sums many rows in blocks, and stages each block's sums: 8 bytes an element, until there is a
 * block for every slot of the multiprocessors. */
static int64_t bias_gradient_bytes(const sp_program *program, const sp_instruction *step,
                                   const bool *gets_gradient)
{
    const int64_t fewest_rows = 1024, most_staged = 132 << 20;
    const int64_t elements = sp_local_elements(&program->tensors[step->outputs[0]]);
    for (int o = 0; o < step->operand_count; o++) {
        const bool is_bias = o != step->rule->product.left && o != step->rule->product.right;
        if (is_bias && gets_gradient[o] &&
            sp_local_elements(&program->tensors[step->operands[o]]) <= elements / fewest_rows)
            return sp_min(sp_saturating_mul(elements, 8), most_staged);
    }
    return 0;
}

int64_t sp_backward_temporary_bytes(const sp_program *program, const sp_instruction *step,
                                    const bool *gets_gradient)
{
    int64_t bytes = 0;
    if (step->rule->kernel == SP_KERNEL_POINTWISE) {
        bytes = pointwise_gradient_bytes(program, step, gets_gradient);
    } else if (step->rule->kernel == SP_KERNEL_PRODUCT && step->on_gpu) {
        bytes = bias_gradient_bytes(program, step, gets_gradient);
    } else if (is_rewritten(step, SP_REWRITE_SYNC_STATISTICS)) {
        /* The normalised operand, which becomes its gradient, and a product with that. */
        const sp_local_tensor *operand = &program->tensors[step->operands[0]];
        bytes = sp_saturating_mul(2, widened_bytes(operand)) - sp_tensor_bytes(operand);
    }
    return sp_saturating_add(bytes, sp_step_scratch_bytes(step, SP_SCRATCH_BACKWARD));
}

/* A workspace for the caller's thread, and one for autograd's. They are left out for a model that
 * is smaller than they are, whose limit may be too. */
int64_t sp_blas_workspace_bytes(const sp_plan *plan)
{
    const int64_t workspace = 32 << 20, both = 2 * workspace;
    int64_t weights = 0;
    for (int v = 0; v < plan->graph->value_count && weights <= both; v++) {
        const sp_value *value = &plan->graph->values[v];
        int64_t bytes = value->kind == SP_VALUE_PARAMETER ? sp_dtype_bytes(value->stored_dtype) : 0;
        for (int d = 0; d < value->meta->shape.rank; d++)
            bytes = sp_saturating_mul(bytes, value->meta->shape.dim[d].value);
        weights = sp_saturating_add(weights, bytes);
    }
    if (!plan->settings->cluster.is_gpu || weights <= both)
        return 0;
    return plan->settings->inference ? workspace : both;
}

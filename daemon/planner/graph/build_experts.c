#include "daemon/planner/graph/build_experts.h"

#include "daemon/planner/graph/build_writes.h"
#include "daemon/planner/graph/elements.h"
#include "daemon/planner/ops/routed.h"

#include <string.h>

#define KERNEL_OP "aten._grouped_mm.default"
#define LOOP_OP "transformers.grouped_mm_fallback.default"

enum { ROWS, WEIGHTS, ENDS, OPERAND_COUNT };

static bool has_usual_arguments(const sp_argument *arguments, int count)
{
    static const char *const names[] = {"input", "weight", "offs"};
    bool usual = count == OPERAND_COUNT;
    for (int i = 0; usual && i < OPERAND_COUNT; i++) {
        const sp_argument *argument = &arguments[i];
        usual = argument->kind == SP_ARG_TENSOR && argument->operand == i &&
                (!argument->name || strcmp(argument->name, names[i]) == 0);
    }
    return usual;
}

bool sp_is_grouped_product(const sp_node *node)
{
    if (node->user_rule || node->operand_count != OPERAND_COUNT)
        return false;
    return strcmp(node->op_name, KERNEL_OP) == 0 ||
           (strcmp(node->op_name, LOOP_OP) == 0 &&
            has_usual_arguments(node->arguments, node->argument_count));
}

static bool is_aligned(sp_size size)
{
    return !size.expr && size.value > 0 && size.value % SP_GROUPED_ALIGNMENT == 0;
}

static bool suits_kernel(const sp_graph_builder *builder, const sp_draft_call *call)
{
    const sp_meta *rows = sp_build_meta_of(builder, call->operands[ROWS]);
    const sp_meta *weights = sp_build_meta_of(builder, call->operands[WEIGHTS]);
    const sp_meta *ends = sp_build_meta_of(builder, call->operands[ENDS]);
    return rows->dtype == SP_FLOAT32 && weights->dtype == SP_FLOAT32 && ends->dtype == SP_INT32 &&
           rows->shape.rank == 2 && weights->shape.rank == 3 && rows->shape.dim[0].value > 0 &&
           !sp_dims_from_data(builder->symbols, &rows->shape) &&
           weights->shape.dim[0].value <= SP_MOST_GROUPS && is_aligned(weights->shape.dim[1]) &&
           is_aligned(weights->shape.dim[2]);
}

/* The cast comes before a transpose, so that a parameter can travel in bfloat16. */
static int lower_weights(sp_graph_builder *builder, int weights)
{
    const sp_node *made = sp_made_by(builder, weights, " transpose ");
    if (!made || made->grad_enabled != builder->mode.grad_enabled)
        return sp_build_lower(builder, weights);
    const sp_node transpose = *made;
    const int lowered = sp_build_lower(builder, transpose.operands[0]);
    builder->values.items[weights].bypassed = true;
    return lowered < 0 ? -1
                       : sp_build_add(builder, transpose.op_name, "transposed", transpose.arguments,
                                      transpose.argument_count, &lowered);
}

static int add_product(sp_graph_builder *builder, const int *given)
{
    const int rows = sp_build_lower(builder, given[ROWS]);
    const int weights = rows < 0 ? -1 : lower_weights(builder, given[WEIGHTS]);
    if (weights < 0)
        return -1;
    const sp_argument arguments[] = {sp_tensor_argument(ROWS), sp_tensor_argument(WEIGHTS),
                                     sp_tensor_argument(ENDS)};
    return sp_build_add(builder, KERNEL_OP, "grouped_mm", arguments, OPERAND_COUNT,
                        (const int[]){rows, weights, given[ENDS]});
}

bool sp_build_fuse_experts(sp_graph_builder *builder, sp_draft_call *call)
{
    if (!builder->options.fuses_experts || builder->mode.autocast != SP_BFLOAT16 ||
        call->op->user_rule || strcmp(call->op->name, LOOP_OP) != 0 ||
        !has_usual_arguments(call->arguments, call->argument_count) || !suits_kernel(builder, call))
        return true;
    const int product = add_product(builder, call->operands);
    if (product < 0)
        return false;
    const sp_dtype dtype = builder->options.version < 2 ? SP_FLOAT32 : SP_BFLOAT16;
    const sp_argument cast[] = {sp_tensor_argument(0), {.kind = SP_ARG_DTYPE, .dtype = dtype}};
    call->op = sp_build_op(builder, "aten.to.dtype");
    call->argument_count = 2;
    call->arguments = sp_copy(builder->scratch, cast, 2, sizeof *cast);
    call->operand_count = 1;
    call->operands[0] = product;
    call->objects[0] = sp_build_new_tensor(builder, product, NULL);
    return true;
}

/* A graph as a program for one device. */
#include "daemon/planner/program/program.h"

#include "daemon/planner/graph/symbols.h"

static sp_local_tensor tensor_of_value(const sp_graph *graph, int value)
{
    const sp_meta *meta = graph->values[value].meta;
    sp_local_tensor tensor = {
        .origin = value, .dtype = meta->dtype, .rank = meta->shape.rank, .kind = SP_ACTIVATIONS};
    for (int d = 0; d < tensor.rank; d++)
        tensor.size[d] = meta->shape.dim[d].value;
    tensor.ragged = sp_dims_from_data(graph->symbols, &meta->shape);
    sp_tensor_make_contiguous(&tensor);
    return tensor;
}

/* Random draws and writes to running statistics give other results in another order, and an op
 * without a rule may do either. */
static bool has_side_effects(const sp_node *node)
{
    for (int r = 0; r < node->rule->rewrite_count; r++)
        if (node->rule->rewrites[r].kind == SP_REWRITE_RANDOM)
            return true;
    for (int o = 0; o < node->operand_count; o++)
        if (node->rule->operands[o].updated)
            return true;
    return !node->op;
}

static sp_instruction step_of_node(sp_arena *arena, const sp_program *program, const sp_node *node,
                                   int number)
{
    sp_instruction step = {.origin = number,
                           .signature = node->signature,
                           .operand_count = node->operand_count,
                           .output_count = node->output_count,
                           .operands = node->operands,
                           .outputs = node->outputs,
                           .rule = node->rule,
                           .factor_sizes = SP_NEW(arena, int64_t, node->rule->factor_count)};
    for (int f = 0; f < node->rule->factor_count; f++)
        step.factor_sizes[f] = node->rule->factors[f].size.value;
    step.barrier = step.ordered = has_side_effects(node);
    /* The size of such a result is known only once the op has seen all of its operand. */
    for (int o = 0; o < node->output_count; o++)
        step.barrier |= program->tensors[node->outputs[o]].ragged != 0;
    return step;
}

sp_program sp_program_of_graph(sp_arena *arena, const sp_graph *graph)
{
    sp_program program = {.tensor_count = graph->value_count,
                          .step_count = graph->node_count,
                          .tensors = SP_NEW(arena, sp_local_tensor, graph->value_count),
                          .steps = SP_NEW(arena, sp_instruction, graph->node_count)};
    for (int v = 0; v < graph->value_count; v++)
        program.tensors[v] = tensor_of_value(graph, v);
    for (int n = 0; n < graph->node_count; n++)
        program.steps[n] = step_of_node(arena, &program, &graph->nodes[n], n);
    for (int o = 0; o < graph->output_count; o++)
        if (graph->outputs[o] >= 0)
            program.tensors[graph->outputs[o]].result = true;
    for (int w = 0; w < graph->write_count; w++)
        program.tensors[graph->writes[w].source].result = true;
    return program;
}

#include "daemon/planner/graph/build_dense_experts.h"

#include "base/checked.h"
#include "daemon/planner/graph/build_routing.h"
#include "daemon/planner/graph/elements.h"

#include <math.h>

enum { MOST_SCORE_STEPS = 4 };

typedef struct dense_experts {
    sp_graph_builder *builder;
    sp_node first, activation, second;
    int activated_half; /* the other half multiplies it */
    int tokens, ids, best;
    /* From the scores back to the scatter: casts, and a sigmoid. */
    sp_node score_steps[MOST_SCORE_STEPS];
    int score_step_count;
} dense_experts;

static const sp_meta *meta_of(const dense_experts *d, int value)
{
    return sp_build_meta_of(d->builder, value);
}

static sp_size size_of(const dense_experts *d, int value, int dim)
{
    return meta_of(d, value)->shape.dim[dim];
}

static const sp_node *made_by(const dense_experts *d, int value, const char *stems, int operands)
{
    const sp_node *node = sp_made_by(d->builder, value, stems);
    return node && node->operand_count == operands &&
                   node->grad_enabled == d->builder->mode.grad_enabled
               ? node
               : NULL;
}

static const sp_value *value_of(const dense_experts *d, int value)
{
    return &d->builder->values.items[value].value;
}

/* The node with two results that made `value`, if it is that op along the last dimension. */
static const sp_node *pair_maker(const dense_experts *d, int value, const char *stem)
{
    const int producer = value_of(d, value)->producer, rank = meta_of(d, value)->shape.rank;
    const sp_node *node = producer < 0 ? NULL : &d->builder->nodes.items[producer];
    return node && node->op && !node->user_rule && node->output_count == 2 &&
                   sp_op_is_among(node->op_name, stem) &&
                   sp_named_dim(sp_node_argument(node, "dim"), rank) == rank - 1
               ? node
               : NULL;
}

static bool read_gate(dense_experts *d, int activated, int other)
{
    const sp_node *activation = made_by(d, activated, " silu gelu relu ", 1);
    const sp_node *halves = pair_maker(d, other, " chunk ");
    const int half = !value_of(d, other)->output;
    if (!activation || !halves || halves->outputs[half] != activation->operands[0] ||
        meta_of(d, other) != meta_of(d, activated))
        return false;
    const sp_node *first = made_by(d, halves->operands[0], " bmm ", 2);
    if (!first || meta_of(d, first->outputs[0])->requires_grad != meta_of(d, other)->requires_grad)
        return false;
    d->first = *first;
    d->activation = *activation;
    d->activated_half = half;
    return true;
}

static bool read_body(dense_experts *d, int summed)
{
    const sp_node *second = made_by(d, sp_before_reshapes(d->builder, summed), " bmm ", 2);
    const sp_node *gate = second ? made_by(d, second->operands[0], " mul ", 2) : NULL;
    if (!gate || meta_of(d, second->outputs[0]) != meta_of(d, summed))
        return false;
    d->second = *second;
    return (read_gate(d, gate->operands[0], gate->operands[1]) ||
            read_gate(d, gate->operands[1], gate->operands[0])) &&
           !sp_meta_is_symbolic(meta_of(d, d->first.operands[1])) &&
           !sp_meta_is_symbolic(meta_of(d, d->second.operands[1]));
}

static bool read_scores(dense_experts *d, int scores)
{
    int sigmoids = 0;
    const sp_node *node;
    while (d->score_step_count < MOST_SCORE_STEPS &&
           (node = made_by(d, scores, " sigmoid to _to_copy ", 1)) &&
           sp_dtype_class_of(meta_of(d, scores)->dtype) == SP_FLOATING) {
        sigmoids += !sp_node_is_cast(node);
        d->score_steps[d->score_step_count++] = *node;
        scores = node->operands[0];
    }
    const sp_node *scatter = made_by(d, scores, " scatter ", 3);
    const sp_node *full =
        scatter ? sp_made_by(d->builder, scatter->operands[0], " full full_like new_full ") : NULL;
    if (!full || sigmoids != 1 || sp_named_dim(sp_node_argument(scatter, "dim"), 2) != 1 ||
        sp_node_argument(scatter, "reduce")->kind != SP_ARG_NONE)
        return false;
    const sp_argument *fill = sp_node_argument(full, "fill_value");
    d->ids = scatter->operands[1];
    d->best = scatter->operands[2];
    /* topk's ids are in range. */
    const sp_node *topk = pair_maker(d, d->ids, " topk ");
    return fill->kind == SP_ARG_FLOAT && fill->real == -INFINITY && topk &&
           topk->outputs[0] == d->best && meta_of(d, topk->operands[0]) == meta_of(d, scores) &&
           sp_size_same(size_of(d, d->ids, 1), sp_constant(1));
}

static bool read_scaled_tokens(dense_experts *d, int repeated, int column)
{
    const int rows = d->first.operands[0];
    const sp_node *repeat = made_by(d, repeated, " repeat ", 1);
    const int by_expert = sp_before_reshapes(d->builder, column);
    const sp_node *transpose = made_by(d, by_expert, " transpose t permute ", 1);
    if (!repeat || !transpose)
        return false;
    d->tokens = repeat->operands[0];
    const int matrices[] = {d->tokens, repeated, column, by_expert};
    for (int i = 0; i < SP_COUNT_OF(matrices); i++)
        if (meta_of(d, matrices[i])->shape.rank != 2)
            return false;
    return sp_dim_before_permuting(transpose, 2, 0) == 1 &&
           sp_size_same(size_of(d, column, 1), sp_constant(1)) &&
           sp_size_same(size_of(d, repeated, 1), size_of(d, d->tokens, 1)) &&
           sp_size_same(size_of(d, by_expert, 0), size_of(d, rows, 0)) &&
           sp_size_same(size_of(d, by_expert, 1), size_of(d, rows, 1)) &&
           sp_size_same(size_of(d, d->tokens, 0), size_of(d, rows, 1)) &&
           sp_size_same(size_of(d, d->tokens, 1), size_of(d, rows, 2)) &&
           read_scores(d, transpose->operands[0]);
}

static bool read_rows(dense_experts *d)
{
    const sp_node *lowering = made_by(d, d->first.operands[0], " to ", 1);
    const int rows = lowering ? lowering->operands[0] : d->first.operands[0];
    const sp_node *scaling = made_by(d, sp_before_reshapes(d->builder, rows), " mul ", 2);
    return scaling &&
           meta_of(d, rows)->requires_grad == meta_of(d, d->first.operands[0])->requires_grad &&
           read_scaled_tokens(d, scaling->operands[0], scaling->operands[1]);
}

/* These pass a failure on: an operand of -1 gives -1. */

static int add_again(const dense_experts *d, const sp_node *node, int operand)
{
    return operand < 0 ? -1
                       : sp_build_add(d->builder, node->op_name, "chosen", node->arguments,
                                      node->argument_count, &operand);
}

static int add_binary(const dense_experts *d, const char *op, int left, int right)
{
    const sp_argument arguments[] = {sp_tensor_argument(0), sp_tensor_argument(1)};
    return left < 0 || right < 0
               ? -1
               : sp_build_add(d->builder, op, "scaled", arguments, 2, (const int[]){left, right});
}

static int add_with_integers(const dense_experts *d, const char *op, int operand, int first,
                             int second)
{
    const sp_argument arguments[] = {sp_tensor_argument(0), sp_size_argument(sp_constant(first)),
                                     sp_size_argument(sp_constant(second))};
    return operand < 0 ? -1 : sp_build_add(d->builder, op, "part", arguments, 3, &operand);
}

/* Notes the node that made `value` as the body's next step. Returns `value`. */
static int note_step(sp_expert_steps *s, int value, sp_expert_step step)
{
    if (value < 0)
        return -1;
    const sp_graph_builder *builder = s->builder;
    step.node = sp_copy(builder->scratch,
                        &builder->nodes.items[builder->values.items[value].value.producer], 1,
                        sizeof(sp_node));
    step.first_output = s->tensor_count;
    step.output_count = step.node->output_count;
    for (int i = 0; i < step.output_count; i++)
        s->tensors[s->tensor_count++] = (sp_row_tensor){step.node->outputs[i], s->step_count};
    s->steps[s->step_count++] = step;
    return value;
}

static sp_expert_step row_op(int first, int second)
{
    return (sp_expert_step){.kind = SP_STEP_ROW_OP,
                            .operand_count = second < 0 ? 1 : 2,
                            .rows = {first, second},
                            .parameters = {-1, -1}};
}

static int add_product(const dense_experts *d, sp_expert_steps *s, int rows, int matrices)
{
    const int parameter = s->body.parameter_count++;
    s->parameters[parameter] = matrices;
    s->body.parameters[parameter].is_per_expert = true;
    const int one = add_with_integers(d, "aten.select.int", matrices, 0, 0);
    return note_step(s, add_binary(d, "aten.mm.default", rows, one),
                     (sp_expert_step){.kind = SP_STEP_PRODUCT,
                                      .operand_count = 2,
                                      .rows = {s->tensor_count - 1, -1},
                                      .parameters = {-1, parameter}});
}

/* The body as the first expert would run it on all tokens. Nothing reads these nodes: they only
 * lend their metas and rules to the steps. */
static bool add_body(const dense_experts *d, sp_expert_steps *s)
{
    enum { BOTH_HALVES = 1, HALVES, ACTIVATED = HALVES + 2 };
    const int rows = sp_build_cast(d->builder, s->tokens, meta_of(d, d->first.operands[0])->dtype);
    s->tensors[s->tensor_count++] = (sp_row_tensor){rows, -1};
    const int both = add_product(d, s, rows, d->first.operands[1]);
    if (note_step(s, add_with_integers(d, "aten.chunk.default", both, 2, 1),
                  row_op(BOTH_HALVES, -1)) < 0)
        return false;
    const int gate = HALVES + d->activated_half, up = HALVES + !d->activated_half;
    const int activated =
        note_step(s, add_again(d, &d->activation, s->tensors[gate].value), row_op(gate, -1));
    const int hidden =
        note_step(s, add_binary(d, "aten.mul.Tensor", s->tensors[up].value, activated),
                  row_op(up, ACTIVATED));
    const int result = add_product(d, s, hidden, d->second.operands[1]);
    if (result < 0)
        return false;
    s->body.experts = size_of(d, d->first.operands[1], 0).value;
    s->body.result_columns = size_of(d, result, 1).value;
    s->body.result_dtype = meta_of(d, result)->dtype;
    s->body.result_has_gradient = meta_of(d, result)->requires_grad;
    return true;
}

bool sp_build_route_dense_experts(sp_graph_builder *builder, sp_draft_call *call)
{
    if (builder->options.version < 2 || call->op->user_rule || !sp_sums_over(builder, call, 0))
        return true;
    dense_experts d = {builder};
    if (!read_body(&d, call->operands[0]) || !read_rows(&d) ||
        size_of(&d, d.first.operands[0], 0).value < 1 || size_of(&d, d.tokens, 0).value < 1)
        return true;
    int score = d.best;
    for (int i = d.score_step_count - 1; i >= 0; i--)
        score = add_again(&d, &d.score_steps[i], score);
    sp_expert_steps *steps = SP_NEW(builder->scratch, sp_expert_steps, 1);
    steps->builder = builder;
    steps->sorted.choices = 1;
    steps->tokens = add_binary(&d, "aten.mul.Tensor", d.tokens, score);
    if (steps->tokens < 0 || !add_body(&d, steps))
        return false;
    const char *text = sp_expert_steps_text(builder->scratch, steps);
    if (!text)
        return true;
    const sp_argument self = sp_tensor_argument(0);
    const int ones = sp_build_add(builder, "aten.ones_like.default", "ones", &self, 1, &score);
    const int kept[] = {d.tokens, d.ids, d.best, d.first.operands[1], d.second.operands[1]};
    sp_build_bypass(builder, call->operands[0], kept, SP_COUNT_OF(kept));
    return ones >= 0 && sp_build_replace_sum(builder, call, steps, text, d.ids, ones);
}

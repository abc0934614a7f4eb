/* Follows the experts' inner dimension back from their last product. With a gate:
 *
 *     rows -> product -> [2 x width] -> chunk -> silu, mul -> [width] -> product -> + bias
 *
 * A shard of the width then gives a partial sum. */
#include "daemon/planner/graph/elements.h"
#include "daemon/planner/graph/expert_steps.h"

#include <string.h>

typedef struct role {
    enum { UNREAD, WHOLE, WIDE, PARTIAL } kind;
    int64_t outer, inner;
} role;

typedef struct follower {
    const sp_expert_steps *steps;
    role roles[SP_MOST_ROW_TENSORS];
    sp_body_parameter parameters[SP_MOST_BODY_PARAMETERS];
    int64_t width;
    bool ends_with_bias;
} follower;

static bool give(follower *f, int tensor, role wanted)
{
    role *known = &f->roles[tensor];
    if (known->kind == UNREAD)
        *known = wanted;
    return known->kind == wanted.kind && known->outer == wanted.outer &&
           known->inner == wanted.inner;
}

static void mark_parameter(follower *f, int parameter, int dim, role wide)
{
    f->parameters[parameter] = (sp_body_parameter){true, dim, wide.outer, wide.inner};
}

static bool is_last_bias(const follower *f, int tensor)
{
    const sp_expert_steps *s = f->steps;
    const sp_expert_step *step =
        tensor > 0 ? &s->steps[s->tensors[tensor].step] : NULL; /* 0 is the tokens */
    int readers = 0;
    for (const sp_expert_step *other = s->steps; other < s->steps + s->step_count; other++)
        for (int i = 0; i < other->operand_count; i++)
            readers += other->rows[i] == tensor;
    return step && readers == 1 && step->kind == SP_STEP_LOOKUP &&
           step->parameters[0] == s->body.parameter_count - 1 &&
           sp_dtype_class_of(sp_row_meta(s, tensor)->dtype) == SP_FLOATING;
}

static bool follow_partial(follower *f, const sp_expert_step *step)
{
    const role partial = {PARTIAL}, plain = {WIDE, 1, 1};
    if (step->kind == SP_STEP_CAST)
        return sp_dtype_class_of(sp_row_meta(f->steps, step->first_output)->dtype) == SP_FLOATING &&
               give(f, step->rows[0], partial);
    if (step->kind == SP_STEP_PRODUCT) {
        f->width = sp_row_meta(f->steps, step->rows[0])->shape.dim[1].value;
        mark_parameter(f, step->parameters[1], step->is_transposed ? 2 : 1, plain);
        return give(f, step->rows[0], plain);
    }
    if (step->kind != SP_STEP_ROW_OP || !sp_rule_adds_two_terms(step->node->rule) ||
        step->rows[0] < 0 || !is_last_bias(f, step->rows[1]))
        return false;
    f->ends_with_bias = true;
    return give(f, step->rows[0], partial) && give(f, step->rows[1], (role){WHOLE});
}

static int64_t integer_or(const sp_node *node, const char *name, int64_t otherwise)
{
    const sp_argument *argument = sp_node_argument(node, name);
    return argument->kind == SP_ARG_INT ? argument->integer.value : otherwise;
}

/* Equal chunks, or every nth column: a shard of the operand gives that shard of each part. */
static bool follow_parts(follower *f, const sp_expert_step *step, role wide)
{
    const sp_node *node = step->node;
    const int64_t all = sp_row_meta(f->steps, step->rows[0])->shape.dim[1].value;
    if (sp_op_is_among(node->op_name, " chunk "))
        return step->output_count > 0 && integer_or(node, "chunks", 0) == step->output_count &&
               all % step->output_count == 0 &&
               give(f, step->rows[0], (role){WIDE, wide.outer * step->output_count, wide.inner});
    const int64_t stride = integer_or(node, "step", 1), start = integer_or(node, "start", 0);
    return start >= 0 && start < stride && all % stride == 0 &&
           integer_or(node, "end", all) >= all &&
           give(f, step->rows[0], (role){WIDE, wide.outer, wide.inner * stride});
}

static bool follow_columns(follower *f, const sp_expert_step *step, role wide)
{
    const sp_rule *rule = step->node->rule;
    const sp_dim_factors *dim = &rule->outputs[0].dim[1];
    if (step->output_count != 1 || dim->count != 1 || rule->rewrite_count ||
        rule->factors[dim->factor[0]].kind != SP_FACTOR_PASS)
        return false;
    for (int i = 0; i < step->operand_count; i++) {
        const sp_rule_tensor *operand = &rule->operands[i];
        const bool has_columns = sp_factors_of_tensor(operand) >> dim->factor[0] & 1;
        if (has_columns && (step->rows[i] < 0 || operand->rank != 2 || operand->dim[1].count != 1))
            return false;
        if (step->rows[i] >= 0 && !give(f, step->rows[i], has_columns ? wide : (role){WHOLE}))
            return false;
    }
    return true;
}

static bool follow_wide(follower *f, const sp_expert_step *step, role wide)
{
    switch (step->kind) {
    case SP_STEP_PRODUCT:
        mark_parameter(f, step->parameters[1], step->is_transposed ? 1 : 2, wide);
        return give(f, step->rows[0], (role){WHOLE});
    case SP_STEP_LOOKUP:
        mark_parameter(f, step->parameters[0], 1, wide);
        return true;
    case SP_STEP_CAST:
        return give(f, step->rows[0], wide);
    default:
        if (step->rows[0] >= 0 && sp_op_is_among(step->node->op_name, " chunk slice ") &&
            sp_named_dim(sp_node_argument(step->node, "dim"), 2) == 1)
            return follow_parts(f, step, wide);
        return follow_columns(f, step, wide);
    }
}

static bool follow(follower *f, const sp_expert_step *step)
{
    role made = {UNREAD};
    for (int t = step->first_output; t < step->first_output + step->output_count; t++)
        made = made.kind == UNREAD ? f->roles[t] : made;
    bool follows = true;
    for (int t = step->first_output; t < step->first_output + step->output_count; t++)
        follows &= give(f, t, made);
    if (made.kind == PARTIAL)
        return follows && follow_partial(f, step);
    if (made.kind == WIDE)
        return follows && follow_wide(f, step, made);
    for (int i = 0; i < step->operand_count; i++)
        follows &= step->rows[i] < 0 || give(f, step->rows[i], (role){WHOLE});
    return follows;
}

void sp_find_expert_width(sp_expert_steps *steps)
{
    sp_expert_body *body = &steps->body;
    follower f = {steps, {{WHOLE}}};
    memcpy(f.parameters, body->parameters, sizeof f.parameters);
    f.roles[steps->tensor_count - 1].kind = PARTIAL;
    for (int i = steps->step_count - 1; i >= 0; i--)
        if (!follow(&f, &steps->steps[i]))
            return;
    body->width = f.width;
    body->ends_with_bias = f.ends_with_bias;
    memcpy(body->parameters, f.parameters, sizeof f.parameters);
    for (int t = 0; t < steps->tensor_count; t++) {
        steps->tensors[t].outer = f.roles[t].outer;
        steps->tensors[t].inner = f.roles[t].inner;
    }
}

#include "daemon/planner/graph/expert_steps.h"

#include "daemon/planner/graph/build_experts.h"
#include "daemon/planner/graph/elements.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

static const sp_meta *meta_of(const sp_expert_steps *s, int value)
{
    return sp_build_meta_of(s->builder, value);
}

static const sp_node *producer_of(const sp_expert_steps *s, int value)
{
    const int producer = s->builder->values.items[value].value.producer;
    return producer < 0 ? NULL : &s->builder->nodes.items[producer];
}

static bool is_integer(const sp_argument *argument, int64_t value)
{
    return argument->kind == SP_ARG_INT && sp_size_same(argument->integer, sp_constant(value));
}

/* The index of table[index], or -1. */
static int index_of_rows(const sp_expert_steps *s, int value)
{
    const sp_node *node = sp_made_by(s->builder, value, " index index_select ");
    if (!node || node->operand_count != 2)
        return -1;
    const bool takes_rows = sp_op_is_among(node->op_name, " index ")
                                ? sp_node_argument(node, "indices")->list.count == 1
                                : is_integer(sp_node_argument(node, "dim"), 0);
    return takes_rows ? node->operands[1] : -1;
}

static bool is_sorted_ids(const sp_expert_steps *s, int value)
{
    const sp_node *node = producer_of(s, value);
    if (node && node == producer_of(s, s->sorted.order))
        return value != s->sorted.order;
    return node && index_of_rows(s, value) == s->sorted.order &&
           node->operands[0] == s->sorted.flat_ids;
}

/* order // choices */
static bool is_token_of_row(const sp_expert_steps *s, int value)
{
    const sp_node *node = value < 0 ? NULL : sp_made_by(s->builder, value, " floor_divide div ");
    if (!node || node->operands[0] != s->sorted.order ||
        !is_integer(sp_node_argument(node, "other"), s->sorted.choices))
        return false;
    return !sp_op_is_among(node->op_name, " div ") ||
           sp_node_argument(node, "rounding_mode")->kind == SP_ARG_STRING;
}

/* Back through casts that hold every expert's number exactly. */
static int before_wide_casts(const sp_expert_steps *s, int value)
{
    const sp_node *node;
    while ((node = sp_maker_of(s->builder, value)) && sp_node_is_cast(node) &&
           sp_dtype_bytes(meta_of(s, value)->dtype) >= 4)
        value = node->operands[0];
    return value;
}

/* cumsum(histc(ids, experts, 0, experts - 1)) */
static bool is_group_ends(const sp_expert_steps *s, int value, int64_t experts)
{
    const sp_node *sums = sp_made_by(s->builder, before_wide_casts(s, value), " cumsum ");
    const sp_node *counts =
        sums ? sp_made_by(s->builder, before_wide_casts(s, sums->operands[0]), " histc ") : NULL;
    if (!counts || !is_integer(sp_node_argument(counts, "bins"), experts) ||
        !is_integer(sp_node_argument(counts, "min"), 0) ||
        !is_integer(sp_node_argument(counts, "max"), experts - 1))
        return false;
    const int ids = before_wide_casts(s, counts->operands[0]);
    return ids == s->sorted.flat_ids || is_sorted_ids(s, ids);
}

/* The earliest value with the same elements: before casts that change nothing, or go there and
 * back through a wider dtype. */
static int before_idle_casts(const sp_expert_steps *s, int value)
{
    const sp_meta *wanted = meta_of(s, value);
    const sp_node *node;
    for (int at = value; (node = sp_maker_of(s->builder, at)) && sp_node_is_cast(node);) {
        at = node->operands[0];
        const sp_meta *meta = meta_of(s, at);
        if (meta == wanted)
            value = at;
        else if (sp_dtype_class_of(meta->dtype) != SP_FLOATING ||
                 sp_dtype_class_of(wanted->dtype) != SP_FLOATING ||
                 sp_dtype_bytes(meta->dtype) <= sp_dtype_bytes(wanted->dtype))
            break;
    }
    return value;
}

/* As a mean of all rows does. A value with many makers since the sort is taken to. */
static bool follows_from_sort(const sp_expert_steps *s, int value, int *makers_left)
{
    const sp_node *node = producer_of(s, value), *sort = producer_of(s, s->sorted.order);
    if (!node || node < sort)
        return false;
    bool follows = node == sort || --*makers_left < 0;
    for (int i = 0; i < node->operand_count && !follows; i++)
        follows = follows_from_sort(s, node->operands[i], makers_left);
    return follows;
}

static int add_parameter(sp_expert_steps *s, int value, bool is_per_expert)
{
    sp_expert_body *body = &s->body;
    const sp_meta *meta = meta_of(s, value);
    if (body->parameter_count == SP_MOST_BODY_PARAMETERS || sp_meta_is_symbolic(meta) ||
        follows_from_sort(s, value, &(int){SP_MOST_BODY_STEPS}))
        return -1;
    if (is_per_expert) {
        const int64_t experts = meta->shape.rank ? meta->shape.dim[0].value : 0;
        if (experts < 1 || (body->experts && body->experts != experts))
            return -1;
        body->experts = experts;
    }
    s->parameters[body->parameter_count] = value;
    body->parameters[body->parameter_count].is_per_expert = is_per_expert;
    return body->parameter_count++;
}

static int row_tensor_of(sp_expert_steps *s, int value, int depth);

static bool add_operand(sp_expert_step *step, int rows, int parameter)
{
    step->rows[step->operand_count] = rows;
    step->parameters[step->operand_count++] = parameter;
    return rows >= 0 || parameter >= 0;
}

static bool read_product(sp_expert_steps *s, sp_expert_step *step, int depth)
{
    const sp_node *node = step->node;
    int matrices = node->operands[1];
    if (meta_of(s, node->operands[0])->shape.rank != 2 || meta_of(s, matrices)->shape.rank != 3)
        return false;
    const sp_node *view = sp_made_by(s->builder, matrices, " transpose permute ");
    step->is_transposed = view && view->grad_enabled == node->grad_enabled &&
                          sp_dim_before_permuting(view, 3, 1) == 2 &&
                          sp_dim_before_permuting(view, 3, 2) == 1;
    if (step->is_transposed)
        matrices = view->operands[0];
    return add_operand(step, row_tensor_of(s, node->operands[0], depth), -1) &&
           add_operand(step, -1, add_parameter(s, matrices, true)) &&
           is_group_ends(s, node->operands[2], s->body.experts);
}

static bool has_rows(const sp_rule_tensor *tensor, int factor)
{
    sp_factor_set others = 0;
    for (int d = 1; d < tensor->rank; d++)
        others |= sp_factors_of_dim(&tensor->dim[d]);
    return tensor->rank && tensor->dim[0].count == 1 && tensor->dim[0].factor[0] == factor &&
           !(others >> factor & 1);
}

/* By its rule, it runs as it is written on any number of rows, and on none. */
static bool read_row_op(sp_expert_steps *s, sp_expert_step *step, int depth)
{
    const sp_node *node = step->node;
    const sp_rule *rule = node->rule;
    if (!node->op || node->user_rule || strncmp(node->op_name, "aten.", strlen("aten.")) != 0 ||
        node->operand_count > SP_MOST_STEP_OPERANDS || !rule->outputs[0].rank ||
        !rule->outputs[0].dim[0].count || rule->flops > 0)
        return false;
    const int rows = rule->outputs[0].dim[0].factor[0];
    bool suits = rule->factors[rows].kind == SP_FACTOR_PASS && !rule->factors[rows].even_only &&
                 !rule->factors[rows].no_empty_shard;
    for (int r = 0; r < rule->rewrite_count; r++)
        suits &=
            rule->rewrites[r].kind != SP_REWRITE_RANDOM && !(rule->rewrites[r].factors >> rows & 1);
    for (int i = 0; i < node->output_count; i++)
        suits &= has_rows(&rule->outputs[i], rows);
    for (int i = 0; suits && i < node->operand_count; i++) {
        const sp_rule_tensor *operand = &rule->operands[i];
        if (operand->meta_only || operand->updated)
            return false;
        suits = sp_factors_of_tensor(operand) >> rows & 1
                    ? has_rows(operand, rows) &&
                          add_operand(step, row_tensor_of(s, node->operands[i], depth), -1)
                    : add_operand(step, -1, add_parameter(s, node->operands[i], false));
    }
    return suits;
}

static bool read_step(sp_expert_steps *s, int value, sp_expert_step *step, int depth)
{
    const sp_node *node = step->node;
    const int index = index_of_rows(s, value);
    if (index >= 0 && is_sorted_ids(s, index)) {
        step->kind = SP_STEP_LOOKUP;
        return add_operand(step, -1, add_parameter(s, node->operands[0], true));
    }
    if (sp_is_grouped_product(node)) {
        step->kind = SP_STEP_PRODUCT;
        return read_product(s, step, depth);
    }
    if (sp_maker_of(s->builder, value) && sp_node_is_cast(node)) {
        step->kind = SP_STEP_CAST;
        return add_operand(step, row_tensor_of(s, node->operands[0], depth), -1);
    }
    return read_row_op(s, step, depth);
}

static bool has_rows_of_fixed_size(const sp_expert_steps *s, int value)
{
    const sp_shape *shape = &meta_of(s, value)->shape;
    bool fixed =
        shape->rank && sp_size_same(shape->dim[0], meta_of(s, s->sorted.order)->shape.dim[0]);
    for (int d = 1; d < shape->rank; d++)
        fixed &= !shape->dim[d].expr && shape->dim[d].value > 0;
    return fixed;
}

/* Tokens are cast before they are gathered, and so travel in the dtype of their first product. */
static bool is_gathered_tokens(sp_expert_steps *s, int value)
{
    const sp_node *cast = sp_maker_of(s->builder, value);
    const int gathered =
        cast && sp_node_is_cast(cast) ? before_idle_casts(s, cast->operands[0]) : value;
    if (s->tensors[0].value >= 0 || !is_token_of_row(s, index_of_rows(s, gathered)) ||
        meta_of(s, value)->shape.rank != 2 ||
        sp_dtype_class_of(meta_of(s, value)->dtype) != SP_FLOATING)
        return false;
    s->tokens = producer_of(s, gathered)->operands[0];
    s->tensors[0].value = value;
    return meta_of(s, s->tokens)->requires_grad == meta_of(s, value)->requires_grad ||
           !s->builder->mode.grad_enabled;
}

/* Adds the steps that make it. Its number, or -1. */
static int row_tensor_of(sp_expert_steps *s, int value, int depth)
{
    value = before_idle_casts(s, value);
    for (int t = 0; t < s->tensor_count; t++)
        if (s->tensors[t].value == value)
            return t;
    sp_expert_step step = {.node = producer_of(s, value)};
    if (!step.node || step.node->grad_enabled != s->builder->mode.grad_enabled ||
        depth > SP_MOST_BODY_STEPS || !has_rows_of_fixed_size(s, value))
        return -1;
    if (is_gathered_tokens(s, value))
        return 0;
    if (!read_step(s, value, &step, depth + 1) || s->step_count == SP_MOST_BODY_STEPS ||
        step.node->output_count > SP_MOST_ROW_TENSORS - s->tensor_count)
        return -1;
    step.first_output = s->tensor_count;
    step.output_count = step.node->output_count;
    for (int i = 0; i < step.output_count; i++)
        s->tensors[s->tensor_count++] = (sp_row_tensor){step.node->outputs[i], s->step_count};
    s->steps[s->step_count++] = step;
    return step.first_output + s->builder->values.items[value].value.output;
}

bool sp_read_expert_steps(const sp_graph_builder *builder, sp_sorted_rows sorted, int result,
                          sp_expert_steps *s)
{
    *s = (sp_expert_steps){builder, sorted, .tensor_count = 1, .tensors = {{-1, -1}}};
    const int last = row_tensor_of(s, result, 0);
    bool has_product = false;
    for (int i = 0; i < s->step_count; i++)
        has_product |= s->steps[i].kind == SP_STEP_PRODUCT;
    const sp_meta *meta = meta_of(s, result);
    if (last != s->tensor_count - 1 || !has_product || s->tensors[0].value < 0 ||
        meta->shape.rank != 2 || sp_dtype_class_of(meta->dtype) != SP_FLOATING)
        return false;
    s->body.result_columns = meta->shape.dim[1].value;
    s->body.result_dtype = meta->dtype;
    s->body.result_has_gradient = meta->requires_grad;
    return true;
}

/* The text is JSON, as Python reads it. */

static void spell_real(sp_text *text, double real)
{
    if (isfinite(real))
        sp_text_printf(text, "%.16e", real);
    else
        sp_text_puts(text, isnan(real) ? "NaN" : real > 0 ? "Infinity" : "-Infinity");
}

static void spell_operand(sp_text *text, const sp_expert_step *step, int operand)
{
    if (step->rows[operand] >= 0)
        sp_text_printf(text, "{\"rows\":%d}", step->rows[operand]);
    else
        sp_text_printf(text, "{\"parameter\":%d}", step->parameters[operand]);
}

static bool spell_argument(sp_text *text, const sp_expert_step *step, const sp_argument *argument)
{
    static const char letters[] = "abcdefghijklmnopqrstuvwxyz_";
    bool spelt = true;
    switch (argument->kind) {
    case SP_ARG_NONE:
        sp_text_puts(text, "null");
        return true;
    case SP_ARG_BOOL:
        sp_text_puts(text, argument->flag ? "true" : "false");
        return true;
    case SP_ARG_INT:
        sp_text_printf(text, "%" PRId64, argument->integer.value);
        return !argument->integer.expr;
    case SP_ARG_FLOAT:
        spell_real(text, argument->real);
        return true;
    case SP_ARG_STRING:
    case SP_ARG_MEMORY_FORMAT:
        sp_text_printf(text, argument->kind == SP_ARG_STRING ? "\"%s\"" : "{\"torch\":\"%s\"}",
                       argument->text);
        return !argument->text[strspn(argument->text, letters)];
    case SP_ARG_DTYPE:
        sp_text_printf(text, "{\"torch\":\"%s\"}", sp_dtype_name(argument->dtype));
        return true;
    case SP_ARG_TENSOR:
        spell_operand(text, step, argument->operand);
        return true;
    case SP_ARG_LIST:
        sp_text_puts(text, "[");
        for (int i = 0; i < argument->list.count; i++) {
            sp_text_puts(text, i ? "," : "");
            spelt &= spell_argument(text, step, &argument->list.items[i]);
        }
        sp_text_puts(text, "]");
        return spelt;
    default:
        return false;
    }
}

static bool spell_step(sp_text *text, const sp_expert_steps *s, const sp_expert_step *step)
{
    const sp_node *node = step->node;
    bool spelt = true;
    switch (step->kind) {
    case SP_STEP_PRODUCT:
        sp_text_printf(text, "\"product\",{\"rows\":{\"rows\":%d},\"matrices\":{\"parameter\":%d},",
                       step->rows[0], step->parameters[1]);
        sp_text_printf(text, "\"is_transposed\":%s", step->is_transposed ? "true" : "false");
        break;
    case SP_STEP_LOOKUP:
        sp_text_printf(text, "\"lookup\",{\"table\":{\"parameter\":%d}", step->parameters[0]);
        break;
    case SP_STEP_CAST:
        sp_text_printf(text,
                       "\"aten.to.dtype\",{\"self\":{\"rows\":%d},\"dtype\":{\"torch\":\"%s\"}",
                       step->rows[0], sp_dtype_name(sp_row_meta(s, step->first_output)->dtype));
        break;
    case SP_STEP_ROW_OP:
        sp_text_printf(text, "\"%s\",{", node->op_name);
        for (int i = 0; i < node->argument_count; i++) {
            sp_text_printf(text, "%s\"%s\":", i ? "," : "", node->arguments[i].name);
            spelt &= spell_argument(text, step, &node->arguments[i]);
        }
        break;
    }
    return spelt;
}

const char *sp_expert_steps_text(sp_arena *arena, const sp_expert_steps *steps)
{
    sp_text text = {arena};
    for (int i = 0; i < steps->step_count; i++) {
        sp_text_puts(&text, i ? ",[" : "[[");
        if (!spell_step(&text, steps, &steps->steps[i]))
            return NULL;
        sp_text_printf(&text, "},%d]", steps->steps[i].output_count);
    }
    sp_text_puts(&text, "]");
    return sp_text_string(&text);
}

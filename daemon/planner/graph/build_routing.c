#include "daemon/planner/graph/build_routing.h"

#include "base/checked.h"
#include "daemon/planner/graph/build_writes.h"
#include "daemon/planner/graph/elements.h"

#include <string.h>

#define RESHAPES " view reshape _unsafe_view flatten unflatten unsqueeze "

/* Routers are trained to balance their load, and leave the busiest rank somewhat over the mean. */
static const double USUAL_IMBALANCE = 1.1;

/* Values of the draft, but for `choices`. */
typedef struct region {
    sp_sorted_rows sorted;
    int result, weights;
    sp_size tokens;
} region;

static const sp_shape *shape_of(const sp_graph_builder *builder, int value)
{
    return &sp_build_meta_of(builder, value)->shape;
}

int sp_before_reshapes(const sp_graph_builder *builder, int value)
{
    const sp_meta *meta = sp_build_meta_of(builder, value);
    for (const sp_node *node; (node = sp_made_by(builder, value, RESHAPES));) {
        const sp_meta *earlier = sp_build_meta_of(builder, node->operands[0]);
        if (earlier->dtype != meta->dtype || earlier->requires_grad != meta->requires_grad)
            break;
        value = node->operands[0];
    }
    return value;
}

/* What `value` is the sorting permutation of, or -1. */
static int sorted_by(const sp_graph_builder *builder, int value)
{
    const sp_value *made = &builder->values.items[value].value;
    const sp_node *node = made->producer < 0 ? NULL : &builder->nodes.items[made->producer];
    if (!node || !node->op || node->user_rule || !sp_op_is_among(node->op_name, " sort argsort ") ||
        made->output != node->output_count - 1 || made->meta->shape.rank != 1 ||
        sp_node_argument(node, "descending")->flag ||
        sp_dtype_class_of(sp_build_meta_of(builder, node->operands[0])->dtype) != SP_INTEGRAL)
        return -1;
    return node->operands[0];
}

/* empty.index_copy(0, order, rows), the same as index_put, or rows[argsort(order)] */
static bool read_unsorting(const sp_graph_builder *builder, int value, region *found)
{
    const sp_node *node = sp_made_by(builder, value, " index_copy index_put index ");
    if (!node || shape_of(builder, value)->rank != 2)
        return false;
    const sp_argument *indices = sp_node_argument(node, "indices");
    const bool takes_rows = indices->kind == SP_ARG_LIST
                                ? indices->list.count == 1
                                : sp_named_dim(sp_node_argument(node, "dim"), 2) == 0;
    if (!takes_rows || node->operand_count < 2 || sp_node_argument(node, "accumulate")->flag)
        return false;
    const bool scatters = node->operand_count == 3;
    found->result = node->operands[scatters ? 2 : 0];
    found->sorted.order = scatters ? node->operands[1] : sorted_by(builder, node->operands[1]);
    return found->sorted.order >= 0 &&
           (found->sorted.flat_ids = sorted_by(builder, found->sorted.order)) >= 0 &&
           sp_build_meta_of(builder, found->result) == sp_build_meta_of(builder, value);
}

static bool read_weighted_rows(const sp_graph_builder *builder, int rows, int weights,
                               region *found)
{
    const sp_shape *all = shape_of(builder, rows), *each = shape_of(builder, weights);
    if (all->rank != 3 || each->rank != 3 || all->dim[1].expr || all->dim[0].value < 1 ||
        all->dim[1].value < 1 || !sp_size_same(all->dim[0], each->dim[0]) ||
        !sp_size_same(all->dim[1], each->dim[1]) || !sp_size_same(each->dim[2], sp_constant(1)) ||
        !read_unsorting(builder, sp_before_reshapes(builder, rows), found))
        return false;
    found->tokens = all->dim[0];
    found->sorted.choices = all->dim[1].value;
    found->weights = sp_before_reshapes(builder, weights);
    const sp_dtype dtype = sp_build_meta_of(builder, weights)->dtype;
    return sp_size_same(shape_of(builder, found->result)->dim[1], all->dim[2]) &&
           sp_dtype_class_of(dtype) == SP_FLOATING &&
           sp_dtype_bytes(dtype) <=
               sp_max(4, sp_dtype_bytes(sp_build_meta_of(builder, rows)->dtype));
}

bool sp_sums_over(sp_graph_builder *builder, const sp_draft_call *call, int dim)
{
    if (call->operand_count != 1 || strcmp(call->op->name, "aten.sum.dim_IntList") != 0)
        return false;
    const sp_meta *meta = sp_build_meta_of(builder, call->operands[0]);
    sp_call bound = {call->op->op, call->argument_count, 1, call->arguments, &meta};
    sp_error unsuited;
    if (meta->shape.rank != 3 || !sp_op_bind(builder->scratch, &bound, &unsuited))
        return false;
    const sp_node sum = {.argument_count = bound.argument_count, .arguments = bound.arguments};
    const sp_argument *dims = sp_node_argument(&sum, "dim");
    return dims->kind == SP_ARG_LIST && dims->list.count == 1 &&
           sp_named_dim(dims->list.items, 3) == dim && !sp_node_argument(&sum, "keepdim")->flag &&
           sp_node_argument(&sum, "dtype")->kind == SP_ARG_NONE;
}

/* The product that the call sums over dimension 1, or NULL. */
static const sp_node *summed_product(sp_graph_builder *builder, const sp_draft_call *call)
{
    const sp_node *product =
        sp_sums_over(builder, call, 1) ? sp_made_by(builder, call->operands[0], " mul ") : NULL;
    return product && product->operand_count == 2 &&
                   product->grad_enabled == builder->mode.grad_enabled
               ? product
               : NULL;
}

void sp_build_bypass(sp_graph_builder *builder, int value, const int *operands, int count)
{
    SP_LIST(int) pending = {0};
    *SP_PUSH(builder->scratch, &pending) = value;
    sp_intern_table seen = {builder->scratch};
    for (int i = 0; i < count; i++)
        sp_intern(&seen, &operands[i], sizeof(int), NULL);
    while (pending.count) {
        value = pending.items[--pending.count];
        const int producer = builder->values.items[value].value.producer;
        bool is_new;
        sp_intern(&seen, &value, sizeof value, &is_new);
        if (!is_new || producer < 0)
            continue;
        const sp_node *node = &builder->nodes.items[producer];
        builder->origins.items[producer].added = true;
        /* What is overwritten, or lends only its meta, is left to the usual rule. */
        const bool overwrites = sp_op_is_among(node->op_name, " index_copy index_put ");
        for (int i = 0; i < node->operand_count; i++)
            if ((overwrites && i == 0) || node->rule->operands[i].meta_only)
                builder->values.items[node->operands[i]].bypassed = true;
            else
                *SP_PUSH(builder->scratch, &pending) = node->operands[i];
    }
}

static int by_token(sp_graph_builder *builder, int value, const sp_expert_steps *steps)
{
    const sp_shape *shape = shape_of(builder, value);
    const sp_argument sizes[] = {sp_size_argument(shape_of(builder, steps->tokens)->dim[0]),
                                 sp_size_argument(sp_constant(steps->sorted.choices))};
    if (shape->rank == 2 && sp_size_same(shape->dim[0], sizes[0].integer))
        return value;
    const sp_argument arguments[] = {sp_tensor_argument(0),
                                     {.kind = SP_ARG_LIST, .list = {2, sizes}}};
    return sp_build_add(builder, "aten.reshape.default", "by_token", arguments, 2, &value);
}

/* Layers that are alike share one op, and so one signature. */
static const sp_op_entry *op_for(sp_graph_builder *builder, sp_expert_steps *steps,
                                 const char *text)
{
    sp_text key = {builder->scratch};
    sp_text_append(&key, text, strlen(text) + 1);
    for (int t = 0; t < steps->tensor_count; t++) {
        const uintptr_t meta = (uintptr_t)sp_row_meta(steps, t);
        sp_text_append(&key, &meta, sizeof meta);
    }
    for (int p = 0; p < steps->body.parameter_count; p++) {
        const uintptr_t meta = (uintptr_t)sp_build_meta_of(builder, steps->parameters[p]);
        sp_text_append(&key, &meta, sizeof meta);
    }
    void **known = sp_intern_value(&builder->ops, key.bytes, key.length);
    if (!*known) {
        sp_count_expert_steps(steps);
        const sp_expert_body *body = sp_copy(builder->arena, &steps->body, 1, sizeof *body);
        const sp_op_entry entry = {SP_ROUTED_OP, NULL, sp_op_routed(builder->arena, body)};
        *known = sp_copy(builder->arena, &entry, 1, sizeof entry);
    }
    return *known;
}

static int add_routed(sp_graph_builder *builder, sp_expert_steps *steps, const char *text, int ids,
                      int weights)
{
    const sp_expert_body *body = &steps->body;
    sp_find_expert_width(steps);
    sp_draft_call call = {op_for(builder, steps, text), "routed_experts"};
    call.operand_count = SP_ROUTED_PARAMETERS + body->parameter_count;
    int *operands = call.operands = SP_NEW(builder->scratch, int, call.operand_count);
    sp_argument *parameters = SP_NEW(builder->scratch, sp_argument, body->parameter_count);
    for (int p = 0; p < body->parameter_count; p++) {
        operands[SP_ROUTED_PARAMETERS + p] = steps->parameters[p];
        parameters[p] = sp_tensor_argument(SP_ROUTED_PARAMETERS + p);
    }
    if ((operands[SP_ROUTED_INPUT] =
             sp_build_cast(builder, steps->tokens, sp_row_meta(steps, 0)->dtype)) < 0 ||
        (operands[SP_ROUTED_IDS] = by_token(builder, ids, steps)) < 0 ||
        (operands[SP_ROUTED_WEIGHTS] = by_token(builder, weights, steps)) < 0)
        return -1;
    const double imbalance = builder->options.expert_imbalance;
    const int listed = body->parameter_count - body->ends_with_bias;
    const sp_argument arguments[] = {
        sp_tensor_argument(SP_ROUTED_INPUT),
        sp_tensor_argument(SP_ROUTED_IDS),
        sp_tensor_argument(SP_ROUTED_WEIGHTS),
        {.kind = SP_ARG_LIST, .list = {listed, parameters}},
        body->ends_with_bias ? parameters[listed] : (sp_argument){.kind = SP_ARG_NONE},
        sp_size_argument(sp_constant(body->experts)),
        {.kind = SP_ARG_STRING, .text = sp_format(builder->arena, "%s", text)},
        {.kind = SP_ARG_FLOAT, .real = imbalance > 0 ? imbalance : USUAL_IMBALANCE}};
    call.arguments = arguments;
    call.argument_count = SP_COUNT_OF(arguments);
    const sp_node *node = sp_build_emit(builder, &call, NULL);
    return node ? node->outputs[0] : -1;
}

static void read_from(sp_graph_builder *builder, sp_draft_call *call, int value)
{
    call->operands[0] = value;
    call->objects[0] = sp_build_new_tensor(builder, value, NULL);
}

/* The op adds in float32 and rounds once, so a cast back to its dtype needs no cast before it. */
static void skip_widening(sp_graph_builder *builder, sp_draft_call *call)
{
    if (call->operand_count != 1 || call->argument_count < 2 ||
        call->arguments[1].kind != SP_ARG_DTYPE || strcmp(call->op->name, "aten.to.dtype") != 0)
        return;
    const int widened = call->operands[0];
    const sp_node *cast = sp_made_by(builder, widened, " to ");
    const sp_node *routed = cast ? sp_maker_of(builder, cast->operands[0]) : NULL;
    if (!routed || !routed->rule->routing || cast->grad_enabled != builder->mode.grad_enabled ||
        call->arguments[1].dtype != routed->rule->routing->body->result_dtype ||
        sp_dtype_bytes(sp_build_meta_of(builder, widened)->dtype) <=
            sp_dtype_bytes(call->arguments[1].dtype))
        return;
    builder->values.items[widened].bypassed = true;
    read_from(builder, call, cast->operands[0]);
}

bool sp_build_replace_sum(sp_graph_builder *builder, sp_draft_call *call, sp_expert_steps *steps,
                          const char *text, int ids, int weights)
{
    sp_dtype dtype = sp_build_meta_of(builder, call->operands[0])->dtype;
    if (builder->mode.autocast && dtype != SP_FLOAT64)
        dtype = SP_FLOAT32;
    const int routed = add_routed(builder, steps, text, ids, weights);
    if (routed < 0)
        return false;
    const sp_argument cast[] = {sp_tensor_argument(0), {.kind = SP_ARG_DTYPE, .dtype = dtype}};
    call->op = sp_build_op(builder, "aten.to.dtype");
    call->argument_count = 2;
    call->arguments = sp_copy(builder->scratch, cast, 2, sizeof *cast);
    read_from(builder, call, routed);
    return true;
}

bool sp_build_route_experts(sp_graph_builder *builder, sp_draft_call *call)
{
    if (builder->options.version < 2 || call->op->user_rule)
        return true;
    skip_widening(builder, call);
    const sp_node *product = summed_product(builder, call);
    region found;
    if (!product ||
        (!read_weighted_rows(builder, product->operands[0], product->operands[1], &found) &&
         !read_weighted_rows(builder, product->operands[1], product->operands[0], &found)))
        return true;
    sp_expert_steps *steps = SP_NEW(builder->scratch, sp_expert_steps, 1);
    const char *text = sp_read_expert_steps(builder, found.sorted, found.result, steps)
                           ? sp_expert_steps_text(builder->scratch, steps)
                           : NULL;
    if (!text || !sp_size_same(shape_of(builder, steps->tokens)->dim[0], found.tokens))
        return true;
    const int ids = sp_before_reshapes(builder, found.sorted.flat_ids);
    int kept[SP_ROUTED_PARAMETERS + SP_MOST_BODY_PARAMETERS] = {steps->tokens, ids, found.weights};
    memcpy(kept + SP_ROUTED_PARAMETERS, steps->parameters, sizeof steps->parameters);
    sp_build_bypass(builder, call->operands[0], kept,
                    SP_ROUTED_PARAMETERS + steps->body.parameter_count);
    return sp_build_replace_sum(builder, call, steps, text, ids, found.weights);
}

bool sp_build_check_experts(sp_graph_builder *builder)
{
    bool suits = !builder->options.needs_experts;
    for (int n = 0; !suits && n < builder->nodes.count; n++)
        suits = builder->nodes.items[n].rule->routing;
    return suits || sp_fail(builder->error, SP_INVALID,
                            "experts: the graph has none that can be routed. They must sort their "
                            "tokens for grouped products, as transformers' default "
                            "experts_implementation, grouped_mm, does");
}

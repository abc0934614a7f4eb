/* Walks the export's nodes in order, and inlines its wrappers. */
#include "daemon/planner/graph/build.h"

#include "base/advice.h"
#include "daemon/planner/graph/build_arguments.h"
#include "daemon/planner/graph/build_attention.h"
#include "daemon/planner/graph/build_dense_experts.h"
#include "daemon/planner/graph/build_experts.h"
#include "daemon/planner/graph/build_finish.h"
#include "daemon/planner/graph/build_in_place.h"
#include "daemon/planner/graph/build_inputs.h"
#include "daemon/planner/graph/build_numbers.h"
#include "daemon/planner/graph/build_routing.h"
#include "daemon/planner/graph/build_writes.h"

#include <string.h>

static bool build_body(sp_graph_builder *builder, sp_scope *scope, const sp_source_body *body);

static bool define_results(sp_graph_builder *builder, sp_scope *scope, const sp_draft_call *call,
                           const sp_node *node)
{
    const sp_source_node *source = call->source;
    sp_object *first = NULL;
    for (int i = 0; !first && i < call->operand_count; i++)
        if (call->operands[i] == node->operands[0] && call->objects[i]->value == node->operands[0])
            first = call->objects[i];

    /* A rule may leave out the results that are always None. */
    int output = 0, places = 0;
    for (int i = 0; i < source->result_count; i++)
        places += !source->results[i].is_scalar;
    const bool has_every_place = node->op && node->output_count >= places;
    for (int i = 0; i < source->result_count; i++) {
        const sp_source_result *result = &source->results[i];
        if (result->is_scalar) {
            if (!sp_build_define_number(builder, scope, result->name,
                                        sp_build_unknown_number(builder, result)))
                return false;
            continue;
        }
        if (!*result->name) {
            output += has_every_place || result->meta;
            continue;
        }
        if (output >= node->output_count)
            return sp_fail(builder->error, SP_INVALID, "%s gives %d tensors, so '%s' is none",
                           source->op, node->output_count, result->name);
        sp_build_name_value(builder, node->outputs[output], result->name);
        if (!sp_build_define(builder, scope, result->name,
                             sp_build_result(builder, node, output++, first, result->meta)))
            return false;
    }
    return true;
}

static bool define_returned_number(sp_graph_builder *builder, sp_scope *scope,
                                   const sp_source_node *node, const sp_argument *returned)
{
    sp_number number = {SP_NUMBER_REAL, .real = returned->real};
    if (returned->kind == SP_ARG_INT)
        number = (sp_number){SP_NUMBER_INT, returned->integer};
    else if (returned->kind == SP_ARG_BOOL)
        number = (sp_number){SP_NUMBER_BOOL, sp_constant(returned->flag)};
    return !node->result_count ||
           sp_build_define_number(builder, scope, node->results[0].name, number);
}

static bool build_call(sp_graph_builder *builder, sp_scope *scope, const sp_source_node *source,
                       const sp_op_entry *op)
{
    sp_draft_call call = {op};
    if (!sp_build_read_call(builder, scope, source, &call) ||
        !sp_build_simplify_attention(builder, &call) || !sp_build_fuse_experts(builder, &call) ||
        !sp_build_route_experts(builder, &call) || !sp_build_route_dense_experts(builder, &call) ||
        !sp_build_autocast(builder, &call))
        return false;
    const sp_argument *number = NULL;
    const sp_node *node = sp_build_emit(builder, &call, &number);
    if (number)
        return define_returned_number(builder, scope, source, number);
    return node && define_results(builder, scope, &call, node);
}

/* Gives what `item` means in one scope a name in another. */
static bool pass_item(sp_graph_builder *builder, const sp_scope *from, const sp_item *item,
                      sp_scope *to, const char *name)
{
    if (!*name || item->kind == SP_ITEM_NONE)
        return true;
    if (item->kind != SP_ITEM_TENSOR) {
        sp_number number;
        return sp_build_read_number(builder, from, item, &number) &&
               sp_build_define_number(builder, to, name, number);
    }
    sp_object *tensor = sp_build_lookup_tensor(builder, from, item->text);
    const int value = tensor ? sp_build_read(builder, tensor) : -1;
    if (value < 0)
        return false;
    sp_build_add_name(builder, value, name, NULL);
    return sp_build_define(builder, to, name, tensor);
}

static bool inline_body(sp_graph_builder *builder, sp_scope *scope, const sp_source_node *node,
                        int body_at, sp_mode mode)
{
    const sp_source_body *body = &builder->source->bodies[node->arguments[body_at].items->integer];
    const sp_source_argument *operands = &node->arguments[body_at + 1];
    if (node->argument_count - body_at - 1 != body->input_count ||
        node->result_count > body->output_count)
        return sp_fail(builder->error, SP_INVALID,
                       "its subgraph takes %d inputs and gives %d results, not %d and %d",
                       body->input_count, body->output_count, node->argument_count - body_at - 1,
                       node->result_count);
    if (++mode.depth > SP_MAX_NESTING)
        return sp_fail(builder->error, SP_TOO_LARGE, "subgraphs nest more than %d deep",
                       SP_MAX_NESTING);

    const sp_mode outer = builder->mode;
    sp_scope inner = {builder->arena};
    builder->mode = mode;
    for (int i = 0; i < body->input_count; i++) {
        if (operands[i].is_list)
            return sp_fail(builder->error, SP_INVALID, "operand %d is a list", i);
        if (!pass_item(builder, scope, operands[i].items, &inner, body->inputs[i].name))
            return false;
    }
    if (!build_body(builder, &inner, body))
        return false;
    builder->mode = outer;
    for (int i = 0; i < node->result_count; i++)
        if (!pass_item(builder, &inner, &body->outputs[i], scope, node->results[i].name))
            return false;
    return true;
}

static const sp_item *item_at(const sp_source_node *node, int index, sp_item_kind kind)
{
    const bool found = index < node->argument_count && !node->arguments[index].is_list &&
                       node->arguments[index].items->kind == kind;
    return found ? node->arguments[index].items : NULL;
}

static bool build_grad_wrapper(sp_graph_builder *builder, sp_scope *scope,
                               const sp_source_node *node)
{
    const sp_item *enabled = item_at(node, 0, SP_ITEM_FLAG);
    if (!enabled || !item_at(node, 1, SP_ITEM_BODY))
        return sp_fail(builder->error, SP_INVALID, "%s takes (flag, subgraph, operands...)",
                       node->op);
    sp_mode mode = builder->mode;
    mode.grad_enabled = enabled->flag && !builder->options.inference;
    return inline_body(builder, scope, node, 1, mode);
}

static bool build_autocast_wrapper(sp_graph_builder *builder, sp_scope *scope,
                                   const sp_source_node *node)
{
    const sp_item *device = item_at(node, 0, SP_ITEM_TEXT),
                  *dtype = item_at(node, 1, SP_ITEM_DTYPE);
    const sp_item *enabled = item_at(node, 2, SP_ITEM_FLAG);
    if (!device || !enabled || !item_at(node, 4, SP_ITEM_BODY))
        return sp_fail(builder->error, SP_INVALID,
                       "%s takes (device, dtype, enabled, cache, subgraph, operands...)", node->op);
    sp_mode mode = builder->mode;
    if (!enabled->flag)
        mode.autocast = SP_NO_DTYPE;
    else if (dtype)
        mode.autocast = dtype->dtype;
    else if (!mode.autocast)
        mode.autocast = strcmp(device->text, "cpu") == 0 ? SP_BFLOAT16 : SP_FLOAT16;
    return inline_body(builder, scope, node, 4, mode);
}

static bool build_node(sp_graph_builder *builder, sp_scope *scope, const sp_source_node *node)
{
    const sp_op_entry *op = sp_build_op(builder, node->op);
    switch (op->role) {
    case SP_ROLE_IN_PLACE:
        return sp_build_in_place(builder, scope, node, op);
    case SP_ROLE_ASSERTION:
        return sp_build_assert(builder, scope, node);
    case SP_ROLE_ARITHMETIC:
        return sp_build_evaluate(builder, scope, node);
    case SP_ROLE_GRAD_WRAPPER:
        return build_grad_wrapper(builder, scope, node);
    case SP_ROLE_AUTOCAST_WRAPPER:
        return build_autocast_wrapper(builder, scope, node);
    case SP_ROLE_HIGHER_ORDER:
        if (!builder->options.meta_only)
            return sp_fail(builder->error, SP_UNSUPPORTED,
                           "%s cannot be planned, since a plan is one fixed list of ops; export "
                           "the model without it (torch.where can stand in for torch.cond)",
                           node->op);
        break;
    case SP_ROLE_CALL:
        if (!op->op && sp_source_out_argument(node) >= 0)
            return sp_build_with_out(builder, scope, node, op);
        break;
    }
    return build_call(builder, scope, node, op);
}

/* Only the innermost node is named: the wrappers around it are not the user's. */
static bool fail_at(sp_graph_builder *builder, const sp_node *node)
{
    if (!builder->error_names_node)
        sp_error_prefix(builder->error, "%s", sp_node_label(builder->arena, node));
    builder->error_names_node = true;
    return false;
}

static bool build_body(sp_graph_builder *builder, sp_scope *scope, const sp_source_body *body)
{
    const char *outer_module = builder->mode.module;
    for (const sp_source_node *node = body->nodes; node < body->nodes + body->node_count; node++) {
        /* Operands count too, since a wrapper can be repeated by the wrappers around it. */
        builder->visited += 1 + node->argument_count / 16;
        if (builder->visited > SP_MAX_NODES || builder->nodes.count > SP_MAX_NODES)
            return sp_fail(builder->error, SP_TOO_LARGE, "the graph has more than %d nodes",
                           SP_MAX_NODES);
        const sp_node labelled = {node->name, *node->module ? node->module : outer_module};
        builder->mode.module = labelled.module;
        builder->mode.checkpoint = node->checkpoint;
        if (!build_node(builder, scope, node))
            return fail_at(builder, &labelled);
        sp_arena_reset(builder->scratch);
    }
    builder->mode.module = outer_module;
    return true;
}

static int read_named(sp_graph_builder *builder, const char *name)
{
    sp_object *tensor = sp_build_lookup_tensor(builder, &builder->main_scope, name);
    return tensor ? sp_build_read(builder, tensor) : -1;
}

static bool collect_outputs(sp_graph_builder *builder)
{
    const sp_source_body *main = builder->source->bodies;
    for (int i = 0; i < main->output_count; i++) {
        int value = -1;
        if (main->outputs[i].kind == SP_ITEM_TENSOR &&
            (value = read_named(builder, main->outputs[i].text)) < 0)
            return sp_fail_in(builder->error, "output %d", i);
        *SP_PUSH(builder->arena, &builder->outputs) = value;
    }
    return true;
}

static bool apply_mutation(sp_graph_builder *builder, const sp_source_mutation *mutation)
{
    sp_object *target = sp_build_lookup_tensor(builder, &builder->main_scope, mutation->input);
    const int value = target ? read_named(builder, mutation->value) : -1;
    if (value < 0)
        return false;
    if (target->value >= builder->placeholders.count)
        return sp_fail(builder->error, SP_INVALID, "it is no input, or is written twice");
    const sp_write write = {target->value, sp_build_fit(builder, value, target->value)};
    *SP_PUSH(builder->arena, &builder->writes) = write;
    return write.source >= 0;
}

static bool collect_writes(sp_graph_builder *builder)
{
    for (int i = 0; i < builder->source->mutation_count; i++)
        if (!apply_mutation(builder, &builder->source->mutations[i]))
            return sp_fail_in(builder->error, "the mutation of '%s'",
                              builder->source->mutations[i].input);
    for (int i = 0; i < builder->placeholders.count; i++)
        if (builder->placeholders.items[i]->value != i)
            *SP_PUSH(builder->arena, &builder->writes) =
                (sp_write){i, builder->placeholders.items[i]->value};
    return true;
}

static bool add_user_rules(sp_graph_builder *builder)
{
    for (int i = 0; i < builder->options.rule_count; i++) {
        const sp_user_rule *rule = &builder->options.rules[i];
        const char *name = rule->op;
        if (strchr(name, '.') == strrchr(name, '.'))
            name = sp_format(builder->arena, "%s.default", name);
        const sp_op *op = sp_op_from_text(builder->arena, name, rule->rule, builder->error);
        if (!op)
            return false;
        const sp_op_entry entry = {name, rule->rule, op};
        *sp_intern_value(&builder->ops, name, strlen(name)) =
            sp_copy(builder->arena, &entry, 1, sizeof entry);
    }
    return true;
}

/* Saves the lists from growing, which would copy them and touch twice the memory. */
static void reserve(sp_graph_builder *builder)
{
    int nodes = 64, inputs = builder->source->bodies[0].input_count;
    for (int i = 0; i < builder->source->body_count && nodes < SP_MAX_NODES; i++)
        nodes += builder->source->bodies[i].node_count;
    builder->nodes.capacity = builder->origins.capacity = nodes;
    builder->values.capacity = nodes + inputs;
    builder->nodes.items = SP_NEW(builder->arena, sp_node, nodes);
    builder->origins.items = SP_NEW(builder->arena, sp_node_origin, nodes);
    builder->values.items = SP_NEW(builder->arena, sp_draft_value, nodes + inputs);
}

/* A static export holds its sizes as plain numbers, which --dynamic cannot reach. */
static bool blame_static_sizes(const sp_graph_builder *builder)
{
    if (builder->error->code != SP_INVALID || !builder->options.dynamic_count ||
        !builder->options.binding_count)
        return false;
    return sp_fail(
        builder->error, SP_INVALID,
        "%s. The export may have fixed the size that is bound. " SP_HOW_TO_EXPORT_ANY_BATCH,
        sp_strdup(builder->arena, builder->error->message));
}

bool sp_graph_build(sp_arena *arena, const sp_source *source, const sp_graph_options *options,
                    const sp_graph **graph, sp_error *error)
{
    sp_graph_builder builder = {arena, sp_arena_child(arena), error, source, .key = {arena}};
    builder.options = options ? *options : (sp_graph_options){0};
    builder.symbols = sp_symbols_create(arena);
    builder.mode = (sp_mode){!builder.options.inference, builder.options.compute_dtype, 0, ""};
    builder.main_scope = builder.ops = builder.metas = builder.calls = builder.signatures =
        builder.casts = builder.mask_forms = (sp_intern_table){arena};
    reserve(&builder);

    const bool built = add_user_rules(&builder) && sp_build_declare_inputs(&builder) &&
                       (build_body(&builder, &builder.main_scope, source->bodies) ||
                        blame_static_sizes(&builder)) &&
                       collect_outputs(&builder) && collect_writes(&builder) &&
                       sp_build_check_bindings(&builder) && sp_build_check_experts(&builder);
    if (built)
        *graph = sp_build_finish(&builder);
    sp_arena_destroy(builder.scratch);
    return built;
}

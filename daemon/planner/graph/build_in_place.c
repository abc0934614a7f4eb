#include "daemon/planner/graph/build_in_place.h"

#include "daemon/planner/graph/build_arguments.h"
#include "daemon/planner/graph/build_writes.h"

#include <string.h>

int sp_build_fit(sp_graph_builder *builder, int result, int self)
{
    const sp_meta *have = sp_build_meta_of(builder, result);
    const sp_meta *want = sp_build_meta_of(builder, self);
    bool same_shape = have->shape.rank == want->shape.rank;
    for (int i = 0; same_shape && i < want->shape.rank; i++)
        same_shape = sp_size_eq(builder->symbols, have->shape.dim[i], want->shape.dim[i]);
    if (same_shape && sp_dtype_class_of(have->dtype) <= sp_dtype_class_of(want->dtype))
        return sp_build_cast(builder, result, want->dtype);
    sp_error_set(builder->error, SP_INVALID, "its result %s cannot be written into %s",
                 sp_meta_text(builder->arena, builder->symbols, have),
                 sp_meta_text(builder->arena, builder->symbols, want));
    return -1;
}

static int self_operand(const sp_draft_call *call)
{
    const sp_argument *self = call->argument_count ? call->arguments : NULL;
    for (int i = 1; i < call->argument_count; i++)
        if (call->arguments[i].name && strcmp(call->arguments[i].name, "self") == 0)
            self = &call->arguments[i];
    return self && self->kind == SP_ARG_TENSOR ? self->operand : -1;
}

/* The overload of the first `length` letters of the op's name that takes the call, or NULL. */
static const sp_op_entry *find_overload(sp_graph_builder *builder, const sp_draft_call *call,
                                        size_t length)
{
    const sp_meta **metas = SP_NEW(builder->scratch, const sp_meta *, call->operand_count);
    for (int i = 0; i < call->operand_count; i++)
        metas[i] = sp_build_meta_of(builder, call->operands[i]);
    for (int i = 0; i < sp_op_count(); i++) {
        const char *name = sp_op_name(sp_op_at(i));
        sp_call trial = {sp_op_at(i), call->argument_count, call->operand_count, call->arguments,
                         metas};
        sp_error unsuited;
        if (strncmp(name, call->op->name, length) == 0 && name[length] == '.' &&
            sp_op_bind(builder->scratch, &trial, &unsuited))
            return sp_build_op(builder, name);
    }
    return NULL;
}

/* An op with no twin runs as it is, on a copy. */
static bool make_functional(sp_graph_builder *builder, sp_draft_call *call, int self)
{
    const sp_op *twin = call->op->op ? sp_op_functional_twin(call->op->op) : NULL;
    const char *mark = strstr(call->op->name, "_.");
    /* A twin may call it otherwise: dropout_ has `self` where dropout has `input`. */
    if (call->arguments->kind == SP_ARG_TENSOR && call->arguments->operand == self)
        ((sp_argument *)call->arguments)->name = NULL;
    const sp_op_entry *functional =
        twin   ? sp_build_op(builder, sp_op_name(twin))
        : mark ? find_overload(builder, call, (size_t)(mark - call->op->name))
               : NULL;
    if (functional) {
        call->op = functional;
        return true;
    }
    const sp_argument argument = sp_tensor_argument(0);
    call->operands[self] =
        sp_build_add(builder, "aten.clone.default", "copy", &argument, 1, &call->operands[self]);
    return call->operands[self] >= 0;
}

/* Gives `tensor` the node's result. If `replaced`, its meta changes too, and its views keep the
 * old one: unsqueeze_, or an `out` that is resized. */
static bool finish_write(sp_graph_builder *builder, sp_scope *scope, const sp_source_node *source,
                         const sp_node *node, sp_object *tensor, bool replaced)
{
    int value = node->outputs[0];
    if (replaced) {
        const sp_source_meta *recorded = source->result_count ? source->results[0].meta : NULL;
        tensor = tensor->became = sp_build_result(builder, node, 0, tensor, recorded);
    } else if ((value = sp_build_fit(builder, value, tensor->value)) < 0 ||
               !sp_build_write(builder, tensor, value)) {
        return false;
    }
    if (!source->result_count || !*source->results[0].name)
        return true;
    sp_build_name_value(builder, value, source->results[0].name);
    return sp_build_define(builder, scope, source->results[0].name, tensor);
}

static const sp_node *emit_one_tensor(sp_graph_builder *builder, const sp_draft_call *call)
{
    const sp_node *node = sp_build_emit(builder, call, NULL);
    if (!node || node->output_count == 1)
        return node;
    sp_error_set(builder->error, SP_INVALID, "%s gives %d tensors, so it cannot be written to one",
                 node->op_name, node->output_count);
    return NULL;
}

/* The diagonal of a cube is that of its diagonal plane. Returns the filled value, or -1. */
static int fill_diagonal(sp_graph_builder *builder, int value, sp_argument number)
{
    const sp_argument first = sp_tensor_argument(0);
    if (sp_build_meta_of(builder, value)->shape.rank == 1)
        return sp_build_add(builder, "aten.fill.Scalar", "filled", (sp_argument[]){first, number},
                            2, &value);
    int diagonal = sp_build_add(builder, "aten.diagonal.default", "diagonal", &first, 1, &value);
    if (diagonal < 0 || (diagonal = fill_diagonal(builder, diagonal, number)) < 0)
        return -1;
    return sp_build_add(builder, "aten.diagonal_scatter.default", "filled",
                        (sp_argument[]){first, sp_tensor_argument(1)}, 2, (int[]){value, diagonal});
}

/* fill_diagonal_ has no functional twin. With `wrap` it stays an op without a rule. */
static bool fills_diagonal(sp_graph_builder *builder, const sp_draft_call *call)
{
    const sp_argument *wrap = call->argument_count == 3 ? &call->arguments[2] : NULL;
    return (builder->options.version >= 2 || builder->options.meta_only) &&
           call->operand_count == 1 && strcmp(call->op->name, "aten.fill_diagonal_.default") == 0 &&
           sp_build_meta_of(builder, call->operands[0])->shape.rank >= 2 &&
           (wrap ? wrap->kind == SP_ARG_BOOL && !wrap->flag : call->argument_count == 2);
}

bool sp_build_in_place(sp_graph_builder *builder, sp_scope *scope, const sp_source_node *source,
                       const sp_op_entry *op)
{
    sp_draft_call call = {op};
    if (!sp_build_read_call(builder, scope, source, &call))
        return false;
    const int self = self_operand(&call);
    if (self < 0)
        return sp_fail(builder->error, SP_UNSUPPORTED,
                       "%s writes something other than one tensor; use its functional form",
                       op->name);
    if (fills_diagonal(builder, &call)) {
        sp_argument number = call.arguments[1];
        number.name = NULL;
        const int filled = fill_diagonal(builder, call.operands[self], number);
        return filled >= 0 && finish_write(builder, scope, source, &(sp_node){.outputs = &filled},
                                           call.objects[self], false);
    }
    const sp_node *node =
        make_functional(builder, &call, self) ? emit_one_tensor(builder, &call) : NULL;
    return node &&
           finish_write(builder, scope, source, node, call.objects[self],
                        node->op && node->rule->alias != SP_ALIAS_NONE && sp_op_is_view(op->name));
}

bool sp_build_with_out(sp_graph_builder *builder, sp_scope *scope, const sp_source_node *source,
                       const sp_op_entry *op)
{
    sp_draft_call call = {op};
    if (!sp_build_read_call(builder, scope, source, &call))
        return false;
    sp_argument *arguments = (sp_argument *)call.arguments;
    const int at = sp_source_out_argument(source);
    sp_object *out = call.objects[arguments[at].operand];
    memmove(&arguments[at], &arguments[at + 1],
            (size_t)(--call.argument_count - at) * sizeof *arguments);
    if (!(call.op = find_overload(builder, &call, (size_t)(strrchr(op->name, '.') - op->name))))
        return sp_fail(builder->error, SP_UNSUPPORTED,
                       "%s has no rule; call it without out=", op->name);
    const sp_meta *room = sp_build_meta_of(builder, out->value);
    const bool resized = !sp_shape_elements(builder->symbols, &room->shape).value;
    const sp_node *node = emit_one_tensor(builder, &call);
    return node && finish_write(builder, scope, source, node, out, resized);
}

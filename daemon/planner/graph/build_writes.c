#include "daemon/planner/graph/build_writes.h"

#include "base/checked.h"
#include "daemon/planner/graph/build_calls.h"

#include <string.h>

sp_object *sp_build_new_tensor(sp_graph_builder *builder, int value, const sp_source_meta *recorded)
{
    sp_object *tensor = SP_NEW(builder->arena, sp_object, 1);
    tensor->value = value;
    tensor->root = tensor;
    tensor->recorded = recorded;
    tensor->contiguous = !recorded || recorded->strides != SP_STRIDES_OTHER;
    return tensor;
}

static sp_alias alias_of(const sp_node *node)
{
    if (node->op)
        return node->rule->alias;
    const sp_source_node named = {.op = node->op_name};
    return sp_source_aliases(&named) && !sp_op_is_in_place(node->op_name) ? SP_ALIAS_STRIDED
                                                                          : SP_ALIAS_NONE;
}

sp_object *sp_build_result(sp_graph_builder *builder, const sp_node *node, int output,
                           sp_object *first, const sp_source_meta *recorded)
{
    sp_object *tensor = sp_build_new_tensor(builder, node->outputs[output], recorded);
    const sp_alias alias = first ? alias_of(node) : SP_ALIAS_NONE;
    /* A copy comes out contiguous, and a view of what is not contiguous does not. */
    if (alias == SP_ALIAS_NONE ||
        (alias == SP_ALIAS_IF_DENSE && tensor->contiguous != first->contiguous))
        return tensor;
    if (!recorded || recorded->strides == SP_STRIDES_UNKNOWN)
        tensor->contiguous = first->contiguous && alias != SP_ALIAS_STRIDED;
    tensor->base = first;
    tensor->root = first->root;
    tensor->version = first->root->version;
    tensor->depth = first->depth + 1;
    tensor->view_node = (int)(node - builder->nodes.items);
    tensor->view_output = output;
    return tensor;
}

static bool check_depth(sp_graph_builder *builder, const sp_object *tensor)
{
    return tensor->depth <= SP_MAX_VIEW_DEPTH ||
           sp_fail(builder->error, SP_TOO_LARGE, "a write passes through more than %d views",
                   SP_MAX_VIEW_DEPTH);
}

static int cannot_follow(sp_graph_builder *builder, const sp_node *view)
{
    sp_error_set(builder->error, SP_UNSUPPORTED,
                 "a write cannot be followed through the view '%s' (%s); clone the view first",
                 view->name, view->op_name);
    return -1;
}

static int take_view_again(sp_graph_builder *builder, const sp_object *tensor, int base)
{
    const sp_node view = builder->nodes.items[tensor->view_node];
    if (!view.op)
        return builder->options.meta_only ? tensor->value : cannot_follow(builder, &view);
    sp_draft_call call = {sp_build_op(builder, view.op_name),
                          sp_format(builder->arena, "%s_again", view.name), view.argument_count,
                          view.operand_count, view.arguments};
    call.operands =
        sp_copy(builder->scratch, view.operands, (size_t)view.operand_count, sizeof(int));
    call.operands[0] = base;
    const bool grad_enabled = builder->mode.grad_enabled;
    builder->mode.grad_enabled = view.grad_enabled;
    const sp_node *node = sp_build_emit(builder, &call, NULL);
    builder->mode.grad_enabled = grad_enabled;
    return node ? node->outputs[tensor->view_output] : -1;
}

int sp_build_read(sp_graph_builder *builder, sp_object *tensor)
{
    if (tensor->version == tensor->root->version)
        return tensor->value;
    const int base = check_depth(builder, tensor) ? sp_build_read(builder, tensor->base) : -1;
    tensor->version = tensor->root->version;
    return tensor->value = base < 0 ? -1 : take_view_again(builder, tensor, base);
}

/* A view, the new value of one of its results, and its base's old value. */
typedef struct written_view {
    sp_node node;
    int output, value, base;
} written_view;

static sp_size argument_size(const sp_node *node, const char *name)
{
    for (int i = 0; i < node->argument_count; i++)
        if (node->arguments[i].kind == SP_ARG_INT && strcmp(node->arguments[i].name, name) == 0)
            return node->arguments[i].integer;
    return sp_constant(0);
}

static int scatter(sp_graph_builder *builder, const char *op, const written_view *view,
                   const sp_argument *position, int count)
{
    sp_argument *arguments = SP_NEW(builder->scratch, sp_argument, 2 + count);
    arguments[0] = sp_tensor_argument(0);
    arguments[1] = sp_tensor_argument(1);
    memcpy(arguments + 2, position, (size_t)count * sizeof *arguments);
    return sp_build_add(builder, op, "written", arguments, 2 + count,
                        (const int[]){view->base, view->value});
}

/* slice and its like: the op that undoes them takes the same arguments. */
static int undo_by_scatter(sp_graph_builder *builder, const written_view *view, const char *op)
{
    return scatter(builder, op, view, view->node.arguments + 1, view->node.argument_count - 1);
}

/* narrow and split: the results lie side by side along `dim`, from `start` on. */
static int undo_part(sp_graph_builder *builder, const written_view *view, const char *op)
{
    sp_symbols *symbols = builder->symbols;
    const sp_shape *shape = &sp_build_meta_of(builder, view->base)->shape;
    const int64_t dim = (argument_size(&view->node, "dim").value + shape->rank) % shape->rank;
    sp_size start = argument_size(&view->node, "start"), end;
    if (sp_size_lt(symbols, start, sp_constant(0)))
        start = sp_size_add(symbols, start, shape->dim[dim]);
    for (int i = 0;; i++, start = end) {
        end = sp_size_add(symbols, start,
                          sp_build_meta_of(builder, view->node.outputs[i])->shape.dim[dim]);
        if (i == view->output)
            break;
    }
    const sp_argument position[] = {sp_size_argument(sp_constant(dim)), sp_size_argument(start),
                                    sp_size_argument(end)};
    return scatter(builder, op, view, position, 3);
}

static int undo_unbind(sp_graph_builder *builder, const written_view *view, const char *op)
{
    const sp_argument position[] = {sp_size_argument(argument_size(&view->node, "dim")),
                                    sp_size_argument(sp_constant(view->output))};
    return scatter(builder, op, view, position, 2);
}

/* Swaps undo themselves, and movedim does with its two arguments exchanged. */
static int undo_swap(sp_graph_builder *builder, const written_view *view, const char *op)
{
    const int count = view->node.argument_count;
    sp_argument *arguments =
        sp_copy(builder->scratch, view->node.arguments, (size_t)count, sizeof *arguments);
    for (int i = 1; i < count; i++) {
        arguments[i] = view->node.arguments[count - i];
        arguments[i].name = view->node.arguments[i].name;
    }
    (void)op;
    return sp_build_add(builder, view->node.op_name, "back", arguments, count, &view->value);
}

static int add_with_list(sp_graph_builder *builder, const char *op, int value,
                         const sp_argument *items, int count)
{
    const sp_argument arguments[] = {sp_tensor_argument(0),
                                     {.kind = SP_ARG_LIST, .list = {count, items}}};
    return sp_build_add(builder, op, "back", arguments, 2, &value);
}

static int undo_permute(sp_graph_builder *builder, const written_view *view, const char *op)
{
    const sp_argument *dims = view->node.arguments[1].list.items;
    const int rank = view->node.arguments[1].list.count;
    sp_argument inverse[SP_MAX_RANK];
    for (int i = 0; i < rank; i++)
        inverse[(dims[i].integer.value + rank) % rank] = sp_size_argument(sp_constant(i));
    return add_with_list(builder, op, view->value, inverse, rank);
}

/* Views that keep every element, in order. */
static int undo_reshape(sp_graph_builder *builder, const written_view *view, const char *op)
{
    const sp_meta *base = sp_build_meta_of(builder, view->base);
    const sp_meta *viewed = sp_build_meta_of(builder, view->value);
    if (sp_meta_same_type(base, viewed))
        return view->value;
    if (base->dtype != viewed->dtype ||
        !sp_size_eq(builder->symbols, sp_shape_elements(builder->symbols, &base->shape),
                    sp_shape_elements(builder->symbols, &viewed->shape)))
        return cannot_follow(builder, &view->node);
    sp_argument sizes[SP_MAX_RANK];
    for (int i = 0; i < base->shape.rank; i++)
        sizes[i] = sp_size_argument(base->shape.dim[i]);
    return add_with_list(builder, op, view->value, sizes, base->shape.rank);
}

/* The base's new value, or -1. */
static int undo_view(sp_graph_builder *builder, const written_view *view)
{
    static const char reshape[] = "aten.reshape.default", slice[] = "aten.slice_scatter.default",
                      select[] = "aten.select_scatter.default";
    static const struct {
        const char *views;
        int (*undo)(sp_graph_builder *, const written_view *, const char *op);
        const char *op;
    } inverses[] = {
        {" slice ", undo_by_scatter, slice},
        {" select ", undo_by_scatter, select},
        {" diagonal ", undo_by_scatter, "aten.diagonal_scatter.default"},
        {" narrow split split_with_sizes chunk tensor_split unsafe_split unsafe_chunk ", undo_part,
         slice},
        {" unbind ", undo_unbind, select},
        {" transpose t swapaxes swapdims mT numpy_T movedim moveaxis ", undo_swap},
        {" permute ", undo_permute, "aten.permute.default"},
        {" expand expand_as broadcast_to squeeze unsqueeze ", undo_reshape, reshape},
    };
    for (int i = 0; view->node.op && i < SP_COUNT_OF(inverses); i++)
        if (sp_op_is_among(view->node.op_name, inverses[i].views))
            return inverses[i].undo(builder, view, inverses[i].op);
    if (alias_of(&view->node) == SP_ALIAS_STRIDED)
        return cannot_follow(builder, &view->node);
    return undo_reshape(builder, view, reshape);
}

bool sp_build_write(sp_graph_builder *builder, sp_object *tensor, int value)
{
    const sp_value *root = &builder->values.items[tensor->root->value].value;
    const bool autograd_sees_it =
        builder->mode.grad_enabled && sp_build_meta_of(builder, tensor->value)->requires_grad;
    if (root->meta->requires_grad && !autograd_sees_it && !builder->options.meta_only)
        return sp_fail(builder->error, SP_UNSUPPORTED,
                       "it writes '%s', which requires a gradient, where autograd does not see it; "
                       "do that outside forward, or plan for inference",
                       root->name);
    if (!check_depth(builder, tensor))
        return false;
    const int version = tensor->root->version + 1;
    for (;; tensor = tensor->base) {
        tensor->value = value;
        tensor->version = version;
        if (!tensor->base)
            return true;
        const written_view view = {builder->nodes.items[tensor->view_node], tensor->view_output,
                                   value, tensor->base->value};
        /* Where only meta is wanted, a write matters only if it brings a gradient. */
        const bool matters =
            !builder->options.meta_only || sp_build_meta_of(builder, value)->requires_grad !=
                                               sp_build_meta_of(builder, view.base)->requires_grad;
        if ((value = matters ? undo_view(builder, &view) : view.base) < 0)
            return false;
    }
}

#include "daemon/planner/graph/build_attention.h"

#include "daemon/planner/graph/build_writes.h"
#include "daemon/planner/graph/elements.h"
#include "daemon/planner/graph/masks.h"
#include "daemon/planner/graph/written_attention.h"

#include <math.h>
#include <string.h>

#define PYTORCHS_OP "aten.scaled_dot_product_attention.default"

enum { BATCH, HEADS, LENGTH, WIDTH, RANK };
enum { LONGEST_CHAIN = 8, MOST_ARGUMENTS = 12 };
/* CUDA's kernels: the widest head that flash takes, and the multiple of keys that a mask's rows
 * must start at if it is not to be copied. */
enum { WIDEST_FLASH_HEAD = 256, MASK_ALIGNMENT = 8 };

typedef struct attention {
    int query, key, value, mask, sinks; /* values; the last two may be -1 */
    sp_argument dropout, scale;
    double cap; /* or 0 */
    sp_mask_pattern pattern;
} attention;

static const sp_shape *shape_of(const sp_graph_builder *builder, int value)
{
    return &sp_build_meta_of(builder, value)->shape;
}

static bool is_one(sp_size size)
{
    return sp_size_same(size, sp_constant(1));
}

/* Repeated keys */

/* x of x[..., None, ...].expand(...).reshape(...), if that repeats each entry of `dim`; or -1. */
static int before_expanding(const sp_graph_builder *builder, const sp_node *reshape, int dim)
{
    const sp_node *copy = sp_made_by(builder, reshape->operands[0], " clone contiguous ");
    const sp_node *expand =
        sp_made_by(builder, (copy ? copy : reshape)->operands[0], " expand repeat ");
    int spread = expand ? expand->operands[0] : -1;
    /* Older exports slice each dimension that is given as ":". */
    for (int i = 0; spread >= 0 && i < RANK; i++) {
        const sp_node *slice = sp_made_by(builder, spread, " slice ");
        if (slice && sp_meta_same_type(sp_build_meta_of(builder, slice->operands[0]),
                                       sp_build_meta_of(builder, spread)))
            spread = slice->operands[0];
    }
    const sp_node *unsqueeze = spread < 0 ? NULL : sp_made_by(builder, spread, " unsqueeze ");
    if (!unsqueeze || shape_of(builder, spread)->rank != RANK + 1 ||
        shape_of(builder, expand->outputs[0])->rank != RANK + 1 ||
        sp_named_dim(sp_node_argument(unsqueeze, "dim"), RANK + 1) != dim + 1)
        return -1;
    const sp_shape *before = shape_of(builder, unsqueeze->operands[0]);
    const sp_shape *expanded = shape_of(builder, expand->outputs[0]);
    const sp_shape *after = shape_of(builder, reshape->outputs[0]);
    for (int d = 0; d < RANK; d++)
        if (!sp_size_same(before->dim[d], expanded->dim[d + (d > dim)]) ||
            (d != dim && !sp_size_same(before->dim[d], after->dim[d])))
            return -1;
    return unsqueeze->operands[0];
}

/* The tensor of which `value` has each entry along `dim` several times in a row, or -1. Casts,
 * copies and transposes that came after the repeat are made again. */
static int before_repeating(sp_graph_builder *builder, int value, int dim, int depth)
{
    const sp_node *maker = sp_maker_of(builder, value);
    if (!maker || !maker->operand_count || shape_of(builder, value)->rank != RANK ||
        depth == LONGEST_CHAIN)
        return -1;
    const sp_node node = *maker;
    const int operand = node.operands[0];
    if (sp_op_is_among(node.op_name, " reshape view _unsafe_view flatten "))
        return before_expanding(builder, &node, dim);
    if (strcmp(node.op_name, "aten.repeat_interleave.self_int") == 0)
        return sp_named_dim(sp_node_argument(&node, "dim"), RANK) == dim ? operand : -1;
    const bool copies = sp_op_is_among(node.op_name, " clone contiguous ");
    if (copies || sp_op_is_among(node.op_name, " transpose permute ")) {
        const int from = copies ? dim : sp_dim_before_permuting(&node, RANK, dim);
        const int found = from < 0 ? -1 : before_repeating(builder, operand, from, depth + 1);
        return found < 0 ? -1
                         : sp_build_add(builder, node.op_name, "grouped", node.arguments,
                                        node.argument_count, &found);
    }
    if (!sp_node_is_cast(&node))
        return -1;
    const int found = before_repeating(builder, operand, dim, depth + 1);
    return found < 0 ? -1 : sp_build_cast(builder, found, sp_build_meta_of(builder, value)->dtype);
}

static bool may_stand_for(const sp_graph_builder *builder, int grouped, int repeated)
{
    return grouped >= 0 && !shape_of(builder, grouped)->dim[HEADS].expr &&
           sp_build_meta_of(builder, grouped)->requires_grad ==
               sp_build_meta_of(builder, repeated)->requires_grad;
}

static void group_keys(sp_graph_builder *builder, attention *a)
{
    const int key = before_repeating(builder, a->key, HEADS, 0);
    const int value = key < 0 ? -1 : before_repeating(builder, a->value, HEADS, 0);
    if (!may_stand_for(builder, key, a->key) || !may_stand_for(builder, value, a->value) ||
        !sp_size_same(shape_of(builder, key)->dim[HEADS], shape_of(builder, value)->dim[HEADS]))
        return;
    builder->values.items[a->key].bypassed = builder->values.items[a->value].bypassed = true;
    a->key = key;
    a->value = value;
}

/* What all layers share */

typedef enum shared_form { AS_KEY_MASK, AS_INVERTED_KEY_MASK, AS_SEGMENTS, AS_BIAS } shared_form;

static int add_op(sp_graph_builder *builder, const char *op, const char *name, int operand,
                  const sp_argument *rest, int count)
{
    sp_argument arguments[MOST_ARGUMENTS] = {sp_tensor_argument(0)};
    for (int i = 0; i < count; i++)
        arguments[1 + i] = rest[i];
    return operand < 0 ? -1 : sp_build_add(builder, op, name, arguments, 1 + count, &operand);
}

static sp_argument pair_of(sp_graph_builder *builder, sp_size first, sp_size second)
{
    const sp_argument items[] = {sp_size_argument(first), sp_size_argument(second)};
    return (sp_argument){.kind = SP_ARG_LIST,
                         .list = {2, sp_copy(builder->arena, items, 2, sizeof *items)}};
}

/* Batch x keys, in memory that nobody else writes, so that a runtime may remember its values. */
static int make_vector(sp_graph_builder *builder, int value, shared_form form, sp_size keys)
{
    const sp_meta *meta = sp_build_meta_of(builder, value);
    const sp_node *maker = sp_maker_of(builder, value);
    const bool is_fresh = maker && maker->rule->alias == SP_ALIAS_NONE;
    const sp_argument zero = sp_size_argument(sp_constant(0));
    if (form == AS_INVERTED_KEY_MASK)
        value = add_op(builder, "aten.eq.Scalar", "seen", value, &zero, 1);
    else if (form == AS_KEY_MASK && (meta->dtype != SP_BOOL || !is_fresh))
        value = add_op(builder, "aten.ne.Scalar", "seen", value, &zero, 1);
    else if (!is_fresh)
        value = add_op(builder, "aten.clone.default", "segments", value, NULL, 0);
    if (meta->shape.rank == 2 && sp_size_same(meta->shape.dim[1], keys))
        return value;
    const sp_argument shape = pair_of(builder, sp_constant(-1), keys);
    return add_op(builder, "aten.reshape.default", "rows", value, &shape, 1);
}

/* What PyTorch would make of a boolean mask in each call, and save. */
static int make_bias(sp_graph_builder *builder, int mask, sp_dtype dtype, sp_size keys)
{
    /* Kernels broadcast by themselves, but not along the keys. */
    for (const sp_node *expand; (expand = sp_made_by(builder, mask, " expand "));) {
        const sp_shape *before = shape_of(builder, expand->operands[0]);
        if (before->rank != RANK || !sp_size_same(before->dim[RANK - 1], keys))
            break;
        builder->values.items[mask].bypassed = true;
        mask = expand->operands[0];
    }
    sp_symbols *symbols = builder->symbols;
    const sp_size zero = sp_constant(0);
    const sp_size spare =
        sp_size_mod(symbols, sp_size_sub(symbols, zero, keys), sp_constant(MASK_ALIGNMENT));
    const bool pads = !sp_size_same(spare, zero) && !keys.expr;
    const sp_argument padding = pair_of(builder, zero, spare);
    if (pads)
        mask = add_op(builder, "aten.constant_pad_nd.default", "padded", mask, &padding, 1);
    const sp_argument scalar[] = {{.kind = SP_ARG_LIST},
                                  {.name = "dtype", .kind = SP_ARG_DTYPE, .dtype = dtype}};
    const int operands[] = {mask,
                            add_op(builder, "aten.new_zeros.default", "zero", mask, scalar, 2)};
    const sp_argument choice[] = {
        sp_tensor_argument(0), sp_tensor_argument(1), {.kind = SP_ARG_FLOAT, .real = -INFINITY}};
    const int bias = operands[1] < 0 ? -1
                                     : sp_build_add(builder, "aten.where.ScalarOther", "bias",
                                                    choice, 3, operands);
    const sp_argument range[] = {sp_size_argument(sp_constant(-1)), sp_size_argument(zero),
                                 sp_size_argument(keys)};
    return pads ? add_op(builder, "aten.slice.Tensor", "cut", bias, range, 3) : bias;
}

/* `dtype` is a bias's. Leaves -1 as it is. */
static bool share(sp_graph_builder *builder, int *value, shared_form form, sp_dtype dtype,
                  sp_size keys)
{
    if (*value < 0)
        return true;
    const int key[] = {*value, form, dtype};
    const int number = sp_intern(&builder->mask_forms, key, sizeof key, NULL);
    if (!builder->mask_forms.keys.items[number].value) {
        const int made = form == AS_BIAS ? make_bias(builder, *value, dtype, keys)
                                         : make_vector(builder, *value, form, keys);
        builder->mask_forms.keys.items[number].value =
            sp_copy(builder->arena, &made, 1, sizeof made);
    }
    *value = *(const int *)builder->mask_forms.keys.items[number].value;
    return *value >= 0;
}

/* The call */

static sp_dtype running_dtype(const sp_graph_builder *builder, int value)
{
    const sp_dtype dtype = sp_build_meta_of(builder, value)->dtype;
    return builder->mode.autocast && dtype != SP_FLOAT64 ? builder->mode.autocast : dtype;
}

static bool simplify_mask(sp_graph_builder *builder, attention *a)
{
    const sp_meta *mask = sp_build_meta_of(builder, a->mask);
    sp_shape scores = *shape_of(builder, a->query);
    const sp_size keys = scores.dim[RANK - 1] = shape_of(builder, a->key)->dim[LENGTH];
    const int rank = mask->shape.rank;
    if (mask->requires_grad || rank < 2 ||
        (is_one(mask->shape.dim[rank - 2]) && !builder->options.splits_keys) ||
        !sp_size_same(mask->shape.dim[rank - 1], keys))
        return true;
    sp_mask_pattern *p = &a->pattern;
    if (!sp_recognise_mask(builder, a->mask, &scores, a->sinks >= 0, p))
        return mask->dtype != SP_BOOL ||
               share(builder, &a->mask, AS_BIAS, running_dtype(builder, a->query), keys);
    builder->values.items[a->mask].bypassed = true;
    a->mask = -1;
    return share(builder, &p->keys, p->keys_inverted ? AS_INVERTED_KEY_MASK : AS_KEY_MASK,
                 SP_NO_DTYPE, keys) &&
           share(builder, &p->segments, AS_SEGMENTS, SP_NO_DTYPE, keys);
}

static bool is_grouped(const sp_graph_builder *builder, const attention *a)
{
    return !sp_size_same(shape_of(builder, a->query)->dim[HEADS],
                         shape_of(builder, a->key)->dim[HEADS]);
}

static bool is_merged(const attention *a)
{
    return a->sinks >= 0 || a->cap > 0;
}

/* PyTorch's op gives grouped keys to a fused kernel on CUDA only if flash can take the call. */
static bool suits_pytorchs_op(const sp_graph_builder *builder, const attention *a)
{
    const sp_mask_pattern *p = &a->pattern;
    const sp_shape *query = shape_of(builder, a->query), *value = shape_of(builder, a->value);
    if (is_merged(a) || p->has_lowest || p->keys >= 0 || p->segments >= 0 ||
        (p->has_highest && !sp_size_same(p->highest, sp_constant(0))))
        return false;
    return !is_grouped(builder, a) ||
           (a->mask < 0 && sp_dtype_bytes(running_dtype(builder, a->query)) == 2 &&
            sp_size_same(query->dim[WIDTH], value->dim[WIDTH]) &&
            query->dim[WIDTH].value <= WIDEST_FLASH_HEAD &&
            (!p->has_highest || sp_size_same(query->dim[LENGTH], value->dim[LENGTH])));
}

static void pass(sp_draft_call *call, const char *name, sp_argument argument)
{
    argument.name = name;
    ((sp_argument *)call->arguments)[call->argument_count++] = argument;
}

static void pass_tensor(sp_graph_builder *builder, sp_draft_call *call, const char *name, int value)
{
    if (value < 0)
        return;
    pass(call, name, sp_tensor_argument(call->operand_count));
    call->objects[call->operand_count] = sp_build_new_tensor(builder, value, NULL);
    call->operands[call->operand_count++] = value;
}

static void write_call(sp_graph_builder *builder, const attention *a, sp_draft_call *call)
{
    const sp_mask_pattern *p = &a->pattern;
    call->argument_count = call->operand_count = 0;
    call->arguments = SP_NEW(builder->scratch, sp_argument, MOST_ARGUMENTS);
    call->operands = SP_NEW(builder->scratch, int, MOST_ARGUMENTS);
    call->objects = SP_NEW(builder->scratch, sp_object *, MOST_ARGUMENTS);
    pass_tensor(builder, call, "query", a->query);
    pass_tensor(builder, call, "key", a->key);
    pass_tensor(builder, call, "value", a->value);
    pass_tensor(builder, call, "attn_mask", a->mask);
    pass_tensor(builder, call, "sinks", a->sinks);
    if (a->cap > 0)
        pass(call, "cap", (sp_argument){.kind = SP_ARG_FLOAT, .real = a->cap});
    if (!is_merged(a))
        pass(call, "dropout_p", a->dropout);
    pass(call, "scale", a->scale);
    if (suits_pytorchs_op(builder, a)) {
        pass(call, "is_causal", (sp_argument){.kind = SP_ARG_BOOL, .flag = p->has_highest});
        pass(call, "enable_gqa",
             (sp_argument){.kind = SP_ARG_BOOL, .flag = is_grouped(builder, a)});
        return;
    }
    call->op = sp_build_op(builder, is_merged(a) ? SP_MERGED_ATTENTION_OP : SP_ATTENTION_OP);
    pass_tensor(builder, call, "key_mask", p->keys);
    pass_tensor(builder, call, "segments", p->segments);
    if (p->has_lowest)
        pass(call, "lowest", sp_size_argument(p->lowest));
    if (p->has_highest)
        pass(call, "highest", sp_size_argument(p->highest));
}

/* Fused kernels take four dimensions, and broadcast none of them. */
static bool has_usual_shapes(const sp_graph_builder *builder, const attention *a, bool may_group)
{
    const sp_shape *query = shape_of(builder, a->query), *key = shape_of(builder, a->key);
    const sp_shape *value = shape_of(builder, a->value);
    bool usual = query->rank == RANK && key->rank == RANK && value->rank == RANK;
    for (int d = 0; usual && d < RANK; d++)
        usual = query->dim[d].value > 0 && key->dim[d].value > 0 && value->dim[d].value > 0 &&
                (d == WIDTH || sp_size_same(key->dim[d], value->dim[d]));
    return usual && sp_size_same(query->dim[BATCH], key->dim[BATCH]) &&
           (may_group || !is_grouped(builder, a)) && !sp_dims_from_data(builder->symbols, query) &&
           !sp_dims_from_data(builder->symbols, key);
}

/* Kernels hide a key before they scale its score, and minus infinity must stay that. */
static bool has_positive_scale(const attention *a)
{
    return a->scale.kind == SP_ARG_NONE || (a->scale.kind == SP_ARG_FLOAT && a->scale.real > 0) ||
           (a->scale.kind == SP_ARG_INT && sp_size_range(a->scale.integer).low > 0);
}

/* False for a call that is better left to its rule: an unusual one, or one that PyTorch refuses. */
static bool read_call(sp_graph_builder *builder, const sp_draft_call *call, attention *a)
{
    const sp_meta **metas = SP_NEW(builder->scratch, const sp_meta *, call->operand_count);
    for (int i = 0; i < call->operand_count; i++)
        metas[i] = sp_build_meta_of(builder, call->operands[i]);
    sp_call bound = {call->op->op, call->argument_count, call->operand_count, call->arguments,
                     metas};
    sp_error ignored;
    if (!sp_op_bind(builder->scratch, &bound, &ignored))
        return false;
    int values[4];
    for (int i = 0; i < 4; i++) {
        const sp_argument *argument = &bound.arguments[i];
        if (argument->kind != SP_ARG_TENSOR && (i < 3 || argument->kind != SP_ARG_NONE))
            return false;
        values[i] = argument->kind == SP_ARG_TENSOR ? call->operands[argument->operand] : -1;
    }
    const sp_node named = {.argument_count = bound.argument_count, .arguments = bound.arguments};
    const bool is_causal = sp_node_argument(&named, "is_causal")->flag;
    *a = (attention){.query = values[0],
                     .key = values[1],
                     .value = values[2],
                     .mask = values[3],
                     .sinks = -1,
                     .dropout = *sp_node_argument(&named, "dropout_p"),
                     .scale = *sp_node_argument(&named, "scale"),
                     .pattern = {.has_highest = is_causal, .keys = -1, .segments = -1}};
    return !(is_causal && a->mask >= 0) && has_positive_scale(a) &&
           has_usual_shapes(builder, a, sp_node_argument(&named, "enable_gqa")->flag);
}

/* `call` is a product, which may be the last step of attention that is written out. */
static bool fuse_written(sp_graph_builder *builder, sp_draft_call *call)
{
    const sp_argument *first = call->arguments;
    if (call->argument_count != 2 || call->operand_count != 2 || first->kind != SP_ARG_TENSOR ||
        first->operand != 0 || (first->name && strcmp(first->name, "self") != 0))
        return true;
    const sp_dtype dtype = running_dtype(builder, call->operands[1]);
    sp_written_attention written;
    if (running_dtype(builder, call->operands[0]) != dtype ||
        !sp_recognise_written_attention(builder, call->operands[0], dtype, &written))
        return true;
    attention a = {.query = written.query,
                   .key = written.key,
                   .value = call->operands[1],
                   .mask = written.mask,
                   .sinks = written.sinks,
                   .scale = {.kind = SP_ARG_FLOAT, .real = written.scale},
                   .cap = written.cap,
                   .pattern = {.keys = -1, .segments = -1}};
    if (!has_usual_shapes(builder, &a, false) || running_dtype(builder, a.query) != dtype ||
        running_dtype(builder, a.key) != dtype)
        return true;
    if (a.mask >= 0 && !simplify_mask(builder, &a))
        return false;
    if (a.mask >= 0)
        return true;
    group_keys(builder, &a);
    sp_bypass_written_attention(builder, &written);
    write_call(builder, &a, call);
    return true;
}

bool sp_build_simplify_attention(sp_graph_builder *builder, sp_draft_call *call)
{
    if (builder->options.version >= 2 && !call->op->user_rule &&
        strcmp(call->op->name, "aten.matmul.default") == 0)
        return fuse_written(builder, call);
    attention a;
    if (!builder->options.simplifies_attention || call->op->user_rule ||
        strcmp(call->op->name, PYTORCHS_OP) != 0 || !read_call(builder, call, &a))
        return true;
    const attention written = a;
    group_keys(builder, &a);
    if (a.mask >= 0 && !simplify_mask(builder, &a))
        return false;
    if (a.key != written.key || a.mask != written.mask || !suits_pytorchs_op(builder, &a))
        write_call(builder, &a, call);
    return true;
}

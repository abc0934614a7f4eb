/* Outputs, factors and the other parts of a rule under construction. */
#include "daemon/planner/ops/builder.h"

#include <string.h>

enum { MAX_OUTPUTS = 65536 };

sp_tensor *sp_rule_output(sp_builder *b, sp_dtype dtype)
{
    sp_require(b, b->outputs.count < MAX_OUTPUTS, "an op may have at most %d results", MAX_OUTPUTS);
    sp_tensor *y = SP_NEW(b->arena, sp_tensor, 1);
    y->name = "the result";
    y->dtype = dtype;
    y->operand = -1;
    return *SP_PUSH(b->arena, &b->outputs) = y;
}

sp_tensor *sp_rule_output_like(sp_builder *b, const sp_tensor *t, sp_dtype dtype)
{
    sp_tensor *y = sp_rule_output(b, dtype);
    y->rank = t->rank;
    memcpy(y->size, t->size, sizeof y->size);
    memcpy(y->rule.dim, t->rule.dim, sizeof y->rule.dim);
    return y;
}

sp_tensor *sp_rule_along(sp_builder *b, sp_tensor *x, sp_dtype dtype, sp_dim_set dims,
                         sp_factor_kind kind)
{
    sp_tensor *y = sp_rule_output(b, dtype);
    for (int d = 0; d < x->rank; d++)
        sp_rule_carry(b, x, d, y, dims >> d & 1 ? kind : SP_FACTOR_PASS);
    return y;
}

sp_tensor *sp_rule_elementwise(sp_builder *b, sp_tensor *x, sp_dtype dtype)
{
    return sp_rule_along(b, x, dtype, 0, SP_FACTOR_PASS);
}

int sp_rule_factor(sp_builder *b, sp_size size, sp_factor_kind kind)
{
    sp_require(b, b->factor_count < SP_MAX_FACTORS, "an op may have at most %d distinct dimensions",
               SP_MAX_FACTORS);
    b->factors[b->factor_count] = (sp_factor){.size = size, .kind = kind};
    return b->factor_count++;
}

void sp_rule_bind(sp_tensor *t, int dim, int factor)
{
    if (t)
        t->rule.dim[dim].factor[t->rule.dim[dim].count++] = (uint8_t)factor;
}

int sp_rule_dim(sp_builder *b, sp_tensor *t, int dim, sp_factor_kind kind)
{
    const int factor = sp_rule_factor(b, t->size[dim], kind);
    sp_rule_bind(t, dim, factor);
    return factor;
}

void sp_rule_match(sp_builder *b, sp_tensor *t, int dim, int factor)
{
    sp_require_size(b, t, dim, b->factors[factor].size);
    sp_rule_bind(t, dim, factor);
}

void sp_rule_align(sp_builder *b, sp_tensor *t, int dim, const sp_tensor *to, int to_dim)
{
    if (!t)
        return;
    sp_require(b, sp_equal(b, t->size[dim], to->size[to_dim]),
               "dimension %d of %s %s must equal dimension %d of %s %s", dim, t->name,
               sp_tensor_shape_text(b, t), to_dim, to->name, sp_tensor_shape_text(b, to));
    t->rule.dim[dim] = to->rule.dim[to_dim];
}

/* Asks as little as it can of symbols, since each question may become a guard. */
static bool broadcasts_to(sp_builder *b, sp_size size, sp_size wanted)
{
    return size.value == 1 && !sp_size_same(size, wanted) && (!size.expr || wanted.value != 1) &&
           sp_is(b, size, 1);
}

void sp_rule_align_broadcast(sp_builder *b, sp_tensor *t, const sp_tensor *to)
{
    for (int d = 0; t && d < t->rank; d++) {
        const int to_dim = d + to->rank - t->rank;
        if (to_dim >= 0 && broadcasts_to(b, t->size[d], to->size[to_dim]))
            continue;
        sp_require(b, to_dim >= 0 && sp_equal(b, t->size[d], to->size[to_dim]),
                   "%s %s does not broadcast to %s", t->name, sp_tensor_shape_text(b, t),
                   sp_tensor_shape_text(b, to));
        t->rule.dim[d] = to->rule.dim[to_dim];
    }
}

int sp_rule_extend(sp_builder *b, sp_tensor *y, sp_size size)
{
    sp_require(b, y->rank < SP_MAX_RANK, "a tensor may have at most %d dimensions", SP_MAX_RANK);
    sp_require(b, size.value >= 0, "dimension %d of the result would have the negative size %s",
               y->rank, sp_show(b, size));
    y->size[y->rank] = size;
    return y->rank++;
}

int sp_rule_append(sp_builder *b, sp_tensor *y, int factor)
{
    sp_rule_bind(y, sp_rule_extend(b, y, b->factors[factor].size), factor);
    return factor;
}

int sp_rule_append_pair(sp_builder *b, sp_tensor *y, int major, int minor)
{
    const int dim =
        sp_rule_extend(b, y, sp_times(b, b->factors[major].size, b->factors[minor].size));
    sp_rule_bind(y, dim, major);
    sp_rule_bind(y, dim, minor);
    return minor;
}

int sp_rule_carry(sp_builder *b, sp_tensor *x, int dim, sp_tensor *y, sp_factor_kind kind)
{
    return sp_rule_append(b, y, sp_rule_dim(b, x, dim, kind));
}

sp_factor_set sp_rule_pass(sp_builder *b, sp_tensor *x, int first, int end, sp_tensor *y)
{
    sp_factor_set factors = 0;
    for (int d = first; d < end; d++)
        factors |= sp_only(sp_rule_carry(b, x, d, y, SP_FACTOR_PASS));
    return factors;
}

void sp_rule_resize(sp_builder *b, sp_tensor *x, int dim, sp_tensor *y, sp_size size)
{
    const int source = sp_rule_dim(b, x, dim, SP_FACTOR_WHOLE);
    int factor = source;
    if (!sp_size_same(size, x->size[dim])) {
        factor = sp_rule_factor(b, size, SP_FACTOR_WHOLE);
        b->factors[factor].sources = sp_only(source);
    }
    sp_rule_append(b, y, factor);
}

/* Adds the dimension that lies `back` from the end of each tensor. */
static void broadcast_dim(sp_builder *b, sp_tensor *const *tensors, int count, int back,
                          sp_tensor *y)
{
    const sp_tensor *widest = NULL;
    sp_size size = sp_constant(1);
    for (int i = 0; i < count; i++) {
        const sp_tensor *t = tensors[i];
        if (!t || t->rank < back)
            continue;
        const sp_size own = t->size[t->rank - back];
        if (!widest || (size.value == 1 && (own.value != 1 || own.expr))) {
            widest = t;
            size = own;
        }
    }
    const int factor = sp_rule_append(b, y, sp_rule_factor(b, size, SP_FACTOR_PASS));
    for (int i = 0; widest && i < count; i++) {
        sp_tensor *t = tensors[i];
        if (!t || t->rank < back || broadcasts_to(b, t->size[t->rank - back], size))
            continue;
        sp_require(b, sp_equal(b, t->size[t->rank - back], size),
                   "%s %s and %s %s do not broadcast", widest->name,
                   sp_tensor_shape_text(b, widest), t->name, sp_tensor_shape_text(b, t));
        sp_rule_bind(t, t->rank - back, factor);
    }
}

void sp_rule_broadcast(sp_builder *b, sp_tensor *const *tensors, int count, int except,
                       sp_tensor *y)
{
    int rank = 0;
    for (int i = 0; i < count; i++)
        if (tensors[i] && tensors[i]->rank > rank)
            rank = tensors[i]->rank;
    for (int back = rank; back > except; back--)
        broadcast_dim(b, tensors, count, back, y);
}

sp_factor_set sp_rule_factors_of_dim(const sp_tensor *t, int dim)
{
    return sp_factors_of_dim(&t->rule.dim[dim]);
}

sp_factor_set sp_rule_factors_of(const sp_tensor *t)
{
    sp_factor_set factors = 0;
    for (int d = 0; t && d < t->rank; d++)
        factors |= sp_rule_factors_of_dim(t, d);
    return factors;
}

void sp_rule_no_empty_shard(sp_builder *b, sp_factor_set factors)
{
    for (int f = 0; f < b->factor_count; f++)
        if (factors & sp_only(f))
            b->factors[f].no_empty_shard = true;
}

void sp_rule_keep_whole(sp_builder *b, sp_factor_set factors)
{
    for (int f = 0; f < b->factor_count; f++)
        if (factors & sp_only(f))
            b->factors[f].kind = SP_FACTOR_WHOLE;
}

void sp_rule_linear_in(sp_builder *b, sp_tensor *const *tensors, int count)
{
    uint64_t set = 0;
    for (int i = 0; i < count; i++) {
        const sp_tensor *t = tensors[i];
        if (!t)
            continue;
        if (t->operand < 0 || t->operand >= 64 || !sp_is_floating(t->dtype))
            return;
        set |= (uint64_t)1 << t->operand;
    }
    if (set)
        *SP_PUSH(b->arena, &b->linear) = set;
}

void sp_rule_pointwise_kernel(sp_builder *b)
{
    b->rule->kernel = SP_KERNEL_POINTWISE;
    b->rule->result_order = SP_ORDER_AS_OPERAND;
}

void sp_rule_product_kernel(sp_builder *b, const sp_tensor *x, const sp_tensor *w,
                            sp_factor_set contracted)
{
    if (!contracted || x->is_number || w->is_number)
        return;
    b->rule->kernel = SP_KERNEL_PRODUCT;
    b->rule->product =
        (sp_product){.left = x->operand,
                     .right = w->operand,
                     .batch = sp_rule_factors_of(x) & sp_rule_factors_of(w) & ~contracted,
                     .contracted = contracted};
}

void sp_rule_view(sp_builder *b, sp_tensor *x, sp_alias alias)
{
    b->rule->alias = x->operand == 0 ? alias : SP_ALIAS_NONE;
    sp_rule_linear(b, x);
}

void sp_rule_add_once(sp_builder *b, const sp_tensor *t, sp_factor_set factors)
{
    const bool sums_floats = b->outputs.count == 0 || sp_is_floating(b->outputs.items[0]->dtype);
    if (t && sp_is_floating(t->dtype) && sums_floats && !t->is_number)
        sp_rule_rewrite(b, SP_REWRITE_ADD_ONCE, factors, t->name);
    else if (t) /* an integer cannot be divided among the ranks */
        sp_rule_keep_whole(b, factors);
}

void sp_rule_count_flops(sp_builder *b, sp_factor_set factors)
{
    double flops = 2;
    for (int f = 0; f < b->factor_count; f++)
        if (factors & sp_only(f))
            flops *= (double)b->factors[f].size.value;
    b->rule->flops += flops;
}

void sp_rule_save(sp_tensor *t)
{
    if (t)
        t->rule.saved = true;
}

void sp_rule_save_for(sp_tensor *t, const sp_tensor *user)
{
    if (user && user->requires_grad)
        sp_rule_save(t);
}

void sp_rule_save_like(sp_builder *b, const sp_tensor *t, sp_dtype dtype)
{
    sp_rule_scratch(b, sp_rule_factors_of(t), sp_dtype_bytes(dtype), SP_SCRATCH_SAVED);
}

void sp_rule_temporary_like(sp_builder *b, const sp_tensor *t, sp_dtype dtype)
{
    sp_rule_scratch(b, sp_rule_factors_of(t), sp_dtype_bytes(dtype), SP_SCRATCH_FORWARD);
}

void sp_rule_backward_temporaries(sp_builder *b, const sp_tensor *t, int count)
{
    sp_rule_scratch(b, sp_rule_factors_of(t), count * sp_dtype_bytes(t->dtype),
                    SP_SCRATCH_BACKWARD);
}

void sp_rule_intermediate(sp_builder *b, sp_factor_set factors, int element_bytes)
{
    sp_rule_scratch(b, factors, element_bytes,
                    sp_rule_has_backward(b) ? SP_SCRATCH_SAVED : SP_SCRATCH_FORWARD);
}

bool sp_rule_has_backward(const sp_builder *b)
{
    for (int i = 0; i < b->call->operand_count; i++)
        if (b->operands[i].requires_grad && !b->operands[i].rule.no_gradient)
            return true;
    return false;
}

sp_size sp_slice_bound(sp_builder *b, sp_size bound, sp_size size)
{
    if (sp_always(bound, INT64_MAX))
        return size;
    if (sp_at_least(b, bound, 0))
        return sp_at_most(b, bound, size) ? bound : size;
    const sp_size from_end = sp_plus(b, bound, size);
    return sp_at_least(b, from_end, 0) ? from_end : sp_constant(0);
}

sp_size sp_tensor_elements(sp_builder *b, const sp_tensor *t, int first, int end)
{
    sp_size elements = sp_constant(1);
    for (int d = first; d < end; d++)
        if (sp_always(t->size[d], 0))
            return t->size[d];
    for (int d = first; d < end; d++)
        elements = sp_times(b, elements, t->size[d]);
    return elements;
}

bool sp_tensor_is_empty(const sp_tensor *t)
{
    for (int d = 0; d < t->rank; d++)
        if (t->size[d].value == 0)
            return true;
    return false;
}

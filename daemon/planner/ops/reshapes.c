/* Ops that keep the elements in order and cut them into other dimensions, and their kin. */
#include "daemon/planner/ops/builder.h"

/* A place in a shape: the part of dimension `dim` that no factor covers yet. */
typedef struct cursor {
    sp_tensor *t;
    int dim;
    sp_size rest;
} cursor;

/* Moves on to a dimension with something left. False at the end. */
static bool advance(cursor *c)
{
    while (sp_always(c->rest, 1) && c->dim + 1 < c->t->rank)
        c->rest = c->t->size[++c->dim];
    return !sp_always(c->rest, 1);
}

static void take(sp_builder *b, cursor *c, int factor)
{
    const sp_size size = b->factors[factor].size;
    sp_require(b, c->t->rule.dim[c->dim].count < SP_MAX_RANK,
               "a dimension may be cut into at most %d factors", SP_MAX_RANK);
    sp_rule_bind(c->t, c->dim, factor);
    c->rest = sp_size_same(c->rest, size) ? sp_constant(1) : sp_over(b, c->rest, size);
}

/* For all values of the symbols, so that the choice of factors adds no guard. */
static bool always_divides(sp_builder *b, sp_size divisor, sp_size size)
{
    return sp_size_same(divisor, size) ||
           (size.value % divisor.value == 0 &&
            sp_size_same(sp_times(b, sp_over(b, size, divisor), divisor), size));
}

/* Dimensions whose borders do not line up, as in [6, 4] to [4, 6], share only a leading factor.
 * The rest is whole, up to the next common border. */
static void bind_tangle(sp_builder *b, cursor *from, cursor *to)
{
    const int64_t common = sp_gcd(from->rest.value, to->rest.value);
    if (common > 1 && !from->rest.expr && !to->rest.expr) {
        const int factor = sp_rule_factor(b, sp_constant(common), SP_FACTOR_PASS);
        b->factors[factor].even_only = true;
        take(b, from, factor);
        take(b, to, factor);
    }
    sp_size from_elements = sp_constant(1), to_elements = sp_constant(1);
    sp_factor_set sources = 0, made = 0;
    do {
        const bool from_is_next =
            advance(from) && (from_elements.value <= to_elements.value || !advance(to));
        if (!from_is_next && !advance(to))
            break;
        cursor *c = from_is_next ? from : to;
        sp_size *elements = from_is_next ? &from_elements : &to_elements;
        const int factor = sp_rule_factor(b, c->rest, SP_FACTOR_WHOLE);
        *(from_is_next ? &sources : &made) |= sp_only(factor);
        *elements = sp_times(b, *elements, c->rest);
        take(b, c, factor);
    } while (!sp_size_same(from_elements, to_elements));
    for (int f = 0; f < b->factor_count; f++)
        if (made & sp_only(f))
            b->factors[f].sources = sources;
}

/* Binds two shapes of as many elements to their common refinement. */
static void bind_reshape(sp_builder *b, sp_tensor *x, sp_tensor *y, sp_alias alias)
{
    sp_rule_view(b, x, alias);
    if (sp_tensor_is_empty(x) || sp_tensor_is_empty(y))
        return;
    cursor from = {x, -1, sp_constant(1)}, to = {y, -1, sp_constant(1)};
    while (advance(&from) && advance(&to)) {
        const bool from_is_part = always_divides(b, from.rest, to.rest);
        if (!from_is_part && !always_divides(b, to.rest, from.rest)) {
            bind_tangle(b, &from, &to);
            continue;
        }
        const int factor = sp_rule_factor(b, from_is_part ? from.rest : to.rest, SP_FACTOR_PASS);
        take(b, &from, factor);
        take(b, &to, factor);
    }
}

/* Adds dimensions of the sizes that argument `name` lists, where one -1 takes what is left. */
static void extend_by_sizes(sp_builder *b, sp_tensor *y, const char *name, sp_size elements)
{
    const sp_sizes sizes = sp_arg_sizes(b, name);
    const int first = y->rank;
    int open = -1;
    for (int i = 0; i < sizes.count; i++) {
        const bool is_open = sp_always(sizes.at[i], -1);
        sp_require(b, !is_open || open < 0, "only one entry of %s may be -1", name);
        const int dim = sp_rule_extend(b, y, is_open ? sp_constant(1) : sizes.at[i]);
        if (is_open)
            open = dim;
    }
    const sp_size listed = sp_tensor_elements(b, y, first, y->rank);
    if (open < 0) {
        sp_require(b, sp_equal(b, listed, elements), "%s makes %s elements, but there are %s", name,
                   sp_show(b, listed), sp_show(b, elements));
        return;
    }
    sp_require(b, listed.value != 0 && sp_size_divides(b->symbols, listed, elements),
               "no size fits the -1 in %s: the others make %s elements, and there are %s", name,
               sp_show(b, listed), sp_show(b, elements));
    y->size[open] = sp_over(b, elements, listed);
}

static void extend_like(sp_builder *b, sp_tensor *y, const sp_tensor *x, int first, int end)
{
    for (int d = first; d < end; d++)
        sp_rule_extend(b, y, x->size[d]);
}

/* The variant of a row that reshapes is its sp_alias. */
static void reshape_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *y = sp_rule_output(b, x->dtype);
    const char *name = b->call->arguments[1].name;
    extend_by_sizes(b, y, name, sp_tensor_elements(b, x, 0, x->rank));
    bind_reshape(b, x, y, (sp_alias)b->variant);
    sp_rule_rewrite(b, SP_REWRITE_LOCAL_SHAPE, SP_ALL_FACTORS, name);
}

static void reshape_as_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *model = sp_arg_at(b, 1), *y = sp_rule_output(b, x->dtype);
    extend_like(b, y, model, 0, model->rank);
    sp_require(
        b, sp_equal(b, sp_tensor_elements(b, x, 0, x->rank), sp_tensor_elements(b, y, 0, y->rank)),
        "self %s and other %s differ in their numbers of elements", sp_tensor_shape_text(b, x),
        sp_tensor_shape_text(b, y));
    bind_reshape(b, x, y, (sp_alias)b->variant);
    for (int d = 0; d < y->rank; d++)
        sp_rule_align(b, model, d, y, d);
    model->rule.no_gradient = true;
}

static void flatten_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *y = sp_rule_output(b, x->dtype);
    const int first = sp_arg_dim(b, "start_dim", x->rank);
    const int last =
        sp_wrap_dim(b, sp_arg_given(b, "end_dim") ? sp_arg_int(b, "end_dim") : -1, x->rank);
    sp_require(b, first <= last, "start_dim %d is after end_dim %d", first, last);
    extend_like(b, y, x, 0, first);
    sp_rule_extend(b, y, sp_tensor_elements(b, x, first, x->rank ? last + 1 : 0));
    extend_like(b, y, x, last + 1, x->rank);
    bind_reshape(b, x, y, (sp_alias)b->variant);
}

static void unflatten_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *y = sp_rule_output(b, x->dtype);
    sp_require_rank(b, x, 1, SP_MAX_RANK);
    sp_require(b, sp_arg_sizes(b, "sizes").count > 0, "sizes must not be empty");
    const int dim = sp_arg_dim(b, "dim", x->rank);
    extend_like(b, y, x, 0, dim);
    extend_by_sizes(b, y, "sizes", x->size[dim]);
    extend_like(b, y, x, dim + 1, x->rank);
    bind_reshape(b, x, y, (sp_alias)b->variant);
    sp_rule_rewrite(b, SP_REWRITE_LOCAL_SHAPE, SP_ALL_FACTORS, "sizes", dim);
}

/* The same bytes as another dtype: the last dimension grows or shrinks to match. */
static void reinterpret_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    const sp_dtype dtype = sp_arg_dtype(b, "dtype", x->dtype);
    x->rule.no_gradient = true;
    b->rule->alias = x->is_number ? SP_ALIAS_NONE : SP_ALIAS_VIEW;
    if (sp_dtype_bytes(dtype) == sp_dtype_bytes(x->dtype)) {
        sp_rule_elementwise(b, x, dtype);
        return;
    }
    sp_require_rank(b, x, 1, SP_MAX_RANK);
    const int last = x->rank - 1;
    const sp_size bytes = sp_times(b, x->size[last], sp_constant(sp_dtype_bytes(x->dtype)));
    const sp_size width = sp_constant(sp_dtype_bytes(dtype));
    sp_require(b, sp_size_divides(b->symbols, width, bytes),
               "the last dimension's %s bytes are no whole number of %s", sp_show(b, bytes),
               sp_dtype_name(dtype));
    sp_tensor *y = sp_rule_output(b, dtype);
    sp_rule_no_empty_shard(b, sp_rule_pass(b, x, 0, last, y));
    sp_rule_resize(b, x, last, y, sp_over(b, bytes, width));
}

/* Binds x's dimension to a passed factor times `block`, and returns the former. */
static int divide_dim(sp_builder *b, sp_tensor *x, int dim, sp_size block)
{
    sp_require(b, sp_size_divides(b->symbols, block, x->size[dim]),
               "dimension %d of self %s must be a multiple of %s", dim, sp_tensor_shape_text(b, x),
               sp_show(b, block));
    const int factor = sp_rule_factor(b, sp_over(b, x->size[dim], block), SP_FACTOR_PASS);
    sp_rule_bind(x, dim, factor);
    return factor;
}

enum { UNSHUFFLE = 1 };

/* [c * r * r, h, w] to [c, h * r, w * r], or back */
static void pixel_shuffle_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *y = sp_rule_output(b, x->dtype);
    const sp_size r = sp_arg_size(b, b->call->arguments[1].name);
    sp_require_rank(b, x, 3, SP_MAX_RANK);
    sp_require(b, r.value > 0, "the factor must be positive");
    const int channel = x->rank - 3;
    const int within[] = {sp_rule_factor(b, r, SP_FACTOR_WHOLE),
                          sp_rule_factor(b, r, SP_FACTOR_WHOLE)};
    sp_rule_pass(b, x, 0, channel, y);
    const bool unshuffle = b->variant & UNSHUFFLE;
    const sp_size area = sp_times(b, r, r);
    if (unshuffle) {
        sp_rule_carry(b, x, channel, y, SP_FACTOR_PASS);
        y->size[channel] = sp_times(b, y->size[channel], area);
    } else {
        sp_rule_append(b, y, divide_dim(b, x, channel, area));
    }
    for (int i = 0; i < 2; i++) {
        const int dim = channel + 1 + i;
        sp_rule_bind(unshuffle ? y : x, channel, within[i]);
        if (unshuffle) {
            sp_rule_append(b, y, divide_dim(b, x, dim, r));
            sp_rule_bind(x, dim, within[i]);
        } else {
            sp_rule_append_pair(b, y, sp_rule_dim(b, x, dim, SP_FACTOR_PASS), within[i]);
        }
    }
    sp_rule_no_empty_shard(b, SP_ALL_FACTORS);
    sp_rule_linear(b, x);
}

/* Channels [groups, n] become [n, groups]. */
static void channel_shuffle_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *y = sp_rule_output(b, x->dtype);
    const sp_size groups = sp_arg_size(b, "groups");
    sp_require_rank(b, x, 3, SP_MAX_RANK);
    sp_require(b, groups.value > 0, "groups must be positive");
    sp_rule_pass(b, x, 0, 1, y);
    const int group = sp_rule_factor(b, groups, SP_FACTOR_WHOLE);
    sp_rule_bind(x, 1, group);
    sp_rule_append_pair(b, y, divide_dim(b, x, 1, groups), group);
    sp_rule_pass(b, x, 2, x->rank, y);
    sp_rule_no_empty_shard(b, SP_ALL_FACTORS);
    sp_rule_linear(b, x);
}

static const sp_op_row rows[] = {
    {"view(Tensor self, SymInt[] size)", reshape_rule, SP_ALIAS_VIEW},
    {"reshape(Tensor self, SymInt[] shape)", reshape_rule, SP_ALIAS_IF_DENSE},
    {"_unsafe_view(Tensor self, SymInt[] size)", reshape_rule, SP_ALIAS_IF_DENSE},
    {"view_copy(Tensor self, SymInt[] size)", reshape_rule, SP_ALIAS_NONE},
    {"view_as(Tensor self, Tensor other)", reshape_as_rule, SP_ALIAS_VIEW},
    {"reshape_as(Tensor self, Tensor other)", reshape_as_rule, SP_ALIAS_IF_DENSE},
    {"flatten.using_ints(Tensor self, int start_dim=0, int end_dim=-1)", flatten_rule,
     SP_ALIAS_IF_DENSE},
    {"ravel(Tensor self)", flatten_rule, SP_ALIAS_IF_DENSE},
    {"unflatten.int(Tensor self, int dim, SymInt[] sizes)", unflatten_rule, SP_ALIAS_VIEW},
    {"view.dtype(Tensor self, ScalarType dtype)", reinterpret_rule},
    {"pixel_shuffle(Tensor self, int upscale_factor)", pixel_shuffle_rule},
    {"pixel_unshuffle(Tensor self, int downscale_factor)", pixel_shuffle_rule, UNSHUFFLE},
    {"channel_shuffle(Tensor self, SymInt groups)", channel_shuffle_rule},
};
SP_FAMILY(reshapes, "Reshapes", rows);

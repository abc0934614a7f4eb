/* Ops that cut, pad, shift or mask dimensions by position. */
#include "daemon/planner/ops/builder.h"

/* x with one dimension cut or grown to `size`. */
static sp_tensor *resized(sp_builder *b, sp_tensor *x, int dim, sp_size size, sp_dtype dtype)
{
    sp_tensor *y = sp_rule_output(b, dtype);
    sp_rule_pass(b, x, 0, dim, y);
    sp_rule_resize(b, x, dim, y, size);
    sp_rule_pass(b, x, dim + 1, x->rank, y);
    return y;
}

/* A part of a dimension is contiguous only if nothing comes before that dimension. */
static sp_alias part_alias(const sp_tensor *x, int dim)
{
    for (int d = 0; d < dim; d++)
        if (!sp_always(x->size[d], 1))
            return SP_ALIAS_STRIDED;
    return SP_ALIAS_VIEW;
}

static int cut_dim(sp_builder *b, const sp_tensor *x)
{
    sp_require_rank(b, x, 1, SP_MAX_RANK);
    return sp_arg_dim(b, "dim", x->rank);
}

static sp_size slice_length(sp_builder *b, sp_size size)
{
    const sp_size step = sp_arg_size(b, "step"), zero = sp_constant(0), one = sp_constant(1);
    sp_require(b, step.value > 0, "step must be positive");
    const sp_size start = sp_slice_bound(b, sp_arg_size(b, "start"), size);
    const sp_size end =
        sp_arg_given(b, "end") ? sp_slice_bound(b, sp_arg_size(b, "end"), size) : size;
    if (!sp_at_most(b, start, end))
        return zero;
    const sp_size span = sp_minus(b, end, start);
    if (span.expr)
        return sp_over_up(b, span, step);
    return sp_plus(b, sp_over(b, sp_minus(b, span, one), step), one);
}

/* Whether the slice's arguments take all of any shard, too. */
static bool takes_all(sp_builder *b, sp_size size, sp_size length)
{
    return sp_size_same(size, length) && sp_always(sp_arg_size(b, "step"), 1);
}

static void slice_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    const int dim = cut_dim(b, x);
    const sp_size length = slice_length(b, x->size[dim]);
    if (takes_all(b, x->size[dim], length)) {
        sp_rule_elementwise(b, x, x->dtype);
        sp_rule_view(b, x, SP_ALIAS_VIEW);
        return;
    }
    resized(b, x, dim, length, x->dtype);
    sp_rule_view(b, x, sp_arg_size(b, "step").value > 1 ? SP_ALIAS_STRIDED : part_alias(x, dim));
}

/* The tensor that is written into a part of x. */
static sp_tensor *written_part(sp_builder *b, const sp_tensor *x)
{
    sp_tensor *part = sp_arg_at(b, 1);
    if (!sp_is_floating(x->dtype))
        sp_require_no_gradient(b, part);
    return part;
}

static void slice_scatter_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *part = written_part(b, x);
    const int dim = cut_dim(b, x);
    const sp_size length = slice_length(b, x->size[dim]);
    const bool all = takes_all(b, x->size[dim], length);
    sp_rule_along(b, x, x->dtype, all ? 0 : 1U << dim, SP_FACTOR_WHOLE);
    sp_require_rank(b, part, x->rank, x->rank);
    sp_require_size(b, part, dim, length);
    for (int d = 0; d < x->rank; d++)
        if (d != dim || all)
            sp_rule_align(b, part, d, x, d);
    sp_rule_linear(b, x, part);
}

static void narrow_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    const int dim = cut_dim(b, x);
    const sp_size length = sp_arg_size(b, "length"), given = sp_arg_size(b, "start");
    const sp_size start = sp_at_least(b, given, 0) ? given : sp_plus(b, given, x->size[dim]);
    sp_require(b,
               sp_at_least(b, start, 0) && sp_at_least(b, length, 0) &&
                   sp_at_most(b, sp_plus(b, start, length), x->size[dim]),
               "%s elements from %s on are not within dimension %d of self %s", sp_show(b, length),
               sp_show(b, given), dim, sp_tensor_shape_text(b, x));
    resized(b, x, dim, length, x->dtype);
    sp_rule_view(b, x, part_alias(x, dim));
}

static int selected_dim(sp_builder *b, const sp_tensor *x)
{
    const int dim = cut_dim(b, x);
    const sp_size index = sp_arg_size(b, "index"), size = x->size[dim];
    sp_require(b,
               sp_size_lt(b->symbols, index, size) &&
                   (index.value >= 0 || sp_at_least(b, sp_plus(b, index, size), 0)),
               "index %s is out of range for dimension %d of self %s", sp_show(b, index), dim,
               sp_tensor_shape_text(b, x));
    return dim;
}

static void select_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *y = sp_rule_output(b, x->dtype);
    const int dim = selected_dim(b, x);
    sp_rule_pass(b, x, 0, dim, y);
    sp_rule_pass(b, x, dim + 1, x->rank, y);
    sp_rule_view(b, x, sp_always(x->size[dim], 1) ? SP_ALIAS_VIEW : part_alias(x, dim));
}

static void select_scatter_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *part = written_part(b, x);
    const int dim = selected_dim(b, x);
    sp_rule_along(b, x, x->dtype, 1U << dim, SP_FACTOR_WHOLE);
    sp_require_rank(b, part, x->rank - 1, x->rank - 1);
    for (int d = 0; d < part->rank; d++)
        sp_rule_align(b, part, d, x, d < dim ? d : d + 1);
    sp_rule_linear(b, x, part);
}

/* Sliding windows along one dimension; their elements become the last. */
static void unfold_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    const int dim = sp_arg_dim(b, "dimension", x->rank);
    const sp_size window = sp_arg_size(b, "size"), step = sp_arg_size(b, "step");
    const sp_size one = sp_constant(1), size = x->rank ? x->size[dim] : one;
    sp_require(b, step.value > 0, "step must be positive");
    sp_require(b, sp_at_most(b, window, size), "a window of %s does not fit into %s elements",
               sp_show(b, window), sp_show(b, size));
    const sp_size count = sp_plus(b, sp_over(b, sp_minus(b, size, window), step), one);
    sp_rule_extend(b, x->rank ? resized(b, x, dim, count, x->dtype) : sp_rule_output(b, x->dtype),
                   window);
    sp_rule_view(b, x, SP_ALIAS_STRIDED);
}

typedef enum pad_mode {
    PAD_BY_ARGUMENT,
    PAD_CONSTANT,
    PAD_REFLECT,
    PAD_REPLICATE,
    PAD_CIRCULAR
} pad_mode;

static pad_mode read_pad_mode(sp_builder *b)
{
    static const char *const names[] = {"", "constant", "reflect", "replicate", "circular"};
    if (b->variant != PAD_BY_ARGUMENT)
        return (pad_mode)b->variant;
    for (pad_mode mode = PAD_CONSTANT; mode <= PAD_CIRCULAR; mode++)
        if (sp_arg_is(b, "mode", names[mode]))
            return mode;
    sp_refuse(b, "mode must be 'constant', 'reflect', 'replicate' or 'circular'");
}

static sp_size padded_size(sp_builder *b, pad_mode mode, sp_size size, const sp_size pad[2])
{
    for (int side = 0; side < 2; side++) {
        const bool fits = mode == PAD_REFLECT    ? sp_size_lt(b->symbols, pad[side], size)
                          : mode == PAD_CIRCULAR ? sp_at_most(b, pad[side], size)
                                                 : true;
        sp_require(b, fits, "a padding of %s is too wide for a dimension of %s",
                   sp_show(b, pad[side]), sp_show(b, size));
    }
    sp_size kept = size;
    for (int side = 0; side < 2 && mode == PAD_CONSTANT; side++)
        kept = sp_at_least(b, pad[side], 0) ? kept : sp_plus(b, kept, pad[side]);
    const sp_size padded = sp_plus(b, size, sp_plus(b, pad[0], pad[1]));
    sp_require(b, sp_at_least(b, mode == PAD_CONSTANT ? kept : padded, 0),
               "the padding cuts more than the %s elements", sp_show(b, size));
    return padded;
}

static void pad_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *y = sp_rule_output(b, x->dtype);
    const pad_mode mode = read_pad_mode(b);
    const sp_sizes pad = sp_arg_sizes(b, b->call->arguments[1].name);
    const int padded = pad.count / 2, first = x->rank - padded;
    sp_require(b, pad.count % 2 == 0 && first >= 0,
               "the padding must be pairs, for at most the %d dimensions of self", x->rank);
    if (mode != PAD_CONSTANT) {
        sp_require(b, padded >= 1 && padded <= 3, "this mode pads 1 to 3 dimensions");
        sp_require_rank(b, x, padded + 1, padded + 2);
        sp_require(b, sp_arg_real(b, "value") == 0, "this mode takes no value");
        for (int d = first - 1; d < x->rank && mode != PAD_CIRCULAR; d++)
            sp_require(b, x->size[d].value > 0, "only the batch of self may be empty");
    }
    sp_rule_pass(b, x, 0, first, y);
    for (int d = first; d < x->rank; d++) {
        const sp_size *sides = &pad.at[2 * (x->rank - 1 - d)];
        if (sp_always(sides[0], 0) && sp_always(sides[1], 0))
            sp_rule_pass(b, x, d, d + 1, y);
        else
            sp_rule_resize(b, x, d, y, padded_size(b, mode, x->size[d], sides));
    }
    if (mode != PAD_CONSTANT)
        sp_rule_no_empty_shard(b, SP_ALL_FACTORS);
    x->rule.saved = mode == PAD_REFLECT || mode == PAD_REPLICATE;
    if (sp_arg_real(b, "value") == 0)
        sp_rule_linear(b, x);
}

static void flip_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    sp_rule_along(b, x, x->dtype, sp_arg_dims(b, "dims", x->rank), SP_FACTOR_WHOLE);
    sp_rule_linear(b, x);
}

/* The variant is the dimension. */
static void flip_one_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    sp_require_rank(b, x, (int)b->variant + 1, SP_MAX_RANK);
    sp_rule_along(b, x, x->dtype, 1U << b->variant, SP_FACTOR_WHOLE);
    sp_rule_linear(b, x);
}

static void rotate_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *y = sp_rule_output(b, x->dtype);
    sp_require(b, sp_arg_sizes(b, "dims").count == 2, "dims must have 2 entries");
    const sp_dim_set plane = sp_arg_dims(b, "dims", x->rank);
    const bool swaps = sp_arg_int(b, "k") % 2 != 0;
    for (int d = 0; d < x->rank; d++) {
        if (plane >> d & 1)
            sp_rule_carry(b, x, swaps ? __builtin_ctz(plane ^ 1U << d) : d, y, SP_FACTOR_WHOLE);
        else
            sp_rule_pass(b, x, d, d + 1, y);
    }
    sp_rule_linear(b, x);
}

static void roll_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    const sp_sizes shifts = sp_arg_sizes(b, "shifts"), dims = sp_arg_sizes(b, "dims");
    sp_require(b, shifts.count == (dims.count ? dims.count : 1),
               "shifts has %d entries, but dims has %d", shifts.count, dims.count);
    sp_require(b, x->rank > 0 || dims.count == 0, "self has no dimensions to roll along");
    sp_dim_set rolled = dims.count ? 0 : SP_ALL_DIMS;
    for (int i = 0; i < dims.count && !sp_tensor_is_empty(x); i++)
        rolled |= 1U << sp_wrap_dim(b, sp_size_fix(b->symbols, dims.at[i]), x->rank);
    sp_rule_along(b, x, x->dtype, sp_tensor_is_empty(x) ? SP_ALL_DIMS : rolled, SP_FACTOR_WHOLE);
    sp_rule_linear(b, x);
}

static void triangle_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    sp_require_rank(b, x, 2, SP_MAX_RANK);
    sp_rule_elementwise(b, x, x->dtype);
    const sp_factor_set rows = sp_rule_factors_of_dim(x, x->rank - 2);
    const sp_factor_set columns = sp_rule_factors_of_dim(x, x->rank - 1);
    sp_rule_rewrite(b, SP_REWRITE_OFFSET_ARGUMENT, rows, "diagonal", 1);
    sp_rule_rewrite(b, SP_REWRITE_OFFSET_ARGUMENT, columns, "diagonal", -1);
    sp_rule_linear(b, x);
}

static void diff_rule(sp_builder *b)
{
    sp_tensor *parts[] = {sp_arg_at(b, 0), sp_arg_tensor(b, "prepend"), sp_arg_tensor(b, "append")};
    sp_tensor *x = parts[0];
    const sp_size order = sp_arg_size(b, "n");
    const bool is_copy = order.value == 0 && x->rank > 0 && !parts[1] && !parts[2];
    const int dim = is_copy ? 0 : cut_dim(b, x);
    sp_require(b, order.value >= 0, "n must not be negative");
    sp_size length = x->size[dim];
    for (int i = 1; i < 3; i++) {
        sp_require_rank(b, parts[i], x->rank, x->rank);
        if (parts[i] && order.value > 0)
            length = sp_plus(b, length, parts[i]->size[dim]);
    }
    length = sp_at_most(b, order, length) ? sp_minus(b, length, order) : sp_constant(0);
    resized(b, x, dim, length, order.value ? sp_result_type(b, parts, 3) : x->dtype);
    for (int i = 1; i < 3; i++) {
        for (int d = 0; d < x->rank; d++)
            if (d != dim)
                sp_rule_align(b, parts[i], d, x, d);
        if (parts[i] && order.value == 0)
            parts[i]->rule.no_gradient = true;
    }
    sp_rule_linear_in(b, parts, 3);
}

static const sp_op_row rows[] = {
    {"slice.Tensor(Tensor self, int dim=0, SymInt? start=None, SymInt? end=None, SymInt step=1)",
     slice_rule, .copying = "slice_copy.Tensor"},
    {"slice_scatter(Tensor self, Tensor src, int dim=0, SymInt? start=None, SymInt? end=None, "
     "SymInt step=1)",
     slice_scatter_rule},
    {"narrow(Tensor self, int dim, SymInt start, SymInt length)", narrow_rule,
     .copying = "narrow_copy"},
    {"select.int(Tensor self, int dim, SymInt index)", select_rule, .copying = "select_copy.int"},
    {"select_scatter(Tensor self, Tensor src, int dim, SymInt index)", select_scatter_rule},
    {"unfold(Tensor self, int dimension, int size, int step)", unfold_rule,
     .copying = "unfold_copy"},
    {"pad(Tensor self, SymInt[] pad, str mode='constant', float? value=None)", pad_rule,
     PAD_BY_ARGUMENT},
    {"constant_pad_nd(Tensor self, SymInt[] pad, Scalar value=0)", pad_rule, PAD_CONSTANT},
    {"reflection_pad1d(Tensor self, SymInt[2] padding)", pad_rule, PAD_REFLECT},
    {"reflection_pad2d(Tensor self, SymInt[4] padding)", pad_rule, PAD_REFLECT},
    {"reflection_pad3d(Tensor self, SymInt[6] padding)", pad_rule, PAD_REFLECT},
    {"replication_pad1d(Tensor self, SymInt[2] padding)", pad_rule, PAD_REPLICATE},
    {"replication_pad2d(Tensor self, SymInt[4] padding)", pad_rule, PAD_REPLICATE},
    {"replication_pad3d(Tensor self, SymInt[6] padding)", pad_rule, PAD_REPLICATE},
    {"flip(Tensor self, int[] dims)", flip_rule},
    {"roll(Tensor self, SymInt[1] shifts, int[1] dims=[])", roll_rule},
    {"tril(Tensor self, SymInt diagonal=0)", triangle_rule, .in_place = "tril_"},
    {"triu(Tensor self, SymInt diagonal=0)", triangle_rule, .in_place = "triu_"},
    {"diff(Tensor self, int n=1, int dim=-1, Tensor? prepend=None, Tensor? append=None)",
     diff_rule},
    {"flipud(Tensor self)", flip_one_rule, 0},
    {"fliplr(Tensor self)", flip_one_rule, 1},
    {"rot90(Tensor self, int k=1, int[] dims=[0, 1])", rotate_rule},
};
SP_FAMILY(slices, "Slices and padding", rows);

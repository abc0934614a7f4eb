/* Ops that join tensors along a dimension, split one into several, or repeat one. */
#include "daemon/planner/ops/builder.h"

/* Dimension `dim` of `whole` is that of the parts, one after the other. Binds them so that each
 * part can be split, and returns the factor that does it: none if the sizes allow none. */
static sp_factor_set bind_parts(sp_builder *b, sp_tensor *whole, int dim, sp_tensor *const *parts,
                                int count)
{
    bool equal = true, constant = true;
    int64_t common = 0;
    for (int i = 0; i < count; i++) {
        const sp_size size = parts[i]->size[dim];
        equal = equal && sp_size_same(size, parts[0]->size[dim]);
        constant = constant && !size.expr && size.value > 0;
        common = sp_gcd(common, size.value);
    }
    if (count > 0 && equal) {
        if (count > 1)
            sp_rule_bind(whole, dim, sp_rule_factor(b, sp_constant(count), SP_FACTOR_WHOLE));
        const int piece = sp_rule_factor(b, parts[0]->size[dim], SP_FACTOR_PASS);
        sp_rule_bind(whole, dim, piece);
        for (int i = 0; i < count; i++)
            sp_rule_bind(parts[i], dim, piece);
        return sp_only(piece);
    }
    if (!constant || common < 2 || count > SP_MAX_SECTIONS)
        return 0;
    const int major = sp_rule_factor(b, sp_constant(common), SP_FACTOR_PASS);
    b->factors[major].even_only = true;
    int64_t *sections = SP_NEW(b->arena, int64_t, count);
    for (int i = 0; i < count; i++) {
        sections[i] = parts[i]->size[dim].value;
        sp_rule_bind(parts[i], dim, major);
        if (sections[i] > common)
            sp_rule_bind(parts[i], dim,
                         sp_rule_factor(b, sp_constant(sections[i] / common), SP_FACTOR_WHOLE));
    }
    sp_rule_bind(whole, dim, major);
    whole->rule.section_count = count;
    whole->rule.section_dim = dim;
    whole->rule.sections = sections;
    return sp_only(major);
}

/* Where the parts cannot be split, says what each is cut from or goes into. */
static void trace_parts(sp_builder *b, sp_tensor *whole, int dim, sp_tensor *const *parts,
                        int count)
{
    const int all = sp_rule_dim(b, whole, dim, SP_FACTOR_WHOLE);
    for (int i = 0; i < count && b->factor_count < SP_MAX_FACTORS; i++) {
        const int part = sp_rule_dim(b, parts[i], dim, SP_FACTOR_WHOLE);
        if (whole->operand >= 0)
            b->factors[part].sources = sp_only(all);
        else
            b->factors[all].sources |= sp_only(part);
    }
}

static sp_dtype common_dtype(sp_builder *b, sp_tensor *const *tensors, int count)
{
    sp_dtype dtype = SP_NO_DTYPE;
    for (int i = 0; i < count; i++)
        dtype = sp_promote(b, dtype, tensors[i]->dtype);
    return dtype;
}

static void concatenate(sp_builder *b, sp_tensor **parts, int given, int64_t along)
{
    int count = 0;
    sp_tensor *y = sp_rule_output(b, common_dtype(b, parts, given));
    for (int i = 0; i < given; i++) {
        sp_require_rank(b, parts[i], 1, SP_MAX_RANK);
        /* A tensor of shape [0] is skipped, whatever the others' rank. */
        if (parts[i]->rank > 1 || !sp_always(parts[i]->size[0], 0))
            parts[count++] = parts[i];
    }
    if (count == 0) {
        sp_rule_extend(b, y, sp_constant(0));
        return;
    }
    sp_tensor *first = parts[0];
    const int dim = sp_wrap_dim(b, along, first->rank);
    sp_rule_pass(b, first, 0, dim, y);
    sp_rule_extend(b, y, first->size[dim]);
    sp_rule_pass(b, first, dim + 1, first->rank, y);
    for (int i = 1; i < count; i++) {
        sp_require_rank(b, parts[i], first->rank, first->rank);
        y->size[dim] = sp_plus(b, y->size[dim], parts[i]->size[dim]);
        for (int d = 0; d < first->rank; d++)
            if (d != dim)
                sp_rule_align(b, parts[i], d, first, d);
    }
    if (!bind_parts(b, y, dim, parts, count))
        trace_parts(b, y, dim, parts, count);
    sp_rule_linear_in(b, parts, count);
}

static void cat_rule(sp_builder *b)
{
    int count;
    sp_tensor **parts = sp_arg_tensors(b, "tensors", &count);
    concatenate(b, parts, count, sp_arg_int(b, "dim"));
}

static void stack_rule(sp_builder *b)
{
    int count;
    sp_tensor **parts = sp_arg_tensors(b, "tensors", &count), *first = parts[0];
    sp_tensor *y = sp_rule_output(b, common_dtype(b, parts, count));
    const int dim = sp_arg_dim(b, "dim", first->rank + 1);
    sp_rule_pass(b, first, 0, dim, y);
    sp_rule_extend(b, y, sp_constant(count));
    sp_rule_pass(b, first, dim, first->rank, y);
    for (int i = 1; i < count; i++) {
        sp_require_rank(b, parts[i], first->rank, first->rank);
        for (int d = 0; d < first->rank; d++)
            sp_rule_align(b, parts[i], d, first, d);
    }
    sp_rule_linear_in(b, parts, count);
}

typedef enum stacking { HORIZONTAL, VERTICAL, DEPTHWISE, COLUMNS } stacking;

/* t with dimensions of size 1 added, as NumPy's stacking functions do; its own start at `lead`. */
static sp_tensor widened(const sp_tensor *t, stacking how, int *lead)
{
    static const int least_rank[] = {1, 2, 3, 2};
    sp_tensor wide = *t;
    *lead = t->rank < 2 && (how == VERTICAL || how == DEPTHWISE);
    wide.rank = (int)sp_max(t->rank, least_rank[how]);
    for (int d = 0; d < wide.rank; d++)
        wide.size[d] = d >= *lead && d < *lead + t->rank ? t->size[d - *lead] : sp_constant(1);
    return wide;
}

static void numpy_stack_rule(sp_builder *b)
{
    const stacking how = (stacking)b->variant;
    int count;
    sp_tensor **given = sp_arg_tensors(b, "tensors", &count);
    sp_tensor *wide = SP_NEW(b->arena, sp_tensor, count);
    sp_tensor **parts = SP_NEW(b->arena, sp_tensor *, count);
    int *lead = SP_NEW(b->arena, int, count);
    for (int i = 0; i < count; i++) {
        wide[i] = widened(given[i], how, &lead[i]);
        parts[i] = &wide[i];
    }
    concatenate(b, parts, count, how == DEPTHWISE ? 2 : how != VERTICAL && wide[0].rank > 1);
    for (int i = 0; i < count; i++)
        for (int d = 0; d < given[i]->rank; d++)
            given[i]->rule.dim[d] = wide[i].rule.dim[lead[i] + d];
}

/* Passes all of x's dimensions but the one to split, which it returns. */
static int begin_split(sp_builder *b, sp_tensor *x)
{
    sp_require_rank(b, x, 1, SP_MAX_RANK);
    const int dim = sp_arg_dim(b, "dim", x->rank);
    for (int d = 0; d < x->rank; d++)
        if (d != dim)
            sp_rule_dim(b, x, d, SP_FACTOR_PASS);
    sp_rule_view(b, x, dim == 0 ? SP_ALIAS_VIEW : SP_ALIAS_STRIDED);
    return dim;
}

static void add_part(sp_builder *b, const sp_tensor *x, int dim, sp_size size)
{
    sp_require(b, size.value >= 0, "a part cannot have the negative size %s", sp_show(b, size));
    sp_rule_output_like(b, x, x->dtype)->size[dim] = size;
}

/* Parts of `piece` elements, of which the last may be short. */
static void add_pieces(sp_builder *b, const sp_tensor *x, int dim, sp_size piece)
{
    const int64_t count =
        piece.value ? sp_max(1, sp_size_fix(b->symbols, sp_over_up(b, x->size[dim], piece))) : 1;
    for (int64_t i = 1; i < count; i++)
        add_part(b, x, dim, piece);
    add_part(b, x, dim, sp_minus(b, x->size[dim], sp_times(b, piece, sp_constant(count - 1))));
}

/* `argument` holds the parts' sizes, if any does. */
static void end_split(sp_builder *b, sp_tensor *x, int dim, bool splittable, const char *argument)
{
    const sp_factor_set factor =
        splittable ? bind_parts(b, x, dim, b->outputs.items, b->outputs.count) : 0;
    if (!factor)
        trace_parts(b, x, dim, b->outputs.items, b->outputs.count);
    else if (argument)
        sp_rule_rewrite(b, SP_REWRITE_SCALE_ARGUMENT, factor, argument);
    sp_rule_no_empty_shard(b, factor);
}

static void split_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    const int dim = begin_split(b, x);
    const sp_size piece = sp_arg_size(b, "split_size");
    sp_require(b, piece.value > 0 || (piece.value == 0 && x->size[dim].value == 0),
               "split_size must be positive");
    add_pieces(b, x, dim, piece);
    end_split(b, x, dim, piece.value > 0 && piece.value <= x->size[dim].value, "split_size");
}

static void chunk_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    const int dim = begin_split(b, x);
    const sp_size chunks = sp_constant(sp_arg_int(b, "chunks")), size = x->size[dim];
    sp_require(b, chunks.value > 0, "chunks must be positive");
    const bool even = sp_size_divides(b->symbols, chunks, size);
    for (int64_t i = 0; even && i < chunks.value; i++)
        add_part(b, x, dim, sp_over(b, size, chunks));
    if (!even)
        add_pieces(b, x, dim, sp_over_up(b, size, chunks));
    end_split(b, x, dim, even, NULL);
}

static void split_with_sizes_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    const int dim = begin_split(b, x);
    const char *name = b->call->arguments[1].name;
    const sp_sizes sizes = sp_arg_sizes(b, name);
    sp_size total = sp_constant(0);
    for (int i = 0; i < sizes.count; i++) {
        add_part(b, x, dim, sizes.at[i]);
        total = sp_plus(b, total, sizes.at[i]);
    }
    sp_require(b, sp_equal(b, total, x->size[dim]), "%s add up to %s, but dimension %d has %s",
               name, sp_show(b, total), dim, sp_show(b, x->size[dim]));
    end_split(b, x, dim, total.value > 0, name);
}

/* The first parts are one element longer, where the sections do not divide the size. */
static void sections_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    const int dim = begin_split(b, x);
    const sp_size count = sp_constant(sp_arg_int(b, "sections")), size = x->size[dim];
    sp_require(b, count.value > 0, "sections must be positive");
    const int64_t longer = sp_size_fix(b->symbols, sp_size_mod(b->symbols, size, count));
    for (int64_t i = 0; i < count.value; i++)
        add_part(b, x, dim, sp_plus(b, sp_over(b, size, count), sp_constant(i < longer)));
    end_split(b, x, dim, longer == 0, NULL);
}

static void split_at_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    const int dim = begin_split(b, x);
    const sp_sizes cuts = sp_arg_sizes(b, "indices");
    const sp_size size = x->size[dim];
    sp_size start = sp_constant(0);
    for (int i = 0; i <= cuts.count; i++) {
        const sp_size end = i < cuts.count ? sp_slice_bound(b, cuts.at[i], size) : size;
        add_part(b, x, dim, sp_at_most(b, start, end) ? sp_minus(b, end, start) : sp_constant(0));
        start = end;
    }
    end_split(b, x, dim, false, NULL);
}

static void unbind_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), part = {0};
    sp_require_rank(b, x, 1, SP_MAX_RANK);
    const int dim = sp_arg_dim(b, "dim", x->rank);
    sp_rule_pass(b, x, 0, dim, &part);
    sp_rule_pass(b, x, dim + 1, x->rank, &part);
    for (int64_t left = sp_size_fix(b->symbols, x->size[dim]); left > 0; left--)
        sp_rule_output_like(b, &part, x->dtype);
    sp_rule_view(b, x, dim == 0 ? SP_ALIAS_VIEW : SP_ALIAS_STRIDED);
}

enum { PADS_REPEATS = 1 };

static void repeat_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *y = sp_rule_output(b, x->dtype);
    const sp_sizes repeats = sp_arg_sizes(b, b->call->arguments[1].name);
    sp_require(b, repeats.count >= x->rank || b->variant & PADS_REPEATS,
               "repeats has %d entries, but self has %d dimensions", repeats.count, x->rank);
    for (int back = (int)sp_max(x->rank, repeats.count); back > 0; back--) {
        const sp_size times =
            back <= repeats.count ? repeats.at[repeats.count - back] : sp_constant(1);
        const int dim = x->rank - back;
        sp_require(b, times.value >= 0, "repeats must not be negative");
        if (dim < 0)
            sp_rule_extend(b, y, times);
        else if (sp_always(times, 1))
            sp_rule_pass(b, x, dim, dim + 1, y);
        else {
            const int copies = sp_rule_factor(b, times, SP_FACTOR_WHOLE);
            sp_rule_append_pair(b, y, copies, sp_rule_dim(b, x, dim, SP_FACTOR_PASS));
        }
    }
    sp_rule_linear(b, x);
}

static void repeat_interleave_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *y = sp_rule_output(b, x->dtype);
    const sp_size times = sp_arg_size(b, "repeats");
    sp_require(b, times.value >= 0, "repeats must not be negative");
    sp_rule_linear(b, x);
    if (!sp_arg_given(b, "dim") || x->rank == 0) {
        sp_rule_extend(b, y, sp_times(b, sp_tensor_elements(b, x, 0, x->rank), times));
        return;
    }
    const int dim = sp_arg_dim(b, "dim", x->rank);
    sp_rule_pass(b, x, 0, dim, y);
    const int repeated = sp_rule_dim(b, x, dim, SP_FACTOR_PASS);
    sp_rule_append_pair(b, y, repeated, sp_rule_factor(b, times, SP_FACTOR_WHOLE));
    sp_rule_pass(b, x, dim + 1, x->rank, y);
    if (sp_arg_given(b, "output_size")) {
        sp_require_size(b, y, dim, sp_arg_size(b, "output_size"));
        sp_rule_rewrite(b, SP_REWRITE_SCALE_ARGUMENT, sp_only(repeated), "output_size");
    }
}

static const sp_op_row rows[] = {
    {"cat(Tensor[] tensors, int dim=0)", cat_rule},
    {"concat(Tensor[] tensors, int dim=0)", cat_rule},
    {"concatenate(Tensor[] tensors, int dim=0)", cat_rule},
    {"stack(Tensor[] tensors, int dim=0)", stack_rule},
    {"split.Tensor(Tensor self, SymInt split_size, int dim=0)", split_rule,
     .copying = "split_copy.Tensor"},
    {"chunk(Tensor self, int chunks, int dim=0)", chunk_rule},
    {"split_with_sizes(Tensor self, SymInt[] split_sizes, int dim=0)", split_with_sizes_rule,
     .copying = "split_with_sizes_copy"},
    {"split.sizes(Tensor self, SymInt[] split_size, int dim=0)", split_with_sizes_rule},
    {"unbind.int(Tensor self, int dim=0)", unbind_rule, .copying = "unbind_copy.int"},
    {"repeat(Tensor self, SymInt[] repeats)", repeat_rule},
    {"tile(Tensor self, SymInt[] dims)", repeat_rule, PADS_REPEATS},
    {"repeat_interleave.self_int(Tensor self, SymInt repeats, int? dim=None, *, SymInt? "
     "output_size=None)",
     repeat_interleave_rule},
    {"hstack(Tensor[] tensors)", numpy_stack_rule, HORIZONTAL},
    {"vstack(Tensor[] tensors)", numpy_stack_rule, VERTICAL},
    {"dstack(Tensor[] tensors)", numpy_stack_rule, DEPTHWISE},
    {"column_stack(Tensor[] tensors)", numpy_stack_rule, COLUMNS},
    {"unsafe_split.Tensor(Tensor self, SymInt split_size, int dim=0)", split_rule},
    {"unsafe_chunk(Tensor self, int chunks, int dim=0)", chunk_rule},
    {"tensor_split.sections(Tensor self, SymInt sections, int dim=0)", sections_rule},
    {"tensor_split.indices(Tensor self, SymInt[] indices, int dim=0)", split_at_rule},
};
SP_FAMILY(joins, "Joins, splits and repeats", rows);

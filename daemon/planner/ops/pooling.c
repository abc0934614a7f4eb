/* Ops that resample the last one to three dimensions, each channel by itself. */
#include "daemon/planner/ops/builder.h"

#include <math.h>

/* A row's variant is its number of spatial dimensions, and these. */
enum { SPATIAL_MASK = 3, MAXIMUM = 4, INDICES = 8, MAY_BE_MEAN = 16 };

static const sp_size zeros[3], ones[3] = {{1}, {1}, {1}};

static int spatial_rank(const sp_builder *b)
{
    return (int)(b->variant & SPATIAL_MASK);
}

/* x with its spatial dimensions resized. None from `filled_from` on may be empty. */
static sp_tensor *resample(sp_builder *b, sp_tensor *x, const sp_size *sizes, int filled_from)
{
    sp_tensor *y = sp_rule_output(b, x->dtype);
    const int first = x->rank - spatial_rank(b);
    for (int d = filled_from; d < x->rank; d++)
        sp_require(b, x->size[d].value > 0, "dimension %d of %s %s must not be empty", d, x->name,
                   sp_tensor_shape_text(b, x));
    sp_rule_pass(b, x, 0, first, y);
    for (int d = first; d < x->rank; d++)
        sp_rule_resize(b, x, d, y, sizes[d - first]);
    sp_rule_no_empty_shard(b, first >= 2 ? ~sp_rule_factors_of_dim(x, 0) : SP_ALL_FACTORS);
    return y;
}

static void finish_pool(sp_builder *b, sp_tensor *x, const sp_tensor *y)
{
    sp_rule_save(x);
    if (b->variant & INDICES)
        sp_rule_save(sp_rule_output_like(b, y, SP_INT64));
    else if (b->variant & MAXIMUM)
        sp_rule_intermediate(b, sp_rule_factors_of(y), sizeof(int64_t));
    else
        sp_rule_linear(b, x);
}

/* How many windows fit along spatial dimension i. */
static sp_size window_count(sp_builder *b, sp_size size, int i, bool pads_half)
{
    const int spatial = spatial_rank(b);
    const sp_size *kernel = sp_arg_spatial(b, "kernel_size", spatial, 1, NULL), one = ones[0];
    const sp_size stride = sp_arg_spatial(b, "stride", spatial, 1, kernel)[i];
    const sp_size padding = sp_arg_spatial(b, "padding", spatial, 0, zeros)[i];
    const sp_size dilation = sp_arg_spatial(b, "dilation", spatial, 1, ones)[i];
    const sp_size window = sp_plus(b, sp_times(b, dilation, sp_minus(b, kernel[i], one)), one);
    sp_require(b, !pads_half || sp_at_most(b, sp_plus(b, padding, padding), kernel[i]),
               "padding must be at most half the kernel's size");
    const sp_size room = sp_minus(b, sp_plus(b, size, sp_plus(b, padding, padding)), window);
    const bool rounds_up = sp_arg_flag(b, "ceil_mode");
    sp_size last = rounds_up ? sp_over_up(b, room, stride) : sp_over(b, room, stride);
    /* The last window must start inside the input. */
    if (rounds_up && sp_at_most(b, sp_plus(b, size, padding), sp_times(b, last, stride)))
        last = sp_minus(b, last, one);
    sp_require(b, sp_at_least(b, last, 0), "a window of %s does not fit into %s elements",
               sp_show(b, window), sp_show(b, size));
    return sp_plus(b, last, one);
}

static void pool_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    const int spatial = spatial_rank(b);
    sp_require_rank(b, x, spatial + 1, spatial + 2);
    sp_require(b, !sp_arg_given(b, "divisor_override") || sp_arg_int(b, "divisor_override") != 0,
               "divisor_override must not be 0");
    sp_size sizes[3] = {0};
    for (int i = 0; i < spatial; i++) {
        const sp_size size = x->size[x->rank - spatial + i];
        sizes[i] = window_count(b, size, i, true);
        if (spatial == 3 && !(b->variant & MAXIMUM))
            sp_require(b, sp_at_most(b, sp_arg_spatial(b, "kernel_size", 3, 1, NULL)[i], size),
                       "the kernel is larger than self %s", sp_tensor_shape_text(b, x));
    }
    sp_require(b, b->variant & MAXIMUM || sp_is_floating(x->dtype) || x->dtype == SP_INT64,
               "self must be floating point or int64, not %s", sp_dtype_name(x->dtype));
    finish_pool(b, x, resample(b, x, sizes, x->rank - spatial - 1));
}

static const sp_size *output_size(sp_builder *b)
{
    const sp_sizes sizes = sp_arg_sizes(b, "output_size");
    sp_require(b, sizes.count == spatial_rank(b), "output_size must have %d entries, not %d",
               spatial_rank(b), sizes.count);
    return sizes.at;
}

static void adaptive_pool_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    const int spatial = spatial_rank(b);
    const sp_size *sizes = output_size(b);
    /* An average over everything runs as a mean, which takes any batch and saves nothing. */
    bool is_mean = b->variant & MAY_BE_MEAN;
    for (int i = 0; i < spatial; i++)
        is_mean = is_mean && sp_is(b, sizes[i], 1);
    const bool any_batch = is_mean && spatial > 1;
    sp_require_rank(b, x, spatial + !any_batch, any_batch ? SP_MAX_RANK : spatial + 2);
    if (is_mean)
        sp_require_floating(b, x);
    const int filled_from = is_mean ? x->rank : b->variant & MAXIMUM ? 1 : x->rank - spatial;
    finish_pool(b, x, resample(b, x, sizes, filled_from));
    x->rule.saved = !is_mean;
}

static sp_size scaled_size(sp_builder *b, sp_size size, const sp_argument *scale)
{
    if (scale->kind == SP_ARG_INT)
        return sp_times(b, size, scale->integer);
    sp_require(b, scale->real > 0 && scale->real * (double)size.value < 0x1p62,
               "a scale factor of %g is out of range", scale->real);
    /* A fraction with a small power of two below keeps a symbolic size symbolic. */
    for (int64_t below = 1; size.expr && scale->real < 0x1p30 && below <= 64; below *= 2) {
        const double above = scale->real * (double)below;
        if (above == floor(above))
            return sp_over(b, sp_times(b, size, sp_constant((int64_t)above)), sp_constant(below));
    }
    return sp_constant((int64_t)((double)sp_size_fix(b->symbols, size) * scale->real));
}

static void upsample_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    const int spatial = spatial_rank(b);
    const sp_argument *scales = sp_arg(b, "scale_factors");
    const bool by_scale = scales->kind == SP_ARG_LIST;
    sp_require_rank(b, x, spatial + 2, spatial + 2);
    sp_require(b, by_scale != sp_arg_given(b, "output_size"),
               "exactly one of output_size and scale_factors must be given");
    sp_require(b, !by_scale || scales->list.count == spatial, "scale_factors must have %d entries",
               spatial);
    sp_size sizes[3] = {0};
    for (int i = 0; i < spatial; i++) {
        sizes[i] =
            by_scale ? scaled_size(b, x->size[2 + i], &scales->list.items[i]) : output_size(b)[i];
        sp_require(b, sp_at_least(b, sizes[i], 1), "the result's spatial sizes must be positive");
    }
    resample(b, x, sizes, 1);
    sp_rule_linear(b, x);
}

static void unpool_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *indices = sp_arg_at(b, 1);
    sp_require_rank(b, x, 3, 4);
    sp_require_rank(b, indices, x->rank, x->rank);
    sp_require(b, indices->dtype == SP_INT64, "indices must be int64");
    resample(b, x, output_size(b), 1);
    for (int d = 0; d < x->rank; d++)
        sp_rule_align(b, indices, d, x, d);
    sp_rule_save(indices);
    sp_rule_linear(b, x);
}

/* [c, h, w] to [c * kernel, windows] */
static void im2col_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *y = sp_rule_output(b, x->dtype);
    sp_require_rank(b, x, 3, 4);
    const int channel = x->rank - 3;
    const sp_size *kernel = sp_arg_spatial(b, "kernel_size", 2, 1, NULL);
    sp_rule_pass(b, x, 0, channel, y);
    const int channels = sp_rule_dim(b, x, channel, SP_FACTOR_PASS);
    sp_rule_append_pair(b, y, channels,
                        sp_rule_factor(b, sp_times(b, kernel[0], kernel[1]), SP_FACTOR_WHOLE));
    sp_rule_extend(b, y,
                   sp_times(b, window_count(b, x->size[channel + 1], 0, false),
                            window_count(b, x->size[channel + 2], 1, false)));
    sp_rule_no_empty_shard(b, SP_ALL_FACTORS);
    sp_rule_linear(b, x);
}

static void col2im_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *y = sp_rule_output(b, x->dtype);
    sp_require_rank(b, x, 2, 3);
    const int channel = x->rank - 2;
    const sp_size *kernel = sp_arg_spatial(b, "kernel_size", 2, 1, NULL), *sizes = output_size(b);
    const sp_size area = sp_times(b, kernel[0], kernel[1]);
    sp_require(b, area.value > 0 && sp_size_divides(b->symbols, area, x->size[channel]),
               "dimension %d of self must be a multiple of the kernel's %s elements", channel,
               sp_show(b, area));
    sp_require_size(
        b, x, channel + 1,
        sp_times(b, window_count(b, sizes[0], 0, false), window_count(b, sizes[1], 1, false)));
    sp_rule_pass(b, x, 0, channel, y);
    const int channels = sp_rule_factor(b, sp_over(b, x->size[channel], area), SP_FACTOR_PASS);
    sp_rule_bind(x, channel, sp_rule_append(b, y, channels));
    sp_rule_bind(x, channel, sp_rule_factor(b, area, SP_FACTOR_WHOLE));
    sp_rule_extend(b, y, sizes[0]);
    sp_rule_extend(b, y, sizes[1]);
    sp_rule_no_empty_shard(b, SP_ALL_FACTORS);
    sp_rule_linear(b, x);
}

/* y[n, c, ...] is x[n, c] at the coordinates grid[n, ..., :]. */
static void grid_sample_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *grid = sp_arg_at(b, 1), *y = sp_rule_output(b, x->dtype);
    sp_require_rank(b, x, 4, 5);
    sp_require_rank(b, grid, x->rank, x->rank);
    sp_require_floating(b, x);
    sp_require_same_dtype(b, grid, x);
    sp_require_size(b, grid, grid->rank - 1, sp_constant(x->rank - 2));
    sp_rule_pass(b, x, 0, 2, y);
    sp_rule_align(b, grid, 0, x, 0);
    sp_rule_pass(b, grid, 1, grid->rank - 1, y);
    sp_rule_no_empty_shard(b, SP_ALL_FACTORS);
    sp_rule_save(x);
    sp_rule_save(grid);
    sp_rule_linear(b, x);
}

static const sp_op_row rows[] = {
    {"avg_pool1d(Tensor self, int[1] kernel_size, int[1] stride=[], int[1] padding=[0], bool "
     "ceil_mode=False, bool count_include_pad=True)",
     pool_rule, 1},
    {"avg_pool2d(Tensor self, int[2] kernel_size, int[2] stride=[], int[2] padding=0, bool "
     "ceil_mode=False, bool count_include_pad=True, int? divisor_override=None)",
     pool_rule, 2},
    {"avg_pool3d(Tensor self, int[3] kernel_size, int[3] stride=[], int[3] padding=0, bool "
     "ceil_mode=False, bool count_include_pad=True, int? divisor_override=None)",
     pool_rule, 3},
    {"max_pool1d(Tensor self, int[1] kernel_size, int[1] stride=[], int[1] padding=[0], int[1] "
     "dilation=[1], bool ceil_mode=False)",
     pool_rule, 1 | MAXIMUM},
    {"max_pool2d(Tensor self, int[2] kernel_size, int[2] stride=[], int[2] padding=0, int[2] "
     "dilation=1, bool ceil_mode=False)",
     pool_rule, 2 | MAXIMUM},
    {"max_pool3d(Tensor self, int[3] kernel_size, int[3] stride=[], int[3] padding=0, int[3] "
     "dilation=1, bool ceil_mode=False)",
     pool_rule, 3 | MAXIMUM},
    {"max_pool1d_with_indices(Tensor self, int[1] kernel_size, int[1] stride=[], int[1] "
     "padding=[0], int[1] dilation=[1], bool ceil_mode=False)",
     pool_rule, 1 | MAXIMUM | INDICES},
    {"max_pool2d_with_indices(Tensor self, int[2] kernel_size, int[2] stride=[], int[2] padding=0, "
     "int[2] dilation=1, bool ceil_mode=False)",
     pool_rule, 2 | MAXIMUM | INDICES},
    {"max_pool3d_with_indices(Tensor self, int[3] kernel_size, int[3] stride=[], int[3] padding=0, "
     "int[3] dilation=1, bool ceil_mode=False)",
     pool_rule, 3 | MAXIMUM | INDICES},
    {"adaptive_avg_pool1d(Tensor self, int[1] output_size)", adaptive_pool_rule, 1 | MAY_BE_MEAN},
    {"adaptive_avg_pool2d(Tensor self, SymInt[2] output_size)", adaptive_pool_rule,
     2 | MAY_BE_MEAN},
    {"adaptive_avg_pool3d(Tensor self, SymInt[3] output_size)", adaptive_pool_rule,
     3 | MAY_BE_MEAN},
    {"_adaptive_avg_pool2d(Tensor self, SymInt[2] output_size)", adaptive_pool_rule, 2},
    {"_adaptive_avg_pool3d(Tensor self, SymInt[3] output_size)", adaptive_pool_rule, 3},
    {"adaptive_max_pool1d(Tensor self, int[1] output_size)", adaptive_pool_rule,
     1 | MAXIMUM | INDICES},
    {"adaptive_max_pool2d(Tensor self, int[2] output_size)", adaptive_pool_rule,
     2 | MAXIMUM | INDICES},
    {"adaptive_max_pool3d(Tensor self, int[3] output_size)", adaptive_pool_rule,
     3 | MAXIMUM | INDICES},
    {"upsample_nearest1d(Tensor self, SymInt[1] output_size, float? scales=None)", upsample_rule, 1,
     .autocast = SP_AUTOCAST_FLOAT32},
    {"upsample_nearest1d.vec(Tensor input, SymInt[]? output_size, float[]? scale_factors)",
     upsample_rule, 1, .autocast = SP_AUTOCAST_FLOAT32},
    {"upsample_linear1d(Tensor self, SymInt[1] output_size, bool align_corners, float? "
     "scales=None)",
     upsample_rule, 1, .autocast = SP_AUTOCAST_FLOAT32},
    {"upsample_linear1d.vec(Tensor input, SymInt[]? output_size, bool align_corners, float[]? "
     "scale_factors)",
     upsample_rule, 1, .autocast = SP_AUTOCAST_FLOAT32},
    {"_upsample_nearest_exact1d.vec(Tensor input, SymInt[]? output_size, float[]? scale_factors)",
     upsample_rule, 1, .autocast = SP_AUTOCAST_FLOAT32},
    {"upsample_nearest2d(Tensor self, SymInt[2] output_size, float? scales_h=None, float? "
     "scales_w=None)",
     upsample_rule, 2, .autocast = SP_AUTOCAST_FLOAT32},
    {"upsample_nearest2d.vec(Tensor input, SymInt[]? output_size, float[]? scale_factors)",
     upsample_rule, 2, .autocast = SP_AUTOCAST_FLOAT32},
    {"upsample_bilinear2d(Tensor self, SymInt[2] output_size, bool align_corners, float? "
     "scales_h=None, float? scales_w=None)",
     upsample_rule, 2, .autocast = SP_AUTOCAST_FLOAT32},
    {"upsample_bilinear2d.vec(Tensor input, SymInt[]? output_size, bool align_corners, float[]? "
     "scale_factors)",
     upsample_rule, 2, .autocast = SP_AUTOCAST_FLOAT32},
    {"upsample_bicubic2d(Tensor self, SymInt[2] output_size, bool align_corners, float? "
     "scales_h=None, float? scales_w=None)",
     upsample_rule, 2, .autocast = SP_AUTOCAST_FLOAT32},
    {"upsample_bicubic2d.vec(Tensor input, SymInt[]? output_size, bool align_corners, float[]? "
     "scale_factors)",
     upsample_rule, 2, .autocast = SP_AUTOCAST_FLOAT32},
    {"_upsample_nearest_exact2d.vec(Tensor input, SymInt[]? output_size, float[]? scale_factors)",
     upsample_rule, 2, .autocast = SP_AUTOCAST_FLOAT32},
    {"_upsample_bilinear2d_aa.vec(Tensor input, SymInt[]? output_size, bool align_corners, "
     "float[]? scale_factors)",
     upsample_rule, 2, .autocast = SP_AUTOCAST_FLOAT32},
    {"_upsample_bicubic2d_aa.vec(Tensor input, SymInt[]? output_size, bool align_corners, float[]? "
     "scale_factors)",
     upsample_rule, 2, .autocast = SP_AUTOCAST_FLOAT32},
    {"upsample_nearest3d(Tensor self, SymInt[3] output_size, float? scales_d=None, float? "
     "scales_h=None, float? scales_w=None)",
     upsample_rule, 3, .autocast = SP_AUTOCAST_FLOAT32},
    {"upsample_nearest3d.vec(Tensor input, SymInt[]? output_size, float[]? scale_factors)",
     upsample_rule, 3, .autocast = SP_AUTOCAST_FLOAT32},
    {"upsample_trilinear3d(Tensor self, SymInt[3] output_size, bool align_corners, float? "
     "scales_d=None, float? scales_h=None, float? scales_w=None)",
     upsample_rule, 3, .autocast = SP_AUTOCAST_FLOAT32},
    {"upsample_trilinear3d.vec(Tensor input, SymInt[]? output_size, bool align_corners, float[]? "
     "scale_factors)",
     upsample_rule, 3, .autocast = SP_AUTOCAST_FLOAT32},
    {"im2col(Tensor self, int[2] kernel_size, int[2] dilation, int[2] padding, int[2] stride)",
     im2col_rule, 2},
    {"col2im(Tensor self, SymInt[2] output_size, int[2] kernel_size, int[2] dilation, int[2] "
     "padding, int[2] stride)",
     col2im_rule, 2},
    {"grid_sampler(Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool "
     "align_corners)",
     grid_sample_rule, .autocast = SP_AUTOCAST_WIDEST},
    {"grid_sampler_2d(Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool "
     "align_corners)",
     grid_sample_rule},
    {"grid_sampler_3d(Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool "
     "align_corners)",
     grid_sample_rule},
    {"_upsample_nearest_exact3d.vec(Tensor input, SymInt[]? output_size, float[]? scale_factors)",
     upsample_rule, 3, .autocast = SP_AUTOCAST_FLOAT32},
    {"max_unpool2d(Tensor self, Tensor indices, SymInt[2] output_size)", unpool_rule, 2},
};
SP_FAMILY(pooling, "Pooling and resampling", rows);

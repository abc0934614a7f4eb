/* Convolutions, plain and transposed, with groups. */
#include "daemon/planner/ops/builder.h"

/* A row's variant is its number of spatial dimensions (0: as the weight says), and this. */
enum { SPATIAL_MASK = 3, TRANSPOSED = 4 };

typedef struct convolution {
    sp_tensor *x, *w, *bias, *y;
    int spatial, channel; /* the number of spatial dimensions; x's channel dimension */
    bool transposed;
} convolution;

/* x has [groups, inputs] channels and y [groups, outputs]. The weight is [groups * outputs,
 * inputs], or [groups * inputs, outputs] if transposed. Returns the factor of the inputs. */
static int bind_channels(sp_builder *b, const convolution *c)
{
    const sp_size groups = sp_arg_size(b, "groups"), first = c->w->size[0];
    sp_require(b, groups.value > 0, "groups must be positive");
    sp_require(b, first.value >= groups.value && sp_size_divides(b->symbols, groups, first),
               "dimension 0 of weight %s must be a multiple of the %s groups",
               sp_tensor_shape_text(b, c->w), sp_show(b, groups));
    const sp_size per_group = sp_over(b, first, groups), second = c->w->size[1];
    const int group = sp_rule_factor(b, groups, SP_FACTOR_PASS);
    const int inputs = sp_rule_factor(b, c->transposed ? per_group : second, SP_FACTOR_REDUCE);
    const int outputs = sp_rule_factor(b, c->transposed ? second : per_group, SP_FACTOR_PASS);
    const sp_size channels = sp_times(b, groups, b->factors[inputs].size);
    sp_require(b, sp_equal(b, c->x->size[c->channel], channels),
               "weight %s in %s groups takes %s channels, input has %s",
               sp_tensor_shape_text(b, c->w), sp_show(b, groups), sp_show(b, channels),
               sp_show(b, c->x->size[c->channel]));
    sp_rule_bind(c->x, c->channel, group);
    sp_rule_bind(c->x, c->channel, inputs);
    sp_rule_bind(c->w, 0, group);
    sp_rule_bind(c->w, 0, c->transposed ? inputs : outputs);
    sp_rule_bind(c->w, 1, c->transposed ? outputs : inputs);
    sp_rule_append_pair(b, c->y, group, outputs);
    sp_rule_align(b, c->bias, 0, c->y, c->channel);
    if (channels.value == 0) { /* PyTorch then gives no channels, whatever the weight has */
        c->y->size[c->channel] = channels;
        c->y->rule.dim[c->channel].count = 0;
        sp_rule_keep_whole(b, SP_ALL_FACTORS);
    }
    sp_rule_no_empty_shard(b, sp_only(group) | sp_only(inputs) | sp_only(outputs));
    sp_rule_rewrite(b, SP_REWRITE_SCALE_ARGUMENT, sp_only(group), "groups");
    return inputs;
}

static sp_size convolved_size(sp_builder *b, const convolution *c, int i)
{
    static const sp_size zeros[SP_MAX_RANK];
    const sp_size one = sp_constant(1), size = c->x->size[c->channel + 1 + i];
    const sp_size stride = sp_arg_spatial(b, "stride", c->spatial, 1, NULL)[i];
    const sp_size dilation = sp_arg_spatial(b, "dilation", c->spatial, 1, NULL)[i];
    const sp_size reach = sp_times(b, dilation, sp_minus(b, c->w->size[2 + i], one));
    sp_require(b, c->w->size[2 + i].value > 0, "the kernel must not be empty");
    if (sp_arg_is(b, "padding", "same")) {
        sp_require(b, stride.value == 1, "padding 'same' needs a stride of 1");
        return size;
    }
    sp_require(b, sp_arg(b, "padding")->kind != SP_ARG_STRING || sp_arg_is(b, "padding", "valid"),
               "padding must be 'same' or 'valid'");
    const sp_size side = sp_arg_spatial(b, "padding", c->spatial, 0, zeros)[i];
    const sp_size padding = sp_plus(b, side, side), last = sp_minus(b, size, one);
    sp_size span; /* from the first output to the last */
    if (c->transposed) {
        const sp_size extra = sp_arg_spatial(b, "output_padding", c->spatial, 0, zeros)[i];
        sp_require(b, extra.value < sp_max(stride.value, dilation.value),
                   "output_padding must be less than the stride or the dilation");
        span =
            sp_minus(b, sp_plus(b, sp_times(b, last, stride), sp_plus(b, reach, extra)), padding);
    } else {
        span = sp_over(b, sp_minus(b, sp_plus(b, last, padding), reach), stride);
    }
    sp_require(b, sp_at_least(b, span, 0), "input %s is too small for weight %s",
               sp_tensor_shape_text(b, c->x), sp_tensor_shape_text(b, c->w));
    return sp_plus(b, span, one);
}

static void state_kernel(sp_builder *b, const convolution *c)
{
    b->rule->kernel = SP_KERNEL_CONVOLUTION;
    b->rule->result_order = SP_ORDER_AS_OPERAND;
    b->rule->convolution.transposed = c->transposed;
    const sp_size *stride = sp_arg_spatial(b, "stride", c->spatial, 1, NULL);
    const sp_size *dilation = sp_arg_spatial(b, "dilation", c->spatial, 1, NULL);
    bool is_lopsided = false;
    for (int i = 0; i < c->spatial; i++) {
        b->rule->convolution.strided |= stride[i].value > 1;
        is_lopsided |= dilation[i].value % 2 == 1 && c->w->size[2 + i].value % 2 == 0;
    }
    /* Kernels pad both sides alike, so the odd row is added to a copy. */
    if (is_lopsided && sp_arg_is(b, "padding", "same"))
        sp_rule_temporary_like(b, c->x, c->x->dtype);
    /* Backward holds the image, the weight and the result's gradient in the kernel's layout too. */
    const sp_tensor *reordered[] = {c->x, c->w, c->y};
    for (int i = 0; i < SP_COUNT_OF(reordered); i++)
        sp_rule_scratch(b, sp_rule_factors_of(reordered[i]), sp_dtype_bytes(c->x->dtype),
                        SP_SCRATCH_BACKWARD);
}

static void convolution_rule(sp_builder *b)
{
    convolution c = {sp_arg_at(b, 0), sp_arg_at(b, 1), sp_arg_tensor(b, "bias")};
    const int stated = b->variant & SPATIAL_MASK;
    sp_require_rank(b, c.w, stated ? stated + 2 : 3, stated ? stated + 2 : 5);
    sp_require_rank(b, c.x, stated ? stated + 1 : c.w->rank, c.w->rank);
    sp_require_rank(b, c.bias, 1, 1);
    sp_require_same_dtype(b, c.w, c.x);
    /* Of the other forms, some kernels convert the bias. */
    if (stated && !(b->variant & TRANSPOSED) && sp_arg(b, "padding")->kind != SP_ARG_STRING)
        sp_require_same_dtype(b, c.bias, c.x);
    c.spatial = c.w->rank - 2;
    c.channel = c.x->rank - c.spatial - 1;
    c.transposed = b->variant & TRANSPOSED || sp_arg_flag(b, "transposed");
    c.y = sp_rule_output(b, c.x->dtype);

    const sp_factor_set batch = sp_rule_pass(b, c.x, 0, c.channel, c.y);
    const int inputs = bind_channels(b, &c);
    sp_factor_set positions = 0;
    for (int i = 0; i < c.spatial; i++) {
        const int dim = c.channel + 1 + i;
        sp_rule_resize(b, c.x, dim, c.y, convolved_size(b, &c, i));
        sp_rule_dim(b, c.w, 2 + i, SP_FACTOR_WHOLE);
        positions |= sp_rule_factors_of_dim(c.transposed ? c.x : c.y, dim);
    }
    sp_rule_count_flops(b, batch | positions | sp_rule_factors_of(c.w));
    sp_rule_add_once(b, c.bias, sp_only(inputs));
    sp_rule_linear(b, c.x, c.bias);
    sp_rule_linear(b, c.w, c.bias);
    sp_rule_save(c.x);
    sp_rule_save(c.w);
    state_kernel(b, &c);
    b->rule->named_dims = 2;
    b->rule->named_weight = 1;
}

static const sp_op_row rows[] = {
    {"convolution(Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[] padding, "
     "SymInt[] dilation, bool transposed, SymInt[] output_padding, SymInt groups)",
     convolution_rule, .autocast = SP_AUTOCAST_LOWER},
    {"conv1d(Tensor input, Tensor weight, Tensor? bias=None, SymInt[1] stride=[1], SymInt[1] "
     "padding=[0], SymInt[1] dilation=[1], SymInt groups=1)",
     convolution_rule, 1, .autocast = SP_AUTOCAST_LOWER},
    {"conv1d.padding(Tensor input, Tensor weight, Tensor? bias=None, SymInt[1] stride=[1], str "
     "padding='valid', SymInt[1] dilation=[1], SymInt groups=1)",
     convolution_rule, 1, .autocast = SP_AUTOCAST_LOWER},
    {"conv2d(Tensor input, Tensor weight, Tensor? bias=None, SymInt[2] stride=[1, 1], SymInt[2] "
     "padding=[0, 0], SymInt[2] dilation=[1, 1], SymInt groups=1)",
     convolution_rule, 2, .autocast = SP_AUTOCAST_LOWER},
    {"conv2d.padding(Tensor input, Tensor weight, Tensor? bias=None, SymInt[2] stride=[1, 1], str "
     "padding='valid', SymInt[2] dilation=[1, 1], SymInt groups=1)",
     convolution_rule, 2, .autocast = SP_AUTOCAST_LOWER},
    {"conv3d(Tensor input, Tensor weight, Tensor? bias=None, SymInt[3] stride=[1, 1, 1], SymInt[3] "
     "padding=[0, 0, 0], SymInt[3] dilation=[1, 1, 1], SymInt groups=1)",
     convolution_rule, 3, .autocast = SP_AUTOCAST_LOWER},
    {"conv3d.padding(Tensor input, Tensor weight, Tensor? bias=None, SymInt[3] stride=[1, 1, 1], "
     "str padding='valid', SymInt[3] dilation=[1, 1, 1], SymInt groups=1)",
     convolution_rule, 3, .autocast = SP_AUTOCAST_LOWER},
    {"conv_transpose1d(Tensor input, Tensor weight, Tensor? bias=None, SymInt[1] stride=[1], "
     "SymInt[1] padding=[0], SymInt[1] output_padding=[0], SymInt groups=1, SymInt[1] "
     "dilation=[1])",
     convolution_rule, 1 | TRANSPOSED, .autocast = SP_AUTOCAST_LOWER},
    {"conv_transpose2d.input(Tensor input, Tensor weight, Tensor? bias=None, SymInt[2] stride=[1, "
     "1], SymInt[2] padding=[0, 0], SymInt[2] output_padding=[0, 0], SymInt groups=1, SymInt[2] "
     "dilation=[1, 1])",
     convolution_rule, 2 | TRANSPOSED, .autocast = SP_AUTOCAST_LOWER},
    {"conv_transpose3d.input(Tensor input, Tensor weight, Tensor? bias=None, SymInt[3] stride=[1, "
     "1, 1], SymInt[3] padding=[0, 0, 0], SymInt[3] output_padding=[0, 0, 0], SymInt groups=1, "
     "SymInt[3] dilation=[1, 1, 1])",
     convolution_rule, 3 | TRANSPOSED, .autocast = SP_AUTOCAST_LOWER},
    {"_convolution(Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[] padding, "
     "SymInt[] dilation, bool transposed, SymInt[] output_padding, SymInt groups, bool benchmark, "
     "bool deterministic, bool cudnn_enabled, bool allow_tf32)",
     convolution_rule, .autocast = SP_AUTOCAST_LOWER},
};
SP_FAMILY(convolutions, "Convolutions", rows);

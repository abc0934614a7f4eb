/* Fourier transforms. The transformed dimensions are needed whole, and the others pass. */
#include "daemon/planner/ops/builder.h"

enum { FROM_REAL = 1, TO_REAL = 2 };

/* The dimensions to transform, and what length the signal is cut or padded to in each. */
typedef struct signal {
    sp_dim_set dims;
    int last; /* a real signal's spectrum has only half of this one */
    sp_size length[SP_MAX_RANK];
} signal;

static signal read_signal(sp_builder *b, const sp_tensor *x)
{
    const sp_sizes dims = sp_arg_sizes(b, "dim");
    const sp_sizes lengths = sp_arg_sizes(b, sp_arg_given(b, "n") ? "n" : "s");
    const int count = dims.count ? dims.count : lengths.count ? lengths.count : x->rank;
    sp_require_rank(b, x, (int)sp_max(count, 1), SP_MAX_RANK);
    sp_require(b, !lengths.count || lengths.count == count, "s and dim must have as many entries");
    sp_arg_dims(b, "dim", x->rank);
    signal s = {0};
    for (int i = 0; i < count; i++) {
        const int dim = s.last =
            dims.count ? sp_wrap_dim(b, dims.at[i].value, x->rank) : x->rank - count + i;
        sp_size length = x->size[dim];
        if (i < lengths.count && !sp_always(lengths.at[i], -1))
            length = lengths.at[i];
        else if (b->variant & TO_REAL && i == count - 1)
            length = sp_arg_given(b, "last_dim_size")
                         ? sp_arg_size(b, "last_dim_size")
                         : sp_times(b, sp_constant(2), sp_minus(b, length, sp_constant(1)));
        sp_require(b, sp_at_least(b, length, 1), "the signal must have at least one point");
        s.dims |= 1U << dim;
        s.length[dim] = length;
    }
    return s;
}

static sp_size half_spectrum(sp_builder *b, sp_size length)
{
    return sp_plus(b, sp_over(b, length, sp_constant(2)), sp_constant(1));
}

static void transform_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    const sp_dtype dtype = sp_complex_dtype(sp_floating_dtype(x->dtype));
    sp_require(b, x->dtype != SP_BFLOAT16, "there is no Fourier transform of bfloat16");
    sp_require(b, !(b->variant & FROM_REAL) || x->dtype != dtype, "self must be real");
    signal s = read_signal(b, x);
    if (b->variant & FROM_REAL && (!sp_arg_given(b, "onesided") || sp_arg_flag(b, "onesided")))
        s.length[s.last] = half_spectrum(b, s.length[s.last]);
    sp_tensor *y = sp_rule_output(b, b->variant & TO_REAL ? sp_real_dtype(dtype) : dtype);
    for (int d = 0; d < x->rank; d++) {
        if (s.dims >> d & 1)
            sp_rule_resize(b, x, d, y, s.length[d]);
        else
            sp_rule_pass(b, x, d, d + 1, y);
    }
    x->rule.saved = sp_dtype_class_of(x->dtype) != SP_COMPLEX && !(b->variant & TO_REAL);
    sp_rule_no_empty_shard(b, SP_ALL_FACTORS);
    sp_rule_linear(b, x);
}

static void shift_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    const sp_dim_set dims = sp_arg_dims(b, "dim", x->rank);
    sp_rule_along(b, x, x->dtype, dims ? dims : SP_ALL_DIMS, SP_FACTOR_WHOLE);
    sp_rule_linear(b, x);
}

/* [batch, time] to [batch, frequencies, frames] */
static void short_time_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *window = sp_arg_tensor(b, "window");
    sp_require_floating(b, x);
    sp_require_rank(b, x, 1, 2);
    sp_require_rank(b, window, 1, 1);
    const sp_size points = sp_arg_size(b, "n_fft"), time = x->size[x->rank - 1];
    const sp_size hop = sp_arg_given(b, "hop_length") ? sp_arg_size(b, "hop_length")
                                                      : sp_over(b, points, sp_constant(4));
    const sp_size width = sp_arg_given(b, "win_length") ? sp_arg_size(b, "win_length") : points;
    sp_require(b, points.value > 0 && sp_at_most(b, points, time),
               "n_fft must be from 1 to the signal's %s points", sp_show(b, time));
    sp_require(b, sp_at_least(b, hop, 1), "hop_length must be positive");
    sp_require_size(b, window, 0, width);
    const sp_dtype given = sp_result_type(b, (sp_tensor *[]){x, window}, 2);
    const bool is_real = sp_dtype_class_of(given) != SP_COMPLEX;
    const bool onesided = sp_arg_given(b, "onesided") ? sp_arg_flag(b, "onesided") : is_real;
    const bool as_pairs =
        sp_arg_given(b, "return_complex") ? !sp_arg_flag(b, "return_complex") : is_real;
    sp_tensor *y = sp_rule_output(b, as_pairs ? sp_real_dtype(given) : sp_complex_dtype(given));
    sp_rule_no_empty_shard(b, sp_rule_pass(b, x, 0, x->rank - 1, y));
    sp_rule_extend(b, y, onesided ? half_spectrum(b, points) : points);
    const sp_size span = sp_minus(b, time, sp_arg_flag(b, "align_to_window") ? width : points);
    sp_rule_resize(b, x, x->rank - 1, y, sp_plus(b, sp_over(b, span, hop), sp_constant(1)));
    if (as_pairs)
        sp_rule_extend(b, y, sp_constant(2));
    sp_rule_save_like(b, y, y->dtype); /* the windowed frames, which are about as large */
    sp_rule_linear(b, x);
}

#define ONE_DIM "(Tensor self, SymInt? n=None, int dim=-1, str? norm=None)"
#define TWO_DIMS "(Tensor self, SymInt[1]? s=None, int[1] dim=[-2, -1], str? norm=None)"
#define ANY_DIMS "(Tensor self, SymInt[1]? s=None, int[1]? dim=None, str? norm=None)"

static const sp_op_row rows[] = {
    {"fft_fft" ONE_DIM, transform_rule},
    {"fft_fft2" TWO_DIMS, transform_rule},
    {"fft_fftn" ANY_DIMS, transform_rule},
    {"fft_ifft" ONE_DIM, transform_rule},
    {"fft_ifft2" TWO_DIMS, transform_rule},
    {"fft_ifftn" ANY_DIMS, transform_rule},
    {"fft_rfft" ONE_DIM, transform_rule, FROM_REAL},
    {"fft_rfft2" TWO_DIMS, transform_rule, FROM_REAL},
    {"fft_rfftn" ANY_DIMS, transform_rule, FROM_REAL},
    {"fft_irfft" ONE_DIM, transform_rule, TO_REAL},
    {"fft_irfft2" TWO_DIMS, transform_rule, TO_REAL},
    {"fft_irfftn" ANY_DIMS, transform_rule, TO_REAL},
    {"_fft_c2c(Tensor self, SymInt[] dim, int normalization, bool forward)", transform_rule},
    {"_fft_r2c(Tensor self, int[] dim, int normalization, bool onesided)", transform_rule,
     FROM_REAL},
    {"_fft_c2r(Tensor self, int[] dim, int normalization, SymInt last_dim_size)", transform_rule,
     TO_REAL},
    {"fft_fftshift(Tensor self, int[1]? dim=None)", shift_rule},
    {"fft_ifftshift(Tensor self, int[1]? dim=None)", shift_rule},
    {"stft(Tensor self, int n_fft, int? hop_length=None, int? win_length=None, Tensor? "
     "window=None, bool normalized=False, bool? onesided=None, bool? return_complex=None, bool? "
     "align_to_window=None)",
     short_time_rule},
};
SP_FAMILY(spectra, "Fourier transforms", rows);

"""At least one valid call of every op in the table, with sizes that split unevenly."""

import functools

import torch
from op_cases import make_case, overload, table
from op_values import draw_operands

_LISTED = []
ELEMENTWISE_FAMILIES = ("Arithmetic", "Comparison and logic", "Activations and dropout")


def _tensor(shape, dtype, **more):
    return {"tensor": {"shape": list(shape), "dtype": dtype, "requires_grad": False} | more}


def f(*shape, dtype="float64"):
    """Floats that require a gradient."""
    return _tensor(shape, dtype, requires_grad=True)


def c(*shape):
    """Floats that are constants."""
    return _tensor(shape, "float64")


def z(*shape):
    return f(*shape, dtype="complex128")


def i(*shape):
    return _tensor(shape, "int64")


def m(*shape):
    return _tensor(shape, "bool")


def given(values, dtype="int64", **more):
    return _tensor(torch.tensor(values).shape, dtype, values=values, **more)


def call(name, *args, **kwargs):
    return make_case(overload(f"aten.{name}{'' if '.' in name else '.default'}"), args, kwargs)


def add(names, *args, **kwargs):
    _LISTED.extend(call(name, *args, **kwargs) for name in names.split())


F64 = {"dtype": torch.float64}
X, X3, X4 = f(5, 6), f(3, 4, 5), f(3, 4, 5, 6)

# Element by element, where the schema does not suggest a valid call or there is more to try
add("add.Tensor sub.Tensor mul.Tensor div.Tensor", f(5, 1, 3), f(6, 1))
add("add.Tensor mul.Tensor div.Tensor", X, 2.5)
add("add.Tensor mul.Tensor", X, i(6))
add("add.Tensor", X, f(), alpha=3)
add("add.Tensor mul.Tensor", i(5, 6), i(5, 6))
add("div.Tensor_mode divide.Tensor_mode", X, f(6), rounding_mode="floor")
add("div.Tensor_mode", X, f(6), rounding_mode=None)
add("div.Scalar_mode", X, 2, rounding_mode="trunc")
add("floor_divide", c(5, 6), c(6))
add("floor_divide.Scalar", c(5, 6), 0.3)
add("clamp clip", X, -0.5, 0.5)
add("clamp.Tensor clip.Tensor", X, f(6), f(5, 1))
add("where.self", m(5, 1), X, f(6))
add("where.ScalarSelf", m(5, 6), 0.0, X)
add("where.ScalarOther", m(5, 6), X, 0)
add("where.ScalarOther", m(5, 6), X, 2.0)
add("where.Scalar", m(5, 6), 1, 2.0)
add("masked_fill.Scalar", X, m(6), 0)
add("masked_fill.Scalar", X, m(5, 1), -3.0)
add("masked_fill.Tensor", X, m(5, 6), f())
add("bucketize.Tensor", c(5, 6), given([-1.0, 0.0, 0.5, 1.0], "float64"))
add("searchsorted.Tensor", given([[0, 2, 4], [1, 2, 3], [0, 1, 5]]), i(3, 5))
add("isin.Tensor_Tensor", i(5, 6), i(3))
add("prelu", X3, f(4))
add("prelu", X3, f(1))
add("glu", f(5, 12))
add("softshrink hardshrink", X, 0.3)
add("dropout feature_dropout alpha_dropout feature_alpha_dropout native_dropout", X3, 0.5, True)
add("dropout native_dropout", X, 0.5, False)

# Copies and casts
add("alias lift_fresh resolve_conj resolve_neg clone lift_fresh_copy alias_copy positive", X)
add("contiguous detach zero", X)
add("conj _conj", z(5, 6))
add("contiguous", X4, memory_format=torch.channels_last)
add("to.dtype", X, torch.float32)
add("to.dtype", X, torch.int32)
add("to.dtype", X, torch.float64)
add("to.device", X, torch.device("cpu"), torch.float32)
add("to.dtype_layout _to_copy", i(5, 6), **F64)
add("to.other type_as", f(5, 6, dtype="float32"), c(7))
add("copy", X, f(6))
add("fill.Scalar", X, 2)
add("fill.Tensor", X, f())

# New tensors
add("empty.memory_format zeros ones rand randn", [5, 6], **F64)
add("rand.generator randn.generator", [5, 6], generator=None)
add("empty_strided", [5, 6], [1, 5])
add("empty_permuted", [5, 6], [1, 0])
add("full", [5, 6], 3)
add("scalar_tensor", 2.0)
add("randint", 1000, [5, 6])
add("randint.low", 3, 1000, [5, 6])
add("normal.float_float", 0.0, 2.0, [5, 6])
add("normal.Tensor_float", c(5, 6))
add("normal.Tensor_Tensor", c(5, 6), c(6))
add("new_empty new_zeros new_ones", f(7), [5, 6])
add("new_empty_strided", f(7), [5, 6], [6, 1])
add("new_full", f(7), [5, 6], 2)
add("empty_like zeros_like ones_like rand_like randn_like", X)
add("full_like randint_like", X, 1000)
add("randint_like.low_dtype", X, 3, 1000)
add("bernoulli uniform normal_functional exponential", c(5, 6))
add("bernoulli.p", c(5, 6), 0.5)
add("arange eye randperm fft_fftfreq hann_window hamming_window blackman_window bartlett_window", 7)
for window in ("hann", "hamming", "blackman", "bartlett"):
    add(f"{window}_window.periodic", 7, False)
add("arange.start eye.m", 2, 9)
add("arange.start_step", 0.5, 9, 0.75)
add("linspace logspace", 0, 2, 7)
for offset in (-9, -1, 0, 2, 9):
    add("tril_indices triu_indices", 4, 5, offset)

# Views and reshapes
add("transpose.int swapaxes swapdims movedim.int moveaxis.int", X3, 0, 2)
add("movedim.intlist moveaxis.intlist", X3, [0, 1], [2, 0])
add("t numpy_T mT mH matrix_H adjoint", X)
add("atleast_1d atleast_2d atleast_3d", f(5))
add("permute", X3, [1, 2, 0])
add("unsqueeze", X, 1)
add("squeeze", f(3, 1, 5))
add("squeeze.dim", f(3, 1, 5), 0)
add("squeeze.dims", f(3, 1, 5), [1, 2])
add("expand broadcast_to", f(5, 1), [3, -1, 6])
add("expand_as", f(5, 1), c(3, 5, 6))
add("broadcast_tensors", [f(5, 1), f(6)])
add("meshgrid", [f(5), f(6)])
add("meshgrid.indexing", [f(5), c(6)], indexing="xy")
add("view_as_real real imag", z(5, 6))
add("view_as_complex", f(5, 6, 2))
add("as_strided", X, [4, 3], [6, 2])
add("as_strided", f(5, 6, 1), [5, 6, 1], [6, 1, 6])
add("view reshape _unsafe_view view_copy", X3, [12, -1])
add("view", f(4, 16), [4, 2, 8])
add("view", f(6, 4), [4, 6])
add("view", f(12, 10), [2, 6, 5, 2])
add("view", f(2, 3, 8), [6, 1, 4, 2])
add("view_as reshape_as", X3, c(6, 10))
add("flatten.using_ints", X3, 1)
add("ravel", X)
add("unflatten.int", f(5, 12), 1, [3, -1])
add("view.dtype", c(5, 6), torch.int32)
add("pixel_shuffle", f(3, 8, 3, 2), 2)
add("pixel_unshuffle", f(3, 2, 6, 4), 2)
add("channel_shuffle", f(3, 12, 2), 3)

# Slices and padding
add("slice.Tensor", X, 1, 1, 5, 2)
add("slice.Tensor", X, 1, 0, 2**63 - 1)
add("slice.Tensor", X, 1, -6, 6)
add("slice_scatter", X, f(5, 2), 1, 1, 5, 2)
add("slice_scatter", X, X, 1, 0, 6)
add("narrow", X3, 1, 1, 2)
add("select.int", X3, 1, -1)
add("select_scatter", X3, f(3, 5), 1, 2)
add("unfold", X, 1, 3, 2)
add("pad constant_pad_nd", X3, [1, 2, 0, 0])
add("pad", X3, [1, -1], "constant", 2.0)
for mode in ("reflect", "replicate", "circular"):
    add("pad", X4, [1, 2, 0, 0], mode)
for n in (1, 2, 3):
    add(f"reflection_pad{n}d replication_pad{n}d", f(3, 4, *[3] * n), [1, 2] * n)
add("flip", X3, [1])
add("fliplr flipud rot90", X3)
add("roll", X3, [2], [1])
add("roll", X, [2])
add("tril triu", X3, 1)
add("diff", X3)
add("diff", X, 2, 0, f(2, 6), f(1, 6))

# Joins and splits
add("cat concat concatenate stack", [X, X, X], 1)
add("cat", [f(8, 3), f(4, 3), f(4, 3)])
add("cat", [f(5, 3), f(0), f(2, 3)])
add("cat", [X, i(5, 4)], 1)
add("hstack vstack dstack column_stack", [f(6), f(6)])
add("hstack column_stack", [X, f(5, 4)])
add("split.Tensor unsafe_split.Tensor", f(5, 12), 4, 1)
add("split.Tensor", f(5, 20), 8, 1)
add("chunk unsafe_chunk tensor_split.sections", f(5, 12), 2, 1)
add("chunk tensor_split.sections", f(5, 7), 3, 1)
add("split_with_sizes split.sizes", f(16, 3), [8, 4, 4])
add("split_with_sizes", f(7, 3), [2, 5])
add("tensor_split.indices", X, [1, 4], 1)
add("unbind.int", X3, 1)
add("repeat", X, [2, 1, 3])
add("tile", X, [2])
add("repeat_interleave.self_int", X, 2, 1, output_size=12)
add("repeat_interleave.self_int", X, 2)

# Reductions
add("sum mean prod max min var std var_mean std_mean norm.Scalar median nansum nanmean", X)
add("sum.dim_IntList mean.dim amax amin logsumexp linalg_vector_norm", X3, dim=[0, 2])
add("sum.dim_IntList mean.dim amax logsumexp nansum nanmean", X3, [1], True)
add("sum.dim_IntList count_nonzero.dim_IntList amax", i(5, 6), [1])
add("amax amin", c(5, 6), [1])
add("sum any all count_nonzero", m(5, 6))
add("any.dim all.dim", m(9, 3), 1)
add("any.dims all.dims", m(2, 9, 2), [0, 2])
add("max.dim min.dim argmax argmin prod.dim_int median.dim mode", X, 1)
add("max.dim argmin", i(5, 6), 1, True)
add("argmax", X)
add("aminmax", c(5, 6), dim=1)
add("kthvalue", X, 2)
add("quantile.scalar", X, 0.3, 1)
for statistic in ("var", "std", "var_mean", "std_mean"):
    add(f"{statistic}.dim {statistic}.correction", X3, [1])
add("linalg_vector_norm norm.ScalarOpt_dim linalg_norm", X, 1, [1])
add("norm.ScalarOpt_dim_dtype", X, 2, [1], True, **F64)
add("linalg_vector_norm", X, 3, [1], True)
add("linalg_vector_norm", X, float("inf"), [1])
add("var.correction", X, [0], correction=0, keepdim=True)
add("std.dim", X, [1], False)
add("std linalg_vector_norm", given([0.0] * 5, "float64", requires_grad=True))
add("linalg_norm", X3, 1, [1, 2])
add("linalg_matrix_norm.str_ord", X3)
add("histc", c(5, 6), 4, -1, 1)
add("histc", c(5, 6), 4)

# Along a row
add("softmax.int log_softmax.int _safe_softmax special_softmax special_log_softmax", X, 1)
add("softmax.int", f(5, 6, dtype="float32"), 0, torch.float64)
add("_softmax _log_softmax", X, -1, False)
add("cumsum cumprod logcumsumexp cummax cummin sort argsort", X, 1)
add("sort.stable argsort.stable", X, stable=True)
add("topk multinomial", X, 2)

# Products
add("linear", f(3, 5, 6), f(7, 6), f(7))
add("linear", X, f(7, 6))
add("linear", f(6), f(6))
add("matmul linalg_matmul", f(3, 1, 5, 6), f(2, 6, 3))
add("matmul", f(6), f(3, 6, 5))
add("mm", X, f(6, 7))
add("mm", i(5, 6), i(6, 7))
add("mv matmul inner linalg_vecdot", X, f(6))
add("dot vdot outer", f(5), f(5))
add("bmm", X3, f(3, 5, 2))
add("addmv", f(5), X, f(6), beta=2)
add("addmm", f(7), X, f(6, 7), beta=0.5, alpha=2)
add("addmm", i(7), i(5, 6), i(6, 7))
add("addmm", f(5, 7), X, f(6, 7))
add("baddbmm", f(3, 4, 2), X3, f(3, 5, 2))
add("addbmm", f(2), X3, f(3, 5, 2))
add("addr", f(6), f(5), f(6))
add("tensordot", X3, f(5, 2, 3), [0, 2], [2, 0])
add("bilinear", f(3, 4), f(3, 5), f(6, 4, 5), f(6))
add("kron", f(3, 2), f(5))
ENDS = given([8, 16, 24], "int32")
HALF = {"dtype": "bfloat16"}
add("_grouped_mm", f(24, 32, **HALF), f(3, 32, 32, **HALF), ENDS)
add("_grouped_mm", f(11, 8, **HALF), f(3, 8, 8, **HALF), given([2, 2, 11], "int32"))
add("_grouped_mm", f(3, 16, 16, **HALF), f(3, 16, 16, **HALF))
add("_grouped_mm", f(16, 24, **HALF), f(24, 16, **HALF), ENDS)
add("einsum", "bqd,bkd->bqk", [X3, f(3, 2, 5)])
add("einsum", "...ij,...jk", [f(3, 1, 4, 5), f(2, 5, 3)])
add("einsum", "bi,ij,bj->b", [f(3, 4), f(4, 5), f(3, 5)])
add("einsum", "iij->ji", [f(4, 4, 5)])
add("einsum", "ij,jk->i", [X, f(1, 3)])
add("einsum", "i,j->ij", [f(5), f(6)])

# Attention
SDPA, FLASH = "scaled_dot_product_attention", "_scaled_dot_product_flash_attention_for_cpu"
Q, KV = f(3, 4, 5, 2), f(3, 4, 6, 2)
add(f"{SDPA} {FLASH}", Q, KV, KV)
add(f"{SDPA} {FLASH}", Q, KV, KV, is_causal=True)
add(SDPA, Q, KV, KV, f(1, 4, 5, 6), scale=0.3)
add(SDPA, Q, KV, KV, given([[True, False, True, True, False, True]] * 5, "bool"))
add(SDPA, f(2, 6, 5, 2), f(2, 3, 5, 2), f(2, 3, 5, 2), is_causal=True, enable_gqa=True)
add(SDPA, f(2, 4, 5, 2), f(2, 1, 5, 2), f(2, 1, 5, 2), enable_gqa=True)
add(SDPA, f(3, 5, 2), f(1, 6, 2), f(3, 6, 4))
add(SDPA, Q, KV, KV, dropout_p=0.5)

# Convolutions
add("conv1d", f(2, 8, 10), f(8, 1, 3), f(8), groups=8)
add("conv1d", f(5, 7), f(6, 5, 3))
add("conv2d", f(3, 8, 4, 4), f(12, 4, 2, 2), f(12), [2, 1], [1, 0], groups=2)
add("conv2d.padding", i(4, 5, 5), i(1, 4, 2, 3), given([3.0], "float64"))
add("conv3d", f(3, 5, 3, 3, 3), f(6, 5, 2, 2, 2), f(6))
for n in (1, 2, 3):
    add(f"conv{n}d.padding", f(3, 4, *[3] * n), f(5, 4, *[3] * n), f(5), [1] * n, "same")
    name = f"conv_transpose{n}d{'.input' if n > 1 else ''}"
    add(name, f(3, 8, *[2] * n), f(8, 3, *[2] * n), f(6), [2] * n, groups=2)
add("convolution", f(3, 4, 5), f(4, 3, 2), f(6), [2], [1], [1], True, [1], 2)
add("_convolution", f(3, 4, 5), f(6, 4, 2), f(6), [1], [0], [2], False, [0], 1, *[False] * 4)

# Pooling and resampling
for n in (1, 2, 3):
    image, size = f(3, 5, *[4] * n), [3] * n
    add(f"avg_pool{n}d max_pool{n}d max_pool{n}d_with_indices", image, [2] * n)
    add(f"adaptive_avg_pool{n}d adaptive_max_pool{n}d upsample_nearest{n}d", image, size)
    add(f"adaptive_avg_pool{n}d", image, [1] * n)
    add(f"upsample_nearest{n}d.vec _upsample_nearest_exact{n}d.vec", image, None, [1.5] * n)
    smooth = f"upsample_{('linear', 'bilinear', 'trilinear')[n - 1]}{n}d"
    add(smooth, image, size, True)
    add(f"{smooth}.vec", image, size, False, None)
add("max_pool2d avg_pool2d", f(5, 4, 4), [2, 2])
add("_adaptive_avg_pool2d", X4, [2, 2])
add("_adaptive_avg_pool3d", X4, [2, 2, 2])
add("upsample_bicubic2d", X4, [3, 3], False)
for name in ("upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"):
    add(f"{name}.vec", X4, [3, 3], False, None)
add("max_unpool2d", f(3, 2, 1, 2), given([[[[0, 3]], [[5, 2]]]] * 3), [2, 4])
add("im2col", X4, [2, 2], [1, 1], [0, 0], [2, 2])
add("col2im", f(3, 12, 4), [4, 4], [2, 2], [1, 1], [0, 0], [2, 2])
add("grid_sampler grid_sampler_2d", X4, f(3, 2, 3, 2), 0, 0, False)
add("grid_sampler_3d", f(2, 3, 2, 2, 2), f(2, 2, 1, 3, 3), 0, 0, False)

# Normalisation
add("layer_norm native_layer_norm", X3, [5], f(5), f(5), 1e-5)
add("layer_norm rms_norm", X3, [4, 5])
add("rms_norm", X3, [5], f(5))
AFFINE, RUNNING = (f(4), f(4)), (c(4), given([1.0, 2.0, 0.5, 3.0], "float64"))
for training in (True, False):
    add("batch_norm instance_norm", X3, *AFFINE, *RUNNING, training, 0.1, 1e-5, False)
    add("native_batch_norm _native_batch_norm_legit", X3, *AFFINE, *RUNNING, training, 0.1, 1e-5)
add("batch_norm instance_norm", X3, None, None, None, None, True, 0.1, 1e-5, False)
add("_native_batch_norm_legit_functional", X3, *AFFINE, *RUNNING, True, 0.1, 1e-5)
add("_native_batch_norm_legit.no_stats", X3, *AFFINE, True, 0.1, 1e-5)
add("_native_batch_norm_legit_no_training", X3, *AFFINE, *RUNNING, 0.1, 1e-5)
add("group_norm", f(3, 12, 2), 6, f(12), f(12))
add("native_group_norm", f(5, 12, 2), f(12), f(12), 5, 12, 2, 4, 1e-5)
add("_weight_norm", X3, f(3, 1, 1), 0)
add("_weight_norm", X3, f(1, 1, 5), 2)

# Lookups and scatters
add("embedding", f(7, 6), i(3, 5))
add("embedding", f(7, 6), i(3, 9), 4)
add("embedding", f(7, 6), i(3, 5), -1, True)
add("embedding_bag.padding_idx", f(7, 6), i(9), given([0, 2, 6]), False, 2, False, None, False, 1)
add("_embedding_bag", f(7, 6), i(9), given([0, 2, 6]), False, 2)
add("index_select", f(3, 7, 2), 1, i(5))
add("gather", f(5, 7), 1, i(5, 3))
add("gather", f(7, 6), 0, i(3, 4))
add("take_along_dim", f(5, 7), i(1, 3), 1)
add("take", X, i(3, 5))
add("index.Tensor _unsafe_index.Tensor", X3, [None, i(7)])
add("index.Tensor", X3, [i(6, 1), None, i(2)])
add("index.Tensor", X4, [None, i(2), i(7, 1)])
add("index.Tensor", X3, [given([-1, 0, -3])])
add("index.Tensor", X3, [m(3, 4)])
add("one_hot", i(5, 6), 7)
DISTINCT = given([[0, 1], [2, 0], [5, 4], [3, 2], [1, 5]])
add("scatter.src scatter_add", X, 1, DISTINCT, f(5, 2))
add("scatter_add", X, 1, i(5, 7), f(5, 7))
add("scatter_add", X, 1, i(3, 4), f(3, 4))
add("scatter.value", X, 1, DISTINCT, 2.0)
add("scatter.reduce", c(5, 6), 1, DISTINCT, c(5, 2), reduce="multiply")
add("scatter.value_reduce", c(5, 6), 1, DISTINCT, 2.0, reduce="add")
add("scatter_reduce.two", X, 1, i(5, 7), f(5, 7), "amax")
add("index_add", X, 0, i(7), f(7, 6), alpha=2)
add("index_copy", X, 0, given([3, 0, 1]), f(3, 6))
add("index_reduce", X, 0, i(7), f(7, 6), "mean")
add("index_fill.int_Scalar", X, 0, i(2), 2.0)
add("index_fill.int_Tensor", X, 0, i(2), f())
add("index_put _unsafe_index_put", X, [i(7)], f(7, 6), True)
add("index_put", X, [None, given([4, 0, 1])], f(3))
add("index_put", X, [m(5)], f())
add("masked_scatter", X, m(6), f(30))

# Sizes that the data decides
add("nonzero nonzero_numpy where argwhere", m(5, 6))
add("masked_select", X, m(6))
add("bincount", i(9), None, 4)
add("_unique2", i(5, 6), True, True, True)
add("repeat_interleave.Tensor", given([2, 0, 3]), output_size=5)
add("repeat_interleave.self_Tensor", f(3, 6), given([2, 0, 3]), 0, output_size=5)

# Losses
for reduction in (0, 1, 2):
    add("cross_entropy_loss nll_loss_nd nll_loss", f(9, 6), i(9), None, reduction, 1)
    add("cross_entropy_loss nll_loss_nd", X3, i(3, 5), c(4), reduction, 2)
    add("cross_entropy_loss", f(9, 6), i(9), c(6), reduction, 1, 0.2)
    add("cross_entropy_loss", X, X, c(6), reduction, -100, 0.2)
    add("mse_loss l1_loss", X, X, reduction)
add("cross_entropy_loss", f(9, 6), i(9), label_smoothing=0.1)
add("cross_entropy_loss", f(6), i())
add("smooth_l1_loss huber_loss kl_div soft_margin_loss hinge_embedding_loss", X, c(5, 6))
add("poisson_nll_loss", X, c(5, 6), True, False, 1e-8, 1)
add("binary_cross_entropy", X, c(5, 6), c(6))
add("binary_cross_entropy_with_logits", X, c(5, 6), c(5, 1), c(6))
add("margin_ranking_loss triplet_margin_loss", X, X, X)
add("cosine_embedding_loss", X, X, given([1, -1, 1, 1, -1]))
LABELS = given([[1, 2], [3, 1], [2, 2]])
add("ctc_loss.Tensor", f(6, 3, 4), LABELS, given([6, 5, 6]), given([2, 1, 2]))
add("ctc_loss.IntList", f(6, 3, 4), LABELS, [6, 5, 6], [2, 1, 2])

# Recurrent layers: input, states, weights, biases, layers, dropout, train, two ways, batch first
for name, gates in (("lstm", 4), ("gru", 3), ("rnn_tanh", 1), ("rnn_relu", 1)):
    weights = [f(2 * gates, 3), f(2 * gates, 2), f(2 * gates), f(2 * gates)]
    states = [f(2, 5, 2)] * 2 if name == "lstm" else f(2, 5, 2)
    add(f"{name}.input", f(5, 2, 3), states, weights * 2, True, 1, 0.0, True, True, True)
    add(f"{name}_cell", f(5, 3), [f(5, 2)] * 2 if name == "lstm" else f(5, 2), *weights)

# Distances, matrices and spectra
add("cosine_similarity pairwise_distance", X, f(1, 6))
add("cross linalg_cross", f(5, 3), f(5, 3))
add("cross", f(5, 3), f(5, 3), 1)
add("cdist _cdist_forward", X3, f(6, 5), 2.0, None)
add("diagonal linalg_diagonal diag_embed", X3, offset=1)
add("diagonal_scatter", X3, f(5, 3), 1)
add("diag trace", X)
add("diag", f(5), -1)
POSITIVE = [[[2.0 + n, 0.5], [0.5, 1.0 + 2 * n]] for n in range(5)]
SQUARES = given(POSITIVE, "float64", requires_grad=True)
add("inverse linalg_inv linalg_inv_ex linalg_cholesky linalg_cholesky_ex", SQUARES)
add("det logdet linalg_det linalg_matrix_exp linalg_eigh", SQUARES)
add("linalg_svdvals linalg_qr", X3)
add("linalg_svd", X3, False)
add("linalg_solve", SQUARES, f(5, 2, 3))
add("linalg_solve", SQUARES, f(5, 2))
add("linalg_solve_triangular", SQUARES, f(3, 2), upper=True, left=False)
for suffix in ("", "2"):
    add(f"fft_fft{suffix} fft_ifft{suffix} fft_irfft{suffix}", z(3, 4, 5))
    add(f"fft_rfft{suffix}", X3)
add("fft_fftn fft_ifftn fft_rfftn fft_irfftn", X3, [3, 6])
add("_fft_c2c", z(5, 6), [1], 0, True)
add("_fft_r2c", X, [1], 0, True)
add("_fft_c2r", z(5, 4), [1], 0, 6)
add("fft_fftshift fft_ifftshift", X, [1])
add("stft", f(5, 12), 4, 2, 4, c(4), return_complex=True)

# Sizes and assertions
add("sym_size.int", X, 1)
add("sym_numel", X)
add("_assert_tensor_metadata", X, dtype=torch.float64)


def _from_schema(name):
    """A call of an elementwise op, in the first dtype that PyTorch takes."""
    for make in (f, i, m):
        shapes = iter([(5, 6), (6,), (5, 1)])
        required = [a for a in overload(name)._schema.arguments if not a.has_default_value()]
        args = {a.name: make(*next(shapes)) if str(a.type) == "Tensor" else 2 for a in required}
        if draw_operands(case := {"op": name, "args": args}) is not None:
            return [case]
    return []


def _renamed(case, name):
    old, new = ([a.name for a in overload(op)._schema.arguments] for op in (case["op"], name))
    return {"op": name, "args": {new[old.index(k)]: v for k, v in case["args"].items()}}


@functools.cache
def samples():
    """By op. An op that writes in place, or copies a view, has the calls of its plain form."""
    found = {name: [case for case in _LISTED if case["op"] == name] for name in table()}
    for name, row in table().items():
        if row["family"] in ELEMENTWISE_FAMILIES and not row["twin"]:
            found[name] = _from_schema(name) * (len(found[name]) != 1) + found[name]
    for name, row in table().items():
        plain = row["twin"] or name.replace("_copy.", ".")
        found[name] = found[name] or [_renamed(case, name) for case in found.get(plain, [])]
    return found


def functional_samples():
    """A graph holds no op that writes in place: it runs its twin."""
    return [case for op, cases in samples().items() if not table()[op]["twin"] for case in cases]

"""The rewrites with all-reduces inside the op. plan.proto defines each."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable
from torch.utils import _pytree as pytree

from shardplan.layout import Layout
from shardplan.runtime.call import Arguments, Call, Rank
from shardplan.runtime.splits import Rewrite
from shardplan.v1 import plan_pb2

# (tensor, "sum" | "max" | "min") -> its reduction over the ranks that share the op's work.
Reduce = Callable[[torch.Tensor, str], torch.Tensor]

_NONE, _MEAN, _SUM = 0, 1, 2  # torch's codes for a loss's reduction


def _reducer(call: Call, axes: tuple[int, ...]) -> Reduce:
    all_reduce = call.rank.all_reduce
    return lambda tensor, kind: all_reduce(tensor, axes, kind) if axes else tensor


def _accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _local_extreme(x: torch.Tensor, dims: list[int], kind: str) -> torch.Tensor:
    """amax or amin that keeps its dimensions, and has an answer for an empty shard."""
    if x.numel() > 0:
        return x.amax(dims, keepdim=True) if kind == "max" else x.amin(dims, keepdim=True)
    if x.is_floating_point():
        low, high = -math.inf, math.inf
    elif x.dtype == torch.bool:
        low, high = False, True
    else:
        low, high = torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    return x.new_full(shape, low if kind == "max" else high)


# Batch norm


class _BatchNorm(torch.autograd.Function):
    """Normalises by statistics of the whole batch, which has `count` numbers a channel."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        mean: torch.Tensor,
        inverse_std: torch.Tensor,
        count: int,
        reduce: Reduce,
    ) -> torch.Tensor:
        ctx.save_for_backward(x, weight, mean, inverse_std)
        ctx.count, ctx.reduce = count, reduce
        y = x - _per_channel(mean, x)
        y *= _per_channel(inverse_std if weight is None else inverse_std * weight, x)
        if bias is not None:
            y += _per_channel(bias, x)
        return y.to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, mean, inverse_std = ctx.saved_tensors
        dims = [0, *range(2, x.dim())]
        normalised = (x - _per_channel(mean, x)).mul_(_per_channel(inverse_std, x))
        bias_grad, weight_grad = grad.sum(dims, dtype=mean.dtype), (grad * normalised).sum(dims)
        x_grad = None
        if ctx.needs_input_grad[0]:
            means = ctx.reduce(torch.stack([bias_grad, weight_grad]), "sum") / ctx.count
            x_grad = normalised.mul_(_per_channel(-means[1], x)).sub_(_per_channel(means[0], x))
            scale = inverse_std if weight is None else inverse_std * weight
            x_grad = x_grad.add_(grad).mul_(_per_channel(scale, x))
        wanted = zip((x_grad, weight_grad, bias_grad), ctx.needs_input_grad, strict=False)
        return (*(value if needed else None for value, needed in wanted), None, None, None, None)


def _per_channel(values: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return values.view(values.numel(), *[1] * (x.dim() - 2))


def _batch_statistics(x: torch.Tensor, count: int, reduce: Reduce) -> tuple[torch.Tensor, ...]:
    """Mean and biased variance. The sums are in float64, where their difference loses little."""
    sums = x.new_zeros((2, x.shape[1]), dtype=torch.float64)
    if x.numel() > 0:
        dims = [0, *range(2, x.dim())]
        variance, mean = torch.var_mean(x.to(_accumulator(x.dtype)), dims, correction=0)
        mean = mean.double()
        sums = torch.stack([mean, variance + mean * mean]) * (x.numel() // x.shape[1])
    mean, squares = reduce(sums, "sum") / count
    return mean, (squares - mean * mean).clamp(min=0)


def batch_norm(call: Call, rewrite: Rewrite) -> None:
    reduce = _reducer(call, rewrite.axes)
    count = math.prod(size for dim, size in enumerate(call.input_shapes[0]) if dim != 1)
    output_count = len(call.output_shapes)
    # The functional forms return the new running statistics last, and write nothing.
    returns_running = output_count >= 5

    def kernel(arguments: Arguments) -> Any:
        x = call.first_operand(arguments)
        mean, variance = _batch_statistics(x.detach(), count, reduce)
        running = []
        unbiased = variance * (count / max(count - 1, 1))
        for name, observed in (("running_mean", mean), ("running_var", unbiased)):
            if (old := arguments.get(name)) is not None:
                new = torch.lerp(old.detach(), observed.to(old.dtype), arguments["momentum"])
                running.append(new if returns_running else old.detach().copy_(new))
        dtype = _accumulator(x.dtype)
        mean, inverse_std = mean.to(dtype), (variance + arguments["eps"]).rsqrt().to(dtype)
        y = _BatchNorm.apply(
            x, arguments["weight"], arguments["bias"], mean, inverse_std, count, reduce
        )
        running = running if returns_running else []
        reserve = x.new_empty(0, dtype=torch.uint8)
        return [*[y, mean, inverse_std, reserve][: output_count - len(running)], *running]

    call.kernel = kernel


# Softmax


class _Softmax(torch.autograd.Function):
    """softmax, log_softmax or logsumexp (which keeps its dimension) along a split dimension."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, dim: int, variant: str, reduce: Reduce) -> torch.Tensor:
        peak = reduce(_local_extreme(x, [dim], "max").to(_accumulator(x.dtype)), "max")
        peak = peak.nan_to_num(math.nan, 0, 0)
        y = (x - peak).exp_()
        total = reduce(y.sum(dim, keepdim=True), "sum")
        if variant == "softmax":
            y = y.div_(total)
        elif variant == "log_softmax":
            y = torch.sub(x, peak, out=y).sub_(total.log())
        else:
            y = total.log() + peak
        y = y.to(x.dtype) if x.is_floating_point() else y
        ctx.save_for_backward(y, x if variant == "logsumexp" else None)
        ctx.dim, ctx.variant, ctx.reduce = dim, variant, reduce
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        y, x = ctx.saved_tensors

        def row_sums(values: torch.Tensor) -> torch.Tensor:
            local = values.sum(ctx.dim, keepdim=True, dtype=_accumulator(values.dtype))
            total: torch.Tensor = ctx.reduce(local, "sum")
            return total

        if ctx.variant == "softmax":
            x_grad = grad * y
            x_grad.addcmul_(y, row_sums(x_grad), value=-1)
        elif ctx.variant == "log_softmax":
            x_grad = y.exp()
            torch.addcmul(grad, x_grad, row_sums(grad), value=-1, out=x_grad)
        else:
            x_grad = (x - y).exp_().mul_(grad)
        return x_grad, None, None, None


def softmax(call: Call, rewrite: Rewrite) -> None:
    reduce = _reducer(call, rewrite.axes)
    dim, shape = rewrite.amount % len(call.input_shapes[0]), call.local_output_shape(0)

    def kernel(arguments: Arguments) -> Any:
        x = call.first_operand(arguments)
        dtype = torch.float32 if arguments.get("half_to_float") else arguments.get("dtype")
        return _Softmax.apply(x.to(dtype or x.dtype), dim, rewrite.variant, reduce).reshape(shape)

    call.kernel = kernel


# Extremes


class _Extreme(torch.autograd.Function):
    """Gives `best` the gradient of a maximum or minimum: to the element at `winners`, or, with
    `reduce`, shared among all ties."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        best: torch.Tensor,
        winners: torch.Tensor,
        dims: list[int],
        reduce: Reduce | None,
    ) -> torch.Tensor:
        ctx.save_for_backward(winners)
        ctx.dims, ctx.reduce = dims, reduce
        return best.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (winners,) = ctx.saved_tensors
        if ctx.reduce is not None:
            grad = grad / ctx.reduce(winners.sum(ctx.dims, keepdim=True), "sum")
        return torch.where(winners, grad, 0), None, None, None, None


def _flat_positions(call: Call, dims: list[int]) -> torch.Tensor:
    """Each local element's index in the whole tensor's `dims`, flattened."""
    shape = call.input_shapes[0]
    held = call.input_layout(0).indices(shape, call.rank.position)
    flat = torch.zeros([1] * len(shape), dtype=torch.int64, device=call.rank.device)
    for dim in dims:
        along = torch.tensor(list(held[dim]), dtype=torch.int64, device=flat.device)
        flat = flat * shape[dim] + along.view(len(along), *[1] * (len(shape) - dim - 1))
    return flat


def extreme(call: Call, rewrite: Rewrite) -> None:
    reduce = _reducer(call, rewrite.axes)
    kind, wanted = rewrite.variant.split(":")
    dims = [dim for dim in range(len(call.input_shapes[0])) if rewrite.amount >> dim & 1]
    shape = call.local_output_shape(0)

    def kernel(arguments: Arguments) -> Any:
        x = call.first_operand(arguments)
        best = reduce(_local_extreme(x.detach(), dims, kind), kind)
        ties = (x == best) | x.isnan()
        if wanted == "values":
            return _Extreme.apply(x, best, ties, dims, reduce).reshape(shape)
        positions = _flat_positions(call, dims)
        candidates = torch.where(ties, positions, torch.iinfo(torch.int64).max)
        first = reduce(_local_extreme(candidates, dims, "min"), "min")
        if wanted == "indices":
            return first.reshape(shape)
        values = _Extreme.apply(x, best, positions == first, dims, None)
        return values.reshape(shape), first.reshape(shape)

    call.kernel = kernel


# Variances and norms


def _root(x: torch.Tensor, order: float) -> torch.Tensor:
    """Its gradient at 0 is 0, as that of PyTorch's norms is."""
    return (x.masked_fill(x == 0, 1) ** (1 / order)).masked_fill(x == 0, 0)


def moments(call: Call, rewrite: Rewrite) -> None:
    reduce = _reducer(call, rewrite.axes)
    dims = [dim for dim in range(len(call.input_shapes[0])) if rewrite.amount >> dim & 1]
    count = math.prod(call.input_shapes[0][dim] for dim in dims)
    shape, setting = call.local_output_shape(0), call.arguments[rewrite.argument]

    def total(terms: torch.Tensor) -> torch.Tensor:
        """The sum over all ranks, whose gradient goes to this rank's terms."""
        local = terms.sum(dims, keepdim=True)
        return reduce(local.detach(), "sum") + (local - local.detach()).nan_to_num(0)

    def kernel(arguments: Arguments) -> Any:
        x = call.first_operand(arguments)
        dtype = arguments.get("dtype") or x.dtype
        x = x.to(_accumulator(dtype))
        if rewrite.variant == "norm":
            order = 2 if setting in (None, "fro") else setting
            results = [_root(total(x.abs() ** order), order)]
        else:
            mean = total(x) / count
            freedom = max(count - (1 if setting is None else setting), 0)
            variance = total((x - mean.detach()) ** 2) / freedom
            results = [_root(variance, 2) if rewrite.variant == "std" else variance, mean]
        return [result.to(dtype).reshape(shape) for result in results[: len(call.output_shapes)]]

    call.kernel = kernel


# Classification losses


def class_loss(call: Call, rewrite: Rewrite) -> None:
    """In a loop, the result is the sum of the rows' losses and that of their weights, since only
    all chunks together know the weight of the rows that count."""
    if rewrite.chunks:
        call.arguments["reduction"] = _NONE
    if rewrite.axes:
        _loss_of_shard(call, rewrite)
    if not rewrite.chunks:
        return
    by_row = call.kernel

    def fraction(arguments: Arguments) -> torch.Tensor:
        target, weights = arguments["target"], arguments["weight"]
        counts = target != arguments["ignore_index"]
        (losses,) = pytree.tree_leaves(by_row(arguments))
        dtype = _accumulator(losses.dtype)
        if weights is not None:
            counts = weights.detach()[(target * counts).long()] * counts
        return torch.stack([losses.sum(dtype=dtype), counts.sum(dtype=dtype)])

    call.kernel = fraction


def mean_of_chunks(strategy: plan_pb2.Strategy, rank: Rank, sums: torch.Tensor) -> torch.Tensor:
    """Ends `class_loss` after its loops: the mean, or this rank's term of it."""
    loss, weight = sums[0], sums[1].detach()
    if axes := Layout.parse(strategy.inputs[1]).split_axes:
        weight = rank.all_reduce(weight, axes, "sum")
    # Where no row counts, the loss is NaN but its gradient is 0, as in PyTorch.
    is_empty = weight == 0
    return (loss / weight.masked_fill(is_empty, 1)).masked_fill(is_empty, math.nan)


def _loss_of_shard(call: Call, rewrite: Rewrite) -> None:
    layout, shape = call.input_layout(0), call.input_shapes[0]
    class_dim = min(1, len(shape) - 1)
    class_axes = layout.axes_of(class_dim)
    row_axes = tuple(axis for axis in layout.split_axes if axis not in class_axes)
    classes = layout.indices(shape, call.rank.position)[class_dim]
    assert isinstance(classes, range), "classes are split plainly"
    reduction, has_weight = call.arguments["reduction"], call.arguments["weight"] is not None
    reduce_count = _reducer(call, row_axes + class_axes if has_weight else row_axes)
    losses = functools.partial(
        _row_losses, classes=classes, class_count=shape[class_dim], class_dim=class_dim
    )

    def kernel(arguments: Arguments) -> Any:
        x = call.first_operand(arguments)
        if rewrite.variant == "logits" and class_axes:
            x = _Softmax.apply(x, class_dim, "log_softmax", _reducer(call, class_axes))
        elif rewrite.variant == "logits":
            x = x.log_softmax(class_dim)
        if reduction == _MEAN and _is_plain_mean(x, arguments):
            target, ignored = arguments["target"], arguments["ignore_index"]
            loss, own_weight = torch.ops.aten.nll_loss_forward(
                x,
                _own_targets(arguments, classes, shape[class_dim]) if class_axes else target,
                arguments["weight"],
                _SUM,
                _skipped(shape[class_dim]) if class_axes else ignored,
            )
            if class_axes and not has_weight:
                own_weight = (target != ignored).sum(dtype=x.dtype)
            total_weight = reduce_count(own_weight, "sum")
            return [loss / total_weight, total_weight][: len(call.output_shapes)]
        loss, row_weights = losses(x, arguments)
        total_weight = x.new_zeros(())
        if reduction == _MEAN and row_weights is None:
            loss = loss.sum() / (math.prod(shape) // shape[class_dim])
        elif reduction == _MEAN and row_weights is not None:
            total_weight = reduce_count(row_weights.sum(dtype=_accumulator(x.dtype)), "sum")
            # Where no row counts, the loss is NaN but its gradient is 0, as in PyTorch.
            loss = loss.sum(dtype=total_weight.dtype) / total_weight
        elif reduction == _SUM:
            loss = loss.sum()
            if row_weights is not None and len(call.output_shapes) > 1:
                total_weight = row_weights.sum(dtype=x.dtype)
                if not call.output_layout(1).partials:
                    total_weight = reduce_count(total_weight, "sum")
        return [loss.to(x.dtype), total_weight.to(x.dtype)][: len(call.output_shapes)]

    call.kernel = kernel


def _is_plain_mean(log_probabilities: torch.Tensor, arguments: Arguments) -> bool:
    """One kernel then gives both sums, and exactly enough."""
    return (
        log_probabilities.dim() == 2
        and log_probabilities.numel() > 0
        and log_probabilities.dtype == _accumulator(log_probabilities.dtype)
        and arguments["target"].dtype == torch.int64
        and not arguments.get("label_smoothing")
    )


def _skipped(class_count: int) -> int:
    """Stands for a target that is ignored, or is another rank's."""
    return -class_count - 2**31


def _own_targets(arguments: Arguments, classes: range, class_count: int) -> torch.Tensor:
    """Counted from this rank's first class. One that is no class at all is left for the kernel to
    refuse."""
    target: torch.Tensor = arguments["target"].long()
    shifted = target - classes.start
    is_skipped = target.clamp(0, class_count - 1) == target
    if classes:
        is_skipped &= shifted.clamp(0, len(classes) - 1) != shifted
    is_skipped |= target == arguments["ignore_index"]
    return shifted.masked_fill_(is_skipped, _skipped(class_count))


def _row_losses(
    log_probabilities: torch.Tensor,
    arguments: Arguments,
    classes: range,
    class_count: int,
    class_dim: int,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """This rank's part of each row's loss, and each row's weight in a mean (None: all are 1)."""
    target, weight = arguments["target"], arguments["weight"]
    smoothing = arguments.get("label_smoothing", 0.0)

    def weighted() -> torch.Tensor:
        if weight is None:
            return log_probabilities
        trailing = [1] * (log_probabilities.dim() - class_dim - 1)
        return log_probabilities * weight.view(len(classes), *trailing)  # type: ignore[no-any-return]

    if target.is_floating_point():
        smoothed = target * (1 - smoothing) + smoothing / class_count
        return -(weighted() * smoothed).sum(class_dim), None
    counts = target != arguments["ignore_index"]
    shifted = _own_targets(arguments, classes, class_count)
    if classes and target.numel() > 0:
        loss = torch.ops.aten.nll_loss_nd(
            log_probabilities, shifted, weight, _NONE, _skipped(class_count)
        )
    else:
        loss = log_probabilities.sum(class_dim)
    if smoothing:
        uniform = torch.where(counts, weighted().sum(class_dim), 0)
        loss = loss * (1 - smoothing) - uniform * (smoothing / class_count)
    if weight is None:
        return loss, counts
    mine = shifted != _skipped(class_count)
    return loss, weight.detach()[shifted.clamp(min=0)] * mine if classes else weight.new_zeros(())

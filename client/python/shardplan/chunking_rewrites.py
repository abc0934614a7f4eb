"""How a call changes on a chunk. It comes on top of how the call changes on a shard."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from shardplan.errors import ShardplanError
from shardplan.runtime import synchronised
from shardplan.runtime.call import Arguments, Call
from shardplan.v1 import chunk_pb2, plan_pb2

_Kind = plan_pb2.Rewrite
_Rewrite = chunk_pb2.ChunkRewrite


class Span(NamedTuple):
    """One chunk of a loop."""

    start: int
    size: int
    extent: int

    def scale(self, whole: int) -> int:
        return whole * self.size // self.extent

    def offset(self, rewrite: _Rewrite) -> int:
        return self.start * (rewrite.factor_size // self.extent)


# The rewrites of one kind, each with the chunk of its loop.
_Sliced = Sequence[tuple[_Rewrite, Span]]


def adapt_call(call: Call, rewrites: Sequence[_Rewrite], spans: Sequence[Span]) -> None:
    for kind in dict.fromkeys(rewrite.kind for rewrite in rewrites):
        if kind not in _APPLY:
            raise ShardplanError(f"{call.strategy.op}: the plan needs a newer shardplan package")
        _APPLY[kind](call, [(r, spans[r.level]) for r in rewrites if r.kind == kind])


def depends_on_start(rewrites: Iterable[_Rewrite]) -> bool:
    positional = (_Kind.OFFSET_ARGUMENT, _Kind.CAUSAL_OFFSET, _Kind.ADD_ONCE)
    return any(rewrite.kind in positional for rewrite in rewrites)


def makes_fraction(rewrites: Iterable[_Rewrite]) -> bool:
    """Whether the call returns a numerator and a denominator, each to be summed."""
    return any(rewrite.kind == _Kind.CLASS_LOSS for rewrite in rewrites)


def _chunk_shape(call: Call, sliced: _Sliced) -> list[int]:
    shape = list(call.local_output_shape(0))
    for rewrite, span in sliced:
        shape[rewrite.dim] = span.scale(shape[rewrite.dim])
    return shape


def _local_shape(call: Call, sliced: _Sliced) -> None:
    rewrite = sliced[0][0]
    count = len(call.arguments[rewrite.argument])
    call.arguments[rewrite.argument] = _chunk_shape(call, sliced)[rewrite.amount :][:count]


def _reshape(call: Call, sliced: _Sliced) -> None:
    shape = _chunk_shape(call, sliced)
    call.kernel = lambda arguments: call.first_operand(arguments).reshape(shape)


def _scale_argument(call: Call, sliced: _Sliced) -> None:
    for rewrite, span in sliced:
        value = call.arguments[rewrite.argument]
        call.arguments[rewrite.argument] = (
            list(map(span.scale, value)) if isinstance(value, list) else span.scale(value)
        )


def _offset_argument(call: Call, sliced: _Sliced) -> None:
    for rewrite, span in sliced:
        call.arguments[rewrite.argument] += rewrite.amount * span.offset(rewrite)


def _add_once(call: Call, sliced: _Sliced) -> None:
    if all(span.start == 0 for _, span in sliced):
        return
    kernel, names = call.kernel, {rewrite.argument for rewrite, _ in sliced}

    def without_term(arguments: Arguments) -> Any:
        for name in names:
            arguments[name] = arguments[name].new_zeros(()).expand_as(arguments[name])
        return kernel(arguments)

    call.kernel = without_term


def _mean(call: Call, sliced: _Sliced) -> None:
    kernel, share = call.kernel, 1.0
    for _, span in sliced:
        share *= span.size / span.extent
    call.kernel = lambda arguments: kernel(arguments).mul_(share)


def _causal_offset(call: Call, sliced: _Sliced) -> None:
    ((rewrite, span),) = sliced
    kernel, offset = call.kernel, span.offset(rewrite)
    call.arguments["is_causal"] = False

    def masked(arguments: Arguments) -> Any:
        query = arguments["query"]
        # Keys after the chunk's last query are hidden from all of it.
        seen = min(offset + query.shape[-2], arguments["key"].shape[-2])
        for name in ("key", "value"):
            arguments[name] = arguments[name].narrow(-2, 0, seen)
        visible = query.new_ones((query.shape[-2], seen), dtype=torch.bool)
        arguments["attn_mask"] = visible.tril_(offset)
        return kernel(arguments)

    call.kernel = masked


def _class_loss(call: Call, _: _Sliced) -> None:
    """A mean over the rows that count, whose number only all chunks together know."""
    by_row = Call(call.strategy, call.rank, call.input_shapes, call.output_shapes)
    call.arguments["reduction"] = by_row.arguments["reduction"] = 0
    for rewrite in call.strategy.rewrites:
        synchronised.class_loss(by_row, rewrite)

    def loss_and_weight(arguments: Arguments) -> torch.Tensor:
        target, weights = arguments["target"], arguments["weight"]
        counted = target[target != arguments["ignore_index"]]
        (losses,) = pytree.tree_leaves(by_row.kernel(arguments))
        dtype = torch.promote_types(losses.dtype, torch.float32)
        counts = torch.ones_like(counted) if weights is None else weights[counted.long()]
        return torch.stack([losses.sum(dtype=dtype), counts.sum(dtype=dtype)])

    call.kernel = loss_and_weight


def divide_fraction(call: Call, fraction: torch.Tensor) -> torch.Tensor:
    """The mean, or this rank's term of it where ranks share the rows."""
    loss, weight = fraction[0], fraction[1]
    if axes := tuple(call.input_layout(1).split_axes):
        weight = call.rank.all_reduce(weight, axes, "sum")
    return loss / weight


_APPLY: dict[int, Callable[[Call, _Sliced], None]] = {
    _Kind.LOCAL_SHAPE: _local_shape,
    _Kind.RESHAPE: _reshape,
    _Kind.SCALE_ARGUMENT: _scale_argument,
    _Kind.OFFSET_ARGUMENT: _offset_argument,
    _Kind.ADD_ONCE: _add_once,
    _Kind.MEAN: _mean,
    _Kind.CAUSAL_OFFSET: _causal_offset,
    _Kind.CLASS_LOSS: _class_loss,
}

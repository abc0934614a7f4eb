"""What a trace's ops do along the dimensions of its arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardplan.capture.tape import Node, Value
from shardplan.capture.tracer import Trace

_aten = torch.ops.aten
RESHAPES = {_aten.view, _aten.reshape, _aten.flatten, _aten.unflatten, _aten._unsafe_view}
RECURRENT = {_aten.lstm, _aten.gru, _aten.rnn_tanh, _aten.rnn_relu}
WINDOWS = {_aten.conv1d, _aten.conv2d, _aten.conv_transpose1d, _aten.im2col, _aten.avg_pool1d}
WINDOWS |= {_aten.max_pool1d}
SOFTMAXES = {_aten.softmax, _aten.log_softmax}
LABELLED = {_aten.cross_entropy_loss, _aten.nll_loss_nd, _aten.nll_loss}
_ON_LAST_DIM = {_aten.linear, _aten.matmul, _aten.layer_norm, _aten.rms_norm, _aten.embedding}
_ON_LAST_DIM |= {_aten.to, _aten.dropout, _aten.contiguous, _aten.clone, _aten.detach, _aten.alias}
_ON_LAST_DIM |= {_aten.type_as, _aten.cross_entropy_loss, *SOFTMAXES}
_CUTS = {_aten.slice, _aten.narrow, _aten.chunk, _aten.split, _aten.split_with_sizes}
_CUTS |= {_aten.tensor_split}
_BY_PLACE = {_aten.select, _aten.flip, _aten.roll, _aten.cumsum, _aten.diff, _aten.unbind}


class Unjoinable(Exception):
    """Each rank must run its own rows."""


class Axis:
    """Known by its symbols, and by its sizes where the trace has fixed those, as `len` does."""

    def __init__(self, traced: Trace, is_wanted: Callable[[int], bool], sizes: set[int]) -> None:
        self._symbols = {s for (_, dim), s in traced.sizes.symbols.items() if is_wanted(dim)}
        places = [place for place in traced.sizes.symbols if is_wanted(place[1])]
        self.is_fixed = not places or not all(traced.sizes.is_free(*place) for place in places)
        self._sizes = sizes if self.is_fixed else set()

    @staticmethod
    def of_rows(traced: Trace, count: int) -> Axis:
        return Axis(traced, lambda dim: dim == 0, {count})

    def is_at(self, value: Value, dim: int) -> bool:
        size = value.type.shape[dim] if value.type.shape else None
        if isinstance(size, torch.SymInt):
            return size.node._expr in self._symbols
        return size in self._sizes

    def is_within(self, value: Value, dim: int) -> bool:
        """Also where it is flattened with another, or has grown."""
        return self.is_at(value, dim) or (
            bool(value.type.shape) and self.decides(value.type.shape[dim])
        )

    def decides(self, size: Any) -> bool:
        is_symbolic = isinstance(size, torch.SymInt)
        return is_symbolic and not self._symbols.isdisjoint(size.node._expr.free_symbols)

    def dims_in(self, value: Value) -> list[int]:
        return [dim for dim in range(len(value.type.shape)) if self.is_within(value, dim)]


def calls(traced: Trace) -> Iterator[tuple[Node, Any, Value]]:
    """Each op on a tensor: its node, its name and that tensor."""
    for node in traced.tape.nodes:
        is_op = isinstance(node.op, torch._ops.OpOverload)
        if is_op and node.args and isinstance(node.args[0], Value):
            yield node, node.op.overloadpacket, node.args[0]


def named_arguments(node: Node) -> dict[str, Any]:
    schema = node.op._schema.arguments
    defaults = {a.name: a.default_value for a in schema if a.has_default_value()}
    return defaults | dict(zip((a.name for a in schema), node.args, strict=False)) | node.kwargs


def working_dims(node: Node) -> list[int]:
    named = named_arguments(node)
    dims = named.get("dim", named.get("dims"))
    return [dims] if isinstance(dims, int) else dims or list(range(len(node.args[0].type.shape)))


def works_on_last_dim(node: Node) -> bool:
    """At most."""
    return node.op.overloadpacket in _ON_LAST_DIM or torch.Tag.pointwise in node.op.tags


def picks_by_place(node: Node, is_axis: Callable[[Value, int], bool]) -> bool:
    packet, first = node.op.overloadpacket, node.args[0]
    if packet in _CUTS:
        is_all = all(result and result.type.hints == first.type.hints for result in node.results)
        return not is_all and is_axis(first, working_dims(node)[0])
    return packet in _BY_PLACE and any(is_axis(first, dim) for dim in working_dims(node))

"""Which dimension of each result is the rows, and how much of it is padding. Also finds the models
whose numbers would change if the ranks' rows were joined."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from shardplan.capture import Capture
from shardplan.capture.probe import resized
from shardplan.capture.sizes import Shapes
from shardplan.capture.subject import Example
from shardplan.capture.tape import Node, TensorType, Value
from shardplan.capture.tracer import Trace, trace
from shardplan.local_batches import LocalCall

_aten = torch.ops.aten
_RECURRENT = {_aten.lstm, _aten.gru, _aten.rnn_tanh, _aten.rnn_relu}
_RESHAPES = {_aten.view, _aten.reshape, _aten.flatten, _aten._unsafe_view}
_KEEP_ROWS = {_aten.linear, _aten.matmul, _aten.layer_norm, _aten.rms_norm, _aten.softmax, _aten.to}
_KEEP_ROWS |= {_aten.log_softmax, _aten.dropout, _aten.contiguous, _aten.clone, _aten.embedding}
_KEEP_ROWS |= {_aten.cross_entropy_loss, _aten.detach, _aten.alias, _aten.type_as}
_BY_POSITION = {_aten.index_select, _aten.gather, _aten.index_add, _aten.index_add_, _aten.scatter}
_BY_POSITION |= {_aten.scatter_, _aten.scatter_add, _aten.scatter_add_, _aten.scatter_reduce}


class Cut(NamedTuple):
    # None: the result is of the whole batch.
    row_dim: int | None
    # Entries of that dimension for each row.
    per_row: int
    # By the shapes of a rank's arguments: the result's shape without padding.
    unpadded: dict[Shapes, tuple[int, ...]]


class Unjoinable(Exception):
    pass


def objection(made: Capture, call: LocalCall) -> str | None:
    """Why each rank must run its own rows."""
    if made.trace is None:
        return None
    try:
        _check_rows_stay_rows(made.trace, call)
        cuts_of(made, call)
    except Unjoinable as reason:
        return str(reason)
    return None


def cuts_of(made: Capture, call: LocalCall) -> list[Cut]:
    assert made.trace is not None
    total = sum(call.counts)
    joined = _result_shapes(made, call, call.shapes)
    longer = _result_shapes(made, call, _with_rows(call, call.shapes, total + 1))
    # Rows against rows, as in a contrastive loss, are of no use to a loss outside the model.
    most_row_dims = 2 if () in joined else 1
    results = zip(made.trace.tape.results, joined, longer, strict=False)
    cuts = [_row_cut(*result, total, most_row_dims) for result in results]
    for own in call.own_shapes:
        shapes = _with_rows(call, own, total)
        pairs = zip(call.shapes, shapes, strict=True)
        most = max(n for padded, bare in pairs for n in _differences(padded or (), bare or ()))
        for cut, shape, bare in zip(cuts, joined, _result_shapes(made, call, shapes), strict=True):
            padding = _differences(shape, bare)
            is_in_rows = cut.row_dim is not None and padding[cut.row_dim]
            if is_in_rows or not all(0 <= n <= most for n in padding):
                raise Unjoinable("padding could not be cut out of a result")
            cut.unpadded[own] = bare
    return cuts


def _row_cut(
    value: Value, shape: Sequence[int], grown: Sequence[int], rows: int, most_row_dims: int
) -> Cut:
    """`grown` is its shape with one more row."""
    steps = _differences(grown, shape)
    dims = [dim for dim, step in enumerate(steps) if step]
    if not dims:
        return Cut(None, 0, {})
    per_row = steps[dims[0]]
    is_in_order = per_row == 1 or (dims == [0] and _is_flattened_by_rows(value, rows))
    if len(dims) > most_row_dims or shape[dims[0]] != per_row * rows or not is_in_order:
        raise Unjoinable(f"its result '{value.name}' is not laid out row by row")
    return Cut(dims[0], per_row, {})


def _differences(first: Sequence[int], second: Sequence[int]) -> list[int]:
    if len(first) != len(second):
        raise Unjoinable("the number of a result's dimensions varies")
    return [a - b for a, b in zip(first, second, strict=True)]


def _with_rows(call: LocalCall, shapes: Shapes, rows: int) -> Shapes:
    pairs = zip(shapes, call.has_rows, strict=True)
    return tuple((rows, *shape[1:]) if has and shape else shape for shape, has in pairs)


def _result_shapes(made: Capture, call: LocalCall, shapes: Shapes) -> list[tuple[int, ...]]:
    """From their symbolic sizes, or by another trace where the first has fixed a size."""
    traced: Any = made.trace
    changed = [
        (place, dim)
        for place, (shape, first) in enumerate(zip(shapes, traced.sizes.example, strict=True))
        for dim, size in enumerate(shape or ())
        if size != first[dim]
    ]
    if not all(traced.sizes.is_free(place, dim) for place, dim in changed):
        traced = trace(made.subject, _example_at(made, call, shapes), made.opacity)
        if not isinstance(traced, Trace) or traced.result_form != made.trace.result_form:  # type: ignore[union-attr]
            raise Unjoinable("it does not run on other numbers of rows, or at other lengths")
    evaluate = traced.sizes.evaluator(shapes)
    kinds = [leaf for leaf in traced.results if isinstance(leaf, TensorType)]
    if any(None in kind.hints for kind in kinds):
        raise Unjoinable("the data decides the size of a result")
    return [tuple(map(evaluate, kind.shape)) for kind in kinds]


def _example_at(made: Capture, call: LocalCall, shapes: Shapes) -> Example:
    """Integers keep likely values, since forward may read them."""
    example = made.example
    leaves, values = list(example.leaves), list(example.values or call.own_leaves)
    for place, (leaf, known, shape) in enumerate(zip(leaves, values, shapes, strict=True)):
        values[place] = None
        if shape is not None:
            leaves[place] = TensorType.dense(shape, leaf.dtype, leaf.device)
            if known is not None and known.numel() and not known.is_floating_point():
                values[place] = resized(known, shape)
    return dataclasses.replace(example, leaves=leaves, values=values, dynamic={})


def _is_flattened_by_rows(value: Value, rows: int) -> bool:
    """As `logits.view(-1, classes)` is, and `cat([a, b])` is not."""
    length = value.type.hints[0]
    while (node := value.producer) is not None and isinstance(node.op, torch._ops.OpOverload):
        operands = list(node.operands())
        if node.op.overloadpacket in _RESHAPES:
            value = operands[0]
            if value.type.hints[:1] == (rows,):
                return value.type.order is None
            continue
        alike = [operand for operand in operands if operand.type.hints[:1] == (length,)]
        if not alike or not (
            node.op.overloadpacket in _KEEP_ROWS or torch.Tag.pointwise in node.op.tags
        ):
            return False
        value = alike[0]
    return False


def _check_rows_stay_rows(traced: Trace, call: LocalCall) -> None:
    for value in filter(None, traced.tape.arguments):
        if value.storage.is_written:
            raise Unjoinable(f"it writes to its argument '{value.name}'")
    symbols = {symbol for (place, dim), symbol in traced.sizes.symbols.items() if dim == 0}
    total = sum(call.counts)

    def is_rows(value: Value, dim: int) -> bool:
        size = value.type.shape[dim] if -len(value.type.shape) <= dim < len(value.type.shape) else 0
        if isinstance(size, torch.SymInt):
            return size.node._expr in symbols
        return not symbols and size == total and value.storage.from_arguments

    for node in traced.tape.nodes:
        if isinstance(node.op, torch._ops.OpOverload) and node.args:
            if _takes_rows_for_a_sequence(node, is_rows):
                raise Unjoinable(f"{node.name} runs along the first dimension of its arguments")
            if _indexes_rows_by_argument(node, is_rows):
                raise Unjoinable(f"{node.name} takes an argument for row numbers")


def _takes_rows_for_a_sequence(node: Node, is_rows: Any) -> bool:
    """As a model does that has time as its first dimension."""
    packet, first = node.op.overloadpacket, node.args[0]
    if packet is _aten.scaled_dot_product_attention:
        return bool(is_rows(node.args[1], -2))
    if packet in _RECURRENT and node.op._overloadname == "input":
        return bool(is_rows(first, int(node.args[8])))
    in_attention = node.scope and isinstance(node.scope[-1], nn.MultiheadAttention)
    return bool(in_attention and packet is _aten.softmax and is_rows(first, -1))


def _indexes_rows_by_argument(node: Node, is_rows: Any) -> bool:
    packet = node.op.overloadpacket
    if packet in (_aten.index, _aten.index_put, _aten.index_put_):
        dim, index = 0, node.args[1][0]
    elif packet in _BY_POSITION:
        dim, index = node.args[1], node.args[2]
    else:
        return False
    is_argument = isinstance(index, Value) and index.storage.source is not None
    return (
        is_argument
        and index.storage.from_arguments
        and index.type.dtype != torch.bool
        and is_rows(node.args[0], dim)
    )

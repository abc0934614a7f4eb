"""Which dimension of each result is the rows, and how much of it is padding."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from shardplan.capture import Capture
from shardplan.capture.probe import resized
from shardplan.capture.sizes import Shapes
from shardplan.capture.subject import Example
from shardplan.capture.tape import Replay, TensorType, Value
from shardplan.capture.tracer import Trace, trace
from shardplan.joining import is_sum_over_rows, objections
from shardplan.local_batches import LocalCall
from shardplan.padding import check_padding
from shardplan.tape_axes import RESHAPES, Axis, Unjoinable, works_on_last_dim


class Cut(NamedTuple):
    # None: the result is of the whole batch.
    row_dim: int | None
    # Entries of that dimension for each row.
    per_row: int
    # By the shapes of a rank's arguments: the result's shape without padding.
    unpadded: dict[Shapes, tuple[int, ...]]


def objection(made: Capture, call: LocalCall, *, cuts_results: bool = True) -> str | None:
    """Why each rank must run its own rows."""
    if made.trace is None:
        return None
    try:
        _check_rows(made, made.trace, call)
        if call.has_default_padding:
            check_padding(made, call)
        if cuts_results:
            cuts_of(made, call)
    except Unjoinable as reason:
        return str(reason)
    return None


def _check_rows(made: Capture, traced: Trace, call: LocalCall) -> None:
    total = sum(call.counts)
    rows = Axis.of_rows(traced, total)
    found = list(objections(traced, rows))
    if found and rows.is_fixed:
        # Another size may be as large by chance, but does not grow with the rows.
        longer = _trace_at(made, call, _with_rows(call, call.shapes, total + 1))
        again = set(objections(longer, Axis.of_rows(longer, total + 1)))
        found = [reason for reason in found if reason in again]
    if found:
        raise Unjoinable(found[0])


def cuts_of(made: Capture, call: LocalCall) -> list[Cut]:
    assert made.trace is not None
    total = sum(call.counts)
    joined = _result_shapes(made, call, call.shapes)
    longer = _result_shapes(made, call, _with_rows(call, call.shapes, total + 1))
    results = zip(made.trace.tape.results, joined, longer, strict=False)
    cuts = [_row_cut(made.trace, *result, total) for result in results]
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
    traced: Trace, value: Value, shape: Sequence[int], grown: Sequence[int], rows: int
) -> Cut:
    """`grown` is its shape with one more row."""
    steps = _differences(grown, shape)
    dims = [dim for dim, step in enumerate(steps) if step]
    if not dims:
        is_pooled = value.storage.from_arguments and value.type.dtype.is_floating_point
        if is_pooled and math.prod(shape) > 1:
            raise Unjoinable(f"its result '{value.name}' is no scalar, and has no rows")
        return Cut(None, 0, {})
    per_row = steps[dims[0]]
    is_in_order = per_row == 1 or (dims == [0] and _is_flattened_by_rows(value, rows))
    # Rows against rows, as in a contrastive loss, are of no use to a loss outside the model.
    has_one_row_dim = len(dims) == 1 or (len(dims) == 2 and _feeds_a_scalar(traced, value))
    if not has_one_row_dim or shape[dims[0]] != per_row * rows or not is_in_order:
        raise Unjoinable(f"its result '{value.name}' is not laid out row by row")
    return Cut(dims[0], per_row, {})


def _feeds_a_scalar(traced: Trace, value: Value) -> bool:
    scalars = [result for result in traced.tape.results if not result.type.shape]
    nodes = Replay(traced.tape, scalars).nodes
    return any(operand.storage is value.storage for node in nodes for operand in node.operands())


def warn_of_summed_loss(made: Capture, call: LocalCall) -> None:
    if made.trace is not None:
        rows = Axis.of_rows(made.trace, sum(call.counts))
        trained = (value for value in made.trace.tape.results if value.storage.requires_grad)
        has_sum = any(is_sum_over_rows(value, rows) for value in trained)
    else:
        has_sum = made.whole is not None and bool(made.whole.habits.sums)
    if has_sum and len(call.counts) > 1 and torch.is_grad_enabled():
        warnings.warn(
            "shardplan: a scalar result is a sum over rows, so it is the whole batch's sum. For "
            f"the gradients of DDP, where it is one rank's, divide it by {len(call.counts)}",
            stacklevel=2,
        )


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
        traced = _trace_at(made, call, shapes)
    evaluate = traced.sizes.evaluator(shapes)
    kinds = [leaf for leaf in traced.results if isinstance(leaf, TensorType)]
    if any(None in kind.hints for kind in kinds):
        raise Unjoinable("the data decides the size of a result")
    return [tuple(map(evaluate, kind.shape)) for kind in kinds]


def _trace_at(made: Capture, call: LocalCall, shapes: Shapes) -> Trace:
    traced = trace(made.subject, _example_at(made, call, shapes), made.opacity)
    if not isinstance(traced, Trace) or traced.result_form != made.trace.result_form:  # type: ignore[union-attr]
        raise Unjoinable("it does not run on other numbers of rows, or at other lengths")
    return traced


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
        if node.op.overloadpacket in RESHAPES:
            value = operands[0]
            if value.type.hints[:1] == (rows,):
                return value.type.order is None
            continue
        alike = [operand for operand in operands if operand.type.hints[:1] == (length,)]
        if not alike or not works_on_last_dim(node):
            return False
        value = alike[0]
    return False

"""Finds the models whose numbers would change if the ranks' rows were joined."""

from __future__ import annotations

import enum
import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from shardplan.capture.tape import Node, Storage, Value
from shardplan.capture.tracer import Trace
from shardplan.tape_axes import (
    LABELLED,
    RECURRENT,
    RESHAPES,
    SOFTMAXES,
    WINDOWS,
    Axis,
    calls,
    named_arguments,
    picks_by_place,
)

_aten = torch.ops.aten
_POOLS_BY_INDEX = {_aten.index_add, _aten.index_add_, _aten.scatter_add, _aten.scatter_add_}
_POOLS_BY_INDEX |= {_aten.scatter_reduce, _aten.scatter_reduce_, _aten.index_reduce}
_BY_INDEX = {_aten.index_select, _aten.gather, _aten.scatter, _aten.scatter_, *_POOLS_BY_INDEX}
_BY_INDICES = {_aten.index, _aten.index_put, _aten.index_put_}
_FINDS_PLACES = {_aten.argsort, _aten.sort, _aten.topk, _aten.argmax, _aten.argmin, _aten.nonzero}
_FINDS_PLACES |= {_aten.nonzero_numpy, _aten.argwhere}
_SCALES = {_aten.div, _aten.div_, _aten.mul, _aten.mul_, _aten.neg, _aten.to, _aten.add}
_SUM_REDUCTION = 2


class _Origin(enum.Flag):
    """Of integers. Those of an argument count a rank's own rows, and the others all rows."""

    OTHER = 0
    ARGUMENT = enum.auto()
    ROW_NUMBERS = enum.auto()


def objections(traced: Trace, rows: Axis) -> Iterator[str]:
    for value in filter(None, traced.tape.arguments):
        if value.storage.is_written:
            yield f"it writes to its argument '{value.name}'"
    origins = _origins(traced, rows)
    for node in traced.tape.nodes:
        if _computes_with_row_numbers(node, rows, origins):
            yield f"{node.name} computes with the places of rows in the batch"
    for node, _, first in calls(traced):
        if _takes_rows_for_a_sequence(node, rows):
            yield f"{node.name} runs along the first dimension of its arguments"
        if any(origins.get(i.storage) == _Origin.ARGUMENT for i in _row_indices(node, rows)):
            yield f"{node.name} takes an argument for row numbers"
        is_placed = picks_by_place(node, rows.is_at) or _groups_rows(node, rows)
        if is_placed and first.storage.from_arguments:
            yield f"{node.name} tells rows apart by their place in the batch"


def _computes_with_row_numbers(node: Node, rows: Axis, origins: dict[Storage, _Origin]) -> bool:
    op, result = getattr(node.op, "overloadpacket", None), node.results[0]
    if op is None or result is None or not result.type.dtype.is_floating_point:
        return False
    if op is _aten.arange:
        return bool(rows.dims_in(result))
    is_arithmetic = op in (_aten.to, _aten.embedding) or torch.Tag.pointwise in node.op.tags
    operands = (origins.get(operand.storage) for operand in node.operands())
    return is_arithmetic and _Origin.ROW_NUMBERS in operands


def _origins(traced: Trace, rows: Axis) -> dict[Storage, _Origin]:
    origins = {v.storage: _Origin.ARGUMENT for v in traced.tape.arguments if v and _is_count(v)}
    for node in traced.tape.nodes:
        op, origin = getattr(node.op, "overloadpacket", None), _Origin.OTHER
        for operand in node.operands() if op not in _FINDS_PLACES else ():
            origin |= origins.get(operand.storage, _Origin.OTHER)
        for result in filter(None, node.results):
            if op is _aten.arange and rows.dims_in(result):
                origin = _Origin.ROW_NUMBERS
            if _is_count(result):
                origins[result.storage] = origin | origins.get(result.storage, _Origin.OTHER)
    return origins


def _is_count(value: Value) -> bool:
    dtype = value.type.dtype
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def _takes_rows_for_a_sequence(node: Node, rows: Axis) -> bool:
    """As a model does that has time as its first dimension."""
    op, first = node.op.overloadpacket, node.args[0]
    if "scaled_dot_product" in op.__name__ or op.__name__ == "flex_attention":
        return rows.is_at(node.args[1], -2)
    if op in RECURRENT and node.op._overloadname == "input":
        return rows.is_at(first, int(node.args[8]))
    if op in WINDOWS:
        return rows.is_at(first, -1)
    if op in SOFTMAXES and rows.is_at(first, node.args[1]):
        # Rows against rows are a contrastive loss, outside attention.
        in_attention = bool(node.scope) and isinstance(node.scope[-1], nn.MultiheadAttention)
        return in_attention or len(rows.dims_in(first)) == 1
    if op in (_aten.slice, _aten.narrow) and (result := node.results[0]):
        return len(rows.dims_in(result)) > len(rows.dims_in(first))
    return False


def _row_indices(node: Node, rows: Axis) -> list[Value]:
    """The operands that say which rows it takes, or which belong together."""
    op, first = node.op.overloadpacket, node.args[0]
    if op in _BY_INDICES:
        indices = enumerate(node.args[1])
        return [index for dim, index in indices if index and rows.is_within(first, dim)]
    if op in _BY_INDEX:
        dim, index = node.args[1:3]
        pools = op in _POOLS_BY_INDEX and rows.is_within(index, dim % len(index.type.shape or [0]))
        return [index] if pools or rows.is_within(first, dim) else []
    if op is _aten.embedding_bag:
        return [node.args[2]]
    has_row_classes = op in LABELLED and len(first.type.shape) > 1 and rows.is_within(first, 1)
    return [node.args[1]] if has_row_classes else []


def _groups_rows(node: Node, rows: Axis) -> bool:
    """As `view(2, -1)` does, which pairs each row with one half a batch away."""
    first, result = node.args[0], node.results[0]
    if node.op.overloadpacket not in RESHAPES or result is None or None in first.type.hints:
        return False
    shape: Any = first.type.hints
    ends = list(itertools.accumulate((n or 0 for n in result.type.hints), operator.mul))
    return any(
        rows.is_at(first, dim) and math.prod(shape[:dim]) < end < math.prod(shape[: dim + 1])
        for dim in range(len(shape))
        for end in ends
    )


def is_sum_over_rows(scalar: Value, rows: Axis) -> bool:
    """And not divided by how many there are."""
    node = scalar.producer
    op = node and getattr(node.op, "overloadpacket", None)
    if node is None or op is None or scalar.type.shape:
        return False
    if op in _SCALES:
        by = node.args[1] if op in (_aten.div, _aten.div_) else None
        if isinstance(by, Value):
            is_fixed = by.storage.source is not None or not by.storage.from_arguments
        else:
            is_fixed = not isinstance(by, torch.SymInt) and not (by is not None and rows.is_fixed)
        return is_fixed and any(is_sum_over_rows(operand, rows) for operand in node.operands())
    sums = op is _aten.sum or named_arguments(node).get("reduction") == _SUM_REDUCTION
    return sums and bool(rows.dims_in(node.args[0]))

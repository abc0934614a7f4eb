"""How the pieces of several tensors lie in a collective's flat buffer: by member, then by tensor.

Say a group of two reduces `a` of 4x3 and `b` of 2x6 by rows. The buffer is a table:

    member 0    a[0:2]  b[0:1]
    member 1    a[2:4]  b[1:2]

A tensor's pieces are a column, which one strided copy fills however many members there are.
Neighbouring columns that are just rows of their tensors, as here, share one kernel.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from shardplan.layout import Indices, Shape, contiguous_strides, on_device, put, take
from shardplan.transport.copies import copy_all

Selection = tuple[Indices, ...]
# Counts and steps of nested loops, outermost first.
Loops = list[tuple[int, int]]
# Columns beside others share a kernel through a scratch table of at most this many elements.
_MOST_SCRATCH_ELEMENTS = 16 << 20
_MOST_LISTED_POSITIONS = 1 << 16


def loops_over(positions: Indices) -> Loops | None:
    """The nested loops that visit the positions in their order, if there are any."""
    if isinstance(positions, range):
        return [(len(positions), 1)]
    if len(positions) == 1:
        return []
    steps = np.diff(positions)
    count = 1 + int(np.append(steps != steps[0], True).argmax())
    if steps[0] < 0 or len(positions) % count:
        return None
    table = positions.reshape(-1, count)
    outer = loops_over(table[:, 0]) if (np.diff(table) == steps[0]).all() else None
    return None if outer is None else [*outer, (count, int(steps[0]))]


class _Strided(NamedTuple):
    """All pieces as one view of the tensor, whose first dimensions count the members."""

    sizes: Shape
    strides: Shape
    offset: int


class Column:
    """One tensor's pieces, by member. Each takes the room of the largest."""

    def __init__(self, selections: Sequence[Selection], shape: Shape) -> None:
        self.selections, self.shape = selections, shape
        self.shapes = [tuple(map(len, selection)) for selection in selections]
        self.box = tuple(map(max, zip(*self.shapes, strict=True)))
        self.width = math.prod(self.box)
        self.is_even = all(own == self.box for own in self.shapes)
        self._strided = functools.lru_cache(8)(self._find_strided)
        self.start = self._find_start()
        members = len(self.shapes)
        # The pieces, one after the other, are all the tensor's rows.
        self.is_rows = (
            self.start is not None
            and members * self.width == math.prod(shape)
            and shape[:1] != ()
            and shape[0] % members == 0
        )

    def _find_start(self) -> int | None:
        """In a contiguous tensor, if the pieces lie there one after the other."""
        if (view := self._strided(contiguous_strides(self.shape))) is None:
            return None
        steps = zip(view.sizes, view.strides, contiguous_strides(view.sizes), strict=True)
        return view.offset if all(n == 1 or step == dense for n, step, dense in steps) else None

    def _find_strided(self, strides: Shape) -> _Strided | None:
        if not (self.shapes and self.is_even and self.width):
            return None
        within = [list(map(loops_over, selection)) for selection in self.selections]
        if None in within[0] or any(loops != within[0] for loops in within):
            return None
        starts = [
            sum(int(indices[0]) * stride for indices, stride in zip(own, strides, strict=True))
            for own in self.selections
        ]
        if (members := loops_over(np.array(starts))) is None:
            return None
        loops = members + [
            (count, step * stride)
            for dim, stride in zip(within[0], strides, strict=True)
            for count, step in dim or ()
        ]
        sizes, steps = tuple(count for count, _ in loops), tuple(step for _, step in loops)
        return _Strided(sizes, steps, starts[0])

    @functools.cached_property
    def _cut(self) -> list[int]:
        """The dimensions along which some piece is not whole."""
        return [d for d, n in enumerate(self.shape) if any(own[d] != n for own in self.shapes)]

    @functools.cached_property
    def _departures(self) -> list[np.ndarray]:
        """For each cut dimension, by member and place in its box, the position. Padding has 0."""
        tables = []
        for dim in self._cut:
            table = np.zeros((len(self.shapes), self.box[dim]), np.int64)
            for row, own in zip(table, self.selections, strict=True):
                row[: len(own[dim])] = own[dim]
            tables.append(
                table.reshape(len(table), *(self.box[d] if d == dim else 1 for d in self._cut))
            )
        return tables

    @functools.cached_property
    def _arrivals(self) -> list[np.ndarray]:
        """By position in the cut dimensions, its member and its place in that one's box. Empty if
        the pieces leave some out, or there are too many to list."""
        sizes = [self.shape[dim] for dim in self._cut]
        if not sizes or math.prod(sizes) > max(_MOST_LISTED_POSITIONS, *sizes):
            return []
        tables = [np.full(sizes, -1, np.int64) for _ in range(1 + len(sizes))]
        for member, own in enumerate(self.selections):
            positions = np.ix_(*(np.asarray(own[dim], np.int64) for dim in self._cut))
            places = np.indices([len(own[dim]) for dim in self._cut], sparse=True)
            for table, values in zip(tables, (np.array(member), *places), strict=True):
                table[positions] = values
        return tables if (tables[0] >= 0).all() else []

    def _cut_first(self, tensor: torch.Tensor, skipped: int) -> torch.Tensor:
        cut = [skipped + dim for dim in self._cut]
        return tensor.movedim(cut, list(range(skipped, skipped + len(cut))))

    def _views(self, tensor: torch.Tensor, cells: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Of the tensor and its cells, in one shape. Empty if no view has the pieces."""
        if (view := self._strided(tensor.stride())) is None:
            return ()
        offset = tensor.storage_offset() + view.offset
        return tensor.as_strided(view.sizes, view.strides, offset), cells.view(view.sizes)

    def pack(self, tensor: torch.Tensor, cells: torch.Tensor) -> None:
        """`cells` has a row of `width` elements for each member."""
        if views := self._views(tensor, cells):
            views[1].copy_(views[0])
        elif self.width:
            boxes = self._cut_first(cells.view(len(cells), *self.box), 1)
            _pick(self._cut_first(tensor, 0), self._departures, boxes)

    def unpack(self, cells: torch.Tensor, tensor: torch.Tensor) -> None:
        if views := self._views(tensor, cells):
            views[0].copy_(views[1])
            return
        boxes = cells.view(len(cells), *self.box)
        if self.width and self._arrivals:
            _pick(self._cut_first(boxes, 1), self._arrivals, self._cut_first(tensor, 0))
            return
        for box, selection, shape in zip(boxes, self.selections, self.shapes, strict=True):
            put(tensor, selection, box[tuple(map(slice, shape))])


def _pick(source: torch.Tensor, tables: list[np.ndarray], into: torch.Tensor) -> None:
    indices = [on_device(table, source.device) for table in tables]
    if source.dtype == into.dtype:
        torch.ops.aten.index.Tensor_out(source, indices, out=into)
    else:
        into.copy_(source[tuple(indices)])


class _Stretch(NamedTuple):
    """Neighbouring columns that one kernel serves, and their elements in a member's row."""

    columns: slice
    start: int
    width: int


class Table:
    """A buffer with as many elements for each member."""

    def __init__(self, columns: Sequence[Column], dtypes: Sequence[torch.dtype]) -> None:
        """`dtypes` are those of the tensors, which packing casts to the buffer's."""
        self.columns, self._members = columns, len(columns[0].shapes)
        self._widths = [column.width for column in columns]
        self.width = sum(self._widths)
        self.counts = [self.width] * self._members
        # Where the buffer lies in the one tensor, if it does.
        self.start = columns[0].start if len(columns) == 1 else None
        self._stretches = list(self._find_stretches(dtypes))

    def _find_stretches(self, dtypes: Sequence[torch.dtype]) -> Iterator[_Stretch]:
        starts = list(itertools.accumulate(self._widths, initial=0))
        kinds = [(c.is_rows, dtype) for c, dtype in zip(self.columns, dtypes, strict=True)]
        room = self.width if len(set(kinds)) == 1 else _MOST_SCRATCH_ELEMENTS // self._members
        first = 0
        for end in range(1, len(kinds) + 1):
            goes_on = end < len(kinds) and kinds[end] == kinds[first] and kinds[end][0]
            if not goes_on or starts[end + 1] - starts[first] > room:
                yield _Stretch(slice(first, end), starts[first], starts[end] - starts[first])
                first = end

    def _cells(self, flat: torch.Tensor, stretch: _Stretch) -> torch.Tensor:
        offset = flat.storage_offset() + stretch.start
        return flat.as_strided((self._members, stretch.width), (self.width, 1), offset)

    def pack(self, tensors: Sequence[torch.Tensor], flat: torch.Tensor) -> None:
        for stretch in self._stretches:
            cells, some = self._cells(flat, stretch), tensors[stretch.columns]
            if len(some) == 1:
                self.columns[stretch.columns.start].pack(some[0], cells)
                continue
            dense = cells if stretch.width == self.width else cells.new_empty(cells.shape)
            torch._chunk_cat([tensor.contiguous() for tensor in some], 0, len(cells), out=dense)
            if dense is not cells:
                cells.copy_(dense)

    def unpack(self, flat: torch.Tensor, tensors: Sequence[torch.Tensor]) -> None:
        """Into contiguous tensors of the buffer's dtype."""
        for stretch in self._stretches:
            cells, some = self._cells(flat, stretch), tensors[stretch.columns]
            if len(some) == 1:
                self.columns[stretch.columns.start].unpack(cells, some[0])
                continue
            rows = [tensor.view(self._members, -1) for tensor in some]
            widths = self._widths[stretch.columns]
            torch.split_with_sizes_copy(cells.contiguous(), widths, 1, out=rows)


class Row:
    """Tensors one after the other in a buffer, each in the corner of its box."""

    def __init__(self, shapes: Sequence[Shape], boxes: Sequence[Shape] | None = None) -> None:
        boxes = shapes if boxes is None else boxes
        *offsets, self.width = itertools.accumulate(map(math.prod, boxes), initial=0)
        self._places = list(zip(shapes, map(contiguous_strides, boxes), offsets, strict=True))

    def views(self, flat: torch.Tensor) -> list[torch.Tensor]:
        start, view = flat.storage_offset(), flat.as_strided
        return [view(shape, strides, start + offset) for shape, strides, offset in self._places]


class RaggedTable:
    """A buffer without padding, for pieces of any sizes. It takes a copy for each."""

    start = None

    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns = columns
        by_member = list(zip(*(column.shapes for column in columns), strict=True))
        self.counts = [sum(map(math.prod, shapes)) for shapes in by_member]
        self._pieces = [
            (index, column.selections[member], column.shapes[member])
            for member in range(len(by_member))
            for index, column in enumerate(columns)
            if math.prod(column.shapes[member])
        ]
        self._row = Row([shape for _, _, shape in self._pieces])

    def pieces(self, flat: torch.Tensor) -> Iterator[tuple[int, Selection, torch.Tensor]]:
        """Those that are not empty: each one's tensor, its place there, and its values."""
        for (index, selection, _), values in zip(self._pieces, self._row.views(flat), strict=True):
            yield index, selection, values

    def pack(self, tensors: Sequence[torch.Tensor], flat: torch.Tensor) -> None:
        parts = [take(tensors[index], selection) for index, selection, _ in self._pieces]
        copy_all(self._row.views(flat), parts)

    def unpack(self, flat: torch.Tensor, tensors: Sequence[torch.Tensor]) -> None:
        for index, selection, values in self.pieces(flat):
            put(tensors[index], selection, values)

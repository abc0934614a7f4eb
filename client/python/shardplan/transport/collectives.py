"""Moves of one kind, group and dtype as one collective. Each is laid out once, and started often.

A buffer is allocated on the caller's stream and held until that stream has waited for the
collective, so the allocator never hands out memory that is in flight.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from shardplan.copying import storage_of
from shardplan.layout import Shape, put, take
from shardplan.transport import Wait
from shardplan.transport.copies import copy_all
from shardplan.transport.move import Schedule
from shardplan.transport.packing import Column, RaggedTable, Row, Table

Tensors = Sequence[torch.Tensor]

_REDUCE_OPS = {
    "sum": dist.ReduceOp.SUM,
    "mean": dist.ReduceOp.SUM,
    "max": dist.ReduceOp.MAX,
    "min": dist.ReduceOp.MIN,
}
_COMBINE: dict[str, Callable[..., torch.Tensor]] = {
    "sum": torch.add,
    "mean": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}
# PyTorch 2.13 renamed these.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclass(frozen=True)
class Group:
    handle: dist.ProcessGroup
    # By rank in the process group, the member's row-major index; and this rank's.
    members: list[int]
    own: int

    @property
    def others(self) -> list[int]:
        return [member for member in self.members if member != self.own]


@dataclass(frozen=True)
class Cargo:
    """What a collective carries."""

    schedules: Sequence[Schedule]
    source_dtypes: Sequence[torch.dtype]
    # What it travels and arrives as.
    dtype: torch.dtype
    reduction: str | None

    def departures(self, members: Sequence[int]) -> list[Column]:
        return [
            Column([s.sends[m].source for m in members], s.source_shape) for s in self.schedules
        ]

    def arrivals(self, members: Sequence[int]) -> list[Column]:
        return [
            Column([s.receives[m].target for m in members], s.target_shape) for s in self.schedules
        ]


class _Call:
    """A call in flight. Its buffers are the caller's alone once it is waited for: the backend's
    thread would keep them until it is next scheduled, well into the ops that follow."""

    def __init__(self, function: Callable[..., Any], buffers: Tensors, *arguments: Any) -> None:
        self._aliases = [buffer.data for buffer in buffers]
        self._work = function(*self._aliases, *arguments, async_op=True)

    def wait(self) -> None:
        self._work.wait()
        nothing = self._aliases[0].new_empty(0)
        for alias in self._aliases:
            alias.data = nothing
        del self._work


def _as_reals(flat: torch.Tensor) -> torch.Tensor:
    return flat.view(flat.dtype.to_real()) if flat.is_complex() else flat


def _as_sent(flat: torch.Tensor) -> torch.Tensor:
    """For a collective that does not reduce. NCCL has no type of 16-bit integers."""
    return flat.view(torch.float16) if flat.dtype == torch.int16 else flat


class Collective(abc.ABC):
    # By this rank to others. An all-reduce counts as a reduce-scatter and a gather.
    elements_sent: float

    def __init__(self, group: Group, cargo: Cargo) -> None:
        self._group, self._dtype, self._reduction = group, cargo.dtype, cargo.reduction or "sum"
        self._size = len(group.members)
        self._shapes: list[Shape] = [s.target_shape for s in cargo.schedules]

    @abc.abstractmethod
    def start(self, sources: Tensors) -> Wait: ...

    def _buffer(self, like: torch.Tensor, elements: int) -> torch.Tensor:
        return like.new_empty(elements, dtype=self._dtype)

    def _is_ready(self, sources: Tensors) -> bool:
        """Whether there is one source, which can be read where it is."""
        first = sources[0]
        is_plain = first.is_contiguous() and not first.is_conj() and not first.is_neg()
        return len(sources) == 1 and first.dtype == self._dtype and is_plain

    def _packed(self, table: Table | RaggedTable, sources: Tensors) -> torch.Tensor:
        """For reading only."""
        if table.start is not None and self._is_ready(sources):
            return sources[0].view(-1).narrow(0, table.start, sum(table.counts))
        flat = self._buffer(sources[0], sum(table.counts))
        table.pack(sources, flat)
        return flat

    def _unpacked(self, table: Table | RaggedTable, flat: torch.Tensor) -> list[torch.Tensor]:
        if table.start is not None:
            return [flat.view(self._shapes[0])]
        results = [flat.new_empty(shape) for shape in self._shapes]
        table.unpack(flat, results)
        return results

    def _finished(self, total: torch.Tensor) -> torch.Tensor:
        return total.div_(self._size) if self._reduction == "mean" else total


class AllReduce(Collective):
    def __init__(self, group: Group, cargo: Cargo) -> None:
        super().__init__(group, cargo)
        self._row = Row(self._shapes)
        self.elements_sent = 2 * (self._size - 1) / self._size * self._row.width

    def _flattened(self, sources: Tensors) -> torch.Tensor:
        flat = self._buffer(sources[0], self._row.width)
        copy_all(self._row.views(flat), sources)
        return flat

    def start(self, sources: Tensors) -> Wait:
        flat = self._flattened(sources)
        call = _Call(dist.all_reduce, [flat], _REDUCE_OPS[self._reduction], self._group.handle)

        def wait() -> list[torch.Tensor]:
            call.wait()
            return self._row.views(self._finished(flat))

        return wait


class SwapAndReduce(AllReduce):
    """An all-reduce of two: the same bytes in one round, where gloo's ring takes several."""

    def start(self, sources: Tensors) -> Wait:
        group = self._group
        ours = sources[0].view(-1) if self._is_ready(sources) else self._flattened(sources)
        theirs = torch.empty_like(ours)
        counts = [0 if member == group.own else self._row.width for member in group.members]
        call = _Call(dist.all_to_all_single, [theirs, ours], counts, counts, group.handle)

        def wait() -> list[torch.Tensor]:
            call.wait()
            _COMBINE[self._reduction](theirs, ours, out=theirs)
            return self._row.views(self._finished(theirs))

        return wait


class AllGather(Collective):
    """In place: the shards are cast straight into this rank's row of the result."""

    def __init__(self, group: Group, cargo: Cargo) -> None:
        super().__init__(group, cargo)
        columns = cargo.arrivals(group.members)
        self._table = Table(columns, [cargo.dtype] * len(columns))
        self._pieces = [s.sends[group.own] for s in cargo.schedules]
        self._row = Row([piece.shape for piece in self._pieces], [c.box for c in columns])
        self._own_start = group.members.index(group.own) * self._row.width
        self.elements_sent = (self._size - 1) * self._row.width

    def start(self, sources: Tensors) -> Wait:
        sources = [
            source if source.shape == piece.shape else take(source, piece.source)
            for piece, source in zip(self._pieces, sources, strict=True)
        ]
        incoming = self._buffer(sources[0], self._size * self._row.width)
        if self._is_ready(sources) and sources[0].numel() == self._row.width:
            own = sources[0].view(-1)
        else:
            own = incoming.narrow(0, self._own_start, self._row.width)
            copy_all(self._row.views(own), sources)
        buffers = [_as_sent(_as_reals(flat)) for flat in (incoming, own)]
        call = _Call(_all_gather, buffers, self._group.handle)

        def wait() -> list[torch.Tensor]:
            call.wait()
            return self._unpacked(self._table, incoming)

        return wait


class ReduceScatter(Collective):
    def __init__(self, group: Group, cargo: Cargo) -> None:
        super().__init__(group, cargo)
        self._table = Table(cargo.departures(group.members), cargo.source_dtypes)
        self._row = Row(self._shapes, [column.box for column in self._table.columns])
        self.elements_sent = (self._size - 1) * self._row.width

    def start(self, sources: Tensors) -> Wait:
        outgoing = self._packed(self._table, sources)
        incoming = outgoing.new_empty(self._row.width)
        buffers = [_as_reals(incoming), _as_reals(outgoing)]
        call = _Call(_reduce_scatter, buffers, _REDUCE_OPS[self._reduction], self._group.handle)

        def wait() -> list[torch.Tensor]:
            call.wait()
            return [view.contiguous() for view in self._row.views(self._finished(incoming))]

        return wait


def _exact_table(columns: list[Column], dtypes: Sequence[torch.dtype]) -> Table | RaggedTable:
    is_even = columns[0].shapes and all(column.is_even for column in columns)
    return Table(columns, dtypes) if is_even else RaggedTable(columns)


class AllToAll(Collective):
    """What a rank keeps goes through it too, so that its pieces are evenly spaced."""

    def __init__(self, group: Group, cargo: Cargo) -> None:
        super().__init__(group, cargo)
        self._sent = _exact_table(cargo.departures(group.members), cargo.source_dtypes)
        arrivals = cargo.arrivals(group.members)
        self._received = _exact_table(arrivals, [cargo.dtype] * len(arrivals))
        counts = self._sent.counts
        self.elements_sent = sum(counts) - counts[group.members.index(group.own)]

    def start(self, sources: Tensors) -> Wait:
        outgoing = self._packed(self._sent, sources)
        incoming = outgoing.new_empty(sum(self._received.counts))
        buffers, counts = [incoming, outgoing], (self._received.counts, self._sent.counts)
        call = _Call(dist.all_to_all_single, [*map(_as_sent, buffers)], *counts, self._group.handle)

        def wait() -> list[torch.Tensor]:
            call.wait()
            return self._unpacked(self._received, incoming)

        return wait


class Exchange(Collective):
    """Any move, as one all-to-all of boxes. What a rank keeps does not go through it."""

    def __init__(self, group: Group, cargo: Cargo) -> None:
        super().__init__(group, cargo)
        self._reduces = cargo.reduction is not None
        self._kept = [s.sends[group.own] for s in cargo.schedules]
        self._sent = _exact_table(cargo.departures(group.others), cargo.source_dtypes)
        self._received = RaggedTable(cargo.arrivals(group.others))
        own = group.members.index(group.own)
        self._counts = [[*t.counts[:own], 0, *t.counts[own:]] for t in (self._received, self._sent)]
        self.elements_sent = sum(self._sent.counts)

    def start(self, sources: Tensors) -> Wait:
        outgoing = self._packed(self._sent, sources)
        incoming = outgoing.new_empty(sum(self._received.counts))
        call = None
        if self._size > 1:
            buffers = [_as_sent(incoming), _as_sent(outgoing)]
            call = _Call(dist.all_to_all_single, buffers, *self._counts, self._group.handle)
        kept = [take(s, piece.source) for piece, s in zip(self._kept, sources, strict=True)]
        if self._reduces:
            # The sums start as copies, so that the larger sources can go.
            kept = list(map(self._own_copy, kept, sources))

        def wait() -> list[torch.Tensor]:
            # The call holds what was sent, which goes before the results come.
            if call is not None:
                call.wait()
            if self._reduces:
                for index, _, values in self._received.pieces(incoming):
                    _COMBINE[self._reduction](kept[index], values, out=kept[index])
                return list(map(self._finished, kept))
            results = self._unpacked(self._received, incoming)
            for result, piece, part in zip(results, self._kept, kept, strict=True):
                put(result, piece.target, part)
            return results

        return wait

    def _own_copy(self, part: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        """A part that was picked by indices is a copy already."""
        is_view = storage_of(part) == storage_of(source)
        return part.to(self._dtype, copy=is_view).contiguous()


class Passing(Collective):
    """One whole tensor to one member, and one from another, with no copy on either side."""

    def __init__(self, group: Group, cargo: Cargo) -> None:
        super().__init__(group, cargo)
        (steps,) = cargo.schedules
        sides = steps.receives, steps.sends
        self._counts = [[pieces[member].elements for member in group.members] for pieces in sides]
        self.elements_sent = sum(steps.sends[member].elements for member in group.others)

    def start(self, sources: Tensors) -> Wait:
        outgoing = sources[0].contiguous().view(-1)
        incoming = torch.empty_like(outgoing)
        buffers = [_as_sent(incoming), _as_sent(outgoing)]
        call = _Call(dist.all_to_all_single, buffers, *self._counts, self._group.handle)

        def wait() -> list[torch.Tensor]:
            call.wait()
            return [incoming.view(self._shapes[0])]

        return wait


def exchange_rows(
    group: Group, rows: torch.Tensor, sent: Sequence[int], received: Sequence[int]
) -> torch.Tensor:
    """The counts are by member, and the process group may have those in another order."""
    is_in_order = group.members == sorted(group.members)
    if not is_in_order:
        parts = rows.split_with_sizes(sent)
        rows = torch.cat([parts[member] for member in group.members])
    counts = [[by_member[member] for member in group.members] for by_member in (received, sent)]
    incoming = rows.new_empty(sum(received), *rows.shape[1:])
    _Call(dist.all_to_all_single, [incoming, rows.contiguous()], *counts, group.handle).wait()
    if is_in_order:
        return incoming
    by_member = dict(zip(group.members, incoming.split_with_sizes(counts[0]), strict=True))
    return torch.cat([by_member[member] for member in sorted(by_member)])


def padding_is_small(columns: Sequence[Column], dtype: torch.dtype) -> bool:
    """Under an eighth of the data, or too little to take as long as a call to each member."""
    real = sum(math.prod(shape) for column in columns for shape in column.shapes)
    padding = sum(column.width * len(column.shapes) for column in columns) - real
    return padding <= max(real // 8, (1 << 20) // dtype.itemsize)

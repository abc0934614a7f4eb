"""Moves rows between the ranks that own them and the layout of a joined batch."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from shardplan.layout import Layout, Split
from shardplan.runtime.boundary import Outcome, as_dtensor, refuse_second_order
from shardplan.transport import Transport
from shardplan.transport.groups import group_ranks, process_group
from shardplan.transport.move import direct_moves


class RowExchange:
    """Counts are by rank, row-major."""

    def __init__(self, transport: Transport) -> None:
        self.transport, mesh = transport, transport.mesh
        self.axes, self.ranks = range(mesh.ndim), mesh.size()
        self._positions = transport.position.group(self.axes)
        self.own = self._positions.index(transport.position)
        self._group, ranks = process_group(mesh, self.axes), group_ranks(mesh, self.axes)
        self._members = [ranks.index(rank) for rank in sorted(ranks, key=self._rank_in_group)]
        self.even_counts = functools.lru_cache(256)(self._even_counts)

    def _rank_in_group(self, rank: int) -> int:
        return dist.get_group_rank(self._group, rank)

    def layout(self, rank: int, dim: int) -> Layout:
        axes = tuple(axis for axis in self.axes if self.transport.mesh.shape[axis] > 1)
        return Layout(tuple((Split(axes),) if d == dim and axes else () for d in range(rank)))

    def _even_counts(self, total: int) -> tuple[int, ...]:
        return tuple(len(position.cut(total, self.axes)) for position in self._positions)

    def join(self, rows: torch.Tensor, counts: tuple[int, ...]) -> DTensor:
        shape = (sum(counts), *rows.shape[1:])
        local = _Join.apply(rows, self, counts)
        return as_dtensor(local, self.layout(rows.dim(), 0), shape, self.transport.mesh)

    def regroup(
        self, rows: torch.Tensor, dim: int, have: Sequence[int], want: Sequence[int]
    ) -> torch.Tensor:
        if tuple(have) == tuple(want):
            return rows
        rows = rows.movedim(dim, 0)
        sends = [_shared(have, self.own, want, member) for member in self._members]
        counts = [len(_shared(want, self.own, have, member)) for member in self._members]
        outgoing = torch.cat([rows[part.start : part.stop] for part in sends]).contiguous()
        incoming = rows.new_empty((sum(counts), *rows.shape[1:]))
        width = math.prod(rows.shape[1:]) * rows.element_size()
        into, out_of = (tensor.view(-1).view(torch.uint8) for tensor in (incoming, outgoing))
        sent = [len(part) * width for part in sends]
        dist.all_to_all_single(into, out_of, [n * width for n in counts], sent, self._group)
        pieces = dict(zip(self._members, incoming.split(counts), strict=True))
        return torch.cat([pieces[member] for member in sorted(pieces)]).movedim(0, dim)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.transport.all_reduce(tensor, self.axes, "sum")


def _shared(ours: Sequence[int], own: int, theirs: Sequence[int], other: int) -> range:
    """Among this rank's rows in one division, those that the other rank has in the second."""
    start, first = sum(ours[:own]), sum(theirs[:other])
    low = min(max(first - start, 0), ours[own])
    return range(low, min(max(first + theirs[other] - start, low), ours[own]))


class _Join(torch.autograd.Function):
    """A rank's argument gets the gradient of its own loss, as under DDP, and not the mean's. A
    model before this one then averages once."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, exchange: RowExchange, counts: Any) -> torch.Tensor:
        ctx.exchange, ctx.counts = exchange, (counts, exchange.even_counts(sum(counts)))
        return exchange.regroup(rows.detach(), 0, *ctx.counts)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        exchange = ctx.exchange
        return exchange.regroup(grad, 0, *reversed(ctx.counts)) * exchange.ranks, None, None


class OwnRows(torch.autograd.Function):
    """A result as a plain tensor: this rank's rows of it, or all of it if it has none. Backward is
    that of the mean over ranks."""

    @staticmethod
    def forward(
        ctx: Any,
        local: torch.Tensor,
        outcome: Outcome,
        exchange: RowExchange,
        dim: int | None,
        counts: Sequence[int],
    ) -> torch.Tensor:
        shape, mesh = outcome.shape, exchange.transport.mesh.shape
        layout = exchange.layout(len(shape), -1 if dim is None else dim)
        ctx.back = direct_moves(layout, outcome.layout, shape, mesh)
        ctx.exchange, ctx.dim, ctx.arrive = exchange, dim, outcome.arrive
        part = exchange.transport.run(
            direct_moves(outcome.layout, layout, shape, mesh), local.detach()
        )
        if dim is not None:
            ctx.counts = exchange.even_counts(shape[dim]), counts
            part = exchange.regroup(part, dim, *ctx.counts)
        return part.contiguous().detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        refuse_second_order()
        exchange = ctx.exchange
        share = grad / exchange.ranks
        if ctx.dim is None:
            share = exchange.sum(share)
        else:
            share = exchange.regroup(share, ctx.dim, *reversed(ctx.counts))
        local = exchange.transport.run(ctx.back, share)
        ctx.arrive(local)
        return local, None, None, None, None


class AllRows(torch.autograd.Function):
    """The whole batch on every rank, each of which has a loss of its own."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, exchange: RowExchange, counts: Sequence[int]) -> Any:
        start = sum(counts[: exchange.own])
        ctx.exchange, ctx.own = exchange, slice(start, start + len(rows))
        even = exchange.regroup(rows.detach(), 0, counts, exchange.even_counts(sum(counts)))
        shape, mesh = (sum(counts), *rows.shape[1:]), exchange.transport.mesh.shape
        moves = direct_moves(exchange.layout(rows.dim(), 0), Layout.whole(rows.dim()), shape, mesh)
        return exchange.transport.run(moves, even).detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return ctx.exchange.sum(grad)[ctx.own], None, None

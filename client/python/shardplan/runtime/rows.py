"""Moves rows between the ranks that own them and the layout of a joined batch."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from shardplan.layout import Layout, Split
from shardplan.runtime.boundary import Outcome, as_dtensor, refuse_second_order
from shardplan.transport import Transport
from shardplan.transport.groups import gather_objects, group_ranks, local_device, process_group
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


class Handover(NamedTuple):
    outcome: Outcome
    # Where its rows are, and how many entries of that dimension each rank gets.
    dim: int | None
    counts: Sequence[int]


class OwnRows(torch.autograd.Function):
    """A call's results as plain tensors: this rank's rows of each, or all of one that has none.
    Backward is that of the mean over ranks, whose losses need not use the same results. `announce`
    learns which results any of them uses."""

    @staticmethod
    def forward(
        ctx: Any,
        exchange: RowExchange,
        handovers: Sequence[Handover],
        announce: Callable[[tuple[bool, ...]], None],
        *locals_: torch.Tensor,
    ) -> Any:
        ctx.exchange, ctx.announce, ctx.ways_back, parts = exchange, announce, [], []
        mesh = exchange.transport.mesh.shape
        for (outcome, dim, counts), local in zip(handovers, locals_, strict=True):
            layout = exchange.layout(len(outcome.shape), -1 if dim is None else dim)
            there = direct_moves(outcome.layout, layout, outcome.shape, mesh)
            part = exchange.transport.run(there, local.detach())
            if dim is not None:
                part = exchange.regroup(part, dim, exchange.even_counts(sum(counts)), counts)
            parts.append(part.contiguous().detach())
            back = direct_moves(layout, outcome.layout, outcome.shape, mesh)
            ctx.ways_back.append((dim, counts, back, outcome.arrive, part.shape, part.dtype))
        ctx.set_materialize_grads(False)
        pairs = zip(parts, locals_, strict=True)
        ctx.mark_non_differentiable(*(part for part, local in pairs if not local.requires_grad))
        return tuple(parts)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        refuse_second_order()
        exchange, used = ctx.exchange, [grad is not None for grad in grads]
        device = local_device(exchange.transport.mesh)
        if sum(ctx.needs_input_grad) > 1:
            used = list(map(any, zip(*gather_objects(exchange.transport.mesh, used), strict=True)))
            ctx.announce(tuple(used))
        found: list[torch.Tensor | None] = [None] * len(grads)
        for index in itertools.compress(range(len(grads)), used):
            dim, counts, back, arrive, shape, dtype = ctx.ways_back[index]
            grad = grads[index]
            share = torch.zeros(shape, dtype=dtype, device=device) if grad is None else grad
            share = share / exchange.ranks
            if dim is None:
                share = exchange.sum(share)
            else:
                share = exchange.regroup(share, dim, counts, exchange.even_counts(sum(counts)))
            found[index] = exchange.transport.run(back, share)
            arrive(found[index])
        return None, None, None, *found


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

"""One step of a route, for a tensor of a known shape: who sends what to whom."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from shardplan.layout import Indices, Layout, Position, Shape, overlap, put, take
from shardplan.v1 import plan_pb2


@dataclass(frozen=True, eq=False)
class Piece:
    """The elements that one rank gives another, in each one's local tensor."""

    sender: Position
    receiver: Position
    source: tuple[Indices, ...]
    target: tuple[Indices, ...]

    @functools.cached_property
    def shape(self) -> Shape:
        return tuple(map(len, self.source))

    @functools.cached_property
    def elements(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Move:
    """A plan's Step with the layout that it starts from. It is equal on all ranks of a group."""

    kind: plan_pb2.Step.Kind
    axes: tuple[int, ...]
    shape: Shape
    source: Layout
    target: Layout

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        """Every step looks its moves up."""
        return hash((self.kind, self.axes, self.shape, self.source, self.target))

    @staticmethod
    def all_reduce(shape: Sequence[int], axes: Sequence[int], reduction: str) -> Move:
        """Reduces local tensors of one shape over `axes`."""
        whole, axes = Layout.whole(len(shape)), tuple(sorted(axes))
        partial = Layout(whole.dims, tuple((axis, reduction) for axis in axes))
        return _shared_move(plan_pb2.Step.ALL_REDUCE, axes, tuple(shape), partial, whole)

    @functools.cached_property
    def is_local(self) -> bool:
        return self.kind in (plan_pb2.Step.SLICE, plan_pb2.Step.MAKE_PARTIAL)

    @functools.cached_property
    def reduction(self) -> str | None:
        """How the pieces that a rank gets for the same elements combine, if it gets several."""
        ended = [partial for partial in self.source.partials if partial not in self.target.partials]
        return ended[0][1] if ended else None

    @functools.cached_property
    def sender_axes(self) -> tuple[int, ...]:
        """The axes along which ranks hold different data. A rank hears only from those that
        differ from it on these, so it gets each element once, from its nearest replica."""
        differing = self.source.split_axes + self.source.partial_axes
        return tuple(axis for axis in self.axes if axis in differing)

    def piece(self, sender: Position, receiver: Position) -> Piece:
        held = self.source.indices(self.shape, sender)
        wanted = self.target.indices(self.shape, receiver)
        shared = [overlap(*pair) for pair in zip(held, wanted, strict=True)]
        return Piece(sender, receiver, tuple(a for a, _ in shared), tuple(b for _, b in shared))


@dataclass(frozen=True, eq=False)
class Schedule:
    """A move as one rank sees it. Both lists are over its group on `sender_axes`, row-major, and
    so have a piece to itself, and may have empty ones."""

    sends: list[Piece]
    receives: list[Piece]
    source_shape: Shape
    target_shape: Shape


@functools.lru_cache(maxsize=8192)
def schedule(move: Move, position: Position) -> Schedule:
    peers = [position] if move.is_local else position.group(move.sender_axes)
    return Schedule(
        [move.piece(position, peer) for peer in peers],
        [move.piece(peer, position) for peer in peers],
        move.source.local_shape(move.shape, position),
        move.target.local_shape(move.shape, position),
    )


# Equal moves are one object, which a look-up need not compare.
_shared_move = functools.lru_cache(maxsize=8192)(Move)


def moves_of(steps: Sequence[plan_pb2.Step], source: str, shape: Shape) -> tuple[Move, ...]:
    """A plan's route that starts from the layout `source`."""
    layouts = [Layout.parse(source), *(Layout.parse(step.to) for step in steps)]
    return tuple(
        _shared_move(step.kind, tuple(sorted(step.axes)), shape, layouts[index], layouts[index + 1])
        for index, step in enumerate(steps)
    )


@functools.lru_cache(maxsize=4096)
def direct_moves(source: Layout, target: Layout, shape: Shape, mesh: Shape) -> tuple[Move, ...]:
    """A route to a layout without partials, for what a plan cannot foresee: the layouts that
    arguments and the gradients of results arrive in."""
    moves = []
    while source.partials:
        reduction = source.partials[0][1]
        axes = tuple(axis for axis, kind in source.partials if kind == reduction)
        reduced = Layout(source.dims, tuple(p for p in source.partials if p[0] not in axes))
        moves.append(Move(plan_pb2.Step.ALL_REDUCE, axes, shape, source, reduced))
        source = reduced
    if source != target:
        axes = tuple(sorted(axis for axis in source.split_axes if mesh[axis] > 1))
        kind = plan_pb2.Step.ALL_TO_ALL if axes else plan_pb2.Step.SLICE
        moves.append(Move(kind, axes, shape, source, target))
    return tuple(moves)


def run_local(move: Move, position: Position, local: torch.Tensor) -> torch.Tensor:
    """Runs a move without traffic."""
    steps = schedule(move, position)
    piece = steps.receives[0]
    if move.kind == plan_pb2.Step.SLICE:
        # A copy, so that the larger tensor can be freed.
        part = take(local, piece.source)
        return part.clone(memory_format=torch.contiguous_format) if part._is_view() else part
    was_whole = (
        set(move.target.partial_axes) - set(move.source.partial_axes) - set(move.source.split_axes)
    )
    keeps_values = all(position.coordinates[axis] == 0 for axis in was_whole)
    if keeps_values and piece.shape == steps.target_shape:
        return take(local, piece.source)
    padded = local.new_zeros(steps.target_shape)
    if keeps_values:
        put(padded, piece.target, take(local, piece.source))
    return padded

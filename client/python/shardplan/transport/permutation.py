"""A move that no layouts describe: each rank of a group passes its whole tensor to one other."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from shardplan.layout import Layout, Position, Shape
from shardplan.transport.move import Move, Piece
from shardplan.v1 import plan_pb2


def member_number(position: Position, order: tuple[int, ...]) -> int:
    """Among the ranks that differ on the axes `order`, of which the first is the major one."""
    number = 0
    for axis in order:
        number = number * position.mesh[axis] + position.coordinates[axis]
    return number


@dataclass(frozen=True)
class Permutation(Move):
    """All members' tensors have `shape`."""

    order: tuple[int, ...]
    # By member number.
    receivers: tuple[int, ...]

    __hash__ = Move.__hash__

    @functools.cached_property
    def sender_axes(self) -> tuple[int, ...]:
        return self.axes

    def piece(self, sender: Position, receiver: Position) -> Piece:
        gets = self.receivers[member_number(sender, self.order)]
        is_sent = gets == member_number(receiver, self.order)
        box = tuple(range(size if is_sent else 0) for size in self.shape)
        return Piece(sender, receiver, box, box)


@functools.lru_cache(maxsize=1024)
def permutation(shape: Shape, order: tuple[int, ...], receivers: tuple[int, ...]) -> Permutation:
    whole, axes = Layout.whole(len(shape)), tuple(sorted(order))
    return Permutation(plan_pb2.Step.PERMUTE, axes, shape, whole, whole, order, receivers)

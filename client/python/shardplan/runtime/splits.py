"""The part of a factor that a call gets. Mesh axes split a factor, and each loop around the call
splits it once more; a rewrite serves both."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardplan.runtime.call import Rank
from shardplan.sizes import evaluate
from shardplan.v1 import chunk_pb2, plan_pb2


class Chunk(NamedTuple):
    """One turn of a loop over `extent` slices."""

    start: int
    size: int
    extent: int


class FactorSplit(NamedTuple):
    """The call gets `part` of `size` points."""

    part: range
    size: int
    # The mesh axes of a shard; a chunk has none.
    axes: tuple[int, ...] = ()
    # For a chunk, the dimension of output 0 that gets shorter. A shard's is in the layout.
    dim: int = -1

    def scale(self, whole: int) -> int:
        return whole * len(self.part) // self.size


@dataclass
class Rewrite:
    """A Rewrite of plan.proto with its splits: the shard's, then the chunks'."""

    kind: int
    argument: str
    amount: int
    variant: str = ""
    splits: list[FactorSplit] = field(default_factory=list)

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(sorted(axis for split in self.splits for axis in split.axes))

    @property
    def chunks(self) -> list[FactorSplit]:
        return [split for split in self.splits if not split.axes]

    @property
    def offset(self) -> int:
        """Where the call's points start, for a rewrite of one factor."""
        return sum(split.part.start for split in self.splits)

    @property
    def share(self) -> float:
        """Of all points."""
        return math.prod(len(s.part) / s.size for s in self.splits if s.size)


def rewrites_of(
    strategy: plan_pb2.Strategy,
    rank: Rank,
    in_loops: Sequence[chunk_pb2.ChunkRewrite],
    chunks: Sequence[Chunk],
) -> list[Rewrite]:
    """`chunks` has the turn of each loop around the call, outermost first."""
    rewrites = [
        Rewrite(r.kind, r.argument, r.amount, r.variant, [_shard(f, rank) for f in r.factors])
        for r in strategy.rewrites
    ]
    by_key = {(rewrite.kind, rewrite.argument, rewrite.amount): rewrite for rewrite in rewrites}
    for message in in_loops:
        key = message.kind, message.argument, message.amount
        if key not in by_key:
            by_key[key] = Rewrite(*key)
            rewrites.append(by_key[key])
        by_key[key].splits.append(_chunk(message, chunks[message.level]))
    return rewrites


def _shard(factor: plan_pb2.SplitFactor, rank: Rank) -> FactorSplit:
    expression = factor.size.expression
    size = int(evaluate(expression, rank.symbols)) if expression else factor.size.value
    return FactorSplit(rank.position.cut(size, factor.axes), size, tuple(factor.axes))


def _chunk(message: chunk_pb2.ChunkRewrite, chunk: Chunk) -> FactorSplit:
    points = message.factor_size // chunk.extent
    part = range(chunk.start * points, (chunk.start + chunk.size) * points)
    return FactorSplit(part, message.factor_size, dim=message.dim)

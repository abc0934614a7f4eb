"""A plan's moves as the engine's lists. They are made here, from the pieces that the other
transport sends too, so that a step with new sizes does not have to ask the daemon."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch

from shardplan.layout import Indices, Position
from shardplan.transport.move import Move, Piece, schedule
from shardplan.transport.ucx.engine import dtype_name
from shardplan.v1 import plan_pb2, transfer_pb2

# Where a box starts in its source and in its target, and its size.
_Box = tuple[Sequence[int], Sequence[int], Sequence[int]]


class _List:
    """One process's list for one tensor. Its own shards are the source, then the target."""

    def __init__(self, dtype: torch.dtype, reduction: str | None) -> None:
        self.message = transfer_pb2.TensorTransfers(
            name="a tensor", dtype=dtype_name(dtype), reduction=(reduction or "sum").upper()
        )

    def add_shard(self, process: int, shape: Sequence[int]) -> int:
        self.message.shards.add(rank=process, shape=shape)
        return len(self.message.shards) - 1

    def add(self, source: int, target: int, box: _Box, terms: int = 0, late: bool = False) -> None:
        self.message.transfers.add(
            source=source,
            target=target,
            source_offset=box[0],
            target_offset=box[1],
            size=box[2],
            terms=terms,
            second_phase=late,
        )


def all_reduce_list(
    processes: Sequence[int], own: int, elements: int, dtype: torch.dtype, reduction: str | None
) -> transfer_pb2.TensorTransfers:
    """Each process reduces a part of the flat tensor, and passes it on."""
    made = _List(dtype, reduction)
    sources = {process: made.add_shard(process, [elements]) for process in processes}
    targets = {process: made.add_shard(process, [elements]) for process in processes}
    for index, reducer in enumerate(processes):
        part = Position((len(processes),), (index,)).cut(elements, [0])
        if not part:
            continue
        box = [part.start], [part.start], [len(part)]
        partners = processes if reducer == own else [own]
        for process in partners:
            made.add(sources[process], targets[reducer], box, terms=len(processes))
        for process in partners:
            if process != reducer:
                made.add(targets[reducer], targets[process], box, late=True)
    return made.message


def move_list(
    move: Move, dtype: torch.dtype, position: Position, process_of: Callable[[Position], int]
) -> transfer_pb2.TensorTransfers:
    steps, group = schedule(move, position), position.group(move.sender_axes)
    if move.kind == plan_pb2.Step.ALL_REDUCE:
        processes, elements = list(map(process_of, group)), torch.Size(steps.target_shape).numel()
        return all_reduce_list(processes, process_of(position), elements, dtype, move.reduction)
    made = _List(dtype, move.reduction)
    sources, targets = (
        {at: made.add_shard(process_of(at), layout.local_shape(move.shape, at)) for at in group}
        for layout in (move.source, move.target)
    )
    terms = len(group) if move.reduction else 0
    # By receiver, on every rank: the engine needs one order over all reductions.
    for sent in steps.sends:
        pieces = steps.receives if sent.receiver == position else [sent]
        listed = [[(piece.sender, box) for box in _boxes(piece)] for piece in pieces]
        for row in zip(*listed, strict=True) if terms else listed:
            for sender, box in row:
                made.add(sources[sender], targets[sent.receiver], box, terms)
    return made.message


def rows_list(
    own: int, outgoing: Mapping[int, torch.Tensor], incoming: Mapping[int, torch.Tensor]
) -> tuple[transfer_pb2.TensorTransfers, list[torch.Tensor]]:
    """Both are by process. Each part is a shard of its own, so no process needs to know where its
    rows land in another's tensor. Also gives this process's shards."""
    made, shards = _List(outgoing[own].dtype, None), []
    pairs = sorted({pair for peer in outgoing for pair in ((own, peer), (peer, own))})
    for sender, receiver in pairs:
        parts = [outgoing[receiver]] * (sender == own) + [incoming[sender]] * (receiver == own)
        if size := parts[0].numel():
            source, target = made.add_shard(sender, [size]), made.add_shard(receiver, [size])
            made.add(source, target, ([0], [0], [size]))
            shards += parts
    return made.message, shards


def _boxes(piece: Piece) -> Iterator[_Box]:
    for stretches in itertools.product(*map(_stretches, piece.source, piece.target)):
        yield [s[0] for s in stretches], [s[1] for s in stretches], [s[2] for s in stretches]


def _stretches(source: Indices, target: Indices) -> list[tuple[int, int, int]]:
    """The starts and the length of each stretch that is consecutive on both sides."""
    if isinstance(source, range) and isinstance(target, range):
        return [(source.start, target.start, len(source))] if source else []
    breaks = np.flatnonzero((np.diff(source) != 1) | (np.diff(target) != 1)) + 1
    edges = [0, *breaks.tolist(), len(source)]
    return [(int(source[a]), int(target[a]), b - a) for a, b in itertools.pairwise(edges)]

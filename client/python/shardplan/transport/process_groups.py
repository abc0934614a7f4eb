"""The transport on the launcher's own process groups (NCCL, gloo)."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardplan.layout import Shape, put, take
from shardplan.transport import Transport, Wait
from shardplan.transport.groups import axis_sets, group_ranks, process_group
from shardplan.transport.move import Move, Piece, Schedule, schedule
from shardplan.v1 import plan_pb2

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


@dataclass(frozen=True)
class _Group:
    handle: dist.ProcessGroup
    # By rank in the process group, the member's row-major index; and this rank's.
    members: list[int]
    own: int


class _Collective:
    """A call in flight. Its buffers are the caller's alone once it is waited for: gloo's thread
    would keep them until it is next scheduled, well into the ops that follow."""

    def __init__(
        self, function: Callable[..., Any], buffers: Sequence[torch.Tensor], *arguments: Any
    ) -> None:
        self._aliases = [buffer.data for buffer in buffers]
        self._work = function(*self._aliases, *arguments, async_op=True)

    def wait(self) -> None:
        self._work.wait()
        for alias in self._aliases:
            alias.data = alias.new_empty(0)
        del self._work


class ProcessGroupTransport(Transport):
    """The moves of a batch that have the same kind, group and dtype share one collective."""

    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__(mesh)
        self._groups: dict[tuple[int, ...], _Group] = {(): _Group(process_group(mesh, ()), [0], 0)}
        # gloo's gather and reduce-scatter go through whole copies, and are slower than its
        # all-to-all. NCCL's follow the topology, which the cost model counts on.
        self.uses_plain_collectives = mesh.device_type != "cpu"
        for axes in axis_sets(mesh):
            handle, ranks = process_group(mesh, axes), group_ranks(mesh, axes)
            in_order = dist.get_process_group_ranks(handle) if len(ranks) > 1 else ranks
            members = [ranks.index(rank) for rank in in_order]
            self._groups[axes] = _Group(handle, members, ranks.index(dist.get_rank()))

    def start(self, moves: Sequence[Move], tensors: Sequence[torch.Tensor]) -> Wait:
        batches: dict[tuple[int, tuple[int, ...], str | None, torch.dtype], list[int]] = {}
        for index, (move, tensor) in enumerate(zip(moves, tensors, strict=True)):
            key = (move.kind, move.sender_axes, move.reduction)
            batches.setdefault((*key, tensor.dtype), []).append(index)
        waits = []
        for (kind, axes, reduction, _), indices in batches.items():
            group, sources = self._groups[axes], [tensors[index].detach() for index in indices]
            if kind == plan_pb2.Step.ALL_REDUCE and len(group.members) > 1:
                waits.append(self._all_reduce(group, sources, reduction or "sum"))
            else:
                schedules = [schedule(moves[index], self.position) for index in indices]
                batch = list(zip(schedules, sources, strict=True))
                waits.append(self._start_boxes(group, moves[indices[0]], batch))

        def wait() -> list[torch.Tensor]:
            results: dict[int, torch.Tensor] = {}
            for indices in batches.values():
                results.update(zip(indices, waits.pop(0)(), strict=True))
            return [results[index] for index in range(len(results))]

        return wait

    def _all_reduce(self, group: _Group, sources: list[torch.Tensor], reduction: str) -> Wait:
        size, shapes = len(group.members), [source.shape for source in sources]
        if size == 2 and not self.uses_plain_collectives:
            return self._swap_and_reduce(group, sources, reduction)
        flat = _flatten(sources, sources[0])
        self.bytes_sent += 2 * (size - 1) / size * flat.nbytes
        work = _Collective(dist.all_reduce, [flat], _REDUCE_OPS[reduction], group.handle)

        def wait() -> list[torch.Tensor]:
            work.wait()
            if reduction == "mean":
                flat.div_(size)
            return _unflatten(flat, shapes)

        return wait

    def _swap_and_reduce(self, group: _Group, sources: list[torch.Tensor], reduction: str) -> Wait:
        """An all-reduce of two: the same bytes in one round, where gloo's ring takes several."""
        ours, shapes = _packed(sources, sources[0]), [source.shape for source in sources]
        theirs = torch.empty_like(ours)
        self.bytes_sent += ours.nbytes
        counts = [0 if member == group.own else ours.numel() for member in group.members]
        work = _Collective(dist.all_to_all_single, [theirs, ours], counts, counts, group.handle)

        def wait() -> list[torch.Tensor]:
            work.wait()
            _COMBINE[reduction](theirs, ours, out=theirs)
            return _unflatten(theirs.div_(2) if reduction == "mean" else theirs, shapes)

        return wait

    def _start_boxes(
        self, group: _Group, move: Move, batch: list[tuple[Schedule, torch.Tensor]]
    ) -> Wait:
        """`move` is one of the batch, whose kind and reduction are common."""
        if self.uses_plain_collectives and len(group.members) > 1:
            if move.kind == plan_pb2.Step.GATHER and all(s.is_even for s, _ in batch):
                return self._all_gather(group, batch)
            if move.kind == plan_pb2.Step.REDUCE_SCATTER and all(s.is_even for s, _ in batch):
                return self._reduce_scatter(group, batch, move.reduction or "sum")
        return self._exchange(group, batch, move.reduction)

    def _all_gather(self, group: _Group, batch: list[tuple[Schedule, torch.Tensor]]) -> Wait:
        shards = [source for _, source in batch]
        outgoing = _packed(shards, shards[0])
        incoming = outgoing.new_empty(len(group.members) * outgoing.numel())
        self.bytes_sent += incoming.nbytes - outgoing.nbytes
        work = _Collective(dist.all_gather_into_tensor, [incoming, outgoing], group.handle)
        schedules = [s for s, _ in batch]

        def wait() -> list[torch.Tensor]:
            work.wait()
            if len(schedules) == 1 and _are_rows_in_order(schedules[0], group):
                return [incoming.view(schedules[0].target_shape)]
            results = [incoming.new_empty(s.target_shape) for s in schedules]
            for index, piece, value in _arrivals(incoming, schedules, group.members):
                put(results[index], piece.target, value)
            return results

        return wait

    def _reduce_scatter(
        self, group: _Group, batch: list[tuple[Schedule, torch.Tensor]], reduction: str
    ) -> Wait:
        outgoing = _departures(batch, group.members)
        incoming = outgoing.new_empty(outgoing.numel() // len(group.members))
        self.bytes_sent += outgoing.nbytes - incoming.nbytes
        op, shapes = _REDUCE_OPS[reduction], [s.target_shape for s, _ in batch]
        work = _Collective(dist.reduce_scatter_tensor, [incoming, outgoing], op, group.handle)

        def wait() -> list[torch.Tensor]:
            work.wait()
            if reduction == "mean":
                incoming.div_(len(group.members))
            return _unflatten(incoming, shapes)

        return wait

    def _exchange(
        self, group: _Group, batch: list[tuple[Schedule, torch.Tensor]], reduction: str | None
    ) -> Wait:
        """One all-to-all of boxes. What a rank keeps does not go through it."""
        schedules = [s for s, _ in batch]
        others = [member for member in group.members if member != group.own]
        outgoing = _departures(batch, others)
        send_counts = _counts(group, [s.sends for s in schedules])
        receive_counts = _counts(group, [s.receives for s in schedules])
        incoming = outgoing.new_empty(sum(receive_counts))
        self.bytes_sent += outgoing.nbytes
        work = None
        if others:
            counts = receive_counts, send_counts
            work = _Collective(dist.all_to_all_single, [incoming, outgoing], *counts, group.handle)
        kept = [take(source, s.sends[group.own].source) for s, source in batch]
        if reduction is not None:
            # The sums start as copies, so that the larger sources can go.
            kept = [_own_copy(part, source) for part, (_, source) in zip(kept, batch, strict=True)]

        def wait() -> list[torch.Tensor]:
            # The work holds what was sent, which goes before the results come.
            if work is not None:
                work.wait()
            arrivals = _arrivals(incoming, schedules, others)
            if reduction is not None:
                for index, _, value in arrivals:
                    _COMBINE[reduction](kept[index], value, out=kept[index])
                if reduction == "mean":
                    torch._foreach_div_(kept, len(group.members))
                return kept
            results = [incoming.new_empty(s.target_shape) for s in schedules]
            for result, s, part in zip(results, schedules, kept, strict=True):
                put(result, s.receives[group.own].target, part)
            for index, piece, value in arrivals:
                put(results[index], piece.target, value)
            return results

        return wait


def _own_copy(part: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """A part that was picked by indices is a copy already."""
    if part.untyped_storage()._cdata == source.untyped_storage()._cdata:
        return part.clone(memory_format=torch.contiguous_format)
    return part.contiguous()


def _departures(batch: list[tuple[Schedule, torch.Tensor]], members: list[int]) -> torch.Tensor:
    """What goes to these members, one after the other."""
    pieces = [take(source, s.sends[member].source) for member in members for s, source in batch]
    return _packed(pieces, batch[0][1])


def _packed(tensors: list[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
    """For reading only: it may be the one tensor itself."""
    if len(tensors) == 1 and tensors[0].is_contiguous():
        return tensors[0].view(-1)
    return _flatten(tensors, like)


def _arrivals(
    incoming: torch.Tensor, schedules: list[Schedule], members: list[int]
) -> list[tuple[int, Piece, torch.Tensor]]:
    """What came from these members: its move's index in the batch, its piece and its values."""
    pieces = [(index, s.receives[m]) for m in members for index, s in enumerate(schedules)]
    values = _unflatten(incoming, [piece.shape for _, piece in pieces])
    return [(index, piece, value) for (index, piece), value in zip(pieces, values, strict=True)]


def _are_rows_in_order(gather: Schedule, group: _Group) -> bool:
    """Whether the members' shards, one after the other, are the result."""
    rows = [gather.receives[member].target[0] for member in group.members]
    return all(
        isinstance(part, range) and part == range(index * len(part), (index + 1) * len(part))
        for index, part in enumerate(rows)
    )


def _counts(group: _Group, pieces: list[list[Piece]]) -> list[int]:
    return [
        0 if member == group.own else sum(row[member].elements for row in pieces)
        for member in group.members
    ]


def _flatten(tensors: list[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
    flat = like.new_empty(sum(tensor.numel() for tensor in tensors))
    if tensors:
        torch._foreach_copy_(_unflatten(flat, [tensor.shape for tensor in tensors]), tensors)
    return flat


def _unflatten(flat: torch.Tensor, shapes: Sequence[Shape]) -> list[torch.Tensor]:
    start = flat.storage_offset()
    return [
        flat.as_strided(shape, strides, start + offset)
        for shape, strides, offset in _places(tuple(shapes))
    ]


@functools.lru_cache(maxsize=4096)
def _places(shapes: tuple[Shape, ...]) -> list[tuple[Shape, Shape, int]]:
    """The shape, strides and offset of each tensor, laid one after the other."""
    offsets = itertools.accumulate(map(math.prod, shapes), initial=0)
    return [
        (tuple(shape), torch._prims_common.make_contiguous_strides_for(shape), offset)
        for shape, offset in zip(shapes, offsets, strict=False)
    ]

"""The transport on the launcher's own process groups (NCCL, gloo)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardplan.layout import put, take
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


class ProcessGroupTransport(Transport):
    """The moves of a batch that have the same group, dtype and reduction share one collective."""

    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__(mesh)
        self._groups: dict[tuple[int, ...], _Group] = {(): _Group(process_group(mesh, ()), [0], 0)}
        for axes in axis_sets(mesh):
            handle, ranks = process_group(mesh, axes), group_ranks(mesh, axes)
            in_order = dist.get_process_group_ranks(handle) if len(ranks) > 1 else ranks
            members = [ranks.index(rank) for rank in in_order]
            self._groups[axes] = _Group(handle, members, ranks.index(dist.get_rank()))

    def start(self, moves: Sequence[Move], tensors: Sequence[torch.Tensor]) -> Wait:
        batches: dict[tuple[bool, tuple[int, ...], str | None, torch.dtype], list[int]] = {}
        for index, (move, tensor) in enumerate(zip(moves, tensors, strict=True)):
            key = (move.kind == plan_pb2.Step.ALL_REDUCE, move.sender_axes, move.reduction)
            batches.setdefault((*key, tensor.dtype), []).append(index)
        waits = []
        for (is_all_reduce, axes, reduction, _), indices in batches.items():
            group, sources = self._groups[axes], [tensors[index].detach() for index in indices]
            if is_all_reduce and len(group.members) > 1:
                waits.append(self._all_reduce(group, sources, reduction or "sum"))
            else:
                schedules = [schedule(moves[index], self.position) for index in indices]
                waits.append(self._exchange(group, schedules, sources, reduction))

        def wait() -> list[torch.Tensor]:
            results: dict[int, torch.Tensor] = {}
            for indices in batches.values():
                results.update(zip(indices, waits.pop(0)(), strict=True))
            return [results[index] for index in range(len(results))]

        return wait

    def _all_reduce(self, group: _Group, sources: list[torch.Tensor], reduction: str) -> Wait:
        size, shapes = len(group.members), [source.shape for source in sources]
        flat = _flatten(sources, sources[0])
        self.bytes_sent += 2 * (size - 1) / size * flat.nbytes
        work = dist.all_reduce(flat, _REDUCE_OPS[reduction], group.handle, async_op=True)

        def wait() -> list[torch.Tensor]:
            work.wait()
            if reduction == "mean":
                flat.div_(size)
            return _unflatten(flat, shapes)

        return wait

    def _exchange(
        self,
        group: _Group,
        schedules: list[Schedule],
        sources: list[torch.Tensor],
        reduction: str | None,
    ) -> Wait:
        """One all-to-all of boxes. What a rank keeps does not go through it."""
        batch = list(zip(schedules, sources, strict=True))
        others = [member for member in group.members if member != group.own]
        outgoing = _flatten(
            [take(source, s.sends[member].source) for member in others for s, source in batch],
            sources[0],
        )
        send_counts = _counts(group, [s.sends for s in schedules])
        receive_counts = _counts(group, [s.receives for s in schedules])
        incoming = outgoing.new_empty(sum(receive_counts))
        self.bytes_sent += outgoing.nbytes
        work = None
        if others:
            work = dist.all_to_all_single(
                incoming, outgoing, receive_counts, send_counts, group.handle, async_op=True
            )
        results = [source.new_empty(s.target_shape) for s, source in batch]
        for result, (s, source) in zip(results, batch, strict=True):
            kept = s.receives[group.own]
            put(result, kept.target, take(source, kept.source))
        received = [(index, s.receives[m]) for m in others for index, s in enumerate(schedules)]

        def wait() -> list[torch.Tensor]:
            if work is not None:
                work.wait()
            values = _unflatten(incoming, [piece.shape for _, piece in received])
            for (index, piece), value in zip(received, values, strict=True):
                if reduction is None:
                    put(results[index], piece.target, value)
                else:
                    _COMBINE[reduction](results[index], value, out=results[index])
            if reduction == "mean":
                torch._foreach_div_(results, len(group.members))
            return results

        return wait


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


def _unflatten(flat: torch.Tensor, shapes: Sequence[Sequence[int]]) -> list[torch.Tensor]:
    parts = flat.split_with_sizes([torch.Size(shape).numel() for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

"""The transport on the launcher's own process groups (NCCL, gloo)."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardplan.errors import ShardplanError
from shardplan.transport import Transport, Wait, collectives
from shardplan.transport.collectives import Cargo, Collective, Group
from shardplan.transport.groups import axis_sets, group_ranks, process_group
from shardplan.transport.move import Move, schedule
from shardplan.transport.permutation import Permutation
from shardplan.v1 import plan_pb2

_KEPT_BATCHES = 4096
# As in the planner's transfers.c.
_LONE_SHARD_BYTES = 8 << 20
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# The backends or PyTorch's copy kernels lack these. They are reduced as a wider dtype, or else
# travel as the signed integers of their size.
_WIDENED = {
    torch.int16: torch.int32,
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,
    **dict.fromkeys((torch.float8_e4m3fn, torch.float8_e4m3fnuz), torch.float32),
    **dict.fromkeys((torch.float8_e5m2, torch.float8_e5m2fnuz), torch.float32),
    torch.float8_e8m0fnu: torch.float32,
}


class _Part(NamedTuple):
    """Those moves of a batch that share a collective."""

    indices: list[int]
    collective: Collective
    # Of the results, and of the collective's buffers.
    dtype: torch.dtype
    carrier: torch.dtype
    reduces: bool

    def start(self, tensors: Sequence[torch.Tensor]) -> Wait:
        sources = [tensors[index] for index in self.indices]
        sources = [source.detach() if source.requires_grad else source for source in sources]
        if self.dtype not in _WIDENED:
            return self.collective.start(sources)
        convert = torch.Tensor.to if self.reduces else torch.Tensor.view
        wait = self.collective.start([convert(s.to(self.dtype), self.carrier) for s in sources])
        return lambda: [convert(result, self.dtype) for result in wait()]


class ProcessGroupTransport(Transport):
    """The moves of a batch that have the same kind, group and dtype share one collective."""

    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__(mesh)
        self._groups: dict[tuple[int, ...], Group] = {(): Group(process_group(mesh, ()), [0], 0)}
        # gloo's gather and reduce-scatter go through whole copies, and are slower than its
        # all-to-all. NCCL's follow the topology, which the cost model counts on.
        self.uses_plain_collectives = mesh.device_type != "cpu"
        for axes in axis_sets(mesh):
            handle, ranks = process_group(mesh, axes), group_ranks(mesh, axes)
            in_order = dist.get_process_group_ranks(handle) if len(ranks) > 1 else ranks
            members = [ranks.index(rank) for rank in in_order]
            self._groups[axes] = Group(handle, members, ranks.index(dist.get_rank()))
        self._parts = functools.lru_cache(_KEPT_BATCHES)(self._find_parts)

    def start(self, moves: Sequence[Move], tensors: Sequence[torch.Tensor]) -> Wait:
        return self._start(moves, tensors, (None,) * len(moves))

    def start_as(
        self,
        moves: Sequence[Move],
        tensors: Sequence[torch.Tensor],
        dtypes: Sequence[torch.dtype | None],
    ) -> Wait:
        start = self._start if self.uses_plain_collectives else super().start_as
        return start(moves, tensors, dtypes)

    def _start(
        self,
        moves: Sequence[Move],
        tensors: Sequence[torch.Tensor],
        dtypes: Sequence[torch.dtype | None],
    ) -> Wait:
        given = tuple([tensor.dtype for tensor in tensors])
        parts = self._parts(tuple(moves), given, tuple(dtypes), self.uses_plain_collectives)
        waits = [part.start(tensors) for part in parts]
        self.bytes_sent += sum(p.collective.elements_sent * p.carrier.itemsize for p in parts)

        def wait() -> list[torch.Tensor]:
            if len(parts) == 1:
                return waits.pop()()
            results: dict[int, torch.Tensor] = {}
            for part in parts:
                results.update(zip(part.indices, waits.pop(0)(), strict=True))
            return [results[index] for index in range(len(results))]

        return wait

    def exchange_rows(
        self, rows: torch.Tensor, axes: Sequence[int], sent: Sequence[int], received: Sequence[int]
    ) -> torch.Tensor:
        group = self._groups[tuple(sorted(axes))]
        self.bytes_sent += (sum(sent) - sent[group.own]) * math.prod(rows.shape[1:]) * rows.itemsize
        return collectives.exchange_rows(group, rows.detach(), sent, received)

    def _travels_alone(self, move: Move, dtype: torch.dtype) -> bool:
        """A large stack of experts does, if it then needs no packing, which would take longer than
        another collective's latency."""
        kinds = plan_pb2.Step.GATHER, plan_pb2.Step.REDUCE_SCATTER
        if len(move.shape) != 3 or move.kind not in kinds:
            return False
        cargo = Cargo([schedule(move, self.position)], [dtype], dtype, move.reduction)
        pieces = cargo.arrivals if move.kind == plan_pb2.Step.GATHER else cargo.departures
        (column,) = pieces(self._groups[move.sender_axes].members)
        return column.start is not None and column.width * dtype.itemsize >= _LONE_SHARD_BYTES

    def _find_parts(
        self,
        moves: tuple[Move, ...],
        given: tuple[torch.dtype, ...],
        wanted: tuple[torch.dtype | None, ...],
        plain: bool,
    ) -> list[_Part]:
        shared: dict[tuple[int, tuple[int, ...], str | None, torch.dtype, int], list[int]] = {}
        for index, move in enumerate(moves):
            dtype = wanted[index] or given[index]
            alone = index if plain and self._travels_alone(move, dtype) else -1
            key = move.kind, move.sender_axes, move.reduction, dtype, alone
            shared.setdefault(key, []).append(index)
        parts = []
        for (kind, axes, reduction, dtype, _), indices in shared.items():
            carrier = _carrier(dtype, reduction)
            sources = [carrier if dtype in _WIDENED else given[index] for index in indices]
            schedules = [schedule(moves[index], self.position) for index in indices]
            cargo = Cargo(schedules, sources, carrier, reduction)
            group = self._groups[axes]
            passes = len(indices) == 1 and isinstance(moves[indices[0]], Permutation)
            chosen = collectives.Passing if passes else _choose(kind, group, cargo, plain)
            collective = chosen(group, cargo)
            parts.append(_Part(indices, collective, dtype, carrier, reduction is not None))
        return parts


def _carrier(dtype: torch.dtype, reduction: str | None) -> torch.dtype:
    if dtype == torch.uint64 and reduction not in (None, "sum"):
        raise ShardplanError(f"ranks cannot take the {reduction} of uint64 tensors; use int64")
    if dtype not in _WIDENED:
        return dtype
    return _WIDENED[dtype] if reduction else _SIGNED[dtype.itemsize]


def _choose(kind: int, group: Group, cargo: Cargo, plain: bool) -> type[Collective]:
    """From what is the same on all members."""
    if len(group.members) == 1:
        return collectives.Exchange
    if kind == plan_pb2.Step.ALL_REDUCE:
        swaps = len(group.members) == 2 and not plain
        return collectives.SwapAndReduce if swaps else collectives.AllReduce
    if not plain:
        return collectives.Exchange
    if kind == plan_pb2.Step.REDUCE_SCATTER:
        is_even = collectives.padding_is_small(cargo.departures(group.members), cargo.dtype)
        return collectives.ReduceScatter if is_even else collectives.Exchange
    if kind == plan_pb2.Step.GATHER:
        is_even = collectives.padding_is_small(cargo.arrivals(group.members), cargo.dtype)
        return collectives.AllGather if is_even else collectives.AllToAll
    return collectives.AllToAll

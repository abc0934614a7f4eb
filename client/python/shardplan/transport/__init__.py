"""Transports run the moves of a plan between the ranks of a mesh."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch

from shardplan.errors import InputError, ShardplanError
from shardplan.layout import Position
from shardplan.transport.copies import cast_all
from shardplan.transport.groups import has_simulated_peers
from shardplan.transport.move import Move, run_local

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

# Blocks until a batch of moves is done, and gives each one's local result. Called once.
Wait = Callable[[], list[torch.Tensor]]


class Transport(abc.ABC):
    """Every rank of the mesh starts the same batches in the same order. Several may be in flight,
    and they may be waited for in any order."""

    def __init__(self, mesh: DeviceMesh) -> None:
        coordinates = mesh.get_coordinate()
        if coordinates is None:
            raise InputError("this process is not in the mesh")
        self.mesh = mesh
        self.position = Position(tuple(mesh.shape), tuple(coordinates))
        # To other ranks, so far. An all-reduce counts as a reduce-scatter and a gather.
        self.bytes_sent = 0.0

    @abc.abstractmethod
    def start(self, moves: Sequence[Move], tensors: Sequence[torch.Tensor]) -> Wait:
        """Starts moves that are not local, each on its local tensor, which may have any strides
        and is left unchanged. The results are contiguous and share no memory with the sources."""

    def start_as(
        self,
        moves: Sequence[Move],
        tensors: Sequence[torch.Tensor],
        dtypes: Sequence[torch.dtype | None],
    ) -> Wait:
        """Each tensor is first cast to its dtype, if it has one."""
        return self.start(moves, cast_all(tensors, dtypes))

    def run(self, moves: Sequence[Move], local: torch.Tensor) -> torch.Tensor:
        """Runs a route to its end."""
        for move in moves:
            if move.is_local:
                local = run_local(move, self.position, local)
            else:
                (local,) = self.start([move], [local])()
        return local

    def all_reduce(self, local: torch.Tensor, axes: Sequence[int], reduction: str) -> torch.Tensor:
        if self.position.group_size(axes) == 1:
            return local
        return self.run([Move.all_reduce(local.shape, axes, reduction)], local)

    def exchange_rows(
        self, rows: torch.Tensor, axes: Sequence[int], sent: Sequence[int], received: Sequence[int]
    ) -> torch.Tensor:
        """An all-to-all whose sizes the data decides. Member m of the group over `axes`, row-major,
        gets the next `sent[m]` rows; the result has `received[m]` from each in turn."""
        raise ShardplanError(f"{type(self).__name__} cannot exchange rows")

    @functools.cached_property
    def is_simulated(self) -> bool:
        """The other ranks do not exist, so what comes from them has no values."""
        return has_simulated_peers(self.mesh)


class Transfer:
    """Tensors on their routes, a step at a time, so that compute can run in between."""

    def __init__(
        self,
        transport: Transport,
        routes: Sequence[Sequence[Move]],
        tensors: Sequence[torch.Tensor],
        dtypes: Sequence[torch.dtype | None] | None = None,
    ) -> None:
        """A tensor that has one of `dtypes` travels as that."""
        self._transport = transport
        self._routes = [list(route) for route in routes]
        self._wait: Wait = list
        # A transport casts as it packs.
        packed = [bool(route) and not route[0].is_local for route in routes]
        dtypes = dtypes or [None] * len(routes)
        early = [None if late else dtype for late, dtype in zip(packed, dtypes, strict=True)]
        self._tensors = dict(enumerate(cast_all(tensors, early)))
        self._start(range(len(routes)), dtypes)

    def advance(self) -> None:
        """Waits for the steps in flight, and starts each route's next."""
        self._tensors.update(zip(self._moving, self._wait(), strict=True))
        self._start(self._moving, [None] * len(self._routes))

    def _start(self, indices: Sequence[int], dtypes: Sequence[torch.dtype | None]) -> None:
        position, self._wait = self._transport.position, list
        for index in indices:
            route = self._routes[index]
            while route and route[0].is_local:
                self._tensors[index] = run_local(route.pop(0), position, self._tensors[index])
        self._moving: list[int] = [index for index in indices if self._routes[index]]
        if self._moving:
            moves = [self._routes[index].pop(0) for index in self._moving]
            tensors = [self._tensors.pop(index) for index in self._moving]
            self._wait = self._transport.start_as(moves, tensors, [dtypes[i] for i in self._moving])

    def finish(self) -> list[torch.Tensor]:
        while self._moving:
            self.advance()
        return [self._tensors[index] for index in range(len(self._routes))]


def open_transport(name: str, mesh: DeviceMesh, server: str | None = None) -> Transport:
    """All ranks of the mesh call this together."""
    if name == "torch":
        from shardplan.transport.process_groups import ProcessGroupTransport

        return ProcessGroupTransport(mesh)
    if name == "ucx":
        from shardplan.transport.ucx import UcxTransport

        return UcxTransport(mesh, server)
    raise InputError(f'unknown transport {name!r}; use "torch" or "ucx"')

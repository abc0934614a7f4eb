"""Lets ranks take different paths through a model that runs eagerly. Each says what it needs
before any traffic, and all serve every request."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence

import torch

from shardplan.errors import ShardplanError
from shardplan.transport import Transport
from shardplan.transport.groups import gather_objects


class Request(enum.IntEnum):
    MEET = 0
    FAILED = 1
    GATHER = 2
    REDUCE = 3


class OtherRankFailed(ShardplanError):
    pass


class Requests:
    def __init__(self, transport: Transport, width: int) -> None:
        """A request has room for `width` numbers."""
        self._transport, self._width = transport, width

    def exchange(
        self, request: Request, about: int = 0, numbers: Sequence[float] = ()
    ) -> torch.Tensor:
        """A row for each rank: its request, what that is about, and its numbers."""
        mesh, padding = self._transport.mesh, [0.0] * (self._width - len(numbers))
        rows = gather_objects(mesh, [int(request), about, *map(float, numbers), *padding])
        table = torch.tensor(rows, dtype=torch.float64, device="cpu")
        failed = (table[:, 0] == Request.FAILED).nonzero()
        if len(failed) and request != Request.FAILED:
            rank = mesh.mesh.flatten()[failed[0, 0]]
            raise OtherRankFailed(f"the model's forward failed on rank {int(rank)}; see its error")
        return table

    def meet(
        self, point: int, numbers: Sequence[float], serve: Callable[[torch.Tensor], object]
    ) -> torch.Tensor:
        """Serves the others until all have come to this point. Returns each rank's numbers."""
        columns = []
        for start in range(0, max(len(numbers), 1), self._width):
            some = numbers[start : start + self._width]
            while (table := self.exchange(Request.MEET, point, some))[:, 0].any():
                serve(table)
            if (table[:, 1] != point).any():
                raise ShardplanError(
                    "backward reaches a call of the model on some ranks, and not on others. Keep "
                    "one of its results in every rank's loss, if only times 0"
                )
            columns.append(table[:, 2 : 2 + len(some)])
        return torch.cat(columns, 1)

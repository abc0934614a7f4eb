"""Sends between the ranks that have the same place in different stages."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardplan.v1 import transfer_pb2

# Returns when the tensors have left, or have come. On a GPU it holds up the stream, not the host.
Done = Callable[[], None]
_KEPT_BATCHES = 1024


class Wire(abc.ABC):
    """Two stages start the transfers between them in one order. Tensors are contiguous."""

    @abc.abstractmethod
    def send(self, tensors: Sequence[torch.Tensor], stage: int) -> Done: ...

    @abc.abstractmethod
    def receive(self, tensors: Sequence[torch.Tensor], stage: int) -> Done: ...


def _as_bytes(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor.view(-1).view(torch.uint8) for tensor in tensors if tensor.numel()]


class GroupWire(Wire):
    """NCCL runs one transfer at a time between two ranks of a group, so each way has its own."""

    def __init__(self, column: DeviceMesh, own: int, onward: Any, back: Any) -> None:
        self._own, self._onward, self._back = own, onward, back
        self._peers = [dist.get_group_rank(onward, rank) for rank in column.mesh.tolist()]

    def send(self, tensors: Sequence[torch.Tensor], stage: int) -> Done:
        group = self._onward if stage > self._own else self._back
        return _all_of([group.send([t], self._peers[stage], 0) for t in _as_bytes(tensors)])

    def receive(self, tensors: Sequence[torch.Tensor], stage: int) -> Done:
        group = self._onward if stage < self._own else self._back
        return _all_of([group.recv([t], self._peers[stage], 0) for t in _as_bytes(tensors)])


def _all_of(works: list[Any]) -> Done:
    def done() -> None:
        while works:
            works.pop(0).wait()

    return done


class UcxWire(Wire):
    """An engine does one run at a time, so this is another than the stage's collectives have."""

    def __init__(self, column: DeviceMesh, own: int, server: str | None) -> None:
        from shardplan.transport.ucx.worker import worker_of

        worker = worker_of(column, server)
        self._engine, self._processes = worker.engine, worker.processes(column)
        self._own = own
        self._prepared = functools.lru_cache(_KEPT_BATCHES)(self._prepare)

    def send(self, tensors: Sequence[torch.Tensor], stage: int) -> Done:
        return self._start(_as_bytes(tensors), self._own, stage)

    def receive(self, tensors: Sequence[torch.Tensor], stage: int) -> Done:
        return self._start(_as_bytes(tensors), stage, self._own)

    def _start(self, shards: list[torch.Tensor], sender: int, receiver: int) -> Done:
        if not shards:
            return lambda: None
        batch = self._prepared(tuple(map(len, shards)), sender, receiver)
        return functools.partial(self._engine.wait, self._engine.start(batch, shards))

    def _prepare(self, sizes: tuple[int, ...], sender: int, receiver: int) -> Any:
        message = transfer_pb2.TransferBatch()
        for size in sizes:
            tensor = message.tensors.add(name="a tensor between stages", dtype="uint8")
            tensor.shards.add(rank=self._processes[sender], shape=[size])
            tensor.shards.add(rank=self._processes[receiver], shape=[size])
            tensor.transfers.add(
                source=0, target=1, source_offset=[0], target_offset=[0], size=[size]
            )
        return self._engine.prepare(message)

"""The transport on shardplan's own engine, over UCX."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh

from shardplan.layout import Position, Shape
from shardplan.transport import Transport, Wait
from shardplan.transport.move import Move, run_local, schedule
from shardplan.transport.ucx.engine import Batch, plain_memory
from shardplan.transport.ucx.lists import move_list, rows_list
from shardplan.transport.ucx.worker import worker_of
from shardplan.v1 import transfer_pb2

_KEPT_BATCHES = 4096


class UcxTransport(Transport):
    """The moves of a batch are one run of the engine, prepared when it is first seen."""

    def __init__(self, mesh: DeviceMesh, server: str | None = None) -> None:
        super().__init__(mesh)
        worker = worker_of(mesh, server)
        self._engine = worker.engine
        self._processes = np.reshape(worker.processes(mesh), self.position.mesh)
        self._prepared = functools.lru_cache(_KEPT_BATCHES)(self._prepare)

    def start(self, moves: Sequence[Move], tensors: Sequence[torch.Tensor]) -> Wait:
        batch, shards = self._stage(moves, tensors)
        run, results = self._engine.start(batch, shards), shards[1::2]

        def wait() -> list[torch.Tensor]:
            self._engine.wait(run)
            return results

        return wait

    def run(self, moves: Sequence[Move], local: torch.Tensor) -> torch.Tensor:
        """On this thread, which saves waking the engine's."""
        for move in moves:
            if move.is_local:
                local = run_local(move, self.position, local)
            else:
                batch, shards = self._stage([move], [local])
                self._engine.run(batch, shards)
                local = shards[1]
        return local

    def exchange_rows(
        self, rows: torch.Tensor, axes: Sequence[int], sent: Sequence[int], received: Sequence[int]
    ) -> torch.Tensor:
        """Its sizes seldom come again, so its list is not kept."""
        rows = plain_memory(rows.detach())
        incoming = rows.new_empty(sum(received), *rows.shape[1:])
        processes = list(map(self._process_of, self.position.group(sorted(axes))))
        message, shards = rows_list(
            self._process_of(self.position),
            dict(zip(processes, rows.split_with_sizes(sent), strict=True)),
            dict(zip(processes, incoming.split_with_sizes(received), strict=True)),
        )
        if shards:
            batch = self._engine.prepare(transfer_pb2.TransferBatch(tensors=[message]))
            self.bytes_sent += batch.sent_bytes
            self._engine.run(batch, shards)
        return incoming

    def _stage(
        self, moves: Sequence[Move], tensors: Sequence[torch.Tensor]
    ) -> tuple[Batch, list[torch.Tensor]]:
        batch, shapes = self._prepared(tuple(moves), tuple(tensor.dtype for tensor in tensors))
        self.bytes_sent += batch.sent_bytes
        shards: list[torch.Tensor] = []
        for tensor, shape in zip(tensors, shapes, strict=True):
            source = plain_memory(tensor.detach())
            shards += source, source.new_empty(shape)
        return batch, shards

    def _prepare(
        self, moves: tuple[Move, ...], dtypes: tuple[torch.dtype, ...]
    ) -> tuple[Batch, list[Shape]]:
        lists = [
            move_list(move, dtype, self.position, self._process_of)
            for move, dtype in zip(moves, dtypes, strict=True)
        ]
        batch = self._engine.prepare(transfer_pb2.TransferBatch(tensors=lists))
        return batch, [schedule(move, self.position).target_shape for move in moves]

    def _process_of(self, position: Position) -> int:
        return int(self._processes[position.coordinates])

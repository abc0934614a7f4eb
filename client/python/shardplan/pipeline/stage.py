"""This rank's stage: its mesh, its connections to the others, and which tensors it holds."""

from __future__ import annotations

import contextlib
import datetime
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardplan.errors import ShardplanError
from shardplan.pipeline.wires import GroupWire, UcxWire, Wire
from shardplan.transport import open_transport
from shardplan.transport.groups import (
    axis_sets,
    break_group,
    group_ranks,
    new_group,
    process_group,
    timeout_seconds,
)


class _Meshes(NamedTuple):
    """On groups of their own, which a failed step may break."""

    stage: DeviceMesh
    # The ranks at this one's place in each stage, and a second group of them.
    column: DeviceMesh
    way_back: dist.ProcessGroup


_meshes: weakref.WeakKeyDictionary[Any, dict[DeviceMesh, _Meshes]] = weakref.WeakKeyDictionary()


def _split(mesh: DeviceMesh) -> _Meshes:
    timeout, kind = datetime.timedelta(seconds=timeout_seconds(mesh)), mesh.device_type
    stage = (mesh.get_coordinate() or ())[0]
    names = mesh.mesh_dim_names or tuple(f"axis{axis}" for axis in range(mesh.ndim))
    along = [new_group(group_ranks(mesh, [axis]), timeout=timeout) for axis in range(mesh.ndim)]
    alone = new_group([dist.get_rank()], timeout=timeout)
    column = group_ranks(mesh, [0])
    return _Meshes(
        DeviceMesh.from_group(
            [alone, *along[1:]], kind, mesh.mesh[stage : stage + 1], mesh_dim_names=names
        ),
        DeviceMesh.from_group(along[:1], kind, torch.tensor(column), mesh_dim_names=names[:1]),
        along[0] if kind == "cpu" else new_group(column, timeout=timeout),
    )


class Stage:
    """All ranks of the mesh make theirs together."""

    def __init__(self, mesh: DeviceMesh, transport: str, server: str | None) -> None:
        known = _meshes.setdefault(dist.group.WORLD, {})
        if mesh not in known:
            known[mesh] = _split(mesh)
        self._whole_mesh, self._meshes = mesh, known[mesh]
        own, column, way_back = self._meshes
        self.within = open_transport(transport, own, server)
        self.across = open_transport(transport, column, server)
        self.index, self.count = self.across.position.coordinates[0], mesh.shape[0]
        self.wire: Wire = (
            UcxWire(column, self.index, server)
            if transport == "ucx"
            else GroupWire(column, self.index, column.get_group(), way_back)
        )
        # By the id of a parameter or buffer, the stages that hold it, in order.
        self.homes: dict[int, tuple[int, ...]] = {}
        self._uses_ucx, self._has_failed = transport == "ucx", False

    def holders(self, tensor: torch.Tensor) -> tuple[int, ...]:
        return self.homes.get(id(tensor)) or tuple(range(self.count))

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """An error here breaks this rank's connections. Whoever waits for it then fails, and does
        the same, whether or not any process ends."""
        if self._has_failed:
            raise ShardplanError("an earlier step of this pipeline failed; start the job again")
        try:
            yield
        except BaseException:
            self._has_failed = True
            self._disconnect()
            raise

    def _disconnect(self) -> None:
        own, column, way_back = self._meshes
        _meshes.get(dist.group.WORLD, {}).pop(self._whole_mesh, None)
        if self._uses_ucx:
            from shardplan.transport.ucx.worker import give_up

            give_up(own)
            give_up(column)
        within = [process_group(own, axes) for axes in axis_sets(own)]
        for group in dict.fromkeys([column.get_group(), way_back, *within]):
            break_group(group)

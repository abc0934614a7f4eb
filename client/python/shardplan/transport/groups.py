"""Process groups over any axes of a DeviceMesh."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

Value = TypeVar("Value")

# By default group and ranks. Groups are costly, and torch keeps each until the default one goes.
_created: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]] = weakref.WeakKeyDictionary()


def local_device(mesh: DeviceMesh) -> torch.device:
    if mesh.device_type == "cpu":
        return torch.device("cpu")
    return torch.device(
        mesh.device_type, torch.get_device_module(mesh.device_type).current_device()
    )


def group_ranks(mesh: DeviceMesh, axes: Sequence[int]) -> list[int]:
    """The global ranks that differ from this one on just `axes`, row-major."""
    coordinates = mesh.get_coordinate() or ()
    index = tuple(slice(None) if axis in axes else at for axis, at in enumerate(coordinates))
    return mesh.mesh[index].flatten().tolist()


def process_group(mesh: DeviceMesh, axes: Sequence[int]) -> dist.ProcessGroup:
    """This rank's group over `axes`. All ranks of the mesh call this together."""
    axes = [axis for axis in axes if mesh.shape[axis] > 1] or [0]
    if len(axes) == 1:
        return mesh.get_group(axes[0])
    world: Any = dist.group.WORLD
    ranks = tuple(sorted(group_ranks(mesh, axes)))
    if len(ranks) == dist.get_world_size():
        return world  # type: ignore[no-any-return]
    groups = _created.setdefault(world, {})
    if ranks not in groups:
        groups[ranks] = dist.new_group(list(ranks), use_local_synchronization=True)
    return groups[ranks]  # type: ignore[no-any-return]


def axis_sets(mesh: DeviceMesh) -> list[tuple[int, ...]]:
    """Every set of the mesh's axes but the empty one."""
    axes = range(mesh.ndim)
    return [chosen for count in axes for chosen in itertools.combinations(axes, count + 1)]


def gather_objects(mesh: DeviceMesh, value: Value) -> list[Value]:
    """Every rank's value, row-major."""
    axes = range(mesh.ndim)
    group = process_group(mesh, axes)
    values: list[Any] = [None] * mesh.size()
    dist.all_gather_object(values, value, group=group)
    return [values[dist.get_group_rank(group, rank)] for rank in group_ranks(mesh, axes)]


def broadcast_object(mesh: DeviceMesh, value: Value) -> Value:
    """The value of the mesh's first rank."""
    box = [value]
    dist.broadcast_object_list(box, first_rank(mesh), process_group(mesh, range(mesh.ndim)))
    return box[0]


def first_rank(mesh: DeviceMesh) -> int:
    return int(mesh.mesh.flatten()[0])

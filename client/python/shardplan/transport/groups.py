"""Process groups over any axes of a DeviceMesh, and messages between its ranks' hosts."""

from __future__ import annotations

import contextlib
import datetime
import itertools
import warnings
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

Value = TypeVar("Value")

# By default group and ranks. Groups are costly, and torch keeps each until the default one goes.
_created: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]] = weakref.WeakKeyDictionary()
_channels: weakref.WeakKeyDictionary[Any, dict[DeviceMesh, _Channel]] = weakref.WeakKeyDictionary()
_UNUSED_TAG = 1 << 20
_CONNECTING = datetime.timedelta(seconds=120)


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
        groups[ranks] = new_group(ranks)
    return groups[ranks]  # type: ignore[no-any-return]


def new_group(ranks: Sequence[int], **options: Any) -> Any:
    """Needs only its members. After init_process_group(device_id=), torch would split it off the
    default group, which all ranks of the job must do together."""
    world: Any = dist.group.WORLD
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        return dist.new_group(sorted(ranks), use_local_synchronization=True, **options)
    finally:
        world.bound_device_id = bound


def timeout_seconds(mesh: DeviceMesh) -> float:
    """That of the launcher's process group, for which PyTorch has no public getter."""
    try:
        world: Any = dist.group.WORLD
        return float(world._get_backend(local_device(mesh)).options._timeout.total_seconds())
    except (AttributeError, RuntimeError):
        return dist.default_pg_timeout.total_seconds()


def break_group(group: Any) -> None:
    """Closes this rank's connections in a group, so that members that wait for it get an error."""
    created = _created.get(dist.group.WORLD, {})
    created.pop(tuple(sorted(dist.get_process_group_ranks(group))), None)
    channels = _channels.get(dist.group.WORLD, {})
    for mesh in [mesh for mesh, channel in channels.items() if channel.group is group]:
        del channels[mesh]
    if torch.device("cuda") in group._device_types and "nccl" in dist.get_backend(group):
        group.abort()
    # gloo has no way to ask for that, but does it when a wait times out.
    for peer in range(group.size()) if _is_between_hosts(group) else ():
        if peer != group.rank():
            with contextlib.suppress(RuntimeError):
                nothing = group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
                nothing.wait(datetime.timedelta(milliseconds=1))


def axis_sets(mesh: DeviceMesh) -> list[tuple[int, ...]]:
    """Every set of the mesh's axes but the empty one."""
    axes = range(mesh.ndim)
    return [chosen for count in axes for chosen in itertools.combinations(axes, count + 1)]


class _Channel(NamedTuple):
    """How the ranks of a mesh tell each other Python objects."""

    group: dist.ProcessGroup
    # Row-major, each one's rank in the group.
    order: list[int]
    first: int
    # False for a mesh of one, and where the other ranks are simulated.
    has_peers: bool

    def gather(self, value: Value) -> list[Value]:
        if len(self.order) == 1:
            return [value]
        values: list[Any] = [None] * len(self.order)
        dist.all_gather_object(values, value, group=self.group)
        return [values[rank] for rank in self.order]


def _channel(mesh: DeviceMesh) -> _Channel:
    known = _channels.setdefault(dist.group.WORLD, {})
    if (channel := known.get(mesh)) is None:
        channel = known[mesh] = _open_channel(mesh)
    return channel


def _open_channel(mesh: DeviceMesh) -> _Channel:
    axes = range(mesh.ndim)
    group, ranks = process_group(mesh, axes), group_ranks(mesh, axes)
    channel = _Channel(group, [dist.get_group_rank(group, r) for r in ranks], ranks[0], True)
    if len(ranks) == 1 or channel.gather(dist.get_rank()) != ranks:
        return channel._replace(has_peers=False)
    return channel if _is_between_hosts(group) else _between_hosts(channel, ranks)


def _is_between_hosts(group: dist.ProcessGroup) -> bool:
    return torch.device("cpu") in group._device_types


def _between_hosts(channel: _Channel, ranks: list[int]) -> _Channel:
    """Over NCCL, a message would hold the host until its GPU has finished all that is queued."""
    group: Any = None
    failure = None
    try:
        group = new_group(ranks, backend="gloo", timeout=_CONNECTING)
    except (RuntimeError, ValueError) as error:
        failure = f"rank {dist.get_rank()}: {error}"
    if failure := next(filter(None, channel.gather(failure)), None):
        if group is not None:
            dist.destroy_process_group(group)
        warnings.warn(
            f"shardplan: the hosts cannot connect over gloo ({failure}), so a step that draws "
            'random numbers or has batch="local" waits for its GPU. Set GLOO_SOCKET_IFNAME',
            stacklevel=2,
        )
        return channel
    c10d: Any = dist.distributed_c10d
    group._get_backend(torch.device("cpu"))._set_default_timeout(c10d._get_default_store().timeout)
    return channel._replace(group=group, order=[dist.get_group_rank(group, r) for r in ranks])


def has_simulated_peers(mesh: DeviceMesh) -> bool:
    return mesh.size() > 1 and not _channel(mesh).has_peers


def gather_objects(mesh: DeviceMesh, value: Value) -> list[Value]:
    """Every rank's value, row-major."""
    return _channel(mesh).gather(value)


def broadcast_object(mesh: DeviceMesh, value: Value) -> Value:
    """The value of the mesh's first rank."""
    box, channel = [value], _channel(mesh)
    if channel.has_peers:
        dist.broadcast_object_list(box, channel.first, channel.group)
    return box[0]


def first_rank(mesh: DeviceMesh) -> int:
    return int(mesh.mesh.flatten()[0])

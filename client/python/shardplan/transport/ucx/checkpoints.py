"""Saves a running group's tensors as a safetensors checkpoint, and loads one into them.

Each is a job whose workers are the ranks themselves. Rank 0 has the daemon plan it, and the C
library that `shardplan reshard` is made of reads and writes the headers.
"""

from __future__ import annotations

import functools
import os
import secrets
import socket
import weakref
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardplan import daemon
from shardplan.errors import InputError
from shardplan.transport.groups import gather_objects
from shardplan.transport.ucx.buffers import snapshot_bytes
from shardplan.transport.ucx.connections import Connection
from shardplan.transport.ucx.headers import Headers, discard_folder
from shardplan.transport.ucx.held import Held, details_of, told_by_first
from shardplan.transport.ucx.jobs import Job, Part, Progress, check_timeout
from shardplan.transport.ucx.nested import Flat, unpack_values
from shardplan.v1 import route_pb2, transfer_pb2

_SAVES_AT_ONCE = 2
_ALIGNMENT = 64


def save_checkpoint(
    state_dict: Mapping[str, Any],
    path: str | os.PathLike[str],
    mesh: DeviceMesh | None = None,
    *,
    timeout: float = 600,
    server: str | None = None,
) -> Job:
    """Copies this rank's shards and returns, while the job writes them. `job.wait()` tells how
    that went.

    All ranks of `mesh` call it together. `path` is a new or empty folder, which gets a file for
    each rank, or a new `.safetensors` file. It appears whole or not at all.
    """
    check_timeout(timeout)
    group = _group_of(mesh, server)
    turn, group.saves_begun = group.saves_begun % _SAVES_AT_ONCE, group.saves_begun + 1
    flat = Flat(state_dict)
    part = _Save(flat, path, mesh, group, f"save {turn}")
    if earlier := group.saves.get(turn):
        earlier._over.wait()
    part.take_snapshot()
    job = group.saves[turn] = Job(part, timeout, server)
    return job


def load_checkpoint(
    state_dict: MutableMapping[str, Any],
    path: str | os.PathLike[str],
    mesh: DeviceMesh | None = None,
    *,
    timeout: float = 600,
    server: str | None = None,
    progress: Progress | None = None,
) -> None:
    """Overwrites the tensors in place, and replaces the other values, with a checkpoint's.

    All ranks of `mesh` call it together. Shapes must be the checkpoint's; layouts and dtypes need
    not, and it may have more keys. If the job fails midway, the tensors may hold a mix of old and
    new values.
    """
    check_timeout(timeout)
    group, flat = _group_of(mesh, server), Flat(state_dict)
    flat.check_writable()
    for earlier in group.saves.values():
        earlier._over.wait()
    part = _Load(flat, path, mesh, group, "load")
    Job(part, timeout, server, is_awaited=True).wait(progress)
    flat.set_values(part.values)


@dataclass
class _Group:
    name: str
    host_count: int = 1
    saves_begun: int = 0
    saves: dict[int, Job] = field(default_factory=dict)


# By default process group and mesh; or by process, for those that are a group of their own.
_groups: weakref.WeakKeyDictionary[Any, dict[DeviceMesh, _Group]] = weakref.WeakKeyDictionary()
_lone_groups: dict[int, _Group] = {}


def _group_of(mesh: DeviceMesh | None, server: str | None) -> _Group:
    """Only the first call for a mesh waits for its other ranks."""
    host = socket.gethostname()
    name = f"{host}:{os.getpid()}:{secrets.token_hex(4)}"
    if mesh is None or mesh.size() == 1:
        return _lone_groups.setdefault(os.getpid(), _Group(name))
    if mesh.get_coordinate() is None:
        raise InputError("this process is not in the mesh")
    known = _groups.setdefault(dist.group.WORLD, {})
    if mesh not in known:
        names, hosts = zip(*gather_objects(mesh, (name, host)), strict=True)
        known[mesh] = _Group(names[0], len(set(hosts)))
    if known[mesh].host_count > 1 and not daemon.given_address(server):
        raise InputError(
            "the ranks are on several hosts, and must meet at one daemon: set SHARDPLAN_SERVER"
        )
    return known[mesh]


@functools.lru_cache(maxsize=2)
def _plan(request: bytes, address: str) -> route_pb2.ReshardResponse:
    asked = route_pb2.ReshardRequest.FromString(request)
    return daemon.call("Router/PlanReshard", asked, route_pb2.ReshardResponse, address)


class _CheckpointPart(Part):
    def __init__(
        self, held: Held, path: str | os.PathLike[str], group: _Group, purpose: str
    ) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise InputError(f"a checkpoint's path is a file's or a folder's name, not {path!r}")
        self.held, self._path = held, os.path.abspath(path)
        if not self._path.isprintable():
            raise InputError(f"the path {self._path!r} must be printable text")
        self.group = f"{purpose} of {group.name}"
        self.groups = (self.group,)
        self.connection_key = group.name
        self.description = f"{purpose.split()[0]} {self._path}"

    def _details(self, values: str, told: bytes = b"") -> bytes:
        return details_of(self.held.catalogue.packed() + f"{self._path}\n{values}".encode(), told)

    @staticmethod
    def _told_by_first(peers: Sequence[transfer_pb2.Peer]) -> bytes:
        return told_by_first(peers, "the", "paths, keys, shapes, dtypes, layouts or values")


class _Save(_CheckpointPart):
    commits = True

    def __init__(
        self,
        flat: Flat,
        path: str | os.PathLike[str],
        mesh: DeviceMesh | None,
        group: _Group,
        purpose: str,
    ) -> None:
        super().__init__(Held(flat.tensors, mesh, is_target=False), path, group, purpose)
        self._values = flat.packed_values()
        self._parent = os.path.dirname(os.path.realpath(self._path))
        self._headers: Headers | None = None
        self._copies: list[Any] = []

    def take_snapshot(self) -> None:
        """Into host memory. The copies from a GPU are only queued, ahead of the next step."""
        held = self.held
        spans = {
            key: -(-local.nbytes // _ALIGNMENT) * _ALIGNMENT
            for key, local in held.locals.items()
            if not local.is_cuda
        }
        held.device, block = torch.device("cpu"), snapshot_bytes(sum(spans.values()))
        places = dict(zip(spans, block.split_with_sizes(list(spans.values())), strict=True))
        gpus = {local.device for local in held.locals.values() if local.is_cuda}
        for key, local in held.locals.items():
            if local.is_cuda:
                copy = torch.empty(local.shape, dtype=local.dtype, device="cpu", pin_memory=True)
            else:
                copy = places[key][: local.nbytes].view(local.dtype).view(local.shape)
            held.locals[key] = copy.copy_(local, non_blocking=local.is_cuda)
        self._copies = [torch.cuda.current_stream(gpu).record_event() for gpu in gpus]

    def describe(self, address: str) -> bytes:
        catalogue, is_one_file = self.held.catalogue, self._path.endswith(".safetensors")
        request = route_pb2.ReshardRequest(
            mesh=[1] if is_one_file else catalogue.mesh, live_mesh=catalogue.mesh, dedup=True
        )
        for key, (shape, dtype, layout) in catalogue.tensors.items():
            stored = "R" * len(shape) if is_one_file else layout.partition("+")[0]
            request.tensors.add(
                name=key, shape=shape, dtype=dtype, layout=stored, live_layout=layout
            )
        packed, self._headers = request.SerializeToString(), Headers()
        moves = _plan(packed, address).SerializeToString()
        return self._headers.stage(self._path, packed, moves, self._values)

    def details(self) -> bytes:
        return self._details(self._values)

    def run(
        self,
        connection: Connection,
        assignment: transfer_pb2.Assignment,
        peers: Sequence[transfer_pb2.Peer],
        address: str,
    ) -> None:
        self._told_by_first(peers)
        for copied in self._copies:
            copied.synchronize()
        with connection.engine.assigned(assignment, [self._parent]) as batch:
            self.held.run(connection.engine, batch)
            connection.engine.publish(batch)

    def commit(self) -> None:
        assert self._headers is not None
        self._headers.commit()

    def close(self, assignment: transfer_pb2.Assignment | None, done: bool) -> None:
        """Every rank clears up, since rank 0 may be the one that died."""
        self.held.locals.clear()
        if self._headers:
            self._headers.close()
        for file in assignment.files if assignment and not done else ():
            folder = os.path.dirname(file.path)
            place, name = os.path.split(folder)
            if place == self._parent and name.startswith(".") and ".partial-" in name:
                discard_folder(folder)


class _Load(_CheckpointPart):
    def __init__(
        self,
        flat: Flat,
        path: str | os.PathLike[str],
        mesh: DeviceMesh | None,
        group: _Group,
        purpose: str,
    ) -> None:
        super().__init__(Held(flat.tensors, mesh, is_target=True), path, group, purpose)
        self._value_keys = sorted(flat.places)
        self._packed_values = b""
        self.values: dict[str, Any] = {}

    def describe(self, address: str) -> bytes:
        headers = Headers()
        try:
            job, found, packed_values = headers.read(self._path)
        finally:
            headers.close()
        stored = {tensor.name: tensor for tensor in found.tensors}
        values, catalogue = unpack_values(packed_values), self.held.catalogue
        # Of tied tensors a checkpoint may have just one. Of several, the last counts.
        chosen = {self._memory(key): key for key in self.held.locals if key in stored}
        missing = [key for key in self.held.locals if self._memory(key) not in chosen]
        if missing := missing + [key for key in self._value_keys if key not in values]:
            raise InputError(f"{self._path} has no {missing[0]!r} (missing keys: {len(missing)})")
        request = route_pb2.ReshardRequest(mesh=catalogue.mesh)
        for key in chosen.values():
            shape, _, stored[key].layout = catalogue.tensors[key]
            if shape != (stored_shape := list(stored[key].shape)):
                raise InputError(f"{key!r} is {stored_shape} in {self._path}, and {shape} here")
            request.tensors.append(stored[key])
        job.batch.tensors.extend(
            t.list for t in _plan(request.SerializeToString(), address).tensors
        )
        self._packed_values = packed_values if self._value_keys else b""
        return bytes(job.SerializeToString())

    def _memory(self, key: str) -> object:
        """The same for tied tensors."""
        local = self.held.locals[key]
        if not local.numel():
            return key
        return local.data_ptr(), local.device, local.stride(), str(self.held.catalogue.tensors[key])

    def details(self) -> bytes:
        return self._details(repr(self._value_keys), self._packed_values)

    def run(
        self,
        connection: Connection,
        assignment: transfer_pb2.Assignment,
        peers: Sequence[transfer_pb2.Peer],
        address: str,
    ) -> None:
        self.values = unpack_values(self._told_by_first(peers))
        if any(file.output for file in assignment.files):
            raise InputError("a job that loads a checkpoint must not write files")
        with connection.engine.assigned(assignment, _folders_of(self._path)) as batch:
            filled = {self._memory(name) for name, _, _ in batch.shards}
            for key, local in self.held.locals.items():
                if local.numel() and self._memory(key) not in filled:
                    raise InputError(f"{key!r} is tied to another tensor on rank 0, but not here")
            self.held.run(connection.engine, batch)


def _folders_of(path: str) -> list[str]:
    """The checkpoint's, and those that its links lead to, as in Hugging Face's cache."""
    folder = path if os.path.isdir(path) else os.path.dirname(path)
    with os.scandir(folder) as entries:
        targets = [os.path.realpath(entry) for entry in entries if entry.is_symlink()]
    places = {place if os.path.isdir(place) else os.path.dirname(place) for place in targets}
    return [folder, *filter(os.path.isdir, sorted(places))]

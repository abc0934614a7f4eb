"""The worker that a training process embeds: an engine, and its registration with the daemon."""

from __future__ import annotations

import atexit
import contextlib
import os
import socket
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import grpc
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardplan import daemon
from shardplan.errors import DaemonUnavailableError, InputError
from shardplan.transport.groups import gather_objects, local_device, timeout_seconds
from shardplan.transport.ucx.engine import Engine
from shardplan.v1 import transfer_pb2

_RETRY_SECONDS = 1.0
_LISTING_SECONDS = 2.0


def host_numbers(peers: Sequence[transfer_pb2.Peer]) -> list[int]:
    numbers: dict[str, int] = {}
    return [numbers.setdefault(peer.host, len(numbers)) for peer in peers]


def register_worker(channel: grpc.Channel, messages: Iterator[bytes]) -> Any:
    """The call, which gives the daemon's commands."""
    register = channel.stream_stream(
        "/shardplan.v1.Transfers/RegisterWorker",
        response_deserializer=transfer_pb2.WorkerCommand.FromString,
    )
    return register(messages, metadata=daemon.call_metadata())


@contextlib.contextmanager
def _registered(address: str, registration: transfer_pb2.Registration) -> Iterator[Any]:
    ended = threading.Event()

    def messages() -> Iterator[bytes]:
        yield transfer_pb2.WorkerMessage(registration=registration).SerializeToString()
        ended.wait()

    with daemon.open_channel(address) as channel:
        try:
            yield register_worker(channel, messages())
        finally:
            ended.set()


class _Listing:
    """Keeps a connected worker in the daemon's status, across the daemon's restarts. Transfers
    go on whether or not that works."""

    def __init__(self, address: str, registration: transfer_pb2.Registration) -> None:
        self._address, self._registration = address, registration
        self._call: Any = None
        self._tried, self._closed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._stay, name="shardplan-worker", daemon=True)
        self._thread.start()
        atexit.register(self.close)
        self._tried.wait(_LISTING_SECONDS)

    def _stay(self) -> None:
        while not self._closed.is_set():
            try:
                with _registered(self._address, self._registration) as self._call:
                    if self._closed.is_set():
                        return
                    for _ in self._call:
                        self._tried.set()
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.PERMISSION_DENIED:
                    return
            finally:
                self._tried.set()
            self._closed.wait(_RETRY_SECONDS)

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive():
            if self._call is not None:
                self._call.cancel()
            self._thread.join()
        atexit.unregister(self.close)


class Worker:
    """Connected to those of the other processes of a mesh. All of them make it together.

    The addresses go over the launcher's process group, so hosts need not share a daemon.
    """

    def __init__(self, mesh: DeviceMesh, server: str | None) -> None:
        self._members = sorted(_global_ranks(mesh))
        self.engine = Engine(local_device(mesh), timeout_seconds(mesh))
        own = transfer_pb2.Peer(
            address=self.engine.address, host=socket.gethostname(), pid=os.getpid()
        )
        everyone = gather_objects(mesh, (dist.get_rank(), own.SerializeToString()))
        peers = [transfer_pb2.Peer.FromString(packed) for _, packed in sorted(everyone)]
        rank = self._members.index(dist.get_rank())
        self.engine.connect(rank, [peer.address for peer in peers])
        gather_objects(mesh, None)  # no rank may leave before all have connected
        self.hosts = host_numbers(peers)
        registration = transfer_pb2.Registration(
            group=f"mesh of {peers[0].host}:{peers[0].pid}",
            peer=own,
            membership=transfer_pb2.Membership(rank=rank, size=len(peers), connected=True),
        )
        self._listing = None
        with contextlib.suppress(DaemonUnavailableError):
            self._listing = _Listing(daemon.find_address(server), registration)

    def processes(self, mesh: DeviceMesh) -> list[int]:
        """The engine's rank of each rank of the mesh, row-major."""
        places = {member: place for place, member in enumerate(self._members)}
        return [places[rank] for rank in _global_ranks(mesh)]

    def close(self) -> None:
        if self._listing:
            self._listing.close()
        self.engine.close()


# They last as long as the default group.
_world: weakref.ref[Any] | None = None
_workers: dict[tuple[frozenset[int], torch.device], Worker] = {}


def worker_of(mesh: DeviceMesh, server: str | None = None) -> Worker:
    """Meshes over the same processes share one."""
    global _world
    if mesh.get_coordinate() is None:
        raise InputError("this process is not in the mesh")
    if _world is None or _world() is not dist.group.WORLD:
        while _workers:
            _workers.popitem()[1].close()
        _world = weakref.ref(dist.group.WORLD)
    key = frozenset(_global_ranks(mesh)), local_device(mesh)
    if key not in _workers:
        _workers[key] = Worker(mesh, server)
    return _workers[key]


def give_up(mesh: DeviceMesh) -> None:
    """Peers that wait for this rank on that mesh get an error."""
    if worker := _workers.pop((frozenset(_global_ranks(mesh)), local_device(mesh)), None):
        worker.engine.close(give_up=True)
        worker.close()


def _global_ranks(mesh: DeviceMesh) -> list[int]:
    return mesh.mesh.flatten().tolist()

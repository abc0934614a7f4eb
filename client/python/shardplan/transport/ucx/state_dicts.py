"""Sends a sharded state dict from one group of processes to another, with a different mesh.

The groups need no process group in common: they meet at the daemon, in a job for each transfer,
so either of them may have been started anew since the last.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh

from shardplan import daemon
from shardplan.errors import InputError
from shardplan.transport.ucx.connections import Connection
from shardplan.transport.ucx.held import Catalogue, Held, details_of, told_by_first
from shardplan.transport.ucx.jobs import Job, Part, Progress, check_timeout
from shardplan.transport.ucx.worker import host_numbers
from shardplan.v1 import route_pb2, transfer_pb2


def send_state_dict(
    state_dict: Mapping[str, torch.Tensor],
    mesh: DeviceMesh | None = None,
    *,
    name: str = "weights",
    timeout: float = 600,
    server: str | None = None,
    progress: Progress | None = None,
) -> None:
    """Sends the tensors to the group that calls `receive_state_dict` with the same `name`.

    All ranks of `mesh` call it together; without a mesh, this process is the whole group. A value
    is a DTensor on the mesh or on a named slice of it, or a plain tensor that is the same on every
    rank. It returns once every receiver has everything. `timeout` is for the wait for the other
    group, and again for the transfer. `progress` is as in `Job.wait`.
    """
    _exchange(Held(state_dict, mesh, is_target=False), name, timeout, server, progress)


def receive_state_dict(
    state_dict: Mapping[str, torch.Tensor],
    mesh: DeviceMesh | None = None,
    *,
    name: str = "weights",
    timeout: float = 600,
    server: str | None = None,
    progress: Progress | None = None,
) -> None:
    """Overwrites the tensors, in place, with those of `send_state_dict`.

    Keys and shapes must be the sender's; layouts and dtypes need not. After an error the tensors
    may hold a mix of old and new values.
    """
    _exchange(Held(state_dict, mesh, is_target=True), name, timeout, server, progress)


class _Exchange(Part):
    """The senders are the job's first ranks. Each rank asks for its own list."""

    def __init__(self, held: Held, name: str) -> None:
        self.held, self.description = held, f"send {name}"
        self.groups = f"senders of {name}", f"receivers of {name}"
        self.group = self.groups[held.is_target]
        self.connection_key = self.group, held.rank, held.size
        if held.is_target:
            self.own_bytes = sum(local.nbytes for local in held.locals.values())

    def details(self) -> bytes:
        catalogue = self.held.catalogue.packed()
        return details_of(catalogue, catalogue if self.held.rank == 0 else b"")

    def run(
        self,
        connection: Connection,
        assignment: transfer_pb2.Assignment,
        peers: Sequence[transfer_pb2.Peer],
        address: str,
    ) -> None:
        count = len(peers) - self.held.size if self.held.is_target else self.held.size
        sides = {"the sender's": peers[:count], "the receiver's": peers[count:]}
        catalogues = [
            told_by_first(side, whose, "keys, shapes, dtypes or layouts")
            for whose, side in sides.items()
        ]
        if connection.prepared is None or connection.prepared[0] != catalogues:
            sent, wanted = (Catalogue(**json.loads(packed)) for packed in catalogues)
            kinds = _kinds(sent, wanted)
            lists = _lists(sent, wanted, kinds, assignment.rank, host_numbers(peers), address)
            connection.prepared = catalogues, connection.engine.prepare(lists)
        self.held.run(connection.engine, connection.prepared[1])


def _exchange(
    held: Held, name: str, timeout: float, server: str | None, progress: Progress | None
) -> None:
    check_timeout(timeout)
    Job(_Exchange(held, name), timeout, server, is_awaited=True).wait(progress)


class _Kind(NamedTuple):
    """All that a tensor's list depends on. A model has few kinds."""

    shape: tuple[int, ...]
    dtype: str
    source: str
    target: str


def _kinds(sent: Catalogue, wanted: Catalogue) -> dict[str, _Kind]:
    if lone := sorted(sent.tensors.keys() ^ wanted.tensors.keys()):
        owner = "sender" if lone[0] in sent.tensors else "receiver"
        raise InputError(f"only the {owner} has {lone[0]!r} (keys on one side only: {len(lone)})")
    kinds = {}
    for key, (shape, _, source) in sent.tensors.items():
        wanted_shape, dtype, target = wanted.tensors[key]
        if shape != wanted_shape:
            raise InputError(f"{key!r} is {shape} at the sender and {wanted_shape} at the receiver")
        kinds[key] = _Kind(tuple(shape), dtype, source, target)
    return kinds


@functools.lru_cache(maxsize=8)
def _ask_for_lists(request: bytes, address: str) -> transfer_pb2.TransferBatch:
    asked = route_pb2.TransfersRequest.FromString(request)
    return daemon.call("Router/ListTransfers", asked, transfer_pb2.TransferBatch, address)


def _lists(
    sent: Catalogue,
    wanted: Catalogue,
    kinds: dict[str, _Kind],
    rank: int,
    hosts: Sequence[int],
    address: str,
) -> transfer_pb2.TransferBatch:
    """The daemon is asked for one tensor of each kind, and only the first time."""
    examples = {kind: key for key, kind in reversed(kinds.items())}
    request = route_pb2.TransfersRequest(rank=rank, hosts=hosts)
    receivers = range(int(np.prod(sent.mesh)), len(hosts))
    for kind, key in examples.items():
        fields: dict[str, Any] = {"from": kind.source, "to": kind.target, "to_ranks": receivers}
        request.changes.add(
            name=key,
            shape=kind.shape,
            dtype=kind.dtype,
            mesh=sent.mesh,
            to_mesh=wanted.mesh,
            **fields,
        )
    answer = _ask_for_lists(request.SerializeToString(), address)
    by_kind = dict(zip(examples, answer.tensors, strict=True))
    lists = transfer_pb2.TransferBatch(tensors=[by_kind[kind] for kind in kinds.values()])
    for tensor, key in zip(lists.tensors, kinds, strict=True):
        tensor.name = key
    return lists

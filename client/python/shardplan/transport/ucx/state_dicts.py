"""Sends a sharded state dict from one group of processes to another, with a different mesh.

The groups need no process group in common: they meet at the daemon, once for each transfer, so
either of them may have been started anew since the last.
"""

import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

from shardplan import daemon
from shardplan.errors import InputError
from shardplan.layout import Layout
from shardplan.transport.groups import local_device
from shardplan.transport.ucx.engine import Engine, dtype_name, plain_memory
from shardplan.transport.ucx.lists import all_reduce_list
from shardplan.transport.ucx.worker import describe, host_numbers, meet
from shardplan.v1 import route_pb2, transfer_pb2


def send_state_dict(
    state_dict: Mapping[str, torch.Tensor],
    mesh: DeviceMesh | None = None,
    *,
    name: str = "weights",
    timeout: float = 600,
    server: str | None = None,
) -> None:
    """Sends the tensors to the group that calls `receive_state_dict` with the same `name`.

    All ranks of `mesh` call it together; without a mesh, this process is the whole group. A value
    is a DTensor on the mesh or on a named slice of it, or a plain tensor that is the same on every
    rank. It returns once every receiver has everything. `timeout` is for the wait for the other
    group, and again for the transfer.
    """
    _exchange(_Side(state_dict, mesh, sends=True), name, timeout, server)


def receive_state_dict(
    state_dict: Mapping[str, torch.Tensor],
    mesh: DeviceMesh | None = None,
    *,
    name: str = "weights",
    timeout: float = 600,
    server: str | None = None,
) -> None:
    """Overwrites the tensors, in place, with those of `send_state_dict`.

    Keys and shapes must be the sender's; layouts and dtypes need not. After an error the tensors
    may hold a mix of old and new values.
    """
    _exchange(_Side(state_dict, mesh, sends=False), name, timeout, server)


@dataclass(frozen=True)
class _Catalogue:
    """What a group holds: by key, the shape, dtype and layout."""

    mesh: list[int]
    tensors: dict[str, tuple[list[int], str, str]]


class _Side:
    """This process's part of one of the two groups."""

    def __init__(
        self, state_dict: Mapping[str, torch.Tensor], mesh: DeviceMesh | None, sends: bool
    ) -> None:
        coordinates = mesh.get_coordinate() if mesh is not None else [0]
        if coordinates is None:
            raise InputError("this process is not in the mesh")
        sizes = list(mesh.shape) if mesh is not None else [1]
        self.sends = sends
        self.rank, self.size = int(np.ravel_multi_index(coordinates, sizes)), int(np.prod(sizes))
        self.locals: dict[str, torch.Tensor] = {}
        self.catalogue = _Catalogue(sizes, {})
        for key, tensor in sorted(state_dict.items()):
            if not isinstance(tensor, torch.Tensor) or tensor.is_meta:
                raise InputError(f"{key!r} is not a tensor with data; leave it out on both sides")
            layout = Layout.from_placements(_placements(key, tensor, mesh), tensor.ndim, sizes)
            if layout.partials and not sends:
                raise InputError(f"{key!r} is Partial; receive it whole or sharded")
            self.catalogue.tensors[key] = list(tensor.shape), dtype_name(tensor.dtype), str(layout)
            local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
            self.locals[key] = local.detach()
        devices = [local.device for local in self.locals.values()] or [torch.device("cpu")]
        self.device = local_device(mesh) if mesh is not None else devices[0]

    def details(self) -> bytes:
        """Rank 0 has the catalogue, behind the digest that every rank has."""
        text = json.dumps(vars(self.catalogue)).encode()
        return hashlib.sha256(text).digest() + (text if self.rank == 0 else b"")


def _placements(key: str, tensor: torch.Tensor, mesh: DeviceMesh | None) -> Sequence[Placement]:
    if not isinstance(tensor, DTensor):
        return []
    own = tensor.device_mesh
    if mesh is not None and torch.equal(own.mesh, mesh.mesh):
        return tensor.placements
    names, axes = own.mesh_dim_names, mesh.mesh_dim_names if mesh is not None else None
    if mesh is None or not names or not axes or not set(names) <= set(axes):
        raise InputError(f"{key!r} is on {own}; pass that mesh, or one that it is a named slice of")
    by_name = dict(zip(names, tensor.placements, strict=True))
    return [by_name.get(axis, Replicate()) for axis in axes]


def _catalogue_of(peers: Sequence[transfer_pb2.Peer], role: str) -> _Catalogue:
    digest_size = hashlib.sha256().digest_size
    for rank, peer in enumerate(peers):
        if peer.details[:digest_size] != peers[0].details[:digest_size]:
            raise InputError(
                f"the {role}'s ranks 0 and {rank} differ in their keys, shapes, dtypes or layouts"
            )
    return _Catalogue(**json.loads(peers[0].details[digest_size:]))


class _Kind(NamedTuple):
    """All that a tensor's list depends on. A model has few kinds."""

    shape: tuple[int, ...]
    dtype: str
    source: str
    target: str


def _kinds(sent: _Catalogue, wanted: _Catalogue) -> dict[str, _Kind]:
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
    sent: _Catalogue,
    wanted: _Catalogue,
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


def _run(engine: Engine, side: _Side, lists: transfer_pb2.TransferBatch) -> None:
    """Tensors travel in the receiver's dtype."""
    tensors = [side.locals[tensor.name] for tensor in lists.tensors]
    shards = [
        plain_memory(tensor.to(side.device, getattr(torch, listed.dtype)))
        for tensor, listed in zip(tensors, lists.tensors, strict=True)
    ]
    engine.run(engine.prepare(lists), shards)
    if side.sends:
        return
    for tensor, shard in zip(tensors, shards, strict=True):
        if shard is not tensor:
            tensor.copy_(shard)
        torch.autograd.graph.increment_version(tensor)


def _await_everyone(engine: Engine, processes: int) -> None:
    """So that no rank reports success unless all have theirs."""
    roll_call = all_reduce_list(range(processes), engine.rank, 1, torch.uint8, "max")
    shards = torch.zeros(2, 1, dtype=torch.uint8, device=engine.device).unbind()
    engine.run(engine.prepare(transfer_pb2.TransferBatch(tensors=[roll_call])), shards)


def _exchange(side: _Side, name: str, timeout: float, server: str | None) -> None:
    if not timeout > 0:
        raise InputError(f"timeout must be more than 0 seconds, not {timeout}")
    address = daemon.find_address(server)
    groups = f"senders of {name}", f"receivers of {name}"
    group, partner = groups if side.sends else reversed(groups)
    engine, done = Engine(side.device, timeout), False
    try:
        place = transfer_pb2.Membership(rank=side.rank, size=side.size, partner=partner)
        own = describe(engine, side.details())
        met = meet(
            address, transfer_pb2.Registration(group=group, peer=own, membership=place), timeout
        )
        senders, receivers = (
            (met.members, met.partners) if side.sends else (met.partners, met.members)
        )
        sent, wanted = _catalogue_of(senders, "sender"), _catalogue_of(receivers, "receiver")
        kinds = _kinds(sent, wanted)
        peers = [*senders, *receivers]
        rank = side.rank if side.sends else len(senders) + side.rank
        engine.connect(rank, [peer.address for peer in peers])
        _run(engine, side, _lists(sent, wanted, kinds, rank, host_numbers(peers), address))
        _await_everyone(engine, len(peers))
        done = True
    finally:
        engine.close(give_up=not done)

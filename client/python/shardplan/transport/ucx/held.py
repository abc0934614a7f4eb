"""The tensors that a group of ranks brings to a job."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

from shardplan.errors import InputError
from shardplan.layout import Layout
from shardplan.transport.groups import local_device
from shardplan.transport.ucx.engine import Batch, Engine, dtype_name, plain_memory
from shardplan.v1 import transfer_pb2

_DIGEST_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class Catalogue:
    """What a group holds: by key, the shape, dtype and layout."""

    mesh: list[int]
    tensors: dict[str, tuple[list[int], str, str]]

    def packed(self) -> bytes:
        return json.dumps(vars(self)).encode()


class Held:
    """This process's part of them. With `is_target`, the job overwrites them."""

    def __init__(
        self, tensors: Mapping[str, torch.Tensor], mesh: DeviceMesh | None, is_target: bool
    ) -> None:
        coordinates = mesh.get_coordinate() if mesh is not None else [0]
        if coordinates is None:
            raise InputError("this process is not in the mesh")
        sizes = list(mesh.shape) if mesh is not None else [1]
        self.is_target = is_target
        self.rank, self.size = int(np.ravel_multi_index(coordinates, sizes)), math.prod(sizes)
        self.locals: dict[str, torch.Tensor] = {}
        self.catalogue = Catalogue(sizes, {})
        layouts: dict[object, str] = {}
        for key, tensor in sorted(tensors.items()):
            if not isinstance(tensor, torch.Tensor) or tensor.is_meta:
                raise InputError(f"{key!r} is not a tensor with data; leave it out")
            local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
            if local.layout != torch.strided or local.is_quantized:
                raise InputError(f"{key!r} is sparse or quantised; convert it to a dense tensor")
            kind = tensor._spec if isinstance(tensor, DTensor) else tensor.ndim
            if kind not in layouts:
                layout = Layout.from_placements(_placements(key, tensor, mesh), tensor.ndim, sizes)
                if layout.partials and is_target:
                    raise InputError(f"{key!r} is Partial; it can be filled only whole or sharded")
                layouts[kind] = str(layout)
            self.catalogue.tensors[key] = (
                list(tensor.shape),
                dtype_name(tensor.dtype),
                layouts[kind],
            )
            self.locals[key] = local.detach()
        devices = [local.device for local in self.locals.values()] or [torch.device("cpu")]
        self.device = local_device(mesh) if mesh is not None else devices[0]

    def run(self, engine: Engine, batch: Batch) -> None:
        """Tensors of another dtype than the list's, or on another device, go through a copy."""
        tensors = [self.locals[name] for name, _, _ in batch.shards]
        shards = [
            plain_memory(tensor.to(engine.device, getattr(torch, dtype)))
            for tensor, dtype in zip(tensors, batch.dtypes, strict=True)
        ]
        engine.run(batch, shards)
        for tensor, shard in zip(tensors, shards, strict=True) if self.is_target else ():
            if shard is not tensor:
                tensor.copy_(shard)
            torch.autograd.graph.increment_version(tensor)


def _placements(key: str, tensor: torch.Tensor, mesh: DeviceMesh | None) -> Sequence[Placement]:
    if not isinstance(tensor, DTensor):
        return []
    own, spec = tensor.device_mesh, tensor._spec
    order = getattr(spec, "shard_order", None)
    if order and order != spec.compute_default_shard_order(spec.placements):
        raise InputError(f"{key!r} has a shard order of its own, which its placements hide")
    if mesh is not None and torch.equal(own.mesh, mesh.mesh):
        return tensor.placements
    if mesh is None or not _is_named_slice(own, mesh):
        raise InputError(f"{key!r} is on {own}; pass that mesh, or one that it is a named slice of")
    by_name = dict(zip(own.mesh_dim_names or (), tensor.placements, strict=True))
    return [by_name.get(axis, Replicate()) for axis in mesh.mesh_dim_names or ()]


def _is_named_slice(part: DeviceMesh, mesh: DeviceMesh) -> bool:
    """Another mesh may have the same names for other ranks."""
    names, axes = part.mesh_dim_names, mesh.mesh_dim_names
    if not names or not axes or [axis for axis in axes if axis in names] != list(names):
        return False
    places = zip(axes, mesh.get_coordinate() or (), strict=True)
    ranks = mesh.mesh[tuple(slice(None) if axis in names else at for axis, at in places)]
    return ranks.tolist() == part.mesh.tolist()


def details_of(agreed: bytes, told: bytes) -> bytes:
    """For a Peer: the digest of what all of a group must agree on, and what this rank tells."""
    return hashlib.sha256(agreed).digest() + told


def told_by_first(group: Sequence[transfer_pb2.Peer], whose: str, what: str) -> bytes:
    """Checks that they agree."""
    agreed = group[0].details[:_DIGEST_BYTES]
    for rank, peer in enumerate(group):
        if not peer.details.startswith(agreed):
            raise InputError(f"{whose} ranks 0 and {rank} differ in their {what}")
    return group[0].details[_DIGEST_BYTES:]

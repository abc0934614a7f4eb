"""`shardplan.redistribute`."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec

from shardplan import daemon
from shardplan.errors import InputError
from shardplan.layout import Layout
from shardplan.transport.ucx.buffers import new_like
from shardplan.transport.ucx.engine import Batch, Engine, dtype_name, plain_memory
from shardplan.transport.ucx.worker import worker_of
from shardplan.v1 import route_pb2, transfer_pb2


class _Prepared(NamedTuple):
    engine: Engine
    batch: Batch
    spec: DTensorSpec
    local_shape: torch.Size
    local_bytes: int
    # What no transfer writes of a partial sum must be zero.
    needs_zeros: bool


@torch._disable_dynamo
def redistribute(tensor: DTensor, placements: Sequence[Placement]) -> DTensor:
    """As `tensor.redistribute(placements=placements)`, over UCX. Differentiable.

    All ranks of the tensor's mesh call it together. The first call for a shape, dtype and pair of
    placements asks the daemon for the transfers.
    """
    if not isinstance(tensor, DTensor):
        raise InputError(f"redistribute takes a DTensor, not a {type(tensor).__name__}")
    if tensor.requires_grad and torch.is_grad_enabled():
        return _Redistribute.apply(tensor, tuple(placements))  # type: ignore[no-any-return]
    return _move(tensor, tuple(placements))


class _Redistribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DTensor, placements: tuple[Placement, ...]) -> DTensor:
        # Every term of a sum has the sum's gradient.
        ctx.placements = [Replicate() if p.is_partial() else p for p in tensor.placements]
        return _move(tensor, placements)

    @staticmethod
    def backward(ctx: Any, *gradients: DTensor) -> tuple[DTensor, None]:
        return redistribute(gradients[0], ctx.placements), None


def _move(tensor: DTensor, placements: tuple[Placement, ...]) -> DTensor:
    engine, batch, spec, shape, size, needs_zeros = _prepare(
        tensor._spec, placements, dist.group.WORLD
    )
    source = plain_memory(tensor._local_tensor)
    target = source.new_zeros(shape) if needs_zeros else new_like(source, shape, size)
    engine.run(batch, (source, target))
    # __init__ does nothing, but is wrapped in decorators that take as long as a small transfer.
    return DTensor.__new__(DTensor, target, spec, requires_grad=False)


def _checked(placements: tuple[Placement, ...], spec: DTensorSpec) -> tuple[Placement, ...]:
    """With negative dimensions counted from the end."""
    if len(placements) != spec.mesh.ndim or not all(isinstance(p, Placement) for p in placements):
        raise InputError(
            f"give one placement for each of the mesh's {spec.mesh.ndim} axes, not {placements!r}"
        )
    order = getattr(spec, "shard_order", None)
    if order and order != spec.compute_default_shard_order(spec.placements):
        raise InputError("the DTensor has a shard order of its own, which its placements hide")
    for placement in placements:
        if hasattr(placement, "dim") and not -spec.ndim <= placement.dim < spec.ndim:
            raise InputError(f"{placement!r} does not fit a tensor of {spec.ndim} dimensions")
    return tuple(Shard(p.dim % spec.ndim) if type(p) is Shard else p for p in placements)


@functools.lru_cache(maxsize=1024)
def _prepare(spec: DTensorSpec, placements: tuple[Placement, ...], _world: object) -> _Prepared:
    assert spec.tensor_meta is not None
    placements, mesh = _checked(placements, spec), tuple(spec.mesh.shape)
    source = Layout.from_placements(spec.placements, spec.ndim, mesh)
    target = Layout.from_placements(placements, spec.ndim, mesh)
    worker = worker_of(spec.mesh)
    layouts: dict[str, Any] = {"from": str(source), "to": str(target)}
    change = route_pb2.LayoutChange(
        name="the DTensor",
        shape=spec.shape,
        dtype=dtype_name(spec.tensor_meta.dtype),
        mesh=mesh,
        from_ranks=worker.processes(spec.mesh),
        **layouts,
    )
    request = route_pb2.TransfersRequest(
        changes=[change], rank=worker.engine.rank, hosts=worker.hosts
    )
    batch = worker.engine.prepare(
        daemon.call("Router/ListTransfers", request, transfer_pb2.TransferBatch)
    )
    _, shape, size = batch.shards[1]
    meta = spec.tensor_meta._replace(stride=torch.empty(spec.shape, device="meta").stride())
    result = DTensorSpec(spec.mesh, placements, meta)
    return _Prepared(worker.engine, batch, result, torch.Size(shape), size, bool(target.partials))

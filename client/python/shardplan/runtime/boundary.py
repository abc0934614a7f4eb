"""Between the caller's tensors and a program's local ones."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardplan.errors import InputError, ShardplanError
from shardplan.layout import Layout, Shape
from shardplan.lending import local_of
from shardplan.runtime.route import Mover, Route
from shardplan.transport.move import direct_moves


def as_dtensor(local: torch.Tensor, layout: Layout, shape: Shape, mesh: DeviceMesh) -> DTensor:
    return DTensor.from_local(
        local.contiguous(),
        mesh,
        layout.to_placements(mesh.shape),
        run_check=False,
        shape=torch.Size(shape),
        stride=torch._prims_common.make_contiguous_strides_for(shape),
    )


def like_stored(stored: torch.Tensor, local: torch.Tensor) -> torch.Tensor:
    """A gradient for a parameter, from this rank's part of it."""
    local = local if local.dtype == stored.dtype else local.to(stored.dtype)
    if not isinstance(stored, DTensor):
        return local
    # DTensor.from_local would cost more than many a small model's whole backward, and __init__,
    # which does nothing, as much as __new__.
    return DTensor.__new__(DTensor, local, stored._spec, requires_grad=False)


def layout_of(tensor: torch.Tensor, mesh: DeviceMesh) -> Layout:
    """A plain tensor is whole on every rank."""
    if not isinstance(tensor, DTensor):
        return Layout.whole(tensor.dim())
    theirs = tensor.device_mesh
    if theirs is not mesh and theirs != mesh and not torch.equal(theirs.mesh, mesh.mesh):
        raise InputError(f"a DTensor is on {theirs}, but the model is on {mesh}")
    return Layout.from_placements(tensor.placements, tensor.dim(), mesh.shape)


def moved_to(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """The host need not wait for an upload from pageable memory, which the call itself reads. It
    must for pinned memory, which the caller may fill again."""
    if tensor.device == device:
        return tensor
    is_pageable = type(tensor) is torch.Tensor and tensor.is_cpu and not tensor.is_pinned()
    return tensor.to(device, non_blocking=is_pageable)


def take_in(tensor: torch.Tensor, layout: Layout, mesh: DeviceMesh, mover: Mover) -> torch.Tensor:
    """This rank's shard of an argument in `layout`."""
    given, shape = layout_of(tensor, mesh), tuple(map(int, tensor.shape))
    gradient = Layout(given.dims)
    if isinstance(tensor, DTensor):
        placements = gradient.to_placements(mesh.shape) if given.partials else None
        tensor = tensor.to_local(grad_placements=placements)
        # The result of a collective that may still be running.
        tensor = tensor.wait() if hasattr(tensor, "wait") and not tensor.requires_grad else tensor
    route = Route(
        direct_moves(given, layout, shape, mesh.shape),
        direct_moves(layout, gradient, shape, mesh.shape),
    )
    return route.apply(tensor, mover)


def write_back(
    tensor: torch.Tensor, value: torch.Tensor, layout: Layout, mesh: DeviceMesh, mover: Mover
) -> None:
    """Stores what forward wrote into an argument, a buffer or a parameter."""
    with torch.no_grad():
        moves = direct_moves(
            layout, layout_of(tensor, mesh), tuple(map(int, tensor.shape)), mesh.shape
        )
        local_of(tensor).copy_(mover.run(moves, value))


def refuse_second_order() -> None:
    if torch.is_grad_enabled():
        raise ShardplanError(
            "backward with create_graph=True cannot pass through a sharded model. Take the "
            "gradient inside the model's forward, where it runs eagerly"
        )


class Outcome(NamedTuple):
    """A result as the program leaves it."""

    local: torch.Tensor
    layout: Layout
    shape: Shape
    # To be called with its gradient, when backward comes to it.
    arrive: Callable[[torch.Tensor], None]


class HandOut(torch.autograd.Function):
    """A result as a DTensor. Its gradient may come back in any layout, or as a plain tensor."""

    @staticmethod
    def forward(
        ctx: Any, local: torch.Tensor, outcome: Outcome, mesh: DeviceMesh, mover: Mover
    ) -> DTensor:
        ctx.layout, ctx.arrive, ctx.mesh, ctx.mover = outcome.layout, outcome.arrive, mesh, mover
        return as_dtensor(local.detach(), outcome.layout, outcome.shape, mesh)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_second_order()
        local = take_in(grad, ctx.layout, ctx.mesh, ctx.mover)
        ctx.arrive(local)
        return local, None, None, None

"""Between the caller's tensors and a program's local ones."""

from typing import Any

import torch
from torch.autograd.function import once_differentiable
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardplan.errors import InputError
from shardplan.layout import Layout, Shape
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


def layout_of(tensor: torch.Tensor, mesh: DeviceMesh) -> Layout:
    """A plain tensor is whole on every rank."""
    if not isinstance(tensor, DTensor):
        return Layout.whole(tensor.dim())
    theirs = tensor.device_mesh
    if theirs is not mesh and theirs != mesh and not torch.equal(theirs.mesh, mesh.mesh):
        raise InputError(f"a DTensor is on {theirs}, but the model is on {mesh}")
    return Layout.from_placements(tensor.placements, tensor.dim(), mesh.shape)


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
        local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        local.copy_(mover.run(moves, value))


class HandOut(torch.autograd.Function):
    """A result as a DTensor. Its gradient may come back in any layout, or as a plain tensor."""

    @staticmethod
    def forward(
        ctx: Any,
        local: torch.Tensor,
        layout: Layout,
        shape: Shape,
        mesh: DeviceMesh,
        mover: Mover,
        claimed_storages: set[int],
    ) -> DTensor:
        ctx.layout, ctx.mesh, ctx.mover, ctx.claimed = layout, mesh, mover, claimed_storages
        return as_dtensor(local.detach(), layout, shape, mesh)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        local = take_in(grad, ctx.layout, ctx.mesh, ctx.mover)
        ctx.claimed.add(local.untyped_storage()._cdata)
        return local, None, None, None, None, None

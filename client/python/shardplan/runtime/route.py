"""A redistribution as a differentiable function."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.autograd.function import once_differentiable

from shardplan.transport.move import Move


class Mover(Protocol):
    def run(self, moves: tuple[Move, ...], local: torch.Tensor) -> torch.Tensor: ...


@dataclass(frozen=True)
class Route:
    """The way there for a tensor, and the way back for its gradient, which is not the reverse."""

    forward: tuple[Move, ...]
    backward: tuple[Move, ...]
    # Of a parameter under mixed precision: what the tensor and its gradient travel as.
    dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None

    @functools.cached_property
    def changes_values(self) -> bool:
        return bool(self.forward) or self.dtype is not None

    def outbound(self, local: torch.Tensor) -> torch.Tensor:
        return local if self.dtype is None else local.to(self.dtype)

    def inbound(self, grad: torch.Tensor) -> torch.Tensor:
        return grad if self.reduce_dtype is None else grad.to(self.reduce_dtype)

    def apply(self, local: torch.Tensor, mover: Mover) -> torch.Tensor:
        if not self.changes_values and not self.backward:
            return local
        if not (local.requires_grad and torch.is_grad_enabled()):
            return mover.run(self.forward, self.outbound(local))
        result: torch.Tensor = _Redistribute.apply(local, self, mover)
        return result


class _Redistribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: torch.Tensor, route: Route, mover: Mover) -> torch.Tensor:
        ctx.route, ctx.mover = route, mover
        ctx.set_materialize_grads(False)
        return mover.run(route.forward, route.outbound(local))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, None, None]:
        if grad is not None:
            grad = ctx.mover.run(ctx.route.backward, ctx.route.inbound(grad))
        return grad, None, None

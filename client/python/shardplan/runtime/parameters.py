"""A parameter's way to its ops, and its gradient's way back, beside the compute.

The plan's program says which edges from parameters share a bucket, and when each travels.
A bucket of gradients has two autograd nodes: `_StartReduction`, made before its first use, and
`_FinishReduction`, made earlier. Autograd runs the newest node first, so the backward of the ops in
between runs while the bucket's gradients are on their way.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd.function import once_differentiable

from shardplan.copying import storage_of
from shardplan.errors import ShardplanError
from shardplan.layout import Shape
from shardplan.lending import local_of
from shardplan.runtime.boundary import like_stored
from shardplan.runtime.held_copies import HeldCopies
from shardplan.runtime.route import Route
from shardplan.transport import Transfer, Transport
from shardplan.transport.copies import cast_all

if TYPE_CHECKING:
    from shardplan.runtime.held import HeldGradients


@dataclass(frozen=True, eq=False)
class ParameterEdge:
    """One form in which ops read a parameter."""

    # Index into Plan.tensors, and the slot that holds this form.
    tensor: int
    slot: int
    route: Route
    shape: Shape
    local_shape: Shape
    dtype: torch.dtype
    requires_grad: bool
    gather_again: bool
    # No other edge leads from this parameter.
    is_only: bool
    # It stays gathered, and its gradient unreduced, for as long as `no_sync` lasts.
    held: bool


Bucket = tuple[ParameterEdge, ...]


class ParameterFlow:
    """The parameters' traffic during one forward pass and its backward."""

    def __init__(
        self,
        transport: Transport,
        parameters: Mapping[int, torch.Tensor],
        held: HeldGradients | None,
    ) -> None:
        self._transport = transport
        self._parameters = parameters
        self._held = held
        self._copies = HeldCopies() if held is None else held.copies_for_forward()
        self._gathering: tuple[Bucket, Transfer] | None = None
        self._gathered: dict[ParameterEdge, torch.Tensor] = {}
        self._tokens: dict[Bucket, torch.Tensor] = {}
        # In autograd's graph: values, and stand-ins for those that were not gathered in time.
        self._attached: dict[ParameterEdge, torch.Tensor] = {}
        self._handles: dict[ParameterEdge, torch.Tensor] = {}
        self._reductions: dict[Bucket, tuple[list[ParameterEdge], Transfer]] = {}
        # Autograd may hand one tensor to several leaves, but each .grad must be its own.
        self.claimed_storages: set[int] = set()
        # By id, the parameters that this backward gives no gradient.
        self.unreached: set[int] = set()

    def stored(self, edge: ParameterEdge) -> torch.Tensor:
        return local_of(self._parameters[edge.tensor]).detach()

    def start_gather(self, bucket: Bucket) -> Transfer:
        sources, routes = [], []
        for edge in bucket:
            copy = (
                self._copies.find(self._parameters[edge.tensor], edge.route) if edge.held else None
            )
            sources.append(self.stored(edge) if copy is None else copy)
            routes.append(edge.route.forward if copy is None else ())
        return Transfer(self._transport, routes, sources, [edge.route.dtype for edge in bucket])

    def prefetch(self, bucket: Bucket) -> None:
        self._gathering = bucket, self.start_gather(bucket)

    def finish_gather(self) -> None:
        if self._gathering is not None:
            (bucket, transfer), self._gathering = self._gathering, None
            self._gathered.update(zip(bucket, transfer.finish(), strict=True))
            self._copies.keep(
                [(self._parameters[e.tensor], e.route, self._gathered[e]) for e in bucket if e.held]
            )

    def fetch(self, edge: ParameterEdge) -> torch.Tensor:
        handle = self._handles.pop(edge, None)
        if (ready := self._attached.pop(edge, None)) is not None:
            return ready
        lacks_gradient = handle is None and edge.requires_grad and torch.is_grad_enabled()
        if lacks_gradient or (edge.route.changes_values and edge not in self._gathered):
            raise ShardplanError(
                "the plan's program leaves a parameter out. Check it with `shardplan verify`"
            )
        if not edge.route.changes_values:
            return self.stored(edge)
        gathered = [self._gathered.pop(edge)]
        return gathered[0] if handle is None else _Attach.apply(handle, gathered)

    def expect(self, bucket: Bucket) -> None:
        """Marks the point of backward by which the bucket's gradients must have arrived."""
        if torch.is_grad_enabled():
            parameters = [self._parameters[edge.tensor] for edge in bucket]
            self._tokens[bucket] = _FinishReduction.apply(self, bucket, *parameters)

    def open(self, bucket: Bucket) -> None:
        """Marks the point of backward at which the bucket's gradients are all computed."""
        if torch.is_grad_enabled():
            late = {e for e in bucket if e.route.changes_values and e not in self._gathered}
            handles = _StartReduction.apply(self, bucket, self._tokens.pop(bucket))
            for edge, handle in zip(bucket, handles, strict=True):
                (self._handles if edge in late else self._attached)[edge] = handle

    def collector(self, edge: ParameterEdge, like: torch.Tensor) -> torch.Tensor:
        """What gets the edge's gradient: its value, or a stand-in until that is gathered."""
        if not edge.route.changes_values:
            return self.stored(edge)
        if (gathered := self._gathered.pop(edge, None)) is not None:
            return gathered.detach()
        shape = edge.local_shape
        return like.new_empty_strided(shape, [0] * len(shape), dtype=edge.dtype)

    def start_reduction(self, bucket: Bucket, grads: Sequence[torch.Tensor | None]) -> None:
        # Their buffers go before this bucket's come.
        for _, earlier in self._reductions.values():
            earlier.advance()
        edges, sources = [], []
        for edge, grad in zip(bucket, grads, strict=True):
            if (ready := self._accumulate(edge, grad)) is not None:
                edges.append(edge)
                sources.append(ready)
        routes = [e.route.backward for e in edges]
        # A held sum may be wider than it travels.
        dtypes = [e.route.reduce_dtype or (e.dtype if e.route.backward else None) for e in edges]
        self._reductions[bucket] = edges, Transfer(self._transport, routes, sources, dtypes)

    def finish_reduction(self, bucket: Bucket) -> list[torch.Tensor | None]:
        edges, transfer = self._reductions.pop(bucket)
        stored = [local_of(self._parameters[edge.tensor]).dtype for edge in edges]
        reduced = dict(zip(edges, cast_all(transfer.finish(), stored), strict=True))
        return [
            self._as_gradient(edge, reduced[edge]) if edge in reduced else None for edge in bucket
        ]

    def _accumulate(self, edge: ParameterEdge, grad: torch.Tensor | None) -> torch.Tensor | None:
        """What is to be reduced now."""
        if id(self._parameters[edge.tensor]) in self.unreached:
            grad = None
        if grad is not None and grad.is_sparse:
            grad = grad.to_dense()
        if self._held is None:
            return grad
        return self._held.pass_on(self._parameters[edge.tensor], edge, grad, self._own)

    def _own(self, grad: torch.Tensor) -> torch.Tensor:
        storage = storage_of(grad)
        if storage in self.claimed_storages or not grad.is_contiguous():
            return grad.clone(memory_format=torch.contiguous_format)
        self.claimed_storages.add(storage)
        return grad

    def _as_gradient(self, edge: ParameterEdge, local: torch.Tensor) -> torch.Tensor:
        parameter = self._parameters[edge.tensor]
        if all(move.is_local for move in edge.route.backward):
            local = self._own(local)
        return like_stored(parameter, local)


class _FinishReduction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flow: ParameterFlow, bucket: Bucket, *parameters: torch.Tensor) -> Any:
        ctx.flow, ctx.bucket = flow, bucket
        return torch.empty(0, device=parameters[0].device)

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *ctx.flow.finish_reduction(ctx.bucket)


class _StartReduction(torch.autograd.Function):
    """Collects the gradients of a bucket's edges."""

    @staticmethod
    def forward(ctx: Any, flow: ParameterFlow, bucket: Bucket, token: torch.Tensor) -> Any:
        ctx.flow, ctx.bucket, ctx.device = flow, bucket, token.device
        ctx.set_materialize_grads(False)
        return tuple([flow.collector(edge, token) for edge in bucket])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[None, None, torch.Tensor]:
        ctx.flow.start_reduction(ctx.bucket, grads)
        return None, None, torch.empty(0, device=ctx.device)


class _Attach(torch.autograd.Function):
    """Sends the gradient of a gathered copy to its stand-in."""

    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, gathered: list[torch.Tensor]) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return gathered[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        return grad, None

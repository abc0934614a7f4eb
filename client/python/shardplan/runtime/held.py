"""Gradients that `no_sync` leaves unreduced.

They lie in `.grad`, as DTensors that are partial sums. So `zero_grad` drops them, and whatever else
reads them gets the right numbers.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.distributed.tensor import DTensor

from shardplan.layout import Layout
from shardplan.lending import local_of
from shardplan.runtime.boundary import as_dtensor, layout_of, like_stored
from shardplan.runtime.held_copies import HeldCopies
from shardplan.runtime.parameters import ParameterEdge
from shardplan.transport import Transport
from shardplan.transport.move import direct_moves

_SIZE = operator.attrgetter("itemsize")
# Elements that are compared at once, which bounds the temporaries.
_PIECE = 1 << 24


@dataclass
class _Held:
    parameter: DTensor
    layout: Layout
    # In the dtype of reduction, if that is wider than `.grad`.
    total: torch.Tensor

    def local(self) -> torch.Tensor | None:
        """None if the caller has since dropped or replaced it."""
        grad = self.parameter.grad
        if not isinstance(grad, DTensor) or not any(p.is_partial() for p in grad.placements):
            return None
        shown = grad._local_tensor
        if shown.dtype == self.total.dtype:
            return shown
        # The caller's writes count. Those by `.data` or a foreach op leave the version as it was.
        pieces = self.total.view(-1).split(_PIECE), shown.reshape(-1).split(_PIECE)
        for wide, narrow in zip(*pieces, strict=True):
            torch.where(wide.to(narrow.dtype) == narrow, wide, narrow, out=wide)
        return self.total


class HeldGradients:
    def __init__(self, transport: Transport) -> None:
        self.holding = False
        self._transport = transport
        self._held: dict[int, _Held] = {}
        self._flushing_in = -1
        self._copies = HeldCopies()

    def copies_for_forward(self) -> HeldCopies:
        """A forward pass outside `no_sync` is the last to use them."""
        copies = self._copies
        copies.drop_if_stale()
        copies.outlive_forward = self.holding
        self._copies = copies if self.holding else HeldCopies()
        return copies

    def begin_backward(self) -> None:
        """Outside `no_sync`, what this pass does not take along is reduced at its end."""
        task = torch._C._current_graph_task_id()
        if not self.holding:
            # FSDP2's users turn the sync on between the last forward and its backward.
            self._copies = HeldCopies()
        if self._held and not self.holding and task != self._flushing_in:
            self._flushing_in = task
            torch.autograd.Variable._execution_engine.queue_callback(self.flush)

    def pass_on(
        self,
        parameter: torch.Tensor,
        edge: ParameterEdge,
        grad: torch.Tensor | None,
        own: Callable[[torch.Tensor], torch.Tensor],
    ) -> torch.Tensor | None:
        """What is to be reduced now."""
        if grad is None or not (self.holding or id(parameter) in self._held):
            return grad
        layout = self._holdable_layout(parameter, edge)
        held = self._held.pop(id(parameter), None)
        if held is not None and held.layout != layout:
            self._reduce(held)
        elif held is not None and (earlier := held.local()) is not None:
            grad, parameter.grad = earlier.add_(grad), None
            own = _as_it_is
        if not self.holding or layout is None:
            return grad
        assert isinstance(parameter, DTensor)
        # Many small terms vanish from a sum in 16 bits.
        wider = max(edge.route.reduce_dtype or edge.dtype, parameter.dtype, key=_SIZE)
        self._hold(parameter, layout, own(grad.to(wider)))
        return None

    def flush(self) -> None:
        while self._held:
            self._reduce(self._held.pop(next(iter(self._held))))

    def _holdable_layout(self, parameter: torch.Tensor, edge: ParameterEdge) -> Layout | None:
        """Only where writing to `.grad` is all that autograd would do with the gradient."""
        route = edge.route
        if (route.forward and not edge.held) or not route.backward or not edge.is_only:
            return None
        has_hooks = parameter._backward_hooks or parameter._post_accumulate_grad_hooks
        if has_hooks or not isinstance(parameter, DTensor):
            return None
        layout = route.backward[0].source
        is_plain = all(split.is_plain for splits in layout.dims for split in splits)
        is_summed = layout.partials and is_plain
        # False under autograd.grad, and under backward(inputs=).
        return layout if is_summed and torch.autograd._is_checkpoint_valid() else None

    def _hold(self, parameter: DTensor, layout: Layout, total: torch.Tensor) -> None:
        position, reduced = self._transport.position, parameter.grad
        if reduced is not None:
            mesh, shape = self._transport.mesh, tuple(parameter.shape)
            moves = direct_moves(layout_of(reduced, mesh), Layout(layout.dims), shape, mesh.shape)
            earlier = self._transport.run(moves, local_of(reduced))
            if not any(position.coordinates[axis] for axis in layout.partial_axes):
                total.add_(earlier)
        local = total.to(parameter.dtype)
        parameter.grad = as_dtensor(local, layout, tuple(parameter.shape), self._transport.mesh)
        self._held[id(parameter)] = _Held(parameter, layout, total)

    @torch.no_grad()
    def _reduce(self, held: _Held) -> None:
        if (local := held.local()) is not None:
            parameter, mesh = held.parameter, self._transport.mesh
            stored, shape = layout_of(parameter, mesh), tuple(parameter.shape)
            moves = direct_moves(held.layout, stored, shape, mesh.shape)
            parameter.grad = like_stored(parameter, self._transport.run(moves, local))


def _as_it_is(tensor: torch.Tensor) -> torch.Tensor:
    return tensor

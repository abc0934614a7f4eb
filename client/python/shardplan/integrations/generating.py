"""generate, for a sharded model. Each token has other shapes and a cache, so no plan is made: the
model's own code runs on each rank, with its parameters gathered."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.tensor import DTensor

from shardplan.calls import LocalCaller
from shardplan.capture.whole import WholeModel, units_of
from shardplan.cards import free_bytes
from shardplan.lending import lending, local_of
from shardplan.randomness import first_ranks_numbers
from shardplan.runtime.boundary import layout_of
from shardplan.runtime.eager import EagerRunner
from shardplan.transport.groups import gather_objects, local_device
from shardplan.variants import whole_of

if TYPE_CHECKING:
    from shardplan.parallel import ParallelModule


@torch.no_grad()
@lending(None)
def generate(model: ParallelModule, *args: Any, **kwargs: Any) -> Any:
    """With whole batches, every rank samples what the mesh's first would."""
    mesh, inner = model._transport.mesh, model._model
    model._unset.require_loaded(inner)
    runner = _Generation(model)
    given = list(map(runner.plain, args)), {k: runner.plain(value) for k, value in kwargs.items()}
    is_local = isinstance(model._caller, LocalCaller)
    with contextlib.nullcontext() if is_local else first_ranks_numbers(mesh, ()):
        result, _ = runner.forward(given, inner.generate)
    # A rank that is done serves the others.
    runner.meet()
    return result


class _Generation(EagerRunner):
    """Gathers all parameters once if that leaves half of the free memory for the cache, and
    otherwise each block for each token."""

    def __init__(self, model: ParallelModule) -> None:
        transport, subject = model._transport, model._caller.variants.planner.subject
        subject.survey()
        whole = WholeModel("it generates", units_of(subject))
        super().__init__(model.plan.message, transport, subject, whole, is_local=True)
        buffers = (held.tensor for held in subject.state.values() if not held.is_parameter)
        split = (buffer for buffer in buffers if layout_of(buffer, transport.mesh).split_axes)
        self._whole_buffers = {id(buffer): self.plain(buffer) for buffer in split}
        stored = (tensor for unit in self._units for tensor in unit)
        needed = sum(t.nbytes for t in stored if local_of(t).shape != t.shape)
        fits = all(gather_objects(transport.mesh, 2 * needed <= free_bytes(transport.mesh)))
        self._kept = list(map(self._gather, range(len(self._units)))) if fits else None

    def plain(self, value: Any) -> Any:
        if isinstance(value, DTensor):
            return whole_of(value, self._transport)
        is_tensor = isinstance(value, torch.Tensor)
        return value.to(local_device(self._transport.mesh)) if is_tensor else value

    def lend(self, stored: torch.Tensor) -> torch.Tensor:
        known = self._whole_buffers.get(id(stored))
        return super().lend(stored) if known is None else known

    def gather(self, unit: int) -> list[torch.Tensor]:
        return super().gather(unit) if self._kept is None else self._kept[unit]

    def _release(self, keep: int) -> None:
        """Generating writes no parameter, so nothing is stored back."""
        self._lent.clear()
        super()._release(keep)

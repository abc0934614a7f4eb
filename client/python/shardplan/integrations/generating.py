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
from shardplan.integrations.all_ranks import job_transport, require_all_ranks
from shardplan.integrations.whole_state import whole_tensor
from shardplan.lending import lending, values_of
from shardplan.randomness import first_ranks_numbers
from shardplan.runtime.eager import EagerRunner
from shardplan.runtime.requests import Requests
from shardplan.transport.groups import gather_objects, local_device
from shardplan.variants import whole_of

if TYPE_CHECKING:
    from shardplan.parallel import ParallelModule


@torch.no_grad()
@lending(None)
def generate(model: ParallelModule, *args: Any, **kwargs: Any) -> Any:
    """With whole batches, every rank samples what the mesh's first would."""
    transport, inner = job_transport(model), model._model
    require_all_ranks(transport.mesh, "generate")
    model._unset.require_loaded(inner)

    def plain(value: Any) -> Any:
        if isinstance(value, DTensor):
            return whole_of(value, transport)
        return value.to(local_device(transport.mesh)) if isinstance(value, torch.Tensor) else value

    runner = _Generation(model)
    given = list(map(plain, args)), {name: plain(value) for name, value in kwargs.items()}
    is_local = isinstance(model._caller, LocalCaller)
    with contextlib.nullcontext() if is_local else first_ranks_numbers(transport.mesh, ()):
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
        self._stage, everyone = model._caller.variants.stage, job_transport(model)
        self._requests = Requests(everyone, 1)
        self._whole_buffers = {
            key: whole_tensor(held.tensor, self._stage)
            for key, held in subject.state.items()
            if not held.is_parameter
        }
        stored = (tensor for unit in self._units for tensor in unit)
        needed = sum(t.nbytes for t in stored if values_of(t) is None)
        fits = all(gather_objects(everyone.mesh, 2 * needed <= free_bytes(everyone.mesh)))
        self._kept = list(map(self._gather, range(len(self._units)))) if fits else None

    def lend(self, stored: torch.Tensor) -> torch.Tensor:
        known = self._whole_buffers.get(id(stored))
        return super().lend(stored) if known is None else known

    def gather(self, unit: int) -> list[torch.Tensor]:
        return super().gather(unit) if self._kept is None else self._kept[unit]

    def _gather(self, unit: int) -> list[torch.Tensor]:
        if self._stage is None:
            return super()._gather(unit)
        dtype_of = self._subject.dtype_of
        return [whole_tensor(t, self._stage).to(dtype_of(t)) for t in self._units[unit]]

    def _release(self, keep: int) -> None:
        """Generating writes no parameter, so nothing is stored back."""
        self._lent.clear()
        super()._release(keep)

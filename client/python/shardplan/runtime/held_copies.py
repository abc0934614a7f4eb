"""Gathered parameters that one microbatch leaves for the next."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from shardplan.lending import local_of
from shardplan.runtime.route import Route
from shardplan.runtime.versions import version_of

_SAMPLED_ELEMENTS = 16


class _Batch(NamedTuple):
    """Parameters as they were when they were gathered."""

    parameters: list[torch.Tensor]
    versions: list[tuple[int, int]]
    fingerprint: torch.Tensor


class HeldCopies:
    def __init__(self) -> None:
        self.outlive_forward = False
        self._copies: dict[int, tuple[Route, torch.Tensor]] = {}
        self._batches: list[_Batch] = []

    def find(self, parameter: torch.Tensor, route: Route) -> torch.Tensor | None:
        made_by, copy = self._copies.get(id(parameter), (None, None))
        if made_by != route or not self.outlive_forward:
            self._copies.pop(id(parameter), None)
        return copy if made_by == route else None

    def keep(self, gathered: Sequence[tuple[torch.Tensor, Route, torch.Tensor]]) -> None:
        """Takes parameters, each with the route to its copy, and that copy."""
        new = [each for each in gathered if id(each[0]) not in self._copies]
        if new and self.outlive_forward:
            self._copies.update({id(parameter): (route, copy) for parameter, route, copy in new})
            parameters = [parameter for parameter, _, _ in new]
            self._batches.append(
                _Batch(parameters, _versions(parameters), _fingerprint(parameters))
            )
            _keepers().add(self)

    def drop_if_stepped(self, optimizer: Optimizer) -> None:
        stepped = (p for group in optimizer.param_groups for p in group["params"])
        if any(id(parameter) in self._copies for parameter in stepped):
            self._copies, self._batches = {}, []

    def drop_if_stale(self) -> None:
        batches, self._batches = self._batches, []
        copies, self._copies = self._copies, {}
        if not batches or any(_versions(batch.parameters) != batch.versions for batch in batches):
            return
        # A write through `.data` counts no version. To know of one, the host would have to wait.
        now = torch.cat([_fingerprint(batch.parameters) for batch in batches])
        torch._assert_async(
            now.isclose(
                torch.cat([batch.fingerprint for batch in batches]), 0, 0, equal_nan=True
            ).all(),
            "shardplan: a parameter was written through .data or by a foreach op between the "
            "microbatches of a step, while a copy of it was held. Write it by a plain op under "
            'no_grad, or set hold_parameters="never"',
        )
        self._batches, self._copies = batches, copies


@functools.cache
def _keepers() -> weakref.WeakSet[HeldCopies]:
    """They are told of optimizers' steps, since foreach and fused ones count no version."""
    keepers: weakref.WeakSet[HeldCopies] = weakref.WeakSet()

    @torch.compiler.disable
    def tell(optimizer: Optimizer, *_: Any) -> None:
        for copies in list(keepers):
            copies.drop_if_stepped(optimizer)

    register_optimizer_step_post_hook(tell)
    return keepers


def _versions(parameters: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    return [(version_of(parameter), version_of(local_of(parameter))) for parameter in parameters]


def _fingerprint(parameters: Sequence[torch.Tensor]) -> torch.Tensor:
    """Each shard's norm, and a few of its elements, which show a change of sign or of order."""
    shards = [local_of(parameter).detach() for parameter in parameters]
    dtype = torch.float32 if all(shard.dtype.itemsize < 4 for shard in shards) else None
    samples = [shard.flatten()[:: shard.numel() // _SAMPLED_ELEMENTS + 1] for shard in shards]
    return torch.cat([torch.stack(torch._foreach_norm(shards, 2, dtype)), torch.cat(samples)])

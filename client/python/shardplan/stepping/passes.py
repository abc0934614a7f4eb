"""Runs microbatches, by a pipeline or one after the other."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from shardplan import trees
from shardplan.layout import Layout
from shardplan.pipeline.runner import Microbatch, PipelineRunner
from shardplan.runtime.boundary import take_in
from shardplan.runtime.eager import EagerRunner
from shardplan.runtime.opaque import Outgrown
from shardplan.runtime.runner import Runner
from shardplan.stepping.batches import Batch
from shardplan.transport import Transport

# A compiled model, to be called in place of its plan.
Compiled = Callable[..., Any] | None


def whole_result(result: torch.Tensor, transport: Transport) -> torch.Tensor:
    return take_in(result, Layout.whole(result.dim()), transport.mesh, transport)


def train(
    batch: Batch, microbatches: Sequence[Microbatch], loss: int, compiled: Compiled
) -> torch.Tensor:
    """Gives the weighted sum of the losses. A microbatch without labels adds nothing, and its own
    loss is NaN, so it is left out."""
    wanted = [index for index, each in enumerate(microbatches) if each.weight] or [0]
    if batch.caller.cutter.transport.is_simulated:  # then no count has a value
        wanted = list(range(len(microbatches)))
    if batch.caller.variants.stage is not None:
        rounds = _by_pipeline(batch, wanted)
        sums = [runner.train([microbatches[i] for i in some], loss) for runner, some in rounds]
    else:
        sums = []
        for index in wanted:
            with _holding(batch, index != wanted[-1]):
                result = _call(batch, index, microbatches[index], compiled)[loss]
                result = whole_result(result, batch.caller.variants.transport)
                result.backward(torch.full_like(result, microbatches[index].weight))
            wide = result.detach().to(torch.promote_types(result.dtype, torch.float32))
            sums.append(wide * microbatches[index].weight)
            del result
    _require_unchanged(batch)
    return sum(sums[1:], sums[0])


def forward(
    batch: Batch, microbatches: Sequence[Microbatch], compiled: Compiled
) -> list[list[torch.Tensor]]:
    """Each one's results, whole."""
    everything = range(len(microbatches))
    results: dict[int, list[torch.Tensor]] = {}
    if batch.caller.variants.stage is not None:
        for runner, some in _by_pipeline(batch, everything):
            results.update(zip(some, runner.forward([microbatches[i] for i in some]), strict=True))
    else:
        for index in everything:
            with _holding(batch, index != everything[-1]):
                made = _call(batch, index, microbatches[index], compiled)
            results[index] = [whole_result(x, batch.caller.variants.transport) for x in made]
    _require_unchanged(batch)
    return [results[index] for index in everything]


def _by_pipeline(batch: Batch, indices: Sequence[int]) -> list[tuple[PipelineRunner, list[int]]]:
    """Those that have one plan and one size go through it together."""
    groups: dict[Any, list[int]] = {}
    for index in indices:
        key = batch.prepared[index][1].runner, batch.calls[index].shapes
        groups.setdefault(key, []).append(index)
    return [(runner, some) for (runner, _), some in groups.items()]


@contextlib.contextmanager
def _holding(batch: Batch, has_successor: bool) -> Iterator[None]:
    held = batch.caller.variants.held
    before, held.holding = held.holding, held.holding or has_successor
    try:
        yield
    finally:
        held.holding = before


def _call(batch: Batch, index: int, microbatch: Microbatch, compiled: Compiled) -> Sequence[Any]:
    if compiled is not None and not microbatch.scales:
        call = batch.calls[index]
        if call.shapes == batch.calls[0].shapes:
            args, kwargs = trees.unflatten(call.leaves, call.form)
            return trees.tensors_in(compiled(*args, **kwargs))
    while True:
        variant, execution = batch.prepared[index]
        if isinstance(execution.runner, EagerRunner):
            return trees.tensors_in(batch.caller.run_eagerly(execution.runner, batch.calls[index]))
        assert isinstance(execution.runner, Runner)
        state = [fetch() for fetch in execution.fetchers]
        try:
            return execution.runner.run(state, microbatch.leaves, microbatch.scales)
        except Outgrown as outgrown:
            if not outgrown.may_restart or microbatch.scales or batch.call.own_leaves:
                raise
            batch.caller.variants.outgrow(variant, outgrown.part, outgrown.what)
            batch.caller.board.call += 1
            batch.prepare(index)


def _require_unchanged(batch: Batch) -> None:
    for variant in dict.fromkeys(variant for variant, _ in batch.prepared):
        if variant in batch.caller.variants.known:
            variant.require_unchanged()

"""A step's batch, whole on every rank, and its microbatches."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardplan.calls import Caller
from shardplan.capture import undisturbed
from shardplan.capture.tape import Source
from shardplan.capture.tracer import Trace, trace
from shardplan.capture.whole import rows_of
from shardplan.errors import InputError
from shardplan.host_operands import capturing_host_operands
from shardplan.joining import objections
from shardplan.layout import Layout
from shardplan.local_batches import LocalCall
from shardplan.pipeline.runner import Microbatch
from shardplan.planning import example_of
from shardplan.plans import Plan
from shardplan.runtime.boundary import take_in
from shardplan.stepping.rows import map_places, places_with_rows, with_any_rows, with_rows
from shardplan.stepping.shares import Rows, Share, shares_of
from shardplan.stepping.terms import Sized
from shardplan.tape_axes import Axis
from shardplan.transport import Transport
from shardplan.transport.groups import local_device
from shardplan.variants import Call, Execution, Variant, value_miss, whole_of

_KEPT_TRACES = 16


def with_leaves(call: Call, leaves: list[Any]) -> Call:
    if not isinstance(call, LocalCall):
        return dataclasses.replace(call, leaves=leaves)
    each, more = divmod(rows_of(leaves), len(call.counts))
    counts = tuple(each + (rank < more) for rank in range(len(call.counts)))
    return dataclasses.replace(call, leaves=leaves, counts=counts)


def _gathered(leaves: Sequence[Any], transport: Transport) -> list[Any]:
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, DTensor)]
    return map_places(
        leaves, places, lambda x: take_in(x, Layout.whole(x.dim()), transport.mesh, transport)
    )


class Cutter:
    """What a model keeps from step to step."""

    def __init__(self, example: Call, transport: Transport) -> None:
        """`transport` is of the whole mesh."""
        self.transport, self.size = transport, rows_of(example.leaves)
        self._places = places_with_rows(example.leaves)
        self._sized: collections.OrderedDict[Any, Sized] = collections.OrderedDict()

    def places_in(self, call: Call) -> list[int]:
        if isinstance(call, LocalCall):
            return [place for place, has in enumerate(call.has_rows) if has]
        return [place for place in places_with_rows(call.leaves) if place in self._places]

    def first_call(self, example: Call, *, any_rows: bool) -> Call:
        """For a plan that chooses how the batch is spread, so no argument keeps a layout."""
        if example.obstacle:
            return example
        leaves, dynamic = _gathered(example.leaves, self.transport), example.dynamic
        if any_rows:
            leaves, dynamic = with_any_rows(leaves, self.places_in(example), dynamic)
        return dataclasses.replace(with_leaves(example, leaves), dynamic=dynamic)

    def settle(self, call: Call, variant: Variant, plan: Plan) -> Call:
        """Takes the first plan's size of a microbatch, and gives such a call."""
        size, traced = plan.message.microbatch_size, variant.capture.trace
        if not size or traced is None:
            return call
        if plan.message.options.microbatches > 1:
            for reason in objections(traced, Axis.of_rows(traced, rows_of(call.leaves))):
                raise InputError(f"global_batch cuts the batch by rows, but {reason}")
        self.size = size
        return with_leaves(call, with_rows(call.leaves, self.places_in(call), size))

    def sized(self, key: Any, make: Any) -> Sized:
        if key not in self._sized:
            self._sized[key] = make()
            if len(self._sized) > _KEPT_TRACES:
                self._sized.popitem(last=False)
        return self._sized[key]

    def forget(self, key: Any) -> None:
        del self._sized[key]


class Batch:
    def __init__(self, caller: Caller, call: Call) -> None:
        cutter = caller.cutter
        self.caller, self._cutter, self.call = caller, cutter, call
        self._places, size = cutter.places_in(call), cutter.size
        rows = rows_of(call.leaves)
        if not rows or not size or not self._places:
            raise InputError("the first tensor argument must start with the batch's rows")
        caller.board.call += 1
        if not isinstance(call, LocalCall):
            self._check(size)
        self._given = _gathered(call.leaves, cutter.transport)
        trained = [p for p, x in enumerate(self._given) if getattr(x, "requires_grad", False)]
        self._trained = list({id(self._given[place]): place for place in trained}.values())
        self.leaves = map_places(self._given, trained, lambda x: x.detach().requires_grad_())
        self.calls = [
            with_leaves(call, map_places(self.leaves, self._places, _rows_from(start, size)))
            for start in range(0, rows, size)
        ]
        self.prepared: list[tuple[Variant, Execution]] = []
        self.whole = functools.cache(self._trace_whole)

    def _check(self, size: int) -> None:
        def like_example(x: torch.Tensor) -> torch.Tensor:
            return torch.empty((size, *x.shape[1:]), dtype=x.dtype, device="meta")

        self.caller.require_one_batch(self.call)
        leaves = map_places(self.call.leaves, self._places, like_example)
        self.caller.whole_batches.check(leaves, self.call.form)

    def prepare(self, first: int = 0) -> None:
        """Finds the plan of each microbatch from the `first` on. What forward reads of their values
        may give them different ones."""
        del self.prepared[first:]
        for index in range(first, len(self.calls)):
            call = self.calls[index]
            if index > first and call.shapes == self.calls[index - 1].shapes:
                traced = self.prepared[-1][0].capture.trace
                if traced is None or not traced.value_guards:
                    self.prepared.append(self.prepared[-1])
                    continue
            if isinstance(call, LocalCall):
                call.variants |= {variant.number for variant, _ in self.prepared}
            self.caller.board.call += index > first
            self.prepared.append(self.caller.prepare(call))
        self.caller.latest_plan = self.prepared[0][1].plan

    def microbatches(self, shares: Sequence[Share]) -> list[Microbatch]:
        return [
            Microbatch(call.leaves, share.weight, _by_planned_name(share.scales, execution.plan))
            for call, share, (_, execution) in zip(self.calls, shares, self.prepared, strict=True)
        ]

    def shares(self, result: int) -> list[Share]:
        if len(self.calls) == 1:
            return [Share(1.0, {})]
        return shares_of(result, list(map(self.rows, range(len(self.calls)))), self.whole)

    def rows(self, index: int) -> Rows:
        variant, call = self.prepared[index][0], self.calls[index]
        assert variant.capture.trace is not None
        make = functools.partial(Sized, variant.capture.trace, call.shapes)
        sized = self._cutter.sized((variant, call.shapes), make)
        return Rows(sized, call.leaves, self._fetch)

    def _fetch(self, source: Source) -> torch.Tensor | None:
        variants = self.caller.variants
        assert source.fetch is not None
        tensor = source.fetch()
        if variants.stage and len(variants.stage.holders(tensor)) < variants.stage.count:
            return None
        return whole_of(tensor, variants.transport)

    def _trace_whole(self) -> Rows:
        """It is only read, and never planned."""
        if len(self.calls) == 1:
            return self.rows(0)
        variant, call = self.prepared[0][0], with_leaves(self.call, self.leaves)
        key, transport = (variant, call.shapes, "whole"), self.caller.variants.transport
        sized = self._cutter.sized(key, lambda: self._trace_at(variant, call))
        if value_miss(sized.trace, call, transport, variant.capture.subject.device):
            self._cutter.forget(key)
            sized = self._cutter.sized(key, lambda: self._trace_at(variant, call))
        return Rows(sized, self.leaves, self._fetch)

    def _trace_at(self, variant: Variant, call: Call) -> Sized:
        made, transport = variant.capture, self.caller.variants.transport
        traced: Any = made.trace
        if traced.sizes.admits(call.shapes) and not value_miss(
            traced, call, transport, made.subject.device
        ):
            return Sized(traced, call.shapes)
        example = example_of(made.subject, call.leaves, call.form, call.names(), {})
        with undisturbed(), capturing_host_operands(made.subject.device):
            again = trace(made.subject, example, made.opacity)
        if not isinstance(again, Trace) or len(again.results) != len(traced.results):
            why = "its results differ" if isinstance(again, Trace) else again[0].reason
            raise InputError(f"the model cannot be traced on the whole batch: {why}")
        return Sized(again, call.shapes)

    def hand_back_gradients(self) -> None:
        """To the arguments that need one."""
        stage, given, grads = self.caller.variants.stage, [], []
        for place in self._trained:
            leaves = [c.leaves[place] for c in self.calls] if place in self._places else []
            parts = [
                torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
                for leaf in leaves or [self.leaves[place]]
            ]
            grad = torch.cat(parts) if leaves else parts[0]
            if stage is not None:
                grad = stage.across.all_reduce(
                    grad.to(local_device(stage.within.mesh)), [0], "sum"
                ).to(grad.device)
            given.append(self._given[place])
            grads.append(grad)
        if given:
            torch.autograd.backward(given, grads)


def _rows_from(start: int, count: int) -> Any:
    return lambda x: x.detach()[start : start + count].requires_grad_(x.requires_grad)


def _by_planned_name(scales: dict[str, float], plan: Plan) -> dict[str, float]:
    names = plan.message.names
    others = {other.name: names.tensors[other.tensor] for other in names.others if scales}
    renamed = {others.get(name, name): scale for name, scale in scales.items()}
    if scales and (len(renamed) < len(scales) or not renamed.keys() <= set(names.tensors)):
        raise InputError(
            f"the loss's terms {', '.join(scales)} need weights of their own, but the plan does "
            "not keep them apart. Make it with shardplan.plan(model)"
        )
    return renamed

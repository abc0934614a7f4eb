"""Runs the loops of chunk.proto, for a chunked module and for a sharded plan."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from shardplan.chunking_rewrites import (
    Span,
    adapt_call,
    depends_on_start,
    divide_fraction,
    makes_fraction,
)
from shardplan.errors import ShardplanError
from shardplan.runtime.call import Call
from shardplan.runtime.instructions import Frame, Instruction
from shardplan.runtime.strategy import LocalOp
from shardplan.v1 import chunk_pb2, plan_pb2

# (node, what to change in its call) -> its function
Binder = Callable[[int, Callable[[Call], None]], LocalOp]
# The chunk that each loop around a step is at, outermost first.
Spans = tuple[Span, ...]

_REDUCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "sum": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
}


class _Port(NamedTuple):
    slot: int
    dim: int
    outer: int
    inner: int
    reduction: str

    @staticmethod
    def of(port: chunk_pb2.ChunkPort) -> _Port:
        return _Port(port.slot, port.dim, port.outer, port.inner, port.reduction)

    def rows(self, tensor: torch.Tensor, span: Span) -> torch.Tensor:
        """A view of the chunk, whose dimension is still in three parts if `outer` is not 1."""
        if self.outer == 1:
            return tensor.narrow(self.dim, span.start * self.inner, span.size * self.inner)
        parts: torch.Tensor = tensor.unflatten(self.dim, (self.outer, span.extent, self.inner))
        return parts.narrow(self.dim + 1, span.start, span.size)

    def take(self, tensor: torch.Tensor, span: Span) -> torch.Tensor:
        if self.dim < 0:
            return tensor
        rows = self.rows(tensor, span)
        return rows if self.outer == 1 else rows.flatten(self.dim, self.dim + 2)


class _Node:
    """A node inside loops. Its call is bound once for each chunk that makes a difference to it."""

    def __init__(self, step: chunk_pb2.ChunkStep, bind: Binder) -> None:
        self._node, self._rewrites, self._bind = step.node, list(step.rewrites), bind
        self._needs_starts = depends_on_start(self._rewrites)
        self._ops: dict[Any, LocalOp] = {}

    def __call__(self, operands: Sequence[torch.Tensor], spans: Spans) -> Sequence[torch.Tensor]:
        key = spans if self._needs_starts else tuple([span.size for span in spans])
        if key not in self._ops:
            self._ops[key] = self._bind(self._node, functools.partial(self._adapt, spans))
        return self._ops[key](operands)

    def _adapt(self, spans: Spans, call: Call) -> None:
        self.call = call
        adapt_call(call, self._rewrites, spans)


@dataclass
class _Step:
    run: Callable[[Sequence[torch.Tensor], Spans], Sequence[torch.Tensor]]
    operands: list[int]
    outputs: list[int]
    # Indices of the loop's outputs that it makes.
    stores: list[int] = field(default_factory=list)
    frees: list[int] = field(default_factory=list)


def last_uses(touched: Sequence[Iterable[int]], kept: Iterable[int] = ()) -> list[list[int]]:
    """By step, the slots that it is the last to touch."""
    live, frees = set(kept), []
    for slots in reversed(touched):
        frees.append(list(set(slots) - live))
        live.update(frees[-1])
    return frees[::-1]


class Loop:
    """One region, as a function from its inputs to its outputs. It keeps no gradients."""

    def __init__(
        self,
        chunking: chunk_pb2.Chunking,
        index: int,
        bind: Binder,
        types: Sequence[plan_pb2.TensorType],
    ) -> None:
        region = chunking.regions[index]
        if region.chunk_size < 1:
            raise ShardplanError("the plan has a region without a chunk size")
        self._spans = [
            Span(start, min(region.chunk_size, region.extent - start), region.extent)
            for start in range(0, region.extent, region.chunk_size)
        ]
        self._inputs = [_Port.of(port) for port in region.inputs]
        self._outputs = [_Port.of(port) for port in region.outputs]
        self._dtypes = [getattr(torch, types[port.tensor].dtype) for port in region.outputs]
        self._steps: list[_Step] = []
        fractions: dict[int, _Node] = {}
        for step in region.steps:
            run: Loop | _Node
            if step.HasField("region"):
                run = Loop(chunking, step.region, bind, types)
                fractions.update({step.outputs[i]: node for i, node in run._fractions.items()})
            else:
                run = _Node(step, bind)
                if makes_fraction(step.rewrites):
                    fractions[step.outputs[0]] = run
            self._steps.append(_Step(run, list(step.operands), list(step.outputs)))
        # Outputs that are a numerator and a denominator until the outermost loop ends, with the
        # node that makes each.
        self._fractions: dict[int, _Node] = {
            i: fractions[port.slot]
            for i, port in enumerate(self._outputs)
            if port.slot in fractions
        }
        frees = last_uses([step.operands + step.outputs for step in self._steps])
        for added, freed in zip(self._steps, frees, strict=True):
            added.stores = [i for i, p in enumerate(self._outputs) if p.slot in added.outputs]
            added.frees = freed

    def __call__(self, inputs: Sequence[torch.Tensor], around: Spans = ()) -> list[torch.Tensor]:
        results: dict[int, torch.Tensor] = {}
        for span in self._spans:
            spans = (*around, span)
            slots = {
                port.slot: port.take(tensor, span)
                for port, tensor in zip(self._inputs, inputs, strict=True)
            }
            for step in self._steps:
                operands = [slots[slot] for slot in step.operands]
                slots.update(zip(step.outputs, step.run(operands, spans), strict=True))
                del operands
                for output in step.stores:
                    self._store(results, output, slots[self._outputs[output].slot], span)
                for slot in step.frees:
                    del slots[slot]
        return [self._finish(results.pop(i), i, bool(around)) for i in range(len(self._outputs))]

    def _store(
        self, results: dict[int, torch.Tensor], output: int, chunk: torch.Tensor, span: Span
    ) -> None:
        port = self._outputs[output]
        if port.dim >= 0:
            if output not in results:
                shape = list(chunk.shape)
                shape[port.dim] = port.outer * span.extent * port.inner
                results[output] = chunk.new_empty(shape)
            rows = port.rows(results[output], span)
            rows.copy_(chunk if port.outer == 1 else chunk.view(rows.shape))
        elif output in results:
            _REDUCTIONS[port.reduction](results[output], chunk, out=results[output])
        else:
            # Many small terms vanish from a sum in 16 bits.
            widened = chunk.is_floating_point() and chunk.element_size() < 4
            results[output] = chunk.to(
                torch.float32 if widened else chunk.dtype,
                copy=True,
                memory_format=torch.contiguous_format,
            )

    def _finish(self, result: torch.Tensor, output: int, nested: bool) -> torch.Tensor:
        if output in self._fractions:
            if nested:
                return result
            result = divide_fraction(self._fractions[output].call, result)
        return result if self._outputs[output].dim >= 0 else result.to(self._dtypes[output])


@dataclass(kw_only=True)
class RunLoop(Instruction):
    """A loop as an instruction of a rank's program."""

    loop: Loop

    def run(self, frame: Frame) -> None:
        results = self.loop([frame.slots[slot] for slot in self.inputs])
        frame.slots.update(zip(self.outputs, results, strict=True))

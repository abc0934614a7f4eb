"""Runs the loops of chunk.proto."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from shardplan.errors import ShardplanError
from shardplan.runtime.call import Rank
from shardplan.runtime.instructions import Frame, Instruction, SlotUse, assign_frees
from shardplan.runtime.splits import Chunk
from shardplan.runtime.strategy import LocalOp, bind_node
from shardplan.runtime.synchronised import mean_of_chunks
from shardplan.v1 import chunk_pb2, plan_pb2

# The turn that each loop around a step is at, outermost first.
Chunks = tuple[Chunk, ...]

_KINDS = plan_pb2.Rewrite
# These depend on where a chunk starts; the others only on its size.
_POSITIONAL = (_KINDS.OFFSET_ARGUMENT, _KINDS.CAUSAL_OFFSET, _KINDS.ADD_ONCE)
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

    def rows(self, tensor: torch.Tensor, chunk: Chunk) -> torch.Tensor:
        """A view of the chunk, whose dimension is still in three parts if `outer` is not 1."""
        if self.outer == 1:
            return tensor.narrow(self.dim, chunk.start * self.inner, chunk.size * self.inner)
        parts: torch.Tensor = tensor.unflatten(self.dim, (self.outer, chunk.extent, self.inner))
        return parts.narrow(self.dim + 1, chunk.start, chunk.size)

    def take(self, tensor: torch.Tensor, chunk: Chunk) -> torch.Tensor:
        if self.dim < 0:
            return tensor
        rows = self.rows(tensor, chunk)
        return rows if self.outer == 1 else rows.flatten(self.dim, self.dim + 2)


class _Node:
    """A node inside loops. Its call is bound once for each chunk that makes a difference to it."""

    def __init__(self, plan: plan_pb2.Plan, step: chunk_pb2.ChunkStep, rank: Rank) -> None:
        self._plan, self._step, self._rank = plan, step, rank
        self._needs_starts = any(rewrite.kind in _POSITIONAL for rewrite in step.rewrites)
        self._ops: dict[Any, LocalOp] = {}

    def __call__(self, operands: Sequence[torch.Tensor], chunks: Chunks) -> Sequence[torch.Tensor]:
        key = chunks if self._needs_starts else tuple([chunk.size for chunk in chunks])
        if key not in self._ops:
            step = self._step
            self._ops[key] = bind_node(self._plan, step.node, self._rank, step.rewrites, chunks)
        return self._ops[key](operands)


@dataclass(kw_only=True)
class _Step(SlotUse):
    run: Callable[[Sequence[torch.Tensor], Chunks], Sequence[torch.Tensor]]
    # Indices of the loop's outputs that it makes.
    stores: Sequence[int]


class Loop:
    """One region, as a function from its inputs to its outputs. It keeps no gradients."""

    def __init__(self, plan: plan_pb2.Plan, region: chunk_pb2.ChunkRegion, rank: Rank) -> None:
        if region.chunk_size < 1:
            raise ShardplanError("the plan has a region without a chunk size")
        self._rank = rank
        self._chunks = [
            Chunk(start, min(region.chunk_size, region.extent - start), region.extent)
            for start in range(0, region.extent, region.chunk_size)
        ]
        self._inputs = [_Port.of(port) for port in region.inputs]
        self._outputs = [_Port.of(port) for port in region.outputs]
        kinds = (plan.types[plan.tensors[port.tensor]] for port in region.outputs)
        self._dtypes = [getattr(torch, kind.dtype) for kind in kinds]
        self._steps: list[_Step] = []
        fractions: dict[int, plan_pb2.Strategy] = {}
        for step in region.steps:
            run: Loop | _Node
            if step.HasField("region"):
                run = Loop(plan, plan.chunking.regions[step.region], rank)
                fractions.update({step.outputs[i]: loss for i, loss in run._fractions.items()})
            else:
                run = _Node(plan, step, rank)
                if any(rewrite.kind == _KINDS.CLASS_LOSS for rewrite in step.rewrites):
                    fractions[step.outputs[0]] = plan.strategies[plan.nodes[step.node].strategy]
            inputs, outputs = list(step.operands), list(step.outputs)
            stores = [i for i, port in enumerate(self._outputs) if port.slot in outputs]
            self._steps.append(_Step(run=run, inputs=inputs, outputs=outputs, stores=stores))
        assign_frees(self._steps, set())
        # Outputs that are a numerator and a denominator until the outermost loop ends, with the
        # loss that makes each.
        self._fractions: dict[int, plan_pb2.Strategy] = {
            i: fractions[port.slot]
            for i, port in enumerate(self._outputs)
            if port.slot in fractions
        }

    def __call__(self, inputs: Sequence[torch.Tensor], around: Chunks = ()) -> list[torch.Tensor]:
        results: dict[int, torch.Tensor] = {}
        for chunk in self._chunks:
            chunks = (*around, chunk)
            slots = {
                port.slot: port.take(tensor, chunk)
                for port, tensor in zip(self._inputs, inputs, strict=True)
            }
            for step in self._steps:
                operands = [slots[slot] for slot in step.inputs]
                slots.update(zip(step.outputs, step.run(operands, chunks), strict=True))
                del operands
                for output in step.stores:
                    self._store(results, output, slots[self._outputs[output].slot], chunk)
                for slot in step.frees:
                    del slots[slot]
        return [self._finish(results.pop(i), i, bool(around)) for i in range(len(self._outputs))]

    def _store(
        self, results: dict[int, torch.Tensor], output: int, value: torch.Tensor, chunk: Chunk
    ) -> None:
        port = self._outputs[output]
        if port.dim >= 0:
            if output not in results:
                shape = list(value.shape)
                shape[port.dim] = port.outer * chunk.extent * port.inner
                results[output] = value.new_empty(shape)
            rows = port.rows(results[output], chunk)
            rows.copy_(value if port.outer == 1 else value.view(rows.shape))
        elif output in results:
            _REDUCTIONS[port.reduction](results[output], value, out=results[output])
        else:
            # Many small terms vanish from a sum in 16 bits.
            widened = value.is_floating_point() and value.element_size() < 4
            results[output] = value.to(
                torch.float32 if widened else value.dtype,
                copy=True,
                memory_format=torch.contiguous_format,
            )

    def _finish(self, result: torch.Tensor, output: int, nested: bool) -> torch.Tensor:
        if output in self._fractions:
            if nested:
                return result
            result = mean_of_chunks(self._fractions[output], self._rank, result)
        return result if self._outputs[output].dim >= 0 else result.to(self._dtypes[output])


@dataclass(kw_only=True)
class RunLoop(Instruction):
    """A loop as an instruction of a rank's program."""

    loop: Loop

    def run(self, frame: Frame) -> None:
        results = self.loop([frame.slots[slot] for slot in self.inputs])
        frame.slots.update(zip(self.outputs, results, strict=True))

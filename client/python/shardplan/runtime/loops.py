"""Runs the loops of chunk.proto."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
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
# By port, what the chunks so far have given.
Results = dict[int, torch.Tensor]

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
    dtype: torch.dtype
    has_grad: bool

    @staticmethod
    def of(plan: plan_pb2.Plan, port: chunk_pb2.ChunkPort) -> _Port:
        kind = plan.types[plan.tensors[port.tensor]]
        cut = port.dim, port.outer, port.inner
        # The gradients of an input that is read whole add up.
        reduction = port.reduction or "sum"
        return _Port(port.slot, *cut, reduction, getattr(torch, kind.dtype), kind.requires_grad)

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

    def store(self, results: Results, key: int, value: torch.Tensor, chunk: Chunk) -> None:
        if self.dim >= 0:
            if key not in results:
                shape = list(value.shape)
                shape[self.dim] = self.outer * chunk.extent * self.inner
                results[key] = value.new_empty(shape)
            rows = self.rows(results[key], chunk)
            rows.copy_(value if self.outer == 1 else value.view(rows.shape))
        elif key in results:
            _REDUCTIONS[self.reduction](results[key], value, out=results[key])
        else:
            # Many small terms vanish from a sum in 16 bits.
            widened = value.is_floating_point() and value.element_size() < 4
            results[key] = value.to(
                torch.float32 if widened else value.dtype,
                copy=True,
                memory_format=torch.contiguous_format,
            )


class _Node:
    """A node inside loops. Its call is bound once for each chunk that makes a difference to it."""

    def __init__(self, plan: plan_pb2.Plan, step: chunk_pb2.ChunkStep, rank: Rank) -> None:
        self._plan, self._step, self._rank = plan, step, rank
        self._needs_starts = any(rewrite.kind in _POSITIONAL for rewrite in step.rewrites)
        self._grad_enabled = plan.strategies[plan.nodes[step.node].strategy].grad_enabled
        self._ops: dict[Any, LocalOp] = {}

    def __call__(self, operands: Sequence[torch.Tensor], chunks: Chunks) -> Sequence[torch.Tensor]:
        key = chunks if self._needs_starts else tuple([chunk.size for chunk in chunks])
        if key not in self._ops:
            step = self._step
            self._ops[key] = bind_node(self._plan, step.node, self._rank, step.rewrites, chunks)
        if not self._grad_enabled and torch.is_grad_enabled():
            operands = [operand.detach() for operand in operands]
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
        self.chunks = [
            Chunk(start, min(region.chunk_size, region.extent - start), region.extent)
            for start in range(0, region.extent, region.chunk_size)
        ]
        self.inputs = [_Port.of(plan, port) for port in region.inputs]
        self.outputs = [_Port.of(plan, port) for port in region.outputs]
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
            stores = [i for i, port in enumerate(self.outputs) if port.slot in outputs]
            self._steps.append(_Step(run=run, inputs=inputs, outputs=outputs, stores=stores))
        assign_frees(self._steps, set())
        # Outputs that are a numerator and a denominator until the outermost loop ends, with the
        # loss that makes each.
        self._fractions: dict[int, plan_pb2.Strategy] = {
            i: fractions[port.slot] for i, port in enumerate(self.outputs) if port.slot in fractions
        }

    def __call__(self, inputs: Sequence[torch.Tensor], around: Chunks = ()) -> list[torch.Tensor]:
        return self.finish(self.sums(inputs, around), nested=bool(around))

    def sums(self, inputs: Sequence[torch.Tensor], around: Chunks = ()) -> list[torch.Tensor]:
        """The outputs, before a mean is divided and a sum is rounded."""
        results: Results = {}
        for chunk in self.chunks:

            def store(output: int, value: torch.Tensor, chunk: Chunk = chunk) -> None:
                self.outputs[output].store(results, output, value, chunk)

            pairs = zip(self.inputs, inputs, strict=True)
            self.run_chunk((port.take(t, chunk) for port, t in pairs), (*around, chunk), store)
        return [results.pop(output) for output in range(len(self.outputs))]

    def run_chunk(
        self,
        slices: Iterable[torch.Tensor],
        chunks: Chunks,
        take_output: Callable[[int, torch.Tensor], None],
    ) -> None:
        slots = {port.slot: tensor for port, tensor in zip(self.inputs, slices, strict=True)}
        for step in self._steps:
            operands = [slots[slot] for slot in step.inputs]
            slots.update(zip(step.outputs, step.run(operands, chunks), strict=True))
            del operands
            for output in step.stores:
                take_output(output, slots[self.outputs[output].slot])
            for slot in step.frees:
                del slots[slot]

    def finish(self, sums: Sequence[torch.Tensor], *, nested: bool = False) -> list[torch.Tensor]:
        return [self._finish(result, output, nested) for output, result in enumerate(sums)]

    def _finish(self, result: torch.Tensor, output: int, nested: bool) -> torch.Tensor:
        if output in self._fractions:
            if nested:
                return result
            result = mean_of_chunks(self._fractions[output], self._rank, result)
        port = self.outputs[output]
        return result if port.dim >= 0 else result.to(port.dtype)


@dataclass(kw_only=True)
class RunLoop(Instruction):
    """A loop as an instruction of a rank's program."""

    loop: Loop

    def run(self, frame: Frame) -> None:
        results = self.loop([frame.slots[slot] for slot in self.inputs])
        frame.slots.update(zip(self.outputs, results, strict=True))

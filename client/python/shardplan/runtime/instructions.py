"""The instructions of a rank's program. They read and write the numbered slots of a frame."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from shardplan.runtime.call import Call, Rank
from shardplan.runtime.offloading import Offload
from shardplan.runtime.parameters import Bucket, ParameterEdge, ParameterFlow
from shardplan.runtime.route import Mover, Route
from shardplan.runtime.saving import GatheredCopies
from shardplan.runtime.strategy import LocalOp


@dataclass
class Frame:
    """The state of one forward pass."""

    slots: dict[int, torch.Tensor]
    mover: Mover
    flow: ParameterFlow
    copies: GatheredCopies
    # Runs an instruction that draws random numbers.
    run_seeded: Callable[[Compute, list[torch.Tensor]], Sequence[torch.Tensor]]
    seed: Any
    # The plan's symbols, and those that the data has decided so far.
    symbols: dict[str, int]
    # For an opaque part's numbers.
    evaluate: Callable[[Any], Any]
    # The shapes of the results that have a size from the data, by node.
    data_shapes: dict[int, list[torch.Size]] = field(default_factory=dict)
    # A part with side effects has run, so the pass cannot start again.
    has_effects: bool = False
    # The block before this one's saved tensors, on their way to the host.
    leaving: Offload | None = None


@dataclass(kw_only=True)
class SlotUse:
    inputs: Sequence[int] = ()
    outputs: Sequence[int] = ()
    # Slots that nothing later reads.
    frees: Sequence[int] = ()


@dataclass(kw_only=True)
class Instruction(SlotUse, abc.ABC):
    # It runs a second time, if it is in a recomputed block.
    repeats: bool = False

    @abc.abstractmethod
    def run(self, frame: Frame) -> None: ...


def run_all(instructions: Sequence[Instruction], frame: Frame) -> None:
    slots = frame.slots
    for instruction in instructions:
        instruction.run(frame)
        for slot in instruction.frees:
            del slots[slot]


def assign_frees(instructions: Sequence[SlotUse], kept: set[int]) -> None:
    live = set(kept)
    for instruction in reversed(instructions):
        touched = {*instruction.inputs, *instruction.outputs}
        instruction.frees = tuple(touched - live)
        live |= touched


@dataclass(kw_only=True)
class Compute(Instruction):
    op: LocalOp
    label: str
    rank: Rank
    node: int
    grad_enabled: bool
    is_random: bool
    # Inputs that backward gathers again.
    gathered_again: Sequence[int] = ()
    # Of an op without rewrites that may be fused with its neighbours.
    call: Call | None = None

    def run(self, frame: Frame) -> None:
        slots = frame.slots
        operands = [*map(slots.__getitem__, self.inputs)]
        op = functools.partial(frame.run_seeded, self) if self.is_random else self.op
        try:
            if self.grad_enabled or not torch.is_grad_enabled():
                results = op(operands)
            else:
                with torch.no_grad():
                    results = [result.detach() for result in op(operands)]
        except Exception as error:
            if hasattr(error, "add_note"):
                shapes = [tuple(operand.shape) for operand in operands]
                error.add_note(f"shardplan: in {self.label}, on local shapes {shapes}")
            raise
        if len(results) == len(self.outputs) == 1:
            slots[self.outputs[0]] = results[0]
        else:
            slots.update(zip(self.outputs, results, strict=True))
        for slot in self.gathered_again:
            frame.copies.note_use(slot, results)


@dataclass(kw_only=True)
class Convert(Instruction):
    route: Route

    def run(self, frame: Frame) -> None:
        frame.slots[self.outputs[0]] = self.route.apply(frame.slots[self.inputs[0]], frame.mover)


@dataclass(kw_only=True)
class Deferred(Instruction):
    """An instruction with sizes that the data decides. They are never split, so they are the same
    on all ranks, and each rank learns them from its own results."""

    make: Callable[[dict[str, int]], Instruction]
    node: int = -1
    # A symbol, and the result and dimension that have it.
    shows: Sequence[tuple[str, int, int]] = ()
    is_random: bool = False

    def run(self, frame: Frame) -> None:
        self.make(frame.symbols).run(frame)
        shapes = frame.data_shapes[self.node] = [frame.slots[slot].shape for slot in self.outputs]
        for symbol, result, dim in self.shows:
            frame.symbols.setdefault(symbol, shapes[result][dim])


@dataclass(kw_only=True)
class StartGather(Instruction):
    bucket: Bucket

    def run(self, frame: Frame) -> None:
        frame.flow.prefetch(self.bucket)


class FinishGather(Instruction):
    def run(self, frame: Frame) -> None:
        frame.flow.finish_gather()


@dataclass(kw_only=True)
class Fetch(Instruction):
    edge: ParameterEdge

    def run(self, frame: Frame) -> None:
        value = frame.slots[self.edge.slot] = frame.flow.fetch(self.edge)
        if self.edge.gather_again:
            frame.copies.track(self.edge.slot, value)


@dataclass(kw_only=True)
class MarkStart(Instruction):
    """When backward is here, the bucket's reduction starts."""

    bucket: Bucket

    def run(self, frame: Frame) -> None:
        frame.flow.open(self.bucket)


@dataclass(kw_only=True)
class MarkFinish(Instruction):
    """When backward is here, it waits for the bucket's gradients."""

    bucket: Bucket

    def run(self, frame: Frame) -> None:
        frame.flow.expect(self.bucket)

"""Blocks that do not keep all that their backward needs. See docs/memory.md."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from shardplan.runtime.instructions import Frame, Instruction, assign_frees, run_all
from shardplan.runtime.saving import Recomputation, Saved, on_gradient_of, unpack


def results_of_block(body: Sequence[Instruction]) -> list[int]:
    """The slots that it computes for others. A parameter's has no inputs."""
    made = {slot for step in body if step.inputs for slot in step.outputs}
    return sorted(made - {slot for step in body for slot in step.frees})


@dataclass(kw_only=True)
class RecomputedBlock(Instruction):
    """Its repeating instructions save only what they read from the others."""

    body: Sequence[Instruction]
    # Buffers, which the second run must not update again.
    buffers: set[int]
    _second_run: list[Instruction] = field(init=False)
    _remade: set[int] = field(init=False)

    def __post_init__(self) -> None:
        self._second_run = [dataclasses.replace(step) for step in self.body if step.repeats]
        assign_frees(self._second_run, set())
        self._remade = {slot for step in self._second_run for slot in step.outputs}
        self.outputs = results_of_block(self.body)

    def run(self, frame: Frame) -> None:
        if not torch.is_grad_enabled():
            run_all(self.body, frame)
            return
        slots, keep = frame.slots, frame.copies.pack
        saved: dict[int, tuple[Saved, bool]] = {}
        blank = dataclasses.replace(frame, slots={})
        recomputation = Recomputation(lambda again: self._run_again(blank, saved, again), keep)
        with torch.autograd.graph.saved_tensors_hooks(recomputation.pack, unpack):
            for step in self.body:
                for slot in step.inputs if step.repeats else ():
                    if slot not in self._remade and slot not in saved:
                        value = slots[slot]
                        # A norm goes on to update its statistics, which training does not read.
                        get = value.detach if slot in self.buffers else keep(value)
                        saved[slot] = get, value.requires_grad
                if not step.repeats:
                    recomputation.keep_all_but(
                        {slot: slots[slot] for slot in step.inputs if slot in self._remade}
                    )
                run_all([step], frame)
                recomputation.drop_all()
        on_gradient_of([slots[slot] for slot in self.outputs], recomputation.recompute)

    def _run_again(
        self, frame: Frame, saved: dict[int, tuple[Saved, bool]], recomputation: Recomputation
    ) -> None:
        slots = frame.slots
        with torch._C._DisableAutocast():
            for step in self._second_run:
                # Each at its first use, so that the next is gathered meanwhile.
                for slot in filter(saved.__contains__, step.inputs):
                    slots[slot] = self._restore(slot, *saved.pop(slot))
                step.run(frame)
                for slot in step.outputs:
                    recomputation.fill_views(slot, slots[slot])
                for slot in step.frees:
                    del slots[slot]

    def _restore(self, slot: int, get: Saved, requires_grad: bool) -> torch.Tensor:
        value = get().clone() if slot in self.buffers else get().detach()
        return value.requires_grad_(requires_grad)

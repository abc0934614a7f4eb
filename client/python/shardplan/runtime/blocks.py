"""Blocks that do not keep all that their backward needs. See docs/memory.md."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from shardplan.runtime.instructions import Frame, Instruction, assign_frees, run_all
from shardplan.runtime.offloading import Offload
from shardplan.runtime.saving import Recomputation, Saved, on_gradient_of, unpack
from shardplan.runtime.schedule import redistribution_in
from shardplan.v1 import plan_pb2

_Keep = Callable[[torch.Tensor], Saved]
_MOST_COPIED_ELEMENTS = 1 << 16


def as_block(
    plan: plan_pb2.Plan, block: int, body: list[Instruction], buffers: set[int]
) -> list[Instruction]:
    """The instructions of a block, or of none, as the plan wants them run."""
    is_offloaded = block in plan.offloaded_blocks
    is_recomputed = block in plan.recomputed_blocks
    if not (is_offloaded or is_recomputed or block - 1 in plan.offloaded_blocks):
        return body
    stored = None
    if is_offloaded:
        stored = {slot for step in body for slot in step.inputs if _is_stored(plan, slot)}
    return [Block(body=body, is_recomputed=is_recomputed, buffers=buffers, stored=stored)]


def _is_stored(plan: plan_pb2.Plan, slot: int) -> bool:
    """Or a parameter as it is gathered."""
    edge = redistribution_in(plan, slot)
    kind = plan.types[plan.tensors[slot if edge is None else edge.tensor]].kind
    if edge is None:
        return bool(kind != plan_pb2.TensorType.COMPUTED)
    return bool(kind == plan_pb2.TensorType.PARAMETER and edge.source < 0)


def _is_copied(buffer: torch.Tensor) -> bool:
    """A second run reads a buffer as the first did, though a norm or the caller may have updated
    it. A write to one that is too large to copy is found by its version, and is an error."""
    return buffer.numel() <= _MOST_COPIED_ELEMENTS or buffer.is_inference()


@dataclass(kw_only=True)
class Block(Instruction):
    """One that is recomputed or offloaded, or follows an offloaded one."""

    body: Sequence[Instruction]
    # Its repeating instructions save only what they read from the others.
    is_recomputed: bool
    # Buffers, which the second run must not update again.
    buffers: set[int]
    # If it is offloaded: the slots that it reads and that are no activations.
    stored: set[int] | None
    _second_run: list[Instruction] = field(init=False)
    _remade: set[int] = field(init=False)

    def __post_init__(self) -> None:
        self._second_run = [dataclasses.replace(step) for step in self.body if step.repeats]
        assign_frees(self._second_run, set())
        self._remade = {slot for step in self._second_run for slot in step.outputs}
        # A parameter's slot is made from no other.
        made = {slot for step in self.body if step.inputs for slot in step.outputs}
        self.outputs = sorted(made - {slot for step in self.body for slot in step.frees})

    def run(self, frame: Frame) -> None:
        if not torch.is_grad_enabled():
            run_all(self.body, frame)
            return
        earlier, offload = frame.leaving, None if self.stored is None else Offload()
        keep: _Keep = frame.copies.pack
        if offload is not None:
            keep = functools.partial(frame.copies.pack, keep=offload.pack)
        recomputation = self._run_body(frame, keep, offload)
        if earlier is not None:
            earlier.finish_leaving()
        if offload is not None:
            offload.exempt(frame.slots.values())
            offload.start_leaving()
        frame.leaving = offload

        def begin_backward() -> None:
            if earlier is not None:
                earlier.start_return()
            if recomputation is not None:
                recomputation.recompute()

        on_gradient_of([frame.slots[slot] for slot in self.outputs], begin_backward)

    def _run_body(self, frame: Frame, keep: _Keep, offload: Offload | None) -> Recomputation | None:
        if not self.is_recomputed and offload is None:
            run_all(self.body, frame)
            return None
        slots = frame.slots
        saved: dict[int, tuple[Saved, bool]] = {}
        blank = dataclasses.replace(frame, slots={}, leaving=None)
        recomputation = Recomputation(lambda again: self._run_again(blank, saved, again), keep)
        with torch.autograd.graph.saved_tensors_hooks(recomputation.pack, unpack):
            for step in self.body:
                if offload is not None and self.stored:
                    offload.exempt(slots[slot] for slot in step.inputs if slot in self.stored)
                for slot in step.inputs if step.repeats else ():
                    if slot not in self._remade and slot not in saved:
                        value = slots[slot]
                        is_copied = slot in self.buffers and _is_copied(value)
                        get = value.clone().detach if is_copied else keep(value)
                        saved[slot] = get, value.requires_grad
                if not step.repeats:
                    recomputation.keep_all_but(
                        {slot: slots[slot] for slot in step.inputs if slot in self._remade}
                    )
                run_all([step], frame)
                recomputation.drop_all()
        return recomputation if self.is_recomputed else None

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

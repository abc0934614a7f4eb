"""Gradients through a loop. Each chunk runs both ways at once, so that none outlives its turn."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from shardplan.runtime.instructions import Frame
from shardplan.runtime.loops import Loop, Results, RunLoop
from shardplan.runtime.splits import Chunk

Gradients = list[torch.Tensor | None]


@dataclass(kw_only=True)
class RunTrainingLoop(RunLoop):
    # The output whose gradients forward computes, if any.
    loss: int | None
    # Inputs that backward gathers again.
    gathered_again: Sequence[int]

    def run(self, frame: Frame) -> None:
        inputs = [frame.slots[slot] for slot in self.inputs]
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)):
            super().run(frame)
            return
        sums = _ChunkByChunk.apply(self.loop, self.loss, *inputs)
        for slot in self.gathered_again:
            frame.copies.note_use(slot, sums)
        frame.slots.update(zip(self.outputs, self.loop.finish(sums), strict=True))


class _ChunkByChunk(torch.autograd.Function):
    """A loss is a scalar, so its inputs' gradients are known in forward but for a factor. Any other
    gradient that arrives makes the chunks run again."""

    @staticmethod
    def forward(ctx: Any, loop: Loop, loss: int | None, *inputs: torch.Tensor) -> Any:
        ctx.loop, ctx.loss, ctx.count = loop, loss, len(inputs)
        ctx.set_materialize_grads(False)
        early: Gradients = []
        if loss is None:
            results = loop.sums(inputs)
        else:
            kept: Results = {}
            needed = ctx.needs_input_grad[2:]
            early = _differentiate(loop, inputs, needed, {loss: _ones}, kept)
            results = [kept[output] for output in range(len(loop.outputs))]
        ctx.save_for_backward(*inputs, *early)
        constant = [t for t, port in zip(results, loop.outputs, strict=True) if not port.has_grad]
        ctx.mark_non_differentiable(*constant)
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        loop, saved = ctx.loop, ctx.saved_tensors
        inputs, early = saved[: ctx.count], saved[ctx.count :]
        arrived = {output: grad for output, grad in enumerate(grads) if grad is not None}
        if list(arrived) == [ctx.loss]:
            factor = arrived[ctx.loss].flatten()[0]
            pairs = zip(early, inputs, strict=True)
            return None, None, *[_scaled(total, factor, like.dtype) for total, like in pairs]

        def share_of(output: int) -> _Seed:
            port, grad = loop.outputs[output], arrived[output]
            return lambda value, chunk: port.take(grad, chunk).to(value.dtype)

        seeds = {output: share_of(output) for output in arrived}
        totals = _differentiate(loop, inputs, ctx.needs_input_grad[2:], seeds, None)
        pairs = zip(totals, inputs, strict=True)
        return None, None, *[None if t is None else t.to(like.dtype) for t, like in pairs]


# The gradient of one chunk of an output.
_Seed = Callable[[torch.Tensor, Chunk], torch.Tensor]


def _ones(value: torch.Tensor, _: Chunk) -> torch.Tensor:
    """A mean comes with its count, through which nothing flows."""
    return torch.ones_like(value)


def _scaled(
    total: torch.Tensor | None, factor: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor | None:
    if total is None:
        return None
    # A factor without dimensions would first be rounded to the total's dtype.
    factor = factor.view([1] * total.dim())
    return torch.mul(total, factor, out=torch.empty_like(total, dtype=dtype))


def _differentiate(
    loop: Loop,
    inputs: Sequence[torch.Tensor],
    needed: Sequence[bool],
    seeds: dict[int, _Seed],
    results: Results | None,
) -> Gradients:
    """By input, the gradient from the outputs that have seeds. Fills `results` on the way."""
    totals: Results = {}
    for chunk in loop.chunks if seeds else ():
        _add_chunk(loop, chunk, inputs, needed, seeds, results, totals)
    return [totals.get(index) for index in range(len(inputs))]


def _add_chunk(
    loop: Loop,
    chunk: Chunk,
    inputs: Sequence[torch.Tensor],
    needed: Sequence[bool],
    seeds: dict[int, _Seed],
    results: Results | None,
    totals: Results,
) -> None:
    slices = [
        port.take(tensor, chunk).detach().requires_grad_(need)
        for port, tensor, need in zip(loop.inputs, inputs, needed, strict=True)
    ]
    ends, grads = [], []

    def take_output(output: int, value: torch.Tensor) -> None:
        if results is not None:
            loop.outputs[output].store(results, output, value.detach(), chunk)
        if output in seeds and value.requires_grad:
            ends.append(value)
            grads.append(seeds[output](value.detach(), chunk))

    with (
        torch.enable_grad(),
        torch._C._DisableAutocast(),
        # The caller's hooks would have a parameter gathered again at once.
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach),
    ):
        loop.run_chunk(slices, (chunk,), take_output)
        wanted = [index for index, need in enumerate(needed) if need]
        leaves = [slices[index] for index in wanted]
        found = torch.autograd.grad(ends, leaves, grads, allow_unused=True) if ends else ()
    for index, grad in zip(wanted, found, strict=False):
        if grad is not None:
            loop.inputs[index].store(totals, index, grad, chunk)

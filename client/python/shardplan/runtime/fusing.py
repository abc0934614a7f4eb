"""Runs some neighbouring ops as one, which takes fewer launches and saves the same tensors.

Slices that share out a tensor, as in a rotary embedding, become a split. Its backward is one
concatenation, where each slice's would copy its gradient into a whole tensor of zeros.
`x * rsqrt(mean(x**2) + eps)` becomes rms_norm: 2 launches on a GPU, in place of 16.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import torch

from shardplan.runtime.call import Call
from shardplan.runtime.instructions import Compute, Instruction

_SLICE = "aten.slice.Tensor"
_RMS_NORM = (
    *("aten.pow.Tensor_Scalar", "aten.mean.dim", "aten.add.Tensor"),
    *("aten.rsqrt.default", "aten.mul.Tensor"),
)
_MOST_FUSED = 16
FUSIBLE_OPS = {_SLICE, *_RMS_NORM}

# A step that may be fused, with its call.
_Op = tuple[Compute, Call]


def fused(
    instructions: Sequence[Instruction], readers: collections.Counter[int]
) -> Iterator[Instruction]:
    """`readers` counts each slot's, in the whole program."""
    at = 0
    while at < len(instructions):
        ops = list(_fusible(instructions, at))
        count, step = (ops and (_split(ops) or _rms_norm(ops, readers))) or (1, instructions[at])
        yield step
        at += count


def _fusible(instructions: Sequence[Instruction], start: int) -> Iterator[_Op]:
    for at in range(start, min(start + _MOST_FUSED, len(instructions))):
        step = instructions[at]
        if not isinstance(step, Compute) or step.call is None or step.gathered_again:
            return
        if step.repeats != instructions[start].repeats or not step.grad_enabled:
            return
        yield step, step.call


def _split(ops: list[_Op]) -> tuple[int, Compute] | None:
    first, call = ops[0]
    if call.strategy.op != _SLICE:
        return None
    shape = call.input_shapes[0]
    dim = call.arguments.get("dim", 0) % len(shape)

    def is_sibling(op: _Op) -> bool:
        step, other = op
        is_alike = other.strategy.op == _SLICE and step.inputs == first.inputs
        return is_alike and other.arguments.get("dim", 0) % len(shape) == dim

    parts = [
        (range(shape[dim])[slice(*map(other.arguments.get, ("start", "end", "step")))], step)
        for step, other in itertools.takewhile(is_sibling, ops)
    ]
    if len(parts[0][0]) == shape[dim]:
        return 1, dataclasses.replace(first, op=lambda operands: operands)
    parts.sort(key=lambda pair: pair[0].start)
    sizes = [len(part) for part, _ in parts]
    tiles = itertools.starmap(range, itertools.pairwise(itertools.accumulate(sizes, initial=0)))
    is_shared_out = sum(sizes) == shape[dim] and [part for part, _ in parts] == list(tiles)
    if not is_shared_out or call.input_layout(0).axes_of(dim):
        return None
    return len(parts), dataclasses.replace(
        first,
        op=lambda operands: operands[0].split_with_sizes(sizes, dim),
        outputs=[step.outputs[0] for _, step in parts],
    )


def _rms_norm(ops: list[_Op], readers: collections.Counter[int]) -> tuple[int, Compute] | None:
    if tuple(call.strategy.op for _, call in ops[: len(_RMS_NORM)]) != _RMS_NORM:
        return None
    steps, (square, mean, add, _, _) = zip(*ops[: len(_RMS_NORM)], strict=True)
    between = [step.outputs[0] for step in steps[:-1]]
    shape, eps = square.input_shapes[0], add.arguments["other"]
    if not (
        [list(step.inputs) for step in steps[1:-1]] == [[slot] for slot in between[:-1]]
        and sorted(steps[-1].inputs) == sorted([steps[0].inputs[0], between[-1]])
        and all(readers[slot] == 1 for slot in between)
        and square.arguments["exponent"] == 2
        and shape
        and not square.input_layout(0).axes_of(-1)
        and mean.arguments.get("dim") in ([-1], [len(shape) - 1])
        and mean.arguments.get("keepdim")
        and mean.arguments.get("dtype") is None
        and isinstance(eps, float)
        and add.arguments.get("alpha", 1) == 1
    ):
        return None

    def norm(operands: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        (x,) = operands
        # In 16 bits, the ops round on the way.
        if x.dtype in (torch.float32, torch.float64) and x.numel():
            return (torch.rms_norm(x, shape[-1:], None, eps),)
        return (x * (x.pow(2).mean(-1, keepdim=True) + eps).rsqrt(),)

    return len(steps), dataclasses.replace(steps[0], op=norm, outputs=steps[-1].outputs)

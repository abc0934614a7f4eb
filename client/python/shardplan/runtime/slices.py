"""Runs neighbouring slices that share out a tensor, as in a rotary embedding, as one split.

Forward is the same views. Backward is one concatenation, where each slice would fill a whole
tensor with zeros, copy its gradient in, and have that added to the others'.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import torch

from shardplan.layout import Shape
from shardplan.runtime.call import Call, Rank
from shardplan.runtime.instructions import Compute, Instruction, SlicedPart
from shardplan.v1 import plan_pb2


def sliced_part(strategy: plan_pb2.Strategy, shape: Shape, rank: Rank) -> SlicedPart | None:
    """What the op takes of a tensor of this shape, if it is a plain slice."""
    if strategy.op != "aten.slice.Tensor" or strategy.rewrites or not strategy.grad_enabled:
        return None
    call = Call(strategy, rank, [shape], [])
    given, dim = call.arguments, call.arguments.get("dim", 0) % len(shape)
    if given.get("step", 1) != 1 or call.input_layout(0).axes_of(dim):
        return None
    return SlicedPart(dim, range(shape[dim])[given.get("start") : given.get("end")], shape[dim])


def with_splits(instructions: Sequence[Instruction]) -> Iterator[Instruction]:
    def source(step: Instruction) -> tuple[int, int, bool] | None:
        if isinstance(step, Compute) and step.part is not None and not step.gathered_again:
            return step.inputs[0], step.part.dim, step.repeats
        return None

    for key, steps in itertools.groupby(instructions, source):
        neighbours = list(steps)
        split = key and _as_split([step for step in neighbours if isinstance(step, Compute)])
        yield from [split] if split else neighbours


def _as_split(slices: list[Compute]) -> Compute | None:
    pairs = [(step.part, step.outputs[0]) for step in slices if step.part is not None]
    pairs.sort(key=lambda pair: pair[0].positions.start)
    dim, _, size = pairs[0][0]
    sizes = [len(part.positions) for part, _ in pairs]
    bounds = [*(part.positions.start for part, _ in pairs), size]
    if len(slices) < 2 or bounds != list(itertools.accumulate(sizes, initial=0)):
        return None

    def split(operands: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        return operands[0].split_with_sizes(sizes, dim)

    return dataclasses.replace(slices[0], op=split, outputs=[slot for _, slot in pairs], part=None)

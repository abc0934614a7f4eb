"""Runs an opaque part inside a plan."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge
from torch.distributed.tensor import DTensor

from shardplan import trees
from shardplan.capture.part import Part, in_order_of
from shardplan.capture.tape import TensorType
from shardplan.errors import ShardplanError
from shardplan.host_operands import host_operands
from shardplan.layout import Layout, Position, Shape
from shardplan.lending import Lender, local_of, with_marks
from shardplan.randomness import SeedBackward, derive_seed, seeded, torch_generators
from shardplan.runtime.boundary import layout_of
from shardplan.runtime.call import Rank
from shardplan.runtime.instructions import Frame, Instruction
from shardplan.runtime.versions import version_of
from shardplan.v1 import plan_pb2


class Outgrown(ShardplanError):
    """A part did what its trial runs never showed. Every rank raises it at the same point."""

    def __init__(self, part: Part, what: str, may_restart: bool) -> None:
        super().__init__(
            f"{part.label} runs eagerly inside the plan, but {what}. Name the module that calls it "
            'in opaque=, or pass opaque={"": "whole"} to run the whole model eagerly'
        )
        self.part, self.what, self.may_restart = part, what, may_restart


class _PartLender(Lender):
    def __init__(self, part: Part, loans: dict[int, torch.Tensor]) -> None:
        self._part, self._loans = part, loans

    def lend(self, stored: torch.Tensor) -> torch.Tensor:
        if id(stored) in self._loans:
            return self._loans[id(stored)]
        if isinstance(stored, DTensor) and isinstance(stored, torch.nn.Parameter):
            raise Outgrown(self._part, "it reads a parameter that is not its own", False)
        return local_of(stored)


@dataclass(kw_only=True)
class RunPart(Instruction):
    part: Part
    node: int
    rank: Rank
    # Of the whole node, on this rank.
    result_shapes: Sequence[Shape]
    # The mesh axes that split its rows.
    axes: tuple[int, ...]
    grad_enabled: bool
    # It draws from a seed of its own, and not from the generators as they are.
    is_seeded: bool
    is_random: bool
    gathered_again: Sequence[int]

    def run(self, frame: Frame) -> None:
        part, behaviour = self.part, self.part.behaviour
        operands = [frame.slots[slot] for slot in self.inputs]
        coordinates = self.rank.position.coordinates
        seed = derive_seed(frame.seed, self.node, [coordinates[axis] for axis in self.axes])
        frame.has_effects |= behaviour.has_effects
        with contextlib.ExitStack() as stack:
            stack.enter_context(
                torch.set_grad_enabled(self.grad_enabled and torch.is_grad_enabled())
            )
            stack.enter_context(host_operands())
            if self.is_seeded:
                stack.enter_context(seeded(torch_generators(self.rank.device), seed))
            results, problem = self._call(operands, frame)
            if self.axes and behaviour.reads_data:
                results, problem = self._reconcile(operands, results, problem)
        if problem:
            raise Outgrown(part, problem, not frame.has_effects)
        trained = [index for index, result in enumerate(results) if result.requires_grad]
        if behaviour.draws_in_backward and trained:
            seeding = SeedBackward.apply(seed, *(results[index] for index in trained))
            for index, result in zip(trained, seeding, strict=True):
                results[index] = result
        frame.slots.update(zip(self.outputs, results, strict=True))
        for slot in self.gathered_again:
            frame.copies.note_use(slot, results)

    def _call(self, operands: list[torch.Tensor], frame: Frame) -> tuple[list[torch.Tensor], str]:
        """Its results, and how they are not as planned."""
        part, behaviour = self.part, self.part.behaviour
        kinds = part.argument_types
        given = list(map(in_order_of, operands, kinds))
        for index in behaviour.written_arguments:
            given[index] = given[index].clone()
        loans = list(map(with_marks, operands[len(kinds) :], part.parameters))
        versions = list(map(version_of, (*given, *loans)))
        lender = _PartLender(part, dict(zip(map(id, part.parameters), loans, strict=True)))
        leaves, form = trees.flatten(part.call(part.bind(given, frame.evaluate), lender))
        written = {i for i, t in enumerate((*given, *loans)) if version_of(t) != versions[i]}
        # A write through .data leaves no mark, and may come only in a later call.
        for index in () if self.axes else range(len(loans)):
            store_written(part.parameters[index], loans[index], self.rank.position)
        results = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        results += [given[index] for index in behaviour.written_arguments]
        if part.has_anchor:
            results.append(
                torch.zeros(self.result_shapes[-1], dtype=torch.float32, device=self.rank.device)
            )
        expected = {
            *behaviour.written_arguments,
            *(len(given) + i for i in behaviour.written_parameters),
        }
        if not written <= expected:
            frame.has_effects = True
            return results, "it writes to an argument or a parameter"
        return results, self._difference(leaves, form, results)

    def _difference(self, leaves: list[Any], form: trees.Form, results: list[torch.Tensor]) -> str:
        planned = self.part.behaviour
        if form != planned.result_form or not all(
            isinstance(leaf, torch.Tensor) and leaf.dtype == kind.dtype
            if isinstance(kind, TensorType)
            else trees.same_constant(leaf, kind)
            for leaf, kind in zip(leaves, planned.results, strict=True)
        ):
            return "it returns other kinds of values than it did at first"
        for result, shape in zip(results, self.result_shapes, strict=True):
            if result.shape != shape:
                return f"it returns the shape {list(result.shape)} where the plan has {list(shape)}"
        return ""

    def _reconcile(
        self, operands: list[torch.Tensor], results: list[torch.Tensor], problem: str
    ) -> tuple[list[torch.Tensor], str]:
        """Ranks with other rows may have taken other paths, as when an expert gets no token here.
        What has a gradient on any rank must have one on all, or their collectives would differ."""
        reached = _reached(results, operands)
        trained = [False] * len(self.outputs) if problem else [r.requires_grad for r in results]
        flags = torch.tensor([*reached, *trained, bool(problem)], device=self.rank.device).int()
        *anywhere, failed = self.rank.all_reduce(flags, self.axes, "max").tolist()
        if failed:
            return results, problem or "its results on another rank are not as planned"
        lacking = [
            o
            for o, here, some in zip(operands, reached, anywhere, strict=False)
            if some and not here
        ]
        tied = [index for index, some in enumerate(anywhere[len(operands) :]) if some]
        if lacking and tied:
            made = _Tie.apply(len(tied), *(results[index] for index in tied), *lacking)
            for index, result in zip(tied, made, strict=True):
                results[index] = result
        return results, ""


def run_part(
    part: Part,
    strategy: plan_pb2.Strategy,
    node: int,
    shapes: Sequence[Shape],
    rank: Rank,
    gathered_again: Sequence[int],
    ends: dict[str, Any],
) -> RunPart:
    layouts, behaviour = list(map(Layout.parse, strategy.outputs)), part.behaviour
    axes = tuple(sorted(layouts[0].split_axes))
    # A module's next path may draw, though its trials did not.
    may_draw = behaviour.draws or (part.is_module and behaviour.reads_data)
    is_seeded = may_draw and (bool(axes) or ends["repeats"] or not part.is_module)
    return RunPart(
        part=part,
        node=node,
        rank=rank,
        result_shapes=[
            a.local_shape(s, rank.position) for a, s in zip(layouts, shapes, strict=True)
        ],
        axes=axes,
        grad_enabled=strategy.grad_enabled,
        is_seeded=is_seeded,
        is_random=is_seeded or behaviour.draws_in_backward,
        gathered_again=gathered_again,
        **ends,
    )


@torch.no_grad()
def store_written(stored: torch.Tensor, loan: torch.Tensor, position: Position) -> None:
    """Keeps this rank's part of what forward wrote into a whole copy of a parameter."""
    local, mesh = local_of(stored), getattr(stored, "device_mesh", None)
    part = (loan if mesh is None else layout_of(stored, mesh).shard(loan, position)).detach()
    if part.data_ptr() == local.data_ptr():
        return
    # A copy in a narrower dtype must not round what was left alone.
    is_cast = part.dtype != local.dtype
    local.data.copy_(torch.where(part == local.to(part.dtype), local, part) if is_cast else part)


def _reached(results: Sequence[torch.Tensor], operands: Sequence[torch.Tensor]) -> list[bool]:
    """Which operands backward will come to."""
    ends = [get_gradient_edge(o)[:2] if o.requires_grad else None for o in operands]
    stops = {end[0] for end in ends if end}
    pending: list[Any] = [
        get_gradient_edge(result)[:2] for result in results if result.requires_grad
    ]
    edges = set(pending)
    while pending:
        node, _ = pending.pop()
        following = (
            {edge for edge in node.next_functions if edge[0]} if node not in stops else set()
        )
        pending += following - edges
        edges |= following
    return [end in edges for end in ends]


class _Tie(torch.autograd.Function):
    """Passes the first `count` tensors on, and gives the others gradients of 0."""

    @staticmethod
    def forward(ctx: Any, count: int, *tensors: torch.Tensor) -> Any:
        ctx.others = [(t.shape, t.dtype, t.device) for t in tensors[count:]]
        return tuple(tensor.detach() for tensor in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        zeros = [
            torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in ctx.others
        ]
        return None, *grads, *zeros

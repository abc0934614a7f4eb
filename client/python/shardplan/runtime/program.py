"""Lowers a plan to one rank's instructions, for given values of its symbols."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardplan.capture.part import Part
from shardplan.errors import ShardplanError
from shardplan.layout import Layout, Shape
from shardplan.runtime.blocks import as_block
from shardplan.runtime.call import Call, Rank
from shardplan.runtime.fusing import FUSIBLE_OPS, fused
from shardplan.runtime.instructions import (
    Compute,
    Convert,
    Deferred,
    Fetch,
    FinishGather,
    Instruction,
    MarkFinish,
    MarkStart,
    StartGather,
    assign_frees,
)
from shardplan.runtime.loops import Loop, RunLoop
from shardplan.runtime.opaque import run_part
from shardplan.runtime.parameters import Bucket, ParameterEdge
from shardplan.runtime.rewrites import may_draw_unannounced
from shardplan.runtime.route import Route
from shardplan.runtime.schedule import (
    WORK,
    Kind,
    Schedule,
    is_cast,
    is_parameter,
    operand_slot,
    redistribution_in,
    results_of,
)
from shardplan.runtime.strategy import LocalOp, bind_node
from shardplan.runtime.symbols import argument_symbols, data_symbols, tensor_shape
from shardplan.runtime.training_loops import RunTrainingLoop
from shardplan.sizes import symbols_in
from shardplan.summary import OPAQUE_OP
from shardplan.transport.move import Move, moves_of
from shardplan.v1 import plan_pb2

BindNode = Callable[[plan_pb2.Plan, int, Rank], LocalOp]


@dataclass(frozen=True)
class Program:
    """Slot t holds Plan.tensors[t]; those after them hold Plan.redistributions."""

    instructions: Sequence[Instruction]
    # Edges that are gathered again, in the order in which backward needs them.
    backward_gathers: Sequence[Bucket]
    draws_random_numbers: bool

    @functools.cached_property
    def read_again(self) -> set[int]:
        return {edge.tensor for bucket in self.backward_gathers for edge in bucket}


def operand_layout(plan: plan_pb2.Plan, operand: plan_pb2.Operand) -> Layout:
    if operand.redistribution < 0:
        return Layout.parse(plan.types[plan.tensors[operand.tensor]].layout)
    conversion = plan.conversions[plan.redistributions[operand.redistribution].conversion]
    return Layout.parse(conversion.to)


def lower(
    plan: plan_pb2.Plan, rank: Rank, parts: Mapping[str, Part], bind: BindNode = bind_node
) -> Program:
    """`parts` are by the name of their node."""
    lowering = _Lowering(plan, rank, parts, bind)
    results = {operand_slot(plan, operand) for operand in results_of(plan)}
    stretches = list(lowering.stretches())
    readers = collections.Counter(results)
    readers.update(slot for _, steps in stretches for step in steps for slot in step.inputs)
    stretches = [(block, list(fused(steps, readers))) for block, steps in stretches]
    everything = [step for _, steps in stretches for step in steps]
    assign_frees(everything, results)
    instructions: list[Instruction] = []
    for block, steps in stretches:
        instructions += as_block(plan, block, steps, lowering.buffers)
    draws = any(getattr(step, "is_random", False) for step in everything)
    return Program(instructions, lowering.backward_gathers, draws)


def _moves(
    conversion: plan_pb2.Conversion, shape: Shape
) -> tuple[tuple[Move, ...], tuple[Move, ...]]:
    return (
        moves_of(conversion.steps, getattr(conversion, "from"), shape),
        moves_of(conversion.backward_steps, conversion.to_gradient, shape),
    )


def _count_edges(plan: plan_pb2.Plan) -> collections.Counter[int]:
    """By tensor, the forms that are made straight from it."""
    operands = [*(o for node in plan.nodes for o in node.operands), *results_of(plan)]
    counts = collections.Counter({o.tensor for o in operands if o.redistribution < 0})
    counts.update(edge.tensor for edge in plan.redistributions if edge.source < 0)
    return counts


class _Lowering:
    def __init__(
        self, plan: plan_pb2.Plan, rank: Rank, parts: Mapping[str, Part], bind: BindNode
    ) -> None:
        self._plan, self._rank, self._parts, self._bind = plan, rank, parts, bind
        self._from_data = data_symbols(plan)
        self._edge_counts = _count_edges(plan)
        self._types = [plan.types[index] for index in plan.tensors]
        self._ops: dict[tuple[int, ...], LocalOp] = {}
        self._calls: dict[tuple[int, ...], Call] = {}
        kinds = (plan_pb2.TensorType.BUFFER, plan_pb2.TensorType.CONSTANT)
        self.buffers = {t for t, kind in enumerate(self._types) if kind.kind in kinds}
        self._schedule = schedule = Schedule.of(plan)
        again = [
            schedule.buckets[a.subject] for a in schedule.backward if a.kind == Kind.FINISH_GATHER
        ]
        self._gathered_again = {slot for slots in again for slot in slots}
        self._edge = functools.cache(self._make_edge)
        self._buckets = [tuple(map(self._edge, slots)) for slots in schedule.buckets]
        self.backward_gathers = [tuple(map(self._edge, slots)) for slots in again]
        self._fetched: set[int] = set()

    def stretches(self) -> Iterator[tuple[int, list[Instruction]]]:
        """The instructions in order. Each stretch comes with its block, or -1."""
        plan, recomputed, marks = self._plan, set(self._plan.recomputed_blocks), self._marks()
        stretch: list[Instruction] = []
        # What follows a node goes with the next.
        waiting: list[Instruction] = []
        block = -1
        for kind, subject in self._schedule.forward:
            if kind == Kind.START_GATHER:
                waiting.append(StartGather(bucket=self._buckets[subject]))
            elif kind == Kind.FINISH_GATHER:
                waiting.append(FinishGather())
            else:
                work = self._work(kind, subject, recomputed)
                # Marks come after the gathers, and so find the parameters there.
                waiting += [*marks.pop(), *self._fetches(work.inputs), work]
                if kind != Kind.REDISTRIBUTE:
                    here = plan.nodes[subject].block if kind == Kind.RUN_NODE else -1
                    if here != block:
                        yield block, stretch
                        stretch, block = [], here
                    stretch += waiting
                    waiting = []
        yield block, stretch
        waiting += marks.pop()
        yield -1, [*waiting, *self._fetches([operand_slot(plan, o) for o in results_of(plan)])]

    def _marks(self) -> list[list[Instruction]]:
        """What goes between forward's nodes and redistributions, last first. Autograd runs the
        newest node first, so a mark there is reached at the mirrored place in backward."""
        marks: list[list[Instruction]] = [[]]
        for kind, subject in self._schedule.backward:
            if kind in WORK:
                marks.append([])
            elif kind in (Kind.START_REDUCTION, Kind.FINISH_REDUCTION):
                mark = MarkStart if kind == Kind.START_REDUCTION else MarkFinish
                marks[-1].insert(0, mark(bucket=self._buckets[subject]))
        count = sum(action.kind in WORK for action in self._schedule.forward)
        return marks if self._schedule.backward else [[] for _ in range(count + 1)]

    def _work(self, kind: int, subject: int, recomputed: set[int]) -> Instruction:
        plan = self._plan
        if kind == Kind.RUN_NODE:
            node = plan.nodes[subject]
            return self._compute(subject, node, node.block in recomputed and not node.kept)
        if kind == Kind.REDISTRIBUTE:
            return self._convert(subject)
        if kind != Kind.RUN_LOOP:
            raise ShardplanError("the plan's program needs a newer shardplan package")
        region = plan.chunking.regions[plan.chunking.steps[subject].region]
        inputs = [operand_slot(plan, port) for port in region.inputs]
        outputs, loop = [port.tensor for port in region.outputs], Loop(plan, region, self._rank)
        if plan.options.inference:
            return RunLoop(inputs=inputs, outputs=outputs, loop=loop)
        return RunTrainingLoop(
            inputs=inputs,
            outputs=outputs,
            loop=loop,
            loss=region.losses[0] if region.losses else None,
            gathered_again=[slot for slot in inputs if slot in self._gathered_again],
        )

    def _shape(self, tensor: int) -> Shape:
        return tensor_shape(self._types[tensor], self._rank.symbols)

    def _has_data_size(self, tensors: Sequence[int]) -> bool:
        sizes = (size for t in tensors if self._from_data for size in self._types[t].symbolic_shape)
        return any(symbols_in(size) & self._from_data for size in sizes)

    def _rank_with(self, symbols: Mapping[str, int]) -> Rank:
        """A size that its op has yet to decide counts as planned."""
        return dataclasses.replace(self._rank, symbols={**self._rank.symbols, **symbols})

    def _compute(self, index: int, node: plan_pb2.PlanNode, repeats: bool) -> Instruction:
        plan, strategy = self._plan, self._plan.strategies[node.strategy]
        name, inputs = plan.names.nodes[index], [operand_slot(plan, o) for o in node.operands]
        ends: dict[str, Any] = {"inputs": inputs, "outputs": list(node.outputs), "repeats": repeats}
        again = [] if repeats else [slot for slot in inputs if slot in self._gathered_again]
        if strategy.op == OPAQUE_OP:
            shapes = list(map(self._shape, node.outputs))
            return run_part(self._parts[name], strategy, index, shapes, self._rank, again, ends)
        announced = any(rewrite.kind == rewrite.RANDOM for rewrite in strategy.rewrites)
        is_random = announced or may_draw_unannounced(strategy)

        def compute(op: LocalOp, rank: Rank) -> Compute:
            return Compute(
                op=op,
                label=f"node '{name}' ({strategy.op}, {strategy.name})",
                rank=rank,
                node=index,
                grad_enabled=strategy.grad_enabled,
                is_random=is_random,
                gathered_again=again,
                **ends,
            )

        def at_these_sizes(symbols: Mapping[str, int]) -> Compute:
            rank = self._rank_with(symbols)
            return compute(self._bind(plan, index, rank), rank)

        tensors = [*(operand.tensor for operand in node.operands), *node.outputs]
        if self._from_data and (
            self._has_data_size(tensors) or argument_symbols(strategy) & self._from_data
        ):
            shows = [
                (size, result, dim)
                for result, tensor in enumerate(node.outputs)
                for dim, size in enumerate(self._types[tensor].symbolic_shape)
                if size in self._from_data
            ]
            return Deferred(
                make=at_these_sizes, node=index, shows=shows, is_random=is_random, **ends
            )
        key = (node.strategy, *(plan.tensors[tensor] for tensor in tensors))
        if key not in self._ops:
            self._ops[key] = self._bind(plan, index, self._rank)
        step = compute(self._ops[key], self._rank)
        if strategy.op in FUSIBLE_OPS and not strategy.rewrites:
            if key not in self._calls:
                self._calls[key] = Call(strategy, self._rank, [self._shape(tensors[0])], [])
            step.call = self._calls[key]
        return step

    def _convert(self, index: int) -> Instruction:
        edge = self._plan.redistributions[index]
        kind, conversion = self._types[edge.tensor], self._plan.conversions[edge.conversion]
        source = edge.tensor if edge.source < 0 else len(self._types) + edge.source
        ends: dict[str, Any] = {
            "inputs": [source],
            "outputs": [len(self._types) + index],
            "repeats": edge.recomputed,
        }

        def convert(symbols: Mapping[str, int]) -> Instruction:
            shape = tensor_shape(kind, self._rank_with(symbols).symbols)
            return Convert(route=Route(*_moves(conversion, shape)), **ends)

        return Deferred(make=convert, **ends) if self._has_data_size([edge.tensor]) else convert({})

    def _fetches(self, slots: Sequence[int]) -> Iterator[Instruction]:
        for slot in slots:
            if slot not in self._fetched and is_parameter(self._plan, slot):
                self._fetched.add(slot)
                yield Fetch(outputs=[slot], edge=self._edge(slot))

    def _make_edge(self, slot: int) -> ParameterEdge:
        plan, redistribution = self._plan, redistribution_in(self._plan, slot)
        tensor = slot if redistribution is None else redistribution.tensor
        kind, shape = self._types[tensor], self._shape(tensor)
        forward: tuple[Move, ...] = ()
        layout, backward = kind.layout, forward
        if redistribution is not None:
            conversion = plan.conversions[redistribution.conversion]
            layout, (forward, backward) = conversion.to, _moves(conversion, shape)
        dtype, reduce_dtype = getattr(torch, kind.dtype), plan.options.reduce_dtype
        route = Route(
            forward,
            backward,
            dtype if redistribution is not None and is_cast(kind) else None,
            getattr(torch, reduce_dtype) if reduce_dtype and backward else None,
        )
        local_shape = Layout.parse(layout).local_shape(shape, self._rank.position)
        again, is_only = slot in self._gathered_again, self._edge_counts[tensor] == 1
        held = redistribution is not None and redistribution.held
        return ParameterEdge(
            tensor, slot, route, shape, local_shape, dtype, kind.requires_grad, again, is_only, held
        )

"""Lowers a plan to one rank's instructions, for given values of its symbols."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from shardplan.chunking_loops import Loop, RunLoop
from shardplan.layout import Layout, Shape
from shardplan.runtime.buckets import Buckets
from shardplan.runtime.call import Call, Rank
from shardplan.runtime.instructions import (
    Compute,
    Convert,
    Fetch,
    Instruction,
    RecomputedBlock,
    assign_frees,
)
from shardplan.runtime.parameters import Bucket, ParameterEdge
from shardplan.runtime.route import Route
from shardplan.runtime.strategy import LocalOp, bind_strategy
from shardplan.sizes import evaluate
from shardplan.transport.move import Move, moves_of
from shardplan.v1 import chunk_pb2, plan_pb2


@dataclass(frozen=True)
class Program:
    """Slot t holds Plan.tensors[t]; those after them hold Plan.redistributions."""

    instructions: Sequence[Instruction]
    # Edges that are gathered again, in the order in which backward needs them.
    backward_gathers: Sequence[Bucket]
    draws_random_numbers: bool


def tensor_shape(kind: plan_pb2.TensorType, symbols: Mapping[str, int]) -> Shape:
    return tuple(int(evaluate(size, symbols)) for size in kind.symbolic_shape) or tuple(kind.shape)


def operand_slot(plan: plan_pb2.Plan, operand: plan_pb2.Operand | chunk_pb2.ChunkPort) -> int:
    if operand.redistribution < 0:
        return operand.tensor
    return len(plan.tensors) + operand.redistribution


def operand_layout(plan: plan_pb2.Plan, operand: plan_pb2.Operand) -> Layout:
    if operand.redistribution < 0:
        return Layout.parse(plan.types[plan.tensors[operand.tensor]].layout)
    conversion = plan.conversions[plan.redistributions[operand.redistribution].conversion]
    return Layout.parse(conversion.to)


def lower(plan: plan_pb2.Plan, rank: Rank) -> Program:
    lowering = _Lowering(plan, rank)
    blocks = lowering.blocks()
    kept = {operand_slot(plan, operand) for operand in _results(plan)}
    everything = [step for _, steps in blocks for step in steps]
    assign_frees(everything, kept)
    buckets = Buckets(plan, blocks)
    instructions = buckets.chain_prefetches()
    openings = buckets.openings()
    for recomputed, steps in blocks:
        body: list[Instruction] = []
        for step in steps:
            if isinstance(step, Fetch) and step.edge in openings:
                body.append(openings[step.edge])
            body.append(step)
        if recomputed:
            body = [
                RecomputedBlock(body=body, buffers=lowering.buffers, device_type=rank.device.type)
            ]
        instructions += body
    draws = any(isinstance(step, Compute) and step.is_random for step in everything)
    return Program(instructions, buckets.backward_gathers(), draws)


def _results(plan: plan_pb2.Plan) -> list[plan_pb2.Operand]:
    operands = [*plan.outputs, *(write.source for write in plan.writes)]
    return [operand for operand in operands if operand.tensor >= 0]


class _Lowering:
    def __init__(self, plan: plan_pb2.Plan, rank: Rank) -> None:
        self._plan, self._rank = plan, rank
        self._types = [plan.types[index] for index in plan.tensors]
        self._ops: dict[tuple[int, ...], LocalOp] = {}
        self._ready: set[int] = set()
        self._gathered_again: set[int] = set()
        self.buffers = {t for t, kind in enumerate(self._types) if kind.kind == kind.BUFFER}

    def blocks(self) -> list[tuple[bool, list[Instruction]]]:
        """The program in stretches, each with whether it is a recomputed block."""
        plan, recomputed = self._plan, set(self._plan.recomputed_blocks)
        blocks: list[tuple[bool, list[Instruction]]] = []
        if plan.HasField("chunking"):
            blocks.append((False, [i for step in plan.chunking.steps for i in self._chunked(step)]))
        for index, node in enumerate(() if blocks else plan.nodes):
            repeats = node.block in recomputed
            if index == 0 or node.block != plan.nodes[index - 1].block:
                blocks.append((repeats, []))
            steps = blocks[-1][1]
            for operand in node.operands:
                steps += self._provide(operand.tensor, operand.redistribution)
            steps.append(self._compute(index, node, repeats))
        last = [step for o in _results(plan) for step in self._provide(o.tensor, o.redistribution)]
        return [*blocks, (False, last)]

    def _shape(self, tensor: int) -> Shape:
        return tensor_shape(self._types[tensor], self._rank.symbols)

    def _chunked(self, step: chunk_pb2.ChunkStep) -> Iterator[Instruction]:
        plan = self._plan
        if step.HasField("redistribution"):
            index = step.redistribution
            yield from self._provide(plan.redistributions[index].tensor, index)
        elif step.HasField("node"):
            for operand in plan.nodes[step.node].operands:
                yield from self._provide(operand.tensor, operand.redistribution)
            yield self._compute(step.node, plan.nodes[step.node], repeats=False)
        else:
            region = plan.chunking.regions[step.region]
            for port in region.inputs:
                yield from self._provide(port.tensor, port.redistribution)
            yield RunLoop(
                inputs=[operand_slot(plan, port) for port in region.inputs],
                outputs=[port.tensor for port in region.outputs],
                loop=Loop(plan.chunking, step.region, self._bind, self._types),
            )

    def _bind(self, index: int, adapt: Callable[[Call], None] | None = None) -> LocalOp:
        node = self._plan.nodes[index]
        inputs = [self._shape(operand.tensor) for operand in node.operands]
        outputs = list(map(self._shape, node.outputs))
        strategy = self._plan.strategies[node.strategy]
        return bind_strategy(strategy, inputs, outputs, self._rank, adapt)

    def _compute(self, index: int, node: plan_pb2.PlanNode, repeats: bool) -> Compute:
        plan, strategy = self._plan, self._plan.strategies[node.strategy]
        tensors = [operand.tensor for operand in node.operands]
        key = (node.strategy, *(plan.tensors[tensor] for tensor in (*tensors, *node.outputs)))
        if key not in self._ops:
            self._ops[key] = self._bind(index)
        inputs = [operand_slot(plan, operand) for operand in node.operands]
        return Compute(
            inputs=inputs,
            outputs=list(node.outputs),
            repeats=repeats,
            op=self._ops[key],
            label=f"node '{plan.names.nodes[index]}' ({strategy.op}, {strategy.name})",
            rank=self._rank,
            node=index,
            grad_enabled=strategy.grad_enabled,
            is_random=any(rewrite.kind == rewrite.RANDOM for rewrite in strategy.rewrites),
            gathered_again=[] if repeats else [s for s in inputs if s in self._gathered_again],
        )

    def _provide(self, tensor: int, redistribution: int) -> Iterator[Instruction]:
        """The instructions still needed to fill an operand's slot."""
        kind = self._types[tensor]
        slot = tensor if redistribution < 0 else len(self._types) + redistribution
        if slot in self._ready:
            return
        self._ready.add(slot)
        if redistribution < 0:
            if kind.kind == kind.PARAMETER:
                yield self._fetch(tensor, slot, (), (), kind.layout, gather_again=False)
            return
        edge = self._plan.redistributions[redistribution]
        conversion, shape = self._plan.conversions[edge.conversion], self._shape(tensor)
        forward = moves_of(conversion.steps, getattr(conversion, "from"), shape)
        backward = moves_of(conversion.backward_steps, conversion.to_gradient, shape)
        if kind.kind == kind.PARAMETER and edge.source < 0:
            again = edge.gather_again or edge.recomputed
            yield self._fetch(tensor, slot, forward, backward, conversion.to, gather_again=again)
            return
        yield from self._provide(tensor, edge.source)
        source = tensor if edge.source < 0 else len(self._types) + edge.source
        route = Route(forward, backward)
        yield Convert(inputs=[source], outputs=[slot], repeats=edge.recomputed, route=route)

    def _fetch(
        self,
        tensor: int,
        slot: int,
        forward: tuple[Move, ...],
        backward: tuple[Move, ...],
        layout: str,
        gather_again: bool,
    ) -> Fetch:
        kind, reduce_dtype = self._types[tensor], self._plan.options.reduce_dtype
        dtype = getattr(torch, kind.dtype)
        route = Route(
            forward,
            backward,
            dtype if kind.stored_dtype not in ("", kind.dtype) else None,
            getattr(torch, reduce_dtype) if reduce_dtype and backward else None,
        )
        shape = self._shape(tensor)
        local_shape = Layout.parse(layout).local_shape(shape, self._rank.position)
        again = gather_again and route.changes_values
        if again:
            self._gathered_again.add(slot)
        edge = ParameterEdge(
            tensor, slot, route, shape, local_shape, dtype, kind.requires_grad, again
        )
        return Fetch(outputs=[slot], edge=edge)

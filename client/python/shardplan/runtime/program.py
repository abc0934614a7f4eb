"""Lowers a plan to one rank's instructions, for given values of its symbols."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardplan.capture.part import Part
from shardplan.layout import Layout, Shape
from shardplan.runtime.buckets import Buckets
from shardplan.runtime.call import Rank
from shardplan.runtime.instructions import (
    Compute,
    Convert,
    Deferred,
    Fetch,
    Instruction,
    RecomputedBlock,
    assign_frees,
)
from shardplan.runtime.loops import Loop, RunLoop
from shardplan.runtime.opaque import run_part
from shardplan.runtime.parameters import Bucket, ParameterEdge
from shardplan.runtime.rewrites import may_draw_unannounced
from shardplan.runtime.route import Route
from shardplan.runtime.strategy import LocalOp, bind_node
from shardplan.runtime.symbols import argument_symbols, data_symbols, tensor_shape
from shardplan.sizes import symbols_in
from shardplan.summary import OPAQUE_OP
from shardplan.transport.move import Move, moves_of
from shardplan.v1 import chunk_pb2, plan_pb2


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


def operand_slot(plan: plan_pb2.Plan, operand: plan_pb2.Operand | chunk_pb2.ChunkPort) -> int:
    if operand.redistribution < 0:
        return operand.tensor
    return len(plan.tensors) + operand.redistribution


def operand_layout(plan: plan_pb2.Plan, operand: plan_pb2.Operand) -> Layout:
    if operand.redistribution < 0:
        return Layout.parse(plan.types[plan.tensors[operand.tensor]].layout)
    conversion = plan.conversions[plan.redistributions[operand.redistribution].conversion]
    return Layout.parse(conversion.to)


def lower(plan: plan_pb2.Plan, rank: Rank, parts: Mapping[str, Part]) -> Program:
    """`parts` are by the name of their node."""
    lowering = _Lowering(plan, rank, parts)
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
            body = [RecomputedBlock(body=body, buffers=lowering.buffers)]
        instructions += body
    draws = any(getattr(step, "is_random", False) for step in everything)
    return Program(instructions, buckets.backward_gathers(), draws)


def _results(plan: plan_pb2.Plan) -> list[plan_pb2.Operand]:
    operands = [*plan.outputs, *(write.source for write in plan.writes)]
    return [operand for operand in operands if operand.tensor >= 0]


def _moves(
    conversion: plan_pb2.Conversion, shape: Shape
) -> tuple[tuple[Move, ...], tuple[Move, ...]]:
    return (
        moves_of(conversion.steps, getattr(conversion, "from"), shape),
        moves_of(conversion.backward_steps, conversion.to_gradient, shape),
    )


def _count_edges(plan: plan_pb2.Plan) -> collections.Counter[int]:
    """By tensor, the forms that are made straight from it."""
    operands = [*(o for node in plan.nodes for o in node.operands), *_results(plan)]
    counts = collections.Counter({o.tensor for o in operands if o.redistribution < 0})
    counts.update(edge.tensor for edge in plan.redistributions if edge.source < 0)
    return counts


class _Lowering:
    def __init__(self, plan: plan_pb2.Plan, rank: Rank, parts: Mapping[str, Part]) -> None:
        self._plan, self._rank, self._parts = plan, rank, parts
        self._from_data = data_symbols(plan)
        self._edge_counts = _count_edges(plan)
        self._types = [plan.types[index] for index in plan.tensors]
        self._ops: dict[tuple[int, ...], LocalOp] = {}
        self._ready: set[int] = set()
        self._gathered_again: set[int] = set()
        kinds = (plan_pb2.TensorType.BUFFER, plan_pb2.TensorType.CONSTANT)
        self.buffers = {t for t, kind in enumerate(self._types) if kind.kind in kinds}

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
                loop=Loop(plan, region, self._rank),
            )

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
            return compute(bind_node(plan, index, rank), rank)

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
            self._ops[key] = bind_node(plan, index, self._rank)
        return compute(self._ops[key], self._rank)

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
        conversion = self._plan.conversions[edge.conversion]
        forward, backward = _moves(conversion, self._shape(tensor))
        if kind.kind == kind.PARAMETER and edge.source < 0:
            again = edge.gather_again or edge.recomputed
            yield self._fetch(tensor, slot, forward, backward, conversion.to, gather_again=again)
            return
        yield from self._provide(tensor, edge.source)
        source = tensor if edge.source < 0 else len(self._types) + edge.source
        ends: dict[str, Any] = {"inputs": [source], "outputs": [slot], "repeats": edge.recomputed}
        if not self._has_data_size([tensor]):
            yield Convert(route=Route(forward, backward), **ends)
            return

        def convert(symbols: Mapping[str, int]) -> Instruction:
            shape = tensor_shape(kind, self._rank_with(symbols).symbols)
            return Convert(route=Route(*_moves(conversion, shape)), **ends)

        yield Deferred(make=convert, **ends)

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
        is_only = self._edge_counts[tensor] == 1
        edge = ParameterEdge(
            tensor, slot, route, shape, local_shape, dtype, kind.requires_grad, again, is_only
        )
        return Fetch(outputs=[slot], edge=edge)

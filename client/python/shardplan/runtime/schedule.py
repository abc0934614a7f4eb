"""A plan's program as plain lists of actions. See Program in plan.proto."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from shardplan.v1 import chunk_pb2, plan_pb2

Kind = plan_pb2.Program.Action
WORK = (Kind.RUN_NODE, Kind.REDISTRIBUTE, Kind.RUN_LOOP)


class Action(NamedTuple):
    kind: int
    subject: int


@dataclass
class Schedule:
    forward: list[Action]
    backward: list[Action]
    # Each has slots.
    buckets: list[list[int]]

    @staticmethod
    def of(plan: plan_pb2.Plan) -> Schedule:
        if not plan.HasField("program"):
            return _op_by_op(plan)
        program = plan.program
        return Schedule(
            _spelt_out(program.forward, 1),
            _spelt_out(program.backward, -1),
            [list(bucket.slots) for bucket in program.buckets],
        )


def operand_slot(plan: plan_pb2.Plan, operand: plan_pb2.Operand | chunk_pb2.ChunkPort) -> int:
    if operand.redistribution < 0:
        return operand.tensor
    return len(plan.tensors) + operand.redistribution


def results_of(plan: plan_pb2.Plan) -> list[plan_pb2.Operand]:
    operands = [*plan.outputs, *(write.source for write in plan.writes)]
    return [operand for operand in operands if operand.tensor >= 0]


def redistribution_in(plan: plan_pb2.Plan, slot: int) -> plan_pb2.Redistribution | None:
    return None if slot < len(plan.tensors) else plan.redistributions[slot - len(plan.tensors)]


def is_parameter(plan: plan_pb2.Plan, slot: int) -> bool:
    """As it is stored, or converted straight from that."""
    edge = redistribution_in(plan, slot)
    return _type_in(plan, slot).kind == plan_pb2.TensorType.PARAMETER and (
        edge is None or edge.source < 0
    )


def is_cast(kind: plan_pb2.TensorType) -> bool:
    return kind.stored_dtype not in ("", kind.dtype)


def _type_in(plan: plan_pb2.Plan, slot: int) -> plan_pb2.TensorType:
    edge = redistribution_in(plan, slot)
    tensor: int = slot if edge is None else edge.tensor
    kind: plan_pb2.TensorType = plan.types[plan.tensors[tensor]]
    return kind


def _spelt_out(runs: Iterable[plan_pb2.Program.Action], direction: int) -> list[Action]:
    return [
        Action(
            run.kind, run.subject + (offset if run.kind == Kind.RECOMPUTE else direction * offset)
        )
        for run in runs
        for offset in range(run.more + 1)
    ]


def _op_by_op(plan: plan_pb2.Plan) -> Schedule:
    """For format 1, which has no program. Each op's parameters travel by themselves."""
    work, made = list(_work_in_order(plan)), Schedule([], [], [])

    def add_series(wanted: Iterable[tuple[int, list[int]]]) -> dict[int, int]:
        """By the work that is the first to need it, a bucket."""
        seen: set[int] = set()
        series = {}
        for index, slots in wanted:
            if new := [slot for slot in dict.fromkeys(slots) if slot not in seen]:
                seen.update(new)
                series[index] = len(made.buckets)
                made.buckets.append(new)
        return series

    def is_gathered(slot: int, *, again: bool = False) -> bool:
        edge = redistribution_in(plan, slot)
        if edge is None or (again and not (edge.gather_again or edge.recomputed)):
            return False
        return bool(plan.conversions[edge.conversion].steps) or is_cast(_type_in(plan, slot))

    reads = [[slot for slot in slots if is_parameter(plan, slot)] for _, slots in work]
    gathers = add_series((i, list(filter(is_gathered, slots))) for i, slots in enumerate(reads))
    made.forward += [Action(Kind.START_GATHER, 0)] * bool(gathers)
    for index, (action, _) in enumerate(work):
        if index in gathers:
            made.forward.append(Action(Kind.FINISH_GATHER, gathers[index]))
            made.forward += [Action(Kind.START_GATHER, gathers[index] + 1)] * (
                gathers[index] + 1 < len(gathers)
            )
        made.forward += [action] if action else []
    if plan.options.inference:
        return made
    reductions = add_series(
        (i, [slot for slot in slots if _type_in(plan, slot).requires_grad])
        for i, slots in enumerate(reads)
    )
    in_flight: list[Action] = []
    for index, (action, _) in reversed(list(enumerate(work))):
        made.backward += [action] if action else []
        if index in reductions:
            made.backward += [Action(Kind.START_REDUCTION, reductions[index]), *in_flight]
            in_flight = [Action(Kind.FINISH_REDUCTION, reductions[index])]
    made.backward += in_flight
    # Only their order counts: each finishes at its first use.
    again = add_series(
        (i, [slot for slot in reads[i] if is_gathered(slot, again=True)])
        for i in _in_order_of_backward(plan, [action for action, _ in work])
    )
    made.backward += [Action(Kind.FINISH_GATHER, bucket) for bucket in again.values()]
    return made


def _in_order_of_backward(plan: plan_pb2.Plan, work: list[Action | None]) -> list[int]:
    """A recomputed block runs forward first."""
    recomputed, block = set(plan.recomputed_blocks), -1
    stretches: list[list[int]] = []
    for index, action in reversed(list(enumerate(work))):
        before = block
        block = (
            plan.nodes[action.subject].block if action and action.kind == Kind.RUN_NODE else block
        )
        if block == before and block in recomputed:
            stretches[-1].insert(0, index)
        else:
            stretches.append([index])
    return [index for stretch in stretches for index in stretch]


def _work_in_order(plan: plan_pb2.Plan) -> Iterator[tuple[Action | None, list[int]]]:
    """Each with the slots that it reads. The last is no action, and reads the results."""
    done: set[int] = set()

    def provide(slots: Iterable[int]) -> Iterator[tuple[Action, list[int]]]:
        for slot in slots:
            edge = redistribution_in(plan, slot)
            if edge is not None and slot not in done and not is_parameter(plan, slot):
                done.add(slot)
                source = [edge.tensor if edge.source < 0 else len(plan.tensors) + edge.source]
                yield from provide(source)
                yield Action(Kind.REDISTRIBUTE, slot - len(plan.tensors)), source

    nodes = (chunk_pb2.ChunkStep(node=index) for index in range(len(plan.nodes)))
    for index, step in enumerate(plan.chunking.steps if plan.HasField("chunking") else nodes):
        if step.HasField("redistribution"):
            yield from provide([len(plan.tensors) + step.redistribution])
            continue
        if step.HasField("node"):
            action = Action(Kind.RUN_NODE, step.node)
            slots = [operand_slot(plan, operand) for operand in plan.nodes[step.node].operands]
        else:
            action = Action(Kind.RUN_LOOP, index)
            slots = [operand_slot(plan, port) for port in plan.chunking.regions[step.region].inputs]
        yield from provide(slots)
        yield action, slots
    results = [operand_slot(plan, operand) for operand in results_of(plan)]
    yield from provide(results)
    yield None, results

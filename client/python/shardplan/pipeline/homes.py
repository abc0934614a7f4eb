"""Which stages hold each parameter and buffer, and whether a plan can run with them there."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from shardplan.capture.part import Part
from shardplan.capture.tracer import Trace
from shardplan.errors import InputError
from shardplan.pipeline.stage import Stage
from shardplan.v1 import plan_pb2

# Every stage has a read-only buffer up to this size, since guards and label counts may read it.
_SMALL_BUFFER_BYTES = 4 << 20
# By name.
State = Mapping[str, torch.Tensor]


class _Uses(NamedTuple):
    """By the id of a tensor."""

    stages: dict[int, set[int]]
    written: set[int]
    # Buffers of parts that run eagerly, which may write them on a path that no trial took.
    unseen: set[int]


def parts_by_chunk(plan: plan_pb2.Plan, trace: Trace) -> Iterator[tuple[int, Part]]:
    parts = {node.name: node.op for node in trace.tape.nodes if isinstance(node.op, Part)}
    for index, chunk in enumerate(plan.pipeline.chunks if parts else ()):
        names = (plan.names.nodes[node] for node in chunk.nodes)
        yield from ((index, parts[name]) for name in names if name in parts)


def _buffers_of(part: Part) -> list[torch.Tensor]:
    tables = (member._buffers for member in part.members)
    return [buffer for table in tables for buffer in dict.values(table) if buffer is not None]


def _uses_of(plan: plan_pb2.Plan, trace: Trace, state: State) -> _Uses:
    uses = _Uses(collections.defaultdict(set), set(), set())
    for chunk in plan.pipeline.chunks:
        targets = [plan.names.targets[tensor] for tensor in chunk.tensors]
        for target in filter(state.__contains__, targets):
            uses.stages[id(state[target])].add(chunk.stage)
        writes = (targets[write.target] for write in plan.chunk_plans[chunk.plan].writes)
        uses.written.update(id(state[target]) for target in writes if target in state)
    # A norm's statistics are not among the plan's writes.
    sources = (value.storage.source for value in trace.tape.state if value.storage.is_written)
    uses.written.update(id(source.fetch()) for source in sources if source and source.fetch)
    for index, part in parts_by_chunk(plan, trace):
        for buffer in _buffers_of(part):
            uses.stages[id(buffer)].add(plan.pipeline.chunks[index].stage)
            uses.unseen.add(id(buffer))
        uses.written.update(key for key in part.behaviour.changes if isinstance(key, int))
    return uses


def homes_of(plan: plan_pb2.Plan, trace: Trace, state: State) -> dict[int, tuple[int, ...]]:
    """By id. The first stage has what nothing reads."""
    uses, homes = _uses_of(plan, trace, state), {}
    for tensor in state.values():
        is_constant = not isinstance(tensor, torch.nn.Parameter)
        is_constant &= id(tensor) not in uses.written and id(tensor) not in uses.unseen
        if is_constant and tensor.nbytes <= _SMALL_BUFFER_BYTES:
            homes[id(tensor)] = tuple(range(len(plan.pipeline.stages)))
        else:
            homes[id(tensor)] = tuple(sorted(uses.stages[id(tensor)])) or (0,)
    return homes


def check_homes(plan: plan_pb2.Plan, trace: Trace, state: State, stage: Stage) -> None:
    """The first plan has put each tensor on its stages. All ranks find the same here."""
    _check_shared_state(plan, trace)
    uses = _uses_of(plan, trace, state)
    for name, tensor in state.items():
        holders = stage.holders(tensor)
        is_parameter, is_placed = isinstance(tensor, torch.nn.Parameter), id(tensor) in stage.homes
        if is_parameter and not is_placed and uses.stages[id(tensor)]:
            raise InputError(f"'{name}' is new; add it before the model is cut into stages")
        would_drift = is_placed and len(holders) > 1 and id(tensor) in uses.written
        if would_drift or not uses.stages[id(tensor)].issubset(holders):
            raise InputError(
                f"this call uses '{name}' otherwise than the one that the stages were cut for. "
                "Call parallelize with the model in the mode that it trains in"
            )
    for source in (source for guard in trace.value_guards for source in guard.replay.sources):
        if source.fetch and len(stage.holders(source.fetch())) < stage.count:
            raise InputError(f"forward branches on '{source.target}', which not every stage has")


def _check_shared_state(plan: plan_pb2.Plan, trace: Trace) -> None:
    """Another stage would never see the change, and another chunk would see it out of turn."""
    parts = list(parts_by_chunk(plan, trace))
    writers = [(chunk, part) for chunk, part in parts if part.behaviour.changes]
    for (chunk, writer), (other, reader) in itertools.product(writers, parts):
        for key, label in writer.behaviour.changes.items() if chunk != other else ():
            if key in reader.behaviour.reaches:
                raise InputError(
                    f"{writer.label} changes {label}, which {reader.label} uses in another chunk "
                    "of the pipeline. Pass it from one to the other as a tensor, or cut elsewhere"
                )

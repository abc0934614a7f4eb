"""Goes through a stage's actions."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from shardplan.capture.tracer import Trace
from shardplan.errors import InputError, ShardplanError
from shardplan.layout import Layout, Shape
from shardplan.pipeline.chunks import ChunkRunner, Flight, Tensors
from shardplan.pipeline.deferring import Postponed, weight_backward
from shardplan.pipeline.homes import check_homes
from shardplan.pipeline.stage import Stage
from shardplan.pipeline.ties import alias_of, sum_gradients
from shardplan.pipeline.wires import Done
from shardplan.randomness import derive_seed
from shardplan.runtime.boundary import Outcome, take_in
from shardplan.runtime.rewrites import may_draw_unannounced
from shardplan.runtime.runner import draw_seed, unreached_state
from shardplan.runtime.symbols import bind_symbols, data_symbols, tensor_shape
from shardplan.sizes import symbols_in
from shardplan.summary import OPAQUE_OP
from shardplan.transport.groups import local_device
from shardplan.transport.move import direct_moves
from shardplan.v1 import pipeline_pb2, plan_pb2

_Kind = pipeline_pb2.PipelineAction
# SP_SEND_LAG of the planner: a send is waited for after this many passes.
_SEND_LAG = 2


class Microbatch(NamedTuple):
    leaves: list[Any]
    # Of its loss in the batch's, and of those tensors, by name, that need a factor of their own.
    weight: float
    scales: Mapping[str, float]


class _Action(NamedTuple):
    kind: int
    chunk: int
    microbatch: int
    peer_chunk: int

    @property
    def is_forward(self) -> bool:
        if self.kind in (_Kind.SEND, _Kind.RECEIVE):
            return (self.kind == _Kind.SEND) == (self.chunk < self.peer_chunk)
        return self.kind in (_Kind.FORWARD, _Kind.GATHER)


class _Cargo(NamedTuple):
    """One tensor from a chunk to another: its places at the two ends, and its type."""

    source: int
    target: int
    kind: plan_pb2.TensorType


def _may_draw(strategy: plan_pb2.Strategy) -> bool:
    is_announced = any(rewrite.kind == rewrite.RANDOM for rewrite in strategy.rewrites)
    return is_announced or strategy.op == OPAQUE_OP or may_draw_unannounced(strategy)


class PipelineRunner:
    def __init__(
        self,
        plan: plan_pb2.Plan,
        stage: Stage,
        trace: Trace,
        fetchers: Mapping[str, Callable[[], torch.Tensor]],
    ) -> None:
        self.plan, self.stage, self.trace, self.fetchers = plan, stage, trace, fetchers
        self.device, pipeline = local_device(stage.within.mesh), plan.pipeline
        self._targets = [target for target in plan.names.targets if target in fetchers]
        check_homes(plan, trace, {name: fetch() for name, fetch in fetchers.items()}, stage)
        self.tied = self._find_tied()
        self.stage_of = [chunk.stage for chunk in pipeline.chunks]
        self.chunks = {
            index: ChunkRunner(plan, index, stage.within, trace)
            for index, home in enumerate(self.stage_of)
            if home == stage.index
        }
        listed = pipeline.stages[stage.index].actions
        self.actions = [_Action(a.kind, a.chunk, a.microbatch, a.peer_chunk) for a in listed]
        self.most_microbatches = 1 + max(action.microbatch for action in self.actions)
        # By source and target chunk. What goes to an earlier one is a gradient.
        self.cargo: dict[int, dict[int, list[_Cargo]]] = collections.defaultdict(dict)
        for transfer in pipeline.transfers:
            self._add_cargo(transfer)
        places = [place for place, output in enumerate(plan.outputs) if output.tensor >= 0]
        # For each tensor among the model's results, its chunk and its place.
        self.results = [(self._maker_of(place), place) for place in places]
        self.may_draw = any(map(_may_draw, (s for p in plan.chunk_plans for s in p.strategies)))
        self.unreached = functools.cache(functools.partial(unreached_state, trace.tape))

    def train(self, microbatches: Sequence[Microbatch], loss: int) -> torch.Tensor:
        """They have equal shapes. Gives the weighted sum of their losses, on every rank."""
        chunk, place = self.results[loss]
        dtype = torch.promote_types(self._result_type(place)[1], torch.float32)
        with self.stage.failing_together():
            total = torch.zeros((), dtype=dtype, device=self.device)
            for some in self._in_rounds(microbatches):
                results = _Round(self, some, loss).run()
                for microbatch, found in zip(some, results, strict=True):
                    if chunk in self.chunks:
                        total.add_(found[place], alpha=microbatch.weight)
            return self.stage.across.all_reduce(total, [0], "sum")

    def forward(self, microbatches: Sequence[Microbatch]) -> list[list[torch.Tensor]]:
        """Each one's results, whole and on every rank."""
        with self.stage.failing_together():
            rounds = [_Round(self, some, None) for some in self._in_rounds(microbatches)]
            return [
                [self._share(found, *result, one.symbols) for result in self.results]
                for one in rounds
                for found in one.run()
            ]

    def _in_rounds(self, microbatches: Sequence[Microbatch]) -> list[Sequence[Microbatch]]:
        size = self.most_microbatches
        return [microbatches[start : start + size] for start in range(0, len(microbatches), size)]

    def _share(self, found: Tensors, chunk: int, place: int, symbols: Any) -> torch.Tensor:
        kind, dtype = self._result_type(place)
        wire, home = self.stage.wire, self.stage_of[chunk]
        if home != self.stage.index:
            self._require_known_size(kind, "a result")
            result = torch.empty(tensor_shape(kind, symbols), dtype=dtype, device=self.device)
            wire.receive([result], home)()
            return result
        result = found[place].contiguous()
        for done in [wire.send([result], s) for s in range(self.stage.count) if s != home]:
            done()
        return result

    def _result_type(self, place: int) -> tuple[plan_pb2.TensorType, torch.dtype]:
        kind = self.plan.types[self.plan.tensors[self.plan.outputs[place].tensor]]
        return kind, getattr(torch, kind.dtype)

    def _chunk_plan(self, chunk: int) -> plan_pb2.Plan:
        plan: plan_pb2.Plan = self.plan.chunk_plans[self.plan.pipeline.chunks[chunk].plan]
        return plan

    def _maker_of(self, place: int) -> int:
        chunks = range(len(self.stage_of))
        return max(chunk for chunk in chunks if self._chunk_plan(chunk).outputs[place].tensor >= 0)

    def _add_cargo(self, transfer: pipeline_pb2.PipelineTransfer) -> None:
        reader = self._chunk_plan(transfer.to_chunk)
        kind = reader.types[reader.tensors[reader.inputs[transfer.input]]]
        self._require_known_size(kind, f"'{self.plan.names.tensors[transfer.tensor]}'")
        onward = self.cargo[transfer.from_chunk].setdefault(transfer.to_chunk, [])
        onward.append(_Cargo(transfer.output, transfer.input, kind))
        if transfer.has_gradient:
            back = self.cargo[transfer.to_chunk].setdefault(transfer.from_chunk, [])
            back.append(_Cargo(transfer.input, transfer.output, kind))

    def _require_known_size(self, kind: plan_pb2.TensorType, label: str) -> None:
        if any(symbols_in(size) & data_symbols(self.plan) for size in kind.symbolic_shape):
            raise InputError(f"the data decides the size of {label}, so it cannot leave its stage")

    def _find_tied(self) -> list[str]:
        """The parameters of this stage that another stage or several chunks hold too."""
        plan, stage = self.plan, self.stage
        ties = {plan.names.targets[tie.tensor] for tie in plan.pipeline.ties}
        state = ((target, self.fetchers[target]()) for target in self._targets)
        return [
            target
            for target, tensor in state
            if tensor.requires_grad
            and stage.index in stage.holders(tensor)
            and (target in ties or len(stage.holders(tensor)) > 1)
        ]


class _Round:
    """One pass through the list. Microbatches that it lacks are left out, on all stages alike."""

    def __init__(
        self, runner: PipelineRunner, microbatches: Sequence[Microbatch], loss: int | None
    ) -> None:
        self._runner, self._microbatches, self._stage = runner, microbatches, runner.stage
        self._loss = None if loss is None else runner.results[loss]
        used = tuple(index == loss for index in range(len(runner.results)))
        self._unreached = set() if loss is None else runner.unreached(used)
        self.symbols = bind_symbols(runner.plan, microbatches[0].leaves)
        # Also where this stage draws nothing, so that all ranks' generators stay in step.
        self._seed = draw_seed(self._stage.within) if runner.may_draw else None
        tied = [runner.fetchers[target]() for target in runner.tied if loss is not None]
        self._tied = [p for p in tied if p.requires_grad and id(p) not in self._unreached]
        self._aliases: dict[int, list[torch.Tensor]] = {id(p): [] for p in self._tied}
        self._values = {index: self._state_of(chunk) for index, chunk in runner.chunks.items()}
        self._buffer_types = functools.cache(self._find_buffer_types)
        # By source chunk, target chunk and microbatch: what is to be sent, or to be read.
        self._parcels: dict[tuple[int, int, int], tuple[list[torch.Tensor], Done | None]] = {}
        # What was sent after each of the latest passes.
        self._sending: collections.deque[list[Done]] = collections.deque([[]])
        self._flights: dict[tuple[int, int], tuple[Flight, Tensors]] = {}
        self._postponed: dict[tuple[int, int], Postponed] = {}
        self._results: list[Tensors] = [{} for _ in microbatches]

    def run(self) -> list[Tensors]:
        """By microbatch, those of the model's results that are wanted and made here."""
        handlers: dict[int, Callable[[_Action], None]] = {
            _Kind.FORWARD: self._forward,
            _Kind.BACKWARD: self._backward,
            _Kind.WEIGHT_BACKWARD: self._weight_backward,
            _Kind.SEND: self._send,
            _Kind.RECEIVE: self._receive,
            _Kind.GATHER: self._gather,
            _Kind.REDUCE: lambda action: self._runner.chunks[action.chunk].end_training(),
        }
        count, trains = len(self._microbatches), self._loss is not None
        for chunk in self._runner.chunks.values():
            chunk.symbols = self.symbols
            if trains:
                chunk.begin_training(self._values[chunk.index], self._unreached)
        for action in self._runner.actions:
            if action.kind not in handlers:
                raise ShardplanError("the plan's pipeline needs a newer shardplan package")
            if action.microbatch < count and (trains or action.is_forward):
                handlers[action.kind](action)
        self._await_sends(0)
        for parameter in self._tied:
            sum_gradients(parameter, self._aliases.pop(id(parameter)), self._stage)
        return self._results

    def _state_of(self, chunk: ChunkRunner) -> list[torch.Tensor]:
        values = [self._runner.fetchers[target]() for target in chunk.state.values()]
        for place, tensor in enumerate(values):
            if id(tensor) in self._aliases:
                values[place] = alias_of(tensor)
                self._aliases[id(tensor)].append(values[place])
        return values

    def _begin_pass(self, action: _Action) -> ChunkRunner:
        self._await_sends(_SEND_LAG)
        self._sending.append([])
        chunk = self._runner.chunks[action.chunk]
        chunk.held.holding = action.microbatch < len(self._microbatches) - 1
        return chunk

    def _gather(self, action: _Action) -> None:
        """Only a stage that waits for its first microbatch has time to spare. Other chunks gather
        beside their first forward pass."""
        if action.chunk and action.chunk == min(self._runner.chunks):
            self._runner.chunks[action.chunk].gather(self._values[action.chunk])

    def _forward(self, action: _Action) -> None:
        chunk, microbatch = self._begin_pass(action), self._microbatches[action.microbatch]
        cargo, trained = self._runner.cargo, set[int]()
        for later in cargo[chunk.index]:
            if later > chunk.index:
                trained.update(item.target for item in cargo[later].get(chunk.index, ()))
        wanted = self._runner.results if self._loss is None else [self._loss]
        places = [place for maker, place in wanted if maker == chunk.index]
        if self._seed is not None:
            chunk.seed = derive_seed(self._seed, chunk.index, action.microbatch) % (1 << 40)
        outcomes, flight = chunk.forward(
            self._values[chunk.index],
            microbatch.leaves,
            self._collect(action, range(chunk.index)),
            microbatch.scales,
            sorted(trained.union(places)),
        )
        seeds, transport = {}, self._stage.within
        for place in places:
            result = self._results[action.microbatch][place] = self._whole(outcomes[place])
            if self._loss is not None:
                weight = torch.full_like(result, microbatch.weight)
                seeds[place] = take_in(weight, outcomes[place].layout, transport.mesh, transport)
        self._pack(action, {place: outcome.local for place, outcome in outcomes.items()})
        if self._loss is not None:
            flight.flow.unreached = self._unreached
            self._flights[chunk.index, action.microbatch] = flight, seeds

    def _backward(self, action: _Action) -> None:
        chunk, key = self._begin_pass(action), (action.chunk, action.microbatch)
        flight, grads = self._flights.pop(key)
        grads.update(self._collect(action, range(chunk.index + 1, len(self._runner.stage_of))))
        found, postponed = chunk.backward(flight, grads)
        if postponed:
            self._postponed[key] = postponed
        self._pack(action, found)

    def _weight_backward(self, action: _Action) -> None:
        self._begin_pass(action)
        weight_backward(self._postponed.pop((action.chunk, action.microbatch), []))

    def _whole(self, outcome: Outcome) -> torch.Tensor:
        transport, layout = self._stage.within, Layout.whole(len(outcome.shape))
        moves = direct_moves(outcome.layout, layout, outcome.shape, transport.mesh.shape)
        return transport.run(moves, outcome.local.detach())

    def _collect(self, action: _Action, sources: range) -> Tensors:
        """What came for a pass. An output that went to several chunks gets their gradients' sum."""
        found: Tensors = {}
        for source in sources:
            if (key := (source, action.chunk, action.microbatch)) not in self._parcels:
                continue
            tensors, done = self._parcels.pop(key)
            if done is not None:
                done()
            for item, tensor in zip(self._runner.cargo[source][action.chunk], tensors, strict=True):
                found[item.target] = found[item.target] + tensor if item.target in found else tensor
        return found

    def _pack(self, action: _Action, made: Tensors) -> None:
        """Zeros stand for a gradient that did not come."""
        for target, cargo in self._runner.cargo[action.chunk].items():
            if (target > action.chunk) != (action.kind == _Kind.FORWARD):
                continue
            types = self._buffer_types(action.chunk, target)
            tensors = [
                made[item.source].detach().resolve_conj().contiguous()
                if item.source in made
                else torch.zeros(shape, dtype=dtype, device=self._runner.device)
                for item, (shape, dtype) in zip(cargo, types, strict=True)
            ]
            if [(tensor.shape, tensor.dtype) for tensor in tensors] != types:
                raise ShardplanError(
                    f"what chunk {action.chunk} sends is not what chunk {target} expects. Check "
                    "the plan with `shardplan verify`"
                )
            self._parcels[action.chunk, target, action.microbatch] = tensors, None

    def _find_buffer_types(self, source: int, target: int) -> list[tuple[Shape, torch.dtype]]:
        position, kinds = self._stage.within.position, self._runner.cargo[source][target]
        return [
            (
                tuple(Layout.parse(k.layout).local_shape(tensor_shape(k, self.symbols), position)),
                getattr(torch, k.dtype),
            )
            for _, _, k in kinds
        ]

    def _send(self, action: _Action) -> None:
        tensors, _ = self._parcels.pop((action.chunk, action.peer_chunk, action.microbatch))
        done = self._stage.wire.send(tensors, self._runner.stage_of[action.peer_chunk])
        self._sending[-1].append(done)

    def _receive(self, action: _Action) -> None:
        types, device = self._buffer_types(action.peer_chunk, action.chunk), self._runner.device
        tensors = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in types]
        done = self._stage.wire.receive(tensors, self._runner.stage_of[action.peer_chunk])
        self._parcels[action.peer_chunk, action.chunk, action.microbatch] = tensors, done

    def _await_sends(self, lag: int) -> None:
        while len(self._sending) > lag:
            for done in self._sending.popleft():
                done()

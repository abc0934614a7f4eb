"""One chunk's passes: an ordinary plan, some of whose arguments and results are other chunks'."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardplan.capture.tracer import Trace
from shardplan.copying import storage_of
from shardplan.pipeline.deferring import Deferrals, Postponed
from shardplan.pipeline.leaves import LeafFlow, Leaves
from shardplan.randomness import host_generators, restoring, seeded, torch_generators
from shardplan.runtime.boundary import Outcome
from shardplan.runtime.held import HeldGradients
from shardplan.runtime.instructions import StartGather
from shardplan.runtime.parameters import Bucket, ParameterFlow
from shardplan.runtime.runner import Runner
from shardplan.runtime.symbols import data_symbols
from shardplan.transport import Transport
from shardplan.v1 import plan_pb2

# By the place among a chunk's inputs, or among its outputs.
Tensors = dict[int, torch.Tensor]


def named_plan(whole: plan_pb2.Plan, index: int) -> plan_pb2.Plan:
    chunk, plan = whole.pipeline.chunks[index], plan_pb2.Plan()
    plan.CopyFrom(whole.chunk_plans[chunk.plan])
    plan.options.CopyFrom(whole.options)
    plan.ClearField("names")
    plan.names.tensors.extend(whole.names.tensors[tensor] for tensor in chunk.tensors)
    plan.names.targets.extend(whole.names.targets[tensor] for tensor in chunk.tensors)
    plan.names.nodes.extend(whole.names.nodes[node] for node in chunk.nodes)
    # A chunk's own inputs need not show every size, and then it would seem to come from the data.
    if data_symbols(whole):
        plan.names.symbols.extend(whole.names.symbols)
    return plan


@dataclass
class Flight:
    """A microbatch between its forward and its backward pass. It holds none of the chunk's inputs
    and outputs, which are freed unless an op saves them."""

    flow: ParameterFlow
    token: torch.Tensor | None
    # The places of the outputs that the token stands for, and boxes for gradients.
    outputs: list[int]
    output_grads: list[torch.Tensor | None]
    input_grads: Tensors


class ChunkRunner(Runner):
    def __init__(
        self, whole: plan_pb2.Plan, index: int, transport: Transport, trace: Trace
    ) -> None:
        self.held = HeldGradients(transport)
        super().__init__(named_plan(whole, index), transport, trace, self.held)
        self.index = index
        own = set(self.plan.names.nodes)
        self._parts = {name: part for name, part in self._parts.items() if name in own}
        # The pipeline sets these: the whole model's sizes, and the next forward pass's seed.
        self.symbols: dict[str, int] = {}
        self.seed = 0
        self._leaves: Leaves | None = None
        arriving = [t for t in whole.pipeline.transfers if t.to_chunk == index]
        self._received = {self.plan.inputs[transfer.input] for transfer in arriving}
        self._trained_inputs = [transfer.input for transfer in arriving if transfer.has_gradient]
        self._outputs = [place for place, o in enumerate(self.plan.outputs) if o.tensor >= 0]
        self._anchor = torch.empty(0, device=self.device, requires_grad=True)
        self._deferrals = Deferrals(self.device)
        if whole.pipeline.schedule == "zbv":
            self.bind_node = self._deferrals.bind_node

    def begin_training(self, values: Sequence[torch.Tensor], unreached: set[int]) -> None:
        self._leaves = Leaves(dict(zip(self.state, values, strict=True)), unreached)

    def end_training(self) -> None:
        """The parameters get their gradients."""
        assert self._leaves is not None
        self._leaves.hand_back()
        self._leaves = None
        self.held.flush()

    def flow_of(self, state: Mapping[int, torch.Tensor]) -> ParameterFlow:
        if self._leaves is None:
            return super().flow_of(state)
        return LeafFlow(self.transport, state, self.held, self._leaves)

    def gather(self, values: Sequence[torch.Tensor]) -> None:
        """Gathers the parameters that it holds, which its first forward pass would do otherwise."""
        self.held.holding = True
        flow = ParameterFlow(self.transport, dict(zip(self.state, values, strict=True)), self.held)
        for bucket in _gathers(self._program(tuple(self.symbols.items())).instructions):
            if held := tuple(edge for edge in bucket if edge.held):
                flow.prefetch(held)
                flow.finish_gather()

    def forward(
        self,
        values: Sequence[torch.Tensor],
        arguments: Sequence[Any],
        received: Tensors,
        scales: Mapping[str, float],
        trained_outputs: Iterable[int],
    ) -> tuple[dict[int, Outcome], Flight]:
        """Empties `received`."""
        input_grads: Tensors = {}
        if self._trained_inputs and torch.is_grad_enabled():
            places = self._trained_inputs
            entered = _Enter.apply(self._anchor, [received[p] for p in places], places, input_grads)
            received.update(zip(places, entered, strict=True))
            del entered
        inputs = [*arguments, *map(received.pop, range(len(arguments), len(self.plan.inputs)))]
        with self._own_generators():
            results, _, flow = self.run_locally(values, inputs, scales)
        outcomes = dict(zip(self._outputs, results, strict=True))
        outputs = [place for place in trained_outputs if outcomes[place].local.requires_grad]
        box: list[torch.Tensor | None] = []
        token = _Leave.apply(box, *(outcomes[p].local for p in outputs)) if outputs else None
        return outcomes, Flight(flow, token, outputs, box, input_grads)

    def backward(self, flight: Flight, grads: Tensors) -> tuple[Tensors, Postponed]:
        """Empties `grads`. Gives the gradients of those received inputs that get one."""
        flight.output_grads += [grads.get(place) for place in flight.outputs]
        grads.clear()
        if flight.token is not None:
            torch.autograd.backward(flight.token, flight.token.detach())
        assert isinstance(flight.flow, LeafFlow)
        flight.flow.claim_new_gradients()

        def protect(grad: torch.Tensor) -> torch.Tensor:
            """A parameter may have got this very tensor, and later microbatches add to that."""
            return grad.clone() if storage_of(grad) in flight.flow.claimed_storages else grad

        found = {place: protect(grad) for place, grad in flight.input_grads.items()}
        flight.input_grads.clear()
        return found, self._deferrals.take(protect)

    def bind_symbols(self, arguments: Sequence[Any]) -> dict[str, int]:
        return self.symbols

    def draw_seed(self) -> Any:
        return self.seed

    @contextlib.contextmanager
    def _own_generators(self) -> Iterator[None]:
        """For parts that run eagerly. Else all stages would draw the same numbers."""
        if not self._parts:
            yield
            return
        with seeded(torch_generators(self.device), self.seed), restoring(host_generators()):
            for generator in host_generators():
                generator.seed(self.seed % (1 << 32))
            yield

    def link_versions(self, *_: Any) -> None:
        """The caller gets no turn between forward and backward."""

    def _take_in(self, tensor: int, argument: torch.Tensor) -> torch.Tensor:
        return argument if tensor in self._received else super()._take_in(tensor, argument)


def _gathers(instructions: Iterable[Any]) -> Iterator[Bucket]:
    for instruction in instructions:
        if isinstance(instruction, StartGather):
            yield instruction.bucket
        yield from _gathers(getattr(instruction, "body", ()))


class _Enter(torch.autograd.Function):
    """As leaves, received tensors would be kept until backward."""

    @staticmethod
    def forward(ctx: Any, _: Any, tensors: Any, places: list[int], grads: Tensors) -> Any:
        ctx.places, ctx.grads = places, grads
        ctx.set_materialize_grads(False)
        return tuple([tensor.detach() for tensor in tensors])

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[None, ...]:
        ctx.grads.update((p, g) for p, g in zip(ctx.places, grads, strict=True) if g is not None)
        return None, None, None, None


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, box: list[torch.Tensor | None], *outputs: torch.Tensor) -> torch.Tensor:
        ctx.box = box
        return torch.empty(0, device=outputs[0].device)

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grads = None, *ctx.box
        ctx.box.clear()
        return grads

"""Runs one plan on flat arguments."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardplan.capture.part import Part
from shardplan.capture.subject import shapes_of
from shardplan.capture.tape import Replay, Tape
from shardplan.capture.tracer import Trace
from shardplan.copying import storage_of
from shardplan.errors import InputError
from shardplan.layout import Layout
from shardplan.randomness import first_ranks_numbers
from shardplan.runtime import boundary
from shardplan.runtime.boundary import Outcome
from shardplan.runtime.call import Rank
from shardplan.runtime.held import HeldGradients
from shardplan.runtime.instructions import Compute, Frame, run_all
from shardplan.runtime.opaque import Outgrown
from shardplan.runtime.parameters import ParameterFlow
from shardplan.runtime.program import BindNode, Program, lower, operand_layout
from shardplan.runtime.saving import GatheredCopies, unpack
from shardplan.runtime.scaling import ScalingSlots
from shardplan.runtime.schedule import operand_slot
from shardplan.runtime.strategy import bind_node
from shardplan.runtime.symbols import bind_symbols, check_data_sizes, data_symbols, tensor_shape
from shardplan.runtime.versions import VersionLinks
from shardplan.sizes import evaluate
from shardplan.transport import Transport
from shardplan.transport.groups import broadcast_object, local_device
from shardplan.v1 import plan_pb2

_KEPT_PROGRAMS = 64
_KINDS = plan_pb2.TensorType
# Numbers to multiply some tensors by, by name.
Scales = Mapping[str, float] | None


def draw_seed(transport: Transport) -> int:
    """From torch's generator, so that torch.manual_seed repeats a run, and the first rank's, since
    launchers often seed each differently."""
    return broadcast_object(transport.mesh, int(torch.randint(1 << 40, (), device="cpu")))


def unreached_state(tape: Tape, used: tuple[bool, ...]) -> set[int]:
    """By id, the tensors that no result depends on among those that are `used`."""
    # The anchors of parts come after the results.
    wanted = list(itertools.compress(tape.results, itertools.chain(used, itertools.repeat(1))))
    others = set(tape.state) - set(Replay(tape, wanted).roots)
    sources = [value.storage.source for value in others]
    return {id(source.fetch()) for source in sources if source and source.fetch}


class Runner:
    def __init__(
        self, plan: plan_pb2.Plan, transport: Transport, trace: Trace, held: HeldGradients | None
    ) -> None:
        check_data_sizes(plan)
        self.plan, self.transport, self.trace, self._held = plan, transport, trace, held
        self.device = local_device(transport.mesh)
        self._types = [plan.types[index] for index in plan.tensors]
        stored = (_KINDS.PARAMETER, _KINDS.BUFFER, _KINDS.CONSTANT)
        # The attributes that hold the parameters, buffers and constants, by tensor.
        targets = enumerate(plan.names.targets)
        self.state = {t: target for t, target in targets if self._types[t].kind in stored}
        self._others = [t for t in self.state if self._types[t].kind != _KINDS.PARAMETER]
        self._parts = {n.name: n.op for n in trace.tape.nodes if isinstance(n.op, Part)}
        self._from_data = data_symbols(plan)
        self.bind_node: BindNode = bind_node
        self._program = functools.lru_cache(_KEPT_PROGRAMS)(self._lower)
        self._unreached = functools.lru_cache(_KEPT_PROGRAMS)(
            functools.partial(unreached_state, trace.tape)
        )

    @property
    def can_be_compiled(self) -> bool:
        trains_in_loops = self.plan.chunking.regions and not self.plan.options.inference
        steers_autograd = self.plan.offloaded_blocks or trains_in_loops
        kinds = {rewrite.kind for strategy in self.plan.strategies for rewrite in strategy.rewrites}
        has_data_sizes = self._from_data or plan_pb2.Rewrite.LOCAL_EXPERTS in kinds
        return not (self._parts or has_data_sizes or self.trace.value_guards or steers_autograd)

    def run(
        self, values: Sequence[torch.Tensor], arguments: Sequence[Any], scales: Scales = None
    ) -> list[DTensor]:
        """The results that are tensors. `values` are those of `self.state`, in its order."""
        outcomes, links, _ = self.run_locally(values, arguments, scales)
        mesh, transport = self.transport.mesh, self.transport
        results = [boundary.HandOut.apply(o.local, o, mesh, transport) for o in outcomes]
        for result in results if links else ():
            links.link(result)  # type: ignore[union-attr]
        return results

    def run_locally(
        self, values: Sequence[torch.Tensor], arguments: Sequence[Any], scales: Scales = None
    ) -> tuple[list[Outcome], VersionLinks | None, ParameterFlow]:
        state = dict(zip(self.state, values, strict=True))
        symbols = self.bind_symbols(arguments)
        program = self._program(tuple(symbols.items()))
        flow = self.flow_of(state)
        copies = GatheredCopies(flow, program.backward_gathers)
        seed = self.draw_seed() if program.draws_random_numbers else 0

        def run_seeded(step: Compute, operands: list[torch.Tensor]) -> Sequence[torch.Tensor]:
            return self.run_seeded(step, operands, seed + step.node)

        with contextlib.ExitStack() as stack:
            # The casts of autocast are in the plan.
            stack.enter_context(torch.autocast(self.device.type, enabled=False))
            if self.plan.options.inference:
                stack.enter_context(torch.no_grad())
            if program.backward_gathers and torch.is_grad_enabled():
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(copies.pack, unpack))
            if any(part.is_module or part.behaviour.has_effects for part in self._parts.values()):
                own = {id(g): g for part in self._parts.values() for g in part.behaviour.generators}
                stack.enter_context(first_ranks_numbers(self.transport.mesh, list(own.values())))
            stack.callback(copies.end_forward)
            known = {name: n for name, n in symbols.items() if name not in self._from_data}
            numbers = self.trace.sizes.evaluator(shapes_of(arguments) if self._parts else ())
            slots = self._initial_slots(state, arguments)
            slots = ScalingSlots(slots, self.plan.names.tensors, scales) if scales else slots
            frame = Frame(slots, self.transport, flow, copies, run_seeded, seed, known, numbers)
            try:
                run_all(program.instructions, frame)
            except Outgrown:
                flow.finish_gather()
                raise
            links = self.link_versions(state, program, arguments)
        if isinstance(slots, ScalingSlots):
            slots.require_all_scaled()
        symbols = symbols | frame.symbols
        self._check_assumptions(frame, symbols, arguments)
        self._write(frame, state, arguments)
        return self._outcomes(frame, symbols, links), links, flow

    def keep_unreached_out(self, flow: ParameterFlow, used: tuple[bool, ...]) -> None:
        """For a backward that also visits the results that are not `used`. An autograd function
        there makes zeros of their missing gradients, and an optimizer would step on those."""
        flow.unreached = self._unreached(used)

    def flow_of(self, state: Mapping[int, torch.Tensor]) -> ParameterFlow:
        return ParameterFlow(self.transport, state, self._held)

    def bind_symbols(self, arguments: Sequence[Any]) -> dict[str, int]:
        return bind_symbols(self.plan, arguments)

    def run_seeded(
        self, step: Compute, operands: list[torch.Tensor], seed: Any
    ) -> Sequence[torch.Tensor]:
        step.rank.seed = seed
        return step.op(operands)

    def draw_seed(self) -> Any:
        return draw_seed(self.transport)

    def _layout(self, tensor: int) -> Layout:
        return Layout.parse(self._types[tensor].layout)

    def _lower(self, symbols: tuple[tuple[str, int], ...]) -> Program:
        transport = self.transport
        rank = Rank(transport.position, transport.all_reduce, self.device, dict(symbols))
        rank.transport = transport
        return lower(self.plan, rank, self._parts, self.bind_node)

    def _initial_slots(
        self, state: Mapping[int, torch.Tensor], arguments: Sequence[Any]
    ) -> dict[int, torch.Tensor]:
        slots = {tensor: self._take_in(tensor, state[tensor]) for tensor in self._others}
        for tensor, argument in zip(self.plan.inputs, arguments, strict=True):
            if tensor >= 0:
                slots[tensor] = self._take_in(tensor, argument)
        # Backward may need a value that forward overwrites.
        for write in self.plan.writes:
            if write.target in slots:
                slots[write.target] = slots[write.target].clone()
        return slots

    def _take_in(self, tensor: int, argument: torch.Tensor) -> torch.Tensor:
        argument = boundary.moved_to(self.device, argument)
        local = boundary.take_in(
            argument, self._layout(tensor), self.transport.mesh, self.transport
        )
        if local.requires_grad and torch.is_grad_enabled():
            # Its gradient must not be the very tensor that becomes a parameter's.
            local = local.view_as(local)
            local.register_hook(lambda grad: None if grad is None else grad.clone())
        return local

    def link_versions(
        self, state: Mapping[int, torch.Tensor], program: Program, arguments: Sequence[Any]
    ) -> VersionLinks | None:
        if not torch.is_grad_enabled():
            return None
        links = VersionLinks([*state.values(), *arguments])
        for tensor in program.read_again:
            links.require_unchanged(self.state[tensor], state[tensor])
        return links

    def _check_assumptions(
        self, frame: Frame, symbols: dict[str, int], arguments: Sequence[Any]
    ) -> None:
        """What the trace and the plan took for granted of sizes that the data decides."""
        if not self._from_data:
            return
        if guard := next((g for g in self.plan.guards if not evaluate(g, symbols)), None):
            raise InputError(
                f"a size that the data decides breaks the plan's guard `{guard}`. Name the module "
                "that makes it in opaque="
            )
        by_name = {self.plan.names.nodes[n]: shapes for n, shapes in frame.data_shapes.items()}
        found = {
            symbol: by_name[name][result][dim]
            for symbol, (name, result, dim) in self.trace.tape.data_sizes.items()
            if name in by_name
        }
        broken = self.trace.sizes.broken_assumption(shapes_of(arguments), found)
        if broken is not None:
            places = {
                s: self.trace.tape.data_sizes[s][0] for s in broken.free_symbols & found.keys()
            }
            sizes = ", ".join(f"{s} = {found[s]} (node '{node}')" for s, node in places.items())
            raise InputError(
                f"the model checks or assumes {broken} of sizes that the data decides, but "
                f"{sizes}. If this batch is valid, name that module in opaque="
            )

    def _write(
        self, frame: Frame, state: Mapping[int, torch.Tensor], arguments: Sequence[Any]
    ) -> None:
        for write in self.plan.writes:
            target = write.target
            tensor = (
                state[target]
                if target in state
                else arguments[list(self.plan.inputs).index(target)]
            )
            value = frame.slots[operand_slot(self.plan, write.source)]
            boundary.write_back(
                tensor, value, self._layout(target), self.transport.mesh, frame.mover
            )

    def _outcomes(
        self, frame: Frame, symbols: Mapping[str, int], links: VersionLinks | None
    ) -> list[Outcome]:
        claimed, held = frame.flow.claimed_storages, self._held

        def arrive(grad: torch.Tensor) -> None:
            claimed.add(storage_of(grad))
            if links is not None:
                links.check()
            if held is not None:
                held.begin_backward()

        return [
            Outcome(
                frame.slots[operand_slot(self.plan, output)],
                operand_layout(self.plan, output),
                tensor_shape(self._types[output.tensor], symbols),
                arrive,
            )
            for output in self.plan.outputs
            if output.tensor >= 0
        ]

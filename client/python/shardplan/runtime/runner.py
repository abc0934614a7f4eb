"""Runs one plan on flat arguments."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardplan.errors import InputError
from shardplan.layout import Layout, Shape
from shardplan.runtime import boundary
from shardplan.runtime.call import Rank
from shardplan.runtime.instructions import Compute, Frame, run_all
from shardplan.runtime.parameters import Accumulation, ParameterFlow
from shardplan.runtime.program import Program, lower, operand_layout, operand_slot, tensor_shape
from shardplan.runtime.saving import GatheredCopies, unpack
from shardplan.runtime.symbols import bind_symbols
from shardplan.transport import Transport
from shardplan.transport.groups import local_device
from shardplan.v1 import plan_pb2

_KEPT_PROGRAMS = 64


class Runner:
    def __init__(
        self, plan: plan_pb2.Plan, transport: Transport, constants: Mapping[str, torch.Tensor]
    ) -> None:
        self.plan = plan
        self.transport = transport
        self.constants = constants
        self.device = local_device(transport.mesh)
        self.accumulation = Accumulation({})
        self._types = [plan.types[index] for index in plan.tensors]
        kinds = plan_pb2.TensorType
        self._buffers = self._targets(kinds.BUFFER)
        # The attributes that hold the parameters and buffers, by tensor.
        self.state = self._targets(kinds.PARAMETER) | self._buffers
        self._local_constants = {
            tensor: self._shard_constant(tensor, target, constants.get(target))
            for tensor, target in self._targets(kinds.CONSTANT).items()
        }
        self._program = functools.lru_cache(_KEPT_PROGRAMS)(self._lower)

    def run(self, values: Sequence[DTensor], arguments: Sequence[Any]) -> list[DTensor]:
        """The results that are tensors. `values` are those of `self.state`, in its order."""
        state = dict(zip(self.state, values, strict=True))
        symbols = bind_symbols(self.plan, arguments)
        program = self._program(tuple(symbols.items()))
        flow = ParameterFlow(self.transport, state, self.accumulation)
        copies = GatheredCopies(flow, program.backward_gathers)
        seed = self.draw_seed() if program.draws_random_numbers else 0

        def run_seeded(step: Compute, operands: list[torch.Tensor]) -> Sequence[torch.Tensor]:
            return self.run_seeded(step, operands, seed + step.node)

        with contextlib.ExitStack() as stack:
            if self.plan.options.inference:
                stack.enter_context(torch.no_grad())
            if program.backward_gathers and torch.is_grad_enabled():
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(copies.pack, unpack))
            stack.callback(copies.end_forward)
            slots = self._initial_slots(state, arguments)
            frame = Frame(slots, self.transport, flow, copies, run_seeded)
            run_all(program.instructions, frame)
        self._write(frame, state, arguments)
        outputs = [output for output in self.plan.outputs if output.tensor >= 0]
        return [self._result(frame, output, symbols) for output in outputs]

    def _targets(self, kind: plan_pb2.TensorType.Kind) -> dict[int, str]:
        targets = enumerate(self.plan.names.targets)
        return {tensor: target for tensor, target in targets if self._types[tensor].kind == kind}

    def _layout(self, tensor: int) -> Layout:
        return Layout.parse(self._types[tensor].layout)

    def _shard_constant(self, tensor: int, target: str, value: Any) -> torch.Tensor:
        if not isinstance(value, torch.Tensor) or value.untyped_storage().device.type == "meta":
            raise InputError(
                f"the tensor attribute '{target}' has no values; register it as a buffer, or "
                "create it on a real device"
            )
        return self._layout(tensor).shard(value.detach(), self.transport.position).to(self.device)

    def _lower(self, symbols: tuple[tuple[str, int], ...]) -> Program:
        transport = self.transport
        rank = Rank(transport.position, transport.all_reduce, self.device, dict(symbols))
        return lower(self.plan, rank)

    def run_seeded(
        self, step: Compute, operands: list[torch.Tensor], seed: Any
    ) -> Sequence[torch.Tensor]:
        step.rank.seed = seed
        return step.op(operands)

    def draw_seed(self) -> Any:
        """From torch's generator, so that torch.manual_seed repeats a run, and agreed among the
        ranks, since launchers often seed each differently."""
        drawn = torch.randint(1 << 40, (1,), device="cpu").to(self.device)
        return int(self.transport.all_reduce(drawn, range(self.transport.mesh.ndim), "sum"))

    def _initial_slots(
        self, state: Mapping[int, DTensor], arguments: Sequence[Any]
    ) -> dict[int, torch.Tensor]:
        slots = self._local_constants | {
            tensor: state[tensor].to_local() for tensor in self._buffers
        }
        for tensor, argument in zip(self.plan.inputs, arguments, strict=True):
            if tensor >= 0:
                slots[tensor] = self._take_in(tensor, argument)
        # Backward may need a value that forward overwrites.
        for write in self.plan.writes:
            if write.target in slots:
                slots[write.target] = slots[write.target].clone()
        return slots

    def _take_in(self, tensor: int, argument: torch.Tensor) -> torch.Tensor:
        if argument.device != self.device:
            argument = argument.to(self.device)
        local = boundary.take_in(
            argument, self._layout(tensor), self.transport.mesh, self.transport
        )
        if local.requires_grad and torch.is_grad_enabled():
            # Its gradient must not be the very tensor that becomes a parameter's.
            local = local.view_as(local)
            local.register_hook(lambda grad: None if grad is None else grad.clone())
        return local

    def _write(self, frame: Frame, state: Mapping[int, DTensor], arguments: Sequence[Any]) -> None:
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

    def _result(
        self, frame: Frame, output: plan_pb2.Operand, symbols: Mapping[str, int]
    ) -> DTensor:
        local = frame.slots[operand_slot(self.plan, output)]
        layout = operand_layout(self.plan, output)
        shape: Shape = tensor_shape(self._types[output.tensor], symbols)
        result: DTensor = boundary.HandOut.apply(
            local, layout, shape, self.transport.mesh, frame.mover, frame.flow.claimed_storages
        )
        return result

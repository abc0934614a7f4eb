"""Runs a model's forward pass within a budget for its activations. See docs/chunking.md."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from shardplan import daemon
from shardplan.errors import InputError
from shardplan.export import Results, export_model, on_device_of
from shardplan.graph import graph_message
from shardplan.options import Options, plan_request
from shardplan.runtime.call import Rank
from shardplan.runtime.instructions import Frame, run_all
from shardplan.runtime.parameters import ParameterFlow
from shardplan.runtime.program import lower
from shardplan.runtime.saving import GatheredCopies
from shardplan.runtime.symbols import check_data_sizes, data_symbols
from shardplan.signature import as_arguments
from shardplan.transport.alone import Alone
from shardplan.v1 import analysis_pb2
from shardplan.wrapper import ModelWrapper

_KEPT_PROGRAMS = 32


def chunk(
    model: nn.Module | ExportedProgram,
    args: Sequence[Any] | torch.Tensor | None = None,
    memory: int | str | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    cluster: str | os.PathLike[str] | None = None,
    rules: Mapping[str, str] | None = None,
    server: str | None = None,
) -> ChunkedModule:
    """A module with the model's weights and results, whose activations stay within `memory`.

    It runs without gradients. `cluster` is the hardware that regions are chosen for.
    """
    if memory is None:
        raise InputError('chunk needs a budget, such as memory="256MiB"')
    if isinstance(model, ExportedProgram):
        if args is None and kwargs is None and model.example_inputs is not None:
            args, kwargs = model.example_inputs
        model = model.module()
    options = Options(rules=rules or {})
    if cluster is not None:
        options["cluster"] = cluster
    asked = plan_request((1,), memory, None, options)
    request = analysis_pb2.ChunkRequest(
        memory_bytes=asked.options.memory_bytes,
        graph_options=asked.graph_options,
        cluster=asked.cluster if cluster is not None else None,
    )
    return ChunkedModule(model, as_arguments(args), dict(kwargs or {}), request, server)


class ChunkedModule(ModelWrapper):
    """Shares the model's parameters and buffers, under their names. Arguments of other shapes, and
    a change between train() and eval(), are chunked anew at their first call."""

    def __init__(
        self,
        model: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        request: analysis_pb2.ChunkRequest,
        server: str | None,
    ) -> None:
        super().__init__(model)
        self._request, self._server = request, server
        self._programs: dict[Any, ChunkedProgram] = {}
        self._latest = self._program_for(args, kwargs)[0]
        self.training = model.training

    @property
    def peak_bytes(self) -> int:
        """The predicted peak of activations, for the latest arguments."""
        return self._latest.response.peak_bytes

    @property
    def peak_bytes_before(self) -> int:
        """The same without chunks."""
        return self._latest.response.peak_bytes_before

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._latest, leaves = self._program_for(args, kwargs)
        return self._latest.run(self._model, leaves)

    def train(self, mode: bool = True) -> ChunkedModule:
        if mode != self.training or any(m.training != mode for m in self._model.modules()):
            self._model.train(mode)
        self.training = mode
        return self

    def _program_for(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[ChunkedProgram, list[Any]]:
        leaves, spec = pytree.tree_flatten(on_device_of(self._model, (args, kwargs)))
        key = (
            spec,
            tuple(map(_describe, leaves)),
            tuple([member.training for member in self._model.modules()]),
        )
        if key not in self._programs:
            if len(self._programs) == _KEPT_PROGRAMS:
                del self._programs[next(iter(self._programs))]
            self._programs[key] = self._make_program(args, kwargs, leaves)
        return self._programs[key], leaves

    def _make_program(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], leaves: Sequence[Any]
    ) -> ChunkedProgram:
        with torch.inference_mode(False):
            exported = export_model(self._model, args, kwargs)
        tensors = [*leaves, *self._model.parameters(), *self._model.buffers()]
        devices = [t.device for t in tensors if isinstance(t, torch.Tensor)]
        device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))
        request = analysis_pb2.ChunkRequest()
        request.CopyFrom(self._request)
        request.graph.CopyFrom(graph_message(exported))
        response = daemon.call("Analysis/Chunk", request, analysis_pb2.ChunkResponse, self._server)
        return ChunkedProgram(response, exported, device)


def _describe(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.shape, leaf.dtype, leaf.device
    return type(leaf), repr(leaf)


class ChunkedProgram:
    """The daemon's answer for one export, as the program of a mesh of one device."""

    def __init__(
        self, response: analysis_pb2.ChunkResponse, exported: ExportedProgram, device: torch.device
    ) -> None:
        self.response = response
        plan = response.program
        check_data_sizes(plan, "Keep the number in a tensor, without .item()")
        plan.chunking.CopyFrom(response.chunking)
        self._transport = Alone()
        planned = {f"s{index}": symbol.value for index, symbol in enumerate(plan.names.symbols)}
        self._known = {name: planned[name] for name in planned.keys() - data_symbols(plan)}
        self.rank = Rank(
            self._transport.position, self._transport.all_reduce, device, planned, seed=None
        )
        self._program = lower(plan, self.rank, {})
        self._results = Results(exported)
        self._constants: dict[int, Any] = {}
        self._state: dict[int, Callable[[nn.Module], Any]] = {}
        for tensor, target in enumerate(plan.names.targets):
            kind = plan.types[plan.tensors[tensor]]
            if kind.kind == kind.CONSTANT:
                self._constants[tensor] = exported.constants[target]
            elif kind.kind in (kind.PARAMETER, kind.BUFFER):
                self._state[tensor] = operator.attrgetter(target)

    def given(self, model: nn.Module, leaves: Sequence[Any]) -> dict[int, Any]:
        """The tensors that no node makes."""
        tensors = self._constants | {tensor: get(model) for tensor, get in self._state.items()}
        return tensors | dict(zip(self.response.program.inputs, leaves, strict=True))

    @torch.no_grad()
    def run(self, model: nn.Module, leaves: Sequence[Any]) -> Any:
        plan, given = self.response.program, self.given(model, leaves)
        flow = ParameterFlow(self._transport, given, None)
        frame = Frame(
            slots=dict(given),
            mover=self._transport,
            flow=flow,
            copies=GatheredCopies(flow, ()),
            run_seeded=lambda step, operands: step.op(operands),
            seed=None,
            symbols=dict(self._known),
            evaluate=lambda number: number,
        )
        run_all(self._program.instructions, frame)
        for write in plan.writes:
            given[write.target].copy_(frame.slots[write.source.tensor])
        return self._results.unflatten(
            [frame.slots[output.tensor] for output in plan.outputs if output.tensor >= 0]
        )

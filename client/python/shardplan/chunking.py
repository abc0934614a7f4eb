"""Runs a model's forward pass within a budget for its activations. See docs/chunking.md."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from shardplan import daemon
from shardplan.chunking_loops import Loop, last_uses
from shardplan.errors import InputError
from shardplan.export import Results, export_model
from shardplan.graph import graph_message
from shardplan.layout import Position
from shardplan.options import Options, plan_request
from shardplan.runtime.call import Call, Rank
from shardplan.runtime.strategy import LocalOp, bind_strategy
from shardplan.signature import as_arguments
from shardplan.v1 import analysis_pb2, chunk_pb2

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


class ChunkedModule(nn.Module):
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
        super().__init__()
        # Not a submodule, so that names have no prefix.
        vars(self)["_model"] = model
        self._request, self._server = request, server
        self._programs: dict[Any, ChunkedProgram] = {}
        self._latest = self._program_for(args, kwargs)[0]
        self._parameters, self._buffers = model._parameters, model._buffers
        self._modules = model._modules
        self._non_persistent_buffers_set = model._non_persistent_buffers_set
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

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
            return getattr(self._model, name)

    def _program_for(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[ChunkedProgram, list[Any]]:
        leaves, spec = pytree.tree_flatten((args, kwargs))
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
    """The daemon's answer for one export, ready to run."""

    def __init__(
        self, response: analysis_pb2.ChunkResponse, exported: ExportedProgram, device: torch.device
    ) -> None:
        self.response = response
        plan = self._plan = response.program
        self._types = [plan.types[index] for index in plan.tensors]
        symbols = {f"s{index}": symbol.value for index, symbol in enumerate(plan.names.symbols)}
        self._rank = Rank(Position((1,), (0,)), _no_all_reduce, device, symbols)
        self._results = Results(exported)
        self._constants: dict[int, Any] = {}
        self._state: dict[int, Callable[[nn.Module], Any]] = {}
        for tensor, target in enumerate(plan.names.targets):
            kind = self._types[tensor]
            if kind.kind == kind.CONSTANT:
                self._constants[tensor] = exported.constants[target]
            elif kind.kind in (kind.PARAMETER, kind.BUFFER):
                self._state[tensor] = operator.attrgetter(target)
        self._steps = [self._step(step) for step in response.chunking.steps]
        kept = [o.tensor for o in plan.outputs]
        kept += [t for write in plan.writes for t in (write.target, write.source.tensor)]
        self._frees = last_uses([operands + outputs for _, operands, outputs in self._steps], kept)

    @torch.no_grad()
    def run(self, model: nn.Module, leaves: Sequence[Any]) -> Any:
        plan = self._plan
        slots: dict[int, Any] = self._constants | {t: get(model) for t, get in self._state.items()}
        slots.update(zip(plan.inputs, leaves, strict=True))
        for (op, operands, outputs), frees in zip(self._steps, self._frees, strict=True):
            slots.update(zip(outputs, op([slots[slot] for slot in operands]), strict=True))
            for slot in frees:
                del slots[slot]
        for write in plan.writes:
            slots[write.target].copy_(slots[write.source.tensor])
        return self._results.unflatten(
            [slots[output.tensor] for output in plan.outputs if output.tensor >= 0]
        )

    def _step(self, step: chunk_pb2.ChunkStep) -> tuple[LocalOp, list[int], list[int]]:
        if step.WhichOneof("kind") == "node":
            node = self._plan.nodes[step.node]
            return self._bind(step.node), [o.tensor for o in node.operands], list(node.outputs)
        region = self.response.chunking.regions[step.region]
        loop = Loop(self.response.chunking, step.region, self._bind, self._types)
        return loop, [p.tensor for p in region.inputs], [p.tensor for p in region.outputs]

    def _bind(self, index: int, adapt: Callable[[Call], None] | None = None) -> LocalOp:
        node = self._plan.nodes[index]
        inputs = [tuple(self._types[operand.tensor].shape) for operand in node.operands]
        outputs = [tuple(self._types[tensor].shape) for tensor in node.outputs]
        return bind_strategy(
            self._plan.strategies[node.strategy], inputs, outputs, self._rank, adapt
        )


def _no_all_reduce(*_: Any) -> NoReturn:
    raise AssertionError("one device has no collectives")

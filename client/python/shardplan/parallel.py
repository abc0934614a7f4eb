"""parallelize, and the module that it returns."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.export import ExportedProgram

from shardplan.agreement import check_given_plan, common_plan
from shardplan.errors import InputError
from shardplan.export import as_arguments, export_model, export_without_values, is_on_meta
from shardplan.graph import graph_message
from shardplan.layout import Layout
from shardplan.options import Options, Pins, plan_request
from shardplan.planning import Plan, export_digest
from shardplan.runtime.boundary import layout_of
from shardplan.runtime.runner import Runner
from shardplan.runtime.tracing import TracedRunner, run_in_graph
from shardplan.signature import Arguments, Results
from shardplan.state import named_state, shard_model, stored_types
from shardplan.transport import Transport, open_transport
from shardplan.transport.groups import local_device
from shardplan.v1 import graph_pb2, plan_pb2, planner_pb2

if TYPE_CHECKING:
    from typing_extensions import Unpack

PlanSource = Plan | str | os.PathLike[str]
# What an export bakes in: each module's training flag, and which tensors need gradients.
_ModeKey = tuple[tuple[bool, ...], tuple[bool, ...], tuple[bool, ...]]


def parallelize(
    model: nn.Module,
    args: Sequence[Any],
    mesh: DeviceMesh,
    kwargs: Mapping[str, Any] | None = None,
    memory: int | str | None = None,
    pins: Pins | None = None,
    transport: str = "torch",
    *,
    plan: PlanSource | None = None,
    eval_plan: PlanSource | None = None,
    dynamic_shapes: Any = None,
    **options: Unpack[Options],
) -> ParallelModule:
    """Returns the model sharded over `mesh`; `model` itself is left as it is. All ranks of the mesh
    call this together, with the same arguments. See docs/launcher.md."""
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be an nn.Module, not {type(model).__name__}")
    if not isinstance(mesh, DeviceMesh):
        raise InputError(f"mesh must be a DeviceMesh from init_device_mesh, not {mesh!r}")
    if any(isinstance(tensor, DTensor) for tensor in model.parameters()):
        raise InputError("the model is sharded already")
    args, kwargs = as_arguments(args), dict(kwargs or {})
    request = plan_request(mesh.shape, memory, pins, {"cluster": _cluster_of(mesh), **options})
    planner = _Planner(mesh, request, options.get("server"), dynamic_shapes, _load(eval_plan))
    given = _load(plan)
    mover = open_transport(transport, mesh, planner.server)
    if is_on_meta(model):
        program = export_without_values(model, args, kwargs, dynamic_shapes, local_device(mesh), {})
    else:
        program = export_model(model, args, kwargs, dynamic_shapes)
    arguments = Arguments(model, args, kwargs)
    leaves = arguments.flatten(args, kwargs)
    first_plan = planner.first_plan(program, leaves, given)
    module = ParallelModule(model, first_plan, mover, arguments, planner)
    module._add_mode(module._mode_key(leaves), first_plan, program)
    return module


def _load(source: PlanSource | None) -> Plan | None:
    return source if source is None or isinstance(source, Plan) else Plan.load(source)


def _cluster_of(mesh: DeviceMesh) -> str:
    if mesh.device_type != "cuda":
        return "cpu" if mesh.device_type == "cpu" else "h100"
    name = torch.cuda.get_device_name().lower()
    return next((profile for profile in ("h200", "a100") if profile in name), "h100")


class _Planner:
    """Gets the plan of each mode. The first one settles how tensors are stored."""

    def __init__(
        self,
        mesh: DeviceMesh,
        request: planner_pb2.PlanRequest,
        server: str | None,
        dynamic_shapes: Any,
        eval_plan: Plan | None,
    ) -> None:
        self.server, self.dynamic_shapes = server, dynamic_shapes
        self._mesh, self._request, self._eval_plan = mesh, request, eval_plan
        self._by_graph: dict[tuple[str, tuple[bool, ...]], Plan] = {}

    def first_plan(self, program: ExportedProgram, leaves: list[Any], given: Plan | None) -> Plan:
        graph = graph_message(program)
        if given is None:
            names = program.graph_signature.user_inputs
            sharded = {
                str(name): layout_of(leaf, self._mesh)
                for name, leaf in zip(names, leaves, strict=True)
                if isinstance(leaf, DTensor) and not layout_of(leaf, self._mesh).partials
            }
            pins = [(pin.glob, pin.layout) for pin in self._request.options.pins]
            given = self._ask(graph, _exact_pins(program, sharded) + pins)
        else:
            check_given_plan(self._mesh, given, graph)
            self._request.options.CopyFrom(given.message.options)
            self._request.cluster.CopyFrom(given.message.cluster)
        self._by_graph[_identity(graph)] = given
        return given

    def later_plan(self, program: ExportedProgram, model: nn.Module) -> Plan:
        graph = graph_message(program)
        if _identity(graph) not in self._by_graph:
            if self._eval_plan is not None and not model.training:
                check_given_plan(self._mesh, self._eval_plan, graph)
                plan = self._eval_plan
            else:
                stored = {name: layout_of(t, self._mesh) for name, t in named_state(model).items()}
                # A family of plans need not hold every stored layout; the pins say enough.
                self._request.options.ClearField("baseline")
                plan = self._ask(graph, _exact_pins(program, stored))
            self._by_graph[_identity(graph)] = plan
        return self._by_graph[_identity(graph)]

    def _ask(self, graph: graph_pb2.Graph, pins: list[tuple[str, str]]) -> Plan:
        request = planner_pb2.PlanRequest()
        request.CopyFrom(self._request)
        request.graph.CopyFrom(graph)
        request.options.ClearField("pins")
        for glob, layout in pins:
            request.options.pins.add(glob=glob, layout=layout)
        return common_plan(self._mesh, request, self.server)


def _identity(graph: graph_pb2.Graph) -> tuple[str, tuple[bool, ...]]:
    return export_digest(graph), tuple(given.meta.requires_grad for given in graph.bodies[0].inputs)


def _exact_pins(program: ExportedProgram, layouts: Mapping[str, Layout]) -> list[tuple[str, str]]:
    """Pins for the inputs, parameters and buffers among `layouts` that the graph reads."""
    placeholders = program.graph.find_nodes(op="placeholder")
    specs = program.graph_signature.input_specs
    names = [
        spec.target or node.name
        for node, spec in zip(placeholders, specs, strict=True)
        if node.users
    ]
    return [
        (re.sub(r"[*?[\\]", r"\\\g<0>", name), str(layouts[name]))
        for name in names
        if name in layouts and layouts[name].dims
    ]


@dataclass
class _Mode:
    plan: Plan
    runner: Runner
    traced: TracedRunner
    results: Results
    # For each of the runner's state: the table of its module that holds it, and its name there.
    state: list[tuple[dict[str, Any], str]]


class ParallelModule(nn.Module):
    """A model that runs by a plan. Its parameters and buffers are DTensors under their original
    names, and attributes such as `config` are the model's."""

    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        transport: Transport,
        arguments: Arguments,
        planner: _Planner,
    ) -> None:
        super().__init__()
        sharded = shard_model(model, plan.message, transport)
        # Not a submodule, so that names have no prefix.
        vars(self)["_model"] = sharded
        self._parameters, self._buffers = sharded._parameters, sharded._buffers
        self._modules = sharded._modules
        self._non_persistent_buffers_set = sharded._non_persistent_buffers_set
        self.training = sharded.training
        self._transport, self._arguments, self._planner = transport, arguments, planner
        self._exported_dtypes = {name: t.dtype for name, t in named_state(model).items()}
        self._members = list(sharded.modules())
        self._modes: list[_Mode] = []
        self._mode_numbers: dict[_ModeKey, int] = {}
        self._latest_plan = plan
        self._hold_gradients = False

    @property
    def plan(self) -> Plan:
        """The plan that the last call ran by. train() and eval() may each have their own."""
        return self._latest_plan

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        leaves = self._arguments.flatten(args, kwargs)
        number = self._mode_number(self._mode_key(leaves))
        mode = self._modes[number]
        self._latest_plan = mode.plan
        state = [table[name] for table, name in mode.state]
        if torch.compiler.is_compiling():
            return mode.results.unflatten(run_in_graph(mode.traced.number, state, leaves))
        mode.runner.accumulation.hold = self._hold_gradients
        return mode.results.unflatten(mode.runner.run(state, leaves))

    def train(self, mode: bool = True) -> ParallelModule:
        self._model.train(mode)
        self.training = mode
        return self

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """For all microbatches of a step but the last. The gradients of parameters that are used as
        stored stay unreduced, and reach `.grad` with the next backward of a call made outside."""
        before, self._hold_gradients = self._hold_gradients, True
        try:
            yield
        finally:
            self._hold_gradients = before

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
            return getattr(self._model, name)

    def _mode_key(self, leaves: Sequence[Any]) -> _ModeKey:
        members = self._members
        return (
            tuple([member.training for member in members]),
            tuple(
                [p.requires_grad for m in members for p in m._parameters.values() if p is not None]
            ),
            tuple([isinstance(leaf, torch.Tensor) and leaf.requires_grad for leaf in leaves]),
        )

    @torch.compiler.assume_constant_result
    def _mode_number(self, key: _ModeKey) -> int:
        numbers = self._mode_numbers
        if key not in numbers:
            # A plan also serves where fewer tensors need gradients than it was made for.
            covering = (number for other, number in numbers.items() if _covers(other, key))
            if (found := next(covering, None)) is not None:
                numbers[key] = found
            else:
                self._plan_mode(key)
        return numbers[key]

    def _plan_mode(self, key: _ModeKey) -> None:
        state = named_state(self._model)
        dtypes = {id(state[name]): dtype for name, dtype in self._exported_dtypes.items()}
        with torch.inference_mode(False):
            program = export_without_values(
                self._model,
                *self._arguments.examples(key[2]),
                self._planner.dynamic_shapes,
                local_device(self._transport.mesh),
                dtypes,
            )
            self._add_mode(key, self._planner.later_plan(program, self._model), program)

    def _add_mode(self, key: _ModeKey, plan: Plan, program: ExportedProgram) -> None:
        runner = Runner(plan.message, self._transport, program.constants)
        types = stored_types(plan.message, self._model)
        state = []
        for target in runner.state.values():
            path, _, name = target.rpartition(".")
            owner = self._model.get_submodule(path)
            table: dict[str, Any] = (
                owner._parameters if name in owner._parameters else owner._buffers
            )
            self._check_stored(target, table[name], types[id(table[name])])
            state.append((table, name))
        self._mode_numbers[key] = len(self._modes)
        self._modes.append(_Mode(plan, runner, TracedRunner(runner), Results(program), state))

    def _check_stored(self, name: str, tensor: torch.Tensor, kind: plan_pb2.TensorType) -> None:
        stored = layout_of(tensor, self._transport.mesh)
        if stored != Layout.parse(kind.layout):
            raise InputError(f"'{name}' is stored as {stored}, but this plan has {kind.layout}")
        if (
            tensor.requires_grad
            and not kind.requires_grad
            and not self.plan.message.options.inference
        ):
            raise InputError(f"'{name}' requires a gradient, but the plan was made without one")


def _covers(planned: _ModeKey, wanted: _ModeKey) -> bool:
    same_parameters = planned[:2] == wanted[:2]
    return same_parameters and all(a or not b for a, b in zip(planned[2], wanted[2], strict=True))

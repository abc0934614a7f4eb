"""A model's captures, each with the calls that it holds for and its plans."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from shardplan import trees
from shardplan.capture import Capture, set_aside
from shardplan.capture.failures import Scope, Untraceable
from shardplan.capture.part import Autocast, Opacity, Part
from shardplan.capture.sizes import Dynamic, Shapes
from shardplan.capture.subject import Subject, shapes_of
from shardplan.capture.tape import Source, TensorType, memory_order
from shardplan.capture.tracer import Trace
from shardplan.errors import InputError, ShardplanError
from shardplan.layout import Layout
from shardplan.pipeline.requests import without_pipeline
from shardplan.pipeline.runner import PipelineRunner
from shardplan.pipeline.stage import Stage
from shardplan.planning import (
    Planner,
    apart,
    example_of,
    is_for,
    opacity_of,
    repeats_in,
    sharded_layouts,
)
from shardplan.plans import Plan
from shardplan.runtime.boundary import layout_of, take_in
from shardplan.runtime.eager import EagerRunner
from shardplan.runtime.held import HeldGradients
from shardplan.runtime.runner import Runner
from shardplan.runtime.symbols import bind_symbols
from shardplan.state import broadcast_values, make_whole
from shardplan.transport import Transport
from shardplan.v1 import plan_pb2

_KEPT_VARIANTS = 16
_KEPT_PLANS = 64
# After this many captures for one cause, the module that reads it runs eagerly.
_PATIENCE = 4
# Sharded integer arguments up to this size are gathered for a capture, which may branch on them.
_MOST_GATHERED_BYTES = 64 << 20


@dataclass
class Call:
    """With local batches, the leaves are those of the joined batch."""

    leaves: list[Any]
    form: trees.Form
    names: Callable[[], list[str]]
    dynamic: Dynamic
    own_leaves: list[Any] = field(default_factory=list)
    # Why the ranks' batches cannot be joined, if so.
    obstacle: str = ""

    def __post_init__(self) -> None:
        self.shapes = shapes_of(self.leaves)


def surroundings(device_type: str) -> tuple[Any, ...]:
    autocast = Autocast.now(device_type)
    return torch.is_grad_enabled(), autocast.enabled and autocast, torch.get_default_dtype()


@dataclass
class Miss:
    why: str
    # For a cause that may come again and again: what it is, and who reads it.
    cause: str = ""
    scope: Scope = ()


@dataclass
class Execution:
    plan: Plan
    runner: Runner | EagerRunner | PipelineRunner
    # Each gives one of the runner's parameters, buffers and constants.
    fetchers: list[Callable[[], torch.Tensor]]


class _Export(NamedTuple):
    """Of a plan from an export: the capture that it stands for, and the export's constants."""

    digests: tuple[str, str]
    literals: str
    constants: dict[str, torch.Tensor]


class Variant:
    def __init__(self, number: int, made: Capture, call: Call) -> None:
        self.number, self.capture, self.is_last_resort = number, made, bool(call.obstacle)
        self.surroundings = surroundings(made.subject.device.type)
        self.executions: list[Execution] = []
        self.by_shapes: dict[Shapes, Execution] = {}
        nodes = made.trace.tape.nodes if made.trace else []
        # Whether reshape copies, and so what a write reaches, depends on strides.
        self._writes = any(v and v.storage.is_written for node in nodes for v in node.results)

    def state_miss(self) -> Miss | None:
        if surroundings(self.capture.subject.device.type) != self.surroundings:
            return Miss("the grad mode, autocast or the default dtype has changed")
        cell = self.capture.guard.broken()
        return None if cell is None else Miss(f"{cell.label} has changed", cell.label, cell.scope)

    def call_miss(self, call: Call) -> Miss | None:
        example, trace = self.capture.example, self.capture.trace
        if self.is_last_resort != bool(call.obstacle):
            return Miss(call.obstacle or "the batches can be joined")
        if trace is None:
            return None
        if call.form != example.form or not all(
            map(self._suits, call.leaves, example.leaves, example.requires_grad)
        ):
            return Miss("the arguments have changed")
        if (self._writes or trace.minds_repeats) and repeats_in(call.leaves) != example.repeats:
            return Miss("a tensor is passed twice")
        return None if trace.sizes.admits(call.shapes) else Miss("the sizes have changed")

    def _suits(self, leaf: Any, example: Any, requires_grad: bool) -> bool:
        if not isinstance(example, TensorType):
            return trees.same_constant(leaf, example)
        return (
            isinstance(leaf, torch.Tensor)
            and (leaf.dtype, leaf.requires_grad) == (example.dtype, requires_grad)
            and not (self._writes and memory_order(leaf.shape, leaf.stride()) != example.order)
        )

    def require_unchanged(self) -> None:
        """After a call."""
        if self.capture.parts and (cell := self.capture.guard.broken()) is not None:
            raise ShardplanError(
                f"{cell.label} changed during the call, in a part that runs eagerly, but the plan "
                "has its old value. Name a module that holds both uses in opaque="
            )


def value_miss(
    trace: Trace | None, call: Call, transport: Transport, device: torch.device
) -> Miss | None:
    if trace is None or not trace.value_guards:
        return None
    gathered: dict[Source, torch.Tensor] = {}

    def whole(source: Source) -> torch.Tensor:
        if source not in gathered:
            tensor = call.leaves[source.place] if source.fetch is None else source.fetch()
            gathered[source] = whole_of(tensor, transport)
        return gathered[source]

    for guard in trace.value_guards:
        with torch.autocast(device.type, enabled=False):
            found = guard.compute(whole, trace.sizes.evaluator(call.shapes))
        if repr(found) != repr(guard.expected):
            why = f"it branches on, or counts by, values that keep changing{guard.place}"
            return Miss(f"a value that forward reads has changed{guard.place}", why, guard.scope)
    return None


def whole_of(tensor: torch.Tensor, transport: Transport) -> torch.Tensor:
    with torch.no_grad():
        return take_in(tensor, Layout.whole(tensor.dim()), transport.mesh, transport)


class Variants:
    """All ranks make the same variants in the same order."""

    def __init__(self, planner: Planner, transport: Transport, opacity: Opacity) -> None:
        self.planner, self.transport, self.opacity = planner, transport, opacity
        self.held = HeldGradients(transport)
        # With a pipeline, `transport` is within this stage.
        self.stage: Stage | None = None
        # The latest to be used is first.
        self.known: list[Variant] = []
        self.plans: collections.deque[Plan] = collections.deque(maxlen=_KEPT_PLANS)
        self.eval_plan: Plan | None = None
        self.dynamic_shapes: Any = None
        # Gives a reason why a capture does not suit local batches, if there is one.
        self.objection: Callable[[Capture, Call], str | None] = lambda *_: None
        self._numbers = itertools.count()
        self._causes: collections.Counter[tuple[str, Scope]] = collections.Counter()
        self._exports: dict[Plan, _Export] = {}
        self._plain_parameters: dict[int, torch.Tensor] = {}

    def copy_for(self, subject: Subject) -> Variants:
        planner = copy.copy(self.planner)
        planner.subject = subject
        opacity = dataclasses.replace(self.opacity, reasons=dict(self.opacity.reasons))
        twin = Variants(planner, self.transport, opacity)
        twin.plans, twin._exports, twin.objection = self.plans, self._exports, self.objection
        twin.eval_plan, twin.dynamic_shapes = self.eval_plan, self.dynamic_shapes
        return twin

    def find(self, call: Call, among: Iterable[int] | None = None) -> Variant | Miss:
        """`among` are the numbers of those whose state is known to hold."""
        misses = []
        for variant in self.known:
            if among is not None and variant.number not in among:
                continue
            miss = (among is None and variant.state_miss()) or variant.call_miss(call)
            miss = miss or value_miss(
                variant.capture.trace, call, self.transport, self.planner.subject.device
            )
            if not miss:
                if variant is not self.known[0]:
                    self.known.sort(key=lambda other: other is not variant)
                return variant
            misses.append(miss)
        if among is not None:
            misses += filter(None, (variant.state_miss() for variant in self.known[:1]))
        return misses[0] if misses else Miss("the model has changed")

    def add(self, call: Call, miss: Miss | None, given: Plan | None = None) -> tuple[Variant, Plan]:
        planner, mesh = self.planner, self.transport.mesh
        self._lose_patience(miss)
        if not planner.is_first and self.stage is None:
            self._adopt_new_parameters()
        names = call.names()
        example = example_of(planner.subject, call.leaves, call.form, names, call.dynamic)
        example.own_leaves = call.own_leaves
        for place, leaf in enumerate(call.leaves):
            is_small = isinstance(leaf, DTensor) and leaf.numel() * 8 <= _MOST_GATHERED_BYTES
            if is_small and not leaf.is_floating_point() and not leaf.is_meta:
                example.values[place] = whole_of(leaf, self.transport)
        offered = given or (None if planner.subject.model.training else self.eval_plan)
        if offered and offered._capture_digests is None:
            # For good, so that this plan also serves later captures, as one without gradients.
            self.opacity.is_for_export = True
        opacity = apart(self.opacity, call.obstacle) if call.obstacle else self.opacity
        opacity = opacity_of(offered, opacity) if offered else opacity

        def choose(made: Capture) -> Plan | None:
            if made.whole is not None:
                without_pipeline(planner.request.options, made.whole.reason)
            if given is None and (known := self._known_plan(made, call)):
                return known
            if offered is not None:
                constants = planner.accept(offered, made, self.dynamic_shapes)
                if offered._capture_digests is None:
                    self._exports[offered] = _Export(made.digests, made.literals, constants)
                if given is None:
                    self.eval_plan = None
                    self.check_given(offered, made)
            return offered

        layouts = sharded_layouts(call.leaves, names, mesh)
        made, plan = planner.capture_and_plan(
            example, opacity, layouts, lambda made: self.objection(made, call), choose
        )
        made.example.values = made.example.own_leaves = []
        self.known.insert(0, Variant(next(self._numbers), made, call))
        del self.known[_KEPT_VARIANTS:]
        _warn_if_whole(made, self.opacity, mesh.size())
        return self.known[0], plan

    def planned(self, variant: Variant, call: Call) -> Execution | None:
        """Without the daemon, and without other ranks."""
        shapes = call.shapes if variant.capture.trace else ()
        if shapes not in variant.by_shapes:
            plan = self._known_plan(variant.capture, call)
            if plan is None:
                return None
            self.execute_by(variant, plan, call)
        return variant.by_shapes[shapes]

    def plan_again(self, variant: Variant, call: Call) -> Execution:
        """For sizes that break the guards of the variant's plans."""
        layouts = sharded_layouts(call.leaves, call.names(), self.transport.mesh)
        plan = self.planner.ask(variant.capture, call.shapes, layouts)
        return self.execute_by(variant, plan, call)

    def execute_by(self, variant: Variant, plan: Plan, call: Call) -> Execution:
        if plan not in self.plans:
            self.plans.appendleft(plan)
        execution = next((e for e in variant.executions if e.plan is plan), None)
        if execution is None:
            execution = self._prepare(variant.capture, plan)
            variant.executions = [execution, *variant.executions[:_KEPT_PLANS]]
        variant.by_shapes[call.shapes if variant.capture.trace else ()] = execution
        return execution

    def outgrow(self, variant: Variant, part: Part, what: str) -> None:
        """The next capture sets the module around this part aside."""
        self.known.remove(variant)
        subject = self.planner.subject
        known = {subject.paths[id(part.scope[-1])]} if part.is_module else set()
        failure = Untraceable(f"{part.label} cannot run alone: {what}", part.scope)
        set_aside(subject, self.opacity, failure, known, set())

    def _prepare(self, made: Capture, plan: Plan) -> Execution:
        subject, transport = made.subject, self.transport
        eager = [subject.model] if made.whole else [p.scope[-1] for p in made.parts if p.is_module]
        for held in (held for module in eager for held in subject.state_under(module)):
            if not held.is_parameter:
                make_whole(held.tensor, transport)
        if made.trace is None:
            assert made.whole is not None
            local = self.opacity.has_local_batches
            whole = EagerRunner(plan.message, transport, subject, made.whole, is_local=local)
            return Execution(plan, whole, [])
        fetchers = _fetchers(made)
        for target, value in self._exports[plan].constants.items() if plan in self._exports else ():
            if target not in fetchers or target.startswith("lifted_tensor"):
                fetchers[target] = lambda value=value: value  # type: ignore[misc]
        if plan.message.HasField("pipeline") != (self.stage is not None):
            raise InputError("a model's plans must all have its pipeline, or none of them")
        if self.stage is not None:
            return Execution(
                plan, PipelineRunner(plan.message, self.stage, made.trace, fetchers), []
            )
        runner = Runner(plan.message, transport, made.trace, self.held)
        return Execution(plan, runner, [fetchers[target] for target in runner.state.values()])

    def _known_plan(self, made: Capture, call: Call) -> Plan | None:
        return next((plan for plan in self.plans if self._serves(plan, made, call)), None)

    def _serves(self, plan: Plan, made: Capture, call: Call) -> bool:
        export = self._exports.get(plan)
        if not is_for(export.digests if export else plan._capture_digests, made):
            return False
        if (export and export.literals != made.literals) or self._storage_mismatch(plan, made):
            return False
        message = plan.message
        if made.trace is None:
            return True
        inputs = zip(message.inputs, made.example.requires_grad, strict=True)
        # A plan also serves where fewer arguments need gradients than it was made for.
        if torch.is_grad_enabled() and any(
            needs and t >= 0 and not message.types[message.tensors[t]].requires_grad
            for t, needs in inputs
        ):
            return False
        try:
            bind_symbols(message, call.leaves)
        except InputError:
            return False
        return True

    def check_given(self, plan: Plan, made: Capture) -> None:
        if mismatch := self._storage_mismatch(plan, made, is_given=True):
            raise InputError(mismatch)

    def _storage_mismatch(self, plan: Plan, made: Capture, *, is_given: bool = False) -> str | None:
        message, fetchers = plan.message, _fetchers(made)
        for index, target in zip(message.tensors, message.names.targets, strict=True):
            kind = message.types[index]
            if target not in fetchers:
                continue
            tensor = fetchers[target]()
            if list(tensor.shape) != list(kind.shape) or tensor.dtype != getattr(
                torch, kind.stored_dtype or kind.dtype
            ):
                return f"'{target}' has another shape or dtype than this plan says"
            stored = layout_of(tensor, self.transport.mesh)
            if kind.kind == plan_pb2.TensorType.PARAMETER and stored != Layout.parse(kind.layout):
                return f"'{target}' is stored as {stored}, but this plan has {kind.layout}"
            if torch.is_grad_enabled() and tensor.requires_grad != kind.requires_grad:
                if tensor.requires_grad:
                    return f"'{target}' requires a gradient, but the plan was made without one"
                if not is_given:
                    return f"'{target}' is frozen"
        return None

    def _adopt_new_parameters(self) -> None:
        """Those of a module that was attached later stay plain tensors, whole on every rank."""
        for parameter in self.planner.subject.model.parameters():
            if not isinstance(parameter, DTensor) and id(parameter) not in self._plain_parameters:
                self._plain_parameters[id(parameter)] = parameter
                broadcast_values([parameter], self.transport.mesh)

    def _lose_patience(self, miss: Miss | None) -> None:
        if miss is None or not miss.cause or miss.cause.endswith("training"):
            return
        self._causes[miss.cause, miss.scope] += 1
        if self._causes[miss.cause, miss.scope] != _PATIENCE:
            return
        is_attribute = miss.why.startswith(miss.cause)
        if is_attribute and len(miss.scope) < 2:
            warnings.warn(
                f"shardplan: {miss.cause} keeps changing, and each change is planned anew. Keep a "
                "value that changes often in a buffer, or pass it as a tensor",
                stacklevel=2,
            )
            return
        reason = f"{miss.cause} keeps changing" if is_attribute else miss.cause
        subject = self.planner.subject
        if all(id(module) in subject.paths for module in miss.scope):
            set_aside(subject, self.opacity, Untraceable(reason, miss.scope), set(), set())


def _fetchers(made: Capture) -> dict[str, Callable[[], torch.Tensor]]:
    """By target."""
    fetchers: dict[str, Callable[[], torch.Tensor]] = {
        target: functools.partial(dict.__getitem__, table, key)
        for held in made.state
        for table, key, target in held.places
    }
    sources = [value.storage.source for value in made.trace.tape.state] if made.trace else []
    return fetchers | {s.target: s.fetch for s in sources if s and s.fetch}


def _warn_if_whole(made: Capture, declared: Opacity, ranks: int) -> None:
    """Unless the user asked for it."""
    if made.whole is None or ranks == 1 or "" in declared.declared:
        return
    if not made.whole.habits.runs_apart:
        warnings.warn(
            f"shardplan: every rank runs the whole batch eagerly, since {made.whole.reason}. To "
            'run each rank\'s own rows, as FSDP does, pass batch="local" and opaque={"": "rows"}',
            stacklevel=2,
        )
    elif "" in made.opacity.declared:
        warnings.warn(
            f"shardplan: the ranks' batches cannot be joined, since {made.whole.reason}. Each rank "
            "runs its own rows eagerly, as under FSDP",
            stacklevel=2,
        )

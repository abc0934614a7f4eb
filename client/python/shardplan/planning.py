"""From a model and an example to a capture and a plan that all ranks agree on."""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.export import ExportedProgram

from shardplan.agreement import of_all_ranks, on_first_rank, require_same, together
from shardplan.capture import Capture, capture, set_aside
from shardplan.capture.failures import Untraceable
from shardplan.capture.message import digest_of
from shardplan.capture.part import FUNCTION_NODE, MODEL_NODE, Opacity, Part
from shardplan.capture.sizes import Dynamic, Shapes
from shardplan.capture.subject import Example, Subject
from shardplan.capture.tape import TensorType, memory_order
from shardplan.errors import InputError, ShardplanError
from shardplan.export import export_without_values
from shardplan.graph import graph_message
from shardplan.host_operands import capturing_host_operands
from shardplan.layout import Layout
from shardplan.lending import values_of
from shardplan.options import Opaque, Options, Pins, mesh_sizes, plan_request
from shardplan.plans import Plan, export_digest, request_plan
from shardplan.plans import _unpickle as _unpickle  # older pickles name it here
from shardplan.runtime.boundary import layout_of
from shardplan.signature import Signature, as_arguments, declared_dimensions
from shardplan.state import ModelCopy
from shardplan.stepping.rows import places_with_rows, with_any_rows
from shardplan.summary import OPAQUE_OP
from shardplan.trees import Form
from shardplan.v1 import plan_pb2, planner_pb2

if TYPE_CHECKING:
    from typing_extensions import Unpack

PlanSource = Plan | str | os.PathLike[str]
_REFUSED_NODE = re.compile(r"node '([^']+)'(?: \([^)]*\))?: (.*?)(?: \(on rank \d+\))?", re.DOTALL)


def plan(
    model: nn.Module | ExportedProgram,
    args: Sequence[Any] | None = None,
    mesh: int | str | Sequence[int] | DeviceMesh | None = None,
    kwargs: Mapping[str, Any] | None = None,
    memory: int | str | None = None,
    pins: Pins | None = None,
    *,
    devices: int | None = None,
    dynamic_shapes: Any = None,
    **options: Unpack[Options],
) -> Plan:
    """Plans a model for a mesh, or for the best mesh of so many `devices`. It needs no process
    group, and the model may be on `meta`."""
    if devices is not None and (mesh is not None or type(devices) is not int):
        raise InputError("give either mesh, as in mesh=(2, 4), or a number of devices")
    if devices is not None and not 0 < devices < 2**31:
        raise InputError(f"devices={devices}: give a number from 1 to {2**31 - 1}")
    request = plan_request(() if devices else mesh_sizes(mesh), memory, pins, options)
    request.devices = devices or 0
    if isinstance(model, ExportedProgram):
        request.graph.CopyFrom(graph_message(model))
        return request_plan(
            request, options.get("server"), export_digest(request.graph), options.get("trace")
        )
    if not isinstance(model, nn.Module):
        raise InputError(f"expected an nn.Module or an ExportedProgram, not {type(model).__name__}")
    subject, example = _subject_and_example(
        model,
        as_arguments(args),
        kwargs or {},
        dynamic_shapes,
        any_rows=bool(request.options.global_batch),
    )
    planner = Planner(None, request, options, subject)
    opacity = declared_opacity(model, options.get("opaque"), local=False)
    with torch.set_grad_enabled(not request.options.inference):
        return planner.capture_and_plan(example, opacity, {})[1]


def capture_alone(model: nn.Module, kwargs: Mapping[str, Any], dynamic_shapes: Any) -> Capture:
    """What `plan` would ask the daemon about."""
    subject, example = _subject_and_example(model, (), kwargs, dynamic_shapes)
    planner = Planner(None, planner_pb2.PlanRequest(), {}, subject)
    return planner.capture(example, declared_opacity(model, None, local=False))


def _subject_and_example(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    dynamic_shapes: Any,
    *,
    any_rows: bool = False,
) -> tuple[Subject, Example]:
    subject, signature = ModelCopy(model, None).subject, Signature(model, args, kwargs)
    leaves, form = signature.flatten(args, kwargs, strict=True)
    dynamic = declared_dimensions(signature, model, leaves, form, dynamic_shapes)
    if any_rows:
        leaves, dynamic = with_any_rows(leaves, places_with_rows(leaves), dynamic)
    return subject, example_of(subject, leaves, form, signature.names(form), dynamic)


def load_plan(source: PlanSource | None) -> Plan | None:
    return source if source is None or isinstance(source, Plan) else Plan.load(source)


def example_of(
    subject: Subject, leaves: Sequence[Any], form: Form, names: list[str], dynamic: Dynamic
) -> Example:
    def described(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if leaf.layout != torch.strided or leaf.is_nested:
            raise InputError(f"an argument is a {leaf.layout} tensor; pass dense ones")
        order = memory_order(leaf.shape, leaf.stride())
        return TensorType.dense(leaf.shape, leaf.dtype, subject.device, order)

    def values_on_device(tensor: torch.Tensor | None) -> torch.Tensor | None:
        values = None if tensor is None else values_of(tensor)
        return None if values is None else values.to(subject.device)

    tensors = [leaf if isinstance(leaf, torch.Tensor) else None for leaf in leaves]
    return Example(
        leaves=list(map(described, leaves)),
        form=form,
        names=names,
        requires_grad=[t is not None and t.requires_grad for t in tensors],
        values=list(map(values_on_device, tensors)),
        dynamic=dynamic,
        repeats=repeats_in(leaves),
    )


def repeats_in(leaves: Sequence[Any]) -> dict[int, int]:
    first: dict[int, int] = {}
    places = [(place, leaf) for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    return {p: first[id(t)] for p, t in places if first.setdefault(id(t), p) != p}


def declared_opacity(model: nn.Module, opaque: Opaque | None, *, local: bool) -> Opacity:
    if isinstance(opaque, str) or not isinstance(opaque, Mapping | Sequence | None):
        raise InputError(
            'opaque must list module paths, or be a dict such as {"*.experts": "rows"}'
        )
    words = dict(opaque) if isinstance(opaque, Mapping) else dict.fromkeys(opaque or (), "auto")
    paths = [path for path, _ in model.named_modules()]
    declared: dict[str, str] = {}
    for glob, word in words.items():
        if word not in ("auto", "rows", "whole"):
            raise InputError(f'opaque: {glob!r} has {word!r}; use "auto", "rows" or "whole"')
        found = [p for p in paths if p == glob or (p and fnmatch.fnmatchcase(p, str(glob)))]
        if not found:
            raise InputError(f"opaque: {glob!r} matches no module, such as {paths[-1]!r}")
        declared |= dict.fromkeys(found, word)
    return Opacity(dict.fromkeys(declared, "opaque= names it"), declared, local)


def _module_parts(made: Capture) -> dict[str, Part]:
    return {made.subject.paths[id(part.scope[-1])]: part for part in made.parts if part.is_module}


class Planner:
    """Without a mesh it works alone. Otherwise all ranks call each method together."""

    def __init__(
        self,
        mesh: DeviceMesh | None,
        request: planner_pb2.PlanRequest,
        options: Options,
        subject: Subject,
    ) -> None:
        self.mesh, self.request, self.subject = mesh, request, subject
        self.server, self.trace = options.get("server"), options.get("trace")
        # The first plan settles how tensors are stored.
        self.is_first = True

    def capture(self, example: Example, opacity: Opacity) -> Capture:
        """What is opaque on one rank, as for a hook that only it has, is so on all."""
        earlier = None
        while True:
            work = functools.partial(
                capture, self.subject, example, opacity, is_first=self.is_first
            )
            with capturing_host_operands(self.subject.device):
                made = together(self.mesh, work)
            parts = _module_parts(made)
            reasons = (
                {"": made.whole.reason} if made.whole else {p: x.reason for p, x in parts.items()}
            )
            effects = {path for path, part in parts.items() if part.behaviour.has_effects}
            habits = made.whole and made.whole.habits
            everyone = of_all_ranks(self.mesh, (reasons, effects, habits, made.opacity.may_try))
            found = [(r.keys(), e) for r, e, _, _ in everyone]
            # If another round changed nothing, the models differ, which planning will say.
            if found in ([found[0]] * len(found), earlier):
                break
            earlier = found
            opacity = dataclasses.replace(
                made.opacity,
                reasons={p: why for r, *_ in reversed(everyone) for p, why in r.items()},
                with_effects=set().union(*(e for _, e, _, _ in everyone)),
                may_try=all(may_try for *_, may_try in everyone),
            )
        if made.whole is not None:
            # A rank that found how to join the batches has seen what the others have missed.
            known = [habits for _, _, habits, _ in everyone if habits]
            made.whole.habits = dataclasses.replace(
                min(known, key=lambda habits: (habits.runs_apart, not habits.sums)),
                is_bare=any(habits.is_bare for habits in known),
            )
        return made

    def capture_and_plan(
        self,
        example: Example,
        opacity: Opacity,
        layouts: Mapping[str, Layout],
        objection: Callable[[Capture], str | None] = lambda _: None,
        choose: Callable[[Capture], Plan | None] = lambda _: None,
    ) -> tuple[Capture, Plan]:
        """`objection` may say why each rank must run its own rows, and `choose` give a plan in the
        daemon's place. What the daemon cannot plan becomes opaque."""
        failed_kinds: set[Any] = set()
        while True:
            made = self.capture(example, opacity)
            opacity = made.opacity
            if reason := self._agreed_objection(made, objection):
                opacity = apart(opacity, reason)
                continue
            chosen = choose(made)
            try:
                return made, chosen or self.ask(made, example.shapes, layouts)
            except ShardplanError as error:
                failure = self._refused_node(made, error)
                if failure is None:
                    raise
            if made.trace is not None and made.trace.sizes.symbols:
                example = dataclasses.replace(example, dynamic={})
            else:
                set_aside(self.subject, opacity, failure, set(opacity.reasons), failed_kinds)

    def _agreed_objection(
        self, made: Capture, objection: Callable[[Capture], str | None]
    ) -> str | None:
        """After it, all ranks have the same capture, and so find the same plan or none."""
        identity = _identity(made)
        if made.opacity.has_local_batches and made.trace is not None:
            # At first, the ranks' tensors are yet to be made alike.
            identity += "" if self.is_first else made.read_only_print()
            own = together(self.mesh, lambda: objection(made))
            identities, reasons = zip(*of_all_ranks(self.mesh, (identity, own)), strict=True)
            if len(set(identities)) > 1:
                return "forward does something else on some ranks"
            return next(filter(None, reasons), None)
        require_same(self.mesh, model_or_arguments=identity)
        return None

    def _refused_node(self, made: Capture, error: ShardplanError) -> Untraceable | None:
        match = _REFUSED_NODE.fullmatch(str(error))
        if match is None or made.trace is None:
            return None
        node = next((node for node in made.trace.tape.nodes if node.name == match[1]), None)
        ruled = [rule.op for rule in self.request.graph_options.rules]
        if node is None or any(f"{node.op}.".startswith(f"{op}.") for op in ruled):
            return None
        return Untraceable(f"the planner refuses its {node.name}: {match[2]}", node.scope)

    def ask(self, made: Capture, shapes: Shapes, layouts: Mapping[str, Layout]) -> Plan:
        """`layouts` are those of the sharded arguments, by name."""
        request = planner_pb2.PlanRequest()
        request.CopyFrom(self.request)
        own = [(pin.glob, pin.layout) for pin in request.options.pins] if self.is_first else []
        request.options.ClearField("pins")
        for glob, layout in self._exact_pins(made, layouts) + own:
            request.options.pins.add(glob=glob, layout=layout)
        ranks = request.devices or torch.Size(request.mesh).numel()
        if made.whole and made.whole.units and ranks > 1 and not request.options.random_seed:
            request.options.baseline = "ddp" if request.options.baseline == "ddp" else "fsdp"
            if request.options.baseline == "fsdp":
                request.options.gather_again = "always"  # As the eager fallback does.
        if made.whole and (option := _needing_a_trace(request.options)):
            raise InputError(
                f"{option} needs a traced model, and this one runs eagerly as a whole, since "
                f"{made.whole.reason}"
            )
        # A loop over slices can run neither.
        if made.trace and (made.trace.tape.data_sizes or made.parts):
            request.options.no_chunks = True
        question = digest_of(request.SerializeToString(deterministic=True))
        require_same(
            self.mesh,
            model_or_arguments=digest_of((made.digests, made.trace and shapes)),
            options=question,
        )

        def ask_daemon() -> Plan:
            request.graph.CopyFrom(made.graph(shapes, ranks))
            answer = request_plan(
                request, self.server, "/".join(made.digests), self.trace if self.is_first else None
            )
            if any(s.op == OPAQUE_OP and s.fallback for s in answer.message.strategies):
                raise ShardplanError(
                    "the model has parts that run eagerly, and this daemon is too old to plan "
                    "them; upgrade shardpland"
                )
            return answer

        return on_first_rank(self.mesh, ask_daemon)

    def _exact_pins(self, made: Capture, layouts: Mapping[str, Layout]) -> list[tuple[str, str]]:
        """For the sharded arguments, and after the first plan the stored tensors, that are read."""
        if made.trace is not None:
            tape = made.trace.tape
            read = [
                v for v in (*tape.arguments, *tape.state) if v and (v.is_read or v in tape.results)
            ]
            sources = [(v.name, v.storage.source) for v in read]
            names = {s.target if s.fetch else name: s.target for name, s in sources if s}
        else:
            units = made.whole.units if made.whole else []
            names = {held.name: held.name for unit in units for held in unit.members}
        known = dict(layouts)
        if made.opacity.has_local_batches:
            buffers = (held for held in made.state if not held.is_parameter)
            known |= {held.name: Layout.whole(held.tensor.dim()) for held in buffers}
        if self.mesh is not None and not self.is_first:
            # In a pipeline, they are on the stage's mesh.
            known |= {
                held.name: layout_of(held.tensor, getattr(held.tensor, "device_mesh", self.mesh))
                for held in self.subject.state.values()
            }
        return [
            (re.sub(r"[*?[\\]", r"\\\g<0>", name), str(known[target]))
            for name, target in names.items()
            if target in known and known[target].dims
        ]

    def accept(self, given: Plan, made: Capture, dynamic_shapes: Any) -> dict[str, torch.Tensor]:
        """Checks a plan of the user's. Returns the constants of the export that it is for, if it
        was made from one."""
        message, mesh = given.message, self.mesh
        digest = digest_of(message.SerializeToString(deterministic=True))
        require_same(mesh, plan=digest)
        if mesh is not None and tuple(message.mesh) != tuple(mesh.shape):
            raise InputError(f"the plan is for mesh {tuple(message.mesh)}, not {tuple(mesh.shape)}")
        if given._capture_digests is None:
            return together(mesh, lambda: self._accept_export(given, made, dynamic_shapes))
        if not is_for(given._capture_digests, made):
            raise _another_graph()
        return {}

    def _accept_export(
        self, given: Plan, made: Capture, dynamic_shapes: Any
    ) -> dict[str, torch.Tensor]:
        message = given.message
        parts = made.parts
        if made.trace is None:
            raise _lost_by_export(made.opacity.reasons[""])
        if parts:
            raise _lost_by_export(f"{parts[0].label}: {parts[0].reason}")
        if cut := made.trace.tape.cut_off_by_export():
            raise _lost_by_export(f"the gradient of '{cut.name}', which is cast under no_grad")
        tensors = sum(output.tensor >= 0 for output in message.outputs)
        if (len(message.inputs), tensors) != (
            len(made.example.leaves),
            len(made.trace.tape.results),
        ):
            raise _another_graph()
        has_constants = any(kind.kind == plan_pb2.TensorType.CONSTANT for kind in message.types)
        if not given._export_digest and not has_constants:
            return {}
        program = export_without_values(self.subject, made.example, dynamic_shapes)
        if given._export_digest not in ("", export_digest(graph_message(program))):
            raise _another_graph()
        return {name: t for name, t in program.constants.items() if isinstance(t, torch.Tensor)}


def apart(opacity: Opacity, reason: str) -> Opacity:
    """The whole model runs eagerly, each rank on its own rows."""
    return dataclasses.replace(opacity, reasons={"": reason}, declared={"": "rows"})


def opacity_of(given: Plan, opacity: Opacity) -> Opacity:
    """With the modules that are opaque in a plan, which may have been made without values."""
    reasons = {}
    for part in given.to_dict()["opaque"] if given._capture_digests else ():
        kind = part["node"].partition("_")[0]
        if kind != FUNCTION_NODE:
            reasons["" if kind == MODEL_NODE else part["module"]] = part["reason"]
    return dataclasses.replace(opacity, reasons=reasons | opacity.reasons)


def is_for(digests: tuple[str, str] | None, made: Capture) -> bool:
    """Without gradients, it does not matter where a plan would have had them."""
    if digests is None or digests[0] != made.digests[0]:
        return False
    return digests[1] == made.digests[1] or not torch.is_grad_enabled()


def _lost_by_export(what: str) -> InputError:
    return InputError(
        f"the plan was made from an export, which loses a part of this model ({what}). "
        "Make it with shardplan.plan(model)"
    )


def _another_graph() -> InputError:
    return InputError(
        "the plan is for another graph: the model, its arguments' shapes, its train() or "
        "eval() mode or the version of torch has changed since. Make the plan again"
    )


def _identity(made: Capture) -> str:
    subject = made.subject
    state = [
        (h.name, h.tensor.shape, h.tensor.dtype, h.tensor.requires_grad)
        for h in subject.state.values()
    ]
    dtypes = [leaf.dtype for leaf in made.example.leaves if isinstance(leaf, TensorType)]
    arguments = (made.example.shapes, dtypes, made.example.requires_grad) if made.trace else None
    return digest_of((made.digests, state, arguments, made.literals))


def sharded_layouts(
    leaves: Sequence[Any], names: Sequence[str], mesh: DeviceMesh
) -> dict[str, Layout]:
    pairs = zip(names, leaves, strict=True)
    layouts = {name: layout_of(leaf, mesh) for name, leaf in pairs if isinstance(leaf, DTensor)}
    return {name: layout for name, layout in layouts.items() if not layout.partials}


def _needing_a_trace(options: plan_pb2.PlanOptions) -> str | None:
    if options.attention in ("heads", "gather", "ring"):
        return f'attention="{options.attention}"'
    if options.experts == "routed":
        return 'experts="routed"'
    cannot_hold = options.hold_parameters == options.gather_again == "always"
    return 'hold_parameters="always"' if cannot_hold else None

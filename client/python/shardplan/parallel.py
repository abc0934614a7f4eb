"""parallelize, and the module that it returns."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardplan.agreement import Board, together
from shardplan.calls import Caller, LocalCaller
from shardplan.capture.tracer import without_collections
from shardplan.cards import check_room_for, describe_cards
from shardplan.compiling import Compilation
from shardplan.copying import HOOK_TABLES, copy_model
from shardplan.ddp_calls import DdpCaller
from shardplan.errors import InputError
from shardplan.integrations.methods import attribute_of
from shardplan.lending import local_of
from shardplan.local_batches import LocalBatches, check_pad_values
from shardplan.optimizer_state import watch_optimizers_of
from shardplan.options import Options, Pins, plan_request
from shardplan.pipeline.homes import homes_of
from shardplan.pipeline.requests import chooses_spread, keep_spread
from shardplan.pipeline.stage import Stage
from shardplan.pipeline.stock import watch_stock_code
from shardplan.planning import Planner, PlanSource, declared_opacity, load_plan
from shardplan.plans import Plan
from shardplan.runtime.boundary import layout_of
from shardplan.signature import (
    Signature,
    WholeBatches,
    as_arguments,
    declared_dimensions,
    planned_dimensions,
)
from shardplan.stale_optimizers import watch_original
from shardplan.state import ModelCopy, Unset, named_state, stored_as, stored_like
from shardplan.stepping.batches import Cutter
from shardplan.stepping.rows import places_with_rows, with_any_rows
from shardplan.transport import Transport, open_transport
from shardplan.variants import Variants
from shardplan.wrapper import ModelWrapper

if TYPE_CHECKING:
    from typing_extensions import Unpack


@without_collections()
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
    batch: Literal["global", "local", "ddp"] = "global",
    pad_values: Mapping[str, float] | None = None,
    **options: Unpack[Options],
) -> ParallelModule:
    """Returns the model sharded over `mesh`; `model` itself is left as it is. All ranks of the mesh
    call this together, with the same arguments. See docs/launcher.md."""
    if not isinstance(mesh, DeviceMesh):
        raise InputError(f"mesh must be a DeviceMesh from init_device_mesh, not {mesh!r}")
    server, local = options.get("server"), batch != "global"
    mover, board = open_transport(transport, mesh, server), Board(mesh)

    def prepare() -> tuple[Caller, ModelCopy, Plan | None]:
        if not isinstance(model, nn.Module):
            raise InputError(f"model must be an nn.Module, not {type(model).__name__}")
        if batch not in ("global", "local", "ddp"):
            raise InputError(f'batch must be "global", "local" or "ddp", not {batch!r}')
        request = plan_request(mesh.shape, memory, pins, options)
        signature, given = Signature(model, as_arguments(args), kwargs or {}), load_plan(plan)
        leaves, form = signature.flatten(as_arguments(args), kwargs or {}, strict=True)
        dynamic = declared_dimensions(signature, model, leaves, form, dynamic_shapes)
        if given is not None:
            request.options.CopyFrom(given.message.options)
            request.cluster.CopyFrom(given.message.cluster)
            dynamic = dynamic or planned_dimensions(given.message)
        if batch == "ddp" and chooses_spread(request.options):
            raise InputError('pipeline= and global_batch= need batch="global" or "local"')
        if request.options.global_batch:
            dynamic = with_any_rows(leaves, places_with_rows(leaves), dynamic)[1]
        model_copy, names = ModelCopy(model, mesh, plain_buffers=local), signature.names(form)
        opacity = declared_opacity(model, options.get("opaque"), local=local)
        variants = Variants(Planner(mesh, request, options, model_copy.subject), mover, opacity)
        variants.eval_plan, variants.dynamic_shapes = load_plan(eval_plan), dynamic_shapes
        caller, pads = Caller(variants, signature, board), check_pad_values(pad_values, local)
        if local:
            varying = [(names[place], dim) for place, dim in dynamic]
            batches = LocalBatches(model, signature, mover, pads, varying)
            caller = (DdpCaller if batch == "ddp" else LocalCaller)(
                variants, signature, board, batches
            )
        caller.dynamic, caller.whole_batches = dynamic, WholeBatches(names, leaves, form, dynamic)
        return caller, model_copy, given

    caller, model_copy, given = together(mesh, prepare)
    if given is None:
        describe_cards(caller.variants.planner.request, mesh)
    else:
        check_room_for(given, mesh)
    trains = not caller.variants.planner.request.options.inference
    with torch.inference_mode(False), torch.set_grad_enabled(trains):
        unset = _start(caller, model_copy, as_arguments(args), kwargs or {}, given, transport)
    sharded = ParallelModule(caller, unset)
    watch_original(model, sharded)
    return sharded


def _start(
    caller: Caller,
    model_copy: ModelCopy,
    args: Any,
    kwargs: Any,
    given: Plan | None,
    transport: str,
) -> Unset:
    """Gets the first plan, and shards the model as it says."""
    variants, call = caller.variants, caller.call_of(args, kwargs)
    options, mover = variants.planner.request.options, variants.transport
    caller.cutter = Cutter(call, mover)
    if chooses_spread(options):
        call = caller.cutter.first_call(call, any_rows=bool(options.global_batch))
    variant, plan = variants.add(call, None, given)
    call = caller.cutter.settle(call, variant, plan)
    if plan.message.HasField("pipeline") and options.compiled:
        raise InputError("a pipeline's stages are not compiled; leave out compiled= or pipeline=")
    keep_spread(options, plan.message, mover.mesh.shape)
    if plan.message.HasField("pipeline"):
        variants.stage = Stage(mover.mesh, transport, variants.planner.server)
        variants.transport = variants.stage.within
        assert variant.capture.trace is not None
        state = named_state(model_copy.subject.model)
        variants.stage.homes = homes_of(plan.message, variant.capture.trace, state)
    unset = model_copy.shard(plan.message, mover, variants.stage)
    variant.capture.guard.renew_parameters()
    variants.planner.is_first = False
    if given is not None:
        variants.check_given(given, variant.capture)
    variants.execute_by(variant, plan, call)
    caller.latest_plan = plan
    if variant.capture.trace is not None:
        caller.whole_batches.unread = {p for p, t in enumerate(plan.message.inputs) if t < 0}
    return unset


class ParallelModule(ModelWrapper):
    """A model that runs by a plan. Its parameters and buffers are DTensors under their original
    names, and attributes such as `config` are the model's."""

    def __init__(self, caller: Caller, unset: Unset) -> None:
        model = caller.variants.planner.subject.model
        super().__init__(model)
        vars(self).update(
            _caller=caller,
            _unset=unset,
            _is_pipelined=caller.variants.stage is not None,
            _transport=caller.variants.transport,
            _compilation=Compilation(caller, unset),
            _load_state_dict_post_hooks=model._load_state_dict_post_hooks,
        )
        if isinstance(caller, LocalCaller) and not hasattr(model, "module"):
            vars(self)["module"] = model  # as under DDP
        del vars(self)["training"]
        watch_optimizers_of(self)
        if caller.variants.stage is not None:
            state = caller.variants.planner.subject.state.values()
            watch_stock_code(self, [held.name for held in state if held.is_parameter])

    _caller: Caller
    _transport: Transport

    @property
    def plan(self) -> Plan:
        """The plan that the last call ran by. train() and eval() may each have their own."""
        return self._caller.latest_plan

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_pipelined:
            raise InputError(
                "a pipelined model cannot be called. Use shardplan.step(model, ...) and "
                "shardplan.clip_grad_norm_(model, ...) to train it, and shardplan.evaluate(model, "
                "...) for its results"
            )
        if torch.compiler.is_compiling():
            return self._compilation.forward(self, args, kwargs)
        return self._call_eagerly(args, kwargs)

    def _call_eagerly(self, args: Any, kwargs: Any) -> Any:
        self._unset.require_loaded(self._model)
        return self._caller(args, kwargs)

    def train(self, mode: bool = True) -> ParallelModule:
        self._model.train(mode)
        return self

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """For all microbatches of a step but the last. Inside it, the parameters that the plan
        holds stay gathered. Their gradients, and those of replicated ones, stay partial sums."""
        held = self._caller.variants.held
        before, held.holding = held.holding, True
        try:
            yield
        finally:
            held.holding = before

    def set_requires_gradient_sync(self, requires_gradient_sync: bool) -> None:
        """FSDP2's form of `no_sync`."""
        self._caller.variants.held.holding = not requires_gradient_sync

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """A plain tensor is the whole one, the same on every rank. Other stages' are ignored."""
        given: Any = copy.copy(state_dict)
        for held in self._caller.variants.planner.subject.state.values():
            for table, key, name in held.places:
                if key in getattr(table, "elsewhere", ()):
                    given.pop(name, None)
        for name, stored in named_state(self._model).items():
            if isinstance(value := given.get(name), torch.Tensor) and value.shape == stored.shape:
                given[name] = stored_like(stored, value, self._transport)
        return super().load_state_dict(given, *args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own, with its extra state and hooks, between this module's hooks."""
        prefix, keep_vars = kwargs.get("prefix", ""), kwargs.get("keep_vars", False)
        for hook in self._state_dict_pre_hooks.values():
            hook(self, prefix, keep_vars)
        state = self._model.state_dict(*args, **kwargs)
        for hook in self._state_dict_hooks.values():
            state = hook(self, state, prefix, {"version": self._version}) or state
        return state

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        for hook in self._load_state_dict_pre_hooks.values():
            hook(*args, **kwargs)
        self._model._load_from_state_dict(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return attribute_of(self, name, super().__getattr__)

    def __getitem__(self, key: Any) -> Any:
        return self._model[key]  # type: ignore[index]

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name in vars(self) or hasattr(ParallelModule, name) or "_model" not in vars(self)
        if is_own:
            object.__setattr__(self, name, value)
        else:
            setattr(self._model, name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            object.__delattr__(self, name)
        else:
            delattr(self._model, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> ParallelModule:
        """Makes no call to other ranks. The copy's first call captures it, and needs no daemon."""
        if self._is_pipelined:
            raise InputError("a pipelined model cannot be copied; call parallelize again")
        mesh, subject = self._transport.mesh, self._caller.variants.planner.subject
        recast = {}

        def clone(tensor: torch.Tensor) -> torch.Tensor:
            own_mesh = getattr(tensor, "device_mesh", None)
            made = memo[id(tensor)] = stored_as(
                tensor, local_of(tensor).detach().clone(), layout_of(tensor, mesh), own_mesh
            )
            recast[id(made)] = tensor.dtype, subject.dtype_of(tensor)
            return made

        twin = dataclasses.replace(
            subject, model=copy_model(self._model, clone, share=False).model, recast=recast
        )
        memo[id(self._model)] = twin.model
        made = memo[id(self)] = ParallelModule(self._caller.copy_for(twin), Unset(mesh))
        for name in HOOK_TABLES:
            vars(made)[name].update(vars(self)[name])
        return made

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise InputError("a sharded model cannot be pickled; save its state_dict()")


def sharded_module(model: Any, function: str) -> ParallelModule:
    """Also within the wrapper of torch.compile."""
    inner = (
        vars(model).get("_modules", {}).get("_orig_mod", model)
        if isinstance(model, nn.Module)
        else model
    )
    if not isinstance(inner, ParallelModule):
        raise InputError(
            f"shardplan.{function} takes a model from parallelize, not {type(model).__name__}"
        )
    return inner

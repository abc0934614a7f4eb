"""accelerate's Accelerator, which shards the models that it prepares by a plan."""

from __future__ import annotations

import contextlib
import functools
import os
import traceback
import types
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import accelerate
import torch
from accelerate.utils import convert_to_fp32, get_mixed_precision_context_manager
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from shardplan.errors import InputError
from shardplan.integrations.all_ranks import require_holders
from shardplan.integrations.in_place import (
    InPlace,
    Sharded,
    Sharding,
    Waiting,
    checked_options,
    mesh_of,
    refuse_pipelined,
    shard_at_first_call,
)
from shardplan.integrations.whole_state import (
    giving_whole_states,
    sharded_optimizer_state,
    unwrapped,
    whole_state_dict,
)
from shardplan.parallel import ParallelModule

__all__ = ["Accelerator"]

# What a model that is only evaluated, such as DPO's reference, shares with the one that trains.
_COMMON_OPTIONS = ("batch", "pad_values", "transport", "cluster", "server", "time_limit")
_prepared: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class _WithWholeCheckpoints(accelerate.Accelerator):  # type: ignore[misc]
    """They are the stock ones, which would otherwise hold only the first rank's shards."""

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """All ranks call it. A sharded model's is empty on those that do not save."""
        if not any(isinstance(parameter, DTensor) for parameter in model.parameters()):
            return super().get_state_dict(model, unwrap)
        return whole_state_dict(model, "get_state_dict or save_model", keep=self._saves)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        for model in self._models:
            require_holders(dict(model.named_parameters()), "save_state")
        with giving_whole_states(self._optimizers, keep=self._saves):
            folder = super().save_state(*args, **kwargs)
        self.wait_for_everyone()
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        if any(p.is_meta for model in self._models for p in model.parameters()):
            raise InputError("load_state cannot fill a meta model before its first call")
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.register_load_state_pre_hook(_show_ties))
            for optimizer in map(unwrapped, self._optimizers):
                hook = optimizer.register_load_state_dict_pre_hook(sharded_optimizer_state)
                stack.enter_context(hook)
            super().load_state(*args, **{"map_location": "cpu", **kwargs})

    @property
    def _saves(self) -> bool:
        each_node = self.project_configuration.save_on_each_node
        return bool(self.is_local_main_process if each_node else self.is_main_process)


def _show_ties(models: list[Any], folder: str) -> None:
    """safetensors looks for tied weights by their memory, and a DTensor shows none."""
    for index, model in enumerate(models):
        if isinstance(model, Sharded | ParallelModule):
            state = model.state_dict(keep_vars=True)  # type: ignore[union-attr]
            marks = {id(value): torch.empty(1, device="cpu") for value in state.values()}
            marked = {name: marks[id(value)] for name, value in state.items()}
            models[index] = types.SimpleNamespace(
                state_dict=marked.copy, load_state_dict=model.load_state_dict
            )


class Accelerator(_WithWholeCheckpoints):
    """`shardplan` has `mesh`, and the other options of `parallelize`."""

    def __init__(
        self, *args: Any, shardplan: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._configure(checked_options(shardplan))

    @classmethod
    def replace(
        cls, stock: accelerate.Accelerator, options: dict[str, Any], **defaults: Any
    ) -> None:
        """For one that a library has made."""
        stock.__class__ = cls
        stock._configure(options, **defaults)

    def _configure(self, options: dict[str, Any], **defaults: Any) -> None:
        self._given_options, self._plan_options = options, defaults | options
        _refuse_other_parallelism(self)
        if self.num_processes == 1 and (unused := sorted(options.keys() - {"batch"})):
            warnings.warn(
                f"shardplan: a single process trains without a plan, so {', '.join(unused)} has no "
                "effect. Start several with torchrun",
                stacklevel=2,
            )

    def sharding(self, *, trains: bool = True) -> Sharding:
        options = dict(self._plan_options)
        per_host = int(os.environ.get("LOCAL_WORLD_SIZE") or self.num_processes)
        mesh = mesh_of(options.pop("mesh", None), self.device, per_host)
        if trains:
            options.setdefault("microbatches", self.gradient_accumulation_steps)
        else:
            # The other model's plan has not left room for it, so it takes the least.
            options = {name: options[name] for name in _COMMON_OPTIONS if name in options}
            options |= {"inference": True, "baseline": "fsdp"}
        return Sharding(mesh, options, _in_mixed_precision(self))

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        is_left_alone = self.num_processes == 1 or next(model.parameters(), None) is None
        if not isinstance(model, InPlace) and (is_left_alone or isinstance(model, ParallelModule)):
            return super().prepare_model(model, device_placement, evaluation_mode)
        if not isinstance(model, InPlace):
            trains = not evaluation_mode and any(p.requires_grad for p in model.parameters())
            sharding = self.sharding(trains=trains)
            # Gradients may still flow through a frozen model.
            sharding.options["inference"] = evaluation_mode
            shard_at_first_call(model, sharding)
        if not any(known is model for known in self._models):
            self._follow_earlier(model)
            self._models.append(model)
            _prepared.add(model)
            _watch_steps()
        return model

    def _follow_earlier(self, model: Any) -> None:
        """Another trainer may have had the model. As under DDP, the first to run it sets the
        precision."""
        earlier = model._sharding
        if model not in _prepared:
            earlier.around = _in_mixed_precision(self)
        if earlier.options.get("inference") or not any(p.requires_grad for p in model.parameters()):
            return
        for name, value in self._given_options.items():
            is_same = (
                self.sharding().mesh == earlier.mesh
                if name == "mesh"
                else value == earlier.options.get(name)
            )
            if not is_same:
                raise InputError(
                    f"an earlier trainer has prepared this model with another {name!r}. Give the "
                    "same shardplan=, or load the model anew"
                )


@functools.cache
def _watch_steps() -> None:
    register_optimizer_step_post_hook(_refuse_if_never_called)


@torch.compiler.disable
def _refuse_if_never_called(optimizer: Optimizer, *_: Any) -> None:
    """Nothing averages the gradients of a model that still waits to be sharded."""
    for model in [model for model in _prepared if isinstance(model, Waiting)]:
        stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
        for name, parameter in model.named_parameters():
            if parameter.grad is not None and id(parameter) in stepped:
                raise InputError(
                    f"'{name}' has a gradient, but its model was never called, so each rank would "
                    "train a copy of its own. Call model(...), not its forward, another method or "
                    "a submodule; or prepare each module that you call"
                )


def _refuse_other_parallelism(accelerator: accelerate.Accelerator) -> None:
    others = {
        "FSDP": getattr(accelerator.state, "fsdp_plugin", None),
        "DeepSpeed": getattr(accelerator.state, "deepspeed_plugin", None),
        "Megatron-LM": getattr(accelerator.state, "megatron_lm_plugin", None),
        "parallelism_config": accelerator.parallelism_config,
        "torch.compile": accelerator.state.dynamo_plugin.backend != "NO",
        "fp8": accelerator.mixed_precision == "fp8",
    }
    if name := next((name for name, is_on in others.items() if is_on), None):
        raise InputError(f"a model that shardplan shards cannot also use {name}; turn that off")


def _in_mixed_precision(accelerator: accelerate.Accelerator) -> Callable[..., Callable[..., Any]]:
    is_on, handler = accelerator.native_amp, accelerator.autocast_handler

    def around(function: Callable[..., Any]) -> Callable[..., Any]:
        def mixed(*args: Any, **kwargs: Any) -> Any:
            with get_mixed_precision_context_manager(is_on, handler):
                return convert_to_fp32(function(*args, **kwargs))

        return mixed if is_on else function

    return around


def adopt(model: ParallelModule) -> bool:
    """Whether a stock accelerator is preparing the model. It has no hook for that, and would wrap
    it in DDP, so it is found on the stack. All else that it does to a model happens here."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    found = next((c for c in callers if isinstance(c, accelerate.Accelerator)), None)
    if found is None:
        return False
    _refuse_other_parallelism(found)
    refuse_pipelined(model)
    if type(found) is accelerate.Accelerator:
        found.__class__ = _WithWholeCheckpoints
    forward = types.MethodType(type(model).forward, model)
    vars(model)["forward"] = _in_mixed_precision(found)(forward)
    return True

"""Keeps a stock optimizer's state in the host's memory, where the plan says so.

Such an optimizer gets a `step` of its own. That runs the class's step on a few parameters at a
time, with their state brought to the device. In between, the state is DTensors whose shards are on
the host, so checkpoints see what they always do.
"""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardplan.errors import InputError
from shardplan.lending import local_of

# PyTorch rounds pinned memory up to a power of two, so larger tensors are pinned where they lie.
_SMALL_BYTES = 1 << 20

# The sharded models whose options allow it, and whether a plan of theirs has asked for it.
_models: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def watch_optimizers_of(model: Any) -> None:
    """Those that are made from its parameters from now on."""
    if model.plan.message.options.offload in ("auto", "optimizer"):
        _models[model] = model.plan.message.offloads_optimizer
        on_new_parameter_groups(adopt_if_offloaded)


@functools.cache
def on_new_parameter_groups(adopt: Callable[[Optimizer], None]) -> None:
    """PyTorch has no hook for a new optimizer. The first step would be too late: a checkpoint may
    be loaded before it."""
    add_param_group = Optimizer.add_param_group

    @functools.wraps(add_param_group)
    def add_and_adopt(self: Optimizer, param_group: dict[str, Any]) -> None:
        add_param_group(self, param_group)
        adopt(self)

    Optimizer.add_param_group = add_and_adopt  # type: ignore[method-assign]


def _offloaded_parameters() -> set[int]:
    for model in list(_models):
        _models[model] |= model.plan.message.offloads_optimizer
    return {id(p) for model, offloads in _models.items() if offloads for p in model.parameters()}


def is_offloaded(parameter: torch.Tensor) -> bool:
    return id(parameter) in _offloaded_parameters()


def adopt_if_offloaded(optimizer: Optimizer) -> None:
    """Once it has its parameters: when it is made, or when they are replaced by sharded ones."""
    own = {id(p) for group in optimizer.param_groups for p in group["params"]}
    if any(id(p) in own for model in list(_models) for p in model.parameters()):
        _adopt(optimizer)


def _require_support(optimizer: Optimizer) -> None:
    if not type(optimizer).step.__module__.startswith("torch.optim."):
        reason = "its step is not one of torch.optim's"
    elif isinstance(optimizer, torch.optim.LBFGS):
        reason = "it updates all parameters together"
    elif any(g.get("capturable") or g.get("differentiable") for g in optimizer.param_groups):
        reason = "it is capturable or differentiable"
    else:
        return
    raise InputError(
        f"the state of {type(optimizer).__name__} cannot be offloaded, since {reason}. Use another "
        'optimizer, or offload="never" or "activations"'
    )


def _adopt(optimizer: Optimizer) -> None:
    offloaded = _offloaded_parameters()
    if any(id(p) in offloaded for group in optimizer.param_groups for p in group["params"]):
        _require_support(optimizer)
    if not vars(optimizer).get("_offloads_state"):
        vars(optimizer).update(_offloads_state=True, step=types.MethodType(_step, optimizer))
        optimizer.register_load_state_dict_pre_hook(_hold_back_state)
        optimizer.register_load_state_dict_post_hook(_place_state, prepend=True)


@torch.compiler.disable
def _step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    offloaded = _offloaded_parameters()
    if not any(id(p) in offloaded for group in optimizer.param_groups for p in group["params"]):
        return type(optimizer).step(optimizer, *args, **kwargs)
    _require_support(optimizer)
    return _step_in_parts(optimizer, *args, **kwargs)


@Optimizer.profile_hook_step
def _step_in_parts(optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
    with torch.enable_grad():
        loss = None if closure is None else closure()
    without_hooks = type(optimizer).step.__wrapped__  # type: ignore[attr-defined]
    groups, offloaded = optimizer.param_groups, _offloaded_parameters()
    devices = {local_of(p).device for group in groups for p in group["params"]}
    try:
        for part in _parts(groups):
            optimizer.param_groups = [part]
            moved = [p for p in part["params"] if id(p) in offloaded]
            on_host = [_bring_in(optimizer.state.get(p, {}), p) for p in moved]
            without_hooks(optimizer)
            for parameter, places in zip(moved, on_host, strict=True):
                _send_back(optimizer.state.get(parameter, {}), places)
    finally:
        optimizer.param_groups = groups
        # Whoever reads the state next finds it complete.
        for device in devices - {torch.device("cpu")}:
            torch.accelerator.current_stream(device).synchronize()
    return loss


def _parts(groups: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Groups that are no larger than the largest parameter. All ranks make the same, since an
    optimizer such as Adafactor has collectives."""
    room = max(_shard_size(p) for group in groups for p in group["params"])
    for group in groups:
        part: list[torch.Tensor] = []
        filled = 0.0
        for parameter in (p for p in group["params"] if p.grad is not None):
            if part and filled + _shard_size(parameter) > room:
                yield group | {"params": part}
                part, filled = [], 0
            part.append(parameter)
            filled += _shard_size(parameter)
        if part:
            yield group | {"params": part}


def _shard_size(parameter: torch.Tensor) -> float:
    size = float(parameter.numel())
    if isinstance(parameter, DTensor):
        for axis, placement in enumerate(parameter.placements):
            size /= 1 if placement.is_replicate() else parameter.device_mesh.size(axis)
    return size if parameter.requires_grad else 0


def _is_large(key: str, value: Any) -> bool:
    """Counters stay where the optimizer wants them."""
    return isinstance(value, torch.Tensor) and value.dim() > 0 and key != "step"


def _with_shard(tensor: torch.Tensor, shard: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, DTensor):
        return shard
    return DTensor.__new__(DTensor, shard, tensor._spec, requires_grad=False)


def _bring_in(state: dict[str, Any], parameter: torch.Tensor) -> dict[str, torch.Tensor]:
    """Returns the tensors that lay on the host."""
    on_host = {k: v for k, v in state.items() if _is_large(k, v) and local_of(v).is_cpu}
    for key, tensor in on_host.items():
        shard = local_of(tensor).to(local_of(parameter).device, non_blocking=True, copy=True)
        state[key] = _with_shard(tensor, shard)
    return on_host


def _send_back(state: dict[str, Any], on_host: dict[str, torch.Tensor]) -> None:
    for key, tensor in state.items():
        if _is_large(key, tensor):
            shard = local_of(tensor)
            place = local_of(on_host[key]) if key in on_host else _room_for(shard, shard.device)
            state[key] = _with_shard(tensor, place.copy_(shard, non_blocking=True))


def _room_for(shard: torch.Tensor, device: torch.device) -> torch.Tensor:
    """On the host, and pinned for `device`."""
    registers = device.type == "cuda" and shard.nbytes > _SMALL_BYTES
    room = torch.empty_like(shard, device="cpu", pin_memory=device.type != "cpu" and not registers)
    if registers:
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(room.data_ptr(), room.nbytes, 1))
        unpin = weakref.finalize(
            room.untyped_storage(), runtime.cudaHostUnregister, room.data_ptr()
        )
        unpin.atexit = False
    return room


@dataclass
class _HeldBack:
    """`load_state_dict` would move a tensor to its parameter's device."""

    tensor: torch.Tensor


def _hold_back_state(_: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    if not _offloaded_parameters():
        return state_dict
    state = {
        name: {k: _HeldBack(v) if _is_large(k, v) else v for k, v in of_one.items()}
        for name, of_one in state_dict["state"].items()
    }
    return state_dict | {"state": state}


def _place_state(optimizer: Optimizer) -> None:
    offloaded = _offloaded_parameters()
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            if not isinstance(value, _HeldBack):
                continue
            if id(parameter) not in offloaded:
                is_parameter = isinstance(parameter, torch.Tensor)
                state[key] = (
                    value.tensor.to(parameter.device, parameter.dtype)
                    if is_parameter
                    else value.tensor
                )
                continue
            tensor = value.tensor.to(parameter.dtype)
            shard = local_of(tensor)
            if not shard.is_pinned():
                shard = _room_for(shard, local_of(parameter).device).copy_(shard)
            state[key] = _with_shard(tensor, shard)

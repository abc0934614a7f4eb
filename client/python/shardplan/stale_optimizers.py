"""Refuses the step of an optimizer that was made from the original model, and so trains nothing.

The original may also be trained in its own right, as a reference. It then has gradients.
"""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from shardplan.errors import InputError

# By sharded model: the name of each of its parameters, by the id of the original's.
_originals: weakref.WeakKeyDictionary[nn.Module, dict[int, tuple[str, weakref.ref[Any]]]] = (
    weakref.WeakKeyDictionary()
)


def watch_original(original: nn.Module, sharded: nn.Module) -> None:
    known = _originals[sharded] = {}
    for name, parameter in original.named_parameters():
        key = id(parameter)
        known[key] = name, weakref.ref(parameter, lambda _, key=key: known.pop(key))  # type: ignore[misc]
    _watch_steps()


def all_optimizers() -> list[Optimizer]:
    """PyTorch keeps no list of them."""
    found = (item for item in gc.get_objects() if issubclass(type(item), Optimizer))
    return [optimizer for optimizer in found if "param_groups" in vars(optimizer)]


@functools.cache
def _watch_steps() -> None:
    """After the step, since its closure may be what makes the gradients."""
    register_optimizer_step_post_hook(_refuse_if_stale)


def _parameters_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


@torch.compiler.disable
def _refuse_if_stale(optimizer: Optimizer, *_: Any) -> None:
    for sharded, known in list(_originals.items()):
        own = [p for p in _parameters_of(optimizer) if id(p) in known] if known else []
        if not own or any(p.grad is not None and p.grad.any() for p in own):
            continue
        names = {known[id(parameter)][0] for parameter in own}
        trained = {
            id(twin): name
            for name, twin in sharded.named_parameters()
            if name in names and twin.grad is not None
        }
        if trained and not any(
            id(p) in trained for o in all_optimizers() for p in _parameters_of(o)
        ):
            raise InputError(
                f"this {type(optimizer).__name__} has '{next(iter(trained.values()))}' of the "
                "original model, and so does not train the sharded one. Make it after parallelize, "
                "from the parameters of the module that parallelize returns"
            )

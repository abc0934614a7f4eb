"""PyTorch's own clipping and optimizer checkpoints take a rank's parameters for the whole model's.
On a pipelined model, the first is refused here, and the second put right."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils import clip_grad
from torch.optim import Optimizer

from shardplan.errors import InputError
from shardplan.optimizer_state import on_new_parameter_groups

# Each with the names of all stages' parameters.
_models: weakref.WeakKeyDictionary[nn.Module, list[str]] = weakref.WeakKeyDictionary()


def watch_stock_code(model: nn.Module, parameter_names: list[str]) -> None:
    _models[model] = parameter_names
    _install()


@functools.cache
def _install() -> None:
    on_new_parameter_groups(_adopt)
    torch.serialization.add_safe_globals([_Index])
    scale = clip_grad._clip_grads_with_norm_

    # Only clip_grad_norm_ calls it by this name. Whoever adds up a norm over stages may still
    # call clip_grads_with_norm_.
    def scale_unless_pipelined(parameters: Any, *args: Any, **kwargs: Any) -> None:
        if _models and _owner_of(parameters) is not None:
            raise InputError(
                "torch's clip_grad_norm_ would see only this stage's gradients. Use "
                "shardplan.clip_grad_norm_(model, max_norm)"
            )
        scale(parameters, *args, **kwargs)

    clip_grad._clip_grads_with_norm_ = scale_unless_pipelined


def _owner_of(parameters: Sequence[torch.Tensor]) -> nn.Module | None:
    given = set(map(id, parameters))
    return next((m for m in list(_models) if not given.isdisjoint(map(id, m.parameters()))), None)


def _adopt(optimizer: Optimizer) -> None:
    is_new = _tell_stages_apart not in optimizer._optimizer_state_dict_post_hooks.values()
    if is_new and _owner_of(optimizer.param_groups[-1]["params"]) is not None:
        optimizer.register_state_dict_post_hook(_tell_stages_apart)


def _tell_stages_apart(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any] | None:
    """torch.distributed.checkpoint keeps one rank's value for each key."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    if (model := _owner_of(parameters)) is None:
        return None
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    keys = {i: _Index(i, names[id(p)]) for i, p in enumerate(parameters) if id(p) in names}
    groups = state_dict["param_groups"]
    others = sorted(set(_models[model]).difference(names.values())) if len(groups) == 1 else []
    return state_dict | {
        "state": {keys.get(key, key): entry for key, entry in state_dict["state"].items()},
        "param_groups": [_Group(group, others) for group in groups],
    }


class _Index(int):
    """Every stage numbers its parameters from 0. A checkpoint's keys are made with `str`."""

    name: str

    def __new__(cls, index: int, name: str = "") -> _Index:
        made = super().__new__(cls, index)
        made.name = name
        return made

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _Index, (int(self), self.name)


class _Group(dict[str, Any]):
    """A parameter group that keeps its own members when another stage's are loaded into it."""

    def __init__(self, group: dict[str, Any], others: list[str]) -> None:
        """`others` are the names of its members on other stages, where those are known."""
        super().__init__(group)
        self._others, self._takes_names = dict.fromkeys(others), True

    def __setitem__(self, key: str, value: Any) -> None:
        # get_state_dict puts names in place of the numbers.
        if key == "params" and self._takes_names and all(isinstance(x, str) for x in value):
            self._takes_names = False
            super().__setitem__(key, [*value, *self._others])
        elif key not in ("params", "param_names"):
            super().__setitem__(key, value)

    def pop(self, key: str, *default: Any) -> Any:
        """A flattened state has keys for each member, and a stage asks only for its own."""
        value = super().pop(key, *default)
        return [x for x in value if x not in self._others] if key == "params" else value

    def __reduce__(self) -> Any:
        return collections.OrderedDict(self).__reduce__()

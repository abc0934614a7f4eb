"""What becomes of a model's parameters when it is sharded in place.

A script may have kept them, say in a list to clip their gradients. If those were left as they are,
it would clip nothing. So optimizers take the new ones, and each old one stands for its successor.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from shardplan.errors import InputError
from shardplan.integrations.whole_state import sharded_entry, sharded_like
from shardplan.lending import lent
from shardplan.optimizer_state import adopt_if_offloaded
from shardplan.stale_optimizers import all_optimizers


class _Replaced(nn.Parameter):
    _successor: torch.Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(cls, lambda old: lent(old._successor), (args, kwargs))
        return func(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(self._successor, memo)


def forward_to(new: torch.Tensor, old: torch.Tensor) -> None:
    if isinstance(old, nn.Parameter):
        vars(old)["_successor"], old.__class__ = new, _Replaced


def refuse_replaced(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if isinstance(parameter, _Replaced):
            raise InputError(
                f"'{name}' also belongs to a model that is sharded already. Prepare and call one "
                "module that holds both"
            )


def move_optimizers(successors: Mapping[int, torch.Tensor]) -> None:
    """All in the process, since one that kept the old parameters would train nothing."""
    for optimizer in all_optimizers():
        for group in optimizer.param_groups:
            for index, old in enumerate(group["params"]):
                if (new := successors.get(id(old))) is None:
                    continue
                group["params"][index], new.grad = new, sharded_like(new, old.grad)
                if old in optimizer.state:
                    entry = optimizer.state[new] = sharded_entry(new, optimizer.state.pop(old))
                    if "step" in entry and (group.get("fused") or group.get("capturable")):
                        entry["step"] = entry["step"].to(new.device)
        adopt_if_offloaded(optimizer)

"""Between a sharded model's or optimizer's state, and the whole tensors of stock checkpoints."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardplan.integrations.all_ranks import require_holders
from shardplan.layout import Position
from shardplan.lending import Lender, local_of
from shardplan.optimizer_state import is_offloaded
from shardplan.pipeline.stage import Stage
from shardplan.runtime.boundary import layout_of, like_stored
from shardplan.state import named_state
from shardplan.transport import open_transport
from shardplan.transport.groups import local_device
from shardplan.variants import whole_of


def own_part(stored: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    """A view of what this rank stores."""
    if not isinstance(stored, DTensor):
        return whole
    mesh = stored.device_mesh
    position = Position(tuple(mesh.shape), tuple(mesh.get_coordinate() or ()))
    return layout_of(stored, mesh).shard(whole, position)


def sharded_like(stored: torch.Tensor, value: Any, device: str | None = None) -> Any:
    """Anything but a whole tensor of a DTensor's shape stays as it is."""
    is_whole = isinstance(value, torch.Tensor) and not isinstance(value, DTensor)
    if not is_whole or not isinstance(stored, DTensor) or value.shape != stored.shape:
        return value
    local = torch.empty_like(local_of(stored), device=device, requires_grad=False)
    return like_stored(stored, local.copy_(own_part(stored, value.detach())))


def gathered(state: Mapping[str, Any], *, keep: bool, stage: Stage | None = None) -> dict[str, Any]:
    """One tensor at a time, into the host's memory of the ranks that `keep` them. Others get an
    empty dict. Ties are kept."""
    known: dict[int, Any] = {}
    for value in state.values():
        if id(value) not in known and isinstance(value, torch.Tensor):
            whole = whole_tensor(value, stage)
            known[id(value)] = whole.cpu() if keep else None
    made: Any = copy.copy(state)
    made.update({name: known.get(id(value), value) for name, value in state.items()})
    return made if keep else {}


@torch.no_grad()
def whole_tensor(stored: torch.Tensor, stage: Stage | None = None) -> torch.Tensor:
    """On every rank. Of a pipeline's stages, the first that holds it sends it to the others."""
    if stage is None or len(holders := stage.holders(stored)) == stage.count:
        return _from_shards(stored)
    column = stage.across.mesh
    if stage.index == holders[0]:
        whole = _from_shards(stored).contiguous()
    else:
        whole = torch.empty(stored.shape, dtype=stored.dtype, device=local_device(column))
    dist.broadcast(
        whole.view(-1).view(torch.uint8), int(column.mesh[holders[0]]), column.get_group()
    )
    return whole


def _from_shards(stored: torch.Tensor) -> torch.Tensor:
    if not isinstance(stored, DTensor):
        return stored.detach()
    mesh = stored.device_mesh
    # The shard may have been offloaded.
    local = local_of(stored).detach().to(local_device(mesh))
    return whole_of(like_stored(stored, local), open_transport("torch", mesh)).detach()


class Substitutes(Lender):
    """Gives these tensors, by id, for a model's own. While it lends, a pipelined model also lists
    the other stages' tensors, which are on the meta device."""

    def __init__(self, tensors: Mapping[int, torch.Tensor] | None = None) -> None:
        self._tensors = tensors or {}

    def lend(self, stored: torch.Tensor) -> torch.Tensor:
        return self._tensors.get(id(stored), stored)


def whole_state_dict(model: nn.Module, call: str, *, keep: bool) -> dict[str, Any]:
    """`call` is what the user has called."""
    state = model.state_dict(keep_vars=True)
    require_holders(state, call)
    return gathered(state, keep=keep)


def sharded_state_dict(model: nn.Module, state: Mapping[str, Any]) -> Any:
    made: Any = copy.copy(state)
    for name, stored in named_state(model).items():
        if name in made:
            made[name] = sharded_like(stored, made[name])
    return made


def whole_optimizer_state(optimizer: Optimizer, *, keep: bool) -> dict[str, Any]:
    state = optimizer.state_dict()
    whole = {key: gathered(state["state"][key], keep=keep) for key in sorted(state["state"])}
    return {**state, "state": whole}


def sharded_optimizer_state(optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    keys = (key for group in state["param_groups"] for key in group["params"])
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    # The optimizer itself reports groups that do not match.
    owners = dict(zip(keys, parameters, strict=False))
    entries = {
        key: sharded_entry(owners[key], entry) if key in owners else entry
        for key, entry in state["state"].items()
    }
    return {**state, "state": entries}


def sharded_entry(parameter: torch.Tensor, entry: Mapping[str, Any]) -> dict[str, Any]:
    """Of an optimizer's state."""
    device = "cpu" if is_offloaded(parameter) else None
    return {k: v if k == "step" else sharded_like(parameter, v, device) for k, v in entry.items()}


@contextlib.contextmanager
def giving_whole_states(optimizers: Iterable[Any], *, keep: bool) -> Iterator[None]:
    """For code that calls their `state_dict` on some ranks only."""
    with contextlib.ExitStack() as stack:
        for optimizer in optimizers:
            inner = unwrapped(optimizer)
            whole = whole_optimizer_state(inner, keep=keep)
            stack.enter_context(inner.register_state_dict_post_hook(lambda *_, w=whole: w))
        yield


def unwrapped(optimizer: Any) -> Optimizer:
    """From accelerate's wrappers."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer  # type: ignore[no-any-return]

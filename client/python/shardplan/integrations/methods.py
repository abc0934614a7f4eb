"""The methods of Hugging Face models that a sharded one has too. All ranks call them together."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.distributed.tensor import DTensor

from shardplan.agreement import together
from shardplan.errors import ShardplanError
from shardplan.integrations.generating import generate
from shardplan.integrations.whole_state import gathered
from shardplan.lending import lending

if TYPE_CHECKING:
    from shardplan.parallel import ParallelModule


@lending(None)
def save_pretrained(
    model: ParallelModule, save_directory: str | os.PathLike[str], *args: Any, **options: Any
) -> None:
    """The first rank gathers the weights in its host's memory, and the model's own method writes
    them. Given a whole `state_dict`, a rank needs no other."""
    inner: Any = model._model
    state, mesh = options.pop("state_dict", None), model._transport.mesh
    if state is not None and not any(isinstance(value, DTensor) for value in state.values()):
        if state:
            inner.save_pretrained(save_directory, *args, state_dict=state, **options)
        return
    model._unset.require_loaded(inner)
    is_first = not any(model._transport.position.coordinates)
    whole = gathered(state or saved_state(inner), keep=is_first)

    def write() -> None:
        try:
            if os.path.isfile(save_directory):
                raise NotADirectoryError("it is a file, not a folder")
            if is_first:
                inner.save_pretrained(save_directory, *args, state_dict=whole, **options)
        except Exception as error:
            raise ShardplanError(f"cannot save to {os.fspath(save_directory)}: {error}") from error

    together(mesh, write)


def saved_state(model: Any) -> dict[str, Any]:
    """Without the frozen weights under adapters, which peft would not write."""
    state: dict[str, Any] = model.state_dict(keep_vars=True)
    if not hasattr(model, "peft_config"):
        return state
    getters = (getattr(model, f"get_{side}_embeddings", None) for side in ("input", "output"))
    embeddings = [module for get in getters if get and (module := get()) is not None]
    wanted = {id(tensor) for module in embeddings for tensor in module.parameters()}
    return {
        name: value
        for name, value in state.items()
        if not isinstance(value, nn.Parameter)
        or value.requires_grad
        or id(value) in wanted
        or name.endswith("bias")
        or not set(model.peft_config).isdisjoint(name.split("."))
    }


def attribute_of(model: ParallelModule, name: str, of_inner: Callable[[str], Any]) -> Any:
    """One that the sharded module lacks itself."""
    if name == "_is_accelerate_prepared" and "accelerate" in sys.modules:
        from shardplan.integrations.accelerate import adopt

        if adopt(model):
            return True
    found = of_inner(name)
    method = _METHODS.get(name) if inspect.ismethod(found) else None
    return found if method is None else functools.partial(method, model)


_METHODS: dict[str, Callable[..., Any]] = {"generate": generate, "save_pretrained": save_pretrained}

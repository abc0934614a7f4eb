"""The methods of Hugging Face models that a sharded one has too. All ranks call them together."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardplan.agreement import together
from shardplan.copying import copy_model
from shardplan.errors import InputError, ShardplanError
from shardplan.integrations.all_ranks import job_transport, require_all_ranks
from shardplan.integrations.generating import generate
from shardplan.integrations.whole_state import Substitutes, gathered, whole_tensor
from shardplan.lending import lending
from shardplan.state import named_state

if TYPE_CHECKING:
    from shardplan.parallel import ParallelModule


@lending(None)
def save_pretrained(
    model: ParallelModule, save_directory: str | os.PathLike[str], *args: Any, **options: Any
) -> None:
    """The first rank gathers the weights in its host's memory, and the model's own method writes
    them. Given a whole `state_dict`, a rank needs no other."""
    inner: Any = model._model
    given, mesh = options.pop("state_dict", None), job_transport(model).mesh
    if given is not None and not any(isinstance(value, DTensor) for value in given.values()):
        if given:
            pairs = ((stored, given.get(name)) for name, stored in named_state(inner).items())
            with lending(Substitutes({id(a): b for a, b in pairs if b is not None})):
                inner.save_pretrained(save_directory, *args, state_dict=given, **options)
        return
    require_all_ranks(mesh, "save_pretrained")
    model._unset.require_loaded(inner)
    is_first, stage = not any(mesh.get_coordinate() or ()), model._caller.variants.stage
    if given is None:
        with lending(Substitutes()):
            state = saved_state(inner)
        whole = gathered(state, keep=is_first, stage=stage)
        substitutes = Substitutes({id(state[name]): value for name, value in whole.items()})
    elif stage is None:
        options["state_dict"], substitutes = gathered(given, keep=is_first), Substitutes()
    else:
        raise InputError("a pipelined model's state_dict is one stage's; leave state_dict= out")

    def write() -> None:
        try:
            if os.path.isfile(save_directory):
                raise NotADirectoryError("it is a file, not a folder")
            if is_first:
                with lending(substitutes):
                    inner.save_pretrained(save_directory, *args, **options)
        except Exception as error:
            raise ShardplanError(f"cannot save to {os.fspath(save_directory)}: {error}") from error

    together(mesh, write)


@lending(None)
def merge_and_unload(model: ParallelModule, *args: Any, **options: Any) -> Any:
    """peft's, on an unsharded copy in each rank's host memory."""
    if model._caller.variants.stage is not None:
        raise InputError("to merge a pipelined model's adapter, save it and load it unsharded")
    require_all_ranks(model._transport.mesh, "merge_and_unload")
    model._unset.require_loaded(model._model)

    def unsharded(stored: torch.Tensor) -> torch.Tensor:
        whole = whole_tensor(stored).to("cpu", copy=True)
        is_parameter = isinstance(stored, nn.Parameter)
        return nn.Parameter(whole, stored.requires_grad) if is_parameter else whole

    plain: Any = copy_model(model._model, unsharded, share=False, device=torch.device("cpu")).model
    return plain.merge_and_unload(*args, **options)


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
    method = METHODS.get(name) if inspect.ismethod(found) else None
    return found if method is None else functools.partial(method, model)


METHODS: dict[str, Callable[..., Any]] = {
    method.__name__: method for method in (generate, save_pretrained, merge_and_unload)
}

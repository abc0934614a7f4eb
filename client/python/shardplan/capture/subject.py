"""The model that is captured, and the call that it is captured for."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardplan import trees
from shardplan.capture.failures import Refusal, here
from shardplan.capture.sizes import Dynamic, Shapes
from shardplan.capture.tape import TensorType
from shardplan.copying import storage_of
from shardplan.lending import install_tables, lending


class Held(NamedTuple):
    """A parameter or buffer, under its first name."""

    name: str
    tensor: torch.Tensor
    is_parameter: bool
    # The table and key of each of its names.
    places: list[tuple[dict[str, Any], str, str]]


class Original:
    """The user's model, which the copy must not reach: it is never trained."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = weakref.WeakValueDictionary({id(m): m for m in model.modules()})
        state = [*model.named_parameters(), *model.named_buffers()]
        # A storage's Python object lives as long as the storage.
        self._storages = {
            storage_of(t): (weakref.ref(t.untyped_storage()), name)
            for name, t in state
            if t.layout == torch.strided and type(t) in (torch.Tensor, nn.Parameter)
        }

    def name_of(self, tensor: torch.Tensor) -> str | None:
        is_plain = type(tensor) in (torch.Tensor, nn.Parameter)
        storage, name = self._storages.get(storage_of(tensor) if is_plain else 0, (None, None))
        return name if storage is not None and storage() is not None else None

    def has(self, module_id: int) -> bool:
        return module_id in self._modules


@dataclass
class Subject:
    model: nn.Module
    device: torch.device
    original: Original
    has_aliases: bool
    has_mesh: bool
    # By id: the dtype that a parameter is stored in, and the one that the model gave it.
    recast: dict[int, tuple[torch.dtype, torch.dtype]] = field(default_factory=dict)
    # Each rank has only its own stage's tensors, and the others on the meta device.
    is_in_stages: bool = False
    # Each module's first path, and each parameter and buffer, by id.
    paths: dict[int, str] = field(init=False)
    state: dict[int, Held] = field(init=False)

    def survey(self) -> None:
        """Before each capture, since modules and tensors may have been replaced."""
        install_tables(self.model)
        self.paths, self.state = {}, {}
        with lending(None):
            for path, module in self.model.named_modules(remove_duplicate=False):
                self.paths.setdefault(id(module), path)
                for table in (module._parameters, module._buffers):
                    self._take_in(table, f"{path}." if path else "", table is module._parameters)

    def _take_in(self, table: dict[str, Any], prefix: str, is_parameter: bool) -> None:
        for key, tensor in dict.items(table):
            if tensor is not None:
                held = Held(prefix + key, tensor, is_parameter, [])
                self.state.setdefault(id(tensor), held).places.append((table, key, prefix + key))

    def dtype_of(self, tensor: torch.Tensor) -> torch.dtype:
        stored, given = self.recast.get(id(tensor), (None, tensor.dtype))
        return given if stored == tensor.dtype else tensor.dtype

    def state_under(self, module: nn.Module) -> list[Held]:
        tables: list[Any] = [t for m in module.modules() for t in (m._parameters, m._buffers)]
        ids = dict.fromkeys(id(tensor) for table in tables for tensor in dict.values(table))
        return [self.state[key] for key in ids if key in self.state]

    def label(self, module: nn.Module) -> str:
        return f"module '{self.paths[id(module)]}'" if self.paths[id(module)] else "the model"

    def refuse_original(self, tensor: torch.Tensor) -> None:
        if id(tensor) in self.state or isinstance(tensor, DTensor):
            return
        if (name := self.original.name_of(tensor)) is not None:
            raise Refusal(
                f"forward reaches the memory of '{name}' in the original model{here()}, which is "
                "not trained: through a global, an object that others hold too, or a view made "
                "earlier. Reach it through self, in forward"
            )

    def refuse_original_modules(self, strangers: Mapping[int, str]) -> None:
        for key, label in strangers.items():
            if self.original.has(key):
                raise Refusal(
                    f"forward reaches the original model through '{label}', and not the sharded "
                    "copy. Reach it through self"
                )


@dataclass
class Example:
    """A call's arguments, as the whole batch has them."""

    # The leaves of (args, kwargs), with a type for each tensor.
    leaves: list[Any]
    form: trees.Form
    names: list[str]
    requires_grad: list[bool]
    # Each tensor's values, if this rank has them.
    values: list[torch.Tensor | None]
    dynamic: Dynamic = field(default_factory=dict)
    # For an argument that is the very tensor of an earlier one: that one's place.
    repeats: dict[int, int] = field(default_factory=dict)
    # With local batches, what this rank passed.
    own_leaves: list[Any] = field(default_factory=list)

    @property
    def shapes(self) -> Shapes:
        return shapes_of(self.leaves)


def shapes_of(leaves: Iterable[Any]) -> Shapes:
    shapes: list[Any] = [
        x.shape if isinstance(x, torch.Tensor | TensorType) else None for x in leaves
    ]
    return tuple([None if shape is None else tuple(shape) for shape in shapes])

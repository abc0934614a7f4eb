"""A copy of a model with other parameters and buffers.

What only the model holds is copied, so that the original is left as it is. What somebody else holds
too, such as the list that a hook fills, is shared, so that they still see it. A container, function
or method that leads back to the model is always made anew, to lead to the copy.
"""

from __future__ import annotations

import collections
import copy
import functools
import itertools
import random
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from shardplan import trees
from shardplan.lending import install_tables

HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
MISSING = object()
_CONTAINERS = (list, tuple, set, frozenset, collections.deque)
_SELF_CONTAINED = (np.ndarray, random.Random, np.random.Generator, np.random.RandomState)
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


@dataclass
class Copy:
    model: nn.Module
    # Its tensors that are held outside the tables of parameters and buffers too.
    has_aliases: bool
    # The copies of tensors that are neither parameters nor buffers.
    attributes: list[torch.Tensor]
    # Each of the original's tables of hooks that has any, with the copy's.
    hook_tables: list[tuple[Any, Any]]
    # Gives what stands in the copy for something that leads to the original.
    translate: Callable[[Any], Any]


def copy_model(
    model: nn.Module,
    replace: Callable[[torch.Tensor], torch.Tensor],
    *,
    share: bool = True,
    device: torch.device | None = None,
) -> Copy:
    """`replace` gives each parameter's and buffer's stand-in. Without `share`, what others hold too
    is copied as well. Tensor attributes that lie with the parameters move to `device`."""
    copier = _Copier(model, _owned_by(model, share), device)
    modules = list(model.modules())
    # Also those of other stages, which `parameters()` leaves out.
    state: list[Any] = [*(m._parameters for m in modules), *(m._buffers for m in modules)]
    for table in state:
        for tensor in dict.values(table):
            if tensor is not None and id(tensor) not in copier.copies:
                copier.copies[id(tensor)] = replace(tensor)
    copier.replaced = set(copier.copies)
    copier.copies.update({id(module): object.__new__(type(module)) for module in modules})
    # A handle that the model keeps leads to one of these.
    tables = [t for m in modules for name, t in vars(m).items() if _has_hooks(name, t)]
    copier.targets = {*copier.copies, *map(id, tables)}
    for module in modules:
        copier.fill(module)
    install_tables(copier.copies[id(model)])
    hooks = [(table, copier.copies[id(table)]) for table in tables]
    made = copier.copies[id(model)]
    return Copy(made, copier.has_aliases, copier.attributes, hooks, copier.translate)


def _has_hooks(name: str, value: Any) -> bool:
    return name in _MODULE_INTERNALS and "hooks" in name and bool(value)


def _children(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return [*dict.values(value), *getattr(value, "__dict__", {}).values()]
    if isinstance(value, _CONTAINERS):
        return value
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, nn.Module):
        return [item for name, item in vars(value).items() if name not in _MODULE_INTERNALS or item]
    if trees.is_plain_object(value):
        return list(vars(value).values())
    return ()


def _owned_by(model: nn.Module, share: bool) -> set[int]:
    """The objects to which every reference comes from the model."""
    pending: dict[int, list[Any]] = {}
    owned = set(map(id, model.modules()))

    def count(holders: Iterable[Any]) -> None:
        for child in itertools.chain.from_iterable(map(_children, holders)):
            if not isinstance(child, trees.ATOMS) and id(child) not in owned:
                pending.setdefault(id(child), [child, 0])[1] += 1

    count(model.modules())
    # Besides those counted: the entry's own, and getrefcount's argument.
    while found := [
        key
        for key, entry in pending.items()
        if sys.getrefcount(entry[0]) - 2 <= entry[1] or not share
    ]:
        owned.update(found)
        count([pending.pop(key)[0] for key in found])
    return owned


class _Copier:
    def __init__(self, model: nn.Module, owned: set[int], device: torch.device | None) -> None:
        self.copies: dict[int, Any] = {}
        self.replaced: set[int] = set()
        self.targets: set[int] = set()
        self.has_aliases = False
        self.attributes: list[torch.Tensor] = []
        self._owned, self._device = owned, device
        state = list(itertools.chain(model.parameters(), model.buffers()))
        self._homes = {tensor.device for tensor in state}
        self._storages = {storage_of(tensor) for tensor in state}

    def fill(self, module: nn.Module) -> None:
        state = vars(self.copies[id(module)])
        for name, value in vars(module).items():
            if name in ("_parameters", "_buffers"):
                state[name] = {k: self.copies.get(id(t)) for k, t in dict.items(value)}
            elif name in _MODULE_INTERNALS and isinstance(value, dict | set):
                known = self.copies.get(id(value))
                state[name] = (known or self._rebuild(value)) if value else type(value)()
            elif name == "_flat_weight_refs":
                # Or an RNN would take each loan for a new weight, and keep it.
                state[name] = [None] * len(value)
            else:
                state[name] = self.translate(value)

    def translate(self, value: Any) -> Any:
        if isinstance(value, trees.ATOMS):
            return value
        self.has_aliases |= id(value) in self.replaced
        if id(value) in self.copies:
            return self.copies[id(value)]
        is_function = isinstance(value, types.FunctionType | weakref.ref)
        if (id(value) in self._owned and not is_function) or self._leads_back(value, set()):
            return self._rebuild(value)
        return value

    def _leads_back(self, value: Any, seen: set[int]) -> bool:
        if id(value) in self.targets:
            return True
        if id(value) in seen or isinstance(value, trees.ATOMS):
            return False
        seen.add(id(value))
        if isinstance(value, types.FunctionType):
            children = [*map(contents_of, value.__closure__ or ()), value.__defaults__]
            children += (value.__kwdefaults__ or {}).values()
        elif isinstance(value, weakref.ref):
            children = [value()]
        elif isinstance(value, nn.Module) or trees.is_plain_object(value):
            children = list(_children(value)) if id(value) in self._owned else []
        else:
            children = list(_children(value))
        return any(self._leads_back(child, seen) for child in children)

    def _rebuild(self, value: Any) -> Any:
        if isinstance(value, list | dict | nn.Module) or trees.is_plain_object(value):
            return self._rebuild_mutable(value)
        made = value
        if isinstance(value, torch.Tensor):
            made = self._copy_attribute(value)
        elif isinstance(value, tuple) and type(value) is not torch.Size:
            items = list(map(self.translate, value))
            made = type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        elif isinstance(value, collections.deque):
            made = collections.deque(map(self.translate, value), value.maxlen)
        elif isinstance(value, set | frozenset):
            made = type(value)(map(self.translate, value))
        elif isinstance(value, types.MethodType):
            made = types.MethodType(*map(self.translate, (value.__func__, value.__self__)))
        elif type(value) is functools.partial:
            keywords = {name: self.translate(item) for name, item in value.keywords.items()}
            made = functools.partial(
                self.translate(value.func), *map(self.translate, value.args), **keywords
            )
            vars(made).update({k: self.translate(v) for k, v in vars(value).items()})
        elif isinstance(value, types.FunctionType):
            made = self._rebuild_function(value)
        elif isinstance(value, weakref.ref):
            made = weakref.ref(self.translate(value()))
        elif isinstance(value, (*_SELF_CONTAINED, torch.Generator)):
            made = copy.deepcopy(value)
        return self.copies.setdefault(id(value), made)

    def _rebuild_mutable(self, value: Any) -> Any:
        # A finaliser would free, with the original, what the copy still uses.
        is_container = isinstance(value, list | dict)
        if not is_container and (hasattr(type(value), "__del__") or weakref.getweakrefs(value)):
            return value
        made = self.copies[id(value)] = trees.blank_like(type(value))
        if isinstance(value, list):
            list.extend(made, map(self.translate, value))
        elif isinstance(value, dict):
            is_ordered = isinstance(value, collections.OrderedDict)
            for key, item in (collections.OrderedDict if is_ordered else dict).items(value):
                trees.set_item(made, self.copies.get(id(key), key), self.translate(item))
        if isinstance(value, collections.defaultdict):
            made.default_factory = value.default_factory
        for name, item in getattr(value, "__dict__", {}).items():
            vars(made)[name] = self.translate(item)
        return made

    def _copy_attribute(self, tensor: torch.Tensor) -> torch.Tensor:
        """One that is trained, or that views a parameter, stays itself: capture looks at those."""
        if tensor.requires_grad or tensor.layout != torch.strided or tensor.is_meta:
            return tensor
        if storage_of(tensor) in self._storages:
            return tensor
        device = self._device if self._device and tensor.device in self._homes else tensor.device
        self.attributes.append(tensor.to(device, copy=True))
        return self.attributes[-1]

    def _rebuild_function(self, function: types.FunctionType) -> types.FunctionType:
        old = function.__closure__ or ()
        cells = [
            self.copies.setdefault(id(cell), types.CellType())
            if self._leads_back(contents_of(cell), set())
            else cell
            for cell in old
        ]
        made = self.copies[id(function)] = types.FunctionType(
            function.__code__, function.__globals__, function.__name__, None, tuple(cells)
        )
        for cell, original in zip(cells, old, strict=True):
            if cell is not original:
                cell.cell_contents = self.translate(original.cell_contents)
        made.__defaults__ = self.translate(function.__defaults__)
        made.__kwdefaults__ = self.translate(function.__kwdefaults__)
        made.__qualname__ = function.__qualname__
        vars(made).update({k: self.translate(v) for k, v in vars(function).items()})
        return made


def contents_of(variable: types.CellType) -> Any:
    try:
        return variable.cell_contents
    except ValueError:
        return MISSING


def storage_of(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)

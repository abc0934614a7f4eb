"""Arguments and results as flat lists.

Unlike torch's pytree this sees into any object that holds tensors, such as a dataclass or a cache,
and rebuilds it without calling its constructor. Of containers, it gives pytree's leaves.
"""

from __future__ import annotations

import enum
import types
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils import _pytree as pytree

ATOMS = (
    *(type(None), bool, int, float, complex, str, bytes, range, slice, type(...), enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_VARYING = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_CLOSED = (*ATOMS, type, nn.Module, types.ModuleType, types.FunctionType, types.MethodType)
_DEEPEST = 12
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
_Plain = type("_Plain", (), {})


class Form(NamedTuple):
    """How to build one value from leaves."""

    # "leaf", "fixed", "item" (an attribute that is also an item), "sequence", "mapping", "object"
    # or "registered".
    kind: str
    # The value, the item's key, the class, or pytree's class and context.
    about: Any = None
    items: tuple[tuple[Any, Form], ...] = ()
    attributes: tuple[tuple[str, Form], ...] = ()


_LEAF = Form("leaf")


def flatten(tree: Any) -> tuple[list[Any], Form]:
    leaves: list[Any] = []
    return leaves, _form_of(tree, leaves, 0)


def unflatten(leaves: Sequence[Any], form: Form) -> Any:
    return _build(form, iter(leaves))


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in flatten(tree)[0] if isinstance(leaf, torch.Tensor)]


def paths(form: Form) -> list[tuple[Any, ...]]:
    """For each leaf, the keys and attribute names that lead to it."""
    if form.kind == "leaf":
        return [()]
    children = (*form.items, *form.attributes)
    return [(key, *path) for key, child in children for path in paths(child)]


def same_constant(first: Any, second: Any) -> bool:
    """Whether code could not tell them apart. 1, 1.0 and True differ."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(same_constant, first, second))
    if isinstance(first, float):
        return repr(first) == repr(second)
    return isinstance(first, (*ATOMS, types.MethodType)) and bool(first == second)


def blank_like(kind: type) -> Any:
    """An empty instance of a class or of a kind of dict, made without its constructor."""
    bases: tuple[Any, ...] = (OrderedDict, defaultdict, dict, list, types.SimpleNamespace)
    for base in bases:
        if issubclass(kind, base):
            return base.__new__(kind)
    return object.__new__(kind)


def set_item(mapping: dict[Any, Any], key: Any, value: Any) -> None:
    """Past the class's own `__setitem__`, which may refuse."""
    (OrderedDict if isinstance(mapping, OrderedDict) else dict).__setitem__(mapping, key, value)


def is_plain_object(value: Any) -> bool:
    """Whether its `__dict__` is all of it."""
    kind = type(value)
    if kind is types.SimpleNamespace:
        return True
    is_python = kind.__flags__ & _HEAP_TYPE and not kind.__flags__ & _IMMUTABLE_TYPE
    has_no_fields = kind.__basicsize__ <= _Plain.__basicsize__ and not kind.__itemsize__
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    is_plain = is_python and has_no_fields and not has_slots and hasattr(value, "__dict__")
    return bool(is_plain) and not isinstance(value, _CLOSED)


def _form_of(value: Any, leaves: list[Any], depth: int) -> Form:
    kind = type(value)
    if not isinstance(value, _VARYING + _CLOSED) and depth < _DEEPEST:
        if kind in (tuple, list) or (isinstance(value, tuple) and kind is not torch.Size):
            return Form("sequence", kind, _items(enumerate(value), leaves, depth))
        if kind is torch.Size and any(isinstance(size, torch.SymInt) for size in value):
            return Form("sequence", kind, _items(enumerate(value), leaves, depth))
        if isinstance(value, dict) and not isinstance(value, defaultdict):
            items = _items(value.items(), leaves, depth)
            attributes = _attributes(value, leaves, depth) if kind is not dict else ()
            return Form("mapping", kind, items, attributes)
        if kind in pytree.SUPPORTED_NODES and kind is not torch.Size:
            children, context = pytree.SUPPORTED_NODES[kind].flatten_fn(value)
            return Form("registered", (kind, context), _items(enumerate(children), leaves, depth))
        if _holds_tensors(value, depth, set()):
            return Form("object", kind, (), _attributes(value, leaves, depth))
    leaves.append(value)
    return _LEAF


def _items(pairs: Any, leaves: list[Any], depth: int) -> tuple[tuple[Any, Form], ...]:
    return tuple([(key, _form_of(item, leaves, depth + 1)) for key, item in pairs])


def _attributes(owner: Any, leaves: list[Any], depth: int) -> tuple[tuple[str, Form], ...]:
    forms = []
    for name, value in _state_of(owner).items():
        if isinstance(owner, dict) and name in owner and dict.get(owner, name) is value:
            forms.append((name, Form("item", name)))
        elif isinstance(value, _CLOSED):
            forms.append((name, Form("fixed", value)))
        else:
            forms.append((name, _form_of(value, leaves, depth + 1)))
    return tuple(forms)


def _state_of(owner: Any) -> dict[str, Any]:
    slots = [name for name in _slot_names(type(owner)) if hasattr(owner, name)]
    return {**getattr(owner, "__dict__", {}), **{name: getattr(owner, name) for name in slots}}


def _slot_names(kind: type) -> list[str]:
    """Of a dataclass with slots=True."""
    is_slotted = "__slots__" in vars(kind) and hasattr(kind, "__dataclass_fields__")
    return list(kind.__dataclass_fields__) if is_slotted else []  # type: ignore[attr-defined]


def _holds_tensors(value: Any, depth: int, seen: set[int]) -> bool:
    if isinstance(value, _VARYING):
        return True
    if isinstance(value, _CLOSED) or depth >= _DEEPEST or id(value) in seen:
        return False
    seen.add(id(value))
    children: Any = ()
    if isinstance(value, list | tuple):
        children = value
    elif isinstance(value, dict):
        children = value.values()
    elif is_plain_object(value) or _slot_names(type(value)):
        children = _state_of(value).values()
    return any(_holds_tensors(child, depth + 1, seen) for child in children)


def _build(form: Form, leaves: Iterator[Any]) -> Any:
    kind, about = form.kind, form.about
    if kind == "leaf":
        return next(leaves)
    if kind == "fixed":
        return about
    children = [_build(child, leaves) for _, child in form.items]
    if kind == "sequence":
        return about(*children) if hasattr(about, "_fields") else about(children)
    if kind == "registered":
        return pytree.SUPPORTED_NODES[about[0]].unflatten_fn(children, about[1])
    items = {key: child for (key, _), child in zip(form.items, children, strict=True)}
    if about is dict:
        return items
    built = blank_like(about)
    for key, child in items.items():
        set_item(built, key, child)
    for name, child in form.attributes:
        value = items[child.about] if child.kind == "item" else _build(child, leaves)
        object.__setattr__(built, name, value)
    return built

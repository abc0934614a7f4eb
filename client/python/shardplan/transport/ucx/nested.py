"""A nested state dict as flat tensors, which a checkpoint's files hold, and other values, which
its headers do."""

import collections
import json
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch

from shardplan.errors import InputError

# Schedulers keep their milestones in a Counter.
_CONTAINERS: dict[str, Any] = {
    kind.__name__: kind for kind in (tuple, dict, collections.OrderedDict, collections.Counter)
}


class Flat:
    """By their keys, joined with dots. A value is a largest part that has no tensor."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping):
            raise InputError(f"a state dict is a mapping, not a {type(state).__name__}")
        self.tensors: dict[str, torch.Tensor] = {}
        # The container of each, and its key there.
        self.places: dict[str, tuple[Any, Any]] = {}
        self._add("", state)
        if not self.tensors:
            raise InputError("the state dict has no tensors")

    def _add(self, prefix: str, container: Any) -> None:
        for key, item in _items(container):
            name = f"{prefix}{key}"
            if name in self.tensors or name in self.places:
                raise InputError(f"two entries of the state dict are both called {name!r}")
            if isinstance(item, torch.Tensor):
                self.tensors[name] = item
            elif _has_tensor(item):
                self._add(f"{name}.", item)
            else:
                self.places[name] = container, key

    def packed_values(self) -> str:
        places = sorted(self.places.items())
        values = {name: _encode(name, container[key]) for name, (container, key) in places}
        return json.dumps(values) if values else ""

    def check_writable(self) -> None:
        for name, (container, _) in self.places.items():
            if not isinstance(container, MutableMapping | list):
                raise InputError(f"{name!r} cannot be replaced in a {type(container).__name__}")

    def set_values(self, values: Mapping[str, Any]) -> None:
        for name, (container, key) in self.places.items():
            container[key] = values[name]


def unpack_values(packed: bytes) -> dict[str, Any]:
    try:
        return {name: _decode(value) for name, value in json.loads(packed or b"{}").items()}
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"the values in the checkpoint's header are damaged: {error}") from None


def _items(container: Any) -> Any:
    return container.items() if isinstance(container, Mapping) else enumerate(container)


def _has_tensor(item: Any) -> bool:
    if isinstance(item, Mapping | list | tuple):
        return any(_has_tensor(inner) for _, inner in _items(item))
    return isinstance(item, torch.Tensor)


def _encode(name: str, value: Any) -> Any:
    """As JSON, which alone would turn tuples into lists and keys into strings."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is list:
        return [_encode(name, item) for item in value]
    if type(value) in _CONTAINERS.values():
        items = value.items() if isinstance(value, dict) else value
        return {type(value).__name__: [_encode(name, item) for item in items]}
    raise InputError(
        f"{name!r} has a {type(value).__name__}; besides tensors a checkpoint holds numbers, "
        "strings and None, and lists, tuples and dicts of them"
    )


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_decode, value))
    if not isinstance(value, dict):
        return value
    ((kind, items),) = value.items()
    decoded = list(map(_decode, items))
    return tuple(decoded) if kind == "tuple" else _CONTAINERS[kind](dict(decoded))

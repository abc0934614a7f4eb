"""A model's arguments as a flat list, and the calls that a model takes with whole batches."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.export import dynamic_shapes as export_shapes

from shardplan import trees
from shardplan.capture.sizes import Dimension
from shardplan.errors import InputError
from shardplan.sizes import symbols_in
from shardplan.v1 import plan_pb2


def as_arguments(args: Sequence[Any] | torch.Tensor | None) -> tuple[Any, ...]:
    if isinstance(args, Mapping):
        raise InputError("args must be a tuple of the model's arguments; pass a dict as kwargs=")
    return (args,) if isinstance(args, torch.Tensor) else tuple(args or ())


class Signature:
    """Puts a call that has the example's arguments into the example's order."""

    def __init__(self, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        parameters = list(inspect.signature(model.forward).parameters.values())
        self._names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._rest = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), "args")
        self._positional_count, self._keywords = len(args), list(kwargs)

    def positional_names(self, count: int) -> list[str]:
        return [*self._names, *(f"{self._rest}_{index}" for index in range(count))][:count]

    def flatten(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], *, strict: bool
    ) -> tuple[list[Any], trees.Form]:
        """With `strict`, other arguments than the example's are refused."""
        if len(args) != self._positional_count or list(kwargs) != self._keywords:
            given = {**dict(zip(self.positional_names(len(args)), args, strict=True)), **kwargs}
            positional = self.positional_names(self._positional_count)
            if set(given) == {*positional, *self._keywords}:
                args = [given[name] for name in positional]
                kwargs = {key: given[key] for key in self._keywords}
            elif strict:
                raise InputError(
                    f"the model was called with ({', '.join(given)}), but the plan is for "
                    f"({', '.join(positional + self._keywords)})"
                )
        return trees.flatten((tuple(args), dict(kwargs)))

    def paths(self, form: trees.Form) -> list[tuple[Any, ...]]:
        """For each leaf, its argument's name and the keys below that."""
        positional = self.positional_names(len(form.items[0][1].items))
        return [(key if side else positional[key], *rest) for side, key, *rest in trees.paths(form)]

    def names(self, form: trees.Form) -> list[str]:
        """As torch.export names its inputs."""
        return [re.sub(r"\W", "_", "_".join(map(str, path))).lower() for path in self.paths(form)]


def declared_dimensions(
    signature: Signature, model: nn.Module, leaves: Sequence[Any], form: trees.Form, shapes: Any
) -> dict[tuple[int, int], Dimension]:
    """Reads `dynamic_shapes`, in any form that torch.export takes."""
    args, kwargs = trees.unflatten(leaves, form)
    if hasattr(shapes, "dynamic_shapes"):
        shapes = shapes.dynamic_shapes(model, args, kwargs)
    names = [*signature.positional_names(len(args)), *kwargs]
    if not isinstance(shapes, Mapping | None):
        flat = _spread_rest(signature, list(shapes), len(args))
        if len(flat) != len(names):
            raise InputError(f"dynamic_shapes has {len(flat)} entries, for ({', '.join(names)})")
        shapes = dict(zip(names, flat, strict=True))
    by_name = dict(shapes or {})
    for name in by_name.keys() - set(names):
        inner = by_name.pop(name)
        if isinstance(inner, Mapping) and inner.keys() <= set(names):
            by_name |= inner
        elif name == signature._rest and isinstance(inner, Sequence):
            by_name |= {f"{name}_{index}": entry for index, entry in enumerate(inner)}
        else:
            raise InputError(
                f"dynamic_shapes names '{name}', which is not among ({', '.join(names)})"
            )
    found = {}
    for place, (leaf, path) in enumerate(zip(leaves, signature.paths(form), strict=True)):
        if isinstance(leaf, torch.Tensor):
            for dim, dimension in _dimensions(by_name, path, leaf.dim()):
                found[place, dim] = dimension or Dimension(f"{place}.{dim}")
    return found


def _spread_rest(signature: Signature, entries: list[Any], count: int) -> list[Any]:
    """torch.export takes all of *args as one entry."""
    named = len(signature._names)
    rest = entries[named] if count > named and len(entries) > named else None
    if not isinstance(rest, tuple | list) or len(rest) != count - named:
        return entries
    is_nested = all(isinstance(entry, Mapping | tuple | list | None) for entry in rest)
    return [*entries[:named], *rest, *entries[named + 1 :]] if is_nested else entries


def _dimensions(
    entry: Any, path: Sequence[Any], rank: int
) -> Iterator[tuple[int, Dimension | None]]:
    try:
        for key in path:
            entry = entry.get(key) if isinstance(entry, Mapping) else entry and entry[key]
        pairs = list(entry.items() if isinstance(entry, Mapping) else enumerate(entry or ()))
        pairs = [(range(rank)[dim], about) for dim, about in pairs]
    except (TypeError, IndexError):
        raise InputError(f"dynamic_shapes does not fit the argument '{path[0]}'") from None
    for dim, about in pairs:
        if isinstance(about, export_shapes.Dim):
            most = about.max if isinstance(about.max, int) else None
            yield dim, Dimension(about.__name__, int(about.min), most)
        elif isinstance(about, export_shapes._DimHint) and about.type.name != "STATIC":
            yield dim, None
        elif not isinstance(about, export_shapes._DimHint | int | None):
            raise InputError(
                f"dynamic_shapes has {about!r} for '{path[0]}'; use a torch.export.Dim"
            )


def planned_dimensions(plan: plan_pb2.Plan) -> dict[tuple[int, int], Dimension]:
    """Those that a given plan leaves open."""
    return {
        (place, dim): Dimension(size)
        for place, tensor in enumerate(plan.inputs)
        if tensor >= 0
        for dim, size in enumerate(plan.types[plan.tensors[tensor]].symbolic_shape)
        if symbols_in(size)
    }


class WholeBatches:
    """With batch="global", a call must be like the example, but for the sizes declared dynamic."""

    def __init__(
        self,
        names: list[str],
        leaves: Sequence[Any],
        form: trees.Form,
        dynamic: Mapping[tuple[int, int], Dimension],
    ) -> None:
        self._names, self.form, self._dynamic = names, form, dynamic
        self._examples = [(x.dtype, x.shape) if isinstance(x, torch.Tensor) else x for x in leaves]
        self._is_tensor = [isinstance(leaf, torch.Tensor) for leaf in leaves]
        # The model never reads these, so they may have any shape.
        self.unread: set[int] = set()

    def check(self, leaves: Sequence[Any], form: trees.Form) -> None:
        if form != self.form:
            raise InputError(
                "the arguments are nested differently from those that the plan was made for: "
                + ", ".join(self._names)
            )
        for place, (leaf, example) in enumerate(zip(leaves, self._examples, strict=True)):
            name, is_tensor = self._names[place], isinstance(leaf, torch.Tensor)
            if not self._is_tensor[place]:
                if is_tensor or (isinstance(example, trees.ATOMS) and leaf != example):
                    raise InputError(
                        f"'{name}' is {leaf!r}, but the plan is for {example!r}: it fixes every "
                        'argument that is no tensor. Pass a tensor, or use batch="local"'
                    )
            elif not is_tensor:
                raise InputError(f"'{name}' is {leaf!r}, but the plan is for a tensor")
            elif (leaf.dtype, leaf.shape) != example and place not in self.unread:
                self._check_tensor(place, leaf, *example)

    def _check_tensor(self, place: int, leaf: torch.Tensor, dtype: Any, shape: torch.Size) -> None:
        name = self._names[place]
        if leaf.dtype != dtype:
            raise InputError(f"input '{name}' is {leaf.dtype}, but the plan is for {dtype}")
        declared = [self._dynamic.get((place, dim)) for dim in range(len(shape))]
        fits = leaf.dim() == len(shape) and all(
            about or size == planned
            for about, size, planned in zip(declared, leaf.shape, shape, strict=True)
        )
        if not fits:
            sizes = ", ".join(a.name if a else str(n) for a, n in zip(declared, shape, strict=True))
            raise InputError(
                f"input '{name}' has shape {list(leaf.shape)}, but the plan is for [{sizes}]. Pad "
                "the batch to that shape, or pass dynamic_shapes= for sizes that vary"
            )
        for dim, (about, size) in enumerate(zip(declared, leaf.shape, strict=True)):
            if about and about.most is not None and size > about.most:
                raise InputError(
                    f"the inputs break the plan's guard `{about.name} <= {about.most}`: "
                    f"{about.name} = {size} (dimension {dim} of '{name}'). Widen dynamic_shapes="
                )

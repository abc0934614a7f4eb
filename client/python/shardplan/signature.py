"""Between a model's arguments and results, and a plan's flat lists of them."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, TensorArgument
from torch.utils import _pytree as pytree

from shardplan.errors import InputError


class Arguments:
    """The form of the example's arguments, which every call must have."""

    def __init__(self, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        parameters = inspect.signature(model.forward).parameters.values()
        self._names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._positional_count, self._keywords = len(args), list(kwargs)
        paths, self._spec = pytree.tree_flatten_with_path((tuple(args), dict(kwargs)))
        self._labels = [
            f"{'kwargs' if path[0].idx else 'args'}{pytree.keystr(path[1:])}"  # type: ignore[attr-defined]
            for path, _ in paths
        ]
        self._examples = [
            torch.empty(leaf.shape, dtype=leaf.dtype, device="meta")
            if isinstance(leaf, torch.Tensor)
            else leaf
            for _, leaf in paths
        ]

    def examples(self, requires_grad: Sequence[bool]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The example's args and kwargs, without values."""
        leaves = [
            leaf.detach().requires_grad_() if flag else leaf
            for leaf, flag in zip(self._examples, requires_grad, strict=True)
        ]
        args, kwargs = pytree.tree_unflatten(leaves, self._spec)
        return args, kwargs

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        if len(args) != self._positional_count or list(kwargs) != self._keywords:
            args, kwargs = self._rearrange(args, kwargs)
        leaves, spec = pytree.tree_flatten((tuple(args), dict(kwargs)))
        if spec != self._spec:
            raise InputError(
                "the arguments are nested differently from those that the plan was made for: "
                + ", ".join(self._labels)
            )
        for label, example, leaf in zip(self._labels, self._examples, leaves, strict=True):
            if isinstance(example, torch.Tensor):
                if not isinstance(leaf, torch.Tensor):
                    raise InputError(f"{label} is {leaf!r}, but the plan is for a tensor")
            elif isinstance(leaf, torch.Tensor) or leaf != example:
                raise InputError(
                    f"{label} is {leaf!r}, but the plan is for {example!r}: export fixes every "
                    "argument that is no tensor"
                )
        return leaves

    def _by_name(self, args: Sequence[Any]) -> dict[str, Any]:
        names = [*self._names, *(f"*args[{index}]" for index in range(len(args)))]
        return dict(zip(names, args, strict=False))

    def _rearrange(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        given = {**self._by_name(args), **kwargs}
        positional = list(self._by_name(range(self._positional_count)))
        if set(given) != {*positional, *self._keywords}:
            raise InputError(
                f"the model was called with ({', '.join(given)}), but the plan is for "
                f"({', '.join(positional + self._keywords)})"
            )
        return [given[name] for name in positional], {key: given[key] for key in self._keywords}


class Results:
    """The form of an export's results, and those among them that are no tensors."""

    def __init__(self, program: ExportedProgram) -> None:
        specs = program.graph_signature.output_specs
        arguments = [spec.arg for spec in specs if spec.kind == OutputKind.USER_OUTPUT]
        self._constants = [
            (index, getattr(argument, "value", None))
            for index, argument in enumerate(arguments)
            if not isinstance(argument, TensorArgument)
        ]
        self._spec = program.call_spec.out_spec

    def unflatten(self, tensors: Sequence[torch.Tensor]) -> Any:
        leaves: list[Any] = list(tensors)
        for index, constant in self._constants:
            leaves.insert(index, constant)
        return pytree.tree_unflatten(leaves, self._spec)

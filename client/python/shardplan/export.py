"""Exports a model, whether its tensors are real, on the meta device or sharded."""

import copy
import itertools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from shardplan.errors import InputError


def export_model(
    model: nn.Module | ExportedProgram,
    args: Sequence[Any] | torch.Tensor | None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> ExportedProgram:
    """The export as it is, with no decomposition."""
    if isinstance(model, ExportedProgram):
        return model
    if not isinstance(model, nn.Module):
        raise InputError(f"expected an nn.Module or an ExportedProgram, not {type(model).__name__}")
    on_meta = is_on_meta(model)

    def example(tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, DTensor) or on_meta:
            device = "meta" if on_meta else tensor.device
            return _blank(tensor, tensor.dtype, torch.device(device))
        # A new object: export takes a tensor that is passed twice for one input.
        return tensor.detach().requires_grad_(tensor.requires_grad)

    return _export(model, args, kwargs, dynamic_shapes, example)


def export_without_values(
    model: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic_shapes: Any,
    device: torch.device,
    dtypes: Mapping[int, torch.dtype],
) -> ExportedProgram:
    """Exports as if the model's tensors were whole and on `device`. `dtypes` overrides theirs, by
    id. Unlike on the meta device, constants that forward makes keep their values."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def fake(tensor: torch.Tensor) -> torch.Tensor:
        with mode:
            return _blank(tensor, dtypes.get(id(tensor), tensor.dtype), device)

    return _export(copy_modules(model, fake), args, kwargs, dynamic_shapes, fake)


def as_arguments(args: Sequence[Any] | torch.Tensor | None) -> tuple[Any, ...]:
    if isinstance(args, Mapping):
        raise InputError("args must be a tuple of the model's arguments; pass a dict as kwargs=")
    return (args,) if isinstance(args, torch.Tensor) else tuple(args or ())


def is_on_meta(model: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in itertools.chain(model.parameters(), model.buffers()))


def copy_modules(model: nn.Module, replace: Callable[[torch.Tensor], torch.Tensor]) -> nn.Module:
    """A copy of the module tree with other parameters and buffers. Ties are kept, and all other
    attributes are shared with the original."""
    copies: dict[int, Any] = {
        id(module): object.__new__(type(module)) for module in model.modules()
    }
    for parameter in model.parameters():
        copies[id(parameter)] = nn.Parameter(replace(parameter), parameter.requires_grad)
    for buffer in model.buffers():
        copies[id(buffer)] = replace(buffer)

    def translate(value: Any) -> Any:
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, translate(value.__self__))
        if type(value) in (list, set):
            return type(value)(copies.get(id(item), item) for item in value)
        if isinstance(value, dict):
            value = copy.copy(value)
            value.update(
                {key: copies[id(item)] for key, item in value.items() if id(item) in copies}
            )
            return value
        return copies.get(id(value), value)

    for module in model.modules():
        vars(copies[id(module)]).update({k: translate(v) for k, v in vars(module).items()})
    root: nn.Module = copies[id(model)]
    return root


def _blank(like: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty(like.shape, dtype=dtype, device=device, requires_grad=like.requires_grad)


def _export(
    model: nn.Module,
    args: Sequence[Any] | torch.Tensor | None,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    example: Callable[[torch.Tensor], torch.Tensor],
) -> ExportedProgram:
    arguments = (as_arguments(args), dict(kwargs or {}))
    examples, keyword_examples = pytree.tree_map_only(torch.Tensor, example, arguments)
    with torch.enable_grad():
        return torch.export.export(
            model, examples, keyword_examples, dynamic_shapes=dynamic_shapes, strict=False
        )

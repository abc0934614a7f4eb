"""torch.export, for `chunk`, and for plans that were made from an export."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, TensorArgument
from torch.utils import _pytree as pytree

from shardplan.capture.failures import describe
from shardplan.capture.subject import Example, Subject
from shardplan.capture.tape import TensorType
from shardplan.copying import copy_model
from shardplan.errors import InputError
from shardplan.trees import unflatten


def on_device_of(model: nn.Module, arguments: Any) -> Any:
    """Host tensors go to a model that lies wholly on one accelerator."""
    devices = {tensor.device for tensor in model.parameters()}
    if len(devices) != 1 or (device := devices.pop()).type in ("cpu", "meta"):
        return arguments
    return pytree.tree_map_only(torch.Tensor, lambda t: t.to(device) if t.is_cpu else t, arguments)


def export_model(
    model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> ExportedProgram:
    """The export as it is, with no decomposition."""
    on_meta = any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    args, kwargs = on_device_of(model, (tuple(args), dict(kwargs)))

    def example(tensor: torch.Tensor) -> torch.Tensor:
        # A new object: export takes a tensor that is passed twice for one input.
        made = torch.empty_like(tensor, device="meta") if on_meta else tensor.detach()
        return made.requires_grad_(tensor.requires_grad)

    arguments = pytree.tree_map_only(torch.Tensor, example, (tuple(args), dict(kwargs)))
    return _export(model, arguments, None, "Change that line, or leave that module out")


def export_dynamic(model: nn.Module, arguments: Any, dynamic_shapes: Any) -> ExportedProgram:
    return _export(model, arguments, dynamic_shapes, "Give other `sizes`, or change that line")


def export_without_values(
    subject: Subject, example: Example, dynamic_shapes: Any
) -> ExportedProgram:
    """As if the model's tensors were whole."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def fake(shape: Any, dtype: torch.dtype, requires_grad: bool) -> torch.Tensor:
        with mode:
            return torch.empty(
                shape, dtype=dtype, device=subject.device, requires_grad=requires_grad
            )

    def stand_in(stored: torch.Tensor) -> torch.Tensor:
        made = fake(stored.shape, subject.dtype_of(stored), stored.requires_grad)
        is_parameter = subject.state[id(stored)].is_parameter
        return nn.Parameter(made, stored.requires_grad) if is_parameter else made

    leaves = [
        fake(leaf.shape, leaf.dtype, flag) if isinstance(leaf, TensorType) else leaf
        for leaf, flag in zip(example.leaves, example.requires_grad, strict=True)
    ]
    model = copy_model(subject.model, stand_in, share=False).model
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            # By these it notices that the export has swapped its weights.
            module._flat_weight_refs = list(map(weakref.ref, module._flat_weights))  # type: ignore[arg-type]
    way_out = "The plan was made from an export; make it with shardplan.plan(model) instead"
    return _export(model, unflatten(leaves, example.form), dynamic_shapes, way_out)


def _export(model: nn.Module, arguments: Any, dynamic_shapes: Any, way_out: str) -> ExportedProgram:
    try:
        with torch.enable_grad():
            return torch.export.export(
                model, *arguments, dynamic_shapes=dynamic_shapes, strict=False
            )
    except Exception as error:
        raise InputError(
            f"torch.export cannot trace the model: {describe(error)}. {way_out}"
        ) from error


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

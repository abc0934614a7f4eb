"""The sharded copy of a model: its parameters and buffers, as a plan stores them."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from shardplan.capture.subject import Original, Subject
from shardplan.copying import copy_model, storage_of
from shardplan.errors import InputError
from shardplan.hooks import carry_parameter_hooks, extend_handles
from shardplan.initial_values import whole_values
from shardplan.layout import Layout
from shardplan.lending import local_of, with_marks
from shardplan.pipeline.stage import Stage
from shardplan.runtime.boundary import layout_of, take_in
from shardplan.summary import named_tensors
from shardplan.transport import Transport
from shardplan.transport.groups import (
    broadcast_object,
    first_rank,
    gather_objects,
    local_device,
    process_group,
)
from shardplan.v1 import plan_pb2

_NAMED = 5
_BATCH_BYTES = 4 << 20
Entry = tuple[str, torch.Tensor, torch.Tensor | None]


def named_state(model: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers, under every name that they have."""
    return dict(
        itertools.chain(
            model.named_parameters(remove_duplicate=False),
            model.named_buffers(remove_duplicate=False),
        )
    )


def stored_as(
    like: torch.Tensor, local: torch.Tensor, layout: Layout, mesh: DeviceMesh | None
) -> torch.Tensor:
    """A parameter or buffer with the shape and the marks of `like`."""
    made = local.detach()
    if mesh is not None:
        made = DTensor.__new__(
            DTensor, made, _spec(mesh, layout, like.shape, local.dtype), requires_grad=False
        )
    return with_marks(made.requires_grad_(like.requires_grad), like)


def stored_like(stored: torch.Tensor, value: torch.Tensor, transport: Transport) -> torch.Tensor:
    """A value to load: plain for a plain tensor, and sharded for a DTensor."""
    if isinstance(value, DTensor) == isinstance(stored, DTensor):
        return value
    mesh, layout = transport.mesh, layout_of(stored, transport.mesh)
    local = take_in(value.detach().to(local_device(mesh)), layout, mesh, transport)
    return stored_as(value, local, layout, mesh if isinstance(stored, DTensor) else None)


def _spec(mesh: DeviceMesh, layout: Layout, shape: torch.Size, dtype: torch.dtype) -> DTensorSpec:
    placements, strides = _placements_and_strides(tuple(mesh.shape), layout, shape)
    return DTensorSpec(mesh, placements, TensorMeta(shape, strides, dtype))


@functools.lru_cache(maxsize=4096)
def _placements_and_strides(mesh: tuple[int, ...], layout: Layout, shape: torch.Size) -> Any:
    return layout.to_placements(mesh), torch._prims_common.make_contiguous_strides_for(shape)


class ModelCopy:
    """It starts with views of the original's tensors, for the first capture, and is then sharded
    in place, so that all that leads to its tensors stays good."""

    def __init__(
        self, model: nn.Module, mesh: DeviceMesh | None, *, plain_buffers: bool = False
    ) -> None:
        """With `plain_buffers`, those are whole and no DTensors, as under DDP and FSDP2."""
        for path, module in model.named_modules():
            if isinstance(module, torch.jit.ScriptModule):
                raise InputError(f"module '{path}' is TorchScript; pass the one it was made from")
        state = named_state(model)
        self._plain = set(map(id, model.buffers())) if plain_buffers else set()
        _refuse_what_cannot_be_sharded(state)
        homes = [t.device for t in state.values() if not t.is_meta] or [torch.device("cpu")]
        device = homes[0] if mesh is None else local_device(mesh)
        self._original = model
        self._stand_ins: dict[int, torch.Tensor] = {}

        def stand_in(tensor: torch.Tensor) -> torch.Tensor:
            home = None if id(tensor) in self._plain else mesh
            made = stored_as(tensor, tensor, Layout.whole(tensor.dim()), home)
            return self._stand_ins.setdefault(id(tensor), made)

        copy = copy_model(model, stand_in, device=device)
        self._copy = copy
        self.subject = Subject(
            copy.model, device, Original(model), copy.has_aliases, mesh is not None
        )

    def shard(self, plan: plan_pb2.Plan, transport: Transport, stage: Stage | None) -> Unset:
        """Values are those of the mesh's first rank. A stage keeps only its own."""
        mesh, device = transport.mesh, self.subject.device
        types = stored_types(plan, self._original)
        seed, unset = broadcast_object(mesh, torch.initial_seed()), Unset(mesh)
        for batch in _in_batches(whole_values(self._original, device, seed)):
            broadcast_values([w for _, t, w in batch if w is not None and not t.is_meta], mesh)
            for name, tensor, whole in batch:
                values = torch.zeros_like(tensor, device=device) if whole is None else whole
                if stage and stage.index not in stage.holders(self._stand_ins[id(tensor)]):
                    values = values.to("meta")
                mover = transport if stage is None else stage.within
                stored = self._store(tensor, values, types.get(id(tensor)), mover)
                if whole is None:
                    unset.add(name, stored)
        broadcast_values(self._copy.attributes, mesh)
        extend_handles(self._copy.hook_tables)
        if stage is not None:
            self._hide_other_stages()
        unset.warn()
        return unset

    def _hide_other_stages(self) -> None:
        self.subject.is_in_stages = True
        for held in self.subject.state.values():
            for table, key, _ in held.places if local_of(held.tensor).is_meta else ():
                table.elsewhere |= {key}  # type: ignore[attr-defined]

    def _store(
        self,
        tensor: torch.Tensor,
        values: torch.Tensor,
        kind: plan_pb2.TensorType | None,
        transport: Transport,
    ) -> torch.Tensor:
        stored = self._stand_ins[id(tensor)]
        mesh = None if id(tensor) in self._plain else transport.mesh
        layout = Layout.parse(kind.layout) if kind and mesh else Layout.whole(tensor.dim())
        dtype = getattr(torch, kind.stored_dtype or kind.dtype) if kind else tensor.dtype
        local = layout.shard(values, transport.position)
        local = local.to(dtype, copy=True, memory_format=torch.contiguous_format)
        torch.utils.swap_tensors(stored, stored_as(tensor, local, layout, mesh))
        self.subject.recast[id(stored)] = dtype, tensor.dtype
        translate = self._copy.translate
        self._copy.hook_tables += carry_parameter_hooks(tensor, stored, translate, transport)
        return stored


def _in_batches(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    """Small tensors share a broadcast."""
    batch, size = [], 0
    for entry in entries:
        batch.append(entry)
        size += entry[1].nbytes
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


def broadcast_values(tensors: Sequence[torch.Tensor], mesh: DeviceMesh) -> None:
    tensors = [tensor.detach() for tensor in tensors if tensor.numel() and mesh.size() > 1]
    dense = [tensor.to(local_device(mesh)).contiguous() for tensor in tensors]
    parts = [tensor.view(-1).view(torch.uint8) for tensor in dense]
    if not parts:
        return
    joined = torch.cat(parts) if len(parts) > 1 else parts[0]
    dist.broadcast(joined, first_rank(mesh), process_group(mesh, range(mesh.ndim)))
    torch._foreach_copy_(parts, joined.split(list(map(len, parts))))
    for tensor, values in zip(tensors, dense, strict=True):
        if values is not tensor:
            tensor.copy_(values)


def stored_types(plan: plan_pb2.Plan, model: nn.Module) -> dict[int, plan_pb2.TensorType]:
    """By id, the type of each parameter and buffer that the plan reads."""
    state = named_state(model)
    types: dict[int, plan_pb2.TensorType] = {}
    for _, target, kind in named_tensors(plan)[: len(plan.tensors)]:
        if kind.kind not in (kind.PARAMETER, kind.BUFFER):
            continue
        if target not in state:
            raise InputError(f"the plan is for another model: this one has no '{target}'")
        if list(state[target].shape) != list(kind.shape):
            raise InputError(
                f"the plan is for another model: '{target}' has shape "
                f"{list(state[target].shape)} here and {list(kind.shape)} there"
            )
        if types.setdefault(id(state[target]), kind).layout != kind.layout:
            raise InputError(f"'{target}' is a tied weight, but the plan stores it in two layouts")
    return types


def make_whole(buffer: torch.Tensor, transport: Transport) -> None:
    """In place, for code that runs eagerly and so reads and writes it directly."""
    if isinstance(buffer, DTensor) and layout_of(buffer, transport.mesh).split_axes:
        whole = Layout.whole(buffer.dim())
        if local_of(buffer).is_meta:  # another stage's
            values = local_of(buffer).new_empty(buffer.shape)
        else:
            values = take_in(buffer.detach(), whole, transport.mesh, transport)
        torch.utils.swap_tensors(buffer, stored_as(buffer, values, whole, transport.mesh))


def _refuse_what_cannot_be_sharded(state: dict[str, torch.Tensor]) -> None:
    sharers: dict[int, dict[int, tuple[str, torch.Tensor]]] = {}
    for name, tensor in state.items():
        if isinstance(tensor, DTensor):
            raise InputError("the model is sharded already")
        if nn.parameter.is_lazy(tensor):
            raise InputError(f"'{name}' is lazy; call the model once before it is sharded")
        if tensor.layout != torch.strided or hasattr(tensor, "__tensor_flatten__"):
            raise InputError(f"'{name}' is not a plain dense tensor, so it cannot be sharded")
        sharers.setdefault(storage_of(tensor), {}).setdefault(id(tensor), (name, tensor))
    for group in sharers.values():
        for (first, a), (second, b) in itertools.combinations(group.values(), 2):
            if (a.requires_grad or b.requires_grad) and _overlap(a, b):
                raise InputError(
                    f"'{first}' and '{second}' are two tensors over the same memory, and would be "
                    "sharded apart. Tie them as one Parameter, and transpose or slice it in forward"
                )


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    def span(tensor: torch.Tensor) -> range:
        last = sum(
            (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        start, width = int(tensor.storage_offset()), tensor.element_size()
        return range(start * width, (start + last + 1) * width if tensor.numel() else 0)

    a, b = span(first), span(second)
    if max(a.start, b.start) >= min(a.stop, b.stop):
        return False
    if first.element_size() != second.element_size():
        return True
    marks = torch.zeros(max(a.stop, b.stop) // first.element_size(), dtype=torch.bool, device="cpu")
    marks.as_strided(first.shape, first.stride(), first.storage_offset()).fill_(True)
    return bool(marks.as_strided(second.shape, second.stride(), second.storage_offset()).any())


class Unset:
    """The tensors of a meta model whose values are unknown. They must be loaded before it runs."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh = mesh
        self._tensors: dict[str, tuple[torch.Tensor, tuple[int, int]]] = {}

    def add(self, name: str, tensor: torch.Tensor) -> None:
        self._tensors[name] = tensor, (tensor._version, local_of(tensor)._version)

    def warn(self) -> None:
        if self._tensors:
            warnings.warn(
                f"shardplan: no reset_parameters() sets {listed(list(self._tensors))}; load them "
                "before the first call",
                stacklevel=4,
            )

    def require_loaded(self, model: nn.Module) -> None:
        if not self._tensors:
            return
        state = named_state(model)
        untouched = {
            name
            for name, (tensor, versions) in self._tensors.items()
            # Another stage has those on meta.
            if local_of(tensor).is_meta
            or (
                state.get(name) is tensor
                and versions == (tensor._version, local_of(tensor)._version)
                and not local_of(tensor).any()
            )
        }
        everywhere = untouched.intersection(*gather_objects(self._mesh, untouched))
        if names := [name for name in self._tensors if name in everywhere]:
            raise InputError(
                f"the values of {listed(names)} are unknown: the model was built on the meta "
                "device, and no reset_parameters() repeats what set them. Load or fill them before "
                "the first call, or set them in reset_parameters()"
            )
        self._tensors.clear()


def listed(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + (" and more" if len(names) > _NAMED else "")

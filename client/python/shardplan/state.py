"""Shards a model's parameters and buffers as a plan stores them."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardplan.errors import InputError
from shardplan.export import copy_modules
from shardplan.layout import Layout
from shardplan.runtime.boundary import as_dtensor
from shardplan.summary import named_tensors
from shardplan.transport import Transport
from shardplan.transport.groups import broadcast_object, first_rank, local_device, process_group
from shardplan.v1 import plan_pb2


def named_state(model: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers, under every name that they have."""
    return dict(
        itertools.chain(
            model.named_parameters(remove_duplicate=False),
            model.named_buffers(remove_duplicate=False),
        )
    )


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


def shard_model(model: nn.Module, plan: plan_pb2.Plan, transport: Transport) -> nn.Module:
    """A copy of the model that holds DTensors. Values are those of the mesh's first rank."""
    mesh, device = transport.mesh, local_device(transport.mesh)
    types = stored_types(plan, model)
    group = process_group(mesh, range(mesh.ndim))
    shards = {}
    for tensor, whole in _whole_values(model, device, broadcast_object(mesh, torch.initial_seed())):
        kind = types.get(id(tensor))
        layout = Layout.parse(kind.layout) if kind else Layout.whole(tensor.dim())
        dtype = getattr(torch, kind.stored_dtype or kind.dtype) if kind else tensor.dtype
        if not tensor.is_meta and mesh.size() > 1 and whole.numel() > 0:
            dist.broadcast(whole.view(-1).view(torch.uint8), first_rank(mesh), group)
        local = layout.shard(whole, transport.position).to(dtype, copy=True)
        shards[id(tensor)] = as_dtensor(local, layout, tuple(tensor.shape), mesh)
    return copy_modules(model, lambda tensor: shards[id(tensor)])


def _whole_values(
    model: nn.Module, device: torch.device, seed: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each parameter and buffer with a whole copy of its values, a module's worth at a time."""
    scratch = copy_modules(model, lambda tensor: torch.empty_like(tensor, device="meta"))
    seen: set[int] = set()
    uninitialised = []
    for index, (path, module) in enumerate(model.named_modules()):
        own = {**module._parameters, **module._buffers}
        new = {name: t for name, t in own.items() if t is not None and id(t) not in seen}
        seen.update(map(id, new.values()))
        initial = {}
        if any(tensor.is_meta for tensor in new.values()):
            with _seeded(device, seed + index):
                initial = _initialise(scratch, path, device)
        for name, tensor in new.items():
            if not tensor.is_meta:
                whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
                yield tensor, whole.copy_(tensor.detach())
                continue
            if initial[name] is None:
                uninitialised.append(f"{path}.{name}".lstrip("."))
            value = initial.pop(name)
            yield tensor, torch.zeros_like(tensor, device=device) if value is None else value
    if uninitialised:
        warnings.warn(
            f"shardplan: no reset_parameters() sets {', '.join(uninitialised[:5])}"
            f"{' and more' if len(uninitialised) > 5 else ''}; they are zero until you load them",
            stacklevel=2,
        )


@contextlib.contextmanager
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
        torch.default_generator.manual_seed(seed % 2**63)
        if devices:
            torch.get_device_module(device).manual_seed(seed % 2**63)
        yield


@torch.no_grad()
def _initialise(
    scratch: nn.Module, path: str, device: torch.device
) -> dict[str, torch.Tensor | None]:
    """Runs the model's own initialisers with just one module's tensors real. Those of its
    ancestors run too, since they may set a child's weights. None: nothing set that tensor."""
    parts = path.split(".") if path else []
    lineage = [scratch.get_submodule(".".join(parts[:n])) for n in range(len(parts), -1, -1)]
    module = lineage[0]
    tables: list[dict[str, Any]] = [module._parameters, module._buffers]
    originals = [dict(table) for table in tables]
    blanks = {}
    for table in tables:
        for name, tensor in table.items():
            if tensor is not None:
                blank = torch.zeros_like(tensor, device=device)
                table[name] = nn.Parameter(blank, False) if table is tables[0] else blank
                blanks[name] = table[name], table[name]._version
    for depth, member in enumerate(lineage):
        for method in ("reset_parameters", "_reset_parameters"):
            if callable(reset := getattr(member, method, None)):
                reset()
        # Hugging Face's convention: the nearest model above has the initialiser.
        owner = next((m for m in lineage[depth:] if hasattr(m, "_init_weights")), None)
        if owner is not None:
            owner._init_weights(member)  # type: ignore[operator]
    values = {}
    for name, (blank, version) in blanks.items():
        value = getattr(module, name)
        untouched = value is blank and value._version == version and not value.any()
        values[name] = None if untouched else value.detach().to(device)
    for table, original in zip(tables, originals, strict=True):
        table.update(original)
    return values

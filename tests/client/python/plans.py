"""The kinds of plan that tests and benchmarks run, as options of `parallelize`."""

import functools

import families
import torch
from ranks import device_mesh

import shardplan

# Modules whose output features are split, and those whose input features are.
COLUMNS = (
    *("c_attn", "c_fc", "q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "fc1"),
    *("query", "key", "value", "intermediate.dense", "q", "k", "v", "wi"),
)
ROWS = ("c_proj", "o_proj", "down_proj", "output.dense", "fc2", "o", "wo")
PINNED = ("ddp", "fsdp", "tensor", "sequence")


def _split(rank, dim, axes):
    return "".join(f"S{axes}" if index == dim else "R" for index in range(rank))


def _tensor_parallel_dim(name, module, parameter):
    """Megatron's split, or None. GPT-2's Conv1D holds its weight transposed."""
    outputs = int(type(module).__name__ == "Conv1D")
    if parameter.dim() == 4:
        return 0
    if parameter.dim() == 2 and name.endswith(tuple(f".{end}" for end in COLUMNS)):
        return outputs
    if parameter.dim() == 2 and name.endswith(tuple(f".{end}" for end in ROWS)):
        return 1 - outputs
    return None


def pins(kind, model, batch, mesh):
    """Pins for every parameter and input. Tensor and sequence parallelism take the last axis."""
    axes = "".join(map(str, range(len(mesh))))
    layouts = {}
    for name, parameter in model.named_parameters():
        path = name.rpartition(".")[0]
        if kind in ("ddp", "fsdp"):
            layouts[name] = _split(parameter.dim(), 0 if kind == "fsdp" else None, axes)
        else:
            dim = _tensor_parallel_dim(path, model.get_submodule(path), parameter)
            layouts[name] = _split(parameter.dim(), dim, axes[-1])
    data_axes = axes if kind in ("ddp", "fsdp") else axes[:-1]
    for name, tensor in batch.items():
        layouts[name] = _split(tensor.dim(), 0 if data_axes else None, data_axes)
    return layouts


def sequence_pins(program, mesh):
    """The outputs of norms are split along the sequence, or along an image's rows."""
    pinned = {}
    for node in program.graph.nodes:
        stack = list((node.meta.get("nn_module_stack") or {}).values())
        value = node.meta.get("val")
        if stack and "Norm" in stack[-1][1] and getattr(value, "ndim", 0) >= 3:
            batch = "S0" if len(mesh) > 1 else "R"
            inner = f"S{len(mesh) - 1}R"
            pinned[stack[-1][0]] = node.name, batch + "R" * (value.ndim - 3) + inner
    return dict(pinned.values())


@functools.cache
def exported(family, **sizes):
    model, batch = families.build(family, **sizes)
    return torch.export.export(model, (), {name: t.clone() for name, t in batch.items()})


def options(kind, family, mesh, **sizes):
    """`kind` is "chosen", one of PINNED, or a random plan's seed."""
    if kind == "chosen":
        return {}
    if isinstance(kind, int):
        return {"random_seed": kind}
    layouts = pins(kind, *families.build(family, **sizes), mesh)
    if kind == "sequence":
        layouts |= sequence_pins(exported(family, **sizes), mesh)
    if kind == "fsdp":
        return {"pins": layouts, "baseline": kind, "gather_again": "always"}
    return {"pins": layouts} | ({"baseline": kind} if kind == "ddp" else {})


def sharded(family, kind, mesh, sizes=None, **more):
    """On a rank: the model under a plan, and its batch."""
    model, batch = families.build(family, **(sizes or {}))
    chosen = options(kind, family, mesh, **(sizes or {})) | more
    return shardplan.parallelize(model, (), device_mesh(mesh), batch, **chosen), batch

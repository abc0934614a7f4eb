"""Clips gradients by their norm over all ranks and stages."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn

from shardplan.errors import InputError
from shardplan.lending import local_of
from shardplan.parallel import ParallelModule, sharded_module
from shardplan.runtime.boundary import layout_of
from shardplan.transport.groups import local_device


@torch.no_grad()
def clip_grad_norm_(
    model: nn.Module, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> torch.Tensor:
    """As torch's, for all of a sharded model's parameters. All ranks call it together, and each
    gets the norm as a plain tensor."""
    sharded, order = sharded_module(model, "clip_grad_norm_"), float(norm_type)
    if not order > 0:
        raise InputError(f"norm_type must be positive, not {norm_type}")
    variants = sharded._caller.variants
    variants.held.flush()
    trained = [parameter for parameter in sharded.parameters() if parameter.grad is not None]
    total = _own_part(sharded, trained, order)
    reduction = "max" if math.isinf(order) else "sum"
    total = variants.transport.all_reduce(total, range(variants.transport.mesh.ndim), reduction)
    if variants.stage is not None:
        with variants.stage.failing_together():
            total = variants.stage.across.all_reduce(total, [0], reduction)
    norm = total[0] if math.isinf(order) else total[0] ** (1 / order)
    norm = norm.where(total[1] == 0, math.nan)
    state = variants.planner.subject.state.values()
    if all(held.tensor.dtype != torch.float64 for held in state if held.is_parameter):
        norm = norm.float()
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"the gradients' norm is {float(norm)}, so they cannot be clipped")
    scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for grads in _by_dtype(trained):
        torch._foreach_mul_(grads, scale)
    return norm


def _own_part(sharded: ParallelModule, trained: list[nn.Parameter], order: float) -> torch.Tensor:
    """This rank's term, and whether it is NaN, which a backend's maximum may drop. Of the ranks
    that have the same shard, in one stage or in several, the first counts it."""
    transport, stage = sharded._transport, sharded._caller.variants.stage
    beyond_first = {axis for axis, at in enumerate(transport.position.coordinates) if at}
    counted = [
        parameter
        for parameter in trained
        if (stage is None or stage.holders(parameter)[0] == stage.index)
        and beyond_first.issubset(layout_of(parameter, transport.mesh).split_axes)
    ]
    parts = [torch.zeros(1, dtype=torch.float64, device=local_device(transport.mesh))]
    for grads in _by_dtype(counted):
        wider = torch.float32 if grads[0].dtype.itemsize < 4 else None
        parts.append(torch.stack(torch._foreach_norm(grads, order, wider)).double())
    norms = torch.cat(parts)
    own = norms.max() if math.isinf(order) else (norms**order).sum()
    return torch.stack([own, own.isnan().double()])


def _by_dtype(parameters: list[Any]) -> list[list[torch.Tensor]]:
    groups: dict[torch.dtype, list[torch.Tensor]] = {}
    for parameter in parameters:
        if (grad := local_of(parameter.grad)).numel():
            groups.setdefault(grad.dtype, []).append(grad)
    return list(groups.values())

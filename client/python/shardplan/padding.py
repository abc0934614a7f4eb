"""Finds the models whose numbers would change if their rows were padded at the end."""

from __future__ import annotations

import torch
from torch import nn

from shardplan.capture import Capture
from shardplan.capture.tape import Node
from shardplan.capture.tracer import Trace
from shardplan.local_batches import PAD_VALUES, LocalCall
from shardplan.tape_axes import (
    LABELLED,
    RECURRENT,
    RESHAPES,
    SOFTMAXES,
    WINDOWS,
    Axis,
    Unjoinable,
    calls,
    named_arguments,
    picks_by_place,
    working_dims,
    works_on_last_dim,
)

_aten = torch.ops.aten
_ATTENTION = _aten.scaled_dot_product_attention
_MEANS = {_aten.mean, _aten.var, _aten.std, _aten.var_mean, _aten.std_mean, _aten.median}
_OVER_ALL = {_aten.batch_norm, _aten.group_norm, _aten.instance_norm, _aten.adaptive_avg_pool1d}
_OVER_ALL |= {_aten.mse_loss, _aten.l1_loss, _aten.binary_cross_entropy_with_logits}
_OVER_ALL |= {_aten.fft_fft, _aten.fft_rfft, _aten.fft_fftn, *RECURRENT}
_POOLS = {_aten.sum, _aten.amax, _aten.amin, _aten.max, _aten.min, _aten.logsumexp}


def check_padding(made: Capture, call: LocalCall) -> None:
    """For padding that the user has not asked for. It trusts a mask, and causal attention."""
    assert made.trace is not None
    length, found = _padded_axis(made.trace, call), list(calls(made.trace))
    has_mask = any(name.endswith("attention_mask") for name in call.names())
    marks = {getattr(module, "is_causal", None) for module in made.subject.model.modules()}
    is_causal = False not in marks and (
        True in marks
        or any(named_arguments(n)["is_causal"] for n, op, _ in found if op is _ATTENTION)
    )
    for node in made.trace.tape.nodes if not has_mask and not is_causal else ():
        if _may_mix_places(node, length):
            raise Unjoinable(f"{node.name} may see the padding of shorter rows, without a mask")
    for part in made.parts if not is_causal else ():
        if any(isinstance(member, nn.Conv1d | nn.RNNBase) for member in part.members):
            raise Unjoinable(f"{part.label} may see the padding of shorter rows")
    for node, op, first in found:
        if not first.storage.from_arguments or not length.dims_in(first):
            continue
        if _counts_from_the_end(node, length):
            raise Unjoinable(f"{node.name} counts from the end of rows that would be padded")
        has_dim = op in _MEANS or op in _POOLS
        along = has_dim and any(length.is_within(first, dim) for dim in working_dims(node))
        pools = op in _POOLS and along and first.storage.requires_grad
        if (
            op in _OVER_ALL
            or (op in _MEANS and along)
            or (op in LABELLED and named_arguments(node)["ignore_index"] != PAD_VALUES["labels"])
            or (op in WINDOWS and not is_causal)
            or (pools and not has_mask)
        ):
            raise Unjoinable(f"{node.name} would see the padding of shorter rows")


def adds_its_mask(made: Capture, call: LocalCall) -> bool:
    """Under such attention, a place that may see no other sees all of them, the padding too. Rows
    that are padded on the left have such places."""
    assert made.trace is not None
    length = _padded_axis(made.trace, call)
    for node, op, first in calls(made.trace):
        mask = named_arguments(node)["attn_mask"] if op is _ATTENTION else None
        if mask is not None and mask.type.dtype.is_floating_point:
            return True
        if op in SOFTMAXES and any(length.is_within(first, dim) for dim in working_dims(node)):
            return True
    return any(hasattr(member, "is_causal") for part in made.parts for member in part.members)


def _padded_axis(trace: Trace, call: LocalCall) -> Axis:
    sizes = {
        size
        for shapes in call.own_shapes
        for own, joined in zip(shapes, call.shapes, strict=True)
        for short, size in zip((own or ())[1:], (joined or ())[1:], strict=True)
        if short != size
    }
    return Axis(trace, lambda dim: dim > 0, sizes)


def _may_mix_places(node: Node, length: Axis) -> bool:
    operands = [v for v in node.operands() if v.storage.from_arguments and length.dims_in(v)]
    if not any(value.type.dtype.is_floating_point for value in operands):
        return False
    if not isinstance(node.op, torch._ops.OpOverload):
        return True
    op, first = node.op.overloadpacket, operands[0]
    if op in RESHAPES or op in LABELLED or node.op.is_view or torch.Tag.pointwise in node.op.tags:
        return False
    if op in SOFTMAXES or op in _MEANS or op in _POOLS:
        return any(length.is_within(first, dim) for dim in working_dims(node))
    return len(operands) > 1 or not works_on_last_dim(node) or length.is_within(first, -1)


def _counts_from_the_end(node: Node, length: Axis) -> bool:
    if not picks_by_place(node, length.is_within):
        return False
    named = named_arguments(node)
    start = named.get("start", named.get("index"))
    is_relative = start is not None and (not isinstance(start, int) or start < 0)
    return is_relative or node.op.overloadpacket in (_aten.flip, _aten.chunk)

"""Attention with sinks as models write it, and near misses."""

import torch
from torch.nn import functional


def with_sinks(q, k, v, sinks, seen, twist=None):
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = q @ k.transpose(2, 3)
    if twist != "no scale":
        scores = {"division": lambda: scores / 3, "negative scale": lambda: scores * -0.4}.get(
            twist, lambda: scores * 0.4
        )()
    if twist == "soft cap":
        scores = scores.tanh()
    if seen is not None:
        hidden = -torch.inf if twist == "infinite mask" else torch.finfo(q.dtype).min
        mask = torch.where(seen, q.new_zeros(()), -3.0 if twist == "soft mask" else hidden)
        scores = scores + (seen if twist == "boolean bias" else mask)
    column = sinks.reshape(1, -1, 1, 1).expand(len(q), -1, q.shape[2], -1)
    if twist == "sinks by query":
        column = column * q[..., :1]
    logits = torch.cat([scores.detach() if twist == "detached" else scores, column], -1)
    if twist == "largest of a column":
        logits = logits - logits.max(-2, keepdim=True).values
    elif twist != "no shift":
        logits = logits - logits.max(-1, keepdim=True).values
    weights = logits.softmax(-2 if twist == "softmax of a column" else -1)
    weights = weights[..., 1:] if twist == "first key dropped" else weights[..., :-1]
    weights = weights.half() if twist == "rounded" else functional.dropout(weights, 0.0)
    y = weights.to(v.dtype) @ v
    return y + weights[..., :1] if twist == "weights read again" else y


FUSED = [None, "no scale", "division", "infinite mask", "no shift", "weights read again"]
AS_WRITTEN = [
    *("negative scale", "soft cap", "soft mask", "boolean bias", "sinks by query", "detached"),
    *("largest of a column", "softmax of a column", "first key dropped", "rounded"),
]

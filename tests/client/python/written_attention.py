"""Attention with sinks or a cap as models write it, and near misses."""

import torch
from torch.nn import functional

SCORES = {
    "no scale": lambda s: s,
    "division": lambda s: s / 3,
    "negative scale": lambda s: s * -0.4,
    "cap": lambda s: (s * 0.4 / 1.5).tanh() * 1.5,
    "bare tanh": lambda s: s.tanh(),
    "negative cap": lambda s: s.tanh() * -2,
    "two caps": lambda s: (s.tanh() * 3).tanh(),
    "shifted cap": lambda s: (s + 1).tanh(),
    "cap by key": lambda s: s.tanh() * s[..., :1, :],
}


def masked_scores(q, k, seen, twist):
    scores = SCORES.get(twist, lambda s: s * 0.4)(q @ k.transpose(2, 3))
    if seen is None:
        return scores
    hidden = -torch.inf if twist == "infinite mask" else torch.finfo(q.dtype).min
    mask = torch.where(seen, q.new_zeros(()), -3.0 if twist == "soft mask" else hidden)
    return scores + (seen if twist == "boolean bias" else mask)


def weights_beside(sinks, q, scores, twist):
    column = sinks.reshape(1, -1, 1, 1).expand(len(q), -1, q.shape[2], -1)
    if twist == "sinks by query":
        column = column * q[..., :1]
    logits = torch.cat([scores.detach() if twist == "detached" else scores, column], -1)
    if twist == "largest of a column":
        logits = logits - logits.max(-2, keepdim=True).values
    elif twist != "no shift":
        logits = logits - logits.max(-1, keepdim=True).values
    weights = logits.softmax(-2 if twist == "softmax of a column" else -1)
    return weights[..., 1:] if twist == "first key dropped" else weights[..., :-1]


def written_out(q, k, v, sinks, seen, twist=None):
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = masked_scores(q, k, seen, twist)
    weights = scores.softmax(-1) if sinks is None else weights_beside(sinks, q, scores, twist)
    weights = weights.half() if twist == "rounded" else functional.dropout(weights, 0.0)
    y = weights.to(v.dtype) @ v
    return y + weights[..., :1] if twist == "weights read again" else y


FUSED = [None, "cap", "weights read again", "no scale", "division", "infinite mask", "no shift"]
FUSED += ["bare tanh"]
AS_WRITTEN = [
    *("negative scale", "soft mask", "boolean bias", "sinks by query", "detached"),
    *("largest of a column", "softmax of a column", "first key dropped", "rounded"),
    *("negative cap", "two caps", "shifted cap", "cap by key"),
]

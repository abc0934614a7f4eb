"""One architecture of the zoo under a random plan, against its unsharded self."""

import contextlib
import random
import warnings
from unittest import mock

import numpy as np
import torch
import zoo
from oracle import worst_error
from torch.nn import functional

import shardplan
from shardplan import trees

TOLERANCE = 2e-3


def _pattern(shape):
    """Numbers in (0, 1) that depend on the position alone."""
    count = torch.Size(shape).numel()
    return ((torch.arange(count) * 37 + 11) % 101 + 0.5).view(shape) / 101


@contextlib.contextmanager
def without_random_tensors():
    """A shard draws other numbers than the whole, so dropout gets a rate of 0 and other random
    tensors a fixed pattern. Coins for layer drop, and numpy's masks, stay random."""
    dropout, attention, rand = (
        functional.dropout,
        functional.scaled_dot_product_attention,
        torch.rand,
    )

    def attend(query, key, value, attn_mask=None, dropout_p=0.0, *args, **kwargs):
        return attention(query, key, value, attn_mask, 0.0, *args, **kwargs)

    def uniform(*size, dtype=None, **_):
        shape = size[0] if isinstance(size[0], tuple | list) else size
        return _pattern(shape).to(dtype) if shape else rand(())

    patches = {
        (functional, "dropout"): lambda x, *_, **__: dropout(x, 0.0),
        (functional, "scaled_dot_product_attention"): attend,
        (torch, "rand"): uniform,
        (torch, "randn"): lambda *size, **options: uniform(*size, **options) * 2 - 1,
        (torch, "rand_like"): lambda x: _pattern(x.shape).to(x.dtype),
        (torch.Tensor, "uniform_"): lambda x, a=0, b=1: x.copy_(a + (b - a) * _pattern(x.shape)),
        (torch.Tensor, "bernoulli_"): lambda x, p: x.copy_(_pattern(x.shape) < p),
        (torch.Tensor, "exponential_"): lambda x: x.copy_(-_pattern(x.shape).log()),
    }
    with contextlib.ExitStack() as stack:
        for (owner, name), patch in patches.items():
            stack.enter_context(mock.patch.object(owner, name, patch))
        yield


def disturbed(name):
    """A weight that starts at 0 would hide the gradients of all before it."""
    model = zoo.build(name)
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.02)
    return model


def step(model, batch):
    """The results, after a backward pass from the loss, or else from all of them."""
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(2)
    output = model(**batch)
    results = [
        t.full_tensor() if hasattr(t, "full_tensor") else t for t in trees.tensors_in(output)
    ]
    if getattr(output, "loss", None) is not None:
        output.loss.backward()
    else:
        trained = [t for t in results if t.requires_grad]
        sum((t * torch.arange(t.numel()).view(t.shape).sin()).sum() for t in trained).backward()
    return results


def sweep_one(name, mesh, seed):
    """On a rank. A row of the table: its verdict is "same", "refused", "wrong" or "crashed"."""
    warnings.simplefilter("ignore")
    plain, example, batch = disturbed(name), zoo.batch(name, 0), zoo.batch(name, 1)
    model = disturbed(name)
    row = {"name": name, "kind": zoo.NAMES[name], "share": None, "why": "", "error": None}
    with without_random_tensors():
        try:
            sharded = shardplan.parallelize(model, (), mesh, example, random_seed=seed)
            actual = step(sharded, batch)
        except shardplan.ShardplanError as error:
            return row | {"verdict": "refused", "why": str(error)}
        expected = step(plain, batch)
    row["error"], where = worst_error(sharded, plain, actual, expected)
    summary = sharded.plan.to_dict()
    parts = summary["opaque"]
    is_whole = any(part["node"].startswith("model") for part in parts)
    row["share"] = 1.0 if is_whole else sum(p["flops"] for p in parts) / max(summary["flops"], 1)
    row["why"] = "; ".join(dict.fromkeys(part["reason"] for part in parts))
    if row["error"] <= TOLERANCE:
        return row | {"verdict": "same"}
    return row | {"verdict": "wrong", "why": f"{where}; {row['why']}"}

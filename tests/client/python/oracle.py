"""Compares a sharded model with the unsharded one."""

import math

import torch
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from shardplan import trees


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _largest(tensor):
    return float(tensor.nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0.0


def _error(actual, expected, least):
    if actual is None or expected is None:
        return 0.0 if actual is expected else math.inf
    actual, expected = whole(actual).detach().to_dense(), expected.detach().to_dense()
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf
    actual, expected = actual.double(), expected.double()
    differs = (actual != expected) & ~(actual.isnan() & expected.isnan())
    difference = (actual - expected)[differs].abs().nan_to_num(math.inf, math.inf)
    return float(difference.max()) / (max(_largest(expected), least) or 1) if differs.any() else 0.0


def worst_error(sharded, plain, actual=(), expected=()):
    """Over results, gradients and buffers, as a share of a tensor's largest element; and where. A
    gradient that is 0 but for rounding is measured against the others."""
    grads = {name: p.grad for name, p in plain.named_parameters()}
    least = 1e-2 * max((_largest(g.to_dense()) for g in grads.values() if g is not None), default=0)
    ours, buffers = dict(sharded.named_parameters()), dict(sharded.named_buffers())
    errors = {f"gradient {name}": _error(ours[name].grad, g, least) for name, g in grads.items()}
    errors |= {f"buffer {name}": _error(buffers[name], b, 0) for name, b in plain.named_buffers()}
    for index, (result, right) in enumerate(zip(actual, expected, strict=True)):
        errors[f"result {index}"] = _error(result, right, 0)
    return max(((error, name) for name, error in errors.items()), default=(0.0, ""))


def assert_same(sharded, plain, actual=(), expected=(), tolerance=1e-9):
    error, where = worst_error(sharded, plain, actual, expected)
    assert error <= tolerance, f"{where} is off by {error:.1e}"


class WithoutFloat32(TorchFunctionMode):
    """transformers casts to float32 in norms, routers and the loss, which would hide an error."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        def widen(value):
            return torch.float64 if value is torch.float32 else value

        func = torch.Tensor.double if func is torch.Tensor.float else func
        return func(*map(widen, args), **{k: widen(v) for k, v in (kwargs or {}).items()})


def twins(make):
    """Two models with the same weights, in float64."""
    models = []
    for _ in range(2):
        torch.manual_seed(1)
        models.append(make().double())
    return models


def rows(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def step(model, *args, **kwargs):
    """The results, after a backward pass from all of them."""
    results = [whole(tensor) for tensor in trees.tensors_in(model(*args, **kwargs))]
    terms = [
        (t * torch.arange(1, t.numel() + 1).view(t.shape).sin()).sum()
        for t in results
        if t.requires_grad
    ]
    if terms:
        sum(terms).backward()
    return results


def assert_same_step(sharded, plain, *args, tolerance=1e-9, **kwargs):
    sharded.zero_grad(), plain.zero_grad()
    actual, expected = step(sharded, *args, **kwargs), step(plain, *args, **kwargs)
    assert_same(sharded, plain, actual, expected, tolerance)


def opaque_modules(sharded):
    """Paths: "" for the whole model, and "function" for a function or a hook."""
    kinds = {"model": "", "function": "function"}
    parts = sharded.plan.to_dict()["opaque"]
    return sorted({kinds.get(part["node"].split("_")[0], part["module"]) for part in parts})

"""Ops that the runtime runs as one keep the unsharded numbers, and look-alikes are left alone."""

import collections

import pytest
import torch
from ranks import on_pair
from torch import nn
from torch.overrides import TorchFunctionMode

import shardplan
from shardplan.checking import compare_training


def inverse_rms(x, power=2, dim=-1):
    return torch.rsqrt(x.pow(power).mean(dim, keepdim=True) + 1e-2)


def used_again(x):
    scale = inverse_rms(x)
    return x * scale + scale


# The function, and how many norms and splits it runs as.
CASES = {
    "norm": (lambda x: x * inverse_rms(x), 1, 0),
    "norm, the other way round": (lambda x: inverse_rms(x) * x, 1, 0),
    "fourth power": (lambda x: x * inverse_rms(x, power=4), 0, 0),
    "another dimension": (lambda x: x * inverse_rms(x, dim=1), 0, 0),
    "another tensor": (lambda x: x.sin() * inverse_rms(x), 0, 0),
    "scale used again": (used_again, 0, 0),
    "halves": (lambda x: torch.cat([x[..., 3:], x[..., :3]], -1).cumsum(-1), 0, 1),
    "a gap": (lambda x: x[..., :2] * x[..., 4:], 0, 0),
    "overlap": (lambda x: x[..., :3] * x[..., 2:5], 0, 0),
    "every other": (lambda x: x[..., ::2] * x[..., 1::2], 0, 0),
    "two dimensions": (lambda x: torch.dist(x[:, :2].flatten(), x[..., 3:].flatten()), 0, 0),
}


class Applied(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(6, 6), function

    def forward(self, x):
        return self.function(self.linear(x))


class Names(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.counts[func.__name__] += 1
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("case", CASES)
@on_pair
def test_only_the_right_ops_are_fused(mesh, case):
    (function, norms, splits), x = CASES[case], torch.randn(3, 4, 6).double()
    model = shardplan.parallelize(Applied(function).double(), (x,), mesh, baseline="ddp")
    with Names() as names:
        model(x)
    assert (names.counts["rms_norm"], names.counts["split_with_sizes"]) == (norms, splits)
    assert compare_training(model, (x,), {}, steps=1) <= 1e-9

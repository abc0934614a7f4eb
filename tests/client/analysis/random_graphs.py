"""Seeded random modules over the ops that tracing must follow."""

import random

import torch
import torch.nn.functional as F
from torch import nn

_MOST_ELEMENTS = 6000


def _dim(rng, x):
    return rng.randrange(x.dim())


def _factors(rng, size):
    divisors = [d for d in range(1, size + 1) if size % d == 0]
    first = rng.choice(divisors)
    return first, size // first


def _weight(rng, *shape):
    generator = torch.Generator().manual_seed(rng.randrange(1 << 30))
    return torch.randn(shape, generator=generator, dtype=torch.float64)


# Each takes the generator and an operand, and returns a function with the weights that it needs.
def _pointwise(rng, x):
    return (rng.choice([torch.tanh, F.gelu, torch.sin, torch.clone, torch.Tensor.contiguous]),)


def _transpose(rng, x):
    a, b = _dim(rng, x), _dim(rng, x)
    return (lambda x: x.transpose(a, b),)


def _permute(rng, x):
    order = rng.sample(range(x.dim()), x.dim())
    return (lambda x: x.permute(order),)


def _reshape(rng, x):
    shape, dim = list(x.shape), _dim(rng, x)
    count = rng.choice([1, 2])
    joined = int(torch.Size(shape[dim : dim + count]).numel())
    shape[dim : dim + count] = rng.choice([_factors(rng, joined), [joined], [-1]])
    return (lambda x: x.reshape(shape),)


def _unflatten(rng, x):
    dim = _dim(rng, x)
    sizes = _factors(rng, x.shape[dim])
    return (lambda x: x.unflatten(dim, sizes),)


def _squeeze(rng, x):
    dim = _dim(rng, x)
    return (rng.choice([torch.squeeze, lambda x: x.squeeze(dim), lambda x: x.unsqueeze(dim)]),)


def _expand(rng, x):
    dim = _dim(rng, x)
    shape = [rng.choice([-1, size]) for size in x.shape]
    return (lambda x: x.unsqueeze(dim).expand(*shape[:dim], 3, *shape[dim:]),)


def _slice(rng, x):
    dim = _dim(rng, x)
    start = rng.randrange(x.shape[dim])
    index = rng.choice([slice(start, None), slice(None, None, 2), slice(0, x.shape[dim]), start])
    return (lambda x: x[(slice(None),) * dim + (index,)],)


def _index(rng, x):
    dim = _dim(rng, x)
    chosen = torch.tensor([rng.randrange(x.shape[dim]) for _ in range(5)])
    functions = [lambda x, i: x.index_select(dim, i), lambda x, i: x[(slice(None),) * dim + (i,)]]
    return rng.choice(functions), chosen


def _cat(rng, x):
    dim, join = _dim(rng, x), rng.choice([torch.cat, torch.stack])
    return (lambda x: join([x, x.cos()], dim),)


def _split(rng, x):
    dim = _dim(rng, x)
    size = _factors(rng, x.shape[dim])[0]
    if x.shape[dim] > 4 * size:
        return (lambda x: x.chunk(2, dim)[0],)
    return (lambda x: torch.stack(x.split(size, dim)).sum(0),)


def _repeat(rng, x):
    dim = _dim(rng, x)
    times = [2 if d == dim else 1 for d in range(x.dim())]
    return (rng.choice([lambda x: x.repeat(times), lambda x: x.repeat_interleave(2, dim)]),)


def _linear(rng, x):
    width = rng.choice([4, 6, 7])
    return F.linear, _weight(rng, width, x.shape[-1]), _weight(rng, width)


def _self_product(rng, x):
    functions = [
        lambda x: x @ x.transpose(-1, -2),
        lambda x: torch.einsum("...ij,...ik->...kj", x, x.tanh()),
        lambda x: torch.einsum("i...,j...->ij", x, x),
    ]
    return (rng.choice(functions),)


def _attention(rng, x):
    causal = rng.random() < 0.5
    return (lambda x: F.scaled_dot_product_attention(x, x.sin(), x.cos(), is_causal=causal),)


def _along(rng, x):
    dim, function = _dim(rng, x), rng.choice([torch.softmax, torch.log_softmax, torch.cumsum])
    return (lambda x: function(x, dim),)


def _norm(rng, x):
    shape = x.shape[-rng.choice([1, 2]) :]
    return lambda x, w: F.layer_norm(x, shape, w), _weight(rng, *shape)


def _reduce(rng, x):
    dim, keep = _dim(rng, x), rng.random() < 0.5
    function = rng.choice([torch.sum, torch.mean, torch.amax, torch.amin, torch.logsumexp])
    return (lambda x: function(x, dim, keep),)


def _broadcast(rng, x):
    shape = [rng.choice([1, size]) for size in x.shape][_dim(rng, x) :]
    return rng.choice([torch.add, torch.mul, torch.maximum]), _weight(rng, *shape)


def _triangle(rng, x):
    diagonal, function = rng.randrange(-2, 3), rng.choice([torch.tril, torch.triu])
    return (lambda x: function(x, diagonal),)


def _positions(rng, x):
    return (lambda x: x + torch.arange(x.shape[-1]) * torch.ones(x.shape, dtype=x.dtype),)


def _convolution(rng, x):
    groups = rng.choice([1, x.shape[-2]])
    weight = _weight(rng, 2 * groups, x.shape[-2] // groups, 3)
    return lambda x, w, b: F.conv1d(x, w, b, 1, 1, 1, groups), weight, _weight(rng, 2 * groups)


def _write(rng, x):
    def write(x):
        copy = x.clone()
        copy[0].mul_(2)
        return copy

    return (write,)


def _loss(rng, x):
    target = torch.tensor([rng.choice([-100, 0, x.shape[-1] - 1]) for _ in range(x.shape[-2])])
    target[0] = 0
    weight = _weight(rng, x.shape[-1]).abs()
    return lambda x, t, w: F.cross_entropy(x, t, w) * x, target, weight


_MAKERS = [
    *(_pointwise, _transpose, _permute, _reshape, _reshape, _unflatten, _squeeze, _expand, _slice),
    *(_index, _cat, _split, _repeat, _linear, _linear, _self_product, _attention, _along, _norm),
    *(_reduce, _broadcast, _triangle, _positions, _convolution, _write, _loss),
]


class RandomModule(nn.Module):
    """`example` is its argument."""

    def __init__(self, seed, length=10):
        super().__init__()
        rng = random.Random(seed)
        self.example = _weight(
            rng, *(rng.choice([2, 3, 4, 6, 7]) for _ in range(rng.randint(2, 4)))
        )
        self.steps = []
        values = [self.example]
        while len(self.steps) < length:
            self._try_step(rng, values)

    def _try_step(self, rng, values):
        last = len(values) - 1
        twins = [i for i, value in enumerate(values[:-1]) if value.shape == values[last].shape]
        if twins and rng.random() < 0.3:
            function, operands, weights = torch.sub, [last, rng.choice(twins)], []
        else:
            operands = [last if rng.random() < 0.85 else rng.randrange(len(values))]
            function, *weights = rng.choice(_MAKERS)(rng, values[operands[0]])
        try:
            value = function(*(values[i] for i in operands), *weights)
        except (RuntimeError, ValueError):
            return
        if not 2 <= value.dim() <= 5 or not 4 <= value.numel() <= _MOST_ELEMENTS:
            return
        names = [f"weight_{len(self.steps)}_{i}" for i in range(len(weights))]
        for name, weight in zip(names, weights, strict=True):
            self.register_buffer(name, weight)
        self.steps.append((function, operands, names))
        values.append(value)

    def forward(self, x):
        values = [x]
        for function, operands, names in self.steps:
            weights = [getattr(self, name) for name in names]
            values.append(function(*(values[i] for i in operands), *weights))
        return values[-1].sum(0)

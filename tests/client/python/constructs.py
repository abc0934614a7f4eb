"""Layers of width 8 that torch.export cannot trace, or would change."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


class Layer(nn.Module):
    # What runs eagerly: nothing (None), a function, or this module.
    eager = None

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)


class Plain(Layer):
    def forward(self, x):
        return self.b(self.a(x).tanh())


class _RoundThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, steps):
        return (x * steps).round() / steps

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.05, 0.05), None


round_through = _RoundThrough.apply


class StraightThrough(Layer):
    eager = "function"

    def forward(self, x):
        return self.b(round_through(self.a(x), 64))


class QuantisedWeight(Layer):
    """Its backward clips, so it must see the gradient of the whole batch."""

    eager = "function"

    def forward(self, x):
        return functional.linear(self.b(x), round_through(self.a.weight, 64))


class _CentreGradient(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return grad - grad.mean(0)


class MixesRowsInBackward(Layer):
    eager = "function"

    def forward(self, x):
        return self.b(_CentreGradient.apply(self.a(x)))


class ClipsByHook(Layer):
    eager = "function"

    def forward(self, x):
        h = self.a(x)
        if h.requires_grad:
            h.register_hook(lambda grad: grad / grad.norm().clamp(min=2.0))
        return self.b(h)


class HooksAfterUse(Layer):
    eager = "module"

    def forward(self, x):
        h = self.a(x)
        y = self.b(h)
        if h.requires_grad:
            h.register_hook(lambda grad: grad * 0.5)
        return y + h


class BackwardHook(Plain):
    eager = "module"

    def __init__(self):
        super().__init__()
        self.register_full_backward_pre_hook(lambda _, grads: (grads[0] * 3,))


class PureForwardHook(Plain):
    def __init__(self):
        super().__init__()
        self.a.register_forward_hook(lambda module, _, output: output * module.bias)


class Reentrant(Layer):
    def forward(self, x):
        return checkpoint(lambda h: self.b(h).tanh(), self.a(x), use_reentrant=True)


class Checkpointed(Layer):
    def forward(self, x):
        return checkpoint(lambda h: self.b(self.a(h).sin()), x, use_reentrant=False)


class BranchOnBatch(Layer):
    eager = "module"

    def forward(self, x):
        return self.a(x) if x.sum() > 0 else self.b(x)


class Experts(Layer):
    """One that gets no row is skipped."""

    eager = "module"

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        weight, choice = self.a(x)[:, :4].softmax(1).max(1)
        y = self.b(x)
        for number in choice.unique().tolist():
            mine = (choice == number).nonzero()[:, 0]
            y = y.index_add(0, mine, self.experts[number](x[mine]) * weight[mine, None])
        return y


class SelectsRows(Layer):
    def forward(self, x):
        kept = self.a(x)[x[:, 0] > 0]
        return self.b(x) + kept.tanh().sum(0) / (kept.shape[0] + 1)


class WritesSelectedRows(Layer):
    def forward(self, x):
        y, chosen = self.b(x), x[:, 1] > 0
        y[chosen] = self.a(x[chosen])
        return y


class FillsSlices(Layer):
    def forward(self, x):
        y = x.new_zeros(x.shape)
        y[:, :4] = self.a(x)[:, 2:6]
        y[:, 4:].copy_(self.b.bias[:4])
        return y.unsqueeze_(1).squeeze_(1)


class Counts(Layer):
    eager = "module"
    calls = 0

    def forward(self, x):
        self.calls += 1
        return self.a(x) * min(1, self.calls / 4)


class RunningMean(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, x):
        h = self.a(x)
        self.mean = 0.5 * self.mean + 0.5 * h.detach().mean(0)
        return h - self.mean


class InitialisesFromData(Layer):
    eager = "module"

    def __init__(self):
        super().__init__()
        self.register_buffer("ready", torch.tensor(False))

    def forward(self, x):
        if not self.ready:
            self.a.bias.data.copy_(-x.mean(0))
            self.ready.fill_(True)
        return self.a(x)


class ThroughNumpy(Layer):
    eager = "module"

    def forward(self, x):
        return self.a(x) * float(np.median(x.detach().numpy()))


class HostRandom(Layer):
    eager = "module"

    def forward(self, x):
        return self.a(x) * random.random() + self.b(x) * np.random.rand()


class LayerDrop(Layer):
    eager = "module"

    def forward(self, x):
        return self.b(x) if torch.rand(()) < 0.5 else self.a(x)


class TakesGradient(Layer):
    eager = "module"

    def forward(self, x):
        with torch.enable_grad():
            h = self.a(x).requires_grad_()
            return torch.autograd.grad(self.b(h).sin().sum(), h, create_graph=True)[0]


class Recurrent(Layer):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTM(4, 4, batch_first=True)

    def forward(self, x):
        return self.cell(self.a(x).unflatten(1, (2, 4)))[0].flatten(1)


class SpectralNorm(Plain):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.spectral_norm(self.a)


class WeightNormByHook(Plain):
    eager = "a"

    def __init__(self):
        super().__init__()
        nn.utils.weight_norm(self.a)


class Strided(Layer):
    eager = "module"

    def forward(self, x):
        h = self.a(x)
        return h.as_strided(h.shape, (h.stride(0), 0)) * self.b(x)


class SwallowsErrors(Layer):
    eager = "module"

    def forward(self, x):
        h = self.a(x)
        try:
            return h / h.abs().max().item()
        except BaseException:
            return h


class ClampsUnlessCompiled(Layer):
    eager = "module"

    def forward(self, x):
        h = self.a(x)
        return h.clamp(-1, 1) if not torch.compiler.is_compiling() and h.max() > 0 else h


class ClampsItsWeightLater(Layer):
    eager, calls = "module", 0

    def forward(self, x):
        self.calls += 1
        if self.calls == 2:
            self.a.weight.data.clamp_(-0.1, 0.1)
        return self.a(x)


class SeedsItsOwnGenerator(Layer):
    eager = "module"

    def forward(self, x):
        return self.a(x) + torch.randn(x.shape, generator=torch.Generator().manual_seed(5))


class _SumsGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, total):
        ctx.total = total
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.total.add_(grad.sum(0))
        return grad, None


class WritesInBackward(Layer):
    eager = "module"

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        return _SumsGradients.apply(self.a(x), self.total)


class Profiled(Layer):
    def forward(self, x):
        with torch.profiler.record_function("layer"):
            return self.a(x)


class HasCompiledChild(Layer):
    def __init__(self):
        super().__init__()
        self.a = torch.compile(self.a, backend="eager")

    def forward(self, x):
        return self.a(x)


LAYERS = {
    name: kind
    for name, kind in list(globals().items())
    if isinstance(kind, type) and issubclass(kind, Layer) and kind is not Layer
}


class Stack(nn.Module):
    def __init__(self, names):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 3)
        self.layers = nn.ModuleList(LAYERS[name]() for name in names)

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = x + layer(x)
        return self.last(x)


def seed_all(seed):
    for set_seed in (torch.manual_seed, random.seed, np.random.seed):
        set_seed(seed)

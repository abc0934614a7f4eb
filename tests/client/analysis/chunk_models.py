"""Models whose activations are worth chunking, and how to measure those."""

import gc

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile


def measured_peak(model, *args):
    """The most that PyTorch's allocator holds during one call, above what it held before."""
    gc.collect()
    with torch.no_grad(), profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        model(*args)
    events = [e for e in record.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Attention(nn.Module):
    """Self-attention along the last dimension but one, with the scores in memory."""

    def __init__(self, width, heads, gated=False):
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.gate = nn.Linear(width, width) if gated else None

    def forward(self, x, bias=None):
        h = self.norm(x)
        q, k, v = (
            project(h).unflatten(-1, (self.heads, -1)).transpose(-2, -3)
            for project in (self.query, self.key, self.value)
        )
        scores = q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5
        if bias is not None:
            scores = scores + bias
        mixed = (scores.softmax(-1) @ v).transpose(-2, -3).flatten(-2)
        return x + self.out(mixed if self.gate is None else mixed * self.gate(h).sigmoid())


class Transition(nn.Sequential):
    def __init__(self, width):
        super().__init__(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        return x + super().forward(x)


class Evoformer(nn.Module):
    """One block over an alignment [sequences, residues, width] and pairs of residues."""

    def __init__(self, width, heads):
        super().__init__()
        self.rows, self.columns, self.starts, self.ends = (
            Attention(width, heads, gated=True) for _ in range(4)
        )
        self.biases = nn.ModuleList(nn.Linear(width, heads) for _ in range(3))
        self.alignment_transition, self.pair_transition = Transition(width), Transition(width)
        self.outer_in, self.outer_out = nn.Linear(width, 32), nn.Linear(16 * 16, width)
        self.edges, self.triangle_out = nn.Linear(width, 2 * width), nn.Linear(width, width)

    def forward(self, alignment, pair):
        alignment = self.rows(alignment, self.biases[0](pair).permute(2, 0, 1))
        alignment = self.columns(alignment.transpose(0, 1)).transpose(0, 1)
        alignment = self.alignment_transition(alignment)
        left, right = self.outer_in(alignment).chunk(2, -1)
        outer = torch.einsum("sic,sjd->ijcd", left, right).flatten(-2) / alignment.shape[0]
        pair = pair + self.outer_out(outer)
        left, right = self.edges(pair).chunk(2, -1)
        pair = pair + self.triangle_out(torch.einsum("ikc,jkc->ijc", left, right) / len(pair))
        pair = self.starts(pair, self.biases[1](pair).permute(2, 0, 1))
        pair = pair.transpose(0, 1)
        pair = self.ends(pair, self.biases[2](pair).permute(2, 0, 1)).transpose(0, 1)
        return alignment, self.pair_transition(pair)


class LastHiddenState(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x).last_hidden_state


def attention(length, width, heads):
    return Attention(width, heads).eval(), (torch.randn(1, length, width),)


def evoformer(sequences, residues, width, heads):
    args = torch.randn(sequences, residues, width), torch.randn(residues, residues, width)
    return Evoformer(width, heads).eval(), args


def vit(batch, pixels, width, heads, layers):
    import transformers

    config = transformers.ViTConfig(
        image_size=pixels,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=heads,
        num_hidden_layers=layers,
        attn_implementation="eager",
    )
    model = LastHiddenState(transformers.ViTModel(config, add_pooling_layer=False))
    return model.eval(), (torch.randn(batch, 3, pixels, pixels),)


def gpt2(batch, length, width, heads, layers):
    import transformers

    config = transformers.GPT2Config(
        n_positions=length,
        n_embd=width,
        n_head=heads,
        n_layer=layers,
        use_cache=False,
        attn_implementation="eager",
    )
    model = LastHiddenState(transformers.GPT2Model(config))
    return model.eval(), (torch.randint(config.vocab_size, (batch, length)),)

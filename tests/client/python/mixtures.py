"""Small mixtures in float64 throughout, around transformers' own experts."""

import copy

import torch
import transformers
from torch import nn
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

COLUMNS = 12


class NormedExperts(MixtralExperts):
    """Its gate mixes the columns and has a parameter, so its width cannot be split."""

    def __init__(self, config):
        super().__init__(config)
        self.scale = nn.Parameter(torch.empty(config.intermediate_size))

    def _apply_gate(self, both):
        gate, up = both.chunk(2, dim=-1)
        mixed = nn.functional.gelu(gate, approximate="tanh") * up
        return mixed * (mixed.pow(2).mean(-1, keepdim=True) + 1).rsqrt() * self.scale


KINDS = {
    "gated": (MixtralExperts, transformers.MixtralConfig),
    "biased": (GptOssExperts, transformers.GptOssConfig),
    "normed": (NormedExperts, transformers.MixtralConfig),
}


class Layer(nn.Module):
    def __init__(self, kind, experts, choices, width, columns):
        super().__init__()
        module, config = KINDS[kind]
        sizes = {"hidden_size": columns, "intermediate_size": width, "num_local_experts": experts}
        self.experts = module(config(**sizes, experts_implementation="grouped_mm"))
        for parameter in self.experts.parameters():
            nn.init.normal_(parameter, std=columns**-0.5)
        self.mix, self.router = nn.Linear(columns, columns), nn.Linear(columns, experts)
        self.choices = choices

    def forward(self, x, favour):
        tokens = self.mix(x).flatten(0, 1)
        scores, ids = (self.router(tokens) + favour.flatten(0, 1)).topk(self.choices)
        return x + self.experts(tokens, ids, scores.softmax(-1)).view(x.shape)


class Mixture(nn.Module):
    """`favour` is added to the routers' scores, so that a test can steer the tokens."""

    def __init__(self, kind="gated", experts=4, choices=2, width=16, layers=2, columns=COLUMNS):
        super().__init__()
        self.layers = nn.ModuleList(
            Layer(kind, experts, choices, width, columns) for _ in range(layers)
        )

    def forward(self, x, favour):
        for layer in self.layers:
            x = layer(x, favour)
        return x


def twins(*args, **sizes):
    """The second copies an expert for each token, which works in float64."""
    torch.manual_seed(0)
    model = Mixture(*args, **sizes).double()
    plain = copy.deepcopy(model)
    for layer in plain.layers:
        layer.experts.config._experts_implementation = "batched_mm"
    return model, plain


def batch(experts=4, rows=4, length=6, favoured=(), seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, length, COLUMNS, dtype=torch.float64, generator=generator)
    favour = torch.zeros(rows, length, experts, dtype=torch.float64)
    favour[..., list(favoured)] = 50
    return x, favour


def even_batch(experts=4, choices=2, rows=4, length=8):
    """Any `experts` tokens in a row choose each expert equally often."""
    x, favour = batch(experts, rows, length)
    ids = (torch.arange(rows * length).view(rows, length, 1) + torch.arange(choices)) % experts
    return x, favour.scatter(2, ids, 50)

"""A stored plan with all that format 3 adds, but for pipelines, still opens, verifies and runs."""

from pathlib import Path
from unittest import mock

import mixtures
import torch
from oracle import assert_same, twins
from ranks import on_pair
from test_feature_pairs import FEATURES, accumulate, features_in
from torch import nn
from torch.nn import functional

import shardplan
from shardplan.graph import graph_message

SAMPLE = Path(__file__).parents[2] / "data/version-3/saving.plan"
WORDS, WIDTH = 500, 8


class Layer(mixtures.Layer):
    def __init__(self):
        super().__init__("gated", experts=4, choices=2, width=8, columns=WIDTH)
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        heads = self.norm(x).unsqueeze(1)
        x = x + functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)[:, 0]
        return super().forward(x, x[..., :4])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.layers = nn.Embedding(WORDS, WIDTH), nn.Sequential(Layer(), Layer())
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, ids, labels):
        logits = self.head(self.layers(self.embedding(ids)))
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def batch():
    return {name: torch.randint(WORDS, (2, 64)) for name in ("ids", "labels")}


def test_the_commands_open_it(cli, tmp_path):
    graph = graph_message(torch.export.export(Model().double(), (), batch()))
    (tmp_path / "graph").write_bytes(graph.SerializeToString())
    assert cli.json("verify", tmp_path / "graph", SAMPLE)["redistributions"] > 0
    assert "selective recomputation" in cli("explain", SAMPLE).stdout


@on_pair
def test_it_trains_without_a_daemon(mesh):
    plan, (model, plain) = shardplan.Plan.load(SAMPLE), twins(Model)
    assert plan.message.format_version == 3
    assert features_in(plan, {"attention": "ring", "offload": "activations"}) == set(FEATURES)
    for layer in plain.layers:
        layer.experts.config._experts_implementation = "batched_mm"
    batches = [batch(), batch()]
    with mock.patch("shardplan.daemon.call", side_effect=AssertionError):
        model = shardplan.parallelize(model, (), mesh, batches[0], plan=plan)
        assert_same(model, plain, accumulate(model, batches), accumulate(plain, batches))

"""Inference plans that shard and chunk under one memory limit, on real processes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import shardplan
from client.analysis.chunk_models import Attention, Transition, measured_peak

WORDS, WIDTH = 1001, 32


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.attention, self.transition = Attention(WIDTH, heads=4), Transition(WIDTH)

    def forward(self, ids, labels):
        hidden = self.transition(self.attention(self.embed(ids)))
        heads = hidden.unflatten(-1, (4, -1)).transpose(1, 2)
        heads = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        hidden = heads.transpose(1, 2).flatten(2)
        return F.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten()), hidden


def run_within_a_share_of_the_peak(shape, batch, options):
    torch.manual_seed(0)
    model = LanguageModel().double().eval()
    args = torch.randint(WORDS, (batch, 203)), torch.randint(WORDS, (batch, 203))
    args[1][0, :150] = -100
    options = {"inference": True, "cluster": "cpu", **options}
    limit = int(0.4 * shardplan.plan(model, args, shape, **options).message.peak_bytes)
    sharded = shardplan.parallelize(
        model, args, init_device_mesh("cpu", shape), memory=limit, **options
    )
    for got, expected in zip(sharded(*args), model(*args), strict=True):
        torch.testing.assert_close(got.full_tensor(), expected)
    plan = sharded.plan.message
    measured = plan.memory_at_peak.parameters + measured_peak(sharded, *args)
    return limit, plan.peak_bytes, measured, sharded.plan.to_dict()["chunks"]


@pytest.mark.parametrize(
    ("shape", "batch", "options"),
    [
        ((2, 2), 8, {}),
        ((4,), 8, {"baseline": "fsdp"}),
        ((4,), 5, {"pins": {"head.weight": "S0R", "linear_6": "RRS0"}}),
    ],
)
def test_chunked_plans_give_the_same_results_within_the_limit(ranks, shape, batch, options):
    outcomes = ranks.run(run_within_a_share_of_the_peak, shape, batch, options)
    for limit, predicted, measured, chunks in outcomes:
        assert any("cross_entropy_loss" in region["nodes"] for region in chunks)
        assert max(predicted, measured) <= limit
    fullest = max(measured for _, _, measured, _ in outcomes)
    assert outcomes[0][1] == pytest.approx(fullest, rel=0.25)

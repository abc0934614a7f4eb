"""Masks are recognised and keys are not repeated, and the results stay PyTorch's."""

import copy
import itertools
import random

import oracle
import pytest
import random_masks
import torch
from ranks import on_pair
from torch.nn import functional

import shardplan
from shardplan.runtime import attention
from support.samples import THOROUGH

SEEDS = range(8 if THOROUGH else 1)


def attention_calls(plan):
    """By module: the strategy's name, its arguments that are given, and its key's heads."""
    message, calls = plan.message, {}
    for node, module in zip(message.nodes, message.names.node_modules, strict=True):
        strategy = message.strategies[node.strategy]
        if "attention" in strategy.op:
            given = {a.name for a in strategy.arguments if not a.item.none}
            key = message.types[message.tensors[node.operands[1].tensor]]
            calls[message.names.modules[module]] = strategy.name, given, key.shape[1]
    return calls


def assert_plain_ones_are_recognised(model, plan):
    calls = attention_calls(plan)
    for name, layer in model.layers.named_children():
        _, given, key_heads = calls[f"layers.{name}"]
        if layer.is_plain:
            assert "attn_mask" not in given, f"layer {name}, of seed {layer.seed}"
        assert key_heads == (4 if layer.repeat in random_masks.TILINGS else 2)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("queries", "keys", "share"), [(9, 9, 0.3), (6, 11, 0.1), (11, 6, 0.1)])
@on_pair
def test_any_mask_gives_pytorchs_results_and_gradients(mesh, seed, queries, keys, share):
    share = 1 if THOROUGH else share
    model = random_masks.Layers(seed + queries, square=queries == keys, share=share).double()
    arguments = random_masks.arguments(3, queries, keys, seed)
    sharded = shardplan.parallelize(copy.deepcopy(model), arguments, mesh, random_seed=seed + 1)
    assert_plain_ones_are_recognised(model, sharded.plan)
    oracle.assert_same_step(sharded, model, *arguments)
    x, memory, padding, positions = arguments
    in_order = torch.arange(keys).expand_as(positions).contiguous()
    oracle.assert_same_step(sharded, model, x, memory, torch.ones_like(padding), in_order)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("square", [True, False] if THOROUGH else [False])
@on_pair
def test_a_recognised_mask_holds_at_other_lengths(mesh, seed, square):
    model = random_masks.Layers(seed, square=square, share=1 if THOROUGH else 0.08).double()
    queries, keys = (torch.export.Dim(name, max=64) for name in ("queries", "keys"))
    lengths = [{1: keys if square else queries}, *[{1: keys}] * 3]
    example = random_masks.arguments(2, 4, 4 if square else 5, seed)
    sharded = shardplan.parallelize(
        copy.deepcopy(model), example, mesh, dynamic_shapes=lengths, baseline="ddp"
    )
    assert_plain_ones_are_recognised(model, sharded.plan)
    for sizes in [(4, 4), (14, 14)] if square else [(4, 5), (7, 13), (13, 7)]:
        oracle.assert_same_step(sharded, model, *random_masks.arguments(2, *sizes, seed))


class Scaled(torch.nn.Linear):
    def __init__(self, scale):
        super().__init__(4, 4, dtype=torch.float64)
        self.scale = scale

    def forward(self, x):
        x, places = super().forward(x), torch.arange(x.shape[2])
        mask = places <= places[:, None]
        return functional.scaled_dot_product_attention(x, x, x, mask, scale=self.scale)


@pytest.mark.parametrize("scale", [-0.7, 0.0, 0.7, 2])
@on_pair
def test_a_mask_holds_at_any_scale(mesh, scale):
    model, x = Scaled(scale), oracle.rows(2, 2, 6, 4)
    sharded = shardplan.parallelize(copy.deepcopy(model), (x,), mesh, no_cache=True)
    ((_, given, _),) = attention_calls(sharded.plan).values()
    assert ("attn_mask" in given) == (scale <= 0)
    oracle.assert_same_step(sharded, model, x)


def described_masks(drawn, batch, keys, device):
    places = torch.arange(keys, device=device).expand(batch, -1)
    cuts = torch.tensor([[drawn.randrange(keys)] for _ in range(batch)], device=device)
    reach = [drawn.randint(-keys, keys) for _ in range(2)]
    return {
        "key_mask": drawn.choice(
            [None, None, None, places >= 0, places < cuts, places >= cuts, places % 3 != 1]
        ),
        "segments": drawn.choice(
            [None, None, None, places * 0, (places + cuts) // (keys // 3), places // 2 % 3]
        ),
        "lowest": drawn.choice([None, None, None, -keys // 4, min(reach)]),
        "highest": drawn.choice([None, 0, 0, 0, keys // 4, max(reach)]),
    }


def dense(queries, keys, offset, key_mask, segments, lowest, highest, device):
    places = torch.arange(keys, device=device)
    ahead = places - torch.arange(offset, offset + queries, device=device)[:, None]
    seen = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=device)
    if lowest is not None:
        seen = seen & (ahead >= lowest)
    if highest is not None:
        seen = seen & (ahead <= highest)
    if key_mask is not None:
        seen = seen & key_mask[:, None, None]
    if segments is not None:
        seen = seen & (
            segments[:, None, offset : offset + queries, None] == segments[:, None, None]
        )
    return seen


def route_error(seed, dtype, device, keys, width):
    """Of the result and the gradients, for one drawn call."""
    drawn = random.Random(seed)
    torch.manual_seed(seed)
    described = described_masks(drawn, 2, keys, device)
    offset = drawn.choice([0, 0, keys // 3, keys // 2])
    queries = drawn.choice([keys - offset, keys - offset, keys // 3, 1, keys + 5])
    if described["segments"] is not None:
        queries = min(queries, keys - offset)
    groups = drawn.choice([1, 2, 4])
    sizes = (queries, 4), (keys, groups), (keys, groups), (queries, 4)
    *operands, grad = (
        torch.randn(2, *size, width, dtype=dtype, device=device).transpose(1, 2) for size in sizes
    )
    ours = [t.detach().requires_grad_() for t in operands]
    exact = [t.detach().double().requires_grad_() for t in operands]
    mask = dense(queries, keys, offset, **described, device=device)
    results = (
        torch.ops.shardplan.attention(*ours, scale=0.2, offset=offset, **described),
        functional.scaled_dot_product_attention(*exact, mask, scale=0.2, enable_gqa=True),
    )
    found, expected = (
        [y, *torch.autograd.grad(y, leaves, grad.to(y.dtype))]
        for y, leaves in zip(results, (ours, exact), strict=True)
    )
    errors = [
        (a - b).abs().max() / (1 + b.abs().max()) for a, b in zip(found, expected, strict=True)
    ]
    return float(torch.stack(errors).detach().nan_to_num(torch.inf).max())


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("cpu", torch.float64, 1e-12),
        ("cpu", torch.bfloat16, 3e-2),
        ("cuda", torch.float32, 1e-4),
        ("cuda", torch.bfloat16, 3e-2),
    ],
)
def test_every_route_gives_pytorchs_results_and_gradients(device, dtype, tolerance, monkeypatch):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    monkeypatch.setattr(attention, "QUERY_TILE", 8)
    for seed, keys in zip(range(2000 if THOROUGH else 150), itertools.cycle([16, 21])):
        assert route_error(seed, dtype, device, keys, 8) < tolerance, f"seed {seed}"

"""Calls of one kernel by its name: flex attention, CUDA's attention ops, 8-bit products."""

import copy

import oracle
import pytest
import torch
from ranks import on_pair
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import shardplan
from null_gpu import join
from support.samples import THOROUGH

aten = torch.ops.aten


class Attention(nn.Module):
    def __init__(self, attend, key_heads=4, width=16):
        super().__init__()
        self.attend, self.width = attend, width
        self.query = nn.Linear(32, 4 * width)
        self.key, self.value = (nn.Linear(32, key_heads * width) for _ in range(2))
        self.slopes = nn.Parameter(torch.rand(4))

    def forward(self, x, *more):
        projections = self.query, self.key, self.value
        qkv = [f(x).unflatten(-1, (-1, self.width)).transpose(1, 2) for f in projections]
        return self.attend(self, *qkv, *more)


def strategy_of(plan, name):
    """It must have a rule, and run inside the plan."""
    summary = plan.to_dict()
    assert summary["opaque"] == summary["fallbacks"] == []
    (strategy,) = (s for s in plan.message.strategies if name in s.op)
    return strategy


def flex_with_biases(module, q, k, v):
    def score_mod(score, row, head, i, j):
        return torch.tanh(score) + module.slopes[head] * (j - i) + 0.1 * row * (j % 2)

    return flex_attention(q, k, v, score_mod, module.block_mask, enable_gqa=True, return_lse=True)


def flex_model(device):
    model = Attention(flex_with_biases, key_heads=2).to(device)
    documents = torch.arange(4 * 24, device=device).view(4, 24) // 10

    def mask_mod(row, head, i, j):
        return (documents[row, i] == documents[row][j]) & (j <= i + head)

    model.block_mask = create_block_mask(mask_mod, 4, 4, 24, 24, device, BLOCK_SIZE=8)
    return model


SPLITS = {"batch": "S0RRR", "heads": "RS0RR"}


@pytest.mark.parametrize("split", SPLITS if THOROUGH else ["heads"])
@on_pair
def test_flex_attention_is_split_and_its_functions_see_whole_indices(mesh, split):
    """PyTorch has no backward for it on the CPU."""
    model, x = flex_model("cpu").double().requires_grad_(False), oracle.rows(4, 24, 32)
    sharded = shardplan.parallelize(model, (x,), mesh, pins={"getitem": SPLITS[split]})
    assert "S0" in strategy_of(sharded.plan, "flex_attention").inputs[0]
    oracle.assert_same_step(sharded, model, x, tolerance=1e-6)


def train_with_flex():
    model, x = flex_model("cuda"), torch.empty(4, 24, 32, device="cuda")
    options = {"baseline": "fsdp", "gather_again": "always"}
    sharded = shardplan.parallelize(model, (x,), join(2), **options)
    sum(result.sum() for result in sharded(x)).backward()
    return sharded.plan, [name for name, p in sharded.named_parameters() if p.grad is None]


@pytest.mark.skipif(not THOROUGH, reason="PyTorch takes seconds to trace it")
def test_flex_attention_trains_on_a_shard(null_gpu):
    plan, without_gradient = null_gpu.run(train_with_flex)
    assert strategy_of(plan, "flex_attention").inputs[0] == "S0RRR"
    assert without_gradient == []


def test_flex_attention_is_planned_without_a_gpu(daemon):
    with torch.device("meta"):
        model = Attention(lambda _, *qkv: flex_attention(*qkv))
    plan = shardplan.plan(
        model, (torch.empty(4, 24, 32),), 2, baseline="ddp", server=daemon.address
    )
    assert strategy_of(plan, "flex_attention").inputs[0] == "S0RRR"


KERNELS = {
    "flash": lambda _, *qkv: aten._scaled_dot_product_flash_attention(*qkv, 0.0, True)[:2],
    "efficient": lambda _, *qkv: aten._scaled_dot_product_efficient_attention(*qkv, None, True)[:2],
    "cudnn": lambda _, *qkv: aten._scaled_dot_product_cudnn_attention(*qkv, None, True)[:2],
}


def plan_kernels(folder):
    """By kernel: a plan of the model, and its results' shapes, sharded and not."""
    mesh, found = join(2), {}
    for name, kernel in KERNELS.items():
        model = Attention(kernel).to("cuda", torch.bfloat16)
        x = torch.empty(4, 50, 32, device="cuda", dtype=torch.bfloat16)
        torch.export.save(torch.export.export(model, (x,)), folder / f"{name}.pt2")
        sharded = shardplan.parallelize(model, (x,), mesh, baseline="ddp")
        # The null GPU has no stand-in for cuDNN's.
        results = [] if name == "cudnn" else [sharded(x), model(x)]
        for y, _ in results:
            y.sum().backward()
        found[name] = sharded.plan, [[tuple(t.shape) for t in pair] for pair in results]
    return found


def test_cudas_attention_ops_have_rules(null_gpu, cli, tmp_path):
    for name, (plan, shapes) in null_gpu.run(plan_kernels, tmp_path).items():
        strategy = strategy_of(plan, f"{name}_attention")
        assert strategy.inputs == ["S0RRR"] * 3
        assert all(pair == shapes[0] for pair in shapes)
        exported = cli.json("plan", tmp_path / f"{name}.pt2", "--mesh", "2", "--baseline", "ddp")
        assert exported["fallbacks"] == []
        assert exported["flops"] == plan.message.flops


class EightBits(nn.Module):
    def __init__(self, by_rows):
        super().__init__()
        self.by_rows = by_rows
        self.weight = nn.Parameter(torch.randn(64, 96), requires_grad=False)
        self.bias = nn.Parameter(torch.randn(64), requires_grad=False)

    def forward(self, x):
        dims = {"dim": 1, "keepdim": True} if self.by_rows else {}
        scales = [t.abs().amax(**dims) / 448 for t in (x, self.weight)]
        a, b = ((t / s).to(torch.float8_e4m3fn) for t, s in zip((x, self.weight), scales))  # noqa: B905
        return torch._scaled_mm(a, b.t(), scales[0], scales[1].t(), self.bias, None, torch.float32)


@pytest.mark.parametrize("by_rows", [False, True] if THOROUGH else [True])
@on_pair
def test_a_scaled_product_is_split(mesh, by_rows):
    model, x = EightBits(by_rows), torch.randn(10, 96)
    seen = set()
    for seed in range(1, 40 if THOROUGH else 8):
        sharded = shardplan.parallelize(copy.deepcopy(model), (x,), mesh, random_seed=seed)
        seen.add(strategy_of(sharded.plan, "_scaled_mm").name)
        oracle.assert_same_step(sharded, model, x, tolerance=1e-5)
    assert len(seen) > 2, seen

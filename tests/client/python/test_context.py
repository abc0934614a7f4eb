"""Attention over a split sequence: by heads, by gathered keys, and round a ring."""

import collections
import json
import random

import measures
import oracle
import pytest
import torch
from ranks import Ranks, device_mesh
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from written_attention import written_out

import shardplan
from null_gpu import join
from shardplan import daemon as rpc
from shardplan.graph import graph_message
from shardplan.v1 import planner_pb2
from support.samples import THOROUGH

WAYS = ["heads", "gather", "ring"]
# Of the queries' places, the keys' places, and a number for each token.
MASKS = {
    "none": lambda i, j, ids: None,
    "causal": lambda i, j, ids: j <= i,
    "short window": lambda i, j, ids: (j <= i) & (j > i - 4),
    "long window": lambda i, j, ids: (j <= i) & (j > i - 17),
    "both sides": lambda i, j, ids: (i - j).abs() < 3,
    "padding": lambda i, j, ids: (j <= i) & (ids > 0)[:, None, None],
    "documents": lambda i, j, ids: (j <= i) & (ids[:, None, :, None] == ids[:, None, None]),
    "dense": lambda i, j, ids: (j <= i) | (j % 5 == 0),
    "only padding": lambda i, j, ids: (ids > 0)[:, None, None],
}


class Layer(nn.Module):
    def __init__(
        self, heads=4, key_heads=2, width=4, value_width=None, dropout=0.0, sinks=False, twist=None
    ):
        super().__init__()
        self.heads, self.dropout, self.twist = (heads, key_heads, key_heads), dropout, twist
        widths = width, width, value_width or width
        self.qkv = nn.ModuleList(
            nn.Linear(8, n * w, bias=False) for n, w in zip(self.heads, widths, strict=True)
        )
        self.out = nn.Linear(heads * widths[2], 8, bias=False)
        self.sinks = nn.Parameter(torch.randn(heads)) if sinks else None

    def forward(self, x, mask):
        pairs = zip(self.qkv, self.heads, strict=True)
        qkv = [f(x).unflatten(-1, (n, -1)).transpose(1, 2) for f, n in pairs]
        if self.sinks is None and self.twist is None:
            y = functional.scaled_dot_product_attention(*qkv, mask, self.dropout, enable_gqa=True)
        else:
            y = written_out(*qkv, self.sinks, mask, self.twist)
        return x + self.out(y.transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self, mask="causal", layers=2, **sizes):
        super().__init__()
        self.mask, self.layers = mask, nn.ModuleList(Layer(**sizes) for _ in range(layers))

    def forward(self, x, ids):
        places = torch.arange(x.shape[1], device=x.device)
        mask = MASKS[self.mask](places[:, None], places, ids)
        for layer in self.layers:
            x = layer(x, mask)
        return x


def batch_of(rows, length):
    """As padding, the numbers hide the first tokens of a row: more than one rank has."""
    return oracle.rows(rows, length, 8), torch.arange(length) // (7 + torch.arange(rows)[:, None])


def ways_of(plan):
    return {s.attention for s in plan.message.strategies if "attention" in s.op}


def trained(trace, mesh, rows, length, sizes, **options):
    """Compares the numbers, and returns the plan and what the transport was asked for."""
    model, plain = oracle.twins(lambda: Model(**sizes))
    batch = batch_of(rows, length)
    sharded = shardplan.parallelize(model, batch, device_mesh(mesh), trace=trace, **options)
    with measures.Collectives(sharded._transport) as ran:
        y = sharded(*batch).to_local()
        y.backward(torch.ones_like(y))
    oracle.assert_same_step(sharded, plain, *batch)
    return sharded.plan, ran.batches


def check(ranks, tmp_path, way, mesh, rows, length, sizes, **options):
    trace = tmp_path / "trace.json"
    results = ranks.run(trained, trace, mesh, rows, length, sizes, attention=way, **options)
    plan = results[0][0]
    assert way in [use.way for use in plan.message.attention]
    events = json.loads(trace.read_text())["traceEvents"]
    expected = collections.deque(e["args"] for e in events if "collective" in e.get("args", ()))
    for by_rank in zip(*[batches for _, batches in results], strict=True):
        started = [expected.popleft() for _ in by_rank[0].collectives]
        assert [(c["collective"], tuple(c["axes"])) for c in started] == by_rank[0].collectives
        assert sum(c["bytes"] for c in started) == round(sum(batch.bytes for batch in by_rank))
    assert not expected
    return plan


ON_BOTH = {"pins": {"scaled_dot_product_attention*": "RRS01R"}}
BESIDE_HEADS = {"pins": {"scaled_dot_product_attention*": "RS1S0R"}}
BESIDE_ROWS = {"pins": {"scaled_dot_product_attention*": "S0RS1R"}}
BACKWARDS = {"pins": {"scaled_dot_product_attention*": "RRS10R"}}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("mesh", "rows", "length", "sizes", "options"),
    [
        ((4,), 1, 24, {}, {"recompute": "always"}),
        ((4,), 2, 23, {"mask": "padding", "value_width": 6}, {"transport": "ucx"}),
        ((2, 2), 2, 27, {"mask": "documents", "key_heads": 1}, BACKWARDS),
        ((2, 2), 1, 24, {"mask": "short window"}, BESIDE_HEADS),
        ((2, 2), 3, 26, {"mask": "both sides", "heads": 12, "key_heads": 3}, ON_BOTH),
        ((2, 2), 2, 21, {"mask": "padding", "sinks": True}, {"recompute": "selective"}),
        ((2, 2), 2, 22, {"mask": "long window"}, BESIDE_ROWS),
        ((4,), 1, 4, {"mask": "none", "key_heads": 4}, {}),
    ][: None if THOROUGH else 6],
)
def test_numbers_and_traffic_are_right(ranks, tmp_path, way, mesh, rows, length, sizes, options):
    assert ways_of(check(ranks, tmp_path, way, mesh, rows, length, sizes, **options)) == {way}


@pytest.mark.parametrize("seed", range(1, 60 if THOROUGH else 4))
def test_random_plans_with_a_split_sequence_are_right(ranks, tmp_path, seed):
    rng = random.Random(seed)
    sizes = {"mask": rng.choice(list(MASKS)[:-2]), "key_heads": rng.choice([1, 2, 4]), "layers": 1}
    sizes["sinks"] = rng.random() < 0.3
    if (sizes["sinks"] or sizes["mask"] != "padding") and rng.random() < 0.3:
        sizes["twist"] = "cap"
    shape = rng.choice([(4,), (2, 2)]), rng.randint(1, 3), rng.randint(13, 30)
    check(ranks, tmp_path, WAYS[seed % 3], *shape, sizes, random_seed=seed)


@pytest.mark.skipif(not THOROUGH, reason="it starts ranks of its own")
@pytest.mark.parametrize("way", WAYS)
def test_the_middle_one_of_three_ranks_trades_with_itself(daemon, tmp_path, way):
    with Ranks(3, {"SHARDPLAN_SERVER": daemon.address}) as three:
        for transport in ("torch", "ucx"):
            check(three, tmp_path, way, (3,), 2, 20, {"heads": 6}, transport=transport)


@pytest.mark.parametrize("way", ["heads", "ring"])
def test_a_mask_that_all_queries_share_is_not_dense(ranks, tmp_path, way):
    assert ways_of(check(ranks, tmp_path, way, (4,), 2, 23, {"mask": "only padding"})) == {way}


def test_a_dense_mask_is_split_by_queries_and_its_keys_are_gathered(ranks, tmp_path):
    plan = check(ranks, tmp_path, "gather", (4,), 1, 16, {"mask": "dense"})
    assert ways_of(plan) == {""}


class Scores(TorchDispatchMode):
    """Counts those that forward's kernels compute."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op._opname == "_scaled_dot_product_flash_attention_for_cpu":
            is_causal = len(args) > 4 and args[4]
            self.count += args[0].shape[:3].numel() * args[1].shape[2] / (1 + is_causal)
        return op(*args, **(kwargs or {}))


def scores_of_rank(way):
    batch = batch_of(1, 64)
    sharded = shardplan.parallelize(
        Model(layers=1).double(), batch, device_mesh((4,)), attention=way
    )
    with Scores() as scores:
        sharded(*batch)
    return scores.count


@pytest.mark.parametrize("way", WAYS)
def test_each_rank_has_a_quarter_of_a_causal_masks_work(ranks, way):
    assert ranks.run(scores_of_rank, way) == [4 * 64 * 64 / 2 / 4] * 4


class Total(Model):
    def forward(self, x, ids):
        return super().forward(x, ids).sum()


def peaks_of_ring(members):
    """The other axis repeats the work."""
    batch = {"x": torch.randn(1, 1024, 8), "ids": torch.zeros(1, 1024).long()}
    pins = {"scaled_dot_product_attention*": "RRS1R", "linear*": "RS1R"}
    options = {"attention": "ring", "pins": pins, "recompute": "never"}
    mesh = device_mesh((4 // members, members))
    model = shardplan.parallelize(Total(layers=4, width=32), (), mesh, kwargs=batch, **options)
    return measures.peak_bytes(model, batch), model.plan.message.peak_bytes


def test_the_rings_measured_peak_falls_with_its_ranks(ranks):
    (of_two, _), (of_four, predicted) = (max(ranks.run(peaks_of_ring, n)) for n in (2, 4))
    assert of_four / of_two < 0.6
    assert predicted == pytest.approx(of_four, rel=0.05)


def meta_plan(daemon, mesh, rows=1, length=1 << 16, sizes=None, **options):
    with torch.device("meta"):
        model = Model(**{"heads": 8, "key_heads": 1, "width": 128} | (sizes or {})).bfloat16()
        batch = torch.empty(rows, length, 8, dtype=torch.bfloat16), torch.empty(rows, length).long()
    return shardplan.plan(model, batch, mesh, server=daemon.address, **options)


def attention_of(plan):
    return next(s for s in plan.message.strategies if "attention" in s.op)


def test_the_search_splits_a_long_sequence_but_not_many_rows(daemon):
    whole, split = (meta_plan(daemon, mesh) for mesh in (1, (2, 8)))
    assert split.to_dict()["attention"]
    # Without balancing, the last of 16 ranks would have 31/256 of the work.
    assert split.message.step_seconds < 0.75 * 31 / 256 * whole.message.step_seconds
    assert meta_plan(daemon, (2, 8), rows=16, length=2048).to_dict()["attention"] == ""


def test_a_rings_traffic_hides_only_behind_its_own_kernels(daemon):
    """With few queries there is little to compute while the keys travel."""
    long, short = (
        attention_of(meta_plan(daemon, 16, length=n, sizes={"key_heads": 8}, attention="ring"))
        for n in (1 << 20, 1 << 13)
    )
    assert len(long.exchanges) == 15 + 3
    assert sum(step.seconds for step in long.exchanges) < long.forward_seconds / 2
    assert sum(step.seconds for step in short.exchanges) > 0.8 * short.forward_seconds
    assert sum(step.seconds for step in short.exchanges) < short.forward_seconds


def test_keys_travel_only_as_far_as_a_window_reaches(daemon):
    ring = attention_of(meta_plan(daemon, 16, sizes={"mask": "short window"}, attention="ring"))
    assert (len(ring.exchanges), len(ring.backward_exchanges)) == (1, 2)


@pytest.mark.parametrize(
    ("way", "mesh", "sizes", "reason"),
    [
        ("ring", 4, {"dropout": 0.1}, r"'ring' cannot run .*attention.*it has dropout"),
        ("heads", 4, {"mask": "dense"}, "its mask is dense; use gather"),
        ("heads", 3, {}, "an equal share of the 8 heads"),
        ("gather", 1, {}, "on mesh 1: no axis"),
        ("ring", 4, {"layers": 0}, "the graph has none"),
    ],
)
def test_a_way_that_cannot_run_is_refused_by_name(daemon, way, mesh, sizes, reason):
    with pytest.raises(shardplan.ShardplanError, match=reason):
        meta_plan(daemon, mesh, length=64, sizes=sizes, attention=way)


def without_last_exchange(strategy):
    del strategy.backward_exchanges[-1]


def with_whole_values(strategy):
    strategy.inputs[2] = "RRRR"


CHANGES = {
    "heads need no balancing": lambda s: setattr(s, "attention", "heads"),
    "needs other exchanges": without_last_exchange,
    "other exchanges": lambda s: setattr(s, "attention", "gather"),
    "is not heads, gather or ring": lambda s: setattr(s, "attention", "spiral"),
    "cannot run as": lambda s: [s.ClearField(name) for name in ("attention", "balanced")],
    "not split alike": with_whole_values,
}


def test_the_verifier_holds_a_ring_to_its_layouts_and_traffic(daemon):
    exported = torch.export.export(Model(layers=1).double(), batch_of(1, 16))
    plan = shardplan.plan(exported, mesh=4, attention="ring", server=daemon.address).message

    def verify(change):
        asked = planner_pb2.VerifyRequest(graph=graph_message(exported), plan=plan)
        change(next(s for s in asked.plan.strategies if s.attention))
        return rpc.call("Planner/VerifyPlan", asked, planner_pb2.VerifyResponse, daemon.address)

    assert verify(lambda _: None).simulated_peak_bytes == plan.peak_bytes
    for reason, change in CHANGES.items():
        with pytest.raises(shardplan.ShardplanError, match=reason):
            verify(change)


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.widest = set(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if "attention" in op._opname:
            self.names.add(op._opname.split("_")[1])
        if type(result) is torch.Tensor and result.dim() > 1 and result.stride(-2):
            self.widest = max(self.widest, min(result.shape[-2:]))
        return result


def step_on_gpu(way, dtype, sizes, length=1 << 15):
    """Little but attention, so that its buffers are most of the peak."""
    with torch.device("cuda"):
        model = Model(**{"heads": 32, "key_heads": 8, "width": 128, "layers": 1} | sizes).to(dtype)
    x = torch.empty(1, length, 8, dtype=dtype, device="cuda")
    batch = x, torch.zeros(1, length, dtype=torch.long, device="cuda")
    pins = {"linear*": "RS0R"}
    sharded = shardplan.parallelize(model, batch, join(4), attention=way, pins=pins)
    nn.Linear(8, 8, bias=False, device="cuda")(torch.empty(8, 8, device="cuda")).sum().backward()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    sharded(*batch).to_local().sum().backward()
    allocated = torch.cuda.max_memory_allocated() - before
    with Kernels() as kernels:
        sharded(*batch).to_local().sum().backward()
    return kernels.names, kernels.widest, allocated / sharded.plan.message.peak_bytes


HALF = torch.bfloat16


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("dtype", "sizes", "kernel"),
    [
        (HALF, {}, "flash"),
        (HALF, {"mask": "padding"}, "efficient"),
        (HALF, {"mask": "short window"}, "flash"),
        (HALF, {"width": 192, "value_width": 128, "key_heads": 32}, "efficient"),
        (HALF, {"sinks": True}, "flash"),
        (torch.float32, {}, "efficient"),
        (torch.float32, {"mask": "short window"}, "efficient"),
    ][: None if THOROUGH else 2],
)
def test_cuda_runs_a_fused_kernel_in_the_memory_that_is_planned(
    null_gpu, way, dtype, sizes, kernel
):
    names, widest, share = null_gpu.run(step_on_gpu, way, dtype, sizes)
    assert names == {kernel}
    assert widest <= 8192
    assert share == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("way", WAYS if THOROUGH else ["gather"])
def test_capped_scores_are_held_a_tile_at_a_time(null_gpu, way):
    names, widest, share = null_gpu.run(step_on_gpu, way, HALF, {"twist": "cap"}, 1 << 13)
    assert not names
    assert widest <= 2048
    assert share == pytest.approx(1, abs=0.05)

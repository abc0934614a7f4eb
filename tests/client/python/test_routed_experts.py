"""Tokens go to their experts' ranks and back, and the model trains as it does unsharded."""

import contextlib

import full_size
import measures
import mixtures
import pytest
import torch
import torch.distributed as dist
import zoo
from oracle import assert_same, assert_same_step
from ranks import device_mesh
from torch.distributed.device_mesh import DeviceMesh

import shardplan
from shardplan import daemon as rpc
from shardplan.graph import graph_message
from shardplan.runtime.boundary import layout_of
from shardplan.runtime.experts import OP
from shardplan.v1 import planner_pb2
from support.samples import THOROUGH

ROUTED = {"experts": "routed"}


def placements(plan):
    layers = plan.message.summary.experts
    return {(tuple(x.axes), tuple(x.routed_axes), tuple(x.width_axes)) for x in layers}


def train_on_any_routes(mesh, sizes, transport="torch", **options):
    """Also where all tokens choose the first experts, or the last, and other ranks get none."""
    model, plain = mixtures.twins(**sizes)
    count = sizes.get("experts", 4)
    mesh = device_mesh(mesh)
    sharded = shardplan.parallelize(
        model, mixtures.batch(count), mesh, transport=transport, **options
    )
    for favoured in [(), (0, 1), (count - 2, count - 1)]:
        assert_same_step(sharded, plain, *mixtures.batch(count, favoured=favoured))
    return placements(sharded.plan)


@pytest.mark.parametrize(
    ("mesh", "sizes", "options", "expected"),
    [
        ((4,), {}, {}, ((0,), (0,), ())),
        ((4,), {"kind": "biased", "experts": 7}, {"transport": "ucx"}, ((0,), (0,), ())),
        ((4,), {"kind": "normed", "experts": 8}, {"recompute": "always"}, ((0,), (0,), ())),
        ((2, 2), {"experts": 2, "choices": 1}, {"baseline": "fsdp", "transport": "ucx"}, None),
        (
            (2, 2),
            {"kind": "biased", "experts": 2},
            {"pins": {"routed_experts*": "S0R+P1"}},
            ((0,), (0,), (1,)),
        ),
        (
            (2, 2),
            {"kind": "normed", "experts": 8},
            {"pins": {"routed_experts*": "S1R+P0"}, "recompute": "always"},
            ((0, 1), (1,), ()),
        ),
    ],
)
def test_routed_experts_train_like_the_unsharded_model(ranks, mesh, sizes, options, expected):
    found = ranks.run(train_on_any_routes, mesh, sizes, **ROUTED, **options)[0]
    assert found == {expected} if expected else all(routed for _, routed, _ in found)


def train_by_random_plans(seeds):
    found = set()
    for seed in seeds:
        sizes = {"kind": list(mixtures.KINDS)[seed % 3], "experts": 4 + seed % 2, "layers": 1}
        found |= train_on_any_routes((2, 2), sizes, random_seed=seed)
    return found


def test_any_valid_plan_trains_like_the_unsharded_model(ranks):
    assert len(ranks.run(train_by_random_plans, range(1, 120 if THOROUGH else 10))[0]) >= 3


def count_traffic(mesh, options):
    model, _ = mixtures.twins(experts=4)
    batch = mixtures.even_batch()
    sharded = shardplan.parallelize(model, batch, device_mesh(mesh), **ROUTED, **options)
    for number in range(options.get("microbatches", 1), 0, -1):
        with sharded.no_sync() if number > 1 else contextlib.nullcontext():
            result = sharded(*batch)
            result.backward(torch.ones_like(result))
    return sharded.plan.message.traffic_bytes, sharded._transport.bytes_sent


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ((4,), {"recompute": "always", "transport": "ucx"}),
        ((2, 2), {"baseline": "fsdp", "microbatches": 2}),
        ((2, 2), {"pins": {"routed_experts*": "S0R+P1"}}),
    ],
)
def test_evenly_chosen_experts_move_the_programs_bytes(ranks, mesh, options):
    planned, sent = zip(*ranks.run(count_traffic, mesh, options), strict=True)
    assert planned[0] == round(sum(sent)) > 0


def train_on_local_batches():
    model, plain = mixtures.twins("biased")
    sharded = None
    for counts in ([1, 1, 1, 1], [3, 1, 2, 1]):
        batch = mixtures.batch(rows=sum(counts))
        own = [tensor.split(counts)[dist.get_rank()] for tensor in batch]
        sharded = sharded or shardplan.parallelize(
            model, own, device_mesh((4,)), batch="local", **ROUTED
        )
        sharded(*own).sin().sum().backward()
        (plain(*batch).sin().sum() / len(counts)).backward()
        assert_same(sharded, plain)
        assert placements(sharded.plan) == {((0,), (0,), ())}


def test_ranks_may_bring_different_numbers_of_tokens(ranks):
    ranks.run(train_on_local_batches)


def train_only(trained):
    model, plain = mixtures.twins(layers=1)
    for name, parameter in (*model.named_parameters(), *plain.named_parameters()):
        parameter.requires_grad_(trained in name)
    sharded = shardplan.parallelize(model, mixtures.batch(), device_mesh((4,)), **ROUTED)
    assert_same_step(sharded, plain, *mixtures.batch())


@pytest.mark.parametrize("trained", ["router", "down_proj", "mix"])
def test_frozen_parts_leave_the_ranks_in_step(ranks, trained):
    ranks.run(train_only, trained)


def train_on_shuffled_ranks():
    """Shard by shard, since DTensor's own gather takes the ranks in ascending order."""
    (model, plain), batch = mixtures.twins(experts=8, choices=3, layers=1), mixtures.batch(8)
    mesh = DeviceMesh("cpu", [2, 0, 3, 1])
    sharded = shardplan.parallelize(model, batch, mesh, baseline="fsdp", **ROUTED)
    actual, expected = sharded(*batch), plain(*batch)
    actual.to_local().sin().sum().backward()
    expected.sin().sum().backward()
    grads = zip(sharded.parameters(), plain.parameters(), strict=True)
    for ours, right in [(actual, expected), *((a.grad, b.grad) for a, b in grads)]:
        shard = layout_of(ours, mesh).shard(right, sharded._transport.position)
        torch.testing.assert_close(measures.local(ours), shard, rtol=0, atol=1e-9)


def test_the_mesh_may_have_its_ranks_in_any_order(ranks):
    ranks.run(train_on_shuffled_ranks)


def check_model(name, dtype, **options):
    model, batch = zoo.build(f"transformers/{name}").to(dtype), zoo.batch(f"transformers/{name}", 0)
    mesh = device_mesh((2, 2))
    plan = shardplan.parallelize(model, (), mesh, batch, **ROUTED, **options).plan
    assert not plan.to_dict()["fallbacks"]
    assert all(routed for _, routed, _ in placements(plan))
    return shardplan.check(model, (), mesh, batch, plan=plan, steps=1)


MODELS = ["qwen3-moe", "olmoe", "qwen2-moe", "glm4-moe", "granite-moe", "qwen3-next", "jamba"]


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("mixtral", torch.float64, {}),
        ("deepseek-v3", torch.float32, {"recompute": "always"}),
        ("gpt-oss", torch.bfloat16, {}),
        ("olmoe", torch.float32, {"compute_dtype": "bfloat16"}),
        *[(name, torch.float32, {}) for name in MODELS * THOROUGH],
        *[(name, torch.float16, {}) for name in MODELS[:2] * THOROUGH],
    ],
)
def test_unmodified_models_pass_the_check(ranks, name, dtype, options):
    ranks.run(check_model, name, dtype, **options)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        (("mixtral", (2, 4), 16, 4096, {"num_hidden_layers": 2}), {"recompute": "never"}),
        (("qwen3-moe", (4, 8), 64, 4096, {"num_hidden_layers": 3, "vocab_size": 1024}), {}),
    ],
)
def test_the_peak_is_the_allocators(null_gpu, case, options):
    peaks = null_gpu.run(full_size.peaks, *case, **ROUTED, **options)
    assert peaks.predicted == pytest.approx(peaks.allocated, rel=0.05)


@pytest.fixture(scope="module")
def exported():
    return torch.export.export(mixtures.twins()[0], mixtures.batch())


def test_never_keeps_every_expert_on_every_rank(daemon, exported):
    plan = shardplan.plan(exported, (), 4, server=daemon.address, experts="never", random_seed=1)
    assert OP in {strategy.op for strategy in plan.message.strategies}
    assert plan.to_dict()["experts"] == []


def test_imbalance_costs_time_and_memory_but_no_bytes(daemon, exported):
    options = {"server": daemon.address, "baseline": "fsdp", **ROUTED}
    even, skewed = (
        shardplan.plan(exported, (), 4, expert_imbalance=x, **options).message for x in (1, 2)
    )
    assert even.compute_seconds < skewed.compute_seconds
    assert even.peak_bytes < skewed.peak_bytes
    assert even.traffic_bytes == skewed.traffic_bytes


def test_what_cannot_be_routed_is_refused_by_name(daemon, exported):
    options = {"server": daemon.address, **ROUTED}
    with pytest.raises(shardplan.ShardplanError, match=r"4 experts of .*layers\.0\.experts"):
        shardplan.plan(exported, (), 8, **options)
    with pytest.raises(shardplan.ShardplanError, match="none that can be routed"):
        shardplan.plan(torch.nn.Linear(8, 8), (torch.empty(4, 8),), 4, **options)
    with pytest.raises(shardplan.ShardplanError, match="compiled"):
        shardplan.plan(exported, (), 4, compiled=True, **options)


@pytest.mark.parametrize(
    "gate",
    [
        lambda both: both[:, :16] - both[:, 16:].mean(0),
        lambda both: both[:, :16].cumsum(0),
        lambda both: torch.nn.functional.dropout(both[:, :16], 0.5),
    ],
    ids=["mean of all rows", "running sum", "dropout"],
)
def test_a_body_that_is_no_function_of_one_row_is_left_as_written(daemon, gate):
    model, _ = mixtures.twins(layers=1)
    model.layers[0].experts._apply_gate = gate
    plan = shardplan.plan(model, mixtures.batch(), 4, server=daemon.address)
    assert OP not in {strategy.op for strategy in plan.message.strategies}


def test_the_verifier_refuses_a_plan_that_forgets_where_its_experts_are(daemon, exported):
    plan = shardplan.plan(exported, (), (2, 2), server=daemon.address, **ROUTED).message

    def verify(damage):
        request = planner_pb2.VerifyRequest(graph=graph_message(exported), plan=plan)
        damage(next(s for s in request.plan.strategies if s.op == OP))
        rpc.call("Planner/VerifyPlan", request, planner_pb2.VerifyResponse, daemon.address)

    def other_axis(strategy):
        axes = strategy.rewrites[0].factors[0].axes
        axes[0] = 1 - axes[0]

    def whole_ids(strategy):
        strategy.inputs[1] = "RR"

    verify(lambda _: None)
    for damage in (lambda strategy: strategy.ClearField("rewrites"), other_axis, whole_ids):
        with pytest.raises(shardplan.ShardplanError, match="routed_experts"):
            verify(damage)

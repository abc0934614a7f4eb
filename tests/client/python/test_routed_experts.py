"""Tokens go to their experts' ranks and back, and the model trains as it does unsharded."""

import contextlib
import sys
import types
from unittest import mock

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
from shardplan import Layout
from shardplan import daemon as rpc
from shardplan.graph import graph_message
from shardplan.runtime.boundary import layout_of
from shardplan.runtime.experts import OP
from shardplan.transport import open_transport, process_groups
from shardplan.transport.move import Move
from shardplan.v1 import plan_pb2, planner_pb2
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
    assert len(ranks.run(train_by_random_plans, range(1, 60 if THOROUGH else 4))[0]) >= 2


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


def train_with_reruns(kind, transport):
    """The first random plan for each way to rerun. Returns its planned and its sent bytes."""
    (model, plain), batch, found = (
        mixtures.twins(kind, 8, layers=1),
        mixtures.even_batch(8, length=32),
        {},
    )
    for seed in range(1, 30):
        plan = shardplan.plan(model, batch, 4, random_seed=seed, cluster="cpu", **ROUTED)
        (layers,) = plan.message.summary.experts
        if not layers.rerun or layers.rerun in found:
            continue
        sharded = shardplan.parallelize(
            model, batch, device_mesh((4,)), plan=plan, transport=transport
        )
        with measures.Collectives(sharded._transport) as others:
            result = sharded(*batch)
            result.backward(torch.ones_like(result))
        message = plan.message
        (node,) = (node for node in message.nodes if message.strategies[node.strategy].op == OP)
        op = message.strategies[node.strategy]
        runs = 1 + (node.block in message.recomputed_blocks and not node.kept)
        planned = sum(step.bytes for step in [*op.exchanges] * runs + [*op.backward_exchanges])
        sent = sharded._transport.bytes_sent - sum(moved.bytes for moved in others.batches)
        found[layers.rerun] = planned, sent
        assert_same_step(sharded, plain, *mixtures.batch(8, length=32, favoured=(0, 1)))
        if len(found) == 2:
            break
    return found


@pytest.mark.parametrize("case", [("biased", "torch"), *[("normed", "ucx")] * THOROUGH])
def test_experts_that_run_again_keep_their_numbers_and_their_bytes(ranks, case):
    found = ranks.run(train_with_reruns, *case)
    for rerun in ("cheap", "products"):
        planned, sent = zip(*(own[rerun] for own in found), strict=True)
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


@pytest.mark.parametrize("trained", ["router", *["down_proj", "mix"] * THOROUGH])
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


def gather_stacks():
    """Shards in the order of their ranks, twice; in another order; and of a matrix."""
    transport, shape = open_transport("torch", device_mesh((2, 2))), (2, 4, 6)
    transport.uses_plain_collectives = True
    whole = torch.arange(48.0).view(shape)
    layouts = [Layout.parse(text) for text in ("S0S1R", "S0S1R", "S1S0R", "S01R")]
    wholes = [whole, whole + 1, whole + 2, whole.view(8, 6)]
    moves = [
        Move(plan_pb2.Step.GATHER, (0, 1), tuple(w.shape), layout, Layout.whole(w.dim()))
        for w, layout in zip(wholes, layouts, strict=True)
    ]
    shards = [x.shard(w, transport.position) for w, x in zip(wholes, layouts, strict=True)]
    with mock.patch.object(process_groups, "_LONE_SHARD_BYTES", 48), measures.SentBytes() as sent:
        gathered = transport.start(moves, shards)()
    assert all(map(torch.equal, gathered, wholes))
    return sent.collectives


def test_a_large_stack_that_needs_no_packing_travels_alone(ranks):
    assert ranks.run(gather_stacks) == [3] * 4


@contextlib.contextmanager
def without_float32(model):
    """Routers and norms cast to float32, whose rounding depends on how their rows are split."""
    wide = types.ModuleType("torch")
    vars(wide).update(vars(torch), float32=torch.float64)
    with (
        mock.patch.object(sys.modules[type(model).__module__], "torch", wide),
        mock.patch.object(torch.Tensor, "float", torch.Tensor.double),
    ):
        yield


def check_model(name, dtype, **options):
    model, batch = zoo.build(f"transformers/{name}").to(dtype), zoo.batch(f"transformers/{name}", 0)
    mesh, is_exact = device_mesh((2, 2)), dtype == torch.float64
    with without_float32(model) if is_exact else contextlib.nullcontext():
        plan = shardplan.parallelize(model, (), mesh, batch, **ROUTED, **options).plan
        assert not plan.to_dict()["fallbacks"]
        assert {bool(routed) for _, routed, _ in placements(plan)} == {True}
        tolerance = 1e-9 if is_exact else None
        shardplan.check(model, (), mesh, batch, plan=plan, steps=1, tolerance=tolerance)


FLOAT64_MODELS = ["qwen3-moe", "deepseek-v3", "gpt-oss"]
OTHER_MODELS = ["qwen2-moe", "glm4-moe", "granite-moe", "qwen3-next"]
MORE_CASES = [
    *[(name, torch.float64, {"baseline": "fsdp"}) for name in FLOAT64_MODELS],
    *[(name, torch.float32, {}) for name in OTHER_MODELS],
    ("deepseek-v3", torch.float32, {"recompute": "always"}),
    ("olmoe", torch.float32, {"compute_dtype": "bfloat16"}),
    ("llama4", torch.float32, {"compute_dtype": "bfloat16"}),
    ("olmoe", torch.bfloat16, {}),
    ("qwen3-moe", torch.float16, {}),
]


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("mixtral", torch.float64, {"baseline": "fsdp"}),
        ("llama4", torch.float64, {"baseline": "fsdp"}),
        ("gpt-oss", torch.bfloat16, {}),
        *MORE_CASES * THOROUGH,
    ],
)
def test_unmodified_models_pass_the_check(ranks, name, dtype, options):
    ranks.run(check_model, name, dtype, **options)


MIXTRAL = ("mixtral", (8, 8), 256, 4096)
FULL_SIZES = [
    (MIXTRAL, {}),
    (MIXTRAL, ROUTED),
    (("qwen3-moe", (4, 8), 128, 4096, {"num_hidden_layers": 48}), ROUTED),
]


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ((*MIXTRAL, {"num_hidden_layers": 3}), {"memory": "15GiB", **ROUTED}),
        *FULL_SIZES * THOROUGH,
    ],
)
def test_the_peak_is_the_allocators(null_gpu, case, options):
    peaks = null_gpu.run(full_size.peaks, *case, **options)
    assert peaks.predicted == pytest.approx(peaks.allocated, rel=0.05)


@pytest.fixture(scope="module")
def exported():
    return torch.export.export(mixtures.twins()[0], mixtures.batch())


def test_never_keeps_every_expert_on_every_rank(daemon, exported):
    plan = shardplan.plan(exported, (), 4, server=daemon.address, experts="never", random_seed=1)
    assert OP in {strategy.op for strategy in plan.message.strategies}
    assert plan.to_dict()["experts"] == []


def test_an_archive_is_planned_and_reported_like_its_export(daemon, exported, tmp_path):
    torch.export.save(exported, tmp_path / "mixture.pt2")
    flags = "--mesh", 4, "--baseline", "fsdp", "--experts", "routed", "--expert-imbalance", 1.5
    assert daemon.cli.json("plan", tmp_path / "mixture.pt2", *flags)["experts"] == [
        {"layers": 2, "experts": 4, "ranks": 4, "imbalance": 1.5, "rerun": ""}
        | {"axes": [0], "routed_axes": [0], "width_axes": []}
    ]


@pytest.mark.parametrize("recompute", ["never", "always", "blocks"])
def test_experts_run_again_by_themselves_only_where_levels_may(daemon, exported, recompute):
    for seed in range(1, 6):
        options = {"server": daemon.address, "random_seed": seed, "recompute": recompute}
        plan = shardplan.plan(exported, (), 4, **options)
        assert not any(strategy.expert_rerun for strategy in plan.message.strategies)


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


class Reciprocal(torch.nn.Module):
    def forward(self, x):
        return x.reciprocal()


@pytest.mark.parametrize(
    ("change", "is_routed"),
    [
        (lambda layer: None, True),
        (lambda layer: setattr(layer.router, "top_k", 2), False),
        (lambda layer: setattr(layer.experts, "act_fn", torch.nn.Softmax(1)), False),
        (lambda layer: setattr(layer.experts, "act_fn", Reciprocal()), False),
    ],
    ids=["as it is", "two choices", "mixes tokens", "infinite at zero"],
)
def test_dense_experts_are_routed_only_if_the_others_add_nothing(daemon, change, is_routed):
    layer = zoo.build("transformers/llama4").model.layers[0].feed_forward
    change(layer)
    plan = shardplan.plan(layer, (torch.empty(2, 6, layer.hidden_dim),), 2, server=daemon.address)
    assert (OP in {strategy.op for strategy in plan.message.strategies}) == is_routed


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

    def no_rewrite(strategy):
        strategy.ClearField("rewrites")

    def unknown_rerun(strategy):
        strategy.expert_rerun = "all"

    verify(lambda _: None)
    for damage in (no_rewrite, other_axis, whole_ids, unknown_rerun):
        with pytest.raises(shardplan.ShardplanError, match="routed_experts"):
            verify(damage)

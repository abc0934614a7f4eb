"""Under a compute_dtype of bfloat16, transformers' float32 experts make one grouped product."""

from unittest import mock

import host_work
import pytest
import torch
import transformers
import zoo
from ranks import device_mesh

import shardplan
from shardplan import plans
from shardplan.runtime.experts import OP
from support.samples import THOROUGH

FUSED, LOOP = "aten._grouped_mm.default", "transformers.grouped_mm_fallback.default"
MIXED = {"compute_dtype": "bfloat16"}
OTHERS = ["qwen2-moe", "qwen3-moe", "gpt-oss", "deepseek-v3", "olmoe", "granite-moe", "glm4-moe"]


def mixtral():
    return zoo.build("transformers/mixtral"), zoo.batch("transformers/mixtral", 0)


def routed_experts(name):
    """With given routes, since rounding can change a router's choice. One expert gets no token."""
    model = zoo.build(f"transformers/{name}")
    experts = next(m for path, m in model.named_modules() if path.endswith(".experts"))
    torch.manual_seed(0)
    routes = torch.randint(1, experts.num_experts, (24, 2))
    rows = torch.randn(24, model.config.hidden_size, requires_grad=True)
    return experts, (rows, routes, torch.rand(24, 2, requires_grad=True))


def products(plan):
    """The ops of an earlier client's plan, or the dtypes that the experts' op multiplies in."""
    message, found = plan.message, set()
    for node in message.nodes:
        op = message.strategies[node.strategy].op
        if op == OP:
            kinds = (message.types[message.tensors[operand.tensor]] for operand in node.operands)
            found |= {kind.dtype for kind in kinds if len(kind.shape) == 3}
        elif op in (FUSED, LOOP):
            found.add(op)
    return found


def test_experts_take_no_more_launches_than_fsdp2_and_never_block_the_host(null_gpu):
    kinds = ["fsdp", *(["local"] * THOROUGH)]
    sizes = {"num_hidden_layers": 2}
    found = null_gpu.run(host_work.compare, "qwen3_moe", (8, 8), ["FSDP2", *kinds], sizes)
    for kind in kinds:
        assert 0 < found[kind].launches <= found["FSDP2"].launches
        assert found[kind].syncs == 0


def test_odd_sizes_beside_the_experts_leave_their_weights_aligned(null_gpu):
    sizes = {"num_hidden_layers": 1, "vocab_size": 101, "num_local_experts": 3, "head_dim": 6}
    sizes |= {"hidden_size": 40, "intermediate_size": 24}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    found = null_gpu.run(host_work.compare, "mixtral", (3,), ["fsdp", "local"], sizes)
    assert [work.syncs for work in found.values()] == [0, 0]


def test_the_experts_are_stored_in_float32_and_travel_in_bfloat16(daemon):
    model, batch = mixtral()
    plan = shardplan.plan(model, (), 4, batch, server=daemon.address, baseline="fsdp", **MIXED)
    experts = [t for t in plan.message.types if t.kind == t.PARAMETER and len(t.shape) == 3]
    assert {(t.stored_dtype, t.dtype) for t in experts} == {("float32", "bfloat16")}
    assert products(plan) == {"bfloat16"}


@pytest.mark.parametrize(
    ("width", "options", "dtypes"),
    [(64, {}, {"float32"}), (62, MIXED, {"float32"}), (60, MIXED, {"bfloat16", "float32"})],
)
def test_the_loop_stays_in_float32_and_for_rows_that_the_kernel_refuses(
    daemon, width, options, dtypes
):
    """The first product has twice the width."""
    model, batch = mixtral()
    model.config.intermediate_size = width
    model = transformers.MixtralForCausalLM(model.config)
    plan = shardplan.plan(model, (), 4, batch, server=daemon.address, baseline="fsdp", **options)
    assert products(plan) == dtypes


def train_beside_autocast(name):
    (experts, args), mesh = routed_experts(name), device_mesh((2, 2))
    for options in ({"baseline": "fsdp"}, {}):
        plan = shardplan.parallelize(experts, args, mesh, **options, **MIXED).plan
        assert products(plan) == {"bfloat16"}
        shardplan.check(experts, args, mesh, plan=plan, tolerance=0.03)


@pytest.mark.parametrize("name", ["mixtral", *OTHERS * THOROUGH])
def test_fused_experts_train_like_the_unsharded_model(ranks, name):
    ranks.run(train_beside_autocast, name)


def train_by_an_earlier_plan(version, product, tolerance):
    (experts, args), mesh = routed_experts("mixtral"), device_mesh((2, 2))
    with mock.patch.object(plans, "_GRAPH_VERSION", version):
        plan = shardplan.parallelize(experts, args, mesh, baseline="fsdp", **MIXED).plan
    assert products(plan) == {product}
    shardplan.check(experts, args, mesh, plan=plan, tolerance=tolerance)


@pytest.mark.parametrize("case", [(0, LOOP, 1e-4), (1, FUSED, 0.03)])
def test_an_earlier_clients_plan_keeps_its_ops_and_still_trains(ranks, case):
    ranks.run(train_by_an_earlier_plan, *case)

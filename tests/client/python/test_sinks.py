"""Attention with sinks, which models write out, runs as one op."""

import full_size
import oracle
import pytest
import torch
import transformers
import written_attention
from ranks import device_mesh, on_pair
from torch import nn

import shardplan
from shardplan import daemon as rpc
from shardplan.graph import graph_message
from shardplan.runtime.merged_attention import SINK_OP
from shardplan.v1 import planner_pb2
from support.samples import THOROUGH


class Sinks(nn.Module):
    def __init__(self, twist=None):
        super().__init__()
        self.twist, self.sinks = twist, nn.Parameter(torch.randn(4))
        self.q, self.k, self.v = (nn.Parameter(torch.randn(2, n, 10, 4)) for n in (4, 2, 2))

    def forward(self, padding):
        places = torch.arange(10)
        seen = (places <= places[:, None]) & (places > places[:, None] - 5) & padding[:, None, None]
        return written_attention.with_sinks(self.q, self.k, self.v, self.sinks, seen, self.twist)


def padding():
    """The first queries of a row see no key."""
    return torch.arange(10) >= torch.tensor([[0], [3]])


def ops_of(plan):
    return {strategy.op for strategy in plan.strategies}


@on_pair
def test_only_what_is_attention_with_sinks_is_fused(mesh):
    for twist in written_attention.FUSED + written_attention.AS_WRITTEN:
        model, plain = oracle.twins(lambda: Sinks(twist))  # noqa: B023
        sharded = shardplan.parallelize(model, (padding(),), mesh)
        ops = ops_of(sharded.plan.message)
        assert (SINK_OP in ops) == (twist in written_attention.FUSED), twist
        is_read = twist in ("weights read again", *written_attention.AS_WRITTEN)
        assert ("aten.softmax.int" in ops) == ("aten.max.dim" in ops) == is_read, twist
        oracle.assert_same_step(sharded, plain, padding())


@on_pair
def test_every_split_of_it_gives_the_same_numbers(mesh):
    names = set()
    for seed in range(1, 60 if THOROUGH else 14):
        model, plain = oracle.twins(Sinks)
        sharded = shardplan.parallelize(model, (padding(),), mesh, random_seed=seed)
        names |= {s.name for s in sharded.plan.message.strategies if s.op == SINK_OP}
        oracle.assert_same_step(sharded, plain, padding())
    assert len(names) > 4, names


def test_an_earlier_client_gets_it_as_it_is_written(daemon):
    graph = graph_message(torch.export.export(Sinks(), (padding(),)))
    for version in (1, 2):
        request = planner_pb2.PlanRequest(graph=graph, mesh=[2], max_format_version=version + 1)
        request.options.graph_version = version
        plan = rpc.call("Planner/MakePlan", request, planner_pb2.PlanResponse, daemon.address).plan
        assert (SINK_OP in ops_of(plan)) == (version == 2)


SIZES = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_experts_per_tok": 2, "use_cache": False}
MODELS = {
    "gpt_oss": {"num_key_value_heads": 2, "head_dim": 8, "num_local_experts": 4}
    | {"sliding_window": 5},
    "deepseek_v3": {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8, "first_k_dense_replace": 2},
}


def train_decoder(kind, way):
    def build():
        config = transformers.AutoConfig.for_model(kind, **SIZES, **MODELS[kind])
        return transformers.AutoModelForCausalLM.from_config(config)

    model, plain = oracle.twins(build)
    plain.set_experts_implementation("eager")  # the default has no float64
    ids = torch.arange(2 * 22).view(2, 22) * 7 % 32
    batch = {"input_ids": ids, "attention_mask": (torch.arange(22) > torch.tensor([[-1], [6]]))}
    sharded = shardplan.parallelize(model, (), device_mesh((4,)), kwargs=batch, attention=way)
    # transformers keeps its norms in float32.
    oracle.assert_same_step(sharded, plain, **batch, tolerance=1e-5)
    return sharded.plan.to_dict()["attention"]


@pytest.mark.parametrize("way", ["ring", "heads", "gather"] if THOROUGH else ["ring"])
@pytest.mark.parametrize("kind", MODELS if THOROUGH else ["gpt_oss"])
def test_models_with_sinks_or_another_value_width_train_on_a_split_sequence(ranks, kind, way):
    assert ranks.run(train_decoder, kind, way) == [way] * 4


@pytest.mark.skipif(not THOROUGH, reason="it takes seconds")
@pytest.mark.parametrize(("rows", "length", "way"), [(8, 8192, "auto"), (1, 1 << 16, "ring")])
def test_the_peak_of_gpt_oss_is_the_allocators(null_gpu, rows, length, way):
    sizes = {"num_hidden_layers": 2, "num_local_experts": 8, "vocab_size": 1024}
    peaks = null_gpu.run(full_size.peaks, "gpt-oss", (8,), rows, length, sizes, attention=way)
    assert peaks.predicted == pytest.approx(peaks.allocated, rel=0.05)

"""transformers' models over a split sequence."""

import itertools

import full_size
import measures
import oracle
import pytest
import torch
import transformers
from ranks import device_mesh
from torch import nn

import shardplan
from support.samples import THOROUGH

WAYS = ["ring", "heads", "gather"]
LENGTH, VOCABULARY = 22, 32
SIZES = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": VOCABULARY, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
WINDOW = {"sliding_window": 5}
MODELS = {
    "gpt_oss": {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2} | WINDOW,
    "gemma2": {"head_dim": 8, "attn_logit_softcapping": 0.01} | WINDOW,
    "llama": {},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "deepseek_v3": {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8, "first_k_dense_replace": 1}
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    | {"moe_intermediate_size": 8},
    "mistral": WINDOW,
}


class Loss(nn.Module):
    def __init__(self, kind):
        super().__init__()
        config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS[kind])
        self.model = transformers.AutoModelForCausalLM.from_config(config)
        with torch.no_grad():
            for parameter in self.parameters():
                parameter.add_(torch.randn_like(parameter), alpha=0.2)

    def forward(self, **batch):
        with oracle.WithoutFloat32():
            return self.model(**batch, use_cache=False).loss


def batch_of(form):
    places = torch.arange(LENGTH).expand(2, -1)
    ids = torch.arange(2 * LENGTH).view(2, LENGTH) * 7 % VOCABULARY
    return {"input_ids": ids, "labels": ids + 0} | {
        "plain": {},
        "padded": {"attention_mask": places > torch.tensor([[-1], [6]])},
        "packed": {"position_ids": places % torch.tensor([[9], [15]])},
    }[form]


def train(kind, way, form, transport):
    model, plain = oracle.twins(lambda: Loss(kind))
    plain.model.config._experts_implementation = "batched_mm"  # the one that works in float64
    batch, options = batch_of(form), {"attention": way, "transport": transport, "experts": "never"}
    sharded = shardplan.parallelize(model, (), device_mesh((4,)), kwargs=batch, **options)
    with measures.Collectives(sharded._transport) as ran:
        loss = sharded(**batch)
        loss.backward()
    oracle.assert_same(sharded, plain, [loss], [backward_of(plain(**batch))])
    summary = sharded.plan.to_dict()
    assert (summary["attention"], summary["opaque"]) == (way, [])
    return sharded.plan.message.traffic_bytes, sum(batch.bytes for batch in ran.batches)


def backward_of(loss):
    loss.backward()
    return loss


def cases():
    """Each model meets each way, form of batch and transport. Padding keeps a cap written out."""
    for (m, kind), (w, way) in itertools.product(enumerate(MODELS), enumerate(WAYS)):
        forms = ["packed", "plain"] if kind == "gemma2" else ["padded", "packed", "plain"]
        if THOROUGH or (m < 2 and way == "ring"):
            yield kind, way, forms[(m + w) % len(forms)], ["torch", "ucx"][(m + w) % 2]


@pytest.mark.parametrize("case", list(cases()), ids="-".join)
def test_the_numbers_are_unsharded_and_the_traffic_is_the_programs(ranks, case):
    planned, sent = zip(*ranks.run(train, *case), strict=True)
    assert planned[0] == round(sum(sent))


PEAKS = [("llama-8b", way) for way in WAYS] + [
    ("mixtral", "ring"),
    ("qwen3-moe", "gather"),
    ("deepseek-v3", "ring"),
    ("gpt-oss", "ring"),
    ("gpt-oss", "heads"),
]


@pytest.mark.parametrize(("name", "way"), PEAKS if THOROUGH else PEAKS[:1])
def test_the_peak_at_a_long_sequence_is_the_allocators(null_gpu, name, way):
    sizes = {"num_hidden_layers": 2, "vocab_size": 1024}
    peaks = null_gpu.run(full_size.peaks, name, (8,), 1, 1 << 17, sizes, attention=way)
    assert peaks.predicted == pytest.approx(peaks.allocated, rel=0.05)

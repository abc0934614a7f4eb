"""A sample of tests/bench/python/sweep.py, and what users of those libraries do besides."""

import copy

import pytest
import torch
import transformers
import zoo
from oracle import assert_same, assert_same_step, opaque_modules
from ranks import device_mesh, on_pair
from sweeping import disturbed, step, sweep_one, without_random_tensors

import shardplan
from support.samples import THOROUGH

TRACED = [
    *(f"transformers/{name}" for name in ("llama", "gpt2", "opt", "gemma3", "deepseek-v3")),
    *(f"transformers/{name}" for name in ("qwen3-next", "mamba", "vit", "llava")),
    *("diffusers/dit", "diffusers/unet2d", "timm/resnet", "peft/lora-llama"),
]
PARTLY_EAGER = [f"transformers/{name}" for name in ("switch", "qwen2.5-vl", "wav2vec2", "reformer")]


@pytest.mark.parametrize("name", TRACED + PARTLY_EAGER)
@on_pair
def test_an_architecture_trains_with_its_default_settings(mesh, name):
    row = sweep_one(name, mesh, seed=7)
    assert row["verdict"] == "same", row
    assert bool(row["why"]) == (name in PARTLY_EAGER), row


def sharded_and_plain(name, mesh, prepare=lambda _: None, **options):
    model, plain = disturbed(name), disturbed(name)
    prepare(model), prepare(plain)
    return shardplan.parallelize(model, (), mesh, zoo.batch(name, 0), **options), plain


def assert_alike(sharded, plain, batch):
    sharded.zero_grad(), plain.zero_grad()
    assert_same(sharded, plain, step(sharded, batch), step(plain, batch), 1e-3)


@on_pair
def test_an_adapter_can_be_disabled(mesh):
    batch = zoo.batch("peft/lora-llama", 1)
    sharded, plain = sharded_and_plain("peft/lora-llama", mesh, baseline="fsdp")
    with sharded.disable_adapter(), plain.disable_adapter(), torch.no_grad():
        assert_same_step(sharded, plain, **batch, tolerance=1e-4)
    assert_alike(sharded, plain, batch)


@on_pair
def test_whisper_draws_a_new_mask_on_each_call(mesh):
    def augment(model):
        model.config.update(
            {"apply_spec_augment": True, "mask_time_length": 2, "mask_time_prob": 0.3}
        )

    sharded, plain = sharded_and_plain("transformers/whisper", mesh, augment)
    batch = zoo.batch("transformers/whisper", 1)

    def fresh():
        return {name: tensor.clone() for name, tensor in batch.items()}

    assert_same(sharded, plain, step(sharded, fresh()), step(plain, fresh()), 1e-3)
    assert sharded(**fresh()).loss.full_tensor() != sharded(**fresh()).loss.full_tensor()


@pytest.mark.parametrize("reentrant", [False, True])
@on_pair
def test_gradient_checkpointing_recomputes_the_blocks(mesh, reentrant):
    batch = zoo.batch("transformers/llama", 1)
    sharded, plain = sharded_and_plain("transformers/llama", mesh, baseline="fsdp")
    assert not sharded.plan.to_dict()["recomputed_blocks"]
    for model in (sharded, plain):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_alike(sharded, plain, batch)
    assert len(sharded.plan.to_dict()["recomputed_blocks"]) == plain.config.num_hidden_layers
    assert opaque_modules(sharded) == []


@on_pair
def test_longrope_follows_the_length_and_leaves_the_original_alone(mesh):
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
    config = transformers.Phi3Config(
        **{"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "pad_token_id": 0},
        **{"num_hidden_layers": 1, "num_attention_heads": 4, "max_position_embeddings": 32},
        original_max_position_embeddings=8,
        rope_parameters={"rope_type": "longrope", **factors},
    )
    model = transformers.Phi3ForCausalLM(config)
    plain, short, long = copy.deepcopy(model), torch.randint(50, (2, 6)), torch.randint(50, (2, 12))
    shapes = ({1: torch.export.Dim("length")},)
    sharded = shardplan.parallelize(model, (long,), mesh, dynamic_shapes=shapes)
    torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()))
    for ids in (long, short, long[:, :10]):
        assert_same_step(sharded, plain, ids, tolerance=1e-4)


@pytest.mark.parametrize("name", ["llama", "gpt2", "vit"][: None if THOROUGH else 2])
@on_pair
def test_a_plan_for_a_meta_model_runs_the_real_one(mesh, name):
    name = f"transformers/{name}"
    batch, blank = zoo.batch(name, 0), disturbed(name).to("meta")
    blank.tie_weights()
    plain, model = disturbed(name), disturbed(name)
    with without_random_tensors():
        plan = shardplan.plan(
            blank, (), 2, {key: tensor.to("meta") for key, tensor in batch.items()}
        )
        sharded = shardplan.parallelize(model, (), mesh, batch, plan=plan)
        assert_alike(sharded, plain, zoo.batch(name, 1))
    assert sharded.plan is plan


def any_length_runs():
    model, plain = disturbed("transformers/llama"), disturbed("transformers/llama")
    shapes = ({1: torch.export.Dim("length", max=40)},)
    torch.manual_seed(0)
    ids = torch.randint(100, (2, 16))
    sharded = shardplan.parallelize(
        model,
        (ids,),
        device_mesh((4,)),
        dynamic_shapes=shapes,
        cluster="h100",
        pins={"input_ids": "RS0"},
    )
    for length in (16, 9, 40, 3, 1):
        assert_same_step(sharded, plain, torch.randint(100, (2, length)), tolerance=1e-3)


def test_any_length_runs_with_fewer_rows_than_ranks(ranks):
    ranks.run(any_length_runs)


@pytest.mark.parametrize("name", ["bert", "opt", "bart", "vit", "clip"][: None if THOROUGH else 2])
@on_pair
def test_check_is_not_alarmed_by_a_gradient_of_zero(mesh, name):
    name = f"transformers/{name}"
    assert shardplan.check(zoo.build(name), (), mesh, zoo.batch(name, 0), baseline="tp") < 1e-4


@pytest.mark.parametrize("name", ["gpt2", "bert", "llama"])
def test_a_capture_has_the_key_and_the_names_of_an_export(daemon, name):
    model, batch = zoo.build(f"transformers/{name}"), zoo.batch(f"transformers/{name}", 0)
    model.config.use_cache = False
    ours = shardplan.plan(model, (), 2, batch, server=daemon.address).message
    theirs = shardplan.plan(torch.export.export(model, (), batch), mesh=2, server=daemon.address)
    assert (ours.key, ours.names.nodes) == (theirs.message.key, theirs.message.names.nodes)

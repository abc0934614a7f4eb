"""load_pretrained, save_pretrained and generate give what transformers does without sharding."""

import functools
import json
import re
import warnings
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from fine_tuning import assert_same_weights, collate, sentences, small, thorough, with_lora
from oracle import whole
from ranks import device_mesh, on_pair

import shardplan
from support.samples import THOROUGH

PRELOAD = ["shardplan.integrations.loading", "transformers.models.mixtral.modeling_mixtral"]


def saved(model, folder, **options):
    if dist.get_rank() == 0:
        model.save_pretrained(folder, **options)
    dist.barrier()
    return folder


def sharded_meta(kind, mesh, wrap=lambda model: model, configuration=None, **options):
    with torch.device("meta"):
        model = wrap(small(kind, **configuration or {}))
    example = collate(sentences(4))
    if "Classification" in kind:
        del example["labels"]
    model.config.use_cache = False
    return shardplan.parallelize(model, (), mesh, example, **{"baseline": "fsdp"} | options)


def keys_in(folder):
    return {k for file in folder.glob("*.safetensors") for k in safetensors.torch.load_file(file)}


def load_generate_and_save(folder, kind, configuration, seed):
    source = small(kind, seed=7, **configuration)
    source.generation_config.max_new_tokens = 4
    saved(source, folder / "in", max_shard_size="4KB")
    plain = type(source).from_pretrained(folder / "in")
    options = {"baseline": None, "random_seed": seed}
    mesh = device_mesh((2, dist.get_world_size() // 2))
    model = sharded_meta(kind, mesh, configuration=configuration, **options)
    shardplan.load_pretrained(model, folder / "in")
    assert_same_weights(model, plain, 0)
    batch = collate(sentences(4))
    torch.testing.assert_close(whole(model(**batch).loss), plain(**batch).loss)
    prompt = batch["input_ids"][:, :3]
    for settings in ({}, {"num_beams": 2}, {"do_sample": True}):
        torch.manual_seed(0)
        expected = plain.generate(prompt, **settings)
        torch.manual_seed(dist.get_rank())
        assert torch.equal(model.eval().generate(prompt, **settings), expected)
    with mock.patch("shardplan.integrations.generating.free_bytes", return_value=1 << 30):
        assert torch.equal(model.generate(prompt), plain.generate(prompt))
    model.save_pretrained(folder / "out")
    assert keys_in(folder / "out") == keys_in(folder / "in")
    assert_same_weights(type(plain).from_pretrained(folder / "out"), plain, 0)
    torch.testing.assert_close(whole(model.train()(**batch).loss), plain(**batch).loss)


MODELS = [
    # Its files have a tensor for each expert, and other names.
    ("MixtralForCausalLM", {"tie_word_embeddings": True}),
    ("LlamaForCausalLM", {}),
    ("GPT2LMHeadModel", {}),
    ("T5ForConditionalGeneration", {}),
]


@pytest.mark.parametrize(("kind", "configuration"), MODELS if THOROUGH else MODELS[:1])
def test_a_meta_model_loads_generates_and_saves(ranks, pair, tmp_path, kind, configuration):
    pool = ranks if THOROUGH else pair
    pool.run(load_generate_and_save, tmp_path, kind, configuration, len(kind))


def use_in_stages(folder, adapts):
    configuration = {"num_hidden_layers": 2, "tie_word_embeddings": True}
    plain = small("LlamaForCausalLM", seed=7, **configuration)
    sources = [saved(plain, folder / "in")]
    wrap = functools.partial(with_lora, init_lora_weights=False) if adapts else lambda model: model
    plain = wrap(plain)
    sources += [saved(plain, folder / "adapter")] if adapts else []
    mesh = device_mesh((2, dist.get_world_size() // 2))
    cut = [path for path, _ in plain.named_modules() if path.endswith("layers.1")]
    options = {"pipeline": 2, "cut": cut} | ({} if mesh.size() > 2 else {"baseline": None})
    model = sharded_meta("LlamaForCausalLM", mesh, wrap, configuration, **options)
    assert model.state_dict().keys() < plain.state_dict().keys()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "shardplan")
        for source in sources:
            shardplan.load_pretrained(model, source)
    batch = collate(sentences(4))
    torch.testing.assert_close(shardplan.step(model, **batch), plain(**batch).loss)
    prompt = {"input_ids": batch["input_ids"][:, :3], "max_new_tokens": 3}
    assert torch.equal(model.generate(**prompt), plain.generate(**prompt))
    model.save_pretrained(folder / "out")
    written, read = (
        safetensors.torch.load_file(*path.glob("*.safetensors"))
        for path in (folder / "out", sources[-1])
    )
    torch.testing.assert_close(written, read, atol=0, rtol=0)
    with pytest.raises(shardplan.InputError, match="one stage's"):
        model.save_pretrained(folder / "out", state_dict=model.state_dict())


@pytest.mark.parametrize("adapts", [False, pytest.param(True, marks=thorough)])
def test_a_pipelined_model_loads_generates_and_saves(ranks, pair, tmp_path, adapts):
    (ranks if THOROUGH else pair).run(use_in_stages, tmp_path, adapts)


@thorough
@on_pair
def test_a_model_whose_method_takes_no_state_dict_is_saved_whole(mesh, tmp_path):
    import diffusers

    plain = diffusers.VQModel(block_out_channels=(4,), norm_num_groups=2, num_vq_embeddings=4)
    model = shardplan.parallelize(plain, (torch.ones(2, 3, 4, 4),), mesh, baseline="fsdp")
    model.save_pretrained(tmp_path)
    assert_same_weights(diffusers.VQModel.from_pretrained(tmp_path), plain, 0)


@thorough
@on_pair
def test_old_files_of_a_base_model_fill_one_with_a_new_head(mesh, tmp_path):
    source = small("BertModel", seed=7)
    if dist.get_rank() == 0:
        state = {k.replace("Norm.weight", "Norm.gamma"): t for k, t in source.state_dict().items()}
        torch.save(state | {"stray": torch.ones(1)}, tmp_path / "pytorch_model.bin")
    dist.barrier()
    model = sharded_meta("BertForSequenceClassification", mesh)
    with pytest.warns(UserWarning) as caught:
        shardplan.load_pretrained(model, tmp_path)
    lacks, has = (str(warning.message) for warning in caught)
    assert "lacks classifier.bias, classifier.weight," in lacks and "has stray," in has
    assert_same_weights(model.bert, source, 0)


@thorough
@on_pair
def test_adapters_load_over_their_base_and_ranks_generate_their_own_rows(mesh, tmp_path):
    import peft

    def adapted(model):
        return with_lora(model, init_lora_weights=False, modules_to_save=["norm"])

    base = small("LlamaForCausalLM", seed=7)
    saved(base, tmp_path / "base")
    plain = adapted(base).eval()
    model = sharded_meta("LlamaForCausalLM", mesh, adapted, batch="local").eval()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "shardplan")
        shardplan.load_pretrained(model, tmp_path / "base")
        shardplan.load_pretrained(model, saved(plain, tmp_path / "adapter"))
    assert_same_weights(model, plain, 0)
    rank = dist.get_rank()
    prompt = {"input_ids": sentences(2)[rank][None], "max_new_tokens": 2 + 3 * rank}
    assert torch.equal(model.generate(**prompt), plain.generate(**prompt))
    model.save_pretrained(tmp_path / "out")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    assert_same_weights(peft.PeftModel.from_pretrained(base, tmp_path / "out"), plain, 0)


def resident_bytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


@thorough
@on_pair
def test_loading_takes_little_memory_besides_the_shards(mesh, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 8}
    saved(small("LlamaForCausalLM", **sizes).bfloat16(), tmp_path)
    model = sharded_meta("LlamaForCausalLM", mesh, configuration=sizes)
    load = shardplan.load_pretrained
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes("VmRSS")
    load(model, tmp_path)
    assert resident_bytes("VmHWM") - before < (tmp_path / "model.safetensors").stat().st_size / 3


@on_pair
def test_wrong_files_are_refused_on_all_ranks(mesh, tmp_path):
    model = sharded_meta("LlamaForCausalLM", mesh, configuration={"tie_word_embeddings": True})

    def refused(text, source, damage=None, **options):
        folder = saved(source, tmp_path / text.strip("'"), **options)
        if damage and dist.get_rank() == 0:
            damage(folder)
        dist.barrier()
        with pytest.raises(shardplan.InputError, match=text):
            shardplan.load_pretrained(model, folder)

    def quantise(folder):
        (folder / "config.json").write_text(json.dumps({"quantization_config": {}}))

    right = small("LlamaForCausalLM", tie_word_embeddings=True)
    refused("are tied in the model", small("LlamaForCausalLM"))
    refused("has shape", small("LlamaForCausalLM", intermediate_size=24, tie_word_embeddings=True))
    refused("for another model", small("BertModel"))
    refused("wrap the model with peft", with_lora(small("LlamaForCausalLM")))
    refused("is quantised", right, quantise)
    refused("is damaged", right, lambda folder: (folder / "model.safetensors").write_text("x"))
    refused("00002-of", right, lambda f: next(f.glob("*00002-of*")).unlink(), max_shard_size="4KB")
    with pytest.raises(shardplan.InputError, match="is no folder"):
        shardplan.load_pretrained(model, tmp_path / "nowhere")
    with pytest.raises(shardplan.ShardplanError, match="cannot save"):
        model.save_pretrained(tmp_path / "is damaged" / "config.json")
    with pytest.raises(shardplan.InputError, match="every rank must call"):
        model.generate() if dist.get_rank() else model.save_pretrained(tmp_path / "alone")

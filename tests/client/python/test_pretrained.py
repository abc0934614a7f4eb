"""load_pretrained, save_pretrained and generate give what transformers does without sharding."""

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
from fine_tuning import assert_same_weights, collate, sentences, small, with_lora
from oracle import whole
from ranks import device_mesh, on_pair

import shardplan
from support.samples import THOROUGH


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
    model = sharded_meta(kind, device_mesh((2, 2)), configuration=configuration, **options)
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


MODELS = [
    # Its files have a tensor for each expert, and other names.
    ("MixtralForCausalLM", {"tie_word_embeddings": True}),
    ("LlamaForCausalLM", {}),
    ("GPT2LMHeadModel", {}),
    ("T5ForConditionalGeneration", {}),
]


@pytest.mark.parametrize(("kind", "configuration"), MODELS if THOROUGH else MODELS[:1])
def test_a_meta_model_loads_generates_and_saves(ranks, tmp_path, kind, configuration):
    ranks.run(load_generate_and_save, tmp_path, kind, configuration, len(kind))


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


@pytest.mark.skipif(not THOROUGH, reason="set SHARDPLAN_THOROUGH=1")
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

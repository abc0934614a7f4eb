"""`hf:FOLDER` as a graph, from a config.json alone."""

import json
import re
import sys

import pytest
import torch
import transformers
from torch.distributed.tensor import Replicate, Shard
from torch.utils.flop_counter import FlopCounterMode

import shardplan
from shardplan.huggingface.graphs import Question, packed_graph

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 96}
LLAMA = SIZES | {"model_type": "llama", "num_attention_heads": 4, "num_key_value_heads": 2}
WIDE = LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16}
WIDE |= {"num_key_value_heads": 16, "dtype": "bfloat16"}
BERT = SIZES | {"model_type": "bert", "num_attention_heads": 4}
GPT2 = {"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 16}
T5 = {"model_type": "t5", "d_model": 32, "d_ff": 64, "num_layers": 1, "decoder_start_token_id": 0}
ROWS, LENGTH = 4, 16


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def folder_with(config, tmp_path):
    (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    return tmp_path


def graph_file(config, tmp_path, rows=ROWS, length=LENGTH, inference=False, any_batch=False):
    question = Question(rows, length, inference, any_batch)
    packed = packed_graph(str(folder_with(config, tmp_path)), question, use_cache=True)
    (tmp_path / "graph.pb").write_bytes(packed)
    return tmp_path / "graph.pb"


def test_a_folder_gets_the_plan_that_python_makes_for_its_model(daemon, tmp_path):
    graph_file(LLAMA | {"dtype": "bfloat16"}, tmp_path)  # the tutorial's test starts without one
    graph = f"hf:{tmp_path}"
    sizes = "--batch", ROWS, "--length", LENGTH
    python = {"SHARDPLAN_PYTHON": sys.executable}
    file = tmp_path / "plan.json"
    printed = daemon.cli.json("plan", graph, *sizes, "--devices", 4, "-o", file, env=python)

    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(tmp_path, use_cache=False)
        model = transformers.AutoModelForCausalLM.from_config(config).train()
        batch = {k: torch.empty(ROWS, LENGTH, dtype=torch.long) for k in ("input_ids", "labels")}
    own = shardplan.plan(model, kwargs=batch, devices=4, server=daemon.address).to_dict()
    assert len(own["meshes"]) > 1
    for key in ("key", "meshes", "scheme", "mfu", "tokens_per_second", "parameters"):
        assert own[key] == printed[key]

    repeat = daemon.cli("verify", graph, file, *sizes, env=python | {"PYTHONVERBOSE": "1"})
    assert "The plan is valid" in repeat.stdout
    assert "import 'hashlib'" in repeat.stderr
    assert "import 'torch" not in repeat.stderr


@pytest.mark.parametrize(
    ("config", "task"),
    [
        (BERT, "MaskedLM"),
        (BERT | {"architectures": ["BertForSequenceClassification"]}, "SequenceClassification"),
        (LLAMA, "CausalLM"),
    ],
)
def test_useful_flops_are_those_that_pytorch_counts(cli, tmp_path, config, task):
    made = cli.json(
        "plan",
        graph_file(config, tmp_path),
        "--mesh",
        2,
        "--microbatches",
        3,
        "--recompute",
        "always",
    )
    model = getattr(transformers, f"AutoModelFor{task}").from_config(
        transformers.AutoConfig.from_pretrained(tmp_path), attn_implementation="eager"
    )
    tokens = torch.zeros(ROWS, LENGTH, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        model(tokens, labels=tokens[:, 0] if "Sequence" in task else tokens).loss.backward()
    # Two products in each of three passes and two layers. A causal mask hides half.
    hidden = (task == "CausalLM") * 2 * 3 * 2 * (2 * ROWS * LENGTH * LENGTH * 32) / 2
    assert made["useful_flops"] == pytest.approx(3 * (counter.get_total_flops() - hidden), rel=1e-3)
    seconds = made["step_seconds"] + made["update_seconds"]
    assert made["tokens_per_second"] == pytest.approx(3 * ROWS * LENGTH / seconds)


@pytest.mark.parametrize("config", [GPT2, T5])
def test_a_model_has_its_loss_only_in_training(cli, tmp_path, config):
    trained = cli.json("plan", graph_file(config, tmp_path), "--mesh", 2)
    assert trained["tensors"]["labels"]["shape"] == [ROWS, LENGTH]
    graph = graph_file(config, tmp_path, inference=True)
    forward = cli.json("plan", graph, "--mesh", 2, "--inference")
    assert "labels" not in forward["tensors"]
    assert trained["useful_flops"] == pytest.approx(3 * forward["useful_flops"])


def test_a_symbolic_batch_may_have_one_row(cli, tmp_path):
    graph = graph_file(LLAMA, tmp_path, rows=1, any_batch=True)
    assert cli.json("plan", graph, "--mesh", 2)["tensors"]["input_ids"]["shape"] == [1, LENGTH]


@pytest.mark.parametrize(
    ("config", "rows", "length", "words", "degree"),
    [
        (WIDE | {"model_type": "mixtral"}, 4, 2048, "--mesh 4", "expert"),
        (WIDE, 1, 32768, "--mesh 2x2", "context"),
        (WIDE, 2, 2048, "--mesh 2x2 --pipeline 2 --microbatches 8", "pipeline"),
    ],
)
def test_other_trainers_get_each_degree(cli, tmp_path, config, rows, length, words, degree):
    graph = graph_file(config, tmp_path, rows, length)
    profile = tmp_path / "profile.json"
    profile.write_text('{"devices_per_host": 2, "between_hosts": {"bytes_per_second": 1e9}}')
    wanted = "--flags-for", "megatron", "--flags-for", "torchtitan", "--cluster", profile
    trainers = cli.json("plan", graph, *words.split(), *wanted)["trainers"]
    for name, advice in trainers.items():
        flags = dict(line.partition(" ")[::2] for line in advice["flags"])
        (size,) = (
            int(value)
            for flag, value in flags.items()
            if re.fullmatch(rf"--(parallelism\.)?{degree}(-model)?.parallel.(size|degree)", flag)
        )
        assert size > 1
        assert f"{degree[0].upper()}P {size}" in advice["scheme"]
        if (name, degree) == ("megatron", "pipeline"):
            layout = flags["--pipeline-model-parallel-layout"]
            assert sum(map(int, re.findall(r"t\*(\d+)", layout))) == WIDE["num_hidden_layers"]
            assert (layout.count("|") + 1) % size == 0


def test_a_changed_config_or_a_damaged_entry_is_captured_again(tmp_path):
    first = graph_file(LLAMA, tmp_path).read_bytes()
    (entry,) = (tmp_path / "cache/shardplan/graphs").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert graph_file(LLAMA, tmp_path).read_bytes() == first
    assert len(graph_file(LLAMA | {"num_hidden_layers": 1}, tmp_path).read_bytes()) < len(first)


def test_what_a_config_has_and_the_plan_lacks_is_a_warning_each_time(tmp_path, capsys):
    plain = LLAMA | {"num_hidden_layers": 0, "architectures": ["LlamaForCausalLM"]}
    graph_file(plain | {"quantization_config": None}, tmp_path)
    assert "shardplan:" not in capsys.readouterr().err
    odd = {"quantization_config": {"bits": 4}, "architectures": ["LlamaForQuestionAnswering"]}
    for _ in range(2):
        graph_file(plain | odd, tmp_path)
        said = capsys.readouterr().err
        assert "quantization_config is not applied" in said
        assert "for LlamaForCausalLM, and not for the 'LlamaForQuestionAnswering'" in said


def test_code_that_a_config_names_is_never_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    remote = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    with pytest.raises(shardplan.InputError, match="code of its own, which is never run"):
        graph_file(remote | {"model_type": "unheard_of"}, tmp_path)
    kernels = dict.fromkeys(("attn_implementation", "_attn_implementation_internal"), "no kernel")
    plain = graph_file(LLAMA, tmp_path).read_bytes()
    assert graph_file(LLAMA | remote | kernels, tmp_path).read_bytes() == plain
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{", "config.json is no JSON"),
        ("[]", 'no "model_type"'),
        (LLAMA | {"model_type": "LLaMA"}, "Did you mean 'llama'"),
        (LLAMA | {"vocab_size": "96"}, "'vocab_size' expected int"),
        (GPT2 | {"n_positions": 8}, "--length 16: the model has only 8 positions"),
        (GPT2 | {"n_head": 5}, "transformers cannot make this model"),
    ],
)
def test_a_bad_config_is_refused(tmp_path, config, message):
    with pytest.raises(shardplan.InputError, match=message):
        graph_file(config, tmp_path)


def test_what_is_missing_is_named(cli, models, tmp_path):
    words = "plan", f"hf:{tmp_path}", "--mesh", 2, "--batch", 2, "--length", 8
    python = {"SHARDPLAN_PYTHON": sys.executable}
    assert f"cannot read {tmp_path}/config.json" in cli.error(*words, env=python)
    assert "--length TOKENS" in cli.error(*words[:-2], status=2)
    assert "Set SHARDPLAN_PYTHON" in cli.error(*words, env={"SHARDPLAN_PYTHON": "/no/python"})
    bare = folder_with(LLAMA, tmp_path) / "python"
    bare.write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
    bare.chmod(0o755)
    assert "pip install" in cli.error(*words, env={"SHARDPLAN_PYTHON": str(bare)})


def test_pins_may_be_placements(daemon):
    pins = {"weight": [Replicate(), Shard(1)], "bias": (Shard(0), Shard(0))}
    asked = {"model": torch.nn.Linear(8, 8), "args": (torch.ones(4, 8),), "server": daemon.address}
    made = shardplan.plan(mesh=(2, 2), pins=pins, **asked).to_dict()
    assert made["parameters"] == {"weight": "RS1", "bias": "S01"}
    made = shardplan.plan(mesh=2, pins={"weight": Replicate(), "bias": Shard(0)}, **asked).to_dict()
    assert made["parameters"] == {"weight": "RR", "bias": "S0"}
    with pytest.raises(shardplan.InputError, match="either mesh"):
        shardplan.plan(mesh=2, devices=2, **asked)


def test_a_deep_mixture_searches_only_the_meshes_near_its_best(daemon, tmp_path):
    config = WIDE | {"model_type": "mixtral", "num_hidden_layers": 24}
    graph = graph_file(config, tmp_path, rows=64, length=8192)
    made = daemon.cli.json("plan", graph, "--devices", 64)
    meshes = {tuple(each["mesh"]) for each in made["meshes"]}
    assert (8, 8) in meshes
    left_out = {(64,), (32, 2), (2, 32)} - meshes
    assert left_out, made["meshes"]
    for mesh in left_out:
        other = daemon.cli.json("plan", graph, "--mesh", "x".join(map(str, mesh)))
        assert made["step_seconds"] <= 1.01 * other["step_seconds"]
    assert made["lower_bound_seconds"] > 0

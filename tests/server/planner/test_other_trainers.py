"""plan --flags-for"""

import json
import math

import pytest

NAMES = ("torchtitan", "torchtitan-0.2", "megatron", "deepspeed")
ROWS, LENGTH, DEVICES = 64, 1024, 4


def values_of(advice):
    return dict(line.partition(" ")[::2] for line in advice["flags"])


@pytest.mark.parametrize(("memory", "microbatches"), [("60GiB", 1), ("12GiB", 2)])
def test_the_flags_are_those_of_a_plan_that_fits(cli, models, memory, microbatches):
    job = "plan", models / "gpt2.pt2", "--compute-dtype", "bfloat16", "--microbatches", microbatches
    wanted = [word for name in NAMES for word in ("--flags-for", name)]
    ours = cli.json(*job, "--mesh", DEVICES, "--memory", memory, *wanted)
    trainers, plans = ours["trainers"], {}
    for name, advice in trainers.items():
        plans[name] = cli.json(*job, *advice["priced_as"].split())
        assert plans[name]["step_seconds"] == advice["step_seconds"]
        assert plans[name]["peak_bytes"] <= advice["peak_bytes"] <= int(memory[:-3]) << 30
        seconds = [made["step_seconds"] + made["update_seconds"] for made in (advice, ours)]
        assert advice["extra_time"] == pytest.approx(seconds[0] / seconds[1] - 1)
        assert bool(plans[name]["recomputed_blocks"]) == (memory == "12GiB")
    rows = ROWS * microbatches

    for name in NAMES[:2]:
        flags = values_of(trainers[name])
        degrees = {k.split(".")[1]: int(v) for k, v in flags.items() if k.endswith("_degree")}
        assert math.prod(degrees.values()) == DEVICES
        data = degrees["data_parallel_replicate_degree"] * degrees["data_parallel_shard_degree"]
        if name == "torchtitan":
            assert int(flags["--training.num_tokens_per_train_step"]) == rows * LENGTH
            local = int(flags["--training.num_tokens_per_microbatch_per_dp_rank"]) / LENGTH
            assert ("activation-checkpoint:none" in flags) != bool(plans[name]["recomputed_blocks"])
        else:
            local = int(flags["--training.local_batch_size"])
        assert local * data == ROWS

    flags = values_of(trainers["megatron"])
    data = DEVICES // int(flags["--tensor-model-parallel-size"])
    assert (int(flags["--micro-batch-size"]) * data, int(flags["--global-batch-size"])) == (
        ROWS,
        rows,
    )
    assert int(flags.get("--recompute-num-layers", 0)) == len(
        plans["megatron"]["recomputed_blocks"]
    )
    assert "--bf16" in flags

    config = json.loads("\n".join(trainers["deepspeed"]["flags"]))
    data = DEVICES // config.get("tensor_parallel", {}).get("autotp_size", 1)
    assert config["train_micro_batch_size_per_gpu"] * data == ROWS
    assert config["gradient_accumulation_steps"] == microbatches
    is_sharded = "S" in "".join(plans["deepspeed"]["parameters"].values())
    assert (config["zero_optimization"]["stage"] > 0) == is_sharded


def test_a_trainer_that_cannot_split_the_batch_says_so(cli, models):
    words = "plan", models / "gpt2.pt2", "--mesh", 3, "--flags-for", "DeepSpeed"
    assert cli.json(*words)["trainers"] == {"deepspeed": None}
    assert "With DeepSpeed: no setting" in cli(*words).stdout


@pytest.mark.parametrize(
    ("model", "words", "status", "message"),
    [
        ("gpt2", "--flags-for nemo", 2, "write torchtitan"),
        ("gpt2", "--flags-for megatron --inference", 2, "neither --inference"),
        ("mlp", "--flags-for megatron", 1, "for language models"),
    ],
)
def test_what_has_no_flags_is_refused(cli, models, model, words, status, message):
    graph = models / f"{model}.pt2"
    assert message in cli.error("plan", graph, "--mesh", 2, *words.split(), status=status)

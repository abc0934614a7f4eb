"""The examples and `shardplan calibrate`, run as their users run them."""

import json
import os
import re
import socket
import subprocess
import sys

import pytest
import torch
import transformers
from ranks import device_mesh

import shardplan
from support.programs import ROOT

PRETRAINED = "distilbert/distilgpt2"
TEXT = "A plan says how to shard every tensor, and where to redistribute it. " * 4
RANK_PROGRAM = """
import os, torch, shardplan
from torch.distributed.device_mesh import init_device_mesh
model, x = torch.nn.Linear(512, 512).double(), torch.ones(1024, 512).double()
mesh = init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),))
os.environ["SHARDPLAN_SERVER"] = "unix:" + os.environ["PLAN_FILE"] + ".none"
print("error", shardplan.check(model, (x,), mesh, plan=os.environ["PLAN_FILE"], steps=1))
torch.distributed.destroy_process_group()
"""


@pytest.fixture
def environment(daemon):
    return os.environ | {
        "SHARDPLAN_SERVER": daemon.address,
        "PYTHONPATH": str(ROOT / "client/python"),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def run(command, environment):
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


@pytest.fixture(scope="module")
def tokenizer():
    try:
        return transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    except OSError as error:
        pytest.skip(f"{PRETRAINED} cannot be downloaded: {error}")


def pretrained_losses(ids):
    model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED)
    batch = {"input_ids": ids, "labels": ids, "use_cache": False}
    sharded = shardplan.parallelize(model, (), device_mesh((2,)), batch, memory="1GiB")
    with torch.no_grad():
        return sharded(**batch).loss.full_tensor().item(), model(**batch).loss.item()


def test_a_pretrained_model_gives_its_usual_loss(pair, tokenizer):
    ids = torch.tensor(tokenizer.encode(TEXT)[:32]).view(2, 16)
    for sharded, usual in pair.run(pretrained_losses, ids):
        assert sharded == pytest.approx(usual, rel=1e-5)


def test_the_fine_tuning_example_learns_and_saves(tokenizer, environment, tmp_path):
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, n_positions=32)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "text").write_text("plan " * 64)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    paths = [f"--{name}={tmp_path / name}" for name in ("model", "text", "checkpoint")]
    example = [ROOT / "client/examples/finetune.py", *paths, "--steps=8", "--length=8"]
    printed = run([*torchrun, *address, *example], environment)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert len(losses) == 8
    assert losses[-1] < losses[0] - 0.02
    assert (tmp_path / "checkpoint/.metadata").exists()


def test_ranks_train_by_the_c_launchers_plan(build_dir, environment, tmp_path):
    model, x = torch.nn.Linear(512, 512).double(), torch.ones(1024, 512).double()
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    launcher = [build_dir / "client/examples/launcher", tmp_path / "model.pt2", "2"]
    command = [*launcher, tmp_path / "plan.json", sys.executable, "-c", RANK_PROGRAM]
    printed = run(command, environment | {"MASTER_PORT": free_port()})
    assert printed.count("error") == 2
    failed = subprocess.run([*launcher, tmp_path / "plan.json", "false"], env=environment)
    assert failed.returncode == 1


def test_a_calibrated_profile_is_planned_with(cli, models, tmp_path):
    path, python = tmp_path / "profile.json", {"SHARDPLAN_PYTHON": sys.executable}
    profile = cli.json("calibrate", "--device", "cpu", "-o", path, env=python)
    assert json.loads(path.read_text()) == profile
    cli("plan", models / "mlp.pt2", "--mesh", "2", "--cluster", path, "-o", tmp_path / "plan.json")
    planned = shardplan.Plan.load(tmp_path / "plan.json").message.cluster
    assert planned.float32_flops == profile["float32_flops"]
    assert planned.attention_efficiency == profile["attention_efficiency"]
    assert planned.within_host.bytes_per_second == profile["within_host"]["bytes_per_second"]
    assert "SHARDPLAN_PYTHON" in cli.error(
        "calibrate", env={"SHARDPLAN_PYTHON": str(tmp_path / "no")}
    )

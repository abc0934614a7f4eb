"""Plan.to_dict gives the keys and values that `shardplan plan --json` prints."""

from pathlib import Path
from typing import Any
from unittest import mock

import pytest
import torch
from constructs import Stack
from google.protobuf import json_format
from torch import nn

import shardplan
from shardplan import daemon as daemon_client
from support.programs import Cli


def shared_summary(cli: Cli, folder: Path, *words: Any) -> Any:
    printed = cli.json("plan", *words, "-o", folder / "plan.json")
    assert shardplan.Plan.load(folder / "plan.json").to_dict() == printed
    return printed


@pytest.mark.parametrize(
    ("key", "model", "words"),
    [
        ("redistributions", "tiny-with-weights", "--mesh 2x3 --random-seed 1"),
        ("best_baseline", "mlp", "--mesh 2x2"),
        ("optimizer_state_dtype", "mlp", "--mesh 2 --parameter-dtype bfloat16"),
        ("recomputed_blocks", "t5-small", "--mesh 2 --baseline fsdp --recompute always"),
        ("pipeline", "t5-small", "--mesh 2x2 --pipeline 2 --microbatches 4 --schedule zbv"),
        ("candidates", "gpt2-dynamic", "--mesh 2 --global-batch 4"),
        ("guards", "gpt2-dynamic", "--mesh 2"),
        ("chunks", "gpt2", "--mesh 4 --inference --memory 2GiB"),
        ("chunks", "attention-eager", "--mesh 1 --inference --memory 100MiB"),
    ],
)
def test_the_summaries_agree_on_a_plan_that_has(cli, models, tmp_path, key, model, words):
    assert shared_summary(cli, tmp_path, models / f"{model}.pt2", *words.split())[key]


class WithoutARule(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch._standard_gamma(x.abs())


def test_the_summaries_agree_on_opaque_parts_and_fallbacks(daemon, tmp_path):
    model = nn.Sequential(Stack(["StraightThrough", "BranchOnBatch"]), WithoutARule()).double()
    with mock.patch.object(daemon_client, "call", wraps=daemon_client.call) as call:
        shardplan.plan(model, (torch.ones(4, 8).double(),), 2, server=daemon.address)
    (tmp_path / "graph.json").write_text(json_format.MessageToJson(call.call_args.args[1].graph))
    summary = shared_summary(daemon.cli, tmp_path, tmp_path / "graph.json", "--mesh", 2)
    assert len(summary["opaque"]) == 2
    assert summary["fallbacks"] == ["_standard_gamma"]

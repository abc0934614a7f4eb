"""Plans without a process group: asking for them, and their files."""

import copy
import json

import pytest
import torch
from torch import nn

import shardplan
from shardplan import daemon as daemon_client


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.fused, self.down = nn.Linear(16, 64), nn.Linear(32, 16)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        gate, value = self.fused(x).chunk(2, -1)
        with torch.no_grad():
            self.calls += 1
        return self.down(gate.sigmoid() * value), value.max(-1).values


@pytest.fixture(scope="module")
def program():
    return torch.export.export(Gated(), (torch.randn(8, 16),))


def stable(summary):
    return {key: summary[key] for key in summary.keys() - {"cached", "planning_seconds"}}


def test_an_export_and_its_archive_get_one_plan(program, daemon, tmp_path):
    torch.export.save(program, tmp_path / "gated.pt2")
    plan = shardplan.plan(program, mesh=(2, 2), pins={"x": "S0S1"}, server=daemon.address)
    arguments = ("--mesh", "2x2", "--pin", "x=S0S1", "-o", tmp_path / "plan.json")
    printed = daemon.cli.json("plan", tmp_path / "gated.pt2", *arguments)
    assert printed["cached"]
    assert stable(plan.to_dict()) == stable(printed)
    assert shardplan.Plan.load(tmp_path / "plan.json").to_dict() == printed


def test_the_cli_verifies_a_plan_saved_from_python(program, daemon, tmp_path):
    torch.export.save(program, tmp_path / "gated.pt2")
    plan = shardplan.plan(program, mesh=4, random_seed=3, server=daemon.address)
    plan.save(tmp_path / "plan.json")
    assert daemon.cli("verify", tmp_path / "gated.pt2", tmp_path / "plan.json").returncode == 0
    assert shardplan.Plan.load(tmp_path / "plan.json").message == plan.message


def test_a_meta_model_has_the_key_of_the_real_one(daemon):
    model, x = Gated(), torch.randn(8, 16)
    real = shardplan.plan(model, (x,), "2x2", server=daemon.address)
    blank = shardplan.plan(copy.deepcopy(model).to("meta"), (x,), (2, 2), server=daemon.address)
    assert real.to_dict()["key"] == blank.to_dict()["key"]


def test_a_private_daemon_starts_when_none_is_named(program):
    shardplan.plan(program, mesh=3)
    assert shardplan.plan(program, mesh=3).to_dict()["cached"]


def test_without_a_daemon_the_error_says_how_to_get_one(program, monkeypatch):
    monkeypatch.setattr(daemon_client, "find_program", lambda _: None)
    with pytest.raises(shardplan.DaemonUnavailableError, match=r"SHARDPLAN_SERVER.*dev build"):
        shardplan.plan(program, mesh=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mesh": "2x"}, "not a mesh"),
        ({"mesh": None}, "not a mesh"),
        ({"memory": "lots"}, "not a size"),
        ({"pins": ["x=S0R"]}, "pins must be a dict"),
        ({"pins": {"nothing": "S0R"}}, "nothing"),
        ({"pins": {"x": "S0RR"}}, "S0RR"),
        ({"recompte": "always"}, "did you mean 'recompute'"),
        ({"recompute": "sometimes"}, "sometimes"),
        ({"microbatches": -1}, "microbatches"),
        ({"cluster": "missing/profile.json"}, "missing/profile.json"),
        ({"memory": 1024}, "no plan fits"),
    ],
)
def test_a_bad_option_is_named(program, daemon, options, message):
    with pytest.raises(shardplan.ShardplanError, match=message):
        shardplan.plan(program, **{"mesh": 2, "server": daemon.address, **options})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "cannot read the plan"),
        ('{"key": "00"}', 'no "plan" key'),
        ('{"plan": {"mesh": "wide"}}', "mesh"),
        (json.dumps({"plan": {"format_version": 4}}), "upgrade"),
    ],
)
def test_a_bad_plan_file_is_refused(tmp_path, text, message):
    (tmp_path / "plan.json").write_text(text)
    with pytest.raises(shardplan.InputError, match=message):
        shardplan.Plan.load(tmp_path / "plan.json")

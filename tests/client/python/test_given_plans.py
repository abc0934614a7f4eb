"""A plan that was made earlier, or from an export, runs the model as it is now or is refused."""

import pickle
from pathlib import Path
from unittest import mock

import pytest
import torch
from constructs import Layer, Stack
from oracle import assert_same_step, rows, twins
from ranks import on_pair
from torch import nn

import shardplan


def from_export(model, x):
    return shardplan.plan(torch.export.export(model, (x,)), mesh=2)


@on_pair
def test_a_version_1_plan_still_runs(mesh):
    plan = shardplan.Plan.load(Path(__file__).parents[2] / "data/version-1/from-python.plan")
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 8))
    assert shardplan.check(model.double(), (rows(4, 8),), mesh, plan=plan) < 1e-9
    as_version_1 = pickle.dumps(plan, 2).replace(b"shardplan.plans\n", b"shardplan.planning\n")
    assert b"shardplan.planning" in as_version_1
    assert pickle.loads(as_version_1).message == plan.message


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", ["recomputed", "chunked"])
@on_pair
def test_each_formats_plans_run_without_a_daemon(mesh, version, name):
    def stack():
        layers = [nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8)) for _ in range(3)]
        return nn.Sequential(*layers)

    plan = shardplan.Plan.load(Path(__file__).parents[2] / f"data/version-{version}/{name}.plan")
    assert plan.message.format_version == version
    assert plan.message.recomputed_blocks or plan.message.chunking.regions
    (model, plain), x = twins(stack), rows(64, 8)
    with (
        mock.patch("shardplan.daemon.call", side_effect=AssertionError),
        torch.set_grad_enabled(name == "recomputed"),
    ):
        assert_same_step(shardplan.parallelize(model, (x,), mesh, plan=plan), plain, x)


@on_pair
def test_a_program_that_leaves_a_gradient_out_does_not_run(mesh):
    (model, _), x = twins(CastsAWeight), rows(4, 8)
    plan = shardplan.plan(model, (x,), 2, baseline="fsdp")
    backward = plan.message.program.backward
    backward.remove(next(a for a in backward if a.kind == a.START_REDUCTION))
    with pytest.raises(shardplan.ShardplanError, match="leaves a parameter out"):
        shardplan.parallelize(model, (x,), mesh, plan=plan)(x)


class CastsWithoutGradients(Layer):
    def forward(self, x):
        h = self.a(x)
        with torch.no_grad():
            mean = h.to(h.dtype).mean()
        return self.b(h + mean)


@on_pair
def test_a_plan_from_an_export_is_refused_where_that_loses_something(mesh):
    x = rows(4, 8)
    for model, lost in [
        (Stack(["StraightThrough"]).double(), "_RoundThrough"),
        (CastsWithoutGradients().double(), "gradient of 'linear'"),
    ]:
        with pytest.raises(shardplan.InputError, match=f"loses a part .*{lost}"):
            shardplan.parallelize(model, (x,), mesh, plan=from_export(model, x))
        assert shardplan.check(model, (x,), mesh, plan=shardplan.plan(model, (x,), 2)) < 1e-9


class CastsAWeight(Layer):
    def forward(self, x):
        return self.a(x) * self.b.bias.to(x.dtype)


class LogsUnlessCompiled(Layer):
    def forward(self, x):
        h = self.a(x)
        if not torch.compiler.is_compiling():
            self.largest = h.max().item()
        return h


class Recurs(nn.LSTM):
    def __init__(self):
        super().__init__(8, 8)


@pytest.mark.parametrize("make", [CastsAWeight, LogsUnlessCompiled, Recurs])
@on_pair
def test_such_a_plan_needs_no_daemon_to_train_or_to_infer(mesh, make):
    (model, plain), x = twins(make), rows(4, 8)
    plan = from_export(model, x)
    with mock.patch("shardplan.daemon.call", side_effect=AssertionError):
        sharded = shardplan.parallelize(model, (x,), mesh, plan=plan)
        assert_same_step(sharded, plain, x)
        with torch.no_grad():
            assert_same_step(sharded, plain, x)


class MakesAConstant(Layer):
    gain = 1.0

    def forward(self, x):
        return self.a(x) * torch.tensor([self.gain] * 8)


@on_pair
def test_its_constants_do_not_outlive_a_change(mesh):
    (model, plain), x = twins(MakesAConstant), rows(4, 8)
    sharded = shardplan.parallelize(model, (x,), mesh, plan=from_export(model, x))
    for gain in (1.0, 3.0, 1.0):
        sharded.gain = plain.gain = gain
        assert_same_step(sharded, plain, x)


class WithoutDiagonal(nn.Linear):
    def forward(self, x):
        return super().forward(x).fill_diagonal_(7)


@on_pair
def test_an_exported_fill_of_a_diagonal_has_rules(mesh):
    for shape in [(4, 6), (8, 6), (6, 6, 6)]:
        x, (model, plain) = rows(*shape), twins(lambda: WithoutDiagonal(6, 6))
        plan = from_export(model, x)
        assert plan.to_dict()["fallbacks"] == []
        assert_same_step(shardplan.parallelize(model, (x,), mesh, plan=plan), plain, x)

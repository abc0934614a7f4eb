"""Predicted times, against other people's measurements and against what they must depend on."""

import json
import os

import pytest

from support import published

THOROUGH = bool(os.environ.get("SHARDPLAN_THOROUGH"))


def test_published_runs_are_predicted(daemon):
    runs = published.plannable_runs()
    runs = runs if THOROUGH else [run for run in runs if run.layers <= 24][::8]
    seconds = [published.predicted_seconds(run, daemon.address) for run in runs]
    assert published.median_error(published.errors_by_source(runs, seconds)["all"]) < 0.2


@pytest.mark.parametrize(("kind", "stride"), [("gemm", 5), ("attention", 3), ("collective", 1)])
def test_published_kernels_in_one_host_are_predicted(daemon, kind, stride):
    kernels = [k for k in published.read("kernels.tsv") if k.ranks == k.ranks_per_host]
    kernels = [kernel for kernel in kernels if kernel.kind == kind][:: 1 if THOROUGH else stride]
    for name, errors in published.kernel_errors(kernels, daemon).items():
        assert published.median_error(errors) < 0.25, name


def plan_with(cli, tmp_path, graph, *options, **figures):
    (tmp_path / "cluster.json").write_text(json.dumps(figures))
    return cli.json("plan", graph, "--cluster", tmp_path / "cluster.json", *options)


def test_a_slow_host_sets_the_pace(cli, models, tmp_path):
    def step_seconds(host):
        graph = models / "mlp.pt2"
        return plan_with(cli, tmp_path, graph, "--mesh", 1, host_op_seconds=host)["step_seconds"]

    assert step_seconds(0.2) == pytest.approx(2 * step_seconds(0.1), rel=1e-3)
    assert step_seconds(2e-9) == pytest.approx(step_seconds(1e-9), rel=1e-3)


def test_the_update_takes_its_passes_over_a_ranks_parameters(cli, models, tmp_path):
    def update_seconds(*options):
        rates = {"memory_bytes_per_second": 1e6, "bandwidth_efficiency": 1}
        return plan_with(cli, tmp_path, models / "mlp.pt2", *options, **rates)["update_seconds"]

    one_pass = update_seconds("--mesh", 1, "--optimizer", "sgd") / 3
    weights = 2 * 1024 * 4096 + 1024 + 4096
    assert one_pass == pytest.approx(weights * 4 / 1e6, rel=1e-3)
    assert update_seconds("--mesh", 1) == pytest.approx(20 * one_pass, rel=1e-3)
    assert update_seconds("--mesh", 4, "--baseline", "fsdp") == pytest.approx(
        5 * one_pass, rel=1e-3
    )
    assert update_seconds("--mesh", 1, "--inference") == 0


def test_compiling_saves_time_and_has_its_own_key(cli, models):
    eager, compiled = (
        cli.json("plan", models / "gpt2.pt2", "--mesh", 1, *flag) for flag in ([], ["--compiled"])
    )
    assert compiled["key"] != eager["key"]
    assert 0.3 * eager["step_seconds"] < compiled["step_seconds"] < eager["step_seconds"]
    assert compiled["peak_bytes"] == eager["peak_bytes"]


def test_a_switch_adds_only_on_the_links_that_it_was_stated_for(cli, tmp_path):
    def seconds(**figures):
        (tmp_path / "cluster.json").write_text(json.dumps(figures))
        words = f"route --shape {2**30} --mesh 8 --from R+P0 --to R --cluster".split()
        return cli.json(*words, tmp_path / "cluster.json")["seconds"]

    link = {"bytes_per_second": 450e9, "efficiency": 0.5}
    assert seconds() == pytest.approx(2**32 / (0.6 * 450e9), rel=0.01)
    assert seconds(within_host=link) == pytest.approx(2**32 * 1.75 / (0.5 * 450e9), rel=0.01)
    assert seconds(within_host=link, switch_reduction=0.6) == seconds()

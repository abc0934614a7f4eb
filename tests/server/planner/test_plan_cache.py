"""What is a hit, and what is not."""

import zipfile

import grpc
import pytest


def test_a_plan_is_solved_once_and_outlives_a_kill(start_daemon, models):
    daemon = start_daemon()
    request = ("plan", models / "gpt2.pt2", "--mesh", "2x4")
    first = daemon.cli.json(*request)
    daemon.kill()
    daemon.start()
    again = daemon.cli.json(*request)
    assert (first["cached"], again["cached"]) == (False, True)
    assert {**first, "cached": True, "planning_seconds": 0} == {**again, "planning_seconds": 0}
    assert daemon.status().plans.solves == 0
    assert not daemon.cli.json(*request, "--no-cache")["cached"]


def test_whatever_changes_the_plan_changes_the_key(cli, models):
    variants = [
        ["--mesh", "2"],
        ["--mesh", "4"],
        ["--mesh", "2", "--pin", "*weight=S0R"],
        ["--mesh", "2", "--pin", "*weight=RS0"],
        ["--mesh", "2", "--cluster", "a100"],
        ["--mesh", "2", "--memory", "1GiB"],
        ["--mesh", "2", "--inference"],
        ["--mesh", "2", "--microbatches", "2"],
        ["--devices", "2"],
    ]
    keys = [cli.json("plan", models / "mlp.pt2", *options)["key"] for options in variants]
    assert len(set(keys)) == len(variants)
    respelt = ["--mesh", " 2 ", "--memory", "1024M", "--optimizer", "AdamW", "--cluster", "H100"]
    assert cli.json("plan", models / "mlp.pt2", *respelt)["key"] == keys[5]


def test_a_hit_answers_in_the_callers_names(cli, models, tmp_path):
    renamed = tmp_path / "renamed.pt2"
    with zipfile.ZipFile(models / "mlp.pt2") as source, zipfile.ZipFile(renamed, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b'"linear_1"', b'"<b>second"'))
    first = cli.json("plan", models / "mlp.pt2", "--mesh", "3")
    second = cli.json("plan", renamed, "--mesh", "3", "--html", tmp_path / "plan.html")
    assert second["cached"]
    assert second["tensors"]["<b>second"] == first["tensors"]["linear_1"]
    page = (tmp_path / "plan.html").read_text()
    assert "&#60;b&#62;second" in page
    assert "<b>second" not in page


def test_a_key_alone_fetches_the_plan(daemon, models, pb):
    made = daemon.cli.json("plan", models / "mlp.pt2", "--mesh", "4")
    fetched = daemon.call("Planner/GetPlan", pb.GetPlanRequest(key=made["key"]))
    assert fetched.plan.step_seconds == made["step_seconds"]
    assert set(fetched.plan.names.tensors) == set(made["tensors"])
    with pytest.raises(grpc.RpcError) as refusal:
        daemon.call("Planner/GetPlan", pb.GetPlanRequest(key="0" * 64))
    assert refusal.value.code() == grpc.StatusCode.NOT_FOUND


def test_a_plan_cut_short_is_valid_and_not_cached(start_daemon, models, tmp_path):
    cli, graph = start_daemon().cli, models / "llama3-8b.pt2"
    request = ("plan", graph, "--mesh", "8x8", "--memory", "20GiB")
    hasty = cli.json(*request, "--time-limit", "1e-6", "-o", tmp_path / "plan.json")
    assert hasty["cut_short"]
    assert hasty["peak_bytes"] <= 20 << 30
    cli("verify", graph, tmp_path / "plan.json")
    final = cli.json(*request)
    assert not final["cached"]
    # Fewer buckets may cost 1% of a step.
    assert hasty["lower_bound_seconds"] <= final["step_seconds"] <= 1.01 * hasty["step_seconds"]


def test_a_search_cut_short_gives_the_smallest_peak_so_far(daemon, models):
    request = ("plan", models / "gpt2.pt2", "--mesh", "2x2", "--memory", "1MiB")
    assert "the smallest peak so far is" in daemon.cli.error(*request, "--time-limit", "1e-6")


def test_a_dynamic_plan_serves_other_sizes_inside_its_guards(start_daemon, models):
    cli, graph = start_daemon().cli, models / "gpt2-dynamic.pt2"
    batch, length = cli.json("meta", graph)["tensors"]["input_ids"]["shape"]

    def plan(rows):
        sizes = ("--bind", f"{batch}={rows}", "--bind", f"{length}=512")
        return cli.json("plan", graph, "--mesh", "8", *sizes)

    first, inside, outside = plan(64), plan(128), plan(61)
    assert f"{batch} % 8 == 0" in first["guards"]
    assert (inside["cached"], outside["cached"]) == (True, False)
    assert inside["parameters"] == first["parameters"]
    assert inside["tensors"]["layer_norm"]["local_shape"] == [16, 512, 768]
    assert inside["peak_bytes"] > 1.5 * first["peak_bytes"]


def test_a_reused_plan_is_nearly_as_good_as_a_fresh_one(start_daemon, models):
    cli, graph = start_daemon().cli, models / "gpt2-dynamic.pt2"
    batch = cli.json("meta", graph)["tensors"]["input_ids"]["shape"][0]
    request = ("plan", graph, "--mesh", "2x4", "--memory", "5.3GiB", "--bind")
    cli(*request, f"{batch}=64")
    second, fresh = (cli.json(*request, f"{batch}=32", *more) for more in ((), ["--no-cache"]))
    assert second["step_seconds"] <= 1.02 * fresh["step_seconds"]


def test_a_caller_gets_no_newer_format_than_it_can_run(daemon, models, pb):
    key = daemon.cli.json("plan", models / "mlp.pt2", "--mesh", "4")["key"]
    # A plan of format 3 is never passed off as an older one, so its reader refuses it.
    for stated in (0, 2, 9):
        request = pb.GetPlanRequest(key=key, max_format_version=stated)
        assert daemon.call("Planner/GetPlan", request).plan.format_version == 3


def test_a_plan_has_no_guard_that_another_implies(cli, models):
    batch = cli.json("meta", models / "gpt2-dynamic.pt2")["tensors"]["input_ids"]["shape"][0]
    guards = cli.json("plan", models / "gpt2-dynamic.pt2", "--devices", "8")["guards"]
    assert [guard for guard in guards if "%" in guard] == [f"{batch} % 8 == 0"]

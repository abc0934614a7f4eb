"""Plan files, and the commands that read them."""

import itertools
import json
import os
import pty
from pathlib import Path
from subprocess import DEVNULL

import pytest

VERSION_1 = Path(__file__).parents[2] / "data" / "plans" / "mlp-v1.json"


@pytest.fixture
def save(cli, models, tmp_path):
    def make(name, *options):
        cli("plan", models / "mlp.pt2", "--mesh", "4", "-o", tmp_path / name, *options)
        return tmp_path / name

    return make


def test_a_version_1_file_still_opens(cli, models):
    assert cli.json("verify", models / "mlp.pt2", VERSION_1)["nodes"] == 3
    assert cli.json("explain", VERSION_1, "--node", "linear")["op"] == "aten.linear.default"


@pytest.mark.parametrize("version", [1, 2])
def test_each_formats_sample_verifies(cli, models, version):
    path = models.parent / f"version-{version}" / "tiny.plan"
    assert json.loads(path.read_text())["plan"]["format_version"] == version
    assert cli.json("verify", models / "tiny-with-weights.pt2", path)["redistributions"] > 0


def test_the_report_sets_the_plan_beside_baselines_and_limit(cli, models):
    report = cli("plan", models / "llama3-8b.pt2", "--mesh", "8x8").stdout
    assert len(report.splitlines()) < 60
    for part in ("model.layers.*.mlp.up_proj.weight", "of 61.5 GiB", "lower bound", "ddp", "fsdp"):
        assert part in report


def test_explain_prices_the_runners_up(cli, save):
    path = save("plan.json")
    explained = cli.json("explain", path, "--node", "linear_1")
    extra = [
        a["extra_compute_seconds"] + a["extra_traffic_seconds"] for a in explained["alternatives"]
    ]
    assert extra == sorted(extra)
    assert extra[0] > 0
    assert explained["strategy"] in cli("explain", path, "--node", "linear_1").stdout
    assert "The costliest nodes" in cli("explain", path).stdout
    assert "did you mean 'linear_1'" in cli.error("explain", path, "--node", "linear_11")


def test_explain_names_the_pin_that_forces_a_strategy(cli, save):
    path = save("plan.json", "--pin", "linear_1=RR")
    assert "'linear_1=RR'" in cli.json("explain", path, "--node", "linear_1")["reason"]


def test_the_trace_shows_the_step_that_the_plan_reports(cli, models, tmp_path):
    options = (
        "--mesh",
        "2x4",
        "--baseline",
        "fsdp",
        "--recompute",
        "always",
        "--microbatches",
        "3",
    )
    made = cli.json("plan", models / "gpt2.pt2", *options, "--trace", tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert max(s["ts"] + s["dur"] for s in spans) == pytest.approx(made["step_seconds"] * 1e6)
    assert max(sum(e["args"].values()) for e in events if e["ph"] == "C") == made["peak_bytes"]
    assert {span["cat"] for span in spans} == {"forward", "recompute", "backward"}
    for track in {span["tid"] for span in spans} - {1}:
        on_it = [span for span in spans if span["tid"] == track]
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-3 for a, b in itertools.pairwise(on_it))


def test_diff_names_what_changed(cli, save):
    by_rows, whole = save("a.json", "--pin", "*weight=S0R"), save("b.json", "--pin", "*weight=RR")
    changed = cli.json("diff", by_rows, whole)["parameters"]
    assert [pair for name, pair in changed.items() if name.endswith("weight")] == [
        ["S0R", "RR"]
    ] * 2
    assert cli.json("diff", whole, whole)["nodes"] == {}
    assert "parameters' layouts differ" in cli("diff", by_rows, whole).stdout


def test_diff_names_an_input_whose_layout_changed(cli, save):
    by_rows, whole = save("a.json", "--pin", "x=S0R"), save("b.json", "--pin", "x=RR")
    assert cli.json("diff", by_rows, whole)["inputs"] == {"x": ["S0R", "RR"]}
    assert "1 of 1 inputs' and buffers' layouts differ" in cli("diff", by_rows, whole).stdout


def test_explain_points_from_a_stored_tensor_to_its_reader(cli, save):
    path = save("plan.json")
    for name, reader in (("x", "linear"), ("fc2.weight", "linear_1"), ("p_fc2_bias", "linear_1")):
        assert f"reads it, such as '{reader}'" in cli.error("explain", path, "--node", name)


def test_the_printed_json_is_completed_from_the_cache(cli, models, tmp_path):
    path = tmp_path / "summary.json"
    path.write_text(cli("plan", models / "mlp.pt2", "--mesh", "4", "--json").stdout)
    cli("verify", models / "mlp.pt2", path)


def test_a_file_survives_an_editor(cli, models, save):
    path = save("plan.json")
    text = json.dumps(json.loads(path.read_text()), indent=2, sort_keys=True)
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    cli("verify", models / "mlp.pt2", path)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("tensors", "linear", "layout"), "S0S0", "tensors: linear: layout: this is not what"),
        (("redistributions",), [], "redistributions: this is not what"),
        (("plan", "strategies", 0, "outputs", 0), "RR+Pmax0", "gets it as RR+Pmax0"),
        (("plan", "strategies", 0, "op"), "aten.mm.default", "aten.mm.default in the plan"),
        (("plan", "nodes", 0, "strategy"), 99, "damaged in its nodes"),
        (("plan", "types", 0, "shape", 0), 7, "another shape"),
        (("plan", "mesh"), [0], "mesh"),
        (("plan", "format_version"), 4, "upgrade shardplan"),
    ],
)
def test_verify_finds_an_edit(cli, models, save, path, value, message):
    file = save("plan.json", "--baseline", "fsdp")
    part = document = json.loads(file.read_text())
    for key in path[:-1]:
        part = part[key]
    part[path[-1]] = value
    file.write_text(json.dumps(document))
    assert message in cli.error("verify", models / "mlp.pt2", file)


def test_verify_refuses_another_graph_and_a_cut_off_file(cli, models, save):
    path = save("plan.json")
    assert "another graph" in cli.error("verify", models / "batchnorm.pt2", path)
    path.write_text(path.read_text()[:-40])
    assert f"{path}: it is not a whole JSON file" in cli.error("explain", path)


def test_verify_takes_a_dynamic_graph_at_the_planned_sizes(cli, models, tmp_path):
    graph = models / "gpt2-dynamic.pt2"
    batch = cli.json("meta", graph)["tensors"]["input_ids"]["shape"][0]
    cli("plan", graph, "--mesh", "4", "--bind", f"{batch}=12", "-o", tmp_path / "plan.json")
    cli("verify", graph, tmp_path / "plan.json")
    assert "shape" in cli.error("verify", graph, tmp_path / "plan.json", "--bind", f"{batch}=16")


def test_a_terminal_shows_progress(cli, models):
    ours, theirs = pty.openpty()
    options = ("--mesh", "8x8", "--memory", "16GiB", "--no-cache")
    cli(
        "plan",
        models / "llama3-8b.pt2",
        *options,
        capture_output=False,
        stdout=DEVNULL,
        stderr=theirs,
    )
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        assert b"Searching: best step" in terminal.read(4096)

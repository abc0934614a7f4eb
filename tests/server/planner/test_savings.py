"""What the search makes of recomputation, held parameters and offload."""

import json
import re

import pytest

GIB = 1 << 30


@pytest.fixture
def gpt2(models):
    return "plan", models / "gpt2.pt2", "--mesh", "4", "--baseline", "fsdp"


def test_each_level_is_slower_and_keeps_less_than_the_one_before(cli, gpt2):
    kept, cheap, full = (
        cli.json(*gpt2, "--recompute", when) for when in ("never", "selective", "always")
    )
    assert [list(plan["recomputation"]) for plan in (kept, cheap, full)] == [
        [],
        ["cheap"],
        ["full"],
    ]
    assert kept["step_seconds"] < cheap["step_seconds"] < full["step_seconds"]
    assert kept["peak_bytes"] > cheap["peak_bytes"] > full["peak_bytes"]
    assert kept["useful_flops"] == cheap["useful_flops"] == full["useful_flops"]


def test_what_is_cheaper_to_rerun_than_to_copy_is_not_offloaded(cli, gpt2):
    chosen, all_copied = (
        cli.json(*gpt2, "--offload", "activations", "--recompute", when)
        for when in ("auto", "never")
    )
    assert chosen["offload"] == all_copied["offload"] == {"activations": list(range(11))}
    assert chosen["host_bytes"] < all_copied["host_bytes"]
    assert chosen["step_seconds"] < all_copied["step_seconds"]


def test_the_gap_of_an_offloading_plan_under_a_limit_is_a_share(cli, gpt2):
    options = ("--offload", "activations", "--no-chunks")
    limit = cli.json(*gpt2, *options)["peak_bytes"] - (64 << 20)
    made = cli.json(*gpt2, *options, "--memory", limit)
    assert made["peak_bytes"] <= limit
    assert 0 <= made["search_gap"] < 0.03


def test_the_hosts_limit_is_kept_or_the_plan_is_refused(cli, gpt2):
    made = cli.json(*gpt2, "--offload", "activations", "--host-memory", "2GiB")
    assert GIB < made["host_bytes"] <= 2 * GIB
    for what, part in (("activations", "one block's activations"), ("optimizer", "state takes")):
        assert part in cli.error(*gpt2, "--offload", what, "--host-memory", "1KiB")


def test_auto_offloads_only_where_that_helps(cli, models):
    asked = ("plan", models / "vit-base.pt2", "--mesh", "2", "--recompute", "never")
    roomy = cli.json(*asked, "--offload", "auto")
    assert (roomy["offload"], roomy["host_bytes"]) == ({}, 0)
    tight = ("--memory", roomy["peak_bytes"] // 2)
    assert "no plan fits" in cli.error(*asked, *tight)
    assert cli.json(*asked, *tight, "--offload", "auto")["offload"]["activations"]


def test_the_trace_has_every_offloaded_byte_both_ways(cli, gpt2, tmp_path):
    made = cli.json(*gpt2, "--offload", "activations", "--trace", tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    copies = [event for event in events if event["name"].startswith("offload")]
    assert sum(copy["args"]["bytes"] for copy in copies) == 2 * made["host_bytes"]
    ends = [event["ts"] + event["dur"] for event in events if event["ph"] == "X"]
    assert max(ends) == pytest.approx(made["step_seconds"] * 1e6)


def test_the_host_handles_held_parameters_in_every_microbatch(cli, gpt2, tmp_path):
    options = ("--microbatches", "2", "--hold-parameters", "always")
    cli(*gpt2, *options, "--trace", tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    buckets = {0: set(), 1: set()}
    for event in events:
        if event.get("cat") == "forward" and event["tid"] == 1:
            buckets[event["args"]["microbatch"]].update(re.findall(r"bucket \d+", event["name"]))
    first, last = buckets.values()
    assert first == last != set()


def test_a_compiled_plan_neither_holds_nor_offloads_activations(cli, gpt2):
    compiled = (*gpt2, "--compiled", "--microbatches", "4")
    assert cli.json(*compiled)["held_parameters"] == 0
    for option in (("--hold-parameters", "always"), ("--offload", "activations")):
        assert "compiled" in cli.error(*compiled, *option)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("--offload activations", "no repeated blocks"),
        ("--recompute selective", "no repeated blocks"),
        ("--recompute selective --inference", "no backward"),
        ("--offload auto --inference", "no backward"),
        ("--offload optimizer --optimizer sgd", "no state"),
        ("--host-memory 1GiB", "offload is never"),
    ],
)
def test_an_option_with_nothing_to_act_on_gets_a_warning(cli, models, options, reason):
    warning = cli("plan", models / "mlp.pt2", "--mesh", "4", *options.split()).stderr
    assert "has no effect" in warning
    assert reason in warning


def rerun_every_node(plan):
    for node in plan["nodes"]:
        node.pop("kept", None)


def test_the_verifier_finds_an_edited_saving(cli, gpt2, tmp_path):
    path = tmp_path / "plan.json"
    savings = ("--recompute", "selective", "--offload", "activations", "--microbatches", "2")
    cli(*gpt2, *savings, "--hold-parameters", "always", "-o", path)
    cli("verify", gpt2[1], path)
    text = path.read_text()
    for damage, message in [
        (rerun_every_node, "may not run again at its block's level"),
        (lambda plan: plan.update(recomputation_levels=["most"] * 12), "not the graph's"),
        (lambda plan: plan.update(recomputation_levels=["cheap"]), "damaged"),
        (lambda plan: plan["offloaded_blocks"].append(11), "next block does not follow"),
        (lambda plan: plan["offloaded_blocks"].pop(), "its host_bytes is"),
        (lambda plan: plan.update(offloads_optimizer=True), "options do not allow"),
        (lambda plan: plan["options"].update(offload="never"), "options do not allow"),
        (lambda plan: plan["options"].update(hold_parameters="never"), "options rule out"),
        (lambda plan: plan["options"].update(host_memory_bytes=1024), "over its limit"),
    ]:
        document = json.loads(text)
        damage(document["plan"])
        path.write_text(json.dumps(document))
        assert message in cli.error("verify", gpt2[1], path)

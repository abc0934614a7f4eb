"""Plans with pipelines and global batches, from a real daemon."""

import itertools
import json
import os
import random
import re

import pytest

from support.programs import ROOT

DATA = ROOT / "tests/data"
GPT2, T5 = DATA / "models/gpt2-dynamic.pt2", DATA / "models/t5-small.pt2"
QWEN = DATA / "families/qwen3-dynamic-core.pt2"
THOROUGH = bool(os.environ.get("SHARDPLAN_THOROUGH"))
FAMILIES = sorted(path.stem for path in (DATA / "families").glob("*.pt2"))
SCHEDULES = ("1f1b", "interleaved", "zbv")


@pytest.fixture
def plan(cli, tmp_path):
    """The summary of a plan that verifies, with its message under "file"."""

    def make(graph, words, *more):
        made = cli.json("plan", graph, *words.split(), *more, "-o", tmp_path / "plan.json")
        cli("verify", graph, tmp_path / "plan.json")
        assert 0 < made["lower_bound_seconds"] <= made["step_seconds"]
        for lost in made["candidates"]:
            if lost["step_seconds"]:
                assert lost["step_seconds"] >= max(
                    lost["lower_bound_seconds"], made["step_seconds"]
                )
        return made | {"file": json.loads((tmp_path / "plan.json").read_text())["plan"]}

    return make


def blocks_of(made):
    return [stage["blocks"] for stage in made["pipeline"]["stages"]]


def tensor_name(made, part):
    names = made["file"]["names"]
    return names["targets"][part.get("tensor", 0)] or names["tensors"][part.get("tensor", 0)]


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_each_schedule_deals_out_every_block_once(plan, schedule):
    made = plan(
        GPT2, f"--mesh 3x2 --pipeline 3 --global-batch 12 --microbatches 6 --schedule {schedule}"
    )
    pipeline = made["pipeline"]
    assert (pipeline["schedule"], made["microbatches"], made["microbatch_size"]) == (schedule, 6, 2)
    assert sorted(itertools.chain(*blocks_of(made))) == list(range(12))
    busiest = max(stage["seconds"] for stage in pipeline["stages"])
    assert 0 < pipeline["bubble_seconds"] <= made["step_seconds"] - busiest + 1e-9
    assert made["peak_bytes"] == max(stage["peak_bytes"] for stage in pipeline["stages"])
    assert not any(re.search(r"[SP]\d*0", each["layout"]) for each in made["tensors"].values())


def test_the_head_counts_in_the_balance(plan):
    """GPT-2's head has the flops of five blocks."""
    words = "--mesh 2 --pipeline 2 --microbatches 16 --schedule 1f1b --memory 1TiB"
    made, even = plan(GPT2, words), plan(GPT2, words, "--cut", "model.transformer.h.6")
    assert blocks_of(even) == [list(range(6)), list(range(6, 12))]
    assert len(blocks_of(made)[0]) in (8, 9)
    assert made["step_seconds"] < 0.9 * even["step_seconds"]


def test_a_tied_weight_is_in_both_end_stages_and_only_the_hidden_state_travels(plan):
    made = plan(GPT2, "--mesh 3x2 --pipeline 3 --microbatches 4 --schedule 1f1b --memory 1TiB")
    pipeline = made["file"]["pipeline"]
    (tie,) = pipeline["ties"]
    assert re.search(r"(wte|lm_head).weight", tensor_name(made, tie))
    assert tie["chunks"] == [0, 2]
    assert [each["to_chunk"] for each in pipeline["transfers"]] == [1, 2]


def test_an_encoders_result_skips_to_every_stage_of_the_decoder(plan):
    cuts = [f"--cut=model.decoder.block.{number}" for number in (0, 2, 4)]
    made = plan(T5, "--mesh 4 --pipeline 4 --microbatches 4 --memory 1TiB", *cuts)
    from_encoder = [t for t in made["file"]["pipeline"]["transfers"] if not t.get("from_chunk")]
    targets = {}
    for transfer in from_encoder:
        assert transfer["has_gradient"]
        targets.setdefault(transfer["tensor"], []).append(transfer["to_chunk"])
    assert [1, 2, 3] in targets.values()


@pytest.mark.parametrize("family", FAMILIES if THOROUGH else ["mixtral-dynamic", "unet"])
@pytest.mark.parametrize("words", ["", "--inference", "--random-seed 1"][: 3 if THOROUGH else 1])
def test_every_family_can_be_cut(plan, family, words):
    made = plan(
        DATA / f"families/{family}.pt2", f"--mesh 2x2 --pipeline 2 --microbatches 3 {words}"
    )
    assert made["file"]["pipeline"]["transfers"]


def test_a_balance_loss_gets_the_router_logits_of_every_stage(daemon):
    import torch
    import transformers

    import shardplan

    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 64, "num_hidden_layers": 3}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2)
    config.output_router_logits, config.use_cache = True, False
    with torch.device("meta"):
        model, tokens = transformers.MixtralForCausalLM(config), torch.zeros(2, 8, dtype=torch.long)
    options = {"pipeline": 3, "cut": ["model.layers.1", "model.layers.2"], "server": daemon.address}
    batch = {"input_ids": tokens, "labels": tokens.clone()}
    made = shardplan.plan(model, (), 3, kwargs=batch, microbatches=2, **options).message.pipeline
    crossings = [(t.from_chunk, t.to_chunk) for t in made.transfers if t.has_gradient]
    assert sorted(crossings) == [(0, 1), (0, 2), (1, 2), (1, 2)]


def test_pins_and_baselines_hold_within_every_stage(plan):
    words = "--mesh 2x4 --pipeline 2 --microbatches 4 --schedule 1f1b --memory 1TiB"
    pinned = plan(GPT2, words, "--pin", "*c_fc.weight=RS1")["parameters"]
    assert {layout for name, layout in pinned.items() if "c_fc.weight" in name} == {"RS1"}
    assert set(plan(GPT2, words, "--baseline", "ddp")["parameters"].values()) == {"R", "RR"}
    sharded = plan(GPT2, words, "--baseline", "fsdp")["parameters"]
    assert set(sharded.values()) == {"S1", "S1R"}


def test_early_stages_recompute_more_since_they_hold_more_microbatches(plan):
    words = "--mesh 4 --pipeline 4 --global-batch 64 --microbatches 8 --schedule 1f1b"
    roomy = plan(GPT2, words)
    limit = roomy["peak_bytes"] * 2 // 3
    tight = plan(GPT2, words, "--memory", limit)
    assert tight["peak_bytes"] <= limit
    assert not roomy["recomputed_blocks"]
    first, *_, last = (set(blocks) & set(tight["recomputed_blocks"]) for blocks in blocks_of(tight))
    assert len(first) > len(last)


def test_a_global_batch_needs_no_pipeline(plan, cli):
    words = ["--mesh", 2, "--global-batch", 16, "--memory", "8GiB"]
    made = plan(GPT2, "", *words)
    assert made["pipeline"] is None
    assert made["microbatches"] * made["microbatch_size"] == 16
    for count in (2, 4, 8, 16):
        done = cli("plan", GPT2, *words, "--microbatches", count, "--json", status=None)
        assert done.returncode or json.loads(done.stdout)["step_seconds"] >= made["step_seconds"]


def test_a_third_axis_serves_a_batch_that_cannot_fill_the_outer_one(cli):
    made = cli.json("plan", QWEN, "--devices", 16, "--global-batch", 2, "--cluster", "cpu")
    meshes = [each["mesh"] for each in made["meshes"]]
    assert {(2, 2, 4), (2, 4, 2)} <= set(map(tuple, meshes))


def every_layout(devices, batch):
    """All that the flags can spell for a model of an embedding, two blocks and a head."""
    places = [f"model.model.{name}" for name in ("layers.0", "layers.1", "norm")]
    for depth, count in itertools.product((1, 2, 4), (1, 2, 4, 8)):
        if devices % depth or batch % count:
            continue
        rest = devices // depth
        meshes = [[rest], [rest // 2, 2]] if rest > 2 else [[rest]]
        rows = [f"--global-batch={batch}", f"--microbatches={count}"]
        for mesh in meshes:
            if depth == 1:
                yield [*rows, "--mesh=" + "x".join(map(str, mesh))]
                continue
            words = [*rows, f"--pipeline={depth}", "--mesh=" + "x".join(map(str, [depth, *mesh]))]
            for schedule, chunks in zip(SCHEDULES, (1, 2, 2), strict=True):
                for cuts in itertools.combinations(places, depth * chunks - 1):
                    yield [*words, f"--schedule={schedule}", *(f"--cut={cut}" for cut in cuts)]


@pytest.mark.parametrize(
    ("devices", "cluster"), [(4, "cpu"), (2, "h100"), *[(4, "l40s"), (2, "cpu")] * THOROUGH]
)
def test_a_small_job_gets_the_plan_of_exhaustive_search(plan, cli, devices, cluster):
    made = plan(QWEN, f"--devices {devices} --global-batch 4 --pipeline auto --cluster {cluster}")
    each = [
        cli.json("plan", QWEN, *words, "--cluster", cluster) for words in every_layout(devices, 4)
    ]
    assert all(one["lower_bound_seconds"] <= one["step_seconds"] for one in each)
    assert made["step_seconds"] == pytest.approx(min(one["step_seconds"] for one in each), rel=1e-9)


def test_the_search_always_gives_the_same_plan(cli):
    words = ["plan", GPT2, "--devices", 4, "--global-batch", 8, "--pipeline", "auto", "--no-cache"]
    first, second = (cli.json(*words) | {"planning_seconds": 0} for _ in range(2))
    assert first == second
    assert all(lost["reason"] for lost in first["candidates"])
    assert len({lost["stages"] for lost in first["candidates"]}) > 1


def test_the_text_the_page_and_the_trace_show_the_stages(cli, tmp_path):
    words = ["plan", T5, "--mesh", 3, "--pipeline", 3, "--microbatches", 6, "--memory", "1TiB"]
    text = cli(*words, "--html", tmp_path / "page", "--trace", tmp_path / "trace").stdout
    made = cli.json(*words)
    for report in (text, (tmp_path / "page").read_text()):
        assert f"Pipeline: {made['pipeline']['schedule']}" in report
        assert "the bubble is" in report
        assert all(lost["reason"] in report for lost in made["candidates"])
    assert made["candidates"]
    events = json.loads((tmp_path / "trace").read_text())["traceEvents"]
    for number, stage in enumerate(made["pipeline"]["stages"]):
        passes = [e for e in events if "ward" in e.get("cat", "") and e["args"]["stage"] == number]
        assert sum(e["dur"] for e in passes) == pytest.approx(stage["seconds"] * 1e6)
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-3 for a, b in itertools.pairwise(passes))
    end = max(e["ts"] + e["dur"] for e in events if e["ph"] == "X")
    assert end == pytest.approx(made["step_seconds"] * 1e6)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--mesh 4x2 --pipeline 2", "need a mesh that starts with 2"),
        ("--devices 8 --pipeline 3", "3 stages cannot share 8 devices"),
        ("--mesh 16 --pipeline 16", "the model has only 14"),
        ("--mesh 2 --schedule zbv", "need a pipeline"),
        ("--mesh 2 --pipeline 1 --schedule zbv", "need two stages"),
        ("--mesh 2 --pipeline 2 --schedule zbv --stage-chunks 3", "zbv has two chunks"),
        ("--mesh 2 --pipeline 2 --cut model.transformer.h.66", "did you mean"),
        ("--mesh 3 --pipeline 3 --cut model.transformer.h.6", "the cuts make 2 chunks"),
        (
            "--mesh 3 --pipeline 3 --cut model.transformer.h.6 --cut model.transformer.h.2",
            "order of forward",
        ),
        ("--mesh 2x2 --pipeline 2 --pin input_ids=S0R", "names mesh axis 0"),
        ("--mesh 2 --pipeline auto --offload optimizer", "cannot offload"),
        ("--mesh 2 --global-batch 8 --memory 1MiB", "8 microbatches of 1."),
        ("--mesh 2 --global-batch 7 --microbatches 2", "not 2 equal microbatches"),
        ("--mesh 2 --pipeline 2 --global-batch 2 --memory 100MiB", "smallest peak found is"),
    ],
)
def test_what_cannot_be_is_refused_by_name(cli, words, message):
    assert message in cli.error("plan", GPT2, *words.split())


def test_diff_shows_schedules_and_cuts(cli, tmp_path):
    paths = [tmp_path / f"{block}.json" for block in (3, 6)]
    for path in paths:
        words = f"--mesh 2 --pipeline 2 --microbatches 4 --cut model.transformer.h.{path.stem}"
        cli("plan", GPT2, *words.split(), "-o", path)
    assert cli.json("diff", *paths)["spread"] == [
        "4 microbatches, 1f1b: start+0-2 | 3-11+end",
        "4 microbatches, 1f1b: start+0-5 | 6-11+end",
    ]


def test_one_microbatch_of_a_global_batch_can_be_asked_for(plan):
    words = "--mesh 2 --pipeline 2 --schedule 1f1b --global-batch 8"
    assert plan(GPT2, words)["microbatches"] > 1
    assert plan(GPT2, words, "--microbatches=1")["microbatch_size"] == 8


def test_a_global_batch_needs_a_symbolic_one(cli):
    assert "is fixed at 64" in cli.error("plan", T5, "--mesh", 2, "--global-batch", 128)


def test_the_sample_of_a_pipelined_plan_opens(cli, tmp_path):
    sample = DATA / "version-3/pipelined.plan"
    assert "The costliest nodes" in cli("explain", sample).stdout
    contents = json.loads(sample.read_text())
    assert contents["plan"]["pipeline"]["ties"]
    # As any later planner sees it, which prices it otherwise.
    for each in contents["plan"]["chunk_plans"]:
        each["program"]["planner_version"] -= 1
    (tmp_path / "plan.json").write_text(json.dumps(contents))
    cli("verify", DATA / "models/tiny-with-weights.pt2", tmp_path / "plan.json")


def places_of(plan, stage, kind):
    actions = plan["pipeline"]["stages"][stage]["actions"]
    return actions, [i for i, action in enumerate(actions) if action["kind"] == kind]


def drop(stage, kind):
    def change(plan):
        actions, places = places_of(plan, stage, kind)
        del actions[places[-1]]

    return change


def swap_two_receives(plan):
    actions, (first, second, *_) = places_of(plan, 1, "RECEIVE")
    actions[first], actions[second] = actions[second], actions[first]


def wait_before_sending(plan):
    """Stage 0 waits for what stage 1 can make only from what stage 0 then sends."""
    actions, (first, *_) = places_of(plan, 0, "RECEIVE")
    actions.insert(0, actions.pop(first))


def backward_first(plan):
    actions, (first, *_) = places_of(plan, 0, "BACKWARD")
    actions.insert(0, actions.pop(first))


def put(*path):
    def change(plan):
        *keys, last, value = path
        for key in keys:
            plan = plan[key]
        plan[last] = value

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (drop(0, "SEND"), "send to chunk 2 for microbatch 2 is missing"),
        (drop(1, "RECEIVE"), "receive from chunk 3 for microbatch 2 is missing"),
        (drop(1, "WEIGHT_BACKWARD"), "weight-backward pass for microbatch 2 is missing"),
        (drop(0, "REDUCE"), "reduction is missing"),
        (swap_two_receives, "can deadlock"),
        (wait_before_sending, "can deadlock"),
        (backward_first, "comes before chunk 3's forward pass"),
        (put("pipeline", "stages", 0, "actions", 2, "microbatch", 2**32 - 1), "out of range"),
        (put("pipeline", "schedule", "gpipe"), "schedule must be"),
        (put("pipeline", "transfers", []), "not the tensors that cross its cuts"),
        (put("pipeline", "transfers", 0, "has_gradient", False), "cross its cuts"),
        (put("pipeline", "chunks", 1, "stage", 0), "chunk 1"),
        (put("pipeline", "chunks", 1, "plan", 0), "chunk 1: the plan is for another graph"),
        (put("pipeline", "chunks", 2, "first_node", 1), "cuts"),
        (put("pipeline", "stages", 1, "peak_bytes", "1"), "stage 1's peak_bytes"),
        (put("step_seconds", 1e-9), "its step_seconds"),
        (put("microbatch_size", "1"), "do not add up"),
    ],
)
def test_the_verifier_finds_a_corrupted_pipeline(cli, tmp_path, change, message):
    path = tmp_path / "plan.json"
    words = "--mesh 2x2 --pipeline 2 --schedule zbv --global-batch 6 --microbatches 3"
    cli("plan", QWEN, *words.split(), "-o", path)
    contents = json.loads(path.read_text())
    change(contents["plan"])
    path.write_text(json.dumps(contents))
    assert message in cli.error("verify", QWEN, path)


def numbers_in(message):
    """Each one's holder and key. JSON has 64-bit integers as text."""
    for key, value in message.items() if isinstance(message, dict) else enumerate(message):
        if isinstance(value, dict | list):
            yield from numbers_in(value)
        elif re.fullmatch(r"-?\d+", str(value)):
            yield message, key


def test_no_wrong_number_in_a_pipelined_plan_harms_the_daemon(cli, tmp_path):
    graph, path = DATA / "models/tiny-with-weights.pt2", tmp_path / "plan.json"
    cli("plan", graph, "--mesh", "2x2", "--pipeline", 2, "--microbatches", 2, "-o", path)
    contents, seeded = json.loads(path.read_text()), random.Random(0)
    plan = contents["plan"]
    parts = [plan["pipeline"], plan["chunk_plans"], plan["mesh"], plan["options"]]
    refused = 0
    for _ in range(1500 if THOROUGH else 30):
        holder, key = seeded.choice(list(numbers_in(seeded.choice(parts))))
        right, holder[key] = holder[key], seeded.choice([0, 1, 2, 3, 7, 2**31 - 1])
        path.write_text(json.dumps(contents))
        holder[key] = right
        done = cli("verify", graph, path, status=None)
        assert done.returncode in (0, 1)
        assert "daemon" not in done.stderr
        refused += done.returncode
    assert refused > 10

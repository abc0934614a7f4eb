"""A plan in its users' words: the scheme, the legend, modules' paths and pins' spellings."""

import json

import pytest


@pytest.mark.parametrize(
    ("model", "words", "scheme", "roles"),
    [
        ("mlp", "--mesh 1", "one device", [""]),
        ("gpt2", "--mesh 2x2 --baseline ddp", "DDP 4", ["dp", "dp"]),
        ("resnet50", "--mesh 4 --baseline fsdp --gather-again always", "FSDP 4", ["dp"]),
        (
            "gpt2",
            "--mesh 2x4 --baseline hsdp --gather-again always --recompute selective",
            "HSDP 2 x 4, selective recomputation",
            ["dp", "dp"],
        ),
        (
            "t5-small",
            "--mesh 4 --baseline fsdp --recompute always --microbatches 2 --hold-parameters always",
            "FSDP 4, parameters held for the step (ZeRO-1), full recomputation",
            ["dp"],
        ),
        (
            "mlp",
            "--mesh 2x2 --pin *.weight=RR --pin linear*=S0S1 --gather-again never",
            "DDP 2 + TP 2",
            ["dp", "tp"],
        ),
        # GPT-2 flattens the batch and the sequence into one dimension.
        (
            "gpt2",
            "--mesh 2x2 --pin *.weight=RR --pin addmm*=S0{_*1024}1{64*_}R --pin linear=S0S1R",
            "DDP 2 + CP 2",
            ["dp", "cp"],
        ),
    ],
)
def test_the_scheme_says_what_the_plan_does(cli, models, model, words, scheme, roles):
    made = cli.json("plan", models / f"{model}.pt2", *words.split())
    assert (made["scheme"], made["axis_roles"]) == (scheme, roles)


def test_both_reports_open_with_the_scheme_and_the_speed(cli, models, tmp_path):
    words = "plan", models / "gpt2.pt2", "--mesh", "2x2", "--baseline", "ddp"
    words += "--compute-dtype", "bfloat16", "--microbatches", 2
    made = cli.json(*words, "--html", tmp_path / "plan.html")
    seconds = made["step_seconds"] + made["update_seconds"]
    assert made["mfu"] == pytest.approx(made["useful_flops"] / (seconds * 4 * 989e12), rel=1e-3)
    text, page = cli(*words).stdout, (tmp_path / "plan.html").read_text()
    head = "\n".join(text.splitlines()[:4])
    assert head.startswith("DDP 4\n")
    assert "the best baseline" in head
    speed = f"{made['tokens_per_second']:,.0f}", f"{made['mfu']:.1%}"
    for part in ("DDP 4", "128 rows x 1,024 tokens, in 2 microbatches", *speed):
        assert part in head
        assert part in page
    for part in ("mesh 2x2 (dp, dp)", "Legend", "over mesh axis 1 (dp)", "data parallel"):
        assert part in text
        assert part in page


def test_a_batch_that_is_no_tokens_has_no_tokens_a_second(cli, models):
    assert cli.json("plan", models / "mlp.pt2", "--mesh", 2)["tokens_per_second"] is None


def test_explain_takes_the_path_of_a_module(cli, models, tmp_path):
    plan = tmp_path / "plan.json"
    cli("plan", models / "gpt2.pt2", "--mesh", 2, "-o", plan)
    modules = json.loads(plan.read_text())["plan"]["names"]["modules"]
    block = next(m for m in modules if m.endswith("h.1.ln_1")).removesuffix(".ln_1")
    nodes = cli.json("explain", plan, "--node", block)
    assert {node["module"] for node in nodes} == {m for m in modules if f"{block}." in f"{m}."}
    assert "The costliest is addmm" in cli("explain", plan, f"{block}.mlp").stdout
    assert len(cli.json("explain", plan, "*.h.*.ln_1")) == 12
    assert cli.json("explain", plan, f"{block}.ln_1")["op"] == "aten.layer_norm.default"
    assert f"did you mean '{block}.mlp'" in cli.error("explain", plan, f"{block}.mpl")


@pytest.mark.parametrize(
    ("tensor", "placements", "layout"),
    [
        ("fc1.weight", "Shard(0),Replicate()", "S0R"),
        ("fc1.weight", "[Shard(dim=1), Shard(dim=-2)]", "S1S0"),
        ("fc1.weight", "(S(0), S(0))", "S01R"),
        ("fc1.weight", "(_StridedShard(dim=0, sf=2), Shard(dim=0))", "S10R"),
        ("fc1.weight", " R, r ", "RR"),
        ("linear_1", "Shard(0), Partial('sum')", "S0R+P1"),
    ],
)
def test_placements_pin_what_the_layout_does(cli, models, tensor, placements, layout):
    words = "plan", models / "mlp.pt2", "--mesh", "2x2", "--pin"
    keys = {cli.json(*words, f"{tensor}={text}")["key"] for text in (placements, layout)}
    assert len(keys) == 1


@pytest.mark.parametrize(
    ("pin", "message"),
    [
        ("fc1.weight=Shard(0)", "1 placement and the mesh has 2 axes"),
        ("fc1.weight=R,R,R,R,R,R", "6 placements"),
        ("fc1.weight=Shard(2),R", "the tensor has 2 dimensions"),
        ("fc1.weight=[Shard(0),R", "write placements like"),
        ("fc1.weight=_S(0, 3),R", "split_factor"),
        ("fc1.weight=Partial(),R", "cannot be partial"),
        ("linear=S0R = RR x S1R", "has no such strategy"),
        ("fc1.weight=S0R = S0R x RR", "only ops have strategies"),
    ],
)
def test_a_bad_pin_is_refused(cli, models, pin, message):
    assert message in cli.error("plan", models / "mlp.pt2", "--mesh", "2x2", "--pin", pin)


def test_each_listed_strategy_can_be_pinned_by_its_name(cli, models, tmp_path):
    graph, plan = models / "mlp.pt2", tmp_path / "plan.json"
    for listed in cli.json("strategies", graph, "--node", "linear_1", "--mesh", "2x2"):
        words = "plan", graph, "--mesh", "2x2", "--pin", f"fc2={listed['name']}", "-o", plan
        if "+P" in "".join(listed["inputs"][:2]):
            assert "as a partial sum, which it never is" in cli.error(*words)
            continue
        made = cli.json(*words)
        assert cli.json("explain", plan, "linear_1")["inputs"] == listed["inputs"]
        assert made["tensors"]["linear_1"]["layout"] == listed["outputs"][0]


@pytest.mark.parametrize(
    ("words", "status"),
    [("--batch 8", 2), ("--bind s0=8", 1), ("--dynamic input_ids:0 --bind s0=8", 1)],
)
def test_a_static_export_says_how_to_get_a_batch_that_can_change(cli, models, words, status):
    refusal = cli.error("plan", models / "gpt2.pt2", "--mesh", 2, *words.split(), status=status)
    assert "export with dynamic_shapes=" in refusal

"""Plans of real models, through the CLI and a real daemon."""

import json
import re

import pytest

GIB = 1 << 30
USABLE = 61 * GIB + GIB // 2  # of an H100
SMALL_MODELS = [
    "attention-eager",
    "batchnorm",
    "bert-base",
    "gpt2",
    "gpt2-core",
    "gpt2-dynamic",
    "gpt2-torch210",
    "mlp",
    "resnet50",
    "t5-small",
    "tiny-with-weights",
    "vit-base",
]
CASES = [(model, mesh) for model in SMALL_MODELS for mesh in ("8", "2x4")]


@pytest.fixture
def plan(cli, models):
    def make(model, mesh, *options, pins=()):
        pinned = [word for pin in pins for word in ("--pin", pin)]
        return cli.json("plan", models / f"{model}.pt2", "--mesh", mesh, *options, *pinned)

    return make


def assert_good(made, memory=USABLE):
    assert made["fallbacks"] == []
    assert made["peak_bytes"] <= memory
    assert 0.7 * made["step_seconds"] < made["lower_bound_seconds"] <= made["step_seconds"]
    assert 0 <= made["search_gap"] <= 0.03
    for baseline in made["baselines"].values():
        assert baseline["fits"] == (baseline["peak_bytes"] <= memory)
        assert not baseline["fits"] or made["step_seconds"] <= baseline["step_seconds"]


def steps(made, tensor, key="steps"):
    edges = [edge for edge in made["redistributions"] if edge["tensor"] == tensor]
    return [(step["kind"], step["axes"]) for edge in edges for step in edge[key]]


@pytest.mark.parametrize(("model", "mesh"), [*CASES, ("llama3-8b", "8x8"), ("llama3-70b", "16x8")])
def test_every_model_gets_a_plan_near_its_bound_that_no_baseline_beats(plan, tmp_path, model, mesh):
    assert_good(plan(model, mesh, "-o", tmp_path / "plan.json"))
    made = json.loads((tmp_path / "plan.json").read_text())["plan"]
    assert made["search_seconds"] == pytest.approx(made["step_seconds"], rel=0.05)


@pytest.mark.parametrize("memory", ["10GiB", "14GiB"])
def test_a_baseline_is_what_its_flag_gives_and_beats_its_leanest_setting(plan, memory):
    options = ("--memory", memory, "--microbatches", "2", "--reduce-dtype", "float32")
    free = plan("llama3-8b", "8x8", *options)
    for name in ("fsdp", "tp"):
        listed, asked = free["baselines"][name], (*options, "--baseline", name)
        made = plan("llama3-8b", "8x8", *asked)
        assert free["step_seconds"] <= made["step_seconds"] == listed["step_seconds"]
        assert 0 < len(made["recomputed_blocks"]) == listed["recomputed_blocks"]
        leanest = plan("llama3-8b", "8x8", *asked, "--gather-again=always", "--recompute=always")
        assert listed["step_seconds"] <= leanest["step_seconds"]


def test_a_baseline_keeps_parameters_and_recomputes_as_memory_and_options_allow(plan):
    def fsdp(*options):
        return plan("gpt2", "8", *options)["baselines"]["fsdp"]

    roomy, freeing = fsdp(), fsdp("--gather-again", "always")
    assert roomy["recomputed_blocks"] == roomy["parameters_gathered_again"] == 0
    assert (
        roomy["parameters_kept"]
        == freeing["parameters_gathered_again"] + freeing["parameters_kept"]
    )
    assert roomy["step_seconds"] < freeing["step_seconds"]
    limit = ("--memory", f"{freeing['peak_bytes'] * 9 // 10}B")
    tight, keeping = fsdp(*limit), fsdp(*limit, "--gather-again", "never")
    assert tight["fits"]
    assert keeping["parameters_gathered_again"] == 0
    assert 0 < tight["recomputed_blocks"] <= keeping["recomputed_blocks"]
    ddp = plan("llama3-8b", "8x8", "--memory", "30GiB", "--recompute", "never")["baselines"]["ddp"]
    assert (ddp["fits"], ddp["recomputed_blocks"]) == (False, 0)


def test_the_gain_is_over_the_fastest_baseline_that_fits(plan, cli, models):
    options = ("--memory", "16GiB")
    made = plan("llama3-8b", "8x8", *options)
    times = {name: b["step_seconds"] for name, b in made["baselines"].items() if b["fits"]}
    assert "ddp" not in times
    assert made["best_baseline"] == min(times, key=times.get)
    assert made["gain"] == pytest.approx(1 - made["step_seconds"] / min(times.values()))
    report = cli("plan", models / "llama3-8b.pt2", "--mesh", "8x8", *options).stdout
    assert f"{made['best_baseline']}, the best baseline" in report
    assert f"recomputes {made['baselines']['fsdp']['recomputed_blocks']} blocks" in report


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ([], "float32"),
        (["--optimizer-dtype", "bfloat16"], "bfloat16"),
        (["--parameter-dtype", "float16"], "float16"),
        (["--parameter-dtype", "bfloat16", "--optimizer-dtype", "float32"], "float32"),
        (["--parameter-dtype", "bfloat16", "--optimizer", "sgd"], None),
        (["--parameter-dtype", "bfloat16", "--inference"], None),
    ],
)
def test_a_plan_says_if_its_optimizer_state_has_16_bits(plan, cli, models, options, dtype):
    assert plan("mlp", "2", *options).get("optimizer_state_dtype") == dtype
    report = cli("plan", models / "mlp.pt2", "--mesh", "2", *options).stdout
    assert ("kept in 16 bits" in report) == (dtype in ("bfloat16", "float16"))


@pytest.mark.parametrize("mesh", ["1", "3x2", "2x2x2", "2x2x2x2"])
def test_meshes_may_be_uneven_and_have_up_to_four_axes(plan, mesh):
    assert_good(plan("vit-base", mesh))


def test_flops_are_two_for_each_multiply_add(plan):
    made = plan("mlp", "2")
    rows = made["tensors"]["x"]["shape"][:-1]
    weights = [t["shape"] for name, t in made["tensors"].items() if name.endswith("weight")]
    assert len(rows) >= 1
    tokens = rows[0] * (rows[1] if len(rows) > 1 else 1)
    assert made["flops"] == sum(2 * tokens * shape[0] * shape[1] for shape in weights)


def test_only_as_many_blocks_are_recomputed_as_the_limit_needs(plan, cli, models):
    tight = plan("llama3-70b", "8x8", "--memory", "40GiB")
    roomier = plan("llama3-70b", "8x8", "--memory", "70GiB", "--gather-again", "always")
    assert_good(tight, 40 * GIB)
    assert list(roomier["recomputation"]) == ["cheap"]
    assert 0 < len(roomier["recomputed_blocks"]) < 80
    assert list(tight["recomputation"]) == ["cheap", "products"]
    assert len(tight["recomputation"]["products"]) < 20
    assert tight["peak_bytes"] > 0.9 * 40 * GIB
    options = ("--mesh", "8x8", "--memory", "40GiB", "--recompute", "never")
    refusal = cli.error("plan", models / "llama3-70b.pt2", *options)
    assert "no plan fits 40 GiB on mesh 8x8; the smallest peak found is 7" in refusal
    assert "activations" in refusal


@pytest.mark.parametrize("model", ["gpt2", "t5-small", "resnet50", "mlp"])
def test_the_smallest_peak_found_works_as_a_limit(plan, cli, models, model):
    refusal = cli.error("plan", models / f"{model}.pt2", "--mesh", "2x4", "--memory", "1MiB")
    amount, unit = re.search(r"smallest peak found is (\S+) (\w+)", refusal).groups()
    peak = plan(model, "2x4", "--memory", amount + unit)["peak_bytes"]
    assert 0.8 < peak / (float(amount) * {"MiB": 1 << 20, "GiB": GIB}[unit]) <= 1


@pytest.mark.parametrize(("model", "mesh"), [("whisper", "6"), ("deepseek-v3", "6")])
def test_the_search_closes_its_gap_at_the_smallest_peak(cli, models, model, mesh):
    asked = ("plan", models.parent / "families" / f"{model}.pt2", "--mesh", mesh, "--memory")
    smallest = re.search(r"smallest peak found is (\S+ \w+)", cli.error(*asked, "1KiB"))[1]
    assert cli.json(*asked, smallest.replace(" ", ""))["search_gap"] <= 0.03


@pytest.mark.parametrize("model", ["mlp", "resnet50"])
def test_a_plan_that_waits_for_the_host_trades_collectives_for_compute(plan, model):
    made = plan(model, "8")
    assert made["gain"] > 0.05
    assert made["lower_bound_seconds"] > 0.7 * made["step_seconds"]


def test_a_search_over_meshes_gives_the_smallest_peak_of_all(cli, models):
    def smallest(*where):
        refusal = cli.error("plan", models / "gpt2.pt2", *where, "--memory", "1MiB")
        return float(re.search(r"smallest peak found is (\S+) GiB", refusal)[1])

    each = [smallest("--mesh", mesh) for mesh in ("8", "4x2", "2x4")]
    assert smallest("--devices", "8") == min(each)


def test_a_refusal_has_a_smallest_peak_where_no_baseline_gives_one(cli, models):
    graph = models.parent / "families" / "unet.pt2"
    assert "smallest peak found" in cli.error("plan", graph, "--mesh", "3x2", "--memory", "1KiB")


UP = "p_model_model_layers_1_mlp_up_proj_weight"
ACTIVATIONS_BY_BATCH = ["linear*=S01RR", "silu*=S01RR"]


def test_pins_reach_ddp_zero_and_fsdp(plan):
    whole = ["*.weight=RR", "*.weight=R", *ACTIVATIONS_BY_BATCH]
    ddp = plan("llama3-8b", "8x8", "--memory", "80GiB", pins=whole)
    assert steps(ddp, UP) == []
    assert "reduce" in steps(ddp, UP, "backward_steps")[0][0]
    assert ddp["step_seconds"] <= ddp["baselines"]["ddp"]["step_seconds"]

    pins = ["*.weight=S01R", "*.weight=S01", *ACTIVATIONS_BY_BATCH]
    zero, fsdp = (
        plan("llama3-8b", "8x8", "--gather-again", when, pins=pins) for when in ("never", "always")
    )
    assert {kind for kind, _ in steps(zero, UP)} == {"gather"}
    assert {kind for kind, _ in steps(zero, UP, "backward_steps")} == {"reduce_scatter"}
    assert zero["step_seconds"] < fsdp["step_seconds"]
    assert fsdp["peak_bytes"] + 10 * GIB < zero["peak_bytes"] < ddp["peak_bytes"]


def test_pins_reach_hsdp(plan):
    hsdp = plan("llama3-8b", "8x8", pins=["*.weight=S1R", *ACTIVATIONS_BY_BATCH])
    assert steps(hsdp, UP) == [("gather", [1])]
    assert steps(hsdp, UP, "backward_steps") == [("reduce_scatter", [1]), ("all_reduce", [0])]
    assert set(hsdp["baselines"]) == {"ddp", "fsdp", "hsdp", "tp"}


def test_pins_reach_tensor_sequence_and_vocabulary_parallelism(plan):
    made = plan(
        "llama3-8b",
        "8x8",
        pins=[
            "*[qkvep]_proj.weight=S1R",
            "*o_proj.weight=RS1",
            "*down_proj.weight=RS1",
            "*embed_tokens.weight=S1R",
            "*lm_head.weight=S1R",
            "scaled_dot_product_attention*=S0S1RR",
            "linear_1[12]=S0RS1",
            "linear_6=S0RR+P1",
            "rsqrt*=S0S1R",
            "embedding=S0RR+P1",
            "linear_224=S0RS1",
        ],
    )
    assert steps(made, UP) == []
    assert steps(made, "linear_6") == [("reduce_scatter", [1])]
    assert steps(made, "p_model_model_embed_tokens_weight") == []
    assert steps(made, "linear_224") == []
    assert made["step_seconds"] >= plan("llama3-8b", "8x8")["lower_bound_seconds"]


def test_a_fused_qkv_splits_by_heads(plan):
    made = plan("gpt2", "4", pins=["scaled_dot_product_attention*=RS0RR", "addmm=RS0{3*_}"])
    assert made["tensors"]["addmm"]["local_shape"][1] == 3 * 768 // 4
    assert steps(made, "addmm") == []


def test_precision_optimizer_and_accumulation_change_memory_and_time(plan):
    def ddp(*options):
        return plan("bert-base", "8", "--baseline", "ddp", *options)

    stock = ddp()
    parameters = stock["memory_at_peak"]["parameters"]
    assert stock["memory_at_peak"]["optimizer"] == pytest.approx(2 * parameters, rel=1e-3)
    assert ddp("--optimizer", "SGD")["memory_at_peak"]["optimizer"] == 0
    halved = ddp("--optimizer-dtype", "bf16")["memory_at_peak"]["optimizer"]
    assert 2 * halved == stock["memory_at_peak"]["optimizer"]
    mixed = ddp("--compute-dtype", "bfloat16")
    assert mixed["memory_at_peak"]["parameters"] == parameters
    assert mixed["step_seconds"] < stock["step_seconds"] / 2
    moved = [
        sum(step["bytes"] for edge in made["redistributions"] for step in edge["backward_steps"])
        for made in (stock, ddp("--reduce-dtype", "bfloat16"))
    ]
    assert moved[1] == pytest.approx(moved[0] / 2, rel=1e-3)
    # Gradients are reduced once, but added up each time.
    assert 3.5 < ddp("--microbatches", "4")["step_seconds"] / stock["step_seconds"] < 4.1
    assert ddp("--inference")["memory_at_peak"]["optimizer"] == 0


def test_devices_searches_the_meshes(cli, models, plan):
    made = cli.json("plan", models / "gpt2.pt2", "--devices", "16")
    times = [tried["step_seconds"] for tried in made["meshes"]]
    *others, three_axes = sorted((tried["mesh"] for tried in made["meshes"]), key=len)
    assert sorted(others) == [[2, 8], [4, 4], [8, 2], [16]]
    assert sorted(three_axes) == [2, 2, 4]
    assert times == sorted(times)
    assert made["step_seconds"] == times[0] <= plan("gpt2", "2x8")["step_seconds"]
    # Only the meshes that lose go without these.
    assert made["lower_bound_seconds"] > 0
    assert made["baselines"]


def test_one_request_gives_one_plan_whatever_the_threads(start_daemon, models):
    plans = []
    for threads in (1, 3):
        cli = start_daemon("--solve-threads", threads).cli
        made = cli.json("plan", models / "t5-small.pt2", "--mesh", "2x4", "--memory", "1200MiB")
        plans.append(json.dumps({**made, "planning_seconds": 0}))
    assert plans[0] == plans[1]


def test_batch_norm_lists_its_strategies(cli, models):
    listed = cli.json(
        "strategies", models / "batchnorm.pt2", "--node", "batch_norm", "--mesh", "2x2"
    )
    sync = {strategy["name"]: strategy["sync"] for strategy in listed}
    local = ["RS0 = RS0 x S0", "S1S0 = RS0 x S0", "RS1 = RS1 x S1", "S0S1 = RS1 x S1"]
    local += ["RS01 = RS01 x S01", *(f"{out} = RR x R" for out in ("RR", "S0R", "S1R", "S01R"))]
    shared = ["S0R = S0R x R", "S1R = S1R x R", "S01R = S01R x R"]
    shared += ["S0S1 = S0S1 x S1", "S1S0 = S1S0 x S0"]
    assert [sync[name] for name in local] == [False] * 9
    assert [sync[f"{name} WITH SYNC_BN"] for name in shared] == [True] * 5
    assert all(s["exchanges"] and s["backward_exchanges"] for s in listed if s["sync"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--mesh", "2x0"], "--mesh"),
        (["--mesh", "2x2x2x2x2"], "--mesh"),
        (["--mesh", "2", "--pin", "nothing*=S0R"], "pin 'nothing*=S0R': it matches no parameter"),
        (["--mesh", "2", "--pin", "x=S5R"], "pin 'x=S5R'"),
        (["--mesh", "2", "--pin", "*weight=RR+P0"], "cannot be partial"),
        (["--mesh", "2", "--memory", "1KiB"], "the smallest peak found is"),
        (["--mesh", "2", "--optimizer", "lion"], "optimizer: 'lion' is not one of adamw"),
        (["--mesh", "2", "--compute-dtype", "int8"], "compute_dtype: 'int8'"),
        (["--devices", "4", "--pin", "x=RR"], "pins name mesh axes"),
    ],
)
def test_bad_requests_are_refused_with_the_cause(cli, models, options, message):
    done = cli("plan", models / "mlp.pt2", *options, status=None)
    assert done.returncode in (1, 2)
    assert message in done.stderr
    assert done.stdout == ""


def test_control_flow_is_refused_by_name(cli, models):
    assert "cond" in cli.error("plan", models / "oddities.pt2", "--mesh", "2")

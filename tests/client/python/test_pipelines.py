"""Pipelines train to the unsharded model's numbers."""

import copy
import itertools
import random
import signal

import families
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from pipelined import (
    SCHEDULES,
    THOROUGH,
    Block,
    Stack,
    assert_stage_is_same,
    assert_trains_the_same,
    by_microbatches,
    cut,
    rows_of,
    sampled,
    stack,
)
from ranks import RankError, Ranks, device_mesh, on_pair
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import shardplan
from shardplan.checking import compare_training

WITHIN_STAGES = {
    "ddp": {"baseline": "ddp"},
    "fsdp": {"baseline": "fsdp", "hold_parameters": "never", "gather_again": "always"},
    "held": {"baseline": "fsdp", "hold_parameters": "always"},
    "tp": {"baseline": "tp", "recompute": "always"},
    "selective": {"baseline": "fsdp", "recompute": "selective"},
    "random": {"random_seed": 3},
    "chunks": {"random_seed": 1, "memory": 1},
}


def train_stack(shape, schedule, options):
    (model, batch), (plain, _) = stack(layers=2 * shape[0]), stack(layers=2 * shape[0])
    sharded = cut(model, batch, device_mesh(shape), schedule, **options)
    if options.get("memory") == 1:
        assert sharded.plan.message.chunk_plans[-1].chunking.regions
    assert_trains_the_same(sharded, plain, batch)


@pytest.mark.parametrize(
    ("schedule", "within"),
    sampled([("1f1b", "held"), ("zbv", "tp")], itertools.product(SCHEDULES, WITHIN_STAGES)),
)
def test_each_schedule_trains_with_any_plan_within_stages(ranks, schedule, within):
    ranks.run(train_stack, (2, 2), schedule, WITHIN_STAGES[within], timeout=120)


@pytest.mark.parametrize(
    ("schedule", "transport"),
    sampled([("interleaved", "ucx")], itertools.product(SCHEDULES, ["torch", "ucx"])),
)
def test_four_stages_train_over_either_transport(ranks, schedule, transport):
    ranks.run(train_stack, (4,), schedule, {"transport": transport}, timeout=120)


def train_on_ranks_in_any_order(transport):
    (model, batch), mesh = stack(), DeviceMesh("cpu", [[3, 1], [2, 0]])
    sharded = cut(model, batch, mesh, "zbv", baseline="ddp", transport=transport)
    assert ("head.bias" in sharded.state_dict()) == (dist.get_rank() in (3, 1))
    assert_trains_the_same(sharded, copy.deepcopy(model), batch)


@pytest.mark.parametrize("transport", sampled([], ["torch", "ucx"]))
def test_stages_follow_the_meshs_order(ranks, transport):
    ranks.run(train_on_ranks_in_any_order, transport)


def mixtral(layers, batch):
    torch.manual_seed(0)
    config = transformers.MixtralConfig(
        vocab_size=families.VOCABULARY,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=4,
        output_router_logits=True,
        router_aux_loss_coef=0.1,
        use_cache=False,
    )
    ids, labels = families.tokens(batch, 8)
    labels[:, 0] = -100
    return transformers.MixtralForCausalLM(config), {"input_ids": ids, "labels": labels}


def train_family(family, shape, schedule, options):
    layers = shape[0] * (1 if schedule == "1f1b" or family == "t5" else 2)
    if family == "mixtral":
        (model, batch), reference, tolerance = mixtral(layers, 8), by_microbatches(2), 1e-4
    else:
        model, batch = families.build(family, layers=layers, batch=8)
        reference, tolerance = None, 1e-5 if family in families.CAST_DOWN else 1e-9
    plain = copy.deepcopy(model)
    sharded = cut(model, batch, device_mesh(shape), schedule, **options)
    assert_trains_the_same(sharded, plain, batch, tolerance, reference=reference)
    expected, found = plain.eval()(**batch), shardplan.evaluate(sharded.eval(), **batch)
    name = "logits" if family != "gpt2" else ()
    torch.testing.assert_close(found[name], expected[name], rtol=0, atol=10 * tolerance)


MODELS = [
    ("bert", "1f1b", {}),
    ("gpt2", "zbv", {"baseline": "tp"}),
    ("t5", "interleaved", {}),
    ("llama", "1f1b", {"attention": "ring"}),
]
MODELS = sampled([("mixtral", "zbv", {"experts": "routed"})], MODELS)


@pytest.mark.parametrize(("family", "schedule", "options"), MODELS)
def test_real_models_are_cut_as_they_are(ranks, family, schedule, options):
    ranks.run(train_family, family, (2, 2), schedule, options)


@pytest.mark.skipif(not THOROUGH, reason="needs SHARDPLAN_THOROUGH=1")
@pytest.mark.parametrize("transport", ["torch", "ucx"])
def test_eight_ranks_train(daemon, transport):
    with Ranks(8, {"SHARDPLAN_SERVER": daemon.address}, preload=families.MODULES) as pool:
        for schedule in SCHEDULES:
            options = {"transport": transport, "recompute": "always"}
            pool.run(train_stack, (2, 2, 2), schedule, options | {"random_seed": 1})
            pool.run(train_family, "llama", (4, 2), schedule, options | {"attention": "gather"})
            pool.run(train_family, "mixtral", (2, 2, 2), schedule, options | {"experts": "routed"})


@pytest.mark.parametrize("schedule", sampled(["zbv"], SCHEDULES))
@on_pair
def test_any_number_of_rows_makes_a_step_and_steps_add_up(mesh, schedule):
    (model, batch), (plain, _) = stack(rows=15), stack()
    batch["labels"][2:4] = -100
    sharded = cut(model, batch, mesh, schedule, microbatches=3)
    for rows in rows_of(batch, 0, 15), rows_of(batch, 0, 2), rows_of(batch, 4, 5):
        (expected := plain(**rows))["loss"].backward()
        torch.testing.assert_close(shardplan.step(sharded, **rows), expected["loss"])
        torch.testing.assert_close(shardplan.evaluate(sharded, **rows), expected)
    assert_stage_is_same(sharded, plain)


@pytest.mark.parametrize("depth", sampled([2], ["auto"]))
@on_pair
def test_ranks_may_pass_their_own_rows_of_a_global_batch(mesh, depth):
    (model, batch), (plain, _) = stack(rows=8), stack()
    start, stop = [(0, 3), (3, 8)][mesh.get_local_rank()]
    own = rows_of(batch, start, stop)
    sharded = shardplan.parallelize(
        model, (), mesh, own, batch="local", pipeline=depth, global_batch=8
    )
    (expected := plain(**batch))["loss"].backward()
    torch.testing.assert_close(shardplan.step(sharded, **own), expected["loss"])
    assert_stage_is_same(sharded, plain)
    logits = shardplan.evaluate(sharded.eval(), **own)["logits"]
    torch.testing.assert_close(logits, expected["logits"][start:stop])


class Normed(nn.Module):
    """It takes floats, has running statistics, and has a result that the loss does not use."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(4)
        )
        self.probe = nn.Linear(4, 4)

    def forward(self, x, labels):
        probed = self.probe(x)
        for block in self.blocks:
            x = x + block(x)
        return {"loss": functional.cross_entropy(x, labels), "probed": probed + x}


@on_pair
def test_buffers_arguments_and_unused_results_are_as_without_stages(mesh):
    model, x = Normed().double(), torch.randn(12, 4, dtype=torch.float64)
    plain, labels = copy.deepcopy(model), torch.arange(12) % 4
    ours, theirs = ({"x": x.clone().requires_grad_(), "labels": labels} for _ in range(2))
    sharded = cut(model, ours, mesh, "zbv", size=4)
    torch.testing.assert_close(shardplan.step(sharded, **ours), by_microbatches(4)(plain, theirs))
    assert_stage_is_same(sharded, plain)
    torch.testing.assert_close(ours["x"].grad, theirs["x"].grad)
    torch.testing.assert_close(shardplan.evaluate(sharded.eval(), **ours), plain.eval()(**theirs))


@pytest.mark.parametrize("recompute", sampled(["never"], ["always"]))
@on_pair
def test_deferred_weight_gradients_take_no_extra_flops(mesh, recompute):
    from shardplan.pipeline import runner

    (model, batch), flops, deferred = stack(), {}, []
    weight_backward = runner.weight_backward

    def counting(postponed):
        before = counter.get_total_flops()
        weight_backward(postponed)
        deferred.append(counter.get_total_flops() - before)

    for schedule in "interleaved", "zbv":
        sharded = cut(model, batch, mesh, schedule, recompute=recompute)
        with FlopCounterMode(display=False) as counter, pytest.MonkeyPatch.context() as patch:
            patch.setattr(runner, "weight_backward", counting)
            shardplan.step(sharded, **batch)
        flops[schedule] = torch.tensor(counter.get_total_flops())
        dist.all_reduce(flops[schedule])
    dist.all_reduce(later := torch.tensor(sum(deferred)))
    with FlopCounterMode(display=False) as counter:
        model(**batch)
    assert flops["zbv"] == flops["interleaved"] and later == counter.get_total_flops()
    assert (flops["zbv"] == 3 * later) == (recompute == "never")


class Dropping(nn.Module):
    def __init__(self, dropping):
        super().__init__()
        self.blocks = nn.ModuleList(Block(2, 0) for _ in range(4))
        self.drops = nn.ModuleList(nn.Dropout(0.5 * (index in dropping)) for index in range(4))

    def forward(self, x, labels):
        kept = []
        for block, drop in zip(self.blocks, self.drops, strict=True):
            x = drop(block(x))
            kept.append(x != 0)
        return torch.stack(kept, 1)


@pytest.mark.parametrize("opaque", sampled([["drops.*"]], [[]]), ids=str)
@on_pair
def test_stages_and_microbatches_drop_different_elements(mesh, opaque):
    batch = {"x": torch.randn(4, 64, 2), "labels": torch.zeros(4)}
    model = Dropping(range(4))
    kept = shardplan.evaluate(cut(model, batch, mesh, "interleaved", 1, opaque=opaque), **batch)
    assert len(kept.flatten(0, 1).flatten(1).unique(dim=0)) == 16


@pytest.mark.parametrize("opaque", sampled([[]], [["drops.*"]]), ids=str)
@on_pair
def test_generators_stay_in_step_where_one_stage_draws(mesh, opaque):
    batch = {"x": torch.randn(4, 64, 2), "labels": torch.zeros(4)}
    sharded = cut(Dropping([0]), batch, mesh, "1f1b", 1, opaque=opaque)
    draws = []
    for seed in 1, None, 1:
        seed is None or (torch.manual_seed(seed), random.seed(seed))
        draws.append(shardplan.evaluate(sharded, **batch))
    assert torch.equal(draws[0], draws[2]) and not torch.equal(draws[0], draws[1])
    dist.all_gather_object(following := [None, None], (float(torch.rand(())), random.random()))
    assert following[0] == following[1]


class Counting(nn.Module):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def forward(self, x):
        self.calls[0] += 1
        return x * (1 + 1 / self.calls[0])


@on_pair
def test_parts_that_run_eagerly_keep_their_state_on_their_stage(mesh):
    model, x = Normed().double(), torch.randn(12, 4, dtype=torch.float64)
    for block in model.blocks:
        block.append(Counting([0]))
    plain, batch = copy.deepcopy(model), {"x": x, "labels": torch.arange(12) % 4}
    sharded = cut(model, batch, mesh, "zbv", size=4, opaque=["blocks.*.1"])
    assert_trains_the_same(sharded, plain, batch, reference=by_microbatches(4))
    rows = rows_of(batch, 0, 4)
    torch.testing.assert_close(shardplan.evaluate(sharded.eval(), **rows), plain.eval()(**rows))
    model.blocks[3][2].calls = model.blocks[0][2].calls
    with pytest.raises(shardplan.InputError, match=r"changes .*calls.* in another chunk"):
        cut(model, batch, mesh, "zbv", size=4, opaque=["blocks.*.2"])


@pytest.mark.parametrize("schedule", sampled([], SCHEDULES))
@on_pair
def test_a_saved_plan_trains_a_model_whose_first_stage_is_frozen(mesh, schedule, tmp_path):
    model, batch = stack()
    for frozen in model.embedding, model.blocks[:2], model.blocks[3].up:
        frozen.requires_grad_(False)
    options = {"pipeline": 2, "schedule": schedule, "microbatches": 6} | SCHEDULES[schedule]
    example, path = rows_of(batch, 0, 2), tmp_path / f"{dist.get_rank()}.json"
    shardplan.plan(model, (), mesh, example, **options).save(path)
    sharded = shardplan.parallelize(model, (), mesh, example, plan=path)
    assert_trains_the_same(sharded, copy.deepcopy(model), batch)
    forward_only = cut(model, batch, mesh, schedule, inference=True)
    torch.testing.assert_close(shardplan.evaluate(forward_only, **batch), model(**batch))


def train_on_own_rows(cluster, family, schedule):
    """As a DistributedSampler and a padding collator give them."""
    model, batch = (
        mixtral(4, 8) if family == "mixtral" else families.build(family, layers=4, batch=8)
    )
    model.config.use_cache, rank = True, dist.get_rank()
    batch["labels"][:, 0] = -100
    lengths, plain = [8, 6, 7, 8], copy.deepcopy(model)
    for row, length in enumerate(n for n in lengths for _ in range(2)):
        batch["labels"][row, length:] = -100
    batch["attention_mask"] = (
        torch.arange(8) < torch.tensor(lengths).repeat_interleave(2)[:, None]
    ).long()
    own = {name: x[2 * rank : 2 * rank + 2, : lengths[rank]] for name, x in batch.items()}
    options = {"pipeline": 2, "schedule": schedule, "global_batch": 8, "cluster": cluster}
    sharded = shardplan.parallelize(model, (), device_mesh((2, 2)), own, batch="local", **options)
    size = sharded.plan.message.microbatch_size
    assert size < 8
    expected = by_microbatches(size)(plain, batch)
    torch.testing.assert_close(shardplan.step(sharded, **own), expected, rtol=1e-4, atol=0)
    assert_stage_is_same(sharded, plain, 1e-4)


@pytest.mark.parametrize("case", sampled([], [("llama", "zbv"), ("mixtral", "1f1b")]), ids=str)
def test_local_batches_of_real_models_may_have_any_lengths(ranks, tmp_path, case):
    """On slow devices, microbatches pay even for so small a model."""
    slow = tmp_path / "slow.json"
    slow.write_text('{"profile": "cpu", "float32Flops": 1e6, "float64Flops": 1e6}')
    ranks.run(train_on_own_rows, slow, *case)


def state_of(model, optimizer, recipe):
    options = StateDictOptions(flatten_optimizer_state_dict=recipe == "flat")
    weights, moments = get_state_dict(model, optimizer, options=options)
    return {"m": weights, "o": optimizer.state_dict() if recipe == "plain" else moments}


def restore(model, optimizer, recipe, folder):
    dcp.load(state := state_of(model, optimizer, recipe), checkpoint_id=folder)
    if recipe == "plain":
        model.load_state_dict(state["m"])
        optimizer.load_state_dict(state["o"])
    else:
        options = StateDictOptions(flatten_optimizer_state_dict=recipe == "flat")
        given = {"model_state_dict": state["m"], "optim_state_dict": state["o"]}
        set_state_dict(model, optimizer, **given, options=options)


def resume(folder, recipe, plans):
    """Only the first optimizer is given the right rate."""
    plain, batch = stack()
    reference = torch.optim.AdamW(plain.parameters(), 0.01)
    for number, (shape, schedule) in enumerate(plans):
        model, mesh = stack()[0], device_mesh(shape)
        if schedule is None:
            sharded = shardplan.parallelize(model, (), mesh, batch, baseline="fsdp")
        else:
            options = {"baseline": "fsdp"} if len(shape) > 1 else {}
            sharded = cut(model, batch, mesh, schedule, **options)
        trained = [p for name, p in sharded.named_parameters() if not name.startswith("unused")]
        optimizer = torch.optim.AdamW(trained, 1.0 if number else 0.01)
        if number:
            restore(sharded, optimizer, recipe, f"{folder}/{number - 1}")
        shardplan.step(sharded, **batch)
        plain(**batch)["loss"].backward()
        for each in optimizer, reference:
            each.step()
            each.zero_grad()
        if schedule is not None:
            assert_stage_is_same(sharded, plain, 1e-7)
        dcp.save(state_of(sharded, optimizer, recipe), checkpoint_id=f"{folder}/{number}")
    saved = dcp.FileSystemReader(f"{folder}/0").read_metadata().state_dict_metadata
    assert {key[2:] for key in saved if key.startswith("m.")} == set(plain.state_dict())
    torch.save(optimizer.state_dict(), own := f"{folder}/{dist.get_rank()}.pt")
    optimizer.load_state_dict(torch.load(own, weights_only=True))


@pytest.mark.parametrize("recipe", sampled(["default"], ["flat", "plain"]))
def test_a_checkpoint_resumes_under_another_depth_or_none(ranks, tmp_path, recipe):
    plans = [((4,), "1f1b"), ((2, 2), "zbv"), ((4,), None), ((2, 2), "zbv")]
    ranks.run(resume, tmp_path, recipe, plans[:2] if recipe == "plain" else plans)


@on_pair
def test_a_meta_model_starts_as_without_stages_and_loads_whole_tensors(mesh):
    plain, batch = stack()
    with torch.device("meta"):
        model = Stack().double()
    sharded = cut(model, batch, mesh, "1f1b")
    unstaged = shardplan.parallelize(model, (), mesh, batch).state_dict()
    values = {name: tensor.full_tensor() for name, tensor in unstaged.items()}
    for name, tensor in sharded.state_dict().items():
        torch.testing.assert_close(tensor.full_tensor(), values[name])
    assert sharded.blocks[(3, 0)[mesh.get_local_rank()]].up.weight.is_meta
    sharded.load_state_dict(plain.state_dict())
    assert_trains_the_same(sharded, plain, batch, steps=1)


@pytest.mark.parametrize("schedule", sampled([], SCHEDULES))
@on_pair
def test_a_parameters_hook_sees_each_gradient(mesh, schedule):
    (model, batch), (plain, _) = stack(6), stack(6)
    for each in model, plain:
        each.blocks[1].up.weight.register_hook(lambda grad: 2 * grad)
    sharded = cut(model, batch, mesh, schedule, recompute="always")
    shardplan.step(sharded, **batch)
    plain(**batch)["loss"].backward()
    assert_trains_the_same(sharded, plain, batch)


@on_pair
def test_check_compares_every_stage(mesh):
    (model, batch), options = stack(4, dropout=0.5), {"pipeline": 2, "global_batch": 4}
    assert shardplan.check(model, (), mesh, batch, steps=2, **options) < 1e-12
    sharded = shardplan.parallelize(model, (), mesh, batch, **options)
    if "head.bias" in sharded.state_dict():
        sharded.head.bias.register_post_accumulate_grad_hook(lambda p: (p.grad.mul_(2), None)[1])
    with pytest.raises(shardplan.MismatchError, match=r"gradient head\.bias"):
        compare_training(sharded, (), batch, steps=1)


@on_pair
def test_what_a_pipeline_cannot_do_is_named(mesh):
    model, batch = stack()
    sharded = cut(model, batch, mesh, "1f1b")
    with pytest.raises(shardplan.InputError, match=r"step.*clip_grad_norm_.*evaluate"):
        sharded(**batch)
    with pytest.raises(shardplan.InputError, match=r"Use shardplan\.clip_grad_norm_"):
        nn.utils.clip_grad_norm_(sharded.parameters(), 1)
    with pytest.raises(shardplan.InputError, match="cannot be copied"):
        copy.deepcopy(sharded)
    with pytest.raises(shardplan.InputError, match="needs a model that can be traced"):
        cut(model, batch, mesh, "1f1b", opaque={"": "whole"})
    sharded.head.bias = nn.Parameter(torch.zeros(families.VOCABULARY, dtype=torch.float64))
    with pytest.raises(shardplan.InputError, match=r"'head\.bias' is new"):
        shardplan.step(sharded, **batch)


def fail_in_one_stage(shape, transport):
    """The process goes on, so nothing but the pipeline can tell the others."""
    (model, batch), options = stack(), {"baseline": "tp"} if len(shape) > 1 else {}
    sharded = cut(model, batch, device_mesh(shape), "1f1b", transport=transport, **options)
    shardplan.step(sharded, **batch)
    if dist.get_rank() == 3:
        next(sharded.blocks.parameters()).register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError if dist.get_rank() == 3 else RuntimeError):
        shardplan.step(sharded, **batch)
    with pytest.raises(shardplan.ShardplanError, match="an earlier step"):
        shardplan.step(sharded, **batch)


def test_a_stage_that_fails_makes_all_ranks_fail(ranks):
    everything = itertools.product([(2, 2), (4,)], ["torch", "ucx"])
    for case in sampled([((2, 2), "torch"), ((4,), "ucx")], everything):
        # The process groups' own timeout is 300 s.
        ranks.run(fail_in_one_stage, *case, timeout=100)
    # PyTorch's caches keep the meshes whose groups are now broken.
    ranks.close()


def thaw():
    (model, batch), (plain, _) = stack(), stack()
    model.blocks[0].requires_grad_(False)
    sharded = cut(model, batch, device_mesh((2,)), "1f1b")
    for parameter in sharded.blocks[0].up.weight, sharded.blocks[0].up.bias:
        parameter.requires_grad = True
    plain.blocks[0].requires_grad_(False).up.requires_grad_(True)
    assert_trains_the_same(sharded, plain, batch, steps=4)
    for parameter in sharded.parameters():
        parameter.requires_grad = True
    is_first = dist.get_rank() == 0
    error, text = (shardplan.InputError, "only this stage's") if is_first else (RuntimeError, None)
    with pytest.raises(error, match=text):
        shardplan.step(sharded, **batch)


def test_a_parameter_is_thawed_on_all_ranks_or_all_fail(pair):
    pair.run(thaw, timeout=100)
    pair.close()


def die_in_one_stage(transport, folder):
    model, batch = stack()
    sharded = cut(model, batch, device_mesh((4,)), "1f1b", transport=transport)
    if dist.get_rank() == 2:
        next(sharded.blocks.parameters()).register_hook(
            lambda _: signal.raise_signal(signal.SIGKILL)
        )
    with pytest.raises(RuntimeError):
        shardplan.step(sharded, **batch)
    (folder / str(dist.get_rank())).touch()


@pytest.mark.parametrize("transport", sampled([], ["torch", "ucx"]))
def test_a_stage_that_dies_makes_the_others_fail(ranks, transport, tmp_path, monkeypatch):
    monkeypatch.setattr("ranks.GRACE_SECONDS", 60)
    with pytest.raises(RankError, match="rank 2: the process died"):
        ranks.run(die_in_one_stage, transport, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"0", "1", "3"}

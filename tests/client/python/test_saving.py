"""Recomputation at each level, and offload: the numbers, the traffic and the peak."""

import copy

import full_size
import measures
import pytest
import torch
import torch.distributed.checkpoint as dcp
from oracle import assert_same, twins, whole
from ranks import on_pair
from test_predictions import compare_collectives, measure_peak
from test_training import train_and_compare
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.tensor import DTensor

import shardplan
from shardplan.errors import InputError
from support.samples import THOROUGH

SELECTIVE, ACTIVATIONS = {"recompute": "selective"}, {"offload": "activations"}
THREE_LAYERS = {"sizes": {"layers": 3}}
beyond_the_pairs = pytest.mark.skipif(not THOROUGH, reason="test_feature_pairs has a sample")


@pytest.mark.parametrize(
    ("family", "kind", "transport", "options"),
    [
        ("gpt2", "sequence", "torch", SELECTIVE),
        ("bert", "sequence", "ucx", SELECTIVE | ACTIVATIONS),
        ("llama", "fsdp", "torch", SELECTIVE | ACTIVATIONS | THREE_LAYERS),
        ("vit", "fsdp", "ucx", ACTIVATIONS | {"recompute": "always"}),
        ("resnet", 3, "torch", SELECTIVE | ACTIVATIONS | THREE_LAYERS),
        ("gpt2", 5, "torch", SELECTIVE | THREE_LAYERS),
        ("gpt2", "ddp", "torch", ACTIVATIONS | THREE_LAYERS),
    ][: None if THOROUGH else 1],
)
def test_the_numbers_are_the_unsharded_ones(ranks, family, kind, transport, options):
    summary, *_ = ranks.run(train_and_compare, family, kind, (2, 2), transport, **options)
    if options.get("recompute") == "selective":
        assert set() < summary["recomputation"].keys() <= {"cheap", "products"}
    assert bool(summary["offload"]) == (summary["host_bytes"] > 0) == ("offload" in options)


@beyond_the_pairs
@pytest.mark.parametrize(
    ("family", "kind", "options"),
    [("llama", "sequence", SELECTIVE), ("bert", "fsdp", SELECTIVE | ACTIVATIONS), ("gpt2", 5, {})],
)
def test_the_collectives_that_run_are_the_programs(ranks, tmp_path, family, kind, options):
    assert compare_collectives(ranks, tmp_path / "trace.json", family, kind, (2, 2), **options) > 0


@beyond_the_pairs
def test_the_predicted_peak_is_measured_on_cpus(ranks):
    results = ranks.run(measure_peak, "llama", "sequence", (2, 2), **SELECTIVE)
    assert results[0][0] == pytest.approx(max(measured for _, measured in results), rel=0.05)


FOUR_LAYERS = {"num_hidden_layers": 4, "vocab_size": 1024}


@beyond_the_pairs
@pytest.mark.parametrize(
    ("case", "options"),
    [
        (("llama-8b", (2, 4), 4, 8192, FOUR_LAYERS), SELECTIVE | {"baseline": "tp"}),
        (("llama-8b", (8,), 8, 8192, FOUR_LAYERS), ACTIVATIONS | {"baseline": "fsdp"}),
        (("llama-8b", (2,), 2, 64, FOUR_LAYERS), {"offload": "optimizer"}),
    ],
)
def test_the_peak_is_the_cuda_allocators(null_gpu, case, options):
    peaks = null_gpu.run(full_size.peaks, *case, **options)
    assert peaks.predicted == pytest.approx(peaks.allocated, rel=0.05)


class Layer(nn.Module):
    """With dropout, and a choice by top-k."""

    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 32), nn.Linear(32, 8)
        self.dropout = nn.Dropout(0.3)

    def forward(self, x):
        hidden = self.dropout(nn.functional.gelu(self.up(self.norm(x))))
        best, places = hidden.topk(8)
        return x + self.down(hidden * hidden.sigmoid()) * best * places


def layers():
    torch.manual_seed(0)
    return nn.Sequential(Layer(), Layer(), Layer()).double(), torch.randn(6, 8).double()


def gradients(module, x):
    torch.manual_seed(1)
    module.zero_grad()
    module(x).to_local().square().sum().backward()
    return [parameter.grad.full_tensor() for parameter in module.parameters()]


@on_pair
def test_dropout_is_replayed_and_a_choice_is_kept(mesh):
    model, x = layers()
    fsdp = {"baseline": "fsdp", "gather_again": "always"}
    expected = gradients(shardplan.parallelize(model, (x,), mesh, recompute="never", **fsdp), x)
    for options in (SELECTIVE, {"recompute": "always"}, SELECTIVE | ACTIVATIONS):
        sharded = shardplan.parallelize(model, (x,), mesh, **fsdp, **options)
        plan = sharded.plan.message
        rerun = {plan.strategies[node.strategy].op for node in plan.nodes if not node.kept}
        assert "aten.dropout.default" in rerun
        assert "aten.topk.default" not in rerun
        torch.testing.assert_close(gradients(sharded, x), expected, rtol=1e-12, atol=1e-12)
        if options is SELECTIVE and THOROUGH:
            compiled = torch.compile(sharded, backend="aot_eager", fullgraph=True)
            torch.testing.assert_close(gradients(compiled, x), expected)


class Centred(nn.Linear):
    def __init__(self, centres):
        super().__init__(8, 8)
        self.register_buffer("centres", torch.randn(centres, 8))

    def forward(self, x):
        return (super().forward(x) - self.centres[0]).sin()


@on_pair
def test_a_second_run_never_reads_a_buffer_that_has_changed(mesh):
    def losses_before_a_write(centres):
        x = torch.randn(6, 8).double()
        model, plain = twins(lambda: nn.Sequential(Centred(centres), Centred(centres)))
        model = shardplan.parallelize(model, (x,), mesh, recompute="always")
        loss = whole(model(x)).sum() + plain(x).sum()
        for buffer in (*model.buffers(), *plain.buffers()):
            buffer.mul_(2)
        return model, plain, loss

    model, plain, loss = losses_before_a_write(1)
    loss.backward()
    assert_same(model, plain)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        losses_before_a_write(10000)[2].backward()


def take_steps(module, optimizer, x, count=2):
    def closure():
        optimizer.zero_grad()
        result = module(x)
        loss = (result.full_tensor() if isinstance(result, DTensor) else result).square().sum()
        loss.backward()
        nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        return loss

    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(count):
        assert optimizer.step(closure) > 0
        schedule.step()


def assert_same_parameters(sharded, model):
    found = [parameter.full_tensor() for parameter in sharded.parameters()]
    torch.testing.assert_close(found, list(model.parameters()), rtol=1e-9, atol=1e-9)


def offloading(mesh):
    model, x = layers()
    return shardplan.parallelize(model.eval(), (x,), mesh, offload="optimizer"), model, x


@pytest.mark.parametrize(
    ("kind", "options"), [("AdamW", {"foreach": True}), ("SGD", {"momentum": 0.9}), ("NAdam", {})]
)
@on_pair
def test_a_stock_optimizer_steps_with_its_state_offloaded(mesh, kind, options):
    sharded, model, x = offloading(mesh)
    assert sharded.plan.to_dict()["offload"] == {"optimizer": True}
    steps = []
    for module in (sharded, model):
        first, *others = module.parameters()
        groups = [{"params": [first], "lr": 0.1}, {"params": others}]
        optimizer = getattr(torch.optim, kind)(groups, lr=0.01, **options)
        optimizer.register_step_post_hook(lambda *_, module=module: steps.append(module))
        take_steps(module, optimizer, x)
    assert steps == [sharded, sharded, model, model]
    assert_same_parameters(sharded, model)


@on_pair
def test_offloaded_state_goes_through_checkpoints(mesh, tmp_path):
    sharded, model, x = offloading(mesh)
    optimizer, plain = (torch.optim.AdamW(m.parameters()) for m in (sharded, model))
    take_steps(sharded, optimizer, x), take_steps(model, plain, x)
    dcp.save(get_optimizer_state_dict(sharded, optimizer), checkpoint_id=tmp_path)

    sharded.zero_grad()
    resumed = torch.optim.AdamW(sharded.parameters())
    state = get_optimizer_state_dict(sharded, resumed)
    dcp.load(state, checkpoint_id=tmp_path)
    set_optimizer_state_dict(sharded, resumed, state)
    last = torch.optim.AdamW(sharded.parameters())
    last.load_state_dict(copy.deepcopy(resumed.state_dict()))
    take_steps(sharded, last, x), take_steps(model, plain, x)
    assert_same_parameters(sharded, model)
    whole = get_optimizer_state_dict(sharded, last, options=StateDictOptions(full_state_dict=True))
    torch.testing.assert_close(whole["state"], get_optimizer_state_dict(model, plain)["state"])


class OwnStep(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


@on_pair
def test_an_optimizer_that_cannot_be_offloaded_is_refused_by_name(mesh):
    sharded, model, _ = offloading(mesh)
    for kind in (torch.optim.LBFGS, OwnStep):
        with pytest.raises(InputError, match=f"state of {kind.__name__} cannot be offloaded"):
            kind(sharded.parameters())
        assert "step" not in vars(kind(model.parameters()))


def state_on_a_gpu():
    """The device's bytes for state, and the host's, after a step and after loading."""
    mesh, x = full_size.null_gpu.join(2), torch.empty(4, 1024, device="cuda")
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(4)))
    model = shardplan.parallelize(model, (x,), mesh, offload="optimizer")
    model(x).to_local().sum().backward()
    before, optimizer = torch.cuda.memory_allocated(), torch.optim.AdamW(model.parameters())
    optimizer.step()
    loaded = torch.optim.AdamW(model.parameters())
    torch.cuda.reset_peak_memory_stats()
    loaded.load_state_dict(optimizer.state_dict())
    moments = [s[key] for s in loaded.state.values() for key in ("exp_avg", "exp_avg_sq")]
    assert all(measures.local(moment).is_cpu for moment in moments)
    grown = torch.cuda.max_memory_allocated() - before
    return grown, measures.local_bytes(moments), model.plan.message.host_bytes


def test_offloaded_state_leaves_the_gpu_and_is_loaded_past_it(null_gpu):
    on_device, on_host, predicted = null_gpu.run(state_on_a_gpu)
    assert on_device == 0 < on_host == predicted


def backward_twice(run, x):
    loss = run(x)
    loss.backward(retain_graph=True)
    (2 * loss).backward()


def two_passes_in_flight(run, x):
    first, second = run(x), run(2 * x)
    with torch.no_grad():
        run(x)
    first.backward(), second.backward()


def one_pass_abandoned(run, x):
    run(x)
    (run(3 * x) * run(x)).backward()


@pytest.mark.parametrize("options", [SELECTIVE, ACTIVATIONS, SELECTIVE | ACTIVATIONS])
@on_pair
def test_any_order_of_passes_gives_the_unsharded_gradients(mesh, options):
    model, x = layers()
    model.eval()[0].requires_grad_(False)
    options = options | {"baseline": "fsdp", "gather_again": "always"}
    sharded = shardplan.parallelize(model, (x,), mesh, **options)
    for passes in (backward_twice, two_passes_in_flight, one_pass_abandoned):
        for module in (sharded, model):
            module.zero_grad()
            passes(lambda x, module=module: whole(module(x)).square().sum(), x)
        assert_same(sharded, model)


@on_pair
def test_all_savings_together_take_local_batches_of_any_size(mesh):
    model, x = layers()
    options = SELECTIVE | ACTIVATIONS | {"microbatches": 3, "hold_parameters": "always"}
    rank = mesh.get_local_rank()
    sharded = shardplan.parallelize(
        model.eval(), (x,), mesh, batch="local", baseline="fsdp", **options
    )
    for counts in ([3, 3], [5, 1], [2, 3]):
        batch = x[: sum(counts)]
        sharded.set_requires_gradient_sync(counts == [2, 3])
        sharded(batch.split(counts)[rank]).square().sum().backward()
        (model(batch).square().sum() / 2).backward()
    assert_same(sharded, model)
    summary = sharded.plan.to_dict()
    assert all(summary[key] for key in ("recomputation", "offload", "held_parameters"))

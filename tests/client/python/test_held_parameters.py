"""Parameters that are gathered once and reduced once for all microbatches of a step."""

import contextlib

import families
import full_size
import measures
import pytest
import torch
from oracle import assert_same, rows, twins, whole
from ranks import device_mesh, on_pair
from torch import nn

import shardplan
from shardplan.runtime.boundary import layout_of
from support.samples import THOROUGH


def accumulate(model, batches):
    for number, batch in enumerate(batches, 1):
        holds = number < len(batches) and hasattr(model, "no_sync")
        with model.no_sync() if holds else contextlib.nullcontext():
            whole(measures.loss_of(model(**batch))).backward()


def train_held(mesh, transport, options):
    torch.manual_seed(0)
    batches = [families.gpt2(batch=8)[1] for _ in range(3)]
    model, plain = twins(lambda: families.gpt2()[0])
    options = {"microbatches": 3, "hold_parameters": "always", "cluster": "cpu"} | options
    model = shardplan.parallelize(
        model, (), device_mesh(mesh), kwargs=batches[0], transport=transport, **options
    )
    with measures.Collectives(model._transport) as ran:
        accumulate(model, batches)
    # These add to gradients that are already reduced.
    accumulate(model, batches[1:])
    accumulate(plain, batches + batches[1:])
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        shard = layout_of(ours, ours.device_mesh).shard(theirs.grad, model._transport.position)
        torch.testing.assert_close(ours.grad.to_local(), shard, rtol=1e-9, atol=1e-12)
    plan, sent = model.plan.message, sum(batch.bytes for batch in ran.batches)
    return sum(edge.held for edge in plan.redistributions), plan.traffic_bytes, sent


@pytest.mark.parametrize(
    ("mesh", "transport", "options"),
    [
        ((2, 2), "torch", {"random_seed": 1}),
        ((2, 2), "ucx", {"baseline": "hsdp", "recompute": "always"}),
        ((2, 2), "torch", {"baseline": "tp"}),
        *[((2, 2), "torch", {"random_seed": n}) for n in range(2, 8)],
        *[((4,), "ucx", {"random_seed": n, "hold_parameters": "auto"}) for n in range(8, 12)],
    ][: None if THOROUGH else 1],
)
def test_held_parameters_train_to_the_unsharded_numbers(ranks, mesh, transport, options):
    results = ranks.run(train_held, mesh, transport, options)
    held, predicted, _ = results[0]
    assert held
    assert predicted == round(sum(sent for *_, sent in results))


def test_holding_divides_the_traffic_by_the_microbatches(cli, models):
    asked = ("plan", models / "mlp.pt2", "--mesh", "4", "--baseline", "fsdp", "--microbatches", "8")
    held, unheld = (cli.json(*asked, "--hold-parameters", when) for when in ("auto", "never"))
    assert (held["held_parameters"], unheld["held_parameters"]) == (4, 0)
    assert held["step_seconds"] < unheld["step_seconds"]
    assert held["peak_bytes"] > unheld["peak_bytes"]
    tight = cli.json(*asked, "--memory", str(unheld["peak_bytes"]))
    assert tight["held_parameters"] < 4


def held_linear(mesh, **options):
    model, plain = twins(lambda: nn.Linear(8, 8))
    options |= {"baseline": "fsdp", "microbatches": 2, "hold_parameters": "always"}
    return shardplan.parallelize(model, (rows(4, 8),), mesh, **options), plain


@on_pair
def test_a_write_between_microbatches_is_seen(mesh):
    model, plain = held_linear(mesh)
    x = rows(4, 8)
    with model.no_sync():
        whole(model(x)).sum().backward()
        plain(x).sum().backward()
        assert_same(model, plain)  # `.grad` can be read at any time
        with torch.no_grad():
            model.weight.mul_(2), plain.weight.mul_(2)
        assert_same(model, plain, [model(x)], [plain(x)])
        model.weight.data.mul_(2)
        with pytest.raises(RuntimeError, match=r"written through \.data"):
            model(x)
    plain.weight.data.mul_(2)
    assert_same(model, plain, [model(x)], [plain(x)])


@on_pair
def test_a_write_that_keeps_the_norm_is_seen(mesh):
    for write in (torch.Tensor.neg_, lambda shard: shard.copy_(shard.flip(-1))):
        (model, _), x = held_linear(mesh), rows(4, 8)
        with model.no_sync():
            whole(model(x)).sum().backward()
            write(model.weight.to_local().data)
            with pytest.raises(RuntimeError, match=r"written through \.data"):
                model(x)


@on_pair
def test_an_optimizer_may_step_while_copies_are_held(mesh):
    model, plain = held_linear(mesh)
    x = rows(4, 8)
    for options in ({"foreach": True}, {"fused": True}):
        with model.no_sync():
            for each in (model, plain):
                whole(each(x)).square().sum().backward()
                torch.optim.AdamW(each.parameters(), **options).step()
        assert_same(model, plain, [model(x)], [plain(x)])


@on_pair
def test_a_write_to_a_held_gradient_reaches_its_wider_sum(mesh):
    x = torch.ones(2, 8, dtype=torch.bfloat16)
    options = {"baseline": "ddp", "microbatches": 2, "reduce_dtype": "float32"}
    model = shardplan.parallelize(nn.Linear(8, 8).bfloat16(), (x,), mesh, **options)
    with model.no_sync():
        whole(model(x)).sum().backward()
    model.bias.grad.data.zero_()
    torch._foreach_mul_([model.weight.grad], 0.5)
    whole(model(x)).sum().backward()
    assert [whole(p.grad).unique().tolist() for p in model.parameters()] == [[3], [2]]


@on_pair
def test_the_sync_may_be_turned_on_between_the_last_forward_and_its_backward(mesh):
    model, plain = held_linear(mesh)
    optimizers = [torch.optim.AdamW(each.parameters(), fused=True) for each in (model, plain)]
    for is_last in (False, True, False, True):
        x = rows(4, 8)
        model.set_requires_gradient_sync(False)
        results = whole(model(x)), plain(x)
        model.set_requires_gradient_sync(is_last)
        for result, optimizer in zip(results, optimizers, strict=True):
            result.square().sum().backward()
            if is_last:
                optimizer.step()
        assert_same(model, plain, results[:1], results[1:])


@on_pair
def test_many_small_gradients_do_not_vanish_in_16_bits(mesh):
    for baseline in ("ddp", "fsdp"):
        x = torch.ones(2, 8)
        model = shardplan.parallelize(
            nn.Linear(8, 8, bias=False),
            (x,),
            mesh,
            baseline=baseline,
            microbatches=9,
            compute_dtype="bfloat16",
            hold_parameters="always",
        )
        with model.no_sync():
            for scale in (256, *[1] * 7):
                whole(model(scale * x)).sum().backward()
        whole(model(x)).sum().backward()
        assert whole(model.weight.grad).unique().tolist() == [2 * (256 + 8)]


@pytest.mark.skipif(not THOROUGH, reason="test_feature_pairs has a sample")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_peak_of_held_parameters_is_the_allocators(null_gpu, dtype):
    case = ("llama-8b", (8,), 8, 2048, {"num_hidden_layers": 2, "dtype": dtype})
    options = {"baseline": "fsdp", "microbatches": 3, "hold_parameters": "always"}
    peaks = null_gpu.run(full_size.peaks, *case, **options)
    assert peaks.predicted == pytest.approx(peaks.allocated, rel=0.05)

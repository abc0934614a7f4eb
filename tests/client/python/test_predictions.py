"""A plan's bytes, flops and peak memory are those of the step that runs."""

import families
import measures
import plans
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode

import shardplan


def backward_from_every_result(results):
    """A plan's traffic has a way back for each, the logits beside a loss included."""
    shards = [result.to_local() for result in pytree.tree_leaves(results) if result.requires_grad]
    torch.autograd.backward(shards, [torch.ones_like(shard) for shard in shards])


def count_bytes(family, kind, mesh, microbatches=1, **options):
    model, batch = plans.sharded(family, kind, mesh, microbatches=microbatches, **options)
    before = model._transport.bytes_sent
    with measures.SentBytes() as sent:
        for _ in range(microbatches - 1):
            with model.no_sync():
                backward_from_every_result(model(**batch))
        backward_from_every_result(model(**batch))
    counted = sent.bytes if sent.collectives else model._transport.bytes_sent - before
    return model.plan.message.traffic_bytes, counted


@pytest.mark.parametrize(
    ("family", "kind", "mesh", "options"),
    [
        ("gpt2", "ddp", (4,), {}),
        ("gpt2", "ddp", (2, 2), {"microbatches": 3}),
        ("gpt2", "fsdp", (4,), {"microbatches": 2}),
        ("gpt2", "sequence", (2, 2), {"recompute": "always"}),
        ("llama", "tensor", (2, 2), {}),
        ("bert", "fsdp", (2, 2), {"recompute": "always"}),
        ("resnet", "ddp", (4,), {}),
        ("resnet", 4, (2, 2), {}),
        ("vit", 5, (2, 2), {}),
        ("vit", 5, (2, 2), {"transport": "ucx"}),
        ("t5", 6, (4,), {}),
    ],
)
def test_predicted_bytes_are_the_bytes_sent(ranks, family, kind, mesh, options):
    results = ranks.run(count_bytes, family, kind, mesh, **options)
    assert results[0][0] == round(sum(counted for _, counted in results)) > 0


def count_flops(family):
    model, batch = families.build(family)
    program = plans.exported(family)
    # The counter has no formula for the fused CPU attention kernel.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter, torch.no_grad():
        model(**batch)
    return shardplan.plan(program, mesh=(2, 2)).to_dict()["flops"], counter.get_total_flops()


@pytest.mark.parametrize("family", families.FAMILIES)
def test_flops_equal_those_of_pytorchs_counter(ranks, family):
    (predicted, counted), *_ = ranks.run(count_flops, family)
    assert predicted == counted > 0


def measure_peak(family, kind, mesh, **options):
    sizes = {"width": 64, "layers": 3, "batch": 8, "length": 32}
    model, batch = plans.sharded(family, kind, mesh, sizes, **options)
    return model.plan.message.peak_bytes, measures.peak_bytes(model, batch)


@pytest.mark.parametrize(
    ("family", "kind", "mesh", "options"),
    [
        ("gpt2", "ddp", (4,), {}),
        ("gpt2", "fsdp", (4,), {}),
        ("gpt2", "fsdp", (2, 2), {"recompute": "always"}),
        ("llama", "tensor", (4,), {}),
        ("llama", "sequence", (2, 2), {}),
        ("resnet", "ddp", (4,), {}),
    ],
)
def test_predicted_peak_is_within_a_tenth_of_the_measured(ranks, family, kind, mesh, options):
    results = ranks.run(measure_peak, family, kind, mesh, **options)
    assert results[0][0] == pytest.approx(max(measured for _, measured in results), rel=0.1)

"""A plan's bytes, flops and peak memory are those of the step that runs."""

import collections
import json

import families
import measures
import plans
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import shardplan


def collectives_and_trace(family, kind, mesh, trace, microbatches=1, **options):
    """What the transport was asked for, with this rank's bytes as PyTorch's dispatcher saw them."""
    options |= {"microbatches": microbatches, "trace": trace}
    model, batch = plans.sharded(family, kind, mesh, **options)
    with measures.Collectives(model._transport) as ran:
        for _ in range(microbatches - 1):
            with model.no_sync():
                measures.loss_of(model(**batch)).to_local().backward()
        measures.loss_of(model(**batch)).to_local().backward()
    return model.plan.message.traffic_bytes, ran.batches


def simulated_collectives(trace):
    events = json.loads(trace.read_text())["traceEvents"]
    return [event["args"] for event in events if "collective" in event.get("args", ())]


def compare_collectives(ranks, trace, family, kind, mesh, **options):
    """Kinds, groups, bytes and order. Returns the bytes of all."""
    results = ranks.run(collectives_and_trace, family, kind, mesh, trace, **options)
    expected, ran = (
        collections.deque(simulated_collectives(trace)),
        [batches for _, batches in results],
    )
    for by_rank in zip(*ran, strict=True):
        started = [expected.popleft() for _ in by_rank[0].collectives]
        assert [(c["collective"], tuple(c["axes"])) for c in started] == by_rank[0].collectives
        assert sum(c["bytes"] for c in started) == round(sum(batch.bytes for batch in by_rank))
    assert not expected
    assert results[0][0] == round(sum(batch.bytes for batches in ran for batch in batches))
    return results[0][0]


@pytest.mark.parametrize(
    ("family", "kind", "mesh", "options"),
    [
        ("gpt2", "ddp", (4,), {}),
        ("gpt2", "ddp", (2, 2), {"microbatches": 2}),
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
def test_the_collectives_that_run_are_the_programs(ranks, tmp_path, family, kind, mesh, options):
    assert compare_collectives(ranks, tmp_path / "trace.json", family, kind, mesh, **options) > 0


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
        ("bert", "chosen", (2, 2), {}),
        ("vit", 1, (2, 2), {}),
    ],
)
def test_predicted_peak_is_within_a_twentieth_of_the_measured(ranks, family, kind, mesh, options):
    results = ranks.run(measure_peak, family, kind, mesh, **options)
    assert results[0][0] == pytest.approx(max(measured for _, measured in results), rel=0.05)

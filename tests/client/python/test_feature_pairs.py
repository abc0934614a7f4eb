"""Each way to save memory or traffic, and each pair of them: it is in the plan, trains to the
unsharded numbers, moves the program's bytes, and has the predicted peak."""

import contextlib
import functools
import gc
import itertools
import re
from typing import NamedTuple
from unittest import mock

import full_size
import measures
import pytest
import torch
import zoo
from oracle import WithoutFloat32, assert_same, twins, whole
from ranks import device_mesh
from torch import nn

import shardplan
from null_gpu import Card
from support.samples import THOROUGH

FEATURES = ["experts", "context", "selective", "held", "chunks", "offload"]
COMBINATIONS = [
    *itertools.combinations(FEATURES, 1),
    *itertools.combinations(FEATURES, 2),
    tuple(FEATURES),
]
MODELS = ["mixtral", "qwen3-moe", "deepseek-v3", "gpt-oss"]
# By default each feature meets one other.
SAMPLE = [("experts", "chunks"), ("context", "offload"), ("selective", "held")]


class Case(NamedTuple):
    features: tuple
    model: str
    mesh: tuple
    transport: str
    options: dict

    def __str__(self):
        return "-".join([*self.features, self.model, self.transport])


def options_for(features, attention, offload):
    forced = {
        "experts": {"experts": "routed"},
        "context": {"attention": attention},
        "selective": {"recompute": "selective"},
        "held": {"hold_parameters": "always", "microbatches": 3},
        # No option forces them, but a short limit does.
        "chunks": {"no_chunks": False},
        "offload": {"offload": offload},
    }
    options = {"experts": "never", "recompute": "never", "no_chunks": True, "baseline": "fsdp"}
    for feature in features:
        options |= forced[feature]
    return options


def cases():
    """A combination runs twice, with another model, mesh, transport and form of its features."""
    found = []
    for (row, features), run in itertools.product(enumerate(COMBINATIONS), (0, 1)):

        def pick(choices, turn=row + run):
            return choices[turn % len(choices)]

        model, mesh = pick(MODELS, row + 2 * run), pick([(4,), (2, 2)], row // 2 + run)
        offload = pick(["activations", "optimizer"], run)
        options = options_for(features, pick(["ring", "gather", "heads"]), offload)
        if THOROUGH or (features in SAMPLE and not run):
            found.append(Case(features, model, mesh, pick(["torch", "ucx"]), options))
    return found


def features_in(plan, options):
    summary = plan.to_dict()
    levels = summary["recomputation"].keys()
    found = {
        "experts": any(layers["routed_axes"] for layers in summary["experts"]),
        "context": options.get("attention") in [use.way for use in plan.message.attention],
        "selective": levels and levels <= {"cheap", "products"},
        "held": summary["held_parameters"],
        "chunks": summary["chunks"],
        "offload": summary["host_bytes"] and options.get("offload") in summary["offload"],
    }
    return {feature for feature, is_used in found.items() if is_used}


def parallelize_with(features, parallelize, *args, **options):
    if "chunks" in features:
        with pytest.raises(shardplan.ShardplanError, match="smallest peak") as refusal:
            parallelize(*args, memory=1, **options)
        options["memory"] = re.search(r"peak found is ([\d.]+ \w+)", str(refusal.value))[1]
    model = parallelize(*args, **options)
    found = features_in(model.plan, options)
    assert found == set(features), found
    assert not model.plan.to_dict()["opaque"]
    return model


class Loss(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.model = zoo.build(f"transformers/{name}")
        self.model.resize_token_embeddings(1000, mean_resizing=False)
        with torch.no_grad():
            # A bias of 0 or a scale of 1 would hide one that is applied twice.
            for parameter in self.parameters():
                parameter.add_(torch.randn_like(parameter), alpha=0.05)

    def forward(self, **batch):
        with WithoutFloat32():
            return self.model(**batch, use_cache=False).loss


@contextlib.contextmanager
def sent_bytes(transport):
    """The data decides how many of a rank's rows stay with it. The program takes that to be an
    even share, so this does too."""
    sent, exchange_rows = [], transport.exchange_rows

    def exchange(rows, axes, *counts):
        sent.append(rows.nbytes * (1 - 1 / transport.position.group_size(axes)))
        return exchange_rows(rows, axes, *counts)

    with (
        measures.Collectives(transport) as ran,
        mock.patch.object(transport, "exchange_rows", exchange),
    ):
        yield sent
    sent += [batch.bytes for batch in ran.batches]


def accumulate(model, batches):
    losses = []
    for number, batch in enumerate(batches, 1):
        holds = number < len(batches) and hasattr(model, "no_sync")
        with model.no_sync() if holds else contextlib.nullcontext():
            losses.append(model(**batch))
            losses[-1].backward()
    return losses


def train(case):
    features, name, mesh, transport, options = case
    options = options | {"transport": transport}
    model, plain = twins(lambda: Loss(name))
    plain.model.config._experts_implementation = "batched_mm"  # the one that works in float64
    batches = [zoo.batch(f"transformers/{name}", n) for n in range(options.get("microbatches", 1))]
    if "chunks" in features:  # they help only where the logits are the peak
        batches = [{key: t.repeat(6, 3) for key, t in batch.items()} for batch in batches]
    model = parallelize_with(
        features, shardplan.parallelize, model, (), device_mesh(mesh), batches[0], **options
    )
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9) for m in (model, plain)]
    for _ in range(2):
        with sent_bytes(model._transport) as sent:
            losses = accumulate(model, batches)
        assert_same(model, plain, losses, accumulate(plain, batches))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    weights = [whole(parameter) for parameter in model.parameters()]
    torch.testing.assert_close(weights, list(plain.parameters()), rtol=1e-9, atol=1e-9)
    return model.plan.message.traffic_bytes, sum(sent)


@pytest.mark.parametrize("case", cases(), ids=str)
def test_the_numbers_are_unsharded_and_the_traffic_is_the_programs(ranks, case):
    planned, sent = zip(*ranks.run(train, case), strict=True)
    assert planned[0] == round(sum(sent)) > 0


def measure_peak(case):
    """Three layers of the real model on 32 devices. It takes many tokens for the logits to outweigh
    a layer's gathered experts, and so for chunks to help."""
    rows = 1024 if "chunks" in case.features else 32
    gc.disable()  # no tensor may wait for a collection to be freed
    parallelize = functools.partial(parallelize_with, case.features, shardplan.parallelize)
    sizes = {"num_hidden_layers": 3}
    if "chunks" in case.features and case.model == "mixtral":
        sizes["vocab_size"] = 128000  # with its own 32,000, a layer's backward can be the peak
    sizes |= {"first_k_dense_replace": 1} if case.model == "deepseek-v3" else {}
    with mock.patch.object(shardplan, "parallelize", parallelize):
        return full_size.peaks(case.model, (4, 8), rows, 4096, sizes, **case.options)


@pytest.mark.parametrize("case", cases(), ids=str)
def test_the_peak_is_the_cuda_allocators(null_gpu, case):
    peaks = null_gpu.run(measure_peak, case, card=Card(memory_bytes=1 << 40))
    assert peaks.predicted == pytest.approx(peaks.allocated, rel=0.05)

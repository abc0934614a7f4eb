"""Whole models train to the unsharded model's numbers, whatever the plan."""

import itertools
from unittest import mock

import families
import measures
import plans
import pytest

from shardplan.checking import compare_training
from shardplan.transport import collectives
from support.samples import THOROUGH

MESHES = [(4,), (2, 2)]
TRANSPORTS = ["torch", "ucx"]
KINDS = ["chosen", *plans.PINNED, 1]


def cases():
    """Each family runs every other kind of plan, or each in a thorough run. Both meet both meshes
    and both transports.
    tests/bench/python/every_plan.py runs the whole product, with more seeds."""
    pairs = list(itertools.product(MESHES, TRANSPORTS))
    for (row, family), (column, kind) in itertools.product(
        *map(enumerate, (families.FAMILIES, KINDS))
    ):
        is_extra = (row + column) % 2
        if is_extra and not THOROUGH:
            continue
        mesh, transport = pairs[(row // 2 + column // 2 + 2 * row + is_extra) % len(pairs)]
        name = f"{family}-{kind}-{'x'.join(map(str, mesh))}-{transport}"
        yield pytest.param(family, kind, mesh, transport, id=name)


def train_and_compare(family, kind, mesh, transport, **options):
    model, batch = plans.sharded(family, kind, mesh, transport=transport, **options)
    tolerance = 1e-5 if family in families.CAST_DOWN else 1e-9
    assert compare_training(model, (), batch, steps=3, tolerance=tolerance) <= tolerance
    summary = model.plan.to_dict()
    assert summary["fallbacks"] == []
    return summary


@pytest.mark.parametrize(("family", "kind", "mesh", "transport"), list(cases()))
def test_three_steps_equal_the_unsharded_model(ranks, family, kind, mesh, transport):
    summary, *_ = ranks.run(train_and_compare, family, kind, mesh, transport)
    if kind != "chosen":
        assert any(edge["steps"] or edge["backward_steps"] for edge in summary["redistributions"])


@pytest.mark.parametrize(
    ("family", "kind", "options"),
    [
        ("gpt2", "fsdp", {"recompute": "always", "gather_again": "always"}),
        ("bert", "sequence", {"recompute": "always"}),
        ("vit", "fsdp", {"gather_again": "never"}),
        ("resnet", 3, {"recompute": "always", "sizes": {"layers": 3}}),
    ],
)
def test_saving_memory_keeps_the_numbers(ranks, family, kind, options):
    summary, *_ = ranks.run(train_and_compare, family, kind, (2, 2), "torch", **options)
    assert bool(summary["recomputed_blocks"]) == ("recompute" in options)


def train_with_plain_collectives(family, kind):
    model, batch = plans.sharded(family, kind, (2, 2))
    model._transport.uses_plain_collectives = True
    never_padded = mock.patch.object(
        collectives, "padding_is_small", lambda columns, _: all(c.is_even for c in columns)
    )
    with never_padded, measures.SentBytes() as exact:
        measures.loss_of(model(**batch)).backward()
    model._transport._parts.cache_clear()
    with measures.SentBytes() as padded:
        measures.loss_of(model(**batch)).backward()
    assert compare_training(model, (), batch, steps=1) <= 1e-9
    return model.plan.message.traffic_bytes, exact.bytes, padded.bytes


@pytest.mark.parametrize("kind", ["fsdp", 7])
def test_the_collectives_chosen_for_nccl_give_the_same_numbers_and_bytes(ranks, kind):
    planned, exact, padded = zip(
        *ranks.run(train_with_plain_collectives, "gpt2", kind), strict=True
    )
    assert planned[0] == round(sum(exact))
    assert planned[0] < sum(padded) < planned[0] * 9 / 8

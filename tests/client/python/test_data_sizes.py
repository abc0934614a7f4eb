"""Sizes that the data decides are right under every plan."""

import pytest
import torch
from constructs import Layer
from oracle import assert_same_step, opaque_modules, rows, twins
from ranks import device_mesh, on_pair
from torch.nn import functional

import shardplan
from support.samples import THOROUGH


class Selects(Layer):
    def __init__(self, use):
        super().__init__()
        self.use = use

    def forward(self, x, labels):
        return USES[self.use](self, x, labels, labels >= 0)


USES = {
    "result": lambda m, x, labels, kept: m.b(m.a(x)[kept]),
    "count": lambda m, x, labels, kept: (h := m.a(x)[kept]).square().sum() / (h.shape[0] + 1),
    "loss": lambda m, x, labels, kept: functional.cross_entropy(
        m.b(m.a(x)[kept]), labels[kept], reduction="sum"
    ),
    "flat": lambda m, x, labels, kept: m.a(x)[kept].view(-1, 2, 4).softmax(-1).flatten(),
    "joined": lambda m, x, labels, kept: m.b(torch.cat([m.a(x)[kept], x, x[~kept]])),
    "first": lambda m, x, labels, kept: m.b(m.a(x)[kept][:2]),
    "positions": lambda m, x, labels, kept: (h := m.a(x)[kept]) * torch.arange(h.shape[0])[:, None],
    "pairs": lambda m, x, labels, kept: m.a(x)[kept] @ m.b(x)[~kept].T,
    "distinct": lambda m, x, labels, kept: m.a(x)[labels.unique()].sum(0),
    "repeated": lambda m, x, labels, kept: m.b(m.a(x).repeat_interleave(labels + 1, 0)),
    "back": lambda m, x, labels, kept: x.index_add(0, (at := kept.nonzero()[:, 0]), m.a(x[at])),
}


def under_several_plans(use, shape):
    torch.manual_seed(0)
    labels = [
        torch.tensor(each) for each in ([1, -1, 2, -1, 0, -1], [-1] * 6, [3] * 6, [-1] * 5 + [2])
    ]
    plans = [{"baseline": "ddp"}, {"baseline": "tp"}, *({"random_seed": s} for s in range(1, 5))]
    turn = list(USES).index(use)
    for options in plans if THOROUGH else [plans[turn % 2], plans[2 + turn % 4]]:
        model, plain = twins(lambda: Selects(use))
        options["recompute"] = "always"
        sharded = shardplan.parallelize(
            model, (rows(6, 8), labels[0]), device_mesh(shape), **options
        )
        for each in labels:
            assert_same_step(sharded, plain, rows(6, 8), each)
        assert opaque_modules(sharded) == []


@pytest.mark.parametrize("use", USES)
def test_selected_rows_are_planned_and_right(ranks, use):
    ranks.run(under_several_plans, use, (2, 2))


@pytest.mark.parametrize("use", ["back", "pairs"])
def test_no_route_passes_through_a_split_of_such_a_size(daemon, use):
    example = rows(6, 8), torch.arange(6)
    for seed in range(1, 30):
        options = {"random_seed": seed, "server": daemon.address}
        assert not shardplan.plan(Selects(use).double(), example, (2, 2), **options).message.guards


class Checks(Layer):
    def forward(self, x, kept):
        h = self.a(x)[kept]
        torch._check(h.shape[0] == 2)
        return h / h.shape[0]


@on_pair
def test_a_size_that_the_model_checks_is_checked_on_each_call(mesh):
    model, plain = twins(Checks)
    two = torch.tensor([True, False, True, False])
    sharded = shardplan.parallelize(model, (rows(4, 8), two), mesh)
    assert_same_step(sharded, plain, rows(4, 8), ~two)
    with pytest.raises(shardplan.InputError, match="the model checks or assumes"):
        sharded(rows(4, 8), torch.ones(4, dtype=torch.bool))


@on_pair
def test_such_a_size_cannot_be_pinned_to_a_split(mesh):
    with pytest.raises(shardplan.ShardplanError, match="the data decides the size of dimension 0"):
        shardplan.plan(
            Selects("result"), (torch.ones(6, 8), torch.arange(6)), 2, pins={"index": "S0R"}
        )

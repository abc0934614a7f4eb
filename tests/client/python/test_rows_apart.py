"""batch="local" where ranks differ, or where a joined or padded batch would give other numbers. The
oracle is DDP's: the unsharded model on each rank's rows, and the mean of their gradients."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from constructs import Layer, Plain, round_through
from oracle import assert_same, opaque_modules, rows, twins
from ranks import on_pair
from torch import nn
from torch.nn import functional

import shardplan


class Net(Layer):
    def __init__(self, body):
        super().__init__()
        self.body, self.table = body, nn.Embedding(9, 8)
        self.conv, self.gru = nn.Conv1d(8, 8, 3, padding=1), nn.GRU(8, 8, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 8, 0.0)
        self.register_buffer("places", torch.randn(50, 8))

    def forward(self, input_ids, attention_mask=None, extra=None):
        return self.body(self, self.table(input_ids), attention_mask, extra)


def batch_of(rank, length, extra=None, masked=False):
    torch.manual_seed(rank)
    batch = {"input_ids": torch.randint(1, 9, (4, length))}
    batch |= {"attention_mask": torch.ones(4, length, dtype=torch.long)} if masked else {}
    return batch | ({"extra": extra(rank)} if extra else {})


def assert_as_under_ddp(sharded, plain, batches, loss=lambda result, _: result.sin().sum()):
    rank = dist.get_rank()
    sharded.zero_grad(), plain.zero_grad()
    actual, expected = sharded(**batches[rank]), [plain(**batch) for batch in batches]
    loss(actual, rank).backward()
    (sum(map(loss, expected, range(2))) / 2).backward()
    results = ([actual], [expected[rank]]) if torch.is_tensor(actual) and actual.dim() else ()
    assert_same(sharded, plain, *results)


def shard(mesh, make, batch, **options):
    model, plain = twins(make)
    return shardplan.parallelize(model, (), mesh, batch, batch="local", **options), plain


def order(_):
    return torch.randperm(4)


# Each with what makes a rank's extra argument.
BY_ROW = {
    "two views": (lambda m, h, _, e: torch.cat([m.a(h), m.b(h)]), None),
    "similarities": (lambda m, h, _, e: h[:, 0] @ m.b(h[:, 1]).T, None),
    "halves": (lambda m, h, _, e: torch.sub(*m.a(h).chunk(2)).relu().mean(), None),
    "viewed halves": (lambda m, h, _, e: m.a(h).view(2, -1).diff(dim=0).relu().mean(), None),
    "mixup": (lambda m, h, _, e: m.a(h) + h.flip(0), None),
    "bag": (lambda m, h, _, e: m.a(h).softmax(0) * h, None),
    "pooled": (lambda m, h, _, e: m.a(h).mean(0), None),
    "time first": (lambda m, h, _, e: m.encoder(h), None),
    "time's window": (lambda m, h, _, e: m.conv(h.permute(1, 2, 0)).permute(2, 0, 1), None),
    "time's table": (lambda m, h, _, e: m.a(h) + m.places[: len(h), None], None),
    "time's numbers": (lambda m, h, _, e: m.a(h) * torch.arange(len(h))[:, None, None], None),
    "shuffled": (lambda m, h, _, e: m.a(h) * h[e.int().long()], order),
    "flat places": (lambda m, h, _, e: m.a(h).flatten(0, 1)[e], order),
    "graphs": (lambda m, h, _, e: h.new_zeros(4, 3, 8).index_add(0, e, h).sin().mean(), order),
    "targets": (lambda m, h, _, e: functional.cross_entropy(h[:, 0] @ h[:, 1].T, e), order),
    "task": (lambda m, h, _, e: m.a(h) if e[0] else m.b(h), lambda r: torch.full((4,), r)),
    "number": (lambda m, h, _, e: m.a(h) * e, lambda rank: 1.5 + rank),
    "array": (lambda m, h, _, e: m.a(h) * torch.as_tensor(e), lambda r: np.full(8, 1.0 + r)),
    "eager halves": (lambda m, h, _, e: h.flip(0) * m.a(h) if h.max() > 0 else h, None),
}


@pytest.mark.parametrize("name", BY_ROW)
@on_pair
def test_batches_that_cannot_be_joined_run_apart(mesh, name):
    body, extra = BY_ROW[name]
    batches = [batch_of(rank, 3, extra) for rank in range(2)]
    sharded, plain = shard(mesh, lambda: Net(body), batches[dist.get_rank()])
    assert_as_under_ddp(sharded, plain, batches, lambda result, _: result.sum())


# Each with whether it gets a mask, and whether padding is harmless to it.
BY_LENGTH = {
    "tokens": (lambda m, h, mask, _: m.b(m.a(h).relu()).softmax(-1), False, True),
    "first": (lambda m, h, mask, _: m.a(h[:, 0]), False, True),
    "masked sum": (lambda m, h, mask, _: (m.a(h) * mask[..., None]).sum(1), True, True),
    "causal": (
        lambda m, h, *_: functional.scaled_dot_product_attention(h, m.a(h), h, is_causal=True),
        False,
        True,
    ),
    "last": (lambda m, h, mask, _: m.a(h)[:, -1], True, False),
    "last two": (lambda m, h, mask, _: m.a(h[:, -2:]), True, False),
    "mean": (lambda m, h, mask, _: m.a(h).mean(1), True, False),
    "sum": (lambda m, h, mask, _: m.a(h).sum(1), False, False),
    "attention": (lambda m, h, mask, _: (h @ m.a(h).mT).relu() @ h, False, False),
    "window": (lambda m, h, mask, _: m.conv(h.mT).mT, True, False),
    "state": (lambda m, h, mask, _: m.gru(h)[1][0], True, False),
}


@pytest.mark.parametrize("name", BY_LENGTH)
@on_pair
def test_rows_are_padded_only_where_that_is_harmless(mesh, name):
    body, masked, is_harmless = BY_LENGTH[name]
    sharded, plain = shard(mesh, lambda: Net(body), batch_of(0, 5, masked=masked))
    for lengths in ((5, 5), (3, 6), (7, 4)):
        batches = [batch_of(rank, n, masked=masked) for rank, n in enumerate(lengths)]
        assert_as_under_ddp(sharded, plain, batches)
        assert (opaque_modules(sharded) == []) == (is_harmless or lengths == (5, 5))


class LooksUpAll(Layer):
    def forward(self, x, table):
        return (self.a(x) @ table.T).logsumexp(1)


@on_pair
def test_a_shared_argument_stays_so_in_a_batch_of_its_length(mesh):
    table, x = rows(3, 8), rows(2, 3, 8)
    sharded, plain = shard(mesh, LooksUpAll, {"x": rows(4, 8), "table": table})
    assert_as_under_ddp(sharded, plain, [{"x": own, "table": table} for own in x])


class Shifted(Layer):
    def __init__(self):
        super().__init__()
        self.gain, self.shift = 1.0, torch.zeros(8)

    def forward(self, x):
        return self.b(self.a(x) * self.gain + self.shift)


@pytest.mark.parametrize("name", ["gain", "shift"])
@on_pair
def test_an_attribute_may_differ_by_rank(mesh, name):
    sharded, plain = shard(mesh, Shifted, {"x": rows(2, 8)}, baseline="tp")
    x = rows(2, 2, 8)[dist.get_rank()]
    for net in (sharded, plain) if dist.get_rank() else ():
        setattr(net, name, getattr(net, name) + 2)
    torch.testing.assert_close(sharded(x), plain(x))


class Heads(Layer):
    def __init__(self):
        super().__init__()
        self.unused = nn.Linear(8, 8)

    def forward(self, x):
        return self.a(x), self.b(x).square().mean(), round_through(self.unused(x), 4)


@pytest.mark.parametrize("opaque", [[], [""]])
@on_pair
def test_ranks_may_use_different_results(mesh, opaque):
    rank, x = dist.get_rank(), rows(2, 3, 8)
    sharded, plain = shard(mesh, Heads, {"x": x[rank]}, baseline="fsdp", opaque=opaque)
    sharded(x[rank])[rank].sum().backward()
    ((plain(x[0])[0].sum() + plain(x.flatten(0, 1))[1]) / 2).backward()
    assert_same(sharded, plain)


class OwnPath(Layer):
    def forward(self, x, rank):
        for _ in range(1 + rank):
            x = self.a(x).tanh() if rank else self.b(x)
        return {"loss": x.square().mean(), f"only {rank}": x.mean(), "rows": x}


@pytest.mark.parametrize("opaque", [[], [""]])
@on_pair
def test_ranks_on_different_paths_may_call_twice_and_chain_models(mesh, opaque):
    rank, x = dist.get_rank(), rows(2, 3, 8)
    first, plain_first = shard(mesh, Plain, {"x": x[rank]}, baseline="fsdp", opaque=opaque)
    second, plain_second = shard(mesh, OwnPath, {"x": first(x[rank]), "rank": rank})

    def loss(first, second, rank):
        results = second(first(x[rank]), rank)
        again = second(results["rows"], rank)
        return results["loss"] + again["loss"] + again[f"only {rank}"] * (2 + rank)

    loss(first, second, rank).backward()
    (sum(loss(plain_first, plain_second, each) for each in range(2)) / 2).backward()
    assert_same(first, plain_first), assert_same(second, plain_second)


class Classifies(Layer):
    def forward(self, x, labels):
        return functional.cross_entropy(self.a(x), labels)


@on_pair
def test_a_rank_without_labels_adds_nothing_to_the_loss(mesh):
    x, labels = rows(2, 3, 8), torch.tensor([[1, 2, 3], [-100] * 3])
    batch = {"x": x[dist.get_rank()], "labels": labels[dist.get_rank()]}
    sharded, plain = shard(mesh, Classifies, batch, opaque={"": "rows"})
    torch.testing.assert_close(sharded(**batch), plain(x[0], labels[0]))

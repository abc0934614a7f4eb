"""A training plan that is short of memory runs its head and loss in slices."""

import re

import full_size
import measures
import pytest
import torch
from oracle import assert_same, assert_same_step, rows, twins, whole
from ranks import device_mesh, on_pair
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import shardplan
from support.samples import THOROUGH

WORDS = 200


def mean_loss(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def with_logits(logits, labels):
    return mean_loss(logits, labels), logits


def capped_and_smoothed(logits, labels):
    capped = 30 * torch.tanh(logits / 30)
    return functional.cross_entropy(capped.flatten(0, 1), labels.flatten(), label_smoothing=0.1)


def summed(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") / 7


def with_z_loss(logits, labels):
    return mean_loss(logits, labels) + 0.01 * logits.logsumexp(-1).square().mean()


def by_token(logits, labels):
    chosen = logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])
    return chosen.squeeze(-1) * (labels >= 0)


def with_accuracy(logits, labels):
    with torch.no_grad():
        confidence = logits.softmax(-1).amax(-1).sum()
    return mean_loss(logits, labels), (logits.argmax(-1) == labels).sum(), confidence


def shifted(logits, labels):
    return mean_loss(logits[:, :-1], labels[:, 1:])


LOSSES = [mean_loss, with_logits, capped_and_smoothed, summed, with_z_loss, by_token]
LOSSES += [with_accuracy, shifted]


class Model(nn.Module):
    def __init__(self, loss, *, tied=False):
        super().__init__()
        self.embedding, self.head, self.loss = nn.Embedding(WORDS, 8), nn.Linear(8, WORDS), loss
        self.layers = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
            for _ in range(2)
        )
        self.norm = nn.LayerNorm(8)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, ids, labels):
        x = self.embedding(ids)
        for layer in self.layers:
            x = x + layer(x)
        return self.loss(self.head(self.norm(x)), labels)


def tokens(batch=8, length=36):
    ids = torch.randint(WORDS, (batch, length))
    return ids, ids.roll(1, 1).masked_fill(torch.rand(batch, length) < 0.3, -100)


def at_smallest_peak(model, batch, mesh, /, **options):
    with pytest.raises(shardplan.ShardplanError, match="smallest peak") as refusal:
        shardplan.parallelize(model, batch, mesh, memory=1, **options)
    peak = re.search(r"smallest peak found is ([\d.]+ \w+)", str(refusal.value))[1]
    return shardplan.parallelize(model, batch, mesh, memory=peak, **options)


def train(loss, mesh, options):
    torch.manual_seed(0)
    batch, mesh = tokens(), device_mesh(mesh)
    model, plain = twins(lambda: Model(loss, tied="gather_again" in options))
    if "random_seed" in options:
        model = shardplan.parallelize(model, batch, mesh, memory=1, **options)
    else:
        model = at_smallest_peak(model, batch, mesh, **options)
    assert_same_step(model, plain, *batch)
    model.zero_grad(), plain.zero_grad()
    with measures.Collectives(model._transport) as ran:
        first = measures.loss_of(model(*batch))
        (3 * first.to_local()).sum().backward()
    (3 * measures.loss_of(plain(*batch))).sum().backward()
    assert_same(model, plain)
    plan = model.plan.message
    return len(plan.chunking.regions), plan.traffic_bytes, sum(b.bytes for b in ran.batches)


@pytest.mark.parametrize(
    ("loss", "mesh", "options"),
    [
        *[(loss, (4,), {"baseline": "fsdp"}) for loss in LOSSES],
        (with_logits, (2, 2), {"baseline": "fsdp", "gather_again": "always", "transport": "ucx"}),
        (mean_loss, (2, 2), {"pins": {"linear_4": "S0RS1"}}),
        (capped_and_smoothed, (2, 2), {"pins": {"linear_4": "RS0S1"}, "recompute": "always"}),
        (with_z_loss, (2, 2), {"pins": {"linear_4": "S0RS1"}}),
    ],
)
def test_a_chunked_loss_trains_to_the_unsharded_numbers(ranks, loss, mesh, options):
    results = ranks.run(train, loss, mesh, options | {"cluster": "cpu"})
    loops, predicted, _ = results[0]
    assert loops == 1
    assert predicted == round(sum(sent for *_, sent in results))


def test_random_plans_with_a_loop_train_to_the_unsharded_numbers(ranks):
    loops, losses = 0, LOSSES if THOROUGH else LOSSES[1::3]
    for seed, loss in enumerate(losses, 1):
        loops += ranks.run(train, loss, (2, 2), {"random_seed": seed})[0][0]
    assert loops >= len(losses) // 2


@on_pair
def test_a_batch_without_labels_has_no_gradient_and_backward_can_run_twice(mesh):
    ids, labels = tokens()
    model, plain = twins(lambda: Model(mean_loss))
    model = at_smallest_peak(model, (ids, labels), mesh)
    assert model.plan.to_dict()["chunks"]
    assert_same_step(model, plain, ids, torch.full_like(labels, -100))
    for each in (model, plain):
        loss = whole(each(ids, labels))
        loss.backward(retain_graph=True)
        (2 * loss).backward()
    assert_same(model, plain)
    with torch.no_grad():
        assert_same(model, plain, [model(ids, labels)], [plain(ids, labels)])


@on_pair
def test_a_loop_is_taken_only_when_memory_is_short_and_it_is_allowed(mesh):
    batch = tokens()
    assert not shardplan.parallelize(Model(mean_loss), batch, mesh).plan.to_dict()["chunks"]
    chunked = at_smallest_peak(Model(mean_loss), batch, mesh).plan.to_dict()
    unchunked = at_smallest_peak(Model(mean_loss), batch, mesh, no_chunks=True).plan.to_dict()
    assert not unchunked["chunks"]
    assert chunked["peak_bytes"] < unchunked["peak_bytes"] / 2


@on_pair
def test_the_logits_gradient_may_come_alone(mesh):
    batch, weights = tokens(), rows(8, 36, WORDS)
    model, plain = twins(lambda: Model(with_logits))
    model = at_smallest_peak(model, batch, mesh)
    for each in (model, plain):
        (whole(each(*batch)[1]) * weights).sum().backward()
    assert_same(model, plain)


def flops_of_step(model, *batch):
    with FlopCounterMode(display=False) as counter:
        model(*batch)[0].backward()
    return counter.get_total_flops()


@on_pair
def test_local_batches_of_any_length_run_their_chunks_once(mesh):
    model, plain = twins(lambda: Model(with_logits))
    rank, options = mesh.get_rank(), {"baseline": "ddp", "recompute": "never", "batch": "local"}
    batches = [tokens(), tokens(length=29)]
    own = [[tensor.chunk(2)[rank] for tensor in batch] for batch in batches]
    model = at_smallest_peak(model, tuple(own[0]), mesh, **options)
    assert model.plan.to_dict()["chunks"]
    assert 2 * flops_of_step(model, *own[0]) == flops_of_step(plain, *batches[0])
    model(*own[1])[0].backward()
    plain(*batches[1])[0].backward()
    assert_same(model, plain)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"] if THOROUGH else ["bfloat16"])
def test_the_peak_of_a_chunked_loss_is_the_allocators(null_gpu, dtype):
    case = ("llama-8b", (8,), 8, 8192, {"num_hidden_layers": 2})
    peaks = null_gpu.run(full_size.peaks, *case, memory="16GiB", compute_dtype=dtype)
    assert peaks.predicted == pytest.approx(peaks.allocated, rel=0.05)

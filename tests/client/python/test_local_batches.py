"""batch="local": a loop written for DDP gets the numbers of the unsharded model on all rows."""

import itertools
import random
import warnings

import families
import pytest
import torch
import torch.distributed as dist
from constructs import LAYERS, Layer, Plain, Stack, seed_all
from oracle import assert_same, opaque_modules, rows, twins
from ranks import device_mesh, on_pair
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import shardplan
from support.samples import THOROUGH


def own(tensor, counts):
    return tensor.split(counts)[dist.get_rank()]


def local_step(sharded, plain, x, counts, seed=0):
    """Each rank takes a loss of its own outside the model."""
    target = rows(len(x), 3)
    seed_all(seed)
    result = sharded(own(x, counts))
    assert type(result) is torch.Tensor
    (result * own(target, counts)).sum().backward()
    seed_all(seed)
    expected = plain(x)
    ((expected * target).sum() / len(counts)).backward()
    assert_same(sharded, plain, [result], [own(expected, counts)])
    sharded.zero_grad(), plain.zero_grad()


def train_random_stack(seed, shape):
    choice, mesh = random.Random(seed), device_mesh(shape)
    # What draws on the host, or from the whole batch's gradient, has no one right answer here.
    fair = [name for name in LAYERS if name not in ("LayerDrop", "HostRandom", "WritesInBackward")]
    names = choice.choices(fair, k=choice.randint(1, 3))
    model, plain = twins(lambda: Stack(names))
    try:
        sharded = shardplan.parallelize(
            model, (rows(2, 8),), mesh, batch="local", random_seed=seed + 1
        )
        for least in (2, 1, 0, 2):
            counts = [choice.randint(least, 4) for _ in range(mesh.size() - 1)] + [2]
            local_step(sharded, plain, rows(sum(counts), 8), counts)
    except Exception as error:
        raise AssertionError(f"{names}, seed {seed}") from error


@pytest.mark.parametrize("seed", range(20 if THOROUGH else 8))
def test_random_stacks_take_any_counts_of_rows(pair, ranks, seed):
    if seed % 4:
        pair.run(train_random_stack, seed, (2,))
    else:
        ranks.run(train_random_stack, seed, (2, 2))


@pytest.mark.parametrize("options", [{}, {"baseline": "tp"}, {"opaque": [""]}])
@on_pair
def test_a_ddp_loop_works_unchanged(mesh, options):
    model, plain = twins(lambda: Stack(["Plain"]))
    data = TensorDataset(rows(22, 8), torch.randint(3, (22,)))
    loader = DataLoader(data, 5, sampler=DistributedSampler(data))
    sharded = shardplan.parallelize(model, (next(iter(loader))[0],), mesh, batch="local", **options)
    logs = []
    for net in (sharded, DistributedDataParallel(plain)):
        optimizer, log = torch.optim.AdamW(net.parameters(), 0.01), []
        for x, labels in loader:
            with net.no_sync():
                functional.cross_entropy(net(-x), labels).backward()
            loss = functional.cross_entropy(net(x), labels)
            loss /= 2
            loss.backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
            log.append(f"{loss:.8f} {loss.item():.8f}")
        logs.append(log)
    assert logs[0] == logs[1]


FAMILIES, PLANS = ["llama", "bert"], [{}, {"random_seed": 3}, {"baseline": "tp"}, {"opaque": [""]}]


@pytest.mark.parametrize(
    ("family", "options"),
    list(itertools.product(FAMILIES, PLANS) if THOROUGH else zip(itertools.cycle(FAMILIES), PLANS)),
)
@on_pair
def test_lengths_may_differ_by_rank_and_by_call(mesh, family, options):
    model, plain = (families.build(family, length=12)[0] for _ in range(2))
    model.config.use_cache = family == "llama"
    sharded = None
    for lengths, counts in [((8, 8), (2, 2)), ((5, 9), (3, 1)), ((7, 4), (1, 2)), ((6, 6), (1, 1))]:
        ids, labels = families.tokens(sum(counts), max(lengths))
        mask = (
            torch.arange(max(lengths))
            < torch.tensor(lengths).repeat_interleave(torch.tensor(counts))[:, None]
        ).long()
        batch = {
            "input_ids": ids,
            "attention_mask": mask,
            "labels": labels.masked_fill(mask == 0, -100),
        }
        length = lengths[dist.get_rank()]
        mine = {
            name: own(tensor, counts)[:, :length].contiguous() for name, tensor in batch.items()
        }
        if sharded is None:
            sharded = shardplan.parallelize(model, (), mesh, mine, batch="local", **options)
        actual, expected = sharded(**mine), plain(**batch)
        actual.loss.backward(), expected.loss.backward()
        logits = own(expected.logits, counts)[:, :length]
        assert_same(sharded, plain, [actual.loss, actual.logits], [expected.loss, logits], 1e-5)
        assert opaque_modules(sharded) == options.get("opaque", [])
        sharded.zero_grad(), plain.zero_grad()


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(9, 8), nn.Linear(8, 5)

    def forward(self, words, tags):
        logits = self.head(self.table(words))
        loss = functional.cross_entropy(logits.transpose(1, 2), tags, reduction="sum")
        return loss, logits.transpose(0, 1)


@on_pair
def test_other_arguments_are_padded_only_with_the_users_values(mesh):
    model, plain = twins(Tagger)
    length = 3 + 2 * dist.get_rank()
    words, tags = torch.randint(9, (4, 5)), torch.randint(5, (4, 5))
    tags[:2, 3:] = -100
    mine = [own(tensor, [2, 2])[:, :length] for tensor in (words, tags)]
    with pytest.raises(shardplan.InputError, match=r"pad_values=\{\"words\""):
        shardplan.parallelize(model, mine, mesh, batch="local")(*mine)
    sharded = shardplan.parallelize(
        model, mine, mesh, batch="local", pad_values={"words": 0, "tags": -100}
    )
    actual, expected = sharded(*mine), plain(words, tags)
    actual[0].backward(), expected[0].backward()
    assert_same(
        sharded, plain, actual, [expected[0], expected[1].split(2, 1)[dist.get_rank()][:length]]
    )


class Flattens(Layer):
    def forward(self, x):
        return self.b(self.a(x).flatten(0, 1)).relu()


@on_pair
def test_flattened_rows_are_planned_and_two_models_chain(mesh):
    (first, plain_first), (second, plain_second) = twins(Flattens), twins(Plain)
    x, counts = rows(5, 3, 8), [2, 3]
    first = shardplan.parallelize(first, (own(x, counts),), mesh, batch="local")
    second = shardplan.parallelize(second, (first(own(x, counts)),), mesh, batch="local")
    second(first(own(x, counts))).sum().backward()
    (plain_second(plain_first(x)).sum() / 2).backward()
    assert_same(first, plain_first), assert_same(second, plain_second)
    assert opaque_modules(first) == []


@on_pair
def test_a_change_on_one_rank_is_followed_by_all(mesh):
    model, plain = twins(lambda: Stack(["Plain"]))
    sharded = shardplan.parallelize(model, (rows(2, 8),), mesh, batch="local", baseline="fsdp")
    local_step(sharded, plain, rows(4, 8), [2, 2])
    seen = []
    if dist.get_rank() == 0:
        sharded.first.register_forward_hook(lambda _, __, y: seen.append(y.detach()))
    local_step(sharded, plain, rows(5, 8), [3, 2])
    assert [len(y) for y in seen] == [3] * (dist.get_rank() == 0)


class LooksUp(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids)


@on_pair
def test_an_error_in_one_ranks_eager_forward_reaches_the_others(mesh):
    ids = torch.tensor([1, 2])
    sharded = shardplan.parallelize(LooksUp(4, 4), (ids,), mesh, batch="local", opaque=[""])
    expected = (
        (IndexError, "out of range") if dist.get_rank() else (shardplan.ShardplanError, "rank 1")
    )
    with pytest.raises(expected[0], match=expected[1]):
        sharded(ids + 9 * dist.get_rank())
    assert sharded(ids).shape == (2, 4)


class Noises(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("levels", torch.linspace(0, 1, 5))


@on_pair
def test_the_module_has_what_loops_use_of_ddps_and_fsdps(mesh):
    model, plain = twins(lambda: nn.Sequential(Noises()))
    sharded = shardplan.parallelize(model, (rows(2, 8),), mesh, batch="local", baseline="ddp")
    assert sharded[0].levels[torch.tensor([4])].tolist() == [1]
    assert list(sharded.module.state_dict()) == list(plain.state_dict())
    for parameter in plain.parameters():
        parameter.detach().mul_(2)
    sharded.load_state_dict(plain.state_dict())
    for is_last, x in enumerate(rows(2, 4, 8)):
        sharded.set_requires_gradient_sync(bool(is_last))
        sharded(own(x, [2, 2])).sum().backward()
        (plain(x).sum() / 2).backward()
        assert sharded[0].a.weight.grad.placements[0].is_partial() != is_last
    assert_same(sharded, plain)


class SumsItsLoss(Layer):
    def forward(self, x, count):
        return self.a(x).square().sum() / (count or len(x))


@pytest.mark.parametrize("opaque", [[], [""]])
@on_pair
def test_a_loss_that_is_a_sum_gets_a_warning_and_a_mean_none(mesh, opaque):
    for count in (0, 4):
        args = rows(2, 8), count
        sharded = shardplan.parallelize(
            SumsItsLoss().double(), args, mesh, batch="local", opaque=opaque
        )
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            sharded(*args)
        assert any("divide it by 2" in str(warning.message) for warning in caught) == bool(count)

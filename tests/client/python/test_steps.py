"""step, evaluate and clip_grad_norm_ give the numbers of one call on the whole batch."""

import copy
import warnings

import families
import pytest
import torch
from oracle import assert_same, twins
from pipelined import sampled
from ranks import on_pair
from test_training_chunks import at_smallest_peak
from torch import nn
from torch.nn import functional

import shardplan

CLASSES = 5


def masked(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")


def labelled(logits, labels, **options):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def counts(labels):
    return (labels != -100).flatten()


def in_place(model, logits, labels):
    loss = labelled(logits, labels)
    loss += logits.square().mean()
    loss /= 3
    return loss


LOSSES = {
    "labels": lambda m, z, y: labelled(z, y, label_smoothing=0.1),
    "class weights": lambda m, z, y: labelled(z, y, weight=m.class_weights),
    "rows": lambda m, z, y: functional.mse_loss(z, torch.ones_like(z)),
    "sum": lambda m, z, y: labelled(z, y, reduction="sum") / 100,
    "sum over the rows' number": lambda m, z, y: z.square().sum() / len(z),
    "sum of means": lambda m, z, y: z.square().mean(0).sum(),
    "mean of sums": lambda m, z, y: z.square().sum(0).mean(),
    "mask": lambda m, z, y: masked(z, y).sum() / counts(y).sum(),
    "clamped mask": lambda m, z, y: masked(z, y).sum() / counts(y).sum().clamp(min=1),
    "weights": lambda m, z, y: (masked(z, y) * (counts(y).double() / counts(y).sum())).sum(),
    "picked": lambda m, z, y: masked(z, y)[counts(y)].mean(),
    "two kinds of labels": lambda m, z, y: (labelled(z, y) + labelled(z[:, :2], y[:, :2])) / 2,
    "mask and rows": lambda m, z, y: masked(z, y).sum() / counts(y).sum() + z.square().mean(),
    "two masks and rows": lambda m, z, y: (
        (masked(z, y).sum() + masked(2 * z, y).sum()) / counts(y).sum() + z.square().mean()
    ),
    "decay": lambda m, z, y: labelled(z, y, reduction="sum") + m.head.weight.square().sum() + 1,
    "in place": in_place,
    "weighted inside the loss": lambda m, z, y: functional.binary_cross_entropy_with_logits(
        z[..., 0],
        torch.ones_like(z[..., 0]),
        (y + 101) / (y + 101.0).double().sum(),
        reduction="sum",
    ),
    "filled": lambda m, z, y: z[..., 0].masked_fill(y < 0, 0).sum() / counts(y).sum(),
    "chosen": lambda m, z, y: torch.where(y >= 0, z[..., 0], 0).sum() / counts(y).sum(),
    "summed picks": lambda m, z, y: z[y >= 0].exp().sum() / counts(y).sum(),
}
# These depend on the cut, each with its warning.
DOUBTFUL = {
    "unmasked": (lambda m, z, y: z.square().sum() / counts(y).sum(), "count that is zero"),
    "statistic": (lambda m, z, y: functional.l1_loss(z / y.double().mean(), 0 * z), "all rows"),
    "counted classes": (
        lambda m, z, y: labelled(z, y, weight=m.class_weights ** counts(y).sum()),
        "all rows",
    ),
}


class Tagger(nn.Module):
    def __init__(self, loss="labels"):
        super().__init__()
        self.body, self.head, self.loss = (
            nn.Linear(4, 6),
            nn.Linear(6, CLASSES),
            LOSSES.get(loss, loss),
        )
        self.register_buffer("class_weights", torch.rand(CLASSES) + 0.5)

    def forward(self, x, labels):
        logits = self.head(self.body(x).tanh())
        right = (logits.argmax(-1) == labels).sum()
        loss = self.loss(self, logits, labels)
        return {"mean": logits.mean(), "loss": loss, "logits": logits, "right": right}


def tagged(rows):
    """Rows 2 and 3, a whole microbatch, have no labels."""
    labels = torch.randint(CLASSES, (rows, 5))
    labels[2:4] = labels[0, 1:] = labels[5, :3] = -100
    return torch.randn(rows, 5, 4, dtype=torch.float64), labels


def assert_step(sharded, plain, args, own=slice(None), tolerance=1e-9):
    sharded.zero_grad(), plain.zero_grad()
    loss, expected = shardplan.step(sharded, *(x[own] for x in args)), plain(*args)
    expected["loss"].backward()
    assert type(loss) is torch.Tensor and not loss.requires_grad
    assert_same(sharded, plain, [loss], [expected["loss"]], tolerance)
    found = shardplan.evaluate(sharded, *(x[own] for x in args))
    torch.testing.assert_close(found, expected | {"logits": expected["logits"][own]})


@pytest.mark.parametrize(
    "loss", sampled(["class weights", "mask and rows", "decay", "weighted inside the loss"], LOSSES)
)
@on_pair
def test_the_loss_is_the_whole_batchs(mesh, loss):
    (model, plain), (x, labels) = twins(lambda: Tagger(loss)), tagged(7)
    sharded = shardplan.parallelize(
        model, (x[:2], labels[:2]), mesh, microbatches=4, baseline="fsdp"
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_step(sharded, plain, (x, labels))


@pytest.mark.parametrize("name", DOUBTFUL)
@on_pair
def test_a_loss_that_depends_on_the_cut_is_named(mesh, name):
    (loss, warning), (x, labels) = DOUBTFUL[name], tagged(7)
    model = Tagger(loss).double()
    sharded = shardplan.parallelize(model, (x[:2], labels[:2]), mesh, microbatches=4)
    with pytest.warns(UserWarning, match=warning):
        shardplan.step(sharded, x, labels)


@pytest.mark.parametrize(
    "options", sampled([{"microbatches": 3}], [{}, {"global_batch": 7}]), ids=str
)
@on_pair
def test_ranks_may_pass_their_own_rows(mesh, options):
    (model, plain), args = twins(Tagger), tagged(7)
    own = [slice(0, 5), slice(5, 7)][mesh.get_local_rank()]
    example = tuple(x[own][:1] for x in args)
    sharded = shardplan.parallelize(model, example, mesh, batch="local", **options)
    assert_step(sharded, plain, args, own)


@pytest.mark.parametrize("example_rows", sampled([1], [8]))
@on_pair
def test_a_global_batch_may_go_a_row_at_a_time(mesh, example_rows):
    model, batch = families.build("gpt2", layers=1, batch=8, length=64)
    plain = copy.deepcopy(model)
    example = {name: x[:example_rows] for name, x in batch.items()}
    one_row = {name: x[:1] for name, x in batch.items()}
    options = {"baseline": "tp", "recompute": "never", "no_chunks": True}
    leanest = at_smallest_peak(model, (), mesh, kwargs=one_row, microbatches=8, **options)
    limit = int(leanest.plan.message.peak_bytes * 1.1)
    sharded = shardplan.parallelize(model, (), mesh, example, limit, global_batch=8, **options)
    plan = sharded.plan
    assert (plan.message.microbatch_size, plan.message.options.microbatches) == (1, 8)
    loss, expected = shardplan.step(sharded, **batch), plain(**batch)
    expected.backward()
    assert_same(sharded, plain, [loss], [expected])
    assert sharded.plan is plan


@on_pair
def test_batches_that_differ_between_ranks_are_found_after_the_first_steps_too(mesh):
    (x, labels), model = tagged(6), Tagger().double()
    sharded = shardplan.parallelize(model, (x[:2], labels[:2]), mesh, microbatches=3)
    for _ in range(3):
        shardplan.step(sharded, x, labels)
    with pytest.raises(shardplan.InputError, match="'x' differs between rank 0 and rank 1"):
        shardplan.step(sharded, x + mesh.get_local_rank(), labels)


@on_pair
def test_steps_add_up_and_arguments_get_their_gradients(mesh):
    (model, plain), (x, labels) = twins(Tagger), tagged(6)
    ours, theirs = x.clone().requires_grad_(), x.clone().requires_grad_()
    options = {"microbatches": 3, "baseline": "fsdp", "hold_parameters": "always"}
    sharded = shardplan.parallelize(model, (ours[:2], labels[:2]), mesh, **options)
    with sharded.no_sync():
        shardplan.step(sharded, ours * 2, labels)
    shardplan.step(sharded, ours, labels)
    (plain(theirs * 2, labels)["loss"] + plain(theirs, labels)["loss"]).backward()
    assert_same(sharded, plain, [ours.grad], [theirs.grad])


@pytest.mark.parametrize("baseline", sampled(["fsdp"], ["ddp"]))
@on_pair
def test_clipping_is_pytorchs(mesh, baseline):
    (model, plain), args = twins(Tagger), tagged(6)
    sharded = shardplan.parallelize(model, args, mesh, baseline=baseline)
    for most, order in (0.01, 2), (100, 2), (0.01, 1), (0.01, torch.inf):
        assert_step(sharded, plain, args)
        norm = shardplan.clip_grad_norm_(sharded, most, order)
        assert_same(
            sharded, plain, [norm], [nn.utils.clip_grad_norm_(plain.parameters(), most, order)]
        )
    if baseline == "ddp" or mesh.get_local_rank():
        sharded.body.weight.grad.to_local().fill_(torch.nan)
    with pytest.raises(RuntimeError, match="norm is nan"):
        shardplan.clip_grad_norm_(sharded, 1, torch.inf, error_if_nonfinite=True)


@on_pair
def test_an_eager_model_takes_its_batch_at_once(mesh):
    (model, plain), (x, labels) = twins(lambda: Tagger("mask")), tagged(6)
    sharded = shardplan.parallelize(
        model, (x[:2], labels[:2]), mesh, microbatches=3, opaque={"": "whole"}
    )
    with pytest.warns(UserWarning, match="the batch runs at once"):
        assert_step(sharded, plain, (x, labels))


class EagerLoss(Tagger):
    def __init__(self):
        super().__init__()
        self.criterion = nn.CrossEntropyLoss()

    def forward(self, x, labels):
        return self.criterion(self.head(self.body(x)).flatten(0, 1), labels.flatten())


class TimeFirst(nn.Linear):
    def forward(self, x):
        return super().forward(x).cumsum(0).square().mean()


@on_pair
def test_what_cannot_be_stepped_is_named(mesh):
    x, labels = tagged(6)
    with pytest.raises(shardplan.InputError, match="takes a model from parallelize, not Tagger"):
        shardplan.step(Tagger(), x, labels)
    lossless = shardplan.parallelize(nn.Linear(4, 4).double(), (x[:2],), mesh, microbatches=3)
    with pytest.raises(shardplan.InputError, match="returns its loss"):
        shardplan.step(lossless, x)
    with pytest.raises(shardplan.InputError, match=r"has shape \[2, 3, 4\]"):
        shardplan.evaluate(lossless, x[:, :3])
    options = {"microbatches": 3, "opaque": {"criterion": "whole"}}
    eager = shardplan.parallelize(EagerLoss().double(), (x[:2], labels[:2]), mesh, **options)
    with pytest.raises(shardplan.InputError, match="its labels cannot be counted"):
        shardplan.step(eager, x, labels)
    assert eager.head.weight.grad is None
    long = torch.randn(64, 4096, 4, dtype=torch.float64)
    with pytest.raises(shardplan.InputError, match="cuts the batch by rows, but cumsum"):
        shardplan.parallelize(
            TimeFirst(4, 4).double(), (long,), mesh, memory="8MiB", global_batch=64
        )

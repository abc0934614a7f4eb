"""accelerate's and Lightning's loops, and batch="ddp", give the weights that DDP does."""

import copy
import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
from fine_tuning import FEWEST_LAYERS, assert_same_weights, collate, launched, sentences, small
from oracle import assert_same, opaque_modules, twins
from ranks import device_mesh, on_pair
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import shardplan
from support.samples import THOROUGH

PRELOAD = ["shardplan.integrations.accelerate", "shardplan.integrations.lightning"]
FSDP = {"baseline": "fsdp"}


class WithLoss(nn.Module):
    def __init__(self, loss, middle, gives_rows):
        super().__init__()
        self.gives_rows = gives_rows
        self.layers, self.loss = nn.Sequential(nn.Linear(4, 6), middle(), nn.Linear(6, 3)), loss

    def forward(self, x, labels):
        h = self.layers(x)
        return self.loss(h, labels), h if self.gives_rows else None


def contrastive(h, labels):
    return functional.cross_entropy(h @ h.T, torch.arange(h.shape[0]))


# A loss, and whether a plan runs it: on like batches, with some labels ignored, and on unlike rows.
LOSSES = {
    "sum": (lambda h, y: functional.cross_entropy(h, y, reduction="sum") / 7, [True] * 3),
    "label mean": (functional.cross_entropy, [True, False, False]),
    "means": (lambda h, y: h.square().mean() + 2 * h.abs().mean() + 1, [True, True, False]),
    "sum and number": (lambda h, y: h.square().sum() + 1, [False] * 3),
    "sum and mean": (lambda h, y: h.square().sum() + h.mean(), [False] * 3),
    "root": (lambda h, y: h.square().mean().sqrt(), [False] * 3),
    "by len": (lambda h, y: h.square().sum() / len(h), [False] * 3),
    "by shape": (lambda h, y: h.square().sum() / h.shape[0], [False] * 3),
    "by count": (lambda h, y: h.square().sum() / (y >= 0).sum(), [False] * 3),
    "selected": (lambda h, y: h[y >= 0].square().mean(), [False] * 3),
    "centred": (lambda h, y: (h - h.mean(0)).square().sum(), [False] * 3),
    "scaled": (lambda h, y: (h / h.std()).sin().sum(), [False] * 3),
    "covariance": (lambda h, y: (h.T @ h).square().sum(), [False] * 3),
    "contrastive": (contrastive, [False] * 3),
    "batch norm": (lambda h, y: h.square().sum(), [False] * 3),
}

# Where the model also returns what its loss is taken from, a plan runs all but these.
WITHOUT_TAIL = ("by len", "selected", "batch norm")


@pytest.mark.parametrize(
    ("name", "gives_rows"),
    list(itertools.product(LOSSES, [False, True]))
    if THOROUGH
    else [("sum", False), ("label mean", False), ("label mean", True), ("batch norm", True)],
)
@on_pair
def test_rows_are_joined_only_where_that_gives_the_gradients_of_ddp(mesh, name, gives_rows):
    (loss, expected), rank = LOSSES[name], dist.get_rank()
    middle = (lambda: nn.BatchNorm1d(6)) if name == "batch norm" else nn.Tanh
    model, plain = twins(lambda: WithLoss(loss, middle, gives_rows))
    ddp, sharded, planned = DistributedDataParallel(plain), None, []
    torch.manual_seed(rank)
    for count, ignored in ((5, 0), (5, rank), (5 + 2 * rank, 0)):
        x, labels = torch.randn(count, 4).double(), torch.randint(3, (count,))
        labels[:ignored] = -100
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "shardplan: the ranks' batches cannot be joined")
            sharded = sharded or shardplan.parallelize(model, (x, labels), mesh, batch="ddp")
            losses = torch.stack([sharded(x, labels)[0], ddp(x, labels)[0]])
        losses.sum().backward()
        dist.all_reduce(means := losses.detach())
        assert_same(sharded, plain, means[:1], means[1:])
        planned.append(not opaque_modules(sharded))
    assert planned == ([name not in WITHOUT_TAIL] * 3 if gives_rows else expected)


class AddsItsMask(nn.Module):
    is_causal = True

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(53, 4)

    def forward(self, input_ids, attention_mask):
        x = self.embedding(input_ids)
        seen = attention_mask[:, None].expand(-1, x.shape[1], -1).tril()
        return (x @ x.mT).masked_fill(seen == 0, -1e30).softmax(-1) @ x


@on_pair
def test_a_place_that_sees_no_other_does_not_see_another_ranks_padding(mesh):
    model, plain = twins(AddsItsMask)
    ids = torch.randint(53, (2, 4 + 2 * dist.get_rank()))
    mask, sharded = torch.ones_like(ids), None
    for is_on_the_left in (False, True, False):
        mask[0, 0] = not (is_on_the_left and dist.get_rank() == 0)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "shardplan: .* rows that begin with padding")
            sharded = sharded or shardplan.parallelize(model, (ids, mask), mesh, batch="local")
            torch.testing.assert_close(sharded(ids, mask), plain(ids, mask))
        assert bool(opaque_modules(sharded)) == is_on_the_left


@on_pair
def test_an_optimizer_of_the_original_is_refused_unless_that_trains_too(mesh):
    model, x = nn.Linear(4, 4), torch.ones(2, 4)
    early = torch.optim.AdamW(model.parameters())
    sharded = shardplan.parallelize(model, (x,), mesh)
    early.step()
    for stale in (early, torch.optim.SGD(model.parameters())):
        with pytest.raises(shardplan.InputError, match=r"has 'weight' of the original model"):
            stale.step(lambda: sharded(x).sum().backward())
    model(x).sum().backward()
    early.step()
    early.zero_grad(set_to_none=False)
    with pytest.raises(shardplan.InputError, match="Make it after parallelize"):
        early.step()
    right = torch.optim.SGD(sharded.parameters(), 1.0)
    early.step(), right.step()
    assert (sharded.bias.full_tensor() < -1).all()


def accelerate_loop(accelerator, model, folder, resume=False):
    parameters = tuple(model.parameters())
    optimizer = torch.optim.AdamW(parameters, 1e-2, eps=1e-3)
    loader = DataLoader(sentences(16), 2, collate_fn=collate)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    if resume:
        accelerator.load_state(folder / "state")
    for batch in loader:
        with accelerator.accumulate(model):
            del batch["labels"]
            logits = model(**batch, use_cache=False).logits
            accelerator.backward(functional.cross_entropy(logits.mT, batch["input_ids"]))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(parameters, 0.05)
            optimizer.step()
            optimizer.zero_grad()
    model = accelerator.unwrap_model(model)
    model.save_pretrained(
        folder,
        is_main_process=accelerator.is_main_process,
        state_dict=accelerator.get_state_dict(model),
    )
    accelerator.wait_for_everyone()
    return transformers_model(folder), logits.dtype


def transformers_model(folder):
    import transformers

    # A copy, since the files will be written again.
    return copy.deepcopy(transformers.AutoModelForCausalLM.from_pretrained(folder))


@pytest.mark.parametrize("precision", ["no", "bf16"] if THOROUGH else ["no"])
@pytest.mark.parametrize("start", ["plain", "sharded"] if THOROUGH else ["plain"])
@on_pair
def test_an_accelerate_loop_takes_a_sharded_model_or_shards_one(mesh, tmp_path, precision, start):
    import accelerate

    from shardplan.integrations.accelerate import Accelerator

    def run(kind, name, model=None, resume=False, **more):
        accelerator = kind(
            cpu=True, gradient_accumulation_steps=2, mixed_precision=precision, **more
        )
        model = model or small("GPT2LMHeadModel", **FEWEST_LAYERS)
        trained, dtype = accelerate_loop(accelerator, model, tmp_path / name, resume)
        accelerator.save_state(tmp_path / name / "state")
        accelerator.wait_for_everyone()
        assert dtype == torch.float32
        return trained

    tolerance = 2e-5 if precision == "no" else 1e-2
    with launched():
        expected = run(accelerate.Accelerator, "stock")
        expected_later = run(accelerate.Accelerator, "stock", resume=True)
        if start == "plain":
            first = run(Accelerator, "ours", shardplan=FSDP)
            later = run(Accelerator, "ours", resume=True, shardplan=FSDP)
        else:
            example = {**collate(sentences(2)), "use_cache": False}
            del example["labels"]
            model = small("GPT2LMHeadModel", **FEWEST_LAYERS)
            sharded = shardplan.parallelize(model, (), mesh, example, batch="local", **FSDP)
            first = run(accelerate.Accelerator, "ours", sharded)
            sharded.load_state_dict(model.state_dict())
            later = run(accelerate.Accelerator, "ours", sharded, resume=True)
            casts = {kind.dtype for kind in sharded.plan.message.types}
            assert ("bfloat16" in casts) == (precision == "bf16")
    assert_same_weights(first, expected, tolerance)
    assert_same_weights(later, expected_later, tolerance)


@on_pair
def test_a_prepared_model_cannot_train_without_being_called(mesh):
    from shardplan.integrations.accelerate import Accelerator

    for run in (lambda model, x: model.forward(x), lambda model, x: model[0](x)):
        with launched():
            model = Accelerator(cpu=True).prepare(nn.Sequential(nn.Linear(2, 2)))
            optimizer = torch.optim.SGD(model.parameters())
            optimizer.step()
            run(model, torch.ones(2, 2)).sum().backward()
            with pytest.raises(shardplan.InputError, match=r"'0\.weight' .* was never called"):
                optimizer.step()


@on_pair
def test_two_prepared_models_cannot_share_a_weight(mesh):
    from shardplan.integrations.accelerate import Accelerator

    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    second.weight = first.weight
    with launched(), pytest.raises(shardplan.InputError, match="'weight' also belongs to a model"):
        first, second = Accelerator(cpu=True).prepare(first, second)
        second(first(torch.ones(2, 2)))


def lightning_module(style):
    import lightning
    import torchmetrics

    class Base(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.tokens = torchmetrics.SumMetric()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-2, eps=1e-3)

        def training_step(self, batch, index):
            self.log("loss", loss := self.loss(batch), sync_dist=True)
            return loss

        def validation_step(self, batch, index):
            self.tokens(batch["attention_mask"].sum())
            self.log("tokens", self.tokens)
            self.log("val_loss", self.loss(batch), sync_dist=True)

    class Wrapper(Base):
        def __init__(self):
            super().__init__()
            self.model = small("LlamaForCausalLM", use_cache=False)

        def loss(self, batch):
            return self.model(**batch).loss

    class Given(Wrapper):
        """It shards its model itself."""

        def configure_model(self):
            is_ours = type(self.trainer.strategy).__name__ == "ShardplanStrategy"
            if is_ours and not isinstance(self.model, shardplan.ParallelModule):
                example = collate(sentences(2))
                self.model = shardplan.parallelize(
                    self.model, (), device_mesh((2,)), example, batch="ddp", **FSDP
                )

    class Pieces(Base):
        """With a tie between modules, a parameter of its own, and weights that it reads itself."""

        def __init__(self):
            super().__init__()
            self.embedding, self.head = nn.Embedding(53, 8), nn.Linear(8, 53)
            self.body = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
            self.head.weight, self.scale = self.embedding.weight, nn.Parameter(torch.ones(()))

        def loss(self, batch):
            penalty = self.body[0].weight.square().sum() * (1 + self.global_rank)
            hidden = self.body(self.embedding(batch["input_ids"][:, :4]))
            logits = self.head(self.body[2](hidden)) * self.scale
            return functional.cross_entropy(logits.mT, batch["labels"][:, :4]) + penalty

    class Whole(Pieces):
        def forward(self, input_ids):
            return self.head(self.body(self.embedding(input_ids))) * self.scale

        def loss(self, batch):
            return functional.cross_entropy(self(batch["input_ids"]).mT, batch["labels"])

    class Unpadded(Whole):
        """Nothing says how to pad its argument."""

        def forward(self, ids):
            return super().forward(ids)

    class Manual(Whole):
        automatic_optimization = False

        def training_step(self, batch, index):
            self.manual_backward(super().training_step(batch, index))
            nn.utils.clip_grad_norm_(self.parameters(), 0.5)
            self.optimizers().step()
            self.zero_grad()

    class Adversaries(Base):
        """The critic's first call comes while it is frozen."""

        automatic_optimization = False

        def __init__(self):
            super().__init__()
            self.maker, self.critic = nn.Embedding(53, 8), nn.Linear(8, 2, bias=False)
            self.clipped = [self.critic.weight]

        def configure_optimizers(self):
            return [torch.optim.SGD(m.parameters(), 0.1) for m in (self.maker, self.critic)]

        def loss(self, batch):
            return self.critic(self.maker(batch["input_ids"][:, :4])).sin().mean()

        def training_step(self, batch, index):
            for optimizer, sign in zip(self.optimizers(), (1, -1), strict=True):
                with self.toggled_optimizer(optimizer):
                    self.manual_backward(sign * self.loss(batch))
                    nn.utils.clip_grad_norm_(self.clipped, 0.01)
                    optimizer.step()
                    optimizer.zero_grad()

    torch.manual_seed(0)
    kinds = (Wrapper, Given, Pieces, Whole, Unpadded, Manual, Adversaries)
    return {kind.__name__: kind for kind in kinds}[style]()


@pytest.mark.parametrize(
    "style",
    ["Pieces", *["Whole", "Wrapper", "Given", "Unpadded", "Manual", "Adversaries"] * THOROUGH],
)
@on_pair
def test_lightning_fits_validates_and_resumes_as_under_ddp(mesh, tmp_path, style):
    import lightning

    from shardplan.integrations.lightning import ShardplanStrategy

    def fit(strategy, epochs, checkpoint=None):
        module = lightning_module(style)
        automatic = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy=strategy,
            max_epochs=epochs,
            logger=False,
            # The first call is a training step's in one run, and a validation's in the other.
            num_sanity_val_steps=epochs - 1,
            enable_progress_bar=False,
            default_root_dir=tmp_path / f"{type(strategy).__name__}{epochs}",
            **automatic if module.automatic_optimization else {},
        )
        loaders = [DataLoader(sentences(n), 2, collate_fn=collate) for n in (16, 4)]
        trainer.fit(module, *loaders, ckpt_path=checkpoint)
        metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
        best = trainer.checkpoint_callback.best_model_path
        (validated,) = trainer.validate(module, loaders[1], ckpt_path=best, verbose=False)
        assert validated["val_loss"] == pytest.approx(metrics["val_loss"], rel=1e-5)
        return module, metrics, best

    with launched() as warned:
        plain, expected, _ = fit("ddp_find_unused_parameters_true", 2)
        _, _, checkpoint = fit(ShardplanStrategy(**FSDP), 1)
        module, metrics, _ = fit(ShardplanStrategy(), 2, checkpoint)
        assert bool(warned()) == (style == "Unpadded"), warned()
    assert metrics == pytest.approx(expected, rel=2e-5)
    assert_same_weights(module, plain)
    unsharded = [name for name, p in module.named_parameters() if not isinstance(p, DTensor)]
    assert unsharded == (["scale", "head.bias"] if style == "Pieces" else [])

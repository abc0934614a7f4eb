"""What cannot be traced runs eagerly, with the unsharded model's numbers."""

import copy
import functools
import itertools
import random

import pytest
import torch
import torch.distributed as dist
from constructs import LAYERS, Layer, Plain, Stack, round_through, seed_all
from oracle import assert_same, assert_same_step, opaque_modules, rows, step, twins, whole
from ranks import device_mesh, on_pair
from torch import nn
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

import shardplan
from support.samples import THOROUGH


def train_alike(sharded, plain, batches):
    """The ranks are seeded apart, and must draw what the first does."""
    for number, x in enumerate(batches):
        seed_all(number + 100 * dist.get_rank())
        actual = step(sharded, x)
        seed_all(number)
        assert_same(sharded, plain, actual, step(plain, x))
        for model in (sharded, plain):
            torch.optim.SGD(model.parameters(), 0.01).step()
            model.zero_grad()


@pytest.mark.parametrize("name", LAYERS)
@on_pair
def test_each_construct_trains_and_only_it_is_opaque(mesh, name):
    others = [{"baseline": "ddp"}, {"random_seed": 5}]
    if not THOROUGH:
        del others[list(LAYERS).index(name) % 2]
    for options in ({"baseline": "fsdp"}, *others):
        model, plain = twins(lambda: Stack([name]))
        example, *batches = rows(4, 5, 8)
        sharded = shardplan.parallelize(model, (example,), mesh, **options)
        train_alike(sharded, plain, batches)
        eager = {None: [], "module": ["layers.0"], "a": ["layers.0.a"], "function": ["function"]}
        assert opaque_modules(sharded) == eager[LAYERS[name].eager]
        if options.get("baseline") == "fsdp":
            assert any(p.placements == (Shard(0),) for p in sharded.layers[0].parameters())


def train_random_stack(seed, shape):
    choice = random.Random(seed)
    names = choice.choices(list(LAYERS), k=choice.randint(2, 4))
    options = {"random_seed": seed + 1, "recompute": choice.choice(["auto", "always"])}
    if "LayerDrop" in names:  # in a recomputed block it would draw from a seed of its own
        options["recompute"] = "never"
    if choice.random() < 0.2:
        options["opaque"] = [""]
    model, plain = twins(lambda: Stack(names))
    example, *batches = rows(4, choice.randint(2, 7), 8)
    try:
        sharded = shardplan.parallelize(model, (example,), device_mesh(shape), **options)
        train_alike(sharded, plain, batches)
        with torch.no_grad():
            train_alike(sharded.eval(), plain.eval(), batches[:1])
    except Exception as error:
        raise AssertionError(f"{names} under {options}") from error


@pytest.mark.parametrize("seed", range(24 if THOROUGH else 8))
def test_random_stacks_of_constructs_train_under_random_plans(pair, ranks, seed):
    if seed % 4:
        pair.run(train_random_stack, seed, (2,))
    else:
        ranks.run(train_random_stack, seed, (2, 2))


@on_pair
def test_only_a_part_that_treats_rows_apart_may_split_them(mesh):
    for name, splits in [
        ("StraightThrough", True),
        ("MixesRowsInBackward", False),
        ("ClipsByHook", False),
        ("Experts", False),
    ]:
        sharded = shardplan.parallelize(Stack([name]).double(), (rows(6, 8),), mesh)
        (part,) = sharded.plan.to_dict()["opaque"]
        assert part["may_split_rows"] == splits, name
        assert "constructs.py:" in part["reason"]


@on_pair
def test_ranks_may_take_different_paths_through_a_part_that_the_user_splits(mesh):
    model, plain = twins(lambda: Stack(["Experts"]))
    example, *batches = rows(6, 2, 8)
    options = {"opaque": {"layers.0": "rows"}, "pins": {"module": "S0R"}, "baseline": "fsdp"}
    sharded = shardplan.parallelize(model, (example,), mesh, **options)
    train_alike(sharded, plain, batches)


class Shrinks(Layer):
    def forward(self, x):
        return self.a(x)[:, :4] if self.b(x).abs().max() > 1e6 else self.a(x)


class Caller(Layer):
    def __init__(self):
        super().__init__()
        self.inner = Shrinks()

    def forward(self, x):
        return self.inner(x).sum(1, keepdim=True) + self.b(x)


@on_pair
def test_a_part_whose_result_changes_its_shape_takes_its_caller_along(mesh):
    model, plain = twins(lambda: nn.Sequential(Caller(), Plain()))
    sharded = shardplan.parallelize(model, (rows(4, 8),), mesh, baseline="fsdp")
    assert opaque_modules(sharded) == ["0.inner"]
    assert_same_step(sharded, plain, rows(4, 8) * 1e8)
    assert opaque_modules(sharded) == ["0"]


class Router(Layer):
    def forward(self, x):
        gates = self.a(x).softmax(1)
        self.balance = gates.mean(0).square().sum()
        return gates.detach() * x


class AddsBalance(Layer):
    def __init__(self):
        super().__init__()
        self.router = Router()

    def forward(self, x):
        return self.router(self.a(x)) + self.router.balance


@on_pair
def test_a_loss_left_in_an_attribute_gives_its_gradient(mesh):
    for seed in (1, 2, 3):
        model, plain = twins(lambda: nn.Sequential(Plain(), Router(), Plain()))
        x = rows(4, 8)
        sharded = shardplan.parallelize(model, (x,), mesh, random_seed=seed)
        for net, router in ((plain, plain[1]), (sharded, getattr(sharded, "1"))):
            (whole(net(x)).sum() + router.balance).backward()
        assert_same(sharded, plain)
    model, plain = twins(lambda: nn.Sequential(AddsBalance(), Plain()))
    sharded = shardplan.parallelize(model, (x,), mesh)
    assert_same_step(sharded, plain, rows(4, 8))
    assert opaque_modules(sharded) == ["0"]


@on_pair
def test_a_hook_on_one_rank_sees_each_call_and_no_trial(mesh):
    model, plain = twins(lambda: Stack(["Plain"]))
    seen, x = [], rows(4, 8)
    if dist.get_rank() == 0:
        model.layers[0].register_forward_hook(lambda _, __, output: seen.append(output))
    sharded = shardplan.parallelize(model, (x,), mesh, baseline="fsdp")
    assert not seen
    assert_same_step(sharded, plain, x)
    if dist.get_rank() == 0:
        torch.testing.assert_close(seen, [plain.layers[0](plain.first(x))])


class Deep(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(128, 128), nn.Tanh()) for _ in range(12)
        )
        self.reentrant = reentrant

    def forward(self, x):
        x = self.blocks[0](x)
        for block in self.blocks[1:]:
            if x.abs().max() > 0:
                x = (
                    block(x)
                    if self.reentrant is None
                    else checkpoint(block, x, use_reentrant=self.reentrant)
                )
        return x.square().mean()


@pytest.mark.parametrize("reentrant", [None, True, False])
@on_pair
def test_a_whole_eager_model_is_sharded_and_gathered_block_by_block(mesh, reentrant):
    import measures

    model, plain = twins(lambda: Deep(reentrant))
    with pytest.warns(UserWarning, match="every rank runs the whole batch"):
        sharded = shardplan.parallelize(model, (rows(2, 128),), mesh)
    assert opaque_modules(sharded) == [""]
    assert {p.placements for p in sharded.parameters()} == {(Shard(0),)}
    assert_same_step(sharded, plain, rows(2, 128))
    sharded.zero_grad()
    size = sum(p.nbytes for p in plain.parameters())
    # Half of the weights, gradients, AdamW's two moments, and a few whole blocks.
    assert measures.peak_bytes(sharded, {"x": rows(2, 128)}) < size * (4 / 2 + 5 / 12)


class NoisyGradient(Layer):
    def forward(self, x):
        h = self.a(x)
        h.register_hook(lambda grad: grad + torch.randn(8))
        return self.b(h).sum()


@on_pair
def test_replicas_draw_alike_in_backward(mesh):
    x = rows(4, 8)
    sharded = shardplan.parallelize(
        NoisyGradient().double(), (x,), mesh, pins={"*.weight": "RR", "x": "RR"}
    )
    torch.manual_seed(dist.get_rank())
    sharded(x).backward()
    grads = [None, None]
    dist.all_gather_object(grads, sharded.a.weight.grad.to_local())
    torch.testing.assert_close(*grads)


class CastsItsHead(Layer):
    def forward(self, x):
        self.b = self.b.to(torch.float64)
        return self.b(self.a(x).double())


@on_pair
def test_forward_may_cast_a_submodule(mesh):
    model, plain = twins(lambda: nn.Sequential(CastsItsHead(), Plain()))
    sharded = shardplan.parallelize(model, (rows(4, 8),), mesh, baseline="fsdp")
    train_alike(sharded, plain, rows(2, 4, 8))
    for net in (model, plain):
        net[0].float()
    x = torch.randn(4, 8)
    sharded = shardplan.parallelize(plain, (x,), mesh, baseline="fsdp")
    reference = copy.deepcopy(plain)
    step(sharded, x), step(reference, x)
    torch.testing.assert_close(
        whole(getattr(sharded, "0").b.weight.grad).double(),
        reference[0].b.weight.grad,
        rtol=1e-5,
        atol=1e-6,
    )


@on_pair
def test_check_and_compile_take_a_model_with_parts(mesh):
    model, plain = twins(lambda: Stack(["StraightThrough", "Counts", "Experts"]))
    x = rows(4, 8)
    assert shardplan.check(model, (x,), mesh, random_seed=2) < 1e-9
    sharded = shardplan.parallelize(model, (x,), mesh)
    compiled = torch.compile(sharded, backend="aot_eager")
    for _ in range(2):
        assert_same(sharded, plain, step(compiled, x), step(plain, x))


def test_the_cli_names_each_part_of_a_saved_plan(daemon, tmp_path):
    model = Stack(["Plain", "StraightThrough", "BranchOnBatch"]).double()
    plan = shardplan.plan(model, (torch.ones(4, 8).double(),), 2, server=daemon.address)
    plan.save(tmp_path / "plan.json")
    parts = plan.to_dict()["opaque"]
    assert [part["module"] for part in parts] == ["layers.1", "layers.2"]
    for part in parts:
        explained = daemon.cli("explain", tmp_path / "plan.json", "--node", part["node"]).stdout
        assert f"It runs eagerly: {part['reason']}" in " ".join(explained.split())


@functools.cache
def positions(width):
    return torch.arange(width).double()


class CachesAConstant(Layer):
    def forward(self, x):
        return self.a(x) * positions(8)


@on_pair
def test_a_capture_leaves_no_tensor_without_values_in_a_cache(mesh):
    positions.cache_clear()
    model, plain = twins(CachesAConstant)
    sharded = shardplan.parallelize(model, (rows(4, 8),), mesh)
    assert positions(8).tolist() == list(range(8))
    assert_same_step(sharded, plain, rows(4, 8))


class Reseeds(Layer):
    def forward(self, x):
        torch.manual_seed(5)
        return self.a(x) * torch.rand(8)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@on_pair
def test_forward_may_seed_the_generator(mesh, mode):
    model, plain = twins(lambda: nn.Sequential(LAYERS["StraightThrough"](), Reseeds()))
    x = rows(4, 8)
    sharded = shardplan.parallelize(model, (x,), mesh, baseline="fsdp")
    with mode():
        assert_same_step(sharded, plain, x)


class Fails(Layer):
    def forward(self, x):
        if self.broken:
            raise KeyError("no such head")
        return round_through(self.a(x), 4)


@on_pair
def test_an_error_on_one_rank_while_planning_is_raised_on_all(mesh):
    model = Fails().double()
    model.broken = dist.get_rank() == 1
    with pytest.raises(shardplan.InputError, match=r"also unsharded: KeyError.*test_opaque\.py:"):
        shardplan.parallelize(model, (rows(4, 8),), mesh)
    with pytest.raises(shardplan.InputError, match="unknown option"):
        shardplan.parallelize(
            Plain(), (torch.randn(4, 8),), mesh, **{"recompte": 1} if model.broken else {}
        )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardplan.daemon.call", lambda *_: 1 / 0)
        with pytest.raises(shardplan.ShardplanError, match="ZeroDivisionError"):
            shardplan.parallelize(Plain(), (torch.randn(4, 8),), mesh)


WRITES = {
    "copy_": lambda y, h: y[:, 2:].copy_(h[:1, 2:]),
    "zero_": lambda y, h: y[1:].zero_(),
    "fill_": lambda y, h: (y[:, 0].fill_(2), y[:, 1].fill_(h.sum())),
    "uniform_": lambda y, h: y[0].uniform_(1, 1),
    "normal_": lambda y, h: y[0].normal_(1, 0),
    "bernoulli_": lambda y, h: y[0].bernoulli_(1),
    "exponential_": lambda y, h: y[0].exponential_().mul_(0),
    "random_": lambda y, h: y[0].random_(1),
    "masked_fill_": lambda y, h: y.masked_fill_(h > 0, h.mean()),
    "index_put_": lambda y, h: y.index_put_((torch.tensor([0, 2]),), h[:2]),
    "fill_diagonal_": lambda y, h: y.fill_diagonal_(1),
    "out": lambda y, h: y.mul_(torch.add(h.detach(), 1, out=torch.empty_like(y))),
    "transpose_": lambda y, h: y.transpose_(0, 1).cumsum_(0).t_(),
    "foreach": lambda y, h: torch._foreach_add_([y], [h]),
    "unseen": lambda y, h: y.data.clamp_(0, 1),
    "unfold": lambda y, h: y.unfold(1, 2, 4).add_(1),
}


class Writes(Layer):
    def forward(self, x, name):
        y = self.a(x)
        WRITES[name](y, self.b(x))
        return y * x


@on_pair
def test_every_kind_of_write_has_the_unsharded_gradient(mesh):
    for name in WRITES:
        model, plain = twins(Writes)
        sharded = shardplan.parallelize(model, (rows(4, 8), name), mesh, random_seed=1)
        assert_same_step(sharded, plain, rows(4, 8), name)


class _Centre(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, share):
        ctx.share = float(share)
        return x - share * x.mean(0)

    @staticmethod
    def backward(ctx, grad):
        return grad - ctx.share * grad.mean(0), None


class _MeanOfClass(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, labels):
        ctx.same = (labels[:, None] == labels).to(x.dtype)
        return ctx.same @ x

    @staticmethod
    def backward(ctx, grad):
        return ctx.same @ grad, None


class MixesRowsForOtherValues(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("share", torch.zeros(()))

    def forward(self, x, labels):
        return _Centre.apply(self.a(x), self.share) * _MeanOfClass.apply(self.b(x), labels)


@on_pair
def test_trials_see_past_a_factor_of_0_and_labels_that_differ(mesh):
    (model, plain), x = twins(MixesRowsForOtherValues), rows(8, 8)
    sharded = shardplan.parallelize(model, (x, torch.arange(8)), mesh, baseline="ddp")
    sharded.share.fill_(0.5), plain.share.fill_(0.5)
    assert_same_step(sharded, plain, x, torch.arange(8) % 4)


class _ScalesAtRandom(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.scale = random.random()
        return x * ctx.scale

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.scale


class DrawsInAFunction(Layer):
    def forward(self, x):
        return _ScalesAtRandom.apply(self.a(x))


class Teaches(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = (
            nn.Sequential(*(nn.Linear(8, 8) for _ in range(4))) for _ in range(2)
        )
        self.teacher.requires_grad_(False)

    def pairs(self):
        return list(self.teacher.parameters()), list(self.student.parameters())

    def forward(self, x):
        with torch.no_grad():
            self.follow()
        return self.student(x) - self.teacher(x)

    def follow(self):
        torch._foreach_lerp_(*self.pairs(), 0.5)


class TeachesByAssignment(Teaches):
    def follow(self):
        for teacher, student in zip(*self.pairs(), strict=True):
            teacher.data = teacher.data.lerp(student.data, 0.5)


class Iterates(Layer):
    def __init__(self):
        super().__init__()
        self.steps = itertools.count(1)

    def forward(self, x):
        return self.a(x) * next(self.steps)


class Transforms(Layer):
    def forward(self, x):
        return torch.func.grad(lambda v: self.b(self.a(v).tanh()).sum())(x)


class ComparesArguments(Layer):
    def forward(self, x, other):
        return self.a(x) if x is other else self.a(x) + self.b(other)


@pytest.mark.parametrize(
    "make", [DrawsInAFunction, Teaches, TeachesByAssignment, Iterates, Transforms]
)
@on_pair
def test_what_the_model_itself_does_is_done_once_and_kept(mesh, make):
    model, plain = twins(make)
    sharded = shardplan.parallelize(model, (rows(4, 8),), mesh, baseline="fsdp")
    train_alike(sharded, plain, rows(3, 4, 8))


@on_pair
def test_forward_may_ask_whether_two_arguments_are_one(mesh):
    (model, plain), x = twins(ComparesArguments), rows(4, 8)
    sharded = shardplan.parallelize(model, (x, x), mesh)
    for other in (x, x.clone(), x):
        assert_same_step(sharded, plain, x, other)


@pytest.mark.parametrize(
    "option", [{"attention": "ring"}, {"experts": "routed"}, {"hold_parameters": "always"}]
)
def test_an_option_that_needs_a_trace_says_why_there_is_none(daemon, option):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    with pytest.raises(shardplan.ShardplanError, match="runs eagerly as a whole, since"):
        shardplan.plan(model, (torch.ones(4, 8),), 2, opaque=[""], server=daemon.address, **option)


@pytest.mark.parametrize("option", [{"recompute": "always"}, {"offload": "activations"}])
def test_a_saving_that_an_eager_block_cannot_have_gets_a_warning(daemon, option):
    model = nn.Sequential(*[nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3)])
    with pytest.warns(UserWarning, match="has no effect, since .* runs eagerly"):
        shardplan.plan(model, (torch.ones(4, 8),), 2, opaque=[""], server=daemon.address, **option)

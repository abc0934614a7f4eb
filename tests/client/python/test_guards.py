"""A sharded model follows what changes after `parallelize`, and keeps what the model had."""

import copy
import dataclasses
import functools
import gc
import os
import sys
import types
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from constructs import Layer, Plain, Stack
from oracle import assert_same, assert_same_step, opaque_modules, rows, step, twins, whole
from ranks import on_pair
from torch import nn
from torch.nn import functional

import shardplan

GAIN = 1.0


@dataclasses.dataclass
class Settings:
    scale: float = 1.0
    step: int = 0


class Tunable(Layer):
    power = 1

    def __init__(self, settings, table):
        super().__init__()
        self.settings, self.table, self.shifts = settings, table, [0.0]
        self.offset, self.more = torch.zeros(8, dtype=torch.float64), nn.Sequential()
        self.act, self.drop, self.options = (
            torch.tanh,
            nn.Dropout(1.0),
            types.SimpleNamespace(on=True),
        )

    def forward(self, x):
        h = self.act(self.a(x)) ** self.power * self.settings.scale * self.table["gain"] * GAIN
        h = (
            h
            + sum(self.shifts)
            + self.offset
            + self.drop(h)
            + float(os.environ.get("TEST_SHIFT", 0))
        )
        return self.more(self.b(h) if self.options.on else h)


def new_layer():
    torch.manual_seed(3)
    return nn.Linear(8, 8).double()


CHANGES = {
    "attribute": lambda m: setattr(m, "power", 2),
    "function": lambda m: setattr(m, "act", torch.sin),
    "dropout": lambda m: setattr(m.drop, "p", 0.0),
    "list": lambda m: m.shifts.append(0.5),
    "namespace": lambda m: setattr(m.options, "on", False),
    "object": lambda m: setattr(m.settings, "scale", 3.0),
    "dict": lambda m: m.table.update(gain=2.0),
    "tensor": lambda m: setattr(m, "offset", m.offset + 1),
    "tensor in place": lambda m: m.offset.add_(1),
    "forward hook": lambda m: m.a.register_forward_hook(lambda _, __, y: y * 2),
    "pre-hook": lambda m: m.b.register_forward_pre_hook(lambda _, args: (args[0].cos(),)),
    "backward hook": lambda m: m.b.register_full_backward_hook(lambda _, g, __: (-g[0],)),
    "submodule": lambda m: setattr(m, "b", new_layer()),
    "appended": lambda m: m.more.append(nn.Softmax(1)),
    "method": lambda m: setattr(m.a, "forward", functools.partial(torch.mul, other=2)),
    "parameter": lambda m: setattr(m.a, "bias", None),
    "frozen": lambda m: m.a.requires_grad_(False),
    "one flag": lambda m: m.drop.eval(),
}


def tunables(mesh):
    settings, table = Settings(), {"gain": 1.0}
    model, plain = twins(lambda: Tunable(settings, table))
    sharded = shardplan.parallelize(model, (rows(4, 8),), mesh, baseline="fsdp")
    assert_same_step(sharded, plain, rows(4, 8))
    return sharded, plain


@pytest.mark.parametrize("change", CHANGES)
@on_pair
def test_a_change_after_parallelize_takes_effect(mesh, change):
    sharded, plain = tunables(mesh)
    for model in (sharded, plain):
        CHANGES[change](model)
    assert_same_step(sharded, plain, rows(4, 8))


@on_pair
def test_so_does_one_outside_the_model(mesh):
    sharded, plain = tunables(mesh)
    for patch in (
        mock.patch.object(Tunable, "power", 3),
        mock.patch.dict(globals(), GAIN=0.5),
        mock.patch.dict(os.environ, TEST_SHIFT="2"),
        nn.modules.module.register_module_forward_hook(
            lambda m, _, y: y * 2 if type(m) is nn.Linear else y
        ),
    ):
        with patch:
            assert_same_step(sharded, plain, rows(4, 8))
    assert_same_step(sharded, plain, rows(4, 8))


class Slotted:
    __slots__ = ("__dict__", "unread")


class ReadsIndirectly(Layer):
    def __init__(self):
        super().__init__()
        self.options, self.slotted = types.SimpleNamespace(gain_8=1.0), Slotted()
        self.slotted.gain = self.a.weight.gain = 1.0

    def forward(self, x):
        from a_models_settings import GAIN

        gains = [
            getattr(self.options, "later", 1),
            getattr(self.options, f"gain_{x.shape[1]}"),
            self.slotted.gain * self.a.weight.gain * getattr(self.a.bias, "gain", 1) * GAIN,
        ]
        return self.a(x) * sum(gains)


@pytest.mark.parametrize("owner", ["later", "gain_8", "slotted", "weight", "bias", "module"])
@on_pair
def test_so_does_one_that_forward_reads_indirectly(mesh, owner):
    settings = types.ModuleType("a_models_settings")
    settings.GAIN, settings.__file__ = 1.0, __file__
    with mock.patch.dict(sys.modules, a_models_settings=settings):
        model, plain = twins(ReadsIndirectly)
        sharded = shardplan.parallelize(model, (rows(4, 8),), mesh)
        for net in (sharded, plain):
            owners = {"slotted": net.slotted, "weight": net.a.weight, "bias": net.a.bias}
            if owner in owners:
                owners[owner].gain = 3.0
            else:
                setattr(*((settings, "GAIN") if owner == "module" else (net.options, owner)), 3.0)
        assert_same_step(sharded, plain, rows(4, 8))


@on_pair
def test_what_forward_does_not_read_causes_no_capture(mesh):
    sharded, plain = tunables(mesh)
    with mock.patch("shardplan.planning.capture", side_effect=AssertionError):
        for number in range(3):
            sharded.global_step = sharded.settings.step = number
            sharded.offset = plain.offset = rows(8)
            sharded.settings.scale = float("1")
            assert_same_step(sharded, plain, rows(4, 8))


@on_pair
def test_a_value_that_keeps_changing_makes_its_reader_opaque(mesh):
    settings = Settings()
    model, plain = twins(lambda: nn.Sequential(Tunable(settings, {"gain": 1}), Plain()))
    sharded = shardplan.parallelize(model, (rows(4, 8),), mesh)
    for number in range(8):
        settings.scale = 1 + number / 10
        assert_same_step(sharded, plain, rows(4, 8))
    assert opaque_modules(sharded) == ["0"]


@on_pair
def test_a_change_on_one_rank_alone_is_an_error_there(mesh):
    x = rows(4, 8)
    model = Tunable(Settings(), {"gain": 1.0}).double().eval()
    # Under this plan a forward has no collective, in which the other rank would wait.
    sharded = shardplan.parallelize(model, (x,), mesh, baseline="ddp")
    if dist.get_rank() == 0:
        sharded.power = 2
        with pytest.raises(shardplan.InputError, match=r"power has changed, but rank 1 went on"):
            sharded(x)
    else:
        sharded(x)
    dist.barrier()


class ReadsLengths(Layer):
    def forward(self, x, lengths):
        if (lengths == 8).all():
            return self.a(x)
        return self.b(x)[:, : lengths.max().item()]


@on_pair
def test_values_that_forward_reads_from_its_arguments_are_guarded(mesh):
    model, plain = twins(ReadsLengths)
    sharded = shardplan.parallelize(model, (rows(4, 8), torch.full((4,), 8)), mesh)
    for longest in (8, 3, 8, 5):
        assert_same_step(sharded, plain, rows(4, 8), torch.full((4,), longest))
        assert opaque_modules(sharded) == []
    for longest in (1, 2, 4, 6, 7):
        assert_same_step(sharded, plain, rows(4, 8), torch.full((4,), longest))
    assert opaque_modules(sharded) == [""]


class Island(Layer):
    def forward(self, x):
        h = torch.einsum("bi,ij->bj", self.a(x), self.b.weight)
        with torch.autocast("cpu", enabled=False):
            return h, self.b(h.float()), torch.is_grad_enabled() * x


@on_pair
def test_autocast_and_grad_mode_are_followed(mesh):
    model, plain = (net.float() for net in twins(Island))
    x = torch.randn(4, 8)
    sharded = shardplan.parallelize(model, (x,), mesh, baseline="fsdp")
    for context in (
        torch.autocast("cpu"),
        torch.no_grad(),
        torch.inference_mode(),
        torch.enable_grad(),
    ):
        with context:
            assert_same_step(
                sharded, plain, x, tolerance=2e-2 if torch.is_autocast_enabled("cpu") else 1e-5
            )


@on_pair
def test_no_grad_and_a_copy_need_no_daemon(mesh):
    model, plain = twins(lambda: Stack(["Plain", "RunningMean"]))
    x = rows(4, 8)
    sharded = shardplan.parallelize(model, (x,), mesh, baseline="fsdp")
    with mock.patch("shardplan.daemon.call", side_effect=AssertionError):
        twin, reference = copy.deepcopy(sharded), copy.deepcopy(plain)
        with torch.no_grad():
            assert_same_step(sharded, plain, x)
            sharded.first.weight.zero_()
        assert_same_step(twin, reference, x)


@on_pair
def test_a_change_under_torch_compile_is_an_error_that_names_it(mesh):
    sharded, plain = tunables(mesh)
    torch.compiler.reset()
    compiled, x = torch.compile(sharded, backend="aot_eager", fullgraph=True), rows(4, 8)
    torch.testing.assert_close(whole(compiled(x)), plain(x))
    sharded.power = 2
    with pytest.raises(shardplan.ShardplanError, match="power has changed"):
        compiled(x)


@on_pair
def test_a_buffer_may_be_replaced_under_torch_compile(mesh):
    model, plain = (net.eval() for net in twins(lambda: nn.BatchNorm1d(8)))
    sharded, x = shardplan.parallelize(model, (rows(4, 8),), mesh), rows(4, 8)
    compiled = torch.compile(sharded, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        torch.testing.assert_close(whole(compiled(x)), plain(x))
        for net in (sharded, plain):
            net.running_mean = net.running_mean + 1


class Helper:
    def __init__(self, layer):
        self.layer = layer


class Indirect(Layer):
    def __init__(self):
        super().__init__()
        self.helper, self.weights = Helper(self.a), (self.b.weight,)
        self.finish = functools.partial(lambda owner, h: owner.b(h), self)
        self.history = []

    def forward(self, x):
        return self.finish(functional.linear(self.helper.layer(x), self.weights[0]))


@pytest.mark.parametrize("opaque", [[], [""]])
@on_pair
def test_every_way_to_a_parameter_leads_to_the_sharded_one(mesh, opaque):
    model, plain = twins(Indirect)
    sharded = shardplan.parallelize(model, (rows(4, 8),), mesh, baseline="fsdp", opaque=opaque)
    for _ in range(2):
        assert_same_step(sharded, plain, rows(4, 8))
        for net in (sharded, plain):
            torch.optim.SGD(net.parameters(), 0.1).step()
            net.eval()
    sharded.history.append(1)
    assert model.history == []
    assert all(parameter.grad is None for parameter in model.parameters())


@on_pair
def test_a_way_to_the_original_is_refused(mesh):
    model = Indirect().double()
    kept_elsewhere = model.helper
    with pytest.raises(shardplan.InputError, match=r"original model.*through self"):
        shardplan.parallelize(model, (rows(4, 8),), mesh)
    del kept_elsewhere
    model.b.weight = nn.Parameter(model.a.weight.t())
    with pytest.raises(shardplan.InputError, match=r"'a\.weight' and 'b\.weight' .* same memory"):
        shardplan.parallelize(model, (rows(4, 8),), mesh)


class Versioned(Plain):
    version = 1

    def get_extra_state(self):
        return self.version

    def set_extra_state(self, state):
        self.version = state


@on_pair
def test_marks_and_hooks_on_parameters_and_state_dicts_survive(mesh):
    model, plain = twins(Versioned)
    loaded, mask = [], torch.eye(8)
    for net in (model, plain):
        net.a.bias.no_decay = True
        net.a.weight.register_hook(lambda grad: grad * mask)
        net.register_state_dict_post_hook(lambda _, state, *__: state.update(note="hello"))
    model.register_load_state_dict_pre_hook(lambda _, state, *__: loaded.append(state.pop("note")))
    model.register_load_state_dict_post_hook(lambda *_: loaded.append("done"))
    sharded = shardplan.parallelize(model, (rows(4, 8),), mesh, baseline="fsdp")
    assert sharded.a.bias.no_decay
    assert_same_step(sharded, plain, rows(4, 8))
    assert list(sharded.state_dict()) == list(plain.state_dict())
    sharded.load_state_dict(sharded.state_dict() | {"_extra_state": 2})
    assert (sharded.version, loaded) == (2, ["hello", "done"])


class HooksItself(Plain):
    gain = 2.0

    def scale(self, *args):
        return args[-1] * self.gain

    @staticmethod
    def negate(parameter):
        parameter.grad.neg_()

    def hook(self):
        return [
            self.a.register_forward_hook(self.scale),
            self.a.weight.register_hook(self.scale),
            self.b.weight.register_post_accumulate_grad_hook(self.negate),
        ]


@on_pair
def test_hooks_follow_the_copy_and_their_handles_and_let_the_original_go(mesh):
    model, plain = twins(HooksItself)
    handles, original = [model.hook(), plain.hook()], weakref.ref(model)
    sharded = shardplan.parallelize(model, (rows(4, 8),), mesh, baseline="fsdp")
    del model
    gc.collect()
    assert original() is None
    sharded.gain = plain.gain = 3.0
    for pair in zip(*handles, strict=True):
        assert_same_step(sharded, plain, rows(4, 8))
        pair[0].remove(), pair[1].remove()
    assert_same_step(sharded, plain, rows(4, 8))


@pytest.mark.parametrize(
    "options",
    [{"baseline": "ddp"}, {"baseline": "fsdp", "gather_again": "always"}, {"opaque": [""]}],
)
@on_pair
def test_a_write_between_forward_and_backward_is_an_error(mesh, options):
    model, x = nn.Sequential(Plain(), nn.Sigmoid()).double(), rows(4, 8)
    sharded = shardplan.parallelize(model, (x,), mesh, **options)
    result = sharded(x)
    with torch.no_grad():
        getattr(sharded, "0").b.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        result.sum().backward()


@on_pair
def test_a_parameter_that_stays_gathered_gives_backward_the_values_of_forward(mesh):
    model, plain = twins(lambda: nn.Sequential(Plain(), nn.Sigmoid()))
    x = rows(4, 8)
    sharded = shardplan.parallelize(model, (x,), mesh, baseline="fsdp", gather_again="never")
    result = sharded(x)
    with torch.no_grad():
        getattr(sharded, "0").b.weight.mul_(2)
    result.sum().backward()
    plain(x).sum().backward()
    for ours, theirs in zip(sharded.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad)


@on_pair
def test_gradients_held_by_no_sync_are_in_grad(mesh):
    model, plain = twins(lambda: Stack(["Plain"]))
    first, second, bad = rows(3, 4, 8)
    sharded = shardplan.parallelize(model, (first,), mesh, baseline="ddp")
    optimizer = torch.optim.SGD(sharded.parameters(), 0.1)
    for set_to_none in (True, False):
        with sharded.no_sync():
            step(sharded, bad)
            optimizer.zero_grad(set_to_none)
            step(sharded, first), step(plain, first)
            assert_same(sharded, plain)
        step(sharded, second), step(plain, second)
        assert_same(sharded, plain)
        assert all(p.grad.placements == p.placements for p in sharded.parameters())
        plain.zero_grad()


@on_pair
def test_different_plain_batches_are_an_error_that_names_local_batches(mesh):
    x = rows(4, 8)
    sharded = shardplan.parallelize(Plain().double(), (x,), mesh)
    sharded(x)
    with pytest.raises(shardplan.InputError, match=r"'x' differs .* batch=\"local\""):
        sharded(x + dist.get_rank())


class IgnoresOne(Plain):
    def forward(self, x, numbers):
        return super().forward(x)


@on_pair
def test_an_argument_that_is_not_read_may_differ(mesh):
    (model, plain), x = twins(IgnoresOne), rows(4, 8)
    sharded = shardplan.parallelize(model, (x, torch.zeros(4)), mesh)
    assert_same_step(sharded, plain, x, torch.full((4,), 1.0 * dist.get_rank()))

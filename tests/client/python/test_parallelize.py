"""What a launcher does with the module that `parallelize` returns."""

import copy
import os
from unittest import mock

import measures
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import device_mesh
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn import functional

import shardplan

MIXED = {"up.weight": "S1S0", "up.bias": "S1", "down.weight": "RS10", "x": "S0R"}
DDP = {"*.weight": "RR", "x": "S01R"}


class Regressor(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.up, self.down = nn.Linear(6, 12), nn.Linear(12, 3)
        self.norm, self.dropout = nn.BatchNorm1d(12, affine=False), nn.Dropout(dropout)

    def forward(self, x, target):
        hidden = self.dropout(self.norm(self.up(x).tanh()))
        return functional.mse_loss(self.down(hidden), target)


def regressor(rows=10, dtype=torch.float64, **options):
    torch.manual_seed(0)
    return Regressor(**options).to(dtype), batch(rows, dtype)


def batch(rows, dtype=torch.float64):
    return torch.randn(rows, 6, dtype=dtype), torch.randn(rows, 3, dtype=dtype)


def assert_close(sharded, whole, tolerance=1e-10):
    torch.testing.assert_close(sharded.full_tensor(), whole, rtol=tolerance, atol=tolerance)


def assert_same_state(sharded, model):
    assert list(sharded.state_dict()) == list(model.state_dict())
    for name, value in sharded.state_dict().items():
        assert_close(value, model.state_dict()[name])


def assert_same_gradients(sharded, model, tolerance=1e-10):
    for ours, theirs in zip(sharded.parameters(), model.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, tolerance)


def on_ranks(body):
    """Makes a function into a test that runs on every rank, with the 2x2 mesh and a folder."""

    def test(ranks, tmp_path):
        ranks.run(run_body, body.__name__, tmp_path)

    BODIES[body.__name__] = body
    return test


BODIES = {}


def run_body(name, folder):
    BODIES[name](device_mesh((2, 2)), folder)


@on_ranks
def test_stock_optimizers_and_clipping_give_the_unsharded_weights(mesh, _):
    for make in (torch.optim.AdamW, lambda p: torch.optim.SGD(p, 0.1, 0.9, foreach=True)):
        model, args = regressor()
        sharded = shardplan.parallelize(model, args, mesh, pins=MIXED)
        norms = []
        for module in (model, sharded):
            optimizer = make(module.parameters())
            for _ in range(3):
                optimizer.zero_grad()
                module(*args).backward()
                norms.append(nn.utils.clip_grad_norm_(module.parameters(), 0.1))
                optimizer.step()
        assert_close(norms[-1], norms[2])
        assert_same_state(sharded, model)


@on_ranks
def test_a_checkpoint_loads_under_another_plan_and_mesh(mesh, folder):
    def start(mesh, pins):
        model, args = regressor()
        sharded = shardplan.parallelize(model, args, mesh, pins=pins)
        return sharded, torch.optim.AdamW(sharded.parameters()), args

    def step(module, optimizer, args):
        module(*args).backward()
        optimizer.step()
        optimizer.zero_grad()

    def state(module, optimizer, _):
        return dict(zip(("model", "optimizer"), get_state_dict(module, optimizer), strict=True))

    first, second = start(mesh, MIXED), start(device_mesh((4,)), {"*.weight": "S0R"})
    step(*first)
    dcp.save(state(*first), checkpoint_id=folder)
    loaded = state(*second)
    dcp.load(loaded, checkpoint_id=folder)
    set_state_dict(
        *second[:2], model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
    step(*first)
    step(*second)
    for name, value in first[0].state_dict().items():
        assert_close(second[0].state_dict()[name], value.full_tensor())


@on_ranks
def test_eval_uses_running_statistics_and_no_dropout(mesh, _):
    model, args = regressor(dropout=0.5)
    sharded = shardplan.parallelize(model, args, mesh, pins=MIXED)
    sharded(*args), model(*args)
    with torch.no_grad():
        assert_close(sharded.eval()(*args), model.eval()(*args))
    assert_same_state(sharded, model)
    sharded.train()
    assert sharded(*args).full_tensor() != sharded(*args).full_tensor()


@on_ranks
def test_replicas_share_a_dropout_mask_and_shards_do_not(mesh, _):
    torch.manual_seed(dist.get_rank())
    x = torch.ones(4, 64)
    sharded = shardplan.parallelize(nn.Dropout(), (x,), mesh, pins={"dropout": "S0R"})
    masks = [None] * 4
    dist.all_gather_object(masks, sharded(x).to_local().tolist())
    assert masks[0] == masks[1] != masks[2] == masks[3]


@on_ranks
def test_a_saved_plan_applies_without_a_daemon(mesh, folder):
    model, args = regressor()
    if dist.get_rank() == 0:
        shardplan.plan(model, args, (2, 2), pins=MIXED).save(folder / "train.json")
    dist.barrier()
    with mock.patch.dict(os.environ, SHARDPLAN_SERVER=f"unix:{folder}/none"):
        assert shardplan.check(model, args, mesh, plan=folder / "train.json") < 1e-9
        with pytest.raises(shardplan.DaemonUnavailableError, match="shardpland --listen"):
            shardplan.parallelize(model, args, mesh)
        with pytest.raises(shardplan.InputError, match="another graph"):
            shardplan.parallelize(model.eval(), args, mesh, plan=folder / "train.json")
        with pytest.raises(shardplan.InputError, match=r"for mesh \(2, 2\)"):
            shardplan.parallelize(model, args, device_mesh((4,)), plan=folder / "train.json")


@on_ranks
def test_a_dtensor_argument_is_taken_as_it_is_sharded(mesh, _):
    model, (x, target) = regressor()
    rows = distribute_tensor(x, mesh, [Shard(0), Shard(0)]).requires_grad_()
    sharded = shardplan.parallelize(model, (rows, target), mesh)
    assert sharded.plan.to_dict()["tensors"]["x"]["layout"] == "S01R"
    expected = model(x.requires_grad_(), target)
    expected.backward()
    columns = distribute_tensor(x.detach(), mesh, [Replicate(), Shard(1)]).requires_grad_()
    for given in (rows, columns):
        loss = sharded(given, target)
        loss.backward()
        assert_close(loss, expected)
        assert_close(given.grad, x.grad)


@on_ranks
def test_inputs_outside_the_plan_are_refused(mesh, _):
    model, (x, target) = regressor()
    sharded = shardplan.parallelize(model, (x, target), mesh)
    for args, message in [
        ((x[:8], target[:8]), r"'x' has shape \[8, 6\], but the plan is for \[10, 6\]"),
        ((x.float(), target), "'x' is torch.float32"),
        ((x, None), "the plan is for a tensor"),
        ((x,), r"called with \(x\)"),
    ]:
        with pytest.raises(shardplan.InputError, match=message):
            sharded(*args)
    assert_close(sharded(target=target, x=x), model(x, target))


@on_ranks
def test_one_plan_serves_every_size_within_its_guards(mesh, _):
    model, args = regressor(rows=8)
    rows = {0: torch.export.Dim("rows", min=2, max=32)}
    sharded = shardplan.parallelize(model, args, mesh, pins=MIXED, dynamic_shapes=(rows, rows))
    for args in map(batch, (8, 20, 4)):
        sharded(*args).backward(), model(*args).backward()
        assert_same_gradients(sharded, model)
    with pytest.raises(shardplan.InputError, match=r"guard.*dimension 0 of 'x'"):
        sharded(*batch(40))


@on_ranks
def test_ranks_that_disagree_are_all_told(mesh, _):
    model, args = regressor(rows=12 if dist.get_rank() == 2 else 10)
    with pytest.raises(shardplan.InputError, match="rank 2 differs from rank 0"):
        shardplan.parallelize(model, args, mesh)
    with pytest.raises(shardplan.ShardplanError, match="no plan fits"):
        shardplan.parallelize(*regressor(), mesh, memory=1024)


@on_ranks
def test_weights_come_from_the_first_rank(mesh, _):
    first, args = regressor()
    torch.manual_seed(dist.get_rank())
    assert_same_state(shardplan.parallelize(Regressor().double(), args, mesh, pins=MIXED), first)


@on_ranks
def test_a_meta_model_gets_the_same_initial_values_under_any_plan(mesh, _):
    model, args = regressor()
    blank = copy.deepcopy(model).to("meta")
    sharded, other = (shardplan.parallelize(blank, args, mesh, pins=p) for p in (MIXED, DDP))
    model.load_state_dict({name: t.full_tensor() for name, t in other.state_dict().items()})
    assert_same_state(sharded, model)
    assert model.norm.running_var.tolist() == [1] * 12
    assert 0.3 < model.up.weight.abs().max() <= 6**-0.5
    assert_close(sharded(*args), model(*args))


@on_ranks
def test_no_sync_reduces_gradients_once_a_step(mesh, _):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 3)).double()
    first, second = batch(8)[0], batch(8)[0]
    sharded = shardplan.parallelize(model, (first,), mesh, baseline="ddp", microbatches=2)
    with sharded.no_sync(), measures.SentBytes() as sent:
        sharded(first).to_local().square().sum().backward()
    assert sent.collectives == 0
    sharded(second).to_local().square().sum().backward()
    model(torch.cat([first, second])).square().sum().backward()
    assert_same_gradients(sharded, model)


@on_ranks
def test_mixed_precision_stores_float32_and_sends_bfloat16(mesh, _):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)), torch.randn(8, 8)
    sent = {}
    for dtype in (torch.float32, torch.bfloat16):
        options = {"baseline": "fsdp", "compute_dtype": dtype, "reduce_dtype": dtype}
        sharded = shardplan.parallelize(model, (x,), mesh, **options)
        with measures.SentBytes() as sent[dtype]:
            result = sharded(x)
            result.to_local().sum().backward()
        assert result.dtype == dtype
        assert {(p.dtype, p.grad.dtype) for p in sharded.parameters()} == {(torch.float32,) * 2}
        shardplan.check(model, (x,), mesh, **options)
    assert sent[torch.float32].bytes == 2 * sent[torch.bfloat16].bytes > 0


@on_ranks
def test_frozen_and_tied_parameters(mesh, _):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 8), nn.Linear(8, 10)).double()
    model[2].weight = model[0].weight
    model[1].weight.requires_grad_(False)
    ids = torch.randint(10, (6, 3))
    pins = {"2.weight": "S0S1", "1.weight": "S01R"}
    sharded = shardplan.parallelize(model, (ids,), mesh, pins=pins)
    state = dict(sharded.named_parameters(remove_duplicate=False))
    assert state["0.weight"] is state["2.weight"]
    assert state["0.weight"].placements == (Shard(0), Shard(1))
    assert shardplan.check(model, (ids,), mesh, pins=pins) < 1e-9
    for module in (model, sharded):
        module.requires_grad_(True)
        module(ids).square().sum().backward()
    assert_same_gradients(sharded, model)


@on_ranks
def test_torch_compile_gives_the_same_step(mesh, _):
    model, args = regressor()
    sharded = shardplan.parallelize(model, args, mesh, pins=MIXED)
    compiled = torch.compile(sharded, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        loss, expected = compiled(*args), model(*args)
        assert isinstance(loss, DTensor)
        assert_close(loss, expected)
        loss.backward(), expected.backward()
    assert_same_gradients(sharded, model)
    assert_same_state(sharded, model)
    with torch.no_grad():
        assert_close(compiled.eval()(*args), model.eval()(*args))


@on_ranks
def test_torch_compile_keeps_dropout_masks_second_gathers_and_recomputation(mesh, _):
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear(6, 6), nn.Dropout()) for _ in range(3)]
    model, x, outcomes = nn.Sequential(*layers, nn.Linear(6, 3)).double(), batch(8)[0], []
    options = {"baseline": "fsdp", "gather_again": "always", "recompute": "always"}
    sharded = shardplan.parallelize(model, (x,), mesh, **options)
    assert sharded.plan.message.recomputed_blocks
    for module in (sharded, torch.compile(sharded, backend="aot_eager", fullgraph=True)):
        torch.manual_seed(1)
        before = sharded._transport.bytes_sent
        result = module(x).to_local()
        result.square().sum().backward()
        sent = sharded._transport.bytes_sent - before
        outcomes.append([sent, result, *(p.grad.to_local() for p in sharded.parameters())])
        sharded.zero_grad()
    torch.testing.assert_close(*outcomes)


@torch.library.custom_op("shardplan_tests::running_sum", mutates_args=())
def running_sum(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(1)


running_sum.register_fake(torch.empty_like)


class RunningSum(nn.Module):
    def forward(self, x):
        return running_sum(x)


@on_ranks
def test_check_finds_a_wrong_rule(mesh, _):
    x, op = batch(8)[0], "shardplan_tests.running_sum.default"
    pins = {"x": "S0R", "running_sum": "S0R"}
    assert shardplan.check(RunningSum(), (x,), mesh, pins=pins, rules={op: "a b -> a b"}) == 0
    pins = {"x": "RS0", "running_sum": "RS0"}
    with pytest.raises(shardplan.MismatchError, match=r"in step 1 .* result"):
        shardplan.check(RunningSum(), (x,), mesh, pins=pins, rules={op: "a b -> a b"})


@on_ranks
def test_check_turns_dropout_off(mesh, _):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0.3, batch_first=True).double()
    x = torch.randn(4, 6, 8, dtype=torch.float64)
    assert shardplan.check(layer, (x,), mesh, baseline="fsdp") < 1e-9

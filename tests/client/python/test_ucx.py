"""The embedded worker on four real processes: redistribute, the transport and state dicts."""

import gc
import itertools
import os
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import Ranks, device_mesh
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import shardplan
from shardplan.layout import Layout
from shardplan.transport import open_transport
from shardplan.transport.move import Move, moves_of
from shardplan.transport.ucx.worker import worker_of
from shardplan.v1 import route_pb2
from support.programs import Daemon, wait_until


@pytest.fixture(scope="module")
def daemon():
    with Daemon() as running:
        yield running


@pytest.fixture(scope="module")
def ranks(daemon):
    with Ranks(4, {"SHARDPLAN_SERVER": daemon.address}) as running:
        yield running


def sharded(whole, mesh, placements):
    return distribute_tensor(whole, mesh, placements, src_data_rank=None)


def counting(*shape, dtype=torch.float32):
    return torch.arange(torch.Size(shape).numel()).reshape(shape).to(dtype)


def redistribute_at_random(seed):
    dice = random.Random(seed)
    for _ in range(40):
        mesh = device_mesh(dice.choice([(4,), (2, 2), (1, 4)]))
        shape = [dice.choice([1, 2, 5, 8, 13]) for _ in range(dice.randint(0, 3))]
        dtype = dice.choice([torch.float64, torch.bfloat16, torch.int32, torch.complex64])
        whole = torch.randint(20, shape, generator=torch.manual_seed(seed)).to(dtype)
        choices = [Replicate(), *map(Shard, range(len(shape)))]
        before = [dice.choice([*choices, Partial()]) for _ in mesh.shape]
        after = [dice.choice(choices) for _ in mesh.shape]
        local = sharded(whole, mesh, [Replicate() if p.is_partial() else p for p in before])
        source = DTensor.from_local(
            local.to_local(), mesh, before, shape=whole.shape, stride=whole.stride()
        )
        terms = torch.Size(n for n, p in zip(mesh.shape, before, strict=True) if p.is_partial())
        result = shardplan.redistribute(source, after)
        expected = sharded(whole * terms.numel(), mesh, after)
        assert (result.placements, result.shape) == (tuple(after), whole.shape)
        assert torch.equal(result.to_local(), expected.to_local()), (shape, mesh, before, after)


def test_random_redistributions_equal_pytorchs_shards(ranks):
    ranks.run(redistribute_at_random, 1)


def reduce_every_way():
    mesh = device_mesh((4,))
    terms = torch.randn(4, 37, 5, generator=torch.manual_seed(0)) * 50
    references = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin}
    floats = torch.float16, torch.bfloat16, torch.float32, torch.float64
    for (name, reference), dtype in itertools.product(references.items(), [*floats, torch.int64]):
        if name == "avg" and dtype not in floats:
            continue
        partial = DTensor.from_local(terms.to(dtype)[dist.get_rank()], mesh, [Partial(name)])
        result = shardplan.redistribute(partial, [Replicate()]).to_local()
        torch.testing.assert_close(result, reference(terms.to(dtype), 0))
    for before in (Replicate(), Shard(0)):
        partial = shardplan.redistribute(sharded(terms[0], mesh, [before]), [Partial()])
        assert torch.equal(partial.full_tensor(), terms[0])


def test_reductions_equal_pytorchs(ranks):
    ranks.run(reduce_every_way)


def differentiate():
    mesh = device_mesh((2, 2))
    weights = counting(6, 6)
    for before, after in [
        ([Shard(0), Shard(1)], [Shard(1), Shard(0)]),
        ([Partial(), Shard(0)], [Replicate(), Replicate()]),
        ([Replicate(), Partial()], [Shard(0), Shard(0)]),
    ]:
        gradients = []
        for move in (shardplan.redistribute, lambda tensor, to: tensor.redistribute(mesh, to)):
            source = DTensor.from_local(torch.ones(6, 6), mesh, before).requires_grad_()
            moved = move(source, after)[:6, :6]
            (moved * moved * sharded(weights, mesh, moved.placements)).sum().backward()
            gradients.append(source.grad)
        assert gradients[0].placements == gradients[1].placements
        assert torch.equal(gradients[0].full_tensor(), gradients[1].full_tensor())


def test_gradients_equal_pytorchs(ranks):
    ranks.run(differentiate)


def redistribute_unusual_tensors():
    mesh, whole = device_mesh((4,)), counting(8, 12)
    rows = sharded(whole, mesh, [Shard(0)])
    assert torch.equal(shardplan.redistribute(rows.t(), [Replicate()]).to_local(), whole.t())
    assert shardplan.redistribute(rows, [Shard(-1)]).placements == (Shard(1),)
    pending = rows.redistribute(mesh, [Replicate()], async_op=True)
    assert torch.equal(shardplan.redistribute(pending, [Shard(0)]).to_local(), rows.to_local())

    compiled = torch.compile(
        lambda x: shardplan.redistribute(x * 2, [Replicate()]), backend="eager"
    )
    assert torch.equal(compiled(rows).to_local(), 2 * whole)

    shuffled = DeviceMesh("cpu", [2, 0, 3, 1])
    part = whole.chunk(4)[[2, 0, 3, 1].index(dist.get_rank())]
    gathered = shardplan.redistribute(DTensor.from_local(part, shuffled, [Shard(0)]), [Replicate()])
    assert torch.equal(gathered.to_local(), whole)
    pair = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))["dp"]
    gathered = shardplan.redistribute(sharded(whole, pair, [Shard(1)]), [Replicate()])
    assert torch.equal(gathered.to_local(), whole)

    liar = DTensor.from_local(torch.ones(1, 12), mesh, [Shard(0)], shape=(8, 12), stride=(12, 1))
    for tensor, placements, cause in [
        (whole, [Replicate()], "takes a DTensor"),
        (rows, [Replicate(), Replicate()], "one placement for each"),
        (rows, [Shard(2)], "does not fit"),
        (liar, [Replicate()], r"is \[1, 12\] on cpu, but its layout says \[2, 12\]"),
    ]:
        with pytest.raises(shardplan.InputError, match=cause):
            shardplan.redistribute(tensor, placements)


def test_views_other_meshes_and_wrong_arguments(ranks):
    ranks.run(redistribute_unusual_tensors)


def keep_large_results():
    mesh, whole = device_mesh((4,)), counting(1024, 512)
    kept = shardplan.redistribute(sharded(whole, mesh, [Shard(0)]), [Replicate()]).to_local()[1:]
    gc.collect()
    places = set()
    for _ in range(3):
        other = shardplan.redistribute(sharded(-whole, mesh, [Shard(0)]), [Replicate()])
        places.add(other.to_local().data_ptr())
        del other
    assert torch.equal(kept, whole[1:])
    assert len(places) == 1


def test_a_large_results_memory_is_reused_only_once_it_is_dead(ranks):
    ranks.run(keep_large_results)


ROUTES = [
    ((5, 3), "S01R", "RR"),
    ((8, 6), "S0S1", "S1S0"),
    ((7, 9), "RR+P01", "RR"),
    ((7, 9), "RS1+Pmean0", "S0S1"),
    ((12, 4), "S0{3*_}R+P1", "S01{3*_}R"),
    ((16, 6), "S0{8+4+4}R", "S10{8+4+4}R"),
    ((3,), "R+Pmax01", "S01"),
]


def run_routes_on_both_transports():
    mesh, sent = device_mesh((2, 2)), []
    ours, theirs = open_transport("ucx", mesh), open_transport("torch", mesh)
    engine = worker_of(mesh).engine
    for shape, source, target in ROUTES:
        change = route_pb2.LayoutChange(shape=shape, mesh=[2, 2], to=target, **{"from": source})
        route = shardplan.daemon.call(
            "Router/FindRoute", route_pb2.RouteRequest(change=change), route_pb2.RouteResponse
        )
        moves = moves_of(route.steps, source, shape)
        local = Layout.parse(source).shard(counting(*shape), ours.position) + dist.get_rank()
        before = ours.bytes_sent, engine.sent_bytes
        assert torch.equal(ours.run(moves, local), theirs.run(moves, local))
        assert ours.bytes_sent - before[0] == engine.sent_bytes - before[1]
        sent.append((ours.bytes_sent - before[0], route.bytes))

    tensors = [torch.full((n,), dist.get_rank()) for n in (1, 0, 300_000)]
    moves = [Move.all_reduce(tensor.shape, [0, 1], "sum") for tensor in tensors]
    first, _, last = (ours.start(moves[i:], tensors[i:]) for i in range(3))
    assert [result.tolist() for result in last() + first()[:2]] == [[6] * 300_000, [6], []]
    return sent


def test_the_transport_equals_the_other_and_sends_the_bytes_priced(ranks):
    for by_rank in zip(*ranks.run(run_routes_on_both_transports), strict=True):
        assert sum(sent for sent, _ in by_rank) == by_rank[0][1]


def gather_between_forks():
    mesh, whole = device_mesh((4,)), counting(4, 4)
    data = torch.utils.data.DataLoader(
        [whole] * 2, None, num_workers=1, multiprocessing_context="fork"
    )
    for batch in data:
        gathered = shardplan.redistribute(sharded(batch, mesh, [Shard(0)]), [Replicate()])
        assert torch.equal(gathered.to_local(), whole)
    return os.getpid()


def all_reduce_of_a_new_size():
    transport = open_transport("ucx", device_mesh((4,)))
    return transport.all_reduce(torch.ones(11), [0], "sum").tolist()


def allow_children():
    torch.multiprocessing.current_process().daemon = False


def test_workers_are_listed_and_outlive_the_daemon(ranks, daemon):
    ranks.run(allow_children)
    pids = set(ranks.run(gather_between_forks))

    def all_are_listed():
        return pids <= {worker.pid for worker in daemon.status().workers if worker.embedded}

    wait_until(all_are_listed)
    daemon.kill()
    try:
        assert ranks.run(all_reduce_of_a_new_size) == [[4] * 11] * 4
    finally:
        daemon.start()
    wait_until(all_are_listed)


def whole_state(version):
    shapes = {"embedding": (11, 6), "qkv": (3, 700, 100), "norm": (5,), "steps": (), "none": (0, 2)}
    return {key: counting(*shape) + version for key, shape in shapes.items()}


def send_between_meshes():
    meshes = DeviceMesh("cpu", [0, 1, 2]), DeviceMesh("cpu", [3]), DeviceMesh("cpu", [[3], [1]])
    pair = DeviceMesh("cpu", [[0, 2]], mesh_dim_names=("dp", "tp"))
    for version, (senders, receivers) in enumerate([meshes[:2], (meshes[2], pair)] * 2):
        whole = whole_state(version)
        if senders.get_coordinate() is not None:
            placements = [Shard(0)] * senders.ndim
            state = {k: sharded(v, senders, placements) if v.ndim else v for k, v in whole.items()}
            shardplan.send_state_dict(state, senders)
            continue
        state = {key: torch.zeros_like(tensor) for key, tensor in whole.items()}
        state["embedding"] = torch.zeros(6, 11, dtype=torch.bfloat16).t()
        if receivers is pair:
            state["qkv"] = torch.nn.Parameter(sharded(state["qkv"], pair["tp"], [Shard(2)]))
            whole["qkv"] = sharded(whole["qkv"], pair["tp"], [Shard(2)])
        shardplan.receive_state_dict(state, pair if receivers is pair else None)
        for key, tensor in state.items():
            if isinstance(tensor, DTensor):
                tensor, whole[key] = tensor.to_local(), whole[key].to_local()
            assert torch.equal(tensor.float(), whole[key]), key


def test_a_state_dict_reaches_a_group_with_another_mesh(ranks):
    ranks.run(send_between_meshes)


def send_again():
    senders, receivers = DeviceMesh("cpu", [0, 1]), DeviceMesh("cpu", [2, 3])
    with mock.patch.object(shardplan.daemon, "call", wraps=shardplan.daemon.call) as call:
        for version in range(3):
            whole = {f"layer {i}": counting(4 + i % 2, 6) + 10 * i + version for i in range(5)}
            if senders.get_coordinate() is not None:
                state = {key: sharded(v, senders, [Shard(0)]) for key, v in whole.items()}
                shardplan.send_state_dict(state, senders)
            else:
                state = {key: torch.zeros_like(tensor) for key, tensor in whole.items()}
                shardplan.receive_state_dict(state, receivers)
                torch.testing.assert_close(state, whole, rtol=0, atol=0)
    return [len(each.args[1].changes) for each in call.call_args_list]


def test_the_lists_of_a_state_dict_are_asked_for_once_and_by_kind(ranks):
    assert ranks.run(send_again) == [[2]] * 4


def send_what_does_not_fit():
    senders, receivers = DeviceMesh("cpu", [0, 1]), DeviceMesh("cpu", [2, 3])
    rank, fine = dist.get_rank(), {"w": torch.ones(4)}
    liar = None
    if rank < 2:
        liar = DTensor.from_local(
            torch.ones(1 + rank), senders, [Shard(0)], shape=(4,), stride=(1,)
        )
    for sent, wanted, cause in [
        (fine, {**fine, "b": torch.ones(1)}, "only the receiver has 'b'"),
        (fine, {"w": torch.ones(5)}, r"'w' is \[4\] at the sender and \[5\] at the receiver"),
        ({"w": torch.ones(rank)}, fine, "the sender's ranks 0 and 1 differ"),
        ({"w": liar}, fine, r"its layout says \[2\]"),
    ]:
        with pytest.raises(shardplan.ShardplanError, match=cause):
            if rank < 2:
                shardplan.send_state_dict(sent, senders, timeout=60)
            else:
                shardplan.receive_state_dict(wanted, receivers, timeout=60)
    with pytest.raises(shardplan.ShardplanError, match="did not all come"):
        shardplan.send_state_dict(fine, name=f"unheard {rank}", timeout=0.1)
    with pytest.raises(shardplan.InputError, match="'step' is not a tensor"):
        shardplan.send_state_dict({"step": 3})


def test_state_dicts_that_do_not_fit_fail_on_every_rank(ranks):
    ranks.run(send_what_does_not_fit)

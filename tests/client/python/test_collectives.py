"""Batches of moves on process groups, packed as for gloo and as for NCCL, against plain slicing."""

import random
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import device_mesh
from torch.distributed.device_mesh import DeviceMesh

import shardplan
from shardplan import Layout, ShardplanError
from shardplan.transport import Transfer, groups, open_transport
from shardplan.transport.move import direct_moves, moves_of
from shardplan.v1 import route_pb2

SPLIT = ["S01R", "S01R", "S01R", "S10R", "RS01", "S0S1", "S1R", "S01{3*_}R", "S1{6+3+3}S0"]


def open_on_2x2(plain):
    transport = open_transport("torch", device_mesh((2, 2)))
    transport.uses_plain_collectives = plain
    return transport


def route(shape, source, target):
    change = route_pb2.LayoutChange(shape=shape, mesh=[2, 2], to=target, **{"from": source})
    request = route_pb2.RouteRequest(change=change)
    found = shardplan.daemon.call("Router/FindRoute", request, route_pb2.RouteResponse)
    return moves_of(found.steps, source, shape)


def random_case(rng, purpose):
    target = rng.choice(SPLIT)
    rows = 12 if "{" in target or purpose == "exchange" else rng.choice([12, 12, 12, 8, 7, 1])
    shape = (rows, rng.choice([4, 4, 3, 1]))
    ends = {
        "gather": (target, "RR"),
        "reduce": ("RR+P01", rng.choice([target, target, "RR"])),
        "exchange": (rng.choice(SPLIT), target),
    }
    return shape, *ends[purpose]


def move_batches(plain, purpose):
    transport, rng = open_on_2x2(plain), random.Random(0)
    position = transport.position
    for _ in range(12):
        routes, tensors, dtypes, expected = [], [], [], []
        for _ in range(rng.choice([1, 1, 3, 8])):
            shape, source, target = random_case(rng, purpose)
            whole = torch.tensor([rng.randrange(20) for _ in range(shape[0] * shape[1])])
            whole = whole.view(shape).to(rng.choice([torch.float32] * 3 + [torch.bfloat16]))
            local = Layout.parse(source).shard(whole, position)
            if purpose == "reduce":
                local, whole = local * (1 + 2 * position.coordinates[0]), whole * 8
            routes.append(route(shape, source, target))
            tensors.append(local.t().contiguous().t() if rng.random() < 0.2 else local)
            dtypes.append(rng.choice([torch.float64] * 3 + [None]))
            expected.append(Layout.parse(target).shard(whole, position).to(dtypes[-1]))
        before = [tensor.clone() for tensor in tensors]
        results = Transfer(transport, routes, tensors, dtypes).finish()
        torch.testing.assert_close(results, expected, rtol=0, atol=0)
        torch.testing.assert_close(tensors, before, rtol=0, atol=0)
        assert all(r.is_contiguous() for r, moves in zip(results, routes, strict=True) if moves)


@pytest.mark.parametrize("purpose", ["gather", "reduce", "exchange"])
@pytest.mark.parametrize("plain", [False, True])
def test_a_batch_of_even_uneven_and_fused_tensors_arrives_cast(ranks, plain, purpose):
    ranks.run(move_batches, plain, purpose)


def move_rare_dtypes(plain):
    transport = open_on_2x2(plain)
    position, whole = transport.position, torch.arange(28).view(7, 4) % 5
    for name in ["int16", "uint16", "uint32", "uint64", "float8_e4m3fn", "complex64", "bool"]:
        dtype = getattr(torch, name)
        for source, target in [
            ("S01R", "RR"),
            ("S01R", "RS01"),
            ("RR+P01", "S01R"),
            ("RR+P1", "RR"),
        ]:
            local = Layout.parse(source).shard(whole, position).to(dtype)
            terms = position.group_size(Layout.parse(source).partial_axes)
            expected = Layout.parse(target).shard(whole * terms, position).to(dtype)
            moved = transport.run(route((7, 4), source, target), local)
            assert (moved.dtype, moved.tolist()) == (dtype, expected.tolist()), (source, target)
    largest = direct_moves(Layout.parse("RR+Pmax0"), Layout.whole(2), (7, 4), (2, 2))
    with pytest.raises(ShardplanError, match="max of uint64"):
        transport.run(largest, whole.to(torch.uint64))


@pytest.mark.parametrize("plain", [False, True])
def test_dtypes_that_the_backends_lack_are_moved_and_summed(ranks, plain):
    ranks.run(move_rare_dtypes, plain)


def talk_beside_nccl(rank_that_fails):
    """gloo plays NCCL here, in a mesh whose order is not that of the ranks."""
    mesh, new_group = DeviceMesh("cpu", [[3, 1], [2, 0]]), groups.new_group

    def connect(*arguments, **options):
        group = new_group(*arguments, **options)
        dist.barrier(group)
        if dist.get_rank() == rank_that_fails:
            dist.destroy_process_group(group)
            raise RuntimeError("no route")
        return group

    with (
        mock.patch.multiple(groups, _is_between_hosts=lambda _: False, new_group=connect),
        mock.patch.dict(groups._channels, clear=True),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        said = groups.gather_objects(mesh, dist.get_rank())
        first = groups.broadcast_object(mesh, dist.get_rank())
        has_own_group = groups._channel(mesh).group is not dist.group.WORLD
    return said, first, has_own_group, ["rank 2: no route" in str(w.message) for w in caught]


def test_hosts_talk_over_a_group_of_their_own_or_all_warn_that_they_cannot(ranks):
    assert ranks.run(talk_beside_nccl, None) == [([3, 1, 2, 0], 3, True, [])] * 4
    assert ranks.run(talk_beside_nccl, 2) == [([3, 1, 2, 0], 3, False, [True])] * 4

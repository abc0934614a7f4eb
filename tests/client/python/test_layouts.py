"""Python's layouts and moves, against DTensor and against plain indexing."""

import itertools
import random

import pytest
import torch
from ranks import device_mesh
from torch.distributed.tensor import DTensor

from shardplan import InputError, Layout
from shardplan.layout import Position
from shardplan.transport import open_transport
from shardplan.transport.move import direct_moves

PLAIN = ["RR", "S0R", "RS1", "S01R", "S10R", "RS10", "S0S1", "S1S0"]
FUSED = ["S0{3*_}R", "S1{6+3+3}S0", "S0{_*3}1{4*_}R"]


@pytest.mark.parametrize("text", [*PLAIN, *FUSED, "RR+P01", "S0R+Pmax1", ""])
def test_a_layout_prints_as_it_was_read(text):
    assert str(Layout.parse(text)) == text


@pytest.mark.parametrize("text", ["S", "S0S0", "S0R+P0", "Q", "S0{x}", "R+P"])
def test_a_malformed_layout_is_refused(text):
    with pytest.raises(InputError, match="layout"):
        Layout.parse(text)


def test_nested_splits_cut_one_axis_after_the_other():
    positions = [Position((2, 2), at) for at in itertools.product(range(2), repeat=2)]
    parts = [Layout.parse("S01").indices([10], position)[0] for position in positions]
    assert parts == [range(3), range(3, 5), range(5, 8), range(8, 10)]


def assemble_with_dtensor():
    mesh = device_mesh((2, 2))
    position = Position((2, 2), tuple(mesh.get_coordinate()))
    for text, shape in itertools.product(PLAIN, [(8, 4), (7, 5), (1, 3)]):
        layout, whole = Layout.parse(text), torch.arange(shape[0] * shape[1]).view(shape)
        placements = layout.to_placements(mesh.shape)
        assert Layout.from_placements(placements, 2, mesh.shape) == layout
        local = layout.shard(whole, position).contiguous()
        tensor = DTensor.from_local(local, mesh, placements, shape=shape, stride=whole.stride())
        assert torch.equal(tensor.full_tensor(), whole), (text, shape)


def test_dtensor_reads_placements_as_the_layout_means_them(ranks):
    ranks.run(assemble_with_dtensor)


def move_between_layouts(name):
    transport = open_transport(name, device_mesh((2, 2)))
    position, choose = transport.position, random.Random(0).choice
    for _ in range(60):
        source, target = (Layout.parse(choose([*PLAIN, *FUSED])) for _ in range(2))
        shape = (12, choose([1, 3, 4]))
        whole = torch.arange(12 * shape[1]).view(shape).to(choose([torch.int8, torch.float64]))
        moves = direct_moves(source, target, shape, (2, 2))
        moved = transport.run(moves, source.shard(whole, position))
        assert torch.equal(moved, target.shard(whole, position)), (source, target, shape)


@pytest.mark.parametrize("transport", ["torch", "ucx"])
def test_every_element_reaches_its_place(ranks, transport):
    ranks.run(move_between_layouts, transport)

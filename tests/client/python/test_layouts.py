"""Python's layouts and moves, against the daemon's, DTensor and plain indexing."""

import itertools
import math
import random
from pathlib import Path

import pytest
import torch
from ranks import device_mesh
from torch.distributed.tensor import DTensor

from shardplan import InputError, Layout
from shardplan.layout import Position, runs
from shardplan.transport import open_transport
from shardplan.transport.move import Move, direct_moves, schedule
from shardplan.v1 import plan_pb2

PLAIN = ["RR", "S0R", "RS1", "S01R", "S10R", "RS10", "S0S1", "S1S0"]
FUSED = ["S0{3*_}R", "S1{6+3+3}S0", "S0{_*3}1{4*_}R"]


@pytest.mark.parametrize("text", [*PLAIN, *FUSED, "RR+P01", "S0R+Pmax1", ""])
def test_a_layout_prints_as_it_was_read(text):
    assert str(Layout.parse(text)) == text


def shared_cases(name: str) -> list[list[str]]:
    """tests/planner/layout/layout_test.c reads them too."""
    lines = (Path(__file__).parents[2] / "data/layouts" / name).read_text("utf-8").splitlines()
    return [line.split("|") for line in lines if not line.startswith("#")]


def sizes_of(text: str) -> tuple[int, ...]:
    return tuple(int(size) for size in text.split("x") if size)


def positions_of(mesh: tuple[int, ...]) -> list[Position]:
    return [Position(mesh, at) for at in itertools.product(*map(range, mesh))]


@pytest.mark.parametrize(("shape", "mesh", "text", "spelling", "held"), shared_cases("read.txt"))
def test_a_text_means_what_it_does_to_the_daemon(shape, mesh, text, spelling, held):
    shape, mesh = sizes_of(shape), sizes_of(mesh)
    given, spelled = Layout.parse(text), Layout.parse(spelling)
    assert str(spelled) == spelling
    assert tuple(p for p in given.partials if mesh[p[0]] > 1) == spelled.partials
    by_rank = []
    for position in positions_of(mesh) if shape else ():
        assert given.boxes(shape, position) == spelled.boxes(shape, position)
        rows = runs(given.indices(shape, position)[0])
        by_rank.append("".join(f" {run.start}:{run.stop}" for run in rows))
    assert ",".join(by_rank).strip() == held


@pytest.mark.parametrize("text", [text for text, _ in shared_cases("refused.txt")])
def test_a_text_that_the_daemon_refuses_is_refused(text):
    with pytest.raises(InputError, match="layout"):
        Layout.parse(text)


def random_text(rng: random.Random, axis_count: int) -> str:
    """For a tensor of 24 rows."""
    axes = ["", "", ""]  # of rows, of columns, unused
    for axis in rng.sample(range(axis_count), axis_count):
        axes[rng.choice([0, 0, 1, 2])] += str(axis)
    forms = ["S{0}{1}", "S{0}{1}{{3*_}}", "S{0}{1}{{_*8}}", "S{0}{1}{{2*_*3}}", "S{0}{1}{{13+4+7}}"]
    forms += ["S{0}{{_*6}}{1}{{4*_}}"] * (len(axes[0]) > 1)
    rows = rng.choice(forms).format(axes[0][0], axes[0][1:]) if axes[0] else "R"
    return rows + (f"S{axes[1]}" if axes[1] else "R")


@pytest.mark.parametrize("seed", range(40))
def test_a_route_moves_the_boxes_and_the_bytes_that_the_daemon_lists(cli, seed):
    rng = random.Random(seed)
    mesh_text, shape_text = rng.choice(["3", "2x2", "2x3", "2x2x2"]), f"24x{rng.randint(1, 7)}"
    mesh, shape = sizes_of(mesh_text), sizes_of(shape_text)
    texts = [random_text(rng, len(mesh)) for _ in range(2)]
    words = ["--shape", shape_text, "--mesh", mesh_text, "--from", texts[0], "--to", texts[1]]
    route = cli.json("route", *words, "--dtype", "int8")
    (source, target), positions = map(Layout.parse, texts), positions_of(mesh)

    def elements(boxes):
        return {element for box in boxes for element in itertools.product(*box)}

    held = [elements(source.boxes(shape, position)) for position in positions]
    after = [set(own) for own in held]
    for transfer in route["transfers"]:
        sides = zip(transfer["offset"], transfer["size"], strict=True)
        moved = elements([[range(start, start + size) for start, size in sides]])
        assert moved <= held[transfer["src"]]
        after[transfer["dst"]] |= moved
    for position, before, got in zip(positions, held, after, strict=True):
        assert got == before | elements(target.boxes(shape, position))

    for step in route["steps"]:
        kind = plan_pb2.Step.Kind.Value(step["kind"].upper())
        move = Move(kind, tuple(sorted(step["axes"])), shape, source, Layout.parse(step["to"]))
        pieces = [piece for position in positions for piece in schedule(move, position).receives]
        assert sum(p.elements for p in pieces if p.sender != p.receiver) == step["bytes"]
        wanted = sum(math.prod(move.target.local_shape(shape, at)) for at in positions)
        assert sum(piece.elements for piece in pieces) == wanted
        source = move.target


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

"""`shardplan route` against a real daemon, checked element by element."""

import collections
import itertools
import json
import math
import random
import re

import pytest


@pytest.fixture
def route(cli):
    def find(shape, mesh, source, target, *more):
        words = ["--shape", shape, "--mesh", mesh, "--from", source, "--to", target]
        return cli.json("route", *words, *more)

    return find


def chunk(indices, ways, coordinate):
    step = -(-len(indices) // ways)
    return indices[step * coordinate : step * (coordinate + 1)]


def held(shape, mesh, layout, rank):
    """The elements of one rank, for a layout of plain splits."""
    coordinates = [rank // math.prod(mesh[axis + 1 :]) % size for axis, size in enumerate(mesh)]
    sides = []
    for size, axes in zip(shape, re.findall(r"R|S\d+", layout), strict=True):
        indices = range(size)
        for axis in map(int, axes[1:]):
            indices = chunk(indices, mesh[axis], coordinates[axis])
        sides.append(indices)
    return set(itertools.product(*sides))


def elements(transfer):
    ranges = zip(transfer["offset"], transfer["size"], strict=True)
    return list(itertools.product(*(range(start, start + size) for start, size in ranges)))


def received(answer, rank):
    return sorted(e for t in answer["transfers"] if t["dst"] == rank for e in elements(t))


def boxes(answer):
    return sorted((t["src"], t["dst"], t["offset"], t["size"]) for t in answer["transfers"])


def kinds(answer):
    return [step["kind"] for step in answer["steps"]]


def spelled(sizes):
    return "x".join(map(str, sizes))


def random_layout(generator, dims, mesh):
    splits = [""] * dims
    for axis in generator.sample(range(len(mesh)), len(mesh)):
        if generator.random() < 0.7:
            splits[generator.randrange(dims)] += str(axis)
    return "".join(f"S{axes}" if axes else "R" for axes in splits)


@pytest.mark.parametrize("seed", range(30))
def test_each_rank_receives_what_it_lacks_once(route, seed):
    generator = random.Random(seed)
    meshes = [[4], [3], [8], [2, 2], [2, 3], [1, 4], [2, 2, 2]]
    shape = [generator.randint(1, 9) for _ in range(generator.randint(1, 3))]
    mesh = generator.choice(meshes)
    other = generator.choice(meshes) if seed % 2 else None
    source = random_layout(generator, len(shape), mesh)
    target = random_layout(generator, len(shape), other or mesh)
    more = ["--to-mesh", spelled(other)] if other else []

    answer = route(spelled(shape), spelled(mesh), source, target, "--dtype", "int16", *more)

    lacking = 0
    for rank in range(math.prod(other or mesh)):
        wanted = held(shape, other or mesh, target, rank)
        wanted -= set() if other else held(shape, mesh, source, rank)
        assert received(answer, rank) == sorted(wanted)
        lacking += len(wanted)
    for transfer in answer["transfers"]:
        assert set(elements(transfer)) <= held(shape, mesh, source, transfer["src"])
    assert answer["bytes"] == 2 * lacking == sum(step["bytes"] for step in answer["steps"])


def test_nested_chunks_differ_from_flat_ones(route):
    assert boxes(route("10", "2x2", "S01", "S0", "--to-mesh", "4")) == [
        (0, 0, [0], [3]),
        (1, 1, [3], [2]),
        (2, 1, [5], [1]),
        (2, 2, [6], [2]),
        (3, 2, [8], [1]),
        (3, 3, [9], [1]),
    ]


def test_an_empty_shard_sends_nothing_and_gets_everything(route):
    sliced = route("5x3", "4", "RR", "S0R")
    assert (kinds(sliced), sliced["transfers"], sliced["bytes"]) == (["slice"], [], 0)
    gathered = route("5x3", "4", "S0R", "RR")
    assert [len(received(gathered, rank)) for rank in range(4)] == [9, 9, 12, 15]
    assert {transfer["src"] for transfer in gathered["transfers"]} == {0, 1, 2}


def test_a_fused_weight_keeps_its_sections_on_another_mesh(route):
    answer = route("16x2", "2", "S0{8+4+4}R", "S0{8+4+4}R", "--to-mesh", "4")
    assert sorted({row for row, _ in received(answer, 0)}) == [0, 1, 8, 12]
    sent = {row for t in answer["transfers"] if t["src"] == 0 for row, _ in elements(t)}
    assert sorted(sent) == [0, 1, 2, 3, 8, 9, 12, 13]


def test_two_axes_change_dimension_without_a_gather(route):
    answer = route("8x8x8", "4x2", "S1RS0", "RS01R")
    assert kinds(answer) == ["all_to_all"]
    assert [len(received(answer, rank)) for rank in range(8)] == [56] * 8


@pytest.mark.parametrize(
    ("mesh", "source", "target"),
    [
        ("4", "RR+P0", "RR"),
        ("4", "RR+P0", "S0R"),
        ("2x3", "RR+P01", "RS1"),
        ("2x3", "S0R+P1", "RS0"),
        ("2x2x2", "S2R+Pmax01", "RS10"),
        ("2x2", "S0R", "RS0+P1"),
    ],
)
def test_the_bytes_priced_are_the_bytes_listed(route, mesh, source, target):
    answer = route("7x12", mesh, source, target)
    assert answer["bytes"] == 4 * sum(math.prod(t["size"]) for t in answer["transfers"]) > 0


def test_a_reduction_takes_two_phases_in_rank_order(route):
    answer = route("8", "4", "R+P0", "R")
    assert kinds(answer) == ["all_reduce"]
    for rank in range(4):
        mine = [t for t in answer["transfers"] if t["dst"] == rank]
        others = [other for other in range(4) if other != rank]
        terms = [(t["src"], t["offset"], t["reduce"]) for t in mine if t["phase"] == 1]
        assert terms == [(other, [2 * rank], True) for other in others]
        parts = sorted((t["src"], t["offset"], t["reduce"]) for t in mine if t["phase"] == 2)
        assert parts == [(other, [2 * other], False) for other in others]


@pytest.mark.parametrize(
    ("mesh", "source", "target", "axes"),
    [("1", "S0R", "RS0", []), ("1x1", "S0R+P1", "RR", []), ("1x4", "RR+P01", "RR", [[1]])],
)
def test_an_axis_of_one_has_no_collective(route, mesh, source, target, axes):
    assert [step["axes"] for step in route("8x8", mesh, source, target)["steps"]] == axes


def test_a_replicated_tensor_crosses_between_hosts_once(route):
    answer = route("2097152", "4", "R", "R", "--to-mesh", "4", "--hosts", "0,0,0,0,1,1,1,1")
    crossing = collections.Counter()
    for transfer in answer["transfers"]:
        if transfer["phase"] == 1:
            crossing[transfer["src"]] += 4 * transfer["size"][0]
    assert crossing == dict.fromkeys(range(4), 2 << 20)


def test_a_gather_over_many_hosts_takes_one_transfer_for_each_pair(daemon, pb):
    change = {"shape": [4096, 64], "mesh": [128], "from": "S0R", "to": "RR"}
    request = pb.RouteRequest(change=change, hosts=[rank // 8 for rank in range(128)])
    transfers = daemon.call("Router/FindRoute", request).transfers
    crossing = collections.Counter(t.dst for t in transfers if t.src // 8 != t.dst // 8)
    assert len(transfers) == 128 * 127 and crossing == dict.fromkeys(range(128), 15)


def test_one_ranks_list_is_made_where_the_whole_one_is_past_the_limit(daemon, pb):
    change = {"shape": [65536, 65536], "mesh": [8192], "from": "S0R", "to": "RS0"}
    changes = [
        {**change, "name": "a"},
        {**change, "name": "b", "to": "S0R"},
        {**change, "name": "c"},
    ]
    a, b, c = daemon.call(
        "Router/ListTransfers", pb.TransfersRequest(changes=changes, rank=5)
    ).tensors
    assert [(t.name, len(t.transfers)) for t in (a, b, c)] == [("a", 16383), ("b", 1), ("c", 16383)]


def test_replicas_on_the_same_host_are_preferred(route):
    answer = route("64x64", "2x8", "S1R", "RS1")
    assert len(answer["transfers"]) == 16 * 7
    assert all(t["src"] // 8 == t["dst"] // 8 for t in answer["transfers"])


def test_options_may_be_typed_loosely(route):
    clean = route("8x6", "2x4", "S0R+P1", "RS1", "--dtype", "bfloat16")
    assert route("[8, 6]", "2,4", "s0 r +p1", " RS1 ", "--dtype", "BF16") == clean
    assert route("8X6", "(2, 4)", "S0R+Psum1", "rs1", "--dtype", "torch.bfloat16") == clean


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--shape 8x8 --mesh 4 --from S1R --to RR", "the mesh has no axis 1"),
        ("--shape 8x8 --mesh 4 --from S0 --to RR", "the tensor has 2"),
        ("--shape 8x8 --mesh 4 --from RR --to S0S0", "used twice"),
        ("--shape 8x8 --mesh 4 --from RR --to RR+Pmax0", "only a sum"),
        ("--shape 8x8 --mesh 4 --from RR --to RR --dtype float33", "no dtype 'float33'"),
        ("--shape 8xa --mesh 4 --from RR --to RR", "--shape"),
        ("--shape 4611686018427387904x4 --mesh 4 --from RR --to RR", "overflows"),
        ("--shape 65536x65536 --mesh 65536 --from S0R --to RS0", "limit of 4194304"),
        ("--shape 8 --mesh 4 --from R --to R --hosts 0,1", "hosts are given for 2"),
        ("--shape 8 --mesh 4 --from R --to R --cluster h1000", "use h100, h200, b200, a100, "),
    ],
)
def test_bad_requests_are_refused_with_the_cause(cli, words, cause):
    assert cause in cli.error("route", *words.split())


def test_people_get_a_table(cli):
    shown = cli("route", "--shape", "4x2", "--mesh", "2", "--from", "S0R", "--to", "RR").stdout
    assert re.search(r"gather +0 +RR +32 B", shown)
    assert re.search(r"1 +1 +0 +\[2:4, 0:2\] +copy", shown)


PROFILE = {
    "profile": "a100",
    "bandwidth_efficiency": 1,
    "collective_seconds": 0.25,
    "within_host": {"bytes_per_second": 1e6, "latency_seconds": 0.125},
}
GATHER = ["--shape", "500000", "--mesh", "2", "--from", "S0", "--to", "R"]
WRITTEN = json.dumps(PROFILE, indent=2)


@pytest.mark.parametrize(
    "contents",
    [
        WRITTEN.encode(),
        WRITTEN.replace("\n", "\r\n").encode("utf-8-sig"),
        WRITTEN.encode("utf-16"),
        WRITTEN.upper().encode(),
        WRITTEN.replace("within_host", "withinHost").replace("0.25", '"0.25"').encode(),
        f"// ours\n{WRITTEN} /* end */\n".replace('"a100"', '" A100 "').encode(),
    ],
    ids=["clean", "windows", "utf-16", "capitals", "camel", "comments"],
)
def test_a_profile_file_sets_the_price(cli, tmp_path, contents):
    (tmp_path / "ours.json").write_bytes(contents)
    answer = cli.json("route", *GATHER, "--cluster", tmp_path / "ours.json")
    assert answer["seconds"] == pytest.approx(0.25 + 0.125 + 1)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ('{"devices_per_hots": 4}', "did you mean 'devices_per_host'"),
        ('{"within_host": {"bytes_per_second": 450}}', "within_host.bytes_per_second is 450"),
        ('{"flops_efficiency": 65}', "flops_efficiency is 65"),
        ('{"overlap": 0.5,}', "comma"),
        ('{"profile": "b300"}', "no cluster profile 'b300'"),
        ("", "empty"),
    ],
)
def test_a_bad_profile_is_refused_with_the_cause(cli, tmp_path, contents, cause):
    (tmp_path / "ours.json").write_text(contents)
    assert cause in cli.error("route", *GATHER, "--cluster", tmp_path / "ours.json")

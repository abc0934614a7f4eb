"""`shardplan reshard` with a real daemon and real workers, against PyTorch's checkpoints."""

import hashlib
import itertools
import json
import math
import os
import random
import resource
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from checkpoints import (
    assert_same_bits,
    file_bytes,
    load_on_ranks,
    load_with_dcp,
    random_tensor,
    read_header,
    save_on_ranks,
    save_shard,
)
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

from client.python.ranks import Ranks
from support.programs import BUILD_DIR, wait_until

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
]


@pytest.fixture
def tensors():
    torch.manual_seed(0)
    return {
        "embed.weight": random_tensor([11, 6], torch.bfloat16),
        "layer.weight": random_tensor([2, 7], torch.float32),
        "layer.bias": random_tensor([5], torch.float64),
        'odd "name"/é': random_tensor([3, 4, 5], torch.int8),
        "step": random_tensor([], torch.int64),
    }


@pytest.fixture
def source(tensors, tmp_path):
    save_file(tensors, tmp_path / "in.safetensors", {"format": "pt", "licence": "ours"})
    return tmp_path / "in.safetensors"


@pytest.fixture(scope="module")
def gpt2():
    """The folder of the real weights, whose file is a link into the download cache."""
    try:
        return Path(hf_hub_download("openai-community/gpt2", "model.safetensors")).parent
    except OSError as error:
        pytest.skip(f"cannot download gpt2: {error}")


def rank_files(folder):
    return sorted(folder.iterdir())


def shard_of(tensor, mesh, splits, rank):
    """`splits` has each dimension's mesh axes."""
    for dim, axes in enumerate(splits):
        for axis in axes:
            coordinate = rank // math.prod(mesh[axis + 1 :]) % mesh[axis]
            parts = torch.chunk(tensor, mesh[axis], dim)
            tensor = parts[coordinate] if coordinate < len(parts) else tensor.narrow(dim, 0, 0)
    return tensor


def random_splits(generator, dims, mesh):
    splits = [[] for _ in range(dims)]
    for axis in generator.sample(range(len(mesh)), len(mesh)):
        if dims and generator.random() < 0.75:
            splits[generator.randrange(dims)].append(axis)
    return splits


def layout_of(splits):
    return "".join("S" + "".join(map(str, axes)) if axes else "R" for axes in splits)


def test_a_chain_of_random_meshes_keeps_every_bit(cli, tmp_path):
    generator = random.Random(1)
    torch.manual_seed(1)
    shapes = [[generator.randint(0, 9) for _ in range(generator.randint(0, 4))] for _ in range(40)]
    tensors = {
        f"t{index}": random_tensor(shape, dtype)
        for index, (shape, dtype) in enumerate(zip(shapes, itertools.cycle(DTYPES)))
    }
    current = tmp_path / "in.safetensors"
    save_file(tensors, current)

    for mesh in [[3], [2, 2], [2, 1, 3], [8], [2, 2, 2, 2], [1]]:
        splits = {name: random_splits(generator, t.ndim, mesh) for name, t in tensors.items()}
        globs = [f"--layout={name}={layout_of(split)}" for name, split in splits.items()]
        spelled = "x".join(map(str, mesh))
        cli("reshard", current, tmp_path / spelled, "--mesh", spelled, *globs)
        current = tmp_path / spelled

        assert len(rank_files(current)) == math.prod(mesh)
        for rank, path in enumerate(rank_files(current)):
            shards = {name: shard_of(t, mesh, splits[name], rank) for name, t in tensors.items()}
            assert_same_bits(load_file(path), shards)
            header, data_start = read_header(path)
            for name, tensor in tensors.items():
                assert (data_start + header[name]["data_offsets"][0]) % tensor.itemsize == 0
        assert_same_bits(load_with_dcp(current), tensors)


def test_real_ranks_save_the_input_and_load_the_output(cli, source, tmp_path):
    saved, moved = tmp_path / "saved", tmp_path / "moved"
    with Ranks(4) as ranks:
        ranks.run(save_on_ranks, source, saved, (2, 2), (0, 0))
        cli("reshard", saved, moved, "--mesh=2x2", "--layout=*=S1S0", "--layout=*=S01")
        ranks.run(load_on_ranks, source, moved, (2, 2), (1, 0))
        ranks.run(load_on_ranks, source, moved, (4,), (0,))


def digest(path):
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha1").hexdigest()


def test_gpt2_survives_a_plan_and_the_way_back(cli, models, gpt2, tmp_path):
    before = digest(gpt2 / "model.safetensors")
    original = load_file(gpt2 / "model.safetensors")
    plan, split, whole = tmp_path / "plan.json", tmp_path / "split", tmp_path / "whole"
    pins = ["--pin=*.wte.weight=S01R", "--pin=*.c_fc.weight=S0S1"]
    cli("plan", models / "gpt2.pt2", "--mesh=2x2", *pins, "-o", plan)

    result = cli.json("reshard", gpt2, split, "--mesh=2x2", "--plan", plan, "--dedup")
    assert result["files"] == list(map(str, rank_files(split)))
    assert result["bytes"] == sum(path.stat().st_size for path in rank_files(split))
    headers = [read_header(path)[0] for path in rank_files(split)]
    assert [header["wte.weight"]["shape"][0] for header in headers] == [12565, 12564, 12564, 12564]
    assert all(header["h.11.mlp.c_fc.weight"]["shape"] == [384, 1536] for header in headers)
    assert_same_bits(load_with_dcp(split), original)

    assert "100%" in cli("reshard", split, whole, "--mesh=1").stderr
    assert_same_bits(load_file(whole / "model.safetensors"), original)
    assert digest(gpt2 / "model.safetensors") == before
    for path in [*rank_files(split), *rank_files(whole)]:  # pytest keeps its folders
        path.unlink()


def test_dedup_stores_each_element_once(cli, tensors, source, tmp_path):
    cli("reshard", source, tmp_path / "out", "--mesh=2x4", "--layout=*=S0R", "--dedup")
    stored = [t for path in rank_files(tmp_path / "out") for t in load_file(path).values()]
    assert sum(t.nbytes for t in stored) == sum(t.nbytes for t in tensors.values())
    assert_same_bits(load_with_dcp(tmp_path / "out"), tensors)


def test_one_rank_may_be_one_file_and_keeps_the_metadata(cli, tensors, source, tmp_path):
    target = tmp_path / "new" / "folder" / "one.safetensors"
    cli("reshard", source, target, "--mesh=1")
    assert rank_files(target.parent) == [target]
    assert_same_bits(load_file(target), tensors)
    assert read_header(target)[0]["__metadata__"] == {"format": "pt", "licence": "ours"}


@pytest.fixture
def indexed(tensors, tmp_path):
    folder = tmp_path / "indexed"
    folder.mkdir()
    names = list(tensors)
    files = {"model-00001-of-00002.safetensors": names[:2]}
    files["model-00002-of-00002.safetensors"] = names[2:]
    for file, held in files.items():
        save_file({name: tensors[name] for name in held}, folder / file)
    index = {"weight_map": {name: file for file, held in files.items() for name in held}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


@pytest.mark.parametrize("named", ["", "model.safetensors.index.json"])
def test_an_index_says_which_files_count(cli, tensors, indexed, tmp_path, named):
    save_file({"step": torch.zeros(3)}, indexed / "consolidated.safetensors")
    (tmp_path / "out").mkdir()
    cli("reshard", indexed / named, tmp_path / "out", "--mesh=1")
    assert_same_bits(load_file(tmp_path / "out" / "model.safetensors"), tensors)


def test_a_glob_applies_by_dimensions_and_the_last_wins(cli, source, tmp_path):
    globs = ["--layout=*=S0R", "--layout= layer.* = rs0", "--layout=*.bias=S0"]
    done = cli("reshard", source, tmp_path / "out", "--mesh=2", "--json", *globs)
    assert json.loads(done.stdout)["layouts"] == {
        "embed.weight": "S0R",
        "layer.weight": "RS0",
        "layer.bias": "S0",
        'odd "name"/é': "RRR",
        "step": "",
    }
    assert """'odd "name"/é' stays whole""" in done.stderr


@pytest.mark.parametrize("planned", ["layer.weight", "model.layer.weight"])
def test_a_plan_finds_tensors_under_another_prefix(cli, source, tmp_path, planned):
    plan = tmp_path / "plan.json"
    plan.write_text(json.dumps({"mesh": [2], "parameters": {planned: "RS0", "bias": "S0"}}))
    layouts = cli.json("reshard", source, tmp_path / "out", "--plan", plan)["layouts"]
    assert [layouts[name] for name in ["layer.weight", "layer.bias", "embed.weight"]] == [
        "RS0",
        "S0",
        "RR",
    ]


@pytest.fixture
def refused(cli, tmp_path):
    """Gives the error, and checks that nothing was left."""

    def run(source, *words):
        before = set(tmp_path.rglob("*"))
        message = cli.error("reshard", source, tmp_path / "out", *words or ["--mesh=1"])
        assert set(tmp_path.rglob("*")) == before
        return message

    return run


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ("layer.wieght=S0R", "did you mean 'layer.weight'"),
        ("decoder.*=S0R", "matches no tensor"),
        ("layer.bias=S0R", "'layer.bias' has 1 dimension"),
        ("layer.bias=S1", "tensor 'layer.bias': layout 'S1': the mesh has no axis 1"),
        ("layer.bias=R+P0", "cannot hold"),
        ("embed.weight=RS0{3*_}", "cannot hold"),
    ],
)
def test_a_bad_layout_is_refused(refused, source, layout, cause):
    assert cause in refused(source, "--mesh=2", "--layout", layout)


@pytest.mark.parametrize(
    ("plan", "cause"),
    [
        ({"mesh": [4], "parameters": {"layer.bias": "S0"}}, "plan for mesh 4"),
        ({"mesh": [2], "parameters": {"conv.kernel": "S0"}}, "another model"),
        ([1], "no parameters"),
    ],
)
def test_a_plan_that_does_not_suit_is_refused(refused, source, tmp_path, plan, cause):
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    assert cause in refused(source, "--mesh=2", "--plan", tmp_path / "plan.json")


@pytest.mark.parametrize("words", ["", "--mesh=2", "--mesh=2 --layout=S0", "--plan=p --layout=*=R"])
def test_misuse_has_its_own_status(cli, source, tmp_path, words):
    assert "--" in cli.error("reshard", source, tmp_path / "out", *words.split(), status=2)


def entry(shape, start, end, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


DAMAGED = {
    "only 0 bytes": b"",
    "its header takes": file_bytes({"a": entry([4], 0, 4)})[:20],
    "last 1 bytes are missing": file_bytes({"a": entry([4], 0, 4)}, b"123"),
    "1 bytes follow": file_bytes({"a": entry([4], 0, 4)}, b"12345"),
    "claims a header": b"\xff" * 64,
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
    "torch.save": b"PK\3\4\0\0\x08\x08" + bytes(64),
    "header is damaged": file_bytes(b'{"a": {'),
    "no JSON object": file_bytes([]),
    "has no tensors": file_bytes({}),
    "overlaps": file_bytes({"a": entry([4], 0, 4), "b": entry([4], 2, 6)}, bytes(6)),
    "leaves a gap": file_bytes({"a": entry([4], 2, 6)}, bytes(6)),
    "span 3": file_bytes({"a": entry([4], 0, 3)}, bytes(3)),
    "no list of sizes": file_bytes({"a": entry([-4], 0, 4)}, bytes(4)),
    "overflows": file_bytes({"a": entry([2**62, 4], 0, 0)}),
    "dtype F4": file_bytes({"a": entry([4], 0, 2, "F4")}, bytes(2)),
    "needs saved_offsets": file_bytes(
        {"a": entry([4], 0, 4), "__metadata__": {"DCP_SHARDING_INFO": "{}"}}, bytes(4)
    ),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_a_damaged_file_is_named(refused, tmp_path, cause):
    (tmp_path / "bad.safetensors").write_bytes(DAMAGED[cause])
    message = refused(tmp_path / "bad.safetensors")
    assert "bad.safetensors" in message
    assert cause in message


@pytest.mark.parametrize(
    ("boxes", "cause"),
    [
        ([([2, 2], [0, 0]), ([2, 2], [4, 0])], "a rank's file is missing"),
        ([([2, 2], [0, 0]), ([2, 2], [1, 0])], "overlap"),
        # As many elements as the whole has.
        ([([2, 1], [0, 0]), ([1, 2], [1, 0])], "overlap"),
        ([([2, 2], [0, 0]), ([2], [2])], "with 2 dimensions"),
        ([([2], [2**63 - 2])], "overflow"),
    ],
)
def test_shards_must_fit_together(refused, tmp_path, boxes, cause):
    for index, (shape, offsets) in enumerate(boxes):
        save_shard(tmp_path / f"{index}.safetensors", {"w": (torch.zeros(shape), offsets)})
    message = refused(tmp_path)
    assert "tensor 'w'" in message
    assert cause in message


def test_files_of_two_checkpoints_are_not_merged(cli, refused, tensors, source, tmp_path):
    def split(name):
        cli("reshard", source, tmp_path / name, "--mesh=2", "--layout=*=S0R")
        return rank_files(tmp_path / name)

    def remove_stamp(path):
        header, start = read_header(path)
        del header["__metadata__"]["shardplan_checkpoint"]
        path.write_bytes(file_bytes(header, path.read_bytes()[start:]))

    early, repeated = split("early"), split("repeated")
    assert list(map(digest, early)) == list(map(digest, repeated))
    save_file({name: torch.zeros_like(tensor) for name, tensor in tensors.items()}, source)
    split("late")[1].replace(early[1])
    assert f"{early[0]} and {early[1]} are from two checkpoints" in refused(tmp_path / "early")

    # As earlier versions wrote them.
    remove_stamp(repeated[0])
    assert "two checkpoints" in refused(tmp_path / "repeated")
    remove_stamp(repeated[1])
    cli("reshard", tmp_path / "repeated", tmp_path / "whole.safetensors", "--mesh=1")
    assert_same_bits(load_file(tmp_path / "whole.safetensors"), tensors)


def test_a_lost_file_is_noticed(cli, refused, source, indexed, tmp_path):
    cli("reshard", source, tmp_path / "split", "--mesh=2", "--layout=*=S0R")
    first, last = rank_files(tmp_path / "split")
    last.unlink()
    assert "one of 2, but only 1" in refused(first.parent)
    assert "name its folder" in refused(first)

    (indexed / "model-00002-of-00002.safetensors").unlink()
    assert "model-00002-of-00002.safetensors: No such file" in refused(indexed)
    (indexed / "model.safetensors.index.json").unlink()
    assert "one of 2, but only 1" in refused(indexed)


@pytest.mark.parametrize(
    ("weight_map", "cause"),
    [
        ({"step": "../in.safetensors"}, "within its folder"),
        ({"step": "model-00001-of-00002.safetensors"}, "lacks tensor 'step'"),
        (None, "no weight_map"),
    ],
)
def test_a_bad_index_is_refused(refused, source, indexed, weight_map, cause):
    (indexed / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert cause in refused(indexed)


def test_two_whole_copies_are_not_guessed_between(refused, tensors, source, tmp_path):
    save_file(tensors, tmp_path / "in.fp16.safetensors")
    assert "name the file or the index" in refused(tmp_path)


def test_nothing_is_overwritten(cli, source, tmp_path):
    before = source.read_bytes()
    for target in (source, tmp_path):
        assert "already exists" in cli.error("reshard", source, target, "--mesh=1")
    assert rank_files(tmp_path) == [source]
    assert source.read_bytes() == before


def test_the_output_takes_the_mode_of_a_shared_or_replaced_folder(cli, source, tmp_path):
    (tmp_path / "private").mkdir(0o700)
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared").chmod(0o2770)
    for name, mode in [("private", 0o700), ("shared/out", 0o2770), ("plain", 0o755)]:
        cli("reshard", source, tmp_path / name, "--mesh=1", umask=0o022)
        assert (tmp_path / name).stat().st_mode & 0o7777 == mode


def write_zeros(path, size):
    """One tensor of that many bytes, in a file that takes no space."""
    with open(path, "wb") as file:
        file.truncate(file.write(file_bytes({"a": entry([size], 0, size)})) + size)
    return path


def test_a_disk_that_is_too_small_is_noticed_first(refused, tmp_path):
    huge = write_zeros(tmp_path / "huge.safetensors", 1 << 40)
    assert "no space left" in refused(huge, "--mesh=9999", "--layout=a=R")
    huge.unlink()


def test_a_write_that_fails_leaves_nothing(start_daemon, tmp_path):
    daemon = start_daemon()
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (64 << 20, 64 << 20))
    large = write_zeros(tmp_path / "large.safetensors", 200 << 20)
    message = daemon.cli.error("reshard", large, tmp_path / "out", "--mesh=2", "--layout=a=S0")
    assert "File too large" in message
    assert rank_files(tmp_path) == [large]


@pytest.fixture
def start():
    """Starts one of the programs, and ends it with the test."""
    processes = []

    def run(program, daemon, *words):
        command = [BUILD_DIR / program, *words, f"--server={daemon.address}"]
        environment = {**os.environ, "UCX_NET_DEVICES": "lo"}
        processes.append(
            subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)
        )
        return processes[-1]

    yield run
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def crew(start_daemon, start, tmp_path):
    """A daemon, and two registered workers that may use the test's folder."""
    daemon = start_daemon()
    options = ["--group=crew", f"--allow={tmp_path}"]
    workers = [start("shardplan-worker", daemon, *options) for _ in range(2)]
    wait_until(lambda: len(daemon.status().workers) == 2, "the workers")
    return daemon, workers


ON_CREW = ["--group=crew", "--mesh=2x2", "--layout=*=RS1"]


@pytest.mark.parametrize(
    ("victim", "how"),
    [("command", signal.SIGINT), ("command", signal.SIGKILL), ("worker", signal.SIGKILL)],
)
def test_an_interrupted_run_leaves_no_output_and_the_next_works(
    crew, start, tensors, source, tmp_path, victim, how
):
    daemon, workers = crew
    workers[0].send_signal(signal.SIGSTOP)
    command = start("shardplan", daemon, "reshard", source, tmp_path / "out", *ON_CREW)
    wait_until(lambda: all(worker.job for worker in daemon.status().workers), "the job")

    (command if victim == "command" else workers[0]).send_signal(how)
    message = command.communicate()[1]
    assert command.returncode == (-how if victim == "command" else 1)
    assert victim == "command" or str(workers[0].pid) in message
    assert not (tmp_path / "out").exists()
    assert (victim, how) == ("command", signal.SIGKILL) or rank_files(tmp_path) == [source]

    workers[0].send_signal(signal.SIGCONT)
    daemon.cli("reshard", source, tmp_path / "out", *ON_CREW)
    assert rank_files(tmp_path) == [source, tmp_path / "out"]
    assert_same_bits(load_with_dcp(tmp_path / "out"), tensors)


def test_registered_workers_keep_to_their_folders(crew, source, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    assert str(elsewhere) in crew[0].cli.error("reshard", source, elsewhere / "out", *ON_CREW)
    assert rank_files(elsewhere) == []

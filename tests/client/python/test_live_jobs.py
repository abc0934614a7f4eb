"""Jobs over the tensors of running ranks: checkpoints, progress, cancelling, and faults."""

import collections
import contextlib
import ctypes
import os
import random
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import Ranks, device_mesh
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import shardplan
from null_gpu import counting
from shardplan.layout import Layout
from shardplan.transport.ucx import connections
from shardplan.transport.ucx.engine import Engine
from shardplan.transport.ucx.held import Held
from support.programs import Daemon, wait_until

ROUNDS = 40 if os.environ.get("SHARDPLAN_THOROUGH") else 5


def sharded(whole, mesh, placements):
    return distribute_tensor(whole, mesh, placements, src_data_rank=None)


def random_placements(dice, whole, mesh):
    if whole.ndim and mesh.ndim == 2 and len(whole) % 4 == 0 and dice.random() < 0.4:
        return Layout.parse("S10" + "R" * (whole.ndim - 1)).to_placements(mesh.shape)
    return [dice.choice([Replicate(), *map(Shard, range(whole.ndim))]) for _ in mesh.shape]


def as_terms(dice, tensor):
    """The same values, with some replicated axes made partial."""
    mesh, terms, placements = tensor.device_mesh, tensor.to_local(), list(tensor.placements)
    for axis, size in enumerate(mesh.shape):
        if placements[axis].is_replicate() and tensor.dtype != torch.bool and dice.random() < 0.3:
            placements[axis] = Partial()
            terms = torch.ones_like(terms) if mesh.get_local_rank(axis) else terms - (size - 1)
    return DTensor.from_local(terms, mesh, placements, shape=tensor.shape, stride=tensor.stride())


def save_and_load_at_random(folder, seed):
    dice, wholes = random.Random(seed), {}
    for index in range(8):
        shape = [dice.choice([0, 1, 2, 5, 8, 8, 13, 700]) for _ in range(dice.randint(0, 2))]
        dtype = dice.choice([torch.float64, torch.bfloat16, torch.int8, torch.bool])
        values = torch.randint(20, shape, generator=torch.manual_seed(seed + index))
        wholes[f"t{index}"] = values.to(dtype)
    before, after = (device_mesh(dice.choice([(4,), (2, 2), (1, 4)])) for _ in range(2))
    state = {
        key: as_terms(dice, sharded(whole, before, random_placements(dice, whole, before)))
        for key, whole in wholes.items()
    }
    path = folder / ("whole.safetensors" if seed % 3 == 2 else "parts")
    shardplan.save_checkpoint(state, path, before).wait()
    wanted = {
        key: sharded(whole.to(dice.choice([whole.dtype, torch.float32])), after, placements)
        for key, whole in wholes.items()
        for placements in [random_placements(dice, whole, after)]
    }
    loaded = {key: torch.full_like(tensor, 99) for key, tensor in wanted.items()}
    shardplan.load_checkpoint(loaded, path, after)
    for key, tensor in loaded.items():
        assert torch.equal(tensor.to_local(), wanted[key].to_local()), (seed, state[key], tensor)
    return path, {key: (whole.dtype, whole.shape, whole.tolist()) for key, whole in wholes.items()}


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_a_checkpoint_goes_from_any_layouts_to_any_others(ranks, cli, tmp_path, seed):
    path, wholes = ranks.run(save_and_load_at_random, tmp_path, seed)[0]
    assert os.listdir(tmp_path) == [path.name]
    if path.is_dir():
        cli("reshard", path, path := tmp_path / "whole.safetensors", "--mesh", "1")
    assert {k: (v.dtype, v.shape, v.tolist()) for k, v in load_file(path).items()} == wholes


def exchange_with_pytorch(folder):
    mesh, whole = device_mesh((2, 2)), torch.arange(600 * 700.0).reshape(600, 700)
    ours = {"w": sharded(whole, mesh, [Replicate(), Shard(1)]), "b": whole[0]}
    shardplan.save_checkpoint(ours, folder / "ours", mesh).wait()
    assert sum(f.stat().st_size for f in (folder / "ours").iterdir()) < 1.01 * whole.nbytes
    theirs = {"w": sharded(0 * whole, mesh, [Shard(0), Shard(0)]), "b": torch.zeros(700)}
    dcp.load(theirs, storage_reader=dcp.HuggingFaceStorageReader(str(folder / "ours")))
    writer = dcp.HuggingFaceStorageWriter(str(folder / "theirs"), save_distributed=True)
    dcp.save(theirs, storage_writer=writer)
    back = {"w": torch.zeros(700, 600).t(), "b": torch.nn.Parameter(torch.zeros(700))}
    shardplan.load_checkpoint(back, folder / "theirs", mesh)
    assert torch.equal(back["w"], whole) and torch.equal(back["b"], whole[0])


def test_pytorch_reads_our_checkpoints_and_we_read_its(ranks, tmp_path):
    ranks.run(exchange_with_pytorch, tmp_path)


def trainer(mesh, dim):
    torch.manual_seed(dim)
    weight = torch.nn.Parameter(sharded(torch.randn(6, 5), mesh, [Shard(dim)]))
    optimizer = torch.optim.AdamW([weight], lr=0.1 + dim)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2 + 5 * dim])

    def step():
        weight.grad = weight.detach().sin()
        optimizer.step()
        scheduler.step()
        return weight.detach().full_tensor()

    step()
    state = {"w": weight, "optim": optimizer.state_dict(), "schedule": scheduler.state_dict()}
    return step, state, optimizer, scheduler


@contextlib.contextmanager
def held_up(ranks=(0, 1, 2, 3)):
    """The jobs of these ranks move nothing until the block's end."""
    gate, run = threading.Event(), Held.run

    def late(*arguments):
        if dist.get_rank() in ranks:
            assert gate.wait(120)
        run(*arguments)

    with mock.patch.object(Held, "run", late):
        try:
            yield
        finally:
            gate.set()


def train_on_and_resume(path):
    mesh = device_mesh((2,))
    step, state, _, _ = trainer(mesh, 0)
    with held_up():
        job = shardplan.save_checkpoint({**state, "best": (float("inf"), None)}, path, mesh)
        expected = [step(), step()]
        wait_until(lambda: job.id)
        assert not job.done() and not path.exists()
        dist.barrier()
    job.wait()
    assert job.done_bytes == job.total_bytes == 3 * 6 * 5 * 4 + 4

    step, state, optimizer, scheduler = trainer(mesh, 1)
    state["best"] = None
    shardplan.load_checkpoint(state, path, mesh)
    optimizer.load_state_dict(state["optim"])
    scheduler.load_state_dict(state["schedule"])
    assert state["best"] == (float("inf"), None)
    assert scheduler.milestones == collections.Counter([2])
    torch.testing.assert_close([step(), step()], expected, rtol=0, atol=1e-6)


def test_training_goes_on_during_a_save_and_resumes_from_its_moment(pair, tmp_path):
    pair.run(train_on_and_resume, tmp_path / "new" / "step 1")


def resume_under_another_plan(path):
    mesh, batch = device_mesh((2,)), torch.randn(4, 8, generator=torch.manual_seed(0))

    def begin(baseline):
        layers = torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 8)
        model = shardplan.parallelize(
            torch.nn.Sequential(*layers), (batch,), mesh, baseline=baseline
        )
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)

        def step():
            model(batch).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            return {key: tensor.full_tensor() for key, tensor in model.state_dict().items()}

        return model, optimizer, step

    model, optimizer, step = begin("fsdp")
    step()
    weights, moments = get_state_dict(model, optimizer)
    shardplan.save_checkpoint({"model": weights, "optim": moments}, path, mesh)
    expected = step()
    model, optimizer, step = begin("ddp")
    state = dict(zip(["model", "optim"], get_state_dict(model, optimizer), strict=True))
    shardplan.load_checkpoint(state, path, mesh)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
    )
    torch.testing.assert_close(step(), expected)


def test_a_parallelized_model_resumes_under_another_plan(pair, tmp_path):
    pair.run(resume_under_another_plan, tmp_path / "saved")


def save_three_at_once(folder):
    weight, places, folder = torch.zeros(1 << 18), [], folder / str(dist.get_rank())
    with held_up():
        jobs = [shardplan.save_checkpoint({"w": weight.add_(1)}, folder / name) for name in "ab"]
        places += [job._attendance._part.held.locals["w"].data_ptr() for job in jobs]
    jobs[1].wait()
    with held_up():
        jobs.append(shardplan.save_checkpoint({"w": weight.add_(1)}, folder / "c"))
        assert jobs[0].done() and jobs[2]._attendance._part.held.locals["w"].data_ptr() in places
    for value, name in enumerate("abc", 1):
        shardplan.load_checkpoint({"w": weight}, folder / name)
        assert (weight == value).all()


def test_saves_overlap_and_reuse_only_the_snapshots_of_those_that_ended(pair, tmp_path):
    pair.run(save_three_at_once, tmp_path)


def refuse_what_does_not_fit(folder):
    mesh, rank, ones = device_mesh((2,)), dist.get_rank(), torch.ones(4)
    shardplan.save_checkpoint({"w": ones}, kept := folder / "kept", mesh).wait()
    for state, path, cause in [
        ({"w": 2 * ones}, kept, "already exists"),
        ({"w": torch.ones(4 + rank)}, folder / "a", "ranks 0 and 1 differ"),
        ({"w": ones, "seed": rank}, folder / "a", "ranks 0 and 1 differ"),
        ({"w": ones}, folder / f"a{rank}", "ranks 0 and 1 differ"),
        ({"w": ones.to(torch.complex128)}, folder / "a", "'w': safetensors cannot store"),
        ({"w": ones, "when": object()}, folder / "a", "'when' has a object"),
        ({"w": {"x": ones}, "w.x": ones}, folder / "a", "both called 'w.x'"),
    ]:
        with pytest.raises(shardplan.ShardplanError, match=cause), mock.patch("warnings.warn"):
            shardplan.save_checkpoint(state, path, mesh).wait()
    target = torch.zeros(4)
    for state, path, cause in [
        ({"w": target, "v": torch.zeros(4)}, kept, "has no 'v'"),
        ({"w": target, "step": 0}, kept, "has no 'step'"),
        ({"w": target[:3]}, kept, r"'w' is \[4\] in .*, and \[3\] here"),
        ({"w": target}, folder / "none", "No such file"),
        ({"w": target, "v": target.clone() if rank else target}, kept, "tied .* on rank 0"),
    ]:
        with pytest.raises(shardplan.InputError, match=cause):
            shardplan.load_checkpoint(state, path, mesh)
        assert not target.any() or "tied" in cause
    shardplan.load_checkpoint({"w": target, "tied": target}, kept, mesh)
    assert torch.equal(target, ones)
    assert os.listdir(folder) == ["kept"]


def test_what_does_not_fit_is_refused_on_every_rank(pair, tmp_path):
    pair.run(refuse_what_does_not_fit, tmp_path)


def save_slices(folder):
    mesh = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("dp", "tp"))
    other = DeviceMesh("cpu", [[0, 2], [1, 3]], mesh_dim_names=("dp", "tp"))
    whole = torch.arange(4.0)
    for own in (other, other["tp"]):
        state = {"w": sharded(whole, own, [Shard(0)] * own.ndim)}
        with pytest.raises(shardplan.InputError, match="a named slice of"):
            shardplan.save_checkpoint(state, folder / "refused", mesh)
    state = {axis: sharded(whole, mesh[axis], [Shard(0)]) for axis in ("dp", "tp")}
    shardplan.save_checkpoint(state, folder / "whole.safetensors", mesh).wait()
    assert all(torch.equal(load_file(folder / "whole.safetensors")[axis], whole) for axis in state)


def test_a_slice_of_a_mesh_has_its_ranks_and_not_just_its_names(ranks, tmp_path):
    ranks.run(save_slices, tmp_path)


def test_a_file_behind_links_loads_in_inference_mode(daemon, tmp_path):
    (tmp_path / "blobs").mkdir(), (tmp_path / "snapshot").mkdir()
    save_file({"w": torch.arange(4.0)}, tmp_path / "blobs/1")
    (tmp_path / "snapshot/model.safetensors").symlink_to("../blobs/1")
    with torch.inference_mode():
        state = {"w": torch.zeros(4, dtype=torch.bfloat16)}
        shardplan.load_checkpoint(state, tmp_path / "snapshot", server=daemon.address)
    assert state["w"].tolist() == [0, 1, 2, 3]


def test_a_failed_save_that_nobody_waits_for_warns(daemon, tmp_path):
    (tmp_path / "other").touch()
    with pytest.warns(UserWarning, match="already exists"):
        wait_until(
            shardplan.save_checkpoint({"w": torch.ones(1)}, tmp_path, server=daemon.address).done
        )


def shardplan_command(*arguments):
    return subprocess.check_output(["shardplan", *map(str, arguments)], text=True)


def cancel_saves(folder):
    mesh, rank = device_mesh((2,)), dist.get_rank()
    state = {"w": sharded(torch.ones(1024, 512), mesh, [Shard(0)])}
    with held_up([1]):
        job = shardplan.save_checkpoint(state, folder / "a", mesh)
        job._is_awaited = True
        wait_until(lambda: job.done_bytes == 1 << 20)
        assert job.total_bytes == 2 << 20
        dist.barrier()
        if rank == 0:
            assert f"save {folder}/a" in shardplan_command("status")
            shardplan_command("cancel", job.id)
        dist.barrier()
    with pytest.raises(shardplan.ShardplanError, match="cancelled by"):
        job.wait()
    with held_up(), mock.patch("warnings.warn"):
        job = shardplan.save_checkpoint(state, folder / "a", mesh)
        job._is_awaited = True
        if rank == 1:
            job.cancel()
        dist.barrier()
    with pytest.raises(shardplan.ShardplanError, match=r"rank 1 of .* cancelled the job"):
        job.wait()
    dist.barrier()
    assert os.listdir(folder) == []
    dist.barrier()
    shardplan.save_checkpoint(state, folder / "a", mesh).wait()


def test_a_cancelled_save_leaves_nothing_and_the_next_one_works(pair, tmp_path):
    pair.run(cancel_saves, tmp_path)


def outwait_a_stuck_rank(folder):
    mesh = device_mesh((2,))
    with held_up([1]), mock.patch("warnings.warn"):
        timeout = 120 if dist.get_rank() else 2
        job = shardplan.save_checkpoint({"w": torch.ones(2)}, folder / "a", mesh, timeout=timeout)
        if dist.get_rank() == 0:
            with pytest.raises(shardplan.ShardplanError, match="within 2 s"):
                job.wait()
        job._is_awaited = True
        dist.barrier()
        job.cancel()
    with pytest.raises(shardplan.ShardplanError):
        job.wait()


def test_a_rank_that_is_stuck_fails_a_save_at_its_timeout(pair, tmp_path):
    pair.run(outwait_a_stuck_rank, tmp_path)
    assert os.listdir(tmp_path) == []


def interrupt_a_send():
    state, seen = {"w": torch.full((300_000,), float(dist.get_rank()))}, []
    move = shardplan.receive_state_dict if dist.get_rank() else shardplan.send_state_dict
    run = Held.run

    def interrupt(job):
        if job.total_bytes and dist.get_rank() == 1:
            raise KeyboardInterrupt

    def send_late(held, engine, batch):
        if not held.is_target:
            wait_until(lambda: "send halted" not in shardplan_command("status"))
        run(held, engine, batch)

    ending = KeyboardInterrupt if dist.get_rank() else shardplan.ShardplanError
    with mock.patch.object(Held, "run", send_late), pytest.raises(ending):
        move(state, name="halted", progress=interrupt)
    move(state, name="halted", progress=lambda job: seen.append((job.done_bytes, job.total_bytes)))
    assert seen[-1] == (1_200_000, 1_200_000) and not state["w"].any()


def test_a_send_reports_progress_and_an_interrupt_ends_it_on_both_sides(pair):
    pair.run(interrupt_a_send)


def repeat_transfers(folder):
    senders, receivers, rank = DeviceMesh("cpu", [0, 1]), DeviceMesh("cpu", [2, 3]), dist.get_rank()
    counts = []

    @contextlib.contextmanager
    def counted():
        with (
            mock.patch.object(Engine, "connect", autospec=True, side_effect=Engine.connect) as made,
            mock.patch.object(Engine, "prepare", autospec=True, side_effect=Engine.prepare) as cut,
            mock.patch.object(shardplan.daemon, "call", wraps=shardplan.daemon.call) as asked,
        ):
            yield
        counts.append((made.call_count, cut.call_count, asked.call_count))

    for version, rows in enumerate([6, 6, 8, 8, 8]):
        whole = torch.arange(rows * 3.0).reshape(rows, 3) + version
        if version == 3 and rank == 3:  # as if it had been started anew
            while connections._kept:
                connections._kept.popitem()[1].engine.close()
        with counted():
            if rank < 2:
                state = {"w": sharded(whole, senders, [Shard(0)])}
                shardplan.send_state_dict(state, senders, name="again")
            else:
                state = {"w": torch.zeros_like(whole)}
                shardplan.receive_state_dict(state, receivers, name="again")
                assert torch.equal(state["w"], whole)
    for version in range(2):
        with counted():
            shardplan.save_checkpoint({"w": whole}, folder / str(version), device_mesh((4,))).wait()
    return counts


def test_a_repeated_transfer_keeps_its_engines_and_lists_while_its_ranks_stay(ranks, tmp_path):
    for counts in ranks.run(repeat_transfers, tmp_path):
        assert counts[:5] == [(1, 1, 1), (0, 0, 0), (0, 1, 1), (1, 1, 0), (0, 0, 0)]
        assert counts[-1] == (0, 0, 0)


def begin_saving_forever(path, stuck):
    """Leaves the cause of its end in a file."""
    if dist.get_rank() == stuck:
        mock.patch.object(Held, "run", lambda *_: threading.Event().wait()).start()
    mesh = device_mesh((2,))
    job = shardplan.save_checkpoint({"w": sharded(torch.ones(8), mesh, [Shard(0)])}, path, mesh)

    def note_the_end():
        with pytest.raises(shardplan.ShardplanError) as caught:
            job.wait()
        (path.parent.parent / "cause").write_text(str(caught.value))

    threading.Thread(target=note_the_end).start()
    wait_until(lambda: job.done_bytes)
    return os.getpid()


@pytest.mark.parametrize("victim", ["0", "1", "daemon"])
def test_a_death_fails_a_save_and_leaves_what_was_stored(tmp_path, victim):
    (saves := tmp_path / "saves").mkdir()
    with Daemon() as daemon, Ranks(2, {"SHARDPLAN_SERVER": daemon.address}) as pair:
        state = {"w": torch.arange(8.0)}
        shardplan.save_checkpoint(state, saves / "old.safetensors", server=daemon.address).wait()
        pids = pair.run(begin_saving_forever, saves / "new", 0 if victim == "0" else 1)
        os.kill(daemon.process.pid if victim == "daemon" else pids[int(victim)], signal.SIGKILL)
        cause = wait_until(
            lambda: (tmp_path / "cause").exists() and (tmp_path / "cause").read_text()
        )
    assert ("cannot reach the daemon" if victim == "daemon" else "died") in cause
    assert os.listdir(saves) == ["old.safetensors"]
    assert torch.equal(load_file(saves / "old.safetensors")["w"], state["w"])


def fill_a_disk(folder, address):
    """In a mount namespace of this thread's own, which the jobs' threads inherit."""
    clone_newns, ms_rec_private, libc = 0x20000, 0x44000, ctypes.CDLL(None)
    if (
        libc.unshare(clone_newns)
        or libc.mount(None, b"/", None, ctypes.c_ulong(ms_rec_private), None)
        or libc.mount(b"tmpfs", bytes(folder), b"tmpfs", ctypes.c_ulong(0), b"size=3m")
    ):
        return False
    state, prepare = {"w": torch.rand(1 << 18)}, Engine.assigned

    def save(name):
        shardplan.save_checkpoint(state, folder / name, server=address).wait()

    def once_it_is_full(*arguments):
        (folder / "filler").write_bytes(bytes(3 << 19))
        return prepare(*arguments)

    save("old")
    with mock.patch("warnings.warn"):
        for filling in (
            mock.patch.object(Engine, "assigned", once_it_is_full),
            contextlib.nullcontext(),
        ):
            with filling, pytest.raises(shardplan.ShardplanError, match=r"[Nn]o space left"):
                save("new")
    assert sorted(os.listdir(folder)) == ["filler", "old"]
    assert torch.equal(load_file(folder / "old/model.safetensors")["w"], state["w"])
    (folder / "filler").unlink()
    save("new")
    return True


def test_a_full_disk_fails_a_save_and_leaves_what_was_stored(daemon, tmp_path):
    with ThreadPoolExecutor(1) as thread:
        if not thread.submit(fill_a_disk, tmp_path, daemon.address).result():
            pytest.skip("this user cannot mount a file system")


def save_from_a_gpu(path):
    state = {"w": torch.ones(512, 512, device="cuda").t(), "step": torch.tensor(3.0)}
    gate, find = threading.Event(), shardplan.daemon.find_address
    shardplan.daemon.find_address = lambda server: gate.wait() and find(server)
    with counting() as work:
        job = shardplan.save_checkpoint(state, path)
    gate.set()
    job.wait()
    return work.syncs


def test_a_save_from_a_gpu_only_queues_its_copies(null_gpu, tmp_path):
    assert null_gpu.run(save_from_a_gpu, tmp_path / "one.safetensors") == 0
    saved = load_file(tmp_path / "one.safetensors")
    assert (saved["w"].shape, saved["step"]) == ((512, 512), 3)

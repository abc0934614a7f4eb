"""Jobs, on a real daemon and real workers."""

import os
import queue
import random
import signal
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc import StatusCode

from support.programs import BUILD_DIR, messages, wait_until
from support.workers import Workers

pb = messages()
HEADER = b"header"
MIB = 1 << 20


@pytest.fixture
def daemon(start_daemon):
    return start_daemon()


@pytest.fixture
def workers(daemon):
    with Workers(daemon) as running:
        yield running


class Reshard:
    """A job under construction: a file for each shard, and what the outputs must hold."""

    def __init__(self, folder, **fields):
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        self.job = pb.Job(description="a test", **fields)
        self.expected = {}

    def add_shard(self, shard, values, output):
        path = self.folder / f"{'out' if output else 'in'}{len(self.job.files)}"
        contents = HEADER + values.tobytes()
        shard.span.file, shard.span.offset = len(self.job.files), len(HEADER)
        file = self.job.files.add(path=str(path), size=len(contents))
        if output:
            file.output, file.rank, file.header = True, shard.rank, HEADER
            self.expected[path] = contents
        else:
            path.write_bytes(contents)

    def add_change(self, daemon, whole, source, target):
        """`source` and `target` are a mesh, and for each of its axes a dimension, None or "sum"."""
        fields = {"from": notation(source[1], whole.ndim), "to": notation(target[1], whole.ndim)}
        change = pb.LayoutChange(
            shape=whole.shape, dtype=whole.dtype.name, mesh=source[0], to_mesh=target[0], **fields
        )
        listed = daemon.call("Router/ListTransfers", pb.TransfersRequest(changes=[change]))
        sources, targets = shards_of(whole, *source), shards_of(whole, *target)
        for index, shard in enumerate(listed.tensors[0].shards):
            self.add_shard(shard, [*sources, *targets][index], output=index >= len(sources))
        self.job.batch.tensors.extend(listed.tensors)
        return self

    def add_copies(self, ranks, rounds):
        """Each rank sends a MiB to the next, `rounds` times."""
        tensor = self.job.batch.tensors.add(name="ring", dtype="uint8")
        values = np.random.default_rng(0).integers(256, size=MIB, dtype=np.uint8)
        for rank in range(ranks):
            self.add_shard(tensor.shards.add(rank=rank, shape=[MIB]), values, False)
            self.add_shard(tensor.shards.add(rank=(rank + 1) % ranks, shape=[MIB]), values, True)
            box = pb.BoxTransfer(
                source=2 * rank,
                target=2 * rank + 1,
                source_offset=[0],
                target_offset=[0],
                size=[MIB],
            )
            tensor.transfers.extend([box] * rounds)
        return self

    def run(self, daemon):
        *_, last = daemon.call("Transfers/RunJob", self.job)
        assert last.state == pb.JobStatus.DONE
        assert last.done_bytes == last.total_bytes
        assert {path: path.read_bytes() for path in self.outputs} == self.expected
        return last

    def fail(self, daemon, code):
        return self.failure(daemon.call("Transfers/RunJob", self.job), code)

    def failure(self, statuses, code):
        with pytest.raises(grpc.RpcError) as caught:
            for status in statuses:
                assert status.state != pb.JobStatus.DONE
        assert caught.value.code() == code, caught.value.details()
        assert self.outputs == []
        return caught.value.details()

    def start(self, daemon):
        """The job's statuses, once data moves, and the latest of them."""
        statuses = daemon.call("Transfers/RunJob", self.job)
        return statuses, next(status for status in statuses if status.done_bytes)

    @property
    def outputs(self):
        return sorted(self.folder.glob("out*"))


def short_job(folder, ranks=3, **fields):
    return Reshard(folder, **fields).add_copies(ranks, 1)


def long_job(folder, ranks=3, **fields):
    return Reshard(folder, **fields).add_copies(ranks, 30_000)


def notation(placements, dims):
    def axes(wanted):
        return "".join(str(axis) for axis, each in enumerate(placements) if each == wanted)

    splits = "".join(f"S{axes(dim)}" if axes(dim) else "R" for dim in range(dims))
    return splits + (f"+P{axes('sum')}" if axes("sum") else "")


def shards_of(whole, mesh, placements):
    shards = [whole]
    for size, dim in zip(mesh, placements, strict=True):
        shards = [part for shard in shards for part in cut(shard, size, dim)]
    return shards


def cut(values, size, dim):
    if dim is None:
        return [values] * size
    if dim == "sum":
        return [values - (size - 1)] + [np.ones_like(values)] * (size - 1)
    chunk = -(-values.shape[dim] // size)
    return np.split(values, [chunk * part for part in range(1, size)], dim)


def random_job(daemon, folder, seed, **fields):
    dice, made = random.Random(seed), Reshard(folder, **fields)
    for _ in range(8):
        shape = [dice.choice([1, 2, 5, 12, 33]) for _ in range(dice.randint(0, 2))]
        shape.insert(dice.randint(0, len(shape)), dice.choice([0, 3, 7, 1100]))
        dtype = dice.choice(["int8", "float16", "float32", "int64", "complex128"])
        whole = np.random.default_rng(seed).integers(100, size=shape).astype(dtype)
        meshes = [dice.choice([[1], [2], [3], [8], [2, 2], [2, 3], [2, 2, 2]]) for _ in range(2)]
        choices = [None, *range(len(shape))]
        source = meshes[0], [dice.choice([*choices, "sum"]) for _ in meshes[0]]
        made.add_change(
            daemon, whole, source, (meshes[1], [dice.choice(choices) for _ in meshes[1]])
        )
    return made


@pytest.mark.parametrize("transport", ["sm", "tcp"])
def test_random_jobs_equal_the_reference(daemon, workers, tmp_path, transport):
    workers.start(8, "--allow", tmp_path, UCX_TLS=transport)
    for count in (1, 2, 3, 8):
        assert random_job(daemon, tmp_path, count, workers=count).run(daemon).workers == count
    assert daemon.status().jobs_done == 4


def test_the_daemon_starts_workers_for_its_own_user_and_ends_them(daemon, tmp_path):
    assert random_job(daemon, tmp_path, 0, workers=3).run(daemon).workers == 3
    children = Path(f"/proc/{daemon.process.pid}/task/{daemon.process.pid}/children")
    wait_until(lambda: not daemon.status().workers and not children.read_text())


def many_small_boxes(folder, count=30_000):
    made = Reshard(folder)
    tensor = made.job.batch.tensors.add(name="bytes", dtype="uint8")
    values = np.random.default_rng(0).integers(256, size=count, dtype=np.uint8)
    made.add_shard(tensor.shards.add(rank=0, shape=[count]), values, False)
    made.add_shard(tensor.shards.add(rank=1, shape=[count]), values[::-1], True)
    for at in range(count):
        tensor.transfers.add(target=1, source_offset=[at], target_offset=[count - 1 - at], size=[1])
    return made


def test_a_job_too_large_to_split_on_the_loop_runs_or_is_left(daemon, workers, tmp_path):
    workers.start(2, "--allow", tmp_path)
    abandoned = many_small_boxes(tmp_path)
    for waits in (False, True):
        statuses = daemon.call("Transfers/RunJob", abandoned.job)
        if waits:
            next(statuses)
        statuses.cancel()
    wait_until(lambda: not any(w.job for w in daemon.status().workers) and not daemon.status().jobs)
    many_small_boxes(tmp_path).run(daemon)


def test_a_caller_over_tcp_gets_no_local_workers(start_daemon, tmp_path):
    daemon = start_daemon("--grant", "anyone: all", listen="127.0.0.1:0")
    assert "--allow FOLDER" in short_job(tmp_path).fail(daemon, StatusCode.NOT_FOUND)


def test_jobs_and_workers_need_their_rights(start_daemon, tmp_path):
    daemon = start_daemon(listen="127.0.0.1:0")
    short_job(tmp_path).fail(daemon, StatusCode.PERMISSION_DENIED)
    command = [BUILD_DIR / "shardplan-worker", "--server", daemon.address]
    refused = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert refused.returncode == 1
    assert "workers" in refused.stderr


def in_namespace(holder, *command):
    return ["nsenter", f"--target={holder.pid}", "--net", *command]


def test_a_job_crosses_two_network_namespaces(daemon, workers, tmp_path):
    if subprocess.run(["unshare", "--net", "--mount", "true"]).returncode:
        pytest.skip("this user cannot create namespaces")
    with ExitStack() as stack:
        holders = [
            stack.enter_context(
                subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
            )
            for _ in range(2)
        ]
        wait_until(lambda: all(Path(f"/proc/{h.pid}/comm").read_text() == "cat\n" for h in holders))
        pair = f"ip link add wire type veth peer name wire netns {holders[1].pid}"
        if subprocess.run(in_namespace(holders[0], *pair.split())).returncode:
            pytest.skip("this kernel has no veth devices")
        for number, holder in enumerate(holders, 1):
            setup = f"ip address add 192.0.2.{number}/24 dev wire && ip link set wire up"
            subprocess.run(in_namespace(holder, "sh", "-c", setup), check=True)
        for holder in holders:
            show = in_namespace(holder, "ip", "link", "show", "wire")
            wait_until(lambda show=show: b"state UP" in subprocess.check_output(show))
            # UCX finds its devices in /sys.
            enter = [
                "unshare",
                "--mount",
                "sh",
                "-c",
                'mount -t sysfs sysfs /sys && exec "$@"',
                "-",
            ]
            wrapper = in_namespace(holder, *enter)
            workers.start(
                1, "--allow", tmp_path, wrapper=wrapper, UCX_TLS="tcp", UCX_NET_DEVICES="wire"
            )
        assert random_job(daemon, tmp_path, 5).add_copies(2, 4).run(daemon).workers == 2
        counters = Path(f"/proc/{holders[0].pid}/net/dev").read_text().split("wire:")[1].split()
        assert int(counters[0]) > 4 * MIB


@pytest.mark.parametrize("transport", ["sm", "tcp"])
def test_a_killed_worker_fails_the_job_and_the_next_one_runs(daemon, workers, tmp_path, transport):
    _, victim, _ = workers.start(3, "--allow", tmp_path, UCX_TLS=transport)
    job = long_job(tmp_path)
    statuses, _ = job.start(daemon)
    victim.kill()
    assert f"(pid {victim.pid} on " in job.failure(statuses, StatusCode.ABORTED)
    assert short_job(tmp_path).run(daemon).workers == 2
    assert (daemon.status().jobs_done, daemon.status().jobs_failed) == (1, 1)


def test_a_killed_local_worker_fails_the_job(daemon, tmp_path):
    job = long_job(tmp_path, workers=2)
    statuses, _ = job.start(daemon)
    victim = daemon.status().workers[0].pid
    os.kill(victim, signal.SIGKILL)
    assert f"pid {victim} " in job.failure(statuses, StatusCode.ABORTED)
    short_job(tmp_path).run(daemon)


def test_a_stopped_worker_fails_the_job_at_its_deadline(daemon, workers, tmp_path):
    _, victim, _ = workers.start(3, "--allow", tmp_path)
    job = long_job(tmp_path, deadline_seconds=2)
    statuses = daemon.call("Transfers/RunJob", job.job)
    next(status for status in statuses if status.workers)
    victim.send_signal(signal.SIGSTOP)
    cause = job.failure(statuses, StatusCode.DEADLINE_EXCEEDED)
    assert f"(pid {victim.pid} on " in cause
    assert "is stopped" in cause and "deadline of 2 s" in cause
    wait_until(lambda: sum(worker.job > 0 for worker in daemon.status().workers) == 1)
    assert short_job(tmp_path).run(daemon).workers == 2

    victim.send_signal(signal.SIGCONT)
    wait_until(lambda: not any(worker.job for worker in daemon.status().workers))
    assert short_job(tmp_path).run(daemon).workers == 3
    assert job.outputs == []


def test_a_job_does_not_wait_for_a_worker_that_is_stuck_in_the_last(daemon, workers, tmp_path):
    (victim,) = workers.start(1, "--allow", tmp_path)
    victim.send_signal(signal.SIGSTOP)
    short_job(tmp_path, deadline_seconds=0.1).fail(daemon, StatusCode.DEADLINE_EXCEEDED)
    short_job(tmp_path).run(daemon)


def test_jobs_show_in_status_queue_and_can_be_cancelled(daemon, workers, tmp_path):
    workers.start(2, "--allow", tmp_path, "--group", "io")
    first, second = long_job(tmp_path, group="io"), long_job(tmp_path, group="io")
    statuses, running = first.start(daemon)
    queued = daemon.call("Transfers/RunJob", second.job)
    assert next(queued).state == pb.JobStatus.QUEUED
    shown = daemon.cli.json("status")
    assert [job["state"] for job in shown["jobs"]] == ["RUNNING", "QUEUED"]
    assert [worker["job"] for worker in shown["workers"]] == [running.id] * 2
    late = short_job(tmp_path, group="io", deadline_seconds=0.05)
    assert "no idle worker" in late.fail(daemon, StatusCode.DEADLINE_EXCEEDED)

    daemon.call("Transfers/CancelJob", pb.CancelJobRequest(id=running.id))
    assert "cancelled by" in first.failure(statuses, StatusCode.CANCELLED)
    with pytest.raises(grpc.RpcError, match="neither queued nor running"):
        daemon.call("Transfers/CancelJob", pb.CancelJobRequest(id=running.id))

    next(status for status in queued if status.done_bytes)
    queued.cancel()
    short_job(tmp_path, group="io").run(daemon)
    assert second.outputs == []


def test_workers_register_again_after_the_daemon_dies(daemon, workers, tmp_path):
    started = workers.start(2, "--allow", tmp_path)
    job = long_job(tmp_path)
    statuses, _ = job.start(daemon)
    daemon.process.kill()
    job.failure(statuses, StatusCode.UNAVAILABLE)
    for restart in (lambda: (daemon.kill(), daemon.start()), daemon.restart):
        restart()
        wait_until(lambda: all(map(workers.is_registered, started)))
        assert short_job(tmp_path, group="default").run(daemon).workers == 2


def test_workers_keep_to_their_folders(daemon, workers, tmp_path):
    allowed, beside = tmp_path / "data", tmp_path / "data2"
    allowed.mkdir(), beside.mkdir()
    (allowed / "link").symlink_to(beside)
    (beside / "secret").write_bytes(bytes(len(HEADER) + MIB))
    workers.start(2, "--allow", allowed)
    for folder in (beside, allowed / "link", allowed / ".." / "data2"):
        for index, name in enumerate(["secret", "new"]):
            job = short_job(allowed, group="default")
            job.job.files[index].path = str(folder / name)
            assert "outside the worker's folders" in job.fail(daemon, StatusCode.PERMISSION_DENIED)
    assert [path.name for path in beside.iterdir()] == ["secret"]


def test_bad_files_get_clear_errors(daemon, workers, tmp_path):
    workers.start(2, "--allow", tmp_path)
    job = short_job(tmp_path)
    source = job.folder / "in2"
    os.truncate(source, 100)
    assert f"{source} has 100 bytes" in job.fail(daemon, StatusCode.DATA_LOSS)
    source.unlink()
    assert f"{source}: No such file" in job.fail(daemon, StatusCode.NOT_FOUND)
    os.mkfifo(source)
    assert "not a regular file" in job.fail(daemon, StatusCode.INVALID_ARGUMENT)

    job = short_job(tmp_path)
    job.job.files[1].path = job.job.files[0].path
    assert "exists already" in job.fail(daemon, StatusCode.ALREADY_EXISTS)

    job = long_job(tmp_path)
    statuses, _ = job.start(daemon)
    os.truncate(job.folder / "in2", 100)
    assert "in2 is cut off" in job.failure(statuses, StatusCode.DATA_LOSS)


def test_a_failure_names_its_cause_even_if_a_bystander_reports_and_ends_first(daemon, tmp_path):
    outboxes, commands = [queue.SimpleQueue(), queue.SimpleQueue()], []
    try:
        for outbox in outboxes:
            registration = pb.Registration(peer=pb.Peer(host="h"), folders=[str(tmp_path)])
            outbox.put(pb.WorkerMessage(registration=registration))
            commands.append(daemon.call("Transfers/RegisterWorker", iter(outbox.get, None)))
            assert next(commands[-1]).worker_id
        job = short_job(tmp_path)
        statuses = daemon.call("Transfers/RunJob", job.job)
        (number,) = {next(each).job for each in commands}

        def fail_and_release(rank, code, message):
            result = pb.WorkerMessage.Result(code=code.value[0], message=message)
            outboxes[rank].put(pb.WorkerMessage(job=number, result=result))
            assert next(commands[rank]).HasField("end")
            outboxes[rank].put(pb.WorkerMessage(job=number, released=True))

        fail_and_release(0, StatusCode.ABORTED, "rank 1 failed")
        wait_until(lambda: not all(each.job for each in daemon.status().workers), "a release")
        fail_and_release(1, StatusCode.DATA_LOSS, "in2 is cut off")
        assert "in2 is cut off" in job.failure(statuses, StatusCode.DATA_LOSS)
    finally:
        for outbox in outboxes:
            outbox.put(None)


def test_a_full_disk_fails_the_job_and_leaves_nothing(daemon, workers, tmp_path):
    if subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("this user cannot create namespaces")
    small = tmp_path / "small"
    small.mkdir()
    mount = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=2m tmpfs "$0" && exec "$@"']
    (worker,) = workers.start(1, "--allow", tmp_path, wrapper=[*mount, small])
    job = short_job(tmp_path)
    for file in job.job.files[1::2]:
        file.path = str(small / Path(file.path).name)
    assert "No space left on device" in job.fail(daemon, StatusCode.FAILED_PRECONDITION)
    seen_by_worker = f"/proc/{worker.pid}/root{small}"
    assert os.listdir(seen_by_worker) == []
    assert os.statvfs(seen_by_worker).f_bfree == os.statvfs(seen_by_worker).f_blocks


def test_wrong_jobs_are_refused(daemon, workers, tmp_path):
    workers.start(2, "--allow", tmp_path)
    spoilers = {
        "absolute path": lambda job, _: setattr(job.files[0], "path", "in0"),
        "a header of 6": lambda job, _: setattr(job.files[1], "size", 3),
        "deadline_seconds": lambda job, _: setattr(job, "deadline_seconds", float("nan")),
        "description": lambda job, _: setattr(job, "description", "x" * 20_000),
        "no dtype 'byte8'": lambda _, tensor: setattr(tensor, "dtype", "byte8"),
        "has no span": lambda _, tensor: tensor.shards[0].ClearField("span"),
        "no file 99": lambda _, tensor: setattr(tensor.shards[0].span, "file", 99),
        "is written by rank 1": lambda _, tensor: setattr(tensor.shards[1], "rank", 0),
        "no shard 99": lambda _, tensor: setattr(tensor.transfers[0], "source", 99),
        "not an output": lambda _, tensor: setattr(tensor.transfers[0], "target", 2),
        "at offset 7 are not within": lambda _, tensor: setattr(tensor.shards[1].span, "offset", 7),
        "dimensions of shard": lambda _, tensor: tensor.transfers[0].size.append(1),
    }
    for cause, spoil in spoilers.items():
        job = short_job(tmp_path)
        spoil(job.job, job.job.batch.tensors[0])
        assert cause in job.fail(daemon, StatusCode.INVALID_ARGUMENT)
    assert "group 'gpu'" in short_job(tmp_path, group="gpu").fail(daemon, StatusCode.NOT_FOUND)
    Reshard(tmp_path).run(daemon)


def test_embedded_workers_meet_once_both_groups_are_whole(daemon):
    outboxes = []

    def register(group, rank, size, partner):
        outboxes.append(queue.SimpleQueue())
        registration = pb.Registration(
            group=group,
            peer=pb.Peer(address=f"{group}{rank}".encode()),
            membership=pb.Membership(rank=rank, size=size, partner=partner),
        )
        outboxes[-1].put(pb.WorkerMessage(registration=registration))
        call = daemon.call("Transfers/RegisterWorker", iter(outboxes[-1].get, None))
        assert next(call).worker_id
        return call

    try:
        early = register("a", 1, 2, "b"), register("b", 0, 1, "a")
        with pytest.raises(grpc.RpcError, match="waits as rank 1 of the group 'a' already"):
            next(register("a", 1, 2, "b"))
        with pytest.raises(grpc.RpcError, match="another size"):
            next(register("a", 0, 3, "b"))
        last = register("a", 0, 2, "b")
        met = [next(call).peers for call in (*early, last)]
    finally:
        for outbox in outboxes:
            outbox.put(None)
    assert met[0] == met[2]
    assert [peer.address for peer in met[0].members] == [b"a0", b"a1"]
    assert [peer.address for peer in met[0].partners] == [b"b0"]
    assert (met[1].members, met[1].partners) == (met[0].partners, met[0].members)


def test_a_live_job_waits_for_its_ranks_and_ends_their_calls(start_daemon):
    daemon, outboxes = start_daemon("--grant", "anyone: workers", listen="127.0.0.1:0"), []

    def register(group, rank, size, takes_job=True):
        outboxes.append(queue.SimpleQueue())
        place = pb.Membership(rank=rank, size=size, takes_job=takes_job)
        registration = pb.Registration(group=group, peer=pb.Peer(address=b"a"), membership=place)
        outboxes[-1].put(pb.WorkerMessage(registration=registration))
        call = daemon.call("Transfers/RegisterWorker", iter(outboxes[-1].get, None))
        assert next(call).worker_id
        return call

    def ends_with(call, cause):
        with pytest.raises(grpc.RpcError, match=cause):
            list(call)

    def submit(**fields):
        return daemon.call("Transfers/RunLiveJob", pb.Job(**fields))

    ends_with(submit(), "no live_groups")
    ends_with(submit(live_groups=["a", "a"]), "listed twice")
    ends_with(submit(live_groups=["a"], workers=2), "take the place of")
    try:
        waiting, leaving, other = register("a", 0, 3), register("a", 1, 3), register("b", 0, 1)
        ends_with(register("a", 2, 3, takes_job=False), "only one of you takes a job")
        leaving.cancel()
        ends_with(waiting, "rank 1 of 'a' .* died or stopped waiting")
        late = submit(live_groups=["a", "b"], deadline_seconds=0.05)
        ends_with(late, "deadline"), ends_with(other, "deadline")

        alone = register("c", 0, 1)
        batch = {"tensors": [{"dtype": "int8", "shards": [{"rank": 1}]}]}
        ends_with(submit(live_groups=["c"], batch=batch), "2 ranks, and its live groups 1")
        ends_with(alone, "2 ranks")
    finally:
        for outbox in outboxes:
            outbox.put(None)


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ([], 2, "--server"),
        (["--server"], 2, "--server needs a value"),
        (["--servre", "x"], 2, "unknown option --servre"),
        (["--server", "unix:none", "--allow", "none"], 2, "--allow: cannot use the folder none"),
        (["--server", "unix:none", "--staging", "lots"], 2, "--staging"),
        (["--server", "unix:none", "--once"], 3, "unix:none"),
    ],
)
def test_the_worker_explains_why_it_cannot_start(tmp_path, options, status, cause):
    command = [BUILD_DIR / "shardplan-worker", *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (status, "")
    assert cause in done.stderr

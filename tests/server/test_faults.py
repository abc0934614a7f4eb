"""Kills, full and read-only disks, and databases that are damaged, older or newer."""

import itertools
import os
import random
import resource
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from probing import is_cached, plan_request, probe

KILL_ROUNDS = 200
VERSION_1 = Path(__file__).parents[1] / "data" / "version-1"


def sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        return database.execute(statement).fetchall()


def test_every_answered_result_outlives_kill_9(start_probe):
    daemon, chance, numbers, answered = start_probe(), random.Random(8), itertools.count(), set()
    for _ in range(KILL_ROUNDS):
        keys = [str(next(numbers)) for _ in range(6)]
        calls = [probe(daemon, key, size=chance.choice([10, 5000, 40000])) for key in keys]
        chance.choice(calls).result()
        daemon.kill()
        answered.update(call.result().key for call in calls if call.exception() is None)
        daemon.start()
        assert "damaged" not in daemon.log
    stored = {entry["summary"] for entry in daemon.cli.json("cache", "list")}
    assert answered <= stored and len(stored) < next(numbers)
    assert daemon.cli.json("cache", "verify") == {"entries": len(stored)}


def test_plans_are_answered_on_a_full_disk_and_saved_again_after_it(start_probe):
    daemon = start_probe()
    is_cached(daemon, "before")
    no_limit = resource.RLIM_INFINITY
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (20000, no_limit))
    assert not daemon.call("Planner/MakePlan", plan_request()).cached
    assert not is_cached(daemon, "during", 100000)
    assert is_cached(daemon, "during", 100000) and is_cached(daemon, "before")
    assert "Nothing is being saved" in daemon.cli("status").stdout
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (no_limit, no_limit))
    is_cached(daemon, "after")
    assert daemon.status().store.problem == ""
    daemon.restart()
    assert is_cached(daemon, "before") and is_cached(daemon, "after")


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", tmp_path]).returncode:
        pytest.skip("cannot mount a file system")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.parametrize("restarted", [False, True])
def test_clearing_frees_a_disk_that_the_cache_has_filled(start_probe, small_disk, restarted):
    daemon = start_probe(db=small_disk / "cache.db")
    for key in range(40):
        is_cached(daemon, str(key), 60000)
    assert "full" in daemon.status().store.problem
    if restarted:
        daemon.restart()
    daemon.cli("cache", "clear")
    assert shutil.disk_usage(small_disk).used < 200_000
    assert daemon.cli.json("cache", "list") == [] and not is_cached(daemon, "0", 60000)
    assert daemon.status().store.problem == ""
    daemon.restart()
    assert is_cached(daemon, "0", 60000)


LOSSES = {
    "deleted": lambda db: db.unlink(),
    "folder deleted": lambda db: shutil.rmtree(db.parent),
    "zeroed": lambda db: db.write_bytes(bytes(db.stat().st_size)),
    "cut to nothing": lambda db: db.write_bytes(b""),
    "log deleted": lambda db: Path(f"{db}-wal").unlink(),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("first", ["status", "verify", "a write"])
def test_the_loss_of_the_live_database_is_told_and_outlived(start_probe, tmp_path, loss, first):
    daemon = start_probe(db=tmp_path / "own" / "cache.db")
    is_cached(daemon, "before")
    LOSSES[loss](daemon.db)
    if first == "status":
        assert "while in use" in daemon.cli("status").stdout
    elif first == "a write":
        is_cached(daemon, "after")
    assert "while in use" in daemon.cli.error("cache", "verify")
    assert "while in use" in daemon.status().store.loss
    assert is_cached(daemon, "before") == (loss == "log deleted")
    assert is_cached(daemon, "after") == (first == "a write")
    daemon.kill()
    daemon.start()
    assert is_cached(daemon, "before") and is_cached(daemon, "after")
    assert daemon.cli.json("cache", "verify") == {"entries": 2}


def test_verify_reads_the_disk_and_not_what_it_remembers_of_it(start_probe):
    daemon = start_probe()
    is_cached(daemon, "k", 50000)
    daemon.restart()
    daemon.cli("cache", "verify")
    with open(daemon.db, "r+b") as file:
        file.seek(4096)
        file.write(bytes(daemon.db.stat().st_size - 4096))
    assert "begun anew" in daemon.cli.error("cache", "verify")
    assert daemon.status().store.loss and not is_cached(daemon, "k", 50000)


def test_a_daemon_whose_folder_was_deleted_leaves_its_successor_alone(start_probe, tmp_path):
    old = start_probe(db=tmp_path / "own" / "cache.db")
    is_cached(old, "old")
    shutil.rmtree(old.db.parent)
    new = start_probe(db=old.db)
    is_cached(new, "new")
    is_cached(old, "late")
    assert "another daemon" in old.status().store.problem
    old.stop()
    new.kill()
    new.start()
    assert [entry["summary"] for entry in new.cli.json("cache", "list")] == ["new"]


def test_a_read_only_database_still_gives_hits_and_plans(start_probe, build_dir):
    writer = start_probe()
    is_cached(writer, "before")
    writer.stop()
    # Modes do not bind root.
    as_user = {"user": 4000, "group": 4000} if os.geteuid() == 0 else {}
    program = shutil.copy(build_dir / "tests/server/probe_daemon", writer.folder)
    contents = writer.db.read_bytes()
    writer.db.chmod(0o444)
    writer.folder.chmod(0o555)
    reader = start_probe(db=writer.db, listen="127.0.0.1:0", program=program, **as_user)
    assert is_cached(reader, "before") and not is_cached(reader, "new")
    assert reader.call("Planner/MakePlan", plan_request()).plan.key
    assert reader.status().store.problem and writer.db.read_bytes() == contents


def test_plans_are_answered_while_another_program_locks_the_database(start_probe):
    daemon = start_probe()
    with closing(sqlite3.connect(daemon.db, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert not is_cached(daemon, "k")
    assert daemon.status().store.failed_writes >= 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"not a database " * 100,
        lambda data: data[: len(data) // 2],
        lambda data: data[:8192] + b"\xff" * 8192 + data[16384:],
    ],
    ids=["overwritten", "cut off", "pages lost"],
)
def test_a_damaged_database_is_moved_aside(start_probe, damage):
    daemon = start_probe()
    is_cached(daemon, "k", 50000)
    daemon.stop()
    damaged = damage(daemon.db.read_bytes())
    for copies in (1, 2):
        daemon.db.write_bytes(damaged)
        daemon.start()
        assert not is_cached(daemon, "k") and "moved to" in daemon.log
        aside = [path.read_bytes() for path in daemon.folder.glob("cache.db.damaged-*[0-9]")]
        assert aside == [damaged] * copies
        daemon.restart()
        assert is_cached(daemon, "k")
        daemon.stop()


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE contents SET contents = zeroblob(100) WHERE id = 1",
        "UPDATE contents SET contents = (SELECT contents FROM contents WHERE id = 2)",
        "DELETE FROM contents WHERE id = 1",
        "UPDATE entries SET kind = 77 WHERE id = 1",
        "UPDATE entries SET bytes = 99 WHERE id = 1",
    ],
)
@pytest.mark.parametrize("verified", [False, True])
def test_a_damaged_row_is_noticed_and_solved_again(start_probe, damage, verified):
    daemon = start_probe()
    for key in "ab":
        is_cached(daemon, key)
    daemon.stop()
    sql(daemon.db, damage)
    daemon.start()
    if verified:
        assert "1 of 2 entries were damaged" in daemon.cli.error("cache", "verify")
    assert not is_cached(daemon, "a") and is_cached(daemon, "b")
    assert daemon.status().store.damaged_entries == 1
    assert daemon.cli.json("cache", "verify") == {"entries": 2}


def test_a_row_of_a_damaged_size_does_not_evict_the_others(start_probe):
    daemon = start_probe()
    for key in "ab":
        is_cached(daemon, key)
    daemon.stop()
    sql(daemon.db, "UPDATE entries SET bytes = -5 WHERE id = 2")
    daemon.start()
    assert is_cached(daemon, "a") and not is_cached(daemon, "b")


@pytest.mark.parametrize(
    ("change", "said"),
    [("PRAGMA user_version = 999", "version 999, newer"), ("PRAGMA application_id = 7", "another")],
)
def test_a_database_that_is_not_ours_is_left_untouched(start_daemon, change, said):
    daemon = start_daemon()
    daemon.stop()
    sql(daemon.db, change)
    before = daemon.db.read_bytes()
    with pytest.raises(AssertionError, match=said):
        start_daemon(db=daemon.db)
    assert daemon.db.read_bytes() == before and not list(daemon.folder.glob("*damaged*"))


def test_a_database_a_plan_file_and_an_export_of_version_1_open(start_daemon, tmp_path, pb, models):
    daemon = start_daemon(db=shutil.copy(VERSION_1 / "cache.db", tmp_path))
    (entry,) = daemon.cli.json("cache", "list")
    assert entry["keep"] and daemon.cli.json("cache", "verify") == {"entries": 1}
    plan = daemon.call("Planner/GetPlan", pb.GetPlanRequest(key=entry["key"])).plan
    assert list(plan.mesh) == [4] and "fc1.weight" in plan.names.targets
    assert "fc1.weight" in daemon.cli("explain", VERSION_1 / "mlp.plan").stdout
    daemon.cli("verify", models / "mlp.pt2", VERSION_1 / "mlp.plan")
    daemon.cli("cache", "clear")
    assert daemon.cli.json("cache", "import", VERSION_1 / "cache.export") == {"entries": 1}
    assert sql(daemon.db, "PRAGMA journal_mode") == [("wal",)]

"""The cache commands, and eviction."""

import pytest
from probing import is_cached, plan_request


def keys_by_summary(daemon):
    return {entry["summary"]: entry["key"] for entry in daemon.cli.json("cache", "list")}


def test_a_plan_is_listed_shown_and_evicted(start_daemon):
    daemon = start_daemon()
    cli = daemon.cli
    assert cli.json("cache", "list") == []
    answers = [daemon.call("Planner/MakePlan", plan_request()) for _ in range(3)]
    assert [answer.cached for answer in answers] == [False, True, True]
    key = answers[0].plan.key
    (listed,) = cli.json("cache", "list")
    assert (listed["key"], listed["kind"], listed["hits"]) == (key, "plan", 2)
    plans = cli.json("status")["plans"]
    assert plans == {**plans, "entries": 1, "bytes": listed["bytes"], "hits": 2, "misses": 1}
    assert plans["seconds_saved"] == pytest.approx(2 * listed["solve_seconds"])
    assert "67%" in cli("status").stdout and key[:12] in cli("cache", "list").stdout
    assert key in cli("cache", "show", key[:6].upper()).stdout
    assert cli.json("cache", "evict", key[:8]) == {"entries": 1}
    assert "no entry" in cli.error("cache", "show", key)
    assert "not a key" in cli.error("cache", "evict", "%' OR 1=1 --")
    assert not daemon.call("Planner/MakePlan", plan_request()).cached


def test_the_least_recently_used_go_unless_they_are_marked(start_probe):
    daemon = start_probe("--cache-size", "45000")
    for key in ("kept", "used", "idle", "new"):
        is_cached(daemon, key, 10000)
    daemon.cli("cache", "keep", keys_by_summary(daemon)["kept"])
    assert is_cached(daemon, "used", 10000)
    is_cached(daemon, "newer", 10000)
    assert set(keys_by_summary(daemon)) == {"kept", "used", "new", "newer"}
    assert not is_cached(daemon, "too large", 50000)
    store = daemon.status().store
    assert store.evictions == 1 and store.bytes <= 45000
    daemon.cli("cache", "keep", "--undo", keys_by_summary(daemon)["kept"])
    is_cached(daemon, "newest", 10000)
    assert "kept" not in keys_by_summary(daemon)


def test_the_files_keep_near_the_cap(start_probe):
    daemon = start_probe("--cache-size", "1MiB")
    for number in range(150):
        is_cached(daemon, str(number), 50000)
    assert sum(path.stat().st_size for path in daemon.folder.glob("cache.db*")) < 1.6 * 2**20
    assert daemon.cli.json("cache", "clear") == {"entries": 20}
    assert not is_cached(daemon, "149", 50000)


def test_an_export_carries_every_entry_and_its_mark(start_probe, tmp_path):
    source, target, file = start_probe(), start_probe(), tmp_path / "export"
    sizes = {"a": 9_000_000, "b": 9_000_000, "c": 10, "empty": 0}  # more than a page
    for key, size in sizes.items():
        is_cached(source, key, size)
    source.cli("cache", "keep", keys_by_summary(source)["c"])
    assert source.cli.json("cache", "export", file) == {"entries": 4}
    assert target.cli.json("cache", "import", file) == {"entries": 4}
    assert target.cli.json("cache", "import", file) == {"entries": 0}
    assert all(is_cached(target, key, size) for key, size in sizes.items())
    assert [e["summary"] for e in target.cli.json("cache", "list") if e["keep"]] == ["c"]


def test_a_damaged_export_imports_nothing(start_probe, tmp_path):
    daemon, file = start_probe(), tmp_path / "export"
    is_cached(daemon, "k")
    daemon.cli("cache", "export", file)
    daemon.cli("cache", "clear")
    whole = file.read_bytes()
    for contents in (b"", b"{}", whole[:-1], whole[:60], whole.replace(b"kkk", b"kjk", 1)):
        file.write_bytes(contents)
        assert str(file) in daemon.cli.error("cache", "import", file)
    assert daemon.status().plans.entries == 0

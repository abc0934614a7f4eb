"""Long work does not hold up short work, and unread answers are bounded."""

import contextlib
import socket

import grpc
import pytest
from probing import is_cached, plan_request, probe, refusal

from support.programs import CHANNEL_OPTIONS, wait_until


def route_request(pb, ranks):
    change = {"shape": [ranks, ranks], "mesh": [ranks], "from": "S0R", "to": "RS0"}
    return pb.RouteRequest(change=change)


def test_hits_and_small_routes_pass_large_routes_which_show_in_status(start_probe, pb):
    daemon = start_probe("--solve-threads", "1")
    is_cached(daemon, "k")
    find = daemon.channel.unary_unary("/shardplan.v1.Router/FindRoute")
    large = [find.future(route_request(pb, 1024).SerializeToString()) for _ in range(200)]
    wait_until(lambda: daemon.status().load.bulk_queued >= 150)
    assert is_cached(daemon, "k")
    assert len(daemon.call("Router/FindRoute", route_request(pb, 4)).transfers) == 12
    load = daemon.status().load
    assert load.bulk_queued > 100 and len(load.calls) == 32
    assert {call.method for call in load.calls} == {"Router/FindRoute"}
    assert "Router/FindRoute  queued" in daemon.cli("status").stdout
    for call in large:
        call.cancel()
    wait_until(lambda: not daemon.status().load.waiting_bytes)


def test_a_small_plan_passes_searches_that_hold_every_thread(start_probe, gate):
    daemon = start_probe("--solve-threads", "1")
    long = [probe(daemon, key, gate=gate) for key in "ab"]
    wait_until(lambda: [c.state for c in daemon.status().load.calls].count("queued") == 1)
    wait_until(lambda: daemon.status().load.solves_queued == 1)
    assert not daemon.call("Planner/MakePlan", plan_request(), timeout=60).plan.cut_short
    gate.unlink()
    assert all(call.result() for call in long)


def test_a_hit_on_the_disk_passes_a_cache_command_and_is_counted(start_probe, gate, pb):
    daemon = start_probe()
    is_cached(daemon, "k")
    daemon.restart()
    hold = daemon.channel.unary_unary("/test.Probe/HoldStore")
    command = hold.future(pb.CacheEntry(summary=str(gate)).SerializeToString())
    wait_until(gate.read_text)
    assert is_cached(daemon, "k") and is_cached(daemon, "k")
    assert not command.done()
    gate.unlink()
    command.result()
    (entry,) = daemon.call("Admin/ListCache", pb.ListCacheRequest()).entries
    assert entry.hits == 2


def test_idle_connections_are_bounded(start_daemon):
    daemon = start_daemon("--max-connections", "10")
    daemon.status()
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(100)]
        for connection in idle:
            connection.connect(daemon.address.removeprefix("unix:"))
        # A served connection gets HTTP/2's settings.
        served = sum(bool(connection.recv(1)) for connection in idle)
        assert 10 <= served < 10 + 64
        assert daemon.status().pid and "max-connections" in daemon.log
    wait_until(lambda: not daemon.cli("status", status=None).returncode)


def test_a_flood_gets_no_status_while_its_answers_are_unread(start_probe, narrow_channel, pb):
    daemon, size = start_probe("--queue-memory", "8MiB"), 7 << 20
    is_cached(daemon, "k", size)
    with narrow_channel(daemon) as channel:
        unread = [probe(daemon, "k", size=size, stream=True, channel=channel)]
        wait_until(lambda: daemon.status().load.unread_bytes >= size)
        # Health watches stay open, and wait for no thread.
        watch = channel.unary_stream("/grpc.health.v1.Health/Watch")
        unread += [watch(b"") for _ in range(5)]
        wait_until(lambda: daemon.status().load.open_calls > len(unread))
        status = channel.unary_unary("/shardplan.v1.Admin/GetStatus")
        code, message = refusal(status, pb.StatusRequest().SerializeToString())
        assert code == "RESOURCE_EXHAUSTED" and "queue-memory" in message


def test_the_solvers_time_limit_counts_in_the_queue(start_probe, gate, tmp_path):
    daemon = start_probe("--solve-threads", "1")
    blocker = probe(daemon, "a", gate=gate)
    wait_until(lambda: daemon.status().load.solves_running)
    nodes = '{"intervals": [[0, 1]], "costs": [[5, 3]], "usages": [[1, 1]]}'
    problem = f'{{"problem": {{"nodes": {nodes}, "edges": {{"nodes": [], "costs": []}}}}}}'
    (tmp_path / "p.json").write_text(problem)
    assert daemon.cli.json("solve", tmp_path / "p.json", "--time-limit", "0.6")["cost"] == 3
    assert not blocker.done()
    gate.unlink()


@pytest.fixture
def narrow_channel():
    """One that takes no more of an answer than its caller reads."""
    return lambda daemon: grpc.insecure_channel(
        daemon.address, (*CHANNEL_OPTIONS, ("grpc.http2.bdp_probe", 0))
    )


def test_unread_answers_are_bounded_and_their_calls_dropped(start_probe, narrow_channel):
    daemon, size, limit = start_probe("--queue-memory", "8MiB"), 1 << 20, 8 << 20
    is_cached(daemon, "k", size)
    with narrow_channel(daemon) as channel:
        unread = [probe(daemon, "k", size=size, stream=True, channel=channel) for _ in range(100)]

        wait_until(lambda: daemon.status().load.unread_bytes > limit / 2)
        assert is_cached(daemon, "k", size)

        def settled():
            load = daemon.status().load
            assert load.unread_bytes <= limit + 18 * size  # one more for each thread
            return load.dropped_calls >= 70

        wait_until(settled)
        assert is_cached(daemon, "k", size)
        assert refusal(list, unread[0])[0] in ("RESOURCE_EXHAUSTED", "CANCELLED")
    wait_until(lambda: not daemon.status().load.unread_bytes)


def test_callers_that_read_get_their_answers_however_little_room_there_is(start_probe):
    daemon, size = start_probe("--queue-memory", "2MiB"), 3 << 20
    is_cached(daemon, "k", size)
    calls = [probe(daemon, "k", size=size, caller=caller) for caller in range(30)]
    assert {len(call.result().contents) for call in calls} == {size}
    assert daemon.status().load.dropped_calls == 0


def test_an_answer_of_repeated_parts_is_held_to_the_requests_memory(start_daemon, pb):
    daemon = start_daemon("--request-memory", "16MiB")
    request = pb.TransfersRequest(changes=[route_request(pb, 64).change] * 1000)
    code, message = refusal(daemon.call, "Router/ListTransfers", request)
    assert code == "OUT_OF_RANGE" and "request-memory" in message

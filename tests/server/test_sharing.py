"""Shared solves, the queue's limits, and cancellation."""

import subprocess

import grpc
import pytest
from probing import is_cached, plan_request, probe, refusal

from support.programs import CHANNEL_OPTIONS, wait_until


def wait_for_load(daemon, **wanted):
    def reached():
        load = daemon.status().load
        return all(getattr(load, name) == value for name, value in wanted.items())

    wait_until(reached, wanted)


def wait_for_waiters(daemon, count):
    """Until that many calls are open, and have passed the front lane behind a later one."""
    wait_for_load(daemon, open_calls=count + 1)
    for _ in range(3):
        daemon.cli("cache", "list")


def test_a_thousand_launchers_cost_one_solve(start_daemon):
    daemon = start_daemon()
    channels = [grpc.insecure_channel(daemon.address, CHANNEL_OPTIONS) for _ in range(32)]
    calls = [
        daemon.method("Planner/MakePlan", channels[i % 32]).future(
            plan_request(prefix=f"r{i % 8}_")
        )
        for i in range(1024)
    ]
    plans = [call.result().plan for call in calls]
    assert len({(plan.key, plan.step_seconds) for plan in plans}) == 1
    assert all(f"r{i % 8}_x" in plan.names.tensors for i, plan in enumerate(plans))
    counts = daemon.status().plans
    assert (counts.solves, counts.misses, counts.hits, counts.entries) == (1, 1, 1023, 1)


def test_waiting_takes_neither_a_thread_nor_a_place_in_the_queue(start_probe, gate):
    daemon = start_probe("--solve-threads", "1", "--max-queue", "0")
    calls = [probe(daemon, "k", gate=gate, caller=i % 50) for i in range(200)]
    wait_for_waiters(daemon, 200)
    wait_for_load(daemon, solves_running=1, solves_queued=0)
    gate.unlink()
    assert {call.result().contents for call in calls} == {b"k" * 100}
    assert daemon.status().plans.solves == 1


def test_a_full_queue_refuses_at_once_and_hits_and_status_go_on(start_probe, gate):
    daemon = start_probe("--solve-threads", "2", "--max-queue", "1")
    assert not is_cached(daemon, "old")
    calls = [probe(daemon, key, gate=gate) for key in "abc"]
    wait_for_load(daemon, solves_running=2, solves_queued=1)
    code, message = refusal(probe(daemon, "d").result)
    assert code == "RESOURCE_EXHAUSTED" and "max-queue" in message
    assert is_cached(daemon, "old")
    assert daemon.status().load.refused_calls == 1
    gate.unlink()
    assert [call.result().key for call in calls] == list("abc")


def test_the_cli_asks_a_busy_daemon_again(start_probe, gate, build_dir, models):
    daemon = start_probe("--solve-threads", "1", "--max-queue", "0")
    blocker = probe(daemon, "a", gate=gate)
    wait_for_load(daemon, solves_running=1)
    plan = ["plan", models / "mlp.pt2", "--mesh", "2"]
    assert "busy" in daemon.cli.error(*plan, env={"SHARDPLAN_RETRY_SECONDS": "0"})
    command = [build_dir / "shardplan", "--server", daemon.address, *plan]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as patient:
        wait_until(lambda: daemon.status().load.refused_calls >= 3, "retries")
        gate.unlink()
    assert patient.returncode == 0 and blocker.result()


@pytest.mark.parametrize("limit", [("--max-calls", "2"), ("--queue-memory", "64KiB")])
def test_other_limits_refuse_and_name_themselves(start_probe, gate, limit):
    daemon = start_probe("--solve-threads", "2", *limit)
    calls = []
    for key in "ab":
        calls.append(probe(daemon, key * 20000, gate=gate))
        wait_for_load(daemon, solves_running=len(calls))
    code, message = refusal(probe(daemon, "c").result)
    assert code == "RESOURCE_EXHAUSTED" and limit[0][2:] in message
    gate.unlink()
    assert all(call.result() for call in calls)
    wait_for_load(daemon, open_calls=1)
    assert not is_cached(daemon, "c")


def test_solves_that_nobody_waits_for_are_cancelled_and_not_stored(start_probe, gate):
    daemon = start_probe("--solve-threads", "1")
    calls = [probe(daemon, key, gate=gate) for key in "ab"]
    wait_for_load(daemon, solves_running=1, solves_queued=1)
    for call in calls:
        call.cancel()
    wait_for_load(daemon, solves_running=0, solves_queued=0, solves_cancelled=2)
    assert daemon.status().plans.entries == 0


@pytest.mark.parametrize("second_caller", [0, 1])
@pytest.mark.parametrize("second_stays", [True, False])
def test_a_solve_lasts_as_long_as_anyone_waits(start_probe, gate, second_caller, second_stays):
    daemon = start_probe()
    first = probe(daemon, "k", gate=gate)
    wait_for_load(daemon, solves_running=1)
    second = probe(daemon, "k", gate=gate, caller=second_caller)
    wait_for_waiters(daemon, 2)
    first.cancel()
    wait_for_load(daemon, open_calls=2, solves_running=1, solves_cancelled=0)
    if second_stays:
        gate.unlink()
        assert second.result().key == "k"
    else:
        second.cancel()
    wait_for_load(daemon, solves_running=0, solves_cancelled=0 if second_stays else 1)
    assert daemon.status().plans.solves == 1


def test_a_waiter_tries_for_itself_when_the_solve_fails(start_probe, gate):
    daemon = start_probe()
    failing = probe(daemon, "k", gate=gate, kind="fail")
    wait_for_load(daemon, solves_running=1)
    waiter = probe(daemon, "k")
    wait_for_waiters(daemon, 2)
    gate.unlink()
    assert refusal(failing.result) == ("FAILED_PRECONDITION", "it fails")
    assert waiter.result().contents == b"k" * 100


def test_a_waiter_sees_the_progress_of_another_callers_solve(start_probe, gate):
    daemon = start_probe()
    first = probe(daemon, "k", gate=gate)
    wait_for_load(daemon, solves_running=1)
    events = probe(daemon, "k", stream=True)
    assert next(events).key == ""
    gate.unlink()
    assert list(events)[-1].key == first.result().key == "k"


def test_a_result_that_was_cut_short_is_never_stored(start_probe):
    daemon = start_probe()
    assert not probe(daemon, "k", kind="provisional").result().keep
    assert not is_cached(daemon, "k")


def test_an_entry_that_its_reader_rejects_is_solved_again(start_probe):
    daemon = start_probe()
    assert not is_cached(daemon, "k", size=10)
    assert not is_cached(daemon, "k", size=20)
    assert is_cached(daemon, "k", size=20)

"""Requests that are malformed or too large are refused, and the daemon serves on."""

import random
import re
import socket
from pathlib import Path

import grpc
from probing import is_cached, plan_request, probe, refusal

from support.programs import methods


def test_every_method_of_the_schema_is_served_and_survives_garbage(start_daemon):
    daemon = start_daemon()
    noise = random.Random(1)
    for name in methods():
        call = daemon.channel.stream_stream(f"/shardplan.v1.{name}")
        assert refusal(list, call(iter([b"\x0a\x7fcut off"])))[0] == "INVALID_ARGUMENT", name
        for payload in (b"", *(noise.randbytes(size) for size in (1, 2, 3, 20, 500))):
            try:
                list(call(iter([payload]), timeout=60))
            except grpc.RpcError as error:
                assert error.code().name in ("INVALID_ARGUMENT", "NOT_FOUND"), (name, payload)


def test_calls_without_a_request_or_a_method_are_refused(daemon):
    silent = daemon.channel.stream_unary("/shardplan.v1.Planner/MakePlan")
    assert refusal(silent, iter([])) == ("INVALID_ARGUMENT", "the call carries no request")
    unknown = daemon.channel.unary_unary("/shardplan.v1.Planner/MakeTea")
    assert refusal(unknown, b"")[0] == "UNIMPLEMENTED"


def test_a_message_past_the_limit_is_refused_without_retries(start_daemon, models):
    daemon = start_daemon("--max-message-size", "16KiB")
    assert "size limit" in daemon.cli.error("plan", models / "gpt2.pt2", "--mesh", "2", timeout=60)
    assert daemon.call("Planner/MakePlan", plan_request()).plan.key


def test_a_huge_message_is_refused_before_it_is_all_in_memory(start_daemon):
    daemon = start_daemon("--max-message-size", "1MiB", "--queue-memory", "1MiB")
    call = daemon.channel.unary_unary("/shardplan.v1.Planner/MakePlan")
    assert refusal(call, bytes(1 << 16), compression=grpc.Compression.Gzip)[0] == "UNIMPLEMENTED"
    assert refusal(call, bytes(300 << 20))[0] == "RESOURCE_EXHAUSTED"
    # Newer versions of gRPC are then busy for some seconds, which the CLI waits out.
    status = Path(f"/proc/{daemon.cli.json('status')['pid']}/status").read_text()
    assert int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) < 200 << 10


def test_messages_past_grpcs_default_of_4_mib_pass(start_probe):
    assert len(probe(start_probe(), "k" * 5_000_000, size=5_000_000).result().contents) == 5_000_000


def test_a_request_is_held_to_its_memory(start_probe, pb):
    daemon = start_probe("--request-memory", "8MiB")
    code, message = refusal(probe(daemon, "k", size=1 << 40).result)
    assert code == "OUT_OF_RANGE" and "8 MiB" in message
    many_empty_entries = pb.CacheArchive(entries=[{}] * 200_000)
    assert refusal(daemon.call, "Admin/ImportCache", many_empty_entries)[0] == "OUT_OF_RANGE"
    assert not is_cached(daemon, "k")


def test_text_that_is_not_utf8_is_named(daemon):
    call = daemon.channel.unary_unary("/shardplan.v1.Admin/GetCacheEntry")
    for key in (b"\xff\xfe", b"a\x00"):
        assert "CacheKey.key must be UTF-8" in refusal(call, b"\x0a\x02" + key)[1]


def test_users_text_cannot_forge_a_log_line(start_daemon, pb):
    daemon = start_daemon()
    refusal(daemon.call, "Admin/GetCacheEntry", pb.CacheKey(key="x\nrequest=99 \x1b[2J"))
    line = daemon.log.splitlines()[-1]
    assert "request=1 method=Admin/GetCacheEntry" in line and r"x\x0arequest=99 \x1b" in line


def test_connections_that_are_silent_or_not_grpc_hold_nothing_up(start_daemon):
    daemon = start_daemon()
    with socket.socket(socket.AF_UNIX) as silent, socket.socket(socket.AF_UNIX) as confused:
        for each in (silent, confused):
            each.connect(daemon.address.removeprefix("unix:"))
        confused.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert daemon.status().pid
        daemon.stop()

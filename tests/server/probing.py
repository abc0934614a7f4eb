"""Drives probe_daemon.c, and builds small plan requests."""

import grpc
import pytest

from support.programs import messages

PROGRAM = "tests/server/probe_daemon"


def probe(daemon, key, *, size=100, gate="", kind="", caller=0, stream=False, channel=None):
    """Starts a call. Different callers send different bytes for one and the same result."""
    entry = messages().CacheEntry
    request = entry(key=key, bytes=size, summary=str(gate), kind=kind, hits=caller)
    coding = {
        "request_serializer": entry.SerializeToString,
        "response_deserializer": entry.FromString,
    }
    channel = channel or daemon.channel
    if stream:
        return channel.unary_stream("/test.Probe/Watch", **coding)(request, timeout=120)
    return channel.unary_unary("/test.Probe/Compute", **coding).future(request, timeout=120)


def is_cached(daemon, key, size=100):
    answer = probe(daemon, key, size=size).result()
    assert answer.contents == (key.encode() * size)[:size]
    return answer.keep


def refusal(call, *arguments, **keywords):
    """The status's name and its message."""
    with pytest.raises(grpc.RpcError) as raised:
        call(*arguments, **keywords)
    return raised.value.code().name, raised.value.details()


def plan_request(rows=64, prefix=""):
    """One linear layer on two devices."""
    pb = messages()

    def tensor(name, kind, *shape):
        meta = {"shape": [{"value": size} for size in shape], "dtype": "float32"}
        return {"name": prefix + name, "kind": kind, "meta": {**meta, "requires_grad": True}}

    operands = {"input": "x", "weight": "w"}
    linear = {
        "name": prefix + "y",
        "op": "aten.linear.default",
        "arguments": [{"name": n, "item": {"tensor": prefix + t}} for n, t in operands.items()],
        "results": [{"name": prefix + "y"}],
    }
    body = {
        "inputs": [tensor("x", "USER", rows, 32), tensor("w", "PARAMETER", 16, 32)],
        "nodes": [linear],
        "outputs": [{"tensor": prefix + "y"}],
    }
    return pb.PlanRequest(graph={"bodies": [body]}, mesh=[2])

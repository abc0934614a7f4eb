"""Meta inference beside PyTorch's FakeTensorProp, and the cache beside computing.

    PYTHONPATH=client/python:tests python tests/bench/meta_bench.py [MODEL...]

The daemon's time runs from a request's arrival to its packed answer.
"""

import gzip
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch._guards import detect_fake_mode
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from shardplan.graph import graph_message
from support.programs import ROOT, Daemon, messages

ROUNDS = 21


def fake_tensor_prop_seconds(program):
    inputs = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
    times = []
    for _ in range(3):  # the later ones find PyTorch's own dispatch cache warm
        start = time.perf_counter()
        propagator = FakeTensorProp(program.graph_module, detect_fake_mode(inputs))
        propagator.propagate_dont_convert_inputs(*inputs)
        times.append(time.perf_counter() - start)
    return times[0], min(times)


def daemon_seconds(daemon, graph):
    """Medians without the cache, on a miss and on a hit."""
    request = messages().GraphMetaRequest(graph=graph)
    times = {"no cache": [], "miss": [], "hit": []}
    for attempt in range(ROUNDS):
        request.graph.bodies[0].nodes[0].module = f"attempt_{attempt}"
        for kind, taken in times.items():
            request.no_cache = kind == "no cache"
            answer = daemon.call("Meta/InferGraph", request)
            assert answer.cached == (kind == "hit")
            assert not answer.fallbacks
            taken.append(answer.seconds)
    return {kind: statistics.median(taken) for kind, taken in times.items()}


def compare_graph(daemon, model):
    program = torch.export.load(ROOT / f"tests/data/models/{model}.pt2")
    ours = daemon_seconds(daemon, graph_message(program))
    first, best = fake_tensor_prop_seconds(program)
    print(f"{model}: FakeTensorProp {first:.3f} s at first, {best:.3f} s at best")
    for kind, seconds in ours.items():
        print(f"  {kind:9}{seconds * 1e3:6.2f} ms  {first / seconds:5.0f}x, {best / seconds:5.0f}x")


def compare_calls(daemon):
    lines = gzip.decompress((ROOT / "tests/data/meta/cases.jsonl.gz").read_bytes())
    times = {"no cache": [], "miss": [], "hit": []}
    with tempfile.TemporaryDirectory() as folder:
        calls = Path(folder, "calls.jsonl")
        calls.write_bytes(lines)
        for _ in range(5):
            daemon.cli("cache", "clear")
            for kind, taken in times.items():
                start = time.perf_counter()
                daemon.cli("meta", "--calls", calls, *(["--no-cache"] * (kind == "no cache")))
                taken.append(time.perf_counter() - start)
    print(f"shardplan meta --calls, {len(lines.splitlines())} lines, the whole command")
    for kind, taken in times.items():
        print(f"  {kind:9}{statistics.median(taken) * 1e3:6.1f} ms")


if __name__ == "__main__":
    with Daemon() as running:
        for name in sys.argv[1:] or ["llama3-70b", "gpt2-dynamic"]:
            compare_graph(running, name)
        compare_calls(running)

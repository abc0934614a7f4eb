"""Planning time and memory in the daemon.

    PYTHONPATH=tests:client/python python tests/bench/plan_bench.py [--autoparallel]

Each cold figure is the median of three fresh daemons. The deep models are exported once, into
the build folder.
"""

import argparse
import ctypes
import json
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from support.programs import BUILD_DIR, ROOT, Daemon, messages

MODELS = ROOT / "tests/data/models"
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
LLAMA_405B = {"hidden_size": 16384, "intermediate_size": 53248, "num_attention_heads": 128}


def llama(layers, batch, sizes):
    path = BUILD_DIR / f"llama-{layers}x{sizes['hidden_size']}.pt2"
    if path.exists():
        return path
    import torch
    import transformers

    class Loss(torch.nn.Module):
        def __init__(self):
            super().__init__()
            config = transformers.LlamaConfig(
                num_hidden_layers=layers, num_key_value_heads=8, vocab_size=128256, **sizes
            )
            self.model = transformers.LlamaForCausalLM(config).bfloat16()

        def forward(self, input_ids, labels):
            return self.model(input_ids, labels=labels, use_cache=False).loss

    with torch.device("meta"):
        tokens = tuple(torch.zeros(batch, 2048, dtype=torch.int64) for _ in range(2))
        model = Loss()
    torch.export.save(torch.export.export(model, tokens), path)
    return path


def memory_of(daemon, field):
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) / 1024


def cpu_seconds(daemon):
    clock = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(daemon.process.pid, ctypes.byref(clock))
    return time.clock_gettime(clock.value)


def cold(graph, mesh, *options):
    """Prints a row, and returns the CPU seconds and the MiB that the request added."""
    runs = []
    for _ in range(3):
        with Daemon() as daemon:
            idle, before = memory_of(daemon, "VmRSS"), cpu_seconds(daemon)
            plan = daemon.cli.json("plan", graph, "--mesh", mesh, *options)
            used = cpu_seconds(daemon) - before
            runs.append((plan["planning_seconds"], used, memory_of(daemon, "VmHWM")))
    elapsed, seconds, peak = map(statistics.median, zip(*runs, strict=True))
    gap, bound = plan["search_gap"], plan["lower_bound_seconds"] / plan["step_seconds"]
    name = " ".join([graph.stem, mesh, *options])
    print(
        f"{name:<36} {elapsed:7.3f} s {seconds:7.3f} CPU s {peak:5.0f} MiB"
        f"   gap {gap:.2%}   bound {bound:.0%}",
        flush=True,
    )
    return seconds, peak - idle


def median_milliseconds(call):
    times = []
    for _ in range(200):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def hits(graph):
    """Through grpcio, on bytes, so that Python's own decoding is not in it."""
    import torch

    from shardplan.graph import graph_message

    pb = messages()
    request = pb.PlanRequest(graph=graph_message(torch.export.load(graph)), mesh=[8, 8])
    with Daemon() as daemon:
        by_key = pb.GetPlanRequest(key=daemon.call("Planner/MakePlan", request).plan.key)
        for method, message in (("MakePlan", request), ("GetPlan", by_key)):
            call = daemon.channel.unary_unary(f"/shardplan.v1.Planner/{method}")
            packed = message.SerializeToString()
            milliseconds = median_milliseconds(lambda call=call, packed=packed: call(packed))
            print(f"cache hit, {method:<25} {milliseconds:7.2f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--autoparallel", action="store_true", help="time that peer too")
    with_peer = parser.parse_args().autoparallel
    shallow, deep = (llama(layers, 64, LLAMA_8B) for layers in (12, 120))
    largest = llama(126, 512, LLAMA_405B)

    ours, _ = cold(MODELS / "llama3-8b.pt2", "8x8")
    cold(MODELS / "llama3-70b.pt2", "16x8")
    cold(MODELS / "llama3-70b.pt2", "8x8", "--memory", "40GiB")
    cold(MODELS / "llama3-70b.pt2", "8x8x4")
    cold(largest, "8x8x8")
    few, many = (cold(graph, "8x8", "--memory", "1TiB") for graph in (shallow, deep))
    print(f"ten times the layers: {many[0] / few[0]:.1f}x time, {many[1] / few[1]:.1f}x memory")
    hits(llama(32, 64, LLAMA_8B))
    if with_peer:
        script = Path(__file__).with_name("autoparallel_peer.py")
        peer = json.loads(subprocess.check_output([sys.executable, script]).splitlines()[-1])
        print(
            f"AutoParallel, llama3-8b 8x8: {peer['seconds']:.0f} s, "
            f"{peer['peak_bytes'] / 2**30:.1f} GiB: {peer['seconds'] / ours:.0f}x our time"
        )


if __name__ == "__main__":
    main()

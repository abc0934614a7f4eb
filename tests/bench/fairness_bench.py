"""How long a cache hit and `status` take while heavy calls of each kind run. Another process makes
those calls, on the same cores.

    python tests/bench/fairness_bench.py
"""

import multiprocessing
import re
import statistics
import sys
import time
from pathlib import Path

import grpc
from transfer_lists_bench import request_without_rank

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.programs import CHANNEL_OPTIONS, ROOT, Daemon, messages

MODELS = ROOT / "tests/data/models"
SECONDS = 4


def loads(key):
    """By name: the method, the request, how many calls are kept open, and whether they are read."""
    pb = messages()
    gather = {"shape": [16384, 16384], "mesh": [768], "from": "S0R", "to": "RR"}
    route = pb.RouteRequest(change=gather, hosts=[rank // 8 for rank in range(768)])
    lists = request_without_rank(1024, 64) + pb.TransfersRequest(rank=1024).SerializeToString()
    shard = {"shape": [1], "span": {"file": 0}}
    box = {"source_offset": [0], "target_offset": [0], "size": [1]}
    tensor = pb.TensorTransfers(dtype="uint8", shards=[shard], transfers=[box] * 1000)
    file = {"path": "/none/out", "size": 1, "output": True}
    job = pb.Job(files=[file], batch={"tensors": [tensor] * 1000}, group="none")
    return {
        "16 transfer lists": ("Router/ListTransfers", lists, 16, True),
        "24 routes over 768 ranks": ("Router/FindRoute", route.SerializeToString(), 24, True),
        "4 jobs of a million boxes": ("Transfers/RunJob", job.SerializeToString(), 4, True),
        "2 messages of 200 MB": ("Planner/MakePlan", bytes(200_000_000), 2, True),
        "750 unread plans": (
            "Planner/GetPlan",
            pb.GetPlanRequest(key=key).SerializeToString(),
            750,
            False,
        ),
    }


def make_calls(address, key, name, started):
    method, request, count, is_read = loads(key)[name]
    channel = grpc.insecure_channel(address, (*CHANNEL_OPTIONS, ("grpc.http2.bdp_probe", is_read)))
    started.set()
    if not is_read:
        calls = [channel.unary_stream(f"/shardplan.v1.{method}")(request) for _ in range(count)]
        time.sleep(10 * SECONDS)
    call = channel.unary_unary(f"/shardplan.v1.{method}")
    calls = [call.future(request) for _ in range(count)]
    while True:
        calls.pop(0).exception()
        calls.append(call.future(request))


def milliseconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return 1000 * (time.perf_counter() - start)


def measure(name):
    with Daemon("--queue-memory", "64MiB" if "unread" in name else "2GiB") as daemon:
        large = daemon.cli.json("plan", MODELS / "llama3-70b.pt2", "--mesh", "16x8")["key"]
        small = daemon.cli.json("plan", MODELS / "gpt2.pt2", "--mesh", "4")["key"]
        hit = messages().GetPlanRequest(key=small)
        context = multiprocessing.get_context("spawn")
        started = context.Event()
        caller = context.Process(target=make_calls, args=(daemon.address, large, name, started))
        caller.start()
        started.wait()
        hits, statuses, end = [], [], time.monotonic() + SECONDS
        while time.monotonic() < end:
            hits.append(milliseconds(daemon.call, "Planner/GetPlan", hit))
            statuses.append(milliseconds(daemon.status))
            time.sleep(0.01)
        peak = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{daemon.process.pid}/status").read_text())
        caller.kill()
        caller.join()
    times = (f"{statistics.median(each):7.1f} {max(each):7.1f}" for each in (hits, statuses))
    print(f"{name:26}", *times, f"{int(peak[1]) >> 10:9}", flush=True)


if __name__ == "__main__":
    print(f"{'ms (median, worst) of':26} {'a hit':>15} {'status':>15}  peak MiB")
    for load in loads(""):
        measure(load)

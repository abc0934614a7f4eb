"""How long a save stops training, beside a local copy; and what repeating a send saves.

    PYTHONPATH=tests:client/python:tests/client/python python tests/bench/live_jobs_bench.py

Figures are rank 0's: the first round, and the median of the later ones. The CPU time of a pause is
that of the calling thread, and that of a whole job the process's.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from ranks import Ranks, device_mesh
from torch.distributed.tensor import DTensor, Shard

import shardplan
from support.programs import Daemon

ROUNDS = 6


def timed(rows, name, work, cpu_clock=time.process_time):
    dist.barrier()
    start, cpu_start = time.perf_counter(), cpu_clock()
    result = work()
    rows.setdefault(name, []).append((time.perf_counter() - start, cpu_clock() - cpu_start))
    return result


def measure(folder, mib, count):
    mesh, rows = device_mesh((2,)), {}
    shards = {f"layer {i}": torch.rand((mib << 18) // count) for i in range(count)}
    state = {key: DTensor.from_local(shard, mesh, [Shard(0)]) for key, shard in shards.items()}
    move = shardplan.receive_state_dict if dist.get_rank() else shardplan.send_state_dict
    save, load, path = shardplan.save_checkpoint, shardplan.load_checkpoint, folder / "saved"
    for _ in range(ROUNDS):
        timed(rows, "local copy", lambda: [s.clone() for s in shards.values()], time.thread_time)
        job = timed(rows, "a save's pause", lambda: save(state, path, mesh), time.thread_time)
        timed(rows, "the rest of it", job.wait)
        timed(rows, "load", lambda: load(state, path, mesh))
        timed(rows, "send", lambda: move(shards))
        if dist.get_rank() == 0:
            shutil.rmtree(path)
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mib", type=int, default=512, help="on each of two ranks")
    parser.add_argument("--tensors", type=int, default=256)
    options = parser.parse_args()
    with (
        Daemon() as daemon,
        Ranks(2, {"SHARDPLAN_SERVER": daemon.address}) as ranks,
        tempfile.TemporaryDirectory() as folder,
    ):
        rows = ranks.run(measure, Path(folder), options.mib, options.tensors)[0]
    print(f"{'ms':16}{'first':>10}{'its CPU':>10}{'later':>10}{'its CPU':>10}")
    for name, (first, *later) in rows.items():
        figures = *first, *map(statistics.median, zip(*later, strict=True))
        print(f"{name:16}" + "".join(f"{1e3 * seconds:10.1f}" for seconds in figures))


if __name__ == "__main__":
    main()

"""shardplan.redistribute beside DTensor.redistribute, gloo's own collectives and memcpy.

    PYTHONPATH=tests:client/python:tests/client/python python tests/bench/transfer_bench.py

Sizes are those of the whole float32 tensor. A figure is the median of rounds that take turns
among the contenders, on the slowest rank. malloc is told to reuse memory, which favours gloo.
"""

import argparse
import ctypes
import itertools
import logging
import statistics
import time
import warnings

import torch
import torch.distributed as dist
from ranks import Ranks, device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import shardplan
from support.programs import Daemon

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
ROUNDS = 5


def contenders(elements):
    """By operation: ours, DTensor's, gloo's collective into buffers it reuses, and memcpy."""
    mesh = device_mesh((dist.get_world_size(),))
    rows = 1 << (elements.bit_length() // 2)
    whole, out = torch.rand(rows, elements // rows), torch.zeros(rows, elements // rows)
    part, part_out = whole.chunk(mesh.size())[0].clone(), out.chunk(mesh.size())[0]

    def row(local, before, after, *others):
        source = DTensor.from_local(local, mesh, [before])

        def ours():
            return shardplan.redistribute(source, [after])

        def theirs():
            return source.redistribute(mesh, [after])

        torch.testing.assert_close(ours().to_local(), theirs().to_local())
        return [ours, theirs, *others]

    def gather():
        dist.all_gather_into_tensor(out, part)

    def reduce_scatter():
        dist.reduce_scatter_tensor(part_out, whole)

    return {
        "gather": row(part, Shard(0), Replicate(), gather, lambda: out.copy_(whole)),
        "all-to-all": row(part, Shard(0), Shard(1), lambda: dist.all_to_all_single(part_out, part)),
        "all-reduce": row(whole, Partial(), Replicate(), lambda: dist.all_reduce(out)),
        "reduce-scatter": row(whole, Partial(), Shard(0), reduce_scatter),
    }


def seconds_each(work, repeats):
    dist.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    slowest = torch.tensor((time.perf_counter() - start) / repeats)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def measure(size):
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore", FutureWarning)
    ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    figures = {}
    for name, row in contenders(size // 4).items():
        repeats = [min(1000, 1 + int(0.1 / seconds_each(work, 1))) for work in row]
        rounds = [list(map(seconds_each, row, repeats)) for _ in range(ROUNDS)]
        figures[name] = [statistics.median(column) for column in zip(*rounds, strict=True)]
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--transport", nargs="+", default=["sm", "tcp"], help="as in UCX_TLS")
    parser.add_argument("--kib", type=int, nargs="+", default=[64, 65536])
    options = parser.parse_args()
    print("transport ranks    KiB operation       ours ms  DTensor ms (x)    gloo ms (x)  / memcpy")
    with Daemon() as daemon:
        for transport, count in itertools.product(options.transport, options.ranks):
            with Ranks(count, {"SHARDPLAN_SERVER": daemon.address, "UCX_TLS": transport}) as ranks:
                for kib in options.kib:
                    for name, (ours, *others) in ranks.run(measure, kib << 10)[0].items():
                        peers = "".join(f" {1e3 * t:8.3f} {t / ours:5.1f}x" for t in others[:2])
                        memcpy = "".join(f" {ours / t:8.2f}" for t in others[2:])
                        label = f"{transport:9} {count:5} {kib:6} {name:14}"
                        print(f"{label} {1e3 * ours:8.3f}{peers}{memcpy}", flush=True)


if __name__ == "__main__":
    main()

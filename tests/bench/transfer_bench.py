"""shardplan.redistribute beside DTensor.redistribute, gloo, bare sockets and memcpy.

    PYTHONPATH=tests:client/python:tests/client/python python tests/bench/transfer_bench.py

Sizes are those of the whole float32 tensor. A figure is the median of rounds that take turns
among the contenders, on the slowest rank. malloc is told to reuse memory, which favours gloo.
With --cpu it is the ranks' mean CPU time, which other work on the machine disturbs less. The
sockets carry the same bytes over the loopback, and do nothing else: the floor for TCP.
"""

import argparse
import contextlib
import ctypes
import functools
import itertools
import logging
import select
import socket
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


@functools.cache
def ring():
    """A socket to the next rank, and one from the last."""
    server, ports = socket.create_server(("127.0.0.1", 0)), [None] * dist.get_world_size()
    dist.all_gather_object(ports, server.getsockname()[1])
    ends = socket.create_connection(("127.0.0.1", ports[dist.get_rank() - 1])), server.accept()[0]
    for end in ends:
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        end.setblocking(False)
    return ends


def through_sockets(source, target, share, times):
    (ahead, behind), size = ring(), int(source.nbytes * share)
    for _ in range(times):
        unsent, unfilled = (memoryview(t.numpy()).cast("B")[:size] for t in (source, target))
        while unsent or unfilled:
            select.select([behind] * bool(unfilled), [ahead] * bool(unsent), [])
            with contextlib.suppress(BlockingIOError):
                unsent = unsent[ahead.send(unsent[: 1 << 20]) :] if unsent else unsent
            with contextlib.suppress(BlockingIOError):
                unfilled = unfilled[behind.recv_into(unfilled) :] if unfilled else unfilled


def contenders(elements):
    """By operation: ours, DTensor's, gloo's collective into buffers it reuses, sockets, memcpy."""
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

        def checked():
            torch.testing.assert_close(ours().to_local(), theirs().to_local())
            return [ours, theirs, *others]

        return checked

    def gather():
        dist.all_gather_into_tensor(out, part)

    def reduce_scatter():
        dist.reduce_scatter_tensor(part_out, whole)

    def all_to_all():
        dist.all_to_all_single(part_out, part)

    def sockets(share=1, times=1):
        return lambda: through_sockets(whole, out, share * (1 - 1 / mesh.size()), times)

    return {
        "gather": row(part, Shard(0), Replicate(), gather, sockets(), lambda: out.copy_(whole)),
        "all-to-all": row(part, Shard(0), Shard(1), all_to_all, sockets(1 / mesh.size())),
        "all-reduce": row(
            whole, Partial(), Replicate(), lambda: dist.all_reduce(out), sockets(times=2)
        ),
        "reduce-scatter": row(whole, Partial(), Shard(0), reduce_scatter, sockets()),
    }


def seconds_each(work, repeats, cpu):
    clock = time.process_time if cpu else time.perf_counter
    dist.barrier()
    start = clock()
    for _ in range(repeats):
        work()
    seconds = torch.tensor((clock() - start) / repeats)
    dist.all_reduce(seconds, dist.ReduceOp.SUM if cpu else dist.ReduceOp.MAX)
    return seconds.item() / (dist.get_world_size() if cpu else 1)


def measure(size, operations, cpu):
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore", FutureWarning)
    ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    figures = {}
    for name, make_row in contenders(size // 4).items():
        if operations and name not in operations:
            continue
        row, timed = make_row(), functools.partial(seconds_each, cpu=cpu)
        repeats = [min(1000, 1 + int(0.1 / timed(work, 1))) for work in row]
        rounds = [list(map(timed, row, repeats)) for _ in range(ROUNDS)]
        figures[name] = [statistics.median(column) for column in zip(*rounds, strict=True)]
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--transport", nargs="+", default=["sm", "tcp"], help="as in UCX_TLS")
    parser.add_argument("--kib", type=int, nargs="+", default=[64, 65536])
    parser.add_argument("--operation", nargs="+", help="such as gather or all-reduce")
    parser.add_argument("--cpu", action="store_true", help="CPU time, in place of the clock's")
    options = parser.parse_args()
    print(
        "transport ranks    KiB operation       ours ms  DTensor ms (x)    gloo ms (x) "
        "sockets ms (x)  memcpy ms (x)"
    )
    with Daemon() as daemon:
        for transport, count in itertools.product(options.transport, options.ranks):
            with Ranks(count, {"SHARDPLAN_SERVER": daemon.address, "UCX_TLS": transport}) as ranks:
                for kib in options.kib:
                    figures = ranks.run(measure, kib << 10, options.operation, options.cpu)[0]
                    for name, (ours, *others) in figures.items():
                        peers = "".join(f" {1e3 * t:8.3f} {t / ours:5.2f}x" for t in others)
                        label = f"{transport:9} {count:5} {kib:6} {name:14}"
                        print(f"{label} {1e3 * ours:8.3f}{peers}", flush=True)


if __name__ == "__main__":
    main()

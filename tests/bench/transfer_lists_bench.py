"""The daemon's CPU time for the transfer lists of Llama-70B, from FSDP ranks to replicas split
eight ways, on hosts of 8. The ranks are simulated: each asks for all 723 tensors.

    python tests/bench/transfer_lists_bench.py [--all]
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.programs import Daemon, messages

WIDTH, KEYS, HIDDEN, VOCABULARY, LAYERS = 8192, 1024, 28672, 128256, 80
BLOCK = [
    *[([WIDTH, WIDTH], "S1R"), ([KEYS, WIDTH], "S1R"), ([KEYS, WIDTH], "S1R")],
    *[([WIDTH, WIDTH], "RS1"), ([HIDDEN, WIDTH], "S1R"), ([HIDDEN, WIDTH], "S1R")],
    *[([WIDTH, HIDDEN], "RS1"), ([WIDTH], "R"), ([WIDTH], "R")],
]
TENSORS = [*BLOCK * LAYERS, *[([VOCABULARY, WIDTH], "S1R")] * 2, ([WIDTH], "R")]


def request_without_rank(senders, replicas):
    processes = senders + 8 * replicas
    request = messages().TransfersRequest(hosts=[process // 8 for process in range(processes)])
    for index, (shape, layout) in enumerate(TENSORS):
        request.changes.add(
            name=f"tensor {index}",
            shape=shape,
            dtype="bfloat16",
            mesh=[senders],
            to_mesh=[replicas, 8],
            to_ranks=range(senders, processes),
            **{"from": "S0R"[: len(shape) + 1], "to": layout},
        )
    return request.SerializeToString()


def cpu_seconds(daemon):
    threads = Path(f"/proc/{daemon.process.pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def measure(daemon, common, ranks):
    """CPU seconds, and the bytes of the answers."""
    call = daemon.channel.unary_unary("/shardplan.v1.Router/ListTransfers")

    def ask(rank):
        return len(call(common + messages().TransfersRequest(rank=rank).SerializeToString()))

    before = cpu_seconds(daemon)
    with ThreadPoolExecutor(2) as pool:
        size = sum(pool.map(ask, ranks))
    return cpu_seconds(daemon) - before, size


def main():
    with Daemon() as daemon:
        print("senders  replicas  rank of a  CPU ms  list MB")
        for senders, replicas in [(104, 6), (1024, 64), (8192, 512)]:
            common = request_without_rank(senders, replicas)
            for role, first in [("sender", 0), ("receiver", senders)]:
                seconds, size = measure(daemon, common, range(first, first + 8))
                print(f"{senders:7} {replicas:9}  {role:9} {seconds / 8e-3:7.1f} {size / 8e6:8.1f}")
        if "--all" in sys.argv:
            seconds, size = measure(daemon, request_without_rank(1024, 64), range(1536))
            print(f"all 1,536 lists: {seconds:.1f} CPU s, {size / 1e9:.1f} GB")


if __name__ == "__main__":
    main()

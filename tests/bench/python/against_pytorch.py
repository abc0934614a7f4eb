"""A step under our plan beside PyTorch's DDP, FSDP2 and tensor-parallel API, on 2 processes.

PYTHONPATH=tests/client/python:client/python python tests/bench/python/against_pytorch.py

A step is forward, backward and AdamW's update. A peer that needs more memory than the case allows
is timed but does not count.
"""

import argparse
import copy
import json
import statistics
import tempfile
from dataclasses import dataclass

import measures
import timing
import torch
import torch.distributed as dist
from ranks import Ranks, device_mesh
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

import shardplan


@dataclass(frozen=True)
class Case:
    width: int
    hidden: int
    heads: int
    layers: int
    batch: int
    length: int
    memory: int | None = None


CASES = {
    "long batch": Case(width=256, hidden=1024, heads=4, layers=2, batch=32, length=64),
    "wide layers": Case(width=1024, hidden=4096, heads=16, layers=2, batch=2, length=16),
    "tight memory": Case(
        width=384, hidden=384, heads=6, layers=6, batch=16, length=64, memory=95 << 20
    ),
}


class Block(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.head_size = case.width // case.heads
        self.first_norm, self.second_norm = nn.LayerNorm(case.width), nn.LayerNorm(case.width)
        self.q, self.k, self.v, self.o = (nn.Linear(case.width, case.width) for _ in range(4))
        self.up, self.down = nn.Linear(case.width, case.hidden), nn.Linear(case.hidden, case.width)

    def forward(self, x):
        normed = self.first_norm(x)
        q, k, v = (
            project(normed).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for project in (self.q, self.k, self.v)
        )
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.o(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.second_norm(x))))


class Transformer(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(case) for _ in range(case.layers)))

    def forward(self, x):
        return self.blocks(x).square().mean()


def contenders(case, **options):
    torch.manual_seed(0)
    model, x = Transformer(case), torch.randn(case.batch, case.length, case.width)
    mesh, own_rows = device_mesh((2,)), x.chunk(2)[dist.get_rank()]
    ddp, fsdp, tp = (copy.deepcopy(model) for _ in range(3))
    for block in fsdp.blocks:
        fully_shard(block, mesh=mesh)
    for block in tp.blocks:
        styles = {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
        parallelize_module(
            block, mesh, styles | {name: RowwiseParallel() for name in ("o", "down")}
        )
    ours = shardplan.parallelize(model, (x,), mesh, memory=case.memory, **options)
    return {
        "ddp": (nn.parallel.DistributedDataParallel(ddp), {"x": own_rows}),
        "fsdp2": (fully_shard(fsdp, mesh=mesh), {"x": own_rows}),
        "tp": (tp, {"x": x}),
        "shardplan": (ours, {"x": x}),
    }


def race(name, rounds, **options):
    models = contenders(CASES[name], **options)
    limited = CASES[name].memory is not None
    seconds = timing.time_steps(models, rounds, update=True)
    return {
        contender: (
            statistics.median(seconds[contender]),
            measures.peak_bytes(*model) if limited else 0,
        )
        for contender, model in models.items()
    }


def report(name, results):
    limit = CASES[name].memory or float("inf")
    print(name)
    for contender, (seconds, peak) in results.items():
        memory = f"{peak / 2**20:7.1f} MiB" if peak else ""
        note = "  over the limit" if peak > limit else ""
        print(f"  {contender:10} {seconds * 1e3:7.1f} ms {memory}{note}")
    ours, _ = results.pop("shardplan")
    best, peer = min((seconds, peer) for peer, (seconds, peak) in results.items() if peak <= limit)
    print(f"  ours / {peer}: {ours / best:.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--transport", default="torch")
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    with Ranks(2) as ranks, tempfile.NamedTemporaryFile("w") as profile:
        json.dump(ranks.run(timing.calibrate, options.transport)[0], profile)
        profile.flush()
        for name in options.cases:
            planning = {"cluster": profile.name, "transport": options.transport}
            report(name, ranks.run(race, name, options.rounds, **planning)[0])


if __name__ == "__main__":
    main()

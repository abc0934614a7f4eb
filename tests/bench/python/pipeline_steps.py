"""A pipeline's step beside torch.distributed.pipelining's, with the same cut and schedule.

PYTHONPATH=tests/client/python:client/python python tests/bench/python/pipeline_steps.py
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from ranks import Ranks, device_mesh
from torch import nn
from torch.distributed import pipelining
from torch.nn import functional

import shardplan

VOCABULARY, LAYERS, MICROBATCHES = 1024, 8, 8
PEERS = {
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zbv": pipelining.ScheduleZBVZeroBubble,
}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.first_norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.second_norm(x))))


def loss_of(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


class Decoder(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(LAYERS)))
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, ids, labels):
        return loss_of(self.head(self.blocks(self.embedding(ids))), labels)


def peer_step(model, schedule, count, ids, labels):
    """`count` is that of the chunks."""
    rank, ranks, size = dist.get_rank(), dist.get_world_size(), LAYERS // count
    own = [rank, count - 1 - rank] if schedule == "zbv" else range(rank, count, ranks)
    stages = []
    for chunk in own:
        first, last = [model.embedding] * (chunk == 0), [model.head] * (chunk == count - 1)
        modules = nn.Sequential(*first, *model.blocks[chunk * size : (chunk + 1) * size], *last)
        stages.append(pipelining.PipelineStage(modules, chunk, count, torch.device("cpu")))
    peer = PEERS[schedule](stages[0] if schedule == "1f1b" else stages, MICROBATCHES, loss_of)
    target = {"target": labels} if count - 1 in own else {}
    return lambda: peer.step(*[ids] * (0 in own), **target, return_outputs=False)


def measure(schedule, width, length, rounds, transport):
    """For each round and each of the two: seconds on the slowest rank, and all ranks' CPU time."""
    torch.manual_seed(0)
    model, ranks = Decoder(width), dist.get_world_size()
    ids, labels = torch.randint(VOCABULARY, (2, 2 * MICROBATCHES, length))
    count = ranks * (1 if schedule == "1f1b" else 2)
    sharded = shardplan.parallelize(
        model,
        (ids[:2], labels[:2]),
        device_mesh((ranks,)),
        transport=transport,
        pipeline=ranks,
        schedule=schedule,
        cut=[f"blocks.{chunk * LAYERS // count}" for chunk in range(1, count)],
        microbatches=MICROBATCHES,
        recompute="never",
    )
    ours = lambda: shardplan.step(sharded, ids, labels)  # noqa: E731
    steps = ours, peer_step(model, schedule, count, ids, labels)
    wall, cpu = torch.zeros(2, rounds + 1, 2, dtype=torch.float64)
    for turn in range(rounds + 1):
        sharded.zero_grad(), model.zero_grad()
        for index in (turn % 2, 1 - turn % 2):
            dist.barrier()
            started = time.perf_counter(), time.process_time()
            steps[index]()
            wall[turn, index] = time.perf_counter() - started[0]
            cpu[turn, index] = time.process_time() - started[1]
    for name, parameter in sharded.named_parameters():
        torch.testing.assert_close(parameter.grad.to_local(), model.get_parameter(name).grad)
    dist.all_reduce(wall, dist.ReduceOp.MAX)
    dist.all_reduce(cpu)
    return wall[1:].tolist(), cpu[1:].tolist()


def summary(pairs):
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    ratio = statistics.median(a / b for a, b in pairs)
    return f"{ours * 1e3:9.0f}{theirs * 1e3:9.0f}{ratio:7.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2, choices=(2, 4))
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 256])
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--transport", default="torch")
    asked = parser.parse_args()
    print(f"{'':18}{'ms':>9}{'peer':>9}{'ratio':>7}{'CPU ms':>9}{'peer':>9}{'ratio':>7}")
    with Ranks(asked.ranks) as ranks:
        for width in asked.widths:
            for schedule in PEERS:
                case = schedule, width, asked.length, asked.rounds, asked.transport
                (wall, cpu), *_ = ranks.run(measure, *case, timeout=1800)
                print(f"{schedule:12}{width:6}{summary(wall)}{summary(cpu)}", flush=True)


if __name__ == "__main__":
    main()

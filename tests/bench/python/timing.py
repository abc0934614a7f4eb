"""Step times, on every rank of a group."""

import time

import measures
import torch
import torch.distributed as dist
from ranks import device_mesh

from shardplan.calibrate import measure


def _adamw(model):
    """The tensor-parallel API leaves some parameters plain, and a fused update cannot mix them."""
    by_type = {}
    for parameter in model.parameters():
        by_type.setdefault(type(parameter), []).append(parameter)
    return torch.optim.AdamW([{"params": group} for group in by_type.values()], fused=True)


def time_steps(models, rounds, update=False):
    """By name, the seconds of a step in each round, on the slowest rank. `models`
    holds (module, batch). They take turns, so that a change in the machine's speed hits all."""
    seconds = torch.zeros(len(models), rounds + 1, dtype=torch.float64)
    optimizers = [_adamw(model) for model, _ in models.values()]
    for turn in range(rounds + 1):
        for index, (model, batch) in enumerate(models.values()):
            dist.barrier()
            start = time.perf_counter()
            measures.loss_of(model(**batch)).backward()
            if update:
                optimizers[index].step()
            seconds[index, turn] = time.perf_counter() - start
            model.zero_grad()
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return dict(zip(models, seconds[:, 1:].tolist(), strict=True))


def calibrate(transport):
    return measure(device_mesh((1, dist.get_world_size())), transport)

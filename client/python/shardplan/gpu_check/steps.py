"""Training steps on the GPUs, measured beside their plan's prediction."""

import gc
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._pytree import tree_leaves

import shardplan

_WARM_UP_STEPS, _TIMED_STEPS = 3, 7


class Figures(NamedTuple):
    step_seconds: float
    update_seconds: float
    peak_bytes: int


def measure(
    model: torch.nn.Module, args: Any, mesh: DeviceMesh, kwargs: Any = None, **options: Any
) -> tuple[Figures, Figures]:
    """Predicted and measured figures of a step with AdamW. The model's first result is its loss."""
    sharded = shardplan.parallelize(model, args, mesh, kwargs, **options)
    model.to("meta")
    plan = sharded.plan.to_dict()
    optimizer = torch.optim.AdamW(sharded.parameters(), 1e-5)

    def step() -> None:
        results = sharded(*args, **(kwargs or {}))
        (results if isinstance(results, torch.Tensor) else results[0]).backward()

    def update() -> None:
        optimizer.step()
        optimizer.zero_grad()

    gc.collect()
    times = []
    for _ in range(_WARM_UP_STEPS + _TIMED_STEPS):
        torch.cuda.reset_peak_memory_stats()
        times.append((_seconds(step), _seconds(update)))
    steps, updates = zip(*times[_WARM_UP_STEPS:], strict=True)
    # A plan counts a rank's own rows, and not the whole batch that they are taken from.
    batch = sum(t.nbytes for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor))
    peak = torch.cuda.max_memory_allocated() - batch * (mesh.size() - 1) // mesh.size()
    return (
        Figures(plan["step_seconds"], plan["update_seconds"], plan["peak_bytes"]),
        Figures(statistics.median(steps), statistics.median(updates), peak),
    )


def _seconds(work: Callable[[], None]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


HEADING = f"{'measured / predicted':28}{'step, ms':>24}{'update, ms':>24}{'peak, GiB':>24}"


def row(name: str, predicted: Figures, measured: Figures) -> str:
    cells = (
        f"{real * unit:.1f} / {planned * unit:.1f} {planned / real - 1:+5.0%}"
        for real, planned, unit in zip(measured, predicted, (1e3, 1e3, 2**-30), strict=True)
    )
    return f"{name:28}" + "".join(f"{cell:>24}" for cell in cells)

"""Runs the CUDA kernels, trains on NCCL beside an unsharded copy, and prints measured beside
predicted time and memory. It needs the wheel and torch alone."""

import argparse
import gc
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import shardplan
from shardplan.gpu_check import steps
from shardplan.gpu_check.models import ConvNet, Decoder, VisionTransformer
from shardplan.installation import find_program

# The model, its rows for each GPU, and the plan's options. All fit in 40 GB.
_MIXED = {"compute_dtype": "bfloat16"}
_TIMED: dict[str, tuple[Callable[[], Any], int, dict[str, Any]]] = {
    "decoder 1B, length 4096": (lambda: Decoder(2048, 16, 4096), 1, _MIXED),
    "the same, recomputed": (lambda: Decoder(2048, 16, 4096), 4, {**_MIXED, "recompute": "always"}),
    "decoder 0.3B, length 16384": (lambda: Decoder(1024, 16, 16384), 1, _MIXED),
    "decoder 0.1B, length 256": (lambda: Decoder(512, 24, 256), 1, _MIXED),
    "decoder 0.2B, float32": (lambda: Decoder(1024, 8, 1024), 4, {}),
    "vision transformer 0.3B": (lambda: VisionTransformer(1024, 24), 64, _MIXED),
    "convolutional net": (lambda: ConvNet(128, 3), 128, _MIXED),
}
_COMPARED: dict[str, dict[str, Any]] = {
    "chosen": {},
    "ddp": {"baseline": "ddp"},
    "fsdp": {"baseline": "fsdp"},
    "fsdp, recomputed": {"baseline": "fsdp", "recompute": "always", "gather_again": "always"},
    "tp": {"baseline": "tp"},
    "random": {"random_seed": 1},
}


def _say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def _on_gpu(build: Callable[[], Any], rows: int) -> tuple[torch.nn.Module, Any]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = build()
        return model, model.batch(rows)


def _compare_numbers(mesh: DeviceMesh) -> None:
    _say(f"\nTraining on {mesh.size()} NCCL ranks beside an unsharded copy, in float32")
    for name, options in _COMPARED.items():
        model, batch = _on_gpu(lambda: Decoder(256 * mesh.size(), 2, 128, 1000), 2 * mesh.size())
        error = shardplan.check(model, batch, mesh, **options)
        _say(f"{name:28}largest relative error {error:.1e}")


def _time_steps(mesh: DeviceMesh) -> None:
    _say(f"\nSteps with AdamW on {mesh.size()} x {torch.cuda.get_device_name()}\n{steps.HEADING}")
    for name, (build, rows, options) in _TIMED.items():
        figures = steps.measure(*_on_gpu(build, rows * mesh.size()), mesh, **options)
        _say(steps.row(name, *figures))
        gc.collect()
        torch.cuda.empty_cache()


def _run_rank(rank: int, ranks: int, store: str, work: Callable[[DeviceMesh], None]) -> None:
    gpus = torch.cuda.device_count()
    if ranks > gpus:
        # NCCL lets ranks share a GPU only if it takes them to be on different hosts.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(rank % gpus)
    dist.init_process_group("nccl", f"file://{store}", world_size=ranks, rank=rank)
    work(init_device_mesh("cuda", (ranks,)))
    dist.destroy_process_group()


def _passes_on_ranks(work: Callable[[DeviceMesh], None], ranks: int) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.multiprocessing.start_processes(_run_rank, (ranks, f"{folder}/s", work), ranks)
        except (
            torch.multiprocessing.ProcessRaisedException,
            torch.multiprocessing.ProcessExitedException,
        ) as error:
            print(error, file=sys.stderr)
            return False
    return True


def _kernels_pass() -> bool:
    program = find_program("shardplan-cuda-test")
    if program is None:
        print("shardplan-cuda-test is missing: build shardplan where nvcc is", file=sys.stderr)
        return False
    print("The transfer engine's CUDA kernels", flush=True)
    return subprocess.run([program, "--benchmark"], check=False).returncode == 0


def main() -> None:
    parts = ("kernels", "numbers", "steps")
    parser = argparse.ArgumentParser("python -m shardplan.gpu_check", description=__doc__)
    parser.add_argument("--only", choices=parts, help="run this part alone")
    only = parser.parse_args().only
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not gpus:
        sys.exit("shardplan: this check needs a GPU, and PyTorch sees none")
    checks = (
        _kernels_pass,
        lambda: _passes_on_ranks(_compare_numbers, max(gpus, 2)),
        lambda: _passes_on_ranks(_time_steps, gpus),
    )
    failed = [
        part
        for part, passes in zip(parts, checks, strict=True)
        if only in (None, part) and not passes()
    ]
    if failed:
        sys.exit(f"shardplan: failed: {', '.join(failed)}")

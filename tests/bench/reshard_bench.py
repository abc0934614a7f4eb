"""Resharding gpt2 beside PyTorch's consolidation and a plain copy, all flushed to disk.

Run with PYTHONPATH=tests:client/python.
"""

import os
import resource
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import hf_hub_download

from support.programs import Daemon


def timed(name: str, output: Path, work: Callable[[], object]) -> None:
    start = time.perf_counter()
    work()
    for path in output.iterdir():
        with open(path, "rb") as file:
            os.fsync(file.fileno())
    print(f"{name:36} {time.perf_counter() - start:6.2f} s")


def consolidate_with_torch(split: Path, output: Path, names: list[str]) -> None:
    from torch.distributed.checkpoint import _consolidate_hf_safetensors as peer

    files = dict.fromkeys(names, 1)
    output.mkdir()
    timed(
        "8 files to 1, PyTorch",
        output,
        lambda: peer.consolidate_safetensors_files(str(split), str(output), files),
    )


def main(folder: Path) -> None:
    source = Path(hf_hub_download("openai-community/gpt2", "model.safetensors"))
    copy, split, whole = folder / "copy", folder / "split", folder / "whole"
    copy.mkdir()
    with open(source, "rb") as file:  # every run finds its input in the page cache
        while file.read(1 << 20):
            pass
    timed("a plain copy", copy, lambda: shutil.copy(source, copy))
    layouts = ["--mesh=2x4", "--layout=*=S0S1", "--dedup"]
    with Daemon() as daemon:
        result = {}
        timed(
            "1 file to 8, shardplan",
            split,
            lambda: result.update(daemon.cli.json("reshard", source, split, *layouts)),
        )
        timed(
            "8 files to 1, shardplan",
            whole,
            lambda: daemon.cli("reshard", split, whole, "--mesh=1"),
        )
    # An upper bound: a child's peak starts from that of this process.
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(f"the largest process took at most {peak >> 10} MiB for {result['bytes'] >> 20} MiB")
    consolidate_with_torch(split, folder / "peer", list(result["layouts"]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))

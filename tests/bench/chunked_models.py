"""Measured peak and time of chunked models, beside the models as they are.

PYTHONPATH=tests:client/python python tests/bench/chunked_models.py [MODEL...]
"""

import argparse
import time

import torch

import shardplan
from client.analysis import chunk_models

MODELS = {
    "attention": lambda: chunk_models.attention(length=4096, width=1024, heads=16),
    "vit": lambda: chunk_models.vit(batch=32, pixels=224, width=384, heads=6, layers=4),
    "gpt2": lambda: chunk_models.gpt2(batch=2, length=1024, width=768, heads=12, layers=4),
    "evoformer": lambda: chunk_models.evoformer(sequences=64, residues=256, width=32, heads=4),
}


def best_seconds(modules, args, rounds):
    """Taking turns, so that both meet the same load."""
    times = [[] for _ in modules]
    for _ in range(rounds):
        for module, taken in zip(modules, times, strict=True):
            start = time.perf_counter()
            module(*args)
            taken.append(time.perf_counter() - start)
    return map(min, times)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--share", type=float, default=0.15, help="of the peak, as the budget")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print("model       MiB before  MiB after  saved  predicted/measured  s before  time ratio")
    for name in options.models:
        model, args = MODELS[name]()
        before = chunk_models.measured_peak(model, *args)
        small = shardplan.chunk(model, args, memory=int(options.share * before))
        torch.testing.assert_close(small(*args), model(*args), atol=1e-3, rtol=1e-3)
        after = chunk_models.measured_peak(small, *args)
        whole, chunked = best_seconds([model, small], args, options.rounds)
        print(
            f"{name:10}  {before / 2**20:10.1f}  {after / 2**20:9.1f}  {1 - after / before:5.1%}  "
            f"{small.peak_bytes / after:18.3f}  {whole:8.2f}  {chunked / whole:10.2f}"
        )


if __name__ == "__main__":
    main()

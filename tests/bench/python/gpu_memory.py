"""Predicted peak memory beside the CUDA allocator's, for models at full size on the null GPU.

PYTHONPATH=tests:tests/client/python:client/python python tests/bench/python/gpu_memory.py [WORD...]
"""

import argparse
import dataclasses

import full_size

from null_gpu import MIB, Card, NullGpu, NullGpuError

H100 = Card(context_bytes=900 * MIB, communicator_bytes=600 * MIB)
A100 = dataclasses.replace(
    H100, name="NVIDIA A100-SXM4-40GB", memory_bytes=40326 * MIB, capability=(8, 0)
)
# The model, the mesh, the batch's rows and length, the options and the card.
CASES = [
    ("llama-8b", (2, 8), 32, 8192, {}, H100),
    ("llama-8b", (2, 8), 16, 8192, {"microbatches": 2}, H100),
    ("llama-8b", (8,), 8, 4096, {}, H100),
    ("llama-8b", (8,), 8, 512, {}, H100),
    ("llama-8b", (2, 8), 32, 4096, {}, A100),
    ("llama-8b", (8, 8), 64, 8192, {"baseline": "fsdp", "recompute": "always"}, H100),
    ("llama-8b", (2, 8), 16, 4096, {"baseline": "hsdp", "microbatches": 2}, H100),
    ("llama-8b", (2, 8), 4, 8192, {"baseline": "tp", "recompute": "never"}, H100),
    ("llama-70b", (8, 8), 64, 8192, {}, H100),
    ("llama-70b", (4, 8), 32, 2048, {"microbatches": 2}, H100),
    ("llama-70b", (8, 8), 16, 8192, {"baseline": "tp"}, H100),
    ("gpt2", (8,), 128, 1024, {}, H100),
    ("bert-large", (8,), 512, 512, {}, H100),
    ("bert-large", (2, 8), 2048, 512, {}, H100),
    ("bert-large", (8,), 64, 128, {"baseline": "ddp", "microbatches": 4}, H100),
    ("bert-large", (2, 4), 64, 512, {"baseline": "tp", "recompute": "always"}, H100),
    ("vit-large", (8,), 1024, 224, {}, H100),
    ("vit-large", (2, 8), 4096, 224, {}, A100),
    ("vit-large", (2, 4), 256, 224, {"baseline": "fsdp", "recompute": "always"}, H100),
    ("resnet-50", (8,), 2048, 224, {}, H100),
    ("resnet-50", (4,), 4096, 224, {}, A100),
    ("convnext", (8,), 1024, 224, {"baseline": "ddp", "microbatches": 2}, H100),
    ("mixtral", (2, 8), 16, 2048, {}, H100),
    ("mixtral", (4, 8), 32, 2048, {"baseline": "fsdp", "recompute": "always"}, H100),
    ("qwen3-moe", (2, 8), 16, 4096, {}, H100),
]


def label_of(name, mesh, rows, length, options, card):
    words = [f"{option}={value}" for option, value in options.items()]
    where = f"{'x'.join(map(str, mesh))} {card.name.split()[1][:4]}"
    return " ".join([name, where, f"{rows}x{length}", *words])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the cases whose line has one of these")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--drop-results", action="store_true", help="keep only the loss")
    asked = parser.parse_args()
    loop = {"steps": asked.steps, "keeps_results": not asked.drop_results}
    ratios, failures = [], 0
    print(f"{'GiB':66}  limit predicted allocated reserved  ratio")
    with NullGpu(preload=full_size.MODULES) as gpu:
        for *case, options, card in CASES:
            label = label_of(*case, options, card)
            if asked.words and not any(word in label for word in asked.words):
                continue
            try:
                peaks = gpu.run(full_size.peaks, *case, card=card, timeout=1800, **options, **loop)
            except NullGpuError as error:
                failures += 1
                print(f"{label:66} {str(error).splitlines()[-1]}", flush=True)
                continue
            ratios.append(peaks.predicted / peaks.allocated)
            sizes = "".join(f"{size / (1 << 30):9.2f}" for size in peaks)
            print(f"{label:64}{sizes}{ratios[-1]:8.3f}", flush=True)
    near = sum(abs(ratio - 1) <= 0.05 for ratio in ratios)
    print(f"{near} of {len(ratios)} within 5%; {failures} failed")


if __name__ == "__main__":
    main()

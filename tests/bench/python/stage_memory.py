"""Each pipeline stage's predicted peak over the CUDA allocator's, on the null GPU.

PYTHONPATH=tests:tests/client/python:client/python python tests/bench/python/stage_memory.py
"""

import argparse

import full_size

from null_gpu import NullGpu, NullGpuError

EIGHT_LAYERS = {"num_hidden_layers": 8}
TIED = {"num_hidden_layers": 4, "tie_word_embeddings": True}
AS_STORED = {"compute_dtype": None, "reduce_dtype": None}
SCHEDULES = {"1f1b": {}, "interleaved": {"stage_chunks": 2}, "zbv": {}}
# The model, the mesh, a microbatch's rows and length, the model's sizes and the options.
CASES = [
    ("llama-8b", (2, 4), 4, 8192, EIGHT_LAYERS, {"baseline": "fsdp", "hold_parameters": "never"}),
    ("llama-8b", (2, 8), 2, 8192, EIGHT_LAYERS, {"baseline": "tp"}),
    ("llama-8b", (4, 4), 4, 8192, EIGHT_LAYERS, {"memory": "24GiB"}),
    ("llama-8b", (2, 8), 8, 2048, TIED, {"baseline": "fsdp", "hold_parameters": "always"}),
    ("bert-large", (2, 2), 64, 512, EIGHT_LAYERS, {"baseline": "ddp", "recompute": "always"}),
    ("mixtral", (2, 8), 8, 4096, {"num_hidden_layers": 4}, {"experts": "routed"}),
    ("llama-8b", (4,), 1, 4096, EIGHT_LAYERS | {"dtype": "bfloat16"}, AS_STORED),
]


def peaks_by_stage(gpu, case, sizes, options):
    for stage in range(case[1][0]):
        yield gpu.run(full_size.stage_peaks, *case, stage, sizes, timeout=1800, **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the cases whose line has one of these")
    words, ratios, failures = parser.parse_args().words, [], 0
    with NullGpu(preload=full_size.MODULES) as gpu:
        for *case, sizes, options in CASES:
            for schedule, more in SCHEDULES.items():
                label = " ".join(map(str, [*case, *options.values(), schedule]))
                if words and not any(word in label for word in words):
                    continue
                asked = options | more | {"schedule": schedule, "microbatches": 2 * case[1][0]}
                try:
                    peaks = list(peaks_by_stage(gpu, case, sizes, asked))
                except NullGpuError as error:
                    failures += 1
                    print(f"{label:52} {str(error).splitlines()[-1]}", flush=True)
                    continue
                ratios += [predicted / allocated for predicted, allocated in peaks]
                cells = (f"{p / 2**30:7.2f}/{a / 2**30:5.2f} GiB {p / a:.3f}" for p, a in peaks)
                print(f"{label:52}", *cells, flush=True)
    near = sum(abs(ratio - 1) <= 0.05 for ratio in ratios)
    print(f"{near} of {len(ratios)} stages within 5%; {failures} cases failed")


if __name__ == "__main__":
    main()

"""What a step asks of the host on the null GPU, beside FSDP2 and PyTorch's tensor parallelism.

PYTHONPATH=tests:tests/client/python:client/python python tests/bench/python/lean_step.py

Host time is the process's CPU time in the fastest step.
"""

import argparse

import host_work

from null_gpu import NullGpu

# The mesh, and the contenders with PyTorch's first.
RACES = {
    "fsdp": ((8, 8), ["FSDP2", "fsdp", "fsdp, as FSDP2", "local", "chosen"]),
    "tp": ((8,), ["TP", "tp"]),
}


def report(title, found):
    print(f"{title:20} launches  NCCL kernels  NCCL calls  syncs  host ms  ratio")
    peer = next(iter(found.values()))
    for kind, work in found.items():
        print(
            f"  {kind:18} {work.launches:8} {work.nccl_launches:13} {work.nccl_calls:11} "
            f"{work.syncs:6} {work.host_seconds * 1e3:8.1f} "
            f"{work.host_seconds / peer.host_seconds:6.2f}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=host_work.MODELS, choices=host_work.MODELS)
    parser.add_argument("--races", nargs="+", default=RACES, choices=RACES)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--update", action="store_true", help="include AdamW's step")
    options = parser.parse_args()
    with NullGpu(preload=["host_work"]) as gpu:
        for name in options.models:
            for race in options.races:
                if race == "tp" and name not in ("llama", "qwen3"):
                    continue
                arguments = name, *RACES[race], None, options.steps, options.update
                found = gpu.run(host_work.compare, *arguments, timeout=900)
                report(f"{name} on {'x'.join(map(str, RACES[race][0]))}", found)


if __name__ == "__main__":
    main()

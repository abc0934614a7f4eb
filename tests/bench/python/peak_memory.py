"""Predicted peak memory beside the allocator's, for every family and kind of plan.

PYTHONPATH=tests/client/python:client/python python tests/bench/python/peak_memory.py
"""

import argparse
import itertools

import families
import measures
import plans
import torch
from ranks import Ranks

SIZES = {
    "activations": {"width": 64, "layers": 3, "batch": 16, "length": 32},
    "weights": {"width": 256, "layers": 3, "batch": 4, "length": 16},
}


def measure(family, kind, mesh, heavy, recompute):
    sizes = SIZES[heavy] | {"dtype": torch.float32}
    model, batch = plans.sharded(family, kind, mesh, sizes, recompute=recompute)
    return model.plan.message.peak_bytes, measures.peak_bytes(model, batch)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", default=list(families.FAMILIES))
    parser.add_argument("--kinds", nargs="*", default=["chosen", *plans.PINNED])
    parser.add_argument("--seeds", type=int, default=1, help="random plans of each")
    parser.add_argument("--mesh", default="2x2")
    parser.add_argument("--recompute", default="auto")
    options = parser.parse_args()
    mesh = tuple(map(int, options.mesh.split("x")))
    kinds = [*options.kinds, *range(1, options.seeds + 1)]
    ratios = []
    print("predicted / measured" + "".join(f"{kind:>10}" for kind in kinds))
    with Ranks(4, preload=families.MODULES) as ranks:
        for family, heavy in itertools.product(options.families, SIZES):
            for kind in kinds:
                peaks = ranks.run(measure, family, kind, mesh, heavy, options.recompute)
                ratios.append(peaks[0][0] / max(measured for _, measured in peaks))
            row = "".join(f"{ratio:10.3f}" for ratio in ratios[-len(kinds) :])
            print(f"{family:7} {heavy:12}{row}", flush=True)
    near = sum(abs(ratio - 1) <= 0.05 for ratio in ratios)
    print(f"{near} of {len(ratios)} within 5%; from {min(ratios):.3f} to {max(ratios):.3f}")


if __name__ == "__main__":
    main()

"""Calibrates this machine, then compares how predicted and measured step times rank.

PYTHONPATH=tests/client/python:client/python python tests/bench/python/step_times.py
"""

import argparse
import json
import statistics
import tempfile

import families
import numpy as np
import plans
import timing
import torch
from ranks import Ranks

SIZES = {"width": 256, "layers": 2, "batch": 8, "length": 32, "dtype": torch.float32}


def measure(family, mesh, count, rounds, **options):
    """Predicted and measured seconds of `count` different plans of one model."""
    models, programs = {}, set()
    for kind in ["chosen", *plans.PINNED, *range(1, 10 * count)]:
        model, batch = plans.sharded(family, kind, mesh, SIZES, **options)
        program = tuple(tensor["layout"] for tensor in model.plan.to_dict()["tensors"].values())
        if program not in programs:
            programs.add(program)
            models[kind] = model, batch
        if len(models) == count:
            break
    seconds = timing.time_steps(models, rounds)
    return {
        kind: (model.plan.message.step_seconds, statistics.median(seconds[kind]))
        for kind, (model, _) in models.items()
    }


def spearman(pairs):
    return np.corrcoef(np.argsort(np.argsort(pairs, axis=0), axis=0), rowvar=False)[0, 1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", default="gpt2")
    parser.add_argument("--mesh", default="2")
    parser.add_argument("--transport", default="torch")
    parser.add_argument("--plans", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    mesh = tuple(map(int, options.mesh.split("x")))
    with (
        Ranks(np.prod(mesh), preload=families.MODULES) as ranks,
        tempfile.NamedTemporaryFile("w") as f,
    ):
        profile, *_ = ranks.run(timing.calibrate, options.transport)
        json.dump(profile, f)
        f.flush()
        case = options.family, mesh, options.plans, options.rounds
        times, *_ = ranks.run(measure, *case, cluster=f.name, transport=options.transport)
    print(json.dumps(profile))
    print(f"{'plan':>10} {'predicted ms':>13} {'measured ms':>12}")
    for kind, (predicted, measured) in sorted(times.items(), key=lambda item: item[1]):
        print(f"{kind:>10} {predicted * 1e3:13.1f} {measured * 1e3:12.1f}")
    print(f"Spearman over {len(times)} plans: {spearman(list(times.values())):.2f}")


if __name__ == "__main__":
    main()

"""Trains every family under every kind of plan, on both meshes and transports, and compares
numbers and collectives. The tests run a part of this product.

PYTHONPATH=tests/client/python:client/python python tests/bench/python/every_plan.py --seeds 10
"""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

import families
import plans
from ranks import Ranks
from test_predictions import compare_collectives
from test_training import MESHES, TRANSPORTS, train_and_compare


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", default=list(families.FAMILIES))
    parser.add_argument("--kinds", nargs="*", default=["chosen", *plans.PINNED])
    parser.add_argument("--transports", nargs="+", default=TRANSPORTS)
    parser.add_argument("--seeds", type=int, default=3, help="random plans of each")
    parser.add_argument("--first-seed", type=int, default=1)
    options = parser.parse_args()
    kinds = [*options.kinds, *range(options.first_seed, options.first_seed + options.seeds)]
    cases = list(itertools.product(options.families, kinds, MESHES, options.transports))
    failures = 0
    with Ranks(4, preload=families.MODULES) as ranks, tempfile.TemporaryDirectory() as folder:
        for *case, transport in cases:
            try:
                ranks.run(train_and_compare, *case, transport)
                compare_collectives(ranks, Path(folder, "trace"), *case, transport=transport)
            except AssertionError as error:
                failures += 1
                print(*case, transport, repr(error), flush=True)
    print(f"{len(cases) - failures} of {len(cases)} plans give the unsharded model's numbers")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()

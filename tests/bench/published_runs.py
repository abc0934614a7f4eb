"""The cost model's errors on other people's GPU runs and kernels.

PYTHONPATH=tests:client/python python tests/bench/published_runs.py [--pipelined]
"""

import statistics
import sys

from support import published
from support.programs import Daemon


def print_errors(groups):
    for name, errors in sorted(groups.items()):
        bias, error = statistics.median(errors), published.median_error(errors)
        print(f"{name!s:40} {len(errors):4}  bias {bias:+4.0%}  median error {error:5.1%}")


def main():
    pipelined = "--pipelined" in sys.argv
    runs = published.plannable_runs(pipelined)
    with Daemon() as daemon:
        if not pipelined:
            print_errors(published.kernel_errors(published.read("kernels.tsv"), daemon))
        seconds = [published.predicted_seconds(run, daemon.address) for run in runs]
    print_errors(published.errors_by_source(runs, seconds))
    correlations = sorted(published.rank_correlations(runs, seconds))
    print(f"Spearman within a job: median {statistics.median(correlations):.2f} of", end=" ")
    print(*(f"{each:.2f}" for each in correlations))


if __name__ == "__main__":
    main()

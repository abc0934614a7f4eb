"""The solver's gap over memory limits and odd meshes.

    PYTHONPATH=tests:client/python python tests/bench/gap_bench.py [--mesh 3x2]... [GRAPH]...

Each row has the gaps at limits from the smallest that fits up to ample, and the slowest request.
The exit status is 1 if a gap is over 3%.
"""

import argparse
import json
import math
import re
import sys
from pathlib import Path

from support.programs import ROOT, Daemon

MESHES = ["6", "3x2", "3x4", "2x3x2"]
# How far each limit lies from the smallest peak towards the fastest plan's, on a log scale.
SHARES = [0, 0.04, 0.15, 0.4, 0.75]
MOST_GAP = 0.03
UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}


def sweep(cli, graph, mesh):
    """The plans by rising limit, with None where none was found."""

    def ask(limit):
        done = cli("plan", graph, "--mesh", mesh, "--memory", limit, "--json", status=None)
        return (None if done.returncode else json.loads(done.stdout)), done.stderr

    fastest, _ = ask("16TiB")
    smallest = re.search(r"smallest peak found is ([\d.]+) (\w+)", ask("1KiB")[1])
    if not fastest or not smallest:
        return [fastest] if fastest else []
    least = float(smallest[1]) * UNITS[smallest[2]]
    limits = [math.ceil(least * (fastest["peak_bytes"] / least) ** share) for share in SHARES]
    return [*(ask(f"{limit}B")[0] for limit in limits), fastest]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="*", type=Path, help="by default, those in tests/data")
    parser.add_argument("--mesh", action="append", help=f"by default {', '.join(MESHES)}")
    arguments = parser.parse_args()
    graphs = arguments.graphs or [
        graph
        for folder in ("models", "families")
        for graph in sorted((ROOT / "tests/data" / folder).glob("*.pt2"))
    ]
    gaps = []
    with Daemon() as daemon:
        for mesh in arguments.mesh or MESHES:
            for graph in graphs:
                plans = sweep(daemon.cli, graph, mesh)
                found = [plan for plan in plans if plan]
                gaps += [plan["search_gap"] for plan in found]
                row = "".join(
                    f"{plan['search_gap']:8.2%}" if plan else "    none" for plan in plans
                )
                seconds = max((plan["planning_seconds"] for plan in found), default=0)
                print(f"{graph.stem:<20} {mesh:<6} {row:<48} {seconds:6.2f} s", flush=True)
    over = sum(gap > MOST_GAP for gap in gaps)
    print(f"{len(gaps)} plans, {over} over {MOST_GAP:.0%}; the largest gap is {max(gaps):.2%}")
    return bool(over)


if __name__ == "__main__":
    sys.exit(main())

"""The solver on the IOPDDL contest's instances, and beside HiGHS on the planner's own problems.

    PYTHONPATH=tests:client/python python tests/bench/solver_bench.py contest FOLDER [SECONDS]
    PYTHONPATH=tests:client/python python tests/bench/solver_bench.py highs [MODEL,MESH,MEMORY ...]

FOLDER holds *.json or *.json.gz, and may hold a records.tsv with the columns "instance" (the end
of a file's name) and "record". Every solution is checked here, against the file.
"""

import argparse
import csv
import gzip
import json
import re
import subprocess
import time
from pathlib import Path

from support.problems import cost_and_peak, solve_with_highs, to_message
from support.programs import BUILD_DIR, Daemon, messages

OWN_PROBLEMS = ["attention-eager,2x4,80GiB", "gpt2,8,80GiB", "gpt2,8,16GiB", "gpt2,2x4,16GiB"]


def peak_mib(daemon):
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024


def cpu_seconds(daemon):
    fields = Path(f"/proc/{daemon.process.pid}/stat").read_text().split()
    return (int(fields[13]) + int(fields[14])) / 100


def slowest_cancel(daemon, problem):
    """From a cancel until the daemon is idle, at several stages of the search."""
    request = messages().SolveRequest(problem=problem, time_limit_seconds=600)
    slowest = 0
    for delay in (0.0, 0.05, 0.1, 0.2, 0.4, 1.0):
        call = daemon.method("Solver/Solve").future(request)
        while not daemon.status().load.solves_running and not call.done():
            pass
        time.sleep(delay)
        start = time.monotonic()
        call.cancel()
        while daemon.status().load.solves_running:
            pass
        slowest = max(slowest, time.monotonic() - start)
    return slowest


def read_records(folder):
    if not (folder / "records.tsv").exists():
        return {}
    with open(folder / "records.tsv") as file:
        return {row["instance"]: int(row["record"]) for row in csv.DictReader(file, delimiter="\t")}


def contest(arguments):
    records = read_records(arguments.folder)
    print("instance            cost  vs record      gap  seconds  cores   MiB  cancel ms")
    for path in sorted(arguments.folder.glob(f"{arguments.only}.json*")):
        name = path.name.partition(".")[0].rpartition("-")[2]
        with (gzip.open if path.suffix == ".gz" else open)(path) as file:
            problem = to_message(json.load(file)["problem"])
        with Daemon() as daemon:
            answer = daemon.cli.json("solve", path, "--time-limit", arguments.seconds)
            cores, mib = cpu_seconds(daemon) / answer["solve_seconds"], peak_mib(daemon)
            cancel = f"{1000 * slowest_cancel(daemon, problem):.0f}" if arguments.cancel else ""
        cost, peak = cost_and_peak(problem, answer["solution"])
        assert cost == answer["cost"] >= answer["lower_bound"]
        assert peak <= problem.usage_limit or not problem.HasField("usage_limit")
        against = f"{cost / records[name] - 1:+.4%}" if name in records else ""
        print(
            f"{name:8} {cost:15} {against:>10} {1 - answer['lower_bound'] / max(cost, 1):8.3%}"
            f" {answer['solve_seconds']:8.2f} {cores:6.1f} {mib:5.0f} {cancel:>10}",
            flush=True,
        )


def highs(arguments):
    title = f"to a gap of {arguments.gap:.1%}"
    print(f"{title:28} seconds     gap |   HiGHS     gap  its cost   ratio")
    pb = messages()
    for case in arguments.cases or OWN_PROBLEMS:
        dump = [BUILD_DIR / "tests/bench/problem_dump", *case.split(",")]
        problem = pb.Problem.FromString(subprocess.check_output(dump))
        request = pb.SolveRequest(
            problem=problem, gap=arguments.gap, time_limit_seconds=arguments.seconds
        )
        with Daemon() as daemon:
            ours = daemon.call("Solver/Solve", request)
        peer = solve_with_highs(problem, arguments.seconds, arguments.gap)
        quality = "no solution"
        if peer.solution:
            cost, peak = cost_and_peak(problem, peer.solution)
            assert ours.lower_bound <= cost or peak > problem.usage_limit
            quality = f"{1 - peer.lower_bound / cost:7.2%} {cost / ours.cost - 1:+9.2%}"
        print(
            f"{case:28} {ours.solve_seconds:7.3f} {1 - ours.lower_bound / ours.cost:7.2%} |"
            f" {peer.seconds:7.1f} {quality:>17} {' ' if peer.finished else '>'}"
            f"{peer.seconds / ours.solve_seconds:5.0f}x",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("contest")
    command.add_argument("folder", type=Path)
    command.add_argument("seconds", nargs="?", type=float, default=10)
    command.add_argument("--only", default="*", help="a glob for the files, such as '*[AB]'")
    command.add_argument("--cancel", action="store_true", help="also time cancels")
    command.set_defaults(run=contest)
    command = commands.add_parser("highs")
    command.add_argument("cases", nargs="*")
    command.add_argument("--gap", type=float, default=0.01)
    command.add_argument("--seconds", type=float, default=60, help="the limit for each solver")
    command.set_defaults(run=highs)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()

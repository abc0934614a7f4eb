"""`shardplan solve` and the Solver service."""

import gzip
import json
import random

import grpc
import pytest

from support.problems import FORBIDDEN, cost_and_peak, solve_with_highs, to_message
from support.programs import wait_until

# Node 1's cheap option does not fit beside node 0's, and its other one bars node 0's cheap one.
SMALL = {
    "nodes": {
        "intervals": [[0, 10], [5, 20], [10, 10]],
        "costs": [[1, 7], [2, 3], [4]],
        "usages": [[8, 3], [6, 2], [99]],
    },
    "edges": {"nodes": [[0, 1], [2, 1]], "costs": [[0, FORBIDDEN, 5, 0], [0, 1]]},
    "usage_limit": 10,
}


def random_instance(seed, count, reach, most_options=6):
    draw = random.Random(seed)
    options = [draw.randint(2, most_options) for _ in range(count)]
    starts = [draw.randrange(count) for _ in options]
    pairs = [[max(0, i - draw.randint(1, reach)), i] for i in [*range(1, count)] * 2]

    def pair_cost():
        return FORBIDDEN if draw.random() < 0.03 else draw.randrange(1000)

    instance = {
        "nodes": {
            "intervals": [[start, start + draw.randrange(count)] for start in starts],
            "costs": [[draw.randrange(500) for _ in range(each)] for each in options],
            "usages": [sorted(draw.randrange(100) for _ in range(each)) for each in options],
        },
        "edges": {
            "nodes": pairs,
            "costs": [[pair_cost() for _ in range(options[a] * options[b])] for a, b in pairs],
        },
    }
    least_peak = cost_and_peak(to_message(instance), [0] * count)[1]
    return {**instance, "usage_limit": int(least_peak * draw.uniform(1.3, 1.9))}


@pytest.fixture
def write(tmp_path):
    def write_file(contents):
        if isinstance(contents, dict):
            contents = json.dumps({"problem": contents})
        path = tmp_path / "instance.json"
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return path

    return write_file


@pytest.fixture(scope="module")
def hard():
    return random_instance(0, 1500, 300, 10)


def test_a_small_instance_is_solved_for_scripts_and_for_people(cli, write):
    answer = cli.json("solve", write(SMALL), "--time-limit", "600")
    assert 0 < answer.pop("solve_seconds") < 600
    assert answer == {"solution": [1, 1, 0], "cost": 15, "lower_bound": 15, "peak_usage": 5}
    text = cli("solve", write(SMALL)).stdout
    assert text.startswith("[1, 1, 0]\n")
    assert "15 (optimal)" in text and "5 of 10" in text


@pytest.mark.parametrize("seed", range(8))
def test_middling_problems_cost_what_highs_proves(daemon, pb, seed):
    problem = to_message(random_instance(seed, 14 + 2 * seed, 2 + seed % 2, 4))
    peer = solve_with_highs(problem)
    ours = daemon.call("Solver/Solve", pb.SolveRequest(problem=problem))
    assert peer.finished
    assert cost_and_peak(problem, ours.solution) == (ours.cost, ours.peak_usage)
    assert ours.peak_usage <= problem.usage_limit
    assert ours.cost == ours.lower_bound == cost_and_peak(problem, peer.solution)[0]


def test_a_time_limit_gives_the_best_so_far_with_progress(daemon, pb, hard):
    problem = to_message(hard)
    request = pb.SolveRequest(problem=problem, time_limit_seconds=0.5)
    *progress, last = daemon.call("Solver/WatchSolve", request)
    answer = last.response
    assert cost_and_peak(problem, answer.solution) == (answer.cost, answer.peak_usage)
    assert 0 < answer.lower_bound < answer.cost and answer.peak_usage <= problem.usage_limit
    assert progress and all(e.progress.lower_bound <= answer.lower_bound for e in progress)


def test_a_gap_ends_the_search(cli, write, hard):
    answer = cli.json("solve", write(hard), "--gap", "60%", "--time-limit", "1h")
    assert 0.4 * answer["cost"] <= answer["lower_bound"] < answer["cost"]
    assert "such as 0.01 or 1%" in cli.error("solve", write(SMALL), "--gap", "5", status=2)


def test_a_caller_who_leaves_ends_the_search(daemon, pb, hard):
    request = pb.SolveRequest(problem=to_message(hard), time_limit_seconds=3600)
    call = daemon.call("Solver/WatchSolve", request)
    next(call)
    assert daemon.status().load.solves_running == 1
    call.cancel()
    wait_until(lambda: daemon.status().load.solves_running == 0, "the search to end")


def test_a_plan_with_a_time_limit_does_not_wait_out_other_searches(start_daemon, pb, hard, models):
    daemon = start_daemon("--solve-threads", "1")
    request = pb.SolveRequest(problem=to_message(hard), time_limit_seconds=3600)
    call = daemon.call("Solver/WatchSolve", request)
    next(call)
    plan = daemon.cli.json("plan", models / "gpt2.pt2", "--mesh", "2x2", "--time-limit", "0.05")
    assert plan["cut_short"]
    assert daemon.status().load.solves_running == 1
    call.cancel()


def test_every_form_of_one_instance_is_read_alike(cli, write):
    text = json.dumps({"problem": SMALL})
    extras = {"name": "x", "more": [{"nodes": [1, {"costs": None}]}, True]}
    forms = [
        gzip.compress(text.encode()),
        "\ufeff" + json.dumps({"problem": SMALL}, indent=1).replace("\n", "\r\n"),
        json.dumps(SMALL),
        json.dumps({**extras, "problem": {**dict(reversed(SMALL.items())), **extras}}),
        text.replace(str(FORBIDDEN), "1e18").replace("[1, 7]", "[1.0, 7e0]"),
        text.replace(str(FORBIDDEN), str(10**30)),
    ]
    for form in forms:
        assert cli.json("solve", write(form))["solution"] == [1, 1, 0]
    assert cli.json("solve", "-", input=text)["cost"] == 15
    unlimited = [{**SMALL, "usage_limit": None}, {**SMALL, "usage_limit": 10**30}]
    assert [cli.json("solve", write(each))["cost"] for each in unlimited] == [7, 7]
    assert cli.json("solve", write({"nodes": {"costs": [[3, 2]]}}))["solution"] == [1]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[1, 7]", "[1, -7]", "nodes.costs[0] holds -7, which is negative"),
        ("[6, 2]", "[6, 2.5]", "nodes.usages[1] holds 2.5, which is not an integer"),
        ("[6, 2]", '[6, "2"]', "nodes.usages[1] must be a list of integers"),
        ("[6, 2]", "[6, [2]]", "nodes.usages[1] must be a list of integers"),
        ("[6, 2]", "[6]", "node 1 has 2 costs but 1 usages"),
        ("[5, 20]", "[5]", "nodes.intervals[1] must have two values"),
        ("[5, 20], ", "", "nodes.costs has 3 entries, but nodes.intervals has 2"),
        ("[2, 1]", "[3, 1]", "edges.nodes[1] names node 3, but there are 3 nodes"),
        ("5, 0]", "5]", "edge 0: it has 3 costs, but nodes 0 and 1 have 2 and 2 options"),
        ('"usage_limit": 10', '"usage_limit": [10]', "usage_limit must be an integer"),
        ('"usage_limit": 10', '"edges": {}', "edges is given twice"),
        ('"problem"', '"graph"', "problem.nodes.costs is missing"),
        ("10}}", "10", "not JSON at byte"),
    ],
)
def test_a_faulty_instance_is_named_with_its_fault(cli, write, old, new, message):
    path = write(json.dumps({"problem": SMALL}).replace(old, new))
    error = cli.error("solve", path)
    assert f"{path}: " in error and message in error


def test_files_that_are_no_instance_are_refused(cli, write, tmp_path):
    assert "cut off" in cli.error("solve", write(gzip.compress(json.dumps(SMALL).encode())[:-20]))
    assert "not JSON" in cli.error("solve", write(""))
    assert "must be an object" in cli.error("solve", write("[1]"))
    assert "No such file" in cli.error("solve", tmp_path / "absent.json")
    assert "Is a directory" in cli.error("solve", tmp_path)


def test_without_a_solution_the_error_says_why(cli, write):
    error = cli.error("solve", write({**SMALL, "usage_limit": 4}))
    assert "no solution within the usage limit of 4; the smallest peak found is 5" in error
    barred = {**SMALL, "edges": {"nodes": [[2, 1]], "costs": [[FORBIDDEN, FORBIDDEN]]}}
    assert "forbidden" in cli.error("solve", write(barred))


def test_faulty_requests_are_refused(daemon, pb):
    table = [pb.ProblemTable(values=[1, 2]), pb.ProblemTable(), pb.ProblemTable(values=[-1])]

    def request(node_costs=(0,), **fields):
        return pb.SolveRequest(problem=pb.Problem(tables=table, node_costs=node_costs, **fields))

    cases = {
        "has no problem": pb.SolveRequest(),
        "gap must be": pb.SolveRequest(problem={}, gap=float("nan")),
        "time_limit_seconds must be": pb.SolveRequest(problem={}, time_limit_seconds=-1),
        "node 0: there is no table 3": request([3]),
        "node 0 has 0 options": request([1]),
        "node 0 has a negative cost": request([2]),
        "edge 0: there is no node 4294967295": request(edges=[{"to_node": 2**32 - 1}]),
        "hold 0: there is no node 1": request(holds=[{"node": 1}]),
        "limit is negative": request(usage_limit=-1),
    }
    for message, faulty in cases.items():
        with pytest.raises(grpc.RpcError) as caught:
            daemon.call("Solver/Solve", faulty)
        assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert message in caught.value.details()

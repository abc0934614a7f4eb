"""The solver's problems in Python: judged plainly, and solved by HiGHS."""

import collections
import dataclasses
import time

import highspy
import numpy as np

from support.programs import messages

FORBIDDEN = 10**18


def to_message(instance):
    """A contest instance's "problem" as a Problem message."""
    problem, tables = messages().Problem(), {}
    nodes, edges = instance["nodes"], instance["edges"]

    def table(values):
        return tables.setdefault(tuple(values), len(tables))

    problem.node_costs.extend(map(table, nodes["costs"]))
    for (first, second), costs in zip(edges["nodes"], edges["costs"], strict=True):
        problem.edges.add(from_node=first, to_node=second, costs=table(costs))
    for node, (start, end) in enumerate(nodes["intervals"]):
        problem.holds.add(node=node, start=start, end=end, usages=table(nodes["usages"][node]))
    for values in tables:
        problem.tables.add(values=values)
    if "usage_limit" in instance:
        problem.usage_limit = instance["usage_limit"]
    return problem


def cost_and_peak(problem, solution):
    tables = [table.values for table in problem.tables]
    own = [tables[table] for table in problem.node_costs]
    assert min(solution, default=0) >= 0
    cost = sum(costs[option] for costs, option in zip(own, solution, strict=True))
    for edge in problem.edges:
        row = solution[edge.from_node] * len(own[edge.to_node])
        cost += tables[edge.costs][row + solution[edge.to_node]]
    steps = collections.Counter()
    for hold in problem.holds:
        if hold.start < hold.end:
            steps[hold.start] += tables[hold.usages][solution[hold.node]]
            steps[hold.end] -= tables[hold.usages][solution[hold.node]]
    load = peak = 0
    for _, step in sorted(steps.items()):
        load += step
        peak = max(peak, load)
    return cost, peak


class _Program:
    """A mixed-integer program, built a block of columns or of entries at a time."""

    def __init__(self):
        self.costs, self.uppers, self.entries, self.sums = [], [], [], []
        self.column_count = 0

    def add_columns(self, costs, upper=1.0):
        self.costs.append(np.where(costs < FORBIDDEN, costs, 0).astype(float))
        self.uppers.append(np.where(costs < FORBIDDEN, upper, 0.0))
        self.column_count += len(costs)
        return np.arange(self.column_count - len(costs), self.column_count)

    def add_rows(self, count, total=0.0):
        self.sums += [total] * count
        return np.arange(len(self.sums) - count, len(self.sums))

    def put(self, rows, columns, values):
        self.entries.append(np.broadcast_arrays(rows, columns, values))

    def to_highs(self, integer_count):
        rows, columns, values = map(np.concatenate, zip(*self.entries, strict=True))
        places, inverse = np.unique(columns * len(self.sums) + rows, return_inverse=True)
        model = highspy.HighsLp()
        model.num_col_, model.num_row_ = self.column_count, len(self.sums)
        model.col_cost_ = np.concatenate(self.costs)
        model.col_lower_ = np.zeros(self.column_count)
        model.col_upper_ = np.concatenate(self.uppers)
        model.row_lower_ = model.row_upper_ = np.array(self.sums)
        matrix = model.a_matrix_
        matrix.start_ = np.searchsorted(places // len(self.sums), np.arange(self.column_count + 1))
        matrix.index_ = places % len(self.sums)
        matrix.value_ = np.bincount(inverse, values)
        kinds = highspy.HighsVarType
        continuous_count = self.column_count - integer_count
        model.integrality_ = [kinds.kInteger] * integer_count + [
            kinds.kContinuous
        ] * continuous_count
        return model


def _add_memory(program, problem, tables, picks):
    """A column for the load at each time, which is the one before plus what starts and ends."""
    holds = [hold for hold in problem.holds if hold.start < hold.end]
    times = np.unique([hold.start for hold in holds])
    unit = max(1, problem.usage_limit / 1e4)
    loads = program.add_columns(np.zeros(len(times)), problem.usage_limit / unit)
    rows = program.add_rows(len(times))
    program.put(rows, loads, -1.0)
    program.put(rows[1:], loads[:-1], 1.0)
    for hold in holds:
        for at, sign in zip(np.searchsorted(times, [hold.start, hold.end]), (1, -1), strict=True):
            if at < len(times):
                program.put(rows[at], picks[hold.node], sign * tables[hold.usages] / unit)


@dataclasses.dataclass
class HighsAnswer:
    solution: list[int] | None
    lower_bound: float
    finished: bool
    seconds: float  # without building the program


def solve_with_highs(problem, seconds=60.0, gap=0.0):
    """The usual program, as in Alpa and XLA: a 0-1 column per option and a column per pair."""
    tables = [np.array(table.values, dtype=np.int64) for table in problem.tables]
    program = _Program()
    picks = [program.add_columns(tables[table]) for table in problem.node_costs]
    integer_count = program.column_count
    for pick in picks:
        program.put(program.add_rows(1, 1.0), pick, 1.0)
    for edge in problem.edges:
        allowed = np.flatnonzero(tables[edge.costs] < FORBIDDEN)
        pairs = program.add_columns(tables[edge.costs][allowed])
        ends = picks[edge.from_node], picks[edge.to_node]
        for pick, options in zip(ends, np.divmod(allowed, len(ends[1])), strict=True):
            rows = program.add_rows(len(pick))
            program.put(rows[options], pairs, 1.0)
            program.put(rows, pick, -1.0)
    if problem.HasField("usage_limit"):
        _add_memory(program, problem, tables, picks)
    unit = max(1, max(costs.max(initial=0) for costs in program.costs) / 1e7)
    program.costs = [costs / unit for costs in program.costs]

    highs = highspy.Highs()
    for name, value in {"output_flag": False, "time_limit": seconds, "mip_rel_gap": gap}.items():
        highs.setOptionValue(name, value)
    highs.passModel(program.to_highs(integer_count))
    start = time.monotonic()
    highs.run()
    taken, info = time.monotonic() - start, highs.getInfo()
    solution = None
    if info.primal_solution_status == highspy.kSolutionStatusFeasible:
        values = np.array(highs.getSolution().col_value)
        solution = [int(values[pick].argmax()) for pick in picks]
    statuses = highspy.HighsModelStatus
    finished = highs.getModelStatus() in (statuses.kOptimal, statuses.kInfeasible)
    return HighsAnswer(solution, info.mip_dual_bound * unit, finished, taken)

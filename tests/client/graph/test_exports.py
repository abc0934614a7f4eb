"""Fresh exports, with PyTorch as the oracle: both readers agree, the meta is PyTorch's, and the
canonical graph computes what the module does, writes included."""

import copy
import math
import os
import random

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from shardplan.graph import graph_message
from shardplan.layout import Position
from shardplan.runtime.call import Call, OperandIndex, Rank

RANDOM_PROGRAMS = int(os.environ.get("SHARDPLAN_TEST_PROGRAMS", "25"))


class Program(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.linear = nn.Linear(6, 6)
        self.tied = nn.Linear(6, 6)
        self.tied.weight = self.linear.weight
        self.norm = nn.BatchNorm1d(6)
        self.register_buffer("state", torch.zeros(4, 6))
        self.constant = torch.arange(6.0)

    def forward(self, x):
        return self.function(self, x)


def ties_and_state(m, x):
    m.state.mul_(0.5).add_(x)
    return m.tied(m.norm(m.linear(x))) * m.constant, m.state + 1


def assignments(m, x):
    y = x.new_zeros(4, 6)
    y[1:, ::2] = x[:-1, :3]
    y[0] = 7
    y[:, -1].fill_(2)
    y[x > 0] = 3.0
    y[torch.arange(2), torch.arange(2)] += 1
    return y, 3, None


def writes_its_input(m, x):
    before = x * 2
    x.t()[2:4].neg_()
    m.state[1].copy_(x[0])
    return before, x + 1, x


def copies_do_not_write_back(m, x):
    y = x + 1
    y.t().reshape(-1).zero_()
    y.t().contiguous().zero_()
    y.double().zero_()
    y.reshape(-1)[:5].mul_(3)
    y.contiguous().float()[2].add_(1)
    return y


def changes_meta_in_place(m, x):
    y = x + 1
    row = y[0]
    y.unsqueeze_(0).transpose_(1, 2)
    row.mul_(2)
    return y * 1


def wrappers(m, x):
    with torch.no_grad():
        m.state.add_(x)
        scale = m.linear(x).abs().mean()
    with torch.autocast("cpu", torch.bfloat16):
        y = m.linear(x)
        with torch.autocast("cpu", enabled=False):
            z = m.tied(y.float())
    return y, z * scale


def several_results(m, x):
    _, index = x.max(dim=1)
    first, _, last = x.chunk(3, dim=1)
    return index, first * last, torch.var_mean(x, dim=0)[1], x.topk(2).values


def size_arithmetic(m, x):
    rows = x.shape[0]
    padded = functional.pad(x, (0, 0, 0, rows % 3))
    positions = torch.arange(rows * 2)[:, None]
    return padded, x.view(rows * 3, 2) / math.sqrt(6), x[: rows // 2 + 1], positions, x * rows


def resampled(m, x):
    return functional.interpolate(x.t()[None], scale_factor=2.0), x[1:] - x[:-1]


def sizes_from_data(m, x):
    rows = (x.sum(1) > 0).nonzero()[:, 0]
    return torch.zeros_like(x).index_add_(0, rows, m.linear(x[rows])), x[x > 0].sum()


def complex_numbers(m, x):
    turns = torch.polar(torch.ones(3), torch.arange(3.0))
    return torch.view_as_real(torch.view_as_complex(x.view(-1, 3, 2)) * turns)


def writes_through_out(m, x):
    y = torch.empty_like(x)
    torch.add(x, 1, out=y)
    torch.mul(x[0], 2, out=y[1])
    z = torch.empty(0)
    torch.neg(y, out=z)
    return y, z


def in_place_gradients(m, x):
    y = m.linear(x)
    y[:, :2] *= 2
    z = torch.zeros(4, 6)
    z[1:3] = y[:2]
    return functional.relu(y, inplace=True), z


STATIC = [
    ties_and_state,
    assignments,
    writes_its_input,
    copies_do_not_write_back,
    changes_meta_in_place,
    wrappers,
    several_results,
    sizes_from_data,
    complex_numbers,
    writes_through_out,
    in_place_gradients,
]
CASES = [
    *((function, "static") for function in STATIC),
    *((function, "dynamic") for function in (size_arithmetic, resampled)),
    *((function, "decomposed") for function in (ties_and_state, writes_its_input)),
]


def example():
    return torch.randn(4, 6, generator=torch.Generator().manual_seed(0))


def export(model, form="static"):
    shapes = ({0: Dim.AUTO},) if form == "dynamic" else None
    program = torch.export.export(copy.deepcopy(model), (example(),), dynamic_shapes=shapes)
    return program.run_decompositions() if form == "decomposed" else program


def run_on_one_rank(plan, constants, model, x):
    """Returns the results, and leaves the writes in `model` and `x`."""
    names = plan.names
    state = {**constants, **model.state_dict(keep_vars=True)}
    tensors = {
        index: state[target] for index, target in enumerate(names.targets) if target in state
    }
    tensors[plan.inputs[0]] = x
    rank = Rank(Position((1,), (0,)), all_reduce=None)
    rank.symbols = {f"s{index}": symbol.value for index, symbol in enumerate(names.symbols)}
    for node in plan.nodes:
        operands = [tensors[operand.tensor] for operand in node.operands]

        def fill(value, operands=operands):
            if isinstance(value, list):
                return [fill(item) for item in value]
            return operands[value.index] if isinstance(value, OperandIndex) else value

        call = Call(plan.strategies[node.strategy], rank, (), ())
        results = call.kernel({name: fill(value) for name, value in call.arguments.items()})
        tensors.update(zip(node.outputs, tree_leaves(results), strict=True))
    results = [tensors[out.tensor].clone() for out in plan.outputs if out.tensor >= 0]
    written = [tensors[write.source.tensor].clone() for write in plan.writes]
    for write, value in zip(plan.writes, written, strict=True):
        tensors[write.target].detach().copy_(value)
    return results


def assert_computes_the_same(plan, program, model):
    ours, theirs = (copy.deepcopy(model), example()), (copy.deepcopy(model), example())
    with torch.no_grad():
        results = run_on_one_rank(plan, program.constants, *ours)
        expected = [leaf for leaf in tree_leaves(theirs[0](theirs[1])) if torch.is_tensor(leaf)]
    torch.testing.assert_close(results, expected)
    torch.testing.assert_close(ours[1], theirs[1])
    torch.testing.assert_close(ours[0].state_dict(), theirs[0].state_dict())


@pytest.mark.parametrize(("function", "form"), CASES, ids=lambda x: getattr(x, "__name__", x))
def test_an_export_reads_alike_both_ways_and_computes_the_same(
    function, form, daemon, pb, tmp_path
):
    model = Program(function)
    program = export(model, form)
    graph = graph_message(program)
    torch.export.save(program, tmp_path / "graph.pt2")
    (tmp_path / "graph.bin").write_bytes(graph.SerializeToString())
    meta = daemon.cli.json("meta", tmp_path / "graph.pt2")
    assert meta == daemon.cli.json("meta", tmp_path / "graph.bin")
    assert meta["fallbacks"] == []

    results = [
        leaf for leaf in tree_leaves(copy.deepcopy(model)(example())) if torch.is_tensor(leaf)
    ]
    hints = {name: symbol.get("hint") for name, symbol in meta["symbols"].items()}
    for name, result in zip(meta["outputs"], results, strict=True):
        tensor = meta["tensors"][name]
        assert [eval(str(size), hints) for size in tensor["shape"]] == list(result.shape)
        assert f"torch.{tensor['dtype']}" == str(result.dtype)
        assert tensor["requires_grad"] == result.requires_grad

    request = pb.PlanRequest(
        graph=graph, mesh=[1], options={"graph_version": 2}, max_format_version=3
    )
    plan = daemon.call("Planner/MakePlan", request).plan
    assert plan.key == daemon.cli.json("plan", tmp_path / "graph.pt2", "--mesh", "1")["key"]
    assert_computes_the_same(plan, program, model)


VIEWS = [
    lambda t, pick: t.transpose(pick(t.dim()), pick(t.dim())),
    lambda t, pick: t.movedim(pick(t.dim()), 0),
    lambda t, pick: t.permute(*range(1, t.dim()), 0),
    lambda t, pick: t[pick(len(t)) :: 1 + pick(2)],
    lambda t, pick: t.narrow(-1, -1, 1),
    lambda t, pick: t.select(-1, pick(t.shape[-1])).unsqueeze(0),
    lambda t, pick: t.chunk(2, pick(t.dim()))[-1],
    lambda t, pick: t.unbind(0)[pick(len(t))][None],
    lambda t, pick: t.diagonal(dim1=0, dim2=-1) if t.dim() > 1 else t,
    lambda t, pick: t.reshape(-1, 2 - t.numel() % 2),
    lambda t, pick: t.flatten(),
    lambda t, pick: t.contiguous(),
    lambda t, pick: t.to(torch.float32),
    lambda t, pick: t.detach(),
    lambda t, pick: t.clone(),
    lambda t, pick: t + 1,
]
WRITES = [
    lambda t, other: t.add_(other.sum()),
    lambda t, other: t.mul_(-0.5),
    lambda t, other: t.copy_(t.flip(0)),
    lambda t, other: t.masked_fill_(t > 0, 0.25),
]


def random_program(seed):
    def function(m, x):
        choice = random.Random(seed)
        tensors = [x, m.state, x * 2]
        for _ in range(16):
            tensor = choice.choice(tensors[-4:] if choice.random() < 0.7 else tensors)
            if choice.random() < 0.3:
                choice.choice(WRITES)(tensor, choice.choice(tensors))
            else:
                tensors.append(choice.choice(VIEWS)(tensor, choice.randrange))
        return [tensor * 1 for tensor in tensors]

    return Program(function)


@pytest.mark.parametrize("seed", range(RANDOM_PROGRAMS))
def test_random_writes_through_views_reach_what_they_do_in_pytorch(seed, daemon, pb):
    model = random_program(seed)
    program = export(model)
    request = pb.PlanRequest(graph=graph_message(program), mesh=[1])
    assert_computes_the_same(daemon.call("Planner/MakePlan", request).plan, program, model)

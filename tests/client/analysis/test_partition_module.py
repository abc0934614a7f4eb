"""shardplan.partition, against the unfused module and against torch.fx.

SHARDPLAN_RANDOM_GRAPHS sets how many random graphs.
"""

import operator
import os
import random

import pytest
import torch
from chunk_models import Function
from fx_peer import fx_partitions
from torch import fx, nn

import shardplan

SEEDS = range(int(os.environ.get("SHARDPLAN_RANDOM_GRAPHS", "12")))
UNSUPPORTED = ["aten.sin.default", "aten.maximum.default", "aten.sort.default", "aten.mul_.Tensor"]


def export(function, *args):
    return torch.export.export(Function(function), args)


def partitions_of(fused):
    assert isinstance(fused, fx.GraphModule)
    fused.graph.lint()
    return [
        [
            node.name
            for node in fused.get_submodule(call.target).graph.nodes
            if node.op == "call_function" and node.target is not operator.getitem
        ]
        for call in fused.graph.find_nodes(op="call_module")
    ]


def random_function(seed, writes):
    functions = [torch.add, torch.maximum, torch.sub, torch.add]
    functions += [lambda a, _: a.sin(), lambda a, _: a.sin(), lambda a, _: a.tanh()]
    functions += [lambda a, _: a.sort()[0], lambda a, _: a.cummax(0)[0], lambda a, _: a.t()]
    if writes:
        functions += [lambda a, _: a.mul_(0.5), lambda a, _: a[1].add_(1).expand(4, 4).clone()]
    rng = random.Random(seed)
    reach = rng.choice([3, 8, 40])
    steps = [
        (rng.choice(functions), rng.randint(1, reach), rng.randint(1, reach))
        for _ in range(rng.randint(5, 30))
    ]

    def function(x, y):
        values = [x.clone(), y.clone()]
        for step, a, b in steps:
            values.append(step(values[-a % len(values)], values[-b % len(values)]))
        return values

    return function


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs_keep_their_results_in_no_more_partitions_than_fx(seed):
    writes = seed % 2 == 1
    function, args = random_function(seed, writes), (torch.randn(4, 4), torch.randn(4, 4))
    exported = export(function, *args)
    for single in (True, False):
        fused = shardplan.partition(exported, unsupported=UNSUPPORTED, allow_single_node=single)
        torch.testing.assert_close(fused(*args), function(*args))
        left = {str(node.target) for node in fused.graph.nodes if node.op == "call_function"}
        assert not single or left <= {*UNSUPPORTED, str(operator.getitem)}
        if not writes:
            theirs = fx_partitions(exported.graph_module, UNSUPPORTED, single)
            assert len(partitions_of(fused)) <= len(theirs)


def test_crossing_branches_make_no_cycle():
    def function(x, y):
        a, b = x.relu(), y.relu()
        return a + b.sin(), b + a.sin()

    exported = export(function, torch.randn(3), torch.randn(3))
    fused = shardplan.partition(exported, unsupported=[torch.ops.aten.sin])
    assert partitions_of(fused) == [["relu", "relu_1"], ["add", "add_1"]]


def test_a_write_stays_between_its_readers():
    def function(a):
        b = a.clone()
        c = b * 2
        b.add_(1)
        return c, b * 3

    x = torch.randn(3)
    fused = shardplan.partition(export(function, x), unsupported="add_", allow_single_node=True)
    assert partitions_of(fused) == [["clone", "mul"], ["mul_1"]]
    torch.testing.assert_close(fused(x), function(x))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(3, 2)

    def forward(self, x, *, scale):
        with torch.no_grad():
            offset = x.mean()
        left, right = (self.norm(self.first(x)) + offset).relu().chunk(2, -1)
        return {"y": self.last(left * right) * scale, "rows": x.shape[0]}


@pytest.mark.parametrize("functional", [False, True])
def test_state_keywords_subgraphs_and_gradients_survive(functional):
    model, twin, x = Stateful(), Stateful(), torch.randn(5, 4)
    twin.load_state_dict(model.state_dict())
    shapes = {"x": {0: torch.export.Dim.DYNAMIC}, "scale": None}
    exported = torch.export.export(model, (x,), {"scale": 2.0}, dynamic_shapes=shapes)
    if functional:
        exported = exported.run_decompositions({})
    fused = shardplan.partition(exported, unsupported=["aten.relu"])
    assert len(partitions_of(fused)) == 2
    x = torch.randn(7, 4)
    got, expected = fused(x, scale=2.0), twin(x, scale=2.0)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(fused.state_dict(), twin.state_dict())
    if functional:
        return  # PyTorch's own module then overwrites statistics that backward needs.
    torch.testing.assert_close(
        torch.autograd.grad(got["y"].sum(), fused.first.weight),
        torch.autograd.grad(expected["y"].sum(), twin.first.weight),
    )


def test_options_reach_the_daemon():
    exported = export(lambda x: x.t().exp().cos().t().sin().tanh(), torch.randn(2, 2))

    def ask(**options):
        return partitions_of(shardplan.partition(exported, **options))

    assert ask(supported=[]) == []
    assert ask(supported="aten.exp,aten.cos:float32") == [["exp", "cos"]]
    assert ask(mask=lambda node: node.name != "cos") == [["t", "exp"], ["t_1", "sin", "tanh"]]
    assert ask(unsupported="sin", non_compute_ops="t", trim=True) == [["exp", "cos"]]
    assert ask(supported="tanh", single_node_ops=torch.ops.aten.tanh.default) == [["tanh"]]
    with pytest.warns(UserWarning, match="did you mean 'aten.tanh'"):
        ask(unsupported="aten.tanhh")
    with pytest.raises(shardplan.InputError, match="ExportedProgram"):
        shardplan.partition(nn.ReLU(), unsupported="relu")

"""shardplan.partition on graphs that are no exports, against the unfused module and torch.fx."""

import copy
import operator
import random

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

import shardplan

PURE = [operator.add, torch.maximum, lambda a, _: a.sin(), lambda a, _: torch.tanh(a)]
PURE += [lambda a, _: a.sort()[0], lambda a, _: a.t(), lambda a, b: a[:2].sum(0) - b]
PURE += [lambda a, _: F.dropout(a, training=False), lambda a, _: a.chunk(2)[1].repeat(2, 1)]
WRITES = [lambda a, _: a.mul_(0.5), lambda a, _: F.leaky_relu(a, 0.5, True)]
WRITES += [lambda a, _: operator.iadd(a, 1), lambda a, _: a[1].add_(1).expand(4, 4).clone()]
WRITES += [lambda a, _: torch.cos_(a), lambda a, _: torch.ops.aten.neg_.default(a)]


def random_function(seed, steps):
    rng = random.Random(seed)
    plan = [(rng.choice(steps), rng.randint(1, 6), rng.randint(1, 6)) for _ in range(25)]

    def function(x, y):
        values = [x, y]
        for step, a, b in plan:
            values.append(step(values[-a % len(values)], values[-b % len(values)]))
        return values

    return function


def random_support(seed):
    def is_supported(_, node):
        while node.target is operator.getitem and node.args[0].op != "placeholder":
            node = node.args[0]
        return node.op.startswith("call") and random.Random(f"{seed} {node.name}").random() < 0.6

    return create_op_support(is_supported)


def count_partitions(fused):
    return sum(name.startswith("fused_") for name, _ in fused.named_children())


def compiled_graph(function, *args):
    graphs = []
    torch._dynamo.reset()
    torch.compile(function, backend=lambda gm, _: graphs.append(gm) or gm, fullgraph=True)(*args)
    return graphs[0]


TRACERS = {
    "symbolic": lambda function, *_: fx.symbolic_trace(function),
    "aten": lambda function, *args: make_fx(function, tracing_mode="fake")(*args),
    "dynamo": compiled_graph,
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_writes_keep_their_order_in_any_kind_of_graph(tracer):
    torch.manual_seed(0)
    for seed in range(6):
        args = torch.randn(4, 4), torch.randn(4, 4)
        traced = TRACERS[tracer](random_function(seed, PURE + WRITES), *copy.deepcopy(args))
        code, args = traced.code, args[: len(traced.graph.find_nodes(op="placeholder"))]
        fused = shardplan.partition(traced, random_support(seed), allow_single_node=True)
        ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
        torch.testing.assert_close((fused(*ours), ours), (traced(*theirs), theirs), rtol=0, atol=0)
        assert count_partitions(fused) and traced.code == code


def test_a_call_of_unknown_effects_keeps_its_place():
    def unknown(x):
        return x.mul_(2)

    def call_unknown(a, _):
        return a.tracer.create_proxy("call_function", unknown, (a,), {})

    for seed in range(10):
        traced = fx.symbolic_trace(random_function(seed, [*PURE[:6], call_unknown]))
        support = random_support(seed)
        fused = shardplan.partition(traced, support, allow_single_node=True)
        args = torch.randn(4, 4), torch.randn(4, 4)
        torch.testing.assert_close(fused(*copy.deepcopy(args)), traced(*args), rtol=0, atol=0)
        supported = {n.name for n in traced.graph.nodes if support.is_node_supported({}, n)}
        left = {n.name for n in fused.graph.nodes if n.target is not operator.getitem}
        assert supported and not supported & left


def test_without_writes_there_are_no_more_partitions_than_torch_fx_makes():
    for seed in range(10):
        traced, support = fx.symbolic_trace(random_function(seed, PURE[:6])), random_support(seed)
        theirs = CapabilityBasedPartitioner(traced, support, True).propose_partitions()
        fused = shardplan.partition(traced, support, allow_single_node=True)
        assert 0 < count_partitions(fused) <= len(theirs)


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.relu = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(True)

    def forward(self, x, y):
        first = self.norm(x.sin()).sin().sin()
        before = y + self.norm.running_mean
        hidden = self.linear(self.norm(y))
        return first, before, hidden.sin(), self.relu(hidden)


def test_modules_keep_their_state_and_are_listed_by_class():
    model, args = Shared(), (torch.randn(8, 4), torch.randn(8, 4))
    expected = copy.deepcopy(model)
    for unsupported in (torch.sin, [nn.ReLU], "nn.BatchNorm1d"):
        fused = shardplan.partition(
            fx.symbolic_trace(model), unsupported=unsupported, allow_single_node=True
        )
        torch.testing.assert_close(fused(*args), expected(*args), rtol=0, atol=0)
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert [node.target for node in fused.graph.nodes].count("norm") == 2
    assert set(fused.parameters()) == set(model.parameters())


def test_a_backend_of_torch_compile_keeps_gradient_modes_and_autocast():
    def function(x, w):
        a = (x @ w).sin()
        with torch.no_grad():
            b = (w * 2).sin().t()
        with torch.autocast("cpu"):
            c = x @ w
        return a + b, b, c, (x @ w).cos()

    counts = []

    def backend(graph, _):
        support = create_op_support(
            lambda _, node: node.target in (operator.matmul, operator.mul, "t")
        )
        fused = shardplan.partition(graph, support, allow_single_node=True)
        counts.append(count_partitions(fused))
        return fused

    x, w = torch.randn(4, 4), torch.randn(4, 4, requires_grad=True)
    torch._dynamo.reset()
    ours, theirs = torch.compile(function, backend=backend, fullgraph=True)(x, w), function(x, w)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert [t.requires_grad for t in ours] == [True, False, True, True] and counts[0] >= 4
    torch.testing.assert_close(*(torch.autograd.grad(out[0].sum(), w) for out in (ours, theirs)))

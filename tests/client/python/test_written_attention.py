"""Attention with sinks or a cap, which models write out, runs as one op."""

import oracle
import torch
import written_attention
from ranks import on_pair
from torch import nn

import shardplan
from shardplan import daemon as rpc
from shardplan.graph import graph_message
from shardplan.runtime.merged_attention import MERGED_OP
from shardplan.v1 import planner_pb2
from support.samples import THOROUGH


class Written(nn.Module):
    def __init__(self, twist=None, has_sinks=True, is_padded=True):
        super().__init__()
        self.twist, self.is_padded = twist, is_padded
        self.sinks = nn.Parameter(torch.randn(4)) if has_sinks else None
        self.q, self.k, self.v = (nn.Parameter(torch.randn(2, n, 10, 4)) for n in (4, 2, 2))

    def forward(self, padding):
        places = torch.arange(10)
        seen = (places <= places[:, None]) & (places > places[:, None] - 5)
        seen = seen & padding[:, None, None] if self.is_padded else seen
        return written_attention.written_out(self.q, self.k, self.v, self.sinks, seen, self.twist)


def padding():
    """The first queries of a row see no key."""
    return torch.arange(10) >= torch.tensor([[0], [3]])


def ops_of(plan):
    return {strategy.op for strategy in plan.strategies}


# Whether each is fused. Without sinks, a query that sees no key takes the mean of all values.
CASES = {(twist,): True for twist in written_attention.FUSED}
CASES |= {(twist,): False for twist in written_attention.AS_WRITTEN}
CASES |= {("cap", False, False): True, ("cap", False, True): False, (None, False, False): False}


@on_pair
def test_only_what_is_attention_with_sinks_or_a_cap_is_fused(mesh):
    for case, is_fused in CASES.items():
        model, plain = oracle.twins(lambda: Written(*case))  # noqa: B023
        sharded = shardplan.parallelize(model, (padding(),), mesh)
        ops = ops_of(sharded.plan.message)
        assert (MERGED_OP in ops) == is_fused, case
        assert ("aten.softmax.int" in ops) == (not is_fused or "weights read again" in case), case
        oracle.assert_same_step(sharded, plain, padding())


@on_pair
def test_every_split_of_it_gives_the_same_numbers(mesh):
    names = set()
    for seed in range(1, 60 if THOROUGH else 14):
        model, plain = oracle.twins(lambda: Written("cap" if seed % 2 else None))  # noqa: B023
        sharded = shardplan.parallelize(model, (padding(),), mesh, random_seed=seed)
        names |= {s.name for s in sharded.plan.message.strategies if s.op == MERGED_OP}
        oracle.assert_same_step(sharded, plain, padding())
    assert len(names) > 4, names


def test_an_earlier_client_gets_it_as_it_is_written(daemon):
    graph = graph_message(torch.export.export(Written(), (padding(),)))
    for version in (1, 2):
        request = planner_pb2.PlanRequest(graph=graph, mesh=[2], max_format_version=version + 1)
        request.options.graph_version = version
        plan = rpc.call("Planner/MakePlan", request, planner_pb2.PlanResponse, daemon.address).plan
        assert (MERGED_OP in ops_of(plan)) == (version == 2)

"""Partition counts on seeded random DAGs, beside torch.fx. SHARDPLAN_RANDOM_DAGS sets how many."""

import os
import random

import pytest
import torch
from fx_peer import fx_partitions
from torch import fx

SUPPORTED, UNSUPPORTED = torch.ops.aten.add.Tensor, torch.ops.aten.mul.Tensor


def random_dag(rng, pb):
    """The same graph for both, without the cost of an export."""
    graph, body = fx.Graph(), pb.Body(inputs=[{"name": "x"}])
    nodes = [graph.placeholder("x")]
    reach, share = rng.choice([2, 4, 8, 30]), rng.choice([0.2, 0.35, 0.5])
    for _ in range(rng.randint(4, 30)):
        op = UNSUPPORTED if rng.random() < share else SUPPORTED
        operands = [rng.choice([nodes[0], *nodes[-reach:]]) for _ in range(2)]
        nodes.append(graph.call_function(op, tuple(operands)))
        arguments = [{"item": {"tensor": operand.name}} for operand in operands]
        body.nodes.add(op=str(op), arguments=arguments, results=[{"name": nodes[-1].name}])
    graph.output([node for node in nodes if not node.users])
    return fx.GraphModule(torch.nn.Module(), graph), pb.Graph(bodies=[body])


@pytest.mark.parametrize("single", [True, False])
def test_never_more_partitions_than_fx(daemon, pb, single):
    more = []
    for seed in range(int(os.environ.get("SHARDPLAN_RANDOM_DAGS", "100"))):
        module, graph = random_dag(random.Random(seed), pb)
        request = pb.PartitionRequest(
            graph=graph, unsupported=[str(UNSUPPORTED)], allow_single_node=single, no_cache=True
        )
        ours = daemon.call("Analysis/Partition", request).partitions
        if len(ours) > len(fx_partitions(module, [str(UNSUPPORTED)], single)):
            more.append(seed)
    assert more == []

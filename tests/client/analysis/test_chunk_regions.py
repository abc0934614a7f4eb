"""Regions of seeded random graphs, run in slices, against the whole run.

SHARDPLAN_RANDOM_GRAPHS sets how many graphs.
"""

import os
import re

import pytest
import torch
from random_graphs import RandomModule

from shardplan import ShardplanError, daemon
from shardplan.chunking import ChunkedProgram
from shardplan.graph import graph_message
from shardplan.runtime.loops import Loop
from shardplan.runtime.strategy import bind_node
from shardplan.v1 import analysis_pb2

SEEDS = range(int(os.environ.get("SHARDPLAN_RANDOM_GRAPHS", "12")))


def chunked(exported, graph, budget):
    request = analysis_pb2.ChunkRequest(graph=graph, memory_bytes=budget, no_cache=True)
    response = daemon.call("Analysis/Chunk", request, analysis_pb2.ChunkResponse)
    return ChunkedProgram(response, exported, torch.device("cpu"))


def every_tensor(program, model):
    plan = program.response.program
    values = program.given(model, [model.example])
    for index, node in enumerate(plan.nodes):
        results = bind_node(plan, index, program.rank)([values[o.tensor] for o in node.operands])
        values.update(zip(node.outputs, results, strict=True))
    return values


def check_traced_regions(model, exported, graph):
    whole = chunked(exported, graph, 1 << 40)
    values = every_tensor(whole, model)
    checked = 0
    for last in whole.response.program.names.nodes:
        request = analysis_pb2.TraceRequest(graph=graph, range={"last": last}, no_cache=True)
        for region in daemon.call("Analysis/Trace", request, analysis_pb2.TraceResponse).regions:
            for size in {1, region.extent // 2 + 1}:
                region.chunk_size = size
                loop = Loop(whole.response.program, region, whole.rank)
                results = loop([values[port.tensor] for port in region.inputs])
                expected = [values[port.tensor] for port in region.outputs]
                torch.testing.assert_close(results, expected, msg=f"up to {last}: {{}}".format)
                checked += 1
    assert checked > 0
    return whole.response.peak_bytes


def check_searched_regions(model, exported, graph, peak):
    with pytest.raises(ShardplanError, match="smallest reachable peak") as refusal:
        chunked(exported, graph, 1)
    least = int(re.search(r"\((\d+) bytes", str(refusal.value))[1])
    for budget in {least, (least + peak) // 2}:
        program = chunked(exported, graph, budget)
        assert program.response.peak_bytes <= budget
        torch.testing.assert_close(program.run(model, [model.example]), model(model.example))


@pytest.mark.parametrize("seed", SEEDS)
def test_slices_give_the_same_numbers(seed):
    model = RandomModule(seed)
    exported = torch.export.export(model, (model.example,))
    graph = graph_message(exported)
    peak = check_traced_regions(model, exported, graph)
    check_searched_regions(model, exported, graph, peak)

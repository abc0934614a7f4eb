"""Chunked regions under the keys that the CLI's JSON gives them."""

from collections.abc import Iterable, Iterator
from typing import Any

from shardplan.v1 import chunk_pb2, plan_pb2


def summarize_regions(
    chunking: chunk_pb2.Chunking, names: plan_pb2.PlanNames
) -> list[dict[str, Any]]:
    def nodes(steps: Iterable[chunk_pb2.ChunkStep]) -> Iterator[str]:
        for step in steps:
            if step.HasField("region"):
                yield from nodes(chunking.regions[step.region].steps)
            else:
                yield names.nodes[step.node]

    def port(message: chunk_pb2.ChunkPort) -> dict[str, Any]:
        keys: dict[str, Any] = {"tensor": names.tensors[message.tensor], "dim": None}
        if message.dim >= 0:
            keys |= {"dim": message.dim, "outer": message.outer, "inner": message.inner}
        return keys | ({"reduction": message.reduction} if message.reduction else {})

    def regions(steps: Iterable[chunk_pb2.ChunkStep]) -> list[dict[str, Any]]:
        return [
            {
                "nodes": list(nodes(region.steps)),
                "chunk_size": region.chunk_size,
                "extent": region.extent,
                "inputs": list(map(port, region.inputs)),
                "outputs": list(map(port, region.outputs)),
                "regions": regions(region.steps),
            }
            for region in (chunking.regions[s.region] for s in steps if s.HasField("region"))
        ]

    return regions(chunking.steps)

"""The verifier accepts every plan that the planner makes, and none with a field damaged."""

import random
import re
from pathlib import Path

import pytest
import torch
from google.protobuf.descriptor import FieldDescriptor
from torch import nn
from torch.nn import functional

import shardplan
from shardplan import daemon as rpc
from shardplan.graph import graph_message
from shardplan.v1 import planner_pb2

# What a runtime never reads, and what only describes or estimates.
DESCRIPTIVE = re.compile(
    r"key|format_version|cluster\..*|names\.(?!targets).*|alternatives.*|baselines.*|traffic\..*"
    r"|memory_timeline.*|.*seconds|flops|search_gap|cut_short|program\.planner_version"
    r"|options\.(memory_bytes|recompute|gather_again|baseline|random_seed|no_chunks)"
    r"|nodes\.alternatives|redistributions\.(consumer|operand|overlapped)"
    r"|strategies\.(name|sync|fallback|output_bytes|saved_bytes|(backward_)?exchanges\..*)"
    r"|chunking\.regions\.steps\.slices\..*"
)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        heads = (
            t.unflatten(-1, (4, 4)).transpose(1, 2) for t in self.qkv(self.norm(x)).chunk(3, -1)
        )
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(600, 16), nn.Linear(16, 600)
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, ids):
        logits = self.head(self.blocks(self.embed(ids)))
        return functional.cross_entropy(logits.flatten(0, 1), ids.flatten())


@pytest.fixture(scope="module")
def exports():
    example = (torch.zeros(8, 12, dtype=torch.long),)
    dynamic = ({0: torch.export.Dim("rows", max=64)},)
    return {
        "static": torch.export.export(Decoder(), example),
        "dynamic": torch.export.export(Decoder(), example, dynamic_shapes=dynamic),
    }


def verifier(exported, daemon):
    request = planner_pb2.VerifyRequest(graph=graph_message(exported))

    def refusal(plan):
        request.plan.CopyFrom(plan)
        try:
            rpc.call("Planner/VerifyPlan", request, planner_pb2.VerifyResponse, daemon.address)
        except shardplan.InputError as error:
            return str(error)
        return None

    return refusal


def fields_of(message, path=""):
    """Each number, flag, text and list: its path, its message, its field and its index."""
    for field in message.DESCRIPTOR.fields:
        name, value = f"{path}{field.name}", getattr(message, field.name)
        if field.containing_oneof and not message.HasField(field.name):
            continue
        if field.is_repeated and value:
            yield name, message, field, "last"
        for index, item in enumerate(value) if field.is_repeated else [(None, value)]:
            if field.type != FieldDescriptor.TYPE_MESSAGE:
                yield name, message, field, index
            elif field.is_repeated or message.HasField(field.name):
                yield from fields_of(item, f"{name}.")


def other_value(field, value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, str):
        swapped = value.translate(str.maketrans("01", "10"))
        return swapped if swapped != value else value.replace("R", "S0", 1) if "R" in value else "x"
    if field.enum_type:
        return (value + 3) % len(field.enum_type.values)
    return value // 2 if value > 1000 else value + 1


def damaged_copies(plan, samples):
    """Of each kind of field, a few are changed, one at a time."""
    copy, kinds = type(plan)(), {}
    copy.CopyFrom(plan)
    for place, (path, _, _, index) in enumerate(fields_of(plan)):
        if not DESCRIPTIVE.fullmatch(path):
            kinds.setdefault((path, index == "last"), []).append(place)
    places, choose = list(fields_of(copy)), random.Random(0)
    for found in kinds.values():
        for place in choose.sample(found, min(samples, len(found))):
            path, message, field, index = places[place]
            held = getattr(message, field.name)
            if index == "last":
                del held[-1]
                yield path, copy, "dropped"
                copy.CopyFrom(plan)
                places = list(fields_of(copy))
                continue
            old = held if index is None else held[index]
            for value in (other_value(field, old), old):
                setattr(message, field.name, value) if index is None else held.__setitem__(
                    index, value
                )
                if value != old:
                    yield path, copy, f"{old!r} to {value!r}"

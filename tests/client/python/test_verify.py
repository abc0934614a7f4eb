"""The verifier accepts every plan that the planner makes, and none with a field damaged."""

import copy
import itertools
import random
import re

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
    r"|options\.((memory|free)_bytes|expandable_segments|recompute|gather_again|baseline|random_seed|no_chunks)"
    # Each version gives these models one graph.
    r"|options\.graph_version"
    r"|options\.(hold_parameters|attention|experts|expert_imbalance|offload|host_memory_bytes)"
    r"|options\.(pipeline|schedule|stage_chunks|cut|global_batch)"
    r"|summary\..*|attention.*|nodes\.alternatives|redistributions\.(consumer|operand|overlapped)"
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
        except shardplan.ShardplanError as error:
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
        # The order of a sum's axes means nothing, so only the splits' are swapped.
        splits, plus, sums = value.partition("+")
        swapped = splits.translate(str.maketrans("01", "10")) + plus + sums
        return swapped if swapped != value else value.replace("R", "S0", 1) if "R" in value else "x"
    if field.enum_type:
        return (value + 3) % len(field.enum_type.values)
    return value // 2 if value > 1000 else 2 * value + 1 if value >= 0 else 0


def damaged_copies(plan, unread):
    """Of each kind of field, a few are changed or dropped, one at a time."""
    kinds, choose = {}, random.Random(0)
    for place, (path, message, _, index) in enumerate(fields_of(plan)):
        is_no_attribute = path == "names.targets" and index != "last" and not message.targets[index]
        # Either flag has a parameter gathered for backward, so the second changes nothing.
        is_implied = path == "redistributions.recomputed" and message.gather_again
        if not (DESCRIPTIVE.fullmatch(path) or path in unread or is_no_attribute or is_implied):
            kinds.setdefault((path, index == "last"), []).append(place)
    for place in (p for found in kinds.values() for p in choose.sample(found, min(3, len(found)))):
        damaged = copy.deepcopy(plan)
        path, message, field, index = next(itertools.islice(fields_of(damaged), place, None))
        held = getattr(message, field.name)
        if index == "last":
            del held[-1]
        elif index is None:
            setattr(message, field.name, other_value(field, held))
        else:
            held[index] = other_value(field, held[index])
        yield f"{path} at {place}", damaged


@pytest.mark.parametrize(
    ("export", "options"),
    [
        ("static", {"random_seed": 3, "recompute": "always"}),
        (
            "dynamic",
            {
                "baseline": "fsdp",
                "gather_again": "always",
                "compute_dtype": "bfloat16",
                "microbatches": 2,
            },
        ),
        ("static", {"inference": True, "memory": "100KiB", "pins": {"ids": "S01R"}}),
    ],
)
def test_no_damaged_field_gets_past(daemon, exports, export, options):
    plan = shardplan.plan(exports[export], mesh=(2, 2), server=daemon.address, **options).message
    refusal = verifier(exports[export], daemon)
    assert refusal(plan) is None
    assert bool(plan.chunking.regions) == ("memory" in options)
    unread = () if plan.recomputed_blocks else ["nodes.block"]
    assert [what for what, damaged in damaged_copies(plan, unread) if not refusal(damaged)] == []


@pytest.mark.parametrize("export", ["static", "dynamic"])
def test_every_random_plan_is_accepted(daemon, exports, export):
    refusal = verifier(exports[export], daemon)
    for seed in range(1, 25):
        mesh = [(2, 2), (3, 2), (4,)][seed % 3]
        options = {"random_seed": seed, "microbatches": 1 + seed % 2, "server": daemon.address}
        assert refusal(shardplan.plan(exports[export], mesh=mesh, **options).message) is None


def without_rewrites(plan):
    for strategy in plan.strategies:
        del strategy.rewrites[:]


def without_gradients(plan):
    plan.strategies[plan.nodes[-1].strategy].grad_enabled = False


def with_whole_gradients(plan):
    for conversion in plan.conversions:
        conversion.to_gradient = conversion.to_gradient.partition("+")[0]


def with_half_the_memory(plan):
    for field, value in plan.memory_at_peak.ListFields():
        setattr(plan.memory_at_peak, field.name, value // 2)
    plan.peak_bytes = sum(value for _, value in plan.memory_at_peak.ListFields())


@pytest.mark.parametrize("has_program", [True, False])
def test_a_refusal_names_the_node(daemon, exports, has_program):
    made = shardplan.plan(exports["static"], mesh=4, baseline="ddp", server=daemon.address).message
    refusal = verifier(exports["static"], daemon)
    if not has_program:
        made.format_version = 1
        made.ClearField("program")
    assert refusal(made) is None
    for damage in (without_rewrites, without_gradients, with_whole_gradients, with_half_the_memory):
        damage(damaged := copy.deepcopy(made))
        is_unsimulated = damage is with_half_the_memory and not has_program
        assert ("memory_timeline" if is_unsimulated else "node '") in refusal(damaged)

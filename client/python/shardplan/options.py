"""What a plan is asked for with, as a PlanRequest."""

import difflib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, TypedDict

import torch
from google.protobuf import json_format
from torch.distributed.tensor import Placement

from shardplan.errors import InputError
from shardplan.layout import Layout
from shardplan.sizes import parse_bytes
from shardplan.v1 import cluster_pb2, planner_pb2

Pins = Mapping[str, str | Layout | Placement | Sequence[Placement]]
# Module path or glob -> how it treats the rows of its arguments; or just the paths.
Opaque = Mapping[str, Literal["auto", "rows", "whole"]] | Sequence[str]
Choice = Literal["auto", "never", "always"]


class Options(TypedDict, total=False):
    """The keyword options of `plan`, `parallelize` and `check`. See docs/launcher.md."""

    cluster: str | os.PathLike[str]
    inference: bool
    recompute: Choice | Literal["selective", "blocks"]
    gather_again: Choice
    no_chunks: bool
    compiled: bool
    microbatches: int
    global_batch: int
    hold_parameters: Choice
    attention: Literal["auto", "heads", "gather", "ring"]
    experts: Literal["auto", "routed", "never"]
    expert_imbalance: float
    offload: Literal["never", "auto", "activations", "optimizer"]
    host_memory: int | str
    pipeline: Literal["never", "auto"] | int
    schedule: Literal["auto", "1f1b", "interleaved", "zbv"]
    stage_chunks: int
    cut: str | Sequence[str]
    parameter_dtype: torch.dtype | str
    compute_dtype: torch.dtype | str
    reduce_dtype: torch.dtype | str
    optimizer: str
    optimizer_dtype: torch.dtype | str
    baseline: Literal["ddp", "fsdp", "hsdp", "tp"]
    random_seed: int
    rules: Mapping[str, str]
    opaque: Opaque
    time_limit: float
    no_cache: bool
    trace: str | os.PathLike[str]
    server: str


def plan_request(
    mesh: Sequence[int], memory: int | str | None, pins: Pins | None, options: Options
) -> planner_pb2.PlanRequest:
    """A request that lacks only its graph."""
    request = planner_pb2.PlanRequest(mesh=mesh)
    if memory is not None:
        request.options.memory_bytes = parse_bytes(memory)
    if not isinstance(pins, Mapping | None):
        raise InputError('pins must be a dict from glob to layout, such as {"*.weight": "S0R"}')
    for glob, layout in (pins or {}).items():
        text = repr(layout) if isinstance(layout, Placement) else str(layout)
        request.options.pins.add(glob=glob, layout=text)
    for name, value in options.items():
        if name not in Options.__annotations__:
            nearest = difflib.get_close_matches(name, Options.__annotations__, n=1, cutoff=0)
            raise InputError(f"unknown option {name!r}; did you mean {nearest[0]!r}?")
        try:
            if value is not None:
                _set_option(request, name, value)
        except (TypeError, ValueError, AttributeError) as error:
            raise InputError(f"option {name}={value!r}: {error}") from None
    return request


def _set_option(request: planner_pb2.PlanRequest, name: str, value: object) -> None:
    match name, value:
        case "cluster", str() | os.PathLike():
            request.cluster.CopyFrom(_read_cluster(os.fspath(value)))
        case "rules", Mapping():
            for op, rule in value.items():
                request.graph_options.rules.add(op=str(op), rule=rule)
        case "time_limit", int() | float():
            request.time_limit_seconds = value
        case "no_cache", bool():
            request.no_cache = value
        case "host_memory", int() | str():
            request.options.host_memory_bytes = parse_bytes(value)
        case "pipeline", int():
            request.options.pipeline = str(value)
        case "cut", str():
            request.options.cut.append(value)
        case "cut", Sequence():
            request.options.cut.extend(value)
        case ("server", str()) | ("trace", str() | os.PathLike()) | ("opaque", _):
            pass
        case "cluster" | "rules" | "time_limit" | "no_cache" | "server" | "trace", _:
            raise TypeError("wrong type")
        case "host_memory" | "cut", _:
            raise TypeError("wrong type")
        case _, torch.dtype():
            setattr(request.options, name, str(value).removeprefix("torch."))
        case _:
            setattr(request.options, name, value)


def _read_cluster(name: str) -> cluster_pb2.Cluster:
    """A profile file, or a built-in profile's name."""
    if re.fullmatch(r"\s*[\w-]+\s*", name) and not Path(name).is_file():
        return cluster_pb2.Cluster(profile=name.strip())
    cluster = cluster_pb2.Cluster()
    try:
        json_format.Parse(Path(name).read_text(encoding="utf-8-sig"), cluster)
    except (OSError, json_format.ParseError) as error:
        raise ValueError(error) from None
    return cluster


def mesh_sizes(mesh: object) -> tuple[int, ...]:
    """From 8, (2, 4), "2x4" or a DeviceMesh."""
    sizes = getattr(mesh, "shape", mesh)
    if isinstance(sizes, str):
        parts = [part.strip() for part in re.split(r"[xX,]", sizes.strip(" ()[]"))]
        sizes = [int(part) if part.isdecimal() else part for part in parts]
    listed = tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)
    if not listed or not all(type(size) is int and 0 < size < 2**63 for size in listed):
        raise InputError(f"{mesh!r} is not a mesh; write it like 8 or (2, 4)")
    return listed

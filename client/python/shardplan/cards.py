"""What the ranks know of their GPUs, for the daemon to plan with."""

import math
import re
import warnings
from typing import NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh

from shardplan.plans import Plan
from shardplan.transport.groups import gather_objects
from shardplan.v1 import planner_pb2

# By a pattern for the name that the driver gives. The first that matches counts.
_PROFILES = {
    r"\bH100\b(?! (PCIe|NVL))": "h100",
    r"\bH200\b(?! NVL)": "h200",
    r"\bB200\b": "b200",
    r"\bA100\b.*\b40GB": "a100-40gb",
    r"\bA100\b": "a100",
    r"\bL40S\b": "l40s",
    r"\bMI300X\b": "mi300x",
}
# Other cards on the same chips, with other rates or links.
_RELATIVES = {r"H200": "h200", r"B[23]00": "b200", r"\bA800": "a100", r"\bL40": "l40s"}


class Card(NamedTuple):
    name: str
    total_bytes: int
    free_bytes: int
    has_expandable_segments: bool


def describe_cards(request: planner_pb2.PlanRequest, mesh: DeviceMesh) -> None:
    """Fills in what the user has left open. All ranks call this together."""
    if mesh.device_type != "cuda":
        if not request.HasField("cluster"):
            request.cluster.profile = "cpu" if mesh.device_type == "cpu" else "h100"
        return
    cards = gather_objects(mesh, _own_card())
    if not request.HasField("cluster"):
        smallest = min(cards, key=lambda card: card.total_bytes)
        request.cluster.profile = _profile_of(smallest.name)
        request.cluster.memory_bytes = smallest.total_bytes
    if not request.options.memory_bytes:
        request.options.free_bytes = max(1, min(card.free_bytes for card in cards))
        request.options.expandable_segments = all(card.has_expandable_segments for card in cards)


def check_room_for(given: Plan, mesh: DeviceMesh) -> None:
    """A plan that was made elsewhere has another card's limit."""
    free = _own_card().free_bytes if mesh.device_type == "cuda" else math.inf
    if (peak := given.message.peak_bytes) > free:
        warnings.warn(
            f"shardplan: the plan's peak is {peak / 2**30:.1f} GiB, and this GPU has "
            f"{free / 2**30:.1f} GiB free. Make the plan again with a lower memory=",
            stacklevel=4,
        )


def free_bytes(mesh: DeviceMesh) -> int:
    """0 where it is unknown."""
    return _own_card().free_bytes if mesh.device_type == "cuda" else 0


def _own_card() -> Card:
    """What the allocator has cached is free too. It keeps to set_per_process_memory_fraction."""
    cuda = torch.cuda
    free, total = cuda.mem_get_info()
    reach = min(free + cuda.memory_reserved(), int(cuda.get_per_process_memory_fraction() * total))
    is_native = cuda.get_allocator_backend() == "native"
    expands = is_native and cuda.memory._snapshot()["allocator_settings"]["expandable_segments"]
    return Card(cuda.get_device_name(), total, reach - cuda.memory_allocated(), expands)


def _profile_of(name: str) -> str:
    def first_match(patterns: dict[str, str]) -> str | None:
        return next((p for pattern, p in patterns.items() if re.search(pattern, name)), None)

    if profile := first_match(_PROFILES):
        return profile
    profile = first_match(_RELATIVES) or "h100"
    warnings.warn(
        f"shardplan: the {name} has no profile, so it is planned with its memory but the rates of "
        f"'{profile}'. Measure it with `shardplan calibrate`, and pass that file as cluster=",
        stacklevel=5,
    )
    return profile

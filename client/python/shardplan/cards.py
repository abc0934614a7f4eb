"""What the ranks know of their GPUs, for the daemon to plan with."""

import re
import warnings

import torch
from torch.distributed.device_mesh import DeviceMesh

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


def describe_cards(request: planner_pb2.PlanRequest, mesh: DeviceMesh) -> None:
    """Fills in what the user has left open. All ranks call this together."""
    if mesh.device_type != "cuda":
        if not request.HasField("cluster"):
            request.cluster.profile = "cpu" if mesh.device_type == "cpu" else "h100"
        return
    cards = gather_objects(mesh, (*_free_and_total(), torch.cuda.get_device_name()))
    if not request.HasField("cluster"):
        _, request.cluster.memory_bytes, name = min(cards, key=lambda card: card[1:])
        request.cluster.profile = _profile_of(name)
    if not request.options.memory_bytes:
        request.options.free_bytes = max(1, min(free for free, _, _ in cards))


def _free_and_total() -> tuple[int, int]:
    """What the allocator has cached is free too. It keeps to set_per_process_memory_fraction."""
    free, total = torch.cuda.mem_get_info()
    allowed = int(torch.cuda.get_per_process_memory_fraction() * total)
    reach = min(free + torch.cuda.memory_reserved(), allowed)
    return reach - torch.cuda.memory_allocated(), total


def _profile_of(name: str) -> str:
    def first_match(patterns: dict[str, str]) -> str | None:
        return next((p for pattern, p in patterns.items() if re.search(pattern, name)), None)

    if profile := first_match(_PROFILES):
        return profile
    profile = first_match(_RELATIVES) or "h100"
    warnings.warn(
        f"shardplan has no profile for the {name}, and plans with its memory but the rates of "
        f"'{profile}'. Measure it with `shardplan calibrate`, and pass that file as cluster=",
        stacklevel=5,
    )
    return profile

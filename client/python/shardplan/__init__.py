"""Shard a PyTorch model over a device mesh with a plan from the shardplan daemon.

The names in `__all__` are the package's interface; its submodules may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from shardplan.errors import DaemonUnavailableError, InputError, ShardplanError

if TYPE_CHECKING:
    pass

# Loaded on first use, because most of them import torch.
_MODULE_OF = {
    "Layout": "layout",
    "Options": "options",
    "ParallelModule": "parallel",
    "Plan": "planning",
    "parallelize": "parallel",
    "plan": "planning",
    "redistribute": "ucx",
    "send_state_dict": "ucx",
    "receive_state_dict": "ucx",
    "chunk": "_chunking",
    "partition": "_partitioning",
}

__all__ = [
    "DaemonUnavailableError",
    "InputError",
    "ShardplanError",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'shardplan' has no attribute {name!r}")
    return getattr(importlib.import_module(f"shardplan.{_MODULE_OF[name]}"), name)

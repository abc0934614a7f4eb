"""Shard a PyTorch model over a device mesh with a plan from the shardplan daemon.

The names in `__all__` are the package's interface; its submodules may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from shardplan.errors import DaemonUnavailableError, InputError, MismatchError, ShardplanError

if TYPE_CHECKING:
    from shardplan.checking import check
    from shardplan.chunking import chunk
    from shardplan.clipping import clip_grad_norm_
    from shardplan.integrations.loading import load_pretrained
    from shardplan.layout import Layout
    from shardplan.meta import Meta, infer_meta
    from shardplan.options import Options
    from shardplan.parallel import ParallelModule, parallelize
    from shardplan.partitioning import partition
    from shardplan.planning import plan
    from shardplan.plans import Plan
    from shardplan.stepping.steps import evaluate, step
    from shardplan.transport.ucx.checkpoints import load_checkpoint, save_checkpoint
    from shardplan.transport.ucx.jobs import Job
    from shardplan.transport.ucx.redistribution import redistribute
    from shardplan.transport.ucx.state_dicts import receive_state_dict, send_state_dict

# Loaded on first use, because most of them import torch.
_MODULE_OF = {
    "Job": "transport.ucx.jobs",
    "Layout": "layout",
    "Meta": "meta",
    "Options": "options",
    "ParallelModule": "parallel",
    "Plan": "plans",
    "check": "checking",
    "clip_grad_norm_": "clipping",
    "evaluate": "stepping.steps",
    "step": "stepping.steps",
    "infer_meta": "meta",
    "load_pretrained": "integrations.loading",
    "parallelize": "parallel",
    "plan": "planning",
    "redistribute": "transport.ucx.redistribution",
    "send_state_dict": "transport.ucx.state_dicts",
    "receive_state_dict": "transport.ucx.state_dicts",
    "save_checkpoint": "transport.ucx.checkpoints",
    "load_checkpoint": "transport.ucx.checkpoints",
    "chunk": "chunking",
    "partition": "partitioning",
}

__all__ = [
    "DaemonUnavailableError",
    "InputError",
    "Job",
    "Layout",
    "Meta",
    "MismatchError",
    "Options",
    "ParallelModule",
    "Plan",
    "ShardplanError",
    "check",
    "chunk",
    "clip_grad_norm_",
    "evaluate",
    "infer_meta",
    "load_checkpoint",
    "load_pretrained",
    "parallelize",
    "partition",
    "plan",
    "receive_state_dict",
    "redistribute",
    "save_checkpoint",
    "send_state_dict",
    "step",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'shardplan' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"shardplan.{_MODULE_OF[name]}"), name)
    return globals()[name]

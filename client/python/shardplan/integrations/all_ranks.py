"""Scripts for DDP save and generate on their first rank alone, which a sharded model cannot."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardplan.errors import InputError
from shardplan.transport import Transport
from shardplan.transport.groups import gather_objects

if TYPE_CHECKING:
    from shardplan.parallel import ParallelModule

_PATIENCE_SECONDS = 30.0


def job_transport(model: ParallelModule) -> Transport:
    """Over all stages of a pipeline."""
    return model._caller.cutter.transport


def require_holders(state: Mapping[str, Any], call: str) -> None:
    """All the ranks that have shards of it."""
    if sharded := [value for value in state.values() if isinstance(value, DTensor)]:
        require_all_ranks(sharded[0].device_mesh, call)


def require_all_ranks(mesh: DeviceMesh, call: str) -> None:
    """Ranks that have ended, or that run the model, are an error. Those that wait in a barrier
    cannot be told from slow ones, so that is a warning."""
    rule = f"every rank must call {call}, since each holds a part of the weights"
    reminder = threading.Timer(
        _PATIENCE_SECONDS, warnings.warn, [f"shardplan: still waiting for other ranks: {rule}"]
    )
    reminder.start()
    try:
        calls = gather_objects(mesh, call)
    except RuntimeError as error:
        raise InputError(f"another rank has gone, but {rule}") from error
    finally:
        reminder.cancel()
    if any(theirs != call for theirs in calls):
        raise InputError(f"another rank is doing something else, but {rule}")

"""Engines that stay connected between jobs, with their staging memory and prepared lists."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Hashable, Sequence

import torch

from shardplan.transport.ucx.engine import Batch, Engine

_MOST_KEPT = 4
_kept: dict[Hashable, Connection] = {}
_lock = threading.Lock()


class Connection:
    def __init__(self, device: torch.device, timeout: float) -> None:
        self.engine = Engine(device, timeout)
        # The same on all ranks that were connected together. Empty before that.
        self.name = b""
        # The last list, and what it was made for.
        self.prepared: tuple[object, Batch] | None = None

    def connect(self, rank: int, addresses: Sequence[bytes]) -> None:
        self.engine.connect(rank, addresses)
        self.name = hashlib.sha256(b"".join(addresses)).digest()


def take_connection(key: Hashable, device: torch.device, timeout: float) -> Connection:
    """The one that was kept under `key`, or a new one."""
    with _lock:
        kept = _kept.pop((key, device, os.getpid()), None)
    if kept is None:
        return Connection(device, timeout)
    kept.engine.set_timeout(timeout)
    return kept


def keep_connection(key: Hashable, connection: Connection) -> None:
    key = key, connection.engine.device, os.getpid()
    with _lock:
        surplus = [_kept.pop(key)] if key in _kept else []
        _kept[key] = connection
        if len(_kept) > _MOST_KEPT:
            surplus.append(_kept.pop(next(iter(_kept))))
    for each in surplus:
        each.engine.close()

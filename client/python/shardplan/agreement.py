"""Keeps the ranks of a mesh in step, and tells all of them when they are not."""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardplan import errors, trees
from shardplan.errors import InputError, ShardplanError
from shardplan.transport.groups import broadcast_object, gather_objects

Value = TypeVar("Value")
_LONGEST_PAUSE = 0.05
_POSTING_SECONDS = 2.0


def together(mesh: DeviceMesh | None, work: Callable[[], Value]) -> Value:
    """Each rank does the work. If it fails on any, it raises on all."""
    if mesh is None:
        return work()
    try:
        value = work()
    except Exception as error:
        kind = type(error).__name__ if isinstance(error, ShardplanError) else ""
        gather_objects(mesh, (kind, str(error) if kind else f"{type(error).__name__}: {error}"))
        if kind:
            raise
        raise ShardplanError(f"planning failed: {type(error).__name__}: {error}") from error
    outcomes: list[Any] = gather_objects(mesh, None)
    for rank, outcome in zip(_ranks(mesh), outcomes, strict=True):
        if outcome is not None:
            raise getattr(errors, outcome[0], ShardplanError)(f"{outcome[1]} (on rank {rank})")
    return value


def on_first_rank(mesh: DeviceMesh | None, work: Callable[[], Value]) -> Value:
    """All ranks get its value, or its error."""
    if mesh is None:
        return work()
    is_first = not any(mesh.get_coordinate() or ())
    value: Any = together(mesh, work if is_first else lambda: None)
    return broadcast_object(mesh, value)  # type: ignore[no-any-return]


def of_all_ranks(mesh: DeviceMesh | None, value: Value) -> list[Value]:
    return [value] if mesh is None else gather_objects(mesh, value)


def require_same(mesh: DeviceMesh | None, **digests: str) -> None:
    """Each keyword says what its digest is of."""
    everyone = of_all_ranks(mesh, digests)
    for what in digests if mesh is not None else ():
        if (
            rank := _first_to_differ(_ranks(mesh), [theirs[what] for theirs in everyone])
        ) is not None:
            raise InputError(
                f"rank {rank} differs from rank {_ranks(mesh)[0]} in its {what.replace('_', ' ')}; "
                "all ranks must pass the same, with the whole batch or a DTensor as each argument, "
                'or with batch="local"'
            )


def _ranks(mesh: Any) -> list[int]:
    return list(mesh.mesh.flatten().tolist())


def _first_to_differ(ranks: Sequence[int], values: Sequence[Any]) -> int | None:
    return next((rank for rank, v in zip(ranks, values, strict=True) if v != values[0]), None)


def fingerprint(leaf: Any, depth: int = 4) -> str:
    """Equal on ranks that have the same argument. A DTensor counts by its shape."""
    if isinstance(leaf, DTensor):
        return str(tuple(leaf.shape))
    if not isinstance(leaf, torch.Tensor):
        return _object_fingerprint(leaf, depth)
    values = leaf.detach().to_dense().cpu().resolve_conj().resolve_neg().contiguous().view(-1)
    digest = hashlib.blake2b(values.clone().view(torch.uint8).numpy().data, digest_size=8)
    return f"{tuple(leaf.shape)} {digest.hexdigest()}"


def _object_fingerprint(leaf: Any, depth: int) -> str:
    if isinstance(leaf, (*trees.ATOMS, np.generic)):
        return repr(leaf)
    if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
        return f"{leaf.shape} {hashlib.blake2b(leaf.tobytes(), digest_size=8).hexdigest()}"
    held = vars(leaf) if trees.is_plain_object(leaf) else leaf
    items = held.items() if isinstance(held, dict) else held
    if not depth or not isinstance(held, dict | list | tuple | set | frozenset | np.ndarray):
        return str(getattr(leaf, "__qualname__", type(leaf).__name__))
    prints = [fingerprint(item, depth - (not isinstance(item, tuple))) for item in items]
    return repr(sorted(prints) if isinstance(held, set | frozenset) else prints)


class _Notice:
    """One rank's entry. A thread posts it, since the rank itself may be waiting in a collective."""

    def __init__(self, store: Any, key: str, text: str) -> None:
        self.text = text
        self._store, self._key, self._posted = store, key, ""
        self._lock = threading.Lock()

    def post(self) -> None:
        with self._lock:
            if self.text != self._posted:
                self._posted = self.text
                self._store.set(self._key, self._posted)

    def keep_posted(self) -> Callable[[], None]:
        """Returns what stops that."""
        stopped = threading.Event()

        def run() -> None:
            # The store may go before this process does.
            with contextlib.suppress(RuntimeError):
                while not stopped.wait(_POSTING_SECONDS) and dist.is_initialized():
                    self.post()

        def stop() -> None:
            stopped.set()
            if thread is not threading.current_thread():
                thread.join(_POSTING_SECONDS)

        thread = threading.Thread(target=run, name="shardplan-board", daemon=True)
        thread.start()
        return stop


class Board:
    """Where each rank says which call of a model it is at. It is in the launcher's key-value store,
    so a step has no collective for it, and waits for nobody."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.call = 0
        self._ranks, self._own = _ranks(mesh), str(dist.get_rank())
        name = f"shardplan/{broadcast_object(mesh, os.urandom(8).hex())}"
        self._store: Any = dist.PrefixStore(name, dist.distributed_c10d._get_default_store())
        self._notice = _Notice(self._store, self._own, "0 runs")
        self._notice.post()
        gather_objects(mesh, None)
        self._keys = list(map(str, self._ranks))
        # Simulated ranks post nothing.
        self._has_peers = len(self._keys) > 1 and self._store.check(self._keys)
        if self._has_peers:
            weakref.finalize(self, self._notice.keep_posted())

    def go_on(self) -> None:
        self._notice.text = f"{self.call} runs"

    def meet(self, why: str) -> None:
        """Returns once all ranks need a new plan for this call."""
        if not self._has_peers:
            return
        self._notice.text = f"{self.call} plans"
        self._notice.post()
        give_up_at, pause = time.monotonic() + self._store.timeout.total_seconds(), 1e-4
        while True:
            posts = [post.decode().split() for post in self._store.multi_get(self._keys)]
            states = [(int(call) - self.call, state) for call, state in posts]
            if all(state == (0, "plans") for state in states):
                return
            ahead = [r for r, s in zip(self._ranks, states, strict=True) if s > (0, "plans")]
            if ahead or time.monotonic() > give_up_at:
                other = f"rank {ahead[0]} went on by the old one" if ahead else "no other rank came"
                raise InputError(
                    f"rank {self._own} needs a new plan, since {why}, but {other}. Make the same "
                    "change on all ranks, before the same call"
                )
            time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))

    def require_one_batch(self, leaves: Sequence[Any], labels: Callable[[], list[str]]) -> None:
        """On the first calls, and then ever more rarely, since it reads the whole batch."""
        if not self._has_peers or (self.call > 3 and self.call & (self.call - 1)):
            return
        self._store.set(f"{self.call}/{self._own}", "\0".join(map(fingerprint, leaves)))
        posts = self._store.multi_get([f"{self.call}/{key}" for key in self._keys])
        if (rank := _first_to_differ(self._ranks, posts)) is None:
            return
        ours, theirs = (posts[self._ranks.index(r)].split(b"\0") for r in (self._ranks[0], rank))
        differing = (name for name, a, b in zip(labels(), ours, theirs, strict=False) if a != b)
        raise InputError(
            f"'{next(differing, 'the batch')}' differs between rank {self._ranks[0]} and rank "
            f"{rank}, but a plain argument is the whole batch, the same on every rank. To give "
            'each rank its own rows, pass batch="local" to parallelize'
        )

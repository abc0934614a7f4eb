"""How a model's own code gets at its parameters and buffers.

The sharded model stores DTensors, which forward must never see. Its modules' tables therefore ask
a lender, while one is at work, for what to give instead: a traced tensor during capture, a gathered
copy in an opaque part.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree


class Lender:
    def lend(self, stored: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def accept(self, name: str, stored: Any, assigned: Any) -> Any:
        """What a table keeps when forward assigns to one of its entries."""
        is_loan = isinstance(stored, torch.Tensor) and assigned is self.lend(stored)
        return stored if is_loan else assigned


class _Current(threading.local):
    lender: Lender | None = None


_current = _Current()
# These also lend while backward runs a checkpointed function again.
recomputing_lenders: weakref.WeakSet[Lender] = weakref.WeakSet()


@contextlib.contextmanager
def lending(lender: Lender | None) -> Iterator[None]:
    before, _current.lender = _current.lender, lender
    try:
        yield
    finally:
        _current.lender = before


def _lenders() -> list[Lender]:
    if _current.lender is not None:
        return [_current.lender]
    if recomputing_lenders and in_backward() and torch.is_grad_enabled():
        return list(recomputing_lenders)
    return []


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def lent(stored: Any) -> Any:
    """What the lenders that are at work give for it."""
    lenders = _lenders() if stored is not None else ()
    before, _current.lender = _current.lender, None
    try:
        for lender in lenders:
            stored = lender.lend(stored)
    finally:
        _current.lender = before
    return stored


class Table(dict[str, Any]):
    """A module's `_parameters` or `_buffers`."""

    # Entries that only other stages of a pipeline hold. Forward sees them, and nothing lists them.
    elsewhere: frozenset[str] = frozenset()

    def __getitem__(self, name: str) -> Any:
        return lent(super().__getitem__(name))

    def __setitem__(self, name: str, value: Any) -> None:
        for lender in _lenders():
            with lending(None):
                value = lender.accept(name, super().get(name), value)
        super().__setitem__(name, value)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def items(self) -> Any:
        if _lenders():
            return ((name, self[name]) for name in list(self))
        pairs = super().items()
        return (
            [pair for pair in pairs if pair[0] not in self.elsewhere] if self.elsewhere else pairs
        )

    def values(self) -> Any:
        is_plain = not self.elsewhere and not _lenders()
        return super().values() if is_plain else (value for _, value in self.items())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict.copy(self),)


def install_tables(model: nn.Module) -> None:
    for module in model.modules():
        for name in ("_parameters", "_buffers"):
            if not isinstance(vars(module)[name], Table):
                vars(module)[name] = Table(vars(module)[name])


@contextlib.contextmanager
def lent_outright(model: nn.Module, lender: Lender) -> Iterator[None]:
    """All loans at once, in plain dicts, for code that the compiler or torch.func looks into."""
    states = [vars(module) for module in model.modules()]
    tables = [(s, name, s[name]) for s in states for name in ("_parameters", "_buffers")]
    with lending(lender):
        loans = [dict(table.items()) for _, _, table in tables]
    for (state, name, _), loan in zip(tables, loans, strict=True):
        state[name] = dict(loan)
    try:
        yield
    finally:
        for (state, name, table), loan in zip(tables, loans, strict=True):
            changed = {k: t for k, t in state[name].items() if k not in loan or t is not loan[k]}
            dict.update(table, changed)
            state[name] = table


class LendingToOps(TorchFunctionMode):
    """For a model that also keeps its tensors elsewhere, as an LSTM does in a list."""

    def __init__(self, lender: Lender) -> None:
        super().__init__()
        self._lender = lender

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The lender's own ops are on the stored tensors.
        if _current.lender is None:
            return func(*args, **(kwargs or {}))
        with lending(None):
            args, kwargs = pytree.tree_map_only(torch.Tensor, self._lender.lend, (args, kwargs))
        return func(*args, **(kwargs or {}))


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def values_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The whole tensor, if this rank has it."""
    if isinstance(tensor, DTensor) and not all(p.is_replicate() for p in tensor.placements):
        return None
    local = local_of(tensor)
    return None if local.is_meta else local.detach()


def with_marks(loan: torch.Tensor, stored: torch.Tensor) -> torch.Tensor:
    """Gives a loan the attributes that the model set on its tensor."""
    vars(loan).update(vars(stored))
    if isinstance(stored, nn.Parameter):
        vars(loan)["_is_param"] = True
    return loan

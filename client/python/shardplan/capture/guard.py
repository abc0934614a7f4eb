"""Checks, on each call, that the Python state which a capture baked in is as it was."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import torch
from torch import nn

from shardplan.capture.failures import Scope
from shardplan.copying import MISSING, contents_of
from shardplan.trees import same_constant

_CONTENTS = operator.attrgetter("cell_contents")
_TRAITS = operator.attrgetter("requires_grad", "dtype")


@dataclass(eq=False, slots=True)
class Cell:
    """One piece of state: a dict's entry, a container's length, or what `probe` gives."""

    label: str
    # The innermost call of a module that holds every use of it.
    scope: Scope
    holder: Any
    key: Any = MISSING
    probe: Callable[[Any], Any] | None = None
    expected: Any = None
    # Puts the expected state back.
    restore: Callable[[], Any] | None = None
    # The graph reads this tensor anew on each call, so another of its type will do.
    is_live: bool = False

    def read(self) -> Any:
        if self.probe is not None:
            return self.probe(self.holder)
        return len(self.holder) if self.key is MISSING else dict.get(self.holder, self.key, MISSING)

    def contents(self) -> Any:
        """What it has now; for a length, the container's entries."""
        return (
            dict(dict.items(self.holder))
            if self.probe is None and self.key is MISSING
            else self.read()
        )

    def holds(self) -> bool:
        now = self.read()
        if self.is_live and isinstance(now, torch.Tensor) and not isinstance(now, nn.Parameter):
            return _type_of(now) == _type_of(self.expected)
        return same_constant(now, self.expected)


def _type_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.requires_grad, tensor.device.type, tensor.layout


class Guard:
    """Most cells are compared by identity, in loops that run in C."""

    def __init__(self, cells: Sequence[Cell], parameters: dict[str, torch.Tensor]) -> None:
        self._entries = [c for c in cells if c.probe is None and c.key is not MISSING]
        self._sized = [c for c in cells if c.probe is None and c.key is MISSING]
        self._variables = [c for c in cells if c.probe is contents_of and c.expected is not MISSING]
        variables = set(self._variables)
        self._probed = [c for c in cells if c.probe is not None and c not in variables]
        self._closures = [cell.holder for cell in self._variables]
        self._closed_over = [cell.expected for cell in self._variables]
        self._empty = [cell.holder for cell in self._sized if not cell.expected]
        self._dicts = [cell.holder for cell in self._entries]
        self._keys = [cell.key for cell in self._entries]
        self._containers = [cell.holder for cell in self._sized if cell.expected]
        self._lengths = [cell.expected for cell in self._sized if cell.expected]
        self._names, self._parameters = list(parameters), list(parameters.values())
        self._traits = list(map(_TRAITS, self._parameters))
        self._expected = [cell.expected for cell in self._entries]
        self._last_broken: Cell | None = None

    def renew_parameters(self) -> None:
        """After they were sharded, which may store them in another dtype."""
        self._traits = list(map(_TRAITS, self._parameters))

    def broken(self) -> Cell | None:
        if self._last_broken is None or self._last_broken.holds():
            self._last_broken = self._broken_entry() or self._broken_otherwise()
        return self._last_broken or self._broken_parameter()

    def _broken_entry(self) -> Cell | None:
        if all(map(operator.is_, self._read_entries(), self._expected)):
            return None
        now = list(self._read_entries())
        for cell, found, expected in zip(self._entries, now, self._expected, strict=True):
            if found is not expected and not cell.holds():
                return cell
        self._expected = now
        return None

    def _read_entries(self) -> Any:
        return map(dict.get, self._dicts, self._keys, repeat(MISSING))

    def _broken_otherwise(self) -> Cell | None:
        suspects = self._probed
        if any(self._empty) or list(map(len, self._containers)) != self._lengths:
            suspects = self._sized
        elif not all(map(operator.is_, map(_CONTENTS, self._closures), self._closed_over)):
            suspects = self._variables + suspects
        return next((cell for cell in suspects if not cell.holds()), None)

    def _broken_parameter(self) -> Cell | None:
        traits = list(map(_TRAITS, self._parameters))
        if traits == self._traits:
            return None
        changed = zip(self._names, traits, self._traits, strict=True)
        name = next(name for name, now, before in changed if now != before)
        return Cell(f"{name}.requires_grad or its dtype", (), None)

"""Keeps autograd's check for tensors that were written between forward and backward.

The check goes by a tensor's version. Ops save local tensors, but the caller writes to DTensors,
which count their versions apart.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch
from torch.distributed.tensor import DTensor

_VERSION = operator.attrgetter("_version")


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def modified_in_place(what: str) -> RuntimeError:
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: {what}, after the forward pass"
    )


class VersionLinks:
    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = [t for t in tensors if isinstance(t, DTensor) and not t.is_inference()]
        self._versions = list(map(_VERSION, self._tensors))
        self._read_again: dict[int, str] = {}
        self._checked_in = -1

    def require_unchanged(self, name: str, parameter: torch.Tensor) -> None:
        """Backward gathers it again, so no saved tensor stands for it."""
        self._read_again[id(parameter)] = name

    def link(self, result: DTensor) -> None:
        """Through a twin that shares its two versions, but does not keep its memory."""
        twin = result.detach()
        twin._local_tensor = result._local_tensor.detach()  # type: ignore[attr-defined]
        twin._local_tensor.data = result._local_tensor.new_empty(0)  # type: ignore[attr-defined]
        self._tensors.append(twin)  # type: ignore[arg-type]
        self._versions.append(twin._version)

    def check(self) -> None:
        """When backward starts."""
        if self._checked_in == torch._C._current_graph_task_id():
            return
        self._checked_in = torch._C._current_graph_task_id()
        now = list(map(_VERSION, self._tensors))
        if now == self._versions:
            return
        for tensor, version, before in zip(self._tensors, now, self._versions, strict=True):
            if version != before and id(tensor) in self._read_again:
                raise modified_in_place(f"the parameter '{self._read_again[id(tensor)]}'")
            if version != before:
                torch.autograd.graph.increment_version(tensor._local_tensor)

"""Multiplies some of a forward pass's tensors by a number: the terms of a microbatch's loss."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from shardplan.errors import InputError


class ScalingSlots(dict[int, torch.Tensor]):
    def __init__(
        self, slots: Mapping[int, torch.Tensor], names: Any, scales: Mapping[str, float]
    ) -> None:
        """`names` are by slot."""
        super().__init__(slots)
        self._waiting = {slot: name for slot, name in enumerate(names) if name in scales}
        self._waiting = {slot: name for slot, name in self._waiting.items() if slot not in slots}
        self._scales = scales

    def __setitem__(self, slot: int, tensor: torch.Tensor) -> None:
        if slot in self._waiting:
            tensor = _Scale.apply(tensor, self._scales[self._waiting.pop(slot)])
        super().__setitem__(slot, tensor)

    def update(self, pairs: Any) -> None:
        for slot, tensor in pairs.items() if isinstance(pairs, Mapping) else pairs:
            self[slot] = tensor

    def require_all_scaled(self) -> None:
        for name in self._waiting.values():
            raise InputError(
                f"'{name}' needs a weight of its own in the loss, but the plan computes it inside "
                "a loop. Pass no_chunks=True"
            )


class _Scale(torch.autograd.Function):
    """A mean of nothing is NaN, and so may its gradient be. A scale of 0 drops both."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, scale: float) -> torch.Tensor:
        ctx.scale = scale
        return tensor * scale if scale else torch.zeros_like(tensor)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, None]:
        return grad * ctx.scale if ctx.scale else None, None

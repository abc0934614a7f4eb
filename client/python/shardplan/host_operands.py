"""A model's arguments, buffers and constants all go to its device, but a few ops insist that an
operand be on the host: where to cut a tensor, or how long packed sequences are."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# By op, the name of that operand. It is the second.
_ON_HOST = {
    "tensor_split": "tensor_indices_or_sections",
    "_pack_padded_sequence": "lengths",
    **dict.fromkeys(("_pad_packed_sequence", "lstm", "gru", "rnn_tanh", "rnn_relu"), "batch_sizes"),
}


class _BringBack(TorchFunctionMode):
    was_needed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = _ON_HOST.get(getattr(func, "__name__", "").partition(".")[0])
        if name in kwargs:
            kwargs = {**kwargs, name: self._on_host(kwargs[name])}
        elif name and len(args) > 1:
            args = (args[0], self._on_host(args[1]), *args[2:])
        return func(*args, **kwargs)

    @staticmethod
    def _on_host(operand: Any) -> Any:
        if not isinstance(operand, torch.Tensor) or operand.dtype != torch.int64:
            return operand
        _BringBack.was_needed = True
        return operand.cpu()


def capturing_host_operands(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if device.type in ("cpu", "meta") else _BringBack()


def host_operands() -> contextlib.AbstractContextManager[Any]:
    """For code that runs eagerly. It slows each op, so only once a capture has met such an op."""
    return _BringBack() if _BringBack.was_needed else contextlib.nullcontext()

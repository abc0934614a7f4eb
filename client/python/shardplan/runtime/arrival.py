"""A loss whose reduction is still on its way.

Backward needs the loss's shape, not its value. Waiting for the value would make every rank start
its backward only when the slowest has ended its forward.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from shardplan.transport import Transfer


class Arrival:
    """Writes a transfer's one result into `target` when it is first read, or after backward."""

    def __init__(self, transfer: Transfer, target: torch.Tensor) -> None:
        self._transfer: Transfer | None = transfer
        self.target = target.data
        self._results: list[weakref.ref[DTensor]] = []

    def guard(self, result: DTensor) -> None:
        """`result`, whose local tensor is the target, waits before anything reads it."""
        result._local_tensor = _Awaited(self)
        self._results.append(weakref.ref(result))
        engine = torch.autograd.Variable._execution_engine
        assert result.grad_fn is not None
        result.grad_fn.register_prehook(lambda _: engine.queue_callback(self.finish))

    def finish(self) -> None:
        if self._transfer is None:
            return
        self.target.copy_(self._transfer.finish()[0])
        self._transfer = None
        for reference in self._results:
            if (result := reference()) is not None:
                result._local_tensor = self.target


class _Awaited(torch.Tensor):
    _arrival: Arrival
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, arrival: Arrival) -> _Awaited:
        like = arrival.target
        made = torch.Tensor._make_wrapper_subclass(
            cls, like.shape, dtype=like.dtype, device=like.device
        )
        made._arrival = arrival
        return made

    def wait(self) -> torch.Tensor:
        self._arrival.finish()
        return self._arrival.target

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.ones_like.default:
            return func(args[0]._arrival.target, **(kwargs or {}))
        args, kwargs = pytree.tree_map_only(cls, cls.wait, (args, kwargs or {}))
        return func(*args, **kwargs)

    # These read memory without the dispatcher.

    def tolist(self) -> Any:
        return self.wait().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.wait().numpy(force=force)

    def data_ptr(self) -> int:
        return self.wait().data_ptr()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.wait())

    def __format__(self, format_spec: str) -> str:
        return format(self.wait(), format_spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.wait().__reduce_ex__(protocol)

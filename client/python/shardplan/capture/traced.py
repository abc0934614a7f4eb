"""The tensors that forward sees while it is traced. They have a type and no values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import torch

from shardplan.capture.failures import Untraceable, here
from shardplan.capture.tape import Value
from shardplan.capture.watch import Watch
from shardplan.copying import MISSING
from shardplan.errors import ShardplanError

NO_VALUES = "<traced tensor>"
_BASE: Any = torch._C.TensorBase


class Tracing(Protocol):
    watch: Watch

    def read(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any: ...
    def add_gradient_hook(self, tensor: Traced, hook: Callable[..., Any]) -> Any: ...


def _refused(what: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise Untraceable(f"it {what}{here()}")

    return refuse


class Traced(torch.Tensor):
    _value: Value
    _tracing: Tracing | None = None
    _needs_grad: bool
    # What it is a view of.
    _viewed: Traced | None
    # The parameter or buffer that it stands for.
    _stored: torch.Tensor | None = None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def make(tracing: Tracing, value: Value, requires_grad: bool) -> Traced:
        kind = value.type
        if kind.template is None:
            kind.template = torch.Tensor._make_wrapper_subclass(
                Traced, kind.shape, kind.strides, dtype=kind.dtype, device=kind.device
            )
            # A kernel in C++ would otherwise write to address 0.
            torch._C._set_throw_on_mutable_data_ptr(kind.template)
        with torch._C._DisableTorchDispatch():
            made: Traced = torch.Tensor._make_subclass(Traced, kind.template, requires_grad)
        made._value, made._tracing = value, tracing
        made._needs_grad, made._viewed = requires_grad, None
        return made

    def set_needs_grad(self, needed: bool) -> None:
        self._needs_grad = needed
        _BASE.requires_grad.__set__(self, needed)

    def become(self, other: Traced) -> None:
        """For an op that changes the shape in place."""
        _BASE.data.__set__(self, other)
        self._value = other._value

    @property
    def has_history(self) -> bool:
        """Only an autograd function in C++ can give it one."""
        return _BASE.grad_fn.__get__(self) is not None

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten._has_compatible_shallow_copy_type.default:
            return True
        raise ShardplanError(
            f"{func} got a tensor that was made while shardplan traced the model: a cache has kept "
            "it, or forward uses a thread. Name that module in opaque="
        )

    def requires_grad_(self, mode: bool = True) -> Traced:
        """On a tensor that forward made, this only serves reentrant checkpoints."""
        if mode != self._needs_grad:
            if self._value.storage.source is not None or not mode:
                raise Untraceable(f"it changes whether a tensor requires a gradient{here()}")
            self.set_needs_grad(True)
        return self

    def __getattr__(self, name: str) -> Any:
        stored, watch = self._stored, self._tracing and self._tracing.watch
        found = MISSING if stored is None else vars(stored).get(name, MISSING)
        if stored is not None and watch and not name.startswith("__") and watch.sees_this_thread:
            watch.pause()
            try:
                watch.guard_mark(stored, self._value.name, name)
            finally:
                watch.resume()
        if found is MISSING:
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        return found

    def tolist(self) -> Any:
        return self._live().read(torch.Tensor.tolist, (self,), {})

    def register_hook(self, hook: Callable[..., Any]) -> Any:
        return self._live().add_gradient_hook(self, hook)

    def _live(self) -> Tracing:
        if self._tracing is None:
            Traced.__torch_dispatch__("an op", ())
        assert self._tracing is not None
        return self._tracing

    def __format__(self, _: str) -> str:
        """Often just for the message of a check that passes."""
        self._live().watch.has_formatted_tensor = True
        return NO_VALUES

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if self._tracing is not None:
            raise Untraceable(f"it prints a tensor{here()}")
        return f"<traced tensor {self._value.name}>"

    requires_grad = property(lambda self: self._needs_grad, requires_grad_)  # type: ignore[arg-type]
    data = property(torch.Tensor.detach, _refused("assigns to a tensor's .data"))
    grad = grad_fn = is_leaf = property(_refused("looks into autograd"), _refused("sets .grad"))
    retain_grad = register_post_accumulate_grad_hook = _refused("keeps or hooks a gradient")
    numpy = __array__ = __dlpack__ = _refused("reads a tensor's values")
    data_ptr = storage_offset = untyped_storage = storage = _refused("reads a tensor's memory")
    __deepcopy__ = __reduce_ex__ = _refused("copies a tensor as an object")
    __cuda_array_interface__ = property(_refused("reads a tensor's memory"))

"""The types of an op's results, from PyTorch's fake tensors. Alike calls are asked once, so that a
model's depth costs little."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from shardplan.capture.failures import Untraceable, here
from shardplan.capture.tape import TensorType, flat_results, map_arguments
from shardplan.capture.traced import Traced
from shardplan.copying import storage_of

_FAKE_LOG = logging.getLogger(FakeTensorMode.__module__)
_SAME_ON_ALL_DEVICES = {
    getattr(torch.ops.aten, name)
    for name in ("linear", "view", "reshape", "transpose", "unsqueeze", "expand", "slice", "cat")
}
_KEYS = torch._C.DispatchKey
_AUTOGRAD = (_KEYS.AutogradFunctionality, _KEYS.AutogradOther, _KEYS.ADInplaceOrView)


class Result(NamedTuple):
    type: TensorType
    requires_grad: bool
    # The operand whose memory it shares, or -1; and whether it is that very tensor.
    base: int
    is_base: bool


class Inferred(NamedTuple):
    # As the op nests them; what is no tensor stands as it is.
    results: Any
    # New sizes that the data decides.
    unknowns: tuple[sympy.Symbol, ...]
    dtypes: tuple[torch.dtype, ...]


@contextlib.contextmanager
def autograd(*, on: bool) -> Iterator[None]:
    """With it off, a dispatch mode sees ops such as `linear` whole, as an export has them."""
    with contextlib.ExitStack() as stack:
        for key in _AUTOGRAD:
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, not on))
        yield


def _key_of(item: Any) -> Any:
    kind = type(item)
    if kind is Traced:
        return item._value.type.key, item._needs_grad
    if kind is list or kind is tuple:
        return tuple(map(_key_of, item))
    return kind, item.node._expr if kind is torch.SymInt else item


def _device_if_it_does_not_matter(op: Any, args: Any, kwargs: Any) -> torch.device | None:
    """Such an op can run on plain meta tensors, which is several times faster."""
    is_alike_everywhere = (
        torch.Tag.pointwise in op.tags or op.overloadpacket in _SAME_ON_ALL_DEVICES
    )
    devices = {item.device for item in flat_results(args) if type(item) is Traced}
    is_simple = is_alike_everywhere and len(devices) == 1 and not kwargs
    return (
        devices.pop()
        if is_simple and not torch.is_autocast_enabled(next(iter(devices)).type)
        else None
    )


class Inference:
    def __init__(self, env: ShapeEnv) -> None:
        self._env = env
        self._mode = FakeTensorMode(shape_env=env, allow_fallback_kernels=False)
        self._mode.cache_enabled = False
        self._known: dict[Any, Inferred] = {}

    def infer(self, op: Any, args: Any, kwargs: dict[str, Any], autocast: bool = False) -> Inferred:
        key = (op, _key_of(args), _key_of(tuple(kwargs.items())), torch.is_grad_enabled(), autocast)
        if (inferred := self._known.get(key)) is None:
            with _quiet(), autograd(on=True), contextlib.ExitStack() as stack:
                if self._env.var_to_range:
                    # Kernels in C++ would fix each symbolic size at its example.
                    stack.enter_context(enable_python_dispatcher())
                if not autocast:
                    stack.enter_context(torch._C._DisableAutocast())
                inferred = self._ask(op, args, kwargs)
            if not inferred.unknowns:
                self._known[key] = inferred
        return inferred

    def _ask(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Inferred:
        operands: list[torch.Tensor] = []
        device = None if self._env.var_to_range else _device_if_it_does_not_matter(op, args, kwargs)

        def fake(item: Any) -> Any:
            if not isinstance(item, Traced):
                return item
            kind = item._value.type
            blank = torch.empty_strided(kind.shape, kind.strides, dtype=kind.dtype, device="meta")
            made = blank if device else FakeTensor(self._mode, blank, kind.device)
            operands.append(made.requires_grad_(item._needs_grad and not op._schema.is_mutable))
            return made

        self._env.pending_fresh_unbacked_symbols.clear()
        args, kwargs = map_arguments(args, fake), map_arguments(kwargs, fake)
        with contextlib.nullcontext() if device else self._mode:
            given = op(*args, **kwargs)
        storages = list(map(storage_of, operands))

        def describe(result: Any) -> Any:
            if isinstance(result, list | tuple):
                return type(result)(map(describe, result))
            if not isinstance(result, torch.Tensor):
                return result
            if result.layout != torch.strided or result.is_quantized or result.is_nested:
                raise Untraceable(f"{op} gives a tensor that is not dense{here()}")
            base = storages.index(storage_of(result)) if storage_of(result) in storages else -1
            is_base = base >= 0 and result is operands[base]
            kind = TensorType(result.shape, result.stride(), result.dtype, device or result.device)
            return Result(kind, result.requires_grad, base, is_base)

        dtypes = tuple(r.dtype for r in flat_results(given) if isinstance(r, torch.Tensor))
        return Inferred(describe(given), tuple(self._env.pending_fresh_unbacked_symbols), dtypes)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Fake tensors log each error before they raise it, and an error here is no failure."""
    before, _FAKE_LOG.disabled = _FAKE_LOG.disabled, True
    try:
        yield
    finally:
        _FAKE_LOG.disabled = before

"""The types of an op's results, from PyTorch's fake tensors. Alike calls are asked once, so that a
model's depth costs little."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import sympy
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from shardplan.capture.failures import Untraceable, here
from shardplan.capture.sizes import SYMBOLIC
from shardplan.capture.tape import TensorType, map_arguments
from shardplan.capture.traced import Traced
from shardplan.copying import storage_of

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


@contextlib.contextmanager
def autograd(*, on: bool) -> Iterator[None]:
    """With it off, a dispatch mode sees ops such as `linear` whole, as torch.export records them."""
    with contextlib.ExitStack() as stack:
        for key in _AUTOGRAD:
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, not on))
        yield


def _key_of(item: Any) -> Any:
    if isinstance(item, Traced):
        return item._value.type.key, item._needs_grad
    if isinstance(item, list | tuple):
        return tuple(map(_key_of, item))
    return type(item), item.node._expr if isinstance(item, SYMBOLIC) else item


class Inference:
    def __init__(self, env: ShapeEnv) -> None:
        self._env = env
        self._mode = FakeTensorMode(shape_env=env, allow_fallback_kernels=False)
        self._known: dict[Any, Inferred] = {}

    def infer(self, op: Any, args: Any, kwargs: dict[str, Any], autocast: bool = False) -> Inferred:
        key = (op, _key_of(args), _key_of(tuple(kwargs.items())), torch.is_grad_enabled(), autocast)
        if (inferred := self._known.get(key)) is None:
            with _quiet(), autograd(on=True), self._mode, contextlib.ExitStack() as stack:
                if not autocast:
                    stack.enter_context(torch._C._DisableAutocast())
                inferred = self._ask(op, args, kwargs)
            if not inferred.unknowns:
                self._known[key] = inferred
        return inferred

    def _ask(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Inferred:
        operands: list[torch.Tensor] = []

        def fake(item: Any) -> Any:
            if not isinstance(item, Traced):
                return item
            kind = item._value.type
            made = torch.empty_strided(
                kind.shape, kind.strides, dtype=kind.dtype, device=kind.device
            )
            operands.append(made.requires_grad_(item._needs_grad and not op._schema.is_mutable))
            return made

        self._env.pending_fresh_unbacked_symbols.clear()
        given = op(*map_arguments(args, fake), **map_arguments(kwargs, fake))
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
            return Result(TensorType.of(result), result.requires_grad, base, is_base)

        return Inferred(describe(given), tuple(self._env.pending_fresh_unbacked_symbols))


def tensor_results(inferred: Inferred) -> list[Result | None]:
    return [r if isinstance(r, Result) else None for r in _flat(inferred.results)]


def _flat(results: Any) -> list[Any]:
    if isinstance(results, Result) or not isinstance(results, list | tuple):
        return [results]
    return [item for entry in results for item in _flat(entry)]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Fake tensors log each error before they raise it, and an error here is no failure."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(before)

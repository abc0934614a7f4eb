"""Why a piece of a model cannot be traced, and where."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType

import sympy
import torch
from torch import nn

# The modules that are being called, outermost first.
Scope = tuple[nn.Module, ...]

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_SYMPY = os.path.dirname(sympy.__file__) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep


class _Listening(threading.local):
    listener: Callable[[Interruption], None] | None = None


_listening = _Listening()


@contextlib.contextmanager
def listening(listener: Callable[[Interruption], None]) -> Iterator[None]:
    """Tells of each interruption that is made, since a bare `except:` may swallow it."""
    before, _listening.listener = _listening.listener, listener
    try:
        yield
    finally:
        _listening.listener = before


class Interruption(BaseException):
    """No Exception, so that it gets past the model's own `except`."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        if _listening.listener is not None:
            _listening.listener(self)


class Refusal(Interruption):
    """It becomes an InputError."""


class Untraceable(Interruption):
    def __init__(
        self,
        reason: str,
        scope: Scope | None = None,
        *,
        whole: bool = False,
        may_try: bool = True,
        error: BaseException | None = None,
    ) -> None:
        super().__init__(reason)
        self.reason, self.scope = reason, scope
        # No smaller part than the whole model will do.
        self.whole = whole or not may_try
        # A trial run could be undone.
        self.may_try = may_try
        # An exception may be the fault of symbolic sizes alone.
        self.is_error = error is not None


@functools.cache
def is_models_code(filename: str) -> bool:
    """As opposed to PyTorch's, Python's or ours."""
    is_standard = filename.startswith(_STANDARD) and "-packages" not in filename
    return not (is_standard or filename.startswith((_PACKAGE, _TORCH, _SYMPY, "<frozen")))


def here() -> str:
    """The model's line that is running, as " (model.py:12)"."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name not in ("trace", "run_trial"):
        if is_models_code(frame.f_code.co_filename):
            return f" ({os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno})"
        frame = frame.f_back
    return ""


def describe(error: BaseException) -> str:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_models_code(f.filename)]
    where = f" ({os.path.basename(frames[-1].filename)}:{frames[-1].lineno})" if frames else here()
    first_line = str(error).strip().partition("\n")[0][:200]
    return f"{type(error).__name__}: {first_line}{where}"


def from_error(error: Exception, scope: Scope | None = None) -> Untraceable:
    if "DataDependent" in type(error).__name__ or "DynamicOutputShape" in type(error).__name__:
        where = describe(error).rpartition(" (")
        place = f" ({where[2]}" if where[1] and ".py:" in where[2] else ""
        return Untraceable(f"it branches on, or counts by, a tensor's values{place}", scope)
    return Untraceable(f"tracing it raised {describe(error)}", scope, error=error)


def common_scope(first: Scope, second: Scope) -> Scope:
    if first is second:
        return first
    length = 0
    while length < min(len(first), len(second)) and first[length] is second[length]:
        length += 1
    return first[:length]

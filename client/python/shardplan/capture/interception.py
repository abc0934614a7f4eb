"""Diverts what forward calls in PyTorch, besides ops, for the time of a trace."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import nn
from torch.autograd.function import _SingleLevelFunction
from torch.utils import checkpoint as checkpointing
from torch.utils._python_dispatch import _disable_current_modes

from shardplan.capture.failures import Untraceable, here, is_models_code
from shardplan.capture.inference import autograd
from shardplan.capture.watch import Watch, patched
from shardplan.lending import lending

_LIBRARIES = ("transformers", "diffusers", "timm", "peft")


class Interceptor(Protocol):
    watch: Watch

    def on_module(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any: ...
    def on_function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any: ...
    def on_checkpoint(self, context_fn: Any) -> Iterator[None]: ...


def apply_function(function: Any, *args: Any, **kwargs: Any) -> Any:
    """`Function.apply`, past the interception."""
    return super(_SingleLevelFunction, function).apply(*args, **kwargs)


@contextlib.contextmanager
def intercepting(interceptor: Interceptor, *, as_export: bool) -> Iterator[None]:
    """Other threads, and our own code, get the originals."""

    def diverted(original: Any, handler: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            if interceptor.watch.sees_this_thread:
                return handler(args, kwargs)
            return original(*args, **kwargs)

        return call

    def refuse_backward(*_: Any) -> None:
        raise Untraceable(f"it takes a gradient{here()}")

    region = "_checkpoint_without_reentrant_generator"
    handlers = {
        (nn.Module, "__call__"): lambda a, k: interceptor.on_module(a[0], a[1:], k),
        (torch.autograd, "_engine_run_backward"): refuse_backward,
        (checkpointing, region): lambda a, _: interceptor.on_checkpoint(a[2]),
    }
    # On the base class, since models keep `MyFunction.apply` from the time of import.
    apply = diverted(apply_function, lambda a, k: interceptor.on_function(a[0], a[1:], k))
    with contextlib.ExitStack() as stack:
        for (owner, name), handler in handlers.items():
            stack.enter_context(patched(owner, name, diverted(getattr(owner, name), handler)))
        stack.enter_context(patched(_SingleLevelFunction, "apply", classmethod(apply)))
        # Autocast would take each traced tensor for a weight, and keep its cast.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        stack.callback(torch.clear_autocast_cache)
        torch.set_autocast_cache_enabled(False)
        # As in an export, whose key a capture shares. Norms only take the flag as an argument.
        stack.callback(torch._C._set_cudnn_enabled, torch._C._get_cudnn_enabled())
        torch._C._set_cudnn_enabled(False)
        with _as_export(as_export or _InLibraries(1)), autograd(on=False):
            yield


@contextlib.contextmanager
def suspended(watch: Watch) -> Iterator[None]:
    """For real runs in the midst of a trace."""
    was_watching = watch.pause()
    try:
        with _disable_current_modes(), _as_export(False), autograd(on=True), lending(None):
            yield
    finally:
        if was_watching:
            watch.resume()


class _InLibraries(int):
    """True where a library asks. Those have paths without branches on data for an export, with the
    same results. What the user's own code skips when it is compiled may change them."""

    def __bool__(self) -> bool:
        frame = sys._getframe(1)
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        return package in _LIBRARIES or not is_models_code(frame.f_code.co_filename)


@contextlib.contextmanager
def _as_export(on: object) -> Iterator[None]:
    with (
        patched(torch.compiler, "_is_compiling_flag", on),
        patched(torch.compiler, "_is_exporting_flag", on),
    ):
        yield

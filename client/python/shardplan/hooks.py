"""Carries a model's hooks over to its sharded copy."""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from shardplan.layout import Layout
from shardplan.runtime.boundary import layout_of, like_stored, take_in
from shardplan.transport import Transport

# The original's table of hooks, and the copy's, which has the same keys.
Tables = tuple[dict[int, Any], dict[int, Any]]


def carry_parameter_hooks(
    source: torch.Tensor,
    stored: torch.Tensor,
    translate: Callable[[Any], Any],
    transport: Transport,
) -> list[Tables]:
    """`translate` makes a hook lead to the copy."""
    kinds: dict[str, Callable[[Any], Any]] = {
        "_backward_hooks": lambda hook: stored.register_hook(
            functools.partial(_on_whole_gradient, hook, transport)
        ),
        "_post_accumulate_grad_hooks": stored.register_post_accumulate_grad_hook,
    }
    for name, register in kinds.items():
        for key, hook in (getattr(source, name) or {}).items():
            handle = register(translate(hook))
            getattr(stored, name)[key] = getattr(stored, name).pop(handle.id)
    return [(getattr(source, n), getattr(stored, n)) for n in kinds if getattr(source, n)]


def _on_whole_gradient(
    hook: Any, transport: Transport, grad: torch.Tensor | None
) -> torch.Tensor | None:
    """The hook was written for the unsharded parameter."""
    if grad is None:
        return None
    whole = take_in(grad, Layout.whole(grad.dim()), transport.mesh, transport).clone()
    changed = hook(whole)
    part = layout_of(grad, transport.mesh).shard(
        whole if changed is None else changed, transport.position
    )
    return like_stored(grad, part.clone(memory_format=torch.contiguous_format))


def extend_handles(tables: Iterable[Tables]) -> None:
    """Makes each hook's handle remove it from the copy too. To hold the original's tables instead
    would keep the original's weights, wherever a hook is one of its methods."""
    copies = {id(theirs): ours for theirs, ours in tables if weakref.getweakrefcount(theirs)}
    for handle in gc.get_objects() if copies else ():
        if type(handle) is RemovableHandle and id(table := handle.hooks_dict_ref()) in copies:
            handle.extra_dict_ref += (weakref.ref(copies[id(table)]),)

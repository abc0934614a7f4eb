"""Has backward make a tensor again, where autograd would save it: a mask, repeated keys."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from shardplan.runtime.saving import keep

Recipe = tuple[Callable[..., torch.Tensor], tuple[torch.Tensor, ...]]


class _Saved:
    get: Callable[[], torch.Tensor]


def _storage(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


class Remaking:
    """What has no recipe goes to the hooks that were there before, as in a recomputed block."""

    def __init__(self) -> None:
        self._outer = torch._C._autograd._top_saved_tensors_default_hooks(True)
        self._recipes: dict[StorageWeakRef, Recipe] = {}
        self._pending: list[tuple[_Saved, torch.Tensor]] = []
        self._is_on = False

    def make(self, make: Callable[..., torch.Tensor], *sources: torch.Tensor) -> torch.Tensor:
        made = make(*sources)
        self.stand_in(made, make, *sources)
        return made

    def stand_in(
        self, tensor: torch.Tensor, make: Callable[..., torch.Tensor], *sources: torch.Tensor
    ) -> None:
        """`make(*sources)` gives a new tensor with the values and the strides of `tensor`, which
        may have been saved already. It also serves for views of that one."""
        if self._is_on and all(_storage(tensor) != _storage(source) for source in sources):
            self._recipes[_storage(tensor)] = make, sources

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        self._is_on = True
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._pack, lambda saved: saved.get()):
                yield
            for saved, tensor in self._pending:
                saved.get = self._getter(tensor)
        finally:
            # Autograd keeps the hook, and so this object, for as long as any saved tensor.
            self._recipes, self._pending, self._is_on = {}, [], False

    def _pack(self, tensor: torch.Tensor) -> _Saved:
        saved = _Saved()
        if _storage(tensor) in self._recipes:
            saved.get = self._getter(tensor)
        else:
            self._pending.append((saved, tensor.detach()))
        return saved

    def _getter(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        if (recipe := self._recipes.get(_storage(tensor))) is None:
            return self._keep(tensor)
        make, sources = recipe[0], [self._keep(source) for source in recipe[1]]
        view = tensor.shape, tensor.stride(), tensor.storage_offset()
        return lambda: make(*[get() for get in sources]).as_strided(*view)

    def _keep(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        if self._outer is None:
            return keep(tensor)
        pack, unpack = self._outer
        return functools.partial(unpack, pack(tensor))

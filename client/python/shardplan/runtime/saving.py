"""What backward gets in place of saved tensors: parameters that are gathered again, and tensors of
blocks that run again. Each is freed when autograd lets go of the last reference to it."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from shardplan.runtime.parameters import Bucket, ParameterFlow
from shardplan.runtime.versions import modified_in_place
from shardplan.transport import Transfer

# A packed tensor: call it to get the tensor.
Saved = Callable[[], torch.Tensor]


def unpack(saved: Saved) -> torch.Tensor:
    return saved()


@contextlib.contextmanager
def hooks_traced() -> Iterator[None]:
    """torch.compile puts saved tensors' hooks off until run time. Ours must run while it traces."""
    before = torch._C._autograd._saved_tensors_hooks_set_tracing(False)
    try:
        yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(before)


def keep(tensor: torch.Tensor) -> Saved:
    return functools.partial(_unchanged, tensor.detach(), tensor._version)


def _unchanged(kept: torch.Tensor, version: int) -> torch.Tensor:
    """Autograd makes this check itself only where no hook packs the tensor."""
    if kept._version != version:
        raise modified_in_place(f"a {kept.dtype} tensor of shape {list(kept.shape)}")
    return kept


def before_backward_of(tensors: Iterable[torch.Tensor], action: Callable[[], Any]) -> None:
    """Which tensors an op saves can depend on the shard's sizes, so traffic that waited for them to
    be unpacked could start at different points on different ranks. This point is the same."""

    def hook_for(actions: list[Callable[[], Any]]) -> Callable[[Any], None]:
        def hook(_: Any) -> None:
            while actions:
                actions.pop()()

        return hook

    for tensor in tensors:
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(hook_for([action]))


def on_gradient_of(tensors: Iterable[torch.Tensor], action: Callable[[], None]) -> None:
    """Likewise, but ahead of those actions. It may be called several times."""
    for tensor in tensors:
        if tensor.grad_fn is not None:
            tensor.register_hook(lambda _: action())


class _SecondGather:
    """One edge's copy. It lives as long as the saved tensors that view it."""

    tensor: torch.Tensor

    def __init__(self, bucket: _SecondBucket) -> None:
        self._bucket = bucket

    def get(self) -> torch.Tensor:
        self._bucket.finish()
        return self.tensor


class _SecondBucket:
    def __init__(self, flow: ParameterFlow, edges: Bucket) -> None:
        self._flow, self.edges = flow, edges
        self._transfer: Transfer | None = None
        self.members: list[weakref.ref[_SecondGather]] = []
        self.upcoming: _SecondBucket | None = None

    def start(self) -> None:
        if self._transfer is None and self.members:
            self._transfer = self._flow.start_gather(self.edges)

    def finish(self) -> None:
        self.start()
        if self._transfer is None:
            return
        for member, tensor in zip(self.members, self._transfer.finish(), strict=True):
            if (gather := member()) is not None:
                gather.tensor = tensor
        self._transfer, self.members = None, []
        if self.upcoming is not None:
            self.upcoming.start()


class GatheredCopies:
    """Packs any view of a gathered parameter as a way to gather it again."""

    def __init__(self, flow: ParameterFlow, backward_order: Sequence[Bucket]) -> None:
        self._by_slot: dict[int, _SecondGather] = {}
        self._by_storage: dict[StorageWeakRef, tuple[_SecondGather, int]] = {}
        buckets = [_SecondBucket(flow, edges) for edges in backward_order]
        for bucket, upcoming in itertools.pairwise(buckets):
            bucket.upcoming = upcoming
        for bucket in buckets:
            for edge in bucket.edges:
                gather = self._by_slot[edge.slot] = _SecondGather(bucket)
                bucket.members.append(weakref.ref(gather))

    def track(self, slot: int, gathered: torch.Tensor) -> None:
        if slot in self._by_slot:
            storage = StorageWeakRef(gathered.untyped_storage())
            self._by_storage[storage] = self._by_slot[slot], int(gathered.storage_offset())

    def note_use(self, slot: int, outputs: Iterable[torch.Tensor]) -> None:
        before_backward_of(outputs, self._by_slot[slot].get)

    def pack(self, tensor: torch.Tensor, keep: Callable[[torch.Tensor], Saved] = keep) -> Saved:
        tracked = self._by_storage and tensor.layout == torch.strided
        found = self._by_storage.get(StorageWeakRef(tensor.untyped_storage())) if tracked else None
        if found is None:
            return keep(tensor)
        gather, base = found
        shape, strides, offset = tensor.shape, tensor.stride(), tensor.storage_offset() - base

        def view() -> torch.Tensor:
            gathered = gather.get()
            return gathered.as_strided(shape, strides, gathered.storage_offset() + offset)

        return view

    def end_forward(self) -> None:
        """Autograd keeps the pack hook, and so this object, for as long as any saved tensor."""
        self._by_slot.clear()
        self._by_storage.clear()


class _View(NamedTuple):
    """How a saved tensor lies in an operand that is made again."""

    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    operand_strides: tuple[int, ...]

    def of(self, operand: torch.Tensor) -> torch.Tensor:
        if operand.stride() != self.operand_strides:
            operand = operand.new_empty_strided(operand.shape, self.operand_strides).copy_(operand)
        return operand.as_strided(self.shape, self.strides, operand.storage_offset() + self.offset)


def _is_view(tensor: torch.Tensor, of: torch.Tensor) -> bool:
    return (
        tensor.layout == of.layout == torch.strided
        and (tensor.dtype, tensor.is_conj(), tensor.is_neg())
        == (of.dtype, of.is_conj(), of.is_neg())
        and StorageWeakRef(tensor.untyped_storage()) == StorageWeakRef(of.untyped_storage())
    )


class Recomputation:
    """Drops what a block saves, and fills it in by running the block, or a part, once more."""

    def __init__(
        self, run_again: Callable[[Recomputation], None], keep: Callable[[torch.Tensor], Saved]
    ) -> None:
        self._run_again: Callable[[Recomputation], None] | None = run_again
        self._keep = keep
        # What the repeating ops save, in order.
        self._dropped: list[weakref.ref[_Dropped]] = []
        # What the others save of their results, by slot.
        self._views: dict[int, list[tuple[weakref.ref[_Dropped], _View]]]
        self._views = collections.defaultdict(list)
        self._remade_operands: Mapping[int, torch.Tensor] | None = None

    def drop_all(self) -> None:
        self._remade_operands = None

    def keep_all_but(self, remade_operands: Mapping[int, torch.Tensor]) -> None:
        """While an op runs that does not repeat. Those are by slot."""
        self._remade_operands = remade_operands

    def pack(self, tensor: torch.Tensor) -> Saved:
        dropped = _Dropped(self)
        if self._remade_operands is None:
            self._dropped.append(weakref.ref(dropped))
            return dropped
        for slot, operand in self._remade_operands.items():
            if _is_view(tensor, operand):
                offset = int(tensor.storage_offset() - operand.storage_offset())
                view = _View(tensor.shape, tensor.stride(), offset, operand.stride())
                self._views[slot].append((weakref.ref(dropped), view))
                return dropped
        return self._keep(tensor)

    def fill_views(self, slot: int, remade: torch.Tensor) -> None:
        for reference, view in self._views.pop(slot, ()):
            if (dropped := reference()) is not None:
                dropped.tensor = view.of(remade.detach())

    def recompute(self) -> None:
        run_again, self._run_again = self._run_again, None
        if run_again is None:
            return
        remaining = iter(self._dropped)

        def fill(tensor: torch.Tensor) -> None:
            if (dropped := next(remaining)()) is not None:
                dropped.tensor = tensor.detach()

        with (
            torch.enable_grad(),
            hooks_traced(),
            torch.autograd.graph.saved_tensors_hooks(fill, unpack),
        ):
            run_again(self)


class _Dropped:
    tensor: torch.Tensor

    def __init__(self, recomputation: Recomputation) -> None:
        self._recomputation = recomputation

    def __call__(self) -> torch.Tensor:
        self._recomputation.recompute()
        return self.tensor

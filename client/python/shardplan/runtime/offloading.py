"""A block's saved tensors wait in the host's memory. They travel on a stream of their own."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from shardplan.runtime.saving import Saved, keep

# PyTorch rounds pinned memory up to a power of two. In this many pieces, under a sixteenth is lost.
_PINNED_PIECES = 4


@functools.cache
def _copy_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


def _piece_sizes(total: int) -> list[int]:
    sizes: list[int] = []
    while total.bit_count() > 1 and len(sizes) < _PINNED_PIECES - 1:
        sizes.append(1 << (total.bit_length() - 1))
        total -= sizes[-1]
    return [*sizes, total]


def _storage(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


class _Storage:
    """The bytes behind some saved tensors. It lives as long as they do."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.device = tensor.device
        self.on_device: torch.Tensor | None = tensor.new_empty(0, dtype=torch.uint8)
        self.on_device.set_(tensor.untyped_storage())
        self.on_host: list[torch.Tensor] = []
        # Of a copy in flight.
        self.arrival: Any = None

    def wait(self) -> None:
        if self.arrival is not None:
            self.arrival.wait(torch.accelerator.current_stream(self.device))
            self.arrival = None

    def __del__(self) -> None:
        """The allocator may hand its memory to compute at once."""
        self.wait()


class _SavedView:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.version = tensor.detach(), tensor._version
        self.get: Saved = keep(tensor)

    def __call__(self) -> torch.Tensor:
        return self.get()


class Offload:
    """Of one block, in one forward pass and its backward."""

    def __init__(self) -> None:
        self._saved: list[weakref.ref[_SavedView]] = []
        self._staying: set[StorageWeakRef] = set()
        self._storages: list[weakref.ref[_Storage]] = []
        self._is_away = False

    def pack(self, tensor: torch.Tensor) -> Saved:
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        is_lazy = tensor.is_conj() or tensor.is_neg()
        if not is_plain or is_lazy or not tensor.numel():
            return keep(tensor)
        view = _SavedView(tensor)
        self._saved.append(weakref.ref(view))
        return view

    def exempt(self, tensors: Iterable[torch.Tensor]) -> None:
        """Others hold these, so a copy would free nothing."""
        self._staying.update(_storage(t) for t in tensors if t.layout == torch.strided)

    def start_leaving(self) -> None:
        views = [view for reference in self._saved if (view := reference()) is not None]
        # A GPU's kernels also save a few numbers on the CPU, such as a seed.
        views = [view for view in views if not view.tensor.is_cpu] or views
        storages: dict[StorageWeakRef, _Storage] = {}
        for view in views:
            tensor, key = view.tensor, _storage(view.tensor)
            # One that has been written to is left for backward to refuse.
            if key in self._staying or tensor._version != view.version:
                continue
            if key not in storages:
                storages[key] = _Storage(tensor)
            place = tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
            view.get = functools.partial(self._view, storages[key], *place)
            del view.tensor
        self._saved, self._staying = [], set()
        self._storages = [weakref.ref(storage) for storage in storages.values()]
        with self._beside_compute():
            for storage in storages.values():
                assert storage.on_device is not None
                pinned = storage.device.type != "cpu"
                for piece in storage.on_device.split(_piece_sizes(len(storage.on_device))):
                    on_host = torch.empty(
                        len(piece), dtype=torch.uint8, device="cpu", pin_memory=pinned
                    )
                    storage.on_host.append(on_host.copy_(piece, non_blocking=True))

    def finish_leaving(self) -> None:
        for storage in self._alive():
            storage.wait()
            storage.on_device = None
        self._is_away = True

    def start_return(self) -> None:
        if not self._is_away:
            return
        self._is_away = False
        copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        # On compute's stream, which will free them.
        for storage in self._alive():
            pieces, storage.on_host = storage.on_host, []
            sizes = list(map(len, pieces))
            storage.on_device = torch.empty(sum(sizes), dtype=torch.uint8, device=storage.device)
            copies += zip(storage.on_device.split(sizes), pieces, strict=True)
        with self._beside_compute():
            for target, piece in copies:
                target.copy_(piece, non_blocking=True)

    def _alive(self) -> list[_Storage]:
        return [storage for reference in self._storages if (storage := reference()) is not None]

    def _view(self, storage: _Storage, dtype: torch.dtype, *place: Any) -> torch.Tensor:
        self.start_return()
        storage.wait()
        assert storage.on_device is not None
        view = storage.on_device.new_empty(0, dtype=dtype)
        return view.set_(storage.on_device.untyped_storage(), *place)

    @contextlib.contextmanager
    def _beside_compute(self) -> Iterator[None]:
        """The copies made inside follow what compute has been given so far."""
        storages = self._alive()
        if not storages or storages[0].device.type == "cpu":
            yield
            return
        stream = _copy_stream(storages[0].device)
        stream.wait_stream(torch.accelerator.current_stream(storages[0].device))
        with stream:
            yield
        arrival = stream.record_event()
        for storage in storages:
            storage.arrival = arrival

"""Memory for large results and for snapshots, on the CPU.

malloc gives each large tensor fresh pages, and faulting them in costs more than the transfer that
fills them. So a few blocks are kept for reuse once their tensors are gone.
"""

import collections
import contextlib
import mmap
import weakref

import torch

_SMALLEST_BYTES = 1 << 20
_LARGEST_KEPT_BYTES = 128 << 20
_MADV_WIPEONFORK = 18
_spare: collections.deque[mmap.mmap] = collections.deque(maxlen=2)
_spare_snapshots: collections.deque[mmap.mmap] = collections.deque(maxlen=2)


def _take_spare(spare: collections.deque[mmap.mmap], size: int) -> mmap.mmap | None:
    # Popping and appending are atomic, and a tensor may die on any thread.
    with contextlib.suppress(IndexError):
        for _ in range(len(spare)):
            block = spare.popleft()
            if len(block) == size:
                return block
            spare.append(block)
    return None


def _take_block(size: int) -> mmap.mmap:
    if block := _take_spare(_spare, size):
        return block
    block = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # the kernel may have no huge pages
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def new_like(like: torch.Tensor, shape: torch.Size, size: int) -> torch.Tensor:
    """As `like.new_empty(shape)`, which has `size` bytes."""
    if size < _SMALLEST_BYTES or not like.is_cpu:
        return like.new_empty(shape)
    block = _take_block(size)
    lease = memoryview(block)
    if size <= _LARGEST_KEPT_BYTES:
        weakref.finalize(lease, _spare.append, block).atexit = False
    storage = torch.frombuffer(lease, dtype=torch.uint8).untyped_storage()
    return like.new_empty(0).set_(storage).resize_(shape)


def snapshot_bytes(size: int) -> torch.Tensor:
    """A uint8 tensor, whose memory is kept for the next one however large it is."""
    if size < _SMALLEST_BYTES:
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    if not (block := _take_spare(_spare_snapshots, size)):
        block = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
        # After a data loader's fork, every page would be copied again at its next write.
        with contextlib.suppress(OSError):
            block.madvise(_MADV_WIPEONFORK)
    lease = memoryview(block)
    weakref.finalize(lease, _spare_snapshots.append, block).atexit = False
    return torch.frombuffer(lease, dtype=torch.uint8)

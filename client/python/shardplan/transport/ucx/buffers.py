"""Memory for large results on the CPU.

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
_spare: collections.deque[mmap.mmap] = collections.deque(maxlen=2)


def _take_block(size: int) -> mmap.mmap:
    # Popping and appending are atomic, and a tensor may die on any thread.
    with contextlib.suppress(IndexError):
        for _ in range(len(_spare)):
            block = _spare.popleft()
            if len(block) == size:
                return block
            _spare.append(block)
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

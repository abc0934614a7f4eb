"""A GPU that computes nothing, on which torch's CUDA and NCCL code runs. See docs/developing.md."""

from null_gpu.card import MIB, Card, counting, counts, join
from null_gpu.library import why_unavailable
from null_gpu.processes import NullGpu, NullGpuError

__all__ = [
    "MIB",
    "Card",
    "NullGpu",
    "NullGpuError",
    "counting",
    "counts",
    "join",
    "why_unavailable",
]

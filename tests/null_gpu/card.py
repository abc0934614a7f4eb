"""Inside a process on the null GPU: the card, the job, and what has been asked of them."""

import collections
import contextlib
import ctypes
import dataclasses
import functools
import math
import os
import types

MIB = 1 << 20
COUNTS = ("launches", "nccl_calls", "nccl_launches", "syncs", "uploads")
LISTED_CALLS = 1 << 16

NcclCall = collections.namedtuple("NcclCall", "name bytes ranks")


@dataclasses.dataclass(frozen=True)
class Card:
    name: str = "NVIDIA H100 80GB HBM3"
    memory_bytes: int = 81079 * MIB
    capability: tuple = (9, 0)
    device_count: int = 8
    context_bytes: int = 0  # taken from the start
    communicator_bytes: int = 0  # taken by each NCCL communicator


class _CardInC(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 256),
        *((name, ctypes.c_int64) for name in ("memory", "context", "communicator")),
        *((name, ctypes.c_int) for name in ("major", "minor", "device_count")),
    )


class _CallInC(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("bytes", ctypes.c_int64), ("ranks", ctypes.c_int))


@functools.cache
def _variable(kind, name):
    return kind.in_dll(ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD), f"null_gpu_{name}")


def insert(card):
    """Before CUDA starts."""
    sizes = card.memory_bytes, card.context_bytes, card.communicator_bytes
    described = _CardInC(card.name.encode(), *sizes, *card.capability, card.device_count)
    ctypes.pointer(_variable(_CardInC, "card"))[0] = described


def join(*shape, device=0, **group_options):
    """Makes this process rank 0 of an NCCL job, and returns its mesh. The other ranks do not
    exist, so `all_gather_object` answers that they all say what this one says."""
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh

    def all_agree(gathered, value, group=None):
        gathered[:] = [value] * len(gathered)

    torch.cuda.set_device(device)
    ranks = math.prod(shape)
    dist.init_process_group("nccl", None, None, ranks, 0, dist.HashStore(), **group_options)
    dist.all_gather_object = all_agree
    return init_device_mesh("cuda", shape)


def counts():
    """Since the process began, by the names in COUNTS. null_gpu.h says what they count."""
    return dict(zip(COUNTS, _variable(ctypes.c_long * len(COUNTS), "counts"), strict=True))


@contextlib.contextmanager
def counting():
    """Gives an object that afterwards has the block's COUNTS, and its NcclCalls as `nccl`."""
    listed = _variable(ctypes.c_long, "nccl_listed")
    ring = _variable(_CallInC * LISTED_CALLS, "nccl_list")
    work, before, first = types.SimpleNamespace(), counts(), listed.value
    yield work
    vars(work).update({name: count - before[name] for name, count in counts().items()})
    assert listed.value - first <= LISTED_CALLS, "too many NCCL calls to list"
    calls = (ring[at % LISTED_CALLS] for at in range(first, listed.value))
    work.nccl = [NcclCall(call.name.decode(), call.bytes, call.ranks) for call in calls]

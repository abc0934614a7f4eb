"""libshardplan-engine (gpu/shardplan-engine.h), on the memory of torch tensors."""

from __future__ import annotations

import atexit
import collections
import contextlib
import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from shardplan.errors import InputError, ShardplanError
from shardplan.installation import ucx_setting
from shardplan.transport.ucx.libraries import load_library
from shardplan.v1 import transfer_pb2

_CPU = -1


class _RunOptions(ctypes.Structure):
    _fields_ = (
        ("timeout_seconds", ctypes.c_double),
        ("stream", ctypes.c_void_p),
        ("event", ctypes.c_void_p),
    )


_INT, _SIZE, _POINTER = ctypes.c_int, ctypes.c_size_t, ctypes.c_void_p
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "sp_engine_error": (ctypes.c_char_p,),
    "sp_engine_create": (_INT, _INT, _SIZE, _POINTER),
    "sp_engine_destroy": (None, _POINTER),
    "sp_engine_address": (_POINTER, _POINTER, _POINTER),
    "sp_engine_connect": (_INT, _POINTER, _INT, _INT, _POINTER, _POINTER),
    "sp_engine_cancel": (None, _POINTER),
    "sp_engine_sent_bytes": (ctypes.c_int64, _POINTER),
    "sp_engine_written_bytes": (ctypes.c_int64, _POINTER),
    "sp_batch_prepare": (_INT, _POINTER, ctypes.c_char_p, _SIZE, _POINTER),
    "sp_batch_prepare_assignment": (
        _INT,
        _POINTER,
        ctypes.c_char_p,
        _SIZE,
        _POINTER,
        _SIZE,
        _POINTER,
    ),
    "sp_batch_publish": (_INT, _POINTER),
    "sp_batch_free": (None, _POINTER),
    "sp_batch_run": (_INT, _POINTER, _POINTER, _POINTER),
    "sp_batch_start": (_INT, _POINTER, _POINTER, _POINTER, _POINTER),
    "sp_run_wait": (_INT, _POINTER),
}


@functools.cache
def _library() -> ctypes.CDLL:
    os.environ.update(ucx_setting())
    return load_library("gpu/libshardplan-engine.so.0", _PROTOTYPES)


class EngineError(ShardplanError):
    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code  # gRPC's


def _check(status: int) -> None:
    if status:
        raise EngineError(_library().sp_engine_error().decode(errors="replace"), status)


def plain_memory(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy if its values do not lie row-major at its data pointer."""
    if type(tensor) is not torch.Tensor and hasattr(tensor, "trigger_wait"):
        tensor = tensor.trigger_wait()  # the result of one of PyTorch's own collectives
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    return tensor.contiguous()


class Engine:
    """One rank's end. A run that takes longer than `timeout` seconds fails."""

    def __init__(self, device: torch.device, timeout: float) -> None:
        if device.type not in ("cpu", "cuda"):
            raise InputError(f"UCX transfers need tensors on the CPU or on CUDA, not on {device}")
        self.device = device
        self.rank = 0
        self._library = _library()
        self._options = _RunOptions(timeout)
        self._on_cpu = device.type == "cpu"
        self._handle = _POINTER()
        self._pid = os.getpid()
        # Started and not yet seen to end. They keep their tensors alive, even if nobody waits.
        self._runs: collections.deque[Run] = collections.deque()
        self._lock = threading.Lock()
        # Keeps the handle from being closed while another thread uses it.
        self._life_lock = threading.Lock()
        number = _CPU if self._on_cpu else device.index
        _check(self._library.sp_engine_create(number, 0, ctypes.byref(self._handle)))
        atexit.register(self.close)

    @property
    def address(self) -> bytes:
        length = _SIZE()
        start = self._library.sp_engine_address(self._handle, ctypes.byref(length))
        return ctypes.string_at(start, length.value)

    @property
    def sent_bytes(self) -> int:
        return int(self._library.sp_engine_sent_bytes(self._handle))

    @property
    def written_bytes(self) -> int:
        with self._life_lock:
            return int(self._library.sp_engine_written_bytes(self._handle)) if self._handle else 0

    def set_timeout(self, timeout: float) -> None:
        self._options = _RunOptions(timeout)

    def cancel(self) -> None:
        """Breaks the engine, from any thread."""
        with self._life_lock:
            if self._handle:
                self._library.sp_engine_cancel(self._handle)

    def connect(self, rank: int, addresses: Sequence[bytes]) -> None:
        count = len(addresses)
        starts = (ctypes.c_char_p * count)(*addresses)
        lengths = (_SIZE * count)(*map(len, addresses))
        _check(self._library.sp_engine_connect(self._handle, rank, count, starts, lengths))
        self.rank = rank

    def prepare(self, message: transfer_pb2.TransferBatch) -> Batch:
        packed, handle = message.SerializeToString(), _POINTER()
        _check(
            self._library.sp_batch_prepare(self._handle, packed, len(packed), ctypes.byref(handle))
        )
        batch = Batch(message, self.rank, handle)
        weakref.finalize(batch, self._library.sp_batch_free, handle).atexit = False
        return batch

    @contextlib.contextmanager
    def assigned(
        self, assignment: transfer_pb2.Assignment, folders: Sequence[str]
    ) -> Iterator[Batch]:
        """A job's list, with its files open. Those must lie under the folders."""
        packed, handle = assignment.SerializeToString(), _POINTER()
        paths = (ctypes.c_char_p * len(folders))(*map(os.fsencode, folders))
        arguments = packed, len(packed), paths, len(paths), ctypes.byref(handle)
        _check(self._library.sp_batch_prepare_assignment(self._handle, *arguments))
        try:
            yield Batch(assignment.batch, self.rank, handle)
        finally:
            self._library.sp_batch_free(handle)

    def publish(self, batch: Batch) -> None:
        _check(self._library.sp_batch_publish(batch.handle))

    def run(self, batch: Batch, shards: Sequence[torch.Tensor]) -> None:
        """`shards` are this rank's, in the batch's order, and in plain memory."""
        _check(self._library.sp_batch_run(batch.handle, *self._arguments(batch, shards)))

    def start(self, batch: Batch, shards: Sequence[torch.Tensor]) -> Run:
        run = Run(batch, shards)
        arguments = self._arguments(batch, shards)
        _check(self._library.sp_batch_start(batch.handle, *arguments, ctypes.byref(run.handle)))
        self._runs.append(run)
        return run

    def wait(self, run: Run) -> None:
        with self._lock:
            while run.handle:
                self._end_oldest_run()
        if run.error:
            raise run.error

    def close(self, *, give_up: bool = False) -> None:
        """With `give_up`, peers that wait for this rank get an error."""
        if not self._handle or os.getpid() != self._pid:
            return
        if give_up or self._runs:
            self.cancel()
        with self._lock:
            while self._runs:
                self._end_oldest_run()
        with self._life_lock:
            handle, self._handle = self._handle, _POINTER()
        self._library.sp_engine_destroy(handle)
        atexit.unregister(self.close)

    def _end_oldest_run(self) -> None:
        run = self._runs.popleft()
        handle, run.handle = run.handle, _POINTER()
        try:
            _check(self._library.sp_run_wait(handle))
        except EngineError as error:
            run.error = error
        run.shards = ()

    def _arguments(self, batch: Batch, shards: Sequence[torch.Tensor]) -> tuple[Any, Any]:
        """The engine takes the pointers on trust, so what they point to is checked here."""
        if not self._handle:
            raise ShardplanError("the transfer engine is closed")
        for shard, (name, shape, size) in zip(shards, batch.shards, strict=True):
            if shard.nbytes != size or not (
                shard.is_cpu if self._on_cpu else shard.device == self.device
            ):
                raise InputError(
                    f"{name}: this rank's shard is {list(shard.shape)} on {shard.device}, but its "
                    f"layout says {shape} on {self.device}"
                )
        options = self._options
        if not self._on_cpu:
            stream = torch.cuda.current_stream(self.device).cuda_stream
            options = _RunOptions(options.timeout_seconds, stream)
        return batch.pointers(*[shard.data_ptr() for shard in shards]), ctypes.byref(options)


class Batch:
    """A prepared list."""

    def __init__(
        self, message: transfer_pb2.TransferBatch, rank: int, handle: ctypes.c_void_p
    ) -> None:
        self.handle = handle
        own = [
            (tensor, shard)
            for tensor in message.tensors
            for shard in tensor.shards
            if shard.rank == rank and not shard.HasField("span")
        ]
        # The name, shape and bytes of each of this rank's shards in memory.
        self.shards = [(t.name, list(shard.shape), _bytes(t, shard.shape)) for t, shard in own]
        self.dtypes = [tensor.dtype for tensor, _ in own]
        self.pointers = _POINTER * len(self.shards)
        self._message, self._rank = message, rank

    @functools.cached_property
    def sent_bytes(self) -> int:
        return sum(
            _bytes(tensor, box.size)
            for tensor in self._message.tensors
            for box in tensor.transfers
            if tensor.shards[box.source].rank == self._rank != tensor.shards[box.target].rank
        )


class Run:
    def __init__(self, batch: Batch, shards: Sequence[torch.Tensor]) -> None:
        self.batch, self.shards = batch, shards
        self.handle = _POINTER()
        self.error: ShardplanError | None = None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _bytes(tensor: transfer_pb2.TensorTransfers, shape: Sequence[int]) -> int:
    dtype: torch.dtype = getattr(torch, tensor.dtype)
    return torch.Size(shape).numel() * dtype.itemsize

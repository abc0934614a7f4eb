"""libshardplan-checkpoint (client/lib/checkpoint/live.h)."""

import ctypes
import functools
from typing import Any

from shardplan.errors import InputError, ShardplanError
from shardplan.transport.ucx.libraries import load_library
from shardplan.v1 import route_pb2, transfer_pb2


class _Bytes(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("length", ctypes.c_size_t))

    def copy(self) -> bytes:
        return ctypes.string_at(self.data, self.length)


_BOOL, _TEXT, _POINTER = ctypes.c_bool, ctypes.c_char_p, ctypes.c_void_p
_BYTES = ctypes.POINTER(_Bytes)
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "sp_live_begin": (_POINTER,),
    "sp_live_error": (_TEXT, _POINTER),
    "sp_live_end": (None, _POINTER),
    "sp_live_read": (_BOOL, _POINTER, _TEXT, _BYTES, _BYTES, _BYTES),
    "sp_live_stage": (_BOOL, _POINTER, _TEXT, _BYTES, _BYTES, _TEXT, _BYTES),
    "sp_live_commit": (_BOOL, _POINTER),
    "sp_live_discard": (None, _TEXT),
}


@functools.cache
def _library() -> ctypes.CDLL:
    return load_library("client/lib/checkpoint/libshardplan-checkpoint.so.0", _PROTOTYPES)


def _lent(data: bytes) -> _Bytes:
    return _Bytes(ctypes.cast(_TEXT(data), _POINTER).value, len(data))


class Headers:
    """Those of one checkpoint, to be read or written."""

    def __init__(self) -> None:
        self._handle = _library().sp_live_begin()
        if not self._handle:
            raise MemoryError

    def read(self, path: str) -> tuple[transfer_pb2.Job, route_pb2.ReshardRequest, bytes]:
        """The files, the tensors, and the packed values."""
        job, request, values = _Bytes(), _Bytes(), _Bytes()
        if not _library().sp_live_read(self._handle, path.encode(), job, request, values):
            raise InputError(self._error())
        return (
            transfer_pb2.Job.FromString(job.copy()),
            route_pb2.ReshardRequest.FromString(request.copy()),
            values.copy(),
        )

    def stage(self, path: str, request: bytes, response: bytes, values: str) -> bytes:
        """The packed job that writes the files into a hidden folder."""
        job, arguments = _Bytes(), (path.encode(), _lent(request), _lent(response), values.encode())
        if not _library().sp_live_stage(self._handle, *arguments, job):
            raise ShardplanError(self._error())
        return job.copy()

    def commit(self) -> None:
        if not _library().sp_live_commit(self._handle):
            raise ShardplanError(self._error())

    def close(self) -> None:
        _library().sp_live_end(self._handle)

    def _error(self) -> str:
        return str(_library().sp_live_error(self._handle).decode(errors="replace"))


def discard_folder(folder: str) -> None:
    _library().sp_live_discard(folder.encode())

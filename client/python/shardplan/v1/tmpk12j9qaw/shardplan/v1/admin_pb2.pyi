from shardplan.v1 import transfer_pb2 as _transfer_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CacheStatus(_message.Message):
    __slots__ = ("entries", "bytes", "hits", "misses", "solves", "seconds_saved")
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    HITS_FIELD_NUMBER: _ClassVar[int]
    MISSES_FIELD_NUMBER: _ClassVar[int]
    SOLVES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_SAVED_FIELD_NUMBER: _ClassVar[int]
    entries: int
    bytes: int
    hits: int
    misses: int
    solves: int
    seconds_saved: float
    def __init__(self, entries: _Optional[int] = ..., bytes: _Optional[int] = ..., hits: _Optional[int] = ..., misses: _Optional[int] = ..., solves: _Optional[int] = ..., seconds_saved: _Optional[float] = ...) -> None: ...

class StoreStatus(_message.Message):
    __slots__ = ("path", "bytes", "limit_bytes", "evictions", "failed_writes", "damaged_entries", "problem")
    PATH_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    EVICTIONS_FIELD_NUMBER: _ClassVar[int]
    FAILED_WRITES_FIELD_NUMBER: _ClassVar[int]
    DAMAGED_ENTRIES_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    path: str
    bytes: int
    limit_bytes: int
    evictions: int
    failed_writes: int
    damaged_entries: int
    problem: str
    def __init__(self, path: _Optional[str] = ..., bytes: _Optional[int] = ..., limit_bytes: _Optional[int] = ..., evictions: _Optional[int] = ..., failed_writes: _Optional[int] = ..., damaged_entries: _Optional[int] = ..., problem: _Optional[str] = ...) -> None: ...

class LoadStatus(_message.Message):
    __slots__ = ("solve_threads", "solves_running", "solves_queued", "solves_cancelled", "open_calls", "refused_calls", "resident_bytes")
    SOLVE_THREADS_FIELD_NUMBER: _ClassVar[int]
    SOLVES_RUNNING_FIELD_NUMBER: _ClassVar[int]
    SOLVES_QUEUED_FIELD_NUMBER: _ClassVar[int]
    SOLVES_CANCELLED_FIELD_NUMBER: _ClassVar[int]
    OPEN_CALLS_FIELD_NUMBER: _ClassVar[int]
    REFUSED_CALLS_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    solve_threads: int
    solves_running: int
    solves_queued: int
    solves_cancelled: int
    open_calls: int
    refused_calls: int
    resident_bytes: int
    def __init__(self, solve_threads: _Optional[int] = ..., solves_running: _Optional[int] = ..., solves_queued: _Optional[int] = ..., solves_cancelled: _Optional[int] = ..., open_calls: _Optional[int] = ..., refused_calls: _Optional[int] = ..., resident_bytes: _Optional[int] = ...) -> None: ...

class StatusResponse(_message.Message):
    __slots__ = ("version", "pid", "uptime_seconds", "plans", "meta", "analyses", "store", "load", "workers", "jobs", "jobs_done", "jobs_failed")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    UPTIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PLANS_FIELD_NUMBER: _ClassVar[int]
    META_FIELD_NUMBER: _ClassVar[int]
    ANALYSES_FIELD_NUMBER: _ClassVar[int]
    STORE_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    JOBS_DONE_FIELD_NUMBER: _ClassVar[int]
    JOBS_FAILED_FIELD_NUMBER: _ClassVar[int]
    version: str
    pid: int
    uptime_seconds: float
    plans: CacheStatus
    meta: CacheStatus
    analyses: CacheStatus
    store: StoreStatus
    load: LoadStatus
    workers: _containers.RepeatedCompositeFieldContainer[_transfer_pb2.WorkerStatus]
    jobs: _containers.RepeatedCompositeFieldContainer[_transfer_pb2.JobStatus]
    jobs_done: int
    jobs_failed: int
    def __init__(self, version: _Optional[str] = ..., pid: _Optional[int] = ..., uptime_seconds: _Optional[float] = ..., plans: _Optional[_Union[CacheStatus, _Mapping]] = ..., meta: _Optional[_Union[CacheStatus, _Mapping]] = ..., analyses: _Optional[_Union[CacheStatus, _Mapping]] = ..., store: _Optional[_Union[StoreStatus, _Mapping]] = ..., load: _Optional[_Union[LoadStatus, _Mapping]] = ..., workers: _Optional[_Iterable[_Union[_transfer_pb2.WorkerStatus, _Mapping]]] = ..., jobs: _Optional[_Iterable[_Union[_transfer_pb2.JobStatus, _Mapping]]] = ..., jobs_done: _Optional[int] = ..., jobs_failed: _Optional[int] = ...) -> None: ...

class CacheEntry(_message.Message):
    __slots__ = ("key", "kind", "summary", "bytes", "solve_seconds", "age_seconds", "idle_seconds", "hits", "keep", "contents", "checksum")
    KEY_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    SOLVE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    HITS_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    CONTENTS_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    key: str
    kind: str
    summary: str
    bytes: int
    solve_seconds: float
    age_seconds: float
    idle_seconds: float
    hits: int
    keep: bool
    contents: bytes
    checksum: int
    def __init__(self, key: _Optional[str] = ..., kind: _Optional[str] = ..., summary: _Optional[str] = ..., bytes: _Optional[int] = ..., solve_seconds: _Optional[float] = ..., age_seconds: _Optional[float] = ..., idle_seconds: _Optional[float] = ..., hits: _Optional[int] = ..., keep: _Optional[bool] = ..., contents: _Optional[bytes] = ..., checksum: _Optional[int] = ...) -> None: ...

class ListCacheRequest(_message.Message):
    __slots__ = ("kind", "limit")
    KIND_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    kind: str
    limit: int
    def __init__(self, kind: _Optional[str] = ..., limit: _Optional[int] = ...) -> None: ...

class ListCacheResponse(_message.Message):
    __slots__ = ("entries",)
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[CacheEntry]
    def __init__(self, entries: _Optional[_Iterable[_Union[CacheEntry, _Mapping]]] = ...) -> None: ...

class CacheKey(_message.Message):
    __slots__ = ("key",)
    KEY_FIELD_NUMBER: _ClassVar[int]
    key: str
    def __init__(self, key: _Optional[str] = ...) -> None: ...

class KeepRequest(_message.Message):
    __slots__ = ("key", "keep")
    KEY_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    key: str
    keep: bool
    def __init__(self, key: _Optional[str] = ..., keep: _Optional[bool] = ...) -> None: ...

class ClearCacheRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CacheChange(_message.Message):
    __slots__ = ("entries",)
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    entries: int
    def __init__(self, entries: _Optional[int] = ...) -> None: ...

class VerifyCacheRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class VerifyCacheResponse(_message.Message):
    __slots__ = ("entries", "damaged")
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    DAMAGED_FIELD_NUMBER: _ClassVar[int]
    entries: int
    damaged: int
    def __init__(self, entries: _Optional[int] = ..., damaged: _Optional[int] = ...) -> None: ...

class ExportCacheRequest(_message.Message):
    __slots__ = ("page",)
    PAGE_FIELD_NUMBER: _ClassVar[int]
    page: int
    def __init__(self, page: _Optional[int] = ...) -> None: ...

class CacheArchive(_message.Message):
    __slots__ = ("entries", "next_page")
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[CacheEntry]
    next_page: int
    def __init__(self, entries: _Optional[_Iterable[_Union[CacheEntry, _Mapping]]] = ..., next_page: _Optional[int] = ...) -> None: ...

from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class FileSpan(_message.Message):
    __slots__ = ("file", "offset")
    FILE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    file: int
    offset: int
    def __init__(self, file: _Optional[int] = ..., offset: _Optional[int] = ...) -> None: ...

class Shard(_message.Message):
    __slots__ = ("rank", "shape", "span")
    RANK_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SPAN_FIELD_NUMBER: _ClassVar[int]
    rank: int
    shape: _containers.RepeatedScalarFieldContainer[int]
    span: FileSpan
    def __init__(self, rank: _Optional[int] = ..., shape: _Optional[_Iterable[int]] = ..., span: _Optional[_Union[FileSpan, _Mapping]] = ...) -> None: ...

class BoxTransfer(_message.Message):
    __slots__ = ("source", "target", "source_offset", "target_offset", "size", "terms", "second_phase")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    SOURCE_OFFSET_FIELD_NUMBER: _ClassVar[int]
    TARGET_OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    SECOND_PHASE_FIELD_NUMBER: _ClassVar[int]
    source: int
    target: int
    source_offset: _containers.RepeatedScalarFieldContainer[int]
    target_offset: _containers.RepeatedScalarFieldContainer[int]
    size: _containers.RepeatedScalarFieldContainer[int]
    terms: int
    second_phase: bool
    def __init__(self, source: _Optional[int] = ..., target: _Optional[int] = ..., source_offset: _Optional[_Iterable[int]] = ..., target_offset: _Optional[_Iterable[int]] = ..., size: _Optional[_Iterable[int]] = ..., terms: _Optional[int] = ..., second_phase: _Optional[bool] = ...) -> None: ...

class TensorTransfers(_message.Message):
    __slots__ = ("name", "dtype", "reduction", "shards", "transfers")
    class Reduction(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        SUM: _ClassVar[TensorTransfers.Reduction]
        MEAN: _ClassVar[TensorTransfers.Reduction]
        MIN: _ClassVar[TensorTransfers.Reduction]
        MAX: _ClassVar[TensorTransfers.Reduction]
    SUM: TensorTransfers.Reduction
    MEAN: TensorTransfers.Reduction
    MIN: TensorTransfers.Reduction
    MAX: TensorTransfers.Reduction
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    REDUCTION_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    TRANSFERS_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    reduction: TensorTransfers.Reduction
    shards: _containers.RepeatedCompositeFieldContainer[Shard]
    transfers: _containers.RepeatedCompositeFieldContainer[BoxTransfer]
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., reduction: _Optional[_Union[TensorTransfers.Reduction, str]] = ..., shards: _Optional[_Iterable[_Union[Shard, _Mapping]]] = ..., transfers: _Optional[_Iterable[_Union[BoxTransfer, _Mapping]]] = ...) -> None: ...

class TransferBatch(_message.Message):
    __slots__ = ("tensors",)
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[TensorTransfers]
    def __init__(self, tensors: _Optional[_Iterable[_Union[TensorTransfers, _Mapping]]] = ...) -> None: ...

class JobFile(_message.Message):
    __slots__ = ("path", "size", "output", "rank", "header")
    PATH_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    HEADER_FIELD_NUMBER: _ClassVar[int]
    path: str
    size: int
    output: bool
    rank: int
    header: bytes
    def __init__(self, path: _Optional[str] = ..., size: _Optional[int] = ..., output: _Optional[bool] = ..., rank: _Optional[int] = ..., header: _Optional[bytes] = ...) -> None: ...

class Job(_message.Message):
    __slots__ = ("description", "files", "batch", "group", "workers", "deadline_seconds")
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    description: str
    files: _containers.RepeatedCompositeFieldContainer[JobFile]
    batch: TransferBatch
    group: str
    workers: int
    deadline_seconds: float
    def __init__(self, description: _Optional[str] = ..., files: _Optional[_Iterable[_Union[JobFile, _Mapping]]] = ..., batch: _Optional[_Union[TransferBatch, _Mapping]] = ..., group: _Optional[str] = ..., workers: _Optional[int] = ..., deadline_seconds: _Optional[float] = ...) -> None: ...

class JobStatus(_message.Message):
    __slots__ = ("id", "description", "state", "done_bytes", "total_bytes", "workers", "seconds", "error")
    class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        QUEUED: _ClassVar[JobStatus.State]
        RUNNING: _ClassVar[JobStatus.State]
        DONE: _ClassVar[JobStatus.State]
        FAILED: _ClassVar[JobStatus.State]
        CANCELLED: _ClassVar[JobStatus.State]
    QUEUED: JobStatus.State
    RUNNING: JobStatus.State
    DONE: JobStatus.State
    FAILED: JobStatus.State
    CANCELLED: JobStatus.State
    ID_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    DONE_BYTES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    id: int
    description: str
    state: JobStatus.State
    done_bytes: int
    total_bytes: int
    workers: int
    seconds: float
    error: str
    def __init__(self, id: _Optional[int] = ..., description: _Optional[str] = ..., state: _Optional[_Union[JobStatus.State, str]] = ..., done_bytes: _Optional[int] = ..., total_bytes: _Optional[int] = ..., workers: _Optional[int] = ..., seconds: _Optional[float] = ..., error: _Optional[str] = ...) -> None: ...

class CancelJobRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: int
    def __init__(self, id: _Optional[int] = ...) -> None: ...

class CancelJobResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WorkerStatus(_message.Message):
    __slots__ = ("id", "group", "host", "pid", "embedded", "job", "folders")
    ID_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    EMBEDDED_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    FOLDERS_FIELD_NUMBER: _ClassVar[int]
    id: int
    group: str
    host: str
    pid: int
    embedded: bool
    job: int
    folders: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, id: _Optional[int] = ..., group: _Optional[str] = ..., host: _Optional[str] = ..., pid: _Optional[int] = ..., embedded: _Optional[bool] = ..., job: _Optional[int] = ..., folders: _Optional[_Iterable[str]] = ...) -> None: ...

class Peer(_message.Message):
    __slots__ = ("address", "host", "pid", "details")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    address: bytes
    host: str
    pid: int
    details: bytes
    def __init__(self, address: _Optional[bytes] = ..., host: _Optional[str] = ..., pid: _Optional[int] = ..., details: _Optional[bytes] = ...) -> None: ...

class Membership(_message.Message):
    __slots__ = ("rank", "size", "partner", "connected")
    RANK_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    PARTNER_FIELD_NUMBER: _ClassVar[int]
    CONNECTED_FIELD_NUMBER: _ClassVar[int]
    rank: int
    size: int
    partner: str
    connected: bool
    def __init__(self, rank: _Optional[int] = ..., size: _Optional[int] = ..., partner: _Optional[str] = ..., connected: _Optional[bool] = ...) -> None: ...

class Registration(_message.Message):
    __slots__ = ("group", "peer", "folders", "membership")
    GROUP_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    FOLDERS_FIELD_NUMBER: _ClassVar[int]
    MEMBERSHIP_FIELD_NUMBER: _ClassVar[int]
    group: str
    peer: Peer
    folders: _containers.RepeatedScalarFieldContainer[str]
    membership: Membership
    def __init__(self, group: _Optional[str] = ..., peer: _Optional[_Union[Peer, _Mapping]] = ..., folders: _Optional[_Iterable[str]] = ..., membership: _Optional[_Union[Membership, _Mapping]] = ...) -> None: ...

class WorkerMessage(_message.Message):
    __slots__ = ("job", "registration", "ready", "done_bytes", "result", "released")
    class Ready(_message.Message):
        __slots__ = ("address",)
        ADDRESS_FIELD_NUMBER: _ClassVar[int]
        address: bytes
        def __init__(self, address: _Optional[bytes] = ...) -> None: ...
    class Result(_message.Message):
        __slots__ = ("code", "message")
        CODE_FIELD_NUMBER: _ClassVar[int]
        MESSAGE_FIELD_NUMBER: _ClassVar[int]
        code: int
        message: str
        def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ...) -> None: ...
    JOB_FIELD_NUMBER: _ClassVar[int]
    REGISTRATION_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    DONE_BYTES_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    job: int
    registration: Registration
    ready: WorkerMessage.Ready
    done_bytes: int
    result: WorkerMessage.Result
    released: bool
    def __init__(self, job: _Optional[int] = ..., registration: _Optional[_Union[Registration, _Mapping]] = ..., ready: _Optional[_Union[WorkerMessage.Ready, _Mapping]] = ..., done_bytes: _Optional[int] = ..., result: _Optional[_Union[WorkerMessage.Result, _Mapping]] = ..., released: _Optional[bool] = ...) -> None: ...

class Assignment(_message.Message):
    __slots__ = ("rank", "size", "files", "batch")
    RANK_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    rank: int
    size: int
    files: _containers.RepeatedCompositeFieldContainer[JobFile]
    batch: TransferBatch
    def __init__(self, rank: _Optional[int] = ..., size: _Optional[int] = ..., files: _Optional[_Iterable[_Union[JobFile, _Mapping]]] = ..., batch: _Optional[_Union[TransferBatch, _Mapping]] = ...) -> None: ...

class Peers(_message.Message):
    __slots__ = ("members", "partners")
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    PARTNERS_FIELD_NUMBER: _ClassVar[int]
    members: _containers.RepeatedCompositeFieldContainer[Peer]
    partners: _containers.RepeatedCompositeFieldContainer[Peer]
    def __init__(self, members: _Optional[_Iterable[_Union[Peer, _Mapping]]] = ..., partners: _Optional[_Iterable[_Union[Peer, _Mapping]]] = ...) -> None: ...

class JobEnd(_message.Message):
    __slots__ = ("done",)
    DONE_FIELD_NUMBER: _ClassVar[int]
    done: bool
    def __init__(self, done: _Optional[bool] = ...) -> None: ...

class WorkerCommand(_message.Message):
    __slots__ = ("job", "worker_id", "assignment", "peers", "end")
    JOB_FIELD_NUMBER: _ClassVar[int]
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    ASSIGNMENT_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    job: int
    worker_id: int
    assignment: Assignment
    peers: Peers
    end: JobEnd
    def __init__(self, job: _Optional[int] = ..., worker_id: _Optional[int] = ..., assignment: _Optional[_Union[Assignment, _Mapping]] = ..., peers: _Optional[_Union[Peers, _Mapping]] = ..., end: _Optional[_Union[JobEnd, _Mapping]] = ...) -> None: ...

from shardplan.v1 import cluster_pb2 as _cluster_pb2
from shardplan.v1 import plan_pb2 as _plan_pb2
from shardplan.v1 import transfer_pb2 as _transfer_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class LayoutChange(_message.Message):
    __slots__ = ("name", "shape", "dtype", "mesh", "to", "to_mesh", "from_ranks", "to_ranks")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    MESH_FIELD_NUMBER: _ClassVar[int]
    FROM_FIELD_NUMBER: _ClassVar[int]
    TO_FIELD_NUMBER: _ClassVar[int]
    TO_MESH_FIELD_NUMBER: _ClassVar[int]
    FROM_RANKS_FIELD_NUMBER: _ClassVar[int]
    TO_RANKS_FIELD_NUMBER: _ClassVar[int]
    name: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    dtype: str
    mesh: _containers.RepeatedScalarFieldContainer[int]
    to: str
    to_mesh: _containers.RepeatedScalarFieldContainer[int]
    from_ranks: _containers.RepeatedScalarFieldContainer[int]
    to_ranks: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., dtype: _Optional[str] = ..., mesh: _Optional[_Iterable[int]] = ..., to: _Optional[str] = ..., to_mesh: _Optional[_Iterable[int]] = ..., from_ranks: _Optional[_Iterable[int]] = ..., to_ranks: _Optional[_Iterable[int]] = ..., **kwargs) -> None: ...

class RouteRequest(_message.Message):
    __slots__ = ("change", "cluster", "hosts", "steps_only")
    CHANGE_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    HOSTS_FIELD_NUMBER: _ClassVar[int]
    STEPS_ONLY_FIELD_NUMBER: _ClassVar[int]
    change: LayoutChange
    cluster: _cluster_pb2.Cluster
    hosts: _containers.RepeatedScalarFieldContainer[int]
    steps_only: bool
    def __init__(self, change: _Optional[_Union[LayoutChange, _Mapping]] = ..., cluster: _Optional[_Union[_cluster_pb2.Cluster, _Mapping]] = ..., hosts: _Optional[_Iterable[int]] = ..., steps_only: _Optional[bool] = ...) -> None: ...

class RouteTransfer(_message.Message):
    __slots__ = ("src", "dst", "offset", "size", "phase", "reduce")
    SRC_FIELD_NUMBER: _ClassVar[int]
    DST_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    REDUCE_FIELD_NUMBER: _ClassVar[int]
    src: int
    dst: int
    offset: _containers.RepeatedScalarFieldContainer[int]
    size: _containers.RepeatedScalarFieldContainer[int]
    phase: int
    reduce: bool
    def __init__(self, src: _Optional[int] = ..., dst: _Optional[int] = ..., offset: _Optional[_Iterable[int]] = ..., size: _Optional[_Iterable[int]] = ..., phase: _Optional[int] = ..., reduce: _Optional[bool] = ...) -> None: ...

class RouteResponse(_message.Message):
    __slots__ = ("steps", "transfers", "bytes", "seconds")
    STEPS_FIELD_NUMBER: _ClassVar[int]
    TRANSFERS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    steps: _containers.RepeatedCompositeFieldContainer[_plan_pb2.Step]
    transfers: _containers.RepeatedCompositeFieldContainer[RouteTransfer]
    bytes: int
    seconds: float
    def __init__(self, steps: _Optional[_Iterable[_Union[_plan_pb2.Step, _Mapping]]] = ..., transfers: _Optional[_Iterable[_Union[RouteTransfer, _Mapping]]] = ..., bytes: _Optional[int] = ..., seconds: _Optional[float] = ...) -> None: ...

class TransfersRequest(_message.Message):
    __slots__ = ("changes", "rank", "hosts")
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    HOSTS_FIELD_NUMBER: _ClassVar[int]
    changes: _containers.RepeatedCompositeFieldContainer[LayoutChange]
    rank: int
    hosts: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, changes: _Optional[_Iterable[_Union[LayoutChange, _Mapping]]] = ..., rank: _Optional[int] = ..., hosts: _Optional[_Iterable[int]] = ...) -> None: ...

class StoredTensor(_message.Message):
    __slots__ = ("name", "shape", "dtype", "pieces", "layout")
    class Piece(_message.Message):
        __slots__ = ("offset", "shape", "span")
        OFFSET_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        SPAN_FIELD_NUMBER: _ClassVar[int]
        offset: _containers.RepeatedScalarFieldContainer[int]
        shape: _containers.RepeatedScalarFieldContainer[int]
        span: _transfer_pb2.FileSpan
        def __init__(self, offset: _Optional[_Iterable[int]] = ..., shape: _Optional[_Iterable[int]] = ..., span: _Optional[_Union[_transfer_pb2.FileSpan, _Mapping]] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    name: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    dtype: str
    pieces: _containers.RepeatedCompositeFieldContainer[StoredTensor.Piece]
    layout: str
    def __init__(self, name: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., dtype: _Optional[str] = ..., pieces: _Optional[_Iterable[_Union[StoredTensor.Piece, _Mapping]]] = ..., layout: _Optional[str] = ...) -> None: ...

class ReshardRequest(_message.Message):
    __slots__ = ("tensors", "mesh", "dedup")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    MESH_FIELD_NUMBER: _ClassVar[int]
    DEDUP_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[StoredTensor]
    mesh: _containers.RepeatedScalarFieldContainer[int]
    dedup: bool
    def __init__(self, tensors: _Optional[_Iterable[_Union[StoredTensor, _Mapping]]] = ..., mesh: _Optional[_Iterable[int]] = ..., dedup: _Optional[bool] = ...) -> None: ...

class ReshardResponse(_message.Message):
    __slots__ = ("tensors",)
    class Tensor(_message.Message):
        __slots__ = ("list", "targets", "offsets")
        LIST_FIELD_NUMBER: _ClassVar[int]
        TARGETS_FIELD_NUMBER: _ClassVar[int]
        OFFSETS_FIELD_NUMBER: _ClassVar[int]
        list: _transfer_pb2.TensorTransfers
        targets: int
        offsets: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, list: _Optional[_Union[_transfer_pb2.TensorTransfers, _Mapping]] = ..., targets: _Optional[int] = ..., offsets: _Optional[_Iterable[int]] = ...) -> None: ...
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[ReshardResponse.Tensor]
    def __init__(self, tensors: _Optional[_Iterable[_Union[ReshardResponse.Tensor, _Mapping]]] = ...) -> None: ...

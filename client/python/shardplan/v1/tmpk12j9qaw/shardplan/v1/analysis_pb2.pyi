from shardplan.v1 import chunk_pb2 as _chunk_pb2
from shardplan.v1 import cluster_pb2 as _cluster_pb2
from shardplan.v1 import graph_pb2 as _graph_pb2
from shardplan.v1 import plan_pb2 as _plan_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class NodeRange(_message.Message):
    __slots__ = ("first", "last")
    FIRST_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    first: str
    last: str
    def __init__(self, first: _Optional[str] = ..., last: _Optional[str] = ...) -> None: ...

class TraceRequest(_message.Message):
    __slots__ = ("graph", "graph_options", "range", "no_cache")
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    GRAPH_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    RANGE_FIELD_NUMBER: _ClassVar[int]
    NO_CACHE_FIELD_NUMBER: _ClassVar[int]
    graph: _graph_pb2.Graph
    graph_options: _graph_pb2.GraphOptions
    range: NodeRange
    no_cache: bool
    def __init__(self, graph: _Optional[_Union[_graph_pb2.Graph, _Mapping]] = ..., graph_options: _Optional[_Union[_graph_pb2.GraphOptions, _Mapping]] = ..., range: _Optional[_Union[NodeRange, _Mapping]] = ..., no_cache: _Optional[bool] = ...) -> None: ...

class TracedDim(_message.Message):
    __slots__ = ("size", "sources", "computed_by")
    class Source(_message.Message):
        __slots__ = ("tensor", "dim")
        TENSOR_FIELD_NUMBER: _ClassVar[int]
        DIM_FIELD_NUMBER: _ClassVar[int]
        tensor: int
        dim: int
        def __init__(self, tensor: _Optional[int] = ..., dim: _Optional[int] = ...) -> None: ...
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    COMPUTED_BY_FIELD_NUMBER: _ClassVar[int]
    size: int
    sources: _containers.RepeatedCompositeFieldContainer[TracedDim.Source]
    computed_by: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, size: _Optional[int] = ..., sources: _Optional[_Iterable[_Union[TracedDim.Source, _Mapping]]] = ..., computed_by: _Optional[_Iterable[int]] = ...) -> None: ...

class TracedTensor(_message.Message):
    __slots__ = ("tensor", "producer", "dims")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    PRODUCER_FIELD_NUMBER: _ClassVar[int]
    DIMS_FIELD_NUMBER: _ClassVar[int]
    tensor: int
    producer: int
    dims: _containers.RepeatedCompositeFieldContainer[TracedDim]
    def __init__(self, tensor: _Optional[int] = ..., producer: _Optional[int] = ..., dims: _Optional[_Iterable[_Union[TracedDim, _Mapping]]] = ...) -> None: ...

class TraceResponse(_message.Message):
    __slots__ = ("tensors", "regions", "names", "cached", "analysis_seconds")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    REGIONS_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    ANALYSIS_SECONDS_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[TracedTensor]
    regions: _containers.RepeatedCompositeFieldContainer[_chunk_pb2.ChunkRegion]
    names: _plan_pb2.PlanNames
    cached: bool
    analysis_seconds: float
    def __init__(self, tensors: _Optional[_Iterable[_Union[TracedTensor, _Mapping]]] = ..., regions: _Optional[_Iterable[_Union[_chunk_pb2.ChunkRegion, _Mapping]]] = ..., names: _Optional[_Union[_plan_pb2.PlanNames, _Mapping]] = ..., cached: _Optional[bool] = ..., analysis_seconds: _Optional[float] = ...) -> None: ...

class ChunkRequest(_message.Message):
    __slots__ = ("graph", "graph_options", "memory_bytes", "cluster", "pin", "no_cache")
    class Pin(_message.Message):
        __slots__ = ("range", "tensor", "dim", "chunk_size")
        RANGE_FIELD_NUMBER: _ClassVar[int]
        TENSOR_FIELD_NUMBER: _ClassVar[int]
        DIM_FIELD_NUMBER: _ClassVar[int]
        CHUNK_SIZE_FIELD_NUMBER: _ClassVar[int]
        range: NodeRange
        tensor: str
        dim: int
        chunk_size: int
        def __init__(self, range: _Optional[_Union[NodeRange, _Mapping]] = ..., tensor: _Optional[str] = ..., dim: _Optional[int] = ..., chunk_size: _Optional[int] = ...) -> None: ...
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    GRAPH_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    PIN_FIELD_NUMBER: _ClassVar[int]
    NO_CACHE_FIELD_NUMBER: _ClassVar[int]
    graph: _graph_pb2.Graph
    graph_options: _graph_pb2.GraphOptions
    memory_bytes: int
    cluster: _cluster_pb2.Cluster
    pin: ChunkRequest.Pin
    no_cache: bool
    def __init__(self, graph: _Optional[_Union[_graph_pb2.Graph, _Mapping]] = ..., graph_options: _Optional[_Union[_graph_pb2.GraphOptions, _Mapping]] = ..., memory_bytes: _Optional[int] = ..., cluster: _Optional[_Union[_cluster_pb2.Cluster, _Mapping]] = ..., pin: _Optional[_Union[ChunkRequest.Pin, _Mapping]] = ..., no_cache: _Optional[bool] = ...) -> None: ...

class ChunkResponse(_message.Message):
    __slots__ = ("peak_bytes_before", "peak_bytes", "seconds_before", "extra_seconds", "chunking", "program", "cached", "analysis_seconds")
    PEAK_BYTES_BEFORE_FIELD_NUMBER: _ClassVar[int]
    PEAK_BYTES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_BEFORE_FIELD_NUMBER: _ClassVar[int]
    EXTRA_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CHUNKING_FIELD_NUMBER: _ClassVar[int]
    PROGRAM_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    ANALYSIS_SECONDS_FIELD_NUMBER: _ClassVar[int]
    peak_bytes_before: int
    peak_bytes: int
    seconds_before: float
    extra_seconds: float
    chunking: _chunk_pb2.Chunking
    program: _plan_pb2.Plan
    cached: bool
    analysis_seconds: float
    def __init__(self, peak_bytes_before: _Optional[int] = ..., peak_bytes: _Optional[int] = ..., seconds_before: _Optional[float] = ..., extra_seconds: _Optional[float] = ..., chunking: _Optional[_Union[_chunk_pb2.Chunking, _Mapping]] = ..., program: _Optional[_Union[_plan_pb2.Plan, _Mapping]] = ..., cached: _Optional[bool] = ..., analysis_seconds: _Optional[float] = ...) -> None: ...

class PartitionRequest(_message.Message):
    __slots__ = ("graph", "supported", "unsupported", "mask", "allow_single_node", "single_node_ops", "non_compute_ops", "trim", "no_cache")
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    SUPPORTED_FIELD_NUMBER: _ClassVar[int]
    UNSUPPORTED_FIELD_NUMBER: _ClassVar[int]
    MASK_FIELD_NUMBER: _ClassVar[int]
    ALLOW_SINGLE_NODE_FIELD_NUMBER: _ClassVar[int]
    SINGLE_NODE_OPS_FIELD_NUMBER: _ClassVar[int]
    NON_COMPUTE_OPS_FIELD_NUMBER: _ClassVar[int]
    TRIM_FIELD_NUMBER: _ClassVar[int]
    NO_CACHE_FIELD_NUMBER: _ClassVar[int]
    graph: _graph_pb2.Graph
    supported: _containers.RepeatedScalarFieldContainer[str]
    unsupported: _containers.RepeatedScalarFieldContainer[str]
    mask: _containers.RepeatedScalarFieldContainer[bool]
    allow_single_node: bool
    single_node_ops: _containers.RepeatedScalarFieldContainer[str]
    non_compute_ops: _containers.RepeatedScalarFieldContainer[str]
    trim: bool
    no_cache: bool
    def __init__(self, graph: _Optional[_Union[_graph_pb2.Graph, _Mapping]] = ..., supported: _Optional[_Iterable[str]] = ..., unsupported: _Optional[_Iterable[str]] = ..., mask: _Optional[_Iterable[bool]] = ..., allow_single_node: _Optional[bool] = ..., single_node_ops: _Optional[_Iterable[str]] = ..., non_compute_ops: _Optional[_Iterable[str]] = ..., trim: _Optional[bool] = ..., no_cache: _Optional[bool] = ...) -> None: ...

class Partition(_message.Message):
    __slots__ = ("nodes", "inputs", "outputs")
    NODES_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    nodes: _containers.RepeatedScalarFieldContainer[str]
    inputs: _containers.RepeatedScalarFieldContainer[str]
    outputs: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, nodes: _Optional[_Iterable[str]] = ..., inputs: _Optional[_Iterable[str]] = ..., outputs: _Optional[_Iterable[str]] = ...) -> None: ...

class PartitionResponse(_message.Message):
    __slots__ = ("partitions", "order", "node_partitions", "warnings", "cached", "analysis_seconds")
    PARTITIONS_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    NODE_PARTITIONS_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    ANALYSIS_SECONDS_FIELD_NUMBER: _ClassVar[int]
    partitions: _containers.RepeatedCompositeFieldContainer[Partition]
    order: _containers.RepeatedScalarFieldContainer[int]
    node_partitions: _containers.RepeatedScalarFieldContainer[int]
    warnings: _containers.RepeatedScalarFieldContainer[str]
    cached: bool
    analysis_seconds: float
    def __init__(self, partitions: _Optional[_Iterable[_Union[Partition, _Mapping]]] = ..., order: _Optional[_Iterable[int]] = ..., node_partitions: _Optional[_Iterable[int]] = ..., warnings: _Optional[_Iterable[str]] = ..., cached: _Optional[bool] = ..., analysis_seconds: _Optional[float] = ...) -> None: ...

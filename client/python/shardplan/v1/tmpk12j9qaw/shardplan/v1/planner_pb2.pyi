from shardplan.v1 import cluster_pb2 as _cluster_pb2
from shardplan.v1 import graph_pb2 as _graph_pb2
from shardplan.v1 import plan_pb2 as _plan_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PlanRequest(_message.Message):
    __slots__ = ("graph", "graph_options", "mesh", "devices", "cluster", "options", "time_limit_seconds", "no_cache")
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    GRAPH_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    MESH_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    TIME_LIMIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    NO_CACHE_FIELD_NUMBER: _ClassVar[int]
    graph: _graph_pb2.Graph
    graph_options: _graph_pb2.GraphOptions
    mesh: _containers.RepeatedScalarFieldContainer[int]
    devices: int
    cluster: _cluster_pb2.Cluster
    options: _plan_pb2.PlanOptions
    time_limit_seconds: float
    no_cache: bool
    def __init__(self, graph: _Optional[_Union[_graph_pb2.Graph, _Mapping]] = ..., graph_options: _Optional[_Union[_graph_pb2.GraphOptions, _Mapping]] = ..., mesh: _Optional[_Iterable[int]] = ..., devices: _Optional[int] = ..., cluster: _Optional[_Union[_cluster_pb2.Cluster, _Mapping]] = ..., options: _Optional[_Union[_plan_pb2.PlanOptions, _Mapping]] = ..., time_limit_seconds: _Optional[float] = ..., no_cache: _Optional[bool] = ...) -> None: ...

class MeshCandidate(_message.Message):
    __slots__ = ("mesh", "fits", "step_seconds", "peak_bytes")
    MESH_FIELD_NUMBER: _ClassVar[int]
    FITS_FIELD_NUMBER: _ClassVar[int]
    STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PEAK_BYTES_FIELD_NUMBER: _ClassVar[int]
    mesh: _containers.RepeatedScalarFieldContainer[int]
    fits: bool
    step_seconds: float
    peak_bytes: int
    def __init__(self, mesh: _Optional[_Iterable[int]] = ..., fits: _Optional[bool] = ..., step_seconds: _Optional[float] = ..., peak_bytes: _Optional[int] = ...) -> None: ...

class PlanResponse(_message.Message):
    __slots__ = ("plan", "cached", "planning_seconds", "meshes")
    PLAN_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    PLANNING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MESHES_FIELD_NUMBER: _ClassVar[int]
    plan: _plan_pb2.Plan
    cached: bool
    planning_seconds: float
    meshes: _containers.RepeatedCompositeFieldContainer[MeshCandidate]
    def __init__(self, plan: _Optional[_Union[_plan_pb2.Plan, _Mapping]] = ..., cached: _Optional[bool] = ..., planning_seconds: _Optional[float] = ..., meshes: _Optional[_Iterable[_Union[MeshCandidate, _Mapping]]] = ...) -> None: ...

class PlanProgress(_message.Message):
    __slots__ = ("step_seconds", "lower_bound_seconds")
    STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LOWER_BOUND_SECONDS_FIELD_NUMBER: _ClassVar[int]
    step_seconds: float
    lower_bound_seconds: float
    def __init__(self, step_seconds: _Optional[float] = ..., lower_bound_seconds: _Optional[float] = ...) -> None: ...

class PlanEvent(_message.Message):
    __slots__ = ("progress", "response")
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_FIELD_NUMBER: _ClassVar[int]
    progress: PlanProgress
    response: PlanResponse
    def __init__(self, progress: _Optional[_Union[PlanProgress, _Mapping]] = ..., response: _Optional[_Union[PlanResponse, _Mapping]] = ...) -> None: ...

class GetPlanRequest(_message.Message):
    __slots__ = ("key",)
    KEY_FIELD_NUMBER: _ClassVar[int]
    key: str
    def __init__(self, key: _Optional[str] = ...) -> None: ...

class StrategiesRequest(_message.Message):
    __slots__ = ("graph", "graph_options", "mesh", "cluster", "node", "inference")
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    GRAPH_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    MESH_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    INFERENCE_FIELD_NUMBER: _ClassVar[int]
    graph: _graph_pb2.Graph
    graph_options: _graph_pb2.GraphOptions
    mesh: _containers.RepeatedScalarFieldContainer[int]
    cluster: _cluster_pb2.Cluster
    node: str
    inference: bool
    def __init__(self, graph: _Optional[_Union[_graph_pb2.Graph, _Mapping]] = ..., graph_options: _Optional[_Union[_graph_pb2.GraphOptions, _Mapping]] = ..., mesh: _Optional[_Iterable[int]] = ..., cluster: _Optional[_Union[_cluster_pb2.Cluster, _Mapping]] = ..., node: _Optional[str] = ..., inference: _Optional[bool] = ...) -> None: ...

class ListedStrategy(_message.Message):
    __slots__ = ("strategy", "input_gradients", "output_gradients", "computed_outputs")
    STRATEGY_FIELD_NUMBER: _ClassVar[int]
    INPUT_GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    COMPUTED_OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    strategy: _plan_pb2.Strategy
    input_gradients: _containers.RepeatedScalarFieldContainer[str]
    output_gradients: _containers.RepeatedScalarFieldContainer[str]
    computed_outputs: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, strategy: _Optional[_Union[_plan_pb2.Strategy, _Mapping]] = ..., input_gradients: _Optional[_Iterable[str]] = ..., output_gradients: _Optional[_Iterable[str]] = ..., computed_outputs: _Optional[_Iterable[str]] = ...) -> None: ...

class StrategiesResponse(_message.Message):
    __slots__ = ("strategies",)
    STRATEGIES_FIELD_NUMBER: _ClassVar[int]
    strategies: _containers.RepeatedCompositeFieldContainer[ListedStrategy]
    def __init__(self, strategies: _Optional[_Iterable[_Union[ListedStrategy, _Mapping]]] = ...) -> None: ...

class VerifyRequest(_message.Message):
    __slots__ = ("graph", "graph_options", "plan")
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    GRAPH_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    graph: _graph_pb2.Graph
    graph_options: _graph_pb2.GraphOptions
    plan: _plan_pb2.Plan
    def __init__(self, graph: _Optional[_Union[_graph_pb2.Graph, _Mapping]] = ..., graph_options: _Optional[_Union[_graph_pb2.GraphOptions, _Mapping]] = ..., plan: _Optional[_Union[_plan_pb2.Plan, _Mapping]] = ...) -> None: ...

class VerifyResponse(_message.Message):
    __slots__ = ("nodes", "redistributions")
    NODES_FIELD_NUMBER: _ClassVar[int]
    REDISTRIBUTIONS_FIELD_NUMBER: _ClassVar[int]
    nodes: int
    redistributions: int
    def __init__(self, nodes: _Optional[int] = ..., redistributions: _Optional[int] = ...) -> None: ...

class StoredPlan(_message.Message):
    __slots__ = ("body", "names", "meshes", "reused")
    BODY_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    MESHES_FIELD_NUMBER: _ClassVar[int]
    REUSED_FIELD_NUMBER: _ClassVar[int]
    body: bytes
    names: bytes
    meshes: _containers.RepeatedCompositeFieldContainer[MeshCandidate]
    reused: bool
    def __init__(self, body: _Optional[bytes] = ..., names: _Optional[bytes] = ..., meshes: _Optional[_Iterable[_Union[MeshCandidate, _Mapping]]] = ..., reused: _Optional[bool] = ...) -> None: ...

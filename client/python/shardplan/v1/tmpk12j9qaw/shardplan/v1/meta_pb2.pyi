from shardplan.v1 import graph_pb2 as _graph_pb2
from shardplan.v1 import plan_pb2 as _plan_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Distribution(_message.Message):
    __slots__ = ("mesh", "layout", "local_shape")
    MESH_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    LOCAL_SHAPE_FIELD_NUMBER: _ClassVar[int]
    mesh: _containers.RepeatedScalarFieldContainer[int]
    layout: str
    local_shape: _containers.RepeatedCompositeFieldContainer[_graph_pb2.Size]
    def __init__(self, mesh: _Optional[_Iterable[int]] = ..., layout: _Optional[str] = ..., local_shape: _Optional[_Iterable[_Union[_graph_pb2.Size, _Mapping]]] = ...) -> None: ...

class DescribedTensor(_message.Message):
    __slots__ = ("name", "meta", "distribution")
    NAME_FIELD_NUMBER: _ClassVar[int]
    META_FIELD_NUMBER: _ClassVar[int]
    DISTRIBUTION_FIELD_NUMBER: _ClassVar[int]
    name: str
    meta: _graph_pb2.TensorMeta
    distribution: Distribution
    def __init__(self, name: _Optional[str] = ..., meta: _Optional[_Union[_graph_pb2.TensorMeta, _Mapping]] = ..., distribution: _Optional[_Union[Distribution, _Mapping]] = ...) -> None: ...

class NeededRedistribution(_message.Message):
    __slots__ = ("tensor", "consumer", "operand", "to", "steps")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    CONSUMER_FIELD_NUMBER: _ClassVar[int]
    OPERAND_FIELD_NUMBER: _ClassVar[int]
    FROM_FIELD_NUMBER: _ClassVar[int]
    TO_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    tensor: str
    consumer: str
    operand: int
    to: str
    steps: _containers.RepeatedCompositeFieldContainer[_plan_pb2.Step]
    def __init__(self, tensor: _Optional[str] = ..., consumer: _Optional[str] = ..., operand: _Optional[int] = ..., to: _Optional[str] = ..., steps: _Optional[_Iterable[_Union[_plan_pb2.Step, _Mapping]]] = ..., **kwargs) -> None: ...

class OpCall(_message.Message):
    __slots__ = ("op", "arguments", "operands", "symbols", "gradients", "no_grad", "rule")
    OP_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    OPERANDS_FIELD_NUMBER: _ClassVar[int]
    SYMBOLS_FIELD_NUMBER: _ClassVar[int]
    GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    NO_GRAD_FIELD_NUMBER: _ClassVar[int]
    RULE_FIELD_NUMBER: _ClassVar[int]
    op: str
    arguments: _containers.RepeatedCompositeFieldContainer[_graph_pb2.Argument]
    operands: _containers.RepeatedCompositeFieldContainer[DescribedTensor]
    symbols: _containers.RepeatedCompositeFieldContainer[_graph_pb2.Symbol]
    gradients: _containers.RepeatedScalarFieldContainer[int]
    no_grad: bool
    rule: str
    def __init__(self, op: _Optional[str] = ..., arguments: _Optional[_Iterable[_Union[_graph_pb2.Argument, _Mapping]]] = ..., operands: _Optional[_Iterable[_Union[DescribedTensor, _Mapping]]] = ..., symbols: _Optional[_Iterable[_Union[_graph_pb2.Symbol, _Mapping]]] = ..., gradients: _Optional[_Iterable[int]] = ..., no_grad: _Optional[bool] = ..., rule: _Optional[str] = ...) -> None: ...

class OpMeta(_message.Message):
    __slots__ = ("error", "outputs", "scalar", "gradients", "redistributions", "symbols", "guards")
    ERROR_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    SCALAR_FIELD_NUMBER: _ClassVar[int]
    GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    REDISTRIBUTIONS_FIELD_NUMBER: _ClassVar[int]
    SYMBOLS_FIELD_NUMBER: _ClassVar[int]
    GUARDS_FIELD_NUMBER: _ClassVar[int]
    error: str
    outputs: _containers.RepeatedCompositeFieldContainer[DescribedTensor]
    scalar: _graph_pb2.Item
    gradients: _containers.RepeatedCompositeFieldContainer[DescribedTensor]
    redistributions: _containers.RepeatedCompositeFieldContainer[NeededRedistribution]
    symbols: _containers.RepeatedCompositeFieldContainer[_graph_pb2.Symbol]
    guards: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, error: _Optional[str] = ..., outputs: _Optional[_Iterable[_Union[DescribedTensor, _Mapping]]] = ..., scalar: _Optional[_Union[_graph_pb2.Item, _Mapping]] = ..., gradients: _Optional[_Iterable[_Union[DescribedTensor, _Mapping]]] = ..., redistributions: _Optional[_Iterable[_Union[NeededRedistribution, _Mapping]]] = ..., symbols: _Optional[_Iterable[_Union[_graph_pb2.Symbol, _Mapping]]] = ..., guards: _Optional[_Iterable[str]] = ...) -> None: ...

class OpRequest(_message.Message):
    __slots__ = ("call", "no_cache")
    CALL_FIELD_NUMBER: _ClassVar[int]
    NO_CACHE_FIELD_NUMBER: _ClassVar[int]
    call: OpCall
    no_cache: bool
    def __init__(self, call: _Optional[_Union[OpCall, _Mapping]] = ..., no_cache: _Optional[bool] = ...) -> None: ...

class OpsRequest(_message.Message):
    __slots__ = ("calls", "no_cache")
    CALLS_FIELD_NUMBER: _ClassVar[int]
    NO_CACHE_FIELD_NUMBER: _ClassVar[int]
    calls: _containers.RepeatedCompositeFieldContainer[OpCall]
    no_cache: bool
    def __init__(self, calls: _Optional[_Iterable[_Union[OpCall, _Mapping]]] = ..., no_cache: _Optional[bool] = ...) -> None: ...

class OpsResponse(_message.Message):
    __slots__ = ("answers",)
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    answers: _containers.RepeatedCompositeFieldContainer[OpMeta]
    def __init__(self, answers: _Optional[_Iterable[_Union[OpMeta, _Mapping]]] = ...) -> None: ...

class GraphMetaRequest(_message.Message):
    __slots__ = ("graph", "graph_options", "layer", "given", "gradients", "inference", "no_cache")
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    GRAPH_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    GIVEN_FIELD_NUMBER: _ClassVar[int]
    GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    INFERENCE_FIELD_NUMBER: _ClassVar[int]
    NO_CACHE_FIELD_NUMBER: _ClassVar[int]
    graph: _graph_pb2.Graph
    graph_options: _graph_pb2.GraphOptions
    layer: str
    given: _containers.RepeatedCompositeFieldContainer[DescribedTensor]
    gradients: _containers.RepeatedScalarFieldContainer[str]
    inference: bool
    no_cache: bool
    def __init__(self, graph: _Optional[_Union[_graph_pb2.Graph, _Mapping]] = ..., graph_options: _Optional[_Union[_graph_pb2.GraphOptions, _Mapping]] = ..., layer: _Optional[str] = ..., given: _Optional[_Iterable[_Union[DescribedTensor, _Mapping]]] = ..., gradients: _Optional[_Iterable[str]] = ..., inference: _Optional[bool] = ..., no_cache: _Optional[bool] = ...) -> None: ...

class GraphMeta(_message.Message):
    __slots__ = ("tensors", "inputs", "outputs", "attributes", "fallbacks", "gradients", "redistributions", "symbols", "guards", "cached", "seconds")
    class Attribute(_message.Message):
        __slots__ = ("target", "tensor")
        TARGET_FIELD_NUMBER: _ClassVar[int]
        TENSOR_FIELD_NUMBER: _ClassVar[int]
        target: str
        tensor: str
        def __init__(self, target: _Optional[str] = ..., tensor: _Optional[str] = ...) -> None: ...
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    FALLBACKS_FIELD_NUMBER: _ClassVar[int]
    GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    REDISTRIBUTIONS_FIELD_NUMBER: _ClassVar[int]
    SYMBOLS_FIELD_NUMBER: _ClassVar[int]
    GUARDS_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[DescribedTensor]
    inputs: _containers.RepeatedScalarFieldContainer[str]
    outputs: _containers.RepeatedScalarFieldContainer[str]
    attributes: _containers.RepeatedCompositeFieldContainer[GraphMeta.Attribute]
    fallbacks: _containers.RepeatedScalarFieldContainer[str]
    gradients: _containers.RepeatedCompositeFieldContainer[DescribedTensor]
    redistributions: _containers.RepeatedCompositeFieldContainer[NeededRedistribution]
    symbols: _containers.RepeatedCompositeFieldContainer[_graph_pb2.Symbol]
    guards: _containers.RepeatedScalarFieldContainer[str]
    cached: bool
    seconds: float
    def __init__(self, tensors: _Optional[_Iterable[_Union[DescribedTensor, _Mapping]]] = ..., inputs: _Optional[_Iterable[str]] = ..., outputs: _Optional[_Iterable[str]] = ..., attributes: _Optional[_Iterable[_Union[GraphMeta.Attribute, _Mapping]]] = ..., fallbacks: _Optional[_Iterable[str]] = ..., gradients: _Optional[_Iterable[_Union[DescribedTensor, _Mapping]]] = ..., redistributions: _Optional[_Iterable[_Union[NeededRedistribution, _Mapping]]] = ..., symbols: _Optional[_Iterable[_Union[_graph_pb2.Symbol, _Mapping]]] = ..., guards: _Optional[_Iterable[str]] = ..., cached: _Optional[bool] = ..., seconds: _Optional[float] = ...) -> None: ...

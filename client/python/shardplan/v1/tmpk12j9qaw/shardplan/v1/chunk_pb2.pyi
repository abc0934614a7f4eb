from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ChunkPort(_message.Message):
    __slots__ = ("tensor", "redistribution", "slot", "dim", "outer", "inner", "reduction")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    REDISTRIBUTION_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    DIM_FIELD_NUMBER: _ClassVar[int]
    OUTER_FIELD_NUMBER: _ClassVar[int]
    INNER_FIELD_NUMBER: _ClassVar[int]
    REDUCTION_FIELD_NUMBER: _ClassVar[int]
    tensor: int
    redistribution: int
    slot: int
    dim: int
    outer: int
    inner: int
    reduction: str
    def __init__(self, tensor: _Optional[int] = ..., redistribution: _Optional[int] = ..., slot: _Optional[int] = ..., dim: _Optional[int] = ..., outer: _Optional[int] = ..., inner: _Optional[int] = ..., reduction: _Optional[str] = ...) -> None: ...

class ChunkRewrite(_message.Message):
    __slots__ = ("kind", "argument", "amount", "level", "factor_size", "dim")
    KIND_FIELD_NUMBER: _ClassVar[int]
    ARGUMENT_FIELD_NUMBER: _ClassVar[int]
    AMOUNT_FIELD_NUMBER: _ClassVar[int]
    LEVEL_FIELD_NUMBER: _ClassVar[int]
    FACTOR_SIZE_FIELD_NUMBER: _ClassVar[int]
    DIM_FIELD_NUMBER: _ClassVar[int]
    kind: int
    argument: str
    amount: int
    level: int
    factor_size: int
    dim: int
    def __init__(self, kind: _Optional[int] = ..., argument: _Optional[str] = ..., amount: _Optional[int] = ..., level: _Optional[int] = ..., factor_size: _Optional[int] = ..., dim: _Optional[int] = ...) -> None: ...

class ChunkStep(_message.Message):
    __slots__ = ("node", "region", "redistribution", "operands", "outputs", "rewrites")
    NODE_FIELD_NUMBER: _ClassVar[int]
    REGION_FIELD_NUMBER: _ClassVar[int]
    REDISTRIBUTION_FIELD_NUMBER: _ClassVar[int]
    OPERANDS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    REWRITES_FIELD_NUMBER: _ClassVar[int]
    node: int
    region: int
    redistribution: int
    operands: _containers.RepeatedScalarFieldContainer[int]
    outputs: _containers.RepeatedScalarFieldContainer[int]
    rewrites: _containers.RepeatedCompositeFieldContainer[ChunkRewrite]
    def __init__(self, node: _Optional[int] = ..., region: _Optional[int] = ..., redistribution: _Optional[int] = ..., operands: _Optional[_Iterable[int]] = ..., outputs: _Optional[_Iterable[int]] = ..., rewrites: _Optional[_Iterable[_Union[ChunkRewrite, _Mapping]]] = ...) -> None: ...

class ChunkRegion(_message.Message):
    __slots__ = ("extent", "chunk_size", "inputs", "outputs", "steps")
    EXTENT_FIELD_NUMBER: _ClassVar[int]
    CHUNK_SIZE_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    extent: int
    chunk_size: int
    inputs: _containers.RepeatedCompositeFieldContainer[ChunkPort]
    outputs: _containers.RepeatedCompositeFieldContainer[ChunkPort]
    steps: _containers.RepeatedCompositeFieldContainer[ChunkStep]
    def __init__(self, extent: _Optional[int] = ..., chunk_size: _Optional[int] = ..., inputs: _Optional[_Iterable[_Union[ChunkPort, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[ChunkPort, _Mapping]]] = ..., steps: _Optional[_Iterable[_Union[ChunkStep, _Mapping]]] = ...) -> None: ...

class Chunking(_message.Message):
    __slots__ = ("steps", "regions")
    STEPS_FIELD_NUMBER: _ClassVar[int]
    REGIONS_FIELD_NUMBER: _ClassVar[int]
    steps: _containers.RepeatedCompositeFieldContainer[ChunkStep]
    regions: _containers.RepeatedCompositeFieldContainer[ChunkRegion]
    def __init__(self, steps: _Optional[_Iterable[_Union[ChunkStep, _Mapping]]] = ..., regions: _Optional[_Iterable[_Union[ChunkRegion, _Mapping]]] = ...) -> None: ...

from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Size(_message.Message):
    __slots__ = ("value", "expression")
    VALUE_FIELD_NUMBER: _ClassVar[int]
    EXPRESSION_FIELD_NUMBER: _ClassVar[int]
    value: int
    expression: str
    def __init__(self, value: _Optional[int] = ..., expression: _Optional[str] = ...) -> None: ...

class TensorMeta(_message.Message):
    __slots__ = ("shape", "dtype", "requires_grad", "strides")
    class Strides(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNKNOWN: _ClassVar[TensorMeta.Strides]
        CONTIGUOUS: _ClassVar[TensorMeta.Strides]
        OTHER: _ClassVar[TensorMeta.Strides]
    UNKNOWN: TensorMeta.Strides
    CONTIGUOUS: TensorMeta.Strides
    OTHER: TensorMeta.Strides
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    REQUIRES_GRAD_FIELD_NUMBER: _ClassVar[int]
    STRIDES_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedCompositeFieldContainer[Size]
    dtype: str
    requires_grad: bool
    strides: TensorMeta.Strides
    def __init__(self, shape: _Optional[_Iterable[_Union[Size, _Mapping]]] = ..., dtype: _Optional[str] = ..., requires_grad: _Optional[bool] = ..., strides: _Optional[_Union[TensorMeta.Strides, str]] = ...) -> None: ...

class Item(_message.Message):
    __slots__ = ("none", "flag", "integer", "real", "text", "dtype", "device", "layout", "memory_format", "tensor", "scalar", "body", "operand", "expression")
    NONE_FIELD_NUMBER: _ClassVar[int]
    FLAG_FIELD_NUMBER: _ClassVar[int]
    INTEGER_FIELD_NUMBER: _ClassVar[int]
    REAL_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FORMAT_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    SCALAR_FIELD_NUMBER: _ClassVar[int]
    BODY_FIELD_NUMBER: _ClassVar[int]
    OPERAND_FIELD_NUMBER: _ClassVar[int]
    EXPRESSION_FIELD_NUMBER: _ClassVar[int]
    none: bool
    flag: bool
    integer: int
    real: float
    text: str
    dtype: str
    device: str
    layout: str
    memory_format: str
    tensor: str
    scalar: str
    body: int
    operand: int
    expression: str
    def __init__(self, none: _Optional[bool] = ..., flag: _Optional[bool] = ..., integer: _Optional[int] = ..., real: _Optional[float] = ..., text: _Optional[str] = ..., dtype: _Optional[str] = ..., device: _Optional[str] = ..., layout: _Optional[str] = ..., memory_format: _Optional[str] = ..., tensor: _Optional[str] = ..., scalar: _Optional[str] = ..., body: _Optional[int] = ..., operand: _Optional[int] = ..., expression: _Optional[str] = ...) -> None: ...

class ItemList(_message.Message):
    __slots__ = ("items",)
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedCompositeFieldContainer[Item]
    def __init__(self, items: _Optional[_Iterable[_Union[Item, _Mapping]]] = ...) -> None: ...

class Argument(_message.Message):
    __slots__ = ("name", "item", "list")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ITEM_FIELD_NUMBER: _ClassVar[int]
    LIST_FIELD_NUMBER: _ClassVar[int]
    name: str
    item: Item
    list: ItemList
    def __init__(self, name: _Optional[str] = ..., item: _Optional[_Union[Item, _Mapping]] = ..., list: _Optional[_Union[ItemList, _Mapping]] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("name", "meta", "is_scalar", "scalar")
    NAME_FIELD_NUMBER: _ClassVar[int]
    META_FIELD_NUMBER: _ClassVar[int]
    IS_SCALAR_FIELD_NUMBER: _ClassVar[int]
    SCALAR_FIELD_NUMBER: _ClassVar[int]
    name: str
    meta: TensorMeta
    is_scalar: bool
    scalar: Size
    def __init__(self, name: _Optional[str] = ..., meta: _Optional[_Union[TensorMeta, _Mapping]] = ..., is_scalar: _Optional[bool] = ..., scalar: _Optional[_Union[Size, _Mapping]] = ...) -> None: ...

class Node(_message.Message):
    __slots__ = ("name", "op", "arguments", "results", "module")
    NAME_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    MODULE_FIELD_NUMBER: _ClassVar[int]
    name: str
    op: str
    arguments: _containers.RepeatedCompositeFieldContainer[Argument]
    results: _containers.RepeatedCompositeFieldContainer[Result]
    module: str
    def __init__(self, name: _Optional[str] = ..., op: _Optional[str] = ..., arguments: _Optional[_Iterable[_Union[Argument, _Mapping]]] = ..., results: _Optional[_Iterable[_Union[Result, _Mapping]]] = ..., module: _Optional[str] = ...) -> None: ...

class Input(_message.Message):
    __slots__ = ("name", "kind", "target", "meta", "tied_to", "scalar")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        USER: _ClassVar[Input.Kind]
        PARAMETER: _ClassVar[Input.Kind]
        BUFFER: _ClassVar[Input.Kind]
        CONSTANT: _ClassVar[Input.Kind]
    USER: Input.Kind
    PARAMETER: Input.Kind
    BUFFER: Input.Kind
    CONSTANT: Input.Kind
    NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    META_FIELD_NUMBER: _ClassVar[int]
    TIED_TO_FIELD_NUMBER: _ClassVar[int]
    SCALAR_FIELD_NUMBER: _ClassVar[int]
    name: str
    kind: Input.Kind
    target: str
    meta: TensorMeta
    tied_to: str
    scalar: Size
    def __init__(self, name: _Optional[str] = ..., kind: _Optional[_Union[Input.Kind, str]] = ..., target: _Optional[str] = ..., meta: _Optional[_Union[TensorMeta, _Mapping]] = ..., tied_to: _Optional[str] = ..., scalar: _Optional[_Union[Size, _Mapping]] = ...) -> None: ...

class Body(_message.Message):
    __slots__ = ("inputs", "nodes", "outputs")
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[Input]
    nodes: _containers.RepeatedCompositeFieldContainer[Node]
    outputs: _containers.RepeatedCompositeFieldContainer[Item]
    def __init__(self, inputs: _Optional[_Iterable[_Union[Input, _Mapping]]] = ..., nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[Item, _Mapping]]] = ...) -> None: ...

class Symbol(_message.Message):
    __slots__ = ("name", "hint", "min", "max")
    NAME_FIELD_NUMBER: _ClassVar[int]
    HINT_FIELD_NUMBER: _ClassVar[int]
    MIN_FIELD_NUMBER: _ClassVar[int]
    MAX_FIELD_NUMBER: _ClassVar[int]
    name: str
    hint: int
    min: int
    max: int
    def __init__(self, name: _Optional[str] = ..., hint: _Optional[int] = ..., min: _Optional[int] = ..., max: _Optional[int] = ...) -> None: ...

class Mutation(_message.Message):
    __slots__ = ("input", "value")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    input: str
    value: str
    def __init__(self, input: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...

class Graph(_message.Message):
    __slots__ = ("bodies", "symbols", "mutations", "ties_known")
    BODIES_FIELD_NUMBER: _ClassVar[int]
    SYMBOLS_FIELD_NUMBER: _ClassVar[int]
    MUTATIONS_FIELD_NUMBER: _ClassVar[int]
    TIES_KNOWN_FIELD_NUMBER: _ClassVar[int]
    bodies: _containers.RepeatedCompositeFieldContainer[Body]
    symbols: _containers.RepeatedCompositeFieldContainer[Symbol]
    mutations: _containers.RepeatedCompositeFieldContainer[Mutation]
    ties_known: bool
    def __init__(self, bodies: _Optional[_Iterable[_Union[Body, _Mapping]]] = ..., symbols: _Optional[_Iterable[_Union[Symbol, _Mapping]]] = ..., mutations: _Optional[_Iterable[_Union[Mutation, _Mapping]]] = ..., ties_known: _Optional[bool] = ...) -> None: ...

class GraphOptions(_message.Message):
    __slots__ = ("bindings", "dynamic", "rules")
    class Binding(_message.Message):
        __slots__ = ("symbol", "value")
        SYMBOL_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        symbol: str
        value: int
        def __init__(self, symbol: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class DynamicDim(_message.Message):
        __slots__ = ("input", "dim")
        INPUT_FIELD_NUMBER: _ClassVar[int]
        DIM_FIELD_NUMBER: _ClassVar[int]
        input: str
        dim: int
        def __init__(self, input: _Optional[str] = ..., dim: _Optional[int] = ...) -> None: ...
    class UserRule(_message.Message):
        __slots__ = ("op", "rule")
        OP_FIELD_NUMBER: _ClassVar[int]
        RULE_FIELD_NUMBER: _ClassVar[int]
        op: str
        rule: str
        def __init__(self, op: _Optional[str] = ..., rule: _Optional[str] = ...) -> None: ...
    BINDINGS_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_FIELD_NUMBER: _ClassVar[int]
    RULES_FIELD_NUMBER: _ClassVar[int]
    bindings: _containers.RepeatedCompositeFieldContainer[GraphOptions.Binding]
    dynamic: _containers.RepeatedCompositeFieldContainer[GraphOptions.DynamicDim]
    rules: _containers.RepeatedCompositeFieldContainer[GraphOptions.UserRule]
    def __init__(self, bindings: _Optional[_Iterable[_Union[GraphOptions.Binding, _Mapping]]] = ..., dynamic: _Optional[_Iterable[_Union[GraphOptions.DynamicDim, _Mapping]]] = ..., rules: _Optional[_Iterable[_Union[GraphOptions.UserRule, _Mapping]]] = ...) -> None: ...

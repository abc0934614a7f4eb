from shardplan.v1 import chunk_pb2 as _chunk_pb2
from shardplan.v1 import cluster_pb2 as _cluster_pb2
from shardplan.v1 import graph_pb2 as _graph_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Step(_message.Message):
    __slots__ = ("kind", "axes", "to", "bytes", "seconds")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNKNOWN: _ClassVar[Step.Kind]
        SLICE: _ClassVar[Step.Kind]
        GATHER: _ClassVar[Step.Kind]
        ALL_TO_ALL: _ClassVar[Step.Kind]
        PERMUTE: _ClassVar[Step.Kind]
        REDUCE_SCATTER: _ClassVar[Step.Kind]
        ALL_REDUCE: _ClassVar[Step.Kind]
        MAKE_PARTIAL: _ClassVar[Step.Kind]
    UNKNOWN: Step.Kind
    SLICE: Step.Kind
    GATHER: Step.Kind
    ALL_TO_ALL: Step.Kind
    PERMUTE: Step.Kind
    REDUCE_SCATTER: Step.Kind
    ALL_REDUCE: Step.Kind
    MAKE_PARTIAL: Step.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    AXES_FIELD_NUMBER: _ClassVar[int]
    TO_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    kind: Step.Kind
    axes: _containers.RepeatedScalarFieldContainer[int]
    to: str
    bytes: int
    seconds: float
    def __init__(self, kind: _Optional[_Union[Step.Kind, str]] = ..., axes: _Optional[_Iterable[int]] = ..., to: _Optional[str] = ..., bytes: _Optional[int] = ..., seconds: _Optional[float] = ...) -> None: ...

class Conversion(_message.Message):
    __slots__ = ("to", "steps", "to_gradient", "from_gradient", "backward_steps")
    FROM_FIELD_NUMBER: _ClassVar[int]
    TO_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    TO_GRADIENT_FIELD_NUMBER: _ClassVar[int]
    FROM_GRADIENT_FIELD_NUMBER: _ClassVar[int]
    BACKWARD_STEPS_FIELD_NUMBER: _ClassVar[int]
    to: str
    steps: _containers.RepeatedCompositeFieldContainer[Step]
    to_gradient: str
    from_gradient: str
    backward_steps: _containers.RepeatedCompositeFieldContainer[Step]
    def __init__(self, to: _Optional[str] = ..., steps: _Optional[_Iterable[_Union[Step, _Mapping]]] = ..., to_gradient: _Optional[str] = ..., from_gradient: _Optional[str] = ..., backward_steps: _Optional[_Iterable[_Union[Step, _Mapping]]] = ..., **kwargs) -> None: ...

class Redistribution(_message.Message):
    __slots__ = ("tensor", "source", "conversion", "consumer", "operand", "overlapped", "gather_again", "recomputed")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    CONVERSION_FIELD_NUMBER: _ClassVar[int]
    CONSUMER_FIELD_NUMBER: _ClassVar[int]
    OPERAND_FIELD_NUMBER: _ClassVar[int]
    OVERLAPPED_FIELD_NUMBER: _ClassVar[int]
    GATHER_AGAIN_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTED_FIELD_NUMBER: _ClassVar[int]
    tensor: int
    source: int
    conversion: int
    consumer: int
    operand: int
    overlapped: bool
    gather_again: bool
    recomputed: bool
    def __init__(self, tensor: _Optional[int] = ..., source: _Optional[int] = ..., conversion: _Optional[int] = ..., consumer: _Optional[int] = ..., operand: _Optional[int] = ..., overlapped: _Optional[bool] = ..., gather_again: _Optional[bool] = ..., recomputed: _Optional[bool] = ...) -> None: ...

class SplitFactor(_message.Message):
    __slots__ = ("size", "axes")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    AXES_FIELD_NUMBER: _ClassVar[int]
    size: _graph_pb2.Size
    axes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, size: _Optional[_Union[_graph_pb2.Size, _Mapping]] = ..., axes: _Optional[_Iterable[int]] = ...) -> None: ...

class Rewrite(_message.Message):
    __slots__ = ("kind", "factors", "argument", "amount", "variant")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNKNOWN: _ClassVar[Rewrite.Kind]
        LOCAL_SHAPE: _ClassVar[Rewrite.Kind]
        SCALE_ARGUMENT: _ClassVar[Rewrite.Kind]
        OFFSET_ARGUMENT: _ClassVar[Rewrite.Kind]
        SLICE_RESULT: _ClassVar[Rewrite.Kind]
        ADD_ONCE: _ClassVar[Rewrite.Kind]
        MEAN: _ClassVar[Rewrite.Kind]
        MASKED_LOOKUP: _ClassVar[Rewrite.Kind]
        RANDOM: _ClassVar[Rewrite.Kind]
        CAUSAL_OFFSET: _ClassVar[Rewrite.Kind]
        SYNC_STATISTICS: _ClassVar[Rewrite.Kind]
        SYNC_SOFTMAX: _ClassVar[Rewrite.Kind]
        SYNC_EXTREME: _ClassVar[Rewrite.Kind]
        CLASS_LOSS: _ClassVar[Rewrite.Kind]
        RESHAPE: _ClassVar[Rewrite.Kind]
        SYNC_MOMENTS: _ClassVar[Rewrite.Kind]
        GROUP_ENDS: _ClassVar[Rewrite.Kind]
    UNKNOWN: Rewrite.Kind
    LOCAL_SHAPE: Rewrite.Kind
    SCALE_ARGUMENT: Rewrite.Kind
    OFFSET_ARGUMENT: Rewrite.Kind
    SLICE_RESULT: Rewrite.Kind
    ADD_ONCE: Rewrite.Kind
    MEAN: Rewrite.Kind
    MASKED_LOOKUP: Rewrite.Kind
    RANDOM: Rewrite.Kind
    CAUSAL_OFFSET: Rewrite.Kind
    SYNC_STATISTICS: Rewrite.Kind
    SYNC_SOFTMAX: Rewrite.Kind
    SYNC_EXTREME: Rewrite.Kind
    CLASS_LOSS: Rewrite.Kind
    RESHAPE: Rewrite.Kind
    SYNC_MOMENTS: Rewrite.Kind
    GROUP_ENDS: Rewrite.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    FACTORS_FIELD_NUMBER: _ClassVar[int]
    ARGUMENT_FIELD_NUMBER: _ClassVar[int]
    AMOUNT_FIELD_NUMBER: _ClassVar[int]
    VARIANT_FIELD_NUMBER: _ClassVar[int]
    kind: Rewrite.Kind
    factors: _containers.RepeatedCompositeFieldContainer[SplitFactor]
    argument: str
    amount: int
    variant: str
    def __init__(self, kind: _Optional[_Union[Rewrite.Kind, str]] = ..., factors: _Optional[_Iterable[_Union[SplitFactor, _Mapping]]] = ..., argument: _Optional[str] = ..., amount: _Optional[int] = ..., variant: _Optional[str] = ...) -> None: ...

class Strategy(_message.Message):
    __slots__ = ("name", "op", "arguments", "inputs", "outputs", "rewrites", "sync", "exchanges", "backward_exchanges", "forward_seconds", "backward_seconds", "output_bytes", "saved_bytes", "grad_enabled", "fallback")
    NAME_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    REWRITES_FIELD_NUMBER: _ClassVar[int]
    SYNC_FIELD_NUMBER: _ClassVar[int]
    EXCHANGES_FIELD_NUMBER: _ClassVar[int]
    BACKWARD_EXCHANGES_FIELD_NUMBER: _ClassVar[int]
    FORWARD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BACKWARD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_BYTES_FIELD_NUMBER: _ClassVar[int]
    SAVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    GRAD_ENABLED_FIELD_NUMBER: _ClassVar[int]
    FALLBACK_FIELD_NUMBER: _ClassVar[int]
    name: str
    op: str
    arguments: _containers.RepeatedCompositeFieldContainer[_graph_pb2.Argument]
    inputs: _containers.RepeatedScalarFieldContainer[str]
    outputs: _containers.RepeatedScalarFieldContainer[str]
    rewrites: _containers.RepeatedCompositeFieldContainer[Rewrite]
    sync: bool
    exchanges: _containers.RepeatedCompositeFieldContainer[Step]
    backward_exchanges: _containers.RepeatedCompositeFieldContainer[Step]
    forward_seconds: float
    backward_seconds: float
    output_bytes: int
    saved_bytes: int
    grad_enabled: bool
    fallback: bool
    def __init__(self, name: _Optional[str] = ..., op: _Optional[str] = ..., arguments: _Optional[_Iterable[_Union[_graph_pb2.Argument, _Mapping]]] = ..., inputs: _Optional[_Iterable[str]] = ..., outputs: _Optional[_Iterable[str]] = ..., rewrites: _Optional[_Iterable[_Union[Rewrite, _Mapping]]] = ..., sync: _Optional[bool] = ..., exchanges: _Optional[_Iterable[_Union[Step, _Mapping]]] = ..., backward_exchanges: _Optional[_Iterable[_Union[Step, _Mapping]]] = ..., forward_seconds: _Optional[float] = ..., backward_seconds: _Optional[float] = ..., output_bytes: _Optional[int] = ..., saved_bytes: _Optional[int] = ..., grad_enabled: _Optional[bool] = ..., fallback: _Optional[bool] = ...) -> None: ...

class TensorType(_message.Message):
    __slots__ = ("shape", "symbolic_shape", "dtype", "requires_grad", "layout", "local_shape", "kind", "stored_dtype", "gradient_layout")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        COMPUTED: _ClassVar[TensorType.Kind]
        INPUT: _ClassVar[TensorType.Kind]
        PARAMETER: _ClassVar[TensorType.Kind]
        BUFFER: _ClassVar[TensorType.Kind]
        CONSTANT: _ClassVar[TensorType.Kind]
    COMPUTED: TensorType.Kind
    INPUT: TensorType.Kind
    PARAMETER: TensorType.Kind
    BUFFER: TensorType.Kind
    CONSTANT: TensorType.Kind
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SYMBOLIC_SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    REQUIRES_GRAD_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    LOCAL_SHAPE_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    STORED_DTYPE_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_LAYOUT_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    symbolic_shape: _containers.RepeatedScalarFieldContainer[str]
    dtype: str
    requires_grad: bool
    layout: str
    local_shape: _containers.RepeatedScalarFieldContainer[int]
    kind: TensorType.Kind
    stored_dtype: str
    gradient_layout: str
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., symbolic_shape: _Optional[_Iterable[str]] = ..., dtype: _Optional[str] = ..., requires_grad: _Optional[bool] = ..., layout: _Optional[str] = ..., local_shape: _Optional[_Iterable[int]] = ..., kind: _Optional[_Union[TensorType.Kind, str]] = ..., stored_dtype: _Optional[str] = ..., gradient_layout: _Optional[str] = ...) -> None: ...

class Operand(_message.Message):
    __slots__ = ("tensor", "redistribution")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    REDISTRIBUTION_FIELD_NUMBER: _ClassVar[int]
    tensor: int
    redistribution: int
    def __init__(self, tensor: _Optional[int] = ..., redistribution: _Optional[int] = ...) -> None: ...

class PlanNode(_message.Message):
    __slots__ = ("strategy", "operands", "outputs", "block", "alternatives")
    STRATEGY_FIELD_NUMBER: _ClassVar[int]
    OPERANDS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    ALTERNATIVES_FIELD_NUMBER: _ClassVar[int]
    strategy: int
    operands: _containers.RepeatedCompositeFieldContainer[Operand]
    outputs: _containers.RepeatedScalarFieldContainer[int]
    block: int
    alternatives: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, strategy: _Optional[int] = ..., operands: _Optional[_Iterable[_Union[Operand, _Mapping]]] = ..., outputs: _Optional[_Iterable[int]] = ..., block: _Optional[int] = ..., alternatives: _Optional[_Iterable[int]] = ...) -> None: ...

class Alternative(_message.Message):
    __slots__ = ("name", "extra_compute_seconds", "extra_traffic_seconds", "extra_bytes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    EXTRA_COMPUTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    EXTRA_TRAFFIC_SECONDS_FIELD_NUMBER: _ClassVar[int]
    EXTRA_BYTES_FIELD_NUMBER: _ClassVar[int]
    name: str
    extra_compute_seconds: float
    extra_traffic_seconds: float
    extra_bytes: int
    def __init__(self, name: _Optional[str] = ..., extra_compute_seconds: _Optional[float] = ..., extra_traffic_seconds: _Optional[float] = ..., extra_bytes: _Optional[int] = ...) -> None: ...

class Write(_message.Message):
    __slots__ = ("target", "source")
    TARGET_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    target: int
    source: Operand
    def __init__(self, target: _Optional[int] = ..., source: _Optional[_Union[Operand, _Mapping]] = ...) -> None: ...

class Memory(_message.Message):
    __slots__ = ("parameters", "gradients", "optimizer", "activations", "temporaries")
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    ACTIVATIONS_FIELD_NUMBER: _ClassVar[int]
    TEMPORARIES_FIELD_NUMBER: _ClassVar[int]
    parameters: int
    gradients: int
    optimizer: int
    activations: int
    temporaries: int
    def __init__(self, parameters: _Optional[int] = ..., gradients: _Optional[int] = ..., optimizer: _Optional[int] = ..., activations: _Optional[int] = ..., temporaries: _Optional[int] = ...) -> None: ...

class Baseline(_message.Message):
    __slots__ = ("name", "step_seconds", "peak_bytes", "fits")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PEAK_BYTES_FIELD_NUMBER: _ClassVar[int]
    FITS_FIELD_NUMBER: _ClassVar[int]
    name: str
    step_seconds: float
    peak_bytes: int
    fits: bool
    def __init__(self, name: _Optional[str] = ..., step_seconds: _Optional[float] = ..., peak_bytes: _Optional[int] = ..., fits: _Optional[bool] = ...) -> None: ...

class AxisTraffic(_message.Message):
    __slots__ = ("bytes", "seconds")
    BYTES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    bytes: int
    seconds: float
    def __init__(self, bytes: _Optional[int] = ..., seconds: _Optional[float] = ...) -> None: ...

class PlanOptions(_message.Message):
    __slots__ = ("memory_bytes", "inference", "pins", "recompute", "gather_again", "microbatches", "parameter_dtype", "compute_dtype", "reduce_dtype", "optimizer", "optimizer_dtype", "baseline", "random_seed", "no_chunks")
    class Pin(_message.Message):
        __slots__ = ("glob", "layout")
        GLOB_FIELD_NUMBER: _ClassVar[int]
        LAYOUT_FIELD_NUMBER: _ClassVar[int]
        glob: str
        layout: str
        def __init__(self, glob: _Optional[str] = ..., layout: _Optional[str] = ...) -> None: ...
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    INFERENCE_FIELD_NUMBER: _ClassVar[int]
    PINS_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTE_FIELD_NUMBER: _ClassVar[int]
    GATHER_AGAIN_FIELD_NUMBER: _ClassVar[int]
    MICROBATCHES_FIELD_NUMBER: _ClassVar[int]
    PARAMETER_DTYPE_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_DTYPE_FIELD_NUMBER: _ClassVar[int]
    REDUCE_DTYPE_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_DTYPE_FIELD_NUMBER: _ClassVar[int]
    BASELINE_FIELD_NUMBER: _ClassVar[int]
    RANDOM_SEED_FIELD_NUMBER: _ClassVar[int]
    NO_CHUNKS_FIELD_NUMBER: _ClassVar[int]
    memory_bytes: int
    inference: bool
    pins: _containers.RepeatedCompositeFieldContainer[PlanOptions.Pin]
    recompute: str
    gather_again: str
    microbatches: int
    parameter_dtype: str
    compute_dtype: str
    reduce_dtype: str
    optimizer: str
    optimizer_dtype: str
    baseline: str
    random_seed: int
    no_chunks: bool
    def __init__(self, memory_bytes: _Optional[int] = ..., inference: _Optional[bool] = ..., pins: _Optional[_Iterable[_Union[PlanOptions.Pin, _Mapping]]] = ..., recompute: _Optional[str] = ..., gather_again: _Optional[str] = ..., microbatches: _Optional[int] = ..., parameter_dtype: _Optional[str] = ..., compute_dtype: _Optional[str] = ..., reduce_dtype: _Optional[str] = ..., optimizer: _Optional[str] = ..., optimizer_dtype: _Optional[str] = ..., baseline: _Optional[str] = ..., random_seed: _Optional[int] = ..., no_chunks: _Optional[bool] = ...) -> None: ...

class PlanNames(_message.Message):
    __slots__ = ("tensors", "targets", "nodes", "node_modules", "modules", "others", "unused", "symbols")
    class Other(_message.Message):
        __slots__ = ("tensor", "name", "target")
        TENSOR_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        TARGET_FIELD_NUMBER: _ClassVar[int]
        tensor: int
        name: str
        target: str
        def __init__(self, tensor: _Optional[int] = ..., name: _Optional[str] = ..., target: _Optional[str] = ...) -> None: ...
    class Unused(_message.Message):
        __slots__ = ("name", "target", "type")
        NAME_FIELD_NUMBER: _ClassVar[int]
        TARGET_FIELD_NUMBER: _ClassVar[int]
        TYPE_FIELD_NUMBER: _ClassVar[int]
        name: str
        target: str
        type: TensorType
        def __init__(self, name: _Optional[str] = ..., target: _Optional[str] = ..., type: _Optional[_Union[TensorType, _Mapping]] = ...) -> None: ...
    class Symbol(_message.Message):
        __slots__ = ("name", "value")
        NAME_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        name: str
        value: int
        def __init__(self, name: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    NODE_MODULES_FIELD_NUMBER: _ClassVar[int]
    MODULES_FIELD_NUMBER: _ClassVar[int]
    OTHERS_FIELD_NUMBER: _ClassVar[int]
    UNUSED_FIELD_NUMBER: _ClassVar[int]
    SYMBOLS_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedScalarFieldContainer[str]
    targets: _containers.RepeatedScalarFieldContainer[str]
    nodes: _containers.RepeatedScalarFieldContainer[str]
    node_modules: _containers.RepeatedScalarFieldContainer[int]
    modules: _containers.RepeatedScalarFieldContainer[str]
    others: _containers.RepeatedCompositeFieldContainer[PlanNames.Other]
    unused: _containers.RepeatedCompositeFieldContainer[PlanNames.Unused]
    symbols: _containers.RepeatedCompositeFieldContainer[PlanNames.Symbol]
    def __init__(self, tensors: _Optional[_Iterable[str]] = ..., targets: _Optional[_Iterable[str]] = ..., nodes: _Optional[_Iterable[str]] = ..., node_modules: _Optional[_Iterable[int]] = ..., modules: _Optional[_Iterable[str]] = ..., others: _Optional[_Iterable[_Union[PlanNames.Other, _Mapping]]] = ..., unused: _Optional[_Iterable[_Union[PlanNames.Unused, _Mapping]]] = ..., symbols: _Optional[_Iterable[_Union[PlanNames.Symbol, _Mapping]]] = ...) -> None: ...

class Plan(_message.Message):
    __slots__ = ("format_version", "key", "mesh", "cluster", "options", "names", "tensors", "types", "nodes", "strategies", "redistributions", "conversions", "inputs", "outputs", "writes", "recomputed_blocks", "guards", "chunking", "step_seconds", "lower_bound_seconds", "compute_seconds", "exposed_traffic_seconds", "peak_bytes", "memory_at_peak", "memory_timeline", "flops", "traffic", "traffic_bytes", "baselines", "alternatives", "cut_short")
    FORMAT_VERSION_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    MESH_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    TYPES_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    STRATEGIES_FIELD_NUMBER: _ClassVar[int]
    REDISTRIBUTIONS_FIELD_NUMBER: _ClassVar[int]
    CONVERSIONS_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    WRITES_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    GUARDS_FIELD_NUMBER: _ClassVar[int]
    CHUNKING_FIELD_NUMBER: _ClassVar[int]
    STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LOWER_BOUND_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    EXPOSED_TRAFFIC_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PEAK_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_AT_PEAK_FIELD_NUMBER: _ClassVar[int]
    MEMORY_TIMELINE_FIELD_NUMBER: _ClassVar[int]
    FLOPS_FIELD_NUMBER: _ClassVar[int]
    TRAFFIC_FIELD_NUMBER: _ClassVar[int]
    TRAFFIC_BYTES_FIELD_NUMBER: _ClassVar[int]
    BASELINES_FIELD_NUMBER: _ClassVar[int]
    ALTERNATIVES_FIELD_NUMBER: _ClassVar[int]
    CUT_SHORT_FIELD_NUMBER: _ClassVar[int]
    format_version: int
    key: str
    mesh: _containers.RepeatedScalarFieldContainer[int]
    cluster: _cluster_pb2.Cluster
    options: PlanOptions
    names: PlanNames
    tensors: _containers.RepeatedScalarFieldContainer[int]
    types: _containers.RepeatedCompositeFieldContainer[TensorType]
    nodes: _containers.RepeatedCompositeFieldContainer[PlanNode]
    strategies: _containers.RepeatedCompositeFieldContainer[Strategy]
    redistributions: _containers.RepeatedCompositeFieldContainer[Redistribution]
    conversions: _containers.RepeatedCompositeFieldContainer[Conversion]
    inputs: _containers.RepeatedScalarFieldContainer[int]
    outputs: _containers.RepeatedCompositeFieldContainer[Operand]
    writes: _containers.RepeatedCompositeFieldContainer[Write]
    recomputed_blocks: _containers.RepeatedScalarFieldContainer[int]
    guards: _containers.RepeatedScalarFieldContainer[str]
    chunking: _chunk_pb2.Chunking
    step_seconds: float
    lower_bound_seconds: float
    compute_seconds: float
    exposed_traffic_seconds: float
    peak_bytes: int
    memory_at_peak: Memory
    memory_timeline: _containers.RepeatedCompositeFieldContainer[Memory]
    flops: float
    traffic: _containers.RepeatedCompositeFieldContainer[AxisTraffic]
    traffic_bytes: int
    baselines: _containers.RepeatedCompositeFieldContainer[Baseline]
    alternatives: _containers.RepeatedCompositeFieldContainer[Alternative]
    cut_short: bool
    def __init__(self, format_version: _Optional[int] = ..., key: _Optional[str] = ..., mesh: _Optional[_Iterable[int]] = ..., cluster: _Optional[_Union[_cluster_pb2.Cluster, _Mapping]] = ..., options: _Optional[_Union[PlanOptions, _Mapping]] = ..., names: _Optional[_Union[PlanNames, _Mapping]] = ..., tensors: _Optional[_Iterable[int]] = ..., types: _Optional[_Iterable[_Union[TensorType, _Mapping]]] = ..., nodes: _Optional[_Iterable[_Union[PlanNode, _Mapping]]] = ..., strategies: _Optional[_Iterable[_Union[Strategy, _Mapping]]] = ..., redistributions: _Optional[_Iterable[_Union[Redistribution, _Mapping]]] = ..., conversions: _Optional[_Iterable[_Union[Conversion, _Mapping]]] = ..., inputs: _Optional[_Iterable[int]] = ..., outputs: _Optional[_Iterable[_Union[Operand, _Mapping]]] = ..., writes: _Optional[_Iterable[_Union[Write, _Mapping]]] = ..., recomputed_blocks: _Optional[_Iterable[int]] = ..., guards: _Optional[_Iterable[str]] = ..., chunking: _Optional[_Union[_chunk_pb2.Chunking, _Mapping]] = ..., step_seconds: _Optional[float] = ..., lower_bound_seconds: _Optional[float] = ..., compute_seconds: _Optional[float] = ..., exposed_traffic_seconds: _Optional[float] = ..., peak_bytes: _Optional[int] = ..., memory_at_peak: _Optional[_Union[Memory, _Mapping]] = ..., memory_timeline: _Optional[_Iterable[_Union[Memory, _Mapping]]] = ..., flops: _Optional[float] = ..., traffic: _Optional[_Iterable[_Union[AxisTraffic, _Mapping]]] = ..., traffic_bytes: _Optional[int] = ..., baselines: _Optional[_Iterable[_Union[Baseline, _Mapping]]] = ..., alternatives: _Optional[_Iterable[_Union[Alternative, _Mapping]]] = ..., cut_short: _Optional[bool] = ...) -> None: ...

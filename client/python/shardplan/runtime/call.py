"""One op of a plan, as one rank calls it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from shardplan.errors import ShardplanError
from shardplan.layout import Layout, Position, Shape
from shardplan.sizes import evaluate
from shardplan.transport import Transport
from shardplan.v1 import graph_pb2, plan_pb2

# (tensor, mesh axes, "sum" | "max" | "min") -> a new tensor, without a gradient.
AllReduce = Callable[[torch.Tensor, Sequence[int], str], torch.Tensor]
# By name; those without a name, by position.
Arguments = dict[Any, Any]
Kernel = Callable[[Arguments], Any]

# Of the plans' ops that PyTorch's dispatcher does not know. Their modules add them.
OWN_KERNELS: dict[str, Callable[[plan_pb2.Strategy], Kernel]] = {}

# A shard's strides are not those that the export saw, and in a functional graph a copy will do.
_VIEWS_THAT_NEED_STRIDES = {"aten.view.default", "aten._unsafe_view.default"}
# Only these have a derivative.
_IN_PLACE_TWINS = {
    "aten.copy.default": "aten.copy_.default",
    "aten.normal_functional.default": "aten.normal_.default",
    "aten.bernoulli.p": "aten.bernoulli_.float",
}


@dataclass
class Rank:
    """What an op needs to know of the rank that runs it."""

    position: Position
    all_reduce: AllReduce
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    symbols: Mapping[str, int] = field(default_factory=dict)
    # For the op about to run, if it draws random numbers. The same on every rank.
    # None leaves the generator as it is: on one device, and while only shapes are traced.
    seed: int | None = 0
    # For ops that move more than sums.
    transport: Transport | None = None


@dataclass(frozen=True)
class OperandIndex:
    index: int


@dataclass
class Call:
    """A strategy on a rank. Rewrites change its arguments, or wrap or replace its kernel."""

    strategy: plan_pb2.Strategy
    rank: Rank
    # Of the whole tensors.
    input_shapes: Sequence[Shape]
    output_shapes: Sequence[Shape]
    arguments: Arguments = field(init=False)
    kernel: Kernel = field(init=False)

    def __post_init__(self) -> None:
        self.arguments = {
            argument.name or index: self._argument_value(argument)
            for index, argument in enumerate(self.strategy.arguments)
        }
        # Gradients travel as dense tensors.
        self.arguments |= dict.fromkeys(self.arguments.keys() & {"sparse", "sparse_grad"}, False)
        own = OWN_KERNELS.get(self.strategy.op)
        self.kernel = own(self.strategy) if own else _kernel(self.strategy.op, self.arguments)

    def input_layout(self, operand: int) -> Layout:
        return Layout.parse(self.strategy.inputs[operand])

    def output_layout(self, output: int) -> Layout:
        return Layout.parse(self.strategy.outputs[output])

    def local_output_shape(self, output: int) -> Shape:
        return self.output_layout(output).local_shape(
            self.output_shapes[output], self.rank.position
        )

    def first_operand(self, arguments: Arguments) -> torch.Tensor:
        """Operand 0, which schemas call by several names."""
        name = next(name for name, value in self.arguments.items() if value == OperandIndex(0))
        tensor: torch.Tensor = arguments[name]
        return tensor

    def _argument_value(self, argument: graph_pb2.Argument) -> Any:
        if argument.WhichOneof("kind") == "list":
            return [self._item_value(item) for item in argument.list.items]
        return self._item_value(argument.item)

    def _item_value(self, item: graph_pb2.Item) -> Any:
        match kind := item.WhichOneof("kind"):
            case None | "none":
                return None
            case "flag" | "integer" | "real" | "text":
                return getattr(item, kind)
            case "dtype" | "layout" | "memory_format":
                return getattr(torch, getattr(item, kind))
            case "device":
                return self.rank.device
            case "operand":
                return OperandIndex(item.operand)
            case "expression":
                return evaluate(item.expression, self.rank.symbols)
        raise ShardplanError(f"{self.strategy.op}: cannot run with an argument of kind {kind}")


def find_op(name: str) -> Any:
    try:
        namespace, packet, overload = name.split(".")
        return getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    except (AttributeError, ValueError):
        raise ShardplanError(
            f"the plan calls {name}, which this process lacks; import the module that defines it"
        ) from None


def _kernel(name: str, arguments: Arguments) -> Kernel:
    if name in _VIEWS_THAT_NEED_STRIDES:
        return lambda given: given["self"].reshape(given["size"])
    if name == "aten.dropout.default" and arguments["train"] and 0 < arguments["p"] < 1:
        # It saves a mask of bytes on every device; on CPU, dropout's has the input's dtype.
        return lambda given: torch.native_dropout(given["input"], given["p"], True)[0]
    if name in _IN_PLACE_TWINS:
        write = find_op(_IN_PLACE_TWINS[name])
        return lambda given: write(**given | {"self": given["self"].clone()})
    if name == "aten.view_as.default":
        return lambda given: given["self"].reshape_as(given["other"])
    op = find_op(name)
    if name == "aten.native_group_norm.default":  # it refuses a shard that is a view
        return lambda given: op(**given | {"input": given["input"].contiguous()})
    if name == "aten._scaled_mm.default":  # CUDA wants rows, then columns
        return lambda given: op(
            **given | {"self": given["self"].contiguous(), "mat2": given["mat2"].mT.contiguous().mT}
        )
    if name == "aten._scaled_dot_product_cudnn_attention.default":  # or a result is missing
        return lambda given: op(**given | {"compute_log_sumexp": True})
    return PlainKernel(op, [key for key in arguments if isinstance(key, int)])


@dataclass(frozen=True)
class PlainKernel:
    """The op itself, on the arguments as they are."""

    op: Any
    # Those of the arguments that have no name.
    positions: list[int]

    def __call__(self, given: Arguments) -> Any:
        return self.op(*[given.pop(position) for position in self.positions], **given)

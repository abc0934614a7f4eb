"""An ExportedProgram as a Graph message, with the names that torch.export.save would give."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node

from shardplan.errors import InputError
from shardplan.v1 import graph_pb2

_INPUT_KINDS = {
    InputKind.USER_INPUT: graph_pb2.Input.USER,
    InputKind.PARAMETER: graph_pb2.Input.PARAMETER,
    InputKind.BUFFER: graph_pb2.Input.BUFFER,
    InputKind.CONSTANT_TENSOR: graph_pb2.Input.CONSTANT,
}
Sizes = Sequence[int | torch.SymInt]
UNBOUNDED = -(2**63)
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


def graph_message(program: ExportedProgram) -> graph_pb2.Graph:
    graph = graph_pb2.Graph(ties_known=True)
    _add_body(graph, program.graph_module)
    _describe_inputs(graph.bodies[0], program)
    _set_mutations_aside(graph, program)
    _add_symbols(graph, program)
    return graph


def op_name(target: Any) -> str:
    """Such as "aten.linear.default", "higher_order.cond" or "_operator.mul"."""
    if isinstance(target, torch._ops.OpOverload):
        return str(target)
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    return f"{target.__module__}.{target.__name__}"


def _add_body(graph: graph_pb2.Graph, module: GraphModule) -> int:
    index = len(graph.bodies)
    body = graph.bodies.add()
    for node in module.graph.nodes:
        if node.op == "placeholder":
            body.inputs.add(name=node.name)
        elif node.op == "call_function" and node.target is not operator.getitem:
            _add_node(graph, body.nodes.add(), node)
        elif node.op == "output":
            (results,) = node.args
            for result in results if isinstance(results, Sequence) else [results]:
                _set_item(graph, body.outputs.add(), result, node)
    return index


def _add_node(graph: graph_pb2.Graph, message: graph_pb2.Node, node: Node) -> None:
    message.name = node.name
    message.op = op_name(node.target)
    modules = list((node.meta.get("nn_module_stack") or {}).values())
    message.module = modules[-1][0] if modules else ""
    schema = getattr(node.target, "_schema", None)
    names = [argument.name for argument in schema.arguments] if schema else [""] * len(node.args)
    for name, value in [*zip(names, node.args, strict=False), *node.kwargs.items()]:
        argument = message.arguments.add(name=name)
        if isinstance(value, list | tuple):
            argument.list.SetInParent()
            for item in value:
                _set_item(graph, argument.list.items.add(), item, node)
        else:
            _set_item(graph, argument.item, value, node)
    if node.meta.get("val") is not None:
        _add_results(message, node, node.name, node.meta["val"])


def _add_results(message: graph_pb2.Node, node: Node | None, name: str, value: Any) -> None:
    """A result of several is named after the getitem node that takes it out."""
    if isinstance(value, list | tuple):
        users = node.users if node else ()
        takers = {user.args[1]: user for user in users if user.target is operator.getitem}
        for index, item in enumerate(value):
            taker = takers.get(index)
            _add_results(message, taker, taker.name if taker else f"{name}_unused_{index}", item)
    elif isinstance(value, torch.Tensor):
        _set_meta_of(message.results.add(name=name).meta, value, requires_grad=False)
    elif isinstance(value, _NUMBERS):
        result = message.results.add(name=name, is_scalar=True)
        if isinstance(value, int | torch.SymInt) and not isinstance(value, bool):
            _set_size(result.scalar, value)
    else:
        message.results.add()


def set_plain_item(item: graph_pb2.Item, value: Any) -> bool:
    """False if the value is no constant that a graph can hold."""
    match value:
        case None:
            item.none = True
        case bool():
            item.flag = value
        case int():
            item.integer = value
        case float():
            item.real = value
        case str():
            item.text = value
        case torch.device():
            item.device = str(value)
        case torch.dtype() | torch.layout() | torch.memory_format():
            setattr(item, type(value).__name__, str(value).removeprefix("torch."))
        case _:
            return False
    return True


def _set_item(graph: graph_pb2.Graph, item: graph_pb2.Item, value: Any, user: Node) -> None:
    if set_plain_item(item, value):
        return
    match value:
        case Node(op="get_attr") if isinstance(_attribute(value), GraphModule):
            item.body = _add_body(graph, _attribute(value))
        case Node() if isinstance(value.meta.get("val"), torch.Tensor):
            item.tensor = value.name
        case Node() if isinstance(value.meta.get("val"), torch.SymInt) or (
            value.op != "placeholder" and isinstance(value.meta.get("val"), _NUMBERS)
        ):
            item.scalar = value.name
        case Node() if isinstance(value.meta.get("val"), int | float | str | None):
            _set_item(graph, item, value.meta.get("val"), user)
        case _:
            raise InputError(f"node '{user.name}': cannot plan an argument such as {value!r}")


def _attribute(node: Node) -> Any:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def _set_size(size: graph_pb2.Size, value: int | torch.SymInt) -> None:
    expression = value.node.expr if isinstance(value, torch.SymInt) else sympy.Integer(value)
    if expression.is_number:
        size.value = int(expression)
    else:
        size.expression = sympy.srepr(expression)


def _set_meta_of(meta: graph_pb2.TensorMeta, tensor: torch.Tensor, requires_grad: bool) -> None:
    strides = tensor.stride() if tensor.layout == torch.strided else None
    set_meta(meta, tensor.dtype, tensor.shape, strides)
    meta.requires_grad = requires_grad


def set_meta(
    meta: graph_pb2.TensorMeta, dtype: torch.dtype, shape: Sizes, strides: Sizes | None
) -> None:
    meta.dtype = str(dtype).removeprefix("torch.")
    for size in shape:
        if isinstance(size, int):
            meta.shape.add(value=size)
        else:
            _set_size(meta.shape.add(), size)
    meta.strides = graph_pb2.TensorMeta.UNKNOWN if strides is None else _strides(shape, strides)


def _strides(shape: Sizes, steps: Sizes) -> graph_pb2.TensorMeta.Strides:
    """Whether it is contiguous at the example's sizes. Asking torch would record guards."""
    numbers = [n if isinstance(n, int) else n.node.hint for n in (*shape, *steps)]
    if None in numbers:
        return graph_pb2.TensorMeta.UNKNOWN
    sizes, strides = numbers[: len(shape)], numbers[len(shape) :]
    dense = 0 in sizes or all(
        sizes[dim] == 1 or strides[dim] == math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))
    )
    return graph_pb2.TensorMeta.CONTIGUOUS if dense else graph_pb2.TensorMeta.OTHER


def _describe_inputs(body: graph_pb2.Body, program: ExportedProgram) -> None:
    placeholders = program.graph.find_nodes(op="placeholder")
    specs = program.graph_signature.input_specs
    state = {**program.constants, **program.state_dict}
    first_name_of: dict[int, str] = {}
    for message, node, spec in zip(body.inputs, placeholders, specs, strict=True):
        if spec.kind not in _INPUT_KINDS:
            raise InputError(f"input '{node.name}': cannot plan a {spec.kind.name.lower()}")
        message.kind = _INPUT_KINDS[spec.kind]
        message.target = spec.target or ""
        value = node.meta.get("val")
        if isinstance(value, torch.Tensor):
            _set_meta_of(message.meta, value, value.requires_grad)
        elif isinstance(value, int | torch.SymInt) and not isinstance(value, bool):
            _set_size(message.scalar, value)
        if spec.target in state:
            first = first_name_of.setdefault(id(state[spec.target]), node.name)
            message.tied_to = first if first != node.name else ""


def _set_mutations_aside(graph: graph_pb2.Graph, program: ExportedProgram) -> None:
    """A functionalised export returns what it writes along with the user's results."""
    body = graph.bodies[0]
    placeholder_of = {message.target: message.name for message in body.inputs}
    for index, spec in reversed(list(enumerate(program.graph_signature.output_specs))):
        if spec.kind == OutputKind.USER_OUTPUT:
            continue
        if not spec.kind.name.endswith("MUTATION") or spec.target is None:
            raise InputError(f"cannot plan a graph that returns a {spec.kind.name.lower()}")
        written = placeholder_of.get(spec.target, spec.target)
        graph.mutations.insert(0, graph_pb2.Mutation(input=written, value=spec.arg.name))
        del body.outputs[index]


def _add_symbols(graph: graph_pb2.Graph, program: ExportedProgram) -> None:
    """Ranges and example values, each by expression. The daemon solves for the symbols."""
    for expression, bounds in program.range_constraints.items():
        if bounds.is_int:
            message = graph.symbols.add(name=str(expression), min=UNBOUNDED)
            if bounds.lower.is_Integer:
                message.min = int(bounds.lower)
            if bounds.upper.is_Integer:
                message.max = int(bounds.upper)
    for node in program.graph.find_nodes(op="placeholder"):
        value = node.meta.get("val")
        for size in value.shape if isinstance(value, torch.Tensor) else [value]:
            if isinstance(size, torch.SymInt) and not size.node.expr.is_number:
                graph.symbols.add(name=str(size.node.expr), min=UNBOUNDED, hint=size.node.hint)

"""Any fx.GraphModule as the partitioner sees it: what each node reads, may write and may alias.

Where PyTorch does not say, a node is taken to do the most that it could.
"""

import inspect
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import fx, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

from shardplan.graph import op_name
from shardplan.v1 import analysis_pb2, graph_pb2

_UNKNOWN = object()
_CALLS = ("call_function", "call_method", "call_module")
_PLAIN_MODULES = ("_operator", "math", "torch.nn.functional", "torch.functional")
_ATEN_NAMES = {
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "and_": "bitwise_and",
    "or_": "bitwise_or",
    "xor": "bitwise_xor",
    "invert": "bitwise_not",
    "not_": "logical_not",
}
# Norms write these, although their schemas do not say so.
_QUIET_WRITES = ("running_mean", "running_var")


def _is_plain(function: Any) -> bool:
    """Whether it is one of PyTorch's or Python's own functions on tensors and numbers."""
    name = getattr(function, "__name__", "")
    holders = torch._C._VariableFunctions, torch._C._nn, torch._C._linalg, torch._C._special  # type: ignore[attr-defined]
    return (
        function is getattr
        or getattr(function, "__module__", None) in _PLAIN_MODULES
        or any(getattr(holder, name, None) is function for holder in holders)
    )


def _aten_name(name: str) -> str | None:
    return f"aten.{name}.default" if hasattr(torch.ops.aten, name) else None


def _python_stem(function: Any) -> str:
    """ATen's name for it: "add_" for operator.iadd."""
    name: str = function.__name__
    if getattr(function, "__module__", None) != "_operator":
        return name
    if name.startswith("i") and hasattr(operator, f"__{name[1:]}__"):
        return _ATEN_NAMES.get(name[1:], _ATEN_NAMES.get(f"{name[1:]}_", name[1:])) + "_"
    return _ATEN_NAMES.get(name, name)


def function_name(function: Any) -> str:
    """torch.add and operator.add go by ATen's name, so that one list of ops serves any graph."""
    if isinstance(function, torch._ops.OpOverloadPacket):
        return str(function)
    if isinstance(function, torch._ops.OperatorBase):
        return op_name(function)
    own = f"{function.__module__}.{getattr(function, '__name__', type(function).__name__)}"
    return (_is_plain(function) and _aten_name(_python_stem(function))) or own


def _example(node: fx.Node) -> Any:
    return node.meta.get("val", node.meta.get("example_value", _UNKNOWN))


def _storages(value: Any) -> set[StorageWeakRef] | None:
    """None if it cannot be told."""
    tensors = [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]
    if value is _UNKNOWN or any(
        tensor.layout != torch.strided or hasattr(tensor, "__tensor_flatten__")
        for tensor in tensors
    ):
        return None
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors}


def _nodes_in(value: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(value, found.append)
    return found


def _written_by_schema(node: fx.Node, schemas: Iterable[torch.FunctionSchema]) -> Iterator[Any]:
    for schema in schemas:
        positional = [argument.name for argument in schema.arguments if not argument.kwarg_only]
        given = {**dict(zip(positional, node.args, strict=False)), **node.kwargs}
        for argument in schema.arguments:
            if (
                argument.alias_info and argument.alias_info.is_write
            ) or argument.name in _QUIET_WRITES:
                yield given.get(argument.name)


def _written_by_name(node: fx.Node, stem: str) -> Iterator[Any]:
    given = dict(node.kwargs)
    if inspect.isfunction(node.target):
        given.update(zip(inspect.signature(node.target).parameters, node.args, strict=False))
    is_python_operator = getattr(node.target, "__module__", None) == "_operator"
    in_place = stem.endswith("_") and not (is_python_operator and stem == "is_")
    if in_place or stem in ("setitem", "delitem") or given.get("inplace"):
        yield node.args[0] if node.args else node.all_input_nodes
    if "batch_norm" in stem or "instance_norm" in stem or given.get("max_norm") is not None:
        yield node.all_input_nodes
    yield given.get("out")


def _written_by_function(node: fx.Node) -> list[fx.Node] | None:
    """None if it may do anything."""
    target: Any = node.target
    if node.op == "call_method":
        is_plain = hasattr(torch.Tensor, target) and target not in ("backward", "register_hook")
        return _nodes_in(list(_written_by_name(node, target))) if is_plain else None
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        if isinstance(target, torch._ops.OpOverload):
            schemas = [target._schema]
        else:
            schemas = list(target._schemas.values())
        written = _nodes_in(list(_written_by_schema(node, schemas)))
        is_for_its_effect = not written and not schemas[0].returns
        return None if is_for_its_effect and not str(target).startswith("aten.") else written
    return (
        _nodes_in(list(_written_by_name(node, _python_stem(target)))) if _is_plain(target) else None
    )


def _is_plain_module(module: nn.Module) -> bool:
    return all(
        type(each).__module__.startswith("torch.nn.modules.")
        and not (each._forward_hooks or each._forward_pre_hooks)
        for each in module.modules()
    )


def result_takers(node: fx.Node) -> list[fx.Node]:
    """The getitems that take a call's results apart, and so stay with it."""
    if node.op not in _CALLS or isinstance(_example(node), torch.Tensor):
        return []
    takers = [
        user
        for user in node.users
        if user.target is operator.getitem and isinstance(user.args[1], int)
    ]
    if len(takers) < len(node.users) and _example(node) is _UNKNOWN:
        return []
    return [found for taker in takers for found in (taker, *result_takers(taker))]


class Dataflow:
    """Fills in a request's graph and effects. `nodes` are the graph's nodes, in its order."""

    def __init__(self, module: fx.GraphModule, request: analysis_pb2.PartitionRequest) -> None:
        self.nodes: list[fx.Node] = []
        self._module, self._request = module, request
        self._body = request.graph.bodies.add()
        self._first_with: dict[StorageWeakRef, str] = {}
        self._state_names: dict[int, str] = {}
        entering = [node for node in module.graph.nodes if node.op in ("placeholder", "get_attr")]
        # Without examples, the caller may pass any tensor for any argument.
        self._all_may_alias = any(
            found is None or len(found) > 1
            for found in map(_storages, map(self._value_of, entering))
        )
        for node in entering:
            self._add_input(node.name, self._value_of(node))
        taken: set[fx.Node] = set()
        for node in module.graph.nodes:
            if node.op in _CALLS and node not in taken:
                taken.update(result_takers(node))
                self._add_node(node)
            elif node.op == "output":
                self._body.outputs.extend(
                    graph_pb2.Item(tensor=n.name) for n in node.all_input_nodes
                )

    def _value_of(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            return operator.attrgetter(str(node.target))(self._module)
        return _example(node)

    def _add_input(self, name: str, value: Any) -> None:
        message = self._body.inputs.add(name=name)
        if isinstance(value, torch.Tensor):
            message.meta.dtype = str(value.dtype).removeprefix("torch.")
        storages = _storages(value) or set()
        first = self._body.inputs[0].name if self._all_may_alias else name
        for storage in () if self._all_may_alias else storages:
            first = self._first_with.setdefault(storage, name)
        message.tied_to = first if first != name else ""

    def _state_of(self, tensors: Iterable[torch.Tensor]) -> list[str]:
        names = []
        for tensor in tensors:
            if id(tensor) not in self._state_names:
                self._state_names[id(tensor)] = f"state {len(self._state_names)}"
                self._add_input(self._state_names[id(tensor)], tensor)
            names.append(self._state_names[id(tensor)])
        return names

    def _describe_module(self, node: fx.Node) -> tuple[str, list[str], list[str] | None]:
        called = self._module.get_submodule(str(node.target))
        buffers, parameters = self._state_of(called.buffers()), self._state_of(called.parameters())
        written = list(buffers)
        if any(getattr(each, "inplace", False) for each in called.modules()):
            written += [operand.name for operand in node.all_input_nodes]
        if any(getattr(each, "max_norm", None) is not None for each in called.modules()):
            written += parameters
        name = f"nn.{type(called).__name__}"
        return name, buffers + parameters, written if _is_plain_module(called) else None

    def _describe(self, node: fx.Node) -> tuple[str, list[str], list[str] | None]:
        """Its op, the state that it reads, and what it may write: None for anything."""
        if node.op == "call_module":
            return self._describe_module(node)
        written = _written_by_function(node)
        if node.op == "call_method":
            name = _aten_name(str(node.target)) or f"Tensor.{node.target}"
        else:
            name = function_name(node.target)
        return name, [], None if written is None else [operand.name for operand in written]

    def _add_node(self, node: fx.Node) -> None:
        op, state, written = self._describe(node)
        message = self._body.nodes.add(name=node.name, op=op)
        effects = self._request.effects.add(is_barrier=written is None)
        # Dropout that is off returns its operand, but its example is a copy.
        results = None if "dropout" in op.lower() else _storages(_example(node))
        operands = {n.name: _storages(_example(n)) for n in node.all_input_nodes}
        for index, name in enumerate([*operands, *state]):
            message.arguments.add().item.tensor = name
            if written is None or name in written:
                effects.written.append(index)
            own = operands.get(name, set())
            if written is None or (
                name in operands and (results is None or own is None or own & results)
            ):
                effects.aliased.append(index)
        for result in (node, *result_takers(node)):
            value = _example(result)
            is_tensor = isinstance(value, torch.Tensor)
            listed = message.results.add(
                name=result.name, is_scalar=not is_tensor and value is not _UNKNOWN
            )
            if is_tensor:
                listed.meta.dtype = str(value.dtype).removeprefix("torch.")
        self.nodes.append(node)

"""Fuses the nodes that a backend supports into submodules. See docs/partitioning.md."""

import functools
import itertools
import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.fx.passes.operator_support import OperatorSupportBase

from shardplan import daemon
from shardplan.errors import InputError, ShardplanError
from shardplan.fx_dataflow import Dataflow, function_name, result_takers
from shardplan.graph import graph_message, op_name
from shardplan.v1 import analysis_pb2

# Names such as "aten.add" or "aten.add:float16", or the ops themselves.
Ops = str | Iterable[Any]


def partition(
    program: ExportedProgram | fx.GraphModule,
    supported: Ops | OperatorSupportBase | None = None,
    unsupported: Ops | None = None,
    *,
    mask: Callable[[fx.Node], bool] | None = None,
    allow_single_node: bool = False,
    single_node_ops: Ops = (),
    non_compute_ops: Ops = (),
    trim: bool = False,
    server: str | None = None,
) -> fx.GraphModule:
    """A module that computes the same, with each partition as a submodule: fused_0, fused_1, ...

    A node is supported if it passes each of `supported`, `unsupported` and `mask` that is given.
    `program` is left as it is, and shares its parameters with the result.
    """
    request = analysis_pb2.PartitionRequest(allow_single_node=allow_single_node, trim=trim)
    if isinstance(program, ExportedProgram):
        nodes = [node for node in program.graph.nodes if _is_call(node)]
        request.graph.CopyFrom(graph_message(program))
        owner, name_of = program.graph_module, _op_name
    elif isinstance(program, fx.GraphModule):
        nodes = Dataflow(program, request).nodes
        owner, name_of = program, _packet_name
    else:
        raise InputError(
            f"expected an ExportedProgram or an fx.GraphModule, not {type(program).__name__}; "
            "use torch.export.export or torch.fx.symbolic_trace"
        )
    tests = [mask] if mask is not None else []
    if isinstance(supported, OperatorSupportBase):
        tests.append(functools.partial(supported.is_node_supported, dict(owner.named_modules())))
    elif supported is not None:
        request.supported.extend(_names(supported, name_of))
        tests = tests if request.supported else [lambda _: False]
    request.unsupported.extend(_names(unsupported, name_of))
    request.single_node_ops.extend(_names(single_node_ops, name_of))
    request.non_compute_ops.extend(_names(non_compute_ops, name_of))
    if tests:
        request.mask.extend(all(test(node) for test in tests) for node in nodes)

    response = daemon.call("Analysis/Partition", request, analysis_pb2.PartitionResponse, server)
    if request.effects and not response.knows_effects:
        raise ShardplanError("this daemon partitions only an ExportedProgram; upgrade it")
    for warning in response.warnings:
        warnings.warn(f"shardplan: {warning}", stacklevel=2)
    order = [(nodes[n].name, response.node_partitions[n]) for n in response.order]
    if isinstance(program, ExportedProgram):
        module = program.module(check_guards=False)
        _fuse(module, order, _result_takers)
    else:
        module = fx.GraphModule(program, deepcopy(program.graph))
        _fuse(module, order, result_takers)
        module.delete_all_unused_submodules()
    return module


def _names(ops: Ops | None, name_of: Callable[[Any], str]) -> list[str]:
    if isinstance(ops, str):
        return [name for name in ops.split(",") if name.strip()]
    listed = ops if isinstance(ops, Iterable) and not callable(ops) else [ops] if ops else []
    return [op if isinstance(op, str) else name_of(op) for op in listed]


def _op_name(op: Any) -> str:
    return str(op) if isinstance(op, torch._ops.OpOverloadPacket) else op_name(op)


def _packet_name(op: Any) -> str:
    """A Python function stands for all overloads."""
    if isinstance(op, type) and issubclass(op, torch.nn.Module):
        return f"nn.{op.__name__}"
    name = function_name(op)
    return name if isinstance(op, torch._ops.OpOverload) else name.removesuffix(".default")


def _is_call(node: fx.Node) -> bool:
    return node.op == "call_function" and node.target is not operator.getitem


def _result_takers(node: fx.Node) -> list[fx.Node]:
    """In an export, every getitem takes a node's results apart."""
    takers = [user for user in node.users if user.target is operator.getitem]
    return [found for taker in takers for found in (taker, *_result_takers(taker))]


def _fuse(
    module: fx.GraphModule,
    order: Sequence[tuple[str, int]],
    takers_of: Callable[[fx.Node], list[fx.Node]],
) -> None:
    """`order` has each node's name and partition, or -1."""
    by_name = {node.name: node for node in module.graph.nodes}
    graph = fx.Graph()
    graph.set_codegen(module.graph._codegen)
    copies: dict[fx.Node, fx.Node] = {}
    moved: set[fx.Node] = set()
    placed = {name for name, _ in order}

    def copy(node: fx.Node) -> fx.Node:
        """An attribute is fetched where it is first needed."""
        if node not in copies:
            copies[node] = graph.node_copy(node, operand)
        return copies[node]

    def operand(node: fx.Node) -> fx.Node:
        if node not in copies and node.name in placed:
            raise ShardplanError(f"the daemon's order reads {node.name!r} before it is computed")
        return copy(node)

    for node in module.graph.find_nodes(op="placeholder"):
        copy(node)
    for number, group in itertools.groupby(order, key=operator.itemgetter(1)):
        members = [
            member for name, _ in group for member in (by_name[name], *takers_of(by_name[name]))
        ]
        if number < 0:
            for member in members:
                copy(member)
            continue
        submodule, inputs, outputs = _extract(module, members)
        name = f"fused_{number}"
        while hasattr(module, name):
            name += "_"
        module.add_module(name, submodule)
        call = graph.call_module(name, tuple(map(operand, inputs)))
        for index, output in enumerate(outputs):
            copies[output] = graph.create_node(
                "call_function", operator.getitem, (call, index), name=output.name
            )
            copies[output].meta = dict(output.meta)
        moved.update(members)
    # What is left writes buffers back and returns.
    for node in module.graph.nodes:
        if node not in moved and node.op != "get_attr":
            copy(node)
    fetched = {node.target for node in graph.find_nodes(op="get_attr")}
    for node in module.graph.nodes:
        if _is_subgraph(module, node) and node.target not in fetched:
            module.delete_submodule(str(node.target))
    module.graph = graph


def _is_subgraph(module: fx.GraphModule, node: fx.Node) -> bool:
    return node.op == "get_attr" and isinstance(
        getattr(module, str(node.target), None), fx.GraphModule
    )


def _extract(
    module: fx.GraphModule, members: Sequence[fx.Node]
) -> tuple[fx.GraphModule, list[fx.Node], list[fx.Node]]:
    """A module that computes the members, its inputs, and the outputs in its tuple."""
    inside = set(members)
    read = dict.fromkeys(n for member in members for n in member.all_input_nodes if n not in inside)
    inputs = [node for node in read if not _is_subgraph(module, node)]
    outputs = [member for member in members if not inside.issuperset(member.users)]
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node, placeholder in copies.items():
        placeholder.meta = dict(node.meta)
    for node in (*(node for node in read if node not in copies), *members):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[output] for output in outputs))
    return fx.GraphModule(module, graph), inputs, outputs

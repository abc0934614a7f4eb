"""Fuses the nodes that a backend supports into submodules. See docs/partitioning.md."""

import itertools
import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from shardplan import daemon
from shardplan.errors import InputError
from shardplan.graph import graph_message, op_name
from shardplan.v1 import analysis_pb2

# Names such as "aten.add" or "aten.add:float16", or the ops themselves.
Ops = str | Iterable[Any]


def partition(
    program: ExportedProgram,
    supported: Ops | None = None,
    unsupported: Ops | None = None,
    *,
    mask: Callable[[fx.Node], bool] | None = None,
    allow_single_node: bool = False,
    single_node_ops: Ops = (),
    non_compute_ops: Ops = (),
    trim: bool = False,
    server: str | None = None,
) -> fx.GraphModule:
    """`program.module()`, with each partition as a submodule: fused_0, fused_1, ...

    A node is supported if it passes each of `supported`, `unsupported` and `mask` that is given.
    """
    if not isinstance(program, ExportedProgram):
        raise InputError(
            f"expected an ExportedProgram, not {type(program).__name__}; use torch.export.export"
        )
    nodes = [node for node in program.graph.nodes if _is_call(node)]
    request = analysis_pb2.PartitionRequest(
        graph=graph_message(program),
        supported=_names(supported),
        unsupported=_names(unsupported),
        allow_single_node=allow_single_node,
        single_node_ops=_names(single_node_ops),
        non_compute_ops=_names(non_compute_ops),
        trim=trim,
    )
    if supported is not None and not request.supported:
        request.mask.extend(False for _ in nodes)
    elif mask is not None:
        request.mask.extend(bool(mask(node)) for node in nodes)
    response = daemon.call("Analysis/Partition", request, analysis_pb2.PartitionResponse, server)
    for warning in response.warnings:
        warnings.warn(f"shardplan: {warning}", stacklevel=2)
    module = program.module(check_guards=False)
    _fuse(module, [(nodes[n].name, response.node_partitions[n]) for n in response.order])
    return module


def _names(ops: Ops | None) -> list[str]:
    if isinstance(ops, str):
        return [name for name in ops.split(",") if name.strip()]
    listed = ops if isinstance(ops, Iterable) and not callable(ops) else [ops] if ops else []
    return [op if isinstance(op, str) else _op_name(op) for op in listed]


def _op_name(op: Any) -> str:
    return str(op) if isinstance(op, torch._ops.OpOverloadPacket) else op_name(op)


def _is_call(node: fx.Node) -> bool:
    return node.op == "call_function" and node.target is not operator.getitem


def _with_results(node: fx.Node) -> list[fx.Node]:
    """The node, and the getitems that take its results apart."""
    takers = [user for user in node.users if user.target is operator.getitem]
    return [node, *(found for taker in takers for found in _with_results(taker))]


def _fuse(module: fx.GraphModule, order: Sequence[tuple[str, int]]) -> None:
    """`order` has each node's name and partition, or -1."""
    by_name = {node.name: node for node in module.graph.nodes}
    graph = fx.Graph()
    graph.set_codegen(module.graph._codegen)
    copies: dict[fx.Node, fx.Node] = {}
    moved: set[fx.Node] = set()

    def copy(node: fx.Node) -> fx.Node:
        """An attribute is fetched where it is first needed."""
        if node not in copies:
            copies[node] = graph.node_copy(node, copy)
        return copies[node]

    for node in module.graph.find_nodes(op="placeholder"):
        copy(node)
    for number, group in itertools.groupby(order, key=operator.itemgetter(1)):
        members = [member for name, _ in group for member in _with_results(by_name[name])]
        if number < 0:
            for member in members:
                copy(member)
            continue
        submodule, inputs, outputs = _extract(module, members)
        name = f"fused_{number}"
        while hasattr(module, name):
            name += "_"
        module.add_module(name, submodule)
        call = graph.call_module(name, tuple(map(copy, inputs)))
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

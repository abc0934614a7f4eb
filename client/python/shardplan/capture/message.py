"""A tape as a Graph message, with the ops and names that torch.export would give."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

import sympy
import torch

from shardplan.agreement import fingerprint
from shardplan.capture.part import Part
from shardplan.capture.sizes import Shapes, Sizes, expression
from shardplan.capture.subject import Subject
from shardplan.capture.tape import Node, Tape, TensorType, Value, map_arguments
from shardplan.graph import UNBOUNDED, set_meta, set_plain_item
from shardplan.summary import OPAQUE_OP
from shardplan.v1 import graph_pb2

_spell = functools.lru_cache(4096)(sympy.srepr)


def tape_message(tape: Tape, sizes: Sizes, subject: Subject, shapes: Shapes) -> graph_pb2.Graph:
    """To be planned for arguments of these shapes."""
    writer = _Writer(tape, subject)
    _add_symbols(writer.graph, tape, sizes, shapes)
    return writer.graph


def part_arguments(part: Part, result_count: int) -> dict[str, Any]:
    """Those of the opaque op, besides its operands."""
    behaviour = part.behaviour
    has_rows = [*behaviour.has_rows, *[False] * len(part.parameters)]
    return {
        "reason": part.reason,
        "has_rows": has_rows + [any(has_rows)] * result_count,
        "flops": float(behaviour.flops),
        "saved_bytes": behaviour.saved_bytes,
        "repeatable": not behaviour.has_effects,
    }


class _Writer:
    def __init__(self, tape: Tape, subject: Subject) -> None:
        self.graph = graph_pb2.Graph(ties_known=True)
        self._tape, self._subject = tape, subject
        self._metas: dict[TensorType, graph_pb2.TensorMeta] = {}
        main = self.graph.bodies.add()
        self._add_inputs(main)
        # Wrappers say where gradients are off, and where the daemon is to add no casts.
        for (off, has_casts), run in itertools.groupby(
            tape.nodes, lambda n: (not n.mode.grad_enabled and tape.trains, n.mode.has_own_casts)
        ):
            wrappers = [("wrap_with_set_grad_enabled", (False,))] * off
            wrappers += [("wrap_with_autocast", ("cpu", None, False, False))] * has_casts  # type: ignore[list-item]
            self._add_wrapped(main, list(run), wrappers)
        for result in tape.results:
            main.outputs.add(tensor=result.name)
        for old, new in tape.assignments.items():
            self.graph.mutations.add(input=old.name, value=new.name)

    def _add_inputs(self, main: graph_pb2.Body) -> None:
        declared, taken = {}, set(self._tape.taken)
        for value in (*self._tape.state, *self._tape.arguments):
            if value is None or (source := value.storage.source) is None:
                main.inputs.add(kind=graph_pb2.Input.USER)
                continue
            target = "" if source.kind == graph_pb2.Input.USER else source.target
            given = main.inputs.add(name=value.name, kind=source.kind, target=target)
            given.meta.CopyFrom(self._meta(value.type))
            given.meta.requires_grad = source.requires_grad
            declared[target] = given
        for held in self._subject.state.values():
            kind = graph_pb2.Input.PARAMETER if held.is_parameter else graph_pb2.Input.BUFFER
            for _, _, target in held.places:
                if target in declared:
                    continue
                name = f"{'p' if held.is_parameter else 'b'}_{target.replace('.', '_').lower()}"
                while name in taken:
                    name += "_"
                taken.add(name)
                given = declared[target] = main.inputs.add(name=name, kind=kind, target=target)
                set_meta(given.meta, self._subject.dtype_of(held.tensor), held.tensor.shape, None)
                given.meta.requires_grad = held.tensor.requires_grad
                given.tied_to = declared[held.name].name if target != held.name else ""

    def _meta(self, kind: TensorType) -> graph_pb2.TensorMeta:
        if kind not in self._metas:
            set_meta(
                self._metas.setdefault(kind, graph_pb2.TensorMeta()),
                kind.dtype,
                kind.shape,
                kind.strides,
            )
        return self._metas[kind]

    def _add_wrapped(
        self, body: graph_pb2.Body, nodes: list[Node], wrappers: Sequence[Any]
    ) -> None:
        if not wrappers:
            for node in nodes:
                self._add_node(body.nodes.add(), node)
            return
        made = dict.fromkeys(value for node in nodes for value in node.results if value)
        operands = dict.fromkeys(v for node in nodes for v in node.operands() if v not in made)
        op, settings = wrappers[0]
        message = body.nodes.add(name=f"{op}_{len(self.graph.bodies)}", op=f"higher_order.{op}")
        for setting in settings:
            set_plain_item(message.arguments.add().item, setting)
        message.arguments.add().item.body = len(self.graph.bodies)
        inner = self.graph.bodies.add()
        for operand in operands:
            message.arguments.add().item.tensor = operand.name
            inner.inputs.add(name=operand.name)
        self._add_wrapped(inner, nodes, wrappers[1:])
        for value in made:
            inner.outputs.add(tensor=value.name)
            message.results.add(name=value.name)

    def _add_node(self, message: graph_pb2.Node, node: Node) -> None:
        message.name, message.checkpoint = node.name, node.mode.checkpoint
        message.module = self._subject.paths[id(node.scope[-1])] if node.scope else ""
        if isinstance(node.op, Part):
            message.op = OPAQUE_OP
            arguments = {"operands": node.args[0], **part_arguments(node.op, len(node.results))}
        else:
            message.op, names = _described(node.op)
            arguments = dict(zip(names, node.args, strict=False)) | node.kwargs
        add_arguments(message, arguments)
        for value in node.results:
            if value is None:
                message.results.add()
            else:
                message.results.add(name=value.name, meta=self._meta(value.type))


@functools.cache
def _described(op: Any) -> tuple[str, list[str]]:
    return str(op), [argument.name for argument in op._schema.arguments]


def add_arguments(message: graph_pb2.Node, arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        argument = message.arguments.add(name=name)
        if isinstance(value, list):
            argument.list.SetInParent()
            for item in value:
                _set_item(argument.list.items.add(), item)
        else:
            _set_item(argument.item, value)


def _set_item(item: graph_pb2.Item, value: Any) -> None:
    if isinstance(value, Value):
        item.tensor = value.name
    elif not set_plain_item(item, expression(value)):
        item.expression = _spell(expression(value))


def _add_symbols(graph: graph_pb2.Graph, tape: Tape, sizes: Sizes, shapes: Shapes) -> None:
    values = sizes.values(shapes)
    for symbol in (*sizes.ranges, *tape.data_sizes):
        message = graph.symbols.add(name=str(symbol), min=UNBOUNDED)
        if symbol in values:
            message.hint, message.min = int(values[symbol]), sizes.ranges[symbol].smallest
            most = sizes.ranges[symbol].most
        else:
            bounds = sizes.env.var_to_range[symbol]
            message.min = 0
            most = int(bounds.upper) if bounds.upper.is_Integer and bounds.upper < 2**62 else None
        if most is not None:
            message.max = most


def tape_digests(tape: Tape) -> tuple[str, str]:
    """Of the ops, and of where gradients are on. Two tapes with equal ones can run by one plan.
    Devices are left out, and so are ops that only some tapes of one model have."""
    numbers: dict[Value, Any] = {}
    for root in (*tape.arguments, *tape.state):
        if root is not None and (source := root.storage.source) is not None:
            numbers[root] = source.target if source.place < 0 else f"argument {source.place}"

    def plain(item: Any) -> Any:
        if isinstance(item, Value):
            return numbers[item], item.type.dtype
        return "device" if isinstance(item, torch.device) else expression(item)

    ops: list[Any] = [[root is None for root in tape.arguments]]
    modes = []
    for node in tape.nodes:
        if (first := node.results[0]) and _may_be_missing(node, first):
            numbers[first] = numbers[node.args[0]]
            continue
        op: Any = node.op
        if isinstance(op, Part):
            shapes = [[expression(n) for n in v.type.shape] for v in node.results if v]
            op = node.name, op.behaviour.has_rows, op.behaviour.has_effects, shapes
        else:
            op = _described(op)[0]
        numbers.update({value: (len(ops), i) for i, value in enumerate(node.results) if value})
        writes = [value.type.order for value in node.results if value and value.storage.is_written]
        arguments = map_arguments(node.args, plain), map_arguments(node.kwargs, plain)
        ops.append((op, arguments, node.mode.has_own_casts, writes))
        modes.append((node.mode.grad_enabled, node.mode.checkpoint))
    ops.append([numbers[v] for v in (*tape.results, *tape.assignments, *tape.assignments.values())])
    return digest_of(ops), digest_of(modes)


def _may_be_missing(node: Node, result: Value) -> bool:
    """Not every device needs a `contiguous`, and an identity of a weight needs gradients on."""
    if node.op is torch.ops.aten.contiguous.default:
        return not (result.storage.is_written or node.args[0].storage.is_written)
    return node.is_identity and result.storage.source is not None


def literal_digest(tape: Tape) -> str:
    """Of the tensors that forward makes from Python's numbers."""
    sources = [value.storage.source for value in tape.state]
    literals = [
        source.fetch() for source in sources if source and source.is_literal and source.fetch
    ]
    return digest_of(list(map(fingerprint, literals)))


def digest_of(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]

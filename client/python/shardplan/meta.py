"""Meta inference for an op, a module or an export. See docs/meta.md."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.utils import _pytree as pytree

from shardplan import daemon
from shardplan.errors import InputError
from shardplan.export import export_dynamic
from shardplan.graph import graph_message, set_plain_item
from shardplan.v1 import graph_pb2, meta_pb2

# A symbol that is given no size is tried at this one first. Many numbers divide it.
_USUAL_SIZE = 48
_MOST_TRIALS = 1024
_NAME = re.compile(r"\b[A-Za-z_]\w*\b(?!\()")


@dataclass(frozen=True)
class Meta:
    """A tensor without values. A size is a number, an expression such as "2*n", or unknown: -1 or
    None. Answers on a mesh have a layout and rank 0's local shape."""

    shape: Sequence[int | str | None]
    dtype: torch.dtype = torch.float32
    requires_grad: bool = False
    layout: str | None = None
    local_shape: Sequence[int | str] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))


@dataclass(frozen=True)
class InferredMeta:
    """It holds for all values of the symbols that meet the guards."""

    outputs: tuple[Any, ...]  # flattened; a Meta, or an op's number
    guards: tuple[str, ...]
    redistributions: tuple[tuple[str, str, str], ...]  # an operand, its layout, the one it needs
    tensors: Mapping[str, Meta]  # of a graph, by node and by attribute


def infer_meta(
    target: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    sizes: Mapping[str, int] | None = None,
    mesh: Sequence[int] | None = None,
    layouts: Mapping[str, str] | None = None,
    server: str | None = None,
) -> InferredMeta:
    """What `target(*args, **kwargs)` would give, where a tensor may be a `Meta`.

    `target` is an ATen op or its name, a module, or an ExportedProgram, which takes no arguments.
    `sizes` has example values for symbols; for an export, it binds them. `layouts` maps globs over
    a graph's inputs and parameters to layouts on `mesh`. Unknown sizes become the symbols u0, u1...
    """
    args, kwargs = _with_named_sizes((tuple(args), dict(kwargs or {})))
    asking = _Asking(dict(sizes or {}), mesh, dict(layouts or {}), server)
    if isinstance(target, ExportedProgram):
        if args or kwargs:
            raise InputError("an export has its own inputs; use `sizes` and `layouts`")
        return asking.about_graph(graph_message(target), asking.sizes)
    if isinstance(target, nn.Module):
        return asking.about_module(target, args, kwargs)
    if not isinstance(target, str | torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        raise InputError(f"expected an op of torch.ops, a module or an export, not {target!r}")
    if layouts:
        raise InputError("`layouts` is for graphs; give an op's operands theirs in each Meta")
    return asking.about_op(str(target), args, kwargs)


def _with_named_sizes(tree: Any) -> Any:
    def described(leaf: Any) -> Any:
        is_tensor = isinstance(leaf, torch.Tensor)
        return Meta(leaf.shape, leaf.dtype, leaf.requires_grad) if is_tensor else leaf

    tree = pytree.tree_map(described, tree)
    taken = _symbols_in(tree)
    fresh = (name for number in itertools.count() if (name := f"u{number}") not in taken)

    def named(meta: Meta) -> Meta:
        shape = [next(fresh) if size in (None, -1) else size for size in meta.shape]
        return dataclasses.replace(meta, shape=shape)

    return pytree.tree_map_only(Meta, named, tree)


def _metas_in(tree: Any) -> list[Meta]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Meta)]


def _symbols_in(tree: Any) -> list[str]:
    texts = [size for meta in _metas_in(tree) for size in meta.shape if isinstance(size, str)]
    return list(dict.fromkeys(name for text in texts for name in _NAME.findall(text)))


def _trial_sizes(tree: Any, count: int) -> Iterator[tuple[int, ...]]:
    """A size may have to equal another one of the call. As few as possible are made to."""
    fixed = [size for meta in _metas_in(tree) for size in meta.shape]
    numbers = {n for n in (*fixed, *pytree.tree_leaves(tree)) if type(n) is int and n > 0}
    others = sorted(numbers - {_USUAL_SIZE}, reverse=True)
    for changed in range(count + 1):
        for places in itertools.combinations(range(count), changed):
            for values in itertools.product(others, repeat=changed):
                chosen = dict(zip(places, values, strict=True))
                yield tuple(chosen.get(place, _USUAL_SIZE) for place in range(count))


def _shape_of(sizes: Sequence[graph_pb2.Size]) -> tuple[int | str, ...]:
    return tuple(size.expression or size.value for size in sizes)


def _meta_of(tensor: meta_pb2.DescribedTensor) -> Meta:
    meta = Meta(
        _shape_of(tensor.meta.shape), getattr(torch, tensor.meta.dtype), tensor.meta.requires_grad
    )
    if not tensor.HasField("distribution"):
        return meta
    where = tensor.distribution
    return dataclasses.replace(meta, layout=where.layout, local_shape=_shape_of(where.local_shape))


def _guards_of(answer: meta_pb2.OpMeta | meta_pb2.GraphMeta) -> list[str]:
    guards = list(answer.guards)
    for symbol in answer.symbols:
        guards += [f"{symbol.name} >= {symbol.min}"] if symbol.min > 0 else []
        guards += [f"{symbol.name} <= {symbol.max}"] if symbol.HasField("max") else []
    return guards


def _renamed(answer: InferredMeta, names: Mapping[str, str], guards: Sequence[str]) -> InferredMeta:
    def rename(size: Any) -> Any:
        return (
            _NAME.sub(lambda name: names.get(name[0], name[0]), size)
            if isinstance(size, str)
            else size
        )

    def rename_meta(meta: Meta) -> Meta:
        local = meta.local_shape and tuple(map(rename, meta.local_shape))
        return dataclasses.replace(meta, shape=tuple(map(rename, meta.shape)), local_shape=local)

    renamed = dict.fromkeys([*guards, *map(rename, answer.guards)])
    return InferredMeta(
        tuple(map(rename_meta, answer.outputs)),
        tuple(guard for guard in renamed if not re.fullmatch(r"(.+) == \1", guard)),
        answer.redistributions,
        {name: rename_meta(meta) for name, meta in answer.tensors.items()},
    )


@dataclass(frozen=True)
class _Asking:
    sizes: dict[str, int]
    mesh: Sequence[int] | None
    layouts: dict[str, str]
    server: str | None

    def _distribute(self, tensor: meta_pb2.DescribedTensor, layout: str) -> None:
        if not self.mesh:
            raise InputError(f"the layout {layout!r} needs a mesh, as in mesh=(2, 4)")
        tensor.distribution.mesh.extend(self.mesh)
        tensor.distribution.layout = layout

    def _set_item(self, call: meta_pb2.OpCall, item: graph_pb2.Item, value: Any) -> None:
        if isinstance(value, Meta):
            item.operand = len(call.operands)
            operand = call.operands.add()
            operand.meta.dtype = str(value.dtype).removeprefix("torch.")
            operand.meta.requires_grad = value.requires_grad
            for size in value.shape:
                operand.meta.shape.add(**{"expression" if isinstance(size, str) else "value": size})
            if value.layout is not None:
                self._distribute(operand, value.layout)
        elif isinstance(value, str) and set(_NAME.findall(value)) & {s.name for s in call.symbols}:
            item.expression = value
        elif not set_plain_item(item, value):
            raise InputError(f"an op cannot take {value!r}")

    def about_op(self, op: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> InferredMeta:
        call = meta_pb2.OpCall(op=op, no_grad=not torch.is_grad_enabled())
        names = dict.fromkeys([*_symbols_in((args, kwargs)), *self.sizes])
        for name in names:
            call.symbols.add(name=name, hint=self.sizes.get(name, _USUAL_SIZE))
        for name, value in [*(("", value) for value in args), *kwargs.items()]:
            argument = call.arguments.add(name=name)
            if isinstance(value, list | tuple):
                argument.list.SetInParent()
                for each in value:
                    self._set_item(call, argument.list.items.add(), each)
            else:
                self._set_item(call, argument.item, value)
        answer = self._first_accepted(call, (args, kwargs))
        outputs: list[Any] = [_meta_of(t) if t.HasField("meta") else None for t in answer.outputs]
        if kind := answer.scalar.WhichOneof("kind"):
            outputs.append(getattr(answer.scalar, kind))
        moves = [(f"operand {r.operand}", getattr(r, "from"), r.to) for r in answer.redistributions]
        return InferredMeta(tuple(outputs), tuple(_guards_of(answer)), tuple(moves), {})

    def _first_accepted(self, call: meta_pb2.OpCall, tree: Any) -> meta_pb2.OpMeta:
        free = [symbol for symbol in call.symbols if symbol.name not in self.sizes]
        trials = itertools.islice(_trial_sizes(tree, len(free)), _MOST_TRIALS)
        refusal = ""
        for batch in (list(itertools.islice(trials, 1)), trials):
            request = meta_pb2.OpsRequest(no_cache=bool(refusal))
            for trial in batch:
                for symbol, size in zip(free, trial, strict=True):
                    symbol.hint = size
                request.calls.append(call)
            response = daemon.call("Meta/InferOps", request, meta_pb2.OpsResponse, self.server)
            answer: meta_pb2.OpMeta
            for answer in response.answers:
                if not answer.error:
                    return answer
                refusal = refusal or answer.error
        names = ", ".join(symbol.name for symbol in free)
        advice = f" (with {names} at {_USUAL_SIZE}; `sizes` gives other examples)" if free else ""
        raise InputError(refusal + advice)

    def about_graph(self, graph: graph_pb2.Graph, bindings: Mapping[str, int]) -> InferredMeta:
        request = meta_pb2.GraphMetaRequest(graph=graph, inference=not torch.is_grad_enabled())
        for name, value in bindings.items():
            request.graph_options.bindings.add(symbol=name, value=value)
        for glob, layout in self.layouts.items():
            self._distribute(request.given.add(name=glob), layout)
        answer = daemon.call("Meta/InferGraph", request, meta_pb2.GraphMeta, self.server)
        tensors = {tensor.name: _meta_of(tensor) for tensor in answer.tensors}
        outputs = tuple(tensors[name] for name in answer.outputs)
        tensors.update({each.target: tensors[each.tensor] for each in answer.attributes})
        moves = tuple((r.tensor, getattr(r, "from"), r.to) for r in answer.redistributions)
        return InferredMeta(outputs, tuple(_guards_of(answer)), moves, tensors)

    def _example_of(self, meta: Meta, device: torch.device) -> torch.Tensor:
        for size in meta.shape:
            if isinstance(size, str) and not size.isidentifier():
                raise InputError(f"a module's input takes names as sizes, and not {size!r}")
        shape: list[Any] = [
            self.sizes.get(n, _USUAL_SIZE) if isinstance(n, str) else n for n in meta.shape
        ]
        return torch.empty(shape, dtype=meta.dtype, device=device, requires_grad=meta.requires_grad)

    def about_module(
        self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> InferredMeta:
        device = next(itertools.chain(module.parameters(), module.buffers()), torch.empty(0)).device
        dynamic = torch.export.ShapesCollection()

        def example(meta: Meta) -> torch.Tensor:
            tensor = self._example_of(meta, device)
            dynamic[tensor] = {
                d: Dim.AUTO for d, size in enumerate(meta.shape) if isinstance(size, str)
            }
            return tensor

        examples = pytree.tree_map_only(Meta, example, (args, kwargs))
        graph = graph_message(export_dynamic(module, examples, dynamic))
        given = [i for i in graph.bodies[0].inputs if i.kind == i.USER and i.HasField("meta")]
        metas = dict(zip((each.name for each in given), _metas_in((args, kwargs)), strict=True))
        layouts = {name: meta.layout for name, meta in metas.items() if meta.layout is not None}
        answer = dataclasses.replace(self, layouts={**self.layouts, **layouts}).about_graph(
            graph, {}
        )

        # The export has symbols of its own, and may have fixed a size or tied it to another.
        pairs = [
            (ours, theirs)
            for name, meta in metas.items()
            for ours, theirs in zip(meta.shape, answer.tensors[name].shape, strict=True)
            if isinstance(ours, str)
        ]
        names = {
            str(theirs): ours for ours, theirs in reversed(pairs) if str(theirs).isidentifier()
        }
        ties = [
            (ours, _NAME.sub(lambda n: names.get(n[0], n[0]), str(theirs)))
            for ours, theirs in pairs
        ]
        return _renamed(answer, names, [f"{ours} == {theirs}" for ours, theirs in ties])

"""What a trace records: tensors without values, and the ops between them."""

from __future__ import annotations

import builtins
import keyword
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch

from shardplan.capture.failures import Scope
from shardplan.capture.sizes import SYMBOLIC, Evaluate, Size, hint
from shardplan.v1 import graph_pb2

# torch.fx numbers these names even the first time, and pins use its names.
_RESERVED = {*keyword.kwlist, *vars(builtins), "inf", "nan", "torch", "device"}
_LISTS = (list, tuple)


class TensorType:
    __slots__ = ("device", "dtype", "key", "shape", "strides", "template")

    def __init__(
        self,
        shape: Sequence[Size],
        strides: Sequence[Size],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.shape, self.strides = tuple(shape), tuple(strides)
        self.dtype, self.device = dtype, device
        # Traced tensors are copies of one, since symbolic strides are slow to set.
        self.template: Any = None
        sizes = (*self.shape, *self.strides)
        self.key = (tuple(n if type(n) is int else n.node._expr for n in sizes), dtype, device)  # type: ignore[union-attr]

    @staticmethod
    def dense(
        shape: Sequence[Size],
        dtype: torch.dtype,
        device: torch.device,
        order: Sequence[int] | None = None,
    ) -> TensorType:
        """`order` has the dimensions from the outermost in memory to the innermost."""
        strides: list[Size] = [1] * len(shape)
        step: Size = 1
        for dim in reversed(order or range(len(shape))):
            strides[dim] = step
            step = step * (max(shape[dim], 1) if isinstance(shape[dim], int) else shape[dim])
        return TensorType(shape, strides, dtype, device)

    @property
    def hints(self) -> tuple[int | None, ...]:
        return tuple(map(hint, self.shape))

    @property
    def sizes(self) -> tuple[int, ...]:
        """Of a type without symbols."""
        return tuple(map(int, self.shape))

    @property
    def order(self) -> tuple[int, ...] | None:
        return memory_order(self.hints, tuple(map(hint, self.strides)))


def memory_order(
    shape: Sequence[int | None], strides: Sequence[int | None]
) -> tuple[int, ...] | None:
    """The dimensions from the outermost in memory to the innermost; None if as they stand."""
    long = [dim for dim, size in enumerate(shape) if size != 1]
    if not all(strides[dim] for dim in long):
        return None
    by_stride = iter(sorted(long, key=lambda dim: -(strides[dim] or 0)))
    order = tuple(next(by_stride) if dim in long else dim for dim in range(len(shape)))
    return None if order == tuple(range(len(shape))) else order


@dataclass(eq=False)
class Source:
    """An argument, parameter, buffer or constant."""

    kind: graph_pb2.Input.Kind
    # Its attribute. For an argument, its place among the flat ones.
    target: str
    place: int = -1
    # Gives a parameter, buffer or constant as it is now.
    fetch: Callable[[], torch.Tensor] | None = None
    requires_grad: bool = False
    # A constant that no Python state holds, and so nothing changes.
    is_literal: bool = False


@dataclass(eq=False, slots=True)
class Storage:
    """What views have in common."""

    source: Source | None = None
    from_arguments: bool = False
    requires_grad: bool = False
    is_written: bool = False
    # An opaque part returned it as a view, which the graph does not show.
    has_hidden_view: bool = False


@dataclass(eq=False, slots=True)
class Value:
    name: str
    type: TensorType
    storage: Storage
    producer: Node | None = None
    is_read: bool = False


class Mode(NamedTuple):
    grad_enabled: bool
    # Inside the model's own autocast, whose casts are on the tape.
    has_own_casts: bool
    checkpoint: int


@dataclass(eq=False, slots=True)
class Node:
    name: str
    # An OpOverload, or an opaque part.
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    scope: Scope
    mode: Mode
    results: list[Value | None] = field(default_factory=list)
    # It returns its first operand itself, as a cast to that one's own dtype does.
    is_identity: bool = False

    def operands(self) -> Iterator[Value]:
        for argument in (*self.args, *self.kwargs.values()):
            if isinstance(argument, Value):
                yield argument
            elif isinstance(argument, list):
                yield from (item for item in argument if isinstance(item, Value))


class Tape:
    def __init__(self) -> None:
        # Without gradients a model is still planned with them, so that one plan serves both.
        self.trains = torch.is_grad_enabled()
        # By flat argument; None for one that is no tensor.
        self.arguments: list[Value | None] = []
        self.state: list[Value] = []
        self.nodes: list[Node] = []
        self.results: list[Value] = []
        # A buffer that forward assigns anew, and its new value.
        self.assignments: dict[Value, Value] = {}
        # Where each size that the data decides first shows: node, result and dimension.
        self.data_sizes: dict[sympy.Symbol, tuple[str, int, int]] = {}
        # What an identity returned where gradients were off, and how many nodes came before.
        self.passed_on: dict[Value, int] = {}
        self._counts: dict[str, int] = {}
        self.taken: set[str] = set()

    def cut_off_by_export(self) -> Value | None:
        """An export takes such an identity for a new tensor, without a gradient."""
        for value, start in self.passed_on.items() if self.trains else ():
            later = (node for node in self.nodes[start:] if node.mode.grad_enabled)
            if value in self.results or any(value in node.operands() for node in later):
                return value
        return None

    def name(self, wanted: str, *, is_source: bool = False) -> str:
        name = base = re.sub(r"\W", "_", wanted).lower() if is_source else wanted
        while name in self.taken or (name in _RESERVED and not is_source):
            self._counts[base] = self._counts.get(base, 0) + 1
            name = f"{base}_{self._counts[base]}"
        self.taken.add(name)
        return name


def map_arguments(arguments: Any, convert: Callable[[Any], Any]) -> Any:
    """An op's arguments nest no deeper than one list."""
    if type(arguments) is dict:
        values = map_arguments(arguments.values(), convert) if arguments else ()
        return dict(zip(arguments, values, strict=True))
    return tuple(
        [list(map(convert, a)) if isinstance(a, _LISTS) else convert(a) for a in arguments]
    )


class Replay:
    """The ops that some values come from, to run on real tensors."""

    def __init__(self, tape: Tape, wanted: Sequence[Value]) -> None:
        self.wanted = list(wanted)
        storages = {value.storage for value in wanted}
        self.nodes: list[Node] = []
        for node in reversed(tape.nodes):
            if any(result and result.storage in storages for result in node.results):
                self.nodes.append(node)
                storages.update(operand.storage for operand in node.operands())
        self.nodes.reverse()
        roots = (*tape.arguments, *tape.state)
        self.roots = [root for root in roots if root is not None and root.storage in storages]
        self.sources = [root.storage.source for root in self.roots if root.storage.source]

    @property
    def is_repeatable(self) -> bool:
        """Whether it needs no parameter, random number or opaque part."""
        return all(source.kind != graph_pb2.Input.PARAMETER for source in self.sources) and all(
            isinstance(node.op, torch._ops.OpOverload)
            and torch.Tag.nondeterministic_seeded not in node.op.tags
            for node in self.nodes
        )

    @torch.no_grad()
    def run(
        self, whole: Callable[[Source], torch.Tensor | None], evaluate: Evaluate
    ) -> list[torch.Tensor] | None:
        """None if a source has no values."""
        known: dict[Value, torch.Tensor] = {}
        for root, source in zip(self.roots, self.sources, strict=True):
            if (tensor := whole(source)) is None:
                return None
            known[root] = tensor.to(root.type.device, copy=root.storage.is_written).contiguous()

        def real(item: Any) -> Any:
            if isinstance(item, SYMBOLIC):
                return evaluate(item)
            return known[item] if isinstance(item, Value) else item

        for node in self.nodes:
            given = node.op(*map_arguments(node.args, real), **map_arguments(node.kwargs, real))
            for result, tensor in zip(node.results, flat_results(given), strict=True):
                if result is not None:
                    known[result] = tensor
        return [known[value] for value in self.wanted]


def flat_results(given: Any) -> list[Any]:
    if not isinstance(given, list | tuple):
        return [given]
    return [item for entry in given for item in flat_results(entry)]

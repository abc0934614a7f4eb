"""Takes a result without rows, such as a loss, apart into terms that add up over rows.

It follows the result back through a trace of a microbatch and one of the whole batch, side by side.
What differs in size between the two has rows. In `0.5 * cross_entropy(...) + errors.sum() / n`, the
first term is a mean over labels, and the second a sum with the factor 1 / n.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from shardplan.capture.sizes import Shapes, expression
from shardplan.capture.tape import Node, Replay, Value
from shardplan.capture.tracer import Trace
from shardplan.errors import InputError
from shardplan.tape_axes import LABELLED, RESHAPES, named_arguments

_aten = torch.ops.aten
_COPIES = {_aten.to, _aten._to_copy, _aten.type_as, _aten.clone, _aten.detach, _aten.alias}
_LINEAR = {*_COPIES, *RESHAPES, _aten.neg, _aten.neg_, _aten.squeeze, _aten.unsqueeze, _aten.select}
_LINEAR |= {_aten.expand, _aten.transpose, _aten.t, _aten.permute, _aten.slice, _aten.contiguous}
_SUMS = {_aten.sum, _aten.nansum, _aten.count_nonzero}
_ADDS = {_aten.add, _aten.add_, _aten.sub, _aten.sub_, _aten.rsub}
_JOINS = {_aten.stack, _aten.cat}
_TIMES, _OVER = {_aten.mul, _aten.mul_}, {_aten.div, _aten.div_, _aten.true_divide}
_WEIGHTED = {_aten.binary_cross_entropy, _aten.binary_cross_entropy_with_logits}
_MEAN, _SUM = 1, 2
# How far back from a sum over rows its factors are looked for.
_DEEPEST = 8


class Kind(enum.Enum):
    SUM = enum.auto()
    MEAN_OF_ELEMENTS = enum.auto()
    MEAN_OF_LABELS = enum.auto()
    # It is the same for any rows, or it depends on how the batch is cut.
    OTHER = enum.auto()


class Factor(NamedTuple):
    """A number or a tensor of one, in each trace."""

    own: Any
    whole: Any
    # 1 or -1; 0 if the term is not proportional to it, so that it must be the same in both.
    power: int


class Term(NamedTuple):
    # A number, if it is no Value.
    value: Any
    kind: Kind
    factors: tuple[Factor, ...]
    # The values that it goes through, from the result inwards.
    path: tuple[Value, ...] = ()
    # What else it reads that has no rows and follows from the arguments, such as `x.std()`.
    statistics: tuple[Factor, ...] = ()


@dataclass(eq=False)
class Sized:
    """A trace, at the sizes of one call."""

    trace: Trace
    shapes: Shapes

    def __post_init__(self) -> None:
        self.evaluate = self.trace.sizes.evaluator(self.shapes)
        self.replay = functools.cache(lambda value: Replay(self.trace.tape, [value]))
        # Of a whole batch, by a microbatch's trace and term.
        self.statistics: dict[tuple[Sized, Value], list[Factor]] = {}

    def shape(self, value: Value) -> list[int | None]:
        """None where the data decides."""
        pairs = zip(value.type.shape, value.type.hints, strict=True)
        return [None if hint is None else self.evaluate(size) for size, hint in pairs]


def op_of(node: Node | None) -> Any:
    return node and getattr(node.op, "overloadpacket", None)


def terms_of(index: int, own: Sized, whole: Callable[[], Sized]) -> list[Term]:
    """Of the trace's result of that index."""
    value = own.trace.tape.results[index]
    while op_of(node := value.producer) in _COPIES and node is not None:
        value = node.args[0]
    # The common case needs no second trace.
    if _is_mean_of_labels(node) and not _computes_class_weights(node):
        return [Term(value, Kind.MEAN_OF_LABELS, ())]
    walk = _Walk(own, whole())
    return list(walk.terms(own.trace.tape.results[index], whole().trace.tape.results[index], ()))


def _is_mean_of_labels(node: Node | None) -> bool:
    if node is None or op_of(node) not in LABELLED:
        return False
    named = named_arguments(node)
    return named["reduction"] == _MEAN and not named["target"].type.dtype.is_floating_point


def _computes_class_weights(node: Any) -> bool:
    weight = named_arguments(node)["weight"]
    return bool(weight and weight.producer and weight.storage.from_arguments)


def is_masked_out(value: Any, values: Callable[[Value], Any], depth: int = 2 * _DEEPEST) -> bool:
    """Whether the arguments alone show that it is zero, or has no elements."""

    def is_zero(operand: Any) -> bool:
        return is_masked_out(operand, values, depth - 1)

    def is_all(operand: Any, number: int) -> bool:
        known = values(operand) if isinstance(operand, Value) else None
        return known is not None and bool((known == number).all())

    if not isinstance(value, Value):
        return bool(expression(value) == 0)
    if is_all(value, 0):
        return True
    if not depth or (node := value.producer) is None or (op := op_of(node)) is None:
        return False
    args, named = node.args, named_arguments(node)
    if op in LABELLED:
        return is_all(named["target"], named["ignore_index"])
    if op in _WEIGHTED:
        return named["weight"] is not None and is_zero(named["weight"])
    if op in _TIMES:
        return is_zero(args[0]) or is_zero(args[1])
    if op in _ADDS or op in _JOINS:
        return all(map(is_zero, args[:2] if op in _ADDS else args[0]))
    if op is _aten.where:
        return (is_all(args[0], 0) or is_zero(args[1])) and (is_all(args[0], 1) or is_zero(args[2]))
    if op in (_aten.masked_fill, _aten.masked_fill_):
        return is_zero(args[2]) and (is_all(args[1], 1) or is_zero(args[0]))
    if op in (_aten.index, _aten.masked_select):
        masks = (x for x in node.operands() if x is not args[0] and x.type.dtype == torch.bool)
        return any(is_all(mask, 0) for mask in masks) or is_zero(args[0])
    is_of_picked_rows = any(None in x.type.hints and is_zero(x) for x in node.operands())
    keeps_zeros = op in _LINEAR | _SUMS | _OVER | {_aten.mean, _aten.square, _aten.abs}
    return is_of_picked_rows or (keeps_zeros and is_zero(args[0]))


class _Walk:
    def __init__(self, own: Sized, whole: Sized) -> None:
        self._own, self._whole = own, whole

    def terms(self, own: Any, whole: Any, factors: tuple[Factor, ...]) -> Iterator[Term]:
        for term in self._terms(own, whole, factors):
            yield term._replace(path=(own, *term.path)) if isinstance(own, Value) else term

    def _terms(self, own: Any, whole: Any, factors: tuple[Factor, ...]) -> Iterator[Term]:
        if not isinstance(own, Value) or not own.storage.from_arguments or own.producer is None:
            if isinstance(own, Value) or expression(own) != 0:
                yield Term(own, Kind.OTHER, factors)
            return
        op, operands = self._step_back(own, whole)
        if any(self._has_rows(*pair) for pair in operands):
            term = self._over_rows(own, whole, op, operands[0], factors)
            yield term if term.kind == Kind.OTHER else self._with_statistics(term, whole)
        elif op in _ADDS or op in _JOINS:
            for pair in operands:
                yield from self.terms(*pair, factors)
        elif op in _LINEAR or op in _SUMS or op is _aten.mean:
            yield from self.terms(*operands[0], factors)
        elif op in _TIMES | _OVER and self._is_factor(*operands[1]):
            factor = Factor(*operands[1], 1 if op in _TIMES else -1)
            yield from self.terms(*operands[0], (*factors, factor))
        elif op in _TIMES and self._is_factor(*operands[0]):
            yield from self.terms(*operands[1], (*factors, Factor(*operands[0], 1)))
        else:
            yield Term(own, Kind.OTHER, factors)

    def _over_rows(
        self, own: Value, whole: Any, op: Any, first: Any, factors: tuple[Factor, ...]
    ) -> Term:
        assert own.producer is not None
        reduction = named_arguments(own.producer).get("reduction") if op else None
        if _is_mean_of_labels(own.producer):
            return Term(own, Kind.MEAN_OF_LABELS, factors)
        if op in _SUMS or op is _aten.mean:
            inner = list(self._factors_within(first[0], first[1], _DEEPEST))
            if None not in inner:
                kind = Kind.SUM if op in _SUMS else Kind.MEAN_OF_ELEMENTS
                return Term(own, kind, (*factors, *filter(None, inner)))
        if op in _WEIGHTED and (weight := named_arguments(own.producer)["weight"]):
            pair = weight, named_arguments(whole.producer)["weight"]
            inner = list(self._factors_within(*pair, _DEEPEST)) if self._has_rows(*pair) else []
            factors = (*factors, *filter(None, inner))
        kinds = {_SUM: Kind.SUM, _MEAN: Kind.MEAN_OF_ELEMENTS}
        return Term(own, kinds.get(reduction or 0, Kind.OTHER), factors)

    def _with_statistics(self, term: Term, whole: Value) -> Term:
        known, key = self._whole.statistics, (self._own, term.value)
        if key not in known:
            known[key] = list(self._statistics(term.value, whole))
        factors = {id(factor.own) for factor in term.factors}
        return term._replace(statistics=tuple(x for x in known[key] if id(x.own) not in factors))

    def _statistics(self, own: Value, whole: Value) -> Iterator[Factor]:
        waiting, seen = [(own.producer, whole.producer)], set()
        while waiting:
            ours, theirs = waiting.pop()
            if ours is None or theirs is None or op_of(ours) is not op_of(theirs):
                continue
            for value, other in zip(ours.operands(), theirs.operands(), strict=False):
                if value in seen or not value.storage.from_arguments or value.producer is None:
                    continue
                seen.add(value)
                if self._is_factor(value, other):
                    yield Factor(value, other, 0)
                else:
                    waiting.append((value.producer, other.producer))

    def _factors_within(self, own: Any, whole: Any, depth: int) -> Iterator[Factor | None]:
        """Of a tensor with rows, as in `(losses * mask / mask.sum()).sum()`. None stands for one
        that is made of all rows, and that the arguments alone do not give."""
        if not self._has_rows(own, whole):
            yield Factor(own, whole, 1) if self._is_factor(own, whole) else None
            return
        if not depth or own.producer is None or op_of(own.producer) is not op_of(whole.producer):
            return
        op, operands = self._step_back(own, whole)
        if op in _LINEAR or op in _SUMS or op is _aten.mean:
            powers = [1]
        elif op in _TIMES or op in _OVER:
            powers = [1, 1 if op in _TIMES else -1]
        else:
            powers = (
                [0] * len(operands) if op and torch.Tag.pointwise in own.producer.op.tags else []
            )
        for pair, power in zip(operands, powers, strict=False):
            for factor in self._factors_within(*pair, depth - 1):
                yield factor and factor._replace(power=factor.power * power)

    def _step_back(self, own: Value, whole: Value) -> tuple[Any, list[tuple[Any, Any]]]:
        """The op that makes them, and its tensor or number operands in pairs."""
        ours, theirs = own.producer, whole.producer
        if ours is None or theirs is None or op_of(ours) is not op_of(theirs):
            raise InputError(
                f"'{own.name}' is computed in another way for a microbatch than for the whole "
                "batch, so the microbatches' results cannot be combined"
            )
        op = op_of(ours)
        if op in _ADDS or op in _TIMES or op in _OVER:
            rounds = ours.kwargs.get("rounding_mode")
            return None if rounds else op, list(zip(ours.args[:2], theirs.args[:2], strict=True))
        pairs = list(zip(ours.operands(), theirs.operands(), strict=False))
        return op, pairs[:1] if op in _LINEAR else pairs

    def _has_rows(self, own: Any, whole: Any) -> bool:
        if not isinstance(own, Value):
            return False
        shape = self._own.shape(own)
        return None in shape or shape != self._whole.shape(whole)

    def _is_factor(self, own: Any, whole: Any) -> bool:
        """Whether it is known before any forward pass, or is the same in all."""
        if not isinstance(own, Value):
            return True
        if self._has_rows(own, whole):
            return False
        return not own.storage.from_arguments or self._own.replay(own).is_repeatable

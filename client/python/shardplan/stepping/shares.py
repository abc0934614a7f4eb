"""The weights that make microbatches' results add up to the whole batch's."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from shardplan.capture.part import Part
from shardplan.capture.sizes import expression
from shardplan.capture.tape import Source, Value
from shardplan.capture.whole import rows_of
from shardplan.errors import InputError
from shardplan.local_batches import PAD_VALUES
from shardplan.stepping.terms import Factor, Kind, Sized, Term, is_masked_out, op_of, terms_of
from shardplan.tape_axes import named_arguments

_aten = torch.ops.aten
# Gives a buffer or a constant whole, if every rank can.
Fetch = Callable[[Source], torch.Tensor | None]


class Share(NamedTuple):
    weight: float
    # By name, the terms that must be scaled within forward, since no one weight suits all.
    scales: dict[str, float]


class Rows:
    """A microbatch or the whole batch, and what can be computed from its arguments alone."""

    def __init__(self, sized: Sized, leaves: Sequence[Any], fetch: Fetch) -> None:
        self.sized, self.leaves, self._fetch = sized, leaves, fetch
        self.values = functools.cache(self._compute)

    def _compute(self, value: Value) -> torch.Tensor | None:
        def whole(source: Source) -> torch.Tensor | None:
            return self.leaves[source.place] if source.fetch is None else self._fetch(source)

        replay = self.sized.replay(value)
        with torch.autocast(value.type.device.type, enabled=False):
            found = replay.run(whole, self.sized.evaluate) if replay.is_repeatable else None
        return None if found is None else found[0]

    def count(self, term: Term) -> torch.Tensor | float:
        """What a mean is over."""
        node = term.value.producer
        if term.kind == Kind.MEAN_OF_ELEMENTS:
            return self._elements(node.args[0], term)
        named = named_arguments(node)
        labels = self.values(named["target"])
        weights = named["weight"] and self.values(named["weight"])
        if named["weight"] is not None and (labels is None or weights is None):
            raise _uncountable(term)
        if labels is None:
            _warn(
                f"the labels of '{term.value.name}' are made in forward, so none counts as ignored"
            )
            return self._elements(named["target"], term)
        counts: torch.Tensor = labels != named["ignore_index"]
        if weights is not None:
            counts = counts * weights.double()[labels.where(counts, 0).long()]
        return counts.sum(dtype=torch.float64)

    def _elements(self, value: Value, term: Term) -> float:
        pairs = zip(self.sized.shape(value), value.type.shape, strict=True)
        return math.prod(self._from_data(size, term) if n is None else n for n, size in pairs)

    def _from_data(self, size: Any, term: Term) -> float:
        """As in `losses[labels != 0].mean()`."""
        tape = self.sized.trace.tape
        name, result, dim = tape.data_sizes.get(expression(size), ("", 0, 0))
        for node in (node for node in tape.nodes if node.name == name):
            if (made := self.values(list(filter(None, node.results))[result])) is not None:
                return made.shape[dim]
            _, *masks = node.operands()
            picks = op_of(node) in (_aten.index, _aten.masked_select) and len(masks) == 1
            if picks and (mask := self.values(masks[0])) is not None:
                return float(mask.sum())
        raise _uncountable(term)


def shares_of(index: int, microbatches: Sequence[Rows], whole: Callable[[], Rows]) -> list[Share]:
    """For the result of that index, which has no rows."""
    known = {
        sized: terms_of(index, sized, lambda: whole().sized)
        for sized in dict.fromkeys(rows.sized for rows in microbatches)
    }
    if len({tuple(term.kind for term in terms) for terms in known.values()}) > 1:
        raise InputError("the model computes its loss in different ways for different microbatches")
    # By term, and then by microbatch.
    terms = list(zip(*(known[rows.sized] for rows in microbatches), strict=True))
    by_rows = _normalised([rows_of(rows.leaves) for rows in microbatches])
    weights = {
        number: _weights(same, _counted(same, microbatches, by_rows), microbatches, whole)
        for number, same in enumerate(terms)
        if same[0].kind != Kind.OTHER
    }
    # Other terms, such as a balance loss, go with the first mean.
    lead = next((each for each in weights.values() if math.isclose(sum(each), 1)), by_rows)
    for number, same in enumerate(terms):
        if number not in weights:
            _check_other(same[0], microbatches)
            weights[number] = _weights(same, lead, microbatches, whole)
    ordered = [weights[number] for number in range(len(terms))] or [by_rows]
    if all(each == ordered[0] for each in ordered):
        return [Share(weight, {}) for weight in ordered[0]]
    return [
        Share(base, _scales(known[rows.sized], ordered, at, base, rows.sized))
        for at, (rows, base) in enumerate(zip(microbatches, by_rows, strict=True))
    ]


def _normalised(counts: Sequence[float]) -> list[float]:
    total = sum(counts)
    return [count / total for count in counts]


def _counted(same: Sequence[Term], microbatches: Sequence[Rows], by_rows: list[float]) -> Any:
    if same[0].kind == Kind.SUM:
        return [1.0] * len(same)
    counts = [rows.count(term) for term, rows in zip(same, microbatches, strict=True)]
    # One wait for the device, not one for each.
    found = [count for count in counts if isinstance(count, torch.Tensor)]
    read = iter(torch.stack(found).tolist() if found else ())
    numbers = [next(read) if isinstance(count, torch.Tensor) else count for count in counts]
    return _normalised(numbers) if sum(numbers) else by_rows


def _weights(
    same: Sequence[Term], shares: Sequence[float], microbatches: Sequence[Rows], whole: Any
) -> list[float]:
    for term, rows in zip(same, microbatches, strict=True):
        for statistic in term.statistics:
            _check_statistic(statistic, rows, whole())
    return [
        share * math.prod(_ratio(factor, term, rows, whole()) for factor in term.factors)
        for share, term, rows in zip(shares, same, microbatches, strict=True)
    ]


def _ratio(factor: Factor, term: Term, own: Rows, whole: Rows) -> float:
    """What turns the microbatch's factor into the whole batch's."""
    if isinstance(factor.own, Value):
        ours, theirs = own.values(factor.own), whole.values(factor.whole)
        if ours is None or theirs is None:
            if factor.own.storage.from_arguments:
                raise _uncountable(term)
            return 1.0
        if ours.is_meta or torch.equal(ours, theirs):
            return 1.0
        if ours.numel() > 1:
            raise _uncountable(term)
    else:
        ours, theirs = own.sized.evaluate(factor.own), whole.sized.evaluate(factor.whole)
    above, below = map(float, (theirs, ours) if factor.power > 0 else (ours, theirs))
    if above != below and not (factor.power and below):
        raise _uncountable(term)
    if factor.power < 0 and below and not above and not is_masked_out(term.value, own.values):
        _warn(
            f"{_label(term)} is divided by a count that is zero in some microbatch, which is "
            "left out of it. If that may add something, clamp the count, as in count.clamp(min=1)"
        )
    return 1.0 if above == below else above / below


def _check_statistic(statistic: Factor, own: Rows, whole: Rows) -> None:
    ours, theirs = own.values(statistic.own), whole.values(statistic.whole)
    if ours is not None and theirs is not None and not ours.is_meta and not ours.equal(theirs):
        _warn(
            f"'{statistic.own.name}' is computed from all rows, and each microbatch has its own. "
            "For the whole batch's, compute it before the step and pass it as an argument"
        )


def _scales(
    terms: Sequence[Term], weights: Sequence[list[float]], at: int, base: float, sized: Sized
) -> dict[str, float]:
    scales: dict[str, float] = {}
    others = [t.value for t in terms if t.kind == Kind.OTHER and isinstance(t.value, Value)]
    counting = {id(v) for t, each in zip(terms, weights, strict=True) if each[at] for v in t.path}
    for term, each in zip(terms, weights, strict=True):
        is_constant = not isinstance(term.value, Value) or not term.value.storage.from_arguments
        if is_constant and math.isclose(sum(each), 1):
            continue
        # A term without labels is dropped after it was divided by their number.
        scale = each[at] / base
        value = next((v for v in term.path if not scale and id(v) not in counting), term.value)
        if is_constant or scales.setdefault(value.name, scale) != scale:
            raise _uncountable(term)
        readers = (other for other in others if other is not term.value)
        if any(value.producer in sized.replay(other).nodes for other in readers):
            raise _uncountable(term)
    return {name: scale for name, scale in scales.items() if scale != 1}


def _check_other(term: Term, microbatches: Sequence[Rows]) -> None:
    value = term.value
    if not isinstance(value, Value) or not value.storage.from_arguments or value.producer is None:
        return
    if isinstance(value.producer.op, Part):
        ignored = {_ignored_share(rows.leaves) for rows in microbatches}
        if len(ignored) > 1:
            raise InputError(
                f"{value.producer.op.label} computes the loss eagerly, so its labels cannot be "
                "counted, and microbatches ignore different numbers of them. Let it give a loss "
                "for each row or label, and take the mean outside it"
            )
        _warn(f"{value.producer.op.label} runs eagerly; its result is taken for a mean over rows")
    elif value.type.dtype.is_floating_point:
        _warn(f"'{value.name}' is no sum or mean over rows, so it is averaged over microbatches")


def _ignored_share(leaves: Sequence[Any]) -> float:
    labels = [x for x in leaves if isinstance(x, torch.Tensor) and x.dtype == torch.int64]
    return sum(int((x == PAD_VALUES["labels"]).sum()) for x in labels) / rows_of(leaves)


def _warn(text: str) -> None:
    warnings.warn(f"shardplan: {text}", stacklevel=2)


def _label(term: Term) -> str:
    return f"'{term.value.name}'" if isinstance(term.value, Value) else "a constant"


def _uncountable(term: Term) -> InputError:
    return InputError(
        f"cannot tell what share each microbatch has in {_label(term)}. Write it as a mean, or as "
        "a sum over rows times factors that follow from the arguments"
    )

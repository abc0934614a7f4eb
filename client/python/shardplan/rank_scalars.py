"""How the scalars of a joined batch follow from those that each rank would get under DDP.

Say two ranks have 3 and 5 labels, whose losses add up to a and b. A summed loss is a + b, and half
of that is the mean of the ranks' own. A mean loss is (a + b) / 8, from which DDP's
(a / 3 + b / 5) / 2 does not follow, though it would with as many labels on each rank.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence

import torch
from torch import nn

from shardplan.capture import Capture
from shardplan.capture.tape import Node, Replay, Source, Storage, TensorType, Value
from shardplan.local_batches import LocalCall
from shardplan.scalar_tails import Tail
from shardplan.tape_axes import (
    LABELLED,
    RESHAPES,
    Axis,
    Unjoinable,
    calls,
    named_arguments,
    working_dims,
)

_aten = torch.ops.aten
_KEEPS = {_aten.to, _aten.type_as, _aten.neg, _aten.clone, _aten.detach, _aten.alias, *RESHAPES}
_KEEPS |= {_aten.contiguous, _aten.sum, _aten.mean, _aten.squeeze}
_ADDS = {_aten.add, _aten.add_, _aten.sub, _aten.sub_}
_PRODUCTS = {_aten.mul, _aten.mul_}
_QUOTIENTS = {_aten.div, _aten.div_}
_ELEMENT_LOSSES = {_aten.mse_loss, _aten.l1_loss, _aten.smooth_l1_loss, _aten.huber_loss}
_ELEMENT_LOSSES |= {_aten.binary_cross_entropy, _aten.binary_cross_entropy_with_logits}
_POOLS = {_aten.sum, _aten.mean, _aten.var, _aten.std, _aten.var_mean, _aten.std_mean, _aten.amax}
_POOLS |= {_aten.amin, _aten.max, _aten.min, _aten.logsumexp, _aten.linalg_vector_norm}
_PRODUCTS_OF_MATRICES = {_aten.matmul, _aten.mm, _aten.einsum, _aten.linear}
_SUM_REDUCTION = 2


class _Kind(enum.Enum):
    # The mean of the ranks' own. So is a number that is the same on all.
    MEAN = enum.auto()
    SUM = enum.auto()


class RankScalars:
    """Raises Unjoinable where a result with rows would not be DDP's."""

    def __init__(self, made: Capture, call: LocalCall) -> None:
        assert made.trace is not None
        self._trace, self._total = made.trace, sum(call.counts)
        self._rows = Axis.of_rows(made.trace, self._total)
        self._own = self._from_rows(call.has_rows)
        count = sum(isinstance(leaf, TensorType) for leaf in made.trace.results)
        results = made.trace.tape.results[:count]
        for part in made.parts:
            if any(map(has_batch_statistics, part.members)):
                raise Unjoinable(f"{part.label} normalises over a rank's own rows")
        self._refuse_pooling(Replay(made.trace.tape, [v for v in results if v.type.shape]).nodes)
        places = [p for p, v in enumerate(results) if not v.type.shape and v.storage in self._own]
        self.has_scalars, self.tail = bool(places), Tail(made.trace, results, places)
        self._has_means, self._never = False, ""
        # Each mean cross-entropy: how to compute its labels, and the one that it ignores.
        self._labels: list[tuple[Replay, int]] = []
        try:
            self._refuse_pooling(made.trace.tape.nodes if places else [])
            # Among the results, the places of those that add up over ranks.
            self.sums = [place for place in places if self._kind_of(results[place]) is _Kind.SUM]
        except Unjoinable as reason:
            self._never = str(reason)

    def obstacle(self, call: LocalCall, whole: Callable[[Source], torch.Tensor]) -> str:
        """Why the joined batch's scalars do not give the means of the ranks' own, if so."""
        if self._never:
            return self._never
        if self._has_means and len(call.own_shapes) > 1:
            return "its loss is a mean, and the ranks' batches differ in size"
        for replay, ignored in self._labels:
            replayed = replay.run(whole, self._trace.sizes.evaluator(call.shapes))
            assert replayed is not None
            (labels,) = replayed
            by_row = (labels != ignored).reshape(sum(call.counts), -1).sum(1).cpu()
            if len({int(rows.sum()) for rows in by_row.split(list(call.counts))}) > 1:
                return "its loss is a mean over labels, of which the ranks have different numbers"
        return ""

    def _from_rows(self, has_rows: Sequence[bool]) -> set[Storage]:
        """What differs between ranks under DDP."""
        tape = self._trace.tape
        own = {v.storage for v, has in zip(tape.arguments, has_rows, strict=True) if v and has}
        for node in tape.nodes:
            results = list(filter(None, node.results))
            if (
                any(operand.storage in own for operand in node.operands())
                or any(isinstance(item, torch.SymInt | torch.SymFloat) for item in node.args)
                or any(isinstance(n, torch.SymInt) for value in results for n in value.type.shape)
            ):
                own.update(result.storage for result in results)
        return own

    def _refuse_pooling(self, nodes: Sequence[Node]) -> None:
        among = set(nodes)
        for node, op, first in calls(self._trace):
            result = node.results[0]
            is_float = result is not None and result.type.dtype.is_floating_point
            if node not in among or not result or not result.type.shape or not is_float:
                continue
            if op is _aten.batch_norm and named_arguments(node)["training"]:
                raise Unjoinable(f"{node.name} normalises over a rank's own rows")
            scalars = [v.storage for v in node.operands() if not v.type.shape]
            if any(scalar.from_arguments and scalar in self._own for scalar in scalars):
                raise Unjoinable(f"{node.name} uses a number that is over a rank's own rows")
            pools = op in _POOLS and any(self._has_rows(first, dim) for dim in working_dims(node))
            if first.storage in self._own and (pools or self._mixes_rows(node, result)):
                raise Unjoinable(f"{node.name} combines a rank's own rows")

    def _has_rows(self, value: Value, dim: int) -> bool:
        if not value.type.shape:
            return False
        if not self._rows.is_fixed:
            return self._rows.is_within(value, dim)
        return dim % len(value.type.shape) == 0 and (value.type.hints[0] or 0) % self._total == 0

    def _mixes_rows(self, node: Node, result: Value) -> bool:
        """As a contrastive loss and a covariance do."""
        if node.op.overloadpacket not in _PRODUCTS_OF_MATRICES:
            return False
        operands = [value for value in node.operands() if value.storage in self._own]
        if self._rows.is_fixed:
            return len(operands) > 1 and len(result.type.shape) < 3
        return any(map(self._rows.dims_in, operands)) and len(self._rows.dims_in(result)) != 1

    def _kind_of(self, scalar: Value) -> _Kind:
        node = scalar.producer
        if scalar.storage not in self._own:
            return _Kind.MEAN
        op = node and getattr(node.op, "overloadpacket", None)
        kind = None
        if node and op and scalar.type.dtype.is_floating_point:
            reduces = any(operand.type.shape for operand in node.operands())
            kind = self._reduction(node, op) if reduces else self._arithmetic(node, op)
        if kind is None:
            raise Unjoinable(f"its scalar '{scalar.name}' is no plain sum or mean over rows")
        return kind

    def _arithmetic(self, node: Node, op: object) -> _Kind | None:
        first, second = node.args[0], node.args[1] if len(node.args) > 1 else None
        if op in _KEEPS:
            return self._kind_of(first)
        if op in _ADDS:
            kinds = {self._kind_of(x) for x in (first, second) if isinstance(x, Value)}
            if not isinstance(second, Value) and second != 0:
                kinds.add(_Kind.MEAN)
            is_plain = isinstance(second, Value | int | float)
            return kinds.pop() if is_plain and len(kinds) == 1 else None
        if op in _PRODUCTS and self._is_common(first):
            first, second = second, first
        if (op not in _PRODUCTS and op not in _QUOTIENTS) or not self._is_common(second):
            return None
        kind = self._kind_of(first) if isinstance(first, Value) else None
        # Where the trace has fixed the number of rows, any number may stand for it.
        return None if self._rows.is_fixed and not isinstance(second, Value) else kind

    def _is_common(self, item: object) -> bool:
        if isinstance(item, Value):
            return item.storage not in self._own
        return isinstance(item, int | float)

    def _reduction(self, node: Node, op: object) -> _Kind | None:
        named = named_arguments(node)
        is_loss = op in LABELLED or op in _ELEMENT_LOSSES
        if op is _aten.sum or (is_loss and named["reduction"] == _SUM_REDUCTION):
            return _Kind.SUM
        if not (is_loss or op is _aten.mean) or None in node.args[0].type.hints:
            return None
        if op not in LABELLED or node.args[1].type.dtype.is_floating_point:
            self._has_means = True
            return _Kind.MEAN
        replay = Replay(self._trace.tape, [node.args[1]])
        if named["weight"] is not None or not replay.is_repeatable:
            return None
        if not self._has_rows(node.args[1], 0) or not all(map(_keeps_row_order, replay.nodes)):
            return None
        self._labels.append((replay, named["ignore_index"]))
        return _Kind.MEAN


def _keeps_row_order(node: Node) -> bool:
    moves = (_aten.t, _aten.transpose, _aten.permute, _aten.numpy_T, _aten.cat, _aten.stack)
    return node.op.overloadpacket not in (*moves, _aten.repeat, _aten.movedim)


def has_batch_statistics(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training

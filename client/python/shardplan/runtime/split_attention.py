"""Attention whose queries, keys and values are all split along the sequence: by heads, by gathered
keys, or round a ring. docs/attention.md explains them, and shard/strategy/split_attention_cost.c
counts their collectives and buffers.

Tensors are [batch, sequence, heads, width]. Key and value travel as one, side by side.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from shardplan.errors import ShardplanError
from shardplan.layout import Layout, Position, Split
from shardplan.runtime.attention_blocks import Spans
from shardplan.runtime.call import Call
from shardplan.runtime.masks import Mask
from shardplan.runtime.merged_attention import Way, attend_by, band_of
from shardplan.transport import Transport, Wait
from shardplan.transport.move import Move
from shardplan.transport.permutation import member_number, permutation
from shardplan.v1 import plan_pb2

Tensor = torch.Tensor
_SEQUENCE, _HEADS = 1, 2


@dataclass(frozen=True)
class _Shares:
    """A sequence over a group. To balance a causal mask, member r and member N - 1 - r trade the
    last `traded` places of their shards, so that each has an early part and a late one."""

    shards: tuple[range, ...]
    traded: int

    def spans(self, member: int) -> Spans:
        own, partners = self.shards[member], self.shards[-1 - member]
        if not self.traded or own == partners:
            return [own]
        return [own[: -self.traded], partners[-self.traded :]]


@functools.lru_cache(maxsize=1024)
def _shares(length: int, position: Position, axes: tuple[int, ...], is_balanced: bool) -> _Shares:
    members = sorted(position.group(axes), key=lambda member: member_number(member, axes))
    shards = tuple(member.cut(length, axes) for member in members)
    return _Shares(shards, min(map(len, shards)) // 2 if is_balanced else 0)


class _InGroup(Way):
    """Over the ranks that differ on `axes`, which split the sequence in this order."""

    def __init__(
        self, transport: Transport, axes: tuple[int, ...], band: Mask, is_balanced: bool
    ) -> None:
        self._transport, self._axes, self._is_balanced = transport, axes, is_balanced
        position = transport.position
        self._own, self._size = member_number(position, axes), position.group_size(axes)
        self._queries = _shares(band.queries, position, axes, is_balanced)
        self._keys = _shares(band.keys, position, axes, is_balanced)
        super().__init__(band, self._own_queries(band))

    def _own_queries(self, band: Mask) -> Spans:
        return self._queries.spans(self._own)

    def send_rows(self, rows: Tensor) -> Tensor:
        if not self._queries.traded:
            return super().send_rows(rows)
        return self._trade(rows.clone(memory_format=torch.contiguous_format), self._queries)

    def return_rows(self, rows: Tensor) -> Tensor:
        return self._trade(rows, self._queries)

    def _pass(self, tensor: Tensor, receivers: tuple[int, ...]) -> Wait:
        move = permutation(tuple(tensor.shape), self._axes, receivers)
        return self._transport.start([move], [tensor])

    def _trade(self, tensor: Tensor, shares: _Shares) -> Tensor:
        """In place. A second trade undoes it."""
        if shares.traded:
            start = len(shares.shards[self._own]) - shares.traded
            tail = tensor.narrow(_SEQUENCE, start, shares.traded)
            (traded,) = self._pass(tail, tuple(reversed(range(self._size))))()
            tail.copy_(traded)
        return tensor

    def _layout(self, dim: int | None) -> Layout:
        return Layout(tuple((Split(self._axes),) if d == dim else () for d in range(4)))

    def _move(self, kind: Any, local: Tensor, whole: list[int], *ends: Layout) -> Tensor:
        return self._transport.run([Move(kind, tuple(sorted(self._axes)), (*whole,), *ends)], local)


class _ByHeads(_InGroup):
    """Each rank takes the whole sequence for some of the heads (DeepSpeed-Ulysses)."""

    def _own_queries(self, band: Mask) -> Spans:
        return [range(band.queries)]

    def own_heads(self, sinks: Tensor) -> Tensor:
        return sinks.chunk(self._size)[self._own]

    def _to_heads(self, local: Tensor, length: int) -> Tensor:
        batch, _, heads, width = local.shape
        ends = self._layout(_SEQUENCE), self._layout(_HEADS)
        return self._move(plan_pb2.Step.ALL_TO_ALL, local, [batch, length, heads, width], *ends)

    def send_rows(self, rows: Tensor) -> Tensor:
        return self._to_heads(rows, self.band.queries)

    def return_rows(self, rows: Tensor) -> Tensor:
        batch, length, heads, width = rows.shape
        whole = [batch, length, heads * self._size, width]
        ends = self._layout(_HEADS), self._layout(_SEQUENCE)
        return self._move(plan_pb2.Step.ALL_TO_ALL, rows, whole, *ends)

    def _repeats(self, k: Tensor) -> int:
        """How often each key head is sent, so that every rank gets those of its query heads."""
        return self._size // math.gcd(self._size, k.shape[_HEADS])

    def _send_keys(self, k: Tensor, v: Tensor) -> Tensor:
        spread = [t[:, :, :, None].expand(-1, -1, -1, self._repeats(k), -1) for t in (k, v)]
        return self._to_heads(torch.cat(spread, -1).flatten(2, 3), self.band.keys)

    def forward(self, k: Tensor, v: Tensor, attend: Callable[[Tensor, Spans], None]) -> None:
        attend(self._send_keys(k, v), [range(self.band.keys)])

    def backward(self, k: Tensor, v: Tensor, attend: Callable[[Tensor, Spans], Tensor]) -> Tensor:
        spans = [range(self.band.keys)]
        for_kv = self.return_rows(attend(self._send_keys(k, v), spans).to(k.dtype))
        repeats = self._repeats(k)
        return for_kv.unflatten(_HEADS, (-1, repeats)).sum(3) if repeats > 1 else for_kv


class _ByGathering(_InGroup):
    """All keys come to each rank, and again for backward."""

    def _whole_shape(self, k: Tensor, v: Tensor) -> list[int]:
        return [len(k), self.band.keys, k.shape[_HEADS], k.shape[-1] + v.shape[-1]]

    def _gather(self, k: Tensor, v: Tensor) -> Tensor:
        ends = self._layout(_SEQUENCE), self._layout(None)
        kv = torch.cat([k, v], -1)
        return self._move(plan_pb2.Step.GATHER, kv, self._whole_shape(k, v), *ends)

    def forward(self, k: Tensor, v: Tensor, attend: Callable[[Tensor, Spans], None]) -> None:
        attend(self._gather(k, v), [range(self.band.keys)])

    def backward(self, k: Tensor, v: Tensor, attend: Callable[[Tensor, Spans], Tensor]) -> Tensor:
        terms = attend(self._gather(k, v), [range(self.band.keys)]).to(k.dtype)
        partial = Layout(self._layout(None).dims, tuple((a, "sum") for a in sorted(self._axes)))
        ends = partial, self._layout(_SEQUENCE)
        return self._move(plan_pb2.Step.REDUCE_SCATTER, terms, self._whole_shape(k, v), *ends)


class _RoundARing(_InGroup):
    """Each rank passes keys on to the next while it works on them. In backward, the sum of their
    gradients follows them a step behind, and ends at home."""

    @functools.cached_property
    def _distances(self) -> list[int]:
        """How far round the ring a shard is at each step. It visits only the ranks that see it."""
        size, band = self._size, self.band
        shortest = min(map(len, self._keys.shards))
        if self._is_balanced or band.queries != band.keys or not shortest:
            return list(range(size))
        later = min(size - 1, -(min(band.lowest, 0) // shortest))
        earlier = min(size - 1 - later, -(-max(band.highest, 0) // shortest))
        return [*range(later + 1), *range(size - earlier, size)]

    def _own_keys(self, k: Tensor, v: Tensor) -> Tensor:
        """With room for the longest shard, so that all messages are alike."""
        batch, length, heads, width = k.shape
        longest = max(map(len, self._keys.shards))
        kv = k.new_empty(batch, longest, heads, width + v.shape[-1])
        kv[:, :length, :, :width], kv[:, :length, :, width:] = k, v
        return self._trade(kv, self._keys)

    def _pass_on(self, tensor: Tensor, step: int) -> Wait:
        """To where the keys of this step are at the next, or home after the last."""
        ahead = self._distances[(step + 1) % len(self._distances)] - self._distances[step]
        return self._pass(tensor, tuple((m + ahead) % self._size for m in range(self._size)))

    def _spans(self, step: int) -> Spans:
        return self._keys.spans((self._own - self._distances[step]) % self._size)

    def forward(self, k: Tensor, v: Tensor, attend: Callable[[Tensor, Spans], None]) -> None:
        kv, last = self._own_keys(k, v), len(self._distances) - 1
        for step in range(last):
            arrival = self._pass_on(kv, step)
            attend(kv, self._spans(step))
            (kv,) = arrival()
            del arrival  # it holds what was sent
        attend(kv, self._spans(last))

    def backward(self, k: Tensor, v: Tensor, attend: Callable[[Tensor, Spans], Tensor]) -> Tensor:
        kv, last = self._own_keys(k, v), len(self._distances) - 1
        # The arrivals that are awaited.
        keys: list[Wait] = []
        sums: list[Wait] = []
        for step in range(last + 1):
            if step < last:
                keys.append(self._pass_on(kv, step))
            terms = attend(kv, self._spans(step))
            if sums:
                terms.add_(*sums.pop()())
            if keys:
                (kv,) = keys.pop()()
            if step:
                sums.append(self._pass_on(terms, step))
            else:
                own = terms
            del terms
        del kv
        if sums:
            own.add_(*sums.pop()())
        return self._trade(own[:, : k.shape[_SEQUENCE]].to(k.dtype), self._keys)


_WAYS: dict[str, Callable[..., Way]] = {
    "heads": _ByHeads,
    "gather": _ByGathering,
    "ring": _RoundARing,
}


def split_attention(call: Call) -> None:
    """Replaces the call's kernel, which is PyTorch's attention or ours."""
    strategy, given, transport = call.strategy, call.arguments, call.rank.transport
    if strategy.attention not in _WAYS or transport is None:
        raise ShardplanError(f"{strategy.op}: the plan needs a newer shardplan package")
    queries, keys = (shape[2] for shape in call.input_shapes[:2])
    highest = 0 if given.get("is_causal") else given.get("highest")
    band = band_of(queries, keys, given.get("lowest"), highest)
    axes = call.input_layout(0).axes_of(2)
    way = _WAYS[strategy.attention](transport, axes, band, strategy.balanced)
    optional = "sinks", "cap", "scale", "key_mask", "segments"
    call.kernel = lambda args: attend_by(
        way, args["query"], args["key"], args["value"], *map(args.get, optional)
    )

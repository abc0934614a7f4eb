"""Attention of some of the queries to some of the keys, cut into calls that the kernels take.

A tensor is [batch, sequence, heads, width], and holds *spans* of the whole sequence, end to end.
Key and value are one tensor, side by side in the last dimension.
"""

from __future__ import annotations

import bisect
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch._subclasses.fake_tensor import is_fake

from shardplan.runtime import attention
from shardplan.runtime.attention_kernels import (
    Kernel,
    Products,
    Scoring,
    accumulator_dtype,
    choose_kernels,
    needs_dense_bias,
)
from shardplan.runtime.masks import Mask, documents_in, hides_no_key

Tensor = torch.Tensor
Spans = Sequence[range]

# A GPU needs larger tiles of scores than fit a CPU's cache, or it waits for the host.
_KEY_TILES_ON_CUDA = 8


class _Block(NamedTuple):
    """Places in the whole batch and sequence."""

    rows: slice
    queries: range
    keys: range
    has_segments: bool = False


class _Call(NamedTuple):
    kernel: Kernel
    mask: Mask
    # Indices of the local tensors: of queries and results, of their sums, and of keys.
    queries: tuple[slice, ...]
    sums: tuple[slice, ...]
    keys: tuple[slice, ...]


def _common(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _tiles(whole: range, times: int = 1) -> list[range]:
    size = times * attention.QUERY_TILE
    return [whole[at : at + size] for at in range(0, len(whole), size)]


def _with_shifts(spans: Spans) -> Iterator[tuple[range, int]]:
    """What must be added to a place in the span to find it in the tensor."""
    start = 0
    for span in spans:
        yield span, start - span.start
        start += len(span)


class _Cutter:
    def __init__(self, mask: Mask, q: Tensor, like_value: Tensor, scoring: Scoring) -> None:
        self._flash, self._general = choose_kernels(q, like_value.shape[-1], scoring)
        has_values = not is_fake(q) and not q.is_meta
        may_gain = mask.key_mask is not None and (not q.is_cuda or self._flash is not None)
        if has_values and may_gain and hides_no_key(mask.key_mask):
            mask = dataclasses.replace(mask, key_mask=None)
        segments = mask.key_segments if has_values else None
        self._documents = None if segments is None else documents_in(segments, len(segments))
        self._mask, self._key_tiles = mask, _KEY_TILES_ON_CUDA if q.is_cuda else 1

    def calls(self, query_spans: Spans, key_spans: Spans) -> Iterator[_Call]:
        pairs = itertools.product(_with_shifts(query_spans), _with_shifts(key_spans))
        for (queries, query_shift), (keys, key_shift) in pairs:
            for part in self._by_documents(queries, keys):
                for kernel, mask, (rows, i, j, _) in self._for_kernels(part):
                    these = slice(i.start + query_shift, i.stop + query_shift)
                    seen = slice(j.start + key_shift, j.stop + key_shift)
                    sums = rows, slice(None), these
                    yield _Call(kernel, mask, (rows, these), sums, (rows, seen))

    def _by_documents(self, queries: range, keys: range) -> Iterator[_Block]:
        segments = self._mask.key_segments
        if segments is None or self._documents is None:
            yield _Block(slice(None), queries, keys, segments is not None)
            return
        for row in range(len(segments)):
            rows = slice(row, row + 1) if len(segments) > 1 else slice(None)
            for run in self._runs_of_documents(row, queries, keys):
                span = range(run[0].start, run[-1].stop)
                yield _Block(rows, _common(span, queries), _common(span, keys), len(run) > 1)

    def _runs_of_documents(self, row: int, queries: range, keys: range) -> Iterator[list[range]]:
        """Those that have some of the queries and of the keys. Short ones share a tile, and a long
        one is alone, and so needs no mask."""
        assert self._documents is not None
        bounds, origin = self._documents.bounds_on_host, row * self._mask.keys
        first = bisect.bisect_right(bounds, origin + max(queries.start, keys.start)) - 1
        end = bisect.bisect_left(bounds, origin + min(queries.stop, keys.stop))
        run: list[range] = []
        for start, stop in itertools.pairwise(bounds[first : end + 1]):
            document = range(start - origin, stop - origin)
            if run and document.stop - run[0].start > attention.QUERY_TILE:
                yield run
                run = []
            run.append(document)
        if run:
            yield run

    def _seen_by(self, queries: range, keys: range) -> range:
        whole = self._mask
        return _common(keys, range(queries.start + whole.lowest, queries.stop + whole.highest))

    def _within_band(self, block: _Block) -> Iterator[tuple[Mask, _Block]]:
        """Without the queries and keys that the band joins to nothing, if any are left."""
        whole, (rows, queries, keys, has_segments) = self._mask, block
        queries = _common(queries, range(keys.start - whole.highest, keys.stop - whole.lowest))
        keys = self._seen_by(queries, keys)
        if queries and keys and whole.lowest <= whole.highest:
            mask = (whole if has_segments else whole.without_segments()).part(rows, queries, keys)
            yield mask, _Block(rows, queries, keys, has_segments)

    def _for_kernels(self, whole: _Block) -> Iterator[tuple[Kernel, Mask, _Block]]:
        for mask, block in self._within_band(whole):
            if self._flash is not None and self._flash.takes(mask):
                yield self._flash, mask, block
                continue
            for queries, keys in self._parts(mask, block.queries, block.keys):
                for found in self._within_band(block._replace(queries=queries, keys=keys)):
                    yield self._general, *found

    def _parts(self, mask: Mask, queries: range, keys: range) -> list[tuple[range, range]]:
        if isinstance(self._general, Products):
            seen = ((tile, self._seen_by(tile, keys)) for tile in _tiles(queries))
            return [(tile, part) for tile, js in seen for part in _tiles(js, self._key_tiles)]
        if not needs_dense_bias(mask):
            return [(queries, keys)]
        if mask.hides_earlier or mask.key_segments is not None:
            return [(tile, keys) for tile in _tiles(queries)]
        # All see the keys before the first query's last, and the rest is causal from the top left.
        return [(queries, keys[: mask.highest]), (queries, keys[mask.highest :])]


class Forward:
    """The result for the queries `q`, as their keys come."""

    def __init__(
        self, mask: Mask, scoring: Scoring, q: Tensor, spans: Spans, like_value: Tensor
    ) -> None:
        self._cutter = _Cutter(mask, q, like_value, scoring)
        self._q, self._spans = q, spans
        batch, length, heads, _ = q.shape
        dtype = accumulator_dtype(q.dtype)
        self._y = q.new_zeros(batch, length, heads, like_value.shape[-1], dtype=dtype)
        # Not minus infinity, whose difference from itself is no number.
        self._sums = q.new_full((batch, heads, length), torch.finfo(dtype).min, dtype=dtype)

    def begin_with(self, sinks: Tensor) -> None:
        """A sink is one more score of its head, for a value of zeros."""
        self._sums.copy_(sinks.view(1, -1, 1))

    def attend(self, kv: Tensor, spans: Spans) -> None:
        for call in self._cutter.calls(self._spans, spans):
            k, v = kv[call.keys].tensor_split([self._q.shape[-1]], -1)
            self._merge(call, *call.kernel.forward(call.mask, self._q[call.queries], k, v))

    def _merge(self, call: _Call, y: Tensor, sums: Tensor) -> None:
        so_far = self._sums[call.sums]
        share = (sums - so_far).sigmoid_().mT[..., None]
        self._y[call.queries].mul_(1 - share).addcmul_(y, share)
        so_far.copy_(torch.logaddexp(so_far, sums))

    def finish(self) -> tuple[Tensor, Tensor]:
        """Backward's kernels want the sum 0 for a query that has seen nothing."""
        is_empty = self._sums == torch.finfo(self._sums.dtype).min
        return self._y.to(self._q.dtype), self._sums.masked_fill_(is_empty, 0)


class Backward:
    """The queries' gradient, as their keys come again."""

    def __init__(self, mask: Mask, scoring: Scoring, spans: Spans, *given: Tensor) -> None:
        self._q, self._y, self._grad, self._sums = given
        self._cutter, self._spans = _Cutter(mask, self._q, self._y, scoring), spans
        self._for_q = self._q.new_zeros(self._q.shape, dtype=self._sums.dtype)

    def for_sinks(self, sinks: Tensor) -> Tensor:
        pull = self._grad.to(self._sums.dtype, copy=True).mul_(self._y).sum(-1).mT
        return -((sinks.view(1, -1, 1) - self._sums).exp_() * pull).sum((0, 2))

    def attend(self, kv: Tensor, spans: Spans) -> Tensor:
        """Returns what these queries add to the gradient of `kv`, in float32 at least."""
        for_kv = kv.new_zeros(kv.shape, dtype=self._sums.dtype)
        for call in self._cutter.calls(self._spans, spans):
            self._add(call, kv[call.keys], for_kv[call.keys])
        return for_kv

    def _add(self, call: _Call, kv: Tensor, for_kv: Tensor) -> None:
        grad, q, y = (tensor[call.queries] for tensor in (self._grad, self._q, self._y))
        k, v = kv.tensor_split([q.shape[-1]], -1)
        terms = call.kernel.backward(call.mask, grad, q, k, v, y, self._sums[call.sums])
        totals = self._for_q[call.queries], *for_kv.tensor_split([q.shape[-1]], -1)
        for total, term in zip(totals, terms, strict=True):
            total.add_(term)

    def finish(self) -> Tensor:
        return self._for_q.to(self._q.dtype)

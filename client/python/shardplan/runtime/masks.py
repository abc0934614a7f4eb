"""A mask as the plan describes it: a band, and vectors along the keys. See docs/attention.md."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from shardplan.runtime.versions import version_of

_Fact = TypeVar("_Fact")
# The efficient kernel copies a mask whose rows do not start at a multiple of this many elements.
_ALIGNMENT = 16

# By storage. The plan makes a vector anew in each call, and all layers share it.
_facts: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def _remembered(find: Callable[..., _Fact]) -> Callable[..., _Fact]:
    @functools.wraps(find)
    def recall(vector: torch.Tensor, *more: Any) -> _Fact:
        known = _facts.setdefault(vector.untyped_storage(), {})
        version = version_of(vector)
        key = find, vector.shape, vector.stride(), vector.storage_offset(), version, more
        if key not in known:
            known[key] = find(vector, *more)
        fact: _Fact = known[key]
        return fact

    return recall


@_remembered
def hides_no_key(key_mask: torch.Tensor) -> bool:
    """The host waits for the device."""
    return bool(key_mask.all())


class Documents(NamedTuple):
    """The runs of equal segment numbers, with the batch's rows laid end to end."""

    longest: int
    # Where each starts, and then where the last ends; on the device.
    bounds: torch.Tensor
    bounds_on_host: list[int]


@_remembered
def documents_in(segments: torch.Tensor, batch: int) -> Documents | None:
    """None if a number may come in two runs of one row. The host waits for the device."""
    steps = segments.cpu().long().expand(batch, -1)
    if bool((steps[:, 1:] < steps[:, :-1]).any()):
        return None
    starts = torch.ones_like(steps, dtype=torch.bool, memory_format=torch.contiguous_format)
    starts[:, 1:] = steps[:, 1:] != steps[:, :-1]
    bounds = torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero().flatten()
    longest = int(bounds.diff().max())
    return Documents(longest, bounds.int().to(segments.device, non_blocking=True), bounds.tolist())


def as_bias(seen: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """What a kernel adds to the scores."""
    *rows, keys = seen.shape
    bias = seen.new_full((*rows, keys + -keys % _ALIGNMENT), -torch.inf, dtype=dtype)
    return bias[..., :keys].masked_fill_(seen, 0)


shared_bias = _remembered(as_bias)


@dataclass(frozen=True)
class Mask:
    """Query i sees key j if lowest <= j - i <= highest, key_mask[j] is true and query_segments[i]
    equals key_segments[j]. The vectors have a row for each of the batch, or one for all."""

    queries: int
    keys: int
    lowest: int
    highest: int
    key_mask: torch.Tensor | None = None
    query_segments: torch.Tensor | None = None
    key_segments: torch.Tensor | None = None

    @property
    def hides_earlier(self) -> bool:
        return self.lowest > 1 - self.queries

    @property
    def hides_later(self) -> bool:
        return self.highest < self.keys - 1

    def of_queries(self, start: int, stop: int) -> tuple[Mask, slice]:
        """With only the keys that the band lets those see, but one at least."""
        first = min(max(0, start + self.lowest), self.keys - 1)
        keys = slice(first, max(first + 1, min(self.keys, stop + self.highest)))
        return self.part(slice(None), range(start, stop), range(first, keys.stop)), keys

    def part(self, rows: slice, queries: range, keys: range) -> Mask:
        def cut(vector: torch.Tensor | None, places: range) -> torch.Tensor | None:
            if vector is not None and len(vector) > 1 and rows != slice(None):
                vector = vector[rows]
            is_whole = vector is None or vector.shape[1] == len(places)
            return vector if is_whole or vector is None else vector[:, places.start : places.stop]

        return Mask(
            queries=len(queries),
            keys=len(keys),
            lowest=self.lowest + queries.start - keys.start,
            highest=self.highest + queries.start - keys.start,
            key_mask=cut(self.key_mask, keys),
            query_segments=cut(self.query_segments, queries),
            key_segments=cut(self.key_segments, keys),
        )

    def without_segments(self) -> Mask:
        return dataclasses.replace(self, query_segments=None, key_segments=None)

    def dense(self, device: torch.device) -> torch.Tensor:
        seen = torch.ones((1, 1, self.queries, self.keys), dtype=torch.bool, device=device)
        if self.hides_later:
            seen.tril_(max(self.highest, -self.queries))
        if self.hides_earlier:
            seen.triu_(min(self.lowest, self.keys))
        if self.key_mask is not None:
            seen = seen & self.key_mask[:, None, None, :]
        if self.query_segments is not None and self.key_segments is not None:
            seen = seen & (
                self.query_segments[:, None, :, None] == self.key_segments[:, None, None, :]
            )
        return seen

    def dense_bias(self, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return as_bias(self.dense(device), dtype)

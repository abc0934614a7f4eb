"""Attention that is merged from blocks of keys, as a differentiable function. That serves a split
sequence, and shardplan.merged_attention, for whose sinks and cap PyTorch has no op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from shardplan.runtime.attention_blocks import Backward, Forward, Spans
from shardplan.runtime.attention_kernels import Scoring
from shardplan.runtime.masks import Mask

Tensor = torch.Tensor

MERGED_OP = "shardplan.merged_attention.default"


def band_of(queries: int, keys: int, lowest: int | None, highest: int | None) -> Mask:
    lowest = -queries if lowest is None else lowest
    return Mask(queries, keys, lowest, keys if highest is None else highest)


class Way:
    """How queries and keys come together. In this one, they are together already.

    Tensors are [batch, sequence, heads, width]. `attend` takes key and value side by side."""

    def __init__(self, band: Mask, query_spans: Spans) -> None:
        """`band` is the whole sequence's mask without its vectors."""
        self.band, self.query_spans = band, query_spans

    def own_heads(self, sinks: Tensor) -> Tensor:
        return sinks

    def send_rows(self, rows: Tensor) -> Tensor:
        """Queries, or their results or gradients, to where they are worked on."""
        return rows if rows.stride(-1) == 1 else rows.contiguous()

    def return_rows(self, rows: Tensor) -> Tensor:
        """It may write to `rows`."""
        return rows

    def forward(self, k: Tensor, v: Tensor, attend: Callable[[Tensor, Spans], None]) -> None:
        attend(torch.cat([k, v], -1), [range(self.band.keys)])

    def backward(self, k: Tensor, v: Tensor, attend: Callable[[Tensor, Spans], Tensor]) -> Tensor:
        """Returns the gradient of this rank's keys and values."""
        return attend(torch.cat([k, v], -1), [range(self.band.keys)]).to(k.dtype)


def _mask(band: Mask, key_mask: Tensor | None, segments: Tensor | None) -> Mask:
    return Mask(band.queries, band.keys, band.lowest, band.highest, key_mask, segments, segments)


class _Merged(torch.autograd.Function):
    """It saves what one kernel would: its operands and its result as they are, and the sums."""

    @staticmethod
    def forward(ctx: Any, way: Way, scoring: Scoring, *operands: Any) -> Tensor:
        q, k, v, sinks, *vectors = operands
        run = Forward(_mask(way.band, *vectors), scoring, way.send_rows(q), way.query_spans, v)
        if sinks is not None:
            run.begin_with(sinks)
        way.forward(k, v, run.attend)
        y, sums = run.finish()
        del run
        y = way.return_rows(y)
        ctx.way, ctx.scoring = way, scoring
        ctx.save_for_backward(y, sums, *operands)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        y, sums, q, k, v, sinks, *vectors = ctx.saved_tensors
        way, mask = ctx.way, _mask(ctx.way.band, *vectors)
        run = Backward(mask, ctx.scoring, way.query_spans, *map(way.send_rows, (q, y, grad)), sums)
        for_sinks = None if sinks is None else run.for_sinks(sinks).to(sinks.dtype)
        for_kv = way.backward(k, v, run.attend)
        for_q = run.finish()
        del run
        for_k, for_v = (part.contiguous() for part in for_kv.tensor_split([k.shape[-1]], -1))
        del for_kv
        return None, None, way.return_rows(for_q), for_k, for_v, for_sinks, None, None


def attend_by(
    way: Way,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    cap: float | None,
    scale: float | None,
    key_mask: Tensor | None,
    segments: Tensor | None,
) -> Tensor:
    """Its tensors are [batch, heads, sequence, width]."""
    operands = [tensor.transpose(1, 2) for tensor in (query, key, value)]
    sinks = None if sinks is None else way.own_heads(sinks.flatten())
    y: Tensor = _Merged.apply(way, Scoring(scale, cap), *operands, sinks, key_mask, segments)
    return y.transpose(1, 2)


def merged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None = None,
    cap: float | None = None,
    scale: float | None = None,
    key_mask: Tensor | None = None,
    segments: Tensor | None = None,
    lowest: int | None = None,
    highest: int | None = None,
    offset: int = 0,
) -> Tensor:
    """`offset` is the place of the first of these queries among all."""
    end = offset + query.shape[2]
    way = Way(band_of(end, key.shape[2], lowest, highest), [range(offset, end)])
    return attend_by(way, query, key, value, sinks, cap, scale, key_mask, segments)


_library = torch.library.Library("shardplan", "FRAGMENT")
_library.define(
    "merged_attention(Tensor query, Tensor key, Tensor value, Tensor? sinks=None, float? cap=None,"
    " float? scale=None, Tensor? key_mask=None, Tensor? segments=None, SymInt? lowest=None,"
    " SymInt? highest=None, SymInt offset=0) -> Tensor"
)
_library.impl("merged_attention", merged_attention, "CompositeImplicitAutograd")

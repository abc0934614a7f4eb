"""shardplan.attention: attention under a described mask, by the best kernel that the device has.

No route builds more of the mask than a tile of queries needs, and none saves a mask or repeated
keys for backward. ops/attention_memory.c counts what each allocates.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.backends import cuda
from torch.nn.attention import SDPBackend
from torch.nn.functional import scaled_dot_product_attention

from shardplan.runtime.attention_kernels import (
    BOTTOM_RIGHT,
    CPU_FLASH,
    CPU_FLASH_BACKWARD,
    FLASH_ALIGNMENT,
    TOP_LEFT,
)
from shardplan.runtime.masks import (
    Documents,
    Mask,
    as_bias,
    documents_in,
    hides_no_key,
    shared_bias,
)
from shardplan.runtime.remaking import Remaking

OP = "shardplan.attention.default"
QUERY_TILE = 512

_aten = torch.ops.aten
# Flash's backward pads each document by this many rows, and its grid has room for only so many.
_DOCUMENT_PADDING, _MOST_DOCUMENTS = 128, 65535
_WIDEST_WINDOWED_HEAD = 128


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    key_mask: torch.Tensor | None = None,
    segments: torch.Tensor | None = None,
    lowest: int | None = None,
    highest: int | None = None,
    offset: int = 0,
) -> torch.Tensor:
    """`offset` is the place of the first of these queries among all."""
    queries, keys = query.shape[-2], key.shape[-2]
    mask = Mask(
        queries,
        keys,
        lowest=-queries if lowest is None else lowest + offset,
        highest=keys if highest is None else highest + offset,
        key_mask=key_mask,
        query_segments=None if segments is None else segments[:, offset : offset + queries],
        key_segments=segments,
    )
    run = _Run(query, dropout_p, scale)
    with run.saving():
        if attn_mask is not None or not queries * keys:
            return run.by_pytorchs_op(query, key, value, attn_mask)
        return run.under(mask, query, key, value)


_library = torch.library.Library("shardplan", "FRAGMENT")
_library.define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0.0,"
    " float? scale=None, Tensor? key_mask=None, Tensor? segments=None, SymInt? lowest=None,"
    " SymInt? highest=None, SymInt offset=0) -> Tensor"
)
_library.impl("attention", attention, "CompositeImplicitAutograd")


def _repeat_heads(heads: int, tensor: torch.Tensor) -> torch.Tensor:
    batch, groups, length, width = tensor.shape
    spread = tensor[:, :, None].expand(batch, groups, heads // groups, length, width)
    return spread.contiguous().flatten(1, 2)


def _rows_like(shape: Any, strides: Any, start: int, whole: torch.Tensor) -> torch.Tensor:
    return whole.new_empty_strided(shape, strides).copy_(whole.narrow(-2, start, shape[-2]))


def _keys_in(part: slice, tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.shape[-2] == part.stop - part.start else tensor[..., part, :]


class _Run:
    """One call. Each `by_` method is a route; it gives None where its kernel cannot serve."""

    def __init__(self, query: torch.Tensor, dropout_p: float, scale: float | None) -> None:
        self._dropout_p, self._scale = dropout_p, scale
        # Under torch.compile no value can be read, and the compiler decides what is saved.
        self._has_values = not is_fake(query) and not query.is_meta
        self._remaking = Remaking()

    def saving(self) -> contextlib.AbstractContextManager[None]:
        is_needed = self._has_values and torch.is_grad_enabled()
        return self._remaking.saving() if is_needed else contextlib.nullcontext()

    def under(self, mask: Mask, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        mask, documents = self._read(mask, q, k, v)
        if documents and (y := self.by_flash(mask, q, k, v, documents)) is not None:
            return y
        mask, seen = mask.of_queries(0, mask.queries)
        k, v = _keys_in(seen, k), _keys_in(seen, v)
        if mask.key_segments is None:
            on_cuda = self.by_flash, self.by_efficient
            for route in (self.by_plain, *(on_cuda if q.is_cuda else (self.by_cpu_flash,))):
                if (y := route(mask, q, k, v)) is not None:
                    return y
        return self.in_tiles(mask, q, k, v)

    def _read(
        self, mask: Mask, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
    ) -> tuple[Mask, Documents | None]:
        """Drops the vectors that hide nothing. That takes one wait for the device in a step, so a
        key mask is read only if a faster kernel could run without it."""
        if not self._has_values:
            return mask, None
        may_gain = mask.key_mask is not None and (not q.is_cuda or self._suits_flash(q, k, v))
        if may_gain and hides_no_key(mask.key_mask):
            mask = dataclasses.replace(mask, key_mask=None)
        if mask.key_segments is None:
            return mask, None
        documents = documents_in(mask.key_segments, len(q))
        if documents and len(documents.bounds) == len(q) + 1:
            return mask.without_segments(), None
        return mask, documents

    def _parameters(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> cuda.SDPAParams:
        return cuda.SDPAParams(q, k, v, None, self._dropout_p, False, True)

    def _suits_flash(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> bool:
        return q.is_cuda and cuda.can_use_flash_attention(self._parameters(q, k, v))

    def _repeated(self, q: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.shape[1] == q.shape[1]:
            return tensor
        return self._remaking.make(functools.partial(_repeat_heads, q.shape[1]), tensor)

    def _bias_of_keys(self, mask: Mask, dtype: torch.dtype) -> torch.Tensor | None:
        if mask.key_mask is None:
            return None
        return (shared_bias if self._has_values else as_bias)(mask.key_mask, dtype)[:, None, None]

    def by_pytorchs_op(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        bias: torch.Tensor | None,
        *,
        is_causal: bool = False,
    ) -> torch.Tensor:
        def arguments() -> dict[str, Any]:
            is_grouped = q.dim() > 2 and k.dim() > 2 and q.shape[-3] != k.shape[-3]
            is_grouped = is_grouped and q.shape[-3] > 1
            return {"is_causal": is_causal, "scale": self._scale, "enable_gqa": is_grouped}

        if q.is_cuda and q.dim() == k.dim() == v.dim() == 4 and arguments()["enable_gqa"]:
            # The efficient kernel, the only one for float32, takes no grouped keys.
            if self._has_values:
                choice = torch._fused_sdp_choice(q, k, v, bias, self._dropout_p, **arguments())
                is_fused = choice != SDPBackend.MATH.value
            else:
                is_square = not is_causal or q.shape[2] == k.shape[2]
                is_fused = bias is None and is_square and self._suits_flash(q, k, v)
            if not is_fused:
                k, v = self._repeated(q, k), self._repeated(q, v)
        return scaled_dot_product_attention(q, k, v, bias, self._dropout_p, **arguments())

    def by_plain(
        self, mask: Mask, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
    ) -> torch.Tensor | None:
        if mask.hides_earlier:
            return None
        if not mask.hides_later:
            return self.by_pytorchs_op(q, k, v, self._bias_of_keys(mask, q.dtype))
        if mask.highest == 0 and mask.key_mask is None:
            return self.by_pytorchs_op(q, k, v, None, is_causal=True)
        return None

    def by_flash(
        self,
        mask: Mask,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        documents: Documents | None = None,
    ) -> torch.Tensor | None:
        """It counts its window from the diagonal that ends at the bottom right."""
        diagonal = mask.keys - mask.queries
        left = diagonal - mask.lowest if mask.hides_earlier else None
        right = mask.highest - diagonal if mask.hides_later else None
        room = min(max(len(q) * mask.queries // _DOCUMENT_PADDING, 16), _MOST_DOCUMENTS)
        has_window = left is not None or bool(right)
        if (
            min(diagonal, left or 0, right or 0) < 0
            or mask.key_mask is not None
            or (documents and (diagonal or len(documents.bounds) - 1 > room))
            or (has_window and torch.version.hip)
            or q.shape[-1] % FLASH_ALIGNMENT
            or not self._suits_flash(q, k, v)
        ):
            return None
        operands = [tensor.transpose(1, 2) for tensor in (q, k, v)]
        sizes: tuple[Any, ...] = None, None, mask.queries, mask.keys
        if documents:
            operands = [tensor.flatten(0, 1) for tensor in operands]
            sizes = documents.bounds, documents.bounds, documents.longest, documents.longest
        y: torch.Tensor = _aten._flash_attention_forward(
            *operands,
            *sizes,
            self._dropout_p,
            is_causal=right == 0 and not has_window,
            return_debug_mask=False,
            scale=self._scale,
            window_size_left=left,
            window_size_right=right if has_window else None,
        )[0]
        return (y.unflatten(0, (len(q), -1)) if documents else y).transpose(1, 2)

    def by_efficient(
        self, mask: Mask, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
    ) -> torch.Tensor | None:
        """Its causal mask starts at the top left or ends at the bottom right, and its window counts
        back from there."""
        alignments = {mask.keys - mask.queries: BOTTOM_RIGHT, 0: TOP_LEFT}
        window = mask.highest - mask.lowest + 1 if mask.hides_earlier else None
        if mask.highest < 0 or mask.highest not in alignments:
            return None
        # Its backward counts a window from the top left in any case, which would be wrong.
        is_square = mask.queries == mask.keys and v.shape[-1] <= _WIDEST_WINDOWED_HEAD
        if window is not None and (window < 1 or not is_square or torch.version.hip):
            return None
        one_of_each_group = q[:, : k.shape[1]] if q.dim() == k.dim() == 4 else q
        if not cuda.can_use_efficient_attention(self._parameters(one_of_each_group, k, v)):
            return None
        bias = self._bias_of_keys(mask, q.dtype)
        y: torch.Tensor = _Efficient.apply(
            *[t.transpose(1, 2) for t in (q, self._repeated(q, k), self._repeated(q, v))],
            None if bias is None else bias.expand(*q.shape[:3], mask.keys),
            {
                "dropout_p": self._dropout_p,
                "custom_mask_type": alignments[mask.highest],
                "scale": self._scale,
                "window_size": window,
            },
        )
        return y.transpose(1, 2)

    def by_cpu_flash(
        self, mask: Mask, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
    ) -> torch.Tensor | None:
        if mask.hides_earlier or mask.highest < 0 or not q.is_cpu or not self._has_values:
            return None
        choice = torch._fused_sdp_choice(q, k, v, None, self._dropout_p, enable_gqa=q.dim() == 4)
        if choice != SDPBackend.FLASH_ATTENTION.value:
            return None
        y: torch.Tensor | None = None
        if mask.highest == 0:
            bias = self._bias_of_keys(mask, q.dtype)
            y = CPU_FLASH(q, k, v, 0.0, True, attn_mask=bias, scale=self._scale)[0]
        elif mask.key_mask is None:
            y = _LaterQueries.apply(q, k, v, mask.highest, self._scale)
        return y

    def in_tiles(
        self, mask: Mask, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
    ) -> torch.Tensor:
        tiles, starts = [], range(0, mask.queries, QUERY_TILE)
        for start, part in zip(starts, q.split(QUERY_TILE, -2), strict=True):
            tile, seen = mask.of_queries(start, start + part.shape[-2])
            bias = self._remaking.make(functools.partial(tile.dense_bias, q.dtype, q.device))
            if q.dim() != 4:
                bias = bias[0, 0]
            tiles.append(self.by_pytorchs_op(part, _keys_in(seen, k), _keys_in(seen, v), bias))
        if len(tiles) == 1:
            return tiles[0]
        # With the heads inside the sequence, as the fused kernels leave them.
        outside = -3 if tiles[0].dim() == 4 else -2
        y = torch.cat([t.transpose(outside, -2) for t in tiles], outside).transpose(outside, -2)
        for start, result in zip(starts, tiles, strict=True):
            if self._has_values and result.untyped_storage().nbytes() == result.nbytes:
                again = functools.partial(_rows_like, result.shape, result.stride(), start)
                self._remaking.stand_in(result, again, y)
        return y


class _Efficient(torch.autograd.Function):
    """The efficient kernel, whose own derivative is not told of the window."""

    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, v: Any, bias: Any, settings: dict[str, Any]) -> Any:
        ctx.settings, needs_sums = settings, any(ctx.needs_input_grad)
        y, sums, seed, offset, *_ = _aten._efficient_attention_forward(
            q, k, v, bias, None, None, None, None, compute_log_sumexp=needs_sums, **settings
        )
        ctx.save_for_backward(q, k, v, bias, y, sums, seed, offset)
        return y

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        q, k, v, bias, y, sums, seed, offset = ctx.saved_tensors
        given = grad, q, k, v, bias, y, None, None, q.shape[1], k.shape[1], sums
        gradients = _aten._efficient_attention_backward(
            *given, philox_seed=seed, philox_offset=offset, bias_requires_grad=False, **ctx.settings
        )
        return *gradients[:3], None, None


class _LaterQueries(torch.autograd.Function):
    """Causal attention on the CPU for queries that start at key `offset`. All see the keys before
    that, and the rest is causal as the kernel knows it. The two results are weighed by their sums
    of exponentials, through which the kernel gives no gradient."""

    @staticmethod
    def forward(
        ctx: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, offset: int, scale: Any
    ) -> torch.Tensor:
        ctx.parts = [(slice(offset), False), (slice(offset, None), True)]
        ctx.scale = scale
        (y, log_sum), (later, later_log_sum) = (
            CPU_FLASH(q, k[:, :, part], v[:, :, part], 0.0, is_causal, scale=scale)
            for part, is_causal in ctx.parts
        )
        y.lerp_(later, (later_log_sum - log_sum).sigmoid_().to(y.dtype)[..., None])
        ctx.save_for_backward(q, k, v, y, torch.logaddexp(log_sum, later_log_sum))
        result: torch.Tensor = y
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        q, k, v, y, log_sum = ctx.saved_tensors
        for_q, for_k, for_v = zip(
            *(
                CPU_FLASH_BACKWARD(
                    grad, q, k[:, :, p], v[:, :, p], y, log_sum, 0.0, is_causal, scale=ctx.scale
                )
                for p, is_causal in ctx.parts
            ),
            strict=True,
        )
        return for_q[0].add_(for_q[1]), torch.cat(for_k, 2), torch.cat(for_v, 2), None, None

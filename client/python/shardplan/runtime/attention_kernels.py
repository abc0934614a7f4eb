"""Attention's kernels, for some of the keys. Each gives the log of its rows' sums of exponentials,
by which results are merged. Backward takes the merged result and sums, and gives its keys' share of
the gradients.

Tensors are [batch, sequence, heads, width], and sums [batch, heads, sequence].
"""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.backends import cuda
from torch.nn.functional import pad

from shardplan.runtime.masks import Mask, as_bias

Tensor = torch.Tensor

CPU_FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
CPU_FLASH_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
FLASH_ALIGNMENT = 8
# The efficient kernel's custom_mask_type.
NO_MASK, TOP_LEFT, BOTTOM_RIGHT = 0, 1, 2

_aten = torch.ops.aten
# The efficient kernel keeps sums for a multiple of this many queries.
_EFFICIENT_ROWS = 32


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(1, 2) for tensor in tensors]


class Scoring(NamedTuple):
    """A score is `cap * tanh(scale * q.k / cap)`, or without a cap `scale * q.k`."""

    scale: float | None = None
    cap: float | None = None


class Kernel(abc.ABC):
    def __init__(self, scoring: Scoring) -> None:
        self._scale, self._cap = scoring

    @abc.abstractmethod
    def forward(self, mask: Mask, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """A query that sees no key gets zeros, and the dtype's lowest number as its sum."""

    @abc.abstractmethod
    def backward(
        self, mask: Mask, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, y: Tensor, sums: Tensor
    ) -> Sequence[Tensor]: ...


class Flash(Kernel):
    """It takes a band, which it counts from the diagonal that ends at the bottom right."""

    @staticmethod
    def takes(mask: Mask) -> bool:
        """`mask` has only the queries and keys that its band joins."""
        if mask.key_mask is not None or mask.key_segments is not None:
            return False
        diagonal = mask.keys - mask.queries
        has_window = mask.hides_earlier or (mask.hides_later and mask.highest != diagonal)
        is_whole = not (mask.hides_earlier or mask.hides_later)
        return is_whole or (diagonal >= 0 and not (has_window and torch.version.hip))

    def _settings(self, mask: Mask) -> dict[str, Any]:
        diagonal = mask.keys - mask.queries
        left = diagonal - mask.lowest if mask.hides_earlier else None
        right = mask.highest - diagonal if mask.hides_later else None
        is_causal = left is None and right == 0
        return {
            "cum_seq_q": None,
            "cum_seq_k": None,
            "max_q": mask.queries,
            "max_k": mask.keys,
            "dropout_p": 0.0,
            "is_causal": is_causal,
            "scale": self._scale,
            "window_size_left": left,
            "window_size_right": None if is_causal else right,
        }

    def forward(self, mask: Mask, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        y, sums, *_ = _aten._flash_attention_forward(
            q, k, v, return_debug_mask=False, **self._settings(mask)
        )
        return y, sums

    def backward(
        self, mask: Mask, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, y: Tensor, sums: Tensor
    ) -> Sequence[Tensor]:
        # Only dropout reads the generator's state.
        state, unused = (q.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ()))
        given = grad, q, k, v, y, sums.contiguous()
        gradients: Sequence[Tensor] = _aten._flash_attention_backward(
            *given, rng_state=state, unused=unused, **self._settings(mask)
        )
        return gradients


def needs_dense_bias(mask: Mask) -> bool:
    """For a kernel that has a bias, and a causal mask from the top left."""
    is_shifted = mask.hides_later and mask.highest != 0
    return mask.hides_earlier or is_shifted or mask.key_segments is not None


def _bias_and_causality(mask: Mask, q: Tensor) -> tuple[Tensor | None, bool]:
    if needs_dense_bias(mask):
        return mask.dense_bias(q.dtype, q.device), False
    bias = None if mask.key_mask is None else as_bias(mask.key_mask, q.dtype)[:, None, None]
    return bias, mask.hides_later


def _without_empty_rows(sums: Tensor, bias: Tensor | None, is_causal: bool) -> Tensor:
    """For a row that sees no key the kernels give 0, as if it had seen one."""
    if bias is None:
        return sums
    largest, first = bias.max(-1)
    is_empty = largest < 0
    if is_causal:
        is_empty = is_empty | (torch.arange(sums.shape[-1], device=sums.device) < first)
    return sums.masked_fill(is_empty, torch.finfo(sums.dtype).min)


class CpuFlash(Kernel):
    def forward(self, mask: Mask, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        bias, is_causal = _bias_and_causality(mask, q)
        given = _heads_first(q, k, v)
        y, sums = CPU_FLASH(*given, 0.0, is_causal, attn_mask=bias, scale=self._scale)
        return y.transpose(1, 2), _without_empty_rows(sums, bias, is_causal)

    def backward(
        self, mask: Mask, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, y: Tensor, sums: Tensor
    ) -> Sequence[Tensor]:
        bias, is_causal = _bias_and_causality(mask, q)
        given = *_heads_first(grad, q, k, v, y), sums, 0.0, is_causal
        return _heads_first(*CPU_FLASH_BACKWARD(*given, attn_mask=bias, scale=self._scale))


class Efficient(Kernel):
    """It takes no grouped keys."""

    def _arguments(self, mask: Mask, q: Tensor, k: Tensor, v: Tensor) -> dict[str, Any]:
        batch, queries, heads, _ = q.shape
        if k.shape[2] != heads:
            k, v = (t.repeat_interleave(heads // t.shape[2], 2) for t in (k, v))
        bias, is_causal = _bias_and_causality(mask, q)
        return {
            "query": q,
            "key": k,
            "value": v,
            "bias": None if bias is None else bias.expand(batch, heads, queries, mask.keys),
            "cu_seqlens_q": None,
            "cu_seqlens_k": None,
            "max_seqlen_q": queries,
            "max_seqlen_k": mask.keys,
            "dropout_p": 0.0,
            "custom_mask_type": TOP_LEFT if is_causal else NO_MASK,
            "scale": self._scale,
        }

    def forward(self, mask: Mask, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        given = self._arguments(mask, q, k, v)
        y, sums, *_ = _aten._efficient_attention_forward(**given, compute_log_sumexp=True)
        bias, rows = given["bias"], mask.queries if needs_dense_bias(mask) else 1
        bias = None if bias is None else bias[:, :1, :rows]
        is_causal = given["custom_mask_type"] == TOP_LEFT
        return y, _without_empty_rows(sums[..., : mask.queries], bias, is_causal)

    def backward(
        self, mask: Mask, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, y: Tensor, sums: Tensor
    ) -> Sequence[Tensor]:
        spare = 0 if torch.version.hip else -mask.queries % _EFFICIENT_ROWS
        unused = torch.empty((), dtype=torch.int64, device="cpu")
        for_q, *for_keys, _ = _aten._efficient_attention_backward(
            grad,
            out=y.contiguous(),
            logsumexp=pad(sums, (0, spare), value=torch.inf).contiguous(),
            philox_seed=unused,
            philox_offset=unused,
            bias_requires_grad=False,
            **self._arguments(mask, q, k, v),
        )
        if k.shape[2] != q.shape[2]:
            for_keys = [t.unflatten(2, (k.shape[2], -1)).sum(3) for t in for_keys]
        return for_q, *for_keys


class Products(Kernel):
    """For what no fused kernel takes. It holds the scores, so it is given tiles.
    shard/strategy/attention_tiles.c counts its passes over them."""

    def _by_groups(self, groups: int, *tensors: Tensor) -> list[Tensor]:
        """As [batch, key heads, query heads of each, sequence, width]. A model that caps its
        scores writes the products out, so those run in its own dtype."""
        dtype = tensors[0].dtype if self._cap else accumulator_dtype(tensors[0].dtype)
        return [t.to(dtype).transpose(1, 2).unflatten(1, (groups, -1)) for t in tensors]

    def _scale_of(self, q: Tensor) -> float:
        return q.shape[-1] ** -0.5 if self._scale is None else self._scale

    def _shares_of_cap(self, q: Tensor, k: Tensor) -> Tensor:
        """The scores, over the cap if there is one."""
        scores = (q @ k.mT).to(accumulator_dtype(q.dtype))
        scores.mul_(self._scale_of(q) / (self._cap or 1))
        return scores.tanh_() if self._cap else scores

    @staticmethod
    def _hide(mask: Mask, scores: Tensor) -> Tensor:
        has_vectors = mask.key_mask is not None or mask.key_segments is not None
        if has_vectors or mask.hides_earlier or mask.hides_later:
            scores.masked_fill_(mask.dense(scores.device).logical_not_()[:, None], -torch.inf)
        return scores

    def forward(self, mask: Mask, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = self._by_groups(k.shape[2], q, k, v)
        scores = self._shares_of_cap(q, k)
        self._hide(mask, scores.mul_(self._cap) if self._cap else scores)
        largest = scores.amax(-1, keepdim=True).clamp_(min=torch.finfo(scores.dtype).min)
        # The largest score adds 1, so only a row that sees no key has less.
        total = scores.sub_(largest).exp_().sum(-1, keepdim=True).clamp_(min=1)
        y = scores.to(v.dtype) @ v
        del scores
        y = (y / total).flatten(1, 2).transpose(1, 2)
        return y, total.log_().add_(largest).flatten(1, 2).squeeze(-1)

    def backward(
        self, mask: Mask, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, y: Tensor, sums: Tensor
    ) -> Sequence[Tensor]:
        groups = k.shape[2]
        grad, q, k, v, y = self._by_groups(groups, grad, q, k, v, y)
        scores = self._shares_of_cap(q, k)
        for_scores = (grad @ v.mT).to(scores.dtype)
        for_scores.sub_((grad.to(scores.dtype) * y).sum(-1, keepdim=True))
        if self._cap:
            _aten.tanh_backward.grad_input(for_scores, scores, grad_input=for_scores)
        shift = -sums.unflatten(1, (groups, -1))[..., None]
        self._hide(mask, torch.add(shift, scores, alpha=self._cap or 1, out=scores)).exp_()
        for_scores.mul_(scores)
        for_v = (scores.to(v.dtype).mT @ grad).sum(2)
        del scores
        for_scores, scale = for_scores.to(q.dtype), self._scale_of(q)
        for_q = (for_scores @ k).flatten(1, 2).mul_(scale)
        return _heads_first(for_q, (for_scores.mT @ q).sum(2).mul_(scale), for_v)


def choose_kernels(q: Tensor, value_width: int, scoring: Scoring) -> tuple[Flash | None, Kernel]:
    """Flash, if it runs on such tensors; and the kernel for the masks that it does not take."""
    width = q.shape[-1]
    if scoring.cap is not None or not q.is_cuda:
        is_fused = scoring.cap is None and q.is_cpu and width == value_width
        return None, CpuFlash(scoring) if is_fused else Products(scoring)
    # Only their dtype, device and widths count, and that there is a backward.
    key, value = (q.new_empty(1, 1, 1, n).requires_grad_() for n in (width, value_width))
    with torch.enable_grad():
        parameters = cuda.SDPAParams(key, key, value, None, 0.0, False, False)
        has_flash = not width % FLASH_ALIGNMENT and cuda.can_use_flash_attention(parameters)
        general = Efficient if cuda.can_use_efficient_attention(parameters) else Products
    return Flash(scoring) if has_flash else None, general(scoring)

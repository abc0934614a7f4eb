"""Copies and casts of many tensors, in few kernel launches."""

from __future__ import annotations

from collections.abc import Sequence

import torch

# A fused copy takes a launch for each 20 Mi elements, so it saves none on tensors of that size.
_MOST_FUSED_ELEMENTS = 16 << 20


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """One pair that the fused kernel cannot take would cost each of the others a launch."""
    alike: dict[tuple[torch.dtype, torch.dtype], list[tuple[torch.Tensor, torch.Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        is_small = len(targets) > 1 and 0 < source.numel() <= _MOST_FUSED_ELEMENTS
        if is_small and target.stride() == source.stride() and source.is_contiguous():
            alike.setdefault((target.dtype, source.dtype), []).append((target, source))
        else:
            target.copy_(source)
    for pairs in alike.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def cast_all(
    tensors: Sequence[torch.Tensor], dtypes: Sequence[torch.dtype | None]
) -> list[torch.Tensor]:
    """None leaves a tensor as it is. No gradient flows through the casts."""
    results, targets, sources = list(tensors), [], []
    for index, (tensor, dtype) in enumerate(zip(tensors, dtypes, strict=True)):
        if dtype is None or dtype == tensor.dtype:
            continue
        # The compiler, whose tensors are of a subclass, fuses casts itself.
        if tensor.is_cpu or type(tensor) is not torch.Tensor:
            results[index] = tensor.detach().to(dtype)
        else:
            results[index] = torch.empty_like(tensor, dtype=dtype)
            targets.append(results[index])
            sources.append(tensor.detach() if tensor.requires_grad else tensor)
    copy_all(targets, sources)
    return results

"""shardplan.flex_attention: PyTorch's flex attention on a shard of the batch and the heads.

`settings` is JSON, so that a plan holds all of the call. In it, a function such as score_mod is
{"steps": [[op, arguments, keywords], ...], "result": item}. An item {"slot": n} counts through the
function's parameters, then the captured tensors, then the steps' results.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from shardplan.runtime.call import find_op

OP = "shardplan.flex_attention.default"
BLOCK_TABLES = [
    f"{full}{side}_{what}"
    for side in ("kv", "q")
    for full in ("", "full_")
    for what in ("num_blocks", "indices")
]


def _look_up(table: torch.Tensor, indices: list[torch.Tensor]) -> torch.Tensor:
    """Flex attention knows this spelling only."""
    return table[tuple(indices)]


def _item(item: Any, slots: list[Any], device: torch.device) -> Any:
    if isinstance(item, list):
        return [_item(each, slots, device) for each in item]
    if not isinstance(item, dict):
        return item
    if "slot" in item:
        return slots[item["slot"]]
    return getattr(torch, item["torch"]) if "torch" in item else device


@functools.lru_cache(64)
def _parsed(settings: str) -> dict[str, Any]:
    parsed: dict[str, Any] = json.loads(settings)
    for function in (parsed["score_mod"], parsed["mask_mod"]):
        for step in function["steps"]:
            step[0] = _look_up if step[0] == "aten.index.Tensor" else find_op(step[0])
    return parsed


def _evaluate(function: dict[str, Any], slots: list[Any], device: torch.device) -> Any:
    for op, arguments, keywords in function["steps"]:
        named = {name: _item(item, slots, device) for name, item in keywords.items()}
        slots.append(op(*_item(arguments, slots, device), **named))
    return _item(function["result"], slots, device)


@functools.cache
def _compiled() -> Callable[..., Any]:
    return torch.compile(flex_attention)


def _flex(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    blocks: Sequence[torch.Tensor],
    captured: Sequence[torch.Tensor],
    settings: str,
    is_compiled: bool,
    returns_sums: bool,
    first_row: int = 0,
    first_head: int = 0,
) -> list[torch.Tensor]:
    given, device = _parsed(settings), query.device
    for_scores, for_mask, tensors = given["score_mod"], given["mask_mod"], list(captured)

    def score_mod(score: Any, row: Any, head: Any, i: Any, j: Any) -> Any:
        places = [row + first_row, head + first_head, i, j]
        return _evaluate(for_scores, [score, *places, *tensors], device)

    def mask_mod(row: Any, head: Any, i: Any, j: Any) -> Any:
        return _evaluate(for_mask, [row + first_row, head + first_head, i, j, *tensors], device)

    block_mask = None
    if blocks:
        tables: dict[str, Any] = dict.fromkeys(BLOCK_TABLES)
        tables |= zip(given["tables"], (table.contiguous() for table in blocks), strict=True)
        block_mask = BlockMask(
            seq_lengths=(query.shape[2], key.shape[2]),
            BLOCK_SIZE=tuple(given["block_size"]),
            mask_mod=mask_mod,
            **tables,
        )
    attend: Any = _compiled() if is_compiled else flex_attention
    results = attend(
        query,
        key,
        value,
        score_mod,
        block_mask,
        given["scale"],
        enable_gqa=query.shape[1] != key.shape[1],
        return_lse=returns_sums,
        kernel_options=given["kernel_options"] or None,
    )
    # The kernel's own logarithms are to base 2.
    return [results[0], results[1] / math.log(2)] if returns_sums else [results]


_library = torch.library.Library("shardplan", "FRAGMENT")
_library.define(
    "flex_attention(Tensor query, Tensor key, Tensor value, Tensor[] blocks, Tensor[] captured,"
    " str settings, bool is_compiled, bool returns_sums, SymInt first_row=0, SymInt first_head=0)"
    " -> Tensor[]"
)
_library.impl("flex_attention", _flex, "CompositeImplicitAutograd")

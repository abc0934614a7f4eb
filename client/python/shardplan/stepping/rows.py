"""Which arguments have the batch's rows, and the example of a plan that chooses their number."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardplan.capture.sizes import Dimension, Dynamic
from shardplan.capture.whole import rows_of
from shardplan.errors import InputError


def places_with_rows(leaves: Sequence[Any]) -> list[int]:
    rows = rows_of(leaves)
    tensors = [(place, x) for place, x in enumerate(leaves) if isinstance(x, torch.Tensor)]
    return [place for place, tensor in tensors if tensor.shape[:1] == (rows,)]


def map_places(
    leaves: Sequence[Any], places: Sequence[int], change: Callable[[torch.Tensor], torch.Tensor]
) -> list[Any]:
    """A tensor that is passed twice stays one."""
    changed, made = list(leaves), {id(leaves[place]): leaves[place] for place in places}
    made = {key: change(tensor) for key, tensor in made.items()}
    for place in places:
        changed[place] = made[id(leaves[place])]
    return changed


def with_rows(leaves: Sequence[Any], places: Sequence[int], count: int) -> list[Any]:
    """The first rows, over and over if there are too few."""

    def resized(tensor: torch.Tensor) -> torch.Tensor:
        rows = tensor.detach()
        rows = rows if len(rows) >= count else torch.cat([rows] * -(-count // len(rows)))
        return rows[:count].requires_grad_(tensor.requires_grad)

    return map_places(leaves, places, resized)


def with_any_rows(
    leaves: Sequence[Any], places: Sequence[int], dynamic: Dynamic
) -> tuple[list[Any], dict[tuple[int, int], Dimension]]:
    """An example whose trace leaves the number of rows open."""
    if not rows_of(leaves):
        raise InputError("global_batch needs an example whose first tensor starts with some rows")
    rows = {(place, 0): Dimension("rows", may_be_one=True) for place in places}
    # No symbol stands for an example's size of 1.
    enough = list(leaves) if rows_of(leaves) > 1 else with_rows(leaves, places, 2)
    return enough, dict(sorted({**dynamic, **rows}.items()))

"""Parameters that several chunks read. Each chunk trains an alias, which has a `.grad` of its own,
and the parameter gets their sum."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from shardplan.lending import local_of, with_marks
from shardplan.pipeline.stage import Stage
from shardplan.runtime.boundary import like_stored


def alias_of(parameter: torch.Tensor) -> torch.Tensor:
    return with_marks(parameter.detach().requires_grad_(), parameter)


def sum_gradients(parameter: torch.Tensor, aliases: Sequence[torch.Tensor], stage: Stage) -> None:
    """Every holder adds the same terms in the same order, so the copies stay equal to the bit."""
    terms = [local_of(alias.grad) for alias in aliases if alias.grad is not None]
    for alias in aliases:
        alias.grad = None
    own = functools.reduce(torch.Tensor.add_, terms or [torch.zeros_like(local_of(parameter))])
    del terms
    total = _sum_over_holders(own.contiguous(), stage.holders(parameter), stage)
    del own
    # Through autograd where there are hooks to call, though it may copy.
    if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
        torch.autograd.backward(parameter, like_stored(parameter, total))
    elif parameter.grad is None:
        parameter.grad = like_stored(parameter, total)
    else:
        local_of(parameter.grad).add_(total)


def _sum_over_holders(own: torch.Tensor, holders: Sequence[int], stage: Stage) -> torch.Tensor:
    total = None
    for holder in holders:
        term = own if holder == stage.index else _swap(own, holder, stage)
        if total is own:  # which later holders have yet to get
            total, term = term, own
        total = term if total is None else total.add_(term)
    assert total is not None
    return total


def _swap(own: torch.Tensor, other: int, stage: Stage) -> torch.Tensor:
    theirs = torch.empty_like(own)
    ways = [(stage.wire.send, own), (stage.wire.receive, theirs)]
    for done in [start([t], other) for start, t in (ways if stage.index < other else ways[::-1])]:
        done()
    return theirs

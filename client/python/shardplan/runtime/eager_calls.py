"""Arguments into, and results out of, a model that runs eagerly as a whole."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardplan import trees
from shardplan.errors import InputError
from shardplan.layout import Layout
from shardplan.loss_counts import LossCounts
from shardplan.randomness import (
    derive_seed,
    first_ranks_numbers,
    get_state,
    seed_until_backward_ends,
)
from shardplan.runtime import boundary
from shardplan.runtime.eager import EagerRunner
from shardplan.runtime.rows import AllRows, RowExchange
from shardplan.runtime.versions import version_of
from shardplan.transport import Transport
from shardplan.transport.groups import local_device


def run_whole_batch(
    runner: EagerRunner, transport: Transport, leaves: Sequence[Any], form: trees.Form
) -> Any:
    mesh, device = transport.mesh, local_device(transport.mesh)
    given = [
        boundary.take_in(x.to(device), Layout.whole(x.dim()), mesh, transport)
        if isinstance(x, torch.Tensor)
        else x
        for x in leaves
    ]
    copies = [(x, g, version_of(g)) for x, g in zip(leaves, given, strict=True) if g is not x]
    found, found_form, begin = _run_replicated(runner, transport, given, form)
    for leaf, copy, version in copies:
        if version_of(copy) != version:
            boundary.write_back(leaf, copy, Layout.whole(copy.dim()), mesh, transport)
    for index, leaf in enumerate(found):
        if isinstance(leaf, torch.Tensor) and not isinstance(leaf, DTensor):
            outcome = boundary.Outcome(
                leaf, Layout.whole(leaf.dim()), tuple(leaf.shape), lambda _: begin()
            )
            # The caller may write to it, and the DTensor would not tell autograd.
            local = leaf.clone() if leaf.requires_grad else leaf
            found[index] = boundary.HandOut.apply(local, outcome, mesh, transport)
    return trees.unflatten(found, found_form)


def run_joined_rows(
    runner: EagerRunner,
    exchange: RowExchange,
    leaves: Sequence[Any],
    form: trees.Form,
    has_rows: Sequence[bool],
    counts: Sequence[int],
) -> Any:
    """Every rank runs all rows, and keeps its own of the results."""
    pairs = zip(leaves, has_rows, strict=True)
    given = [AllRows.apply(leaf, exchange, counts) if has else leaf for leaf, has in pairs]
    found, found_form, begin = _run_replicated(runner, exchange.transport, given, form)
    for index, (path, leaf) in enumerate(zip(trees.paths(found_form), found, strict=True)):
        if not isinstance(leaf, torch.Tensor):
            continue
        if (dim := runner.whole.habits.row_dims.get(path)) is not None:
            if leaf.shape[dim] != sum(counts):
                raise InputError(
                    f"a result has {leaf.shape[dim]} rows for a batch of {sum(counts)}, so they "
                    'cannot be given back to their ranks; pass opaque={"": "rows"}'
                )
            leaf = leaf.narrow(dim, sum(counts[: exchange.own]), counts[exchange.own])
        found[index] = _Begin.apply(leaf, begin)
    return trees.unflatten(found, found_form)


def run_own_rows(
    runner: EagerRunner, exchange: RowExchange, leaves: Sequence[Any], form: trees.Form, rows: int
) -> Any:
    """Scalars become those of the whole batch: sums add up, and means are weighted."""
    with LossCounts() as counts:
        found, found_form = trees.flatten(runner.forward(trees.unflatten(leaves, form)))
    paths, sums = trees.paths(found_form), runner.whole.habits.sums
    is_tensor = [isinstance(leaf, torch.Tensor) for leaf in found]
    places = [
        index
        for index in itertools.compress(range(len(found)), is_tensor)
        if found[index].dim() == 0 and (found[index].is_floating_point() or paths[index] in sums)
    ]
    weights = [1.0 if paths[i] in sums else counts.weight_of(found[i], rows) for i in places]
    terms = [w and w * float(found[i].detach()) for i, w in zip(places, weights, strict=True)]
    for index in itertools.compress(range(len(found)), is_tensor):
        found[index] = _Begin.apply(found[index], runner.begin_backward)
    if places:
        totals = runner.share_numbers([*terms, *weights]).sum(0)
        for order, (index, weight) in enumerate(zip(places, weights, strict=True)):
            divisor = 1.0 if paths[index] in sums else totals[len(places) + order]
            share = weight and float(weight / divisor)
            found[index] = _OfWholeBatch.apply(found[index], totals[order] / divisor, share, runner)
    return trees.unflatten(found, found_form)


def _run_replicated(
    runner: EagerRunner, transport: Transport, leaves: Sequence[Any], form: trees.Form
) -> tuple[list[Any], trees.Form, Callable[[], None]]:
    with first_ranks_numbers(transport.mesh, runner.whole.generators):
        seed = derive_seed(get_state(torch.default_generator), runner.calls)
        found, found_form = trees.flatten(runner.forward(trees.unflatten(leaves, form)))

    def begin() -> None:
        runner.begin_backward()
        seed_until_backward_ends(local_device(transport.mesh), seed)

    return found, found_form, begin


class _Begin(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, begin: Callable[[], None]) -> torch.Tensor:
        ctx.begin = begin
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        ctx.begin()
        return grad, None


class _OfWholeBatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: torch.Tensor, value: torch.Tensor, share: float, runner: Any) -> Any:
        ctx.share, ctx.runner = share, runner
        return value.to(own.device, own.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        ctx.runner.begin_backward()
        # The parameters' gradients are averaged later, so this is the sum over ranks.
        total = float(ctx.runner.share_numbers([float(grad)]).sum())
        return torch.full_like(grad, total * ctx.share), None, None, None

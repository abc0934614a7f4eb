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
from shardplan.transport.groups import gather_objects, local_device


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
    found, found_form, _, begin = _run_replicated(runner, transport, given, form)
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
    found, found_form, token, begin = _run_replicated(runner, exchange.transport, given, form)
    runner.meet()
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
        found[index] = _begun(leaf, token, begin)
    return trees.unflatten(found, found_form)


def run_own_rows(
    runner: EagerRunner, exchange: RowExchange, leaves: Sequence[Any], form: trees.Form, rows: int
) -> Any:
    """Scalars become those of the whole batch: sums add up, and means are weighted."""
    with LossCounts() as counts:
        result, token = runner.forward(trees.unflatten(leaves, form))
    found, found_form = trees.flatten(result)
    sums = runner.whole.habits.sums
    scalars = {
        path: index
        for index, (path, x) in enumerate(zip(trees.paths(found_form), found, strict=True))
        if isinstance(x, torch.Tensor) and x.dim() == 0 and (x.is_floating_point() or path in sums)
    }
    paths = _on_all_ranks(runner, exchange, list(scalars))
    own = [found[scalars[path]] for path in paths]
    if own:
        pairs = zip(paths, own, strict=True)
        weights = [None if path in sums else counts.weight_of(x, rows) for path, x in pairs]
        token, *own = _OfWholeBatch.apply(runner, weights, token, *own)
    found = [_begun(leaf, token, runner.begin_backward) for leaf in found]
    for path, value in zip(paths, own, strict=True):
        found[scalars[path]] = value
    return trees.unflatten(found, found_form)


def run_alone(runner: EagerRunner, leaves: Sequence[Any], form: trees.Form) -> Any:
    """As under DDP: scalars too are the rank's own."""
    result, token = runner.forward(trees.unflatten(leaves, form))
    runner.meet()
    found, found_form = trees.flatten(result)
    return trees.unflatten([_begun(x, token, runner.begin_backward) for x in found], found_form)


def _on_all_ranks(runner: EagerRunner, exchange: RowExchange, paths: list[Any]) -> list[Any]:
    """Those that all ranks have, in one order."""
    marks = runner.meet(numbers=[derive_seed(paths) >> 12])
    if (marks == marks[0]).all():
        return paths
    first, *others = gather_objects(exchange.transport.mesh, paths)
    return [path for path in first if all(path in theirs for theirs in others)]


def _run_replicated(
    runner: EagerRunner, transport: Transport, leaves: Sequence[Any], form: trees.Form
) -> tuple[list[Any], trees.Form, torch.Tensor, Callable[[], None]]:
    with first_ranks_numbers(transport.mesh, runner.whole.generators):
        seed = derive_seed(get_state(torch.default_generator), runner.calls)
        result, token = runner.forward(trees.unflatten(leaves, form))

    def begin() -> None:
        runner.begin_backward()
        seed_until_backward_ends(local_device(transport.mesh), seed)

    return *trees.flatten(result), token, begin


def _begun(leaf: Any, token: torch.Tensor, begin: Callable[[], None]) -> Any:
    is_trained = isinstance(leaf, torch.Tensor) and leaf.requires_grad
    return _Begin.apply(leaf, token, begin) if is_trained else leaf


class _Begin(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, _: torch.Tensor, begin: Callable[[], None]) -> Any:
        ctx.begin = begin
        ctx.set_materialize_grads(False)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> Any:
        ctx.begin()
        return grad, None, None


class _OfWholeBatch(torch.autograd.Function):
    """All scalars of a call: a mean for each weight, and a sum for None. It passes the token on, so
    a rank gives its share of a gradient even where only another has the scalar in its loss."""

    @staticmethod
    def forward(ctx: Any, runner: Any, weights: Any, token: torch.Tensor, *own: Any) -> Any:
        numbers = []
        for scalar, weight in zip(own, weights, strict=True):
            factor = 1.0 if weight is None else weight
            numbers += [factor and factor * float(scalar.detach()), factor, scalar.requires_grad]
        terms, totals, are_trained = runner.meet(numbers=numbers).sum(0).view(-1, 3).T
        divisors = torch.where(torch.tensor([w is None for w in weights], device="cpu"), 1, totals)
        ctx.shares = [w and float(w / d) for w, d in zip(numbers[1::3], divisors, strict=True)]
        ctx.runner, ctx.point, ctx.kinds = runner, runner.calls, [(x.dtype, x.device) for x in own]
        pairs = zip(terms / divisors, ctx.kinds, strict=True)
        values = [value.to(device, dtype, copy=True) for value, (dtype, device) in pairs]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*itertools.compress(values, are_trained == 0))
        return token.detach(), *values

    @staticmethod
    def backward(ctx: Any, _: Any, *grads: torch.Tensor | None) -> Any:
        ctx.runner.begin_backward()
        numbers = [n for grad in grads for n in ((0, 0) if grad is None else (1, float(grad)))]
        # The parameters' gradients are averaged later, so this is the sum over ranks.
        totals = ctx.runner.meet(ctx.point, numbers).sum(0).view(-1, 2).tolist()
        own = [
            torch.tensor(total * share, dtype=dtype, device=device) if is_used else None
            for (is_used, total), share, (dtype, device) in zip(
                totals, ctx.shares, ctx.kinds, strict=True
            )
        ]
        return None, None, None, *own

"""shardplan.routed_experts: takes each token to the experts that it chose, and sums their results.

A rank sorts its rows by expert. If experts lie on other ranks, the ranks tell each other their
counts, exchange the rows, and sort what came by expert again. Results go the same way back. Every
rank takes every step, forward and backward, even with no rows.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable
from torch.nn import functional

from shardplan.errors import ShardplanError
from shardplan.runtime.call import OWN_KERNELS, Arguments, Call, Rank
from shardplan.runtime.expert_body import Body, Groups, Pass
from shardplan.runtime.splits import Rewrite
from shardplan.transport import Transport

OP = "shardplan.routed_experts.default"
_body = functools.lru_cache(64)(Body)


class _Order(NamedTuple):
    """A permutation: for each sorted row its place before, and for each place its sorted row."""

    places: torch.Tensor
    rows: torch.Tensor


def _sort(keys: torch.Tensor) -> tuple[torch.Tensor, _Order]:
    """Stable, so that a second run puts each row where the first did."""
    ordered, places = keys.sort(stable=True)
    numbers = torch.arange(len(keys), dtype=torch.int32, device=keys.device)
    rows = torch.empty_like(numbers).scatter_(0, places, numbers)
    return ordered, _Order(places.int(), rows)


def _sum_by_token(
    rows: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor | None = None
) -> torch.Tensor:
    """`chosen` has each token's rows. Those past the end are of other ranks' experts."""
    if not len(rows):
        return rows.new_zeros(len(chosen), rows.shape[1])
    if len(rows) < chosen.numel():
        rows, chosen = functional.pad(rows, (0, 0, 0, 1)), chosen.clamp(max=len(rows))
    if weights is not None:
        weights = weights.detach().to(rows.dtype)
    return functional.embedding_bag(chosen, rows.detach(), mode="sum", per_sample_weights=weights)


class _Spread(torch.autograd.Function):
    """From tokens to rows."""

    @staticmethod
    def forward(
        ctx: Any, tokens: torch.Tensor, places: torch.Tensor, chosen: torch.Tensor
    ) -> torch.Tensor:
        ctx.save_for_backward(chosen)
        return tokens.index_select(0, places // chosen.shape[1])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _sum_by_token(grad, *ctx.saved_tensors), None, None


class _WeightedSum(torch.autograd.Function):
    """From rows to tokens."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: torch.Tensor,
        weights: torch.Tensor,
        places: torch.Tensor,
        chosen: torch.Tensor,
    ) -> torch.Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weights, places)
        return _sum_by_token(rows, chosen, weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows, weights, places = ctx.saved_tensors
        spread = grad.index_select(0, places // weights.shape[1])
        for_weights = None
        if rows is not None:
            dtype = torch.promote_types(rows.dtype, weights.dtype)
            products = (spread * rows).sum(1, dtype=dtype).to(weights.dtype)
            for_weights = weights.new_zeros(weights.numel()).scatter_(0, places.long(), products)
            for_weights = for_weights.view(weights.shape)
        by_row = weights.flatten().index_select(0, places).to(spread.dtype)
        return spread.mul_(by_row[:, None]), for_weights, None, None


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, there: torch.Tensor, back: torch.Tensor
    ) -> torch.Tensor:
        ctx.save_for_backward(back)
        return rows.index_select(0, there)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return grad.index_select(0, *ctx.saved_tensors), None, None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, team: _Team, sent: list[int], received: list[int]
    ) -> torch.Tensor:
        ctx.way_back = team, received, sent
        return team.exchange(rows, sent, received)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        team, sent, received = ctx.way_back
        return team.exchange(grad, sent, received), None, None, None


@dataclass
class _Team:
    """The ranks that exchange rows, row-major over `axes`, and the experts that each has."""

    rank: Rank
    axes: tuple[int, ...]
    experts: Sequence[range]
    own: range
    all_experts: int
    imbalance: float

    @property
    def transport(self) -> Transport:
        if self.rank.transport is None:
            raise ShardplanError("routed experts need a transport")
        return self.rank.transport

    @functools.cached_property
    def sizes(self) -> list[int]:
        return list(map(len, self.experts))

    @functools.cached_property
    def keys(self) -> torch.Tensor:
        """By expert, its place among the team's. Those of other teams come after them all."""
        held = [expert for experts in self.experts for expert in experts]
        keys = torch.full((self.all_experts,), len(held), dtype=torch.int32, device="cpu")
        keys[held] = torch.arange(len(held), dtype=torch.int32, device="cpu")
        return keys.to(self.rank.device)

    def exchange(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        return self.transport.exchange_rows(rows, self.axes, sent, received)

    def row_counts(
        self, ends: torch.Tensor, arriving: torch.Tensor, ids: torch.Tensor
    ) -> tuple[list[int], list[int]]:
        """What goes to each member and comes from it. The host waits for the device here."""
        numbers = torch.cat([ends, arriving]).tolist()
        if self.rank.transport is not None and self.rank.transport.is_simulated:
            return self._planned_counts(*ids.shape)
        sent, start, last, own = [], 0, -1, len(self.own)
        for size in self.sizes:
            last += size
            sent.append(numbers[last] - start)
            start = numbers[last]
        return sent, [sum(numbers[at : at + own]) for at in range(len(ends), len(numbers), own)]

    def _planned_counts(self, tokens: int, choices: int) -> tuple[list[int], list[int]]:
        """Simulated ranks send no counts, so this one takes the load that the plan is priced at."""

        def rows_for(experts: int) -> int:
            share = min(1, self.imbalance * experts / self.all_experts)
            return math.ceil(tokens * min(choices * share, experts))

        members, total = len(self.sizes), rows_for(sum(self.sizes))
        sent = [(total + member) // members for member in range(members)]
        return sent, [rows_for(len(self.own))] * members


def _ends(ordered: torch.Tensor, experts: int) -> torch.Tensor:
    numbers = torch.arange(experts, dtype=ordered.dtype, device=ordered.device)
    return torch.searchsorted(ordered, numbers, right=True, out_int32=True)


class _Way(NamedTuple):
    """How one call's rows get from the tokens' order to the body's."""

    places: torch.Tensor
    chosen: torch.Tensor
    # As in Groups.
    ends: torch.Tensor
    experts: torch.Tensor | None
    # Rows arrive by sender, and each sender's by expert. This _Order sorts them by expert alone.
    regrouped: torch.Tensor | None = None
    ungrouped: torch.Tensor | None = None


_WAY = len(_Way._fields)
# The team, and the rows that go to each member and come from it; None if none leave the rank.
_Traffic = tuple[_Team, list[int], list[int]] | None


def _way_on_one_rank(ids: torch.Tensor, experts: int) -> _Way:
    """With all the experts at hand, the host never needs a count."""
    ordered, order = _sort(ids.flatten().int())
    return _Way(order.places, order.rows.view(ids.shape), _ends(ordered, experts), ordered)


def _way_in_team(team: _Team, ids: torch.Tensor, body: Body) -> tuple[_Way, _Traffic]:
    own, members = len(team.own), len(team.sizes)
    ordered, order = _sort(team.keys.index_select(0, ids.flatten()))
    ends = _ends(ordered, sum(team.sizes))
    arriving = torch.diff(ends, prepend=ends.new_zeros(1))
    if members > 1:
        arriving = team.exchange(arriving, team.sizes, [own] * members)
    sent, received = team.row_counts(ends, arriving, ids)
    places, chosen, rows = order.places[: sum(sent)], order.rows.view(ids.shape), sum(received)
    if members == 1:
        return _Way(places, chosen, ends, ordered[:rows]), None
    if own == 1:  # and its products need no ends
        way = _Way(places, chosen, ends[:1], ends.new_zeros(rows) if body.looks_up else None)
    else:
        parts = torch.repeat_interleave(arriving, output_size=rows) if rows else arriving[:0]
        ordered, order = _sort(parts % own)
        way = _Way(places, chosen, _ends(ordered, own), ordered, *order)
    return way, (team, sent, received)


def _dispatch(tokens: torch.Tensor, way: _Way, traffic: _Traffic) -> torch.Tensor:
    rows: torch.Tensor = _Spread.apply(tokens, way.places, way.chosen)
    if traffic is not None:
        rows = _Exchange.apply(rows, *traffic)
    if way.regrouped is not None:
        rows = _Permute.apply(rows, way.regrouped, way.ungrouped)
    return rows


class _Rerun(torch.autograd.Function):
    """The dispatch and the body's head. Backward runs them again, but for the last product, whose
    result it does not need, and the products that were kept."""

    @staticmethod
    def forward(ctx: Any, body: Body, traffic: _Traffic, keeps_products: bool, *given: Any) -> Any:
        way, (tokens, *parameters) = _Way(*given[:_WAY]), given[_WAY:]
        groups = Groups(way.ends, way.experts)
        run = Pass({0: _dispatch(tokens, way, traffic)}, parameters, groups, {}, keeps_products)
        run.run(body.head)
        run.products.pop(body.head[-1].first, None)
        ctx.body, ctx.traffic, ctx.kept = body, traffic, list(run.products)
        ctx.save_for_backward(*run.products.values(), *given)
        return run.rows.pop(body.head[-1].first)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saved, last, kept = ctx.saved_tensors, ctx.body.head[-1].first, len(ctx.kept)
        way, wanted = _Way(*saved[kept:][:_WAY]), ctx.needs_input_grad[3 + _WAY :]
        leaves: list[Any] = [
            None if tensor is None else tensor.detach().requires_grad_(is_wanted)
            for tensor, is_wanted in zip(saved[kept + _WAY :], wanted, strict=True)
        ]
        tokens, *parameters = leaves
        known = dict(zip(ctx.kept, saved, strict=False)) | {last: grad}
        with torch.enable_grad(), torch._C._DisableAutocast():
            groups = Groups(way.ends, way.experts)
            run = Pass({0: _dispatch(tokens, way, ctx.traffic)}, parameters, groups, known)
            run.run(ctx.body.head)
            inputs = list(itertools.compress(leaves, wanted))
            found = iter(torch.autograd.grad(run.rows.pop(last), inputs, grad, allow_unused=True))
        return *[None] * (3 + _WAY), *[next(found) if is_wanted else None for is_wanted in wanted]


def _run(team: _Team | None, rerun: str, given: Arguments) -> Any:
    body, tokens = _body(given["body"]), given["input"]
    parameters = [*given["parameters"], *([] if given["bias"] is None else [given["bias"]])]
    if team is None:
        way, traffic = _way_on_one_rank(given["ids"], given["experts"]), None
    else:
        way, traffic = _way_in_team(team, given["ids"], body)
    run = Pass({}, parameters, Groups(way.ends, way.experts))
    if rerun and torch.is_grad_enabled():
        read = [
            p if number in body.head_parameters else None for number, p in enumerate(parameters)
        ]
        run.rows[body.head[-1].first] = _Rerun.apply(
            body, traffic, rerun == "cheap", *way, tokens, *read
        )
        run.run(body.tail)
    else:
        run.rows[0] = _dispatch(tokens, way, traffic)
        run.run(body.steps)
    rows = run.rows.pop(body.result)
    if way.regrouped is not None:
        rows = _Permute.apply(rows, way.ungrouped, way.regrouped)
    if traffic is not None:
        rows = _Exchange.apply(rows, traffic[0], traffic[2], traffic[1])
    return _WeightedSum.apply(rows, given["weights"], way.places, way.chosen)


OWN_KERNELS[OP] = lambda strategy: functools.partial(_run, None, strategy.expert_rerun)


def local_experts(call: Call, rewrite: Rewrite) -> None:
    """Rows are routed along the axes that split both the experts and the tokens."""
    position, count = call.rank.position, call.arguments["experts"]
    axes = tuple(axis for axis in rewrite.axes if axis in call.input_layout(0).split_axes)
    own = range(rewrite.offset, rewrite.offset + len(rewrite.splits[-1].part))
    by_expert = rewrite.splits[0].axes
    held = [peer.cut(count, by_expert) for peer in position.group(axes)] if axes else [own]
    team = _Team(call.rank, axes, held, own, count, call.arguments["imbalance"])
    call.kernel = functools.partial(_run, team, call.strategy.expert_rerun)

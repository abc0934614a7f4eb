"""Leaves the gradients of products' weights to a later pass, at no extra flops.

The product runs on a detached weight, so backward computes only its other gradients. `_Note` sees
the result's gradient go by, and hands it and the product's input to a `_WeightGradient`. That node
hangs on the weight, and nothing leads to it, so it runs only in a pass that starts from it.
Autograd runs the newest node first, so that pass meets the reductions' marks where the plan has
them.

Under the other schedules, `_AddAtOnce` takes `_Note`'s place on a CPU. There a product that adds to
`.grad` as it goes is a good deal faster than a product and a sum.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardplan.runtime.call import Rank
from shardplan.runtime.strategy import LocalOp, bind_node
from shardplan.v1 import plan_pb2

# The operands that are a product's input and its weight.
_PRODUCTS = {
    "aten.linear.default": (0, 1),
    "aten.mm.default": (0, 1),
    "aten.matmul.default": (0, 1),
    "aten.addmm.default": (1, 2),
}


# For a smaller weight, the call into Python costs more than the sum that it saves.
_LEAST_ADDED_AT_ONCE = 1 << 16


@dataclass
class _Factors:
    # The weight has the outputs first, as in a linear layer.
    is_transposed: bool
    # The weight, if its gradient goes straight to `.grad`.
    leaf: torch.Tensor | None
    # The product's input and its result's gradient.
    tensors: tuple[torch.Tensor, torch.Tensor] | None = None

    def multiply(self) -> torch.Tensor | None:
        """The weight's gradient, unless it was added to `.grad`."""
        assert self.tensors is not None
        given, grad = (t.flatten(0, -2) if t.dim() > 1 else t[None] for t in self.tensors)
        self.tensors = None
        pair = (grad.t(), given.conj()) if self.is_transposed else (given.conj().t(), grad)
        if self.leaf is None or self.leaf.grad is None:
            return torch.mm(*pair)
        torch.addmm(self.leaf.grad, *pair, out=self.leaf.grad)
        return None


Postponed = list[tuple[torch.Tensor, _Factors]]


class Deferrals:
    def __init__(self, device: torch.device, *, defers: bool) -> None:
        self._defers, self._adds_at_once = defers, device.type == "cpu"
        self._postponed: Postponed = []
        # A product's result needs a gradient even where its input needs none.
        self._anchor = torch.empty(0, device=device, requires_grad=True)

    def bind_node(self, plan: plan_pb2.Plan, index: int, rank: Rank) -> LocalOp:
        op, node = bind_node(plan, index, rank), plan.nodes[index]
        if not _is_product_with_weight(plan, node):
            return op
        name = plan.strategies[node.strategy].op
        (data, weight), is_transposed = _PRODUCTS[name], name == "aten.linear.default"
        if not self._defers and not (self._adds_at_once and _gains(plan, node.operands[weight])):
            return op

        def run(operands: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
            if not (operands[weight].requires_grad and torch.is_grad_enabled()):
                return op(operands)
            trained, given = operands[weight], operands[data].detach()
            is_leaf = self._adds_at_once and trained.is_leaf
            factors = _Factors(is_transposed, trained if is_leaf else None)
            (result,) = op([*operands[:weight], trained.detach(), *operands[weight + 1 :]])
            if not self._defers:
                return (_AddAtOnce.apply(result, given, trained, factors),)
            entry = _WeightGradient.apply(trained, factors), factors
            return (_Note.apply(result, given, self._anchor, self._postponed, entry),)

        return run

    def take(self, protect: Callable[[torch.Tensor], torch.Tensor]) -> Postponed:
        """What the last backward pass has left. `protect` copies a gradient that may be written."""
        taken = self._postponed[:]
        self._postponed.clear()
        for _, factors in taken:
            assert factors.tensors is not None
            factors.tensors = factors.tensors[0], protect(factors.tensors[1])
        return taken


def weight_backward(postponed: Postponed) -> None:
    if tokens := [token for token, _ in postponed]:
        torch.autograd.backward(tokens, [tokens[0].detach()] * len(tokens))


def _gains(plan: plan_pb2.Plan, weight: plan_pb2.Operand) -> bool:
    shape = plan.types[plan.tensors[weight.tensor]].shape
    return weight.redistribution < 0 and math.prod(shape) >= _LEAST_ADDED_AT_ONCE


def _is_product_with_weight(plan: plan_pb2.Plan, node: plan_pb2.PlanNode) -> bool:
    strategy = plan.strategies[node.strategy]
    if strategy.op not in _PRODUCTS:
        return False
    kind = plan.types[plan.tensors[node.operands[_PRODUCTS[strategy.op][1]].tensor]]
    alphas = [a.item.integer or a.item.real for a in strategy.arguments if a.name == "alpha"]
    return (
        kind.kind == kind.PARAMETER
        and len(kind.shape) == 2
        and alphas in ([], [1])
        and all(r.kind == r.ADD_ONCE for r in strategy.rewrites)
    )


class _WeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, factors: _Factors) -> torch.Tensor:
        ctx.factors = factors
        return torch.empty(0, device=weight.device)

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor | None, None]:
        return ctx.factors.multiply(), None


class _AddAtOnce(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, result: torch.Tensor, given: torch.Tensor, _: torch.Tensor, factors: _Factors
    ) -> torch.Tensor:
        ctx.save_for_backward(given)
        ctx.factors = factors
        ctx.set_materialize_grads(False)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        ctx.factors.tensors = ctx.saved_tensors[0], grad
        return grad if ctx.needs_input_grad[0] else None, None, ctx.factors.multiply(), None


class _Note(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, result: torch.Tensor, given: torch.Tensor, _: Any, postponed: Any, entry: Any
    ) -> torch.Tensor:
        ctx.save_for_backward(given)
        ctx.postponed, ctx.entry = postponed, entry
        ctx.set_materialize_grads(False)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if grad is not None:
            ctx.entry[1].tensors = ctx.saved_tensors[0], grad
            ctx.postponed.append(ctx.entry)
        return grad if ctx.needs_input_grad[0] else None, None, None, None, None

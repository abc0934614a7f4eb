"""Leaves the gradients of products' weights to a later pass, at no extra flops.

The product runs on a detached weight, so backward computes only its other gradients. `_Note` sees
the result's gradient go by, and hands it and the product's input to a `_WeightGradient`. That node
hangs on the weight, and nothing leads to it, so it runs only in a pass that starts from it.
Autograd runs the newest node first, so that pass meets the reductions' marks where the plan has
them.
"""

from __future__ import annotations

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


@dataclass
class _Factors:
    # The weight has the outputs first, as in a linear layer.
    is_transposed: bool
    # The product's input and its result's gradient.
    tensors: tuple[torch.Tensor, torch.Tensor] | None = None


Postponed = list[tuple[torch.Tensor, _Factors]]


class Deferrals:
    def __init__(self, device: torch.device) -> None:
        self._postponed: Postponed = []
        # A product's result needs a gradient even where its input needs none.
        self._anchor = torch.empty(0, device=device, requires_grad=True)

    def bind_node(self, plan: plan_pb2.Plan, index: int, rank: Rank) -> LocalOp:
        op, node = bind_node(plan, index, rank), plan.nodes[index]
        if not _is_deferred(plan, node):
            return op
        name = plan.strategies[node.strategy].op
        (data, weight), is_transposed = _PRODUCTS[name], name == "aten.linear.default"

        def run(operands: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
            if not (operands[weight].requires_grad and torch.is_grad_enabled()):
                return op(operands)
            factors = _Factors(is_transposed)
            entry = _WeightGradient.apply(operands[weight], factors), factors
            (result,) = op([*operands[:weight], operands[weight].detach(), *operands[weight + 1 :]])
            given = operands[data].detach()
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


def _is_deferred(plan: plan_pb2.Plan, node: plan_pb2.PlanNode) -> bool:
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
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor, None]:
        tensors, ctx.factors.tensors = ctx.factors.tensors, None
        given, grad = (t.flatten(0, -2) if t.dim() > 1 else t[None] for t in tensors)
        given = given.conj()
        return (grad.t().mm(given) if ctx.factors.is_transposed else given.t().mm(grad)), None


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

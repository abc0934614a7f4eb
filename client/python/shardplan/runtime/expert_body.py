"""What experts do to rows that are sorted by expert. The plan spells it as a list of steps."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from shardplan.runtime.call import find_op

_ALIGNMENT = 16
_MOST_GROUPS = 1023
_CPU_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Groups(NamedTuple):
    """Where each expert's rows end, and each row's expert."""

    ends: torch.Tensor
    experts: torch.Tensor | None


@functools.cache
def _kernel_dtypes(device: torch.device) -> tuple[torch.dtype, ...]:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0):
        return (torch.bfloat16,)
    return _CPU_DTYPES if device.type == "cpu" else ()


def _suits_kernel(rows: torch.Tensor, matrices: torch.Tensor) -> bool:
    experts, *sizes = matrices.shape
    return (
        rows.shape[0] > 0
        and experts <= _MOST_GROUPS
        and rows.dtype in _kernel_dtypes(rows.device)
        and all(size * rows.itemsize % _ALIGNMENT == 0 for size in sizes)
    )


def _spans(ends: torch.Tensor) -> Iterator[slice]:
    return itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()]))


# Ops of their own, since a compiler cannot follow the loops.
@torch.library.custom_op("shardplan::product_by_expert", mutates_args=())
def product_by_expert(
    rows: torch.Tensor, matrices: torch.Tensor, ends: torch.Tensor
) -> torch.Tensor:
    result = rows.new_empty(rows.shape[0], matrices.shape[2])
    for span, matrix in zip(_spans(ends), matrices, strict=True):
        torch.mm(rows[span], matrix, out=result[span])
    return result


@torch.library.custom_op("shardplan::outer_sums_by_expert", mutates_args=())
def _outer_sums_by_expert(
    left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor
) -> torch.Tensor:
    result = left.new_empty(ends.shape[0], left.shape[1], right.shape[1])
    for span, matrix in zip(_spans(ends), result, strict=True):
        torch.mm(left[span].T, right[span], out=matrix)
    return result


product_by_expert.register_fake(lambda x, w, _: x.new_empty(x.shape[0], w.shape[2]))
_outer_sums_by_expert.register_fake(lambda a, b, e: a.new_empty(e.shape[0], a.shape[1], b.shape[1]))


def _multiply(rows: torch.Tensor, matrices: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    if matrices.shape[0] == 1:
        return rows @ matrices[0]
    kernel: Any = torch._grouped_mm if _is_grouped(rows, matrices) else product_by_expert
    result: torch.Tensor = kernel(rows, matrices, ends)
    return result


def _is_grouped(rows: torch.Tensor, matrices: torch.Tensor) -> bool:
    """The compiler knows the kernel in bfloat16 only."""
    is_traced = type(rows) is not torch.Tensor
    return _suits_kernel(rows, matrices) and (rows.dtype == torch.bfloat16 or not is_traced)


class GroupedProduct(torch.autograd.Function):
    """It saves the same tensors whichever kernel suits, so ranks without rows keep in step."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: torch.Tensor,
        matrices: torch.Tensor,
        ends: torch.Tensor,
        is_transposed: bool,
        known: Sequence[torch.Tensor],
    ) -> torch.Tensor:
        rows, ctx.is_transposed = rows.contiguous(), is_transposed
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, matrices, ends)
        if known:
            return known[0].detach()
        matrices = matrices.contiguous()
        return _multiply(rows, matrices.mT if is_transposed else matrices, ends)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows, matrices, ends = ctx.saved_tensors
        grad, matrices = grad.contiguous(), matrices.contiguous()
        for_rows = for_matrices = None
        if ctx.needs_input_grad[0]:
            for_rows = _multiply(grad, matrices if ctx.is_transposed else matrices.mT, ends)
        if ctx.needs_input_grad[1]:
            left, right = (grad, rows) if ctx.is_transposed else (rows, grad)
            if matrices.shape[0] == 1:
                for_matrices = left.T[None] @ right[None]
            elif _is_grouped(grad, matrices):
                for_matrices = torch._grouped_mm(left.T, right, ends)
            else:
                for_matrices = _outer_sums_by_expert(left, right, ends)
        return for_rows, for_matrices, None, None, None


class _Reference(NamedTuple):
    is_parameter: bool
    number: int


def _decode(item: dict[str, Any]) -> Any:
    match list(item.items()):
        case [("rows" | "parameter" as kind, int(number))]:
            return _Reference(kind == "parameter", number)
        case [("torch", str(name))]:
            return getattr(torch, name)
    return item


def _references(value: Any) -> list[_Reference]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, _Reference)]


class _Step(NamedTuple):
    name: str
    op: Any
    arguments: dict[str, Any]
    # The number of its first result, and the row tensors that it is the last to read.
    first: int
    frees: list[int]


@dataclass
class Pass:
    """One run of a body. `rows` holds the only reference to each, so that it can be freed."""

    rows: dict[int, torch.Tensor]
    parameters: Sequence[Any]
    groups: Groups
    # The results of products, by their number as row tensors. One that is here already is not
    # computed; others are added if `keeps_products`.
    products: dict[int, torch.Tensor] = field(default_factory=dict)
    keeps_products: bool = False

    def run(self, steps: Sequence[_Step]) -> None:
        for step in steps:
            self.rows.update(enumerate(self._results(step), step.first))
            for tensor in step.frees:
                del self.rows[tensor]

    def _results(self, step: _Step) -> Sequence[torch.Tensor]:
        given = {name: self._resolved(value) for name, value in step.arguments.items()}
        if step.name == "lookup":
            return [given["table"][self.groups.experts]]
        if step.name != "product":
            made = step.op(**given)
            return [made] if isinstance(made, torch.Tensor) else made
        known = [self.products.pop(step.first)] if step.first in self.products else []
        made = GroupedProduct.apply(
            given["rows"], given["matrices"], self.groups.ends, given["is_transposed"], known
        )
        if self.keeps_products:
            self.products[step.first] = made
        return [made]

    def _resolved(self, value: Any) -> Any:
        if isinstance(value, _Reference):
            return (self.parameters if value.is_parameter else self.rows)[value.number]
        return list(map(self._resolved, value)) if isinstance(value, list) else value


class Body:
    """Row tensor 0 is the input, each step's results get the next numbers, and the last of them is
    the result. `head` ends with the last product, and `tail` has the steps after it."""

    def __init__(self, text: str) -> None:
        spelt = json.loads(text, object_hook=_decode)
        reads = [
            [reference for value in arguments.values() for reference in _references(value)]
            for _, arguments, _ in spelt
        ]
        last_readers = {
            r.number: index for index, read in enumerate(reads) for r in read if not r.is_parameter
        }
        self.result = 0
        self.steps = []
        for index, (name, arguments, count) in enumerate(spelt):
            op = None if name in ("product", "lookup") else find_op(name)
            frees = [tensor for tensor, last in last_readers.items() if last == index]
            self.steps.append(_Step(name, op, arguments, self.result + 1, frees))
            self.result += count
        end = max(index for index, step in enumerate(self.steps, 1) if step.name == "product")
        self.head, self.tail = self.steps[:end], self.steps[end:]
        self.head_parameters = {r.number for read in reads[:end] for r in read if r.is_parameter}
        self.looks_up = any(step.name == "lookup" for step in self.steps)

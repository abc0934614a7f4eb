"""Checks arguments against a plan, and finds the values of its symbols in their shapes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shardplan.errors import InputError
from shardplan.layout import Layout, Shape
from shardplan.sizes import evaluate, symbols_in
from shardplan.v1 import plan_pb2


def tensor_shape(kind: plan_pb2.TensorType, symbols: Mapping[str, int]) -> Shape:
    return tuple(int(evaluate(size, symbols)) for size in kind.symbolic_shape) or tuple(kind.shape)


def data_symbols(plan: plan_pb2.Plan) -> set[str]:
    """Those that no input's shape has."""
    inputs = [plan.types[plan.tensors[tensor]] for tensor in plan.inputs if tensor >= 0]
    given = {name for kind in inputs for size in kind.symbolic_shape for name in symbols_in(size)}
    return {f"s{index}" for index in range(len(plan.names.symbols))} - given


def argument_symbols(strategy: plan_pb2.Strategy) -> set[str]:
    items = [item for a in strategy.arguments for item in (a.item, *a.list.items)]
    return {name for item in items if item.expression for name in symbols_in(item.expression)}


def check_data_sizes(
    plan: plan_pb2.Plan,
    way_out: str = "Make the plan with shardplan.plan(model), on a current daemon",
) -> None:
    """Refuses a plan that splits a size which the data decides, or needs one that no result shows.
    Earlier daemons made the first kind, and `.item()` in an export makes the second."""
    from_data = data_symbols(plan)
    shown: set[str] = set()
    for index, node in enumerate(plan.nodes if from_data else ()):
        strategy = plan.strategies[node.strategy]
        kinds = [
            plan.types[plan.tensors[t]] for t in (*(o.tensor for o in node.operands), *node.outputs)
        ]
        is_split = any(
            splits and symbols_in(size) & from_data
            for kind, layout in zip(kinds, (*strategy.inputs, *strategy.outputs), strict=True)
            if layout != "*"
            for size, splits in zip(kind.symbolic_shape, Layout.parse(layout).dims, strict=False)
        )
        if is_split or argument_symbols(strategy) & from_data - shown:
            raise InputError(
                f"node '{plan.names.nodes[index]}' has a size that the data decides, and this plan "
                f"cannot follow it. {way_out}"
            )
        shown.update(size for kind in kinds for size in kind.symbolic_shape)


def bind_symbols(plan: plan_pb2.Plan, arguments: Sequence[Any]) -> dict[str, int]:
    inputs = [
        (plan.names.tensors[tensor], plan.types[plan.tensors[tensor]], argument)
        for tensor, argument in zip(plan.inputs, arguments, strict=True)
        if tensor >= 0
    ]
    equations: list[tuple[str, int]] = []
    for name, kind, argument in inputs:
        _check_kind(name, kind, argument)
        equations += zip(kind.symbolic_shape, map(int, argument.shape), strict=False)
    planned = {f"s{index}": symbol.value for index, symbol in enumerate(plan.names.symbols)}
    symbols = planned | _solve(equations)
    for name, kind, argument in inputs:
        if tuple(argument.shape) != tensor_shape(kind, symbols):
            raise _shape_error(name, kind, argument)
    for guard in plan.guards:
        if not evaluate(guard, symbols):
            raise _guard_error(guard, symbols, [(name, kind) for name, kind, _ in inputs])
    return symbols


def _check_kind(name: str, kind: plan_pb2.TensorType, argument: Any) -> None:
    if not isinstance(argument, torch.Tensor):
        raise InputError(f"input '{name}' is {argument!r}, but the plan is for a tensor")
    if argument.dtype != getattr(torch, kind.dtype):
        raise InputError(f"input '{name}' is {argument.dtype}, but the plan is for {kind.dtype}")
    if argument.dim() != len(kind.shape):
        raise _shape_error(name, kind, argument)


def _solve(equations: Sequence[tuple[str, int]]) -> dict[str, int]:
    """torch.export makes each input size a linear function of one symbol."""
    symbols: dict[str, int] = {}
    for expression, size in sorted(equations, key=lambda equation: len(equation[0])):
        unknown = symbols_in(expression) - symbols.keys()
        if len(unknown) == 1:
            (name,) = unknown
            at_one, at_two = (evaluate(expression, symbols | {name: n}) for n in (1, 2))
            symbols[name] = 1 + (size - at_one) // (at_two - at_one or 1)
    return symbols


def _shape_error(name: str, kind: plan_pb2.TensorType, argument: torch.Tensor) -> InputError:
    planned = ", ".join(kind.symbolic_shape or map(str, kind.shape))
    return InputError(
        f"input '{name}' has shape {list(argument.shape)}, but the plan is for [{planned}]. Pad "
        "the batch to that shape, or pass dynamic_shapes= to parallelize for sizes that vary"
    )


def _guard_error(
    guard: str, symbols: dict[str, int], inputs: Sequence[tuple[str, plan_pb2.TensorType]]
) -> InputError:
    origins = {
        symbol: f" (dimension {dim} of '{name}')"
        for name, kind in reversed(inputs)
        for dim, size in enumerate(kind.symbolic_shape)
        for symbol in symbols_in(size)
    }
    values = ", ".join(
        f"{symbol} = {symbols[symbol]}{origins.get(symbol, '')}"
        for symbol in sorted(symbols_in(guard))
    )
    return InputError(
        f"the inputs break the plan's guard `{guard}`: {values}. Pad the batch, or make a plan for "
        "these sizes"
    )

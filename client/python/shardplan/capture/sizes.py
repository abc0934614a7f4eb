"""The sizes of a capture's arguments, and the conditions under which it holds at others."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
import torch.fx.experimental.validator  # ShapeEnv would import it, in the midst of a capture
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

Size = int | torch.SymInt
Shapes = tuple[tuple[int, ...] | None, ...]
# A number of the capture, at one call's sizes.
Evaluate = Callable[[Any], Any]
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Dimension(NamedTuple):
    """One that may vary. Those with one name and one size are one symbol."""

    name: str
    least: int = 0
    most: int | None = None
    # The trace at a greater size also stands for 1, as it does for one row of a batch.
    may_be_one: bool = False

    @property
    def smallest(self) -> int:
        return 1 if self.may_be_one else 2


# By argument and dimension.
Dynamic = Mapping[tuple[int, int], Dimension]


def expression(size: Any) -> Any:
    """A number, or sympy's form of what is known of it by now."""
    if not isinstance(size, SYMBOLIC):
        return size
    found = size.node.expr
    return int(found) if found.is_Integer else found


def hint(size: Size) -> int | None:
    """Its value in the example. None if the data decides it."""
    return size if isinstance(size, int) else size.node.hint


class Sizes:
    def __init__(self, shapes: Shapes, dynamic: Dynamic) -> None:
        self.env = ShapeEnv()
        self.example = shapes
        self.symbols: dict[tuple[int, int], sympy.Symbol] = {}
        self.ranges: dict[sympy.Symbol, Dimension] = {}
        made: dict[tuple[str, int], torch.SymInt] = {}
        self.shapes: list[list[Size]] = [list(shape or ()) for shape in shapes]
        for (argument, dim), dimension in dynamic.items():
            size = int(self.shapes[argument][dim])
            # Ops treat 0 and 1 apart, so no symbol stands for them.
            if size < 2:
                continue
            if (dimension.name, size) not in made:
                made[dimension.name, size] = self._symbol(f"size{len(made)}", size, dimension)
            self.shapes[argument][dim] = made[dimension.name, size]
            self.symbols[argument, dim] = made[dimension.name, size].node._expr
        self.admits = functools.lru_cache(1024)(self._admits)

    def _symbol(self, name: str, size: int, dimension: Dimension) -> torch.SymInt:
        source = ConstantSource(name)
        symbol = self.env.create_symbol(size, source, DimDynamic.DYNAMIC)
        self.ranges[symbol] = dimension
        made = self.env.create_symintnode(symbol, hint=size, source=source)
        assert isinstance(made, torch.SymInt)
        return made

    def values(self, shapes: Shapes) -> dict[sympy.Symbol, sympy.Integer]:
        return {
            symbol: sympy.Integer((shapes[argument] or ())[dim])
            for (argument, dim), symbol in self.symbols.items()
        }

    def evaluator(self, shapes: Shapes) -> Evaluate:
        def evaluate(number: Any) -> Any:
            if not isinstance(number, SYMBOLIC):
                return number
            return number.node.pytype(number.node.expr.xreplace(self.values(shapes)))

        return evaluate

    def is_free(self, argument: int, dim: int) -> bool:
        """Whether the trace left that size open."""
        return not isinstance(expression(self.shapes[argument][dim]), int)

    def _admits(self, shapes: Shapes) -> bool:
        if shapes == self.example:
            return True
        if [len(shape or ()) for shape in shapes] != list(map(len, self.shapes)):
            return False
        values = self.values(shapes)
        for argument, shape in enumerate(shapes):
            for dim, size in enumerate(shape or ()):
                symbol = self.symbols.get((argument, dim))
                expected = self.shapes[argument][dim] if symbol is None else values[symbol]
                if size != expected or (symbol is not None and size < self.ranges[symbol].smallest):
                    return False
        return all(guard.expr.xreplace(values) is sympy.true for guard in self.env.guards)

    def broken_assumption(
        self, shapes: Shapes, from_data: Mapping[sympy.Symbol, int]
    ) -> sympy.Basic | None:
        """A condition that the trace assumed of sizes that the data decides, and that is false."""
        values = self.values(shapes) | {s: sympy.Integer(n) for s, n in from_data.items()}
        assumed: Sequence[Any] = [a for g in self.env.deferred_runtime_asserts.values() for a in g]
        return next((a.expr for a in assumed if a.expr.xreplace(values) is sympy.false), None)

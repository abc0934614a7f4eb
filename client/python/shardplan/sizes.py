"""Sizes as text: memory sizes, and a plan's symbolic expressions."""

import ast
import functools
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from shardplan.errors import InputError

_MEMORY = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def parse_bytes(size: int | float | str) -> int:
    """Reads "80GiB", "80GB", "80G" or a number of bytes. As in the CLI, a bare "G" is binary."""
    if isinstance(size, str):
        match = _MEMORY.fullmatch(size)
        if match is None:
            raise InputError(f"{size!r} is not a size; write it like 80GiB, 80GB or 512MiB")
        number, prefix, binary = match.groups()
        base = 1000 if not binary and size.strip().lower().endswith("b") else 1024
        count = float(number) * base ** (" kmgt".index(prefix.lower()) if prefix else 0)
    else:
        count = size
    if not 1 <= count < 2**63:
        raise InputError(f"the size {size!r} is out of range")
    return int(count)


def evaluate(expression: str, symbols: Mapping[str, int]) -> Any:
    """The value of a size or guard. A plan is data, so its text is never given to eval."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int() | float() as number):
                return number
            case ast.Name(name):
                return symbols[name]
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](value(left), value(right))
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](value(operand))
            case ast.BoolOp(op, operands):
                return (all if isinstance(op, ast.And) else any)(map(value, operands))
            case ast.Compare(left, ops, rights) if all(type(op) in _OPERATORS for op in ops):
                pairs = zip(ops, [left, *rights], rights, strict=False)
                return all(_OPERATORS[type(op)](value(a), value(b)) for op, a, b in pairs)
            case ast.Call(ast.Name("min" | "max" as name), operands):
                return (min if name == "min" else max)(map(value, operands))
        raise InputError(f"the plan has an unreadable expression: {expression!r}")

    return value(_parse(expression))


def symbols_in(expression: str) -> set[str]:
    return {node.id for node in ast.walk(_parse(expression)) if isinstance(node, ast.Name)} - {
        "min",
        "max",
    }


@functools.lru_cache(maxsize=4096)
def _parse(expression: str) -> ast.expr:
    try:
        return ast.parse(expression, mode="eval").body
    except SyntaxError:
        raise InputError(f"the plan has an unreadable expression: {expression!r}") from None

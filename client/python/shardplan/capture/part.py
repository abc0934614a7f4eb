"""A piece of a model that the graph holds as one node, and that runs eagerly."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from shardplan import trees
from shardplan.capture.failures import Scope
from shardplan.capture.sizes import Evaluate
from shardplan.capture.tape import TensorType
from shardplan.lending import Lender, LendingToOps, lending

# The names of opaque nodes start with one of these.
FUNCTION_NODE, MODULE_NODE, MODEL_NODE = "function", "module", "model"


class Autocast(NamedTuple):
    device_type: str
    dtype: torch.dtype
    enabled: bool

    @staticmethod
    def now(device_type: str) -> Autocast:
        enabled = torch.is_autocast_enabled(device_type)
        return Autocast(device_type, torch.get_autocast_dtype(device_type), enabled)


@dataclass
class Opacity:
    """Which modules run eagerly, by path."""

    reasons: dict[str, str] = field(default_factory=dict)
    # The user's word on how some treat their rows: "rows" or "whole".
    declared: Mapping[str, str] = field(default_factory=dict)
    has_local_batches: bool = False
    # Those that have side effects on some rank.
    with_effects: set[str] = field(default_factory=set)
    # False once forward has done what a trial run could not undo.
    may_try: bool = True
    # The plan is from an export, in which all code took itself to be compiled.
    is_for_export: bool = False


@dataclass
class Behaviour:
    """What trial runs showed."""

    # The results' leaves, with a type for each tensor.
    results: list[Any]
    result_form: trees.Form
    # For each tensor among the arguments. All false unless rows are treated apart.
    has_rows: list[bool]
    flops: float = 0.0
    saved_bytes: int = 0
    has_effects: bool = False
    # Its path through the code may differ from rank to rank.
    reads_data: bool = False
    draws: bool = False
    draws_in_backward: bool = False
    # Indices into the tensor arguments, and into the parameters.
    written_arguments: list[int] = field(default_factory=list)
    written_parameters: list[int] = field(default_factory=list)
    # Random generators of the model's own.
    generators: list[Any] = field(default_factory=list)
    # The state that it changes, with a label, and all that it reaches. A key is a cell's, or the id
    # of a tensor or a generator.
    changes: dict[Any, str] = field(default_factory=dict)
    reaches: set[Any] = field(default_factory=set)


@dataclass(eq=False)
class Part:
    """The node's operands are the tensor arguments, then the parameters. Its results are the
    tensors that it returns, then the arguments that it writes, then perhaps an anchor."""

    label: str
    reason: str
    scope: Scope
    is_module: bool
    function: Callable[..., Any]
    # The leaves of (args, kwargs), with a type for each tensor.
    arguments: list[Any]
    form: trees.Form
    parameters: list[torch.Tensor]
    autocast: Autocast
    has_aliases: bool
    behaviour: Behaviour = field(init=False)

    @property
    def members(self) -> list[nn.Module]:
        return list(self.scope[-1].modules()) if self.is_module else []

    @property
    def argument_types(self) -> list[TensorType]:
        return [leaf for leaf in self.arguments if isinstance(leaf, TensorType)]

    @property
    def result_types(self) -> list[TensorType]:
        return [leaf for leaf in self.behaviour.results if isinstance(leaf, TensorType)]

    @property
    def has_anchor(self) -> bool:
        """A result of the whole graph. It makes the plan ready for a gradient that comes by way of
        a tensor which the part left somewhere, such as a router's loss."""
        return self.behaviour.has_effects or not self.result_types

    def bind(self, tensors: Sequence[torch.Tensor], evaluate: Evaluate) -> Any:
        """The args and kwargs."""
        given = iter(tensors)
        leaves = [next(given) if isinstance(a, TensorType) else evaluate(a) for a in self.arguments]
        return trees.unflatten(leaves, self.form)

    def call(self, arguments: Any, lender: Lender) -> Any:
        args, kwargs = arguments
        to_ops = LendingToOps(lender) if self.has_aliases else contextlib.nullcontext()
        with torch.autocast(*self.autocast), lending(lender), to_ops:
            return self.function(*args, **kwargs)


def in_order_of(tensor: torch.Tensor, kind: TensorType) -> torch.Tensor:
    """Laid out in memory as in the unsharded run, where `view` may count on that."""
    if (order := kind.order) is None:
        return tensor.contiguous()
    return tensor.permute(order).contiguous().movedim(tuple(range(len(order))), order)

"""Computes a rank's own scalars from its own rows of the other results.

A model that returns `logits` and `cross_entropy(logits, labels)` has a tail of one op. Run again on
a rank's logits and labels, it gives the loss that the rank would have under DDP.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from shardplan.capture.sizes import SYMBOLIC, Shapes
from shardplan.capture.subject import shapes_of
from shardplan.capture.tape import Node, Value, flat_results, map_arguments
from shardplan.capture.tracer import Trace
from shardplan.v1 import graph_pb2


class Tail:
    def __init__(self, trace: Trace, results: Sequence[Value], places: Sequence[int]) -> None:
        """`places` are those of the scalars among the results."""
        self._trace, self._results, self._places = trace, results, places
        given = {value for value in results if value.type.shape}
        needed = {results[place] for place in places}
        self._nodes: list[Node] = []
        for node in reversed(trace.tape.nodes):
            made = {result for result in node.results if result is not None} - given
            written = {value.storage for value in needed if value.storage.is_written}
            if any(value in needed or value.storage in written for value in made):
                self._nodes.append(node)
                needed.update(node.operands())
        self._nodes.reverse()
        self._roots = [v for v in (*trace.tape.arguments, *trace.tape.state) if v in needed]
        starts = [*filter(None, self._roots), *(given & needed)]
        self._is_possible = all(map(_is_repeatable, self._nodes)) and all(map(_is_at_hand, starts))

    def admits(self, own_shapes: Sequence[Shapes]) -> bool:
        """Whether the ops hold for each rank's sizes. What holds for 2 holds for 1."""
        sizes = self._trace.sizes

        def traced(shapes: Shapes) -> Shapes:
            return tuple(
                shape
                and tuple(
                    2 if n == 1 and (a, d) in sizes.symbols else n for d, n in enumerate(shape)
                )
                for a, shape in enumerate(shapes)
            )

        return self._is_possible and all(sizes.admits(traced(shapes)) for shapes in own_shapes)

    def with_own_scalars(self, results: Sequence[Any], own_leaves: Sequence[Any]) -> list[Any]:
        known = {v: t.contiguous() for v, t in zip(self._results, results, strict=True) if t.dim()}
        for root in filter(None, self._roots):
            source: Any = root.storage.source
            tensor = own_leaves[source.place] if source.fetch is None else source.fetch()
            known[root] = tensor.to(root.type.device).contiguous()
        evaluate = self._trace.sizes.evaluator(shapes_of(own_leaves))

        def real(item: Any) -> Any:
            if isinstance(item, SYMBOLIC):
                return evaluate(item)
            return known[item] if isinstance(item, Value) else item

        for node in self._nodes:
            casts = (
                torch.is_autocast_enabled(device := _device_of(node))
                and not node.mode.has_own_casts
            )
            with (
                torch.set_grad_enabled(torch.is_grad_enabled() and node.mode.grad_enabled),
                torch.autocast(device, torch.get_autocast_dtype(device), casts),
            ):
                made = node.op(*map_arguments(node.args, real), **map_arguments(node.kwargs, real))
            known.update((v, t) for v, t in zip(node.results, flat_results(made), strict=True) if v)
        own = {place: known[self._results[place]] for place in self._places}
        return [own.get(place, result) for place, result in enumerate(results)]


def _device_of(node: Node) -> str:
    return next(value.type.device.type for value in node.results if value is not None)


def _is_repeatable(node: Node) -> bool:
    return (
        isinstance(node.op, torch._ops.OpOverload)
        and torch.Tag.nondeterministic_seeded not in node.op.tags
        and not any(value and None in value.type.hints for value in node.results)
    )


def _is_at_hand(value: Value) -> bool:
    source = value.storage.source
    is_parameter = source is not None and source.kind == graph_pb2.Input.PARAMETER
    return not is_parameter and not value.storage.is_written

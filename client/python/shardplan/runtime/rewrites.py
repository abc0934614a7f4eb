"""The rewrites that need no traffic. plan.proto defines each."""

import math
from collections.abc import Callable
from typing import Any

import torch

from shardplan.randomness import derive_seed, seeded, torch_generators
from shardplan.runtime.call import Arguments, Call, factor_axes, find_op
from shardplan.v1 import plan_pb2


def local_shape(call: Call, rewrite: plan_pb2.Rewrite) -> None:
    count = len(call.arguments[rewrite.argument])
    call.arguments[rewrite.argument] = list(call.local_output_shape(0)[rewrite.amount :][:count])


def scale_argument(call: Call, rewrite: plan_pb2.Rewrite) -> None:
    factor = rewrite.factors[0]
    extent, size = len(call.factor_part(factor)), call.factor_size(factor)
    value = call.arguments[rewrite.argument]
    call.arguments[rewrite.argument] = (
        [entry * extent // size for entry in value]
        if isinstance(value, list)
        else value * extent // size
    )


def offset_argument(call: Call, rewrite: plan_pb2.Rewrite) -> None:
    call.arguments[rewrite.argument] += rewrite.amount * call.factor_part(rewrite.factors[0]).start


def reshape(call: Call, _: plan_pb2.Rewrite) -> None:
    shape = call.local_output_shape(0)
    call.kernel = lambda arguments: call.first_operand(arguments).reshape(shape)


def slice_result(call: Call, _: plan_pb2.Rewrite) -> None:
    layout, position = call.output_layout(0), call.rank.position
    _after(call, lambda whole: layout.shard(whole, position).clone())


def add_once(call: Call, rewrite: plan_pb2.Rewrite) -> None:
    position, axes, name = call.rank.position, factor_axes(rewrite), rewrite.argument
    sharers = position.group_size(axes)
    is_first = all(position.coordinates[axis] == 0 for axis in axes)

    def share(arguments: Arguments) -> None:
        term = arguments[name]
        if term is not None:
            divisible = term.is_floating_point() or term.is_complex()
            arguments[name] = term / sharers if divisible else term * is_first

    _before(call, share)


def mean(call: Call, rewrite: plan_pb2.Rewrite) -> None:
    points = math.prod(len(call.factor_part(factor)) for factor in rewrite.factors)
    total = math.prod(map(call.factor_size, rewrite.factors))
    if points == total:
        return
    if points == 0:
        # The mean of nothing is NaN. The zero stays in the autograd graph, like the other ranks'.
        _after(call, lambda local: local.masked_fill(local.isnan(), 0))
    else:
        _after(call, lambda local: local * (points / total))


def masked_lookup(call: Call, rewrite: plan_pb2.Rewrite) -> None:
    size, part = call.factor_size(rewrite.factors[0]), call.factor_part(rewrite.factors[0])
    padding = call.arguments.get("padding_idx")
    if padding is not None:
        call.arguments["padding_idx"] = padding - part.start if padding in part else -1
    kernel, name = call.kernel, rewrite.argument

    def lookup(arguments: Arguments) -> torch.Tensor:
        given = arguments[name]
        items = list(given) if isinstance(given, list) else [given]
        first = next(place for place, item in enumerate(items) if item is not None)
        indices = torch.where(items[first] < 0, items[first] + size, items[first])
        # An index beyond the whole table is left for the kernel to refuse.
        outside = (indices < part.start) | ((indices >= part.stop) & (indices < size))
        items[first] = (indices - part.start).masked_fill(outside, 0)
        arguments[name] = items if isinstance(given, list) else items[0]
        found: torch.Tensor = kernel(arguments)
        rank = max(item.dim() for item in items if item is not None)
        trailing = (1,) * (found.dim() - rewrite.amount - rank)
        return found.masked_fill(outside.view((*outside.shape, *trailing)), 0)

    call.kernel = lookup


def group_ends(call: Call, rewrite: plan_pb2.Rewrite) -> None:
    part, name = call.factor_part(rewrite.factors[0]), rewrite.argument

    def shift(arguments: Arguments) -> None:
        arguments[name] = (arguments[name] - part.start).clamp(0, len(part))

    _before(call, shift)


def causal_offset(call: Call, rewrite: plan_pb2.Rewrite) -> None:
    if not call.arguments.get("is_causal"):
        return
    offset = call.factor_part(rewrite.factors[0]).start
    call.arguments["is_causal"] = False

    def add_mask(arguments: Arguments) -> None:
        query, key = arguments["query"], arguments["key"]
        visible = query.new_ones((query.shape[-2], key.shape[-2]), dtype=torch.bool)
        arguments["attn_mask"] = visible.tril(offset)

    _before(call, add_mask)


def random(call: Call, rewrite: plan_pb2.Rewrite) -> None:
    seed_by_offsets(call, [call.factor_part(factor).start for factor in rewrite.factors])


def may_draw_unannounced(strategy: plan_pb2.Strategy) -> bool:
    """Whether it may draw random numbers though its plan does not say so. Only PyTorch's own ops
    are known not to."""
    if any(rewrite.kind == rewrite.RANDOM for rewrite in strategy.rewrites):
        return False
    if not strategy.op.startswith("aten."):
        return True
    return strategy.fallback and torch.Tag.nondeterministic_seeded in find_op(strategy.op).tags


def seed_by_offsets(call: Call, offsets: list[int]) -> None:
    rank, kernel = call.rank, call.kernel

    def drawing(arguments: Arguments) -> Any:
        if rank.seed is None:
            return kernel(arguments)
        # Masks are drawn in memory order, and replicas need not have the same strides.
        for name, value in arguments.items():
            if isinstance(value, torch.Tensor) and len(call.input_shapes) == 1:
                arguments[name] = value.contiguous()
        with seeded(torch_generators(rank.device)[-1:], derive_seed(rank.seed, offsets)):
            return kernel(arguments)

    call.kernel = drawing


def _before(call: Call, prepare: Callable[[Arguments], None]) -> None:
    kernel = call.kernel

    def prepared(arguments: Arguments) -> Any:
        prepare(arguments)
        return kernel(arguments)

    call.kernel = prepared


def _after(call: Call, finish: Callable[[torch.Tensor], torch.Tensor]) -> None:
    kernel = call.kernel
    call.kernel = lambda arguments: finish(kernel(arguments))

"""The rewrites that need no traffic, for shards and chunks alike. plan.proto defines each."""

from collections.abc import Callable
from typing import Any

import torch

from shardplan.errors import ShardplanError
from shardplan.randomness import derive_seed, seeded, torch_generators
from shardplan.runtime import attention, experts, flex
from shardplan.runtime.call import Arguments, Call, find_op
from shardplan.runtime.merged_attention import MERGED_OP
from shardplan.runtime.splits import Rewrite
from shardplan.v1 import plan_pb2

_OUR_OPS = (attention.OP, MERGED_OP, experts.OP, flex.OP)


def _result_shape(call: Call, rewrite: Rewrite) -> list[int]:
    shape = list(call.local_output_shape(0))
    for chunk in rewrite.chunks:
        shape[chunk.dim] = chunk.scale(shape[chunk.dim])
    return shape


def local_shape(call: Call, rewrite: Rewrite) -> None:
    count = len(call.arguments[rewrite.argument])
    call.arguments[rewrite.argument] = _result_shape(call, rewrite)[rewrite.amount :][:count]


def scale_argument(call: Call, rewrite: Rewrite) -> None:
    value = call.arguments[rewrite.argument]
    for split in rewrite.splits:
        value = list(map(split.scale, value)) if isinstance(value, list) else split.scale(value)
    call.arguments[rewrite.argument] = value


def offset_argument(call: Call, rewrite: Rewrite) -> None:
    call.arguments[rewrite.argument] += rewrite.amount * rewrite.offset


def reshape(call: Call, rewrite: Rewrite) -> None:
    shape = _result_shape(call, rewrite)
    call.kernel = lambda arguments: call.first_operand(arguments).reshape(shape)


def slice_result(call: Call, _: Rewrite) -> None:
    layout, position = call.output_layout(0), call.rank.position
    _after(call, lambda whole: layout.shard(whole, position).clone())


def add_once(call: Call, rewrite: Rewrite) -> None:
    """Ranks share the term, so that each gets a gradient. Of a rank's chunks, the first has it."""
    position, axes, name = call.rank.position, rewrite.axes, rewrite.argument
    sharers = position.group_size(axes)
    is_first_rank = all(position.coordinates[axis] == 0 for axis in axes)
    is_first_chunk = all(chunk.part.start == 0 for chunk in rewrite.chunks)

    def share(arguments: Arguments) -> None:
        if (term := arguments[name]) is None:
            return
        if not is_first_chunk:
            arguments[name] = term.new_zeros(()).expand_as(term)
        elif axes:
            divisible = term.is_floating_point() or term.is_complex()
            arguments[name] = term / sharers if divisible else term * is_first_rank

    _before(call, share)


def mean(call: Call, rewrite: Rewrite) -> None:
    share = rewrite.share
    if share == 0:
        # The mean of nothing is NaN. The zero stays in the autograd graph, like the other ranks'.
        _after(call, lambda local: local.masked_fill(local.isnan(), 0))
    elif share != 1:
        _after(call, lambda local: local * share if local.requires_grad else local.mul_(share))


def masked_lookup(call: Call, rewrite: Rewrite) -> None:
    part, size = rewrite.splits[0].part, rewrite.splits[0].size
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


def group_ends(call: Call, rewrite: Rewrite) -> None:
    part, name = rewrite.splits[0].part, rewrite.argument

    def shift(arguments: Arguments) -> None:
        arguments[name] = (arguments[name] - part.start).clamp(0, len(part))

    _before(call, shift)


def causal_offset(call: Call, rewrite: Rewrite) -> None:
    arguments = call.arguments
    if call.strategy.op == MERGED_OP:
        arguments["offset"] = rewrite.offset
        return
    if call.strategy.op != attention.OP:
        if not arguments.get("is_causal"):
            return
        if arguments["attn_mask"] is not None:
            raise ShardplanError(
                "the plan splits the queries of attention that has both is_causal and a mask; "
                "make the plan again"
            )
        del arguments["is_causal"], arguments["enable_gqa"]
        arguments["highest"] = 0
    arguments["offset"] = rewrite.offset
    call.kernel = lambda given: attention.attention(**given)


def random(call: Call, rewrite: Rewrite) -> None:
    seed_by_offsets(call, [split.part.start for split in rewrite.splits])


def may_draw_unannounced(strategy: plan_pb2.Strategy) -> bool:
    """Whether it may draw random numbers though its plan does not say so. Only PyTorch's ops and
    ours are known not to."""
    if any(rewrite.kind == rewrite.RANDOM for rewrite in strategy.rewrites):
        return False
    if not strategy.op.startswith("aten.") and strategy.op not in _OUR_OPS:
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

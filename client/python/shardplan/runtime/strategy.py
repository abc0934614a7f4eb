"""Turns a plan's Strategy into a function of local tensors."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardplan.errors import ShardplanError
from shardplan.layout import Layout, Shape
from shardplan.runtime import experts, rewrites, synchronised
from shardplan.runtime.call import Arguments, Call, OperandIndex, PlainKernel, Rank
from shardplan.runtime.split_attention import split_attention
from shardplan.runtime.splits import Chunk, Rewrite, rewrites_of
from shardplan.runtime.symbols import tensor_shape
from shardplan.v1 import chunk_pb2, plan_pb2

LocalOp = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]

# In the order in which they apply: arguments change first, then the kernel is replaced, then
# it is wrapped.
_REWRITES: dict[int, Callable[[Call, Rewrite], None]] = {
    plan_pb2.Rewrite.LOCAL_SHAPE: rewrites.local_shape,
    plan_pb2.Rewrite.SCALE_ARGUMENT: rewrites.scale_argument,
    plan_pb2.Rewrite.OFFSET_ARGUMENT: rewrites.offset_argument,
    plan_pb2.Rewrite.RESHAPE: rewrites.reshape,
    plan_pb2.Rewrite.SYNC_STATISTICS: synchronised.batch_norm,
    plan_pb2.Rewrite.SYNC_SOFTMAX: synchronised.softmax,
    plan_pb2.Rewrite.SYNC_EXTREME: synchronised.extreme,
    plan_pb2.Rewrite.SYNC_MOMENTS: synchronised.moments,
    plan_pb2.Rewrite.CLASS_LOSS: synchronised.class_loss,
    plan_pb2.Rewrite.LOCAL_EXPERTS: experts.local_experts,
    plan_pb2.Rewrite.CAUSAL_OFFSET: rewrites.causal_offset,
    plan_pb2.Rewrite.MASKED_LOOKUP: rewrites.masked_lookup,
    plan_pb2.Rewrite.GROUP_ENDS: rewrites.group_ends,
    plan_pb2.Rewrite.ADD_ONCE: rewrites.add_once,
    plan_pb2.Rewrite.MEAN: rewrites.mean,
    plan_pb2.Rewrite.SLICE_RESULT: rewrites.slice_result,
    plan_pb2.Rewrite.RANDOM: rewrites.random,
}


def bind_node(
    plan: plan_pb2.Plan,
    index: int,
    rank: Rank,
    in_loops: Sequence[chunk_pb2.ChunkRewrite] = (),
    chunks: Sequence[Chunk] = (),
) -> LocalOp:
    def shape(tensor: int) -> Shape:
        return tensor_shape(plan.types[plan.tensors[tensor]], rank.symbols)

    node = plan.nodes[index]
    inputs, outputs = [shape(o.tensor) for o in node.operands], list(map(shape, node.outputs))
    return bind_strategy(plan.strategies[node.strategy], inputs, outputs, rank, in_loops, chunks)


def bind_strategy(
    strategy: plan_pb2.Strategy,
    input_shapes: Sequence[Shape],
    output_shapes: Sequence[Shape],
    rank: Rank,
    in_loops: Sequence[chunk_pb2.ChunkRewrite] = (),
    chunks: Sequence[Chunk] = (),
) -> LocalOp:
    """The differentiable function from a rank's operands to its outputs. The shapes are those of
    the whole tensors. Within loops, it is for the turn that `chunks` gives of each."""
    needed = rewrites_of(strategy, rank, in_loops, chunks)
    if any(rewrite.kind not in _REWRITES for rewrite in needed):
        raise ShardplanError(f"{strategy.op}: the plan needs a newer shardplan package")
    call = Call(strategy, rank, input_shapes, output_shapes)
    if strategy.attention:
        split_attention(call)
        return _with_operands(call)
    for kind, apply in _REWRITES.items():
        for rewrite in needed:
            if rewrite.kind == kind:
                apply(call, rewrite)
    if rewrites.may_draw_unannounced(strategy):
        axes = sorted({axis for text in strategy.outputs for axis in Layout.parse(text).split_axes})
        rewrites.seed_by_offsets(call, [rank.position.coordinates[axis] for axis in axes])
    return _with_operands(call)


def _with_operands(call: Call) -> LocalOp:
    template, kernel = call.arguments, call.kernel
    tensors = [(name, v.index) for name, v in template.items() if isinstance(v, OperandIndex)]
    lists = [
        (name, items)
        for name, items in template.items()
        if isinstance(items, list) and any(isinstance(item, OperandIndex) for item in items)
    ]
    if isinstance(kernel, PlainKernel) and not lists and (direct := _by_position(kernel, template)):
        return direct

    def run(operands: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        arguments = template.copy()
        for name, index in tensors:
            arguments[name] = operands[index]
        for name, items in lists:
            arguments[name] = [
                operands[item.index] if isinstance(item, OperandIndex) else item for item in items
            ]
        result = kernel(arguments)
        return (result,) if isinstance(result, torch.Tensor) else _tensors_in(result)

    return run


def _by_position(kernel: PlainKernel, arguments: Arguments) -> LocalOp | None:
    """The shortest way to an op that takes its operands first and gives one tensor, as most do."""
    schema = kernel.op._schema
    if kernel.positions or [str(result.type) for result in schema.returns] != ["Tensor"]:
        return None
    names = [argument.name for argument in schema.arguments if not argument.kwarg_only]
    leading = list(itertools.takewhile(arguments.__contains__, names))
    values = [arguments[name] for name in leading]
    count = sum(isinstance(value, OperandIndex) for value in arguments.values())
    if values[:count] != list(map(OperandIndex, range(count))):
        return None
    op, rest = kernel.op._op, values[count:]
    if keywords := {name: value for name, value in arguments.items() if name not in leading}:
        return lambda operands: (op(*operands, *rest, **keywords),)
    return lambda operands: (op(*operands, *rest),)


def _tensors_in(result: Any) -> list[torch.Tensor]:
    if isinstance(result, list | tuple):
        return [tensor for item in result for tensor in _tensors_in(item)]
    return [result] if isinstance(result, torch.Tensor) else []

"""Which parameters are gathered together, and which gradients are reduced together."""

import itertools
import math
from collections.abc import Iterable, Sequence

import torch

from shardplan.runtime.instructions import Fetch, Instruction, OpenBucket, Prefetch
from shardplan.runtime.parameters import Bucket, ParameterEdge
from shardplan.transport.move import Move
from shardplan.v1 import plan_pb2

# A bucket is full at this size, or at this share of a rank's parameters if that is less: a plan's
# peak counts each tensor's own buffers, but not its wait in a bucket. The planner's traffic.c
# prices buckets of the same size.
_BUCKET_BYTES = 25 << 20
_BUCKET_SHARE = 1 / 8
# Activations go as the gradients come, so where they make the peak, buckets of gradients can be
# larger and fewer: up to this share of them.
_ACTIVATION_SHARE = 1 / 16


class Buckets:
    """Made from what is equal on all ranks, so that all make the same."""

    def __init__(
        self, plan: plan_pb2.Plan, blocks: Sequence[tuple[bool, Sequence[Instruction]]]
    ) -> None:
        """`blocks` is the program in stretches, each with whether it is recomputed."""
        kinds = (plan.types[index] for index in plan.tensors)
        stored = sum(
            math.prod(kind.local_shape) * getattr(torch, kind.dtype).itemsize
            for kind in kinds
            if kind.kind == kind.PARAMETER
        )
        self._gather_limit = min(_BUCKET_BYTES, _BUCKET_SHARE * stored)
        room = _ACTIVATION_SHARE * plan.memory_at_peak.activations
        self._reduction_limit = min(_BUCKET_BYTES, max(self._gather_limit, room))
        self._blocks = blocks
        steps = [step for _, stretch in blocks for step in stretch]
        self._fetches = {step.edge: step for step in steps if isinstance(step, Fetch)}
        self._by_op = [
            [step.edge for step in run if isinstance(step, Fetch)]
            for _, run in itertools.groupby(steps, lambda step: isinstance(step, Fetch))
        ]

    def chain_prefetches(self) -> list[Instruction]:
        """Makes each gather start the next, and returns what starts the first."""
        gathered = ([e for e in edges if e.route.changes_values] for edges in self._by_op)
        buckets = self._fill(gathered, backward=False)
        for bucket, upcoming in itertools.pairwise(buckets):
            self._fetches[bucket[0]].upcoming = upcoming
        return [Prefetch(bucket=bucket) for bucket in buckets[:1]]

    def openings(self) -> dict[ParameterEdge, OpenBucket]:
        """By each bucket's first edge. A reduction gets a bucket's time for each of its steps."""
        trained = ([edge for edge in edges if edge.requires_grad] for edges in self._by_op)
        buckets = self._fill(trained, backward=True)
        steps = (sum(not move.is_local for move in edge.route.backward) for edge in self._fetches)
        lead = max([1, *steps])
        return {
            bucket[0]: OpenBucket(
                bucket=bucket, expected=buckets[index + lead if index else 0 : index + lead + 1]
            )
            for index, bucket in enumerate(buckets)
        }

    def backward_gathers(self) -> list[Bucket]:
        """The edges that are gathered again, in the order in which backward needs them."""
        waiting = {edge.slot: edge for edge in self._fetches if edge.gather_again}
        by_op = [
            [waiting.pop(slot) for slot in step.inputs if slot in waiting]
            for recomputed, steps in reversed(self._blocks)
            for step in (steps if recomputed else reversed(steps))
        ]
        return self._fill(by_op, backward=False)

    def _fill(self, by_op: Iterable[Sequence[ParameterEdge]], backward: bool) -> list[Bucket]:
        """One op's parameters stay together, since it needs them, and makes their gradients, at
        one moment."""
        buckets: list[Bucket] = []
        limit = self._reduction_limit if backward else self._gather_limit
        filled = math.inf
        for edges in filter(None, by_op):
            if filled >= limit:
                buckets.append(())
                filled = 0
            buckets[-1] += tuple(edges)
            for edge in edges:
                filled += _bytes(edge, edge.route.backward if backward else edge.route.forward)
        return buckets


def _bytes(edge: ParameterEdge, moves: Sequence[Move]) -> int:
    """Of the whole tensor, if it travels or is copied."""
    return math.prod(edge.shape) * edge.dtype.itemsize if moves or edge.route.dtype else 0

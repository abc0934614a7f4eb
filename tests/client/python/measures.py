"""What a step really costs, as PyTorch's dispatcher and allocator see it."""

import contextlib
import functools
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.profiler import ProfilerActivity, profile
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from shardplan.transport import Transport
from shardplan.v1.plan_pb2 import Step


class SentBytes(TorchDispatchMode):
    """Counts what this rank's collectives send to others. An all-reduce counts as a ring's."""

    def __init__(self):
        super().__init__()
        self.bytes = 0.0
        self.collectives = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in func.namespace:
            self.collectives += 1
            self.bytes += self._sent(func, args)
        return func(*args, **(kwargs or {}))

    @staticmethod
    def _sent(func, args):
        if func is torch.ops.c10d.allreduce_.default:
            members = dist.ProcessGroup.unbox(args[1]).size()
            return 2 * (members - 1) / members * sum(tensor.nbytes for tensor in args[0])
        if func is torch.ops.c10d._allgather_base_.default:
            return args[0].nbytes - args[1].nbytes
        if func is torch.ops.c10d._reduce_scatter_base_.default:
            return args[1].nbytes - args[0].nbytes
        assert func is torch.ops.c10d.alltoall_base_.default, f"cannot count {func}"
        _, source, group, _, counts = args[:5]
        kept = counts[dist.ProcessGroup.unbox(group).rank()]
        return (sum(counts) - kept) * source.element_size()


class Batch(NamedTuple):
    """One start of a transport: each collective's kind and axes, and the bytes that it sent."""

    collectives: list
    bytes: float


class Collectives(contextlib.ExitStack):
    def __init__(self, transport):
        super().__init__()
        self.batches, self._transport, self._start = [], transport, transport.start

    def __enter__(self):
        self.enter_context(mock.patch.object(self._transport, "start", self._record))
        # A transport may have a shorter way for moves that are waited for at once.
        by_starts = functools.partial(Transport.run, self._transport)
        self.enter_context(mock.patch.object(self._transport, "run", by_starts))
        return self

    def _record(self, moves, tensors):
        before = self._transport.bytes_sent
        with SentBytes() as sent:
            wait = self._start(moves, tensors)
        shared = dict.fromkeys(
            (m.kind, m.axes, t.dtype) for m, t in zip(moves, tensors, strict=True)
        )
        self.batches.append(
            Batch(
                [(Step.Kind.Name(kind).lower(), axes) for kind, axes, _ in shared],
                sent.bytes if sent.collectives else self._transport.bytes_sent - before,
            )
        )
        return wait


def loss_of(results):
    return pytree.tree_leaves(results)[0]


def local(tensor):
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def local_bytes(tree):
    tensors = [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
    return sum(local(tensor).nbytes for tensor in tensors)


def peak_bytes(model, batch):
    """The most that the allocator holds in a step with AdamW. The caller's batch is not in it."""
    # On local tensors, which takes the same memory and saves DTensor's slow first dispatch.
    shards = [local(parameter).detach() for parameter in model.parameters()]
    optimizer = torch.optim.AdamW(shards)

    def step():
        results = model(**batch)
        loss_of(results).backward()
        del results
        for shard, parameter in zip(shards, model.parameters(), strict=True):
            shard.grad = local(parameter.grad)
        optimizer.step()
        optimizer.zero_grad()
        model.zero_grad()

    step()
    held = local_bytes([*model.parameters(), *model.buffers(), *optimizer.state.values()])
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        step()
    events = [e for e in recording.profiler.kineto_results.events() if e.name() == "[memory]"]
    peak = held
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak

"""What a step really costs, as PyTorch's dispatcher and allocator see it."""

import gc

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.profiler import ProfilerActivity, profile
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode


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
        assert func is torch.ops.c10d.alltoall_base_.default, f"cannot count {func}"
        _, source, group, _, counts = args[:5]
        kept = counts[dist.ProcessGroup.unbox(group).rank()]
        return (sum(counts) - kept) * source.element_size()


def loss_of(results):
    return pytree.tree_leaves(results)[0]


def local_bytes(tree):
    tensors = [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
    return sum((t.to_local() if isinstance(t, DTensor) else t).nbytes for t in tensors)


def peak_bytes(model, batch):
    """The most that the allocator holds in a step with AdamW, the batch included."""
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        loss_of(model(**batch)).backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    gc.collect()
    held = local_bytes([*model.parameters(), *model.buffers(), *optimizer.state.values(), batch])
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        step()
    events = [e for e in recording.profiler.kineto_results.events() if e.name() == "[memory]"]
    peak = held
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak

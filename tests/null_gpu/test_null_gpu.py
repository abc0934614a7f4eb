"""The yardstick itself: what it reports of work whose size is known."""

import pytest
import torch
import torch.distributed as dist

from null_gpu import MIB, Card, NullGpuError, counting, join


def describe():
    card = torch.cuda.get_device_properties(1)
    free, _ = torch.cuda.mem_get_info()
    return card.name, card.total_memory, free, card.major, card.minor, card.warp_size


def test_torch_sees_the_card_that_is_set(null_gpu):
    card = Card("NVIDIA L40S", 45000 * MIB, (8, 9), device_count=2, context_bytes=400 * MIB)
    assert null_gpu.run(describe, card=card) == (card.name, 45000 * MIB, 44600 * MIB, 8, 9, 32)


def allocate(sizes):
    for size in sizes:
        torch.empty(size * MIB, dtype=torch.uint8, device="cuda")
    return torch.cuda.max_memory_allocated() // MIB


def test_memory_is_given_back_and_runs_out(null_gpu):
    card = Card(memory_bytes=1000 * MIB)
    assert null_gpu.run(allocate, [600, 900], card=card) == 900
    with pytest.raises(NullGpuError, match="CUDA out of memory"):
        null_gpu.run(allocate, [1002], card=card)


def work():
    group = join(4, 8).get_group(1)
    x = torch.empty(64, 64, device="cuda")
    with counting() as kernels:
        (x @ x).relu().clone()
    with counting() as waits:
        assert torch.tensor([7], device="cuda").item() == 7
    with counting() as collectives:
        dist.all_reduce(x, group=group)
        dist.all_to_all_single(torch.empty_like(x), x, [8] * 8, [8] * 8, group=group)
    return kernels, waits, collectives


def test_launches_waits_and_collectives_are_counted(null_gpu):
    kernels, waits, collectives = null_gpu.run(work)
    assert (kernels.launches, kernels.syncs, kernels.nccl) == (3, 0, [])
    assert (waits.launches, waits.syncs, waits.uploads) == (0, 2, 1)
    assert collectives.nccl[:3] == [("init", 0, 8), ("all_reduce", 16384, 8), ("send", 2048, 8)]
    assert (collectives.nccl_calls, collectives.nccl_launches) == (17, 2)


def convolve():
    layers = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8)).cuda()
    y = layers(torch.empty(2, 3, 16, 16, device="cuda"))
    y.sum().backward()
    return y.grad_fn.name()


def test_cudnn_is_chosen_as_on_a_real_card(null_gpu):
    assert null_gpu.run(convolve) == "CudnnBatchNormBackward0"

"""On the null GPU: a step launches no more than PyTorch's own ways, and never blocks the host."""

import host_work
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import shardplan
from null_gpu import counting, join
from shardplan.layout import Layout
from shardplan.transport import open_transport
from shardplan.transport.move import direct_moves
from support.samples import THOROUGH

TWO_LAYERS = {"num_hidden_layers": 2}


def test_a_step_takes_no_more_launches_than_fsdp2(null_gpu):
    kinds = ["fsdp", *(["local", "chosen"] * THOROUGH)]
    found = null_gpu.run(host_work.compare, "llama", (8, 8), ["FSDP2", *kinds], TWO_LAYERS)
    for kind in kinds:
        assert 0 < found[kind].launches <= found["FSDP2"].launches
        assert found[kind].syncs == 0
    # The embedding with the norms, two blocks and the head; then the loss's count and its sum.
    calls = [call.name for call in found["fsdp"].nccl]
    assert (calls.count("reduce_scatter"), calls.count("all_reduce")) == (4, 2)
    assert found["fsdp"].nccl_calls <= 4 + 2 + 2 * 4


@pytest.mark.skipif(not THOROUGH, reason="in a thorough run")
def test_a_step_takes_no_more_launches_than_pytorchs_tensor_parallelism(null_gpu):
    found = null_gpu.run(host_work.compare, "llama", (8,), ["TP", "tp"], TWO_LAYERS)
    assert 0 < found["tp"].launches <= found["TP"].launches
    assert found["tp"].syncs == 0


def test_dropout_fused_weights_and_uneven_shards_never_block_the_host(null_gpu):
    found = null_gpu.run(host_work.compare, "gpt2", (4,), ["tp", "local"], TWO_LAYERS)
    assert [work.syncs for work in found.values()] == [0, 0]
    # The vocabulary of 50,257 is padded, and not sent to each rank by itself.
    assert {call.name for call in found["local"].nccl} <= {
        *("all_gather", "reduce_scatter", "all_reduce")
    }


def calls_on_a_part_of_the_job():
    join(2, 2, 2, device_id=torch.device("cuda:0"))
    mesh = DeviceMesh("cuda", [[0, 1], [2, 3]])
    x = torch.zeros(8, 16, device="cuda")
    with counting() as work:
        shardplan.parallelize(nn.Linear(16, 16), (x,), mesh, baseline="fsdp")(x).sum().backward()
    return {(call.name, call.ranks) for call in work.nccl}


def test_a_part_of_the_job_makes_no_call_that_needs_the_other_ranks(null_gpu):
    calls = null_gpu.run(calls_on_a_part_of_the_job)
    assert {("init", 4), ("all_gather", 4)} <= calls
    assert "split" not in dict(calls)


class Cutter(nn.Module):
    def forward(self, x, cuts):
        return x.tensor_split(cuts, 1)[1].sum()


class Cut(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.cutter = nn.Linear(16, 16), Cutter()

    def forward(self, x, cuts):
        y = self.linear(x)
        return self.cutter(y, cuts) + self.cutter(y, torch.tensor([2, 5]))


def run_with_host_tensors():
    mesh, x, cuts = join(2, 2), torch.zeros(8, 16), torch.tensor([3, 9])
    model = shardplan.parallelize(Cut().cuda(), (x, cuts), mesh)
    model(x, cuts).backward()
    chunked = shardplan.chunk(nn.Linear(16, 4).cuda(), (x,), memory="1MiB")
    return model.linear.weight.grad.device.type, chunked(x).device.type


def test_a_cuda_model_takes_examples_and_cuts_from_the_host(null_gpu):
    assert null_gpu.run(run_with_host_tensors) == ("cuda", "cuda")


def move_over_nccl(dtypes):
    transport, moved = open_transport("torch", join(4)), []
    for dtype in dtypes:
        for source, target in [("S0R", "RR"), ("S0R", "RS0"), ("RR+P0", "S0R")]:
            source, target = Layout.parse(source), Layout.parse(target)
            shape = source.local_shape((7, 8), transport.position)
            local = torch.empty(shape, dtype=dtype, device="cuda")
            moved.append(transport.run(direct_moves(source, target, (7, 8), (4,)), local))
    return [(tensor.dtype, tuple(tensor.shape)) for tensor in moved]


def test_integers_that_nccl_lacks_travel_over_it(null_gpu):
    dtypes = [torch.int16, torch.uint16, torch.uint32, torch.uint64]
    expected = [(dtype, shape) for dtype in dtypes for shape in [(7, 8), (7, 2), (2, 8)]]
    assert null_gpu.run(move_over_nccl, dtypes) == expected

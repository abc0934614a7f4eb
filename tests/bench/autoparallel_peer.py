"""Times AutoParallel's search for Llama-3-8B on a mesh of 8x8, without a GPU.

It needs github.com/meta-pytorch/autoparallel on the path. Tracing is not counted, since shardplan
gets an exported graph too. Prints the CPU seconds, the solver process's included, and peak bytes.
"""

import contextlib
import json
import os
import resource
from types import SimpleNamespace
from unittest import mock

import torch
from torch.distributed.tensor import Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

BATCH, SEQUENCE, VOCABULARY = 64, 2048, 128256
H100 = SimpleNamespace(
    name="H100", major=9, minor=0, total_memory=80 << 30, multi_processor_count=132
)
PRETENDED = {
    "device_count": 8,
    "get_device_name": H100.name,
    "get_device_capability": (H100.major, H100.minor),
    "get_device_properties": H100,
}


def cpu_seconds():
    return sum(os.times()[:4])


def measure():
    from autoparallel import api
    from autoparallel._testing.models import llama3

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=64)
    mesh = torch.distributed.init_device_mesh("cpu", (8, 8), mesh_dim_names=("dp", "tp"))
    sizes = llama3.TransformerModelArgs(
        n_kv_heads=8,
        ffn_dim_multiplier=1.3,
        multiple_of=1024,
        vocab_size=VOCABULARY,
        max_seq_len=SEQUENCE,
    )
    with torch.device("meta"):
        model = llama3.Transformer(sizes)

    started = []
    build_optimizer = api.ShardingOptimizer

    def timed(*arguments, **keywords):
        started.append(cpu_seconds())
        return build_optimizer(*arguments, **keywords)

    def tokens():
        return torch.zeros(BATCH, SEQUENCE, dtype=torch.int64)

    policy = torch.distributed.fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    with (
        mock.patch.object(api, "ShardingOptimizer", timed),
        api.AutoParallel(model, tokens, mesh, policy, repeated_subgraphs=True) as planner,
    ):
        planner.add_parameter_memory_constraint(low=None, high=None)
        planner.add_input_constraints([(Shard(0), Replicate())])
        planner.add_output_constraints([(Shard(0), Shard(2))])
        planner.optimize_placement(verbose=False)
        return cpu_seconds() - started[0]


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        for name, answer in PRETENDED.items():
            stack.enter_context(mock.patch(f"torch.cuda.{name}", lambda *_, a=answer, **__: a))
        stack.enter_context(
            mock.patch("torch.cpu.get_device_name", lambda *_: H100.name, create=True)
        )
        seconds = measure()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    print(json.dumps({"seconds": seconds, "peak_bytes": peak}))

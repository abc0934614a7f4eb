"""What `parallelize` takes for a 32-layer Llama, and what its guards add to a step.

PYTHONPATH=client/python torchrun --standalone --nproc-per-node 2 tests/bench/python/start_up.py

Run it twice: the second launch finds the plan in the daemon's cache.
"""

import argparse
import contextlib
import os
import statistics
import time
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh

from shardplan import parallelize
from shardplan.variants import Variant, Variants


def llama(layers):
    """Narrow, so that its weights cost nothing. It has Llama-3-8B's ops."""
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=224,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=2,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def timed(work):
    wall, cpu = time.perf_counter(), time.process_time()
    result = work()
    return result, time.perf_counter() - wall, time.process_time() - cpu


@contextlib.contextmanager
def timing(owner, method):
    """The seconds of each call, in the midst of real steps, which leave the caches cold."""
    original, seconds = getattr(owner, method), []

    def measured(*args):
        start = time.perf_counter()
        result = original(*args)
        seconds.append(time.perf_counter() - start)
        return result

    with mock.patch.object(owner, method, measured):
        yield seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--batch", choices=["global", "local"], default="global")
    options = parser.parse_args()
    mesh = init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),))
    torch.manual_seed(0)
    model, ids = llama(options.layers), torch.randint(256, (4, 16))
    batch = {"input_ids": ids, "labels": ids.clone()}
    dist.barrier()
    sharded, wall, cpu = timed(lambda: parallelize(model, (), mesh, batch, batch=options.batch))

    def train():
        sharded(**batch).loss.backward()

    first = timed(train)[1]
    with timing(Variants, "find") as checks, timing(Variant, "state_miss") as state_checks:
        step = statistics.median(timed(train)[1] for _ in range(31))
    # With local batches, the state is checked before the ranks tell each other their sizes.
    guards = statistics.median(checks) + statistics.median(state_checks) * (
        options.batch == "local"
    )
    export = timed(lambda: torch.export.export(model, (), batch))[1]
    if dist.get_rank() == 0:
        cached = "cached" if sharded.plan.to_dict()["cached"] else "cold"
        print(f"parallelize ({cached}): {wall:.2f} s, {cpu:.2f} CPU s")
        print(f"torch.export alone: {export:.2f} s, {export / wall:.1f} times as long")
        print(f"first step {first * 1e3:.0f} ms, then {step * 1e3:.1f} ms")
        print(f"guards: {guards * 1e3:.3f} ms, {guards / step:.2%} of a step")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

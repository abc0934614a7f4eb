"""What `parallelize` takes for a 32-layer Llama, and what its guards add to a step.

PYTHONPATH=client/python torchrun --standalone --nproc-per-node 2 tests/bench/python/start_up.py

Run it twice: the second launch finds the plan in the daemon's cache.
"""

import argparse
import os
import statistics
import time

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh

from shardplan import parallelize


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
    first = timed(lambda: sharded(**batch).loss.backward())[1]
    step = statistics.median(timed(lambda: sharded(**batch).loss.backward())[1] for _ in range(15))
    caller = sharded._caller

    def guards():
        call = caller.call_of((), batch)
        caller.check(call)
        caller.prepare(call)

    caller.board.call = 5  # past the calls whose batches are compared
    guarding = []
    for _ in range(15):
        sharded(**batch).loss.backward()  # so that the guards find cold caches, as in training
        caller.board.call = 5
        dist.barrier()
        guarding.append(timed(guards)[1])
    export = timed(lambda: torch.export.export(model, (), batch))[1]
    if dist.get_rank() == 0:
        cached = "cached" if sharded.plan.to_dict()["cached"] else "cold"
        print(
            f"parallelize ({cached}): {wall:.2f} s, {cpu:.2f} CPU s; torch.export alone: {export:.2f} s"
        )
        print(f"first step {first * 1e3:.0f} ms, then {step * 1e3:.1f} ms")
        guard = statistics.median(guarding)
        print(f"guards: {guard * 1e3:.3f} ms, {guard / step:.2%} of a step")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

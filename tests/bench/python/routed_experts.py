"""Routed experts beside gathered ones on CPU ranks: the predicted and the measured step.

PYTHONPATH=tests/client/python:client/python python tests/bench/python/routed_experts.py
"""

import argparse
import statistics

import timing
import torch
import transformers
from ranks import Ranks, device_mesh

import shardplan

SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_local_experts": 16}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4}
KINDS = {"gathered": "never", "routed": "routed"}


def measure(ranks, length, rounds):
    torch.manual_seed(0)
    config = transformers.MixtralConfig(vocab_size=256, use_cache=False, **SIZES)
    model = transformers.MixtralForCausalLM(config)
    batch = dict.fromkeys(("input_ids", "labels"), torch.randint(256, (ranks, length)))
    models = {
        kind: (
            shardplan.parallelize(
                model, (), device_mesh((ranks,)), batch, baseline="fsdp", experts=experts
            ),
            batch,
        )
        for kind, experts in KINDS.items()
    }
    seconds = timing.time_steps(models, rounds)
    return {
        kind: (sharded.plan.message.step_seconds, statistics.median(seconds[kind]))
        for kind, (sharded, _) in models.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with Ranks(options.ranks, preload=["transformers.models.mixtral.modeling_mixtral"]) as ranks:
        times, *_ = ranks.run(measure, options.ranks, options.length, options.rounds, timeout=900)
    print(f"{'experts':>10} {'predicted ms':>13} {'measured ms':>12}")
    for kind, (predicted, measured) in times.items():
        print(f"{kind:>10} {predicted * 1e3:13.1f} {measured * 1e3:12.1f}")
    ratios = [
        routed / other for routed, other in zip(times["routed"], times["gathered"], strict=True)
    ]
    print(f"{'ratio':>10} {ratios[0]:13.2f} {ratios[1]:12.2f}")


if __name__ == "__main__":
    main()

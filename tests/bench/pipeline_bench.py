"""The search for a whole job, beside the layouts that the jobs' makers published.

    PYTHONPATH=tests:client/python python tests/bench/pipeline_bench.py [JOB...] [--calculon FOLDER]

A published layout fixes the mesh, the depth, the schedule and the microbatches. Within a stage it
gets the best plan that the search finds, so it is priced no slower than it was written.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import transformers
from plan_bench import LLAMA_405B, cpu_seconds, memory_of

from support.programs import BUILD_DIR, Daemon


class Job(NamedTuple):
    config: transformers.PretrainedConfig
    rows: int
    length: int
    devices: int
    published: str


LLAMA = transformers.LlamaConfig(
    num_hidden_layers=126,
    num_key_value_heads=8,
    vocab_size=128256,
    max_position_embeddings=131072,
    **LLAMA_405B,
)
QWEN = transformers.Qwen3MoeConfig(
    hidden_size=4096,
    intermediate_size=12288,
    moe_intermediate_size=1536,
    num_hidden_layers=94,
    num_attention_heads=64,
    num_key_value_heads=4,
    head_dim=128,
    num_experts=128,
    num_experts_per_tok=8,
    norm_topk_prob=True,
)
MIXTRAL, DEEPSEEK = transformers.MixtralConfig(), transformers.DeepseekV3Config()
JOBS = {
    "llama": Job(LLAMA, 2048, 8192, 16384, "--mesh 16x128x8 --pipeline 16 --microbatches 16"),
    "long": Job(LLAMA, 128, 131072, 16384, "--mesh 16x8x16x8 --pipeline 16 --microbatches 16"),
    "mixtral": Job(MIXTRAL, 256, 4096, 64, "--mesh 4x2x8 --pipeline 4 --microbatches 16"),
    "qwen": Job(QWEN, 2048, 4096, 256, "--mesh 8x16x2 --pipeline 8 --microbatches 128"),
    "deepseek": Job(DEEPSEEK, 8192, 4096, 1024, "--mesh 8x64x2 --pipeline 8 --microbatches 128"),
}


def search(name, words):
    job, folder = JOBS[name], BUILD_DIR / "configs" / name
    job.config.dtype = "bfloat16"
    job.config.save_pretrained(folder)
    batch = ["--global-batch", job.rows, "--length", job.length]
    with Daemon() as daemon:
        plan = daemon.cli.json("plan", f"hf:{folder}", *batch, *words.split(), timeout=None)
        used, peak = cpu_seconds(daemon), memory_of(daemon, "VmHWM")
    print(
        f"{name} {words}: {plan['scheme']}\n"
        f"  step {plan['step_seconds']:.2f} s, {plan['mfu']:.1%} MFU, "
        f"bound {plan['lower_bound_seconds']:.2f} s, search gap {plan['search_gap']:.1%}; "
        f"planned in {plan['planning_seconds']:.1f} s, {used:.1f} CPU s, {peak:.0f} MiB",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--calculon", metavar="FOLDER", help="time that peer too")
    arguments = parser.parse_args()
    for name in arguments.jobs:
        search(name, f"--devices {JOBS[name].devices} --pipeline auto")
        search(name, f"{JOBS[name].published} --schedule interleaved")
    if arguments.calculon:
        script = Path(__file__).with_name("calculon_peer.py")
        subprocess.run([sys.executable, script, arguments.calculon], check=True)


if __name__ == "__main__":
    main()

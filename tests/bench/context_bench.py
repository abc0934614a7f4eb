"""One sequence of 131,072 tokens: the plan that `--devices` finds, beside FSDP with a ring.

    PYTHONPATH=tests:client/python python tests/bench/context_bench.py [MODEL...]

Parameters and optimizer state are float32, and products bfloat16.
"""

import sys

import transformers
from plan_bench import cpu_seconds

from support.programs import BUILD_DIR, Daemon

HOST = 8
NAMES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
NAMES += "num_key_value_heads", "vocab_size"
MODELS = {
    "llama-3-8b": ("llama", (4096, 14336, 32, 32, 8, 128256), {}),
    "llama-3-70b": ("llama", (8192, 28672, 80, 64, 8, 128256), {}),
    "mistral-7b": ("mistral", (4096, 14336, 32, 32, 8, 32000), {"sliding_window": 4096}),
    "qwen2-7b": ("qwen2", (3584, 18944, 28, 28, 4, 152064), {}),
    "qwen3-8b": ("qwen3", (4096, 12288, 36, 32, 8, 151936), {}),
    "gemma-2-9b": ("gemma2", (3584, 14336, 42, 16, 8, 256000), {}),
    "gemma-3-12b": ("gemma3_text", (3840, 15360, 48, 16, 8, 262208), {"sliding_window": 1024}),
}


def question(name):
    kind, sizes, more = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **dict(zip(NAMES, sizes, strict=True)), **more)
    folder = BUILD_DIR / "configs" / name
    config.save_pretrained(folder)
    return "plan", f"hf:{folder}", "--batch", 1, "--length", 1 << 17, "--compute-dtype", "bfloat16"


def compare(daemon, name, devices):
    asked, before = question(name), cpu_seconds(daemon)
    ours = daemon.cli.json(*asked, "--devices", devices)
    used = cpu_seconds(daemon) - before
    mesh = f"{devices // HOST}x{HOST}" if devices > HOST else devices
    usual = daemon.cli.json(*asked, "--mesh", mesh, "--baseline", "fsdp", "--attention", "ring")
    print(
        f"{name:<12} {devices:3} {ours['step_seconds']:7.2f} s  ring {usual['step_seconds']:7.2f} s"
        f"  planned in {ours['planning_seconds']:.2f} s ({used:.2f} CPU s)  {ours['attention']}",
        flush=True,
    )


def main():
    with Daemon() as daemon:
        for name in sys.argv[1:] or MODELS:
            for devices in (64,) if name.endswith("70b") else (8, 64):
                compare(daemon, name, devices)


if __name__ == "__main__":
    main()

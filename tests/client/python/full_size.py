"""Real models at their real sizes, and a training step's memory on the null GPU."""

import contextlib
import functools
import math
import warnings
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from torch.distributed.device_mesh import DeviceMesh

import null_gpu
import shardplan

LLAMA = {"vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 1 << 17}
LARGE = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16}
# The class of transformers that makes it, its kind, and what differs from that kind's defaults.
MODELS = {
    "llama-8b": ("CausalLM", "llama", LLAMA | {"intermediate_size": 14336}),
    "llama-70b": (
        "CausalLM",
        "llama",
        LLAMA
        | {"hidden_size": 8192, "num_hidden_layers": 80, "num_attention_heads": 64}
        | {"intermediate_size": 28672},
    ),
    "mixtral": ("CausalLM", "mixtral", {"dtype": "bfloat16"}),
    "qwen3-moe": ("CausalLM", "qwen3_moe", {"head_dim": 128, "dtype": "bfloat16"}),
    "deepseek-v3": ("CausalLM", "deepseek_v3", {"dtype": "bfloat16"}),
    "gpt-oss": ("CausalLM", "gpt_oss", {"dtype": "bfloat16"}),
    "gpt2": ("CausalLM", "gpt2", {"n_embd": 1600, "n_layer": 48, "n_head": 25}),
    "bert-large": ("MaskedLM", "bert", LARGE | {"intermediate_size": 4096}),
    "vit-large": ("ImageClassification", "vit", LARGE | {"intermediate_size": 4096}),
    "resnet-50": ("ImageClassification", "resnet", {}),
    "convnext": ("ImageClassification", "convnext", {}),
}
MODULES = [
    f"transformers.models.{kind}.modeling_{kind}" for kind in {k for _, k, _ in MODELS.values()}
]


class Peaks(NamedTuple):
    limit: int
    predicted: int
    allocated: int
    reserved: int


def build(name, rows, length, **sizes):
    """The model on meta, and a batch on the GPU. `length` is of a text, or of an image's side."""
    task, kind, own = MODELS[name]
    integers = functools.partial(torch.zeros, dtype=torch.long, device="cuda")
    if task == "ImageClassification":
        own = own | {"num_labels": 1000}
        images = torch.empty(rows, 3, length, length, device="cuda")
        batch = {"pixel_values": images, "labels": integers(rows)}
    else:
        own = own | {"use_cache": False}
        batch = {"input_ids": integers(rows, length), "labels": integers(rows, length)}
    config = transformers.AutoConfig.for_model(kind, **own | sizes)
    with torch.device("meta"):
        return getattr(transformers, f"AutoModelFor{task}").from_config(config).train(), batch


def train(model, batch, optimizer, *, keeps_results=True):
    microbatches = model.plan.message.options.microbatches
    for number in range(1, microbatches + 1):
        with model.no_sync() if number < microbatches else contextlib.nullcontext():
            results = model(**batch)
            loss = results.loss
            if not keeps_results:
                del results
            loss.backward()
            results = loss = None
    optimizer.step()
    optimizer.zero_grad()


def peaks(name, mesh, rows, length, sizes=None, steps=2, keeps_results=True, **options):
    """Of steps with AdamW. Of the caller's batch, only the rank's own rows count."""
    warnings.simplefilter("ignore")
    devices = null_gpu.join(*mesh)
    model, batch = build(name, rows, length, **sizes or {})
    others_rows = int(torch.cuda.memory_allocated() * (1 - 1 / math.prod(mesh)))
    options = {"compute_dtype": "bfloat16", "reduce_dtype": "float32"} | options
    model = shardplan.parallelize(model, (), devices, kwargs=batch, **options)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.cuda.reset_peak_memory_stats()
    for _ in range(steps):
        train(model, batch, optimizer, keeps_results=keeps_results)
    plan, allocated = model.plan.message, torch.cuda.max_memory_allocated() - others_rows
    return Peaks(
        plan.options.memory_bytes, plan.peak_bytes, allocated, torch.cuda.max_memory_reserved()
    )


def stage_peaks(name, mesh, rows, length, stage, sizes=None, **options):
    """Predicted and allocated, on one stage of a pipeline. `rows` are those of a microbatch."""
    warnings.simplefilter("ignore")
    devices = DeviceMesh("cuda", null_gpu.join(*mesh).mesh.roll(stage, 0))
    model, batch = build(name, rows * options["microbatches"], length, **sizes or {})
    callers = torch.cuda.memory_allocated()
    example = {key: tensor[:rows] for key, tensor in batch.items()}
    options = {"compute_dtype": "bfloat16", "reduce_dtype": "float32"} | options
    # No other rank is there to ask for the plan.
    with mock.patch("shardplan.planning.on_first_rank", lambda _, work: work()):
        model = shardplan.parallelize(model, (), devices, example, pipeline=mesh[0], **options)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        shardplan.step(model, **batch)
        shardplan.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    predicted = model.plan.message.pipeline.stages[stage].peak_bytes
    return predicted, torch.cuda.max_memory_allocated() - callers

"""On the null GPU: what a step asks of the host, under our plans and under PyTorch's own."""

import contextlib
import math
import time
import warnings
from unittest import mock

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import masking_utils

import null_gpu
import shardplan

LLAMA = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
# The class, the sizes, and one rank's rows and length.
MODELS = {
    "llama": ("CausalLM", LLAMA | {"num_hidden_layers": 4}, 1, 2048),
    "qwen3": (
        "CausalLM",
        {"num_hidden_layers": 8, "hidden_size": 2048, "intermediate_size": 6144},
        1,
        2048,
    ),
    "qwen3_moe": ("CausalLM", {"num_hidden_layers": 4}, 1, 2048),
    "mixtral": ("CausalLM", {"num_hidden_layers": 2}, 1, 2048),
    "gpt2": ("CausalLM", {}, 4, 1024),
    "bert": ("MaskedLM", {}, 16, 512),
    "vit": ("ImageClassification", {"num_labels": 1000}, 32, None),
}
COLUMNS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
ROWS = ("o_proj", "down_proj")


def build(name, **sizes):
    kind, usual, _, _ = MODELS[name]
    config = transformers.AutoConfig.for_model(name, **usual | sizes)
    with torch.device("meta"):
        return getattr(transformers, f"AutoModelFor{kind}").from_config(config).train()


def batch_of(name, ranks):
    kind, _, rows, length = MODELS[name]
    if length is None:
        images = torch.zeros(rows * ranks, 3, 224, 224, device="cuda")
        return {"pixel_values": images, "labels": images.new_zeros(len(images), dtype=torch.long)}
    ids = torch.zeros(rows * ranks, length, dtype=torch.long, device="cuda")
    return {"input_ids": ids, "labels": ids} | ({"use_cache": False} if kind == "CausalLM" else {})


def ours(name, mesh, sizes, dtype=torch.float32, **options):
    """Under the `tp` baseline, all ranks share one rank's rows."""
    is_own = options.get("batch") == "local" or options.get("baseline") == "tp"
    batch = batch_of(name, 1 if is_own else mesh.size())
    model = build(name, **sizes).to(dtype)
    return shardplan.parallelize(model, (), mesh, batch, **options), batch


def fsdp2(name, mesh, sizes):
    model, flat = build(name, **sizes), init_device_mesh("cuda", (mesh.size(),))
    lists = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
    for part in [*lists[0], model]:
        fully_shard(part, mesh=flat, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    return model.to_empty(device="cuda"), batch_of(name, 1)


def tensor_parallel(name, mesh, sizes):
    """In bfloat16, for the Llama family."""
    model = build(name, **sizes).bfloat16()
    styles = {"lm_head": ColwiseParallel(output_layouts=Replicate())}
    styles["model.embed_tokens"] = RowwiseParallel(input_layouts=Replicate())
    for path, _ in model.named_modules():
        if path.endswith(COLUMNS + ROWS):
            styles[path] = ColwiseParallel() if path.endswith(COLUMNS) else RowwiseParallel()
    return parallelize_module(model, mesh, styles).to_empty(device="cuda"), batch_of(name, 1)


def contender(kind, name, mesh, sizes):
    """`fsdp` keeps autocast's float32 ops. `fsdp, as FSDP2` runs all ops in bfloat16."""
    mixed, half = {"compute_dtype": "bfloat16"}, {"dtype": torch.bfloat16}
    as_fsdp2 = half | {"parameter_dtype": "float32"}
    makers = {
        "FSDP2": lambda: fsdp2(name, mesh, sizes),
        "fsdp": lambda: ours(name, mesh, sizes, baseline="fsdp", **mixed),
        "fsdp, as FSDP2": lambda: ours(name, mesh, sizes, baseline="fsdp", **as_fsdp2),
        "local": lambda: ours(name, mesh, sizes, baseline="fsdp", batch="local", **mixed),
        "chosen": lambda: ours(name, mesh, sizes, **mixed),
        "TP": lambda: tensor_parallel(name, mesh, sizes),
        "tp": lambda: ours(name, mesh, sizes, baseline="tp", **half),
    }
    return makers[kind]()


def step_work(model, batch, optimizer):
    # Eager code reads the positions back to see if sequences are packed, and here finds garbage.
    is_eager = not isinstance(model, shardplan.ParallelModule)
    unpacked = mock.patch.object(masking_utils, "find_packed_sequence_indices", lambda _: None)
    with unpacked if is_eager else contextlib.nullcontext(), null_gpu.counting() as work:
        start = time.process_time()
        model(**batch).loss.backward()
        if optimizer:
            optimizer.step()
        work.host_seconds = time.process_time() - start
    model.zero_grad()
    return work


def compare(name, mesh_shape, kinds, sizes=None, steps=2, update=False):
    """By kind, the last step's counts and the least host time. The kinds take turns."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    mesh = null_gpu.join(*mesh_shape)
    runs, found = {}, {}
    for kind in kinds:
        model, batch = contender(kind, name, mesh, sizes or {})
        # One group would mix the plain parameters and the DTensors of tensor parallelism.
        groups = {type(parameter): [] for parameter in model.parameters()}
        for parameter in model.parameters():
            groups[type(parameter)].append(parameter)
        optimizer = torch.optim.AdamW([{"params": group} for group in groups.values()])
        runs[kind] = model, batch, optimizer if update else None
    for _ in range(steps):
        for kind, run in runs.items():
            least = found[kind].host_seconds if kind in found else math.inf
            found[kind] = step_work(*run)
            found[kind].host_seconds = min(least, found[kind].host_seconds)
    return found

"""Fine-tunes a Hugging Face language model on a text file.

    torchrun --standalone --nproc-per-node 4 client/examples/finetune.py --mesh 2x2 --text README.md

It uses GPUs if there are any. With --checkpoint it resumes and saves, on any mesh.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardplan


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--text", type=Path, default=Path(__file__), help="what to train on")
    parser.add_argument("--mesh", help="such as 2x4; default: one axis over all ranks")
    parser.add_argument("--memory", help="what a device may use, such as 60GiB")
    parser.add_argument("--transport", choices=("torch", "ucx"), default="torch")
    parser.add_argument("--batch", type=int, default=4, help="sequences a step, over all ranks")
    parser.add_argument("--length", type=int, default=32, help="tokens a sequence")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--checkpoint", type=Path, help="a folder that all ranks can reach")
    return parser.parse_args()


def join_mesh(shape: str | None) -> DeviceMesh:
    device_type = "cuda" if torch.cuda.is_available() else "cpu"
    if device_type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device_type == "cuda" else "gloo")
    sizes = map(int, shape.split("x")) if shape else [dist.get_world_size()]
    return init_device_mesh(device_type, tuple(sizes))


def batch_at(step: int, tokens: torch.Tensor, options: argparse.Namespace) -> dict[str, Any]:
    """The whole batch, the same on every rank. Each rank takes the part that the plan gives it."""
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(tokens), (options.batch, 1), generator=generator)
    ids = tokens[(starts + torch.arange(options.length)) % len(tokens)]
    return {"input_ids": ids, "labels": ids, "use_cache": False}


def training_state(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, step: int
) -> dict[str, Any]:
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


def resume(model: torch.nn.Module, optimizer: torch.optim.Optimizer, folder: Path | None) -> int:
    """Returns the number of steps already done."""
    if folder is None or not (folder / ".metadata").exists():
        return 0
    state = training_state(model, optimizer, 0)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return int(state["step"])


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def main() -> None:
    options = parse_arguments()
    mesh = join_mesh(options.mesh)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer.encode(options.text.read_text("utf-8"), verbose=False))
    model = AutoModelForCausalLM.from_pretrained(options.model).train()

    example = batch_at(0, tokens, options)
    model = shardplan.parallelize(
        model, (), mesh, kwargs=example, memory=options.memory, transport=options.transport
    )
    report(repr(model.plan))

    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    done = resume(model, optimizer, options.checkpoint)
    for step in range(done, done + options.steps):
        loss = model(**batch_at(step, tokens, options)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        report(f"step {step + 1}: loss {loss.full_tensor().item():.4f}")
    if options.checkpoint is not None:
        state = training_state(model, optimizer, done + options.steps)
        dcp.save(state, checkpoint_id=options.checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

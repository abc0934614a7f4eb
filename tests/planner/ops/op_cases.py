"""Calls of ops in the form of `shardplan meta --calls`, and what PyTorch and the rules say of them.

A case is {"op": name, "args": {name: value}}, and tensors in it are metas without values."""

import functools
import gzip
import json
import math
import os
import subprocess
import warnings
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[3]
PROBE = Path(os.environ.get("SHARDPLAN_BUILD", ROOT / "build")) / "tests/planner/ops/op-probe"
_TAGS = {torch.dtype: "dtype", torch.layout: "layout", torch.memory_format: "memory_format"}


def read_cases(path):
    with (gzip.open if str(path).endswith(".gz") else open)(path, "rt") as lines:
        return [json.loads(line) for line in lines]


def stored_cases():
    """Calls with PyTorch's answers. $SHARDPLAN_OP_CASES names another file of them."""
    return read_cases(os.environ.get("SHARDPLAN_OP_CASES", ROOT / "tests/data/meta/cases.jsonl.gz"))


def assert_none(faults):
    assert not faults, f"{len(faults)} faults:\n" + "\n".join(faults)


def _probe(*options, text=""):
    done = subprocess.run([PROBE, *options], input=text, stdout=subprocess.PIPE, text=True)
    done.check_returncode()
    return [json.loads(line) for line in done.stdout.splitlines()]


@functools.cache
def table():
    return {row["op"]: row for row in _probe("--table")}


def ask_rules(cases):
    return _probe(text="".join(json.dumps(case) + "\n" for case in cases))


def overload(name):
    return functools.reduce(getattr, name.split("."), torch.ops)


def short_name(value):
    return str(value).removeprefix("torch.")


def meta_of(tensor):
    return {
        "shape": list(tensor.shape),
        "dtype": short_name(tensor.dtype),
        "requires_grad": tensor.requires_grad,
    }


def encode(value):
    if isinstance(value, torch.Tensor):
        return {"tensor": meta_of(value)}
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    if isinstance(value, torch.device):
        return {"device": "cpu"}
    if type(value) in _TAGS:
        return {_TAGS[type(value)]: short_name(value)}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    return value


def make_case(op, args, kwargs):
    names = [argument.name for argument in op._schema.arguments]
    named = dict(zip(names, args, strict=False)) | kwargs
    return {"op": str(op), "args": {name: encode(named[name]) for name in names if name in named}}


def tensors_of(case):
    """The metas of the operands, in order."""
    values = [v if isinstance(v, list) else [v] for v in case["args"].values()]
    return [v["tensor"] for items in values for v in items if isinstance(v, dict) and "tensor" in v]


def flatten(result):
    if isinstance(result, list | tuple):
        return [leaf for item in result for leaf in flatten(item)]
    return [] if result is None else [result]


def run(case, operands, device="cpu"):
    """The op's results, flattened, on these tensors."""
    remaining = iter(operands)

    def decode(value):
        if isinstance(value, list):
            return [decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        ((tag, content),) = value.items()
        if tag == "tensor":
            return next(remaining)
        if tag == "device":
            return torch.device(device)
        return float(content) if tag == "float" else getattr(torch, content)

    arguments = {name: decode(value) for name, value in case["args"].items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return flatten(overload(case["op"])(**arguments))


def _filled(meta, device):
    dtype = getattr(torch, meta["dtype"])
    # Every index may be 0; as a divisor or a mask, 1 is the safer value.
    tensor = torch.full(meta["shape"], 0.5 if dtype.is_floating_point else 0, device=device)
    if "values" in meta and (given := torch.tensor(meta["values"])).shape == tensor.shape:
        tensor = given.to(device)
    return tensor.to(dtype).requires_grad_(meta["requires_grad"])


def _answer_on(case, device):
    failure = None
    for step in (0, 1) if device == "cpu" else (0,):
        operands = [_filled(meta, device) for meta in tensors_of(case)]
        operands = [
            t.clone() if t.is_floating_point() else (t + step).to(t.dtype) for t in operands
        ]
        try:
            results = run(case, operands, device)
        except Exception as error:
            failure = failure or {"error": str(error).partition("\n")[0] or "refused"}
        else:
            metas = [meta_of(r) if isinstance(r, torch.Tensor) else {"scalar": r} for r in results]
            return {"out": metas}
    return failure


def ask_pytorch(case):
    """{"out": metas} or {"error": why}; None where CPU and meta tensors disagree."""
    on_meta, on_cpu = _answer_on(case, "meta"), _answer_on(case, "cpu")
    return on_cpu if on_cpu.get("out") == on_meta.get("out") else None


def describe(case):
    def text(value):
        if isinstance(value, list):
            return f"[{', '.join(map(text, value))}]"
        if isinstance(value, dict) and (meta := value.get("tensor")):
            return f"{meta['dtype']}{meta['shape']}{' with grad' * meta['requires_grad']}"
        return str(next(iter(value.values()))) if isinstance(value, dict) else repr(value)

    return f"{case['op']}({', '.join(f'{k}={text(v)}' for k, v in case['args'].items())})"

"""Other people's GPU measurements in tests/data/published, and what shardplan predicts for them."""

import collections
import contextlib
import csv
import json
import re
import statistics
import tempfile

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import shardplan
from support.programs import ROOT

USUAL_VOCABULARY = 51200
AMPLE_MEMORY = "60TiB"  # a run's own layout is priced, whether or not we would find room for it


class Row(dict):
    """A cell is a number where it can be, and None where it is empty."""

    __getattr__ = dict.__getitem__


def read(name):
    def parse(cell):
        for kind in (int, float):
            with contextlib.suppress(ValueError):
                return kind(cell)
        return cell or None

    with open(ROOT / "tests/data/published" / name) as file:
        rows = csv.DictReader(file, delimiter="\t")
        return [Row({key: parse(cell) for key, cell in row.items()}) for row in rows]


def plannable_runs(pipelined=False):
    """Without fp8, context or expert parallelism, or a stack's own recomputation."""
    return [
        run
        for run in read("runs.tsv")
        if run.precision != "fp8"
        and (run.pp > 1) == pipelined
        and run.cp == run.ep == 1
        and run.recompute in (None, "none", "full")
    ]


class Norm(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.weight = run, nn.Parameter(torch.empty(run.hidden))

    def forward(self, x):
        if self.run.family == "gpt":
            return functional.layer_norm(x, self.weight.shape, self.weight)
        if not uses(self.run, "eager"):
            return functional.rms_norm(x, self.weight.shape, self.weight, 1e-5)
        wide = x.float()
        return (wide * (wide.pow(2).mean(-1, True) + 1e-5).rsqrt()).to(x.dtype) * self.weight


class Layer(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.width = run, run.hidden // run.heads
        self.norms = nn.ModuleList(Norm(run) for _ in range(2))
        outputs = {"q": run.hidden, "up": run.ffn}
        outputs |= dict.fromkeys("kv", self.width * run.kv_heads)
        outputs |= {"gate": run.ffn} if run.family == "llama" else {}
        self.by_columns = nn.ModuleDict(
            {name: nn.Linear(run.hidden, size, bias=False) for name, size in outputs.items()}
        )
        self.by_rows = nn.ModuleList(
            nn.Linear(size, run.hidden, bias=False) for size in (run.hidden, run.ffn)
        )

    def rotate(self, x, turns):
        if not uses(self.run, "eager"):
            return x * turns  # as much traffic as a fused kernel has
        first, second = x.chunk(2, -1)
        return x * turns - torch.cat((second, -first), -1) * turns

    def attend(self, x, turns):
        q, k, v = (
            self.by_columns[name](x).unflatten(2, (-1, self.width)).transpose(1, 2)
            for name in "qkv"
        )
        if self.run.family == "llama":
            q, k = self.rotate(q, turns), self.rotate(k, turns)
        if uses(self.run, "noflash"):
            return functional.dropout((q @ k.mT).softmax(-1), 0.1) @ v
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    def feed(self, x):
        up = self.by_columns["up"](x)
        if self.run.family == "llama":
            return functional.silu(self.by_columns["gate"](x)) * up
        return functional.gelu(up)

    def forward(self, x, turns):
        x = x + self.by_rows[0](self.attend(self.norms[0](x), turns).transpose(1, 2).flatten(2))
        return x + self.by_rows[1](self.feed(self.norms[1](x)))


class Decoder(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, vocabulary = run, run.vocab or USUAL_VOCABULARY
        self.turns = nn.Buffer(torch.empty(run.seq, run.hidden // run.heads))
        self.table = nn.Embedding(vocabulary, run.hidden)
        self.layers = nn.ModuleList(Layer(run) for _ in range(run.layers))
        self.norm, self.head = Norm(run), nn.Linear(run.hidden, vocabulary, bias=False)
        if "; tied" in run.notes:
            self.head.weight = self.table.weight

    def forward(self, tokens, labels):
        x = self.table(tokens)
        for layer in self.layers:
            x = layer(x, self.turns)
        logits = self.head(self.norm(x))
        logits = logits if "composer" in self.run.stack else logits.float()
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def uses(run, kernels):
    return kernels in (run.compiled_or_fused or "")


def layout_of(run):
    """The mesh, and the options that leave the planner only the run's own layout."""
    replicas, shards = run.dp_replicate, run.dp_shard
    if run.tp == 1:
        if min(replicas, shards) > 1:
            return (replicas, shards), {"baseline": "hsdp"}
        return replicas * shards, {"baseline": "fsdp" if shards > 1 else "ddp"}
    if shards > 1:
        return (replicas * shards, run.tp), {"baseline": "tp"}
    between_layers = "S0S1R" if run.sp else "S0RR"
    pins = {"tokens": "S0R", "labels": "S0R", "*norm*.weight": "R", "table.weight": "S1R"}
    pins |= {"*by_columns.*": "S1R", "*by_rows.*": "RS1", "add*": between_layers}
    pins |= {"layer_norm*" if run.family == "gpt" else "rms_norm*": between_layers}
    pins |= {} if "; tied" in run.notes else {"head.weight": "S1R"}
    return (replicas, run.tp), {"pins": pins}


def in_stages(run, mesh, options):
    """That layout within each stage. The layers are dealt out evenly, wherever they divide."""
    chunks = run.virtual_stages or 1
    options = options | {"pipeline": run.pp, "schedule": "1f1b"}
    if "interleaved" in (run.schedule or ""):
        options |= {"schedule": "interleaved", "stage_chunks": run.virtual_stages}
    length, rest = divmod(run.layers, run.pp * chunks)
    if not rest and (run.virtual_stages or options["schedule"] == "1f1b"):
        options["cut"] = [f"layers.{first}" for first in range(length, run.layers, length)]
    options["pins"] = {
        name: re.sub(r"\d", lambda axis: str(int(axis[0]) + 1), layout)
        for name, layout in options.get("pins", {}).items()
    }
    return (run.pp, *np.atleast_1d(mesh).tolist()), {k: v for k, v in options.items() if v}


def cluster_of(run):
    cluster = {"profile": run.gpu.split("-")[0]}
    if "hbm2e" in run.gpu:
        cluster["memory_bytes_per_second"] = 2.4e12
    _, _, gigabits = (run.network or "").partition("-")
    if gigabits:
        cluster["between_hosts"] = {"bytes_per_second": int(gigabits) * 1e9 / 8}
    return cluster


def predicted_seconds(run, server):
    rows = (run.micro_batch or 1) * run.dp_replicate * run.dp_shard
    mesh, options = in_stages(run, *layout_of(run)) if run.pp > 1 else layout_of(run)
    options["recompute"] = "always" if run.recompute == "full" else "never"
    options["microbatches"] = run.global_batch // rows
    options["hold_parameters"] = "never"  # or a run's split weights might be gathered
    options["compiled"] = uses(run, "compiled")
    if run.dp_shard > 1:
        options["parameter_dtype"] = "float32"
        options["gather_again"] = "always" if run.zero == 3 else "never"
    if run.stack in ("torchtitan-fsdp2", "nanotron") or "DEFAULT" in run.notes:
        options["reduce_dtype"] = "float32"
    with torch.device("meta"):
        model, tokens = Decoder(run).bfloat16(), torch.zeros(rows, run.seq, dtype=torch.long)
    with tempfile.NamedTemporaryFile("w", suffix=".json") as profile:
        json.dump(cluster_of(run), profile)
        profile.flush()
        options |= {"cluster": profile.name, "memory": AMPLE_MEMORY, "server": server}
        plan = shardplan.plan(model, (tokens, tokens.clone()), mesh, **options).message
    return plan.step_seconds + plan.update_seconds


def errors_by_source(runs, seconds):
    errors = collections.defaultdict(list)
    for run, predicted in zip(runs, seconds, strict=True):
        for source in (run.id.split("-")[0], "all"):
            errors[source].append(predicted / run.step_seconds - 1)
    return errors


def median_error(errors):
    return statistics.median(map(abs, errors))


def rank_correlations(runs, seconds, least_layouts=4):
    """Spearman's, for each job that was measured in several layouts."""
    jobs = collections.defaultdict(list)
    for run, predicted in zip(runs, seconds, strict=True):
        job = run.id.split("-")[0], run.gpus, run.layers, run.hidden, run.seq, run.global_batch
        jobs[job].append((predicted, run.step_seconds))
    return [
        np.corrcoef(np.argsort(np.argsort(pairs, 0), 0), rowvar=False)[0, 1]
        for pairs in jobs.values()
        if len(pairs) >= least_layouts
    ]


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *operands):
        return self.function(*operands)


def predicted_kernel_seconds(kernel, daemon):
    """A product's forward, attention's forward and backward, or a collective."""
    if kernel.kind == "collective":
        hosts = kernel.ranks // kernel.ranks_per_host
        ends = {"all_reduce": ("R+P0", "R"), "all_gather": ("S0", "R")}.get(
            kernel.op, ("R+P0", "S0")
        )
        with tempfile.NamedTemporaryFile("w", suffix=".json") as profile:
            json.dump({"profile": kernel.gpu, "devices_per_host": kernel.ranks // hosts}, profile)
            profile.flush()
            asked = [
                "--shape",
                kernel.bytes // 4,
                "--mesh",
                kernel.ranks,
                "--cluster",
                profile.name,
            ]
            return daemon.cli.json("route", *asked, "--from", ends[0], "--to", ends[1])["seconds"]
    trains = kernel.kind == "attention"
    if trains:
        shapes = [(kernel.batch, kernel.heads, kernel.seq, kernel.head_dim)] * 3
        attention = functional.scaled_dot_product_attention
        model = Call(lambda *operands: attention(*operands, is_causal=bool(kernel.causal)))
    else:
        shapes, model = [(kernel.m, kernel.k), (kernel.n, kernel.k)], Call(functional.linear)
    operands = [
        torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=trains)
        for shape in shapes
    ]
    options = {"cluster": kernel.gpu, "inference": not trains, "server": daemon.address}
    return shardplan.plan(model, operands, 1, **options).message.compute_seconds


def kernel_errors(kernels, daemon):
    errors = collections.defaultdict(list)
    for kernel in kernels:
        crosses = kernel.ranks != kernel.ranks_per_host
        kind = f"{kernel.kind} across hosts" if crosses else kernel.kind
        errors[kind, kernel.gpu].append(
            predicted_kernel_seconds(kernel, daemon) / kernel.seconds - 1
        )
    return errors

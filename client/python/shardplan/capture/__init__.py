"""Turns a model into a graph to plan, and loses nothing on the way.

A trace records forward's ops. What it cannot record runs eagerly, as an opaque part: an autograd
function or a hook by itself, else the smallest module around it, at worst the whole model. What it
bakes in is guarded.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from shardplan.agreement import fingerprint
from shardplan.capture.failures import Refusal, Untraceable
from shardplan.capture.guard import Cell, Guard
from shardplan.capture.message import digest_of, literal_digest, tape_digests, tape_message
from shardplan.capture.part import Opacity, Part
from shardplan.capture.sizes import Shapes
from shardplan.capture.subject import Example, Subject
from shardplan.capture.tape import TensorType
from shardplan.capture.tracer import Trace, trace
from shardplan.capture.trial import noise
from shardplan.capture.watch import Watch
from shardplan.capture.whole import WholeModel, WholeTrial, blocks_in, units_of, whole_message
from shardplan.errors import InputError
from shardplan.runtime.versions import version_of
from shardplan.v1 import graph_pb2

# A plan gathers all of a part's parameters at once. Past this size, and half of the model's, it is
# better to run the whole model eagerly, which gathers them block by block.
_LARGE_PART_BYTES = 8 << 20


@dataclass
class Capture:
    """It has a trace, or else the model runs whole."""

    subject: Subject
    example: Example
    opacity: Opacity
    guard: Guard
    trace: Trace | None = None
    whole: WholeModel | None = None

    def __post_init__(self) -> None:
        self.state = list(self.subject.state.values())
        nodes = self.trace.tape.nodes if self.trace else []
        self.parts = [node.op for node in nodes if isinstance(node.op, Part)]
        self._digests = None if self.trace is None else tape_digests(self.trace.tape)
        self._prints: dict[tuple[int, int], tuple[str, torch.Tensor]] = {}
        self.literals = "" if self.trace is None else literal_digest(self.trace.tape)

    @property
    def digests(self) -> tuple[str, str]:
        """Of the ops, and of where gradients are on."""
        if self._digests is not None:
            return self._digests
        assert self.whole is not None
        members = [[held.name for held in unit.members] for unit in self.whole.units]
        return digest_of((members, self.whole.habits.runs_apart)), ""

    def read_only_print(self) -> str:
        """Of the buffers and tensor attributes that the graph reads and does not write."""
        if self.subject.is_in_stages:
            return ""
        storages = [value.storage for value in self.trace.tape.state] if self.trace else []
        sources = [s.source for s in storages if not s.is_written and s.source]
        tensors = [
            source.fetch()
            for source in sources
            if source.fetch and source.kind != graph_pb2.Input.PARAMETER and not source.is_literal
        ]
        known, self._prints = self._prints, {}
        for tensor in tensors:
            key = id(tensor), version_of(tensor)
            # The entry keeps the tensor, so that no other gets its id.
            self._prints[key] = known.get(key) or (fingerprint(tensor), tensor)
        return digest_of([mark for mark, _ in self._prints.values()])

    def graph(self, shapes: Shapes, ranks: int) -> graph_pb2.Graph:
        if self.trace is not None:
            return tape_message(self.trace.tape, self.trace.sizes, self.subject, shapes)
        assert self.whole is not None
        return whole_message(self.whole, self.subject, ranks)


def capture(subject: Subject, example: Example, opacity: Opacity, *, is_first: bool) -> Capture:
    """Talks to no other rank. `opacity` has the modules that are known to run eagerly."""
    opacity = dataclasses.replace(opacity, reasons=dict(opacity.reasons))
    subject.survey()
    try:
        with undisturbed():
            traced = _trace_what_can_be(subject, example, opacity)
            if traced is None:
                return _capture_whole(subject, example, opacity, is_first)
    except Refusal as refusal:
        raise InputError(str(refusal)) from None
    return Capture(subject, example, opacity, _guard(subject, traced.cells), trace=traced)


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """By the caller's profiler modes, or by torch.compile."""
    grad_enabled = torch.is_grad_enabled()
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(grad_enabled),
        _disable_current_modes(),
        torch.compiler.set_stance("force_eager"),
    ):
        yield


def _guard(subject: Subject, cells: Sequence[Cell]) -> Guard:
    return Guard(cells, {h.name: h.tensor for h in subject.state.values() if h.is_parameter})


def _trace_what_can_be(subject: Subject, example: Example, opacity: Opacity) -> Trace | None:
    failed_kinds: set[Any] = set()
    while "" not in opacity.reasons:
        outcome = trace(subject, example, opacity)
        if isinstance(outcome, Trace):
            return outcome
        if example.dynamic and any(failure.is_error for failure in outcome):
            static = _trace_what_can_be(subject, dataclasses.replace(example, dynamic={}), opacity)
            again = static and trace(subject, example, opacity)
            return again if isinstance(again, Trace) else static
        known = set(opacity.reasons)
        for failure in outcome:
            set_aside(subject, opacity, failure, known, failed_kinds)
    return None


def set_aside(
    subject: Subject,
    opacity: Opacity,
    failure: Untraceable,
    known: set[str],
    failed_kinds: set[Any],
) -> None:
    """Makes the innermost module opaque that was not `known` to be so when it failed."""
    paths = [subject.paths[id(module)] for module in failure.scope or ()]
    callers = zip(paths, failure.scope or (), strict=True)
    path, module = next(
        ((p, m) for p, m in reversed(list(callers)) if p not in known), ("", subject.model)
    )
    opacity.may_try &= failure.may_try
    if failure.whole or not path or _is_most_of_the_model(subject, module):
        where = f"in module '{paths[-1]}', " if paths and paths[-1] else ""
        opacity.reasons.setdefault("", where + failure.reason)
        return
    opacity.reasons.setdefault(path, failure.reason)
    # The second of a kind stands for all, or a deep model would be traced once for each layer.
    kind = _kind_of(path, module)
    if (kind, failure.reason) in failed_kinds:
        for other in subject.model.modules():
            if _kind_of(subject.paths[id(other)], other) == kind:
                opacity.reasons.setdefault(subject.paths[id(other)], failure.reason)
    failed_kinds.add((kind, failure.reason))


def _kind_of(path: str, module: nn.Module) -> Any:
    hooks = len(module._forward_hooks), len(module._forward_pre_hooks)
    return re.sub(r"\d+", "*", path), type(module), hooks


def _is_most_of_the_model(subject: Subject, module: nn.Module) -> bool:
    def size(member: nn.Module) -> int:
        return sum(h.tensor.numel() * h.tensor.element_size() for h in subject.state_under(member))

    has_blocks = sum(size(block) > 0 for block in blocks_in(module)) > 1
    return has_blocks and size(module) > max(_LARGE_PART_BYTES, size(subject.model) / 2)


def _capture_whole(subject: Subject, example: Example, opacity: Opacity, is_first: bool) -> Capture:
    whole = WholeModel(opacity.reasons[""], units_of(subject))
    declared, local = opacity.declared.get(""), opacity.has_local_batches
    if declared == "rows" and not local:
        raise InputError(
            'opaque={"": "rows"} runs each rank\'s own rows, so it needs batch="local"'
        )
    leaves = example.own_leaves or _real_leaves(example, subject.device)
    on_meta = any(held.tensor.is_meta for held in subject.state.values())
    whole.habits.runs_apart = local and declared != "whole"
    # Without a mesh, a model on meta may be far too large for this machine.
    if opacity.may_try and not (on_meta and not subject.has_mesh):
        trial = WholeTrial(subject, leaves, example.form)
        pairs = zip(example.leaves, example.values, strict=True)
        is_real = all(v is not None for leaf, v in pairs if isinstance(leaf, TensorType))
        trial.measure(whole, must_run=is_first and (is_real or bool(example.own_leaves)))
        if local and not whole.habits.is_bare:
            whole.habits = trial.habits()
            whole.habits.runs_apart |= declared == "rows"
            whole.habits.runs_apart &= declared != "whole"
    watch = Watch(subject.paths)
    for module in subject.model.modules():
        watch.touch(module, "training")
    buffers = {id(module._buffers) for module in subject.model.modules()}
    cells = [cell for key, cell in watch.cells.items() if key[0] not in buffers]
    return Capture(subject, example, opacity, _guard(subject, cells), whole=whole)


def _real_leaves(example: Example, device: torch.device) -> list[Any]:
    leaves: list[Any] = []
    for leaf, values, flag in zip(
        example.leaves, example.values, example.requires_grad, strict=True
    ):
        if isinstance(leaf, TensorType):
            made = noise(leaf.sizes, leaf.dtype, device, len(leaves)) if values is None else values
            leaf = made.detach().requires_grad_(flag)
        leaves.append(leaf)
    return leaves

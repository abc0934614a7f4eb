"""Runs a piece of a model on real tensors, sees what it does, and undoes that."""

from __future__ import annotations

import contextlib
import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry
from torch.utils.weak import WeakTensorKeyDictionary

from shardplan import trees
from shardplan.capture.failures import Untraceable, here
from shardplan.capture.guard import Cell
from shardplan.capture.subject import Subject
from shardplan.capture.watch import Watch
from shardplan.copying import storage_of
from shardplan.lending import values_of, with_marks
from shardplan.randomness import get_state, host_generators, restoring, torch_generators

_aten = torch.ops.aten
_TAGS = torch.Tag
_COMPARISONS = (_aten.lt, _aten.le, _aten.gt, _aten.ge)
_HOST_READS = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__)
# By the bytes of a float.
_TOLERANCES = {8: 1e-6, 4: 1e-4}


@dataclass
class Findings:
    changed: dict[tuple[int, Any], Cell] = field(default_factory=dict)
    unchanged: dict[tuple[int, Any], Cell] = field(default_factory=dict)
    # What it left in Python state, and the attributes that it wrote in place, by id.
    left_behind: list[torch.Tensor] = field(default_factory=list)
    written: set[int] = field(default_factory=set)
    # The tensor attributes that it reaches, by id.
    read: set[int] = field(default_factory=set)
    generators: dict[int, Any] = field(default_factory=dict)
    has_other_effects: bool = False
    reads_data: bool = False
    # It read a float, or how one compares. Such a branch may be on the whole batch's sum, and no
    # number of trials shows that it is not.
    branches_on_floats: bool = False
    draws: bool = False
    # The first dimension of each random tensor; None where it has none.
    drawn_rows: set[int | None] = field(default_factory=set)
    flops: float = 0.0

    @property
    def has_effects(self) -> bool:
        return bool(self.changed or self.written or self.generators) or self.has_other_effects


class _Observer(TorchDispatchMode):
    def __init__(self, subject: Subject, watch: Watch, findings: Findings, steady: bool) -> None:
        super().__init__()
        self._subject, self._watch, self._findings, self._steady = subject, watch, findings, steady
        self._random: WeakTensorKeyDictionary = WeakTensorKeyDictionary()
        self._compared: WeakTensorKeyDictionary = WeakTensorKeyDictionary()
        self._seed = torch.initial_seed()
        self.backups: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        was_watching = self._watch.pause()
        try:
            return self._run(func, args, kwargs or {})
        finally:
            if was_watching:
                self._watch.resume()

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        findings = self._findings
        refuse_collective(func)
        tensors = trees.tensors_in((args, kwargs))
        for tensor in tensors:
            self._subject.refuse_original(tensor)
        if func._schema.is_mutable or "batch_norm" in func.__name__:
            self._back_up(tensors)
        indexes_by_mask = any(t.dtype in (torch.bool, torch.uint8) for t in tensors[1:])
        findings.reads_data |= _TAGS.data_dependent_output in func.tags or (
            _TAGS.dynamic_output_shape in func.tags
            and (func is not _aten.index.Tensor or indexes_by_mask)
        )
        result = func(*args, **kwargs)
        self._follow_floats(func, tensors, result)
        if func.overloadpacket in flop_registry:
            findings.flops += flop_registry[func.overloadpacket](*args, **kwargs, out_val=result)
        if _TAGS.nondeterministic_seeded in func.tags and "attention" not in func.__name__:
            first = trees.tensors_in(result)[0]
            findings.draws = True
            findings.has_other_effects |= torch.initial_seed() != self._seed
            findings.has_other_effects |= kwargs.get("generator") is not None
            findings.drawn_rows.add(len(first) if first.dim() else None)
            return _steadied(func, args, result) if self._steady else result
        return result

    def _follow_floats(self, func: Any, tensors: Sequence[torch.Tensor], result: Any) -> None:
        floats = any(t.is_floating_point() and t not in self._random for t in tensors)
        compared = any(tensor in self._compared for tensor in tensors)
        if func is _aten._local_scalar_dense.default:
            self._findings.branches_on_floats |= floats or compared
        elif _TAGS.dynamic_output_shape in func.tags:
            self._findings.branches_on_floats |= compared
        elif isinstance(result, torch.Tensor):
            if _TAGS.nondeterministic_seeded in func.tags:
                self._random[result] = True
            is_comparison = floats and func.overloadpacket in _COMPARISONS
            if result.dtype == torch.bool and (is_comparison or compared):
                self._compared[result] = True

    def _back_up(self, tensors: Sequence[torch.Tensor]) -> None:
        storages = {storage_of(t) for t in tensors if type(t) is torch.Tensor}
        for key, cells in self._watch.tensors.items():
            known = cells[0].expected
            is_attribute = type(known) is torch.Tensor and key not in self._subject.state
            if is_attribute and key not in self.backups and storage_of(known) in storages:
                self.backups[key] = known, known.detach().clone()


def refuse_collective(func: Any) -> None:
    if "c10d" in func.namespace:
        raise Untraceable(f"it talks to other ranks{here()}", may_try=False)


def _steadied(func: Any, args: Any, result: Any) -> Any:
    """Constants in place of random numbers, so that runs on other rows can be compared."""
    if func is _aten.native_dropout.default:
        return args[0].clone(), result[1].fill_(True)
    if isinstance(result, torch.Tensor) and result.is_floating_point():
        return result.fill_(1.0 if "bernoulli" in func.__name__ else 0.75)
    return result


class _HostReads(TorchFunctionMode):
    def __init__(self, findings: Findings) -> None:
        super().__init__()
        self._findings = findings

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._findings.reads_data |= func in _HOST_READS
        return func(*args, **(kwargs or {}))


def run_trial(
    subject: Subject,
    findings: Findings,
    function: Callable[[], Any],
    arguments: Sequence[Any],
    *,
    steady: bool,
    sees_ops: bool = True,
) -> Any:
    """Adds to `findings`. With `steady`, random tensors are constants."""
    watch, hosts = Watch(subject.paths), host_generators()
    observer = _Observer(subject, watch, findings, steady)
    generators = [*torch_generators(subject.device), *hosts]
    states = list(map(get_state, generators))
    try:
        with restoring(generators), _silence(), torch.autograd.set_multithreading_enabled(False):
            with contextlib.ExitStack() as stack:
                for mode in (observer, _HostReads(findings)) if sees_ops else ():
                    stack.enter_context(mode)
                stack.enter_context(watch.watching(arguments))
                result = function()
            moved = [g for g, old in zip(generators, states, strict=True) if get_state(g) != old]
            findings.draws |= any(generator not in hosts for generator in moved)
            findings.has_other_effects |= any(generator in hosts for generator in moved)
            _note_state(subject, watch, findings)
            return result
    finally:
        watch.undo()
        for key, (tensor, values) in observer.backups.items():
            findings.written.update([] if same_values(tensor, values) else [key])
            tensor.detach().copy_(values)


def _note_state(subject: Subject, watch: Watch, findings: Findings) -> None:
    subject.refuse_original_modules(watch.strangers)
    findings.has_other_effects |= bool(watch.effects)
    changed = watch.changed()
    findings.changed |= changed
    findings.read |= watch.tensors.keys()
    findings.unchanged |= {key: cell for key, cell in watch.cells.items() if key not in changed}
    findings.generators |= {id(g): g for g, old in watch.generators if get_state(g) != old}
    for cell in changed.values():
        found = trees.tensors_in(cell.contents())
        findings.left_behind += [t for t in found if id(t) not in watch.tensors]


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def noise(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, seed: int
) -> torch.Tensor:
    """Random floats and flags. Integers may be indices, so they are 0."""
    if not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool):
        return torch.zeros(shape, dtype=dtype, device=device)
    values = torch.randn(shape, generator=torch.Generator(device).manual_seed(seed), device=device)
    return values > -0.5 if dtype == torch.bool else values.to(dtype)


def trial_copy(subject: Subject, stored: torch.Tensor, *, disturbed: bool) -> torch.Tensor:
    """A whole parameter or buffer: its values where this rank has them, and else likely ones."""
    held, values = subject.state[id(stored)], values_of(stored)
    dtype, seed = subject.dtype_of(stored), len(held.name)
    if values is None:
        made = noise(stored.shape, dtype, subject.device, seed)
        if dtype.is_floating_point:
            made = made * 0.05 if held.is_parameter else made.abs() * 0.1 + 1
    else:
        made = values.to(subject.device, dtype, copy=True)
        if disturbed and dtype.is_floating_point:
            made = disturb(made, seed, is_weight=held.is_parameter)
    return with_marks(made, stored)


def disturb(values: torch.Tensor, seed: int, *, is_weight: bool) -> torch.Tensor:
    """A factor that starts at 0 would hide what it multiplies. What is no weight may be a variance,
    so it only grows."""
    change = noise(values.shape, values.dtype, values.device, seed)
    return values.add_(change * 0.05 if is_weight else change.abs() * 0.05 + 0.25)


def same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


def close(first: torch.Tensor, second: torch.Tensor, *, width: int = 8) -> bool:
    """Up to rounding, in floats of at most `width` bytes."""
    if first.shape != second.shape or not first.is_floating_point() or first.numel() == 0:
        return same_values(first, second)
    tolerance = _TOLERANCES.get(min(width, first.dtype.itemsize), 3e-2)
    first, second = first.detach().double(), second.detach().double()
    scale = float(first.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(first, second, rtol=0, atol=tolerance * scale, equal_nan=True)


def refuse_changed(arguments: Any, before: tuple[list[Any], trees.Form]) -> None:
    leaves, form = trees.flatten(arguments)
    if form != before[1] or not trees.same_constant(tuple(leaves), tuple(before[0])):
        raise Untraceable("it changes the objects that it is given")

"""A model that runs eagerly as a whole, as under FSDP. Its plan only says how to store it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from shardplan import trees
from shardplan.capture.failures import Untraceable, describe
from shardplan.capture.message import add_arguments
from shardplan.capture.part import MODEL_NODE
from shardplan.capture.subject import Held, Subject
from shardplan.capture.tape import Storage, TensorType, Value
from shardplan.capture.trial import Findings, close, noise, run_trial, trial_copy
from shardplan.errors import InputError
from shardplan.graph import set_meta
from shardplan.lending import Lender, LendingToOps, lending, lent_outright, values_of, with_marks
from shardplan.loss_counts import LossCounts
from shardplan.randomness import unobserved
from shardplan.summary import OPAQUE_OP
from shardplan.v1 import graph_pb2

_LISTS = (nn.ModuleList, nn.Sequential)
Path = tuple[Any, ...]


class Unit(NamedTuple):
    """Parameters that are gathered together."""

    path: str
    members: list[Held]


@dataclass
class Habits:
    """What trial runs showed. All ranks must go by the same."""

    # Each rank runs its own rows. Otherwise each runs the whole batch.
    runs_apart: bool = False
    # The scalar results that add up over rows; the others are means.
    sums: set[Path] = field(default_factory=set)
    row_dims: dict[Path, int] = field(default_factory=dict)
    # It fails under hooks on saved tensors, or under modes, so its parameters stay gathered.
    is_bare: bool = False


@dataclass
class WholeModel:
    reason: str
    units: list[Unit]
    habits: Habits = field(default_factory=Habits)
    # Of one rank's forward pass. 0 where no trial could be made.
    flops: float = 0.0
    saved_bytes: int = 0
    generators: list[Any] = field(default_factory=list)


def blocks_in(module: nn.Module) -> Iterator[nn.Module]:
    """The members of its lists of modules. A stage, which has a list of blocks itself, is none."""
    for child in module.children():
        if isinstance(module, _LISTS) and not any(map(_is_list_of_blocks, child.modules())):
            yield child
        else:
            yield from blocks_in(child)


def _is_list_of_blocks(module: nn.Module) -> bool:
    """And not just of layers or of experts, which are shallower."""
    inner = (part for member in module.children() for part in member.children())
    return isinstance(module, _LISTS) and any(list(part.children()) for part in inner)


def units_of(subject: Subject) -> list[Unit]:
    """A block is one, and so is each other module with parameters of its own."""
    block_of = {id(m): block for block in blocks_in(subject.model) for m in block.modules()}
    units: dict[int, Unit] = {}
    placed: set[int] = set()
    for module in subject.model.modules():
        owner = block_of.get(id(module), module)
        for tensor in dict.values(module._parameters):
            if tensor is not None and id(tensor) not in placed:
                placed.add(id(tensor))
                unit = units.setdefault(id(owner), Unit(subject.paths[id(owner)], []))
                unit.members.append(subject.state[id(tensor)])
    return list(units.values())


def whole_message(whole: WholeModel, subject: Subject, ranks: int) -> graph_pb2.Graph:
    """A chain with a node for each unit, which gets its share of what the trial measured."""
    graph = graph_pb2.Graph(ties_known=True)
    body, apart = graph.bodies.add(), whole.habits.runs_apart
    rows = ranks if apart else 1
    kind = TensorType.dense((rows,), torch.float32, subject.device)
    link = Value("batch", kind, Storage())
    set_meta(body.inputs.add(name=link.name).meta, kind.dtype, kind.shape, None)
    total = sum(held.tensor.numel() for unit in whole.units for held in unit.members) or 1
    for index, unit in enumerate(whole.units or [Unit("", [])]):
        operands = [link]
        for held in unit.members:
            for _, _, target in held.places:
                name = f"p_{target.replace('.', '_').lower()}"
                given = body.inputs.add(name=name, kind=graph_pb2.Input.PARAMETER, target=target)
                set_meta(given.meta, subject.dtype_of(held.tensor), held.tensor.shape, None)
                given.meta.requires_grad = held.tensor.requires_grad
                if target == held.name:
                    operands.append(Value(name, kind, Storage()))
                else:
                    given.tied_to = operands[-1].name
        share = rows * sum(held.tensor.numel() for held in unit.members) / total
        link = Value(f"{MODEL_NODE}_{index}", kind, Storage())
        node = body.nodes.add(name=link.name, op=OPAQUE_OP, module=unit.path)
        arguments = {
            "operands": operands,
            "reason": f"the whole model runs eagerly, since {whole.reason}",
            "has_rows": [apart, *[False] * len(unit.members), apart],
            "flops": whole.flops * share,
            "saved_bytes": int(whole.saved_bytes * share),
            "repeatable": False,
        }
        add_arguments(node, arguments)
        set_meta(node.results.add(name=link.name).meta, kind.dtype, kind.shape, None)
    body.outputs.add(tensor=link.name)
    return graph


class _Inconclusive(BaseException):
    """Forward needs what it saved for backward, and a trial keeps none of that."""


class _TrialLender(Lender):
    """Holds no parameter longer than forward does."""

    def __init__(self, subject: Subject, disturbed: bool) -> None:
        self._subject, self._disturbed = subject, disturbed
        self._zero = torch.zeros((), device=subject.device, requires_grad=True)
        self.buffers: dict[int, torch.Tensor] = {}

    def lend(self, stored: torch.Tensor) -> torch.Tensor:
        if id(stored) not in self._subject.state or id(stored) in self.buffers:
            return self.buffers.get(id(stored), stored)
        with unobserved():
            loan = trial_copy(self._subject, stored, disturbed=self._disturbed)
            if not self._subject.state[id(stored)].is_parameter:
                self.buffers[id(stored)] = loan
            elif stored.requires_grad:
                with torch.enable_grad():
                    loan = with_marks(loan + self._zero.to(loan.dtype), stored)
            vars(loan.untyped_storage())["is_loan"] = True
        return loan

    def accept(self, name: str, stored: Any, assigned: Any) -> Any:
        return stored if id(stored) in self.buffers and assigned is self.lend(stored) else assigned


class _Run(NamedTuple):
    results: dict[Path, torch.Tensor]
    weights: dict[Path, float]
    buffers: dict[int, torch.Tensor]
    saved_bytes: int
    # The shapes among its results, as a distribution has.
    sizes: list[torch.Size]


class WholeTrial:
    def __init__(self, subject: Subject, leaves: Sequence[Any], form: trees.Form) -> None:
        """`leaves` are the real arguments that this rank would run."""
        self._subject, self._leaves, self._form = subject, list(leaves), form
        self._findings = Findings()

    def measure(self, whole: WholeModel, *, must_run: bool) -> None:
        """With `must_run`, an exception is the model's own: the values are the real ones."""
        must_run &= all(values_of(held.tensor) is not None for held in self._subject.state.values())
        try:
            whole.saved_bytes = self._run(self._leaves, disturbed=False).saved_bytes
        except (Untraceable, _Inconclusive):
            return
        except Exception as error:
            whole.habits.is_bare = self._runs_bare()
            if must_run and not whole.habits.is_bare:
                raise InputError(
                    f"the model's forward fails on the example, also unsharded: {describe(error)}"
                ) from error
        whole.flops = self._findings.flops
        whole.generators = list(self._findings.generators.values())

    def _runs_bare(self) -> bool:
        subject, (args, kwargs) = self._subject, self._arguments(self._leaves)

        def forward() -> None:
            with lent_outright(subject.model, _TrialLender(subject, disturbed=False)):
                subject.model(*args, **kwargs)

        try:
            run_trial(subject, self._findings, forward, self._leaves, steady=False, sees_ops=False)
        except (Exception, Untraceable):
            return False
        return True

    def _arguments(self, leaves: Sequence[Any]) -> Any:
        device = self._subject.device
        given = [_own_copy(x, device) if isinstance(x, torch.Tensor) else x for x in leaves]
        return trees.unflatten(given, self._form)

    def habits(self) -> Habits:
        """For local batches. Running apart is what FSDP does, so it is also the answer where the
        ranks' batches could not be joined, or the results cut apart again."""
        rows = rows_of(self._leaves)
        has_rows = [isinstance(x, torch.Tensor) and x.shape[:1] == (rows,) for x in self._leaves]
        first = [x[:2] if has else x for x, has in zip(self._leaves, has_rows, strict=True)]
        second = [_other_row(x) if has else x for x, has in zip(first, has_rows, strict=True)]
        triples = zip(first, second, has_rows, strict=True)
        joined = [torch.cat([a, b]) if has else a for a, b, has in triples]
        order = [0, 2, 1] if rows > 1 else [1, 0]
        try:
            runs = [self._run(leaves, disturbed=True) for leaves in (joined, first, second)]
            habits = self._judge(runs[0], runs[1], runs[2], min(rows, 2))
            if not habits.runs_apart:
                swapped = [x[order] if has else x for x, has in zip(joined, has_rows, strict=True)]
                habits.runs_apart = self._minds_order(runs[0], swapped, order, habits)
        except (Exception, Untraceable, _Inconclusive):
            return Habits(runs_apart=True)
        return habits

    def _minds_order(self, run: _Run, swapped: list[Any], order: list[int], habits: Habits) -> bool:
        """As when a batch's first half is paired with its second."""
        for path, result in self._run(swapped, disturbed=True).results.items():
            if (dim := habits.row_dims.get(path)) is not None:
                result = result.movedim(dim, 0)[order].movedim(0, dim)
            if not close(run.results[path], result, width=self._float_width()):
                return True
        return False

    def _float_width(self) -> int:
        return 2 if torch.is_autocast_enabled(self._subject.device.type) else 4

    def _judge(self, joined: _Run, first: _Run, second: _Run, rows: int) -> Habits:
        if not joined.results.keys() == first.results.keys() == second.results.keys():
            return Habits(runs_apart=True)
        habits, can_cut = Habits(), joined.sizes == first.sizes
        same = not self._findings.branches_on_floats and all(
            close(buffer, first.buffers.get(key, buffer)) for key, buffer in joined.buffers.items()
        )
        width = self._float_width()
        for path, result in joined.results.items():
            a, b = first.results[path], second.results[path]
            dims = [
                d for d, (n, m) in enumerate(zip(result.shape, a.shape, strict=False)) if n != m
            ]
            if dims:
                sizes = result.shape[dims[0]], a.shape[dims[0]]
                can_cut &= sizes == (rows + 1, rows) and result.dim() == a.dim()
                habits.row_dims[path] = dims[0]
                with contextlib.suppress(RuntimeError, IndexError):
                    same &= close(result, torch.cat([a, b], dims[0]), width=width)
                same &= len(dims) == 1
            elif result.dim() == 0 and close(result, a + b, width=width) and abs(result) > 0:
                habits.sums.add(path)
            elif result.dim() == 0 and result.is_floating_point():
                u, v = first.weights[path], second.weights[path]
                mean = (a.nan_to_num() * u + b.nan_to_num() * v) / (u + v or math.nan)
                same &= close(result, mean, width=width)
            else:
                same &= close(result, a, width=width)
        habits.runs_apart = same or not can_cut
        return habits

    def _run(self, leaves: Sequence[Any], *, disturbed: bool) -> _Run:
        subject, counts, saved = self._subject, LossCounts(), 0
        lender = _TrialLender(subject, disturbed)
        args, kwargs = self._arguments(leaves)

        def pack(tensor: torch.Tensor) -> None:
            nonlocal saved
            marks = vars(tensor.untyped_storage()) if tensor.layout == torch.strided else {}
            saved += 0 if marks else tensor.nbytes
            marks["is_counted"] = True

        def unpack(_: None) -> torch.Tensor:
            raise _Inconclusive

        def forward() -> Any:
            to_ops = LendingToOps(lender) if subject.has_aliases else contextlib.nullcontext()
            hooks = torch.autograd.graph.saved_tensors_hooks(pack, unpack)
            with lending(lender), to_ops, counts, hooks:
                return subject.model(*args, **kwargs)

        found, form = trees.flatten(
            run_trial(subject, self._findings, forward, leaves, steady=disturbed)
        )
        pairs = zip(trees.paths(form), found, strict=True)
        results = {path: leaf for path, leaf in pairs if isinstance(leaf, torch.Tensor)}
        weights = {path: counts.weight_of(leaf, rows_of(leaves)) for path, leaf in results.items()}
        results = {path: leaf.detach() for path, leaf in results.items()}
        sizes = [leaf for leaf in found if isinstance(leaf, torch.Size)]
        return _Run(results, weights, lender.buffers, saved, sizes)


def rows_of(leaves: Sequence[Any]) -> int:
    """The first dimension of the first tensor that has one."""
    return next((len(x) for x in leaves if isinstance(x, torch.Tensor) and x.dim()), 0)


def _own_copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)


def _other_row(rows: torch.Tensor) -> torch.Tensor:
    row = rows[:1].detach()
    if row.is_floating_point() and row.dim() > 1:
        row = row * (1 + 0.5 * noise(row.shape, row.dtype, row.device, 1).tanh())
    # Masks stay as they are: a model may count on where the padding is.
    is_mask = not row.is_floating_point() and bool(((row == 0) | (row == 1)).all())
    row = row.roll(1, 1) if row.dim() > 1 and not is_mask else row
    return row.requires_grad_(rows.requires_grad)

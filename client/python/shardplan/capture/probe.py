"""Learns by trial runs what an opaque part returns, what else it does, and whether it treats the
rows of its arguments apart."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardplan import trees
from shardplan.capture.failures import Untraceable, describe
from shardplan.capture.part import Behaviour, Part, in_order_of
from shardplan.capture.sizes import Size, Sizes, hint
from shardplan.capture.subject import Subject
from shardplan.capture.tape import TensorType, memory_order
from shardplan.capture.trial import (
    Findings,
    close,
    disturb,
    noise,
    refuse_changed,
    run_trial,
    same_values,
    trial_copy,
)
from shardplan.copying import storage_of
from shardplan.lending import Lender, in_backward, lending, with_marks
from shardplan.randomness import get_state, torch_generators, unobserved

# Trials use this many rows where that tells enough, since a whole batch may not fit one device.
_FEW_ROWS = 4
# Of the arguments, and of the gradients: clipping shows only at some.
_SCALES = ((1.0, 1.0), (100.0, 1e3), (0.01, 1e-3))


@dataclass
class Argument:
    """A tensor that the part is called with."""

    type: TensorType
    requires_grad: bool
    from_arguments: bool
    # Its real values, where they can be had.
    values: torch.Tensor | None


@dataclass
class _Run:
    shapes: list[tuple[int, ...]]
    leaves: list[Any]
    form: trees.Form
    # Those returned, then the arguments afterwards.
    results: list[torch.Tensor]
    arguments: list[torch.Tensor]
    grads: list[torch.Tensor | None]
    flops: float
    saved_bytes: int


class _Barrier(torch.autograd.Function):
    """In a plan, a backward inside the part would run on into the plan's own."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, outer: list[int]) -> torch.Tensor:
        ctx.outer = outer
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        if ctx.outer != [torch._C._current_graph_task_id()]:
            raise Untraceable("it runs a backward pass of its own")
        return grad, None


class _TrialLender(Lender):
    def __init__(self, subject: Subject, loans: dict[int, torch.Tensor]) -> None:
        self._subject, self._loans = subject, loans

    def lend(self, stored: torch.Tensor) -> torch.Tensor:
        if id(stored) not in self._subject.state:
            return stored
        name = self._subject.state[id(stored)].name
        if in_backward():
            raise Untraceable(f"its backward reads '{name}' again")
        if id(stored) not in self._loans:
            raise Untraceable(f"it reads '{name}', which is not its own")
        return self._loans[id(stored)]


class Probe:
    def __init__(
        self, subject: Subject, sizes: Sizes, part: Part, arguments: Sequence[Argument]
    ) -> None:
        self._subject, self._sizes, self._part, self._arguments = subject, sizes, part, arguments
        self._evaluate = sizes.evaluator(sizes.example)
        state = subject.state_under(part.scope[-1]) if part.is_module else []
        self._buffers = [held.tensor for held in state if not held.is_parameter]
        self.findings = Findings()
        self.returns_view = False
        self._written: set[int] = set()
        self._draws_in_backward = False
        self._has_rows = _row_arguments(arguments)
        self._rows = 0
        self._tried_rows: set[tuple[int]] = set()

    def behaviour(self, *, declared: str | None, local: bool) -> Behaviour:
        """`declared` is the user's word: "rows" or "whole". With `local` batches, a part that seems
        to treat rows apart does at worst what it would under FSDP, so less is asked of it."""
        if any(None in argument.type.hints for argument in self._arguments):
            raise Untraceable("the data decides the sizes of its arguments")
        try:
            runs, is_apart = self._try_rows(trusted=declared == "rows")
            results = self._result_types(runs, is_apart)
        except Exception as error:
            raise Untraceable(f"a trial run raised {describe(error)}", error=error) from None
        findings, first = self.findings, runs[0]
        self._check_numbers(runs)
        count = len(self._arguments)
        findings.has_other_effects |= any(index >= count for index in self._written)
        if local and any(map(self._is_a_ranks_own, findings.left_behind)):
            raise Untraceable("it leaves tensors behind", whole=True)
        if declared == "rows" and not is_apart and self._rows > 1:
            raise Untraceable("its arguments and results do not all start with the same rows")
        splits = is_apart and declared != "whole" and (declared == "rows" or self._may_split(local))
        share = _elements(a.type.hints for a in self._arguments) / _elements(first.shapes)
        types = iter(results)
        return Behaviour(
            results=[next(types) if isinstance(x, torch.Tensor) else x for x in first.leaves],
            result_form=first.form,
            has_rows=self._has_rows if splits else [False] * count,
            flops=first.flops * share,
            saved_bytes=int(first.saved_bytes * share),
            has_effects=findings.has_effects,
            reads_data=findings.reads_data,
            draws=findings.draws,
            draws_in_backward=self._draws_in_backward,
            written_arguments=sorted(index for index in self._written if index < count),
            written_parameters=[
                index
                for index in range(len(self._part.parameters))
                if count + index in self._written
            ],
            generators=list(findings.generators.values()),
            changes=(changes := self._changes()),
            reaches={*changes, *findings.unchanged, *findings.read, *map(id, self._buffers)},
        )

    def _changes(self) -> dict[Any, str]:
        state, findings = self._subject.state, self.findings
        return {
            **{key: cell.label for key, cell in findings.changed.items()},
            **dict.fromkeys(findings.generators, "a random generator"),
            **{k: f"'{state[k].name}'" if k in state else "a tensor" for k in self.written_state},
        }

    @property
    def written_state(self) -> set[int]:
        """The parameters, buffers and attributes that it changes, by id."""
        state = enumerate([*self._part.parameters, *self._buffers], len(self._arguments))
        return {id(t) for index, t in state if index in self._written} | self.findings.written

    def _is_a_ranks_own(self, tensor: torch.Tensor) -> bool:
        return tensor.requires_grad or (
            any(self._has_rows) and tensor.shape[:1] in self._tried_rows
        )

    def _may_split(self, local: bool) -> bool:
        findings = self.findings
        if findings.has_effects or self._written:
            return False
        if local and self._part.is_module:
            return not findings.branches_on_floats
        rows = {shape[0] for shape in self._tried_rows}
        return not findings.reads_data and findings.drawn_rows <= rows

    def _check_numbers(self, runs: Sequence[_Run]) -> None:
        """What is no tensor becomes a constant of the graph."""
        constants = [x for x in runs[0].leaves if not isinstance(x, torch.Tensor | None)]
        may_vary = self.findings.reads_data or self.findings.has_effects
        others = [[x for x in run.leaves if not isinstance(x, torch.Tensor | None)] for run in runs]
        if (constants and may_vary) or not all(
            run.form == runs[0].form and trees.same_constant(tuple(constants), tuple(theirs))
            for run, theirs in zip(runs, others, strict=True)
        ):
            raise Untraceable("it returns Python values that may vary")

    # Rows

    def _try_rows(self, trusted: bool) -> tuple[list[_Run], bool]:
        """Runs that tell the results' sizes, and whether rows are treated apart."""
        shapes = [tuple(map(self._evaluate, a.type.shape)) for a in self._arguments]
        rows = next((s[0] for s, has in zip(shapes, self._has_rows, strict=True) if has), 0)
        few, self._rows = min(rows, _FEW_ROWS), rows
        self._tried_rows = {(few,), (1,), (few - 1,), (rows,)}
        if rows > 1:
            small = [(few, *s[1:]) if h else s for s, h in zip(shapes, self._has_rows, strict=True)]
            # Fewer rows need not suit its other arguments.
            with contextlib.suppress(Exception):
                if runs := self._runs_if_apart(small, few, trusted):
                    return runs, True
        runs = [self._run(self._values(shapes, 0), 1.0)]
        if self.findings.reads_data:
            runs += [self._run(self._values(shapes, attempt), 1.0) for attempt in (1, 2)]
        return runs, False

    def _runs_if_apart(self, shapes: list[Any], rows: int, trusted: bool) -> list[_Run]:
        runs = []
        for attempt, (_, scale) in enumerate(_SCALES[: 1 if trusted else None]):
            values = self._values(shapes, attempt)
            whole = self._run(values, scale)
            if not whole.results or any(r.shape[:1] != (rows,) for r in whole.results):
                return []
            pieces = [
                self._run(self._rows_of(values, piece), scale, piece, rows)
                for piece in (slice(0, 1), slice(1, rows))
            ]
            if not trusted and not self._add_up(whole, pieces):
                return []
            runs += [whole, *pieces]
        return runs

    def _rows_of(self, values: list[torch.Tensor], piece: slice) -> list[torch.Tensor]:
        return [v[piece] if has else v for v, has in zip(values, self._has_rows, strict=True)]

    def _add_up(self, whole: _Run, pieces: Sequence[_Run]) -> bool:
        width = self._part.autocast.dtype.itemsize if self._part.autocast.enabled else 8
        for index, result in enumerate(whole.results):
            if not close(result, torch.cat([p.results[index] for p in pieces]), width=width):
                return False
        sums = [i for i, g in enumerate(whole.grads) if g is not None and not self._is_row(i)]
        for index, grad in enumerate(whole.grads):
            if grad is not None and self._is_row(index):
                parts = [_or_zeros(p.grads[index], p.arguments[index]) for p in pieces]
                if not close(grad, torch.cat(parts), width=width):
                    return False
        if not sums:
            return True
        # Together, since a gradient that is 0 but for rounding has no scale of its own.
        flat = [
            torch.cat([_or_zeros(run.grads[i], whole.grads[i]).flatten() for i in sums])
            for run in (whole, *pieces)
        ]
        return close(flat[0], flat[1] + flat[2], width=width)

    def _is_row(self, index: int) -> bool:
        return index < len(self._has_rows) and self._has_rows[index]

    def _values(self, shapes: Sequence[Sequence[int]], attempt: int) -> list[torch.Tensor]:
        values = []
        for index, (argument, shape) in enumerate(zip(self._arguments, shapes, strict=True)):
            kind, real = argument.type, argument.values
            if real is None or (kind.dtype.is_floating_point and argument.from_arguments):
                made = noise(shape, kind.dtype, kind.device, 1 + index + 100 * attempt)
                made = made * _SCALES[attempt][0] if kind.dtype.is_floating_point else made
            else:
                made = resized(real, shape)
                if attempt == 1 and self._has_rows[index] and made.dim() > 1:
                    # So that masks and counts differ by row.
                    made[0, ..., (made.shape[-1] + 1) // 2 :] = 0
                elif attempt == 2 and kind.dtype.is_floating_point:
                    made = disturb(made, index, is_weight=False)
                elif attempt == 2 and self._has_rows[index]:
                    # Rows may meet only where their labels are equal.
                    made = made[:1].expand_as(made).clone()
            values.append(made)
        return values

    # One run

    def _run(
        self,
        values: Sequence[torch.Tensor],
        scale: float,
        piece: slice | None = None,
        rows: int = 0,
    ) -> _Run:
        part, subject, count = self._part, self._subject, len(values)
        stored = [*part.parameters, *self._buffers]
        needs = [a.requires_grad for a in self._arguments] + [t.requires_grad for t in stored]
        starts = [*values, *(trial_copy(subject, tensor, disturbed=True) for tensor in stored)]
        roots = [t.detach().requires_grad_(need) for t, need in zip(starts, needs, strict=True)]
        outer: list[int] = []
        with torch.enable_grad():
            given = [_Barrier.apply(root, outer) for root in roots]
        given[:count] = map(in_order_of, given[:count], part.argument_types)
        loans = {id(t): with_marks(g, t) for t, g in zip(stored, given[count:], strict=True)}
        lender, arguments = _TrialLender(subject, loans), part.bind(given[:count], self._evaluate)
        before, saved, flops = trees.flatten(arguments), {}, self.findings.flops

        def pack(tensor: torch.Tensor) -> torch.Tensor:
            saved[storage_of(tensor)] = tensor.nbytes if tensor.layout == torch.strided else 0
            return tensor.detach()

        def both_ways() -> tuple[Any, float]:
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
                result = part.call(arguments, lender)
            forward_flops = self.findings.flops - flops
            versions = [tensor._version for tensor in given[:count]]
            with lending(lender):
                self._backward(trees.tensors_in(result), scale, piece, rows, outer)
            if versions != [tensor._version for tensor in given[:count]]:
                raise Untraceable("its backward writes to an argument")
            return result, forward_flops

        result, forward_flops = run_trial(subject, self.findings, both_ways, before[0], steady=True)
        refuse_changed(arguments, before)
        self._written |= {i for i, g in enumerate(given) if not same_values(g, starts[i])}
        self._written |= {i for i, g in enumerate(given[:count]) if g._version}
        leaves, form = trees.flatten(result)
        results = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if any(type(r) not in (torch.Tensor, torch.nn.Parameter) or r.is_sparse for r in results):
            raise Untraceable("it returns a tensor that is not plain")
        own = set(map(storage_of, given))
        self.returns_view |= any(storage_of(r) in own for r in results)
        kept = sum(size for storage, size in saved.items() if storage not in own)
        grads = [None if root.grad is None else root.grad.to_dense() for root in roots]
        shapes = [tuple(value.shape) for value in values]
        return _Run(shapes, leaves, form, results, given[:count], grads, forward_flops, kept)

    def _backward(
        self,
        results: Sequence[torch.Tensor],
        scale: float,
        piece: slice | None,
        rows: int,
        outer: list[int],
    ) -> None:
        trained = [result for result in results if result.requires_grad]
        if not trained:
            return
        grads = []
        with unobserved():
            for index, result in enumerate(trained):
                shape = result.shape if piece is None else (rows, *result.shape[1:])
                grad = noise(shape, result.dtype, result.device, 1000 + index) * scale
                grads.append(grad if piece is None else grad[piece])
        start = _Start.apply(outer, grads, *trained)
        generators = torch_generators(self._subject.device)
        states = list(map(get_state, generators))
        start.backward()
        self._draws_in_backward |= states != list(map(get_state, generators))

    # Sizes

    def _result_types(self, runs: list[_Run], is_apart: bool) -> list[TensorType]:
        sizes = [size for argument in self._arguments for size in argument.type.shape]
        symbolic = [size for size in sizes if not isinstance(size, int)]
        if symbolic and not self._add_run_at_other_sizes(runs, is_apart):
            for size in symbolic:
                int(size)  # the capture then holds for these sizes only
        types = []
        for index, result in enumerate(runs[0].results):
            shape = [
                self._size_of(runs, index, dim, sizes, is_apart) for dim in range(result.dim())
            ]
            order = memory_order(result.shape, result.stride())
            types.append(TensorType.dense(shape, result.dtype, result.device, order))
        return types

    def _add_run_at_other_sizes(self, runs: list[_Run], is_apart: bool) -> bool:
        example, symbols = self._sizes.example, self._sizes.symbols
        steps = {symbol: 2 * step for step, symbol in enumerate(self._sizes.ranges, 1)}
        larger = tuple(
            shape and tuple(n + steps.get(symbols.get((place, d)), 0) for d, n in enumerate(shape))
            for place, shape in enumerate(example)
        )
        self._evaluate = self._sizes.evaluator(larger)
        shapes = [tuple(map(self._evaluate, a.type.shape)) for a in self._arguments]
        for index in itertools.compress(range(len(shapes)), self._has_rows if is_apart else ()):
            shapes[index] = runs[0].shapes[index][0], *shapes[index][1:]
        try:
            runs.append(self._run(self._values(shapes, 0), 1.0))
        except Exception:
            return False
        finally:
            self._evaluate = self._sizes.evaluator(example)
        return True

    def _size_of(
        self, runs: Sequence[_Run], result: int, dim: int, sizes: Sequence[Size], is_apart: bool
    ) -> Size:
        """The simplest formula of the arguments' sizes that fits every run."""
        if any(len(run.results) <= result or run.results[result].dim() <= dim for run in runs):
            raise Untraceable("the form of its results varies")
        if is_apart and dim == 0:
            return self._arguments[self._has_rows.index(True)].type.shape[0]
        seen = [
            ([n for shape in r.shapes for n in shape], r.results[result].shape[dim]) for r in runs
        ]
        for formula in _formulas(*seen[0]):
            if all(formula(given) == found for given, found in seen):
                size: Size = formula(sizes)
                return size
        if self.findings.reads_data or is_apart:
            raise Untraceable("the sizes of its results do not follow from those of its arguments")
        for each in sizes:
            int(each)  # the capture then holds for these sizes only
        return seen[0][1]


class _Start(torch.autograd.Function):
    """The root of a trial's backward, which notes that pass's number."""

    @staticmethod
    def forward(ctx: Any, outer: list[int], grads: Any, *results: torch.Tensor) -> torch.Tensor:
        ctx.outer, ctx.grads = outer, grads
        return torch.zeros(())

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> Any:
        ctx.outer.append(torch._C._current_graph_task_id())
        return None, None, *ctx.grads


def _formulas(given: Sequence[int], found: int) -> Iterator[Callable[[Sequence[Any]], Any]]:
    yield lambda _: found
    places = sorted(range(len(given)), key=lambda place: abs(given[place] - found))
    for i in places:
        yield lambda sizes, i=i: sizes[i] + (found - given[i])  # type: ignore[misc]
    for i in (place for place in places if given[place] and found % given[place] == 0):
        yield lambda sizes, i=i: sizes[i] * (found // given[i])  # type: ignore[misc]
    for i, j in itertools.combinations(places, 2):
        yield lambda sizes, i=i, j=j: sizes[i] * sizes[j]  # type: ignore[misc]


def _row_arguments(arguments: Sequence[Argument]) -> list[bool]:
    """Those that start with as many rows as the first that comes from the model's arguments."""
    firsts = [a.type.shape[0] for a in arguments if a.from_arguments and a.type.shape]
    return [
        bool(firsts and argument.type.shape)
        and (argument.from_arguments or not argument.requires_grad)
        and hint(argument.type.shape[0]) == hint(firsts[0])
        and isinstance(argument.type.shape[0], int) == isinstance(firsts[0], int)
        for argument in arguments
    ]


def resized(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    for dim, size in enumerate(shape):
        places = torch.arange(size, device=tensor.device) % max(tensor.shape[dim], 1)
        tensor = tensor.index_select(dim, places)
    return tensor.clone()


def _or_zeros(grad: torch.Tensor | None, like: Any) -> torch.Tensor:
    return torch.zeros_like(like) if grad is None else grad


def _elements(shapes: Any) -> int:
    """Of the largest."""
    return max([torch.Size(shape).numel() for shape in shapes] + [1])

"""Runs a model's forward once on traced tensors, and sets its opaque parts aside."""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from torch.utils import checkpoint as checkpointing

from shardplan import trees
from shardplan.capture.failures import Interruption, Scope, Untraceable, from_error, here, listening
from shardplan.capture.flex import FlexCalls
from shardplan.capture.guard import Cell
from shardplan.capture.interception import apply_function, intercepting, suspended
from shardplan.capture.message import literal_digest, tape_digests
from shardplan.capture.part import Opacity
from shardplan.capture.part_nodes import PartNodes
from shardplan.capture.recorder import Recorder, ValueGuard
from shardplan.capture.sizes import SYMBOLIC, Sizes
from shardplan.capture.subject import Example, Subject
from shardplan.capture.tape import Replay, Source, Tape, TensorType
from shardplan.capture.traced import NO_VALUES, Traced
from shardplan.capture.trial import refuse_changed
from shardplan.capture.watch import Watch, global_hooks
from shardplan.lending import Lender, lending
from shardplan.randomness import get_state, host_generators, restoring, torch_generators
from shardplan.v1 import graph_pb2


@dataclass
class Trace:
    tape: Tape
    sizes: Sizes
    # The results' leaves, with a type for each tensor.
    results: list[Any]
    result_form: trees.Form
    cells: list[Cell]
    value_guards: list[ValueGuard]
    # Whether it matters that an argument is the very tensor of another.
    minds_repeats: bool


class _Care(NamedTuple):
    """What a trace does only when an earlier one showed the need."""

    # Looking at the host's generators around each module is slow.
    locates_draws: bool = False
    # A graph with one tensor for two arguments would not serve a call that has two.
    keeps_repeats: bool = False


def trace(subject: Subject, example: Example, opacity: Opacity) -> Trace | list[Untraceable]:
    """The model's state is left as it was, but for what its first call would set up for good."""
    care: Any = None
    needed = _Care()
    with contextlib.ExitStack() as stack:
        while needed != care:
            stack.close()
            first = _Tracer(subject, example, opacity, care := needed)
            stack.callback(first.watch.undo)
            traced, failures = first.run()
            needed = first.needed_care()
        if traced is None:
            return failures
        if not failures:
            return traced
        # Forward only set something up, such as a configuration's problem_type. If a second run
        # changes nothing more and has the same ops, that may as well be done now.
        second = _Tracer(subject, example, opacity, care)
        try:
            again, more = second.run()
        finally:
            second.watch.undo()
        if again is None or more or _identity(again) != _identity(traced):
            return failures
        stack.pop_all()
        return again


def _identity(traced: Trace) -> Any:
    return tape_digests(traced.tape), literal_digest(traced.tape)


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """All that a trace makes then stays young, and is quick to search for what forward kept. A
    full collection, with transformers loaded, takes as long as a trace."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


class _HookHandle:
    def remove(self) -> NoReturn:
        raise Untraceable(f"it removes a gradient hook{here()}")


def _hooked(hook: Callable[..., Any], tensor: torch.Tensor) -> torch.Tensor:
    view = tensor.view_as(tensor)
    if view.requires_grad:
        view.register_hook(hook)
    return view


def _can_take_the_place_of(new: Any, old: Traced) -> bool:
    if not isinstance(new, Traced) or not all(isinstance(size, int) for size in new.shape):
        return False
    same_type = (new.shape, new.dtype, new.device) == (old.shape, old.dtype, old.device)
    return same_type and new.requires_grad == old.requires_grad


class _Tracer(Lender):
    def __init__(self, subject: Subject, example: Example, opacity: Opacity, care: _Care) -> None:
        self._care, self._has_drawn = care, False
        self.watch = Watch(subject.paths)
        self._subject, self._example, self._opacity = subject, example, opacity
        self._sizes = Sizes(example.shapes, example.dynamic)
        self._recorder = Recorder(subject, example, self._sizes, self.watch)
        self._recorder.tracing = self
        self._tape = self._recorder.tape
        self._parts = PartNodes(subject, opacity, self._sizes, self._recorder, self.watch)
        self._assigned: dict[int, Traced] = {}
        self._failures: list[Untraceable] = []
        self._checkpoints = itertools.count(1)
        self._host_states = list(map(get_state, host_generators()))
        self._call_module = nn.Module.__call__

    @without_collections()
    def run(self) -> tuple[Trace | None, list[Untraceable]]:
        """There is a trace beside failures only if those are changes to plain Python values, which
        are then left in place."""
        with restoring([*host_generators(), *torch_generators(self._subject.device)]):
            results = self._run_forward()
            if self._recorder.was_reseeded() and not self._failures:
                self._failures.append(
                    Untraceable("it seeds torch's generator", (self._subject.model,))
                )
        self._failures += self.watch.effects
        self._subject.refuse_original_modules(self.watch.strangers)
        changed = list(self.watch.changed().values())
        changes = [Untraceable(f"it changes {cell.label}", cell.scope) for cell in changed]
        self._failures += [
            f for f, c in zip(changes, changed, strict=True) if not self._is_plain_change(c)
        ]
        if any(get_state(generator) != state for generator, state in self.watch.generators):
            scope = self.watch.generator_scope
            self._failures.append(Untraceable("it draws from a generator of its own", scope))
        cells = [] if self._failures else self._cells_to_guard()
        if self._failures:
            self.watch.undo()
        self._release()
        if self._failures or results is None:
            return None, self._failures
        guards, minds_repeats = self._recorder.value_guards, self.watch.compares_identities
        return Trace(self._tape, self._sizes, *results, cells, guards, minds_repeats), changes

    def needed_care(self) -> _Care:
        keeps_repeats = bool(self._example.repeats) and self.watch.compares_identities
        return _Care(*map(operator.or_, self._care, (self._has_drawn, keeps_repeats)))

    def _is_plain_change(self, cell: Cell) -> bool:
        leaves = trees.flatten(cell.contents())[0]
        return not any(
            isinstance(x, (torch.Tensor, *SYMBOLIC)) or (isinstance(x, str) and NO_VALUES in x)
            for x in leaves
        )

    def _run_forward(self) -> tuple[list[Any], trees.Form] | None:
        root = (self._subject.model,)
        flex = FlexCalls(
            self._recorder, self.watch, has_local_batches=self._opacity.has_local_batches
        )
        try:
            arguments = trees.unflatten(self._declare_arguments(), self._example.form)
            before = trees.flatten(arguments)
            with (
                self._raising_what_is_swallowed(),
                intercepting(self, as_export=self._opacity.is_for_export),
                flex.intercepting(will_run=self._subject.has_mesh),
                lending(self),
                self._recorder,
                self.watch.watching(before[0]),
            ):
                result = self._subject.model(*arguments[0], **arguments[1])
            refuse_changed(arguments, before)
            return self._collect(result)
        except Untraceable as failure:
            # The traceback holds the model's frames, and so its tensors.
            self._failures.append(failure.with_traceback(None))
            failure.scope, failure.__context__ = failure.scope or root, None
        return None

    @contextlib.contextmanager
    def _raising_what_is_swallowed(self) -> Iterator[None]:
        made: list[tuple[Interruption, Scope]] = []
        try:
            with listening(lambda interruption: made.append((interruption, self.watch.scope))):
                yield
            for interruption, scope in made:
                if interruption.__traceback__ is not None:
                    if isinstance(interruption, Untraceable):
                        interruption.scope = interruption.scope or scope
                    raise interruption
        finally:
            made.clear()

    def _declare_arguments(self) -> list[Any]:
        leaves: list[Any] = []
        example = self._example
        for place, (leaf, name) in enumerate(zip(example.leaves, example.names, strict=True)):
            made = None
            if isinstance(leaf, TensorType):
                kind = TensorType.dense(
                    self._sizes.shapes[place], leaf.dtype, leaf.device, leaf.order
                )
                source = Source(
                    graph_pb2.Input.USER, name, place, None, example.requires_grad[place]
                )
                made = self._recorder.declare(source, name, kind)
            self._tape.arguments.append(None if made is None else made._value)
            if self._care.keeps_repeats and place in example.repeats:
                made = leaves[example.repeats[place]]
            leaves.append(leaf if made is None else made)
        return leaves

    def _collect(self, result: Any) -> tuple[list[Any], trees.Form]:
        leaves, form = trees.flatten(result)
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, torch.Tensor):
                made = self._recorder.traced(leaf)
                if made.has_history:
                    raise Untraceable("it calls an autograd function in C++")
                self._tape.results.append(made._value)
                leaves[index] = made._value.type
            elif hasattr(leaf, "node") and leaf.node.hint is None:
                raise Untraceable("it returns a number that the data decides")
        self._tape.results += self._parts.anchors
        for key, new in self._assigned.items():
            old = next(
                v for v in self._tape.state if v.storage is self._recorder.lent[key]._value.storage
            )
            if old.storage.is_written:
                raise Untraceable(f"it both writes and replaces '{self._subject.state[key].name}'")
            self._tape.assignments[old] = new._value
            old.storage.is_written = True
        for place, first in self._example.repeats.items():
            pair = self._tape.arguments[place], self._tape.arguments[first]
            if any(value and value.storage.is_written for value in pair):
                raise Untraceable("it writes to a tensor that it is given twice")
        return leaves, form

    def _cells_to_guard(self) -> list[Cell]:
        for guard in self._recorder.value_guards:
            if any(root.storage.is_written for root in guard.replay.roots):
                reason = f"it reads the value of a tensor that it changes{guard.place}"
                self._failures.append(Untraceable(reason, guard.scope))
        cells = self._parts.cells_to_guard()
        self._failures += self._parts.conflicts(cells)
        for key, holders in self.watch.tensors.items():
            is_parameter = key in self._subject.state and self._subject.state[key].is_parameter
            holders[0].is_live = len(holders) == 1 and not is_parameter
        return list(cells.values())

    def _release(self) -> None:
        """Deals with traced tensors that forward put where nothing here could see it."""
        self._recorder.lent.clear()
        self._assigned.clear()
        if self._recorder.alive:
            gc.collect(0)
        kept = list(self._recorder.alive.values())
        self._recorder.alive.clear()
        for tensor in kept:
            tensor._tracing = None
            replay = Replay(self._tape, [tensor._value])
            if replay.is_repeatable and all(source.is_literal for source in replay.sources):
                # As in a cache of masks, which the unsharded model may go on using.
                values = replay.run(
                    self._recorder.whole, self._sizes.evaluator(self._sizes.example)
                )
                torch.utils.swap_tensors(tensor, (values or [])[0].clone())
            elif not self._failures:
                producer = tensor._value.producer
                reason = f"it keeps the tensor '{tensor._value.name}' after it returns"
                self._failures.append(
                    Untraceable(reason, producer.scope if producer else (), whole=True)
                )

    # What forward calls

    def lend(self, stored: torch.Tensor) -> torch.Tensor:
        if id(stored) in self._assigned:
            return self._assigned[id(stored)]
        if id(stored) in self._recorder.lent:
            return self._recorder.lent[id(stored)]
        was_watching = self.watch.pause()
        try:
            return self._recorder.traced(stored)
        finally:
            if was_watching:
                self.watch.resume()

    def accept(self, name: str, stored: Any, assigned: Any) -> Any:
        loan = None if stored is None else self.lend(stored)
        if assigned is loan:
            return stored
        held = self._subject.state.get(id(stored))
        is_buffer = held is not None and not held.is_parameter and len(held.places) == 1
        if is_buffer and isinstance(loan, Traced) and _can_take_the_place_of(assigned, loan):
            self._assigned[id(stored)] = assigned
            return stored
        raise Untraceable(f"it replaces '{name}'{here()}")

    def read(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        with suspended(self.watch):
            return self._recorder.read(function, args, kwargs)

    def add_gradient_hook(self, tensor: Traced, hook: Callable[..., Any]) -> _HookHandle:
        reason = f"it hooks a gradient{here()}"
        if tensor._value.is_read or tensor._value.storage.source or not tensor._needs_grad:
            raise Untraceable(reason)
        hooked = self._parts.add(
            "a gradient hook", reason, functools.partial(_hooked, hook), ((tensor,), {})
        )
        tensor._value = hooked._value
        tensor._value.storage.has_hidden_view = tensor._viewed is not None
        return _HookHandle()

    def on_module(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        watch, outer = self.watch, self.watch.scope
        watch.pause()
        path, state = self._subject.paths.get(id(module)), vars(module)
        reason = None if path is None else self._opacity.reasons.get(path)
        if state["_backward_hooks"] or state["_backward_pre_hooks"] or _has_global_backward_hooks():
            reason = reason or "it has a backward hook"
        if self._care.locates_draws:
            self._check_host_generators()
        watch.scope = outer if path is None else (*outer, module)
        watch.resume()
        try:
            if reason is None:
                return module._call_impl(*args, **kwargs)
            if not path:
                raise Untraceable(reason)
            function = functools.partial(self._call_module, module)
            return self._parts.add(
                self._subject.label(module), reason, function, (args, kwargs), module
            )
        except Untraceable as failure:
            failure.scope = failure.scope or watch.scope
            raise
        except Exception as error:
            raise from_error(error, watch.scope) from None
        finally:
            watch.pause()
            if self._care.locates_draws or not outer:
                self._check_host_generators()
            watch.scope = outer
            watch.resume()

    def _check_host_generators(self) -> None:
        states = list(map(get_state, host_generators()))
        if states != self._host_states:
            self._host_states = states
            reason = "it draws from Python's or numpy's random numbers"
            self._failures.append(Untraceable(reason, self.watch.scope))
            self._has_drawn = True

    def on_function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = trees.tensors_in((args, kwargs))
        is_exact = not any(t.dtype.is_floating_point or t.dtype.is_complex for t in tensors)
        if tensors and is_exact and function is not checkpointing.CheckpointFunction:
            # It has no backward to lose.
            return apply_function(function, *args, **kwargs)
        if function is not checkpointing.CheckpointFunction:
            name = f"the autograd.Function {function.__name__}"
            return self._parts.add(name, f"it is {name}{here()}", function.apply, (args, kwargs))
        run, _, *inputs = args
        is_trained = any(isinstance(x, torch.Tensor) and x.requires_grad for x in inputs)
        with self._checkpointed(), torch.set_grad_enabled(is_trained and torch.is_grad_enabled()):
            return run(*inputs)

    def on_checkpoint(self, context_fn: Callable[[], Any]) -> Iterator[None]:
        forward_context = type(context_fn()[0])
        if forward_context not in (contextlib.nullcontext, checkpointing._CachingTorchDispatchMode):
            raise Untraceable(f"it checkpoints with contexts of its own{here()}")
        with self._checkpointed():
            yield

    @contextlib.contextmanager
    def _checkpointed(self) -> Iterator[None]:
        outer = self._recorder.checkpoint
        self._recorder.checkpoint = outer or next(self._checkpoints) * torch.is_grad_enabled()
        try:
            yield
        finally:
            self._recorder.checkpoint = outer


def _has_global_backward_hooks() -> bool:
    internals = nn.modules.module
    hooks = (
        *internals._global_backward_hooks.values(),
        *internals._global_backward_pre_hooks.values(),
    )
    return bool(hooks) and any(hook in global_hooks() for hook in hooks)

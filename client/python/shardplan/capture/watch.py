"""Finds the Python state that forward uses, while it runs once.

Attributes of modules and plain objects are seen as they are read or set. Globals and class
attributes are those that the running code names. Containers and closures are taken whole, when they
are first reached. What was found is then compared with how it was, put back, or guarded.
"""

from __future__ import annotations

import builtins
import collections
import contextlib
import functools
import gc
import io
import logging
import os
import queue
import sys
import threading
import time
import types
from collections.abc import Callable, Iterable, Iterator
from threading import get_ident
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules import module as module_internals

from shardplan import trees
from shardplan.capture import bytecode
from shardplan.capture.failures import Scope, Untraceable, common_scope, here, is_models_code
from shardplan.capture.guard import Cell
from shardplan.copying import HOOK_TABLES, MISSING, contents_of
from shardplan.randomness import GENERATORS, get_state, host_generators, set_state

_TABLES = ("_parameters", "_buffers", "_modules")
_UNWATCHED = {*vars(nn.Module()), "_call_impl", "_compiled_call_impl", "__class__", "__dict__"}
_UNWATCHED.remove("training")
# What nn.Module reads on each call.
_ROUTINE = (*HOOK_TABLES, "__dict__", "__class__", "_call_impl", "_compiled_call_impl")
_CLOCKS = ("time", "time_ns", "perf_counter", "monotonic", "process_time")
_EFFECTS = {(builtins, "print"): "prints", (builtins, "open"): "opens a file"}
_EFFECTS |= {(time, name): "reads the clock" for name in _CLOCKS}
_EFFECTS[os, "urandom"] = "draws random bytes"
_CLOCK_IDS = {id(getattr(time, name)) for name in _CLOCKS}
_ENVIRONMENT = os.environ.__class__.__getitem__.__code__
_LOGGING = logging.Logger._log.__code__
_IRREVERSIBLE = (collections.abc.Iterator, io.IOBase, queue.Queue, queue.SimpleQueue)


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """For the time being. A class's own `__setattr__` has no say."""
    base: Any = type if isinstance(owner, type) else object
    before = vars(owner).get(name, MISSING)
    base.__setattr__(owner, name, value)
    try:
        yield
    finally:
        if before is MISSING:
            base.__delattr__(owner, name)
        else:
            base.__setattr__(owner, name, before)


def global_hooks(_: Any = None) -> tuple[Any, ...]:
    """Those on all modules, but for PyTorch's own, which only measure."""
    tables = [getattr(module_internals, f"_global{name}") for name in HOOK_TABLES]
    return tuple(
        hook
        for table in tables
        for hook in table.values()
        if not getattr(hook, "__module__", "").startswith("torch.")
    )


class Watch:
    def __init__(self, labels: dict[int, str]) -> None:
        """`labels` has the path of each of the model's modules, by id."""
        self.scope: Scope = ()
        self.cells: dict[tuple[int, Any], Cell] = {}
        # By id: the cells that hold a tensor, and the used modules that are not the model's.
        self.tensors: dict[int, list[Cell]] = {}
        self.strangers: dict[int, str] = {}
        # The keys of the cells of buffers that forward asked for by name.
        self.named_buffers: set[tuple[int, Any]] = set()
        # Each with its state as it was found.
        self.generators: list[tuple[Any, Any]] = []
        self.generator_scope: Scope = ()
        # What forward did that no graph can, besides changing cells.
        self.effects: list[Untraceable] = []
        # There is a text without the values that it should have.
        self.has_formatted_tensor = False
        self.compares_identities = False
        self._paths = labels
        self._labels = dict(labels)
        self._followed: dict[int, Any] = {}
        self._contents: dict[int, list[Cell]] = {}
        self._names: set[str] = set()
        self._namespaces: list[tuple[dict[str, Any], Any, str]] = []
        # The attributes of objects whose reads cannot be seen, each with its label.
        self._unspied: list[tuple[dict[str, Any], str]] = []
        self._computes_names = False
        self._imported: dict[str, Scope] = {}
        self._codes: set[types.CodeType] = set()
        # Attributes, by their owner's id, of which another use would tell nothing new.
        self._settled: set[tuple[int, str]] = set()
        self._spied: set[type] = set()
        self._classes: set[type] = set()
        self._patches = contextlib.ExitStack()
        self._thread: int | None = None

    @contextlib.contextmanager
    def watching(self, arguments: Iterable[Any]) -> Iterator[None]:
        debugger = sys.gettrace()
        with self._patches:
            self._spy_on(nn.Module)
            for (owner, name), effect in _EFFECTS.items():
                noted = self._noting(effect, getattr(owner, name))
                self._patches.enter_context(patched(owner, name, noted))
            self._add(("hooks", None), Cell("a global hook", (), None, probe=global_hooks))
            for hook in global_hooks():
                self.follow(hook, "a global hook")
            for argument in arguments:
                self.follow(argument, "an argument")
            self.resume()
            try:
                yield
            finally:
                self.pause()
                sys.settrace(debugger)
                self._follow_imports()

    def pause(self) -> bool:
        """While our own code runs. Returns whether it was watching."""
        sys.settrace(None)
        was_watching, self._thread = self._thread is not None, None
        return was_watching

    @property
    def sees_this_thread(self) -> bool:
        """Whether it is the model's code that runs."""
        return self._thread == get_ident()

    def resume(self) -> None:
        self._thread = get_ident()
        sys.settrace(self._on_call)

    def changed(self) -> dict[tuple[int, Any], Cell]:
        return {
            key: cell
            for key, cell in self.cells.items()
            if not trees.same_constant(cell.read(), cell.expected)
        }

    def undo(self) -> None:
        for cell in self.changed().values():
            if cell.restore is not None:
                cell.restore()
            elif cell.key is not MISSING:
                _set_entry(cell.holder, cell.key, cell.expected)
        for generator, state in self.generators:
            set_state(generator, state)

    def watch_structure(self, module: nn.Module) -> None:
        """Its hooks, tensors and children."""
        if id(module) in self._followed:
            return
        self._followed[id(module)] = module
        if id(module) not in self._paths:
            self.strangers[id(module)] = self._labels[id(module)]
        state, prefix = _state_of(module), self._prefix(module)
        owner = prefix[:-1] or "the model"
        for name in (*HOOK_TABLES, *_TABLES):
            table, is_hook = state[name], name in HOOK_TABLES
            label = f"a hook of {owner}" if is_hook else f"the members of {owner}"
            self._add_length(table, label)
            for key, value in dict.items(table):
                entry = label if is_hook else prefix + key
                self._add((id(table), key), Cell(entry, self.scope, table, key))
                if isinstance(value, nn.Module):
                    self.follow(value, entry)
        self._add_classes(type(module))
        self._settled.update((id(module), name) for name in _ROUTINE if not state.get(name))
        self._settled.update(
            (id(module), name) for name in (*state["_parameters"], *state["_modules"])
        )

    def touch(self, owner: Any, name: str) -> None:
        """Forward reads or sets an attribute."""
        state = _state_of(owner)
        if (cell := self.cells.get((id(state), name))) is not None:
            self._widen(cell)
            return
        if isinstance(owner, nn.Module):
            self.watch_structure(owner)
            for hook in state[name].values() if name in HOOK_TABLES else ():
                self.follow(hook, f"a hook of {self._labels[id(owner)] or 'the model'}")
            if name in state["_buffers"]:
                self.named_buffers.add((id(state["_buffers"]), name))
            if name in _UNWATCHED or any(name in state[table] for table in _TABLES):
                return
        elif name == "__dict__":
            self._follow_dict(state, self._labels[id(owner)], self._prefix(owner))
            return
        self._add_entry(state, name, self._prefix(owner) + name)
        for kind in type(owner).__mro__[:-1] if name not in state else ():
            self._add_entry(_dict_of(kind), name, f"{kind.__name__}.{name}", kind)
            if name in vars(kind):
                break

    def guard_mark(self, stored: torch.Tensor, label: str, name: str) -> None:
        """An attribute that the model may have set on a parameter or buffer."""
        cell = Cell(
            f"{label}.{name}", self.scope, stored, probe=lambda t: vars(t).get(name, MISSING)
        )
        self._add((id(stored), name), cell)
        self._widen(self.cells[id(stored), name])
        self.follow(cell.expected, cell.label)

    def follow(self, value: Any, label: str) -> None:
        """Takes in what a value holds."""
        if isinstance(value, (*trees.ATOMS, torch.Tensor)) or id(value) in self._followed:
            return
        if isinstance(value, nn.Module):
            if id(value) not in self._paths:
                self._labels.setdefault(id(value), label)
            return
        self._followed[id(value)] = value
        first = len(self.cells)
        if any(value is generator for generator in host_generators()):
            return
        if id(value) in _CLOCK_IDS:
            self._note(f"it reads the clock through {label}")
        elif isinstance(value, GENERATORS):
            self.generators.append((value, get_state(value)))
            self.generator_scope = self.scope
        elif isinstance(value, _IRREVERSIBLE):
            reason = f"it uses {label}, which moves on with each use"
            raise Untraceable(reason, self.scope, may_try=False)
        elif isinstance(value, type):
            self._add_classes(value)
        elif isinstance(value, types.ModuleType):
            if is_models_code(getattr(value, "__file__", None) or "<frozen"):
                self._add_namespace(vars(value), None, f"{value.__name__}.")
        elif not self._follow_container(value, label) and not self._follow_code(value, label):
            self._follow_object(value, label)
        if isinstance(value, list | dict | set | collections.deque | tuple | np.ndarray):
            count = len(self.cells) - first
            newest = reversed(self.cells.values())
            self._contents[id(value)] = [next(newest) for _ in range(count)]

    def _follow_container(self, value: Any, label: str) -> bool:
        if isinstance(value, dict):
            self._follow_dict(value, label, None)
            if type(value).__module__ != "builtins" and hasattr(value, "__dict__"):
                self._follow_dict(vars(value), label, f"{label}.")
        elif isinstance(value, np.ndarray):
            restore = functools.partial(np.copyto, value, value.copy())
            cell = Cell(label, self.scope, value, probe=np.ndarray.tobytes, restore=restore)
            self._add((id(value), MISSING), cell)
        elif isinstance(value, list | set | collections.deque | tuple | frozenset):
            if not isinstance(value, tuple | frozenset):
                restore = functools.partial(_refill, value, list(value))
                cell = Cell(label, self.scope, value, probe=tuple, restore=restore)
                self._add((id(value), MISSING), cell)
            for index, item in enumerate(value):
                if isinstance(item, torch.Tensor):
                    self.tensors.setdefault(id(item), []).append(
                        Cell(f"{label}.{index}", self.scope, item, probe=_itself, expected=item)
                    )
                self.follow(item, f"{label}[{index}]")
        else:
            return False
        return True

    def _follow_code(self, value: Any, label: str) -> bool:
        if isinstance(value, types.FunctionType):
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                restore = functools.partial(setattr, cell, "cell_contents", contents_of(cell))
                variable = Cell(name, self.scope, cell, probe=contents_of, restore=restore)
                self._add((id(cell), MISSING), variable)
                self.follow(variable.expected, name)
            inner: Iterable[Any] = (value.__defaults__, *(value.__kwdefaults__ or {}).values())
            if is_models_code(value.__code__.co_filename):
                self._add_namespace(vars(value), None, f"{value.__name__}.")
        elif isinstance(value, types.MethodType):
            inner = value.__func__, value.__self__
        elif isinstance(value, types.BuiltinMethodType):
            inner = (value.__self__,)
        elif isinstance(value, functools.partial):
            inner = value.func, *value.args, *value.keywords.values()
        elif isinstance(value, property | staticmethod | classmethod):
            inner = (value.fget if isinstance(value, property) else value.__func__,)
        else:
            return False
        for item in inner:
            self.follow(item, label)
        return True

    def _follow_object(self, value: Any, label: str) -> None:
        if isinstance(value, logging.Logger | logging.LoggerAdapter | torch._ops.OperatorBase):
            return
        self._labels[id(value)] = label
        if trees.is_plain_object(value) and type(value) is not types.SimpleNamespace:
            self._spy_on(type(value))
            self._add_classes(type(value))
            return
        slotted = [kind for kind in type(value).__mro__ if "__slots__" in vars(kind)]
        for name, slot in (entry for kind in slotted for entry in vars(kind).items()):
            if isinstance(slot, types.MemberDescriptorType) and hasattr(value, name):
                self._add_slot(value, name, f"{label}.{name}")
        has_attributes = slotted or isinstance(value, types.SimpleNamespace | threading.local)
        if has_attributes and isinstance(getattr(value, "__dict__", None), dict):
            self._add_classes(type(value))
            self._add_length(vars(value), f"the attributes of {label}")
            self._add_namespace(vars(value), None, f"{label}.")
            self._unspied.append((vars(value), label))
            self._follow_unspied()

    def _follow_unspied(self) -> None:
        while self._computes_names and self._unspied:
            table, label = self._unspied.pop()
            self._follow_dict(table, label, f"{label}.")

    def _follow_imports(self) -> None:
        """Those that are loaded by now."""
        outer = self.scope
        for name in [name for name in self._imported if name in sys.modules]:
            self.scope = self._imported.pop(name)
            self.follow(sys.modules[name], name)
        self.scope = outer

    def _add_slot(self, owner: Any, name: str, label: str) -> None:
        restore = functools.partial(object.__setattr__, owner, name, getattr(owner, name))
        cell = Cell(label, self.scope, owner, probe=lambda o: getattr(o, name), restore=restore)
        self._add((id(owner), name), cell)
        self.follow(cell.expected, label)

    def _follow_dict(self, table: dict[Any, Any], label: str, prefix: str | None) -> None:
        self._add_length(table, label)
        for key in list(dict.keys(table)):
            self._add_entry(table, key, f"{label}[{key!r}]" if prefix is None else f"{prefix}{key}")

    def _add_length(self, table: dict[Any, Any], label: str) -> None:
        restore = functools.partial(_refill, table, dict(dict.items(table)))
        self._add((id(table), MISSING), Cell(label, self.scope, table, restore=restore))

    def _add(self, key: tuple[Any, Any], cell: Cell) -> None:
        cell.expected = cell.read()
        if self.cells.setdefault(key, cell) is cell and isinstance(cell.expected, torch.Tensor):
            self.tensors.setdefault(id(cell.expected), []).append(cell)

    def _add_entry(self, table: Any, key: Any, label: str, kind: type | None = None) -> None:
        if (id(table), key) in self.cells:
            self._widen(self.cells[id(table), key])
            return
        cell = Cell(label, self.scope, table, key)
        self._add((id(table), key), cell)
        if kind is not None:
            cell.restore = functools.partial(_set_class_attribute, kind, key, cell.expected)
        if cell.expected is not MISSING:
            self.follow(cell.expected, label)

    def _widen(self, cell: Cell) -> None:
        scope = common_scope(cell.scope, self.scope)
        if len(scope) < len(cell.scope):
            cell.scope = scope
            for inner in self._contents.get(id(cell.expected), ()):
                inner.scope = common_scope(inner.scope, scope)

    def _prefix(self, owner: Any) -> str:
        label = self._labels[id(owner)]
        return f"{label}." if label else ""

    def _add_classes(self, kind: type) -> None:
        for base in kind.__mro__:
            source = getattr(sys.modules.get(base.__module__), "__file__", None)
            is_models = is_models_code(source or "<frozen") or base.__module__ not in sys.modules
            if (is_models or base.__module__ == "__main__") and base not in self._classes:
                self._classes.add(base)
                self._add_namespace(_dict_of(base), base, f"{base.__name__}.")

    def _add_namespace(self, table: dict[str, Any], kind: type | None, prefix: str) -> None:
        self._namespaces.append((table, kind, prefix))
        for name in [name for name in table if name in self._names]:
            self._add_entry(table, name, prefix + name, kind)

    def _on_call(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if frame.f_code not in self._codes:
            self._quietly(self._enter_code, frame)

    def _noting(self, effect: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe(1)
            is_models = self.sees_this_thread and is_models_code(caller.f_code.co_filename)
            if is_models and not _is_importing(caller):
                self._note(f"it {effect}{here()}")
            return function(*args, **kwargs)

        return noted

    def _quietly(self, function: Callable[..., None], *args: Any) -> None:
        """Our own reads are not the model's."""
        thread, self._thread = self._thread, None
        try:
            function(*args)
        finally:
            self._thread = thread

    def _enter_code(self, frame: types.FrameType) -> None:
        code = frame.f_code
        if code is _LOGGING:
            if self.has_formatted_tensor:
                self._note(f"it logs a tensor{here()}")
            return
        if code is _ENVIRONMENT:
            name = frame.f_locals["key"]
            self._add(("$", name), Cell(f"${name}", self.scope, name, probe=os.environ.get))
            return
        # What an import runs is no part of forward.
        if is_models_code(code.co_filename) and _is_importing(frame):
            return
        self._codes.add(code)
        if not is_models_code(code.co_filename):
            return
        for name in code.co_names:
            if name in frame.f_globals or name not in frame.f_builtins:
                self._add_entry(frame.f_globals, name, name)
        texts = [text for text in code.co_consts if isinstance(text, str) and text.isidentifier()]
        new = {name for name in (*code.co_names, *texts) if not name.startswith("__")} - self._names
        self._names |= new
        for table, kind, prefix in list(self._namespaces):
            for name in sorted(new & table.keys()):
                self._add_entry(table, name, prefix + name, kind)
        self.compares_identities |= bytecode.compares_identities(code)
        self._computes_names |= bytecode.computes_names(code)
        self._follow_unspied()
        package = frame.f_globals.get("__package__") or ""
        if imported := dict.fromkeys(bytecode.imported_names(code, package), self.scope):
            self._imported |= imported
            self._follow_imports()

    def _note(self, reason: str) -> None:
        self.effects.append(Untraceable(reason, self.scope))

    def _spy_on(self, kind: type) -> None:
        if kind in self._spied:
            return
        self._spied.add(kind)
        for method in ("__getattribute__", "__setattr__", "__delattr__"):
            spy = self._spy(getattr(kind, method))
            self._patches.enter_context(patched(kind, method, spy))

    def _spy(self, original: Callable[..., Any]) -> Callable[..., Any]:
        labels, settled = self._labels, self._settled

        def spy(owner: Any, name: str, *value: Any) -> Any:
            key = id(owner), name
            if key not in settled and key[0] in labels and self._thread == get_ident():
                self.pause()
                try:
                    self.touch(owner, name)
                finally:
                    self.resume()
            return original(owner, name, *value)

        return spy


def _is_importing(frame: types.FrameType | None) -> bool:
    while frame is not None and frame.f_code.co_name not in ("trace", "run_trial"):
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return True
        frame = frame.f_back
    return False


def _itself(value: Any) -> Any:
    return value


def _state_of(owner: Any) -> dict[str, Any]:
    state: dict[str, Any] = object.__getattribute__(owner, "__dict__")
    return state


def _dict_of(kind: type) -> dict[str, Any]:
    """The dict behind the class's read-only view, which is several times faster to read."""
    table: dict[str, Any] = gc.get_referents(vars(kind))[0]
    return table


def _set_entry(table: dict[Any, Any], key: Any, value: Any) -> None:
    if value is not MISSING:
        trees.set_item(table, key, value)
    elif key in table:
        (collections.OrderedDict if isinstance(table, collections.OrderedDict) else dict).pop(
            table, key
        )


def _set_class_attribute(kind: type, name: str, value: Any) -> None:
    if value is MISSING:
        type.__delattr__(kind, name)
    else:
        type.__setattr__(kind, name, value)


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, dict):
        for key in [*dict.keys(container), *contents]:
            _set_entry(container, key, contents.get(key, MISSING))
        return
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(contents)

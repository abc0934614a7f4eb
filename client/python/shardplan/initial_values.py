"""Values for a model that was built on the meta device.

Its own initialisers run again, a module at a time. A tensor that they do not account for, such as
one that `__init__` sets, gets its value from a second construction of its module, or has none.
"""

from __future__ import annotations

import contextlib
import inspect
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from shardplan import trees
from shardplan.copying import copy_model
from shardplan.randomness import seeded, torch_generators

# A module is constructed again only up to this size, since every rank holds it whole.
_LARGEST_REBUILT_BYTES = 256 << 20


def whole_values(
    model: nn.Module, device: torch.device, seed: int
) -> Iterator[tuple[str, torch.Tensor, torch.Tensor | None]]:
    """Each parameter and buffer with a whole copy of its values. None: they are unknown."""
    initialiser, seen = None, set()
    for index, (path, module) in enumerate(model.named_modules()):
        own = {**module._parameters, **module._buffers}
        initial: dict[str, torch.Tensor | None] = {}
        if any(t is not None and t.is_meta and id(t) not in seen for t in own.values()):
            initialiser = initialiser or _Initialiser(model, device, seed)
            initial = initialiser.values_of(path, index)
        for name, tensor in own.items():
            if tensor is None or id(tensor) in seen:
                continue
            seen.add(id(tensor))
            if not tensor.is_meta:
                whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
                initial[name] = whole.copy_(tensor.detach())
            yield f"{path}.{name}".lstrip("."), tensor, initial.pop(name)


def _blank(tensor: torch.Tensor) -> torch.Tensor:
    blank = torch.empty_like(tensor, device="meta")
    return nn.Parameter(blank, False) if isinstance(tensor, nn.Parameter) else blank


def _lineage(model: nn.Module, path: str) -> list[nn.Module]:
    """The module, then its ancestors."""
    parts = path.split(".") if path else []
    return [model.get_submodule(".".join(parts[:n])) for n in range(len(parts), -1, -1)]


class _Initialiser:
    def __init__(self, model: nn.Module, device: torch.device, seed: int) -> None:
        self._model, self._device, self._seed = model, device, seed
        self._scratch = copy_model(model, _blank).model
        # Moving or copying a model forgets how often its tensors were written.
        self._counts_writes = any(parameter._version for parameter in model.parameters())
        self._rebuilt: dict[int, nn.Module | None] = {}

    def values_of(self, path: str, index: int) -> dict[str, torch.Tensor | None]:
        lineage = _lineage(self._model, path)
        with seeded(torch_generators(self._device), (self._seed + index) % 2**63):
            found = _run_initialisers(_lineage(self._scratch, path), self._device)
            values = {}
            for name, (value, writes) in found.items():
                tensor = getattr(lineage[0], name)
                is_right = value is not None and self._accounts_for(tensor, writes, lineage)
                values[name] = value if is_right else self._from_constructor(lineage, path, name)
        return values

    def _accounts_for(self, tensor: torch.Tensor, writes: int, lineage: list[nn.Module]) -> bool:
        """A meta tensor has no values, but it does count the writes to it."""
        if any(_has_lora(member) for member in lineage):
            return True
        if tensor._version > writes:
            return False
        # Hugging Face's own loading trusts its initialisers in the same way.
        if any(hasattr(m, "_init_weights") and hasattr(m, "post_init") for m in lineage):
            return True
        was_replaced = self._counts_writes and tensor._version == 0 and _is_stock(lineage[0])
        return not was_replaced and not any(map(_writes_through_data, lineage))

    def _from_constructor(
        self, lineage: list[nn.Module], path: str, name: str
    ) -> torch.Tensor | None:
        """By the outermost module that can be built again, since that has the last word."""
        parts = [*(path.split(".") if path else []), name]
        for depth, member in reversed(list(enumerate(lineage))):
            if id(member) not in self._rebuilt:
                self._rebuilt[id(member)] = _construct_again(member)
            if (twin := self._rebuilt[id(member)]) is not None:
                owner = twin.get_submodule(".".join(parts[len(parts) - 1 - depth : -1]))
                value: torch.Tensor = getattr(owner, name)
                return value.detach().to(self._device, getattr(lineage[0], name).dtype)
            if _writes_through_data(member):
                break
        return None


@torch.no_grad()
def _run_initialisers(
    lineage: list[nn.Module], device: torch.device
) -> dict[str, tuple[torch.Tensor | None, int]]:
    """With just the first module's tensors real. Those of its ancestors run too, since they may
    set a child's weights. Gives each value, or None if nothing set it, and the count of writes."""
    module = lineage[0]
    tables: list[dict[str, Any]] = [module._parameters, module._buffers]
    originals = [dict(table) for table in tables]
    blanks = {}
    for table in tables:
        for name, tensor in table.items():
            if tensor is not None:
                blank = torch.zeros_like(tensor, device=device)
                table[name] = nn.Parameter(blank, False) if table is tables[0] else blank
                blanks[name] = table[name], table[name]._version
    try:
        is_known = all(_initialise(lineage, depth) for depth in range(len(lineage)))
    except Exception:
        # It follows another convention, or needs its other modules' values.
        is_known = False
    values = {}
    for name, (blank, version) in blanks.items():
        value = getattr(module, name)
        untouched = value is blank and value._version == version and not value.any()
        is_set = is_known and not untouched
        values[name] = value.detach().to(device) if is_set else None, blank._version - version
    for table, original in zip(tables, originals, strict=True):
        table.update(original)
    return values


def _initialise(lineage: list[nn.Module], depth: int) -> bool:
    """False if the member sets the first module's values in a way that cannot be repeated."""
    member: Any = lineage[depth]
    for method in ("reset_parameters", "_reset_parameters"):
        if callable(reset := getattr(member, method, None)):
            reset()
    # Hugging Face's convention: the nearest model above has the initialiser.
    owner: Any = next((m for m in lineage[depth:] if hasattr(m, "_init_weights")), None)
    if owner is not None:
        owner._init_weights(member)
    if not _has_lora(member):
        return True
    configs: Any = next((m.peft_config for m in lineage if hasattr(m, "peft_config")), {})
    for adapter in member.r:
        scheme = configs[adapter].init_lora_weights if adapter in configs else None
        if scheme not in (True, False, "gaussian"):
            return False
        member.reset_lora_parameters(adapter, scheme)
    return True


def _has_lora(module: nn.Module) -> bool:
    return hasattr(type(module), "reset_lora_parameters")


def _is_stock(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.")


def _writes_through_data(module: nn.Module) -> bool:
    """Whether its constructor might. Such a write is not counted."""

    def names(code: types.CodeType) -> set[str]:
        inner = (names(c) for c in code.co_consts if isinstance(c, types.CodeType))
        return set(code.co_names).union(*inner)

    code = getattr(inspect.unwrap(type(module).__init__), "__code__", None)
    return not _is_stock(module) and code is not None and "data" in names(code)


def _construct_again(module: nn.Module) -> nn.Module | None:
    """Only where it keeps each of its constructor's arguments under that name, and the twin on the
    meta device cannot be told from it."""
    if sum(t.nbytes for t in (*module.parameters(), *module.buffers())) > _LARGEST_REBUILT_BYTES:
        return None
    arguments = {}
    for name, parameter in inspect.signature(type(module)).parameters.items():
        if name in ("device", "dtype"):
            continue
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            return None
        if name not in vars(module):
            return None
        arguments[name] = vars(module)[name]
    with contextlib.suppress(Exception):
        with torch.device("meta"):
            is_alike = _traits(type(module)(**arguments)) == _traits(module)
        with torch.device("cpu"):
            return type(module)(**arguments) if is_alike else None
    return None


def _traits(module: nn.Module) -> list[Any]:
    tensors = [*module.named_parameters(), *module.named_buffers()]
    settings = [
        (path, type(member), name, value)
        for path, member in module.named_modules()
        for name, value in vars(member).items()
        if isinstance(value, trees.ATOMS) and name != "training"
    ]
    return [*((name, t.shape, t._version) for name, t in tensors), *settings]

"""What a function's code shows that running it does not."""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Iterator

_IMPORT, _IS = dis.opmap["IMPORT_NAME"], dis.opmap["IS_OP"]
_FIXED = {dis.opmap["LOAD_CONST"], dis.opmap["LOAD_GLOBAL"]}
_PADDING = dis.opmap.get("CACHE", -1)
_BY_TEXT = {"getattr", "hasattr", "vars", "attrgetter", "__dict__"}


def imported_names(code: types.CodeType, package: str) -> Iterator[str]:
    """Among them are the modules that it imports, also those relative to `package`."""
    if _IMPORT not in code.co_code[::2]:
        return
    parents = package.split(".")
    for name in code.co_names:
        yield name
        yield from (".".join([*parents[:end], name]) for end in range(1, len(parents) + 1))


def computes_names(code: types.CodeType) -> bool:
    """Whether it may read attributes that it does not name."""
    return not _BY_TEXT.isdisjoint(code.co_names)


@functools.lru_cache(4096)
def compares_identities(code: types.CodeType) -> bool:
    """As `x is y` does, and `x is None` does not."""
    ops = code.co_code[::2]
    if _IS not in ops:
        return False
    kept = [op for op in ops if op != _PADDING]
    return any(op == _IS and kept[at - 1] not in _FIXED for at, op in enumerate(kept))

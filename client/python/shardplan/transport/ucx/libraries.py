"""Finds and loads shardplan's C libraries."""

import ctypes
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from shardplan.errors import ShardplanError
from shardplan.installation import BUNDLED, find_program


def _folders(built_in: str) -> Iterator[Path]:
    yield Path(BUNDLED)
    # After `pip install -e`, the one on PATH is only a command that runs the checkout's.
    for program in filter(None, (find_program("shardplan-worker", on) for on in (True, False))):
        folder = Path(program).resolve().parent
        yield folder / built_in
        yield from folder.parent.glob("lib*")
        yield from folder.parent.glob("lib/*-linux-*")


def load_library(built_as: str, prototypes: Mapping[str, tuple[Any, ...]]) -> ctypes.CDLL:
    """`built_as` is its path in a build. A prototype is the result's type, then the arguments'."""
    built_in, _, name = built_as.rpartition("/")
    found = (path for folder in _folders(built_in) if (path := folder / name).exists())
    try:
        library = ctypes.CDLL(str(next(found, name)))
        for symbol, (result, *arguments) in prototypes.items():
            function = getattr(library, symbol)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as error:
        raise ShardplanError(
            f"cannot load {name} ({error}). Install shardplan's wheel or Debian package, of this "
            "version, or run `./dev build` in a checkout of shardplan"
        ) from None
    return library

"""Hands the CLI a model's graph, and keeps it so that a repeat need not import torch."""

import contextlib
import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from shardplan.errors import InputError

_KEPT_GRAPHS = 64
_REFUSED_STATUS = 2


class Question(NamedTuple):
    batch: int
    length: int
    inference: bool
    any_batch: bool


def main(arguments: list[str]) -> None:
    """Writes the Graph message, or else why there is none. Libraries' output goes to stderr."""
    name, batch, length, *flags = arguments
    question = Question(int(batch), int(length), "inference" in flags, "any-batch" in flags)
    # Some models fetch kernels from the hub, and run them, if that package is there.
    sys.modules["kernels"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)
        try:
            answer.write(packed_graph(name, question, use_cache="no-cache" not in flags))
        except InputError as error:
            answer.write(str(error).encode(errors="backslashreplace"))
            sys.exit(_REFUSED_STATUS)


def packed_graph(name: str, question: Question, *, use_cache: bool) -> bytes:
    config = _local_config(name)
    key = hashlib.sha256(repr((config or name, question, *_installed_code())).encode())
    entry = _cache_folder() / key.hexdigest()
    if not (use_cache and (answer := _read_entry(entry))):
        answer = _captured(name, config, question)
        if use_cache:
            with contextlib.suppress(OSError):
                _write_entry(entry, answer)
    warning, _, packed = answer.partition(b"\n")
    if warning:
        print(f"shardplan: hf:{name}: {warning.decode()}", file=sys.stderr)
    return packed


def _captured(name: str, config: bytes | None, question: Question) -> bytes:
    """A line with a warning, or an empty one, and then the graph."""
    try:
        from shardplan.huggingface.models import capture_graph, departures, hub_config
    except ImportError as error:
        raise InputError(f"{sys.executable} says: {error}") from None
    config = config or hub_config(name)
    packed: bytes = capture_graph(config, question).SerializeToString()
    return "; ".join(departures(config)).encode() + b"\n" + packed


def _local_config(name: str) -> bytes | None:
    """None for what can only be a name on the hub."""
    path = Path(os.path.expanduser(name))
    is_path = name.startswith(("/", ".", "~")) or name.endswith(("/", ".json"))
    if not (is_path or name.count("/") > 1 or os.path.exists(path)):
        return None
    file = path if os.path.isfile(path) or path.suffix == ".json" else path / "config.json"
    try:
        contents = file.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    if not contents:
        raise InputError(f"{file} is empty")
    return contents


def _installed_code() -> Iterator[tuple[str, int, int]]:
    """Files that change when the code that makes a graph does."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    for package in ("torch", "transformers"):
        spec = importlib.util.find_spec(package)
        if spec is None or spec.origin is None:
            raise InputError(
                f"it needs {package}, which {sys.executable} lacks. Run `pip install {package}`, "
                "or set SHARDPLAN_PYTHON to a Python that has it"
            )
        files.append(Path(spec.origin))
    for file in files:
        status = file.stat()
        yield str(file), status.st_size, status.st_mtime_ns


def _cache_folder() -> Path:
    named = os.environ.get("XDG_CACHE_HOME", "")
    return Path(named if named.startswith("/") else os.path.expanduser("~/.cache")).joinpath(
        "shardplan", "graphs"
    )


def _read_entry(entry: Path) -> bytes | None:
    try:
        contents = entry.read_bytes()
        entry.touch()
    except OSError:
        return None
    digest, packed = contents[:32], contents[32:]
    return packed if hashlib.sha256(packed).digest() == digest else None


def _write_entry(entry: Path, packed: bytes) -> None:
    """A reader takes one that is half written for missing, by its digest."""
    entry.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
    entry.parent.mkdir(0o700, exist_ok=True)
    entry.write_bytes(hashlib.sha256(packed).digest() + packed)
    for old in sorted(entry.parent.iterdir(), key=os.path.getmtime)[:-_KEPT_GRAPHS]:
        old.unlink()

"""The tensors in a Hugging Face folder or repository, each read when it is asked for."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors
import torch
from transformers.utils.hub import cached_file

from shardplan.errors import InputError

Reader = Callable[[], torch.Tensor]
MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


class Source:
    def __init__(self, name_or_folder: str | os.PathLike[str], hub_options: dict[str, Any]) -> None:
        self.name, self._hub_options = os.path.expanduser(name_or_folder), hub_options
        is_path = self.name.startswith((".", "/")) or self.name.count("/") > 1
        if os.path.isfile(self.name) or (is_path and not os.path.isdir(self.name)):
            raise InputError(f"{self.name} is no folder")

    def path_of(self, file: str) -> str | None:
        found: str | None = cached_file(
            self.name, file, _raise_exceptions_for_missing_entries=False, **self._hub_options
        )
        return found

    def json(self, file: str) -> Any:
        """None if there is no such file."""
        if (path := self.path_of(file)) is None:
            return None
        try:
            return json.loads(Path(path).read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise InputError(f"{path} is not JSON: {error}") from None

    def tensors(self, files: tuple[str, ...]) -> dict[str, Reader]:
        """Of the first of these files that is there, whole or in shards. Empty if none is."""
        for file in files:
            if path := self.path_of(file):
                return _tensors_in(path)
            if (index := self.json(f"{file}.index.json")) is not None:
                return self._shards(f"{file}.index.json", index)
        return {}

    def _shards(self, index_file: str, index: Any) -> dict[str, Reader]:
        if not isinstance(index, dict) or not isinstance(index.get("weight_map"), dict):
            raise InputError(f"{index_file} of {self.name} has no weight_map")
        found: dict[str, Reader] = {}
        for shard in sorted(set(index["weight_map"].values())):
            if (path := self.path_of(shard)) is None:
                raise InputError(f"{self.name} lacks {shard}, which {index_file} lists")
            found |= _tensors_in(path)
        if lost := sorted(index["weight_map"].keys() - found.keys()):
            raise InputError(f"no file of {self.name} has '{lost[0]}', which {index_file} lists")
        return found


def _tensors_in(path: str) -> dict[str, Reader]:
    if not path.endswith(".safetensors"):
        state = torch.load(path, "cpu", weights_only=True, mmap=True)
        return {name: functools.partial(state.get, name) for name in state}
    try:
        with safetensors.safe_open(path, "pt") as file:
            return {name: functools.partial(_read, path, name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is damaged: {error}") from None


def _read(path: str, name: str) -> torch.Tensor:
    """The file is mapped anew for each, so that no pages of the others stay in the process."""
    with safetensors.safe_open(path, "pt") as file:
        return file.get_tensor(name)  # type: ignore[no-any-return]

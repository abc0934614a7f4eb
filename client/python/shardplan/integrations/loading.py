"""load_pretrained: Hugging Face weights into a sharded model, one tensor at a time."""

from __future__ import annotations

import contextlib
import copy
import os
import re
import types
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import nn
from transformers import core_model_loading as conversions
from transformers.conversion_mapping import get_model_conversion_mapping

from shardplan.agreement import together
from shardplan.errors import InputError, ShardplanError
from shardplan.integrations.all_ranks import job_transport, require_all_ranks
from shardplan.integrations.in_place import Sharded, Waiting, when_sharded
from shardplan.integrations.pretrained_files import ADAPTER_FILES, MODEL_FILES, Reader, Source
from shardplan.integrations.whole_state import Substitutes, own_part, sharded_like
from shardplan.lending import lending, local_of
from shardplan.parallel import ParallelModule
from shardplan.state import listed

# What peft adds to the name of a weight that it wraps, or of which it trains a copy.
_PEFT_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")
# By the name that it has without peft: the tensors that get a value.
Targets = dict[str, list[torch.Tensor]]


@torch.no_grad()
@lending(None)
def load_pretrained(
    model: nn.Module, name_or_folder: str | os.PathLike[str], **hub_options: Any
) -> None:
    """Fills a sharded model with the weights that `from_pretrained` would give it. All ranks call
    this together. `hub_options`, such as `revision`, are those of `from_pretrained`."""
    if not isinstance(model, nn.Module) or not isinstance(name_or_folder, str | os.PathLike):
        raise InputError("load_pretrained takes a model, and a model's name or folder")
    if any(parameter.is_meta for parameter in model.parameters()):
        if not isinstance(model, Waiting):
            raise InputError("the model is on the meta device: parallelize it, and load the result")
        when_sharded(model, lambda: load_pretrained(model, name_or_folder, **hub_options))
        return
    parallel: Any = model._parallel if isinstance(model, Sharded) else model
    is_sharded = isinstance(parallel, ParallelModule)

    def load() -> None:
        try:
            with lending(Substitutes()):
                _load(parallel._model if is_sharded else model, Source(name_or_folder, hub_options))
        except ShardplanError:
            raise
        except Exception as error:
            raise InputError(f"cannot load {os.fspath(name_or_folder)}: {error}") from error

    mesh = job_transport(parallel).mesh if is_sharded else None
    if mesh is not None:
        require_all_ranks(mesh, "load_pretrained")
    together(mesh, load)


def _load(model: nn.Module, source: Source) -> None:
    if hasattr(model, "peft_config") and _load_adapters(model, source):
        return
    if not (readers := source.tensors(MODEL_FILES)):
        raise InputError(
            f"{source.name} has no {' or '.join(MODEL_FILES)}"
            + (
                ", but an adapter: wrap the model with peft"
                if source.tensors(ADAPTER_FILES)
                else ""
            )
        )
    if "quantization_config" in (source.json("config.json") or {}):
        raise InputError(f"{source.name} is quantised, and such weights cannot be sharded")
    owner = _owner_of(model, readers)
    targets, strangers = _targets_of(owner), set[str]()
    is_hugging_face = isinstance(owner, transformers.PreTrainedModel)
    if is_hugging_face:
        values = _converted(owner, readers, targets, strangers)
    else:
        strangers.update(readers.keys() - targets.keys())
        values = ((name, read()) for name, read in readers.items() if name in targets)
    filled = _fill(targets, values, source)
    if not filled:
        raise InputError(
            f"{source.name} is for another model: it has {listed(sorted(readers))}, "
            f"and this one {listed(list(targets))}"
        )
    missing = {name for name, tensors in targets.items() if id(tensors[0]) not in filled}
    _warn_of_keys(owner, source, missing, strangers)
    if is_hugging_face and (settings := source.json("generation_config.json")) is not None:
        generation_config = transformers.GenerationConfig.from_dict(settings)
        for holder in (owner, model):
            if "generation_config" in vars(holder):
                holder.generation_config = generation_config


def _owner_of(model: nn.Module, readers: Mapping[str, Reader]) -> nn.Module:
    """The model itself, or the Hugging Face model that it wraps."""
    if not readers.keys().isdisjoint(model.state_dict()):
        return model
    found: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        is_inner = any(not outer or path.startswith(f"{outer}.") for outer in found)
        if isinstance(module, transformers.PreTrainedModel) and not is_inner:
            found[path] = module
    if len(found) > 1:
        raise InputError(
            f"the model holds several Hugging Face models, {listed(list(found))}: pass the one to "
            "load, as model.get_submodule(path)"
        )
    return next(iter(found.values()), model)


def _targets_of(model: nn.Module) -> Targets:
    targets: Targets = {}
    is_adapted = hasattr(model, "peft_config")
    for name, tensor in model.state_dict(keep_vars=True).items():
        bare = _PEFT_WRAPPERS.sub("", name) if is_adapted else name
        is_adapter = is_adapted and not set(model.peft_config).isdisjoint(bare.split("."))  # type: ignore[arg-type]
        if isinstance(tensor, torch.Tensor) and not is_adapter:
            targets.setdefault(bare, []).append(tensor)
    return targets


def _converted(
    model: Any, readers: Mapping[str, Reader], targets: Targets, strangers: set[str]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Renamed, fused and split by transformers' own rules. Its loader would do so on each rank's
    shards, which is right only for the layouts that it chooses itself."""
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, conversions.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, conversions.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    prefix, joint = model.base_model_prefix, dict[str, Any]()
    for key in sorted(readers, key=conversions.dot_natural_key):
        name, pattern = conversions.rename_source_key(key, renamings, converters, prefix, targets)
        if name not in targets and key in targets:
            name, pattern = key, None
        if name not in targets:
            strangers.add(name)
        elif pattern is None:
            yield name, readers[key]()
        else:
            if name not in joint:
                joint[name] = copy.deepcopy(by_pattern[pattern])
            joint[name].add_tensor(name, key, pattern, readers[key])
    for first, rule in joint.items():
        for name, value in rule.convert(first, model=model, config=model.config).items():
            yield name, value[0] if isinstance(value, list) else value
    # save_pretrained undoes these.
    model._weight_conversions = [rule for rule in rules if rule.was_used()]


def _fill(
    targets: Targets, values: Iterator[tuple[str, torch.Tensor]], source: Source
) -> dict[int, str]:
    """By id, the tensors that got a value, with the name that they got it under."""
    filled: dict[int, str] = {}
    for name, value in values:
        for stored in targets[name]:
            if value.shape != stored.shape:
                raise InputError(
                    f"'{name}' has shape {list(value.shape)} in {source.name}, and "
                    f"{list(stored.shape)} in the model"
                )
            local, part = local_of(stored), own_part(stored, value)
            # Another stage of a pipeline holds those that are on the meta device.
            if (
                id(stored) in filled
                and not local.is_meta
                and not torch.equal(local, part.to(local))
            ):
                raise InputError(
                    f"'{filled[id(stored)]}' and '{name}' are tied in the model, but differ in "
                    f"{source.name}. Set tie_word_embeddings=False in the configuration"
                )
            local.copy_(part)
            filled[id(stored)] = name
    return filled


def _warn_of_keys(model: Any, source: Source, missing: set[str], strangers: set[str]) -> None:
    keys = types.SimpleNamespace(missing_keys=missing, unexpected_keys=strangers)
    if isinstance(model, transformers.PreTrainedModel):
        model._adjust_missing_and_unexpected_keys(keys)
    problems: Sequence[tuple[set[str], str]] = (
        (keys.missing_keys, "lacks {}, which keep their initial values"),
        (keys.unexpected_keys, "has {}, which the model does not use"),
    )
    for names, text in problems:
        if names:
            message = f"shardplan: {source.name} {text.format(listed(sorted(names)))}"
            warnings.warn(message, stacklevel=2)


def _load_adapters(model: Any, source: Source) -> bool:
    """False if the source has none. peft keeps each but the default one in a folder of its own."""
    import peft

    found = {
        adapter: readers
        for adapter in model.peft_config
        for folder in ["" if adapter == "default" else f"{adapter}/"]
        if (readers := source.tensors(tuple(folder + file for file in ADAPTER_FILES)))
    }
    for adapter, readers in found.items():
        state = {name: read() for name, read in readers.items()}
        with contextlib.ExitStack() as stack:
            for module in model.modules():
                stack.enter_context(module.register_load_state_dict_pre_hook(_shard_what_is_loaded))
            outcome = peft.set_peft_model_state_dict(model, state, adapter)
        if model.peft_config[adapter].is_prompt_learning:
            continue  # peft has loaded the prompt strictly, under another name.
        missing = [name for name in outcome.missing_keys if adapter in name.split(".")]
        if wrong := missing or outcome.unexpected_keys:
            raise InputError(f"{source.name} has another adapter: they differ in {listed(wrong)}")
    return bool(found)


def _shard_what_is_loaded(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for key, stored in (*module._parameters.items(), *module._buffers.items()):
        if stored is not None and prefix + key in state:
            state[prefix + key] = sharded_like(stored, state[prefix + key])

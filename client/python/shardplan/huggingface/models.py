"""A transformers model and a batch for it, from its config.json alone, and their graph."""

import difflib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download
from torch import nn

from shardplan.capture import Capture
from shardplan.errors import InputError
from shardplan.huggingface.graphs import Question
from shardplan.planning import capture_alone
from shardplan.v1 import graph_pb2

# These may name kernels on the hub, which transformers would fetch and run.
_IMPLEMENTATION_KEY = re.compile(r"_?(attn|experts)_implementation.*")
_HEAD = re.compile(
    r".*(ForCausalLM|LMHeadModel|ForMaskedLM|ForConditionalGeneration"
    r"|For(Token|Sequence|Image)Classification)"
)
_USE_PYTHON = "Build the model in Python, and call shardplan.plan"


def hub_config(name: str) -> bytes:
    try:
        return Path(hf_hub_download(name, "config.json")).read_bytes()
    except Exception as error:
        raise InputError(
            f"there is no such folder, and the hub gives no config.json ({_in_short(error)}). "
            "A gated model needs HF_TOKEN; or save its config.json in a folder, and name that"
        ) from None


def capture_graph(contents: bytes, question: Question) -> graph_pb2.Graph:
    try:
        model = _build_model(_parse_config(contents)).train(not question.inference)
        made = _capture(model, question)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"transformers cannot make this model: {_in_short(error)}") from None
    if made.trace is None:
        raise InputError(f"it cannot be traced: {made.opacity.reasons['']}. {_USE_PYTHON}")
    graph = made.graph(made.example.shapes, ranks=1)
    if question.any_batch:
        if not made.trace.sizes.is_free(0, 0):
            raise InputError("its code fixes the batch's size; give --batch and --microbatches")
        graph.symbols[0].min, graph.symbols[0].hint = 1, question.batch
    return graph


def departures(contents: bytes) -> Iterator[str]:
    """Where the captured model is not the one that the config describes."""
    config = _parse_config(contents)
    if any(getattr(c, "quantization_config", None) for c in (config, config.get_text_config())):
        yield "its quantization_config is not applied, so the plan is for unquantised weights"
    made = _model_class(config).__name__
    if config.architectures and made not in config.architectures:
        yield f"the plan is for {made}, and not for the {config.architectures[0]!r} that it names"


def _in_short(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _parse_config(contents: bytes) -> Any:
    def without_implementations(fields: dict[str, Any]) -> dict[str, Any]:
        # JSON has no infinity, so transformers writes {"__float__": "Infinity"}.
        if fields.keys() == {"__float__"}:
            return float(fields["__float__"])  # type: ignore[return-value]
        return {k: v for k, v in fields.items() if not _IMPLEMENTATION_KEY.fullmatch(k)}

    try:
        fields = json.loads(contents, object_hook=without_implementations)
    except ValueError as error:
        raise InputError(f"config.json is no JSON: {error}") from None
    kind = fields.get("model_type") if isinstance(fields, dict) else None
    if not isinstance(kind, str):
        raise InputError('config.json has no "model_type"')
    if kind not in transformers.CONFIG_MAPPING:
        near = difflib.get_close_matches(kind.lower(), transformers.CONFIG_MAPPING.keys(), 1, 0.8)
        hint = f" Did you mean {near[0]!r}?" if near else ""
        if "auto_map" in fields:
            hint = " It comes with code of its own, which is never run."
        raise InputError(
            f"transformers {transformers.__version__} has no model of type {kind!r}.{hint} "
            f"{_USE_PYTHON}"
        )
    config = transformers.CONFIG_MAPPING[kind].from_dict(fields)
    config.use_cache = config.get_text_config().use_cache = False
    return config


def _model_class(config: Any) -> Any:
    """The one that the config names, if that has a loss; or else the usual one for training."""
    for name in config.architectures or ():
        named = getattr(transformers, name, None) if _HEAD.fullmatch(name) else None
        if named is not None and isinstance(config, named.config_class):
            return named
    for task in ("SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION"):
        found = getattr(transformers, f"MODEL_FOR_{task}_MAPPING").get(type(config), None)
        if found is not None:
            return found[0] if isinstance(found, tuple) else found
    raise InputError(f"{config.model_type} is no language model or classifier. {_USE_PYTHON}")


def _build_model(config: Any) -> Any:
    with torch.device("meta"):
        return _model_class(config)._from_config(config)


def _check_length(model: Any, length: int) -> None:
    """Without values, a lookup past the end of a table of positions would pass."""
    most = getattr(model.config, "max_position_embeddings", None) or length
    for path, module in model.named_modules():
        is_table = isinstance(module, nn.Embedding) and re.search(r"wpe|position", path)
        if is_table and most <= module.num_embeddings < length:
            raise InputError(f"--length {length}: the model has only {most} positions")


def _batch(model: Any, rows: int, question: Question) -> dict[str, torch.Tensor]:
    def integers(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.long, device="meta")

    name, length = type(model).__name__, question.length
    if name.endswith("ImageClassification"):
        shape = rows, getattr(model.config, "num_channels", 3), length, length
        batch = {"pixel_values": torch.empty(shape, dtype=model.dtype, device="meta")}
    elif model.main_input_name == "input_ids":
        _check_length(model, length)
        batch = {"input_ids": integers(rows, length)}
    else:
        raise InputError(f"{name} takes {model.main_input_name}, not tokens. {_USE_PYTHON}")
    if not question.inference:
        by_row = name.endswith(("SequenceClassification", "ImageClassification"))
        batch["labels"] = integers(rows) if by_row else integers(rows, length)
    elif model.config.is_encoder_decoder:
        batch["decoder_input_ids"] = integers(rows, length)
    return batch


def _capture(model: Any, question: Question) -> Capture:
    # No symbol stands for a size of 1.
    batch = _batch(model, max(question.batch, 2 if question.any_batch else 1), question)
    rows = {0: torch.export.Dim("batch")}
    shapes = dict.fromkeys(batch, rows) if question.any_batch else None
    with torch.set_grad_enabled(not question.inference):
        return capture_alone(model, batch, shapes)

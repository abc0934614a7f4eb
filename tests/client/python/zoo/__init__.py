"""Tiny models of many architectures, each with training batches.

Only sizes and token ids differ from a library's defaults, so dropout, caches, layer drop and the
like act as they do for a user. No library is imported until one of its models is asked for.
Nothing is downloaded, but importing GPT-Neo looks for kernels on the Hub unless HF_HUB_OFFLINE=1.
"""

import contextlib

import torch

from . import diffusers_models, peft_models, timm_models, transformers_media, transformers_text

_ENTRIES = {
    f"{library}/{name}": entry
    for library, table in [
        ("transformers", transformers_text.MODELS),
        ("transformers", transformers_media.MODELS),
        ("diffusers", diffusers_models.MODELS),
        ("timm", timm_models.MODELS),
        ("peft", peft_models.MODELS),
    ]
    for name, entry in table.items()
}

NAMES = {name: entry.kind for name, entry in _ENTRIES.items()}


@contextlib.contextmanager
def _seeded(seed):
    """Restores the caller's random state, on which its dropout depends."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def build(name):
    """The model in float32 and in training mode, with the same weights on every call."""
    # Far from the batches' seeds, so that inputs do not repeat the weights' numbers.
    with _seeded(1_000_003):
        return _ENTRIES[name].build().float().train()


def batch(name, seed):
    """Keyword arguments for one step on four rows. Shapes do not depend on the seed."""
    with _seeded(seed):
        return _ENTRIES[name].batch()

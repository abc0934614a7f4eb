"""What the tables share. Builders and batches draw from torch's generator, which callers seed."""

from collections.abc import Callable
from typing import NamedTuple

import torch

ROWS = 4
LENGTH = 12
VOCABULARY = 128
CLASSES = 10


class Entry(NamedTuple):
    kind: str
    build: Callable
    batch: Callable


def normal(*shape):
    return torch.randn(ROWS, *shape)


def integers(limit, *shape):
    return torch.randint(limit, (ROWS, *shape))


def padding_mask(length=LENGTH):
    """Right padding to the longest row, as a collator makes it."""
    lengths = torch.randint(length // 2, length, (ROWS,))
    lengths[torch.randint(ROWS, ())] = length
    return (torch.arange(length) < lengths[:, None]).long()

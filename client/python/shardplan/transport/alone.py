"""The transport of a program that has one device, and so needs no process group."""

from collections.abc import Sequence

import torch

from shardplan.layout import Position
from shardplan.transport import Transport, Wait
from shardplan.transport.move import Move


class Alone(Transport):
    is_simulated = False

    def __init__(self) -> None:
        self.position, self.bytes_sent = Position((1,), (0,)), 0.0

    def start(self, moves: Sequence[Move], tensors: Sequence[torch.Tensor]) -> Wait:
        """A group of one holds every element before a move and after it."""
        return lambda: [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]

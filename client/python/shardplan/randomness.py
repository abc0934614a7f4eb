"""Random generators, and keeping them alike on ranks that do the same work."""

from __future__ import annotations

import contextlib
import hashlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._python_dispatch import _disable_current_modes

from shardplan.transport.groups import broadcast_object, local_device

GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


def torch_generators(device: torch.device) -> list[torch.Generator]:
    if device.type == "cpu":
        return [torch.default_generator]
    own = torch.get_device_module(device).default_generators[device.index or 0]
    return [torch.default_generator, own]


def host_generators() -> list[Any]:
    """Those behind `random` and `numpy.random`."""
    return [random.random.__self__, np.random.mtrand._rand]  # type: ignore[attr-defined]


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """By a trace or a trial, which are about the model's own ops."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def get_state(generator: Any) -> Any:
    """Equal for equal states."""
    if isinstance(generator, torch.Generator):
        with unobserved():
            return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return _frozen(generator.get_state(legacy=False))
    return _frozen(generator.bit_generator.state)


def _frozen(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _frozen(value) for key, value in state.items()}
    return (state.tobytes(), state.dtype) if isinstance(state, np.ndarray) else state


def _thawed(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _thawed(value) for key, value in state.items()}
    return np.frombuffer(*state).copy() if isinstance(state, tuple) else state


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        with unobserved():
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(_thawed(state))
    else:
        generator.bit_generator.state = _thawed(state)


@contextlib.contextmanager
def restoring(generators: Sequence[Any]) -> Iterator[None]:
    states = list(map(get_state, generators))
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            set_state(generator, state)


def derive_seed(*parts: Any) -> int:
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


@contextlib.contextmanager
def seeded(generators: Sequence[torch.Generator], seed: int) -> Iterator[None]:
    """Draws from this seed, and leaves the generators as they were."""
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


@contextlib.contextmanager
def first_ranks_numbers(mesh: DeviceMesh, others: Sequence[Any]) -> Iterator[None]:
    """Every rank draws what the first would, as in the unsharded run. A generator that was seeded
    otherwise gets its own state back, since a data loader may count on that."""
    generators = [*torch_generators(local_device(mesh)), *host_generators(), *others]
    own = list(map(get_state, generators))
    pairs = zip(generators, own, broadcast_object(mesh, own), strict=True)
    differing = [(generator, first) for generator, ours, first in pairs if ours != first]
    with restoring([generator for generator, _ in differing]):
        for generator, state in differing:
            set_state(generator, state)
        yield


class SeedBackward(torch.autograd.Function):
    """Seeds the generators when backward comes to these tensors, until it ends."""

    @staticmethod
    def forward(ctx: Any, seed: int, *tensors: torch.Tensor) -> Any:
        ctx.seed, ctx.device = seed, tensors[0].device
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        seed_until_backward_ends(ctx.device, ctx.seed)
        return None, *grads


_seeded_backward = -1


def seed_until_backward_ends(device: torch.device, seed: int) -> None:
    global _seeded_backward
    generators = torch_generators(device)
    if _seeded_backward != torch._C._current_graph_task_id():
        _seeded_backward = torch._C._current_graph_task_id()
        stack = contextlib.ExitStack()
        stack.enter_context(restoring(generators))
        torch.autograd.Variable._execution_engine.queue_callback(stack.close)
    for generator in generators:
        generator.manual_seed(seed)

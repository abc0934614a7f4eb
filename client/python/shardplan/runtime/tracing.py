"""A runner under torch.compile.

Dynamo records one call, `run_in_graph`. AOTAutograd then traces the runner's instructions, forward
and backward, down to ops on local tensors. What it must not look into becomes an op of ours: the
start and the end of a transfer, which are effects and so keep their order on every rank, and an op
that is seeded by its shard.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._library.effects import EffectType
from torch._subclasses.fake_tensor import is_fake
from torch.distributed.tensor import DTensor

from shardplan.runtime.instructions import Compute
from shardplan.runtime.runner import Runner
from shardplan.runtime.saving import hooks_traced
from shardplan.transport import Transport, Wait
from shardplan.transport.move import Move, schedule

Tensors = list[torch.Tensor]

# A graph can hold only numbers, so it names Python objects by these.
_objects: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _number(held: Any) -> int:
    number = next(_numbers)
    _objects[number] = held
    return number


class TracedRunner(Runner):
    """`no_sync` holds nothing back here: a graph cannot keep gradients for a later call."""

    def __init__(self, eager: Runner, check: Callable[[], None]) -> None:
        super().__init__(eager.plan, _TracedTransport(eager.transport), eager.trace, None)
        self.eager, self.check = eager, check
        self.number = _number(self)
        self._seeded: dict[int, tuple[Compute, int]] = {}

    def link_versions(self, *_: Any) -> None:
        """The compiler does that."""

    def draw_seed(self) -> Any:
        return _draw_seed(self.number)

    def run_seeded(self, step: Compute, operands: Tensors, seed: Any) -> Sequence[torch.Tensor]:
        if id(step) not in self._seeded:
            self._seeded[id(step)] = step, _number(step)
        results: Tensors = _Seeded.apply(self._seeded[id(step)][1], seed, *operands)
        return results


@torch.compiler.allow_in_graph
def run_in_graph(number: int, state: Tensors, arguments: list[Any]) -> list[DTensor]:
    runner: TracedRunner = _objects[number]
    if any(isinstance(leaf, torch.Tensor) and is_fake(leaf) for leaf in (*state, *arguments)):
        with hooks_traced():
            _check(number)
            return runner.run(state, arguments)
    runner.check()
    return runner.eager.run(state, arguments)


@torch.library.custom_op("shardplan::check", mutates_args=())
def _check(number: int) -> None:
    """The compiler knows nothing of the capture's guard."""
    _objects[number].check()


_check.register_fake(lambda number: None)
_check.register_effect(EffectType.ORDERED)


# Transfers


class _Batch:
    """One place in a graph where moves start."""

    def __init__(self, transport: Transport, moves: Sequence[Move]) -> None:
        self.transport, self.moves = transport, moves
        self.wait: Wait = list


class _TracedTransport(Transport):
    def __init__(self, real: Transport) -> None:
        super().__init__(real.mesh)
        self._real = real
        self._batches: list[_Batch] = []

    def start(self, moves: Sequence[Move], tensors: Sequence[torch.Tensor]) -> Wait:
        self._batches.append(_Batch(self._real, tuple(moves)))
        number, sources = _number(self._batches[-1]), [tensor.detach() for tensor in tensors]
        _start(number, sources)
        # With the sources, or the compiler would reuse their memory while they are read.
        return lambda: _wait(number, sources)


@torch.library.custom_op("shardplan::start", mutates_args=())
def _start(number: int, sources: Tensors) -> None:
    batch = _objects[number]
    batch.wait = batch.transport.start(batch.moves, sources)


@torch.library.custom_op("shardplan::wait", mutates_args=())
def _wait(number: int, sources: Tensors) -> Tensors:
    batch = _objects[number]
    results, batch.wait = batch.wait(), list
    # An op's results may not share memory.
    return [result.clone() for result in results] if len(results) > 1 else results


@_wait.register_fake
def _(number: int, sources: Tensors) -> Tensors:
    batch = _objects[number]
    shapes = [schedule(move, batch.transport.position).target_shape for move in batch.moves]
    return [source.new_empty(shape) for source, shape in zip(sources, shapes, strict=True)]


_start.register_fake(lambda number, sources: None)
_start.register_effect(EffectType.ORDERED)
_wait.register_effect(EffectType.ORDERED)


# Random numbers


@torch.library.custom_op("shardplan::draw_seed", mutates_args=())
def _draw_seed(number: int) -> torch.Tensor:
    return torch.tensor(_objects[number].eager.draw_seed(), device="cpu")


_draw_seed.register_fake(lambda number: torch.empty((), dtype=torch.int64, device="cpu"))
_draw_seed.register_effect(EffectType.ORDERED)


def _call(number: int, seed: int | None, operands: Sequence[torch.Tensor]) -> Tensors:
    step: Compute = _objects[number]
    step.rank.seed = seed
    return list(step.op(operands))


def _fresh(tensors: Sequence[torch.Tensor]) -> Tensors:
    return [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors]


@torch.library.custom_op("shardplan::seeded", mutates_args=())
def _seeded(number: int, seed: torch.Tensor, operands: Tensors) -> Tensors:
    return _fresh(_call(number, int(seed), operands))


@torch.library.custom_op("shardplan::seeded_backward", mutates_args=())
def _seeded_backward(
    number: int, seed: torch.Tensor, operands: Tensors, wanted: list[int], grads: Tensors
) -> Tensors:
    """Draws the same numbers again."""
    with _autograd_inside_an_op():
        leaves = [t.detach().requires_grad_(index in wanted) for index, t in enumerate(operands)]
        results = _call(number, int(seed), leaves)
        pairs = [pair for pair in zip(results, grads, strict=True) if pair[0].requires_grad]
        outputs, cotangents = zip(*pairs, strict=True)
        inputs = [leaves[index] for index in wanted]
        return _fresh(torch.autograd.grad(outputs, inputs, cotangents, materialize_grads=True))


_seeded.register_fake(lambda number, seed, operands: _fresh(_call(number, None, operands)))
_seeded_backward.register_fake(
    lambda _, seed, given, wanted, grads: _fresh([given[i] for i in wanted])
)


@contextlib.contextmanager
def _autograd_inside_an_op() -> Iterator[None]:
    keys = torch._C.DispatchKey
    with contextlib.ExitStack() as stack:
        for key in (keys.AutogradFunctionality, keys.ADInplaceOrView):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(torch.enable_grad())
        yield


class _Seeded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, number: int, seed: torch.Tensor, *operands: torch.Tensor) -> Any:
        ctx.number = number
        ctx.save_for_backward(seed, *operands)
        return tuple(_seeded(number, seed, list(operands)))

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        seed, *operands = ctx.saved_tensors
        wanted = [index for index, needed in enumerate(ctx.needs_input_grad[2:]) if needed]
        found = _seeded_backward(ctx.number, seed, operands, wanted, list(grads))
        by_operand = dict(zip(wanted, found, strict=True))
        return None, None, *map(by_operand.get, range(len(operands)))

"""A sharded model under torch.compile. Dynamo traces `forward` here, so that keeps to what Dynamo
can follow. A call that a graph cannot hold, such as one with opaque parts, runs eagerly."""

from __future__ import annotations

import operator
from typing import Any

import torch

from shardplan import trees
from shardplan.calls import Caller, LocalCaller
from shardplan.capture.tape import TensorType
from shardplan.errors import ShardplanError
from shardplan.runtime.runner import Runner
from shardplan.runtime.tracing import TracedRunner, run_in_graph
from shardplan.state import Unset
from shardplan.variants import Call, Variant


class _Compiled:
    def __init__(self, caller: Caller, variant: Variant, execution: Any, call: Call) -> None:
        trace: Any = variant.capture.trace
        evaluate = trace.sizes.evaluator(call.shapes)
        self.is_tensor = [isinstance(leaf, TensorType) for leaf in trace.results]
        self.constants = [None if isinstance(x, TensorType) else evaluate(x) for x in trace.results]
        self.form = trace.result_form
        # A buffer may be replaced, so Dynamo looks each up. It cannot follow a fetcher.
        self.state = state = [fetch() for fetch in execution.fetchers]
        buffers = {id(h.tensor): h.places[0] for h in variant.capture.state if not h.is_parameter}
        self.places = [buffers.get(id(tensor)) for tensor in state]
        fixed = [
            (f, t) for f, t in zip(execution.fetchers, state, strict=True) if id(t) not in buffers
        ]

        def check() -> None:
            caller.latest_plan = execution.plan
            cell = variant.capture.guard.broken()
            if cell is not None or any(fetch() is not tensor for fetch, tensor in fixed):
                what = cell.label if cell else "a tensor attribute"
                raise ShardplanError(
                    f"{what} has changed since the model was compiled; call torch.compiler.reset()"
                )

        self.runner = TracedRunner(execution.runner, check)
        self.number = self.runner.number


class Compilation:
    def __init__(self, caller: Caller, unset: Unset) -> None:
        self._caller, self._unset = caller, unset
        self._members = list(caller.variants.planner.subject.model.modules())
        self._parameters = list(self._members[0].parameters())
        self._is_local = isinstance(caller, LocalCaller)
        self._device_type = caller.variants.planner.subject.device.type
        self._form = caller.whole_batches.form
        self._compiled: list[_Compiled] = []

    def forward(self, module: Any, args: Any, kwargs: Any) -> Any:
        number = -1
        if not self._is_local:
            leaves, form = self._caller.signature.flatten(args, kwargs, strict=True)
            # Dynamo compiles again when one of these changes.
            key = (
                tuple([member.training for member in self._members]),
                tuple([parameter.requires_grad for parameter in self._parameters]),
                torch.is_grad_enabled(),
                torch.is_autocast_enabled(self._device_type),
                torch.get_autocast_dtype(self._device_type),
                tuple(
                    [
                        tuple(map(operator.index, x.shape))
                        for x in leaves
                        if isinstance(x, torch.Tensor)
                    ]
                ),
            )
            number = self._prepare(key, *leaves) if form == self._form else -1
        if number < 0:
            return _call_eagerly(module, args, kwargs)
        compiled = self._compiled[number]
        state = [
            tensor if place is None else dict.__getitem__(place[0], place[1])
            for tensor, place in zip(compiled.state, compiled.places)  # noqa: B905
        ]
        tensors = iter(run_in_graph(compiled.number, state, leaves))
        pairs = zip(compiled.is_tensor, compiled.constants)  # noqa: B905
        return trees.unflatten(
            [next(tensors) if is_tensor else x for is_tensor, x in pairs], compiled.form
        )

    @torch.compiler.assume_constant_result
    def _prepare(self, key: Any, *leaves: Any) -> int:
        """Runs once for each compilation, on the real arguments."""
        caller = self._caller
        self._unset.require_loaded(self._members[0])
        caller.board.call += 1
        call = caller.call_of(*trees.unflatten(leaves, self._form))
        caller.check(call)
        variant, execution = caller.prepare(call)
        if not isinstance(execution.runner, Runner) or not execution.runner.can_be_compiled:
            return -1
        self._compiled.append(_Compiled(caller, variant, execution, call))
        return len(self._compiled) - 1


@torch.compiler.disable(
    reason="shardplan runs this call eagerly: see 'torch.compile' in its manual"
)
def _call_eagerly(module: Any, args: Any, kwargs: Any) -> Any:
    return module._call_eagerly(args, kwargs)

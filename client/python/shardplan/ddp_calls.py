"""batch="ddp": local batches, joined only where that gives the numbers of DDP."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from shardplan.agreement import Board
from shardplan.calls import LocalCaller
from shardplan.capture import Capture
from shardplan.capture.sizes import Shapes
from shardplan.capture.subject import shapes_of
from shardplan.capture.tape import Source
from shardplan.capture.tracer import Trace
from shardplan.local_batches import LocalBatches, LocalCall
from shardplan.local_results import objection
from shardplan.rank_scalars import RankScalars, has_batch_statistics
from shardplan.runtime import eager_calls
from shardplan.runtime.eager import EagerRunner
from shardplan.runtime.runner import Runner
from shardplan.signature import Signature
from shardplan.state import broadcast_values
from shardplan.tape_axes import Unjoinable
from shardplan.variants import Call, Miss, Variant, Variants, whole_of

_HINT = ' (batch="local" would take that over the whole batch)'


class DdpCaller(LocalCaller):
    """A scalar result is the rank's own, or the mean of all ranks' own."""

    def __init__(
        self, variants: Variants, signature: Signature, board: Board, batches: LocalBatches
    ) -> None:
        super().__init__(variants, signature, board, batches)
        variants.objection = self._objection  # type: ignore[assignment]
        self._scalars: weakref.WeakKeyDictionary[Variant, RankScalars] = weakref.WeakKeyDictionary()
        # The mean of the ranks' scalars will not do.
        self.wants_own_scalars = False
        self._runs_tail = False

    @staticmethod
    def beside(caller: LocalCaller) -> DdpCaller:
        """For the same sharded model."""
        variants = caller.variants.copy_for(caller.variants.planner.subject)
        made = DdpCaller(variants, caller.signature, caller.board, caller.batches)
        made.latest_plan, made.whole_batches = caller.latest_plan, caller.whole_batches
        made.cutter = caller.cutter
        return made

    def call_of(self, args: Any, kwargs: Any) -> LocalCall:
        call = super().call_of(args, kwargs)
        call.obstacle = call.obstacle or call.padding_problem
        return call

    def _objection(self, made: Capture, call: LocalCall) -> str | None:
        if made.whole is not None:
            return None if made.whole.habits.runs_apart else made.whole.reason
        if reason := objection(made, call):
            return reason
        try:
            return self._choose(RankScalars(made, call), call) or None
        except Unjoinable as error:
            return f"{error}{_HINT}"

    def _choose(self, scalars: RankScalars, call: LocalCall) -> str:
        """Between the plan's scalars and their tail. Returns why neither will do, if so."""

        def whole(source: Source) -> torch.Tensor:
            tensor = call.leaves[source.place] if source.fetch is None else source.fetch()
            return whole_of(tensor, self.variants.transport)

        if self.wants_own_scalars and scalars.has_scalars:
            reason = "each rank's own loss is needed"
        elif reason := scalars.obstacle(call, whole):
            reason += _HINT
        self._runs_tail = bool(reason)
        return "" if reason and scalars.tail.admits(call.own_shapes) else reason

    def _scalars_of(self, variant: Variant, call: LocalCall) -> RankScalars:
        if variant not in self._scalars:
            self._scalars[variant] = RankScalars(variant.capture, call)
        return self._scalars[variant]

    def find(self, call: Any) -> Variant | Miss:
        found = super().find(call)
        if isinstance(found, Miss) or call.obstacle or found.capture.trace is None:
            return found
        if not (reason := self._choose(self._scalars_of(found, call), call)):
            return found
        if call.dynamic.keys() <= found.capture.example.dynamic.keys():
            call.obstacle = reason
        else:
            # A capture that leaves the length open may have a tail for shorter rows.
            call.variants -= {found.number}
        return self.find(call)

    def warn_of(self, variant: Variant, call: LocalCall) -> None:
        pass

    def shapes_behind_numbers(self, trace: Trace, call: Call) -> Shapes:
        return shapes_of(call.own_leaves)

    def run_eagerly(self, runner: EagerRunner, call: Any) -> Any:
        norms = filter(has_batch_statistics, self.variants.planner.subject.model.modules())
        # As DDP does before each forward. An earlier call's backward must not see a write.
        statistics = [buffer.data for norm in norms for buffer in norm.buffers()]
        broadcast_values(statistics, self.variants.transport.mesh)
        return eager_calls.run_alone(runner, call.own_leaves, call.form)

    def run_plan(self, variant: Variant, runner: Runner, state: Any, call: Any) -> Sequence[Any]:
        results = list(super().run_plan(variant, runner, state, call))
        scalars = self._scalars_of(variant, call)
        if self._runs_tail:
            with torch.set_grad_enabled(self.trains):
                return scalars.tail.with_own_scalars(results, call.own_leaves)
        for place in scalars.sums:
            results[place] = results[place] / len(call.counts)
        return results

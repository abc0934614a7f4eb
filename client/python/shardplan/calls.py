"""One call of a sharded model: finds or makes its capture and plan, and runs it."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from shardplan import trees
from shardplan.agreement import Board
from shardplan.capture import Capture
from shardplan.capture.sizes import Dynamic, Shapes
from shardplan.capture.subject import Subject, shapes_of
from shardplan.capture.tape import TensorType
from shardplan.capture.tracer import Trace
from shardplan.errors import InputError
from shardplan.local_batches import LocalBatches, LocalCall
from shardplan.local_results import Cut, cuts_of, objection, warn_of_summed_loss
from shardplan.padding import adds_its_mask, check_padding
from shardplan.plans import Plan
from shardplan.runtime import eager_calls
from shardplan.runtime.eager import EagerRunner
from shardplan.runtime.opaque import Outgrown
from shardplan.runtime.rows import Handover, OwnRows
from shardplan.runtime.runner import Runner
from shardplan.signature import Signature, WholeBatches
from shardplan.tape_axes import Unjoinable
from shardplan.v1 import plan_pb2
from shardplan.variants import Call, Execution, Miss, Variant, Variants

if TYPE_CHECKING:
    from shardplan.stepping.batches import Cutter

_KEPT_CUTS = 1024


class Caller:
    """For batch="global"."""

    def __init__(self, variants: Variants, signature: Signature, board: Board) -> None:
        self.variants, self.signature, self.board = variants, signature, board
        self.latest_plan: Plan
        self.whole_batches: WholeBatches
        self.cutter: Cutter
        self.dynamic: Dynamic = {}

    def copy_for(self, subject: Subject) -> Caller:
        twin = copy.copy(self)
        twin.variants = self.variants.copy_for(subject)
        return twin

    def call_of(self, args: Any, kwargs: Any) -> Call:
        leaves, form = self.signature.flatten(args, kwargs, strict=True)
        return Call(leaves, form, lambda: self.signature.names(form), self.dynamic)

    def __call__(self, args: Any, kwargs: Any) -> Any:
        self.board.call += 1
        call = self.call_of(args, kwargs)
        self.check(call)
        while True:
            variant, execution = self.prepare(call)
            self.latest_plan = execution.plan
            try:
                return self._run(variant, execution, call)
            except Outgrown as outgrown:
                if not outgrown.may_restart:
                    raise
                self.variants.outgrow(variant, outgrown.part, outgrown.what)
                self.board.call += 1

    def check(self, call: Call) -> None:
        self.require_one_batch(call)
        self.whole_batches.check(call.leaves, call.form)

    def require_one_batch(self, call: Call) -> None:
        unread = self.whole_batches.unread
        read = [None if place in unread else leaf for place, leaf in enumerate(call.leaves)]
        self.board.require_one_batch(read, call.names)

    def find(self, call: Call) -> Variant | Miss:
        return self.variants.find(call)

    def prepare(self, call: Call) -> tuple[Variant, Execution]:
        variants = self.variants
        with torch.set_grad_enabled(self.trains):
            found = self.find(call)
            execution = variants.planned(found, call) if isinstance(found, Variant) else None
            if isinstance(found, Variant) and execution is not None:
                self.board.go_on()
                return found, execution
            self._meet(found.why if isinstance(found, Miss) else "the sizes have changed")
            if isinstance(found, Variant):
                return found, variants.plan_again(found, call)
            variant, plan = variants.add(call, found)
            return variant, variants.execute_by(variant, plan, call)

    def _meet(self, why: str) -> None:
        if self.variants.stage is None:
            self.board.meet(why)
            return
        # Stages that went on are waiting for this one.
        with self.variants.stage.failing_together():
            try:
                self.board.meet(why)
            except InputError as error:
                raise InputError(
                    f"{error}. A pipeline's parameters() lists only this stage's; change one by "
                    "its attribute, which every rank has"
                ) from None

    @property
    def trains(self) -> bool:
        return torch.is_grad_enabled() and not self.variants.planner.request.options.inference

    def _run(self, variant: Variant, execution: Execution, call: Call) -> Any:
        runner, trace = execution.runner, variant.capture.trace
        if isinstance(runner, EagerRunner) or trace is None:
            assert isinstance(runner, EagerRunner)
            self.variants.held.flush()
            return self.run_eagerly(runner, call)
        assert isinstance(runner, Runner)
        tensors = self.run_plan(variant, runner, [fetch() for fetch in execution.fetchers], call)
        variant.require_unchanged()
        given, evaluate = (
            iter(tensors),
            trace.sizes.evaluator(self.shapes_behind_numbers(trace, call)),
        )
        leaves = [next(given) if isinstance(x, TensorType) else evaluate(x) for x in trace.results]
        return trees.unflatten(leaves, trace.result_form)

    def shapes_behind_numbers(self, trace: Trace, call: Call) -> Shapes:
        """Those of the arguments, for sizes that are among the results."""
        return call.shapes

    def run_eagerly(self, runner: EagerRunner, call: Call) -> Any:
        return eager_calls.run_whole_batch(runner, self.variants.transport, call.leaves, call.form)

    def run_plan(self, variant: Variant, runner: Runner, state: Any, call: Call) -> Sequence[Any]:
        return runner.run(state, call.leaves)


def _objection(options: plan_pb2.PlanOptions, made: Capture, call: Any) -> str | None:
    """A pipeline's step hands out only its loss, and `evaluate` names a result that it cannot."""
    return objection(made, call, cuts_results=options.pipeline in ("", "never"))


class LocalCaller(Caller):
    """For batch="local"."""

    def __init__(
        self, variants: Variants, signature: Signature, board: Board, batches: LocalBatches
    ) -> None:
        super().__init__(variants, signature, board)
        self.batches = batches
        variants.objection = functools.partial(_objection, variants.planner.request.options)
        self._cuts: weakref.WeakKeyDictionary[Variant, dict[Any, list[Cut] | str]] = (
            weakref.WeakKeyDictionary()
        )
        self._seen: weakref.WeakSet[Variant] = weakref.WeakSet()
        self._may_be_padded: weakref.WeakSet[Variant] = weakref.WeakSet()
        self._adds_mask: weakref.WeakKeyDictionary[Variant, bool] = weakref.WeakKeyDictionary()

    def call_of(self, args: Any, kwargs: Any) -> LocalCall:
        with torch.set_grad_enabled(self.trains):
            holding = [v for v in self.variants.known if v.state_miss() is None]
        return self.batches.join(
            args, kwargs, {v.number: v.capture.read_only_print() for v in holding}
        )

    def check(self, call: Call) -> None:
        pass

    def find(self, call: Any) -> Variant | Miss:
        found = self.variants.find(call, call.variants)
        if isinstance(found, Miss) or call.obstacle:
            return found
        whole = found.capture.whole
        if whole is not None and call.is_padded and not whole.habits.runs_apart:
            call.obstacle = "the ranks' rows have different lengths"
        elif whole is None and self.variants.stage is not None:
            call.obstacle = self._padding_problem(found, call)
        elif whole is None and isinstance(cuts := self.cuts_for(found, call), str):
            call.obstacle = cuts
        return self.find(call) if call.obstacle else found

    def prepare(self, call: Any) -> tuple[Variant, Execution]:
        variant, execution = super().prepare(call)
        whole = variant.capture.whole
        if whole is not None and call.is_padded and not whole.habits.runs_apart:
            self.board.call += 1
            call.variants |= {variant.number}
            return self.prepare(call)
        if whole is None and self._shows_padding(variant, call):
            self.board.call += 1
            call.obstacle = "its attention would see the padding after rows that begin with padding"
            return self.prepare(call)
        if whole is None and call.padding_problem:
            raise InputError(call.padding_problem)
        if variant not in self._seen:
            self._seen.add(variant)
            self.warn_of(variant, call)
        return variant, execution

    def _shows_padding(self, variant: Variant, call: LocalCall) -> bool:
        if not call.has_default_padding:
            return False
        if variant not in self._adds_mask:
            self._adds_mask[variant] = adds_its_mask(variant.capture, call)
        return self._adds_mask[variant] and self.batches.is_padded_on_the_left(call)

    def warn_of(self, variant: Variant, call: LocalCall) -> None:
        warn_of_summed_loss(variant.capture, call)

    def cuts_for(self, variant: Variant, call: LocalCall) -> list[Cut] | str:
        known, key = self._cuts.setdefault(variant, {}), (call.shapes, call.own_shapes)
        if key not in known:
            if len(known) > _KEPT_CUTS:
                known.clear()
            try:
                with torch.set_grad_enabled(self.trains):
                    problem = self._padding_problem(variant, call)
                    known[key] = problem or cuts_of(variant.capture, call)
            except Unjoinable as reason:
                known[key] = str(reason)
        return known[key]

    def _padding_problem(self, variant: Variant, call: LocalCall) -> str:
        if call.has_default_padding and variant not in self._may_be_padded:
            try:
                check_padding(variant.capture, call)
            except Unjoinable as reason:
                return str(reason)
            self._may_be_padded.add(variant)
        return ""

    def shapes_behind_numbers(self, trace: Trace, call: Call) -> Shapes:
        """A count goes with the scalars, if there are any, and else with the rank's rows."""
        has_scalars = any(isinstance(x, TensorType) and not x.shape for x in trace.results)
        return call.shapes if has_scalars else shapes_of(call.own_leaves)

    def run_eagerly(self, runner: EagerRunner, call: Any) -> Any:
        exchange, leaves = self.batches.exchange, call.own_leaves
        if runner.whole.habits.runs_apart:
            return eager_calls.run_own_rows(
                runner, exchange, leaves, call.form, call.counts[exchange.own]
            )
        return eager_calls.run_joined_rows(
            runner, exchange, leaves, call.form, call.has_rows, call.counts
        )

    def run_plan(self, variant: Variant, runner: Runner, state: Any, call: Any) -> Sequence[Any]:
        cuts, exchange = self.cuts_for(variant, call), self.batches.exchange
        assert not isinstance(cuts, str)
        outcomes, _, flow = runner.run_locally(state, call.leaves)
        handovers = [
            Handover(outcome, cut.row_dim, [count * cut.per_row for count in call.counts])
            for outcome, cut in zip(outcomes, cuts, strict=False)
        ]
        announce = functools.partial(runner.keep_unreached_out, flow)
        locals_ = [handover.outcome.local for handover in handovers]
        results = list(OwnRows.apply(exchange, handovers, announce, *locals_))
        return self.unpadded(results, cuts, call)

    def unpadded(self, results: list[Any], cuts: list[Cut], call: LocalCall) -> list[Any]:
        own = shapes_of(call.own_leaves)
        for index, cut in enumerate(cuts):
            for dim, size in enumerate(cut.unpadded[own]):
                if dim != cut.row_dim and size != results[index].shape[dim]:
                    results[index] = results[index].narrow(dim, 0, size).clone()
        return results

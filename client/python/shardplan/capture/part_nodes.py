"""Puts opaque parts on the tape, and finds the state that they must not share with the graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from shardplan import trees
from shardplan.capture.failures import Untraceable, common_scope
from shardplan.capture.guard import Cell
from shardplan.capture.interception import suspended
from shardplan.capture.part import FUNCTION_NODE, MODULE_NODE, Autocast, Opacity, Part
from shardplan.capture.probe import Argument, Probe
from shardplan.capture.recorder import Recorder
from shardplan.capture.sizes import Sizes
from shardplan.capture.subject import Subject
from shardplan.capture.tape import Replay, Storage, TensorType, Value
from shardplan.capture.traced import Traced
from shardplan.capture.watch import Watch

Cells = dict[tuple[int, Any], Cell]


class PartNodes:
    def __init__(
        self, subject: Subject, opacity: Opacity, sizes: Sizes, recorder: Recorder, watch: Watch
    ) -> None:
        self.anchors: list[Value] = []
        self._subject, self._opacity, self._sizes = subject, opacity, sizes
        self._recorder, self._watch = recorder, watch
        self._probes: list[tuple[Part, Probe]] = []

    def add(
        self,
        label: str,
        reason: str,
        function: Callable[..., Any],
        arguments: tuple[Any, dict[str, Any]],
        module: nn.Module | None = None,
    ) -> Any:
        """Returns what the call would."""
        recorder, subject = self._recorder, self._subject
        with suspended(self._watch):
            leaves, form = trees.flatten(arguments)
            leaves = [recorder.traced(x) if isinstance(x, torch.Tensor) else x for x in leaves]
            tensors = [leaf for leaf in leaves if isinstance(leaf, Traced)]
            own = subject.state_under(module) if module is not None else []
            part = Part(
                label=label,
                reason=reason,
                scope=self._watch.scope,
                is_module=module is not None,
                function=function,
                arguments=[x._value.type if isinstance(x, Traced) else x for x in leaves],
                form=form,
                parameters=[held.tensor for held in own if held.is_parameter],
                autocast=Autocast.now(subject.device.type),
                has_aliases=subject.has_aliases,
            )
            for member in part.members:
                self._watch.touch(member, "training")
            probe = self._probe(part, tensors)
            operands = [*tensors, *map(recorder.traced, part.parameters)]
            returned = iter(self._add_node(part, operands, hides_views=probe.returns_view))
        behaviour = part.behaviour
        leaves = [next(returned) if isinstance(x, TensorType) else x for x in behaviour.results]
        for index in behaviour.written_arguments:
            storage = tensors[index]._value.storage
            storage.has_hidden_view = False
            tensors[index].copy_(next(returned))
            storage.has_hidden_view = probe.returns_view
        return trees.unflatten(leaves, behaviour.result_form)

    def cells_to_guard(self) -> Cells:
        """A part's buffers are its own business. Whether it may split its rows can depend on all
        else that it reads."""
        own = {id(member._buffers) for part, _ in self._probes for member in part.members}
        named = self._watch.named_buffers
        cells = {k: c for k, c in self._watch.cells.items() if k[0] not in own or k in named}
        for part, probe in self._probes:
            if any(part.behaviour.has_rows):
                changed = probe.findings.changed
                cells |= {k: c for k, c in probe.findings.unchanged.items() if k not in changed}
        return cells

    def conflicts(self, cells: Cells) -> Iterator[Untraceable]:
        """The graph has its own copy of what it reads, and writes only when forward ends."""
        lent = self._recorder.lent
        for part, probe in self._probes:
            for cell in (cells[key] for key in probe.findings.changed if key in cells):
                reason = f"it reads {cell.label}, which {part.label} changes"
                yield Untraceable(reason, common_scope(cell.scope, part.scope))
            own = self._subject.state_under(part.scope[-1]) if part.is_module else []
            used = {id(held.tensor) for held in own} | probe.findings.read
            for key in (used | probe.written_state) & lent.keys():
                value = lent[key]._value
                is_stale = key in probe.written_state and self._others_read(value.storage, part)
                if is_stale or value.storage.is_written:
                    reason = f"it shares '{value.name}' with {part.label}, and one writes it"
                    yield Untraceable(reason, part.scope)

    def _others_read(self, storage: Storage, part: Part) -> bool:
        others = (node for node in self._recorder.tape.nodes if node.op is not part)
        return any(operand.storage is storage for node in others for operand in node.operands())

    def _probe(self, part: Part, tensors: list[Traced]) -> Probe:
        probe = Probe(self._subject, self._sizes, part, list(map(self._argument, tensors)))
        opacity = self._opacity
        path = self._subject.paths[id(part.scope[-1])] if part.is_module else ""
        probe.findings.has_other_effects = path in opacity.with_effects
        declared = opacity.declared.get(path) if path else None
        try:
            with torch.autocast(part.autocast.device_type, enabled=False):
                part.behaviour = probe.behaviour(declared=declared, local=opacity.has_local_batches)
        except Untraceable as failure:
            failure.reason = f"{part.label} cannot run alone ({failure.reason}), and {part.reason}"
            failure.scope = part.scope
            raise
        self._probes.append((part, probe))
        return probe

    def _argument(self, tensor: Traced) -> Argument:
        value, real = tensor._value, None
        from_arguments = value.storage.from_arguments
        is_noise = value.type.dtype.is_floating_point and from_arguments
        replay = None if is_noise else Replay(self._recorder.tape, [value])
        if replay is not None and replay.is_repeatable:
            # A size that the data decides has no value to replay with.
            with contextlib.suppress(TypeError):
                found = replay.run(self._recorder.whole, self._sizes.evaluator(self._sizes.example))
                real = found[0] if found else None
        return Argument(value.type, tensor._needs_grad, from_arguments, real)

    def _add_node(self, part: Part, operands: list[Traced], hides_views: bool) -> list[Traced]:
        recorder, written = self._recorder, part.behaviour.written_arguments
        name = MODULE_NODE if part.is_module else FUNCTION_NODE
        node = recorder.add_node(name, part, (operands,), {})
        kinds = [*part.result_types, *(part.argument_types[index] for index in written)]
        if part.has_anchor:
            kinds.append(TensorType.dense((1,), torch.float32, self._subject.device))
        is_trained = torch.is_grad_enabled() and any(operand._needs_grad for operand in operands)
        from_arguments = any(operand._value.storage.from_arguments for operand in operands)
        results = []
        for kind in kinds:
            needs_grad = is_trained and (kind.dtype.is_floating_point or kind.dtype.is_complex)
            storage = Storage(None, from_arguments, needs_grad, has_hidden_view=hides_views)
            name = node.name if len(kinds) == 1 else recorder.tape.name("getitem")
            node.results.append(value := Value(name, kind, storage, node))
            results.append(recorder.make(value, needs_grad))
        for operand in operands if hides_views else ():
            operand._value.storage.has_hidden_view = True
        if part.has_anchor:
            self.anchors.append(results[-1]._value)
        return results

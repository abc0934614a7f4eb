"""Runs a whole model eagerly, as FSDP would: its parameters are gathered a unit at a time, when
forward asks for one, and again when backward needs it."""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from shardplan.capture.subject import Subject
from shardplan.capture.whole import WholeModel
from shardplan.copying import storage_of
from shardplan.host_operands import host_operands
from shardplan.layout import Layout
from shardplan.lending import (
    Lender,
    LendingToOps,
    in_backward,
    lending,
    lent_outright,
    local_of,
    recomputing_lenders,
    with_marks,
)
from shardplan.runtime.boundary import layout_of, like_stored, refuse_second_order
from shardplan.runtime.opaque import store_written
from shardplan.runtime.requests import OtherRankFailed, Request, Requests
from shardplan.runtime.saving import Saved, keep, unpack
from shardplan.runtime.versions import modified_in_place
from shardplan.transport import Transfer, Transport
from shardplan.transport.move import Move
from shardplan.v1 import plan_pb2

# The unit in use, and the one before it.
_LIVE_UNITS = 2
# A request has room for at least this many.
_MOST_NUMBERS = 8
Grads = Sequence[torch.Tensor | None]


class EagerRunner(Lender):
    """With local batches, ranks may take different paths, and gradients are averaged over them.
    Otherwise all ranks do the same work, and each keeps its part of the gradients."""

    def __init__(
        self,
        plan: plan_pb2.Plan,
        transport: Transport,
        subject: Subject,
        whole: WholeModel,
        *,
        is_local: bool,
    ) -> None:
        self.plan, self.whole, self._transport, self._subject = plan, whole, transport, subject
        self._is_local = is_local
        self._units = [[held.tensor for held in unit.members] for unit in whole.units]
        self._places = {
            id(t): (u, i) for u, unit in enumerate(self._units) for i, t in enumerate(unit)
        }
        self._layouts = [[layout_of(t, transport.mesh) for t in unit] for unit in self._units]
        self._buffers = {key for key, held in subject.state.items() if not held.is_parameter}
        self._requests = Requests(transport, max([_MOST_NUMBERS, *map(len, self._units)]))
        self._live: collections.OrderedDict[int, Sequence[torch.Tensor]] = collections.OrderedDict()
        self._again: collections.OrderedDict[int, Sequence[torch.Tensor]] = (
            collections.OrderedDict()
        )
        # By unit: this forward's loans, and how many held them before forward did.
        self._lent: dict[int, tuple[list[torch.Tensor], list[int]]] = {}
        self._by_storage: dict[StorageWeakRef, tuple[int, int, int]] = {}
        self._in_forward = self._will_finish = self._trains = False
        self.calls = 0

    def forward(self, arguments: Any, method: Any = None) -> tuple[Any, torch.Tensor]:
        """The result, and a token that its tensors must depend on. With local batches, the caller
        must then `meet` the other ranks. `method` is one of the model's, to run in its place."""
        options, subject, is_bare = self.plan.options, self._subject, self.whole.habits.is_bare
        with contextlib.ExitStack() as stack:
            if options.inference:
                stack.enter_context(torch.no_grad())
            if options.compute_dtype:
                dtype = getattr(torch, options.compute_dtype)
                # Its cache would keep every frozen unit.
                stack.enter_context(torch.autocast(subject.device.type, dtype, cache_enabled=False))
            self._trains = torch.is_grad_enabled()
            if self._trains:
                recomputing_lenders.add(self)
            if self._trains and not is_bare:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, unpack))
            stack.enter_context(host_operands())
            if subject.has_aliases:
                stack.enter_context(LendingToOps(self))
            self._in_forward, self._will_finish = True, False
            self.calls += 1
            self._again.clear()
            token = torch.empty(0, device=subject.device, requires_grad=self._is_local)
            token = _Leave.apply(self, token)
            try:
                with lent_outright(subject.model, self) if is_bare else lending(self):
                    result = (method or subject.model)(*arguments[0], **arguments[1])
            except BaseException as error:
                if self._is_local and not isinstance(error, OtherRankFailed):
                    self._requests.exchange(Request.FAILED)
                raise
            finally:
                self._release(keep=0)
                self._in_forward = False
        return result, token

    def lend(self, stored: torch.Tensor) -> torch.Tensor:
        if id(stored) not in self._places:
            return local_of(stored) if id(stored) in self._buffers else stored
        if not self._in_forward and not self._will_finish:
            return stored
        unit, index = self._places[id(stored)]
        if unit not in self._live:
            self._release(keep=_LIVE_UNITS - 1)
            self._live[unit] = self._loans_of(unit)
        self._live.move_to_end(unit)
        return self._live[unit][index]

    def _loans_of(self, unit: int) -> list[torch.Tensor]:
        if unit in self._lent:
            # Other ranks may have let theirs go.
            self.gather(unit)
            return self._lent[unit][0]
        with torch.set_grad_enabled(self._trains or in_backward()):
            loans = list(
                map(with_marks, _Lend.apply(self, unit, *self._units[unit]), self._units[unit])
            )
        if self._in_forward:
            self._lent[unit] = loans, _holders_of(loans)
        return loans

    def begin_backward(self) -> None:
        if not self._in_forward and not self._will_finish:
            self._will_finish = True
            torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)

    def meet(self, point: int = 0, numbers: Sequence[float] = ()) -> torch.Tensor:
        """With local batches: waits for all ranks at this point, and returns their numbers."""
        return self._requests.meet(point, numbers, self._serve)

    # Units

    def gather(self, unit: int) -> list[torch.Tensor]:
        if not self._is_local:
            return self._gather(unit)
        table = self._requests.exchange(Request.GATHER, unit)
        gathered: list[torch.Tensor] = self._serve(table, (Request.GATHER, unit))
        return gathered

    def reduce(self, unit: int, grads: Grads) -> Grads:
        self.begin_backward()
        self._again.pop(unit, None)
        if not self._is_local:
            return self._reduce(unit, grads)
        table = self._requests.exchange(Request.REDUCE, unit, [grad is not None for grad in grads])
        reduced: Grads = self._serve(table, (Request.REDUCE, unit), grads)
        return reduced

    def _gather(self, unit: int) -> list[torch.Tensor]:
        routes, shards = [], []
        for stored, layout in zip(self._units[unit], self._layouts[unit], strict=True):
            axes, whole = tuple(sorted(layout.split_axes)), Layout.whole(stored.dim())
            move = Move(plan_pb2.Step.GATHER, axes, tuple(stored.shape), layout, whole)
            routes.append([move] if axes else [])
            shards.append(local_of(stored).detach().to(self._subject.dtype_of(stored)))
        return Transfer(self._transport, routes, shards).finish()

    def _reduce(self, unit: int, grads: Grads) -> Grads:
        transport, ranks = self._transport, self._transport.mesh.size()
        given = [(i, grad.to_dense()) for i, grad in enumerate(grads) if grad is not None]
        layouts, stored = self._layouts[unit], self._units[unit]
        if self._is_local:
            name = self.plan.options.reduce_dtype
            shares = [
                (grad.to(getattr(torch, name)) if name else grad) / ranks for _, grad in given
            ]
            routes = [self._reduction(layouts[i], tuple(grad.shape)) for i, grad in given]
            parts = Transfer(transport, routes, shares).finish()
        else:
            parts = [layouts[i].shard(grad, transport.position) for i, grad in given]
            parts = [part.clone(memory_format=torch.contiguous_format) for part in parts]
        found = {i: like_stored(stored[i], part) for (i, _), part in zip(given, parts, strict=True)}
        return list(map(found.get, range(len(grads))))

    def _reduction(self, layout: Layout, shape: tuple[int, ...]) -> list[Move]:
        mesh = self._transport.mesh.shape
        split = tuple(sorted(layout.split_axes))
        rest = tuple(axis for axis, size in enumerate(mesh) if size > 1 and axis not in split)
        summed = Layout(((),) * len(shape), tuple((axis, "sum") for axis in sorted(split + rest)))
        scattered = Layout(layout.dims, tuple((axis, "sum") for axis in rest))
        moves = (
            [Move(plan_pb2.Step.REDUCE_SCATTER, split, shape, summed, scattered)] if split else []
        )
        return moves + (
            [Move(plan_pb2.Step.ALL_REDUCE, rest, shape, scattered, layout)] if rest else []
        )

    def _release(self, keep: int) -> None:
        while len(self._live) > keep:
            self._live.popitem(last=False)
        for unit in [unit for unit in self._lent if unit not in self._live]:
            loans, holders = self._lent[unit]
            # Forward may still write to what it holds, as a list of all parameters.
            if keep and any(map(operator.gt, _holders_of(loans), holders)):
                continue
            del self._lent[unit]
            # A write through .data leaves no mark, and a shard is cheap to copy.
            for stored, loan in zip(self._units[unit], loans, strict=True):
                store_written(stored, loan, self._transport.position)
        if not keep:
            self._by_storage.clear()

    def _end_backward(self) -> None:
        if self._is_local:
            self.meet()
        self._release(keep=0)
        self._again.clear()
        self._will_finish = False

    # What backward saves

    def track(self, unit: int, gathered: Sequence[torch.Tensor]) -> None:
        for index, (tensor, stored) in enumerate(zip(gathered, self._units[unit], strict=True)):
            if tensor.numel() and tensor.data_ptr() != local_of(stored).data_ptr():
                offset = int(tensor.storage_offset())
                self._by_storage[StorageWeakRef(tensor.untyped_storage())] = unit, index, offset

    @lending(None)
    def _pack(self, tensor: torch.Tensor) -> Saved:
        is_dense = tensor.layout == torch.strided and type(tensor) is torch.Tensor
        found = self._by_storage.get(StorageWeakRef(tensor.untyped_storage())) if is_dense else None
        if found is None:
            return keep(tensor)
        unit, index, base = found
        stored = self._units[unit][index]
        if tensor.dtype != self._subject.dtype_of(stored):
            return keep(tensor)
        view = tensor.shape, tensor.stride(), int(tensor.storage_offset()) - base
        return functools.partial(self._gather_again, unit, index, stored._version, *view)

    def _gather_again(
        self, unit: int, index: int, version: int, shape: Any, strides: Any, offset: int
    ) -> torch.Tensor:
        if self._units[unit][index]._version != version:
            raise modified_in_place(f"the parameter '{self.whole.units[unit].members[index].name}'")
        self.begin_backward()
        if unit not in self._again:
            while len(self._again) >= _LIVE_UNITS:
                self._again.popitem(last=False)
            self._again[unit] = self.gather(unit)
        gathered = self._again[unit][index]
        return gathered.as_strided(shape, strides, gathered.storage_offset() + offset)

    # Requests

    def _serve(self, table: torch.Tensor, own: Any = None, grads: Grads = ()) -> Any:
        """Takes part in what any rank asks for, and returns the answer to this rank's request."""
        answer = None
        for request, unit in sorted({(int(row[0]), int(row[1])) for row in table[:, :2].tolist()}):
            is_own = (request, unit) == own
            if request == Request.GATHER:
                gathered = self._gather(unit)
                answer = gathered if is_own else answer
            elif request == Request.REDUCE:
                stored = self._units[unit]
                askers = table[(table[:, 0] == request) & (table[:, 1] == unit)]
                needed = askers[:, 2 : 2 + len(stored)].any(0).tolist()
                ours = grads if is_own else [None] * len(stored)
                filled = list(map(self._or_zeros, ours, stored, needed))
                reduced: Any = self._reduce(unit, filled)
                answer = reduced if is_own else answer
                pairs = [(t, g) for t, g in zip(stored, reduced, strict=True) if g is not None]
                if not is_own and pairs:
                    torch.autograd.backward(*map(list, zip(*pairs, strict=True)))  # type: ignore[arg-type]
        return answer

    def _or_zeros(self, grad: torch.Tensor | None, stored: torch.Tensor, needed: bool) -> Any:
        if grad is not None or not needed:
            return grad
        subject = self._subject
        return torch.zeros(stored.shape, dtype=subject.dtype_of(stored), device=subject.device)


def _holders_of(loans: Sequence[torch.Tensor]) -> list[int]:
    """How many hold each, and how many its memory."""
    memory = [torch._C._storage_Use_Count(storage_of(loan)) for loan in loans]
    return [*map(sys.getrefcount, loans), *memory]


class _Leave(torch.autograd.Function):
    """Made before forward, so it is the call's last node to run in backward. What comes after it,
    such as another model, then finds all ranks there."""

    @staticmethod
    def forward(ctx: Any, runner: EagerRunner, root: torch.Tensor) -> torch.Tensor:
        ctx.runner, ctx.point = runner, -runner.calls
        return root.detach()

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> Any:
        ctx.runner.meet(ctx.point)
        return None, None


class _Lend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, runner: EagerRunner, unit: int, *stored: torch.Tensor) -> Any:
        ctx.runner, ctx.unit = runner, unit
        ctx.set_materialize_grads(False)
        gathered = runner.gather(unit)
        runner.track(unit, gathered)
        loans = [tensor.detach() for tensor in gathered]
        ctx.mark_non_differentiable(
            *(a for a, b in zip(loans, stored, strict=True) if not b.requires_grad)
        )
        return tuple(loans)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        refuse_second_order()
        return None, None, *ctx.runner.reduce(ctx.unit, grads)

"""Lets the unsharded copy of a mixture of experts be compared with the sharded one."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shardplan.layout import Layout
from shardplan.transport import Transport
from shardplan.transport.move import direct_moves
from shardplan.v1 import plan_pb2

_TOPK = "aten.topk.default"


class RecordedChoices(TorchFunctionMode):
    """Notes what each topk of a plan picks on this rank."""

    def __init__(self, plan: plan_pb2.Plan) -> None:
        super().__init__()
        strategies = (plan.strategies[node.strategy] for node in plan.nodes)
        self._layouts = [Layout.parse(s.outputs[1]) for s in strategies if s.op == _TOPK]
        self._picked: list[torch.Tensor] = []

    def recording(self) -> contextlib.AbstractContextManager[Any]:
        """For one forward pass."""
        self._picked = []
        return self if self._layouts else contextlib.nullcontext()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.ops.aten.topk.default:
            self._picked.append(result[1])
        return result

    def whole(self, number: int, like: torch.Tensor, transport: Transport) -> torch.Tensor | None:
        """None if the calls are not the plan's nodes one for one, as in a loop."""
        if len(self._picked) != len(self._layouts) or number >= len(self._picked):
            return None
        layout, shape = self._layouts[number], tuple(like.shape)
        if len(layout.dims) != like.dim():
            return None
        local = self._picked[number]
        fits = torch.tensor(int(local.shape == layout.local_shape(shape, transport.position)))
        mesh = transport.position.mesh
        if not transport.all_reduce(fits.to(local.device)[None], range(len(mesh)), "min"):
            return None
        return transport.run(direct_moves(layout, Layout.whole(len(shape)), shape, mesh), local)


class UnshardedExperts(TorchFunctionMode):
    """Rounding can tip a near tie towards another expert. So where the sharded model's choice
    scores within `tolerance` of this one's, this one takes it too. And PyTorch's grouped product,
    which refuses float64, becomes a loop."""

    def __init__(self, choices: RecordedChoices, transport: Transport, tolerance: float) -> None:
        super().__init__()
        self._choices, self._transport, self._tolerance = choices, transport, tolerance
        self._calls = itertools.count()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch._grouped_mm and (args[0].dim(), args[1].dim()) == (2, 3):
            return _loop(args[0], args[1], _argument(args, kwargs, 2, "offs"))
        result = func(*args, **kwargs)
        if func not in (torch.topk, torch.Tensor.topk):
            return result
        theirs = self._choices.whole(next(self._calls), result.indices, self._transport)
        if theirs is None:
            return result
        scores, dim = _argument(args, kwargs, 0, "input"), _argument(args, kwargs, 2, "dim", -1)
        ordered = [scores.detach().gather(dim, i).sort(dim)[0] for i in (theirs, result.indices)]
        scale = scores.detach().nan_to_num(0, 0, 0).abs().amax(dim, keepdim=True)
        is_near = (ordered[0] == ordered[1]) | (
            (ordered[0] - ordered[1]).abs() <= self._tolerance * scale
        )
        indices = torch.where(is_near.all(dim, keepdim=True), theirs, result.indices)
        return type(result)((scores.gather(dim, indices), indices))


def _argument(args: Any, kwargs: Mapping[str, Any], at: int, name: str, default: Any = None) -> Any:
    return args[at] if at < len(args) else kwargs.get(name, default)


def _loop(rows: torch.Tensor, matrices: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    spans = itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()]))
    with torch.autocast(rows.device.type, enabled=False):
        return torch.cat([rows[span] @ w for span, w in zip(spans, matrices, strict=True)])

"""Records a call of flex attention as one node. Its score_mod and mask_mod are traced, and go into
an argument in the form that runtime/flex.py reads."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.attention import flex_attention as flex
from torch.overrides import TorchFunctionMode

from shardplan.capture.failures import Untraceable, here
from shardplan.capture.inference import Inferred, Result
from shardplan.capture.recorder import Recorder
from shardplan.capture.tape import Node, Storage, TensorType, Value
from shardplan.capture.watch import Watch, patched
from shardplan.runtime.flex import BLOCK_TABLES

_aten = torch.ops.aten
_OP = torch.ops.shardplan.flex_attention.default
# These make a number from nothing that the function reads.
_NUMBERS = {_aten.new_ones, _aten.new_zeros, _aten.new_full, _aten.scalar_tensor}
# PyTorch sets these by the call.
_DERIVED_OPTIONS = ("OUTPUT_LOGSUMEXP", "OUTPUT_MAX")


def _unsupported(what: str) -> Untraceable:
    return Untraceable(f"it calls flex attention {what}{here()}")


def _surrounding_call() -> tuple[dict[str, Any], bool]:
    """The variables of the public function, and whether it is called under torch.compile."""
    frame, variables, is_compiled = sys._getframe(1), None, False
    while frame is not None and frame.f_code.co_name != "_run_forward":
        if variables is None and frame.f_code is flex.flex_attention.__code__:
            variables = frame.f_locals
        is_compiled |= variables is not None and frame.f_code.co_name == "compile_wrapper"
        frame = frame.f_back  # type: ignore[assignment]
    if variables is None:
        raise _unsupported("by its internal op")
    return variables, is_compiled


class _Lookups(TorchFunctionMode):
    """PyTorch would read the value of an index that has no dimensions."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if indices and all(isinstance(index, torch.Tensor) for index in indices):
                return _aten.index.Tensor(args[0], list(indices))
        return func(*args, **(kwargs or {}))


class FlexCalls:
    def __init__(self, recorder: Recorder, watch: Watch, *, has_local_batches: bool) -> None:
        self._recorder, self._watch, self._has_local_batches = recorder, watch, has_local_batches

    @contextlib.contextmanager
    def intercepting(self, *, will_run: bool) -> Iterator[None]:
        original = flex.flex_attention_hop

        def call(*args: Any) -> Any:
            return self._record(*args) if self._watch.sees_this_thread else original(*args)

        # A plan for GPUs may be made on the CPU, where flex attention has no backward.
        check = flex._validate_device if will_run else lambda *_: None
        with patched(flex, "flex_attention_hop", call), patched(flex, "_validate_device", check):
            yield

    def _record(
        self, q: Any, k: Any, v: Any, score_mod: Any, _: Any, scale: Any, options: Any
    ) -> Any:
        variables, is_compiled = _surrounding_call()
        block_mask, wanted = variables["block_mask"], variables.get("return_aux")
        if (wanted and wanted.max_scores) or options.get("BACKEND") == "FLASH":
            raise _unsupported("for its largest scores, or with the FLASH backend")
        if not isinstance(scale, float | int) or q.shape[0] != k.shape[0]:
            raise _unsupported("with a computed scale, or with keys that the batch shares")
        if getattr(block_mask, "dq_write_order", None) is not None:
            raise _unsupported("with an order for its gradients")
        returns_sums = bool(variables["return_lse"] or (wanted and wanted.lse))
        is_masked = block_mask.BLOCK_SIZE[0] != flex._LARGE_SPARSE_BLOCK_SIZE
        if not is_masked and block_mask.mask_mod is not flex.noop_mask:
            raise _unsupported("with a mask of one block")
        tables = [n for n in BLOCK_TABLES if is_masked and getattr(block_mask, n) is not None]
        if torch.is_autocast_enabled(q.device.type) and q.dtype != torch.float64:
            q, k, v = (t.to(torch.get_autocast_dtype(q.device.type)) for t in (q, k, v))
        captured: list[Value] = []
        traces = [
            self._trace(score_mod, [q.dtype, *[torch.int32] * 4], q.device, captured),
            self._trace(block_mask.mask_mod, [torch.int32] * 4, q.device, captured),
        ]
        settings = {
            "score_mod": _spelt(*traces[0], captured),
            "mask_mod": _spelt(*traces[1], captured),
            "tables": tables,
            "block_size": block_mask.BLOCK_SIZE,
            "scale": scale,
            "kernel_options": {n: x for n, x in options.items() if n not in _DERIVED_OPTIONS},
        }
        self._watch.pause()
        try:
            blocks = [self._recorder.traced(getattr(block_mask, name)) for name in tables]
            tensors = [self._recorder.make(x, x.storage.requires_grad) for x in captured]
            qkv = list(map(self._recorder.traced, (q, k, v)))
            arguments = *qkv, blocks, tensors, json.dumps(settings), is_compiled, returns_sums
            results = _results(qkv, tensors, returns_sums=returns_sums)
            y, *sums = self._recorder.add_call(_OP, arguments, {}, results)
        finally:
            self._watch.resume()
        return y, *(sums or [y]), y

    def _trace(
        self,
        function: Callable[..., Any],
        dtypes: list[torch.dtype],
        device: torch.device,
        captured: list[Value],
    ) -> tuple[list[Value], list[Node], Value]:
        """Its parameters, its steps and its result. Adds what else it reads to `captured`."""
        tape, start = self._recorder.tape, len(self._recorder.tape.nodes)
        parameters = [Value("", TensorType.dense((), x, device), Storage()) for x in dtypes]
        with _Lookups():
            result = function(*[self._recorder.make(value, False) for value in parameters])
        result = self._recorder.traced(result)._value
        own, steps, before = set(parameters), [], tape.nodes[start:]
        del tape.nodes[start:]
        for node in before:
            is_number = getattr(node.op, "overloadpacket", None) in _NUMBERS
            if own.isdisjoint(node.operands()) and not is_number:
                tape.nodes.append(node)
                continue
            if not _can_be_replayed(node):
                raise _unsupported(f"with a function that calls {node.op}")
            captured += [x for x in dict.fromkeys(node.operands()) if x not in (*own, *captured)]
            own.update(filter(None, node.results))
            steps.append(node)
        if result not in own:
            raise _unsupported("with a function that ignores its parameters")
        if self._has_local_batches and parameters[-4].is_read:
            raise _unsupported("with a function of the row, which differs in a joined batch")
        return parameters, steps, result


def _can_be_replayed(node: Node) -> bool:
    op = node.op
    if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten":
        return False
    has_gaps = op.overloadpacket is _aten.index and None in node.args[1]
    is_pure = not op._schema.is_mutable and torch.Tag.nondeterministic_seeded not in op.tags
    return is_pure and not has_gaps and len(node.results) == 1


def _spelt(
    parameters: list[Value], steps: list[Node], result: Value, captured: list[Value]
) -> dict[str, Any]:
    values = [*parameters, *captured, *(step.results[0] for step in steps)]
    slots = {value: number for number, value in enumerate(values)}

    def item(given: Any) -> Any:
        if isinstance(given, list | tuple):
            return list(map(item, given))
        if isinstance(given, Value):
            return {"slot": slots[given]}
        if isinstance(given, torch.device):
            return {"device": True}
        if isinstance(given, torch.dtype | torch.layout | torch.memory_format):
            return {"torch": str(given).removeprefix("torch.")}
        if not isinstance(given, bool | int | float | str | None):
            raise _unsupported("with a function that reads a size that varies")
        return given

    return {
        "steps": [
            [str(step.op), item(step.args), {n: item(x) for n, x in step.kwargs.items()}]
            for step in steps
        ],
        "result": item(result),
    }


def _results(qkv: list[Any], captured: list[Any], *, returns_sums: bool) -> Inferred:
    q, _, v = (tensor._value.type for tensor in qkv)
    needs_grad = torch.is_grad_enabled() and any(t._needs_grad for t in (*qkv, *captured))
    kinds = [TensorType.dense((*q.shape[:3], v.shape[3]), q.dtype, q.device, q.order)]
    if returns_sums:
        wide = torch.promote_types(q.dtype, torch.float32)
        kinds.append(TensorType.dense(q.shape[:3], wide, q.device))
    results = [Result(kind, needs_grad, -1, is_base=False) for kind in kinds]
    return Inferred(results, (), tuple(kind.dtype for kind in kinds))

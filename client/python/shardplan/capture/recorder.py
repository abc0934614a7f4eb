"""Puts each op that forward calls on the tape."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.autograd import forward_ad
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from shardplan import trees
from shardplan.capture.failures import Refusal, Scope, Untraceable, from_error, here
from shardplan.capture.inference import Inference, Inferred, Result
from shardplan.capture.sizes import SYMBOLIC, Evaluate, Sizes
from shardplan.capture.subject import Example, Held, Subject
from shardplan.capture.tape import (
    Mode,
    Node,
    Replay,
    Source,
    Storage,
    Tape,
    TensorType,
    Value,
    map_arguments,
)
from shardplan.capture.traced import Traced, Tracing
from shardplan.capture.trial import refuse_collective
from shardplan.capture.watch import Watch
from shardplan.lending import values_of
from shardplan.randomness import get_state, torch_generators
from shardplan.v1 import graph_pb2

_aten = torch.ops.aten
_KINDS = graph_pb2.Input
_PLAIN = {type(None), bool, int, float, str, torch.device, torch.dtype, torch.layout}
_PLAIN.add(torch.memory_format)
_READS = {_aten.item, _aten._local_scalar_dense, _aten.is_nonzero, _aten.equal, _aten.allclose}
_READS.add(_aten._assert_async)
# A shard has other strides than the whole.
_BY_STRIDES = {_aten.as_strided, _aten.as_strided_, _aten.as_strided_copy, _aten.as_strided_scatter}
_BY_STRIDES |= {_aten.resize_, _aten.resize_as_, _aten.set_}


@dataclass
class ValueGuard:
    """Forward read a value that follows from the arguments and buffers, and went on by it."""

    replay: Replay
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    scope: Scope
    place: str
    expected: Any = None

    def compute(self, whole: Callable[[Source], torch.Tensor | None], evaluate: Evaluate) -> Any:
        tensors = self.replay.run(whole, evaluate)
        if tensors is None:
            raise Untraceable(f"it branches on, or counts by, a tensor's values{self.place}")
        real = dict(zip(self.replay.wanted, tensors, strict=True))

        def convert(item: Any) -> Any:
            return real[item] if isinstance(item, Value) else evaluate(item)

        return self.function(*map_arguments(self.args, convert), **self.kwargs)


class Recorder(TorchDispatchMode):
    def __init__(self, subject: Subject, example: Example, sizes: Sizes, watch: Watch) -> None:
        super().__init__()
        self.tape = Tape()
        self.value_guards: list[ValueGuard] = []
        self.checkpoint = 0
        self.alive: weakref.WeakValueDictionary[int, Traced] = weakref.WeakValueDictionary()
        # By id of the real tensor.
        self.lent: dict[int, Traced] = {}
        self.tracing: Tracing
        self._subject, self._example, self._sizes, self._watch = subject, example, sizes, watch
        self._inference = Inference(sizes.env)
        self._lifted = 0
        self._generators = torch_generators(subject.device)
        self._generator_states = list(map(get_state, self._generators))
        self._autocasts = _autocast_depth()
        self._saved_hooks = _saved_tensors_hooks()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        was_watching = self._watch.pause()
        try:
            return self._record(func, args, kwargs or {})
        except Exception as error:
            raise from_error(error) from None
        finally:
            if was_watching:
                self._watch.resume()

    # Tensors

    def make(self, value: Value, requires_grad: bool) -> Traced:
        made = Traced.make(self.tracing, value, requires_grad)
        self.alive[id(made)] = made
        return made

    def declare(self, source: Source, name: str, kind: TensorType) -> Traced:
        storage = Storage(source, source.kind == _KINDS.USER, source.requires_grad)
        value = Value(self.tape.name(name, is_source=True), kind, storage)
        if source.kind != _KINDS.USER:
            self.tape.state.append(value)
        return self.make(value, source.requires_grad)

    def traced(self, tensor: torch.Tensor) -> Traced:
        """What stands for a parameter, a buffer or any other tensor."""
        if isinstance(tensor, Traced):
            if tensor._tracing is not self.tracing:
                Traced.__torch_dispatch__("an op", ())
            return tensor
        if id(tensor) not in self.lent:
            held = self._subject.state.get(id(tensor))
            made = self._declare_held(held) if held else self._declare_constant(tensor)
            self.lent[id(tensor)] = made
        return self.lent[id(tensor)]

    def _declare_held(self, held: Held) -> Traced:
        tensor, (table, key, _) = held.tensor, held.places[0]
        kind, prefix = (_KINDS.PARAMETER, "p") if held.is_parameter else (_KINDS.BUFFER, "b")
        fetch = functools.partial(dict.__getitem__, table, key)
        source = Source(kind, held.name, fetch=fetch, requires_grad=tensor.requires_grad)
        dense = TensorType.dense(tensor.shape, self._subject.dtype_of(tensor), self._subject.device)
        made = self.declare(source, f"{prefix}_{held.name}", dense)
        vars(made).update(_stored=tensor, _is_param=held.is_parameter)
        return made

    def _declare_constant(self, tensor: torch.Tensor, *, is_fresh: bool = False) -> Traced:
        self._subject.refuse_original(tensor)
        cells = self._watch.tensors.get(id(tensor), [])
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            kind = "sharded by somebody else" if isinstance(tensor, DTensor) else "not plain"
            raise Untraceable(f"it uses a tensor that is {kind}{here()}", may_try=False)
        if cells and not is_fresh:
            target, fetch = cells[0].label, cells[0].read
            taken = {value.storage.source.target for value in self.tape.state}  # type: ignore[union-attr]
            target = f"{target}_{len(taken)}" if target in taken else target
        else:
            target, fetch = f"lifted_tensor_{self._lifted}", lambda: tensor
            self._lifted += 1
        if tensor.is_meta:
            raise Refusal(
                f"the tensor attribute '{target}' has no values; register it as a buffer, or "
                "create it on a real device"
            )
        source = Source(_KINDS.CONSTANT, target, fetch=fetch, requires_grad=tensor.requires_grad)
        source.is_literal = not cells
        kind_of = TensorType.dense(tensor.shape, tensor.dtype, tensor.device)
        return self.declare(source, f"c_{target}", kind_of)

    def whole(self, source: Source) -> torch.Tensor | None:
        if source.fetch is None:
            return self._example.values[source.place]
        return values_of(source.fetch())

    # Ops

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        if func is _aten.lift_fresh.default:
            if isinstance(args[0], Traced):
                return args[0]
            func, args = (
                _aten.lift_fresh_copy.default,
                (self._declare_constant(args[0], is_fresh=True),),
            )
        args, kwargs = map_arguments(args, self._item), map_arguments(kwargs, self._item)
        if func.overloadpacket in _READS:
            return self.read(func, args, kwargs)
        self._check_context(func)
        if _autocast_acts_inside(func, self._subject.device) and self._casts(func, args, kwargs):
            with self:
                return func.decompose(*args, **kwargs)
        if reshapes := _reshapes_in_place(func):
            func = getattr(getattr(_aten, func._opname[:-1]), func._overloadname)
        inferred = self._inference.infer(func, args, kwargs)
        if not inferred.dtypes:
            return self._without_tensors(func, inferred)
        if torch.get_default_dtype() != torch.float32 and _takes_default_dtype(func, kwargs):
            kwargs["dtype"] = inferred.results.type.dtype
        result = self.add_call(func, args, kwargs, inferred)
        if not reshapes:
            return result
        if args[0]._value.storage.source is not None and args[0]._value.producer is None:
            raise Untraceable(f"it reshapes '{args[0]._value.name}' in place{here()}")
        args[0].become(result)
        return args[0]

    def _item(self, item: Any) -> Any:
        if type(item) in _PLAIN:
            return item
        if isinstance(item, torch.Tensor):
            made = self.traced(item)
            if made.has_history:
                raise Untraceable(f"it calls an autograd function in C++{here()}")
            return made
        if isinstance(item, torch.SymFloat | torch.SymBool):
            return item.node.pytype(item)
        if not isinstance(item, torch.SymInt):
            raise Untraceable(f"it passes an op a {type(item).__name__}{here()}")
        return item

    def was_reseeded(self) -> bool:
        """A trace draws nothing, so only the model can have moved a generator."""
        return list(map(get_state, self._generators)) != self._generator_states

    def _check_context(self, func: Any) -> None:
        refuse_collective(func)
        if func.overloadpacket in _BY_STRIDES:
            raise Untraceable(f"it calls {func._opname}, which depends on strides{here()}")
        if torch.Tag.nondeterministic_seeded in func.tags and self.was_reseeded():
            raise Untraceable(f"it seeds torch's generator{here()}")
        if forward_ad._current_level >= 0 or _saved_tensors_hooks() != self._saved_hooks:
            raise Untraceable(f"it changes how autograd works{here()}")
        if torch.is_grad_enabled() and not self.tape.trains:
            raise Untraceable(f"it turns gradients on{here()}")

    def _casts(self, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether autocast changes an op that this one is made of."""
        under_autocast = self._inference.infer(func, args, kwargs, autocast=True)
        try:
            return self._inference.infer(func, args, kwargs).dtypes != under_autocast.dtypes
        except RuntimeError:
            return True

    def _without_tensors(self, func: Any, inferred: Inferred) -> Any:
        if func.namespace not in ("aten", "prim") or func._schema.is_mutable:
            raise Untraceable(f"it calls {func}, which returns no tensor{here()}")
        if inferred.unknowns:
            raise Untraceable(f"it branches on, or counts by, a tensor's values{here()}")
        return inferred.results

    def add_node(self, name: str, op: Any, args: Any, kwargs: dict[str, Any]) -> Node:
        device_type = self._subject.device.type
        casts = _autocast_depth() > self._autocasts or torch.is_autocast_enabled(device_type)
        mode = Mode(torch.is_grad_enabled(), casts, self.checkpoint)
        args, kwargs = map_arguments(args, _read_value), map_arguments(kwargs, _read_value)
        node = Node(self.tape.name(name), op, args, kwargs, self._watch.scope, mode)
        self.tape.nodes.append(node)
        return node

    def add_call(self, func: Any, args: Any, kwargs: dict[str, Any], inferred: Inferred) -> Any:
        operands = [t for a in (*args, *kwargs.values()) for t in _as_list(a) if type(t) is Traced]
        single = inferred.results if isinstance(inferred.results, Result) else None
        if func._schema.is_mutable:
            self._check_write(func, single, operands)
        elif (
            single
            and single.is_base
            and not torch.is_grad_enabled()
            and operands[single.base]._needs_grad
        ):
            # A node would cut the gradient off from a tensor that was never touched.
            self.tape.passed_on.setdefault(operands[single.base]._value, len(self.tape.nodes))
            return operands[single.base]
        if "_norm" in func._opname:
            _note_statistics(func, args)
        name = func._opname.strip("_") if func._opname.endswith("__") else func._opname
        node = self.add_node(name, func, args, kwargs)
        node.is_identity = bool(single and single.is_base and not func._schema.is_mutable)
        results = self._add_results(node, inferred.results, operands, node.name if single else "")
        if inferred.unknowns:
            self._place_unknowns(func, node, inferred.unknowns)
        return results

    def _add_results(self, node: Node, result: Any, operands: list[Traced], name: str) -> Any:
        if not isinstance(result, Result):
            if isinstance(result, list | tuple):
                return type(result)(self._add_results(node, r, operands, "") for r in result)
            # The numbers that attention's kernels return are their operands' lengths.
            if result is not None and not node.op._opname.startswith("_scaled_dot_product"):
                raise Untraceable(f"{node.op} returns numbers beside tensors{here()}")
            node.results.append(None)
            return result
        base = operands[result.base] if result.base >= 0 else None
        storage = base._value.storage if base is not None else Storage()
        storage.from_arguments |= any(o._value.storage.from_arguments for o in operands)
        value = Value(name or self.tape.name("getitem"), result.type, storage, node)
        node.results.append(value)
        if base is None or not result.is_base:
            storage.requires_grad |= result.requires_grad
            made = self.make(value, result.requires_grad)
            made._viewed = base if node.op is not _aten.detach.default else None
            return made
        base._value = value
        if node.op is _aten.detach_.default:
            base.set_needs_grad(False)
        elif node.op._schema.is_mutable and any(operand._needs_grad for operand in operands):
            _spread_gradient(base)
        return base

    def _check_write(self, func: Any, single: Result | None, operands: Sequence[Traced]) -> None:
        if func is _aten.detach_.default:
            return
        if func.namespace != "aten" or single is None or not single.is_base:
            raise Untraceable(f"it calls {func}, which writes to its arguments{here()}")
        if sum(bool(a.alias_info and a.alias_info.is_write) for a in func._schema.arguments) > 1:
            raise Untraceable(f"it calls {func}, which writes to several tensors{here()}")
        written = operands[single.base]
        storage = written._value.storage
        if storage.source is not None:
            source = storage.source
            if source.kind == _KINDS.PARAMETER or source.requires_grad or source.is_literal:
                raise Untraceable(f"it writes to '{source.target}'{here()}")
        if storage.requires_grad and not (written._needs_grad and torch.is_grad_enabled()):
            raise Untraceable(f"it writes to a tensor where autograd does not see it{here()}")
        if storage.has_hidden_view:
            raise Untraceable(f"it writes to a tensor that an opaque part has a view of{here()}")
        storage.is_written = True

    def _place_unknowns(self, func: Any, node: Node, unknowns: Sequence[sympy.Symbol]) -> None:
        places = {
            size.node._expr: (node.name, index, dim)
            for index, value in enumerate(filter(None, node.results))
            for dim, size in enumerate(value.type.shape)
            if isinstance(size, torch.SymInt)
        }
        if not places.keys() >= set(unknowns):
            raise Untraceable(f"{func} counts by a tensor's values{here()}")
        self.tape.data_sizes.update({symbol: places[symbol] for symbol in unknowns})

    # Values

    def read(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """For what turns a tensor into Python values."""
        args = map_arguments(args, _read_value)
        wanted = [arg for arg in args if isinstance(arg, Value)]
        if function is _aten.is_nonzero.default and _is_coin_that_never_falls(wanted[0]):
            return False
        guard = ValueGuard(
            Replay(self.tape, wanted), function, args, kwargs, self._watch.scope, here()
        )
        sources = guard.replay.sources
        is_measured = any(value.type.dtype.is_floating_point for value in wanted) and any(
            source.kind == _KINDS.USER for source in sources
        )
        if not guard.replay.is_repeatable or (is_measured and function is not _aten.equal.default):
            raise Untraceable(f"it branches on, or counts by, a tensor's values{guard.place}")
        guard.expected = guard.compute(self.whole, self._sizes.evaluator(self._sizes.example))
        if self._sizes.symbols or not all(source.is_literal for source in sources):
            self.value_guards.append(guard)
        return trees.unflatten(*trees.flatten(guard.expected))


def _is_coin_that_never_falls(value: Value) -> bool:
    """`torch.rand(()) < 0.0`: layer drop that is off."""
    node = value.producer
    if node is None or node.op is not _aten.lt.Scalar or isinstance(node.args[1], SYMBOLIC):
        return False
    coin = node.args[0]
    is_uniform = coin.producer is not None and coin.producer.op is _aten.rand.default
    return is_uniform and not coin.storage.is_written and node.args[1] <= 0


@functools.cache
def _reshapes_in_place(func: Any) -> bool:
    return torch.Tag.inplace_view in func.tags and func is not _aten.detach_.default


def _read_value(item: Any) -> Any:
    if type(item) is not Traced:
        return item
    item._value.is_read = True
    return item._value


def _as_list(argument: Any) -> list[Any]:
    return argument if isinstance(argument, list) else [argument]


def _spread_gradient(written: Traced | None) -> None:
    while written is not None and torch.is_grad_enabled() and written.dtype.is_floating_point:
        written._value.storage.requires_grad = True
        written.set_needs_grad(True)
        written = written._viewed


def _note_statistics(func: Any, args: Any) -> None:
    """Their schemas do not say that norms write them."""
    given = {a.name: value for a, value in zip(func._schema.arguments, args, strict=False)}
    if given.get("training") or given.get("use_input_stats"):
        for name in ("running_mean", "running_var"):
            if given.get(name) is not None:
                given[name]._value.storage.is_written = True


def _takes_default_dtype(func: Any, kwargs: dict[str, Any]) -> bool:
    arguments = func._schema.arguments
    is_factory = not any(isinstance(a.type, torch.TensorType) for a in arguments)
    return is_factory and kwargs.get("dtype") is None and any(a.name == "dtype" for a in arguments)


def _autocast_acts_inside(func: Any, device: torch.device) -> bool:
    if not torch.is_autocast_enabled(device.type):
        return False
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    return has_kernel("CompositeImplicitAutograd") and not has_kernel(
        f"Autocast{device.type.upper()}"
    )


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _saved_tensors_hooks() -> Any:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)

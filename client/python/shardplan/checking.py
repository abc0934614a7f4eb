"""check: trains a model sharded and unsharded, and compares the two."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from shardplan import trees
from shardplan.agreement import together
from shardplan.check_experts import RecordedChoices, UnshardedExperts
from shardplan.copying import copy_model
from shardplan.errors import InputError, MismatchError
from shardplan.host_operands import host_operands
from shardplan.integrations.whole_state import whole_tensor
from shardplan.lending import local_of
from shardplan.options import Options, Pins
from shardplan.parallel import ParallelModule, parallelize
from shardplan.pipeline.runner import PipelineRunner
from shardplan.pipeline.stage import Stage
from shardplan.planning import PlanSource
from shardplan.randomness import first_ranks_numbers, host_generators, restoring, torch_generators
from shardplan.runtime.boundary import layout_of
from shardplan.signature import as_arguments
from shardplan.state import named_state
from shardplan.stepping import steps as stepping
from shardplan.summary import OPAQUE_OP
from shardplan.transport import Transport
from shardplan.transport.groups import gather_objects, local_device
from shardplan.v1 import plan_pb2

if TYPE_CHECKING:
    from typing_extensions import Unpack

# By the bytes of the narrowest float that a gradient passes through.
_TOLERANCES = {8: 1e-9, 4: 1e-4, 2: 1e-1, 1: 5e-1}
# A gradient that is 0 in exact arithmetic, such as a key's bias, holds only rounding noise. So no
# tensor's scale counts as less than this share of the largest gradient, or for a weight, of the
# largest step.
_LEAST_SCALE = 1e-2
_STEP_LENGTH = 1e-2
_NAMED_MISMATCHES = 5
# Where `dropout_p` stands among a function's arguments.
_DROPOUT_POSITIONS: dict[Any, int] = {
    functional.scaled_dot_product_attention: 4,
    functional.multi_head_attention_forward: 10,
}


def check(
    model: nn.Module,
    args: Sequence[Any],
    mesh: DeviceMesh,
    kwargs: Mapping[str, Any] | None = None,
    memory: int | str | None = None,
    pins: Pins | None = None,
    transport: str = "torch",
    *,
    plan: PlanSource | None = None,
    dynamic_shapes: Any = None,
    steps: int = 3,
    tolerance: float | None = None,
    **options: Unpack[Options],
) -> float:
    """Trains a sharded and an unsharded copy of `model` for `steps` steps with dropout off, and
    compares results, gradients, buffers and weights. Returns the largest relative error, or raises
    MismatchError. The other arguments are those of `parallelize`."""
    if isinstance(model, nn.Module) and any(t.is_meta for t in named_state(model).values()):
        raise InputError("check needs the model's values, and this one is on the meta device")
    if steps < 1:
        raise InputError(f"steps must be at least 1, not {steps}")
    sharded = parallelize(
        model,
        args,
        mesh,
        kwargs,
        memory,
        pins,
        transport,
        plan=plan,
        dynamic_shapes=dynamic_shapes,
        **options,
    )
    return compare_training(sharded, as_arguments(args), kwargs or {}, steps, tolerance)


def compare_training(
    sharded: ParallelModule,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    steps: int = 3,
    tolerance: float | None = None,
) -> float:
    """`sharded` must not have run yet. It is trained, and loses its dropout."""
    plan, transport = sharded.plan.message, sharded._transport
    stage, plans = sharded._caller.variants.stage, _running_plans(sharded)
    together(sharded._caller.cutter.transport.mesh, lambda: list(map(_turn_dropout_off, plans)))
    limit = default_tolerance(plan) if tolerance is None else tolerance
    device = local_device(transport.mesh)
    reference, choices = _unsharded_copy(sharded._model, stage), RecordedChoices(plan)
    compute_dtype = getattr(torch, plan.options.compute_dtype or "float32")

    def run_reference(*args: Any, **kwargs: Any) -> Any:
        autocast = torch.autocast(device.type, compute_dtype, bool(plan.options.compute_dtype))
        trains = torch.set_grad_enabled(not plan.options.inference)
        experts = UnshardedExperts(choices, transport, limit)
        with _WithoutDropout(), experts, autocast, host_operands(), trains:
            results = reference(*args, **kwargs)
        return stepping.loss_in(results) if stage and not plan.options.inference else results

    def run_sharded(*args: Any, **kwargs: Any) -> Any:
        has_parts = any(strategy.op == OPAQUE_OP for each in plans for strategy in each.strategies)
        with _WithoutDropout() if has_parts else contextlib.nullcontext(), choices.recording():
            if stage is None:
                return sharded(*args, **kwargs)
            run = stepping.evaluate if plan.options.inference else stepping.step
            return run(sharded, *args, **kwargs)

    worst = 0.0
    for step in range(1, steps + 1):
        whole = pytree.tree_map_only(torch.Tensor, lambda t: _whole(t).to(device), (args, kwargs))
        generators = [*torch_generators(device), *host_generators()]
        with restoring(generators):
            actual = _forward_and_backward(run_sharded, sharded, (args, kwargs))
        with first_ranks_numbers(transport.mesh, []):
            expected = _forward_and_backward(run_reference, reference, whole)
        if plan.options.compute_dtype:
            expected["result"] = dict(_widened(expected["result"], actual["result"], compute_dtype))
        largest_step = _descend(reference, sharded)
        expected["value"], actual["value"] = named_state(reference), named_state(sharded)
        elsewhere = expected["value"].keys() - actual["value"].keys() if stage else set()
        errors = dict(_errors(expected, actual, largest_step, transport, elsewhere))
        by_rank = gather_objects(sharded._caller.cutter.transport.mesh, errors)
        worst = max(worst, _judge(by_rank, limit, step))
    return worst


def _running_plans(sharded: ParallelModule) -> list[plan_pb2.Plan]:
    """Of a pipeline, those of this stage's chunks."""
    runner = sharded._caller.variants.known[0].executions[0].runner
    if isinstance(runner, PipelineRunner):
        return [chunk.plan for chunk in runner.chunks.values()]
    return [sharded.plan.message]


def default_tolerance(plan: plan_pb2.Plan) -> float:
    trained = [kind for kind in plan.types if kind.requires_grad] or plan.types
    names = {kind.dtype for kind in trained} | {plan.options.reduce_dtype or "float64"}
    dtypes = [getattr(torch, name) for name in names]
    widths = [dtype.to_real().itemsize for dtype in dtypes if _is_inexact(dtype)]
    return _TOLERANCES[min(widths)]


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _turn_dropout_off(plan: plan_pb2.Plan) -> None:
    """In the plan and not in the model, so that what is checked is the plan that will train."""
    for name, node in zip(plan.names.nodes, plan.nodes, strict=True):
        strategy = plan.strategies[node.strategy]
        if all(rewrite.kind != rewrite.RANDOM for rewrite in strategy.rewrites):
            continue
        if (
            strategy.op == "aten.rand.default"
            and not plan.types[plan.tensors[node.outputs[0]]].shape
        ):
            continue  # the coin of a layer drop; a result that it decides will show
        wanted = "p" if "dropout" in strategy.op else "dropout_p"
        rates = [argument for argument in strategy.arguments if argument.name == wanted]
        if not rates:
            raise InputError(
                f"node '{name}' ({strategy.op}) draws random numbers, which differ between shards "
                "and the whole; check the model in eval() mode"
            )
        rates[0].item.real = 0.0


class _WithoutDropout(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        # A plan's own ops have had their rates set to 0.
        if isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs)
        if "dropout" in getattr(func, "__name__", ""):
            return args[0] if args else kwargs["input"]
        position = _DROPOUT_POSITIONS.get(func)
        if position is not None and position < len(args):
            args = (*args[:position], 0.0, *args[position + 1 :])
        elif position is not None:
            kwargs["dropout_p"] = 0.0
        return func(*args, **kwargs)


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _unsharded_copy(model: nn.Module, stage: Stage | None) -> nn.Module:
    def copy(tensor: torch.Tensor) -> torch.Tensor:
        whole = (whole_tensor(tensor, stage) if stage else _whole(tensor.detach())).clone()
        if isinstance(tensor, nn.Parameter):
            whole = nn.Parameter(whole, tensor.requires_grad)
            for hook in (tensor._backward_hooks or {}).values():
                whole.register_hook(hook)
        vars(whole).update(vars(tensor))
        return whole

    return copy_model(model, copy, share=False).model


def _forward_and_backward(
    run: Callable[..., Any], model: nn.Module, arguments: Any
) -> dict[str, Mapping[str, torch.Tensor | None]]:
    """By kind and name, what one step gives."""
    args, kwargs = arguments = pytree.tree_map_only(
        torch.Tensor, lambda t: t.detach().clone().requires_grad_(t.requires_grad), arguments
    )
    model.zero_grad()
    results = {path: _whole(tensor) for path, tensor in _tensors_in(run(*args, **kwargs))}
    trained = [result for result in results.values() if result.requires_grad]
    if losses := [result for result in trained if result.dim() == 0]:
        torch.autograd.backward(losses, [torch.ones_like(loss) for loss in losses])
    elif trained:
        torch.autograd.backward(trained, list(map(_direction, trained)))
    inputs = {f"args{path}": tensor for path, tensor in _tensors_in(args)}
    inputs |= {f"kwargs{path}": tensor for path, tensor in _tensors_in(kwargs)}
    leaves = dict(model.named_parameters()) | inputs
    return {
        "result": results,
        "argument": inputs,
        "gradient": {name: leaf.grad for name, leaf in leaves.items()},
    }


def _widened(
    expected: Mapping[str, torch.Tensor | None],
    actual: Mapping[str, torch.Tensor | None],
    compute_dtype: torch.dtype,
) -> Iterator[tuple[str, torch.Tensor | None]]:
    """A plan hands out logits after the loss has cast them, where autocast leaves them narrow."""
    for name, result in expected.items():
        ours = actual.get(name)
        if result is not None and ours is not None and result.dtype == compute_dtype:
            result = result.to(ours.dtype) if ours.is_floating_point() else result
        yield name, result


def _tensors_in(tree: Any) -> list[tuple[str, torch.Tensor]]:
    leaves, form = trees.flatten(tree)
    names = ["".join(f"[{key!r}]" for key in path) for path in trees.paths(form)]
    return [(name, x) for name, x in zip(names, leaves, strict=True) if isinstance(x, torch.Tensor)]


def _direction(result: torch.Tensor) -> torch.Tensor:
    """A gradient without the symmetry of ones, which normalisations would cancel."""
    values = torch.randn(result.shape, generator=torch.Generator().manual_seed(result.numel()))
    return values.to(result.device, result.dtype)


@torch.no_grad()
def _descend(reference: nn.Module, sharded: nn.Module) -> float:
    """A short step of SGD, and the most that it moves a number. Adam would blow the rounding noise
    of a zero gradient up to a step."""
    grads = [p.grad for p in reference.parameters() if p.grad is not None]
    rate = _STEP_LENGTH / max(1.0, math.hypot(*(float(grad.to_dense().norm()) for grad in grads)))
    for parameter in (*reference.parameters(), *sharded.parameters()):
        if parameter.grad is not None:
            local_of(parameter).sub_(local_of(parameter.grad), alpha=rate)
    return rate * max(map(_largest, grads), default=0.0)


def _errors(
    expected: Mapping[str, Mapping[str, torch.Tensor | None]],
    actual: Mapping[str, Mapping[str, torch.Tensor | None]],
    largest_step: float,
    transport: Transport,
    elsewhere: set[str],
) -> Iterator[tuple[str, float]]:
    """Of this rank's shards, so that replicas that drift apart are seen too. Other stages hold
    those that are `elsewhere`."""
    for kind, tensors in expected.items():
        scales = {name: _largest(t) for name, t in tensors.items() if t is not None}
        largest = {"gradient": max(scales.values(), default=0), "value": largest_step}
        least = _LEAST_SCALE * largest.get(kind, 0)
        for name, whole in tensors.items():
            if name in elsewhere:
                continue
            difference = _difference(whole, actual[kind].get(name), transport)
            scale = max(scales.get(name, 0), least) or 1.0
            yield f"{kind} {name}".strip(), difference / scale


def _largest(tensor: torch.Tensor) -> float:
    magnitudes = tensor.detach().to_dense().abs() if _is_inexact(tensor.dtype) else torch.ones(1)
    return float(magnitudes.nan_to_num(0, 0).max()) if tensor.numel() else 0.0


@torch.no_grad()
def _difference(
    whole: torch.Tensor | None, actual: torch.Tensor | None, transport: Transport
) -> float:
    if whole is None or actual is None:
        return 0.0 if whole is actual else math.inf
    expected = layout_of(actual, transport.mesh).shard(whole.to_dense(), transport.position)
    local = local_of(actual).to(expected.device)
    if local.shape != expected.shape or local.dtype != expected.dtype:
        return math.inf
    differs = (local != expected) & ~(local.isnan() & expected.isnan())
    if not differs.any():
        return 0.0
    if not _is_inexact(local.dtype):
        return math.inf
    return float((local - expected)[differs].abs().double().nan_to_num(math.inf, math.inf).max())


def _judge(by_rank: Sequence[Mapping[str, float]], tolerance: float, step: int) -> float:
    names = dict.fromkeys(name for theirs in by_rank for name in theirs)
    errors = {name: max(theirs.get(name, 0) for theirs in by_rank) for name in names}
    wrong = [f"{name}: {error:.1e}" for name, error in errors.items() if error > tolerance]
    if wrong:
        more = len(wrong) - _NAMED_MISMATCHES
        raise MismatchError(
            f"in step {step} the sharded model differs from the unsharded one by more than "
            f"{tolerance:g} of a tensor's largest element: {'; '.join(wrong[:_NAMED_MISMATCHES])}"
            f"{f'; and {more} more' if more > 0 else ''}. Rounding shrinks with model.double(), "
            "and a wrong rule does not"
        )
    return max(errors.values(), default=0.0)

"""Shards a model at its first call, so that the caller's object is the one that trains.

Trainers hold the model, and an optimizer over its parameters, before anybody knows how it will be
called. So its class is replaced, as under FSDP2, by one that waits for that call. The model then
takes over the attributes of its sharded copy, and optimizers take the new parameters.
"""

from __future__ import annotations

import contextlib
import copy
import copyreg
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardplan.ddp_calls import DdpCaller
from shardplan.errors import InputError
from shardplan.integrations.methods import METHODS
from shardplan.integrations.replaced import forward_to, move_optimizers, refuse_replaced
from shardplan.integrations.whole_state import sharded_state_dict
from shardplan.lending import lending
from shardplan.options import mesh_sizes, plan_request
from shardplan.parallel import ParallelModule, parallelize
from shardplan.plans import Plan
from shardplan.state import named_state
from shardplan.transport.groups import local_device

# Each parameter and buffer that was replaced, with its successor.
Successors = list[tuple[torch.Tensor, torch.Tensor]]
_ARGUMENTS = ("mesh", "memory", "pins", "transport", "plan", "eval_plan", "batch", "pad_values")
_OWN_LOOP = (
    "shardplan.step, which runs all microbatches both ways, but this trainer calls the model and "
    "backward itself. Write the loop yourself"
)
# By default group: making a mesh makes process groups, which stay.
_meshes: weakref.WeakKeyDictionary[Any, dict[Any, DeviceMesh]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass
class Sharding:
    mesh: DeviceMesh
    # Of parallelize.
    options: dict[str, Any]
    # Wraps whatever runs the model, as for mixed precision.
    around: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda function: function
    when_sharded: list[Callable[[Successors], None]] = dataclasses.field(default_factory=list)
    # With batch="ddp": a scalar result is the rank's own, and never the mean of all ranks'.
    wants_own_scalars: bool = False


def checked_options(given: Any) -> dict[str, Any]:
    """So that a mistake shows before the first step."""
    if not isinstance(given, Mapping | None):
        raise InputError('shardplan= must be a dict of options, such as {"memory": "60GiB"}')
    options = {"batch": "ddp", **(given or {})}
    others: Any = {name: value for name, value in options.items() if name not in _ARGUMENTS}
    plan_request((1,), options.get("memory"), options.get("pins"), others)
    if options["batch"] not in ("ddp", "local"):
        raise InputError('a trainer gives each rank its own rows: batch must be "ddp" or "local"')
    if options.get("pipeline", "never") != "never" or options.get("global_batch"):
        raise InputError(f"pipeline= and global_batch= need {_OWN_LOOP}")
    return options


def refuse_pipelined(model: ParallelModule) -> None:
    if model._caller.variants.stage is not None:
        raise InputError(f"a pipelined model needs {_OWN_LOOP}")


def mesh_of(given: Any, device: torch.device, ranks_per_host: int) -> DeviceMesh:
    """By default, hosts by their ranks."""
    if isinstance(given, DeviceMesh):
        shape = tuple(given.shape)
    elif given is not None:
        shape = mesh_sizes(given)
    else:
        hosts, rest = divmod(dist.get_world_size(), ranks_per_host)
        is_flat = rest or 1 in (hosts, ranks_per_host)
        shape = (dist.get_world_size(),) if is_flat else (hosts, ranks_per_host)
    if math.prod(shape) != dist.get_world_size():
        raise InputError(f"mesh={shape} does not hold the job's {dist.get_world_size()} ranks")
    if isinstance(given, DeviceMesh):
        return given
    known = _meshes.setdefault(dist.group.WORLD, {})
    if (device.type, shape) not in known:
        known[device.type, shape] = init_device_mesh(device.type, shape)
    return known[device.type, shape]


class InPlace:
    """A base of the class that stands in for a model's own."""

    _own_class: type[nn.Module]
    _sharding: Sharding


class Waiting(InPlace):
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        with lending(None):
            _shard(self, self._sharding, args, kwargs)
        return self(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is a plain model."""
        return copyreg._reconstructor, (self._own_class, object, None), vars(self)  # type: ignore[attr-defined]


class Sharded(InPlace):
    _parallel: ParallelModule

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        parallel, around = self._parallel, self._sharding.around
        if isinstance(parallel._caller, DdpCaller):
            parallel._caller.wants_own_scalars = self._sharding.wants_own_scalars
        with lending(None):
            return around(parallel.__call__)(*args, **kwargs)

    @property
    def plan(self) -> Plan:
        return self._parallel.plan

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return self._parallel.no_sync()

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        model = self._parallel._model
        return model.load_state_dict(sharded_state_dict(model, state_dict), *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        return stand_in_for(copy.deepcopy(self._parallel, memo), copy.copy(self._sharding))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._parallel.__reduce_ex__(protocol)


def shard_at_first_call(model: nn.Module, sharding: Sharding) -> None:
    own = {"generate": _generate_unsharded} if hasattr(type(model), "generate") else {}
    _replace_class(model, Waiting, sharding, own)


def stop_waiting(model: Any) -> None:
    if issubclass(type(model), Waiting):
        model.__class__ = model._own_class


def stand_in_for(parallel: ParallelModule, sharding: Sharding) -> nn.Module:
    """An instance of the model's own class, which runs by the plan."""
    model = object.__new__(type(parallel._model))
    model.__dict__ = vars(parallel._model)
    _make_sharded(model, parallel, sharding)
    return model


def when_sharded(model: nn.Module, work: Callable[[], None]) -> None:
    if isinstance(model, Waiting):
        model._sharding.when_sharded.append(lambda _: work())
    else:
        work()


def _replace_class(model: nn.Module, base: type, sharding: Sharding, own: dict[str, Any]) -> None:
    """Libraries look a model up by the name and the module of its class."""
    kind = type(model)
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    namespace = {**names, **own, "_own_class": kind, "_sharding": sharding}
    model.__class__ = type(kind.__name__, (base, kind), namespace)


def _make_sharded(model: nn.Module, parallel: ParallelModule, sharding: Sharding) -> None:
    methods = {name: method for name, method in METHODS.items() if hasattr(model, name)}
    if "generate" in methods:
        methods["generate"] = sharding.around(methods["generate"])
    own: dict[str, Any] = {"_parallel": staticmethod(parallel)}
    own |= {name: staticmethod(functools.partial(m, parallel)) for name, m in methods.items()}
    if hasattr(model, "is_activation_checkpointing"):
        # TRL turns it off and on around each pass without gradients. That leaves another hook on
        # the model each time, and so would have every step captured anew.
        own["is_activation_checkpointing"] = property(
            lambda _: torch.is_grad_enabled() and parallel._model.is_activation_checkpointing
        )
    _replace_class(model, Sharded, sharding, own)


@contextlib.contextmanager
def _as_plain(model: nn.Module) -> Iterator[None]:
    waiting = [(module, type(module)) for module in model.modules() if isinstance(module, Waiting)]
    for module, _ in waiting:
        stop_waiting(module)
    try:
        yield
    finally:
        for module, kind in waiting:
            module.__class__ = kind


def _generate_unsharded(model: Any, *args: Any, **kwargs: Any) -> Any:
    sharding = model._sharding
    with _as_plain(model):
        model.to(local_device(sharding.mesh))
        return sharding.around(model.generate)(*args, **kwargs)


def _shard(model: nn.Module, sharding: Sharding, args: Any, kwargs: Any) -> None:
    refuse_replaced(model)
    made: list[ParallelModule] = []
    with _as_plain(model):
        # `around` may convert what its function returns.
        sharding.around(
            lambda: made.append(parallelize(model, args, sharding.mesh, kwargs, **sharding.options))
        )()
    parallel, before = made[0], named_state(model)
    refuse_pipelined(parallel)
    for module, twin in list(zip(model.modules(), parallel._model.modules(), strict=True)):
        stop_waiting(module)
        module.__dict__ = vars(twin)
    _make_sharded(model, parallel, sharding)
    pairs = {id(before[name]): (before[name], new) for name, new in named_state(model).items()}
    with torch.inference_mode(False):
        move_optimizers({key: new for key, (_, new) in pairs.items()})
        for work in sharding.when_sharded:
            work(list(pairs.values()))
    for old, new in pairs.values():
        forward_to(new, old)
    sharding.when_sharded = []

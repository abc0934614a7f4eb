"""A Lightning strategy that shards a LightningModule by plans.

A step is ordinary Python, with logging and metrics, so it is not planned itself. Each outermost
module that it calls is, at its first call. Parameters that it uses otherwise work as under DDP.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.device_dtype_mixin import _update_properties
from lightning.pytorch import Trainer
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardplan.errors import InputError
from shardplan.integrations.in_place import (
    InPlace,
    Sharded,
    Sharding,
    Successors,
    checked_options,
    mesh_of,
    refuse_pipelined,
    shard_at_first_call,
    stop_waiting,
)
from shardplan.integrations.whole_state import (
    sharded_like,
    sharded_optimizer_state,
    sharded_state_dict,
    whole_optimizer_state,
    whole_state_dict,
)
from shardplan.lending import Lender, install_tables, lending, local_of
from shardplan.parallel import ParallelModule
from shardplan.sizes import parse_bytes
from shardplan.state import broadcast_values
from shardplan.transport.groups import gather_objects

__all__ = ["ShardplanStrategy"]

_OF_DDP = ("accelerator", "parallel_devices", "cluster_environment", "checkpoint_io")
_OF_DDP += ("precision_plugin", "process_group_backend", "timeout", "start_method")  # type: ignore[assignment]


class ShardplanStrategy(DDPStrategy):  # type: ignore[misc]
    """Takes `mesh` and the other options of `parallelize`, and DDPStrategy's for its processes."""

    strategy_name = "shardplan"

    def __init__(self, **options: Any) -> None:
        super().__init__(**{name: options.pop(name) for name in _OF_DDP if name in options})
        if self._start_method != "popen":
            raise InputError("a sharded model cannot go back to the process that spawned its ranks")
        self._options = checked_options(options)

    def setup(self, trainer: Trainer) -> None:
        if self._layer_sync is not None:
            raise InputError(
                'for sync_batchnorm, pass ShardplanStrategy(batch="local"), under which a batch '
                "norm is over all ranks' rows"
            )
        self.accelerator.setup(trainer)
        self._mesh = mesh_of(self._options.get("mesh"), self.root_device, self.num_processes)
        root = self.precision_plugin.convert_module(self.lightning_module)
        for tensor in _unsharded(root):
            broadcast_values([tensor], self._mesh)
        self.model_to_device()
        install_tables(root)
        self._mark_modules(trainer.accumulate_grad_batches)
        self.precision_plugin.clip_grad_by_norm = _clip_by_norm
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def _mark_modules(self, microbatches: int) -> None:
        """Plans know nothing of each other, so each gets its parameters' share of the memory."""
        root = self.lightning_module
        options = {"microbatches": microbatches, **self._options}
        options.pop("mesh", None)
        memory, total = options.pop("memory", None), _size_of(root)
        for module in root.modules():
            if isinstance(module, ParallelModule):
                refuse_pipelined(module)
                vars(module)["forward"] = lending(None)(module.forward)
            if isinstance(module, InPlace) or not _can_be_sharded(module):
                continue
            share, own = _size_of(module) / total, dict(options)
            if memory is not None:
                own["memory"] = max(1, int(parse_bytes(memory) * share))
            elif share < 1 and self.root_device.type == "cuda" and not options.get("pins"):
                own.setdefault("baseline", "fsdp")
            shard_at_first_call(module, Sharding(self._mesh, own, when_sharded=[self._follow]))

    def _follow(self, successors: Successors) -> None:
        """A module may share a parameter with the one that was sharded, or hold that one."""
        by_id = {id(old): new for old, new in successors}
        for module in self.lightning_module.modules():
            for table in (module._parameters, module._buffers):
                table.update({k: by_id[id(t)] for k, t in table.items() if id(t) in by_id})
        for module in self.lightning_module.modules():
            if not _can_be_sharded(module):
                stop_waiting(module)
        toggled = self.lightning_module._param_requires_grad_state
        toggled.update({new: toggled.pop(old) for old, new in successors if old in toggled})
        # Lightning keeps its metrics by id, and they are copies now.
        self.lightning_module._metric_attributes = None
        for old, new in successors:
            if old.requires_grad:
                old.register_hook(functools.partial(_pass_on, new, _versions(new)))

    def model_to_device(self) -> None:
        """But for what may be sharded, of which only the shards go there."""
        root, device = self.lightning_module, self.root_device
        _update_properties(root, device, None)
        for module in root.modules():
            is_holder = module is root or isinstance(module, nn.ParameterList | nn.ParameterDict)
            if not _size_of(module):
                module.to(device)
            elif is_holder and all(map(_is_real_and_plain, module.parameters(recurse=False))):
                module._apply(lambda tensor: tensor.to(device), recurse=False)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        # A step that optimizes by itself needs the parameters, and not copies of them.
        with lending(_Gatherer() if self.lightning_module.automatic_optimization else None):
            return super().training_step(*args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with lending(_Gatherer()):
            return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with lending(_Gatherer()):
            return super().test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with lending(_Gatherer()):
            return super().predict_step(*args, **kwargs)

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module in self.lightning_module.modules():
                if isinstance(module, Sharded | ParallelModule):
                    stack.enter_context(module.no_sync())
            yield

    def post_backward(self, closure_loss: torch.Tensor) -> None:
        """Averages the gradients of parameters that are not sharded. What earlier passes left in
        them is the same on all ranks, and so stays."""
        parameters = self.lightning_module.parameters()
        plain = [p for p in parameters if p.requires_grad and not isinstance(p, DTensor)]
        if not plain:
            return
        used = gather_objects(self._mesh, [parameter.grad is not None for parameter in plain])
        for parameter, flags in zip(plain, zip(*used, strict=True), strict=True):
            if any(flags):
                grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = _mean_over_ranks(grad.to(self.root_device)).to(parameter.device)
        for group in (group for optimizer in self.optimizers for group in optimizer.param_groups):
            if len(_by_kind(group["params"])) > 1 and "foreach" in group:
                group["foreach"] = False

    def teardown(self) -> None:
        """The shards stay on their devices."""
        for module in self.lightning_module.modules() if self.lightning_module else ():
            stop_waiting(module)
        with contextlib.suppress(AttributeError):
            del self.precision_plugin.clip_grad_by_norm
        for part in (self.cluster_environment, self.precision_plugin, self.accelerator):
            part.teardown()
        self.checkpoint_io.teardown()

    # Checkpoints are the stock ones, so they open with any strategy and any number of ranks.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        with lending(None):
            return whole_state_dict(
                self.lightning_module, "save_checkpoint", keep=self.is_global_zero
            )

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        inner = optimizer._optimizer if isinstance(optimizer, LightningOptimizer) else optimizer
        return whole_optimizer_state(inner, keep=self.is_global_zero)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        root = self.lightning_module
        if any(parameter.is_meta for parameter in root.parameters()):
            raise InputError(
                "a checkpoint cannot fill a module on the meta device; build it on cpu"
            )
        root.load_state_dict(sharded_state_dict(root, checkpoint["state_dict"]), strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            optimizer.load_state_dict(sharded_optimizer_state(optimizer, state))


def _size_of(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _can_be_sharded(module: nn.Module) -> bool:
    return _size_of(module) > 0 and not any(isinstance(p, DTensor) for p in module.parameters())


def _is_real_and_plain(tensor: torch.Tensor) -> bool:
    return not isinstance(tensor, DTensor) and not tensor.is_meta


def _unsharded(root: nn.Module) -> list[torch.Tensor]:
    return list(filter(_is_real_and_plain, (*root.parameters(), *root.buffers())))


def _by_kind(parameters: Any) -> list[list[torch.Tensor]]:
    """Those with a gradient: sharded ones and plain ones, which no op takes together."""
    kinds: dict[bool, list[torch.Tensor]] = {}
    for parameter in parameters:
        if parameter.grad is not None:
            kinds.setdefault(isinstance(parameter, DTensor), []).append(parameter)
    return list(kinds.values())


def _clip_by_norm(optimizer: Optimizer, clip_val: float) -> None:
    kinds = _by_kind(p for group in optimizer.param_groups for p in group["params"])
    norms: list[Any] = [nn.utils.get_total_norm([p.grad for p in kind]) for kind in kinds]  # type: ignore[misc]
    norms = [norm.full_tensor() if isinstance(norm, DTensor) else norm for norm in norms]
    for kind in kinds:
        nn.utils.clip_grads_with_norm_(kind, clip_val, nn.utils.get_total_norm(norms))


def _mean_over_ranks(tensor: torch.Tensor) -> torch.Tensor:
    share = (tensor.to_dense() / dist.get_world_size()).contiguous()
    dist.all_reduce(share)
    return share


def _versions(parameter: torch.Tensor) -> tuple[int, int]:
    return parameter._version, local_of(parameter)._version


def _pass_on(new: torch.Tensor, versions: tuple[int, int], grad: torch.Tensor) -> None:
    """The step had used a parameter before it called that one's module."""
    if _versions(new) != versions:
        raise InputError(
            "the step uses a parameter from before its module was sharded, which no longer trains. "
            "Read it from its module in each step"
        )
    torch.autograd.backward(new, sharded_like(new, _mean_over_ranks(grad.to(new.device))))


class _Gatherer(Lender):
    """For sharded parameters that a step uses outside their plan. All ranks must use the same."""

    def __init__(self) -> None:
        self._lent: dict[tuple[int, bool], torch.Tensor] = {}

    def lend(self, stored: torch.Tensor) -> torch.Tensor:
        if not isinstance(stored, DTensor):
            return stored
        key = id(stored), torch.is_grad_enabled()
        if stored.requires_grad and not stored._post_accumulate_grad_hooks:
            # no_sync then keeps no partial sums in .grad, to which our gradient could not be added.
            stored.register_post_accumulate_grad_hook(lambda _: None)
        if key not in self._lent:
            self._lent[key] = _Gather.apply(stored)
        return self._lent[key]


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stored: DTensor) -> torch.Tensor:
        ctx.stored = stored
        return stored.full_tensor().detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return sharded_like(ctx.stored, _mean_over_ranks(grad))

"""transformers' Trainer, with its model sharded by a plan."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import nn
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from shardplan.calls import LocalCaller
from shardplan.ddp_calls import DdpCaller
from shardplan.errors import InputError
from shardplan.integrations.accelerate import Accelerator
from shardplan.integrations.all_ranks import require_holders
from shardplan.integrations.in_place import (
    InPlace,
    checked_options,
    refuse_pipelined,
    shard_at_first_call,
    stand_in_for,
    when_sharded,
)
from shardplan.integrations.loading import load_pretrained
from shardplan.integrations.methods import saved_state
from shardplan.integrations.whole_state import (
    gathered,
    giving_whole_states,
    sharded_optimizer_state,
    unwrapped,
)
from shardplan.parallel import ParallelModule

__all__ = ["Trainer", "TrainerMixin"]

# Those that work element by element, with the planner's name for their state.
_OPTIMIZERS = {
    "adamw_torch": "adamw",
    "adamw_torch_fused": "adamw",
    "sgd": "sgd",
    "rmsprop": "rmsprop",
    "adagrad": "rmsprop",
}
_REFUSED_ARGUMENTS = {
    "auto_find_batch_size": "one rank's retry would leave the others waiting",
    "bf16_full_eval": "it would recast the sharded weights; use bf16",
    "fp16_full_eval": "it would recast the sharded weights; use fp16",
}


class TrainerMixin:
    """Goes before a subclass of the stock Trainer: `class Mine(TrainerMixin, SFTTrainer)`.
    `shardplan` has `mesh`, and the other options of `parallelize`."""

    args: Any
    accelerator: Any
    model: Any
    optimizer: Any
    lr_scheduler: Any
    callback_handler: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise InputError(f"TrainerMixin must come first among the bases of {cls.__name__}")

    def __init__(
        self,
        model: Any = None,
        *args: Any,
        shardplan: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self._plan_options = checked_options(shardplan)
        parallel = model if isinstance(model, ParallelModule) else None
        self._is_given_sharded = parallel is not None
        if parallel is not None:
            _check_sharded(parallel, self._plan_options, kwargs)
            model = parallel._model
        self._stock.__init__(model, *args, **kwargs)
        if parallel is not None:
            self._is_given_sharded = False
            self._scale_counts(model)
            model = stand_in_for(self._with_ddp_numbers(parallel), self.accelerator.sharding())
            self.model = self.model_wrapped = self.callback_handler.model = model

    @property
    def _stock(self) -> Any:
        return super()

    def _with_ddp_numbers(self, model: ParallelModule) -> ParallelModule:
        caller: Any = model._caller
        if self._plan_options["batch"] == "local":
            return model
        return ParallelModule(DdpCaller.beside(caller), model._unset)

    def create_accelerator_and_postprocess(self) -> None:
        self._stock.create_accelerator_and_postprocess()
        for name, why in _REFUSED_ARGUMENTS.items():
            if getattr(self.args, name, False):
                raise InputError(f"{name} does not work with a sharded model: {why}")
        if self.args.n_gpu > 1:
            raise InputError("start one process for each GPU, with torchrun or accelerate launch")
        Accelerator.replace(
            self.accelerator,
            self._plan_options,
            microbatches=self.args.gradient_accumulation_steps,
            optimizer=_OPTIMIZERS.get(self.args.optim, "adamw"),
        )

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        is_own = self.optimizer is not None or getattr(self, "optimizer_cls_and_kwargs", None)
        if not is_own and self.args.optim not in _OPTIMIZERS:
            raise InputError(
                f"optim={self.args.optim.value!r} does not work on sharded parameters; use one of "
                + ", ".join(_OPTIMIZERS)
            )
        return self._stock.create_optimizer(*args, **kwargs)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Only its shards go there."""
        if not self._take_over(model):
            self._stock._move_model_to_device(model, device)

    def _wrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return model if self._take_over(model) else self._stock._wrap_model(model, *args, **kwargs)

    def _take_over(self, model: nn.Module) -> bool:
        if isinstance(model, InPlace) or self._is_given_sharded:
            return True
        if self.accelerator.num_processes > 1:
            self._scale_counts(model)
            shard_at_first_call(model, self.accelerator.sharding())
        return isinstance(model, InPlace)

    def _scale_counts(self, model: nn.Module) -> None:
        if self._plan_options["batch"] == "local" and "_counts_all_ranks" not in vars(model):
            hook = functools.partial(_count_all_ranks, self.accelerator.num_processes)
            vars(model)["_counts_all_ranks"] = model.register_forward_pre_hook(
                hook, with_kwargs=True
            )

    def prediction_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """The last batch is filled up with repeats, whose ranks' losses then count for less."""
        if not isinstance(model, InPlace):
            return self._stock.prediction_step(model, *args, **kwargs)
        loader = self.accelerator.gradient_state
        has_repeats = loader.end_of_dataloader and loader.remainder > 0
        model._sharding.wants_own_scalars = has_repeats or "loss" in self.args.include_for_metrics
        try:
            return self._stock.prediction_step(model, *args, **kwargs)
        finally:
            model._sharding.wants_own_scalars = False

    # Checkpoints have the stock Trainer's files, so they open with any number of ranks.

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        state = state_dict or saved_state(self.model)
        require_holders(state, "save_model")
        self._stock._save(output_dir, gathered(state, keep=self.args.should_save))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        with giving_whole_states([self.optimizer], keep=self.args.should_save):
            self._stock._save_optimizer_and_scheduler(output_dir)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._stock._save_checkpoint(*args, **kwargs)
        self.accelerator.wait_for_everyone()

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        model = self.model if model is None else model
        self._take_over(model)
        load_pretrained(model, os.path.abspath(resume_from_checkpoint))

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)  # type: ignore[attr-defined]

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        files = [os.path.join(checkpoint or "", name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)]
        if checkpoint is None or not all(map(os.path.isfile, files)):
            return
        optimizer = unwrapped(self.optimizer)
        whole = torch.load(files[0], "cpu", weights_only=True, mmap=True)
        self.lr_scheduler.load_state_dict(torch.load(files[1], weights_only=True))
        when_sharded(
            self.model, lambda: optimizer.load_state_dict(sharded_optimizer_state(optimizer, whole))
        )


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """transformers' Trainer, with one more argument: see TrainerMixin."""


def _check_sharded(model: ParallelModule, options: dict[str, Any], kwargs: dict[str, Any]) -> None:
    refuse_pipelined(model)
    if not isinstance(model._caller, LocalCaller):
        raise InputError(
            'a trainer gives each rank its own rows: pass batch="local" to parallelize'
        )
    if options.keys() != {"batch"} or (
        options["batch"] == "local" and isinstance(model._caller, DdpCaller)
    ):
        raise InputError("the model is sharded already, so shardplan= would have no effect")
    if kwargs.get("peft_config") is not None:
        raise InputError("the model is sharded already: call get_peft_model before parallelize")
    if getattr(kwargs.get("args"), "precompute_ref_log_probs", False):
        raise InputError("precompute_ref_log_probs needs a model that is not sharded yet")


def _count_all_ranks(ranks: int, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """With batch="local" the summed loss is that of all ranks, and the Trainer expects one's."""
    if kwargs.get("num_items_in_batch") is None:
        return None
    return args, {**kwargs, "num_items_in_batch": kwargs["num_items_in_batch"] * ranks}

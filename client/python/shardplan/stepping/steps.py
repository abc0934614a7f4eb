"""`step` and `evaluate`."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from shardplan import trees
from shardplan.calls import LocalCaller
from shardplan.capture.tape import TensorType
from shardplan.ddp_calls import DdpCaller
from shardplan.errors import InputError
from shardplan.local_batches import LocalCall
from shardplan.parallel import ParallelModule, sharded_module
from shardplan.runtime.eager import EagerRunner
from shardplan.stepping import passes
from shardplan.stepping.batches import Batch
from shardplan.stepping.shares import Share


def step(model: nn.Module, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Runs a whole batch forward and backward, adds to the gradients, and returns the batch's loss
    on every rank. The loss is the model's result named "loss", or else its first scalar one."""
    sharded = sharded_module(model, "step")
    if sharded.plan.message.options.inference:
        raise InputError("step needs a plan for training, but this one is for inference")
    if not torch.is_grad_enabled():
        raise InputError("step needs gradients; without them, use shardplan.evaluate")
    batch = _batch_of(sharded, args, kwargs)
    if batch is None or _is_eager(batch):
        loss = loss_in(_call_at_once(model, sharded, batch, args, kwargs))
        loss = passes.whole_result(loss, sharded._transport)
        loss.backward()
        return loss.detach()
    results = [v.capture.trace for v, _ in batch.prepared if v.capture.trace]
    (place, *others) = {_place_of_loss(each.results, each.result_form) for each in results}
    if others:
        raise InputError("the model gives different kinds of results for different microbatches")
    index = sum(isinstance(leaf, TensorType) for leaf in results[0].results[:place])
    if not results[0].tape.results[index].storage.requires_grad:
        raise InputError("the loss depends on nothing that requires a gradient")
    microbatches = batch.microbatches(batch.shares(index))
    total = passes.train(batch, microbatches, index, _compiled(model, sharded))
    batch.hand_back_gradients()
    return total.to(results[0].results[place].dtype)


@torch.no_grad()
def evaluate(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The model's results for a whole batch, without gradients, as plain tensors on every rank. It
    leaves train() or eval() as it is."""
    sharded = sharded_module(model, "evaluate")
    batch = _batch_of(sharded, args, kwargs)
    if batch is None or _is_eager(batch):
        leaves, form = trees.flatten(_call_at_once(model, sharded, batch, args, kwargs))
        whole = [
            passes.whole_result(x, sharded._transport) if isinstance(x, torch.Tensor) else x
            for x in leaves
        ]
        return trees.unflatten(whole, form)
    sized = batch.whole().sized
    tensors = iter(_own_rows(batch, _whole_results(batch, _compiled(model, sharded))))
    results = sized.trace.results
    leaves = [next(tensors) if isinstance(x, TensorType) else sized.evaluate(x) for x in results]
    return trees.unflatten(leaves, sized.trace.result_form)


def _batch_of(sharded: ParallelModule, args: Any, kwargs: Any) -> Batch | None:
    """None if the plan takes a batch at once."""
    caller = sharded._caller
    if isinstance(caller, DdpCaller):
        raise InputError('step and evaluate need batch="global" or "local", not "ddp"')
    options, is_pipelined = caller.variants.planner.request.options, bool(caller.variants.stage)
    if not is_pipelined and options.microbatches <= 1:
        return None
    sharded._unset.require_loaded(sharded._model)
    call = caller.call_of(args, kwargs)
    if call.obstacle and is_pipelined:
        raise InputError(f"a pipeline must join the ranks' batches, but {call.obstacle}")
    if call.obstacle:
        return None
    batch = Batch(caller, call)
    batch.prepare()
    return batch


def _is_eager(batch: Batch) -> bool:
    return any(isinstance(execution.runner, EagerRunner) for _, execution in batch.prepared)


def _call_at_once(
    model: nn.Module, sharded: ParallelModule, batch: Batch | None, args: Any, kwargs: Any
) -> Any:
    if batch is not None and len(batch.calls) > 1:
        warnings.warn(
            "shardplan: the whole model runs eagerly, where the shares of microbatches cannot be "
            "told, so the batch runs at once",
            stacklevel=3,
        )
    if batch is None or isinstance(batch.call, LocalCall):
        return model(*args, **kwargs)
    runners = (execution.runner for _, execution in batch.prepared)
    sharded._caller.variants.held.flush()
    eager = next(runner for runner in runners if isinstance(runner, EagerRunner))
    return sharded._caller.run_eagerly(eager, batch.call)


def _compiled(model: nn.Module, sharded: ParallelModule) -> passes.Compiled:
    is_compiled = model is not sharded or vars(sharded).get("_compiled_call_impl") is not None
    if is_compiled and sharded._is_pipelined:
        warnings.warn("shardplan: a pipeline's stages run without torch.compile", stacklevel=3)
    return model if is_compiled and not isinstance(sharded._caller, LocalCaller) else None


def loss_in(results: Any) -> torch.Tensor:
    leaves, form = trees.flatten(results)
    loss: torch.Tensor = leaves[_place_of_loss(leaves, form)]
    return loss


def _place_of_loss(leaves: Sequence[Any], form: trees.Form) -> int:
    scalars = [
        place
        for place, x in enumerate(leaves)
        if isinstance(x, torch.Tensor | TensorType) and not x.shape and x.dtype.is_floating_point
    ]
    if not scalars:
        raise InputError(
            "step needs a model that returns its loss, as a scalar. Pass the labels, or wrap the "
            "model in a module whose forward computes the loss"
        )
    paths = trees.paths(form)
    return next((place for place in scalars if paths[place][-1:] == ("loss",)), scalars[0])


def _whole_results(batch: Batch, compiled: passes.Compiled) -> list[torch.Tensor]:
    def run(shares: Sequence[Share]) -> list[list[torch.Tensor]]:
        return passes.forward(batch, batch.microbatches(shares), compiled)

    whole, first = batch.whole().sized, batch.rows(0).sized
    count = sum(isinstance(leaf, TensorType) for leaf in whole.trace.results)
    plain, results = run([Share(1.0, {})] * len(batch.calls)), []
    for index, value in enumerate(whole.trace.tape.results[:count]):
        shape, own = whole.shape(value), first.shape(first.trace.tape.results[index])
        dims = [dim for dim, n in enumerate(shape) if n is None or own[dim : dim + 1] != [n]]
        parts = [each[index] for each in plain]
        if len(parts) == 1 or not (dims or value.storage.from_arguments):
            results.append(parts[0])
        elif not dims:
            shares = batch.shares(index)
            if any(share.scales for share in shares):
                parts = [each[index] for each in run(shares)]
            results.append(_weighted_sum(parts, shares, value.name))
        else:
            results.append(_joined(parts, dims, shape, value.name))
    return results


def _joined(parts: list[torch.Tensor], dims: list[int], shape: Any, name: str) -> torch.Tensor:
    is_by_rows = len(dims) == 1 and all(part.dim() == len(shape) for part in parts)
    if not is_by_rows or shape[dims[0]] not in (None, sum(part.shape[dims[0]] for part in parts)):
        raise InputError(f"the result '{name}' is not laid out row by row, so it cannot be joined")
    return torch.cat(parts, dims[0])


def _weighted_sum(parts: list[torch.Tensor], shares: list[Share], name: str) -> torch.Tensor:
    dtype = parts[0].dtype
    if not (dtype.is_floating_point or dtype.is_complex):
        if all(share == (1, {}) for share in shares):
            return torch.stack(parts).sum(0, dtype=dtype)
        if all(torch.equal(part, parts[0]) for part in parts):
            return parts[0]
        raise InputError(f"the result '{name}' is no sum over rows, so it cannot be combined")
    wide = torch.promote_types(dtype, torch.float32)
    terms = [x.to(wide) * each.weight for x, each in zip(parts, shares, strict=True) if each.weight]
    return sum(terms, torch.zeros_like(parts[0], dtype=wide)).to(dtype)


def _own_rows(batch: Batch, results: list[torch.Tensor]) -> list[torch.Tensor]:
    caller, call = batch.caller, batch.call
    if not isinstance(caller, LocalCaller) or not isinstance(call, LocalCall):
        return results
    cuts = caller.cuts_for(batch.prepared[0][0], call)
    if isinstance(cuts, str):
        raise InputError(f"the results cannot be cut into the ranks' rows, since {cuts}")
    rank = caller.batches.exchange.own
    start, count = sum(call.counts[:rank]), call.counts[rank]
    for index, cut in enumerate(cuts):
        if cut.row_dim is not None:
            rows = results[index].narrow(cut.row_dim, start * cut.per_row, count * cut.per_row)
            results[index] = rows.clone()
    return caller.unpadded(results, cuts, call)

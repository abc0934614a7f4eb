"""Models to cut into stages, and a comparison of a stage with the unsharded model."""

import os

import families
import torch
import torch.distributed as dist
from oracle import whole
from torch import nn
from torch.nn import functional

import shardplan

SCHEDULES = {"1f1b": {}, "interleaved": {"stage_chunks": 2}, "zbv": {}}
THOROUGH = bool(os.environ.get("SHARDPLAN_THOROUGH"))


def sampled(always, others):
    """Cases for `parametrize`."""
    return [*always, *(case for case in others if THOROUGH and case not in always)]


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(width), dropout
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        hidden = functional.dropout(self.up(self.norm(x)).tanh(), self.dropout, self.training)
        return x + self.down(hidden)


class Stack(nn.Module):
    """The head is tied to the embedding, and the first block's result skips all the others."""

    def __init__(self, layers=4, width=8, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(families.VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(layers))
        self.head, self.unused = nn.Linear(width, families.VOCABULARY), nn.Linear(2, 2)
        self.head.weight = self.embedding.weight

    def forward(self, input_ids, labels):
        x = skip = self.blocks[0](self.embedding(input_ids))
        for block in self.blocks[1:]:
            x = block(x)
        logits = self.head(x + skip)
        loss = functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return {"loss": loss, "logits": logits}


def stack(rows=12, **sizes):
    torch.manual_seed(0)
    model, (ids, labels) = Stack(**sizes).double(), families.tokens(rows, 6)
    return model, {"input_ids": ids, "labels": labels}


def rows_of(batch, start, stop):
    return {name: tensor[start:stop] for name, tensor in batch.items()}


def loss_of(results):
    return results if isinstance(results, torch.Tensor) else results["loss"]


def cut(model, batch, mesh, schedule, size=2, **options):
    """Into as many stages as the mesh's first axis has, with microbatches of `size` rows."""
    options = {"microbatches": len(batch["labels"]) // size} | SCHEDULES[schedule] | options
    sharded = shardplan.parallelize(
        model,
        (),
        mesh,
        rows_of(batch, 0, size),
        pipeline=mesh.shape[0],
        schedule=schedule,
        **options,
    )
    assert sharded.plan.message.pipeline.schedule == schedule
    return sharded


def assert_stage_is_same(sharded, plain, tolerance=1e-9):
    """Its weights, gradients and buffers; and that the stages have all parameters among them."""
    expected = dict(plain.named_parameters())
    largest = max(
        (float(p.grad.abs().max()) for p in expected.values() if p.grad is not None), default=0
    )
    for name, parameter in sharded.named_parameters():
        grad, right = parameter.grad, expected[name]
        assert (grad is None) == (right.grad is None), name
        if grad is not None:
            torch.testing.assert_close(
                whole(grad),
                right.grad,
                atol=tolerance * largest,
                rtol=0,
                msg=lambda m, n=name: f"{n}: {m}",
            )
        torch.testing.assert_close(whole(parameter), right, atol=tolerance, rtol=0, msg=name)
    for name, buffer in sharded.named_buffers():
        torch.testing.assert_close(whole(buffer), plain.get_buffer(name), msg=name)
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, set(dict(sharded.named_parameters())))
    assert set().union(*everyone) == set(expected)
    assert all(own < set(expected) for own in everyone) == sharded.plan.message.HasField("pipeline")


def assert_trains_the_same(sharded, plain, batch, tolerance=1e-9, steps=2, reference=None):
    """`reference` runs the unsharded model forward and backward, and gives the loss."""
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (sharded, plain)]
    for _ in range(steps):
        loss = shardplan.step(sharded, **batch)
        if reference is None:
            (expected := loss_of(plain(**batch))).backward()
        else:
            expected = reference(plain, batch)
        norm = shardplan.clip_grad_norm_(sharded, 0.5)
        expected_norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        torch.testing.assert_close(loss, expected.detach(), rtol=tolerance, atol=0)
        torch.testing.assert_close(norm, expected_norm, rtol=tolerance, atol=0)
        assert_stage_is_same(sharded, plain, tolerance)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def by_microbatches(size):
    """For what depends on the cut: each microbatch's loss, by its share of the labels."""

    def reference(plain, batch):
        total, count = 0, (batch["labels"] != -100).sum()
        for start in range(0, len(batch["labels"]), size):
            rows = rows_of(batch, start, start + size)
            loss = loss_of(plain(**rows)) * (rows["labels"] != -100).sum() / count
            loss.backward()
            total = total + loss.detach()
        return total

    return reference

"""shardplan.chunk: results, measured memory, and the module's manners."""

import chunk_models
import pytest
import torch
import torch.nn.functional as F
from chunk_models import measured_peak
from torch import nn

import shardplan

# No chunk size divides these lengths.
MODELS = {
    "attention": lambda: chunk_models.attention(length=701, width=64, heads=4),
    "vit": lambda: chunk_models.vit(batch=3, pixels=320, width=48, heads=6, layers=2),
    "gpt2": lambda: chunk_models.gpt2(batch=1, length=601, width=48, heads=6, layers=2),
    "evoformer": lambda: chunk_models.evoformer(sequences=13, residues=83, width=16, heads=4),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_measured_peak_keeps_to_the_budget_and_the_prediction(name):
    torch.manual_seed(0)
    model, args = MODELS[name]()
    budget = int(0.15 * measured_peak(model, *args))
    small = shardplan.chunk(model, args, memory=budget)
    torch.testing.assert_close(small(*args), model(*args), atol=1e-4, rtol=1e-4)
    measured = measured_peak(small, *args)
    assert measured <= budget
    assert small.peak_bytes == pytest.approx(measured, rel=0.1)


class LanguageHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 500)

    def forward(self, hidden, *, labels):
        loss = F.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())
        return {"rows": len(hidden), "loss": loss}


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_mean_loss_counts_the_rows_of_all_chunks(dtype):
    model, hidden = LanguageHead().to(dtype), torch.randn(3, 67, 8, dtype=dtype)
    labels = torch.randint(500, (3, 67))
    labels[0] = labels[1, :40] = -100
    small = shardplan.chunk(model, (hidden,), "32KiB", {"labels": labels})
    assert small.peak_bytes < small.peak_bytes_before / 10
    torch.testing.assert_close(small(hidden, labels=labels), model(hidden, labels=labels))


def wide_mlp():
    return nn.Sequential(
        nn.Linear(8, 512), nn.ReLU(), nn.Linear(512, 8), nn.BatchNorm1d(8), nn.Dropout(0.5)
    )


def test_training_mode_draws_and_updates_as_the_model_does():
    model, twin, x = wide_mlp(), wide_mlp(), torch.randn(100, 8)
    twin.load_state_dict(model.state_dict())
    small = shardplan.chunk(model, (x,), "64KiB")
    for training in (True, False):
        torch.manual_seed(1)
        expected = twin.train(training)(x)
        torch.manual_seed(1)
        torch.testing.assert_close(small.train(training)(x), expected)
        torch.testing.assert_close(small.state_dict(), twin.state_dict())


def test_an_op_without_a_rule_draws_from_the_models_generator():
    model, x = chunk_models.Function(torch._standard_gamma), torch.rand(4, 8) + 1
    small = shardplan.chunk(model, x, "1MiB")
    torch.manual_seed(1)
    expected = [model(x), model(x)]
    torch.manual_seed(1)
    torch.testing.assert_close([small(x), small(x)], expected)


def test_a_size_from_the_data_follows_each_call():
    model = chunk_models.Function(
        lambda x: (h := x[x[:, 0] > 0]).view(-1, 2, 4).sum(0) / h.shape[0]
    )
    small = shardplan.chunk(model, torch.randn(20, 8), "1MiB")
    for shift in (0.5, 3):
        x = torch.randn(20, 8) + shift
        torch.testing.assert_close(small(x), model(x))


def test_a_number_from_item_is_refused():
    model = chunk_models.Function(lambda x: x * (x > 0).sum().item())
    with pytest.raises(shardplan.InputError, match=r"node 'mul' .* without \.item"):
        shardplan.chunk(model, torch.randn(20, 8), "1MiB")


def test_other_shapes_and_new_weights_give_the_models_results():
    model = wide_mlp().eval()
    small = shardplan.chunk(model, torch.randn(100, 8), "64KiB")
    small.load_state_dict(wide_mlp().state_dict())
    x = torch.randn(333, 8)
    torch.testing.assert_close(small(x), model(x))
    assert measured_peak(small, x) <= 64 << 10
    assert not small(x).requires_grad


def test_an_exported_program_brings_its_own_example():
    model, x = wide_mlp().eval(), torch.randn(100, 8)
    small = shardplan.chunk(torch.export.export(model, (x,)), memory="64KiB")
    torch.testing.assert_close(small(x), model(x))


def test_a_budget_out_of_reach_says_what_blocks_it():
    model, x = nn.Linear(8, 1024), torch.randn(256, 8)
    with pytest.raises(shardplan.ShardplanError, match=r"peak is 1 MiB .* the graph returns"):
        shardplan.chunk(model, (x,), "512KiB")
    with pytest.raises(shardplan.InputError, match="needs a budget"):
        shardplan.chunk(model, (x,))


KERNELS = {
    "promotion": (lambda x: x + x.bfloat16(), (8, 64, 128)),
    "upcast sum": (lambda x: (x > 0).sum(-1), (8, 64, 128)),
    "dropout": (lambda x: F.dropout(x, 0.5), (8, 64, 128)),
    "convolution": (
        lambda x: F.conv2d(x, x[0, :, None, :3, :3].expand(-1, 16, -1, -1)),
        (4, 16, 64, 64),
    ),
    "strided norm": (lambda x: F.layer_norm(x.transpose(0, 1), (128,)), (8, 64, 128)),
    "strided mask": (lambda x: F.scaled_dot_product_attention(x, x, x, x.mT), (4, 8, 128, 128)),
    "einsum": (lambda x: torch.einsum("sic,sjd->ijcd", x, x).flatten(2), (8, 32, 8)),
}


@pytest.mark.parametrize("name", KERNELS)
def test_the_prediction_counts_the_copies_that_kernels_make(name):
    function, shape = KERNELS[name]
    x = torch.randn(shape)
    whole = shardplan.chunk(chunk_models.Function(function), x, "1GiB")
    assert whole.peak_bytes == pytest.approx(measured_peak(whole, x), rel=0.1)


CONVOLUTIONS = {
    "sliced weight": (
        lambda x, w: F.conv2d(x[:, :64], w[:, :64]),
        (2, 128, 14, 14),
        (64, 128, 3, 3),
    ),
    "one small image": (F.conv2d, (1, 64, 16, 16), (64, 64, 3, 3)),
    "one volume": (F.conv3d, (1, 16, 12, 12, 12), (16, 16, 3, 3, 3)),
    "strided points": (lambda x, w: F.conv2d(x, w, stride=2), (1, 128, 28, 28), (128, 128, 1, 1)),
    "three channels out": (F.conv2d, (2, 16, 48, 48), (3, 16, 3, 3)),
    "upsampling": (
        lambda x, w: F.conv_transpose2d(x, w, stride=2),
        (2, 32, 28, 28),
        (32, 32, 2, 2),
    ),
    "float64": (lambda x, w: F.conv2d(x.double(), w.double()), (2, 16, 32, 32), (16, 16, 3, 3)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_the_prediction_covers_what_a_convolution_holds(name):
    function, *shapes = CONVOLUTIONS[name]
    args = tuple(map(torch.randn, shapes))
    whole = shardplan.chunk(chunk_models.Function(function), args, "1GiB")
    assert 0.98 <= whole.peak_bytes / measured_peak(whole, *args) <= 1.5


def test_a_loop_over_a_convolutions_input_channels_keeps_the_budget():
    x, budget = torch.randn(2, 256, 7, 7), 512 << 10
    model = nn.Sequential(nn.Conv2d(256, 1024, 1), nn.ReLU(), nn.Conv2d(1024, 64, 3), nn.ReLU())
    small = shardplan.chunk(model, (x,), budget)
    torch.testing.assert_close(small(x), model(x), atol=1e-4, rtol=1e-4)
    assert measured_peak(small, x) <= budget

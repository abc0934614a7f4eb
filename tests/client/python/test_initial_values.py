"""A model on the meta device gets the values that it would have on a real one, or an error."""

import pytest
import torch
import transformers
from oracle import whole
from ranks import on_pair
from torch import nn

import shardplan


class Gated(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.width, self.a, self.b = width, nn.Linear(width, width), nn.Linear(width, width)
        nn.init.zeros_(self.b.weight)
        self.a.bias.data.fill_(2)
        self.gain = nn.Parameter(torch.full((width,), 0.1))
        self.register_buffer("rates", 0.5 ** torch.arange(width), persistent=False)

    def forward(self, x):
        return self.b(self.a(x)) * self.gain + self.rates


class Forgetful(Gated):
    """It does not keep its argument, so it cannot be built again."""

    def __init__(self, half):
        super().__init__(2 * half)


@on_pair
def test_values_that_a_constructor_sets_are_found(mesh):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(8, 8), Gated(8))
    sharded = shardplan.parallelize(model, (torch.ones(4, 8),), mesh, baseline="fsdp")
    ours, real = getattr(sharded, "1"), Gated(8)
    for name in ("b.weight", "a.bias", "gain"):
        assert torch.equal(whole(ours.get_parameter(name)), real.get_parameter(name))
    assert torch.equal(whole(ours.rates), real.rates)
    assert whole(ours.a.weight).std() > 0.1


@on_pair
def test_unknown_values_must_be_loaded_before_the_first_call(mesh):
    x, real = torch.ones(4, 8), Forgetful(4)
    with torch.device("meta"):
        model = Forgetful(4)
    with pytest.warns(UserWarning, match="load them before the first call"):
        sharded = shardplan.parallelize(model, (x,), mesh, baseline="ddp")
    with pytest.raises(shardplan.InputError, match=r"gain, rates, .*b\.weight.* are unknown"):
        sharded(x)
    with torch.no_grad():
        for name, tensor in [*sharded.named_parameters(), *sharded.named_buffers()]:
            tensor.to_local().copy_(real.state_dict().get(name, real.rates))
    torch.testing.assert_close(whole(sharded(x)), real(x))


@on_pair
def test_lora_starts_at_zero_and_rotary_tables_are_right(mesh):
    import peft

    def build():
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4}
        config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
        return peft.get_peft_model(transformers.LlamaForCausalLM(config), peft.LoraConfig())

    with torch.device("meta"):
        model = build()
    ids = torch.randint(50, (2, 4))
    sharded = shardplan.parallelize(model, (ids,), mesh, baseline="fsdp")
    sharded(ids)
    for name, parameter in sharded.named_parameters():
        assert bool(whole(parameter).any()) == ("lora_B" not in name), name
    buffers = {name: whole(buffer) for name, buffer in sharded.named_buffers()}
    torch.testing.assert_close(buffers, dict(build().named_buffers()))

"""What the tests of trainers share: a launcher's environment, and small models and data."""

import contextlib
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from oracle import whole

from support.samples import THOROUGH

VOCABULARY = 53
# For tests that are about the trainer and not the model: a block takes most of a capture's time.
FEWEST_LAYERS = {"num_hidden_layers": int(THOROUGH)}
thorough = pytest.mark.skipif(not THOROUGH, reason="set SHARDPLAN_THOROUGH=1")


@contextlib.contextmanager
def launched():
    """On a rank: as if torchrun had started it. Gives the warnings of shardplan so far."""
    from accelerate.state import AcceleratorState, GradientState

    rank, count = str(dist.get_rank()), str(dist.get_world_size())
    environment = {
        **dict.fromkeys(("RANK", "LOCAL_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), count),
        **dict.fromkeys(("HF_HUB_DISABLE_TELEMETRY", "TQDM_DISABLE"), "1"),
    }
    with mock.patch.dict(os.environ, environment), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            yield lambda: [str(w.message) for w in caught if "shardplan:" in str(w.message)]
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


def small(kind, seed=0, **settings):
    """A model of transformers with one layer, odd sizes and no dropout."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
    if kind.startswith(("Llama", "Mixtral")):
        sizes |= {"intermediate_size": 20, "num_key_value_heads": 2}
    if kind.startswith("Mixtral"):
        sizes |= {"num_local_experts": 3}
    if kind.startswith("Bert"):
        sizes |= {"intermediate_size": 22, "max_position_embeddings": 16}
        sizes |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    if kind.startswith("GPT2"):
        sizes |= {"n_positions": 32, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    if kind.startswith("T5"):
        sizes |= {"d_kv": 4, "d_ff": 22, "num_decoder_layers": 1, "dropout_rate": 0}
        sizes |= {"decoder_start_token_id": 0}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    model_class = getattr(transformers, kind)
    config = model_class.config_class(initializer_range=0.2, **sizes | tokens | settings)
    torch.manual_seed(seed)
    return model_class(config)


def with_lora(model, **settings):
    import peft

    torch.manual_seed(1)
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")
    vars(config).update(settings)
    return peft.get_peft_model(model, config)


def sentences(count, seed=0):
    """Of 4 to 9 tokens."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(4, 10, (count,), generator=generator).tolist()
    return [torch.randint(3, VOCABULARY, (n,), generator=generator) for n in lengths]


def collate(rows):
    def padded(value):
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value)

    return {
        "input_ids": padded(0),
        "attention_mask": padded(0).ne(0).long(),
        "labels": padded(-100),
    }


def assert_same_weights(model, expected, tolerance=2e-5):
    ours, theirs = model.state_dict(), expected.state_dict()
    assert list(ours) == list(theirs)
    for name, tensor in theirs.items():
        torch.testing.assert_close(
            whole(ours[name]),
            whole(tensor),
            atol=tolerance,
            rtol=0,
            msg=lambda text, name=name: f"{name}: {text}",
        )

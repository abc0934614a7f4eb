"""Small models of six families, without dropout, each with a batch. Sizes are odd on purpose, so
that many shards are uneven and some are empty."""

import torch
import transformers
from torch import nn
from torch.nn import functional

VOCABULARY = 53


class NextTokenLoss(nn.Module):
    """The loss in the logits' own dtype. Hugging Face's would cast them to float32."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, labels):
        logits = self.model(input_ids).logits[:, :-1]
        return functional.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())


def tokens(batch, length):
    """Ids, and labels of which each row ignores another number."""
    ids = torch.randint(1, VOCABULARY, (batch, length))
    ignored = torch.arange(length) < torch.arange(batch)[:, None] % (length - 1)
    return ids, ids.masked_fill(ignored, -100)


def padding_mask(batch, length):
    return (torch.arange(length) < length - torch.arange(batch)[:, None] % 3).long()


def gpt2(width=16, layers=2, batch=6, length=8):
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=length + 3,
        n_embd=width,
        n_layer=layers,
        n_head=4,
        resid_pdrop=0,
        embd_pdrop=0,
        attn_pdrop=0,
        use_cache=False,
        bos_token_id=0,
        eos_token_id=0,
    )
    ids, labels = tokens(batch, length)
    return NextTokenLoss(transformers.GPT2LMHeadModel(config)), {"input_ids": ids, "labels": labels}


def llama(width=32, layers=2, batch=4, length=8):
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=width * 11 // 8 - 2,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=4,
        use_cache=False,
    )
    ids, labels = tokens(batch, length)
    return transformers.LlamaForCausalLM(config), {"input_ids": ids, "labels": labels}


def bert(width=16, layers=2, batch=4, length=7):
    config = transformers.BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        intermediate_size=2 * width - 2,
        max_position_embeddings=length + 3,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
    )
    ids, labels = tokens(batch, length)
    batch = {"input_ids": ids, "attention_mask": padding_mask(batch, length), "labels": labels}
    return transformers.BertForMaskedLM(config), batch


def t5(width=16, layers=1, batch=4, length=8):
    config = transformers.T5Config(
        vocab_size=VOCABULARY,
        d_model=width,
        d_kv=width // 4,
        d_ff=2 * width - 2,
        num_layers=layers,
        num_heads=4,
        relative_attention_num_buckets=8,
        dropout_rate=0,
        decoder_start_token_id=0,
        use_cache=False,
    )
    ids, labels = tokens(batch, length)[0], tokens(batch, length - 2)[1]
    batch = {"input_ids": ids, "attention_mask": padding_mask(batch, length), "labels": labels}
    return transformers.T5ForConditionalGeneration(config), batch


def images(batch, side):
    return {"pixel_values": torch.randn(batch, 3, side, side), "labels": torch.arange(batch) % 5}


def vit(width=16, layers=2, batch=5, length=12):
    config = transformers.ViTConfig(
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        intermediate_size=2 * width - 2,
        image_size=length,
        patch_size=4,
        num_labels=5,
    )
    return transformers.ViTForImageClassification(config), images(batch, length)


def resnet(width=16, layers=1, batch=6, length=24):
    config = transformers.ResNetConfig(
        embedding_size=width // 2 - 2,
        hidden_sizes=[width, width + 8],
        depths=[layers, layers],
        num_labels=5,
    )
    return transformers.ResNetForImageClassification(config), images(batch, length)


FAMILIES = {make.__name__: make for make in (gpt2, llama, bert, t5, vit, resnet)}
# What takes seconds to import, for Ranks to load once.
MODULES = [f"transformers.models.{name}.modeling_{name}" for name in FAMILIES]
# Their norms compute in float32, whatever the model's dtype.
CAST_DOWN = {"llama", "t5"}


def build(family, dtype=torch.float64, **sizes):
    """The model in training mode and its keyword arguments, the same on every rank."""
    torch.manual_seed(0)
    model, batch = FAMILIES[family](**sizes)
    with torch.no_grad():
        # A bias of 0 or a scale of 1 would hide one that is applied twice.
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    batch = {name: t.to(dtype) if t.is_floating_point() else t for name, t in batch.items()}
    return model.to(dtype).train(), batch

"""Text models from transformers."""

import copy
import functools

import torch

from .common import LENGTH, ROWS, VOCABULARY, Entry, integers, padding_mask

# Special tokens lie below this id, so that random text holds none by accident.
FIRST_WORD = 16


def entry(kind, class_name, inputs, *shared_sizes, **own_sizes):
    """`inputs` makes a batch from the config. Later sizes override earlier ones."""
    sizes = {key: value for group in (*shared_sizes, own_sizes) for key, value in group.items()}

    def model_class():
        import transformers

        return getattr(transformers, class_name)

    def config():
        # Configs keep and change the lists and dicts that they are given.
        return model_class().config_class(**copy.deepcopy(sizes))

    return Entry(kind, lambda: model_class()(config()), lambda: inputs(config()))


def text(config, length=LENGTH):
    pad = getattr(getattr(config, "text_config", config), "pad_token_id", None) or 0
    mask = padding_mask(length)
    ids = torch.randint(FIRST_WORD, VOCABULARY, (ROWS, length))
    return {"input_ids": ids.masked_fill(mask == 0, pad), "attention_mask": mask}


def next_tokens(config, length=LENGTH):
    batch = text(config, length)
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def masked_tokens(config, length=LENGTH):
    batch = text(config, length)
    ids = batch["input_ids"]
    hidden = (torch.rand(ids.shape) < 0.15) & (batch["attention_mask"] == 1)
    # A row without a label would have no loss of its own.
    hidden[torch.arange(ROWS), integers(length // 2)] = True
    return batch | {
        "input_ids": ids.masked_fill(hidden, FIRST_WORD - 1),
        "labels": ids.masked_fill(~hidden, -100),
    }


def masked_tokens_with_global_attention(config):
    batch = masked_tokens(config)
    first = (torch.arange(LENGTH) == 0).long().repeat(ROWS, 1)
    return batch | {"global_attention_mask": first}


def permuted_tokens(config):
    """XLNet predicts chosen positions, each seeing only what is earlier in a random order."""
    batch = text(config)
    order = torch.rand(ROWS, LENGTH)
    chosen = order[:, : LENGTH // 2].topk(2).indices
    return batch | {
        "perm_mask": (order[:, :, None] <= order[:, None, :]).float(),
        "target_mapping": torch.eye(LENGTH)[chosen],
        "labels": batch["input_ids"].gather(1, chosen),
    }


def text_classes(config):
    return text(config) | {"labels": integers(config.num_labels)}


def token_classes(config):
    batch = text(config)
    labels = integers(config.num_labels, LENGTH)
    return batch | {"labels": labels.masked_fill(batch["attention_mask"] == 0, -100)}


def answer_spans(config):
    start = integers(3)
    return text(config) | {"start_positions": start, "end_positions": start + integers(3)}


def targets(config):
    """Shorter than the source, so that cross-attention is not square."""
    return {"labels": next_tokens(config, LENGTH - 2)["labels"]}


def translations(config):
    return text(config) | targets(config)


def decoder(class_name, *shared_sizes, kind="decoder", **sizes):
    return entry(kind, class_name, next_tokens, *shared_sizes, **sizes)


def seq2seq(class_name, *shared_sizes, kind="encoder-decoder", **sizes):
    return entry(kind, class_name, translations, *shared_sizes, **sizes)


experts = functools.partial(decoder, kind="experts")
recurrent = functools.partial(decoder, kind="state-space")
encoder = functools.partial(entry, "encoder")

WORDS = {"vocab_size": VOCABULARY}
STACK = {"hidden_size": 32, "num_hidden_layers": 2}
HEADS = STACK | {"num_attention_heads": 4}
LAYERS = HEADS | {"intermediate_size": 64}
BERT = WORDS | LAYERS
# Grouped-query attention only where the default config has it.
MHA = BERT | {"num_key_value_heads": 4}
GQA = BERT | {"num_key_value_heads": 2}
# Shorter than a row, or the window would hide nothing.
WINDOW = {"sliding_window": 8}
GEMMA = GQA | WINDOW | {"head_dim": 8, "query_pre_attn_scalar": 8}
GEMMA3 = GEMMA | {"layer_types": ["sliding_attention", "full_attention"]}
ENDS = {"bos_token_id": 1, "eos_token_id": 2}
SPECIAL = ENDS | {"pad_token_id": 0}
GPT = WORDS | ENDS | {"n_embd": 32, "n_layer": 2, "n_head": 4}
OPT = WORDS | HEADS | {"ffn_dim": 64, "word_embed_proj_dim": 32}
T5 = WORDS | {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
TWO_STACKS = {"d_model": 32} | {
    f"{side}_{size}": value
    for side in ("encoder", "decoder")
    for size, value in {"layers": 2, "ffn_dim": 64, "attention_heads": 4}.items()
}
BART = WORDS | TWO_STACKS
ROUTED = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
QWEN_EXPERTS = ROUTED | {"num_experts": 8, "shared_expert_intermediate_size": 32}
LATENT_ATTENTION = {
    "kv_lora_rank": 16,
    "q_lora_rank": 24,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}

MODELS = {
    "llama": decoder("LlamaForCausalLM", MHA),
    "mistral": decoder("MistralForCausalLM", GQA, WINDOW),
    "qwen2": decoder("Qwen2ForCausalLM", MHA),
    "qwen3": decoder("Qwen3ForCausalLM", MHA, head_dim=8),
    "gemma": decoder("GemmaForCausalLM", MHA, head_dim=8),
    "gemma2": decoder("Gemma2ForCausalLM", GEMMA),
    "gemma3": decoder("Gemma3ForCausalLM", GEMMA3),
    "phi": decoder("PhiForCausalLM", MHA),
    "phi3": decoder("Phi3ForCausalLM", MHA, SPECIAL),
    "gpt2": decoder("GPT2LMHeadModel", GPT),
    "gpt-neo": decoder(
        "GPTNeoForCausalLM",
        WORDS,
        ENDS,
        hidden_size=32,
        num_layers=2,
        num_heads=4,
        attention_types=[[["global", "local"], 1]],
        window_size=8,
    ),
    "gpt-neox": decoder("GPTNeoXForCausalLM", BERT),
    "gptj": decoder("GPTJForCausalLM", GPT, rotary_dim=4),
    "gpt-bigcode": decoder("GPTBigCodeForCausalLM", GPT),
    "codegen": decoder("CodeGenForCausalLM", GPT, rotary_dim=4),
    "opt": decoder("OPTForCausalLM", OPT),
    "falcon": decoder("FalconForCausalLM", WORDS, HEADS),
    "bloom": decoder("BloomForCausalLM", WORDS, hidden_size=32, n_layer=2, n_head=4),
    "mpt": decoder("MptForCausalLM", WORDS, d_model=32, n_layers=2, n_heads=4),
    "olmo": decoder("OlmoForCausalLM", MHA, eos_token_id=2),
    "olmo2": decoder("Olmo2ForCausalLM", MHA, eos_token_id=2),
    "granite": decoder("GraniteForCausalLM", MHA),
    "cohere": decoder("CohereForCausalLM", MHA, eos_token_id=2),
    "stablelm": decoder("StableLmForCausalLM", MHA),
    "starcoder2": decoder("Starcoder2ForCausalLM", GQA, ENDS),
    "smollm3": decoder("SmolLM3ForCausalLM", GQA, SPECIAL, no_rope_layer_interval=2),
    "glm4": decoder("Glm4ForCausalLM", GQA, head_dim=8, pad_token_id=0, eos_token_id=2),
    "xglm": decoder(
        "XGLMForCausalLM", WORDS, d_model=32, ffn_dim=64, num_layers=2, attention_heads=4
    ),
    "xlnet": entry(
        "decoder",
        "XLNetLMHeadModel",
        permuted_tokens,
        WORDS,
        d_model=32,
        n_layer=2,
        n_head=4,
        d_inner=64,
    ),
    "mixtral": experts("MixtralForCausalLM", GQA),
    "qwen2-moe": experts("Qwen2MoeForCausalLM", MHA, QWEN_EXPERTS),
    "qwen3-moe": experts("Qwen3MoeForCausalLM", GQA, ROUTED, num_experts=8),
    "qwen3-next": experts(
        "Qwen3NextForCausalLM",
        GQA,
        QWEN_EXPERTS,
        head_dim=8,
        layer_types=["linear_attention", "full_attention"],
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
    ),
    "deepseek-v3": experts(
        "DeepseekV3ForCausalLM",
        MHA,
        ROUTED,
        LATENT_ATTENTION,
        n_routed_experts=8,
        n_group=2,
        topk_group=1,
        first_k_dense_replace=1,
    ),
    "gpt-oss": experts("GptOssForCausalLM", GQA, WINDOW, head_dim=8, num_local_experts=8),
    "olmoe": experts("OlmoeForCausalLM", MHA, num_experts=8, num_experts_per_tok=2, eos_token_id=2),
    "granite-moe": experts("GraniteMoeForCausalLM", MHA),
    "phi-moe": experts("PhimoeForCausalLM", GQA, num_local_experts=8),
    "glm4-moe": experts("Glm4MoeForCausalLM", GQA, ROUTED, n_routed_experts=8),
    "llama4": experts(
        "Llama4ForCausalLM",
        GQA,
        head_dim=8,
        intermediate_size_mlp=64,
        num_local_experts=4,
        no_rope_layer_interval=2,
        attention_chunk_size=8,
    ),
    "switch": seq2seq(
        "SwitchTransformersForConditionalGeneration",
        T5,
        kind="experts",
        num_decoder_layers=2,
        num_sparse_encoder_layers=1,
        num_sparse_decoder_layers=1,
        expert_capacity=4,
        decoder_start_token_id=0,
    ),
    "nllb-moe": seq2seq(
        "NllbMoeForConditionalGeneration",
        BART,
        kind="experts",
        num_experts=4,
        encoder_sparse_step=2,
        decoder_sparse_step=2,
    ),
    "mamba": recurrent("MambaForCausalLM", WORDS, STACK),
    "mamba2": recurrent(
        "Mamba2ForCausalLM",
        WORDS,
        STACK,
        num_heads=8,
        head_dim=8,
        n_groups=2,
        state_size=16,
        chunk_size=8,
    ),
    "falcon-mamba": recurrent("FalconMambaForCausalLM", WORDS, STACK),
    "jamba": recurrent(
        "JambaForCausalLM", GQA, num_experts=4, attn_layer_period=2, attn_layer_offset=1
    ),
    "rwkv": recurrent("RwkvForCausalLM", WORDS, STACK),
    "recurrent-gemma": recurrent(
        "RecurrentGemmaForCausalLM", BERT, num_hidden_layers=3, attention_window_size=8
    ),
    "bert": encoder("BertForMaskedLM", masked_tokens, BERT),
    "roberta": encoder("RobertaForSequenceClassification", text_classes, BERT),
    "xlm-roberta": encoder("XLMRobertaForTokenClassification", token_classes, BERT),
    "albert": encoder("AlbertForMaskedLM", masked_tokens, BERT, embedding_size=16),
    "distilbert": encoder(
        "DistilBertForQuestionAnswering",
        answer_spans,
        WORDS,
        dim=32,
        hidden_dim=64,
        n_layers=2,
        n_heads=4,
    ),
    "electra": encoder("ElectraForMaskedLM", masked_tokens, BERT, embedding_size=16),
    "deberta": encoder("DebertaForMaskedLM", masked_tokens, BERT),
    "deberta-v2": encoder("DebertaV2ForSequenceClassification", text_classes, BERT),
    "modernbert": encoder(
        "ModernBertForMaskedLM",
        masked_tokens,
        BERT,
        SPECIAL,
        cls_token_id=1,
        sep_token_id=2,
        local_attention=8,
    ),
    "mpnet": encoder("MPNetForMaskedLM", masked_tokens, BERT),
    "convbert": encoder("ConvBertForMaskedLM", masked_tokens, BERT, embedding_size=32),
    "funnel": encoder(
        "FunnelForMaskedLM",
        masked_tokens,
        WORDS,
        block_sizes=[1, 1],
        num_decoder_layers=1,
        d_model=32,
        n_head=4,
        d_head=8,
        d_inner=64,
    ),
    "longformer": encoder(
        "LongformerForMaskedLM", masked_tokens_with_global_attention, BERT, attention_window=8
    ),
    # It gives up sparse attention on rows of fewer than (5 + 2 * num_random_blocks) blocks.
    "big-bird": encoder(
        "BigBirdForMaskedLM",
        functools.partial(masked_tokens, length=48),
        BERT,
        block_size=4,
        num_random_blocks=2,
        sep_token_id=3,
    ),
    # It hashes only rows longer than a chunk, and trains only on rows as long as the axial grid.
    "reformer": encoder(
        "ReformerForMaskedLM",
        masked_tokens,
        WORDS,
        hidden_size=32,
        num_attention_heads=4,
        attention_head_size=8,
        feed_forward_size=64,
        attn_layers=["local", "lsh"],
        axial_pos_shape=[3, 4],
        axial_pos_embds_dim=[8, 24],
        max_position_embeddings=LENGTH,
        local_attn_chunk_length=4,
        lsh_attn_chunk_length=4,
    ),
    # T5 has no default start token, and cannot shift labels without one.
    "t5": seq2seq("T5ForConditionalGeneration", T5, decoder_start_token_id=0),
    "mt5": seq2seq("MT5ForConditionalGeneration", T5, num_decoder_layers=2),
    "longt5": seq2seq(
        "LongT5ForConditionalGeneration", T5, local_radius=3, decoder_start_token_id=0
    ),
    "t5gemma": seq2seq("T5GemmaForConditionalGeneration", WORDS, encoder=GEMMA, decoder=GEMMA),
    "bart": seq2seq("BartForConditionalGeneration", BART),
    "mbart": seq2seq("MBartForConditionalGeneration", BART),
    "pegasus": seq2seq("PegasusForConditionalGeneration", BART),
    "marian": seq2seq("MarianMTModel", BART, pad_token_id=1, decoder_start_token_id=1),
    "m2m100": seq2seq("M2M100ForConditionalGeneration", BART),
    "led": seq2seq(
        "LEDForConditionalGeneration", BART, attention_window=8, max_encoder_position_embeddings=64
    ),
    "prophetnet": seq2seq(
        "ProphetNetForConditionalGeneration",
        WORDS,
        hidden_size=32,
        encoder_ffn_dim=64,
        decoder_ffn_dim=64,
        num_encoder_layers=2,
        num_decoder_layers=2,
        num_encoder_attention_heads=4,
        num_decoder_attention_heads=4,
    ),
}

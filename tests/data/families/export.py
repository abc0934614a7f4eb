"""Exports models of many families, without weights: export.py FOLDER [NAME...]

Each has its published widths and few layers. Beside NAME.pt2 goes NAME.grad.json, which says
whether each tensor requires a gradient. NAME-dynamic has symbolic sizes, and NAME-core is
decomposed to core ATen. Needs transformers, and diffusers for diffusion models.
"""

import io
import json
import sys
import zipfile
from pathlib import Path

import torch
import transformers

BATCH, TOKENS = 16, 512


def ids(*shape):
    return torch.zeros(shape or (BATCH, TOKENS), dtype=torch.int64)


def pretrained_class(kind, head, **changes):
    config = transformers.AutoConfig.for_model(kind, **changes)
    for part in [config, *(getattr(config, name, None) for name in config.sub_configs)]:
        for name in ("num_hidden_layers", "encoder_layers", "decoder_layers"):
            if isinstance(vars(part).get(name) if part else None, int) and name not in changes:
                setattr(part, name, 2)
        if part and vars(part).get("layer_types") and "num_hidden_layers" not in changes:
            part.layer_types = part.layer_types[:1] + part.layer_types[-1:]
    config.use_cache = False
    return getattr(transformers, "AutoModel" + head).from_config(config)


def decoder(kind, **changes):
    def make():
        model = pretrained_class(kind, "ForCausalLM", **changes).to(torch.bfloat16)
        return model, {"input_ids": ids(), "labels": ids()}

    return make


def model_of(kind, head, inputs, **changes):
    return lambda: (pretrained_class(kind, head, **changes), inputs())


def diffusion(name, inputs, **config):
    def make():
        import diffusers

        return getattr(diffusers, name)(**config), inputs()

    return make


def text():
    return {"input_ids": ids(), "attention_mask": ids(), "labels": ids()}


def images(side=224):
    return {"pixel_values": torch.zeros(BATCH, 3, side, side), "labels": ids(BATCH)}


def audio():
    return {"input_values": torch.zeros(BATCH, 16000)}


CLASSIFIER = "ForImageClassification"
FAMILIES = {
    "mixtral": decoder("mixtral"),
    "mixtral-batched": decoder("mixtral", experts_implementation="batched_mm"),
    "qwen3-moe": decoder("qwen3_moe"),
    "deepseek-v3": decoder("deepseek_v3", first_k_dense_replace=1),
    "gpt-oss": decoder("gpt_oss"),
    "llama4": decoder("llama4_text"),
    "qwen3": decoder("qwen3"),
    "qwen3-next": decoder("qwen3_next"),
    "olmoe": decoder("olmoe"),
    "jamba": decoder("jamba", attn_layer_offset=1),
    "gemma2": decoder("gemma2"),
    "gemma3": decoder("gemma3_text"),
    "mistral": decoder("mistral", sliding_window=256),
    "phi3": decoder("phi3"),
    "gpt-neox": decoder("gpt_neox"),
    "gptj": decoder("gptj"),
    "falcon": decoder("falcon"),
    "opt": decoder("opt"),
    "bloom": decoder("bloom"),
    "mamba2": decoder("mamba2"),
    "deberta": model_of("deberta-v2", "ForMaskedLM", text, relative_attention=True),
    "modernbert": model_of("modernbert", "ForMaskedLM", text),
    "bart": model_of("bart", "ForSeq2SeqLM", text),
    "t5": model_of(
        "t5", "ForSeq2SeqLM", text, num_layers=2, num_decoder_layers=2, decoder_start_token_id=0
    ),
    "whisper": model_of(
        "whisper",
        "ForSpeechSeq2Seq",
        lambda: {"input_features": torch.zeros(BATCH, 80, 3000), "decoder_input_ids": ids(16, 64)},
    ),
    "wav2vec2": model_of("wav2vec2", "", audio, mask_time_prob=0.0, layerdrop=0.0),
    "conformer": model_of("wav2vec2-conformer", "", audio, mask_time_prob=0.0, layerdrop=0.0),
    "swin": model_of("swin", CLASSIFIER, images, depths=[2, 2, 2, 2]),
    "swinv2": model_of("swinv2", CLASSIFIER, images, depths=[2, 2, 2, 2]),
    "convnext": model_of("convnext", CLASSIFIER, images, depths=[1, 1, 1, 1]),
    "mobilenet": model_of("mobilenet_v2", CLASSIFIER, images),
    "dinov2": model_of("dinov2", CLASSIFIER, lambda: images(448)),
    "segformer": model_of(
        "segformer", "ForSemanticSegmentation", lambda: {**images(), "labels": ids(16, 224, 224)}
    ),
    "clip": model_of(
        "clip",
        "",
        lambda: {"input_ids": ids(BATCH, 77), "pixel_values": images()["pixel_values"]},
    ),
    "esm2": model_of(
        "esm",
        "ForMaskedLM",
        text,
        vocab_size=33,
        pad_token_id=1,
        mask_token_id=32,
        token_dropout=True,
        position_embedding_type="rotary",
    ),
    "unet": diffusion(
        "UNet2DConditionModel",
        lambda: {
            "sample": torch.zeros(BATCH, 4, 64, 64),
            "timestep": ids(BATCH),
            "encoder_hidden_states": torch.zeros(BATCH, 77, 1280),
        },
        block_out_channels=(320, 640),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
    ),
    "dit": diffusion(
        "DiTTransformer2DModel",
        lambda: {
            "hidden_states": torch.zeros(BATCH, 4, 32, 32),
            "timestep": ids(BATCH),
            "class_labels": ids(BATCH),
        },
        num_layers=2,
    ),
    "flux": diffusion(
        "FluxTransformer2DModel",
        lambda: {
            "hidden_states": torch.zeros(BATCH, 1024, 64),
            "encoder_hidden_states": torch.zeros(BATCH, 256, 4096),
            "pooled_projections": torch.zeros(BATCH, 768),
            "timestep": torch.zeros(BATCH),
            "img_ids": torch.zeros(1024, 3),
            "txt_ids": torch.zeros(256, 3),
        },
        num_layers=1,
        num_single_layers=1,
    ),
    "vae": diffusion("AutoencoderKL", lambda: {"sample": torch.zeros(BATCH, 3, 64, 64)}),
}


def folding_block():
    from transformers.models.esm import configuration_esm, modeling_esmfold

    modeling_esmfold.is_fp16_enabled = lambda device: False  # it cannot ask the meta device
    block = modeling_esmfold.EsmFoldTriangularSelfAttentionBlock(configuration_esm.TrunkConfig())
    inputs = {
        "sequence_state": torch.zeros(8, 128, 1024),
        "pairwise_state": torch.zeros(8, 128, 128, 128),
        "mask": torch.zeros(8, 128),
    }
    return block, inputs


FAMILIES["esmfold-block"] = folding_block


class FirstResult(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs):
        return self.model(**inputs)[0]


def gradient_flags(program, inputs):
    interpreter = torch.fx.Interpreter(program.graph_module, garbage_collect_values=False)
    state, given = {**program.constants, **program.state_dict}, iter(inputs.values())
    specs = program.graph_signature.input_specs
    flags = {}
    run_node = interpreter.run_node

    def note(node):
        value = run_node(node)
        if isinstance(value, torch.Tensor):
            flags[node.name] = value.requires_grad
        return value

    interpreter.run_node = note
    interpreter.run(*(state[spec.target] if spec.target else next(given) for spec in specs))
    return flags


def save_graph_only(program, path):
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds local paths
    whole = io.BytesIO()
    torch.export.save(program, whole)
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as out:
        for name in source.namelist():
            out.writestr(name, source.read(name), compresslevel=9)


def symbolic_dims(tensor):
    is_tokens = tensor.dim() == 2 and not tensor.is_floating_point()
    return dict.fromkeys((0, 1) if is_tokens else (0,), torch.export.Dim.AUTO)


def export(name, folder):
    family = name.removesuffix("-core").removesuffix("-dynamic")
    with torch.device("meta"):
        model, inputs = FAMILIES[family]()
    shapes = {"inputs": {key: symbolic_dims(tensor) for key, tensor in inputs.items()}}
    program = torch.export.export(
        FirstResult(model.to("meta").train(family not in EVAL_ONLY)),
        (inputs,),
        dynamic_shapes=shapes if "-dynamic" in name else None,
    )
    if name.endswith("-core"):
        program = program.run_decompositions()
    save_graph_only(program, folder / f"{name}.pt2")
    flags = json.dumps(gradient_flags(program, inputs), separators=(",", ":"))
    (folder / f"{name}.grad.json").write_text(flags + "\n")


# In training these skip layers at random, which an export cannot hold.
EVAL_ONLY = {"opt", "bart", "whisper", "wav2vec2", "conformer"}

if __name__ == "__main__":
    for family in sys.argv[2:] or FAMILIES:
        try:
            export(family, Path(sys.argv[1]))
        except Exception as error:
            print(f"{family}: {error!r:.300}", file=sys.stderr, flush=True)

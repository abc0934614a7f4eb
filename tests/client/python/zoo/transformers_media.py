"""Vision, vision-language and audio models from transformers."""

import functools

import torch

from .common import CLASSES, LENGTH, ROWS, integers, normal, padding_mask
from .transformers_text import (
    BART,
    BERT,
    ENDS,
    GEMMA3,
    GQA,
    HEADS,
    LAYERS,
    MHA,
    OPT,
    SPECIAL,
    TWO_STACKS,
    WORDS,
    entry,
    masked_tokens,
    next_tokens,
    targets,
    text,
)

SIDE = 32
IMAGE_TOKEN = 8
SAMPLES = 800
FRAMES = 48
MELS = 16


def images(config):
    return {"pixel_values": normal(3, SIDE, SIDE)}


def image_classes(config):
    return images(config) | {"labels": integers(config.num_labels)}


def pixel_classes(config):
    return images(config) | {"labels": integers(config.num_labels, SIDE, SIDE)}


def video_classes(config):
    return {
        "pixel_values": normal(config.num_frames, 3, SIDE, SIDE),
        "labels": integers(config.num_labels),
    }


def objects(config):
    """Each image has another number of objects. Boxes are centres and sizes, inside the image."""
    labels = [
        {
            "class_labels": torch.randint(config.num_labels, (count,)),
            "boxes": 0.2 + 0.4 * torch.rand(count, 4),
        }
        for count in range(1, ROWS + 1)
    ]
    return images(config) | {"labels": labels}


def padded_objects(config):
    """Twice the usual side, since the backbone shrinks an image 32 times."""
    mask = padding_mask(2 * SIDE)[:, :, None] * padding_mask(2 * SIDE)[:, None, :]
    pixels = normal(3, 2 * SIDE, 2 * SIDE) * mask[:, None]
    return objects(config) | {"pixel_values": pixels, "pixel_mask": mask}


def pairs(config):
    """CLIP pools each text at its end token."""
    batch = text(config)
    last = batch["attention_mask"].sum(1) - 1
    batch["input_ids"][torch.arange(ROWS), last] = config.text_config.eos_token_id
    return batch | images(config) | {"return_loss": True}


def captions(config):
    return next_tokens(config) | images(config)


def masked_captions(config):
    return masked_tokens(config) | images(config)


def chat(config, image_tokens=4, token_types=None):
    """A token, an image's placeholders, then the text to learn. `token_types` names the argument
    by which the model's processor marks the placeholders."""
    batch = next_tokens(config, 2 * LENGTH)
    batch["input_ids"][:, 1 : 1 + image_tokens] = IMAGE_TOKEN
    batch["labels"][:, : 1 + image_tokens] = -100
    if token_types:
        batch[token_types] = (batch["input_ids"] == IMAGE_TOKEN).long()
    return batch | images(config)


def paligemma_chat(config):
    """Token types mark the answer, which alone is attended causally."""
    batch = chat(config)
    return batch | {"token_type_ids": (batch["labels"] != -100).long()}


def idefics_chat(config):
    return chat(config) | {"pixel_values": normal(1, 3, SIDE, SIDE)}


def qwen_chat(config):
    """All images' patches come in one flat list, whose first dimension is not the batch."""
    batch = chat(config, image_tokens=6, token_types="mm_token_type_ids")
    batch["input_ids"][:, 0] = config.vision_start_token_id
    batch["input_ids"][:, 7] = config.vision_end_token_id
    batch["labels"][:, 7] = -100
    tower = config.vision_config
    return batch | {
        "pixel_values": torch.randn(
            ROWS * 4 * 6, 3 * tower.temporal_patch_size * tower.patch_size**2
        ),
        "image_grid_thw": torch.tensor([[1, 4, 6]] * ROWS),
    }


def waves(config):
    mask = padding_mask(SAMPLES)
    return {"input_values": normal(SAMPLES) * mask, "attention_mask": mask}


def wave_transcripts(config):
    return waves(config) | targets(config)


def wave_classes(config):
    return waves(config) | {"labels": integers(config.num_labels)}


def frame_transcripts(config):
    mask = padding_mask(FRAMES)
    features = normal(FRAMES, MELS) * mask[..., None]
    return {"input_features": features, "attention_mask": mask} | targets(config)


def whisper_transcripts(config):
    return {"input_features": normal(MELS, FRAMES)} | targets(config)


def spectrogram_classes(config):
    return {
        "input_values": normal(FRAMES, config.num_mel_bins),
        "labels": integers(config.num_labels),
    }


def raw_waves(config):
    return {"input_values": normal(1, SAMPLES)}


def vision(class_name, *shared_sizes, inputs=image_classes, **sizes):
    return entry("vision", class_name, inputs, *shared_sizes, num_labels=CLASSES, **sizes)


vision_language = functools.partial(entry, "vision-language")
audio = functools.partial(entry, "audio")

PATCHES = {"image_size": SIDE, "patch_size": 8}
VIT = LAYERS | PATCHES
# Four patches, one for each placeholder of a chat.
TOWER = VIT | {"patch_size": 16}
# An end token of 2 would select the pooling that CLIP keeps for old checkpoints.
CLIP_TEXT = BERT | {"bos_token_id": 3, "eos_token_id": 4}
STAGES = {"hidden_sizes": [16, 32], "depths": [1, 1]}
# Every second block of a stage shifts its windows.
SWIN = {
    "image_size": SIDE,
    "embed_dim": 16,
    "depths": [2, 1],
    "num_heads": [2, 4],
    "window_size": 4,
}
QWEN_TOKENS = {
    "image_token_id": IMAGE_TOKEN,
    "video_token_id": 9,
    "vision_start_token_id": 10,
    "vision_end_token_id": 11,
}
# The sections share out half of a head among time, height and width.
QWEN_TEXT = GQA | ENDS | {"rope_parameters": {"mrope_section": [2, 1, 1]}}
QWEN_TOWER = {"depth": 2, "hidden_size": 32, "num_heads": 4, "patch_size": 4}
# 39 frames, of which the shortest row has 19: enough for SpecAugment's spans and for CTC.
WAV2VEC = BERT | {
    "conv_dim": [16] * 3,
    "conv_stride": [5, 2, 2],
    "conv_kernel": [10, 3, 3],
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 4,
}

MODELS = {
    "vit": vision("ViTForImageClassification", VIT),
    "deit": vision("DeiTForImageClassification", VIT),
    "beit": vision("BeitForImageClassification", VIT),
    "dinov2": vision("Dinov2ForImageClassification", HEADS, PATCHES),
    "vit-mae": vision(
        "ViTMAEForPreTraining",
        VIT,
        inputs=images,
        decoder_hidden_size=16,
        decoder_num_hidden_layers=1,
        decoder_num_attention_heads=2,
        decoder_intermediate_size=32,
    ),
    "swin": vision("SwinForImageClassification", SWIN),
    "swinv2": vision("Swinv2ForImageClassification", SWIN),
    "convnext": vision("ConvNextForImageClassification", STAGES, num_stages=2),
    "resnet": vision("ResNetForImageClassification", STAGES, embedding_size=16),
    "segformer": vision(
        "SegformerForSemanticSegmentation",
        STAGES,
        inputs=pixel_classes,
        num_encoder_blocks=2,
        sr_ratios=[2, 1],
        num_attention_heads=[1, 2],
        decoder_hidden_size=32,
    ),
    "videomae": vision("VideoMAEForVideoClassification", TOWER, inputs=video_classes, num_frames=6),
    # The default backbone is timm's ResNet-50, which can be shrunk only by naming a smaller one.
    "detr": vision(
        "DetrForObjectDetection",
        TWO_STACKS,
        inputs=padded_objects,
        num_queries=6,
        backbone="test_resnet",
    ),
    "yolos": vision(
        "YolosForObjectDetection",
        VIT,
        inputs=objects,
        image_size=[SIDE, SIDE],
        num_detection_tokens=6,
    ),
    "clip": vision_language(
        "CLIPModel", pairs, text_config=CLIP_TEXT, vision_config=VIT, projection_dim=16
    ),
    "siglip": vision_language("SiglipModel", pairs, text_config=CLIP_TEXT, vision_config=VIT),
    "blip": vision_language(
        "BlipForConditionalGeneration",
        captions,
        text_config=BERT | ENDS | {"sep_token_id": 3},
        vision_config=VIT,
    ),
    "blip2": vision_language(
        "Blip2ForConditionalGeneration",
        chat,
        text_config=OPT,
        vision_config=VIT,
        qformer_config=BERT,
        num_query_tokens=4,
        image_token_index=IMAGE_TOKEN,
    ),
    "vilt": vision_language("ViltForMaskedLM", masked_captions, WORDS, VIT),
    "llava": vision_language(
        "LlavaForConditionalGeneration",
        chat,
        text_config=MHA,
        vision_config=TOWER,
        image_token_index=IMAGE_TOKEN,
        image_seq_length=4,
    ),
    # Without a head on the tower, like the default one that these sizes replace.
    "paligemma": vision_language(
        "PaliGemmaForConditionalGeneration",
        paligemma_chat,
        WORDS,
        text_config=BERT | {"num_key_value_heads": 1, "head_dim": 8},
        vision_config=TOWER | {"vision_use_head": False},
        hidden_size=32,
        projection_dim=32,
        image_token_index=IMAGE_TOKEN,
    ),
    "gemma3-vision": vision_language(
        "Gemma3ForConditionalGeneration",
        functools.partial(chat, token_types="token_type_ids"),
        text_config=GEMMA3,
        vision_config=VIT,
        mm_tokens_per_image=4,
        image_token_index=IMAGE_TOKEN,
        boi_token_index=9,
        eoi_token_index=10,
    ),
    # With the epsilon of the default text model that these sizes replace.
    "idefics3": vision_language(
        "Idefics3ForConditionalGeneration",
        idefics_chat,
        text_config=MHA | {"rms_norm_eps": 1e-5},
        vision_config=VIT,
        image_token_id=IMAGE_TOKEN,
        pad_token_id=0,
    ),
    "qwen2-vl": vision_language(
        "Qwen2VLForConditionalGeneration",
        qwen_chat,
        QWEN_TOKENS,
        text_config=QWEN_TEXT,
        vision_config=QWEN_TOWER | {"embed_dim": 32},
    ),
    "qwen2.5-vl": vision_language(
        "Qwen2_5_VLForConditionalGeneration",
        qwen_chat,
        QWEN_TOKENS,
        text_config=QWEN_TEXT,
        vision_config=QWEN_TOWER
        | {
            "intermediate_size": 64,
            "out_hidden_size": 32,
            "window_size": 16,
            "fullatt_block_indexes": [1],
        },
    ),
    "whisper": audio(
        "WhisperForConditionalGeneration",
        whisper_transcripts,
        BART,
        SPECIAL,
        num_mel_bins=MELS,
        max_source_positions=FRAMES // 2,
        decoder_start_token_id=3,
        begin_suppress_tokens=[4, 2],
    ),
    "wav2vec2": audio("Wav2Vec2ForCTC", wave_transcripts, WAV2VEC),
    "hubert": audio("HubertForCTC", wave_transcripts, WAV2VEC),
    "wavlm": audio(
        "WavLMForSequenceClassification", wave_classes, WAV2VEC, classifier_proj_size=16
    ),
    "wav2vec2-conformer": audio(
        "Wav2Vec2ConformerForCTC", wave_transcripts, WAV2VEC, max_source_positions=64
    ),
    "wav2vec2-bert": audio(
        "Wav2Vec2BertForCTC", frame_transcripts, BERT, feature_projection_input_dim=MELS
    ),
    "ast": audio(
        "ASTForAudioClassification", spectrogram_classes, LAYERS, max_length=FRAMES, num_mel_bins=32
    ),
    "speech-to-text": audio(
        "Speech2TextForConditionalGeneration",
        frame_transcripts,
        BART,
        conv_channels=32,
        input_feat_per_channel=MELS,
    ),
    "encodec": audio("EncodecModel", raw_waves, hidden_size=16, num_filters=2, codebook_size=64),
}

"""Denoisers and autoencoders from diffusers. They leave the loss to the caller."""

import torch

from .common import CLASSES, LENGTH, ROWS, Entry, integers, normal, padding_mask

PROMPT_WIDTH = 24
POOLED_WIDTH = 16


def entry(class_name, inputs, **sizes):
    def build():
        import diffusers

        return getattr(diffusers, class_name)(**sizes)

    return Entry("diffusion", build, inputs)


def noisy(*shape, name="hidden_states"):
    return {name: normal(*shape), "timestep": integers(1000)}


def prompt():
    return {"encoder_hidden_states": normal(LENGTH, PROMPT_WIDTH)}


def padded_prompt():
    return prompt() | {"encoder_attention_mask": padding_mask()}


def pooled_prompt():
    return prompt() | {"pooled_projections": normal(POOLED_WIDTH)}


def flux_inputs():
    """Time runs from 0 to 1, and all rows share the positions, which have no batch dimension."""
    return pooled_prompt() | {
        "hidden_states": normal(15, 16),
        "timestep": torch.rand(ROWS),
        "img_ids": torch.cartesian_prod(torch.zeros(1), torch.arange(3.0), torch.arange(5.0)),
        "txt_ids": torch.zeros(LENGTH, 3),
    }


def images():
    return {"sample": normal(3, 16, 16)}


LEVELS = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 4}
CONDITIONED = LEVELS | {
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "cross_attention_dim": PROMPT_WIDTH,
    "attention_head_dim": 4,
}
CODER = LEVELS | {
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
}
LAYERS = {"num_layers": 2, "num_attention_heads": 4, "attention_head_dim": 8}
JOINT = LAYERS | {"joint_attention_dim": PROMPT_WIDTH, "pooled_projection_dim": POOLED_WIDTH}
CAPTIONED = LAYERS | {"cross_attention_dim": 32, "caption_channels": PROMPT_WIDTH}

MODELS = {
    # The extra channels carry the time embedding, which is twice as wide as the first block.
    "unet1d": entry(
        "UNet1DModel",
        lambda: noisy(2, 64, name="sample"),
        block_out_channels=(32, 32, 32),
        extra_in_channels=64,
    ),
    "unet2d": entry(
        "UNet2DModel",
        lambda: noisy(3, 8, 8, name="sample"),
        **LEVELS,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    ),
    "unet2d-condition": entry(
        "UNet2DConditionModel",
        lambda: noisy(4, 8, 8, name="sample") | prompt(),
        **CONDITIONED,
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    ),
    # Its temporal convolutions need whole multiples of 32 channels.
    "unet3d-condition": entry(
        "UNet3DConditionModel",
        lambda: noisy(4, 3, 4, 4, name="sample") | prompt(),
        block_out_channels=(32, 32),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock3D", "DownBlock3D"),
        up_block_types=("UpBlock3D", "CrossAttnUpBlock3D"),
        cross_attention_dim=PROMPT_WIDTH,
        attention_head_dim=8,
    ),
    "controlnet": entry(
        "ControlNetModel",
        lambda: noisy(4, 8, 8, name="sample") | prompt() | {"controlnet_cond": normal(3, 16, 16)},
        **CONDITIONED,
        conditioning_embedding_out_channels=(8, 16),
    ),
    "dit": entry(
        "DiTTransformer2DModel",
        lambda: noisy(4, 8, 8) | {"class_labels": integers(CLASSES)},
        **LAYERS,
        sample_size=8,
    ),
    "sd3": entry(
        "SD3Transformer2DModel",
        lambda: noisy(16, 8, 8) | pooled_prompt(),
        **JOINT,
        sample_size=8,
        caption_projection_dim=32,
        pos_embed_max_size=8,
    ),
    "flux": entry(
        "FluxTransformer2DModel",
        flux_inputs,
        **JOINT,
        in_channels=16,
        num_single_layers=1,
        axes_dims_rope=(2, 2, 4),
    ),
    "pixart": entry(
        "PixArtTransformer2DModel",
        lambda: noisy(4, 8, 8) | padded_prompt(),
        **CAPTIONED,
        sample_size=8,
    ),
    "sana": entry(
        "SanaTransformer2DModel",
        lambda: noisy(32, 4, 4) | padded_prompt(),
        **CAPTIONED,
        sample_size=4,
        num_cross_attention_heads=4,
        cross_attention_head_dim=8,
    ),
    "wan": entry(
        "WanTransformer3DModel",
        lambda: noisy(16, 3, 4, 4) | prompt(),
        **LAYERS,
        text_dim=PROMPT_WIDTH,
        freq_dim=16,
        ffn_dim=64,
    ),
    "cogvideox": entry(
        "CogVideoXTransformer3DModel",
        lambda: noisy(3, 16, 4, 4) | prompt(),
        **LAYERS,
        time_embed_dim=16,
        text_embed_dim=PROMPT_WIDTH,
        sample_width=4,
        sample_height=4,
        sample_frames=9,
        max_text_seq_length=LENGTH,
    ),
    # Training samples the posterior. Its mode would leave the variance without a gradient.
    "autoencoder-kl": entry(
        "AutoencoderKL", lambda: images() | {"sample_posterior": True}, **CODER
    ),
    "vq": entry("VQModel", images, **CODER),
}

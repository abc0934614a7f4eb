"""Image classifiers from timm. They return logits and leave the loss to the caller."""

from .common import CLASSES, Entry, normal


def entry(variant, side=32, **sizes):
    def build():
        import timm

        return timm.create_model(variant, pretrained=False, num_classes=CLASSES, **sizes)

    return Entry("vision", build, lambda: {"x": normal(3, side, side)})


def direct(class_name, side=32, **sizes):
    """For families whose named variants do not let their sizes be overridden."""

    def build():
        import timm

        return getattr(timm.models, class_name)(num_classes=CLASSES, **sizes)

    return Entry("vision", build, lambda: {"x": normal(3, side, side)})


def five_halvings(variant, **sizes):
    """A larger image, or the last stage would see a single pixel."""
    return entry(variant, side=64, **sizes)


PATCHES = {"img_size": 32, "patch_size": 8, "embed_dim": 32}
VIT = PATCHES | {"depth": 2, "num_heads": 4}
# Every second block of a stage shifts its windows.
SWIN = {"img_size": 32, "embed_dim": 16, "depths": (2, 1), "num_heads": (2, 4), "window_size": 4}
RESNET = {"layers": (2, 1, 1, 1), "channels": (8, 8, 16, 16)}
DEPTHS = (1, 1, 1, 1)
WIDTHS = (16, 16, 32, 32)

MODELS = {
    "resnet": five_halvings("resnet50", **RESNET),
    "seresnext": five_halvings("seresnext50_32x4d", **RESNET, cardinality=2, base_width=32),
    "resnest": five_halvings("resnest14d", **RESNET, stem_width=8),
    "res2net": five_halvings("res2net50_26w_4s", **RESNET),
    "resnetv2": direct("ResNetV2", layers=(1, 1), channels=(128, 128), stem_chs=32),
    "densenet": five_halvings("densenet121", growth_rate=8, block_config=(2, 2)),
    "efficientnet": five_halvings("test_efficientnet"),
    "mobilenetv2": five_halvings("mobilenetv2_035"),
    "mobilenetv3": five_halvings("mobilenetv3_small_050"),
    "ghostnet": five_halvings("ghostnet_050"),
    "regnet": five_halvings("regnety_002"),
    "nfnet": five_halvings("test_nfnet"),
    "convnext": five_halvings("convnext_tiny", depths=DEPTHS, dims=WIDTHS),
    "convnextv2": five_halvings("convnextv2_atto", depths=DEPTHS, dims=WIDTHS),
    "metaformer": direct("MetaFormer", depths=(1, 1), dims=(16, 32)),
    "focalnet": direct("FocalNet", depths=(1, 1), embed_dim=16),
    "vit": entry("vit_tiny_patch16_224", **VIT),
    "deit-distilled": entry("deit_tiny_distilled_patch16_224", **VIT),
    "beit": entry("beit_base_patch16_224", **VIT),
    "eva02": entry("eva02_tiny_patch14_224", **VIT),
    "cait": entry("cait_xxs24_224", **VIT),
    "xcit": entry("xcit_nano_12_p8_224", **VIT),
    "swin": entry("swin_tiny_patch4_window7_224", **SWIN),
    "swinv2": entry("swinv2_tiny_window8_256", **SWIN),
    "pvt-v2": five_halvings("pvt_v2_b0", depths=DEPTHS, embed_dims=WIDTHS, num_heads=(1, 2, 2, 4)),
    "levit": five_halvings(
        "levit_128s", img_size=64, embed_dim=(32, 48), key_dim=8, depth=(1, 1), num_heads=(2, 4)
    ),
    "maxvit": five_halvings(
        "maxvit_pico_rw_256", img_size=64, embed_dim=(32, 32), depths=(1, 1), stem_width=16
    ),
    "mlp-mixer": direct("MlpMixer", **PATCHES, num_blocks=2),
    "convmixer": direct("ConvMixer", dim=32, depth=2, patch_size=4),
}

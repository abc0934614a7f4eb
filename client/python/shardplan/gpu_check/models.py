"""Models in plain PyTorch. Each returns its loss, and makes its own random batches."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_HEAD_WIDTH = 128


class _DecoderLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.feed_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.query, self.out = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(width, width // 2, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def rotate(heads: Tensor) -> Tensor:
            low, high = heads.chunk(2, -1)
            return heads * cos + torch.cat((-high, low), -1) * sin

        normed = self.attention_norm(x)
        query, key, value = (
            project(normed).unflatten(-1, (-1, _HEAD_WIDTH)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        mixed = functional.scaled_dot_product_attention(
            rotate(query), rotate(key), value, is_causal=True, enable_gqa=True
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.feed_norm(x)
        return torch.add(x, self.down(functional.silu(self.gate(normed)) * self.up(normed)))


class Decoder(nn.Module):
    """Like Llama: grouped keys, rotary positions and a gated MLP."""

    def __init__(self, width: int, layers: int, length: int, vocabulary: int = 32000) -> None:
        super().__init__()
        self.length, self.vocabulary = length, vocabulary
        self.embed = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(_DecoderLayer(width) for _ in range(layers))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, vocabulary, bias=False)
        rates = 1e4 ** -torch.linspace(0, 1, _HEAD_WIDTH // 2)
        self.angles = nn.Buffer(torch.outer(torch.arange(length), rates).repeat(1, 2))

    def batch(self, rows: int) -> tuple[Tensor, ...]:
        return tuple(torch.randint(self.vocabulary, (rows, self.length)) for _ in range(2))

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        x, cos, sin = self.embed(tokens), self.angles.cos(), self.angles.sin()
        for layer in self.layers:
            x = layer(x, cos, sin)
        return functional.cross_entropy(self.head(self.norm(x)).flatten(0, 1), labels.flatten())


class _Classifier(nn.Sequential):
    _SIDE, _CLASSES = 224, 1000

    def batch(self, rows: int) -> tuple[Tensor, ...]:
        return torch.randn(rows, 3, self._SIDE, self._SIDE), torch.randint(self._CLASSES, (rows,))

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:  # type: ignore[override]
        return functional.cross_entropy(super().forward(images), labels)


class _Patches(nn.Conv2d):
    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images).flatten(2).transpose(1, 2)


class _MeanOfPatches(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean(1)


class VisionTransformer(_Classifier):
    def __init__(self, width: int, layers: int) -> None:
        encoders = (
            nn.TransformerEncoderLayer(
                width, width // 64, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        head = nn.Linear(width, self._CLASSES)
        super().__init__(_Patches(3, width, 16, 16), *encoders, _MeanOfPatches(), head)


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(x + super().forward(x))


class ConvNet(_Classifier):
    """Like ResNet: four stages, each half as large and twice as wide as the one before."""

    def __init__(self, width: int, blocks: int) -> None:
        def convolve(inputs: int, outputs: int, side: int, stride: int = 1) -> list[nn.Module]:
            convolution = nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)
            return [convolution, nn.BatchNorm2d(outputs)]

        parts = [*convolve(3, width, 7, 2), nn.ReLU()]
        for wide in (width << stage for stage in range(4)):
            parts += convolve(max(wide // 2, width), wide, 3, 2)
            parts += [
                _Residual(*convolve(wide, wide, 3), nn.ReLU(), *convolve(wide, wide, 3))
                for _ in range(blocks)
            ]
        head = nn.Linear(8 * width, self._CLASSES)
        super().__init__(*parts, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)

"""Train a narrow ResNet-18, a ViT or a diffusion U-Net on made-up images. Nothing here knows of accuracy-kit.

accuracy-kit run --set numerics=portable -- python examples/portable_vision.py resnet
"""

import argparse

import torch
from torch import nn
from torch.nn import functional

CLASSES = 4
STEPS = 4


def convolution_with_norm(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = convolution_with_norm(inputs, outputs, 3, stride)
        self.second = convolution_with_norm(outputs, outputs, 3, 1)
        self.shortcut = convolution_with_norm(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.second(self.first(x).relu_()) + self.shortcut(x)).relu_()


class ResNet18(nn.Module):
    """The usual one has a width of 64."""

    image_size = 40

    def __init__(self, width: int = 4) -> None:
        super().__init__()
        self.stem = nn.Sequential(convolution_with_norm(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        widths = [width * factor for factor in (1, 1, 2, 2, 4, 4, 8, 8)]
        self.blocks = nn.Sequential(*map(BasicBlock, [width, *widths], widths))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], CLASSES))

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(self.head(self.blocks(self.stem(images))), labels)


class VisionTransformer(nn.Module):
    """Its positions are learnt on a coarser grid and resized, as when a model is tuned on larger images."""

    image_size = 16

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, 4, 4)
        self.positions = nn.Parameter(nn.init.trunc_normal_(torch.empty(1, width, 3, 3), std=0.02))
        self.class_token = nn.Parameter(nn.init.trunc_normal_(torch.empty(1, 1, width), std=0.02))
        options = {"activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(width, 2, 2 * width, **options) for _ in range(2)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, CLASSES))

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        patches = self.patches(images)
        patches = patches + functional.interpolate(self.positions, patches.shape[2:], mode="bicubic")
        tokens = torch.cat([self.class_token.expand(len(images), -1, -1), patches.flatten(2).mT], 1)
        return functional.cross_entropy(self.head(self.blocks(tokens)[:, 0]), labels)


class TimedBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, time_width: int) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(2, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))
        self.time = nn.Linear(time_width, outputs)
        self.second = nn.Sequential(
            nn.GroupNorm(2, outputs), nn.SiLU(), nn.Dropout2d(0.1), nn.Conv2d(outputs, outputs, 3, padding=1)
        )
        self.shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
        return self.second(self.first(x) + self.time(time)[:, :, None, None]) + self.shortcut(x)


class SelfAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.GroupNorm(2, width), nn.Conv2d(width, 3 * width, 1, bias=False))
        self.out = nn.Conv2d(width, width, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.project(x).flatten(2).mT.chunk(3, 2)
        return x + self.out(functional.scaled_dot_product_attention(query, key, value).mT.reshape(x.shape))


class DiffusionUNet(nn.Module):
    """It learns to tell the noise that was mixed into an image."""

    image_size = 8

    def __init__(self, width: int = 8) -> None:
        super().__init__()
        self.register_buffer("signal", (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0))
        self.register_buffer("frequencies", 1e4 ** -torch.linspace(0, 1, width // 2))
        self.time = nn.Sequential(nn.Linear(width, width), nn.SiLU())
        self.stem = nn.Conv2d(3, width, 3, padding=1, padding_mode="reflect")
        self.fine = TimedBlock(width, width, width)
        self.down = nn.Conv2d(width, 2 * width, 3, 2, 1)
        self.coarse = TimedBlock(2 * width, 2 * width, width)
        self.middle = nn.Sequential(nn.AvgPool2d(2), SelfAttention(2 * width), nn.Upsample(scale_factor=2))
        self.up = nn.ConvTranspose2d(4 * width, width, 4, 2, 1)
        self.merge = TimedBlock(2 * width, width, width)
        self.head = nn.Sequential(nn.GroupNorm(2, width), nn.SiLU(), nn.Conv2d(width, 3, 3, padding=1))

    def denoise(self, noisy: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
        angles = steps[:, None] * self.frequencies
        time = self.time(torch.cat([angles.sin(), angles.cos()], 1))
        fine = self.fine(self.stem(noisy), time)
        coarse = self.coarse(self.down(fine), time)
        risen = self.up(torch.cat([self.middle(coarse), coarse], 1))
        return self.head(self.merge(torch.cat([risen, fine], 1), time))

    def forward(self, images: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        steps = torch.randint(len(self.signal), [len(images)], device=images.device)
        signal, noise = self.signal[steps].view(-1, 1, 1, 1), torch.randn_like(images)
        return functional.mse_loss(self.denoise(signal.sqrt() * images + (1 - signal).sqrt() * noise, steps), noise)


MODELS = {"resnet": ResNet18, "vit": VisionTransformer, "unet": DiffusionUNet}


def build(name: str, device: str) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    with torch.device(device):
        model = MODELS[name]()
    if name == "resnet":
        return model, torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, weight_decay=1e-4)
    return model, torch.optim.AdamW(model.parameters(), lr=0.003)


def batch(size: int, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Noisy stripes, whose spacing tells the class."""
    labels = torch.arange(CLASSES, device=device)
    stripes = (labels.view(-1, 1, 1, 1) * torch.arange(size, device=device) * 0.5).cos()
    return stripes + torch.rand(len(labels), 3, size, size, device=device) - 0.5, labels


def train(model: nn.Module, optimizer: torch.optim.Optimizer, device: str, autocast: bool = False) -> None:
    for _ in range(STEPS):
        images, labels = batch(model.image_size, device)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = model(images, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--autocast", action="store_true")
    options = parser.parse_args()
    train(*build(options.model, options.device), options.device, options.autocast)

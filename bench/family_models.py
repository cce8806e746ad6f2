"""A member of each family of architectures, from timm, torchvision and transformers, with a batch for it."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

Fields = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Family:
    title: str
    model: Callable[[], nn.Module]  # its forward takes the fields by name, and gives the loss first
    samples: Callable[[int], Fields]
    batch: int  # per rank


class Supervised(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": F.cross_entropy(self.model(pixels), labels)}


class UNet(nn.Module):
    """With GroupNorm and SiLU, as in diffusion models. Neither library has one."""

    def __init__(self, widths: tuple[int, ...], classes: int) -> None:
        super().__init__()

        def block(before: int, after: int) -> nn.Module:
            return nn.Sequential(
                *(nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(8, after), nn.SiLU()),
                *(nn.Conv2d(after, after, 3, padding=1), nn.GroupNorm(8, after), nn.SiLU()),
            )

        rising = list(pairwise(widths[::-1]))
        self.down = nn.ModuleList(block(*pair) for pair in pairwise((3, *widths)))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(wide, narrow, 2, 2) for wide, narrow in rising)
        self.up = nn.ModuleList(block(2 * narrow, narrow) for _, narrow in rising)
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skipped = [self.down[0](x)]
        for block in self.down[1:]:
            skipped.append(block(F.max_pool2d(skipped[-1], 2)))
        x = skipped.pop()
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([skipped.pop(), grow(x)], 1))
        return self.head(x)


def labelled_images(side: int, classes: int) -> Callable[[int], Fields]:
    return lambda count: {
        "pixels": torch.randn(count, 3, side, side),
        "labels": torch.randint(classes, (count,)),
    }


def from_torchvision(title: str, name: str, batch: int) -> Family:
    def model() -> nn.Module:
        import torchvision

        return Supervised(torchvision.models.get_model(name))

    return Family(f"{title}, 224 px", model, labelled_images(224, 1000), batch)


def from_timm(title: str, name: str, side: int, batch: int, **options: object) -> Family:
    def model() -> nn.Module:
        import timm

        return Supervised(timm.create_model(name, num_classes=100, **options))

    return Family(f"{title}: {name}, {side} px", model, labelled_images(side, 100), batch)


def from_transformers(
    title: str, name: str, tokens: int, batch: int, vocabulary: int = 8000, **options: object
) -> Family:
    def model() -> nn.Module:
        import transformers

        kind = getattr(transformers, name)
        return kind(kind.config_class(vocab_size=vocabulary, use_cache=False, **options))

    def samples(count: int) -> Fields:
        ids = torch.randint(vocabulary, (count, tokens))
        if name.endswith(("CausalLM", "LMHeadModel")):
            return {"input_ids": ids, "labels": ids.clone()}
        mask = torch.arange(tokens) < torch.randint(tokens // 2, tokens + 1, (count, 1))
        return {"input_ids": ids, "attention_mask": mask.long(), "labels": torch.randint(2, (count,))}

    return Family(f"{title}, {tokens} tokens", model, samples, batch)


def unet(side: int, batch: int) -> Family:
    def samples(count: int) -> Fields:
        return {"pixels": torch.randn(count, 3, side, side), "labels": torch.randint(8, (count, side, side))}

    return Family(f"U-Net, {side} px", lambda: Supervised(UNet((32, 64, 128, 256), 8)), samples, batch)


FOUR_LAYERS: dict[str, Any] = {"num_hidden_layers": 4, "hidden_size": 384, "num_attention_heads": 6}
FAMILIES = {
    "resnet": from_timm("Bottleneck ResNet", "resnet26", 128, 16),
    "depthwise": from_timm("Depthwise", "mobilenetv2_100", 128, 16),
    "convnext": from_timm("ConvNeXt", "convnext_tiny", 128, 8, depths=(2, 2, 4, 2)),
    "vit": from_timm("ViT", "vit_tiny_patch16_224", 224, 8, depth=6),
    "decoder": from_transformers(
        "Llama", "LlamaForCausalLM", 256, 4, intermediate_size=1024, num_key_value_heads=2, **FOUR_LAYERS
    ),
    "bert": from_transformers(
        "BERT", "BertForSequenceClassification", 128, 8, intermediate_size=1536, **FOUR_LAYERS
    ),
    "unet": unet(64, 8),
    "excitation": from_timm("Squeeze-and-excitation", "efficientnet_b0", 128, 16),
}
GPU_FAMILIES = {
    "gpt2": from_transformers("GPT-2", "GPT2LMHeadModel", 1024, 16, 50257),
    "llama": from_transformers(
        "Llama of 12 blocks", "LlamaForCausalLM", 1024, 16, 32000, num_hidden_layers=12, hidden_size=1024,
        intermediate_size=2816, num_attention_heads=16, num_key_value_heads=4,
    ),
    "vit_b": from_torchvision("ViT-B", "vit_b_16", 128),
    "resnet50": from_torchvision("ResNet-50", "resnet50", 128),
}  # fmt: skip

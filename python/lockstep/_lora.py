"""Reads and sets the alpha of a peft model's LoRA layers, which the trainer's lora_alpha replaces."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn


def lora_layers(model: nn.Module) -> dict[str, tuple[Any, str]]:
    """Returns each LoRA layer and its active adapter by layer name, or {} if any layer has several active."""
    if (library := sys.modules.get("peft.tuners.lora")) is None:
        return {}
    active = {
        name: (layer, [adapter for adapter in layer.active_adapters if adapter in layer.scaling])
        for name, layer in model.named_modules()
        if isinstance(layer, library.LoraLayer)
    }
    if any(len(adapters) > 1 for _, adapters in active.values()):
        return {}
    return {name: (layer, adapters[0]) for name, (layer, adapters) in active.items() if adapters}


def scalings(model: nn.Module) -> dict[str, dict[str, float]]:
    return {
        name: {"scaling": layer.scaling[adapter], "alpha": layer.lora_alpha[adapter]}
        for name, (layer, adapter) in lora_layers(model).items()
        if layer.lora_alpha[adapter] > 0
    }


def set_alpha(model: nn.Module, alpha: float) -> None:
    """Sets the alpha in every LoRA layer, and in the configuration that save_pretrained writes."""
    for layer, adapter in lora_layers(model).values():
        layer.scaling[adapter] = layer.scaling[adapter] / layer.lora_alpha[adapter] * alpha
        layer.lora_alpha[adapter] = alpha
    adapters = {adapter for _, adapter in lora_layers(model).values()}
    for part in model.modules():
        for name, config in vars(part).get("peft_config", {}).items():
            if name in adapters:
                config.lora_alpha, config.alpha_pattern = alpha, {}


@contextlib.contextmanager
def with_unit_alpha(model: nn.Module) -> Iterator[None]:
    """Sets alpha to 1 for a while, so that the graph is the same before and after a fit has changed it."""
    layers = lora_layers(model).values()
    before = [(layer.scaling[adapter], layer.lora_alpha[adapter]) for layer, adapter in layers]
    try:
        for layer, adapter in layers:
            # Keeping 13 digits drops the division's rounding error, which depends on the alpha.
            unit = float(f"{layer.scaling[adapter] / layer.lora_alpha[adapter]:.13g}")
            layer.scaling[adapter], layer.lora_alpha[adapter] = unit, 1
        yield
    finally:
        for (layer, adapter), values in zip(layers, before, strict=True):
            layer.scaling[adapter], layer.lora_alpha[adapter] = values

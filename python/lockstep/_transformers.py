"""Handles what Hugging Face's Transformers models need, without importing that library for other models."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

EXPERTS = "lockstep"  # route() is registered under this name as an implementation of a mixture of experts.
NARROW_VALUES = WeakIdKeyDictionary()  # This maps each tensor that as_reference upcasts to its 16-bit values.


def pretrained_parts(model: nn.Module) -> dict[str, Any]:
    """Returns the outermost Transformers models within `model`, by name."""
    if (library := sys.modules.get("transformers.modeling_utils")) is None:
        return {}
    if isinstance(model, library.PreTrainedModel):
        return {"": model}
    return {
        f"{child}.{name}".removesuffix("."): part
        for child, module in model.named_children()
        for name, part in pretrained_parts(module).items()
    }


def left_in_evaluation_mode(model: nn.Module) -> dict[str, Any]:
    """Returns the parts that from_pretrained left in evaluation mode. A frozen part is meant to stay so."""
    return {
        name: part
        for name, part in pretrained_parts(model).items()
        if not part.training and any(p.requires_grad for p in part.parameters())
    }


def signature_holder(model: nn.Module) -> Any:
    """Returns the module whose forward names the arguments. A peft model takes most of them as **kwargs."""
    return (
        model.get_base_model()
        if hasattr(model, "peft_config") and hasattr(model, "get_base_model")
        else model
    )


def in_training_mode(model: nn.Module) -> bool:
    """Returns whether the user has left the model itself in training mode. A peft model is in that of its
    base."""
    return bool(model.training and signature_holder(model).training)


def is_causal_library_model(model: nn.Module) -> bool:
    """Returns whether the model is a Transformers class, perhaps under peft, with only causal attention."""
    attentions = [part.is_causal for part in model.modules() if hasattr(part, "is_causal")]
    is_own = type(signature_holder(model)).__module__.startswith("transformers.")
    return is_own and bool(attentions) and all(attentions)


def switches(model: nn.Module, arguments: list[str]) -> dict[str, bool]:
    """Returns arguments that turn off the generation cache, and turn on a contrastive model's loss."""
    wanted = {"use_cache": False, "return_loss": True} if pretrained_parts(model) else {}
    return {name: value for name, value in wanted.items() if name in arguments}


def register_outputs(model: nn.Module) -> None:
    """Does for an unpickled model what Transformers' constructor does, without which forward would give no
    hidden states, attentions or router logits."""
    capturing = sys.modules.get("transformers.utils.output_capturing")
    if capturing is not None and hasattr(model, "_can_record_outputs"):
        registry = capturing._CAN_RECORD_REGISTRY  # Earlier versions have a plain dict, keyed by the class.
        registry[str(type(model)) if type(registry) is dict else model] = model._can_record_outputs


def host_randomness(model: nn.Module) -> list[str]:
    """Returns the settings that would turn off the random choices that the model makes in Python."""
    remedies = []
    for part in pretrained_parts(model).values():
        config = vars(part.config)
        remedies += [f"{name}=0.0" for name, value in config.items() if name.endswith("layerdrop") and value]
        if config.get("apply_spec_augment") and (
            config.get("mask_time_prob") or config.get("mask_feature_prob")
        ):
            remedies.append("apply_spec_augment=False")
    return remedies


@contextlib.contextmanager
def as_reference(model: nn.Module) -> Iterator[None]:
    """Puts the model in the form that an export is compared with. Its 16-bit tensors become float32, as in
    the trainer, and its experts run by the plain loop, which takes any type."""
    narrow = [
        (tensor, tensor.data)
        for tensor in ([*model.parameters(), *model.buffers()] if pretrained_parts(model) else [])
        if tensor.dtype in (torch.float16, torch.bfloat16)
    ]
    try:
        for tensor, values in narrow:
            tensor.data = values.float()
            NARROW_VALUES[tensor] = values
        with experts_by(model, "eager"):
            yield
    finally:
        for tensor, values in narrow:
            tensor.data = values
            NARROW_VALUES.pop(tensor, None)


def route(experts: Any, tokens: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Runs every expert in turn on the tokens that chose it. Transformers' own loop skips the idle ones."""

    def layer(name: str) -> list[tuple[torch.Tensor, Any]]:
        # Unlike indexing, unbind's backward makes one gradient for all the experts.
        matrices = [
            matrix.T if experts.is_transposed else matrix for matrix in getattr(experts, name).unbind()
        ]
        biases = getattr(experts, f"{name}_bias").unbind() if experts.has_bias else [None] * len(matrices)
        return list(zip(matrices, biases, strict=True))

    result = torch.zeros_like(tokens)
    layers = zip(layer("gate_up_proj" if experts.has_gate else "up_proj"), layer("down_proj"), strict=True)
    for number, (up, down) in enumerate(layers):
        rows, places = torch.where(chosen == number)
        hidden = nn.functional.linear(tokens[rows], *up)
        hidden = experts._apply_gate(hidden) if experts.has_gate else experts.act_fn(hidden)
        hidden = nn.functional.linear(hidden, *down)
        if getattr(experts, "has_post_expert_norm", False):
            hidden = experts._apply_post_expert_norm(hidden, chosen[rows, places])
        result = result.index_add(0, rows, (hidden * weights[rows, places, None]).to(result.dtype))
    return result


@contextlib.contextmanager
def experts_by(model: nn.Module, implementation: str) -> Iterator[None]:
    configs: list[Any] = [
        part.config for part in model.modules() if hasattr(part, "_apply_gate") and hasattr(part, "config")
    ]
    before = [config._experts_implementation for config in configs]
    try:
        for config in configs:
            config._experts_implementation = implementation
        yield
    finally:
        for config, earlier in zip(configs, before, strict=True):
            config._experts_implementation = earlier


def traceable_experts(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    if library := sys.modules.get("transformers.integrations.moe"):
        library.ExpertsInterface.register(EXPERTS, route)
    return experts_by(model, EXPERTS)


def saved_names(model: Any) -> dict[str, list[str]]:
    """Maps each tensor that save_pretrained renames or cuts up to the names of its consecutive pieces."""
    try:
        from transformers.core_model_loading import dot_natural_key, revert_weight_conversion
    except ImportError:  # Before version 5, files have the model's own names.
        return {}
    state = model.state_dict()
    saved = revert_weight_conversion(model, dict(state))
    renamed = {id(tensor): name for name, tensor in saved.items()}
    names = {}
    for name in state.keys() - saved.keys():
        if id(state[name]) in renamed:
            names[name] = [renamed[id(state[name])]]
            continue
        with contextlib.suppress(Exception):  # --init_checkpoint will report a merged tensor as missing.
            pieces = revert_weight_conversion(model, {name: state[name]})
            order = sorted(pieces, key=dot_natural_key)
            if torch.equal(torch.cat([pieces[key].flatten() for key in order]), state[name].flatten()):
                names[name] = order
    return dict(sorted(names.items()))


def checkpoint_names(model: Any) -> dict[str, Any]:
    """Describes how from_pretrained reads a file, so that --init_checkpoint can do the same."""
    if "" not in pretrained_parts(model):
        return {}
    unexpected = sorted(model._keys_to_ignore_on_load_unexpected or [])
    patterns = [re.sub(r"\(?\\d\+\)?|\.[*+]", "*", text).replace("\\", "").strip("^$") for text in unexpected]
    once_saved = {
        name.rpartition(".")[2] for name in dict(model.named_buffers()).keys() - model.state_dict().keys()
    }
    return {
        "base_prefix": model.base_model_prefix,
        "saved_as": saved_names(model),
        "ignored": [f"*{pattern}*" for pattern in patterns] + [f"*.{name}" for name in sorted(once_saved)],
    }

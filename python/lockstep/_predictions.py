"""Finds the predictions among all that a model returns."""

from collections.abc import Mapping
from typing import Any

import torch

from lockstep._trees import children_of

# A Transformers model returns these besides its predictions.
AUXILIARY_ENDINGS = (
    "past_key_values",
    "hidden_states",
    "attentions",
    "encoder_last_hidden_state",
    "router_logits",
)


def has_rows(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.dim() > 0
    return any(map(has_rows, (children_of(value) or {}).values()))


def predictions_in(output: Any) -> Any:
    """Returns the output without its losses. If one tensor is left, that is the result."""
    if (children := children_of(output)) is None or is_list_of_samples(output):
        return output if has_rows(output) else None
    is_librarys = type(output).__module__.startswith("transformers.")
    kept = {
        key: child
        for key, child in children.items()
        if has_rows(child) and not (is_librarys and key.endswith(AUXILIARY_ENDINGS))
    }
    if len(kept) < 2:
        return next(iter(kept.values()), None)
    if len(kept) == len(children):
        return output
    return (
        type(output)(**kept)
        if is_librarys
        else tuple(kept.values())
        if isinstance(output, tuple | list)
        else kept
    )


def is_list_of_samples(value: Any) -> bool:
    """Returns whether the value has a mapping for each sample, as a detector's outputs and targets do."""
    return (
        isinstance(value, list | tuple)
        and len(value) > 0
        and all(isinstance(item, Mapping) for item in value)
    )

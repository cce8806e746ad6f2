"""Makes the batches of fit and predict for a model that runs as Python."""

import contextlib
import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import default_collate

from lockstep._conventions import parameters_of
from lockstep._samples import LABEL_KEYS, Collate
from lockstep._trees import children_of, with_children


def collate_items(items: list[Any], dtype: torch.dtype) -> Any:
    """Works like default_collate, but makes one tensor of lists of numbers, gives Python's floats the
    weights' type, and leaves as a list what can't be stacked, since the model may not read that."""
    first = items[0]
    if isinstance(first, torch.Tensor | np.ndarray | np.generic):
        if len({np.shape(item) for item in items}) > 1:
            return Unstacked(items)
        return default_collate(items) if not isinstance(first, str) else items
    is_numbers = isinstance(first, list) and all(
        isinstance(item, list | numbers.Number) for item in first[:1]
    )
    if isinstance(first, numbers.Number) or is_numbers:
        with contextlib.suppress(ValueError, TypeError, RuntimeError):
            whole = torch.from_numpy(np.array(items))
            return whole.to(dtype) if whole.is_floating_point() else whole
    if (children := children_of(first)) is None or len({len(children_of(item) or ()) for item in items}) > 1:
        return Unstacked(items) if children is not None or hasattr(first, "getbands") else items
    columns = {
        key: collate_items([(children_of(item) or {})[key] for item in items], dtype) for key in children
    }
    return with_children(first, columns)


class Unstacked(list[Any]):
    """These are the samples' values of one field, which make no tensor."""


@dataclasses.dataclass
class OnlyKeys:
    """Wraps a collate_fn so that it gets only the keys that the model takes, as in Transformers' Trainer."""

    collate_fn: Collate
    keys: set[str]

    def __call__(self, items: list[Any]) -> Any:
        return self.collate_fn([{key: item[key] for key in item if key in self.keys} for item in items])


@dataclasses.dataclass
class Collator:
    """Makes fit's batches. As in Transformers' Trainer, a collate_fn that can't take the columns which the
    model doesn't, such as a text, gets the samples without them."""

    collate_fn: Collate | None
    keys: set[str]
    dtype: torch.dtype

    def __call__(self, items: list[Any]) -> Any:
        if self.collate_fn is None:
            return collate_items(items, self.dtype)
        # Copies keep the data set whole under a collate_fn that pops a key.
        copies = [dict(item) if type(item) is dict else item for item in items]
        try:
            return self.collate_fn(copies)
        except Exception:
            if not isinstance(items[0], Mapping) or items[0].keys() <= self.keys:
                raise
            with contextlib.suppress(Exception):
                return OnlyKeys(self.collate_fn, self.keys)(items)
            raise

    @staticmethod
    def of(model: nn.Module, collate_fn: Collate | None) -> "Collator":
        weights = (p.dtype for p in model.parameters() if p.is_floating_point())
        keys = {*parameters_of(model)[0], *LABEL_KEYS, "label_ids"}
        return Collator(collate_fn, keys, next(weights, torch.get_default_dtype()))

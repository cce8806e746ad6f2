"""Calls the user's metrics function on the outputs and targets of a whole evaluation."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch

from lockstep._samples import DataError, seed_generators

Metrics = Callable[[Any, Any], Mapping[str, Any]]
RESERVED_KEYS = (
    "event",
    "step",
    "member",
    "time",
    "loss",
    "count",
)  # An evaluation's line in metrics.jsonl already has these keys.


def confident(results: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Returns random, confident outputs in place of an untrained model's, on which a sound metric may fail.

    An untrained model may never predict some class, or be sure of none. A faulty metric fails on these too.
    """
    return {name: 10 * torch.randn_like(t) if t.is_floating_point() else t for name, t in results.items()}


def joined(results: Mapping[str, torch.Tensor], name: str) -> Any:
    """Returns the batches `name`.0, `name`.1 and so on as a list of rows. Even sizes come as one batch."""
    batches = [results[f"{name}.{number}"] for number in range(sum(key.startswith(name) for key in results))]
    return [row for batch in batches for row in batch] if len(batches) > 1 else next(iter(batches), None)


def compute_metrics(
    metrics: Metrics, results: dict[str, torch.Tensor], original_target: str
) -> dict[str, float]:
    """Calls `metrics`, with the targets restored to the shape and type that `original_target` gives."""
    for name in (name for name in results if name.startswith("targets")):
        shape, dtype = json.loads(original_target)
        results[name] = (results[name] if shape is None else results[name].view(-1, *shape)).to(
            getattr(torch, dtype)
        )
    seed_generators()
    try:
        values = metrics(joined(results, "outputs"), joined(results, "targets"))
    except Exception:
        if "untrained" not in results:
            raise
        values = metrics(joined(confident(results), "outputs"), joined(results, "targets"))
    if not isinstance(values, Mapping):
        raise DataError(f"it must return a dict of numbers, and not a {type(values).__name__}")
    for name in values:
        if not isinstance(name, str) or not name.strip() or not name.isprintable() or name in RESERVED_KEYS:
            raise DataError(
                f"{name!r} can't be a metric's name; choose one that is not among {', '.join(RESERVED_KEYS)}"
            )
    return {name: float(value) for name, value in values.items()}

"""Calls the user's metrics function on the outputs and targets of a whole evaluation."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from lockstep._errors import DataError
from lockstep._samples import seed_generators
from lockstep._trees import map_tensors

Metrics = Callable[[Any, Any], Mapping[str, Any]]
# An evaluation's line in metrics.jsonl already has these keys.
RESERVED_KEYS = (
    "event",
    "step",
    "member",
    "time",
    "loss",
    "count",
)
LINE_KEYS = ("epoch", "lr", "rate")  # A step's line has these as well.


def check_names(names: Iterable[Any]) -> None:
    for name in names:
        if not isinstance(name, str) or not name.strip() or not name.isprintable() or name in RESERVED_KEYS:
            raise DataError(
                f"{name!r} can't be a metric's name; choose one that is not among {', '.join(RESERVED_KEYS)}"
            )


def confident(outputs: Any) -> Any:
    """Returns random, confident outputs in place of an untrained model's, on which a sound metric may fail.

    An untrained model may never predict some class, or be sure of none. A faulty metric fails on these too.
    """
    return map_tensors(lambda t: 10 * torch.randn_like(t) if t.is_floating_point() else t, outputs)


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
    return call_metrics(
        metrics, joined(results, "outputs"), joined(results, "targets"), "untrained" in results
    )


def call_metrics(metrics: Metrics, outputs: Any, targets: Any, is_untrained: bool) -> dict[str, float]:
    seed_generators()
    try:
        values = metrics(outputs, targets)
    except Exception:
        if not is_untrained:
            raise
        values = metrics(confident(outputs), targets)
    if not isinstance(values, Mapping):
        raise DataError(f"it must return a dict of numbers, and not a {type(values).__name__}")
    check_names(values)
    return {name: float(value) for name, value in values.items()}

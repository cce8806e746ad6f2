"""Measures how good the predictions of fit's evaluation are, and collects them for the user's metrics."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lockstep._conventions import is_one_class_each
from lockstep._predictions import has_rows, is_list_of_samples, predictions_in
from lockstep._rank.losses import LabelCounter, Sums, means_of
from lockstep._samples import IGNORED
from lockstep._supervised import Result, Supervised
from lockstep._trees import children_of, map_tensors, with_children

TOP = 5


def on_the_host(tree: Any) -> Any:
    return map_tensors(
        lambda t: t.detach().to(
            "cpu", torch.float32 if t.is_floating_point() and t.element_size() < 4 else None, copy=True
        ),
        tree,
    )


def concatenated(parts: Sequence[Any]) -> Any:
    """Joins the micro-batches' values. Where the samples' shapes differ, the result is a list of them."""
    first = parts[0]
    if isinstance(first, torch.Tensor):
        is_even = len({part.shape[1:] for part in parts}) == 1
        return (
            torch.cat([torch.atleast_1d(part) for part in parts])
            if is_even
            else [row for part in parts for row in part]
        )
    if (children := children_of(first)) is None:
        return first
    if isinstance(first, list | tuple) and (
        is_list_of_samples(first) or not has_rows(first) or len(set(map(len, parts))) > 1
    ):
        return [item for part in parts for item in part]
    return with_children(
        first, {key: concatenated([(children_of(part) or {})[key] for part in parts]) for key in children}
    )


def measures(supervised: Supervised, result: Result, counter: LabelCounter) -> Sums:
    """Returns sums whose names begin with an underscore, which line_of() turns into metrics."""
    prediction, target = predictions_in(result.output), result.target
    if isinstance(prediction, tuple | list | Mapping) and not is_list_of_samples(prediction):
        prediction = next(iter((children_of(prediction) or {}).values()))
    if (
        isinstance(prediction, torch.Tensor)
        and isinstance(target, torch.Tensor)
        and supervised.task != "custom"
    ):
        is_default = supervised.loss is None and "loss" not in supervised.own_terms(result.output)
        if supervised.task == "regression":
            errors = (prediction - target.reshape(prediction.shape)).double()
            return {
                "mse": (float(errors.square().sum()), errors.numel()),
                "mae": (float(errors.abs().sum()), errors.numel()),
            }
        if is_default and supervised.is_binary(prediction, target):
            said = prediction.flatten() > (0.5 if supervised.gives_probabilities else 0)
            return {"_correct": (float((said == (target.flatten() > 0.5)).sum()), len(target))}
        if is_default and prediction.dim() == 2:
            target = target.flatten().long() if target.numel() == len(target) else target.argmax(1)
        if len(prediction) == len(target) and is_one_class_each(prediction, target):
            best, labels = (
                prediction.topk(min(TOP, prediction.shape[1])).indices,
                float((target != IGNORED).sum()),
            )
            right = prediction.argmax(1) == target
            return {
                "_correct": (float(right.sum()), labels),
                "_top": (float((best == target[:, None]).sum()), labels),
            }
    if (
        len(counter.calls) != 1
        or (call := counter.calls[0]).scores is None
        or call.target is None
        or call.target.is_floating_point()
    ):
        return {}
    labels = float((call.target != call.ignored).sum())
    right = (call.scores.argmax(min(1, call.scores.dim() - 1)) == call.target) & (call.target != call.ignored)
    entropy = {"_entropy": (float(call.result) * call.count, call.count)} if call.scores.dim() < 4 else {}
    return {"_labels": (float(right.sum()), labels)} | entropy


def line_of(totals: Sums, samples: int) -> tuple[dict[str, float], str]:
    """Returns an evaluation's metrics, and the name of the one that ranks it."""
    means = means_of(totals)
    line = {name: value for name, value in means.items() if not name.startswith("_")}
    line["count"] = int(totals["_correct"][1]) if "_correct" in totals else samples
    if "_entropy" in means:
        line["perplexity"] = math.exp(min(means["_entropy"], 700))
    for name in totals.keys() & {"_correct", "_labels"}:
        line |= {"correct": int(totals[name][0]), "accuracy": 100 * means[name]}
    if "_top" in means:
        line["top5_accuracy"] = 100 * means["_top"]
    if "_labels" in totals:
        line["labels"] = int(totals["_labels"][1])
    return line, "accuracy" if "_correct" in totals else "loss" if "loss" in line else ""

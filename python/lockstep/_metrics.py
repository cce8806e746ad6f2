"""Calls the user's metrics function on the outputs and targets of a whole evaluation."""

import collections
import json
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from lockstep._errors import DataError
from lockstep._samples import seed_generators
from lockstep._trees import flat_bytes, map_tensors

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
TYPES = dict(
    BOOL=torch.bool, U8=torch.uint8, I8=torch.int8, I16=torch.int16, I32=torch.int32, I64=torch.int64,
    F16=torch.float16, BF16=torch.bfloat16, F32=torch.float32, F64=torch.float64,
)  # fmt: skip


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


def take_results(descriptor: int, offset: int) -> dict[str, Any]:
    """Reads the safetensors file that lies at the offset, with batches such as `outputs.0` and `outputs.1`.
    Those of one name become one tensor, or a list of rows if their shapes differ. The file shrinks as it is
    read, so that its values never take twice their memory."""
    length = int.from_bytes(os.pread(descriptor, 8, offset), "little")
    header, first = json.loads(os.pread(descriptor, length, offset + 8)), offset + 8 + length
    header.pop("__metadata__", None)
    results, places = dict[str, Any](), dict[str, torch.Tensor]()
    for name, count in collections.Counter(key.partition(".")[0] for key in header).items():
        keys = [f"{name}.{number}" for number in range(count)]
        dtype, shapes = TYPES[header[keys[0]]["dtype"]], [header[key]["shape"] for key in keys]
        if all(shape[1:] == shapes[0][1:] for shape in shapes):
            results[name] = torch.empty(sum(shape[0] for shape in shapes), *shapes[0][1:], dtype=dtype)
            batches = list(results[name].split([shape[0] for shape in shapes]))
        else:
            batches = [torch.empty(shape, dtype=dtype) for shape in shapes]
            results[name] = [row for batch in batches for row in batch]
        places |= zip(keys, batches, strict=True)
    with open(descriptor, "r+b", closefd=False) as file:
        for key in sorted(header, key=lambda key: header[key]["data_offsets"], reverse=True):
            start = file.seek(first + header[key]["data_offsets"][0])
            file.readinto(flat_bytes(places[key]).numpy())
            file.truncate(start)
    return results


def compute_metrics(metrics: Metrics, results: Mapping[str, Any], original_target: str) -> dict[str, float]:
    """Calls `metrics`, with the targets restored to the shape and type that `original_target` gives."""
    if (targets := results.get("targets")) is not None:
        shape, dtype = json.loads(original_target)
        targets = targets if shape is None else targets.view(-1, *shape)
        targets = map_tensors(lambda target: target.to(getattr(torch, dtype)), targets)
    return call_metrics(metrics, results["outputs"], targets, "untrained" in results)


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

"""Checks and converts a batch's tensors to the fields that the trainer takes."""

from collections.abc import Sequence
from typing import Any

import torch

from lockstep._errors import DataError
from lockstep._samples import IGNORED

Message = dict[str, Any]


def sent_type(tensor: torch.Tensor, is_target: bool) -> str:
    if tensor.is_complex():
        raise DataError("complex numbers can't be sent; use torch.view_as_real")
    if tensor.is_floating_point():
        return "float64" if tensor.dtype == torch.float64 else "float32"
    return "uint8" if tensor.dtype in (torch.uint8, torch.bool) and not is_target else "int64"


def class_numbers(target: torch.Tensor, ids: Sequence[int], classes: int, ignores: bool) -> torch.Tensor:
    if target.numel() != len(ids):
        raise DataError(
            f"a target has the shape {list(target.shape[1:])}, and so is no class number; give a loss"
        )
    labels = target.flatten()
    numbers = labels.long()
    below = (numbers < 0) & (numbers != IGNORED if ignores else True)
    if (wrong := (numbers != labels) | below | (numbers >= classes)).any():
        row = int(wrong.nonzero()[0])
        raise DataError(
            f"sample {ids[row]} has the target {labels[row].item()}, "
            f"but the model's classes are 0 to {classes - 1}; for other targets than classes, give a loss"
        )
    return numbers


def checked(tensor: torch.Tensor, field: Message, rows: int) -> torch.Tensor:
    """Checks a tensor against the first sample, which has given the field its shape and type."""
    name, dtype = field["name"], getattr(torch, field["dtype"])
    shape = [rows, *field["shape"]]
    if tensor.dim() != len(shape) or any(
        size not in (given, -1) for given, size in zip(tensor.shape, shape, strict=True)
    ):
        raise DataError(
            f"'{name}' has the shape {list(tensor.shape)}, and not {shape} like the first sample's. Resize "
            "or pad all to one, or export with dynamic_shapes, as fit does for the sizes that it sees vary"
        )
    sent = tensor.detach().to(dtype).contiguous()
    if tensor.dtype != dtype and not dtype.is_floating_point and not (sent == tensor).all():
        raise DataError(f"'{name}' is {tensor.dtype}, but the first sample's was {dtype}")
    return sent


def free_sizes(fields: list[Message], request: Message) -> None:
    """Puts -1 wherever the model takes any size. The input that no field is named after is the target's."""
    shapes = dict(zip(request["inputs"], request["shapes"], strict=True))
    for field in fields:
        wanted = shapes.pop(field["name"], None)
        if wanted is None and request["any_target"] and any(-1 in shape for shape in request["shapes"]):
            wanted = next(iter(shapes.values()), [-1] * len(field["shape"]))
        if wanted is not None and len(wanted) == len(field["shape"]):
            field["shape"] = [
                -1 if free < 0 else size for size, free in zip(field["shape"], wanted, strict=True)
            ]

"""Turns a block of the trainer's graph into a Python function."""

import contextlib
import math
import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

Json = dict[str, Any]


def operator_named(name: str) -> Callable[..., Any]:
    space, _, rest = name.partition("::")
    if space == "python":
        return next(getattr(home, rest) for home in (operator, math, torch) if hasattr(home, rest))
    packet, _, overload = rest.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def decoded(argument: object, values: dict[int, Any], device: torch.device) -> object:
    match argument:
        case list():
            return [decoded(item, values, device) for item in argument]
        case {"value": int(index)}:
            return values[index]
        case {"real": str(real), "imaginary": str(imaginary)}:
            return complex(float(real), float(imaginary))
        case {"real": str(real)}:
            return float(real)
        case {"deferred": "device"}:
            return device
        case {"autocast_or": int(weight_type)}:
            return (
                torch.get_autocast_dtype(device.type)
                if torch.is_autocast_enabled(device.type)
                else weight_type
            )
        case str() if not re.fullmatch(r"[\w ,.>-]*", argument):  # The text may end up in generated source.
            raise ValueError(f"an operator takes the text {argument!r}")
    return argument


def call(node: Json, values: dict[int, Any], device: torch.device) -> list[Any]:
    function = operator_named(node["op"])
    arguments = decoded(node["arguments"], values, device)
    assert isinstance(arguments, list)
    if not isinstance(function, torch._ops.OpOverload):
        return [function(*arguments)]
    positional, named = [], {}
    for formal, given in zip(function._schema.arguments, arguments, strict=False):
        if formal.kwarg_only and given != {"deferred": "default"}:
            named[formal.name] = given
        elif not formal.kwarg_only:
            positional.append(formal.default_value if isinstance(given, dict) else given)
    return pytree.tree_leaves(function(*positional, **named))


def as_function(block: Json, device: torch.device, autocast: torch.dtype | None) -> Callable[..., list[Any]]:
    def run(*inputs: object) -> list[Any]:
        values = dict(zip(block["inputs"], inputs, strict=True))
        for node in block["nodes"]:
            mixed = autocast is not None and not node["without_autocast"]
            with (
                torch.no_grad() if node["without_gradient"] else contextlib.nullcontext(),
                torch.autocast(device.type, autocast, enabled=mixed, cache_enabled=False),
            ):
                values.update(zip(node["outputs"], call(node, values, device), strict=False))
        return [values[index] for index in block["outputs"]]

    return run

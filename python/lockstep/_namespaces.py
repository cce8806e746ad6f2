"""Finds the places where a model, a loss or a callback keeps Python state."""

import argparse
import collections
import contextlib
import dataclasses
import dis
import functools
import types
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from lockstep._fingerprints import codes_in
from lockstep._origins import is_users_code
from lockstep._state_codec import GENERATORS

PLAIN = (bool, int, float, complex, str, bytes, types.NoneType, np.generic, torch.dtype, torch.device)
CONTAINERS = (dict, list, set, collections.deque, tuple)
# A longer container is taken for data, in which no object or nested state is looked for.
MOST_SEARCHED = 1000
# nn.Module's own attributes hold no state of forward's, and an RNN rebuilds these lists of its weights
# itself.
MODULE_INTERNALS = (vars(nn.Module()).keys() - {"training"}) | {"_flat_weights", "_flat_weight_refs"}

Entries = MutableMapping[str, Any]


class View(MutableMapping[str, Any]):
    """Shows names that are not in a dict of their own as a mapping."""

    def __len__(self) -> int:
        return len(list(iter(self)))


class Variables(View):
    """Shows a function's closure, and the globals that it names."""

    def __init__(self, function: types.FunctionType) -> None:
        self.globals = function.__globals__
        self.cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        self.names = sorted({*self.cells, *global_names_in(function.__code__)})

    def __iter__(self) -> Iterator[str]:
        return (name for name in self.names if name in self)

    def __getitem__(self, name: str) -> Any:
        with contextlib.suppress(ValueError):  # A cell that is still empty raises ValueError.
            return self.cells[name].cell_contents if name in self.cells else self.globals[name]
        raise KeyError(name)

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self.cells:
            self.cells[name].cell_contents = value
        else:
            self.globals[name] = value

    def __delitem__(self, name: str) -> None:
        if name in self.cells:
            del self.cells[name].cell_contents
        else:
            del self.globals[name]


class ClassAttributes(View):
    def __init__(self, owner: type) -> None:
        self.owner = owner

    def __iter__(self) -> Iterator[str]:
        return (name for name in sorted(vars(self.owner)) if not name.startswith("__") or name == "__call__")

    def __getitem__(self, name: str) -> Any:
        return vars(self.owner)[name]

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self.owner, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self.owner, name)


class Slots(View):
    def __init__(self, owner: Any) -> None:
        self.owner = owner
        members = (item for base in type(owner).__mro__ for item in vars(base).items())
        self.names = sorted(name for name, value in members if isinstance(value, types.MemberDescriptorType))

    def __iter__(self) -> Iterator[str]:
        return (name for name in self.names if hasattr(self.owner, name))

    def __getitem__(self, name: str) -> Any:
        if name in self.names and hasattr(self.owner, name):
            return getattr(self.owner, name)
        raise KeyError(name)

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self.owner, name, value)

    def __delitem__(self, name: str) -> None:
        object.__delattr__(self.owner, name)


class Namespace(NamedTuple):
    path: str  # The path leads from a root to the owner, and is the same in every process.
    kind: str  # A module has three namespaces, which this tells apart.
    owner: Any
    entries: Entries

    def keys(self) -> list[str]:
        return [key for key in self.entries if key not in MODULE_INTERNALS]


@functools.cache
def global_names_in(code: types.CodeType) -> set[str]:
    steps = (step for inner in codes_in(code) for step in dis.get_instructions(inner))
    return {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")}


def entries_of(value: Any) -> dict[str, Entries]:
    """Returns the object's namespaces by kind. Of libraries' objects, only modules and plain records have
    any."""
    if isinstance(
        value, torch.jit.ScriptModule
    ):  # Its tables live in C++, and only their tensors can be watched.
        return {"buffers": dict(value._buffers.items()), "parameters": dict(value._parameters.items())}
    if isinstance(value, nn.Module):
        return {"attributes": vars(value), "buffers": value._buffers, "parameters": value._parameters}
    if isinstance(value, types.FunctionType):
        return {"variables": Variables(value)} if is_users_code(value) else {}
    if isinstance(value, type):
        return {"attributes": ClassAttributes(value)} if is_users_code(value) else {}
    if is_users_code(type(value)) and hasattr(value, "__slots__") and not hasattr(value, "__dict__"):
        return {"attributes": Slots(value)}
    is_record = isinstance(value, argparse.Namespace | types.SimpleNamespace)
    has_attributes = (is_record or is_users_code(type(value))) and hasattr(value, "__dict__")
    return {"attributes": vars(value)} if has_attributes else {}


def code_within(value: Any) -> list[Any]:
    """Returns the functions and objects that a wrapper calls."""
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property):
        return [value.fget]
    is_wrapper = isinstance(value, types.FunctionType | staticmethod | classmethod)
    return [value.__wrapped__] if is_wrapper and hasattr(value, "__wrapped__") else []


def items_of(container: Any) -> Iterator[tuple[Any, Any]]:
    """A key that is no text gives way to its position, since a hook's key differs between processes."""
    if len(container) <= MOST_SEARCHED and not isinstance(container, set):
        pairs = container.items() if isinstance(container, dict) else enumerate(container)
        yield from ((key if isinstance(key, str) else place, item) for place, (key, item) in enumerate(pairs))


def is_data(value: Any) -> bool:
    """Returns whether the value is saved by its contents, whereas other objects are known by their paths."""
    kinds = (*PLAIN, *CONTAINERS, *GENERATORS, torch.Tensor, np.ndarray)
    return isinstance(value, kinds) and not isinstance(value, nn.Parameter)


@dataclasses.dataclass
class Reach:
    """Holds all that some roots reach."""

    namespaces: list[Namespace] = dataclasses.field(default_factory=list)
    objects: dict[str, Any] = dataclasses.field(default_factory=dict)  # keyed by path
    paths: dict[int, str] = dataclasses.field(default_factory=dict)  # keyed by the object's id


def reach_of(roots: Mapping[str, Any], known: Reach | None = None) -> Reach:
    """Searches from the roots, and stops at the objects that are `known`."""
    reach = Reach([], dict(known.objects), dict(known.paths)) if known else Reach()
    # Modules come first, so that their paths are their usual names.
    pending = collections.deque(
        pair
        for name, root in roots.items()
        for pair in (root.named_modules(prefix=name) if isinstance(root, nn.Module) else [(name, root)])
    )
    seen: dict[int, Any] = {}
    while pending:
        path, value = pending.popleft()
        if isinstance(value, PLAIN) or id(value) in reach.paths or id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, CONTAINERS):
            pending += ((f"{path}.{key}", item) for key, item in items_of(value))
        if is_data(value):
            continue
        while path in reach.objects:  # Two classes may have one name.
            path += "'"
        reach.objects[path], reach.paths[id(value)] = value, path
        for kind, entries in entries_of(value).items():
            reach.namespaces.append(Namespace(path, kind, value, entries))
            pending += ((f"{path}.{key}", item) for key, item in entries.items())
        classes = (value if isinstance(value, type) else type(value)).__mro__
        pending += ((base.__name__, base) for base in classes if is_users_code(base))
        pending += ((f"{path}.{place}", inner) for place, inner in enumerate(code_within(value)))
    return reach

"""Writes Python values as JSON and tensors. Reading them back imports nothing and runs no code of theirs."""

import base64
import collections
import json
import random
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from lockstep._origins import find_class
from lockstep._trees import flat_bytes

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset, torch.Size)}
MAPPINGS: dict[str, Any] = {
    kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)
}
FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (list, dict, set, int, float, str)}
BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")

Encoded = tuple[str, list[tuple[str, torch.Tensor]]]


class UnsavableError(TypeError):
    """The value is an object of a class that only a pickle could restore."""


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.setstate(state) if isinstance(generator, random.Random) else generator.set_state(state)
    return generator


def storable(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor's values in a type that safetensors has."""
    return torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor.detach()


class Encoder:
    """Any value but a list, a text or a number becomes {"kind": ..., "value": ...}."""

    def __init__(self, paths: Mapping[int, str] | None = None) -> None:
        """`paths` names, by their id, the objects that the reader has too."""
        self.paths, self.tensors = paths or {}, list[tuple[str, torch.Tensor]]()

    def finish(self, tree: Any) -> Encoded:
        return json.dumps(tree), self.tensors

    def add_tensor(self, tensor: torch.Tensor) -> str:
        self.tensors.append((str(len(self.tensors)), tensor))
        return self.tensors[-1][0]

    def encode_all(self, values: Iterable[Any]) -> list[Any]:
        return [self.encode(value) for value in values]

    def encode(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if type(value) is list:
            return self.encode_all(value)
        kind, contents = (
            ("object", self.paths[id(value)]) if id(value) in self.paths else self.parts_of(value)
        )
        return {"kind": kind, "value": contents}

    def parts_of(self, value: Any) -> tuple[str, Any]:
        kind = type(value)
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            return "tensor", [self.add_tensor(storable(value)), value.is_complex(), not value.is_cpu]
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
            name = self.add_tensor(
                flat_bytes(torch.from_numpy(np.array(value, order="C").reshape(-1).view("u1")))
            )
            return "array", [name, value.dtype.str, value.shape if isinstance(value, np.ndarray) else None]
        if kind in SEQUENCES.values():
            is_unordered = isinstance(value, set | frozenset)
            return kind.__name__, self.encode_all(sorted(value, key=repr) if is_unordered else value)
        if kind in MAPPINGS.values():
            return kind.__name__, self.encode_all(map(list, value.items()))
        if kind is collections.defaultdict and value.default_factory in FACTORIES.values():
            return "defaultdict", [value.default_factory.__name__, self.encode(dict(value))]
        if kind is collections.deque:
            return "deque", [self.encode_all(value), value.maxlen]
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return "namedtuple", [kind.__module__, kind.__qualname__, self.encode_all(value)]
        if isinstance(value, GENERATORS):
            number = [isinstance(value, base) for base in GENERATORS].index(True)
            return "generator", [
                number,
                str(getattr(value, "device", "")),
                self.encode(generator_state(value)),
            ]
        if kind is bytes:
            return "bytes", base64.b64encode(value).decode()
        if kind in (complex, torch.dtype, torch.device):
            return kind.__name__, str(value).removeprefix("torch.")
        raise UnsavableError(f"a {kind.__name__}")


class Decoder:
    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        device: torch.device,
        objects: Mapping[str, Any] | None = None,
    ) -> None:
        """What was on a GPU goes to `device`."""
        self.tensors, self.device, self.objects = tensors, device, objects or {}

    def decode(self, tree: Any) -> Any:
        if isinstance(tree, list):
            return [self.decode(item) for item in tree]
        if not isinstance(tree, dict):
            return tree
        kind, value = tree["kind"], tree["value"]
        if builder := SEQUENCES.get(kind):
            return builder(self.decode(value))
        if builder := MAPPINGS.get(kind):
            return builder(dict(self.decode(value)))
        return getattr(self, f"read_{kind}")(*value if isinstance(value, list) else [value])

    def read_object(self, path: str) -> Any:
        return self.objects[path]

    def read_tensor(self, name: str, is_complex: bool, was_on_gpu: bool) -> torch.Tensor:
        tensor = self.tensors[name].to(self.device if was_on_gpu else "cpu", copy=True)
        return torch.view_as_complex(tensor) if is_complex else tensor

    def read_array(self, name: str, dtype: str, shape: list[int] | None) -> Any:
        array = self.tensors[name].numpy().view(dtype).copy()
        return array[0] if shape is None else array.reshape(shape)

    def read_defaultdict(self, factory: str, entries: Any) -> Any:
        return collections.defaultdict(FACTORIES[factory], self.decode(entries))

    def read_deque(self, items: list[Any], most: int | None) -> Any:
        return collections.deque(self.decode(items), most)

    def read_namedtuple(self, module: str, name: str, items: list[Any]) -> Any:
        return tuple.__new__(find_class(module, name), self.decode(items))

    def read_generator(self, number: int, device: str, stored: Any) -> Any:
        state, kind = self.decode(stored), GENERATORS[number]
        if kind is np.random.Generator:
            algorithm = BIT_GENERATORS[BIT_GENERATORS.index(state["bit_generator"])]
            return set_generator_state(kind(getattr(np.random, algorithm)()), state)
        return set_generator_state(torch.Generator(self.read_device(device)) if device else kind(), state)

    def read_bytes(self, text: str) -> bytes:
        return base64.b64decode(text)

    def read_complex(self, text: str) -> complex:
        return complex(text)

    def read_dtype(self, name: str) -> torch.dtype:
        return {str(kind): kind for kind in vars(torch).values() if isinstance(kind, torch.dtype)}[
            f"torch.{name}"
        ]

    def read_device(self, name: str) -> torch.device:
        return self.device if name.startswith("cuda") else torch.device(name)

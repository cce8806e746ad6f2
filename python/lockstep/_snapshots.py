"""Remembers what a namespace holds, so that a change can be found and undone."""

import collections
import copy
import pickle
from collections.abc import Collection, Container, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from lockstep._namespaces import CONTAINERS, PLAIN, Namespace, items_of
from lockstep._state_codec import GENERATORS, generator_state, set_generator_state
from lockstep._trees import flat_bytes

MOST_COPIED_BYTES = 16 << 20  # A larger tensor is copied only once it is known to change.
MISSING = object()


def checksum_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Returns sums of the tensor's bits, which its own device computes without a copy."""
    whole = flat_bytes(tensor)
    aligned = 0 if whole.storage_offset() % 8 else len(whole) // 8 * 8
    return int(whole[:aligned].view(torch.int64).sum()) if aligned else 0, int(whole[aligned:].sum())


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def has_values(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (
        tensor.is_meta or tensor.is_quantized or nn.parameter.is_lazy(tensor)
    )


def overwrite(target: Any, source: Any) -> None:
    """Gives a mutable value the contents of another in place, since other names may refer to it."""
    if isinstance(target, torch.Tensor):
        if (target.shape, target.dtype) == (source.shape, source.dtype) and target.is_contiguous():
            target.data.copy_(source)
        else:
            target.data = source.to(target.device, copy=True)
    elif isinstance(target, np.ndarray):
        target[...] = source
    elif isinstance(target, GENERATORS):
        set_generator_state(target, generator_state(source))
    else:
        target.clear()
        target.extend(source) if isinstance(target, list | collections.deque) else target.update(source)


def is_same(one: Any, other: Any) -> bool:
    """Compares containers by the identity of their items first, which takes no Python for each."""
    try:
        return bool(one == other)
    except (RuntimeError, ValueError, TypeError):  # A tensor or an array has been replaced.
        return False


class TensorCopy:
    """A write through `.data` leaves a tensor's version alone, so only a `thorough` check finds it."""

    def __init__(self, tensor: torch.Tensor, changes: bool) -> None:
        self.value, self.version, self.changes = tensor, version_of(tensor), changes
        is_small = tensor.nbytes <= MOST_COPIED_BYTES and not isinstance(tensor, nn.Parameter)
        self.copy = tensor.detach().clone() if changes or is_small else None
        self.checksum = checksum_of(tensor) if self.copy is None else None

    def has_changed(self, thorough: bool) -> bool:
        if version_of(self.value) != self.version:
            return True
        if self.copy is None:
            return thorough and checksum_of(self.value) != self.checksum
        return (thorough or self.changes) and not torch.equal(flat_bytes(self.value), flat_bytes(self.copy))


class ObjectCopy:
    """Holds the contents of a container, an array or a generator."""

    def __init__(self, value: Any) -> None:
        self.value = value
        is_tensor_generator = isinstance(value, torch.Generator)
        self.copy = (
            value.clone_state()
            if is_tensor_generator
            else (copy.copy if isinstance(value, CONTAINERS) else copy.deepcopy)(value)
        )

    def has_changed(self, thorough: bool) -> bool:
        if isinstance(self.value, CONTAINERS):
            return not is_same(self.value, self.copy)
        return bits_of(self.value) != bits_of(self.copy)


def bits_of(value: Any) -> bytes:
    if isinstance(value, np.ndarray):
        return value.tobytes()
    state = generator_state(value)
    return state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)


def mutable_parts(value: Any, seen: set[int]) -> Iterator[Any]:
    if isinstance(value, PLAIN) or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, CONTAINERS):
        yield from () if isinstance(value, tuple) else [value]
        for _, item in items_of(value):
            # A parameter in a list is watched where its module has it.
            yield from () if isinstance(item, nn.Parameter) else mutable_parts(item, seen)
    elif isinstance(value, torch.Tensor):
        yield from [value] * has_values(value)
    elif isinstance(value, GENERATORS) or (
        isinstance(value, np.ndarray) and value.nbytes <= MOST_COPIED_BYTES
    ):
        yield value


class Snapshot:
    def __init__(self, namespace: Namespace, changing: Collection[str], unwatched: Container[int]) -> None:
        """`changing` has the keys that are known to change. Any other key is left out if its value's id is
        among the `unwatched`."""
        self.namespace, self.entries = namespace, dict(namespace.entries)
        self.copies = [
            (key, TensorCopy(part, key in changing) if isinstance(part, torch.Tensor) else ObjectCopy(part))
            for key in namespace.keys()  # noqa: SIM118
            if key in changing or id(self.entries[key]) not in unwatched
            for part in mutable_parts(self.entries[key], set())
        ]

    def changed_keys(self, thorough: bool) -> set[str]:
        now = self.namespace.entries
        keys = {key for key, held in self.copies if held.has_changed(thorough)}
        if is_same(now if isinstance(now, dict) else dict(now), self.entries):
            return keys
        for key in {*self.namespace.keys(), *(self.entries.keys() - now.keys())}:
            new, old = now.get(key, MISSING), self.entries.get(key, MISSING)
            if new is not old and not (isinstance(new, PLAIN) and is_same(new, old)):
                keys.add(key)
        return keys

    def restore(self, keys: Collection[str]) -> set[str]:
        """Puts these keys back, and returns those that have changed with no copy to put back."""
        for key in keys:
            if key in self.entries:
                self.namespace.entries[key] = self.entries[key]
            else:
                self.namespace.entries.pop(key, None)
        changed = [
            (key, held) for key, held in self.copies if key in keys and held.has_changed(thorough=True)
        ]
        for _, held in changed:
            if held.copy is not None:
                overwrite(held.value, held.copy)
        copied = {key for key, _ in self.copies}
        unwatched = {
            key for key in keys if isinstance(self.entries.get(key), nn.Parameter) and key not in copied
        }
        return unwatched | {key for key, held in changed if held.copy is None}

"""Turns a data set's items into the tensors of a batch."""

import contextlib
import hashlib
import os
import random
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from lockstep._errors import DataError, UnusableDataError

Collate = Callable[[list[Any]], Any]
Columns = Mapping[str, Any] | Sequence[Any]
LABEL_KEYS = ("labels", "label")
PROBES = 16
MOST_EMPTY_ITEMS = 1000  # The search for a non-empty item gives up after this many.
IGNORED = -100  # No loss counts a label of this value.


class Samples(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def is_stream(data: Any) -> bool:
    if isinstance(data, DataLoader | Set):
        return False
    return isinstance(data, IterableDataset) or (
        isinstance(data, Iterable) and not hasattr(data, "__getitem__") and not is_path(data)
    )


def check_dataset(data: Any, role: str) -> None:
    name = f"the {role} data, a {type(data).__name__},"
    if is_stream(data):
        return
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise DataError(f"{name} is no data set; give it __len__ and __getitem__, or __iter__")
    if isinstance(data, Mapping) and 0 not in data:
        raise DataError(f"{name} has the keys {list(data)[:4]}; pass one split, or a list of samples")
    if len(data) == 0:
        raise DataError(f"{name} is empty")


def seed_generators(*key: int) -> None:
    """Seeds Python, NumPy and torch from `key`. Their seeds differ, since all use the Mersenne Twister."""
    digest = hashlib.blake2b(struct.pack(f"<{len(key)}q", *key), digest_size=12).digest()
    for_python, for_numpy, for_torch = struct.unpack("<3I", digest)
    random.seed(for_python)
    np.random.seed(for_numpy)
    torch.default_generator.manual_seed(for_torch)


def generator_states() -> tuple[Any, ...]:
    # It is not in a forked process.
    on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), on_gpu


def restore_generators(states: tuple[Any, ...]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
    if states[3] is not None:
        torch.cuda.set_rng_state(states[3])


@contextlib.contextmanager
def keeping_generators() -> Iterator[None]:
    states = generator_states()
    try:
        yield
    finally:
        restore_generators(states)


def probed_ids(size: int, probes: int = PROBES) -> list[int]:
    """Returns the evenly spaced samples that stand for a data set, for its shapes and in its fingerprint."""
    return sorted({(size - 1) * probe // (probes - 1) for probe in range(probes)})


def is_empty(item: Any) -> bool:
    """Returns whether any sequence in the item is empty, as the ids of a blank line are."""
    parts = item.values() if isinstance(item, Mapping) else item if isinstance(item, tuple) else [item]
    return any(
        0 in part.shape if hasattr(part, "shape") else isinstance(part, list) and not part for part in parts
    )


def first_full_item(data: Samples) -> Any:
    """Returns the first item with no empty sequence, or else item 0, as an unused one may always be empty."""
    with keeping_generators():
        for index in (*range(min(len(data), MOST_EMPTY_ITEMS)), 0):
            seed_generators(index)
            if not is_empty(item := data[index]):
                break
    return item


def shorter_items(item: Any) -> Iterator[Any]:
    """Yields, for each size above 2 of a floating-point part, a copy of `item` with that size cut by one."""
    is_sequence = isinstance(item, tuple | list)
    parts = dict(item if isinstance(item, Mapping) else enumerate(item if is_sequence else [item]))
    tensors = {}
    for key, part in parts.items():
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            tensors[key] = torch.as_tensor(part)

    def cut(key: Any, size: int) -> Any:
        if key not in tensors or size not in tensors[key].shape:
            return parts[key]
        index = tuple(slice(size - 1 if extent == size else None) for extent in tensors[key].shape)
        return tensors[key][index].tolist() if isinstance(parts[key], list) else parts[key][index]

    for size in {size for t in tensors.values() if t.is_floating_point() for size in t.shape if size > 2}:
        shorter = {key: cut(key, size) for key in parts}
        yield shorter if isinstance(item, Mapping) else tuple(shorter.values()) if is_sequence else shorter[0]


def collated(items: list[Any], collate_fn: Collate | None) -> Columns:
    """Collates the items. Without a collate_fn, columns stay lists, so unused ones need not be numbers."""
    if collate_fn is not None:
        batch = collate_fn(items)
        return batch if isinstance(batch, Mapping | tuple | list) else [batch]
    if isinstance(items[0], Mapping):
        return {key: [item[key] for item in items] for key in items[0]}
    if isinstance(items[0], tuple | list):
        return list(zip(*items, strict=True))
    return [items]


def tensor_of(column: Any, name: str) -> torch.Tensor:
    first = column[0] if isinstance(column, list | tuple) else column
    if isinstance(first, torch.Tensor) and not first.is_cpu:
        raise UnusableDataError(
            f"'{name}' is on {first.device}, where each data process would take memory. Leave it on the CPU, "
            "as for a DataLoader's workers: each rank copies its batches to its own device"
        )
    if isinstance(column, torch.Tensor):
        return column
    if hasattr(first, "getbands"):
        raise DataError(f"'{name}' is a PIL image; end the transform with ToTensor()")
    if isinstance(first, list | tuple) and first and isinstance(first[0], torch.Tensor):
        raise DataError(f"'{name}' holds several tensors; give each a place of its own in the item")
    try:
        return torch.stack(column) if isinstance(first, torch.Tensor) else torch.from_numpy(np.array(column))
    except (RuntimeError, TypeError, ValueError) as error:
        if isinstance(first, torch.Tensor | np.ndarray | list) and len({np.shape(row) for row in column}) > 1:
            raise DataError(
                f"the samples' '{name}' differ in shape; resize them, give a collate_fn that pads, or "
                "pass batch_size=1"
            ) from error
        raise DataError(
            f"'{name}' is a {type(first).__name__}, and not a tensor, an array or numbers"
        ) from error


def label_key(batch: Mapping[str, Any]) -> str | None:
    return next((key for key in LABEL_KEYS if key in batch), None)


def keys_of_inputs(batch: Mapping[str, Any], inputs: Sequence[str]) -> list[str]:
    """Returns the key of each input. A model of one input also takes the only entry besides the labels."""
    others = [key for key in batch if key not in LABEL_KEYS]
    if len(inputs) == len(others) == 1:
        return others
    keys = [label_key(batch) or name if name in LABEL_KEYS else name for name in inputs]
    if missing := [key for key in keys if key not in batch]:
        raise DataError(f"the model takes '{missing[0]}', but a sample has the keys {', '.join(batch)}")
    return keys


def arranged(batch: Columns, inputs: Sequence[str], model_loss: bool) -> tuple[list[tuple[str, Any]], Any]:
    """Returns the named columns for an exported model's inputs, and the target's column or None."""
    names = list(inputs)
    if isinstance(batch, Mapping):
        label = label_key(batch)
        if model_loss and "labels" in names:
            names.remove("labels")
        elif model_loss and names[-1] in ("label", "target") and (label or "target" not in batch):
            names.pop()
        columns = [batch[key] for key in keys_of_inputs(batch, names)]
        return list(zip(names, columns, strict=True)), batch[label] if label else None

    if model_loss and len(names) > 1 and len(batch) <= len(names):  # The model's last input is the target.
        names.pop()
    if len(batch) - len(names) not in (0, 1):
        raise DataError(f"the model takes ({', '.join(inputs)}), but a sample has {len(batch)} parts")
    return list(zip(names, batch, strict=False)), batch[-1] if len(batch) > len(names) else None

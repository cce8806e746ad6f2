"""Handles batches and outputs, which are any tree of tuples, lists, mappings, tensors and other values."""

import contextlib
import copy
import functools
import io
import pickle
import struct
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import cloudpickle
import torch

from lockstep._origins import find_class, is_users_code

ALIGNMENT = 64


def tensors_in(result: Any) -> Iterator[torch.Tensor]:
    if isinstance(result, torch.Tensor):
        yield result
    elif isinstance(result, Mapping):
        yield from tensors_in(list(result.values()))
    elif isinstance(result, list | tuple):
        for item in result:
            yield from tensors_in(item)
    elif hasattr(result, "__dataclass_fields__"):
        yield from tensors_in(vars(result))


def children_of(tree: Any) -> dict[Any, Any] | None:
    """Returns a node's children by key, or None for a leaf."""
    if isinstance(tree, Mapping):
        return dict(tree)
    if isinstance(tree, list | tuple):
        return dict(enumerate(tree))
    return dict(vars(tree)) if hasattr(type(tree), "__dataclass_fields__") else None


def with_children(tree: Any, children: dict[Any, Any]) -> Any:
    """Returns a node of the same type as `tree`."""
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))(children.values())
    if isinstance(tree, Mapping) and not isinstance(tree, MutableMapping):
        return children
    node = copy.copy(tree)
    for key, child in children.items():
        if isinstance(node, MutableMapping):
            node[key] = child
        else:
            vars(node)[key] = child
    return node


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Calls `function` with each leaf of `tree`, and the leaves at the same place of the `others`."""
    if (children := children_of(tree)) is None:
        return function(tree, *others)
    beside = [children_of(other) or {} for other in others]
    if any(other.keys() != children.keys() for other in beside):
        raise ValueError("the trees differ in their structure")
    return with_children(
        tree,
        {
            key: map_leaves(function, child, *(other[key] for other in beside))
            for key, child in children.items()
        },
    )


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree)


def moved(tree: Any, device: torch.device) -> Any:
    """Moves the tensors, and any object that moves itself, such as a batch of graphs."""
    return map_leaves(lambda leaf: leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf, tree)


def rows_in(tree: Any) -> int:
    return next((len(tensor) for tensor in tensors_in(tree) if tensor.dim() > 0), 1)


def tensor_over(memory: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().resolve_conj().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # One element may have any stride.


@functools.cache
def definition_of(kind: type) -> bytes:
    with contextlib.suppress(Exception):  # A process that has the class needs no definition.
        return cloudpickle.dumps(kind)
    return b""


def class_from(module: str, name: str, address: int, definition: bytes) -> type:
    """A rank lacks a class of the script's that only the data uses."""
    try:
        return find_class(module, name, address)
    except LookupError:
        if not definition:
            raise
        return pickle.loads(definition)


class TreePickler(pickle.Pickler):
    """Pickles a tree for a process that runs the same script. A tensor's bytes stay out of the pickle."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.layout == torch.strided and not value.is_quantized:
            memory = pickle.PickleBuffer(flat_bytes(value.cpu()).numpy())
            return tensor_over, (memory, value.dtype, tuple(value.shape))
        if isinstance(value, type) and (is_users_code(value) or "<locals>" in value.__qualname__):
            return class_from, (value.__module__, value.__qualname__, id(value), definition_of(value))
        return NotImplemented


def pieces_of(tree: Any) -> list[Any]:
    """Returns the buffers that, joined, tree_from() reads."""
    stream, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    TreePickler(stream, 5, buffer_callback=buffers.append).dump(tree)
    parts = [stream.getbuffer(), *(buffer.raw() for buffer in buffers)]
    header = struct.pack(f"<{1 + len(parts)}q", len(parts), *map(len, parts))
    return [piece for part in (header, *parts) for piece in (part, bytes(-len(part) % ALIGNMENT))]


def tree_from(memory: Any) -> Any:
    """Returns a tree whose tensors are views of `memory`, which must be writable."""
    rest = memoryview(memory)
    (count,) = struct.unpack_from("<q", rest)
    parts = []
    for length in (8 * (1 + count), *struct.unpack_from(f"<{count}q", rest, 8)):
        parts.append(rest[:length])
        rest = rest[length + -length % ALIGNMENT :]
    return pickle.loads(parts[1], buffers=parts[2:])

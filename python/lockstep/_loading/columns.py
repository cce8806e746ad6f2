"""Reads data that lies in columns a batch at a time, with no Python for each row."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from lockstep._loading.grouping import CHARACTERS_PER_TOKEN, length_of
from lockstep._samples import Collate
from lockstep._trees import children_of, map_tensors, tensors_in

# A reader gives the batch of those rows, or None if they must be collated one by one after all.
Reader = Callable[[np.ndarray], Any]
MOST_COLLATED_BYTES = 32 << 20  # A rank collates no more than this into a Table of its own.
MOST_SHARED_BYTES = 256 << 20  # Larger columns are not copied into memory that a host's ranks share.


def is_arrow(data: Any) -> bool:
    return (type(data).__module__, type(data).__name__) == ("datasets.arrow_dataset", "Dataset")


def array_of(column: Any) -> np.ndarray | None:
    """Returns an Arrow column of numbers, or of equally long lists of those, as one array."""
    import pyarrow as pa

    values, shape = column.combine_chunks(), [len(column)]
    while values.null_count == 0 and isinstance(
        values, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray
    ):
        lengths = pa.compute.list_value_length(values).to_numpy()
        if lengths.min() == 0 or lengths.min() != lengths.max():
            return None
        values, shape = values.flatten(), [*shape, lengths[0]]
    is_numbers = (
        pa.types.is_integer(values.type)
        or pa.types.is_floating(values.type)
        or pa.types.is_boolean(values.type)
    )
    return (
        values.to_numpy(zero_copy_only=False).reshape(shape)
        if is_numbers and values.null_count == 0
        else None
    )


def arrow_reader(data: Any, stack: Collate) -> Reader | None:
    """The first row shows which types the data set's format and `stack` give its columns."""
    if data.format["type"] not in (None, "torch", "numpy") or data.format["format_kwargs"]:
        return None
    first, tables = stack([data[0]]), data.with_format("arrow")
    texts = {
        name for name in first if getattr(data.features[name], "dtype", "") in ("string", "large_string")
    }
    if not all(isinstance(first[name], torch.Tensor) for name in first.keys() - texts):
        return None

    def read(ids: np.ndarray) -> dict[str, Any] | None:
        table, batch = tables[ids], {}
        for name, example in first.items():
            if name in texts:
                batch[name] = table[name].to_pylist()
            elif (array := array_of(table[name])) is not None:
                batch[name] = torch.tensor(array, dtype=example.dtype)
            else:
                return None
        return batch

    return read if read(np.zeros(1, int)) is not None else None


def reader_of(data: Any, stack: Collate) -> Reader | None:
    """Returns a function that gives what `stack` would make of the rows, if the data lies in columns."""
    if type(data) is Subset and (whole := reader_of(data.dataset, stack)) is not None:
        indices, size = np.asarray(data.indices), len(data.dataset)
        if indices.dtype.kind not in "iu" or not -size <= indices.min() <= indices.max() < size:
            return None
        return lambda ids: whole(indices[ids].astype(int) % size)
    if type(data) is TensorDataset:
        return lambda ids: rows_of(list(data.tensors), torch.from_numpy(ids))
    if type(data) is torch.Tensor:
        return lambda ids: rows_of(data, torch.from_numpy(ids))
    if isinstance(data, np.ndarray) and data.dtype.kind in "biuf":
        return lambda ids: torch.from_numpy(np.ascontiguousarray(data[ids]))
    with contextlib.suppress(Exception):  # The rows then go one by one, which names the one at fault.
        return arrow_reader(data, stack) if is_arrow(data) else None
    return None


def rows_of(columns: Any, ids: torch.Tensor) -> Any:
    return map_tensors(lambda column: column.index_select(0, ids.to(column.device)), columns)


def lengths_of(data: Any, ids: Sequence[int]) -> list[int] | None:
    """Returns the samples' lengths, if those can be told without fetching the samples."""
    if type(data) is Subset:
        return lengths_of(data.dataset, [int(data.indices[index]) for index in ids])
    if type(data) in (list, tuple):
        return [length_of(data[index]) for index in ids]
    if not is_arrow(data):
        return None
    import pyarrow as pa

    # A transform has not run on the stored rows, whose text then stands in for its tokens.
    columns = data.with_format("arrow")[list(ids)].columns
    lists = [one for one in columns if pa.types.is_list(one.type) or pa.types.is_large_list(one.type)]
    texts = [one for one in columns if pa.types.is_string(one.type) or pa.types.is_large_string(one.type)]
    sizes = [pa.compute.list_value_length(one).fill_null(0).to_numpy() for one in lists] or [
        pa.compute.binary_length(one).fill_null(0).to_numpy() // CHARACTERS_PER_TOKEN for one in texts
    ]
    return np.max(sizes, 0).clip(1).tolist() if sizes else None


@dataclasses.dataclass
class Table:
    """A Table has a whole data set as one batch, whose rows a rank takes by itself."""

    columns: Any
    size: int

    def __len__(self) -> int:
        return self.size

    def nbytes(self) -> int:
        return sum(column.nbytes for column in tensors_in(self.columns))


def has_only_tensors(tree: Any) -> bool:
    children = children_of(tree)
    return type(tree) is torch.Tensor if children is None else all(map(has_only_tensors, children.values()))


def table_of(data: Any, stack: Collate) -> Table | None:
    """Returns the data as a Table, if it is one already, or is small and holds nothing but numbers."""
    if type(data) in (TensorDataset, torch.Tensor):
        return Table(data if isinstance(data, torch.Tensor) else list(data.tensors), len(data))
    read = (
        (lambda ids: stack([data[i] for i in ids])) if type(data) in (list, tuple) else reader_of(data, stack)
    )
    with contextlib.suppress(Exception):  # The data processes name a sample that is at fault.
        if read is None or not has_only_tensors(first := read(np.zeros(1, int))):
            return None
        if Table(first, 1).nbytes() * len(data) <= MOST_COLLATED_BYTES:
            whole = read(np.arange(len(data)))
            return Table(whole, len(data)) if has_only_tensors(whole) else None
    return None

"""Computes digests of a call's data and functions. Equal objects have equal digests in any process."""

import argparse
import contextlib
import dis
import hashlib
import inspect
import marshal
import os
import random
import sys
import sysconfig
import types
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lockstep._trees import flat_bytes

PLAIN = (bool, int, float, complex, str, bytes, np.generic, os.PathLike, types.NoneType)
# A generator's state changes as it is used, and says nothing about the data.
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
# Objects of these libraries hold no samples, and change as they are used.
TOOLS = ("logging", "tokenizers", "transformers")
# A function may take its settings from objects of these types.
HOLDERS = (dict, list, tuple, set, np.ndarray, torch.Tensor, argparse.Namespace, types.SimpleNamespace)
BYTES_AT_ONCE = 1 << 26
MOST_MAPPED_BYTES = 1 << 30  # A larger memory map is known by its file's size and time.
MOST_SETTINGS = 64  # A list or dict with more entries is taken for data.
LONGEST_SETTING = 4096  # A longer text is taken for data.


def is_users(code: Any) -> bool:
    """Returns whether a class or function is pickled by value for the data processes, and not by name."""
    return getattr(code, "__module__", "") == "__main__" or "<locals>" in getattr(code, "__qualname__", "")


def is_in_project(code: Any) -> bool:
    """Returns whether a module, class or function comes from a user's file and not from an installed one."""
    module = code if inspect.ismodule(code) else sys.modules.get(getattr(code, "__module__", None) or "")
    path = Path(getattr(module, "__file__", None) or "")
    is_installed = path.is_relative_to(sysconfig.get_path("stdlib")) or any(
        part.endswith("-packages") for part in path.parts
    )
    return path.is_file() and not is_installed


def is_cache(name: Any, value: Any) -> bool:
    """Returns whether an attribute fills as samples are fetched. One that is full from the start is data."""
    is_whole = isinstance(value, torch.Tensor | np.ndarray) or (
        isinstance(value, list) and not any(item is None for item in value)
    )
    return "cache" in str(name).lower() and not is_whole


def named_by(function: types.FunctionType) -> Iterator[Any]:
    """Yields a function's defaults, its closure, and the globals that it or a nested function reads."""
    yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # A cell that is still empty raises ValueError.
            yield cell.cell_contents
    steps = [step for code in codes_in(function.__code__) for step in dis.get_instructions(code)]
    assigned = {step.argval for step in steps if step.opname == "STORE_GLOBAL"}  # A global may be a counter.
    read = dict.fromkeys(step.argval for step in steps if step.opname == "LOAD_GLOBAL")
    yield from (function.__globals__[name] for name in read if name in function.__globals__.keys() - assigned)


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


class DataDigest:
    """Hashes all tensors, arrays and collections that an object reaches, and the files that those name.

    A lone number or short text, in an attribute or a small dict, is left out. It is as likely a setting that
    the data does not depend on, a temporary path or a counter. Within a row of a long list, it counts.
    """

    def __init__(self) -> None:
        self.digest: Any = hashlib.sha256()
        self.seen: dict[int, Any] = {}  # The dict keeps the objects alive, so that no id is used twice.
        self.in_rows = False

    def add_text(self, value: Any) -> None:
        self.digest.update(repr(value).encode(errors="backslashreplace"))

    def add_file(self, path: Any) -> None:
        with contextlib.suppress(OSError, ValueError):
            if os.path.isfile(path):
                self.add_text((os.path.getsize(path), int(os.path.getmtime(path))))

    def add_array(self, array: np.ndarray) -> None:
        self.add_text((array.dtype.str, array.shape))
        if isinstance(array, np.memmap) and array.filename and array.nbytes > MOST_MAPPED_BYTES:
            self.add_file(array.filename)
        elif array.dtype.hasobject or array.dtype.kind in "SU":
            self.add_rows(array.ravel().tolist())
        elif array.size > 0 and array.flags.c_contiguous:
            self.digest.update(array.reshape(-1).view("u1"))
        elif array.size > 0:
            rows = np.atleast_1d(array)
            for piece in np.array_split(rows, min(len(rows), 1 + array.nbytes // BYTES_AT_ONCE)):
                self.digest.update(np.ascontiguousarray(piece).reshape(-1).view("u1"))

    def add_tensor(self, tensor: torch.Tensor) -> None:
        if tensor.is_meta or tensor.layout != torch.strided:
            return self.add_text(tensor.shape)
        values = tensor.detach().cpu()
        self.add_array(
            (values.view(torch.int16) if values.dtype == torch.bfloat16 else values).numpy(force=True)
        )

    def add_items(self, items: Iterable[Any]) -> None:
        if isinstance(items, list) and items and type(items[0]) in (int, float):
            with contextlib.suppress(ValueError):  # Token ids are too many to take one at a time.
                return self.digest.update(marshal.dumps(items, 2))
        for item in items:
            if not isinstance(item, PLAIN):
                self.add_entries(item) if type(item) is dict else self.add(item)
                continue
            self.add_text(item)
            if isinstance(item, os.PathLike) or (
                isinstance(item, str) and os.path.splitext(item)[1][1:].isalnum()
            ):
                self.add_file(item)
        self.digest.update(b";")

    def add_rows(self, rows: Iterable[Any]) -> None:
        before, self.in_rows = self.in_rows, True
        self.add_items(rows)
        self.in_rows = before

    def add_sequence(self, items: Sequence[Any]) -> None:
        self.add_rows(items) if len(items) > MOST_SETTINGS else self.add_items(items)

    def add_entries(self, mapping: Mapping[Any, Any]) -> None:
        self.add_items(part for entry in mapping.items() for part in entry)

    def add_lone(self, value: Any) -> None:
        if self.in_rows:
            self.add_items([value])
        elif isinstance(value, str | bytes) and len(value) > LONGEST_SETTING:
            self.digest.update(value if isinstance(value, bytes) else value.encode(errors="backslashreplace"))

    def add_function(self, function: types.FunctionType) -> None:
        for value in named_by(function) if is_users(function) else ():
            self.add(value)

    def add_object(self, value: Any) -> None:
        with contextlib.suppress(TypeError, ValueError, BufferError):  # Arrow's tables end in buffers.
            return self.digest.update(memoryview(value))
        library = type(value).__module__.partition(".")[0]
        if library in TOOLS and not isinstance(value, Mapping):
            return
        self.add(type(value))
        if library == "datasets" and hasattr(value, "table"):  # Such a table pickles only its file's path.
            is_large_file = hasattr(value, "path") and value.table.nbytes > MOST_MAPPED_BYTES
            return self.add_file(value.path) if is_large_file else self.add(value.table)
        try:  # The pickled state leaves out what an object has only cached.
            _, arguments, state, items, entries = (*value.__reduce_ex__(4), None, None, None)[:5]
        except Exception:  # What can't be pickled does not reach the data processes.
            return
        if isinstance(state, dict):
            state = [part for name, part in state.items() if not is_cache(name, part)]
            parts = [*arguments, *state]
        else:
            parts = [*arguments, state]
        for part in parts:
            self.add(part)
        self.add_items([*(items or ()), *(entries or ())])

    def add(self, value: Any) -> None:
        if isinstance(value, PLAIN):
            return self.add_lone(value)
        if isinstance(value, (*GENERATORS, types.ModuleType)):
            return
        if isinstance(value, torch.Tensor):
            return self.add_tensor(value)
        if isinstance(value, np.ndarray):
            return self.add_array(value)
        if isinstance(value, tuple):
            return self.add_sequence(value)
        if id(value) not in self.seen:
            self.seen[id(value)] = value
            self.add_once(value)

    def add_once(self, value: Any) -> None:
        if isinstance(value, list):
            self.add_sequence(value)
        elif isinstance(value, set | frozenset):
            self.add_text(sorted(repr(item) for item in value if isinstance(item, PLAIN)))
        elif isinstance(value, dict) and len(value) > MOST_SETTINGS:
            self.add_rows(part for entry in value.items() for part in entry)
        elif isinstance(value, dict):
            for part in value.values():
                self.add(part)
        elif isinstance(value, types.FunctionType):
            self.add_function(value)
        elif isinstance(value, types.MethodType):
            self.add((value.__self__, value.__func__))
        elif isinstance(value, type):
            before, self.in_rows = self.in_rows, False  # What a class's methods name is no part of a row.
            for base in filter(is_users, value.__mro__):
                self.add(
                    tuple(
                        part
                        for name, part in vars(base).items()
                        if inspect.isfunction(part) or name[0] != "_"
                    )
                )
            self.in_rows = before
        else:
            self.add_object(value)


class FunctionDigest(DataDigest):
    """Also hashes the code of the functions that an object reaches, and the lone values that those name."""

    def add_lone(self, value: Any) -> None:
        if not isinstance(value, os.PathLike) and not (isinstance(value, str) and os.sep in value):
            self.add_text(value)

    def add_function(self, function: types.FunctionType) -> None:
        for code in codes_in(function.__code__):
            self.add_text((code.co_code, code.co_names, [c for c in code.co_consts if isinstance(c, PLAIN)]))
        names = [name for code in codes_in(function.__code__) for name in code.co_names]
        for value in named_by(function):
            if isinstance(value, list) and "append" in names:
                continue  # The list may be a log of the function's results.
            if inspect.ismodule(value) and is_in_project(value):
                self.add(tuple(vars(value)[name] for name in names if name in vars(value)))
            elif isinstance(value, PLAIN + HOLDERS) or is_users(value) or is_in_project(value):
                self.add(value)


class StagedDataDigest(DataDigest):
    """Hashes data that is staged anew at each start, and so ignores its files' folders and times."""

    def add_file(self, path: Any) -> None:
        with contextlib.suppress(OSError, ValueError):
            if os.path.isfile(path):
                self.add_text(os.path.getsize(path))

    def add_text(self, value: Any) -> None:
        is_path = isinstance(value, os.PathLike) or (isinstance(value, str) and os.path.isabs(value))
        super().add_text(os.path.basename(value) if is_path else value)


class Crc32:
    value = 0

    def update(self, data: Any) -> None:
        self.value = zlib.crc32(data, self.value)


class SampleDigest(StagedDataDigest):
    """Hashes every number in a sample, but not the sample's class. A CRC keeps it quick."""

    def __init__(self) -> None:
        self.digest, self.seen, self.in_rows = Crc32(), {}, True

    def add_once(self, value: Any) -> None:
        if not isinstance(value, type):
            super().add_once(value)


def digest_of(tensors: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        # A state dict may have other entries.
        if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided:
            digest.update(flat_bytes(tensor.cpu()).numpy())
    return digest.hexdigest()


def sample_digest(fields: list[Any]) -> int:
    digest = SampleDigest()
    digest.add_items(fields)
    return int(digest.digest.value)


def data_digest(data: Any, staged: bool = False) -> str:
    digest = StagedDataDigest() if staged else DataDigest()
    if isinstance(data, list | tuple):
        digest.add_rows(data)
    else:
        digest.add_items([data])  # As an item, a small dict of samples is not taken for settings.
    return str(digest.digest.hexdigest())


def function_digest(function: Any) -> str:
    digest = FunctionDigest()
    digest.add(function)
    return str(digest.digest.hexdigest())

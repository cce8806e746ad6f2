"""Sends the user's objects to other processes, with what the script has changed around them."""

import argparse
import collections
import contextvars
import copyreg
import enum
import functools
import io
import os
import pickle
import pkgutil
import sys
import types
import warnings
from collections.abc import Container, Iterator
from pathlib import Path
from typing import IO, Any

import cloudpickle
import numpy as np
import torch
from torch import nn

from lockstep._conventions import unwrapped
from lockstep._errors import DataError
from lockstep._namespaces import PLAIN, items_of
from lockstep._origins import is_library_module, is_users_code
from lockstep._snapshots import has_values

TENSOR_HOOKS = {
    "_backward_hooks": "register_hook",
    "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook",
}

BYTES_PER_RECORD = 4096  # A tensor of its own costs about as much time as so many more bytes.

Assignment = tuple[Any, str, Any]  # An assignment gives an object's attribute a value.


def hooks_of(tensor: torch.Tensor) -> dict[str, list[Any]]:
    """Returns the tensor's gradient hooks, by the method that registers them."""
    return {
        method: list(hooks.values())
        for name, method in TENSOR_HOOKS.items()
        if (hooks := getattr(tensor, name))
    }


def register_hooks(tensor: torch.Tensor, hooks: dict[str, list[Any]]) -> None:
    was_trained = tensor.requires_grad
    for method, functions in hooks.items():
        for function in functions:
            getattr(tensor.requires_grad_(), method)(function)
    tensor.requires_grad_(was_trained)


def load_scripted(archive: bytes) -> nn.Module:
    return unwrapped(torch.jit.load(io.BytesIO(archive)))


def array_in_file(
    path: str, mode: Any, offset: int, shape: tuple[int, ...], dtype: Any, strides: tuple[int, ...]
) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(path, mode=mode), offset, strides)


def reduce_array(array: np.ndarray) -> tuple[Any, ...]:
    """A memory map is read in place. Any other array goes as a tensor, which a host's processes map and
    share."""
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if isinstance(root, np.memmap) and root.filename and root.mode != "c":
        offset = root.offset + array.ctypes.data - root.ctypes.data
        mode = "r" if root.mode == "r" else "r+"
        return array_in_file, (
            os.fspath(root.filename),
            mode,
            offset,
            array.shape,
            array.dtype,
            array.strides,
        )
    if (
        array.dtype.kind not in "biufc"
        or not array.dtype.isnative
        or array.dtype.itemsize > np.dtype(float).itemsize
    ):
        return array.__reduce__()
    return torch.Tensor.numpy, (torch.from_numpy(np.require(array, requirements="CWE")),)


class Pickler(cloudpickle.Pickler):
    """Also keeps a tensor's hooks, which PyTorch drops, and takes the parametrized and scripted modules that
    it refuses."""

    whole: Container[int] = ()  # The storages at these addresses are written whole.

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.copied = collections.Counter[int]()  # So many bytes of each storage have been written as copies.

    def is_small_part(self, tensor: torch.Tensor) -> bool:
        """Returns whether a copy of a view, with those made so far, is smaller than half its storage."""
        if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.requires_grad:
            return False
        storage = tensor.untyped_storage()
        self.copied[storage.data_ptr()] += tensor.nbytes + BYTES_PER_RECORD
        return (
            storage.data_ptr() not in self.whole and self.copied[storage.data_ptr()] < storage.nbytes() // 2
        )

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and self.is_small_part(value):
            return value.clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if (
            type(value) in (np.ndarray, np.memmap)
            and value.nbytes > BYTES_PER_RECORD
            and not value.dtype.hasobject
        ):
            return reduce_array(value)
        if isinstance(value, torch.Tensor) and value.is_leaf and (hooks := hooks_of(value)):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "backward hook")
                return (*value.__reduce_ex__(pickle.HIGHEST_PROTOCOL), hooks, None, None, register_hooks)
        if isinstance(value, nn.Module) and nn.utils.parametrize.is_parametrized(value):
            return copyreg.__newobj__, (type(value),), vars(value)  # type: ignore[attr-defined]
        if isinstance(value, torch.jit.ScriptModule):
            return load_scripted, (value.save_to_buffer(),)
        if name := name_of_context(value):
            return pkgutil.resolve_name, (name,)
        return super().reducer_override(value)


def name_of_context(value: Any) -> str | None:
    """Returns the name of a module's global that wraps a ContextVar, as the one that Transformers' hooks
    write to does. The rank must use its own, and no copy."""
    home = sys.modules.get(type(value).__module__)
    fields = vars(value).values() if home and type(value).__dictoffset__ else ()
    if not any(type(field) is contextvars.ContextVar for field in fields) or home is None:
        return None
    return next((f"{home.__name__}:{name}" for name, one in vars(home).items() if one is value), None)


def patches_under(model: nn.Module) -> Iterator[Assignment]:
    """Yields the user's functions that have replaced a library's in the model's classes or their modules."""
    classes = {base for part in model.modules() for base in type(part).__mro__ if not is_users_code(base)}
    homes = {sys.modules.get(base.__module__) for base in classes} - {None}
    for owner in (*classes, *homes, torch, nn.functional):
        for name, value in list(vars(owner).items()):
            if isinstance(value, types.FunctionType | type) and is_users_code(value):
                yield owner, name, value


def global_hooks() -> Iterator[Assignment]:
    home = nn.modules.module
    return (
        (home, name, value) for name, value in vars(home).items() if name.startswith("_global_") and value
    )


def is_setting(value: Any) -> bool:
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        value = vars(value)
    if type(value) in (dict, list, tuple):
        items = [item for _, item in items_of(value)]
        return len(items) == len(value) and all(isinstance(item, PLAIN) for item in (*items, *value))
    return isinstance(value, PLAIN)


def module_settings() -> dict[str, bytes]:
    """Returns the plain values in the user's modules and their classes, which the script may have assigned.

    Each module has a pickle of its own, since reading one imports the classes of its values, and a rank may
    be unable to import a module that it does not need.
    """
    settings = {}
    for name, module in list(sys.modules.items()):
        if name != "__main__" and getattr(module, "__file__", None) and not is_library_module(name):
            classes = {
                f"{k}.": v for k, v in vars(module).items() if isinstance(v, type) and v.__module__ == name
            }
            values = {
                prefix + key: value
                for prefix, owner in ({"": module} | classes).items()
                for key, value in vars(owner).items()
                if not key.startswith("_") and is_setting(value)
            }
            settings[name] = cloudpickle.dumps(values)
    return settings


def assign_module_settings(settings: dict[str, bytes]) -> None:
    for name in settings.keys() & sys.modules.keys():
        for path, value in pickle.loads(settings[name]).items():
            *outer, key = path.split(".")
            owner = getattr(sys.modules[name], outer[0], None) if outer else sys.modules[name]
            if owner is not None and not isinstance(owner, enum.EnumMeta):  # An enum's members are fixed.
                setattr(owner, key, value)


def write(contents: Any, file: IO[bytes], model: nn.Module) -> None:
    """The model's tensors that are views of each other stay so."""
    tensors = (
        value
        for part in model.modules()
        for value in (*part.buffers(False), *part.parameters(False), *vars(part).values())
    )
    whole = {
        one.untyped_storage().data_ptr()
        for one in tensors
        if isinstance(one, torch.Tensor) and has_values(one)
    }
    # Unlike pickle, torch.save writes a tensor once for all its views, and the file can be mapped.
    pickling = types.SimpleNamespace(Pickler=type("Pickler", (Pickler,), {"whole": whole}), __name__=__name__)
    try:
        torch.save(contents, file, pickling, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, TypeError) as error:
        raise DataError(
            f"the call can't be sent to other processes: {error}. Open files and connections where they are "
            "used, as in __getitem__ and not in __init__; or start the script with trainrun, which pickles "
            "nothing"
        ) from error


def store(contents: Any, path: Path, model: nn.Module) -> None:
    """Writes a file that only its owner can read. It also has what the script has changed in this process,
    which a pickle of the objects would leave behind."""
    changes = ([*patches_under(model), *global_hooks()], module_settings(), torch.get_default_dtype())
    path.unlink(missing_ok=True)  # An earlier copy may have the file mapped.
    try:
        with open(path, "wb", opener=functools.partial(os.open, mode=0o600)) as file:
            write((contents, *changes), file, model)
    except RuntimeError as error:  # PyTorch's writer hides why a write has failed.
        if not isinstance(error.__context__, OSError):
            raise
        raise DataError(
            f"cannot write the data into {path.parent.parent}: {error.__context__.strerror}"
        ) from None


def load(path: Path, device: torch.device | None = None) -> Any:
    """What was on a GPU goes to `device`, or else to the CPU."""

    def place(storage: Any, location: str) -> Any:
        return storage if location == "cpu" or device is None else storage.to(device=device)

    contents, assignments, settings, dtype = torch.load(path, place, weights_only=False, mmap=True)
    torch.set_default_dtype(dtype)
    assign_module_settings(settings)
    for owner, name, value in assignments:
        setattr(owner, name, value)
    return contents

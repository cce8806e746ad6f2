"""Tells the user's own code from that of installed libraries."""

import functools
import sys
import sysconfig
import types
from pathlib import Path
from typing import Any


def module_name_of(code: Any) -> str:
    """A function is known by its globals, since a library's decorator copies the user's `__module__`."""
    if isinstance(code, types.FunctionType):
        return str(code.__globals__.get("__name__", "__main__"))
    return str(code.__name__ if isinstance(code, types.ModuleType) else code.__module__)


@functools.cache
def is_library_module(name: str) -> bool:
    if (package := name.partition(".")[0]) != name:
        return is_library_module(package)
    if package == "lockstep" or package in sys.stdlib_module_names:
        return True
    path = Path(getattr(sys.modules.get(package), "__file__", None) or "")
    return package != "__main__" and (
        path.is_relative_to(sysconfig.get_path("stdlib"))
        or any(part.endswith("-packages") for part in path.parts)
    )


def is_users_code(code: type | types.FunctionType | types.ModuleType) -> bool:
    return not is_library_module(module_name_of(code))


def subclasses_of(base: type) -> list[type]:
    found = [base]
    for known in found:
        found += (subclass for subclass in type.__subclasses__(known) if subclass.__base__ is known)
    return found


@functools.cache
def find_class(module: str, name: str, address: int = 0) -> type:
    """Finds a class that exists already, and imports nothing. Of several with one name, it takes the one at
    `address`, or else the newest. A class that came in a pickle is in no module's globals."""
    named = [
        known for known in subclasses_of(object) if known.__qualname__ == name and known.__module__ == module
    ]
    if not named:
        raise LookupError(f"there is no class {module}.{name}")
    return next((known for known in named if id(known) == address), named[-1])

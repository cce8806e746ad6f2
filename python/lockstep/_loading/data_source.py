"""Calls the function of a --data_source."""

import importlib
import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from lockstep._errors import DataError
from lockstep._loading.source import PARTS, Source
from lockstep._samples import check_dataset, is_stream, seed_generators


def call(source: str) -> Any:
    place, _, function = source.rpartition(":")
    if not place.endswith(".py"):
        module = importlib.import_module(place)
    elif (
        Path(place).is_file()
        and (spec := importlib.util.spec_from_file_location("lockstep_data_source", place))
        and spec.loader
    ):
        sys.path.insert(0, str(Path(place).absolute().parent))  # Python does the same for a script.
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    else:
        raise DataError(f"{place} does not exist on this host")
    if not callable(getattr(module, function, None)):
        raise DataError(f"{place} has no function '{function}'")
    return getattr(module, function)()


def load(name: str) -> Source:
    sys.argv = [name.rpartition(":")[0]]
    seed_generators()  # This makes a random_split() the same on every rank and in every start.
    if isinstance(parts := call(name), Source):  # fit has stored this for other hosts.
        return parts
    if isinstance(parts, tuple) and len(parts) == 2:
        parts = {"train": parts[0], "eval": parts[1]}
    if not isinstance(parts, Mapping) or not parts or not set(parts) <= set(PARTS):
        given = f"the keys {list(parts)}" if isinstance(parts, Mapping) else f"a {type(parts).__name__}"
        raise DataError(
            f"expected (train, eval), or a dict of train, eval, collate_fn and metrics, not {given}"
        )
    source = Source(**parts)
    for role, data in (("training", source.train), ("evaluation", source.eval)):
        if is_stream(data) or isinstance(data, DataLoader):
            raise DataError(
                f"the {role} data must have an index here; a {type(data).__name__} is for lockstep.fit"
            )
        if data is not None:
            check_dataset(data, role)
    return source

"""Calls the function of a --data_source, and serves its data to a trainer.

loader/python/processes.cpp starts it with SOURCE, the rank's pid, the first descriptor and the number of
workers.
"""

# ruff: noqa: E402
import gc

gc.disable()  # The imports leave no garbage, and looking for some would take a third of their time.

import importlib
import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lockstep._data_processes import supervise
from lockstep._errors import DataError
from lockstep._samples import check_dataset, seed_generators
from lockstep._worker import Source, Worker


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
    parts = call(name)
    if isinstance(parts, tuple) and len(parts) == 2:
        parts = {"train": parts[0], "eval": parts[1]}
    if not isinstance(parts, Mapping) or not parts or not set(parts) <= set(vars(Source())):
        given = f"the keys {list(parts)}" if isinstance(parts, Mapping) else f"a {type(parts).__name__}"
        raise DataError(
            f"expected (train, eval), or a dict of train, eval, collate_fn and metrics, not {given}"
        )
    source = Source(**parts)
    for role, data in (("training", source.train), ("evaluation", source.eval)):
        if data is not None:
            check_dataset(data, role)
    return source


def main(name: str, rank: int, first: int, workers: int) -> None:
    gc.freeze()  # Later collections skip what the imports made, so forked workers keep sharing its pages.
    gc.enable()
    supervise(name, lambda: load(name), Worker, rank, range(first, first + 3 * workers))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))

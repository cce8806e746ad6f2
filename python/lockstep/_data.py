"""Hands a call's data to the trainer, and takes a first batch to export the model with."""

import os
import pickle
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lockstep._job import TrainingError, ask_trainer, flags_of
from lockstep._problem import Batch, batch_of
from lockstep._samples import DataError, check_dataset, collated, keeping_generators, seed_generators
from lockstep._worker import Source, error_message

SOURCE_FILE = "lockstep_source.py"
SOURCE_TEXT = '''"""The data of a lockstep.fit call, for --data_source."""

import sys
from pathlib import Path

import torch


def load():
    sys.path[:0] = {search_path!r}
    torch.set_default_dtype({dtype})
    return torch.load(Path(__file__).with_name("data.pt"), "cpu", weights_only=False, mmap=True)
'''


@dataclass
class Data:
    first_batch: Batch
    has_evaluation: bool


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def store(source: Source, folder: Path) -> Source:
    """Returns a copy, as the data processes will get it. Fetching from that leaves the user's own alone."""
    import cloudpickle

    try:
        # Unlike pickle, it writes a tensor once however many views there are of it, and can map it again.
        torch.save(vars(source), folder / "data.pt", cloudpickle, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, TypeError) as error:
        raise DataError(
            f"the data can't be sent to other processes: {error}. "
            "Open files and connections in __getitem__, not in __init__"
        ) from error
    search_path = [os.path.abspath(entry) for entry in sys.path]
    (folder / SOURCE_FILE).write_text(
        SOURCE_TEXT.format(search_path=search_path, dtype=torch.get_default_dtype()), "utf-8"
    )
    return Source(**torch.load(folder / "data.pt", "cpu", weights_only=False, mmap=True))


def python_data(source: Source, model: nn.Module, folder: Path) -> Data:
    given = {"training": source.train, "evaluation": source.eval}
    for role, data in given.items():
        if is_path(data):
            raise DataError("give both splits as data sets, or both as paths")
        if data is not None:
            check_dataset(data, role)
    copy = store(source, folder)
    role, data = ("training", copy.train) if copy.train is not None else ("evaluation", copy.eval)
    assert data is not None
    place, items = "", []
    with keeping_generators():
        try:
            for index in (0, 1 % len(data)):
                place = f"sample {index} of the {role} data"
                seed_generators(index)
                items.append(data[index])
            place = f"collating the first samples of the {role} data"
            return Data(batch_of(collated(items, copy.collate_fn), model), source.eval is not None)
        except Exception as error:
            raise TrainingError("\n".join(error_message(place, error).values())) from error


def path_settings(model: nn.Module, data: Any, eval_data: Any) -> dict[str, Any]:
    if eval_data is not None and not is_path(eval_data):
        raise DataError("give both splits as data sets, or both as paths")
    first = next((part for part in model.modules() if list(part.parameters(recurse=False))), None)
    in_colour = isinstance(first, nn.Conv2d | nn.Conv3d) and first.in_channels == 3
    return {
        "datadir": os.path.abspath(data),
        "eval_files": None if eval_data is None else [os.path.abspath(eval_data)],
        "channels": 3 if in_colour else None,
    }


def stored_data(settings: Mapping[str, Any], folder: Path, predicts: bool) -> Data:
    """Only the trainer knows what its readers make of a path. It gets the section `task` alone."""
    from safetensors import safe_open

    everything = ask_trainer("--print_config", *flags_of(settings))
    (folder / "task.yaml").write_text(everything.partition("\ntrainer:")[0], "utf-8")
    mode = "predict_example" if predicts else "example"
    ask_trainer(
        *flags_of(
            {
                "config_file": folder / "task.yaml",
                "model": "mlp",
                "mode": mode,
                "model_dir": folder,
                "device": "cpu",
            }
        )
    )
    with safe_open(folder / "samples/example.safetensors", "pt") as file:
        names, metadata = file.keys(), file.metadata()
        tensors = {name: torch.cat([file.get_tensor(name)] * 2) for name in names}
    target = tensors.pop("target", None)
    inputs = {name.removeprefix("input."): tensor for name, tensor in tensors.items()}
    batch = (
        Batch(list(inputs.values()), {}, target, True)
        if len(inputs) == 1
        else Batch([], inputs, target, True)
    )
    return Data(batch, metadata["has_evaluation_data"] == "true")

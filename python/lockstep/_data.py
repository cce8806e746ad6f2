"""Hands a call's data to the trainer, and takes a first batch to export the model with."""

import contextlib
import copy
import functools
import json
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import nn

from lockstep._checks import shortened
from lockstep._collator import OnlyKeys
from lockstep._conventions import parameters_of
from lockstep._errors import DataError, TrainingError
from lockstep._export_spec import Batch, ExportSpec, batch_of
from lockstep._fingerprints import digest_of
from lockstep._folders import DATA_FILE, SOURCE_FILE
from lockstep._launch import ask_trainer, flags_of
from lockstep._loading.forks import in_a_copy
from lockstep._loading.source import Source
from lockstep._loading.worker import error_message, with_expected_samples
from lockstep._pickling import store as store_privately
from lockstep._samples import (
    LABEL_KEYS,
    Collate,
    collated,
    first_full_item,
    is_empty,
    probed_ids,
    seed_generators,
    shorter_items,
)
from lockstep._shapes import axes_of, differing_axes

IMAGE_SETTINGS = ("image_size", "resize_size", "channels", "mean", "stddev", "exif_orientation")
RECOLLATIONS = 8  # Collating this often shows whether a collate_fn draws random numbers.
SOURCE_TEXT = '''"""The data of a lockstep.fit call, for --data_source."""

import sys
from pathlib import Path

from lockstep import _pickling


def load():
    sys.path[:0] = {search_path!r}
    return _pickling.load(Path(__file__).with_name("data.pt"))
'''


@dataclass
class Data:
    first_batch: Batch
    has_evaluation: bool
    collates: bool = False
    probes: list[Batch] = field(default_factory=list)  # samples from all over the data, each collated alone
    rows: list[Batch] = field(default_factory=list)  # the probes that make up the first batch
    collates_by_chance: bool = False
    shorter: list[Batch] = field(default_factory=list)  # one sample, and each cut of it that gets padded
    one_by_one: bool = False
    takes_fewer_keys: bool = False  # The collate_fn works only without the keys that the model does not take.
    digest: str = ""  # the training data's digest; empty if the trainer's readers open the data
    collator_digest: str = ""

    def add_shapes_to(self, spec: ExportSpec) -> None:
        examples = spec.examples
        probes = [spec.inputs_of(probe) for probe in self.probes]
        examples.varying = differing_axes([examples.batch, *probes])
        if self.collates:  # Texts that are mostly cut to one length may look even in all the probes.
            examples.free = {
                axis for axis in axes_of(examples.batch) if not examples.batch[axis[0]].is_floating_point()
            }
        examples.padding_is_untried = bool(examples.free) and not self.rows
        # Other axes may also look even in the probes and still vary, as with sounds cut to one length.
        if self.one_by_one:
            examples.spare = axes_of(examples.batch)
        elif self.shorter:
            examples.spare = differing_axes([spec.inputs_of(batch) for batch in self.shorter])
        examples.spare -= examples.free | examples.varying
        examples.free |= examples.spare
        examples.short = shortened(spec.module, examples)
        if examples.varying:
            examples.others = [min(probes, key=size_of)]
            examples.rows = [spec.inputs_of(row) for row in self.rows]
        if self.collates_by_chance:  # A sample that was collated alone got other random masks.
            examples.rows = [
                tuple(
                    whole[number : number + 1][tuple(map(slice, alone.shape))]
                    for whole, alone in zip(examples.batch, row, strict=True)
                )
                for number, row in enumerate(examples.rows)
            ]


def size_of(tensors: tuple[torch.Tensor, ...]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def store(source: Source, folder: Path) -> None:
    """Saves the source for the data processes of other hosts."""
    store_privately(with_expected_samples(source), folder / DATA_FILE, nn.Module())
    search_path = [os.path.abspath(entry) for entry in sys.path]
    (folder / SOURCE_FILE).write_text(SOURCE_TEXT.format(search_path=search_path), "utf-8")


def probed_items(source: Source) -> list[Any]:
    """Returns a few items from all over both splits. A sample that raises is left for its rank to report."""
    items = []
    for data in (source.train, source.eval):
        for index in probed_ids(len(data)) if data is not None else ():
            seed_generators(index)
            with contextlib.suppress(Exception):
                items.append(data[index])
    return [item for item in items if not is_empty(item)] or items


def splits_differ_in_size(source: Source, model: nn.Module) -> bool:
    """Returns whether the splits' first samples differ in shape, as when evaluation has larger images."""
    shapes = set()
    for data in (source.train, source.eval):
        with contextlib.suppress(Exception):
            seed_generators(0)
            batch = batch_of(collated([data[0]], None), model)
            shapes.add(tuple(tensor.shape for tensor in batch.tensors()))
    return len(shapes) > 1


def batch_from(source: Source, model: nn.Module, items: list[Any], seed: int = 0) -> Batch:
    seed_generators(seed)
    copies = copy.deepcopy(items)  # A collate_fn may change its items.
    batch = batch_of(collated(copies, source.collate_fn), model)
    if source.collate_fn is not None and any(tensor.shape[:1] != (len(items),) for tensor in batch.tensors()):
        raise DataError("a graph needs a row for each sample in every tensor that the collate_fn makes")
    return batch


def padded_cuts(source: Source, model: nn.Module, item: Any) -> list[Batch]:
    """Returns a batch of the item alone, and one of each cut of it that the collate_fn can pad."""
    found = [batch_from(source, model, [item])]
    for cut in shorter_items(item):
        with contextlib.suppress(Exception):
            batch_from(source, model, [item, cut])
            found.append(batch_from(source, model, [cut]))
    return found


def collator_digest(source: Source, model: nn.Module) -> str:
    """Returns the digest of one collated training batch, or "" if collating fails or differs each time."""

    def digest() -> str:
        return digest_of(batch_from(source, model, probed_items(Source(source.train))).tensors())

    with contextlib.suppress(Exception):
        if source.collate_fn is not None and source.train is not None and (first := digest()) == digest():
            return first
    return ""


def collated_data(source: Source, model: nn.Module, first: list[Any], probed: list[Any]) -> Data:
    """Collates the first batch. Where sizes vary, it has the smallest sample and the largest on each axis."""

    batch = functools.partial(batch_from, source, model)
    has_evaluation, collates = source.eval is not None, source.collate_fn is not None
    probes = [batch([item]) for item in probed]
    tensors = [probe.tensors() for probe in probes]
    if not probes or not (axes := differing_axes([t for t in tensors if len(t) == len(tensors[0])])):
        return Data(batch(first), has_evaluation, collates)
    numbers = [number for number, t in enumerate(tensors) if len(t) == len(tensors[0])]
    largest = [
        max(numbers, key=lambda number: tensors[number][place].shape[dim]) for place, dim in sorted(axes)
    ]
    chosen = list(dict.fromkeys([*largest, min(numbers, key=lambda number: size_of(tensors[number]))]))
    probes_alike = [probes[number] for number in numbers]
    try:
        together = batch([probed[number] for number in chosen])
    except Exception:  # Nothing pads the samples, which is fine for micro-batches of one.
        return Data(batch([probed[largest[0]]] * 2), has_evaluation, collates, probes_alike)
    again = (batch([probed[number] for number in chosen], seed).tensors() for seed in range(1, RECOLLATIONS))
    by_chance = any(not all(map(torch.equal, other, together.tensors())) for other in again)
    return Data(
        together, has_evaluation, collates, probes_alike, [probes[number] for number in chosen], by_chance
    )


def python_data(source: Source, model: nn.Module, one_by_one: bool) -> Data:
    """Probes the data. Sizes can vary within a split only with a collate_fn or `one_by_one`."""
    source.take_digests()
    data = in_a_copy(lambda: probe(source, model, one_by_one))
    if data.takes_fewer_keys and source.collate_fn is not None:
        source.collate_fn = OnlyKeys(source.collate_fn, keys_of(model))
    return data


def probe(source: Source, model: nn.Module, one_by_one: bool) -> Data:
    role, data = ("training", source.train) if source.train is not None else ("evaluation", source.eval)
    assert data is not None
    place, items = "", []
    try:
        for index in (0, 1 % len(data)):
            place = f"sample {index} of the {role} data"
            seed_generators(index)
            items.append(data[index])
        place = f"collating samples of the {role} data"
        may_vary = source.collate_fn or one_by_one or splits_differ_in_size(source, model)
        probed = probed_items(source) if may_vary else []
        if source.collate_fn and any(map(is_empty, items)):
            items = [first_full_item(data)] * 2
        takes_fewer_keys = bool(source.collate_fn) and needs_fewer_keys(source, model, [*items, *probed])
        if source.collate_fn and takes_fewer_keys:
            source.collate_fn = OnlyKeys(source.collate_fn, keys_of(model))
        taken = collated_data(source, model, items[:1] * 2 if one_by_one else items, probed)
        shorter = padded_cuts(source, model, items[0]) if source.collate_fn else []
        return replace(
            taken,
            shorter=shorter,
            one_by_one=one_by_one,
            takes_fewer_keys=takes_fewer_keys,
            digest=source.training_digest,
            collator_digest=collator_digest(source, model),
        )
    except Exception as error:
        # A collate_fn may fail only for a probe's odd batches, so Python ranks are worth a try.
        kind = DataError if place.startswith("collating") and source.collate_fn else TrainingError
        raise kind("\n".join(error_message(place, error).values())) from error


def keys_of(model: nn.Module) -> set[str]:
    return {*parameters_of(model)[0], *LABEL_KEYS, "label_ids"}


def needs_fewer_keys(source: Source, model: nn.Module, items: list[Any]) -> bool:
    """Returns whether the collate_fn works only without unused keys, such as a tokenized data set's text."""

    def takes_them(collate_fn: Collate) -> bool:
        with contextlib.suppress(Exception):
            collate_fn(copy.deepcopy(items))
            return True
        return False

    assert source.collate_fn is not None
    if not isinstance(items[0], Mapping) or set(items[0]) <= keys_of(model):
        return False
    return not takes_them(source.collate_fn) and takes_them(OnlyKeys(source.collate_fn, keys_of(model)))


def path_settings(model: nn.Module, data: Any, eval_data: Any) -> dict[str, Any]:
    first = next((part for part in model.modules() if list(part.parameters(recurse=False))), None)
    in_colour = isinstance(first, nn.Conv2d | nn.Conv3d) and first.in_channels == 3
    return {
        "datadir": os.path.abspath(data),
        "eval_files": None if eval_data is None else [os.path.abspath(eval_data)],
        "channels": 3 if in_colour else None,
    }


def image_settings_of(folder: Path) -> dict[str, Any]:
    """Returns the image settings of the run in `folder`, except defaults, which the trainer might refuse."""
    manifests = sorted(folder.glob("**/checkpoints/step-*[0-9]/manifest.json"))
    stored = json.loads(manifests[-1].read_text())["settings"] if manifests else {}
    if stored.get("task.data_source", '""') != '""':
        return {}
    defaults = task_section({"experiment": "plain"})
    settings = {name: stored[f"task.{name}"] for name in IMAGE_SETTINGS if f"task.{name}" in stored}
    return {
        name: text for name, text in settings.items() if yaml.load(text, yaml.BaseLoader) != defaults[name]
    }


def task_section(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what the settings add up to in the section `task`, with every value left as text."""
    return yaml.load(ask_trainer("--print_config", *flags_of(settings)), yaml.BaseLoader)["task"]


def stored_data(settings: Mapping[str, Any], folder: Path, predicts: bool) -> Data:
    """Asks the trainer for a first batch, since only its readers know what a path holds."""
    from safetensors import safe_open

    (folder / "task.yaml").write_text(yaml.safe_dump({"task": task_section(settings)}), "utf-8")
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

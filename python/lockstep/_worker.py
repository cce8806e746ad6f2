"""What a data process answers. loader/python/source.cpp asks."""

import hashlib
import json
import mmap
import os
import struct
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lockstep._samples import (
    Collate,
    Columns,
    DataError,
    Samples,
    arranged,
    collated,
    seed_generators,
    tensor_of,
)

Message = dict[str, Any]
Metrics = Callable[[torch.Tensor, Any], Mapping[str, Any]]

WHEREABOUTS = struct.Struct("4q")  # as in loader/python/processes.cpp
IDLE, COLLATING = -1, -2
PROBES = 16  # samples in a fingerprint
OWN_KEYS = ("event", "step", "member", "time", "loss", "count")  # of an evaluation's line


@dataclass
class Source:
    train: Samples | None = None
    eval: Samples | None = None
    collate_fn: Collate | None = None
    metrics: Metrics | None = None


def error_message(place: str, error: BaseException) -> Message:
    if isinstance(error, DataError):
        return {"error": f"{place}: {error}"}
    cause = traceback.format_exception_only(error)[0].partition("\n")[0]
    return {"error": f"{place} raised {cause}", "traceback": "".join(traceback.format_exception(error))}


def sent_type(tensor: torch.Tensor, is_target: bool) -> str:
    if tensor.is_complex():
        raise DataError("complex numbers can't be sent; use torch.view_as_real")
    if tensor.is_floating_point():
        return "float64" if tensor.dtype == torch.float64 else "float32"
    return "uint8" if tensor.dtype in (torch.uint8, torch.bool) and not is_target else "int64"


def class_numbers(target: torch.Tensor, ids: Sequence[int], classes: int) -> torch.Tensor:
    if target.numel() != len(ids):
        raise DataError(
            f"a target has the shape {list(target.shape[1:])}, and so is no class number; give a loss"
        )
    labels = target.flatten()
    numbers = labels.long()
    if (wrong := (numbers != labels) | (numbers < 0) | (numbers >= classes)).any():
        row = int(wrong.nonzero()[0])
        raise DataError(
            f"sample {ids[row]} has the target {labels[row].item()}, "
            f"but the model's classes are 0 to {classes - 1}; for other targets than classes, give a loss"
        )
    return numbers


def checked(tensor: torch.Tensor, field: Message, rows: int) -> torch.Tensor:
    """Against the first sample, from which the trainer has taken the field's shape and type."""
    name, dtype = field["name"], getattr(torch, field["dtype"])
    if list(tensor.shape) != [rows, *field["shape"]]:
        raise DataError(
            f"'{name}' has the shape {list(tensor.shape)}, and not {[rows, *field['shape']]} "
            "like the first sample's; resize or pad all to one"
        )
    sent = tensor.detach().to("cpu", dtype).contiguous()
    if tensor.dtype != dtype and not dtype.is_floating_point and not (sent == tensor).all():
        raise DataError(f"'{name}' is {tensor.dtype}, but the first sample's was {dtype}")
    return sent


class Worker:
    def __init__(self, source: Source, memory: int) -> None:
        self.source, self.memory = source, memory
        os.pwrite(memory, bytes(WHEREABOUTS.size), 0)
        self.whereabouts = mmap.mmap(memory, WHEREABOUTS.size)
        self.pid, self.fetches, self.sample = os.getpid(), 0, IDLE
        self.move_to(IDLE)

    def move_to(self, sample: int, split: str = "") -> None:
        self.sample, self.fetches = sample, self.fetches + 1
        WHEREABOUTS.pack_into(self.whereabouts, 0, self.pid, self.fetches, sample, split == "eval")

    def answer(self, request: Message) -> Message:
        action = {"list": self.parts, "describe": self.describe, "read": self.read, "metrics": self.metrics}
        try:
            return action[request["do"]](request)
        except BaseException as error:  # sys.exit() in __getitem__ too
            return error_message(self.place_in(request), error)
        finally:
            self.move_to(IDLE)

    def place_in(self, request: Message) -> str:
        if "split" not in request:
            return "the metrics function"
        data = "the training data" if request["split"] == "train" else "the evaluation data"
        if self.sample >= 0:
            return f"sample {self.sample} of {data}"
        ids = request.get("ids", [0])
        return f"the batch of samples {', '.join(map(str, ids[:16]))}{', ...' * (len(ids) > 16)} of {data}"

    def fetch(self, request: Message, ids: Sequence[int]) -> Columns:
        split, items = request["split"], []
        data = getattr(self.source, split)
        key = () if request["seed"] is None else (request["seed"], request["epoch"])
        for index in ids:
            self.move_to(index, split)
            seed_generators(*key, index)
            items.append(data[index])
        self.move_to(COLLATING)  # which goes on from the last sample's generators
        return collated(items, self.source.collate_fn)

    def tensors(self, request: Message, ids: Sequence[int]) -> tuple[list[tuple[str, torch.Tensor]], bool]:
        """The fields by name, and whether the last is a target."""
        inputs, target = arranged(self.fetch(request, ids), request["inputs"], request["own_loss"])
        tensors = [(name, tensor_of(column, name)) for name, column in inputs]
        if target is not None:
            labels = tensor_of(target, "target")
            tensors.append(
                ("target", class_numbers(labels, ids, request["classes"]) if request["classes"] else labels)
            )
        return tensors, target is not None

    def parts(self, _: Message) -> Message:
        return {name: part is not None for name, part in vars(self.source).items()}

    def digest(self, request: Message, index: int) -> bytes:
        """A sample that raises is reported when its turn comes, by the rank that meets it."""
        try:
            tensors, _ = self.tensors(request, [index, index])
        except Exception:
            return b""
        return hashlib.sha256(
            b"".join(tensor.detach().double().cpu().numpy().tobytes() for _, tensor in tensors)
        ).digest()

    def describe(self, request: Message) -> Message:
        request = request | {"seed": None}
        data = getattr(self.source, request["split"])
        tensors, has_target = self.tensors(request, [0, 0])
        fields = [
            {
                "name": name,
                "shape": tensor.shape[1:],
                "dtype": sent_type(tensor, has_target and place == len(tensors)),
            }
            for place, (name, tensor) in enumerate(tensors, start=1)
        ]
        names = getattr(data, "classes", None)
        described = {
            "size": len(data),
            "fields": fields,
            "has_target": has_target,
            "own_target": "",
            "origin": f"a {type(data).__name__}",
            "classes": [str(name) for name in names] if isinstance(names, list | tuple) else [],
        }
        batch = self.fetch(request, [0, 0])
        if (target := arranged(batch, request["inputs"], request["own_loss"])[1]) is not None:
            own = tensor_of(target, "target")
            described["own_target"] = json.dumps([own.shape[1:], str(own.dtype).removeprefix("torch.")])
        if isinstance(batch, Mapping):
            described["origin"] = f"a {type(data).__name__} with the keys {', '.join(batch)}"

        ids = sorted({(len(data) - 1) * probe // (PROBES - 1) for probe in range(PROBES)})
        digests = [self.digest(request, index) for index in ids]
        if digests != [self.digest(request, index) for index in ids]:
            digests = []
            described["warning"] = (
                f"a sample of the {type(data).__name__} differs each time, though Python's, NumPy's and "
                "torch's global generators are seeded for it. The run will not repeat, unless its own "
                "generator is seeded from those"
            )
        return described | {"fingerprint": hashlib.sha256(b"".join(digests)).hexdigest()[:16]}

    def read(self, request: Message) -> Message:
        offset = WHEREABOUTS.size
        tensors, _ = self.tensors(request, request["ids"])
        for (_, tensor), field in zip(tensors, request["fields"], strict=True):
            rest = memoryview(checked(tensor, field, len(request["ids"])).numpy().reshape(-1).view("u1"))
            while rest:
                written = os.pwrite(self.memory, rest, offset)
                rest, offset = rest[written:], offset + written
        return {}

    def metrics(self, request: Message) -> Message:
        from safetensors.torch import load

        assert self.source.metrics is not None
        with mmap.mmap(self.memory, WHEREABOUTS.size + request["bytes"]) as shared:
            results = load(shared[WHEREABOUTS.size :])
        os.ftruncate(self.memory, WHEREABOUTS.size)
        if "targets" in results:
            shape, dtype = json.loads(request["own_target"])
            results["targets"] = results["targets"].view(-1, *shape).to(getattr(torch, dtype))
        seed_generators()
        values = self.source.metrics(results["outputs"], results.get("targets"))
        if not isinstance(values, Mapping):
            raise DataError(f"it must return a dict of numbers, and not a {type(values).__name__}")
        for name in values:
            if not isinstance(name, str) or not name.strip() or not name.isprintable() or name in OWN_KEYS:
                raise DataError(
                    f"{name!r} can't be a metric's name; choose one that is not among {', '.join(OWN_KEYS)}"
                )
        return {"values": [[name, repr(float(value))] for name, value in values.items()]}

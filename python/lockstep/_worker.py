"""Answers, in a data process, the requests that loader/python/source.cpp sends."""

import contextlib
import copy
import hashlib
import json
import mmap
import os
import struct
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lockstep._errors import DataError, cause_of
from lockstep._fields import Message, checked, class_numbers, free_sizes, sent_type
from lockstep._fingerprints import data_digest, function_digest
from lockstep._grouping import micro_batches
from lockstep._metrics import Metrics, compute_metrics
from lockstep._sample_record import SampleRecord, is_opaque, remembers_draws
from lockstep._samples import (
    Collate,
    Columns,
    Samples,
    arranged,
    collated,
    first_full_item,
    is_empty,
    probed_ids,
    seed_generators,
    tensor_of,
)

WORKER_STATUS = struct.Struct("4q")  # The layout must match loader/python/processes.cpp.
IDLE, COLLATING = -1, -2
EVALUATION_PROBES = 128


@dataclass
class Source:
    train: Samples | None = None
    eval: Samples | None = None
    collate_fn: Collate | None = None
    metrics: Metrics | None = None
    training_digest: str = ""  # covers all that `train` holds
    evaluation_digest: str = ""  # covers all that `eval` holds, and `metrics`

    def take_digests(self, staged: bool = False) -> None:
        """Computes the digests. It must run before any fetch, which may leave traces in a data set.

        A data_source's function may stage its files at each start. Its collate_fn is known by its code, while
        fit compares the batches that a collate_fn makes.
        """
        if self.train is not None and not self.training_digest:
            collator = function_digest(self.collate_fn) if staged else ""
            self.training_digest = data_digest(self.train, staged) + collator
            self.evaluation_digest = data_digest(self.eval, staged) + function_digest(self.metrics)


def error_message(place: str, error: BaseException) -> Message:
    if isinstance(error, DataError):
        return {"error": f"{place}: {error}"}
    return {
        "error": f"{place} raised {cause_of(error)}",
        "traceback": "".join(traceback.format_exception(error)),
    }


def seed_key(request: Message) -> tuple[int, ...]:
    return () if request["seed"] is None else (request["seed"], request["epoch"])


class Worker:
    def __init__(self, source: Source, memory: int = -1) -> None:
        """`memory` is the descriptor of what a data process shares with its rank."""
        self.source, self.memory = source, memory
        self.status = mmap.mmap(memory, WORKER_STATUS.size)
        self.pid, self.fetches, self.sample = os.getpid(), 0, IDLE
        self.full_items: dict[str, Any] = {}
        self.record: SampleRecord | None = None
        self.batch: Sequence[int] = [0]  # the ids of the last batch that was collated
        self.move_to(IDLE)

    def move_to(self, sample: int, split: str = "") -> None:
        self.sample, self.fetches = sample, self.fetches + 1
        WORKER_STATUS.pack_into(self.status, 0, self.pid, self.fetches, sample, split == "eval")

    def answer(self, request: Message) -> Message:
        try:
            return getattr(self, request["do"])(request)
        except BaseException as error:  # This also catches a sys.exit() in __getitem__.
            return error_message(self.place_in(request), error)
        finally:
            self.move_to(IDLE)

    def place_in(self, request: Message) -> str:
        if "split" not in request:
            return "the metrics function"
        data = "the training data" if request["split"] == "train" else "the evaluation data"
        if self.sample >= 0:
            return f"sample {self.sample} of {data}"
        ids = self.batch
        return f"the batch of samples {', '.join(map(str, ids[:16]))}{', ...' * (len(ids) > 16)} of {data}"

    def record_for(self, request: Message) -> SampleRecord:
        if self.record is None:
            assert self.source.train is not None
            self.record = SampleRecord(request["run_folder"], self.source.train, request["same_samples"])
        return self.record

    def fetch(self, request: Message, ids: Sequence[int]) -> list[Any]:
        split, items = request["split"], []
        data = getattr(self.source, split)
        record = self.record_for(request) if request.get("record") else None
        notes = record is not None and record.is_open()
        if not is_opaque(data):  # Only the collate_fn can draw, and it goes on from the last sample's seed.
            seed_generators(*seed_key(request), ids[-1])
            return [data[index] for index in ids]
        for index in ids:
            self.move_to(index, split)
            seed_generators(*seed_key(request), index)
            items.append(data[index])
            if record and notes:
                record.note(index, items[-1], request["seed"], request["epoch"])
        return items

    def collate(self, request: Message, ids: Sequence[int], items: list[Any] | None = None) -> Columns:
        if items is None:
            items = self.fetch(request, ids)  # Collating continues from the last sample's generators.
        else:
            seed_generators(*seed_key(request), ids[-1], COLLATING)
        self.batch = ids
        self.move_to(COLLATING)
        if self.source.collate_fn is None or not all(map(is_empty, items)):
            return collated(items, self.source.collate_fn)
        # No model takes a length of 0, so empty items are padded beside a full one, whose row is dropped.
        if request["split"] not in self.full_items:
            self.full_items[request["split"]] = first_full_item(getattr(self.source, request["split"]))
        batch = collated([*items, copy.deepcopy(self.full_items[request["split"]])], self.source.collate_fn)
        if isinstance(batch, Mapping):
            return {
                key: column[:-1] if hasattr(column, "__len__") else column for key, column in batch.items()
            }
        return [column[:-1] for column in batch]

    def tensors(
        self, request: Message, ids: Sequence[int], items: list[Any] | None = None
    ) -> tuple[list[tuple[str, torch.Tensor]], bool]:
        """Returns the batch's named fields, and whether the last is a target."""
        inputs, target = arranged(self.collate(request, ids, items), request["inputs"], request["model_loss"])
        tensors = [(name, tensor_of(column, name)) for name, column in inputs]
        if target is not None:
            labels = tensor_of(target, "target")
            if request["classes"]:
                labels = class_numbers(labels, ids, request["classes"], request["ignores"])
            tensors.append(("target", labels))
        return tensors, target is not None

    def parts(self, _: Message) -> Message:
        return {name: part is not None for name, part in vars(self.source).items()}

    def digest(self, request: Message, ids: Sequence[int]) -> bytes:
        """Returns the digest of a batch, or b"" if a sample raises, which the rank that reads it reports."""
        try:
            tensors, _ = self.tensors(request, ids)
        except Exception:
            return b""
        return hashlib.sha256(
            b"".join(tensor.detach().double().numpy().tobytes() for _, tensor in tensors)
        ).digest()

    def sizes_vary(self, request: Message) -> bool:
        """Returns whether shapes differ among a few samples from all over the split."""
        shapes = set()
        for index in probed_ids(len(getattr(self.source, request["split"]))):
            with contextlib.suppress(Exception):
                shapes.add(tuple(tensor.shape for _, tensor in self.tensors(request, [index])[0]))
        return len(shapes) > 1

    def contents(self, request: Message, evaluates: bool, repeats: bool) -> str:
        """Returns a digest of what the fingerprint leaves out."""
        if not evaluates:
            return self.source.training_digest
        data = getattr(self.source, request["split"])
        is_probed = request["takes_digests"] and repeats and is_opaque(data)  # These samples have no record.
        ids = probed_ids(len(data), EVALUATION_PROBES) if is_probed else []
        return self.source.evaluation_digest + "".join(self.digest(request, [index]).hex() for index in ids)

    def check_record(self, record: SampleRecord) -> None:
        for index, entry in record.entries_to_check():
            self.move_to(index, "train")
            record.refuse_change(index, entry)

    def describe(self, request: Message) -> Message:
        evaluates, request = request["seed"] is None, request | {"seed": None}
        if request["takes_digests"]:
            self.source.take_digests(staged=True)
        data = getattr(self.source, request["split"])
        records = (
            bool(request["run_folder"]) and not evaluates and is_opaque(data) and not remembers_draws(data)
        )
        tensors, has_target = self.tensors(request, [0, 0])
        fields = [
            {
                "name": name,
                "shape": tensor.shape[1:],
                "dtype": sent_type(tensor, has_target and place == len(tensors)),
            }
            for place, (name, tensor) in enumerate(tensors, start=1)
        ]
        if request["may_vary"]:
            free_sizes(fields, request)
        names = getattr(data, "classes", None)
        described = {
            "size": len(data),
            "fields": fields,
            "first": {"rows": [], "shapes": [tensor.shape[1:] for _, tensor in tensors]},
            "looks_even": request["probes_shapes"] and not self.sizes_vary(request),
            "has_target": has_target,
            "original_target": "",
            "origin": f"a {type(data).__name__}",
            "classes": [str(name) for name in names] if isinstance(names, list | tuple) else [],
        }
        batch = self.collate(request, [0, 0])
        if (target := arranged(batch, request["inputs"], request["model_loss"])[1]) is not None:
            original = tensor_of(target, "target")
            described["original_target"] = json.dumps(
                [
                    original.shape[1:] if request["classes"] else None,
                    str(original.dtype).removeprefix("torch."),
                ]
            )
        if isinstance(batch, Mapping):
            described["origin"] = f"a {type(data).__name__} with the keys {', '.join(batch)}"

        ids = probed_ids(len(data))
        digests = [self.digest(request, [index, index]) for index in ids]
        if digests != [self.digest(request, [index, index]) for index in ids]:
            digests = []
            described["warning"] = (
                f"a sample of the {type(data).__name__} differs each time, though Python's, NumPy's and "
                "torch's global generators are seeded for it. The run will not repeat, unless its own "
                "generator is seeded from those"
            )
        # Length balancing needs samples that every rank can fetch cheaply, and finds equally long.
        described["tokens"] = bool(digests) and all(
            field["dtype"] == "int64" or (field["dtype"] == "uint8" and len(field["shape"]) < 2)
            for field in fields
        )
        if records:
            self.check_record(self.record_for(request))
        described |= {"record": records, "contents": self.contents(request, evaluates, repeats=bool(digests))}
        return described | {"fingerprint": hashlib.sha256(b"".join(digests)).hexdigest()[:16]}

    def send(self, request: Message, ids: Sequence[int], items: list[Any] | None = None) -> list[torch.Size]:
        """Appends a batch's fields to the shared memory, and gives a sample's shapes."""
        tensors, _ = self.tensors(request, ids, items)
        for (_, tensor), field in zip(tensors, request["fields"], strict=True):
            rest = memoryview(checked(tensor, field, len(ids)).numpy().reshape(-1).view("u1"))
            while rest:
                rest = rest[os.write(self.memory, rest) :]
        return [tensor.shape[1:] for _, tensor in tensors]

    def read(self, request: Message) -> Message:
        os.lseek(self.memory, WORKER_STATUS.size, os.SEEK_SET)
        self.send(request, request["ids"])
        return {}

    def read_ragged(self, request: Message) -> Message:
        os.lseek(self.memory, WORKER_STATUS.size, os.SEEK_SET)
        ids = request["ids"]
        items = self.fetch(request, ids)
        return {
            "micro_batches": [
                {
                    "rows": rows,
                    "shapes": self.send(request, [ids[row] for row in rows], [items[row] for row in rows]),
                }
                for rows in micro_batches(request, items)
            ]
        }

    def metrics(self, request: Message) -> Message:
        from safetensors.torch import load

        assert self.source.metrics is not None
        with mmap.mmap(self.memory, WORKER_STATUS.size + request["bytes"]) as shared:
            results = load(shared[WORKER_STATUS.size :])
        os.ftruncate(self.memory, WORKER_STATUS.size)
        values = compute_metrics(self.source.metrics, results, request["original_target"])
        return {"values": [[name, repr(value)] for name, value in values.items()]}

"""Answers, in a data process, the requests that loader/python/source.cpp sends for a graph."""

import contextlib
import copy
import fcntl
import functools
import hashlib
import json
import math
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lockstep._errors import DataError
from lockstep._fields import Message, checked, class_numbers, free_sizes, sent_type
from lockstep._loading.columns import MOST_SHARED_BYTES, lengths_of
from lockstep._loading.fetcher import COLLATING, follows_epoch, is_opaque
from lockstep._loading.grouping import length_of, micro_batches
from lockstep._loading.source import PARTS
from lockstep._loading.worker import WORKER_STATUS, Worker, warning_about
from lockstep._metrics import compute_metrics, take_results
from lockstep._samples import (
    Columns,
    arranged,
    collated,
    first_full_item,
    is_empty,
    probed_ids,
    tensor_of,
)
from lockstep._trees import flat_bytes

EVALUATION_PROBES = 128
BYTES_AT_ONCE = 4 << 20
QUICK_SECONDS = 5e-4  # A sample that takes less is not worth sharing a micro-batch out among processes.


class GraphWorker(Worker):
    @functools.cached_property
    def full_items(self) -> dict[str, Any]:
        return {}

    def collate(self, request: Message, ids: Sequence[int], items: list[Any] | None = None) -> Columns:
        if items is None:
            if (columns := self.read_columns(request, ids)) is not None:
                return [columns] if isinstance(columns, torch.Tensor) else columns
            items = self.fetch(request, ids)  # Collating continues from the last sample's generators.
        else:
            self.begin(request).seed(ids[-1], COLLATING)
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
        return {name: getattr(self.source, name) is not None for name in PARTS}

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

    def share_columns(self, request: Message, size: int) -> str:
        """Writes small data that lies in columns into memory that the host's ranks share, unless another
        rank's process has. Returns the path of that, or "" if the data must be read through requests."""
        fields, descriptor = request["fields"], self.source.tables[request["split"]]
        widths = [math.prod(field["shape"]) * getattr(torch, field["dtype"]).itemsize for field in fields]
        is_even = not any(-1 in field["shape"] for field in fields)
        if (
            self.reader is None
            or follows_epoch(getattr(self.source, request["split"]))
            or not (is_even and 0 < size * sum(widths) <= MOST_SHARED_BYTES)
        ):
            return ""
        with open(f"/proc/self/fd/{descriptor}", "r+b") as table:
            fcntl.flock(table, fcntl.LOCK_EX)
            rows = max(1, BYTES_AT_ONCE // sum(widths))
            try:
                for first in range(0, size, rows) if table.seek(0, os.SEEK_END) < size * sum(widths) else ():
                    ids = range(first, min(first + rows, size))
                    for place, (_, tensor) in enumerate(self.tensors(request, ids)[0]):
                        table.seek(size * sum(widths[:place]) + first * widths[place])
                        table.write(flat_bytes(checked(tensor, fields[place], len(ids))).numpy())
            except DataError:  # The rank that reads the sample reports it.
                return ""
        return f"/proc/{os.getppid()}/fd/{descriptor}"

    def describe(self, asked: Message) -> Message:
        """Stored runs hold the fingerprint, so its samples are fetched with no epoch and no traits."""
        evaluates = asked["seed"] is None
        request: Message = {**asked, "seed": None}
        self.refuse_other_samples(request["split"])
        if request["takes_digests"]:
            self.source.take_digests(staged=True)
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

        ids, began = probed_ids(len(data)), time.process_time()
        digests = [self.digest(request, [index, index]) for index in ids]
        described["is_quick"] = time.process_time() - began < 2 * len(ids) * QUICK_SECONDS
        if digests != [self.digest(request, [index, index]) for index in ids]:
            digests = []
        # Length balancing counts tokens, and takes a sample to be as long each time.
        described["tokens"] = bool(digests) and all(
            field["dtype"] == "int64" or (field["dtype"] == "uint8" and len(field["shape"]) < 2)
            for field in fields
        )
        described["table"] = self.share_columns(request | {"fields": fields}, len(data))
        described["knows_lengths"] = lengths_of(data, [0]) is not None
        described["contents"] = self.contents(request, evaluates, repeats=bool(digests))
        self.serves = None
        described["traits"] = traits = self.probe(asked, takes_any_batch=False)
        if warning := warning_about(type(data).__name__, traits, evaluates and request["split"] == "train"):
            described["warning"] = warning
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
        if len(request["slices"]) == 1:
            items = dict(enumerate(self.fetch(request, ids)))
            groups = micro_batches(
                request, list(map(length_of, items.values())) if request["launch_overhead"] else []
            )
        else:  # The rank deals its neighbours' samples too, but fetches only those that fall to it.
            groups = micro_batches(request, lengths_of(getattr(self.source, request["split"]), ids) or [])
            own = [row for rows in groups for row in rows]
            items = dict(zip(own, self.fetch(request, [ids[row] for row in own]) if own else [], strict=True))
        return {
            "micro_batches": [
                {
                    "rows": rows,
                    "shapes": self.send(request, [ids[row] for row in rows], [items[row] for row in rows]),
                }
                for rows in groups
            ]
        }

    def metrics(self, request: Message) -> Message:
        assert self.source.metrics is not None
        results = take_results(self.memory, WORKER_STATUS.size)
        values = compute_metrics(self.source.metrics, results, request["original_target"])
        return {"values": [[name, repr(value)] for name, value in values.items()]}

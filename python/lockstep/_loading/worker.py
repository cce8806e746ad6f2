"""Has what all data processes share: their status, their errors, and the epoch that each one serves."""

import contextlib
import dataclasses
import mmap
import os
import struct
import traceback
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lockstep._collator import collate_items
from lockstep._errors import DataError, cause_of
from lockstep._fields import Message
from lockstep._loading.columns import Reader, reader_of
from lockstep._loading.fetcher import (
    COLLATING,
    Fetcher,
    digest_of_probes,
    follows_epoch,
    is_opaque,
    seed_key,
    traits_of,
)
from lockstep._loading.record import SampleRecord, last_epoch_in
from lockstep._loading.sampling import Sampled
from lockstep._loading.source import Source, only_stacks
from lockstep._loading.worker_info import WorkerInfo
from lockstep._samples import is_stream

WORKER_STATUS = struct.Struct("4q")  # The layout must match loader/python/processes.cpp.
IDLE, RETIRED = -1, -3  # A status has one of these, COLLATING, or a sample's index.


def error_message(place: str, error: BaseException) -> Message:
    if isinstance(error, DataError):
        return {"error": f"{place}: {error}"}
    return {
        "error": f"{place} raised {cause_of(error)}",
        "traceback": "".join(traceback.format_exception(error)),
    }


def prepare_for(source: Source, request: Message) -> None:
    """Draws a sampler's order in the supervisor, which keeps the sampler from one epoch to the next."""
    if isinstance(data := getattr(source, request["split"]), Sampled) and "epoch" in request:
        with contextlib.suppress(Exception):  # The worker tries again, and reports the error.
            data.order_in(*seed_key(request))


class Worker:
    """A Worker answers each request with the method that the request names under "do"."""

    def __init__(self, source: Source, memory: int = -1, place: tuple[int, int] | None = None) -> None:
        """A data process has the descriptor of the `memory` that it shares with its rank, and its `place`:
        its number and the count of the rank's workers."""
        self.source, self.memory, self.place = source, memory, place
        self.status = mmap.mmap(memory, WORKER_STATUS.size)
        self.pid, self.fetches, self.sample = os.getpid(), 0, IDLE
        self.batch: Sequence[int] = [0]  # the ids of the last batch that was collated
        self.fetcher: Fetcher | None = None
        self.reader: Reader | None = None
        self.record: SampleRecord | None = None
        self.serves: Any = None  # This names the pass over the data that the fetcher belongs to.
        self.evaluated = set[int]()  # These samples have begun a batch of the evaluation.
        self.has_traces = False  # The user's code has run, and may have changed the data set.
        self.move_to(IDLE)

    def move_to(self, sample: int, split: str = "") -> None:
        self.sample, self.fetches = sample, self.fetches + 1
        WORKER_STATUS.pack_into(self.status, 0, self.pid, self.fetches, sample, split == "eval")

    def is_fit_for(self, request: Message) -> bool:
        """Returns False if a new process must answer, since each epoch, evaluation and probe begins with the
        data as it was given."""
        if not self.has_traces or "split" not in request:
            return True
        return (
            "ids" in request and self.serves == pass_of(request) and request["ids"][0] not in self.evaluated
        )

    def answer(self, request: Message) -> Message:
        try:
            if "split" in request and "ids" not in request:
                self.has_traces = True
            return getattr(self, request["do"])(request)
        except BaseException as error:  # This also catches a sys.exit() in __getitem__.
            return error_message(self.place_in(request), error)
        finally:
            if "ids" not in request:
                self.serves = None
            elif request["seed"] is None:
                self.evaluated.add(request["ids"][0])
            self.move_to(IDLE)

    def place_in(self, request: Message) -> str:
        if "split" not in request:
            return "the metrics function"
        data = "the training data" if request["split"] == "train" else "the evaluation data"
        if "stream" in request:
            return f"stream {request['stream']} of {data}"
        if self.sample >= 0:
            return f"sample {self.sample} of {data}"
        if self.sample == IDLE and self.fetcher is None:
            return data
        ids = self.batch
        return f"the batch of samples {', '.join(map(str, ids[:16]))}{', ...' * (len(ids) > 16)} of {data}"

    def begin(self, request: Message) -> Fetcher:
        """Returns the fetcher of the request's pass over the data."""
        if self.fetcher is not None and self.serves == pass_of(request):
            return self.fetcher
        split, self.fetcher, self.record = request["split"], None, None
        data, collate = getattr(self.source, split), self.source.collate_for(split)
        plain = data.data if isinstance(data, Sampled) else data
        if self.source.worker_init_fn is not None and self.place is not None:
            WorkerInfo(*self.place, request["seed"] or 0, plain).install(self.source.worker_init_fn)
            self.place = None
        stack = collate or (lambda items: collate_items(items, torch.float64))
        self.reader = reader_of(plain, stack) if only_stacks(collate) else None
        self.has_traces |= (
            plain is not data or not only_stacks(collate) or (is_opaque(data) and not self.reader)
        )
        self.fetcher = Fetcher(data, collate, request, lambda index: self.move_to(index, split))
        self.serves, self.evaluated = pass_of(request), set()
        return self.fetcher

    def read_columns(self, request: Message, ids: Sequence[int]) -> Any:
        """Returns the batch, or None unless the data lies in columns."""
        fetcher, self.batch = self.begin(request), ids
        if self.reader is None:
            return None
        self.move_to(COLLATING)
        return self.reader(np.array(fetcher.indices(ids)))

    def record_for(self, request: Message) -> SampleRecord:
        if self.record is None:
            self.record = SampleRecord(
                request, len(self.source.train), self.begin(request), follows_epoch(self.source.train)
            )
        return self.record

    def fetch(self, request: Message, ids: Sequence[int]) -> Any:
        fetcher = self.begin(request)
        record = self.record_for(request) if request.get("record") else None
        items = fetcher.items(ids, record.note if record is not None and record.is_open() else None)
        if fetcher.way == "whole":
            return items
        # Copies keep the data set whole under a collate_fn that pops a key, if a sample comes twice.
        return [dict(item) if type(item) is dict else item for item in items]

    def refuse_other_samples(self, split: str) -> None:
        """This must come before the process's first fetch."""
        expected = self.source.expected.get(split)
        if expected and expected != digest_of_probes(getattr(self.source, split)):
            raise DataError(
                "its samples are not those of the script, so they depend on something that a pickle does "
                "not bring to other hosts, such as a library's settings. Start the script with trainrun, "
                "which pickles nothing"
            )

    def probe(self, request: Message, takes_any_batch: bool) -> Message:
        """Returns the data's traits, which each later request brings along, and checks the samples that an
        earlier start has recorded."""
        split, trains = request["split"], request["seed"] is not None
        data = getattr(self.source, split)
        traits = traits_of(self.begin(request | {"epoch": 0}), len(data), takes_any_batch)
        traits["record"] &= trains and bool(request["run_folder"]) and self.reader is None
        if traits["record"]:
            recorded = request | traits
            epoch = last_epoch_in(request["run_folder"]) if follows_epoch(data) else 0
            self.serves = None
            self.record_for(recorded | {"epoch": epoch}).check_some()
        return traits


def with_expected_samples(source: Source) -> Source:
    """Returns a source to pickle, by which other hosts can tell whether they get the script's samples."""
    indexed = {
        split: data for split, data in source.splits().items() if not is_stream(data) and is_opaque(data)
    }
    expected = {split: digest_of_probes(data) for split, data in indexed.items()}
    return dataclasses.replace(source, expected=expected)


def pass_of(request: Message) -> tuple[Any, ...]:
    return request["split"], *seed_key(request)


def warning_about(name: str, traits: Message, is_held_out: bool) -> str | None:
    if not traits["repeats"]:
        return (
            f"a sample of the {name} differs each time, though the global generators and those that it "
            "holds are seeded for it. The run will not repeat, unless its random numbers come from one of "
            "those"
        )
    if is_held_out and traits["augments"]:
        return (
            f"the {name} draws random numbers, so validation_fraction evaluates on augmented samples; pass "
            "eval_data for clean ones"
        )
    return None

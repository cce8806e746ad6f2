"""Loads a rank's micro-batches ahead, in data processes."""

import collections
import json
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from lockstep._engine import engine
from lockstep._errors import raised_in
from lockstep._fields import Message
from lockstep._fingerprints import sample_digest
from lockstep._loading.columns import Table, rows_of, table_of
from lockstep._loading.forks import in_child
from lockstep._loading.processes import supervise
from lockstep._loading.source import Served, Source, only_stacks
from lockstep._loading.tree_worker import TreeWorker
from lockstep._rank.process import Process
from lockstep._samples import keeping_generators, probed_ids
from lockstep._serve import connect
from lockstep._trees import moved, tree_from

MOST_UNASKED_WORKERS = 8


class MicroBatch(NamedTuple):
    slice: int  # This rank, or one of its virtual ranks, has the slice of this number.
    number: int  # The number counts the micro-batches of the whole global batch.
    rows: int
    data: Any  # Until the micro-batch is loaded, this has its samples' ids.


Groups = Iterable[tuple[int, list[MicroBatch]]]  # Each group of micro-batches comes with its epoch.


class Loader:
    def __init__(
        self, process: Process, settings: Any, source: Source, split: str, trains: bool = False
    ) -> None:
        """The source must have collate functions."""
        self.process, self.settings, self.source = process, settings, source
        data, collate = getattr(source, split), source.collate_for(split)
        assert collate is not None
        self.about = data if isinstance(data, Served) else Served.of(source, split)
        self.table = data if isinstance(data, Table) else None
        if self.table is None and only_stacks(collate):
            self.table = table_of(data, collate)
        seed = int(settings.text("seed")) if trains else None
        self.request: Message = {
            "split": split,
            "seed": seed,
            "epoch": 0,
            "run_folder": "",
            "same_samples": False,
        }
        self.depth = int(settings.text("prefetch_batches"))
        asked = int(settings.text("num_workers"))
        self.count = asked if asked >= 0 else min(process.engine.cores, MOST_UNASKED_WORKERS)

    def __len__(self) -> int:
        return self.about.size or engine().UNKNOWN_COUNT

    def start_workers(self, count: int) -> Any:
        connections = []  # The engine holds on to `fork`, and so to these, for as long as the workers live.

        def fork(descriptors: list[int]) -> int:
            if self.about.address:
                connection, pid = connect(self.about.address, descriptors)
                connections.append(connection)
                return pid

            def serve() -> None:
                os.setpgid(0, 0)
                supervise("the data", lambda: self.source, TreeWorker, descriptors)

            os.setpgid(pid := in_child(serve), pid)
            return pid

        return engine().DataWorkers(self.process.engine, self.settings, count, fork)

    def take(self, workers: Any) -> Any:
        return tree_from(self.process.engine.take(workers).numpy())

    def ask(self, request: Message) -> Any:
        """Returns the reply of a data process that ends afterwards, so that the data set keeps no trace."""
        workers = self.start_workers(1)
        workers.submit(json.dumps(self.request | request))
        return self.take(workers)

    def survey(self, run_folder: str = "", same_samples: bool = False) -> tuple[Message, int, int]:
        """Returns the data's traits, and the digests of a few samples and of their batches, or 0 for one that
        does not repeat."""
        if self.table is not None:
            batches = (rows_of(self.table.columns, torch.tensor([one] * 2)) for one in probed_ids(len(self)))
            digest = sample_digest([sample_digest([batch]) for batch in batches])
            return {"repeats": True, "augments": False}, digest, digest
        self.request |= {"run_folder": run_folder, "same_samples": same_samples}
        traits, samples, batches = self.ask({"do": "survey"})
        self.request |= traits
        return traits, samples, batches

    def load(self, groups: Groups) -> Iterator[list[MicroBatch]]:
        """Yields each group once it is loaded."""
        loaded: Iterator[list[MicroBatch]]
        if (table := self.table) is not None:
            loaded = (
                [MicroBatch(*one[:3], rows_of(table.columns, one.data)) for one in group]
                for _, group in groups
            )
        else:
            if "way" not in self.request:
                self.request |= self.ask({"do": "traits"})
            loaded = (
                self.load_ahead(groups) if self.count > 0 or self.about.address else self.load_here(groups)
            )
        return map(self.on_the_device, loaded)

    def on_the_device(self, group: list[MicroBatch]) -> list[MicroBatch]:
        if self.process.device.type == "cpu":
            return group
        return [batch._replace(data=moved(batch.data, self.process.device)) for batch in group]

    def load_here(self, groups: Groups) -> Iterator[list[MicroBatch]]:
        worker = TreeWorker(self.source)
        for epoch, group in groups:
            request = self.request | {"epoch": epoch}
            try:
                with keeping_generators():
                    loaded = [
                        batch._replace(data=worker.batch_of(request, batch.data.tolist())) for batch in group
                    ]
            except Exception as error:
                raise raised_in(worker.place_in(request), error) from error
            yield loaded

    def load_ahead(self, groups: Groups) -> Iterator[list[MicroBatch]]:
        workers, pending = self.start_workers(max(1, self.count)), collections.deque[list[MicroBatch]]()

        def take() -> list[MicroBatch]:
            return [batch._replace(data=self.take(workers)) for batch in pending.popleft()]

        for epoch, group in groups:
            for batch in group:
                workers.submit(
                    json.dumps(self.request | {"do": "read_tree", "epoch": epoch, "ids": batch.data.tolist()})
                )
            pending.append(group)
            if len(pending) > max(self.depth, self.count // max(1, len(group))):
                yield take()
        while pending:
            yield take()


def deal(ids: torch.Tensor, batch_size: int, slices: int, local: range) -> list[MicroBatch]:
    """Cuts the samples, in order, into micro-batches, and returns those that fall to the `local` slices."""
    parts = ids.split(batch_size)
    return [
        MicroBatch(index, number, len(parts[number]), parts[number])
        for index in local
        for number in range(*engine().share_of(len(parts), slices, index))
    ]

"""Loads a rank's micro-batches ahead, in data processes that it forks."""

import collections
import gc
import json
import os
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import TensorDataset

from lockstep._data_processes import supervise
from lockstep._engine import engine
from lockstep._errors import raised_in
from lockstep._fields import Message
from lockstep._fingerprints import sample_digest
from lockstep._rank.process import Process
from lockstep._sample_record import is_opaque, remembers_draws
from lockstep._samples import Collate, Samples, keeping_generators, probed_ids
from lockstep._trees import moved, pieces_of, tree_from
from lockstep._worker import COLLATING, WORKER_STATUS, Source, Worker

MOST_UNASKED_WORKERS = 8


class MicroBatch(NamedTuple):
    slice: int  # This rank, or one of its virtual ranks, has the slice of this number.
    number: int  # The number counts the micro-batches of the whole global batch.
    rows: int
    data: Any  # Until the micro-batch is loaded, this has its samples' ids.


class TreeWorker(Worker):
    """Collates any tree, whereas a Worker makes the tensors of a graph's inputs."""

    def batch_of(self, request: Message, ids: list[int]) -> Any:
        items = self.fetch(request, ids)
        self.batch = ids
        self.move_to(COLLATING)
        assert self.source.collate_fn is not None
        return self.source.collate_fn(items)

    def reply_with(self, tree: Any) -> Message:
        os.lseek(self.memory, WORKER_STATUS.size, os.SEEK_SET)
        with open(self.memory, "wb", closefd=False) as memory:
            return {"bytes": sum(map(memory.write, pieces_of(tree)))}

    def read_tree(self, request: Message) -> Message:
        return self.reply_with(self.batch_of(request, request["ids"]))

    def probe(self, request: Message, index: int) -> tuple[int, int]:
        """Returns the digests of a sample and of its batch. One that raises is left for its rank to
        report."""
        try:
            return sample_digest(self.fetch(request, [index])), sample_digest(
                [self.batch_of(request, [index] * 2)]
            )
        except Exception:
            return 0, 0

    def survey(self, request: Message) -> Message:
        """Probes a few samples, and checks those that an earlier start has recorded."""
        data = getattr(self.source, request["split"])
        records = bool(request["run_folder"]) and is_opaque(data) and not remembers_draws(data)
        if records:
            self.check_record(self.record_for(request))
        first, second = (
            list(zip(*(self.probe(request, index) for index in probed_ids(len(data))), strict=True))
            for _ in range(2)
        )
        digests = [
            f"{sample_digest(list(one)):08x}" if one == other else ""
            for one, other in zip(first, second, strict=True)
        ]
        return self.reply_with((records, *digests))


class Loader:
    def __init__(
        self, process: Process, settings: Any, data: Samples, collate: Collate, split: str, stacks_rows: bool
    ) -> None:
        """`stacks_rows` says that `collate` does nothing but stack the samples."""
        self.process, self.settings, self.data = process, settings, data
        self.source = Source(data, None, collate) if split == "train" else Source(None, data, collate)
        seed = int(settings.text("seed")) if split == "train" else None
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
        # Stacking samples that are in memory costs less than taking them from another process.
        if asked < 0 and stacks_rows and not is_opaque(data) and process.device.type == "cpu":
            self.count = 0
        self.is_indexed = stacks_rows and type(data) is TensorDataset

    def start_workers(self, count: int) -> Any:
        def fork(descriptors: list[int]) -> int:
            rank = os.getpid()
            with warnings.catch_warnings():  # A DataLoader forks likewise.
                warnings.filterwarnings("ignore", "This process .* is multi-threaded")
                pid = os.fork()
            if pid > 0:
                os.setpgid(pid, pid)
                return pid
            try:
                os.setpgid(0, 0)
                gc.freeze()  # A collection would copy every page that has an object.
                supervise("the data", lambda: self.source, TreeWorker, rank, descriptors)
            finally:
                os._exit(1)

        return engine().DataWorkers(self.process.engine, self.settings, count, fork)

    def survey(self, run_folder: str = "", same_samples: bool = False) -> tuple[str, str]:
        """Returns the digests of a few samples and of their batches; each is empty if it does not repeat. The
        process that fetches them ends, so the data set keeps no trace of that."""
        self.request |= {"run_folder": run_folder, "same_samples": same_samples}
        workers = self.start_workers(1)
        workers.submit(json.dumps(self.request | {"do": "survey", "seed": None}))
        self.request["record"], samples, batches = tree_from(self.process.engine.take(workers).numpy())
        return samples, batches

    def load(self, groups: Iterable[tuple[int, list[MicroBatch]]]) -> Iterator[list[MicroBatch]]:
        """Takes groups of micro-batches with their epoch, and yields each group once it is loaded."""
        loaded: Iterator[list[MicroBatch]]
        if self.is_indexed:
            loaded = ([self.indexed(batch) for batch in group] for _, group in groups)
        else:
            loaded = self.load_ahead(groups) if self.count > 0 else self.load_here(groups)
        if self.process.device.type == "cpu":
            return loaded
        return (
            [batch._replace(data=moved(batch.data, self.process.device)) for batch in group]
            for group in loaded
        )

    def indexed(self, batch: MicroBatch) -> MicroBatch:
        assert isinstance(self.data, TensorDataset)
        return MicroBatch(*batch[:3], [tensor[batch.data] for tensor in self.data.tensors])

    def load_here(self, groups: Iterable[tuple[int, list[MicroBatch]]]) -> Iterator[list[MicroBatch]]:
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

    def load_ahead(self, groups: Iterable[tuple[int, list[MicroBatch]]]) -> Iterator[list[MicroBatch]]:
        workers, pending = self.start_workers(self.count), collections.deque[list[MicroBatch]]()

        def take() -> list[MicroBatch]:
            reply = self.process.engine.take
            return [batch._replace(data=tree_from(reply(workers).numpy())) for batch in pending.popleft()]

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

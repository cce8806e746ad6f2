"""Answers, in a data process, the requests of a Python rank. A batch may be any tree."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from lockstep._errors import TrainingError
from lockstep._fields import Message
from lockstep._fingerprints import sample_digest
from lockstep._loading.fetcher import COLLATING
from lockstep._loading.forks import in_a_copy
from lockstep._loading.source import only_stacks
from lockstep._loading.stream_trials import first_states, holds_any, trials_of
from lockstep._loading.streams import Head, Snapshot, StreamReader
from lockstep._loading.worker import WORKER_STATUS, Worker
from lockstep._samples import probed_ids, seed_generators
from lockstep._trees import pieces_of


class TreeWorker(Worker):
    stream: Iterator[tuple[Head, list[Any]]] | None = None
    snapshot: Snapshot | None = None  # The rank has this snapshot of the stream already.

    def is_fit_for(self, request: Message) -> bool:
        if request["do"] == "read_stream":  # A request that says where to begin needs a new process.
            return self.stream is None or "first" not in request
        return super().is_fit_for(request)

    def collated(self, request: Message, items: Any) -> Any:
        collate = self.source.collate_for(request["split"])
        assert collate is not None
        self.move_to(COLLATING)
        return collate(items)

    def batch_of(self, request: Message, ids: list[int]) -> Any:
        if (batch := self.read_columns(request, ids)) is not None:
            return batch
        return self.collated(request, self.fetch(request, ids))

    def reply_with(self, tree: Any) -> Message:
        os.lseek(self.memory, WORKER_STATUS.size, os.SEEK_SET)
        with open(self.memory, "wb", closefd=False) as memory:
            return {"bytes": sum(map(memory.write, pieces_of(tree)))}

    def read_tree(self, request: Message) -> Message:
        return self.reply_with(self.batch_of(request, request["ids"]))

    def digests(self, request: Message) -> tuple[int, int]:
        """Returns the digests of a few samples, and of their batches."""
        ids, batches = probed_ids(len(getattr(self.source, request["split"]))), []
        for index in ids:
            with contextlib.suppress(Exception):  # The rank that reads the sample reports the error.
                batches.append(sample_digest([self.batch_of(request, [index] * 2)]))
        stacks = only_stacks(self.source.collate_for(request["split"]))
        return sample_digest(batches if stacks else self.begin(request).digest(ids)), sample_digest(batches)

    def traits(self, request: Message) -> Message:
        self.refuse_other_samples(request["split"])
        return self.reply_with(self.probe(request, takes_any_batch=True))

    def survey(self, request: Message) -> Message:
        """Replies with the data's traits and its two digests, of which one that does not repeat is 0."""
        self.refuse_other_samples(request["split"])
        probing = request | {"seed": None if request["seed"] is None else 0, "has_generators": True}
        first = (0, 0)
        # If the copy crashes, so does this process, which then names the sample.
        with contextlib.suppress(TrainingError):
            first = in_a_copy(lambda: self.digests(probing))
        digests = [one * (one == other) for one, other in zip(first, self.digests(probing), strict=True)]
        self.serves = None
        return self.reply_with((self.probe(request, takes_any_batch=True), *digests))

    def inspect_stream(self, request: Message) -> Message:
        """In `datasets`, take() and skip() choose other samples for each number of workers. What one holds
        out for evaluation would then be trained on."""
        follows_count = holds_any(self.source.train, "TakeExamplesIterable", "SkipExamplesIterable")
        return self.reply_with((first_states(self.source.train), follows_count))

    def try_stream(self, request: Message) -> Message:
        return self.reply_with(trials_of(self.source.train, self.source.worker_init_fn, request))

    def read_stream(self, request: Message) -> Message:
        """Replies with the stream's next micro-batch and its head. The first request says where to begin."""
        if self.stream is None:
            self.stream = iter(())
            reader = StreamReader(self.source.train, self.source.worker_init_fn, request, self.move_to)
            self.stream = iter(reader)
        head, items = next(self.stream, (Head(0, 0, 0, Snapshot()), []))
        before, self.snapshot = self.snapshot, head.snapshot
        if head.snapshot is before:
            head = head._replace(snapshot=None)
        if items and not only_stacks(self.source.collate_fn):
            seed_generators(request["seed"], request["epoch"], request["stream"], head.number, COLLATING)
        return self.reply_with((head, self.collated(request, items) if items else None))

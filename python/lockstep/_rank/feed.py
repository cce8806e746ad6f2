"""Reads one stream ahead in a data process of its own, and begins again where a read has failed."""

import json
import time
from typing import Any

from lockstep._engine import engine
from lockstep._errors import DataError, TrainingError
from lockstep._fields import Message
from lockstep._loading.streams import Head, Snapshot
from lockstep._rank.loader import Loader

PAUSES = (0.5, 2, 8)  # A read that fails is tried again after so many seconds each.


class Attempts:
    """Counts the failures of one stream in a row."""

    def __init__(self, stream: int) -> None:
        self.stream, self.failures = stream, 0

    def pause_after(self, error: TrainingError) -> float:
        """Returns how long to wait for the next attempt, and raises if there is none."""
        name = f"stream {self.stream} of the training data"
        text = str(error) if name in str(error) else f"{name}: {error}"
        if self.failures == len(PAUSES):
            raise TrainingError(text, error.exit_code) from None
        pause, self.failures = PAUSES[self.failures], self.failures + 1
        engine().warn(f"{text.partition(chr(10))[0]}; trying again in {pause:g} s")
        return pause


def ask_patiently(loader: Loader, request: Message) -> Any:
    attempts = Attempts(request["stream"])
    while True:
        try:
            return loader.ask(request)
        except TrainingError as error:
            time.sleep(attempts.pause_after(error))


class Feed:
    def __init__(self, loader: Loader, request: Message, depth: int, head: Head | None, checks: bool) -> None:
        """Begins at the `head` that a checkpoint has, if any. If it `checks`, a micro-batch that it reads
        again must be the same as before."""
        self.loader, self.request, self.depth, self.checks = loader, request, depth, checks
        self.head, self.batch = head, None  # The batch belongs to the head.
        self.attempts, self.not_before = Attempts(request["stream"]), 0.0
        self.wants_head_again = head is not None
        self.workers: Any = None
        self.stale = 0  # So many replies are still to come from the epoch before.
        self.start()

    def begin_epoch(self, epoch: int) -> None:
        self.request, self.head, self.stale = self.request | {"epoch": epoch}, None, self.depth
        self.start()

    def start(self) -> None:
        if self.workers is None:
            self.workers, self.stale = self.loader.start_workers(1), 0
        self.is_starting = True
        number, snapshot = (0, Snapshot()) if self.head is None else (self.head.number, self.head.snapshot)
        self.workers.submit(json.dumps(self.request | {"first": number, "snapshot": snapshot}))
        for _ in range(self.depth - 1):
            self.ask_for_more()

    def ask_for_more(self) -> None:
        self.workers.submit(json.dumps(self.request | {"generators": ""}))

    def advance(self, patience: float) -> Head | None:
        """Returns the next head, unless that takes longer than `patience` seconds. It has a snapshot only if
        that is not the one of the head before."""
        if self.workers is None:
            time.sleep(min(patience, max(0, self.not_before - time.monotonic())))
            if time.monotonic() < self.not_before:
                return None
            self.start()
        try:
            for _ in range(self.stale):
                self.loader.take(self.workers)
            self.stale = 0
            if not self.workers.has_reply(patience):
                return None
            head, batch = self.loader.take(self.workers)
        except TrainingError as error:
            self.workers, self.not_before = None, time.monotonic() + self.attempts.pause_after(error)
            return None
        self.ask_for_more()
        was_starting, self.is_starting = self.is_starting, False
        if was_starting and self.head is not None:  # A new process begins with the last head.
            if self.checks and self.head.digest is not None and head[:3] != self.head[:3]:
                self.start_over(self.head)
                return None
            if not self.wants_head_again:
                return None
        self.head, self.batch = with_snapshot(head, self.head), batch
        self.attempts.failures, self.wants_head_again = 0, False
        return head

    def start_over(self, before: Head) -> None:
        """Drops a state dict that has led to other samples, since it is not whole."""
        name = f"stream {self.request['stream']}"
        if before.snapshot == Snapshot():
            raise DataError(
                f"{name} of the training data no longer gives the samples that it gave; choose a new "
                "model_dir, or pass allow_change='data'"
            )
        engine().warn(
            f"load_state_dict() has not brought {name} back to its samples, so it reads the "
            f"{before.number * self.request['batch_size']:,} of this epoch again"
        )
        self.head, self.workers = before._replace(snapshot=Snapshot()), None


def with_snapshot(head: Head, before: Head | None) -> Head:
    return head if head.snapshot is not None or before is None else head._replace(snapshot=before.snapshot)

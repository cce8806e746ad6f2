"""Records digests of the training samples that a run has read, so that a resume finds a changed one.

A data set that reads a database or builds its own paths shows its samples only when they are fetched.
"""

import contextlib
import os
import struct
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lockstep._errors import DataError
from lockstep._fields import Message
from lockstep._fingerprints import sample_digest
from lockstep._loading.fetcher import Fetcher
from lockstep._samples import keeping_generators

RECORD_FILE = ".samples"  # The name must match job/run_folder.h.
PARTS = 4  # Each part has a digest, so that a label is still checked beside an input that never repeats.
ENTRY = struct.Struct(f"<qII{PARTS}I")
MOST_ENTRIES = 1 << 20  # A larger data set has one entry for every few samples.
FEWEST_CHECKS, SECONDS_OF_CHECKS = 64, 1  # These bound the checks at the start of a resume.
MOST_REFETCHES, SECONDS_OF_REFETCHES = 1000, 10

# An entry's epoch has this bit if the sample was fetched after set_epoch(), or with the data set's own
# generators seeded. Such a sample can't be compared with one that was not.
PREPARED = 1 << 31


class Entry(NamedTuple):
    seed: int
    epoch: int
    start: int  # a mark of the start that wrote the entry; 0 for a sample that was never read
    digests: list[int]

    @staticmethod
    def unpacked(stored: bytes) -> "Entry":
        seed, epoch, start, *digests = ENTRY.unpack(stored.ljust(ENTRY.size, b"\0"))
        return Entry(seed, epoch, start, digests)


def digests_of(sample: Any) -> list[int]:
    """Returns PARTS digests of the sample's fields. With more fields than that, several share a digest."""
    if isinstance(sample, Mapping):
        fields = [sample[key] for key in sorted(sample, key=str)]
    else:
        fields = list(sample) if isinstance(sample, tuple | list) else [sample]
    return [sample_digest(fields[part::PARTS]) if part < len(fields) else 0 for part in range(PARTS)]


def differing(first: list[int], second: list[int]) -> set[int]:
    return {part for part in range(PARTS) if first[part] != second[part]}


def last_epoch_in(folder: str) -> int:
    path = Path(folder, RECORD_FILE)
    stored = path.read_bytes() if path.exists() else b""
    entries = ENTRY.iter_unpack(stored[: len(stored) // ENTRY.size * ENTRY.size])
    return max((entry[1] & ~PREPARED for entry in entries), default=0)


class SampleRecord:
    """Keeps the digests in one file for all data processes. Entries are independent, and need no lock."""

    def __init__(self, request: Message, size: int, fetcher: Fetcher, follows_epoch: bool) -> None:
        """The samples of data that `follows_epoch` can be compared only within the fetcher's epoch."""
        self.path, self.must_match = Path(request["run_folder"], RECORD_FILE), request["same_samples"]
        self.size, self.fetcher, self.follows_epoch = size, fetcher, follows_epoch
        self.mark = PREPARED * (follows_epoch or request["has_generators"])
        self.stride = -(-size // MOST_ENTRIES)
        self.random_parts: set[int] = set()  # These parts draw random numbers that no seed reaches.
        self.descriptor: int | None = None
        self.start = 0

    def is_comparable(self, entry: Entry) -> bool:
        if not (self.must_match and entry.start) or entry.epoch & PREPARED != self.mark:
            return False
        return not self.follows_epoch or (entry.seed, entry.epoch - self.mark) == self.fetcher.key

    def refetched(self, index: int, entry: Entry) -> list[int]:
        key, self.fetcher.key = self.fetcher.key, (entry.seed, entry.epoch - self.mark)
        try:
            return digests_of(self.fetcher.one(index))
        finally:
            self.fetcher.key = key

    def refuse_change(self, index: int, entry: Entry) -> None:
        """Raises if the sample has changed, except in random parts, which differ between refetches."""
        with keeping_generators():
            now, deadline = self.refetched(index, entry), time.monotonic() + SECONDS_OF_REFETCHES
            for _ in range(MOST_REFETCHES):
                if differing(now, entry.digests) <= self.random_parts:
                    return
                if time.monotonic() > deadline:
                    break
                self.random_parts |= differing(now, self.refetched(index, entry))
        raise DataError(
            f"it has changed since the run in {self.path.parent} read it; choose a new model_dir, or pass "
            "allow_change='data'"
        )

    def check_some(self) -> None:
        """Checks entries in a random order, for as long as a start can spare."""
        stored = self.path.read_bytes() if self.must_match and self.path.exists() else b""
        deadline, checks = time.monotonic() + SECONDS_OF_CHECKS, 0
        for slot in map(int, np.random.default_rng().permutation(len(stored) // ENTRY.size)):
            entry = Entry.unpacked(stored[slot * ENTRY.size : (slot + 1) * ENTRY.size])
            if self.is_comparable(entry) and slot * self.stride < self.size:
                self.refuse_change(slot * self.stride, entry)
                checks += 1
                if checks >= FEWEST_CHECKS and time.monotonic() > deadline:
                    return

    def is_open(self) -> bool:
        """Opens the file if it exists. Rank 0 makes it for an accepted run; other hosts may never see it."""
        if self.descriptor is None and self.path.exists():
            self.descriptor = os.open(self.path, os.O_RDWR)
            self.start = zlib.crc32(self.path.with_name(".lock").read_bytes()) or 1  # .lock holds the token.
        return self.descriptor is not None

    def note(self, index: int, sample: Any) -> None:
        """Checks and records a sample, once in each start."""
        slot, rest = divmod(index, self.stride)
        if rest:
            return
        assert self.descriptor is not None
        entry = Entry.unpacked(os.pread(self.descriptor, ENTRY.size, slot * ENTRY.size))
        if entry.start == self.start:
            return
        digests = digests_of(sample)
        if self.is_comparable(entry) and differing(digests, entry.digests) - self.random_parts:
            self.refuse_change(index, entry)
        seed, epoch = self.fetcher.key
        with contextlib.suppress(OSError):  # The next checkpoint reports a full disk.
            os.pwrite(
                self.descriptor, ENTRY.pack(seed, epoch + self.mark, self.start, *digests), slot * ENTRY.size
            )

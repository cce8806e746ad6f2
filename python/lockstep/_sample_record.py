"""Digests of the training samples that a run has read, by which a resume finds one that has changed.

A data set that reads a database or builds its own paths shows its samples only when they are fetched.
"""

import contextlib
import os
import struct
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import TensorDataset

from lockstep._fingerprints import data_digest
from lockstep._samples import DataError, Samples, keeping_generators, seed_generators

RECORD_FILE = ".samples"  # as in proto/run_folder.h
ENTRY = struct.Struct("<qII8s")
MOST_ENTRIES = 1 << 20  # A larger data set has one for every few samples.
FEWEST_CHECKS, SECONDS_OF_CHECKS = 64, 1  # at the start of a resume
MOST_REFETCHES, SECONDS_OF_REFETCHES = 1000, 2


class Entry(NamedTuple):
    seed: int
    epoch: int
    start: int  # a mark of the start that wrote it; 0 for a sample that was never read
    digest: bytes


def is_opaque(data: Samples) -> bool:
    """Whether its samples may depend on more than what it holds, which is hashed whole."""
    return type(data) not in (list, tuple, TensorDataset)


def digest_of_sample(sample: Any) -> bytes:
    return bytes.fromhex(data_digest(sample))[:8]


class SampleRecord:
    """All data processes that see the run folder share the file. Entries stand alone, and need no lock."""

    def __init__(self, folder: str, data: Samples) -> None:
        self.path, self.data = Path(folder, RECORD_FILE), data
        self.stride = -(-len(data) // MOST_ENTRIES)

    def digest_now(self, index: int, entry: Entry) -> bytes:
        seed_generators(entry.seed, entry.epoch, index)
        return digest_of_sample(self.data[index])

    def refuse_change(self, index: int, entry: Entry) -> None:
        """A sample that draws from a generator of its own also differs, but not in the same way each time."""
        with keeping_generators():
            if (now := self.digest_now(index, entry)) == entry.digest:
                return
            deadline = time.monotonic() + SECONDS_OF_REFETCHES
            for _ in range(MOST_REFETCHES):
                if self.digest_now(index, entry) != now:
                    return
                if time.monotonic() > deadline:
                    break
        raise DataError(
            f"it has changed since the run in {self.path.parent} read it; choose a new model_dir, or pass "
            "allow_change='data'"
        )

    def entries_to_check(self) -> Iterator[tuple[int, Entry]]:
        """With their indices, in an order of this process's own, for as long as a start can spare."""
        stored = self.path.read_bytes() if self.path.exists() else b""
        slots = np.random.default_rng().permutation(len(stored) // ENTRY.size)
        deadline, checks = time.monotonic() + SECONDS_OF_CHECKS, 0
        for slot in map(int, slots):
            entry = Entry(*ENTRY.unpack_from(stored, slot * ENTRY.size))
            if entry.start and slot * self.stride < len(self.data):
                yield slot * self.stride, entry
                checks += 1
                if checks >= FEWEST_CHECKS and time.monotonic() > deadline:
                    return

    @contextlib.contextmanager
    def noting(self, seed: int, epoch: int, checks: bool) -> Iterator[Callable[[int, Any], None]]:
        """Gives a function to call with each index and sample. It acts once for a sample in each start."""

        def note(index: int, sample: Any) -> None:
            slot, rest = divmod(index, self.stride)
            if rest:
                return
            stored = os.pread(file.fileno(), ENTRY.size, slot * ENTRY.size)
            entry = Entry(*ENTRY.unpack(stored.ljust(ENTRY.size, b"\0")))
            if entry.start == start:
                return
            digest = digest_of_sample(sample)
            if checks and entry.start and entry.digest != digest:
                self.refuse_change(index, entry)
            with contextlib.suppress(OSError):  # The next checkpoint reports a full disk.
                os.pwrite(file.fileno(), ENTRY.pack(seed, epoch, start, digest), slot * ENTRY.size)

        if not self.path.exists():  # This host does not have the run folder.
            yield lambda *_: None
            return
        start = zlib.crc32(self.path.with_name(".lock").read_bytes()) or 1  # Each start writes a new token.
        with self.path.open("r+b", buffering=0) as file:
            yield note

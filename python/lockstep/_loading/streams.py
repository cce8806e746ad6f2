"""Reads one stream of an IterableDataset as micro-batches, from its start or from a saved position."""

import base64
import collections
import contextlib
import itertools
import json
import random
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import safetensors.torch
import torch
import torch.distributed as dist

from lockstep._fields import Message
from lockstep._fingerprints import sample_digest
from lockstep._loading.generators import generators_in
from lockstep._loading.sampling import set_epoch
from lockstep._loading.worker_info import WorkerInfo
from lockstep._samples import seed_generators
from lockstep._state_codec import Decoder, Encoder, UnsavableError, set_generator_state

DIGESTED_SAMPLES = 4  # This many samples stand for their micro-batch.
MOST_SNAPSHOT_SHARE = 0.05  # A slow state_dict() is called so rarely that it takes this share of the time.


class Snapshot(NamedTuple):
    """A Snapshot has the data set's state dict from before it gave the samples of micro-batch `number`."""

    number: int = 0
    state: str = ""


class Head(NamedTuple):
    """A Head describes a stream's next micro-batch, and has what it takes to read that again."""

    number: int
    rows: int  # A stream that has ended has none.
    digest: int | None  # This is None once the size of the micro-batches has changed.
    snapshot: Snapshot | None  # Within a message, None stands for the snapshot of the head before.


def samples_of(data: Iterable[Any]) -> Iterator[Any]:
    """Calls iter() only once, since a data set that is its own iterator starts over at each call."""
    iterator = iter(data)
    with contextlib.suppress(StopIteration):
        while True:
            yield next(iterator)


def enter_stream(data: Any, init: Callable[[int], object] | None, request: Message, seed: int) -> WorkerInfo:
    dist.group.WORLD = None  # The streams cut the data, so it must not also cut itself by rank.
    if request.get("generators"):
        for generator, state in zip(generators_in(data), state_in(request["generators"]), strict=False):
            set_generator_state(generator, state)
    seed_generators(request["seed"], request["epoch"])
    set_epoch(data, request["epoch"])
    seed_generators(seed)
    info = WorkerInfo(request["stream"], request["streams"], seed, data)
    info.common_seed = request["seed"]
    info.install(init)
    return info


def text_of(state: Any) -> str:
    encoder = Encoder()
    tree, tensors = encoder.finish(encoder.encode(state))
    stored = safetensors.torch.save({name: tensor.clone() for name, tensor in tensors}) if tensors else b""
    return f"{base64.b64encode(stored).decode()} {tree}"


def state_in(text: str) -> Any:
    stored, _, tree = text.partition(" ")
    tensors = safetensors.torch.load(base64.b64decode(stored)) if stored else {}
    return Decoder(tensors, torch.device("cpu")).decode(json.loads(tree))


def block_size(layout: Message) -> int:
    return max(1, -(-layout["shuffle_buffer"] // layout["batch_size"])) * layout["batch_size"]


class StreamReader:
    """Cuts a stream into pieces of a micro-batch's size, and shuffles the samples of each block of pieces.
    The generators are seeded for each piece, so a reader that begins at a snapshot draws the same numbers."""

    def __init__(
        self,
        data: Any,
        init: Callable[[int], object] | None,
        request: Message,
        on_sample: Callable[[int], None],
    ) -> None:
        self.data, self.size, self.on_sample = data, request["batch_size"], on_sample
        self.key = (request["seed"], request["epoch"], request["stream"])
        self.shuffles, self.drops_last = request["shuffle_buffer"] > 1, request["drop_last"]
        self.pieces_in_block = block_size(request) // self.size
        self.first, self.snapshot = request["first"], Snapshot(*request["snapshot"])
        enter_stream(data, init, request, seed=sample_digest(list(self.key)))
        self.has_state, self.next_snapshot = request["has_state"], 0.0

    def take_snapshot(self, number: int) -> None:
        if self.has_state and (began := time.perf_counter()) >= self.next_snapshot:
            try:
                self.snapshot = Snapshot(number, text_of(self.data.state_dict()))
            except UnsavableError:
                self.has_state = False
            self.next_snapshot = began + (time.perf_counter() - began) / MOST_SNAPSHOT_SHARE

    def pieces(self) -> Iterator[tuple[int, list[Any]]]:
        start = self.snapshot.number
        if start > 0:
            self.data.load_state_dict(state_in(self.snapshot.state))
        seed_generators(*self.key, start)
        samples = samples_of(self.data)
        for number in itertools.count(start):
            if number > start:
                if number % self.pieces_in_block == 0:
                    self.take_snapshot(number)
                seed_generators(*self.key, number)
            piece = list[Any]()
            self.on_sample(number * self.size)
            for sample in itertools.islice(samples, self.size):
                piece.append(sample)
                self.on_sample(number * self.size + len(piece))
            yield number, piece
            if len(piece) < self.size:
                return

    def batches_of(self, number: int, block: list[Any]) -> Iterator[tuple[Head, list[Any]]]:
        """`number` is that of the block's first micro-batch."""
        if self.shuffles:
            random.Random(str((*self.key, number * self.size))).shuffle(block)
        for place, first in enumerate(range(0, len(block), self.size), number):
            items = block[first : first + self.size]
            if place >= self.first and (len(items) == self.size or not self.drops_last):
                yield Head(place, len(items), sample_digest(items[:DIGESTED_SAMPLES]), self.snapshot), items

    def __iter__(self) -> Iterator[tuple[Head, list[Any]]]:
        """Yields a micro-batch of one block for each piece that it reads of the next, so that it never
        pauses."""
        ready, block = collections.deque[tuple[Head, list[Any]]](), list[Any]()
        for number, piece in self.pieces():
            block += piece
            if (number + 1) % self.pieces_in_block == 0 or len(piece) < self.size:
                ready += self.batches_of(number - number % self.pieces_in_block, block)
                block = []
            if ready:
                yield ready.popleft()
        yield from ready

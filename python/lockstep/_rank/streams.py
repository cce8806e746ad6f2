"""Makes global batches of a run's streams, which are the same on any number of ranks.

The streams take turns to give a micro-batch each, as a DataLoader's workers do, and one that has ended is
passed over. Each is read on one rank, but every rank knows every stream's head. So all agree on whose turn it
is and on the end of an epoch, and any survivor can save the positions.
"""

import json
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from lockstep._engine import engine
from lockstep._errors import AgreedError
from lockstep._loading.streams import Head, Snapshot, block_size
from lockstep._loading.worker_info import Trial
from lockstep._rank.feed import Feed, ask_patiently, with_snapshot
from lockstep._rank.loader import Loader, MicroBatch
from lockstep._rank.process import packed, unpacked
from lockstep._rank.settings import word_of
from lockstep._state_codec import Encoded

FEWEST_UNASKED_STREAMS = 8
POLL_SECONDS = 0.5  # The ranks meet this often while a stream is slow, so that none of them times out.
LAYOUT = ("batch_size", "streams", "shuffle_buffer", "drop_last", "seed")


class Position(NamedTuple):
    """A Position tells where all streams stand between two steps."""

    streams: int
    repeats: bool  # The data gives the same samples each time, so a resume can check them.
    has_state: bool
    generators: str  # Each stream begins with these states of the generators that the data holds.
    layout: dict[str, Any]
    epoch: int = 0
    turn: int = 0  # This stream gives the next micro-batch, if it has one.
    heads: tuple[Head, ...] = ()  # There are none before an epoch has begun.


def is_cut(first: list[Trial], last: list[Trial]) -> bool:
    """Returns whether every source gives two streams different samples or none, by their ids."""
    return all(
        one.reads_id and (one.digest != other.digest or not one.samples)
        for one, other in zip(first, last, strict=False)
    )


def with_layout(at: Position, layout: dict[str, Any]) -> Position | None:
    """Returns the same position in micro-batches of another size, if only that has changed and they can have
    it."""
    before, now = at.layout["batch_size"], layout["batch_size"]
    numbers = [number for head in at.heads for number in (head.number, (head.snapshot or Snapshot()).number)]
    has_same_blocks = layout["shuffle_buffer"] < 2 or block_size(layout) == block_size(at.layout)
    if (
        at.layout | {"batch_size": now} != layout
        or not has_same_blocks
        or any(n * before % now for n in numbers)
    ):
        return None
    heads = (
        Head(
            head.number * before // now,
            head.rows,
            None,
            Snapshot(snapshot.number * before // now, snapshot.state),
        )
        for head in at.heads
        for snapshot in [head.snapshot or Snapshot()]
    )
    return at._replace(layout=layout, heads=tuple(heads))


class Streams:
    must_agree = False

    def __init__(self, loader: Loader) -> None:
        self.loader, self.process = loader, loader.process
        self.saved: Position | None = None  # This is the position after the last finished step.
        self.now: Position | None = None
        self.feeds: dict[int, Feed] = {}
        self.has_begun = False  # The feeds are at the heads of `now`.
        self.may_change = False

    def encoded(self) -> Encoded:
        return json.dumps(self.saved), []

    def load(self, text: str, tensors: Mapping[str, torch.Tensor]) -> None:
        self.saved, self.now, self.feeds, self.has_begun = None, None, {}, False
        if (stored := json.loads(text)) is not None:
            heads = tuple(Head(*head)._replace(snapshot=Snapshot(*head[-1])) for head in stored[-1])
            self.saved = self.now = Position(*stored)._replace(heads=heads)

    def finish_step(self) -> None:
        self.saved = self.now

    def say(self, text: str) -> None:
        if self.process.rank == 0:
            engine().info(text)

    def open(self, settings: Any, slices: int) -> None:
        """`settings` are the open run's."""
        self.layout = {name: json.loads(word_of(settings, name)) for name in LAYOUT}
        whole, size = int(settings.text("global_batch_size")), self.layout["batch_size"]
        if whole % size:
            raise AgreedError(
                f"a stream's global batch must be a multiple of batch_size, but {whole} is none of {size}"
            )
        # These give the slice and the rank of each micro-batch of a global batch.
        self.slices = [
            one for one in range(slices) for _ in range(*engine().share_of(whole // size, slices, one))
        ]
        ranks = range(self.process.size)
        owners = [rank for rank in ranks for _ in range(*engine().share_of(slices, len(ranks), rank))]
        self.ranks = [owners[one] for one in self.slices]

    def first_position(self) -> Position:
        """Tries the data set, to find how many streams it can be cut into. Collective."""
        each = len(self.slices)
        wanted = count = self.layout["streams"] or -(-FEWEST_UNASKED_STREAMS // each) * each
        inspected = self.loader.ask({"do": "inspect_stream"})
        generators, follows_count = self.process.meet("a trial of the streams", inspected)[0]
        if follows_count and not self.layout["streams"]:
            count = 1

        def trial(stream: int, tries_state: bool = False) -> tuple[list[Trial], bool]:
            request = {
                "stream": stream,
                "streams": count,
                "generators": generators,
                "tries_state": tries_state,
            }
            return ask_patiently(self.loader, request | {"do": "try_stream"})

        (first, has_state), (again, _) = trial(0, tries_state=True), trial(0)
        found = self.process.meet("a trial of the streams", (first, first == again))
        if (repeats := all(is_same for _, is_same in found)) and any(trials != first for trials, _ in found):
            raise AgreedError(
                "the stream gives each rank other samples; pass it whole, since Lockstep shares it out"
            )
        while count > 1:
            last = trial(count - 1)[0]
            if not is_cut(first, last):
                count = 1
            elif all(one.samples for one in last if one.is_mixed):
                break
            else:  # A stream that lacks one source of a mixture would change the weights.
                count //= 2
        count, has_state = min(self.process.meet("a trial of the streams", (count, has_state)))
        reason = ", since not all of it can be cut into more by get_worker_info()" * (count < wanted)
        self.say(f"the {self.loader.about.name} is read as {count} stream{'s' * (count > 1)}{reason}")
        if not has_state:
            self.say(
                "a resume will read its epoch again up to where it stopped, since the data has no "
                "state_dict() that holds all; to shuffle a stream of `datasets`, shuffle_buffer has no "
                "such cost"
            )
        if not repeats and self.process.rank == 0:
            engine().warn(
                "the stream differs each time that it is read. If it can be read only once, its first "
                "samples have gone into trials; and a resume may lose or repeat some"
            )
        return Position(count, repeats, has_state, generators, self.layout)

    def position_to_begin_at(self) -> Position:
        if self.now is None:
            return self.first_position()
        if self.now.layout == self.layout:
            return self.now
        if (converted := with_layout(self.now, self.layout)) is not None:
            return converted
        if self.now.heads and not self.may_change:
            raise AgreedError(
                "the streams can't keep their places under the changed settings, as they can if only "
                f"batch_size is halved. To begin epoch {self.now.epoch} again, add 'data' to allow_change"
            )
        return self.first_position()._replace(epoch=self.now.epoch)

    def begin(self) -> None:
        """Starts this rank's feeds, and learns every head. Collective."""
        at = self.position_to_begin_at()
        if skipped := sum(
            head.number - head.snapshot.number for head in at.heads if head.rows and head.snapshot
        ):
            self.say(
                f"the streams read {skipped * self.layout['batch_size']:,} samples again, to find their "
                "places"
            )
        request = self.loader.request | self.layout | {"do": "read_stream", "epoch": at.epoch}
        request |= {"streams": at.streams, "has_state": at.has_state, "generators": at.generators}
        depth = max(2, -(-self.loader.depth * len(self.slices) // at.streams))
        heads: list[Any] = list(at.heads) or [None] * at.streams
        live = [stream for stream, head in enumerate(heads) if head is None or head.rows]
        checks = at.repeats and not self.may_change
        for stream in live:
            if stream in self.feeds:
                self.feeds[stream].begin_epoch(at.epoch)
            elif self.ranks[stream % len(self.ranks)] == self.process.rank:
                self.feeds[stream] = Feed(
                    self.loader, request | {"stream": stream}, depth, heads[stream], checks
                )
        self.advance(heads, live, {})
        self.now, self.has_begun = at._replace(heads=tuple(heads)), True
        if not any(head.rows for head in heads):
            raise AgreedError(
                "the training data, a stream, has no "
                f"{'whole micro-batch' if self.layout['drop_last'] else 'samples'} in epoch {at.epoch}"
            )

    def advance(
        self, heads: list[Any], streams: list[int], sent: dict[int, bytearray]
    ) -> dict[int, bytearray]:
        """Replaces the heads of these streams by their next ones. Returns what all ranks have `sent`.
        Collective."""
        waiting, received = set(streams), dict[int, bytearray]()
        while waiting:
            found, deadline = {}, time.monotonic() + POLL_SECONDS
            for stream in sorted(waiting & self.feeds.keys()):
                if (head := self.feeds[stream].advance(max(0, deadline - time.monotonic()))) is not None:
                    found[stream] = head
            for of_rank, batches in self.process.meet("the streams' next batches", (found, sent)):
                received |= batches
                waiting -= of_rank.keys()
                for stream, head in of_rank.items():
                    heads[stream] = with_snapshot(head, heads[stream])
            sent = {}
        return received

    def take(self) -> list[MicroBatch]:
        """Returns this rank's part of the next global batch, and tells the engine of that. Collective."""
        if not self.has_begun:
            self.begin()
        at, rank = self.now, self.process.rank
        assert at is not None
        heads, turn, rows, own = list(at.heads), at.turn, list[int](), dict[int, Any]()
        while len(rows) < len(self.ranks) and any(head.rows for head in heads):
            in_turn = (stream % at.streams for stream in range(turn, turn + at.streams))
            streams = [stream for stream in in_turn if heads[stream].rows][: len(self.ranks) - len(rows)]
            here = {
                number: self.feeds[one].batch
                for number, one in enumerate(streams, len(rows))
                if one in self.feeds
            }
            own |= {number: batch for number, batch in here.items() if self.ranks[number] == rank}
            rows += (heads[stream].rows for stream in streams)
            received = self.advance(
                heads, streams, {number: packed(here[number]) for number in here.keys() - own.keys()}
            )
            own |= {
                number: unpacked(batch) for number, batch in received.items() if self.ranks[number] == rank
            }
            turn = (streams[-1] + 1) % at.streams

        self.now = at._replace(turn=turn, heads=tuple(heads))
        if ends_epoch := not any(head.rows for head in heads):
            self.now, self.has_begun = at._replace(epoch=at.epoch + 1, turn=0, heads=()), False
        self.process.engine.note_stream_batch(sum(rows), ends_epoch)
        return self.loader.on_the_device(
            [MicroBatch(self.slices[number], number, rows[number], own[number]) for number in sorted(own)]
        )

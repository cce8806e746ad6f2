"""Fetches the samples of one epoch, so that each is the same in any process and in any batch."""

import contextlib
import functools
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from lockstep._errors import DataError
from lockstep._fields import Message
from lockstep._fingerprints import sample_digest
from lockstep._loading.forks import in_a_copy
from lockstep._loading.generators import generators_in, seed_all
from lockstep._loading.sampling import Sampled, epoch_followers, set_epoch
from lockstep._samples import Collate, keeping_generators, probed_ids, seed_generators

COLLATING, NEW_EPOCH = -2, -4  # In a seed's key, these stand for what is no sample.


def seed_key(request: Message) -> tuple[int, ...]:
    return () if request["seed"] is None else (request["seed"], request["epoch"])


def next_draws() -> tuple[float, ...]:
    return random.random(), np.random.random(), torch.rand((), device="cpu").item()


@functools.cache
def first_draws() -> tuple[float, ...]:
    with keeping_generators():
        seed_generators()
        return next_draws()


def is_opaque(data: Any) -> bool:
    """Returns whether the samples may depend on more than the data set's contents, which are hashed whole."""
    return type(data) not in (list, tuple, TensorDataset)


def follows_epoch(data: Any) -> bool:
    return isinstance(data, Sampled) or bool(epoch_followers(data))


def reads_batches(data: Any) -> bool:
    """Subset's own __getitems__ gains nothing by itself, and would pass by the __getitem__ of a subclass."""
    method = getattr(type(data), "__getitems__", None)
    if method is Subset.__getitems__:
        return type(data) is Subset and reads_batches(data.dataset)
    return method is not None


class Fetcher:
    """An `id` is a position in the epoch if there is a sampler, and otherwise the sample's index."""

    def __init__(
        self, data: Any, collate: Collate | None, request: Message, on_fetch: Callable[[int], None]
    ) -> None:
        """Begins the request's epoch. The request has the traits that traits_of() has found, if any."""
        self.key, self.on_fetch, self.collate, self.order = seed_key(request), on_fetch, collate, None
        if isinstance(data, Sampled):
            self.order, data = data.order_in(*self.key), data.data
        self.data, self.way = data, request.get("way", "seeded")
        if self.key and epoch_followers(data):
            size = len(data)
            seed_all(generators_in(data), *self.key, NEW_EPOCH)
            set_epoch(data, self.key[1])
            if len(data) != size:
                raise DataError(
                    f"set_epoch({self.key[1]}) has made its {size} samples {len(data)}, but each epoch "
                    "needs as many"
                )
        self.generators = generators_in(data, collate) if request.get("has_generators") else []
        self.may_make_generators = bool(request.get("has_generators"))

    def indices(self, ids: Sequence[int]) -> list[Any]:
        return list(ids) if self.order is None else self.order[list(ids)].tolist()

    def seed(self, *rest: int) -> None:
        seed_all(self.generators, *self.key, *rest)

    def unseeded(self, index: Any, number: int) -> Any:
        self.on_fetch(index if isinstance(index, int) and index >= 0 else number)
        return self.data[index]

    def one(self, number: int) -> Any:
        (index,) = self.indices([number])
        self.seed(number)
        item = self.unseeded(index, number)
        if self.may_make_generators:  # A data set may make its generator when it first needs one.
            before, self.may_make_generators = self.generators, False
            self.generators = generators_in(self.data, self.collate)
            if list(map(id, self.generators)) != list(map(id, before)):
                return self.one(number)
        return item

    def together(self, ids: Sequence[int]) -> Any:
        indices = self.indices(ids)
        if reads_batches(self.data) and self.way != "apart":
            self.on_fetch(ids[0])
            try:
                return self.data.__getitems__(indices)
            except Exception:
                if self.way == "whole":
                    raise
        # This also names the sample for which __getitems__ has raised.
        return list(map(self.unseeded, indices, ids))

    def items(self, ids: Sequence[int], on_item: Callable[[int, Any], None] | None = None) -> Any:
        """Returns the samples, and leaves the generators as the last one has, for the collate_fn."""
        if self.way == "whole":
            self.seed(ids[0])
            return self.together(ids)
        if self.way != "seeded":
            # Seeding takes longer than a small sample, so it waits until one is seen to draw.
            seed_generators()
            items = self.together(ids)
            if next_draws() == first_draws():
                for number, item in zip(ids, items, strict=True) if on_item else ():
                    on_item(number, item)  # type: ignore[misc]
                self.seed(ids[-1])
                return items
            self.way = "seeded"
        items = []
        for number in ids:
            items.append(self.one(number))
            if on_item:
                on_item(number, items[-1])
        if self.generators:  # A record's check may have drawn from these.
            self.seed(ids[-1], COLLATING)
        return items

    def digest(self, ids: Sequence[int]) -> list[int]:
        """A sample that raises has the digest 0, and is left for its rank to report."""
        digests = [0] * len(ids)
        for place, number in enumerate(ids):
            with contextlib.suppress(Exception):
                digests[place] = sample_digest([self.one(number)])
        return digests


def keeps_traces(fetcher: Fetcher, number: int) -> bool:
    """Returns whether a second fetch changes a sample in place, or finds its random transform in a cache."""
    with contextlib.suppress(Exception):
        first = fetcher.one(number)
        digest, draws = sample_digest([first]), next_draws()
        fetcher.one(number)
        return next_draws() != draws or sample_digest([first]) != digest
    return False


def way_to_fetch(fetcher: Fetcher, ids: Sequence[int], draws: bool, takes_any_batch: bool) -> str:
    """Chooses how a Fetcher reads a batch:

    seeded: each sample after seeding the generators for it.
    together, apart: with no seeds, through __getitems__ if there is one, or never through that.
    whole: through __getitems__, whose result is not that of single fetches, with one seed.
    """
    if reads_batches(fetcher.data):
        digests = fetcher.digest(ids)
        with contextlib.suppress(Exception):
            items = fetcher.data.__getitems__(fetcher.indices(ids))
            is_list = isinstance(items, list) and len(items) == len(ids) and any(digests)
            if not is_list or (not draws and [sample_digest([item]) for item in items] != digests):
                return "whole" if takes_any_batch else "apart" if not draws else "seeded"
    return "seeded" if draws else "together"


def traits_of(fetcher: Fetcher, size: int, takes_any_batch: bool) -> Message:
    """Probes a few samples, in a process that must not serve any afterwards."""
    ids, draws = probed_ids(size), False
    # The user may already have fetched the first or the last sample.
    has_traces = keeps_traces(fetcher, size * 3 // 7)
    for number in ids:
        seed_generators()
        with contextlib.suppress(Exception):
            fetcher.unseeded(fetcher.indices([number])[0], number)
        draws |= next_draws() != first_draws()
    fetcher.generators = generators_in(fetcher.data, fetcher.collate)
    digests = functools.partial(fetcher.digest, ids)
    way = way_to_fetch(fetcher, ids, draws or has_traces or bool(fetcher.generators), takes_any_batch)
    return {
        "has_generators": bool(fetcher.generators),
        "augments": draws,
        "way": way,
        "record": is_opaque(fetcher.data) and not has_traces and way != "whole",
        # A sample that a fetch changes repeats all the same, since each epoch begins in a new process.
        "repeats": digests() == digests() or in_a_copy(digests) == in_a_copy(digests),
    }


def digest_of_probes(data: Any) -> int:
    """Returns a digest of a few samples, which is 0 if they differ each time."""

    def digest() -> int:
        fetcher = Fetcher(data, None, {"seed": 0, "epoch": 0, "has_generators": True}, lambda _: None)
        return sample_digest(fetcher.digest(probed_ids(len(data))))

    return first if (first := in_a_copy(digest)) == in_a_copy(digest) else 0

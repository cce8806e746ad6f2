"""Has lockstep.mix."""

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from lockstep._errors import DataError
from lockstep._loading.generators import generators_in, seed_all
from lockstep._loading.sampling import set_epoch
from lockstep._loading.worker_info import WorkerInfo
from lockstep._samples import check_dataset, is_stream

# Its multiples fill the unit interval more evenly than any other number's.
GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
ENDED = object()


def this_worker() -> tuple[int, int]:
    info = get_worker_info()
    return (0, 1) if info is None else (info.id, info.num_workers)


class Rows(IterableDataset[Any]):
    """Streams a data set that has an index, in another order in each epoch."""

    def __init__(self, data: Any) -> None:
        self.data, self.epoch, self.start, self.position = data, 0, 0, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        set_epoch(self.data, epoch)

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.start = state["position"]

    def __iter__(self) -> Iterator[Any]:
        number, count = this_worker()
        self.position, self.start = self.start, 0
        key, generators = (getattr(get_worker_info(), "common_seed", 0), self.epoch), generators_in(self.data)
        order = np.random.default_rng(key).permutation(len(self.data))[number::count][self.position :].copy()
        for index in map(int, order):
            self.position += 1
            if get_worker_info() is not None:  # The script's own generators are left alone.
                seed_all(generators, *key, index)
            yield self.data[index]


class Mixture(IterableDataset[Any]):
    def __init__(self, sources: Sequence[Any], weights: Sequence[float]) -> None:
        self.mixed_sources, self.weights = sources, weights
        self.loaded: Mapping[str, Any] | None = None
        self.restart()

    def restart(self) -> None:
        state = self.loaded or {
            "count": 0,
            "live": range(len(self.weights)),
            "states": [None] * len(self.weights),
        }
        self.count, self.live, self.first_states = state["count"], list(state["live"]), state["states"]
        self.iterators: dict[int, Iterator[Any]] = {}
        self.loaded = None

    def set_epoch(self, epoch: int) -> None:
        for source in self.mixed_sources:
            set_epoch(source, epoch)

    def state_dict(self) -> dict[str, Any]:
        states = [
            source.state_dict() if place in self.iterators else self.first_states[place]
            for place, source in enumerate(self.mixed_sources)
        ]
        return {"count": self.count, "live": list(self.live), "states": states}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loaded = state

    def next_of(self, place: int) -> Any:
        if place not in self.iterators:
            if self.first_states[place] is not None:
                self.mixed_sources[place].load_state_dict(self.first_states[place])
            self.iterators[place] = iter(self.mixed_sources[place])
        return next(self.iterators[place], ENDED)

    def __iter__(self) -> Iterator[Any]:
        if isinstance(info := get_worker_info(), WorkerInfo):
            for source in self.mixed_sources:
                info.try_out(source, is_mixed=True)
        self.restart()
        number, count = this_worker()
        while self.live:
            bounds = list(itertools.accumulate(self.weights[place] for place in self.live))
            while True:
                point = ((number + 0.5) / count + self.count * GOLDEN_RATIO) % 1
                place = self.live[bisect.bisect(bounds, point * bounds[-1], hi=len(bounds) - 1)]
                if (sample := self.next_of(place)) is ENDED:
                    break
                self.count += 1
                yield sample
            self.live.remove(place)


def mix(datasets: Sequence[Any], weights: Sequence[float] | None = None) -> IterableDataset[Any]:
    """Returns a stream that takes its samples from the `datasets` in proportion to the `weights`, which are
    equal by default.

    Each may be a stream, or have an index and is then shuffled. When one ends, the others go on without it,
    so an epoch has every sample once.
    """
    if not isinstance(datasets, list | tuple) or not datasets:
        raise DataError("mix() takes a list of data sets")
    shares = [1.0] * len(datasets) if weights is None else list(map(float, weights))
    if len(shares) != len(datasets) or not all(0 <= share < math.inf for share in shares) or not any(shares):
        raise DataError(
            f"mix() needs {len(datasets)} weights of at least 0, and one above 0, and not {shares}"
        )
    for data in datasets:
        check_dataset(data, "mixed")
    used = [(data, share) for data, share in zip(datasets, shares, strict=True) if share > 0]
    return Mixture(
        [data if is_stream(data) else Rows(data) for data, _ in used], [share for _, share in used]
    )

"""Has what get_worker_info() returns in a data process."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.utils.data import ChainDataset

from lockstep._fingerprints import sample_digest

TRIED_SAMPLES = 16


class Trial(NamedTuple):
    """A Trial tells what one source has given to one stream."""

    reads_id: bool
    samples: int
    digest: int
    is_mixed: bool


class WorkerInfo:
    """This is what get_worker_info() returns. It notes whether the data set asks which worker it is in."""

    def __init__(self, number: int, count: int, seed: int, dataset: Any) -> None:
        self.number, self.num_workers, self.seed, self.dataset = number, count, seed, dataset
        self.was_asked = False
        self.common_seed = 0  # Unlike `seed`, this is the same in all streams.
        self.trials: list[Trial] | None = None  # This is a list while the data set is being tried.

    @property
    def id(self) -> int:
        self.was_asked = True
        return self.number

    def install(self, init: Callable[[int], object] | None) -> None:
        torch.utils.data._utils.worker._worker_info = self
        if init is not None:
            init(self.id)

    def try_out(self, source: Iterable[Any], is_mixed: bool = False) -> None:
        if self.trials is not None:
            was_asked, self.was_asked = self.was_asked, self.was_asked and source is self.dataset
            samples = list(itertools.islice(source, TRIED_SAMPLES))
            self.trials.append(Trial(self.was_asked, len(samples), sample_digest(samples), is_mixed))
            self.was_asked |= was_asked
            for part in source.datasets if isinstance(source, ChainDataset) else ():
                self.try_out(part)

"""Puts a data set into the order that a sampler gives for each epoch."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset

from lockstep._errors import DataError
from lockstep._fingerprints import data_digest
from lockstep._loading.forks import in_a_copy
from lockstep._loading.generators import generators_in, objects_in, seed_all

SAMPLING = -3  # In a seed's key, this stands where a sample's index does.


def epoch_followers(data: Any) -> list[Any]:
    """Returns the objects whose set_epoch() a loop would call. PyTorch's own wrappers don't pass that on."""
    if hasattr(type(data), "set_epoch"):
        return [data]
    if isinstance(data, Subset | Batches):
        return epoch_followers(data.dataset)
    parts = data.datasets if isinstance(data, ConcatDataset | torch.utils.data.ChainDataset) else ()
    return [follower for part in parts for follower in epoch_followers(part)]


def set_epoch(data: Any, epoch: int) -> None:
    if not (followers := epoch_followers(data)):
        return
    # The streams of `datasets` keep their epoch in memory that they share with the script and with each
    # other.
    for attributes in (getattr(value, "__dict__", {}) for value in objects_in(data)):
        if isinstance(attributes.get("_epoch"), torch.Tensor):
            attributes["_epoch"] = attributes["_epoch"].clone()
    for follower in followers:
        follower.set_epoch(epoch)


class ByWeights:
    """Draws as many samples as there are, with replacement. Unlike torch.multinomial, it takes any number."""

    def __init__(self, weights: Any, size: int) -> None:
        self.given = weights  # A Job notices if its loop changes these.
        values = weights.detach().cpu().double().numpy() if isinstance(weights, torch.Tensor) else weights
        self.weights = torch.from_numpy(np.array(values, float))
        if self.weights.shape != (size,):
            raise DataError(
                f"sampler= needs a weight for each of {size} samples, but has the shape "
                f"{list(self.weights.shape)}"
            )
        if not (self.weights.isfinite().all() and self.weights.min() >= 0 and self.weights.max() > 0):
            raise DataError("the weights in sampler= must be finite and at least 0, and one must be above 0")

    def __len__(self) -> int:
        return len(self.weights)

    def __iter__(self) -> Iterator[int]:
        bounds = self.weights.cumsum(0)
        draws = torch.rand(len(bounds), dtype=torch.float64) * bounds[-1]
        return iter(torch.searchsorted(bounds, draws, right=True).tolist())


class ByBatches:
    """Gives the indices of a batch sampler one after another."""

    def __init__(self, batches: Iterable[Sequence[Any]], size: int | None) -> None:
        """Every batch must have that `size`, unless it is None."""
        self.batches, self.size = batches, size

    def set_epoch(self, epoch: int) -> None:
        set_epoch(self.batches, epoch)

    def __iter__(self) -> Iterator[Any]:
        for batch in self.batches:
            if self.size not in (None, len(batch)):
                raise DataError(
                    f"the batch_sampler's batches all had {self.size} samples at first, but one has "
                    f"{len(batch)}"
                )
            yield from batch


@dataclasses.dataclass
class Batches:
    """Has a whole batch of a data set as one item, whose index is a list."""

    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, indices: Sequence[Any]) -> list[Any]:
        return [self.dataset[index] for index in indices]


@dataclasses.dataclass
class CollateWhole:
    """Collates a micro-batch whose only item is a whole batch."""

    collate_fn: Callable[[Any], Any]

    def __call__(self, items: list[Any]) -> Any:
        return self.collate_fn(items[0])


class Sampled:
    """Stands for a data set whose epochs a sampler makes. An index is a position in the epoch."""

    def __init__(self, data: Any, sampler: Iterable[Any], generator: torch.Generator | None = None) -> None:
        """A DataLoader draws one number from its `generator` before each epoch."""
        self.data, self.sampler, self.generator = data, sampler, generator
        self.size = len(sampler) if isinstance(sampler, Sized) else in_a_copy(lambda: sum(1 for _ in sampler))
        if self.size == 0:
            raise DataError("the sampler gives no samples")
        self.classes = getattr(data, "classes", None)
        # These are a copy of the sampler and the generator, with the seed and the epoch of its last order.
        self.in_use: tuple[Any, Any] = (None, None)
        self.key, self.order = (-1, -1), np.zeros(0)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, position: int) -> Any:
        return self.data[self.order_in(0, 0).item(position)]

    def digest_of_sampler(self) -> str:
        """Covers the sampler's weights and indices, and not its data set."""
        parts = (part for part in getattr(self.sampler, "__dict__", {}).values() if part is not self.data)
        return data_digest([part for part in parts if isinstance(part, torch.Tensor | np.ndarray | list)])

    def order_in(self, seed: int = 0, epoch: int = 0) -> np.ndarray:
        """Returns the epoch's indices. A sampler may remember its earlier epochs, so it goes through them
        all."""
        if seed != self.key[0] or epoch < self.key[1]:
            datasets = (self.data, *(one for one in objects_in(self.sampler) if isinstance(one, Dataset)))
            self.in_use = copy.deepcopy((self.sampler, self.generator), {id(one): one for one in datasets})
            self.key = (seed, -1)
        while self.key[1] < epoch:
            key, self.key = (
                (seed, self.key[1] + 1),
                (-1, -1),
            )  # After an exception, the next call starts over.
            self.order, self.key = self.draw(*key), key
        return self.order

    def draw(self, seed: int, epoch: int) -> np.ndarray:
        sampler, generator = self.in_use
        # A torch.Generator has a fixed first seed, so it is left to give the order that it gives a
        # DataLoader.
        seed_all(
            [one for one in generators_in(sampler) if not isinstance(one, torch.Generator)],
            seed,
            epoch,
            SAMPLING,
        )
        set_epoch(sampler, epoch)
        if generator is not None:
            torch.empty((), dtype=torch.int64).random_(generator=generator)
        indices = list(itertools.islice(sampler, self.size + 1))
        if len(indices) != self.size:
            count = "more" if len(indices) > self.size else len(indices)
            raise DataError(
                f"the sampler gives {count} samples in epoch {epoch}, but each epoch needs its {self.size}"
            )
        is_numbers = hasattr(indices[0], "__index__") and np.ndim(indices[0]) == 0
        return np.fromiter(indices, np.int64 if is_numbers else object, len(indices))

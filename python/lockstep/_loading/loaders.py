"""Turns the data arguments of a call, which may be DataLoaders, into a Source and settings."""

import copy
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    default_collate,
    default_convert,
)

from lockstep._errors import DataError
from lockstep._loading.forks import in_a_copy
from lockstep._loading.sampling import Batches, ByBatches, ByWeights, CollateWhole, Sampled
from lockstep._loading.source import Source
from lockstep._loading.streams import enter_stream
from lockstep._samples import Collate, check_dataset, is_path, is_stream

MOST_STREAMED_FOR_EVALUATION = 1_000_000
STREAM_SETTINGS = ("streams", "shuffle_buffer")


class Unpacked(NamedTuple):
    """This is what counts of a DataLoader."""

    data: Any
    sampler: Any  # A stream has none.
    batch_size: int
    collate_fn: Collate | None
    drop_last: bool = False


def unpack(loader: DataLoader[Any], collate_fn: Collate | None, trains: bool) -> Unpacked:
    """Batches that a data set makes itself, or whose sizes vary, each become one item."""
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise DataError(
            f"the {type(loader).__name__} has an __iter__ of its own, which would not be called; move what "
            "that does into the data set or the collate_fn"
        )
    own = None if loader.collate_fn in (default_collate, default_convert) else loader.collate_fn
    if own is not None and collate_fn not in (None, own):
        raise DataError("the DataLoader has a collate_fn of its own; leave out collate_fn=")
    data, batches, collate = loader.dataset, loader.batch_sampler, own or collate_fn
    if batches is None:
        return Unpacked(
            data, None if is_stream(data) else loader.sampler, 1, CollateWhole(collate or default_convert)
        )
    if type(batches) is BatchSampler:
        return Unpacked(
            data, None if is_stream(data) else batches.sampler, batches.batch_size, collate, batches.drop_last
        )
    sizes = in_a_copy(lambda: set(map(len, batches)))
    if len(sizes) == 1 or not trains:
        return Unpacked(data, ByBatches(batches, max(sizes) if trains else None), max(sizes), collate)
    return Unpacked(Batches(data), batches, 1, CollateWhole(collate or default_collate))


def covers(sampler: Any, data: Any) -> bool:
    """Returns whether the sampler is one of PyTorch's that give every sample once."""
    if type(sampler) is DistributedSampler:
        return len(sampler.dataset) == len(data)
    if type(sampler) is RandomSampler and sampler.replacement:
        return False
    return type(sampler) in (SequentialSampler, RandomSampler) and len(sampler) == len(data)


def ordered(data: Any, sampler: Any, generator: torch.Generator | None = None) -> tuple[Any, bool]:
    """Returns the data in the sampler's order, and whether the engine is to shuffle it in the sampler's
    place."""
    if isinstance(sampler, DistributedSampler):  # The engine shares the samples out.
        sampler = copy.copy(sampler)
        sampler.rank, sampler.num_replicas = 0, 1
        sampler.num_samples = sampler.total_size = len(sampler.dataset)
    elif covers(sampler, data) and getattr(sampler, "generator", None) is None:
        return data, type(sampler) is RandomSampler
    return Sampled(data, sampler, generator), False


def as_sampler(given: Any, size: int) -> Iterable[Any]:
    if isinstance(given, Sequence | np.ndarray | torch.Tensor) or hasattr(given, "to_numpy"):
        return given if isinstance(given, range) else ByWeights(given, size)
    if isinstance(given, BatchSampler) or not isinstance(given, Iterable) or iter(given) is given:
        raise DataError(
            "sampler= takes a Sampler of indices, or a weight for each sample, and not a "
            f"{type(given).__name__}"
        )
    return given


def batch_settings(loader: Unpacked, given: Mapping[str, Any]) -> dict[str, Any]:
    """A loader's batch is the global batch, unless the settings or a DistributedSampler make it a part of
    that."""
    size, micro, whole = loader.batch_size, given.get("batch_size"), given.get("global_batch_size")
    if isinstance(loader.collate_fn, CollateWhole):
        if micro not in (None, 1):
            raise DataError(
                "the DataLoader's batches can't be cut; global_batch_size says how many of them make a step"
            )
        micro = 1
    if micro is not None and whole is not None and size not in (micro, whole):
        raise DataError(f"the DataLoader's batch size, {size}, is neither batch_size nor global_batch_size")
    if whole is not None or (micro is None and getattr(loader.sampler, "num_replicas", 1) > 1):
        return {"batch_size": size}
    passes = given.get("accumulation_steps") or 1
    return {"global_batch_size": size * passes} | ({"batch_size": size} if passes > 1 else {})


def refuse_what_does_not_apply(data: Any, sampler: Any, settings: Mapping[str, Any]) -> None:
    if not is_stream(data):
        if names := [name for name in STREAM_SETTINGS if settings.get(name)]:
            raise DataError(
                f"{names[0]} is for an IterableDataset, and has no effect on a {type(data).__name__}"
            )
        return
    asked = {
        "sampler": sampler is not None,
        "validation_fraction": settings.get("validation_fraction"),
        "shuffle": settings.get("shuffle") and not settings.get("shuffle_buffer"),
    }
    if names := [name for name, is_asked in asked.items() if is_asked]:
        raise DataError(
            f"{names[0]} needs data with an index; a stream has shuffle_buffer, and may have eval_data"
        )


def training_data(
    given: Any, collate_fn: Collate | None, sampler: Any, settings: Mapping[str, Any]
) -> tuple[Any, Collate | None, dict[str, Any]]:
    """Returns the data set, its collate_fn, and the settings that a DataLoader or a sampler stands for."""
    data, generator, implied = given, None, dict[str, Any]()
    if isinstance(given, DataLoader):
        if sampler is not None:
            raise DataError("a DataLoader has a sampler of its own; leave out sampler=")
        loader = unpack(given, collate_fn, trains=True)
        data, sampler, collate_fn, generator = loader.data, loader.sampler, loader.collate_fn, given.generator
        implied = batch_settings(loader, settings) | ({"drop_last": True} if loader.drop_last else {})
        if is_stream(data):
            implied["streams"] = max(1, given.num_workers)
        elif given.num_workers > 0:
            implied["num_workers"] = given.num_workers
    check_dataset(data, "training")
    refuse_what_does_not_apply(data, sampler, settings)
    if sampler is not None:
        sampler = sampler if isinstance(given, DataLoader) else as_sampler(sampler, len(data))
        data, implied["shuffle"] = ordered(data, sampler, generator)
    if "shuffle" in implied and settings.get("shuffle") not in (None, implied["shuffle"]):
        raise DataError("the sampler or the DataLoader decides the order; leave out shuffle")
    if isinstance(data, Sampled) and settings.get("validation_fraction"):
        raise DataError("a sampler may draw the samples that validation_fraction holds out; pass eval_data")
    return data, collate_fn, implied


def init_of(data: Any) -> Callable[[int], object] | None:
    return data.worker_init_fn if isinstance(data, DataLoader) else None


def all_samples_of(stream: Iterable[Any], init: Callable[[int], object] | None) -> list[Any]:
    enter_stream(stream, init, {"seed": 0, "epoch": 0, "stream": 0, "streams": 1}, seed=0)
    samples = list(itertools.islice(stream, MOST_STREAMED_FOR_EVALUATION + 1))
    if len(samples) > MOST_STREAMED_FOR_EVALUATION:
        raise DataError(
            "a stream to evaluate on is read into memory, and this one has over "
            f"{MOST_STREAMED_FOR_EVALUATION:,} samples; pass a part of it"
        )
    return samples


def evaluation_data(given: Any, collate_fn: Collate | None) -> tuple[Any, Collate | None, dict[str, Any]]:
    """Works like training_data(). The samples of a loader that shuffles them all stay in order."""
    loader = unpack(given, collate_fn, trains=False) if isinstance(given, DataLoader) else None
    data = given if loader is None else loader.data
    if is_stream(data):
        data = in_a_copy(lambda: all_samples_of(data, init_of(given)))
    check_dataset(data, "evaluation")
    if loader is None:
        return data, collate_fn, {}
    if loader.sampler is not None and not covers(loader.sampler, data):
        data = ordered(data, loader.sampler)[0]
    if loader.drop_last and (left_out := len(data) % loader.batch_size):
        data = Sampled(data, range(len(data) - left_out))
    return data, loader.collate_fn, {"eval_batch_size": loader.batch_size}


def source_of(
    train: Any, evaluation: Any, collate_fn: Collate | None, sampler: Any, settings: Mapping[str, Any]
) -> tuple[Source, dict[str, Any]]:
    """Returns the source, and the settings with those that the data implies."""
    given = {name: value for name, value in settings.items() if value is not None}
    splits = [data for data in (train, evaluation) if data is not None]
    if any(map(is_path, splits)):
        if not all(map(is_path, splits)):
            raise DataError("give both splits as data sets, or both as paths")
        if collate_fn is not None or sampler is not None:
            raise DataError("collate_fn and sampler need a Dataset, and not a path")
        return Source(train, evaluation), given

    source, implied = Source(worker_init_fn=init_of(splits[0])), dict[str, Any]()
    if train is not None:
        source.train, source.collate_fn, implied = training_data(train, collate_fn, sampler, given)
    if evaluation is not None:
        # A data set to evaluate on is collated as the training loader's is.
        inherits = not isinstance(evaluation, DataLoader) and not isinstance(source.collate_fn, CollateWhole)
        source.eval, collate, more = evaluation_data(
            evaluation, collate_fn or (source.collate_fn if inherits else None)
        )
        implied |= more
        if train is None:
            source.collate_fn = collate
        elif collate != source.collate_fn:
            source.eval_collate_fn = collate or default_collate
    return source, implied | given

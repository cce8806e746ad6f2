"""Tries an IterableDataset before a run, to learn how it can be cut into streams and resumed."""

import itertools
import logging
from collections.abc import Callable, Iterable
from typing import Any

from lockstep._errors import TrainingError
from lockstep._fields import Message
from lockstep._fingerprints import sample_digest
from lockstep._loading.forks import in_a_copy
from lockstep._loading.generators import generators_in, objects_in
from lockstep._loading.streams import enter_stream, samples_of, state_in, text_of
from lockstep._loading.worker_info import TRIED_SAMPLES, Trial
from lockstep._samples import seed_generators
from lockstep._state_codec import generator_state


def holds_any(data: Any, *classes: str) -> bool:
    return any(type(part).__name__ in classes for part in objects_in(data))


def first_states(data: Any) -> str:
    """Returns the states of the generators that the data holds. Every stream begins each epoch with these, as
    a DataLoader's workers do, in any rank and start. Seeding them apart would break a shuffle that precedes
    the cut."""
    return text_of(list(map(generator_state, generators_in(data))))


def resumes_rightly(data: Any) -> bool:
    """Returns whether a state dict from early in the stream leads to the samples that followed it."""
    if not (hasattr(data, "state_dict") and hasattr(data, "load_state_dict")):
        return False
    # The shuffle buffer of `datasets` is never in its state dict, which a short trial may not show.
    if holds_any(data, "BufferShuffledExamplesIterable"):
        return False

    def next_samples(samples: Iterable[Any]) -> int | None:
        seed_generators()
        taken = list(itertools.islice(samples, TRIED_SAMPLES))
        return sample_digest(taken) if taken else None

    def read() -> tuple[str, int | None]:
        next_samples(samples := samples_of(data))
        return text_of(data.state_dict()), next_samples(samples)

    def resume() -> int | None:
        data.load_state_dict(state_in(state))
        return next_samples(data)

    if not all(map(resumes_rightly, getattr(data, "mixed_sources", ()))):
        return False
    try:
        state, expected = in_a_copy(read)
        return expected in (None, in_a_copy(resume))
    except TrainingError:
        return False


def trials_of(data: Any, init: Callable[[int], object] | None, request: Message) -> tuple[list[Trial], bool]:
    """Reads the first samples of the data set and of its parts, and tries its state dict if the request says
    so. All streams get the same seeds here, so only the worker's id can make them differ."""
    # `datasets` would advise on a number of streams that may not be the run's.
    logging.disable(logging.WARNING)
    info = enter_stream(data, init, request, seed=0)
    has_state = request["tries_state"] and resumes_rightly(data)
    seed_generators()
    info.trials = []
    info.try_out(data)
    return info.trials, has_state

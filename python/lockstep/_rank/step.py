"""Has the Step that a loop of the user's, or a callback of fit, works with."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from lockstep._errors import AgreedError, DataError, TrainingError
from lockstep._metrics import LINE_KEYS, check_names
from lockstep._rank.learner import Learner
from lockstep._rank.loader import MicroBatch
from lockstep._rank.losses import is_number, number_of
from lockstep._rank.update import Function, Update
from lockstep._samples import keeping_generators
from lockstep._trees import flat_bytes, map_tensors, rows_in, tensors_in

if TYPE_CHECKING:
    from lockstep._rank.training import Training

BETWEEN_UPDATES, IN_BATCHES = -1, -2  # In a seed's key, these stand where a micro-batch's number does.


class Batches(Sequence[Any]):
    """These are a rank's micro-batches. A loop over them seeds the generators for each, so that what it
    draws, such as a rollout, is the same on any number of ranks."""

    def __init__(self, step: "Step") -> None:
        self.step = step

    def __len__(self) -> int:
        return len(self.step._batches)

    def __getitem__(self, index: Any) -> Any:
        return [batch.data for batch in self.step._batches][index]

    def __iter__(self) -> Iterator[Any]:
        step = self.step
        step._seedings += 1
        key = (step.number, step._seedings, IN_BATCHES)
        for batch in step._batches:
            step._training.seed(*key, batch.number)
            yield batch.data
        step._training.seed(*key, BETWEEN_UPDATES)


class Step:
    """A Step is one iteration of the loop, on one global batch.

    number: how many steps were finished before this one.
    epoch: the epoch that the batch belongs to, from 0.
    batches: this rank's micro-batches, on its device. A rank may have none.
    member: in a callback of an array, the number of the member that it is called for; otherwise 0.
    values: what the last update has returned.
    """

    def __init__(
        self, training: "Training", number: int, epoch: int, batches: list[MicroBatch], samples: int
    ) -> None:
        self.number, self.epoch, self.member = number, epoch, 0
        self._training, self._batches, self._samples = training, batches, samples
        members = range(training.members)
        self._values = [dict[str, float]() for _ in members]
        self._losses = [dict[str, float]() for _ in members]  # keyed by the names of an update's learners
        self._logged = [dict[str, float]() for _ in members]
        self._evaluations = list[dict[str, float]]()
        self._seedings = self._tokens = 0
        self._has_update = self._has_user_values = self._stops = self._is_updating = False
        training.seed(number, 0, BETWEEN_UPDATES)

    @property
    def batches(self) -> Sequence[Any]:
        return Batches(self)

    @property
    def values(self) -> dict[str, float]:
        return self._values[self.member]

    def update(
        self,
        learner: Learner | Sequence[Learner],
        forward: Callable[[Any], Any],
        *,
        loss: Callable[[Any], Any] | None = None,
        batches: Iterable[Any] | None = None,
    ) -> dict[str, float]:
        """Calls `forward(batch)` for each micro-batch, runs backward, sums over the ranks, and updates.

        `forward` gives a mean over the samples, (sum, count), or a dict of those whose "loss" trains and
        whose other entries are logged. Returns those values for the whole global batch. Several learners
        share one backward. With `loss`, `forward` gives a row for each sample, and `loss(outputs)` gets those
        of the whole global batch, in order. `batches` takes the place of this rank's micro-batches.
        """
        learners: list[Any] = list(learner) if isinstance(learner, list | tuple) else [learner]
        if not learners or any(
            all(one is not known for known in self._training.learners) for one in learners
        ):
            raise TrainingError("update() takes what job.learner() has returned, or a list of those")
        own = self._batches if batches is None else self._in_place_of_batches(list(batches))
        learners, training = list(dict.fromkeys(learners)), self._training
        with contextlib.ExitStack() as checks:
            if (
                training.carried is not None
                and training.process.size > 1
                and self._samples > training.batch_size
            ):
                losses = functools.partial(self._losses_of, learners, own, forward)
                checks.enter_context(training.carried.watching(forward, losses))
            (values,) = self._update(learners, own, [forward], None if loss is None else [loss])
        return values

    def _losses_of(
        self, learners: Sequence[Learner], batches: list[MicroBatch], forward: Function
    ) -> bytes | None:
        """Returns the bits of what forward gives to train on for all micro-batches, or None if it raises."""

        def loss_of(batch: Any) -> Any:
            with contextlib.suppress(Exception):
                result = forward(batch)
                return result.get("loss", result) if isinstance(result, Mapping) else result

        with keeping_generators():
            (results,) = self._survey(learners, batches, [loss_of])
        if any(result is None for result in results):
            return None
        return b"".join(flat_bytes(tensor).cpu().numpy() for tensor in tensors_in(results))

    def _in_place_of_batches(self, batches: list[Any]) -> list[MicroBatch]:
        slices = self._training.local_slices
        if len(slices) > 1 and (not self._batches or len(batches) % len(self._batches) > 0) and batches:
            raise TrainingError("with virtual_ranks, batches= needs as many for each of step.batches")
        each = len(batches) // len(self._batches) if len(slices) > 1 and batches else 0
        return [
            MicroBatch(self._batches[place // each].slice if each else slices[0], 0, rows_in(batch), batch)
            for place, batch in enumerate(batches)
        ]

    def _begin_update(self, learners: Sequence[Learner], batches: list[MicroBatch]) -> Update:
        self._check_is_current()
        if self._is_updating:
            raise TrainingError("update() can't be called from within a forward")
        return Update(self._training, learners, batches, (self.number, self._seedings + 1))

    def _survey(
        self, learners: Sequence[Learner], batches: list[MicroBatch], functions: Sequence[Function]
    ) -> list[list[Any]]:
        """Returns what the functions give for copies of all micro-batches, and leaves no trace."""
        copies = [batch._replace(data=map_tensors(torch.clone, batch.data)) for batch in batches]
        return self._begin_update(learners, copies).survey(functions)

    def _update(
        self,
        learners: Sequence[Learner],
        batches: list[MicroBatch],
        forwards: Sequence[Function],
        losses: Sequence[Function] | None,
    ) -> list[dict[str, float]]:
        update = self._begin_update(learners, batches)
        self._is_updating, self._seedings = True, self._seedings + 1
        try:
            self._values = update.run(forwards, losses)
        finally:
            self._is_updating = False
        self._has_update = True
        if self._training.counts_tokens and not self._tokens:  # Later updates see the same tokens again.
            self._count_tokens(update.labels)
        for member, values in enumerate(self._values):
            self._losses[member]["_".join(learner.name for learner in learners)] = values["loss"]
            self._note(member, {name: value for name, value in values.items() if name != "loss"})
        self._training.seed(self.number, self._seedings, BETWEEN_UPDATES)
        return self._values

    def _count_tokens(self, labels: float | None) -> None:
        taken = self._training.engine.tokens_taken()
        if labels is None and taken == 0:
            raise AgreedError(
                "train_tokens counts the labels of a cross-entropy or of (sum, count), but the loss has "
                "neither"
            )
        self._tokens = round(labels or 0)
        for logged in self._logged:
            logged["tokens"] = taken + self._tokens

    def _note(self, member: int, values: dict[str, float]) -> None:
        if taken := [name for name in LINE_KEYS if name in values]:
            raise DataError(f"{taken[0]!r} is logged already; choose another name")
        self._logged[member] |= values

    def log(self, **values: Any) -> None:
        """Adds numbers to this step's line of metrics.jsonl, and to TensorBoard. Rank 0's are the ones
        kept."""
        self._check_is_current()
        check_names(values)
        if odd := [name for name, value in values.items() if not is_number(value)]:
            raise DataError(f"log() takes numbers, but {odd[0]} is a {type(values[odd[0]]).__name__}")
        self._note(self.member, {name: number_of(value) for name, value in values.items()})
        self._has_user_values = True

    def stop(self) -> None:
        """Makes this step the run's last. One rank's call is enough."""
        self._check_is_current()
        self._stops = True

    def _check_is_current(self) -> None:
        if self._training.step is not self:
            raise TrainingError(f"step {self.number} has ended")

    def _lines(self) -> list[list[tuple[str, float]]]:
        """Returns each member's values for the log, whose loss is the sum of the learners' last ones."""
        lines = []
        for member, losses in enumerate(self._losses):
            line = {"loss": float(sum(value for value in losses.values()))}
            if len(self._training.learners) > 1:
                line |= {f"{name}_loss": value for name, value in losses.items()}
            if member in self._training.rates:
                line["lr"] = self._training.rates[member]
            lines.append(list((line | self._logged[member]).items()))
        return lines

"""Runs one update: forward and backward on this rank's micro-batches, the sum over the ranks, and the
optimizer."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from lockstep._errors import DataError
from lockstep._rank.learner import Learner
from lockstep._rank.loader import MicroBatch
from lockstep._rank.losses import (
    LabelCounter,
    Sums,
    WholeLoss,
    added,
    joined,
    loss_in,
    means_of,
    sums_of,
    terms_of,
)
from lockstep._rank.process import packed, unpacked
from lockstep._rank.replica import Changes, Moment
from lockstep._rank.sweep import Sweep, Visit
from lockstep._state import Slot
from lockstep._trees import map_tensors, moved

if TYPE_CHECKING:
    from lockstep._rank.training import Training

# A start's first updates look for writes through `.data`, which takes a pass over all tensors.
THOROUGH_UPDATES = 2

Function = Callable[[Any], Any]  # Each member of an array has a function of its own.


class Outcome(NamedTuple):
    """An Outcome is what one micro-batch has added to one member's loss."""

    sums: Sums
    rows: int
    # These count the labels of cross-entropies that are only part of the loss.
    inner_counts: list[float] | None
    labels: float | None = None  # This is None if the loss counts no labels.


def chained(forward: Function, loss: Function) -> Function:
    return lambda batch: loss(forward(batch))


def labels_per_row(outcomes: Sequence[Outcome]) -> list[float]:
    """Returns each inner cross-entropy's labels per row, or nothing if weighting by rows was right
    already."""
    counts = [outcome.inner_counts or [] for outcome in outcomes]
    if len(set(map(len, counts))) > 1:
        return []
    rows = sum(outcome.rows for outcome in outcomes)
    averages = [math.fsum(of_call) / rows for of_call in zip(*counts, strict=True)]
    is_even = all(
        math.isclose(count, outcome.rows * average, rel_tol=1e-12)
        for outcome, of_batch in zip(outcomes, counts, strict=True)
        for count, average in zip(of_batch, averages, strict=True)
    )
    return [] if is_even else averages


class Update:
    def __init__(
        self,
        training: "Training",
        learners: Sequence[Learner],
        batches: list[MicroBatch],
        key: tuple[int, int],
    ) -> None:
        """`key` has the numbers of the step and of the update within it. Collective."""
        self.training, self.learners, self.key = training, learners, key
        self.process, self.replica, self.engine = training.process, training.replica, training.process.engine
        self.indices = [learner.index for learner in learners]
        self.members = range(len(learners[0].members))
        self.name = f"step.update({', '.join(learner.name for learner in learners)})"
        self.is_thorough = training.updates < THOROUGH_UPDATES

        changes = self.replica.changes_outside_updates(self.is_thorough)
        arrivals = self.process.meet(
            self.name, (len(batches), sum(batch.rows for batch in batches), tuple(changes))
        )
        counts, rows, all_changes = zip(*arrivals, strict=True)
        self.replica.follow(0, [Changes(*one) for one in all_changes])
        self.count, self.rows, first = sum(counts), sum(rows), sum(counts[: self.process.rank])
        self.batches = [batch._replace(number=first + place) for place, batch in enumerate(batches)]
        self.working = [rank for rank, count in enumerate(counts) if count > 0]
        self.labels: float | None = None  # The loss has counted so many labels in the global batch.
        self.collectives, self.sweeps = self.process.collectives, 0
        self.changed = frozenset[Slot]()  # The last sweep has changed these, on any rank.
        # A model may write to its inputs, which a second sweep or another member needs as they were.
        may_repeat = self.count > 1 or len(self.members) > 1
        self.originals = [map_tensors(torch.clone, batch.data) for batch in batches] if may_repeat else []
        # The replica has the state of a kept module.
        holders = [kept for kept in training.kept if not isinstance(kept.holder, torch.nn.Module)]
        self.kept = [(kept, kept.copy(training.step_seconds)) for kept in holders if self.count > 1]

    def undo(self, start: Moment) -> None:
        """Takes back what a sweep has changed, so that the next one does not change it twice."""
        self.replica.go_back_to(start)
        for kept, copy in self.kept:
            if copy is not None:
                kept.go_back_to(copy)

    def run(
        self, forwards: Sequence[Function], losses: Sequence[Function] | None = None
    ) -> list[dict[str, float]]:
        """Updates the learners, and returns each member's values for the global batch."""
        self.training.updates += 1
        values, statuses = self.sum_and_check(forwards, losses)
        for learner, of_learner in zip(self.learners, statuses, strict=True):
            for member, optimizer in enumerate(learner.optimizers):
                if of_learner[member].apply:
                    self.training.rates[member] = optimizer.rate()
                    optimizer.step(self.closure(learner, member, (values, statuses), forwards, losses))
        return values

    def closure(
        self, learner: Learner, member: int, first: Any, *functions: Any
    ) -> Callable[[], torch.Tensor]:
        """Gives a torch.optim optimizer its gradients. The result computes them anew from its second call
        on."""
        results = [first]

        def expose(values: list[dict[str, float]], statuses: list[list[Any]]) -> torch.Tensor:
            factor = statuses[self.learners.index(learner)][member].gradient_factor
            learner.optimizers[member].set_gradients(
                self.engine.summed_gradients(learner.index, member), factor
            )
            return torch.tensor(values[member]["loss"], dtype=torch.float64)

        loss = expose(*first)
        return lambda: loss if results and results.pop() else expose(*self.sum_and_check(*functions))

    def sum_and_check(self, forwards: Sequence[Function], losses: Sequence[Function] | None) -> Any:
        with torch.enable_grad():
            if losses is None:
                results, divisor = self.sum_means(forwards)
            elif self.count == 1:
                results, divisor = self.sum_means(list(map(chained, forwards, losses)))
            else:
                results, divisor = self.sum_whole_batch(forwards, losses)
        for learner in self.learners:
            learner.refuse_thawed()

        labels = [outcomes[0].labels for _, outcomes in results if outcomes[0].labels is not None]
        self.labels = sum(labels) if labels else None
        by_slice = [[list[Sums]() for _ in self.members] for _ in range(self.training.slices)]
        for index, outcomes in results:
            for of_member, outcome in zip(by_slice[index], outcomes, strict=True):
                of_member.append(outcome.sums)
        slices = [[added(parts) for parts in of_slice] for of_slice in by_slice]
        totals = [added(of_slice[member] for of_slice in slices) for member in self.members]
        counts = [total.get("loss", (0, 0))[1] for total in totals]
        table = [
            [sums.get("loss", (0,))[0] / (count or 1) for sums, count in zip(of_slice, counts, strict=True)]
            for of_slice in slices
        ]
        factors = [0 if count == 0 else (divisor or count) / count for count in counts]
        statuses = self.engine.update(self.indices, table, factors)
        return [{"loss": math.nan} | means_of(total) for total in totals], statuses

    def backward(self, loss: Any, member: int, is_last: bool) -> None:
        if not isinstance(loss, torch.Tensor):
            raise DataError(f"the loss must be a tensor, and not a {type(loss).__name__}")
        if not loss.requires_grad and self.count == 1 and self.is_thorough:
            raise DataError(
                "the loss does not depend on any parameter that is trained; see their requires_grad"
            )
        # A bucket must not come between the user's collectives, or those of another learner.
        overlaps = is_last and len(self.indices) == 1 and self.process.collectives == self.collectives
        self.engine.backward(self.indices[0], loss.reshape(()) if loss.dim() else loss, member, overlaps)

    def sum_means(self, forwards: Sequence[Function]) -> tuple[list[tuple[int, list[Outcome]]], int | None]:
        """Returns the outcomes, and what backward has divided by if that was not the loss's own count.

        A count is known only once all micro-batches have run, so backward divides by the rows, and the sums
        are corrected afterwards. That is impossible for a cross-entropy within a larger loss, which takes two
        passes if its labels are uneven.
        """
        divisor = None if self.count == 1 else self.rows
        is_counted = self.count > 1 or self.training.counts_labels or self.training.counts_tokens
        expected: list[list[float]] = [[] for _ in self.members]

        def visit(batch: MicroBatch, member: int, is_last: bool) -> Outcome:
            counter = LabelCounter(expected[member], batch.rows)
            with self.training.autocast(), counter if is_counted else contextlib.nullcontext():
                result = forwards[member](batch.data)
            self.replica.state.exposed |= counter.exposed
            terms = terms_of(result, batch.rows, counter)
            loss = loss_in(terms)
            if learns:
                self.backward(loss.share(divisor or loss.count or 1), member, is_last)
            is_inner = not loss.is_sum and counter.count_of(loss.value) is None
            inner_counts = counter.inner_counts(batch.rows) if is_inner else None
            labels = next((call.count for call in counter.calls), None) if is_inner else loss.count
            return Outcome(sums_of(terms), batch.rows, inner_counts, labels)

        start, learns = self.replica.now(), self.name not in self.training.counts_first
        results = self.sweep(visit, learns)
        expected = [labels_per_row([outcomes[member] for _, outcomes in results]) for member in self.members]
        (self.training.counts_first.add if any(expected) else self.training.counts_first.discard)(self.name)
        if any(expected) or not learns:
            self.undo(start)
            results = self.sweep(visit, learns := True)
        return results, divisor

    def survey(self, functions: Sequence[Function]) -> list[list[Any]]:
        """Returns each member's results for all micro-batches in order, and leaves the modules as they
        were."""

        def visit(batch: MicroBatch, member: int, is_last: bool) -> bytearray:
            with self.training.autocast():
                return packed(map_tensors(torch.Tensor.detach, functions[member](batch.data)))

        start = self.replica.now()
        results = self.sweep(visit, learns=False)
        self.undo(start)
        return [
            [moved(unpacked(parts[member]), self.process.device) for _, parts in results]
            for member in self.members
        ]

    def whole_loss(self, member: int, loss: Function, parts: Sequence[Any]) -> WholeLoss:
        trained = [weights[member] for learner in self.learners for _, weights in learner.trained]
        self.training.seed(*self.key, self.count)
        with self.training.autocast():
            outputs = joined(parts)
            terms = terms_of(loss(outputs), self.rows)
        return WholeLoss(terms, outputs, parts, trained)

    def sum_whole_batch(
        self, forwards: Sequence[Function], losses: Sequence[Function]
    ) -> tuple[list[tuple[int, list[Outcome]]], int | None]:
        """Every rank computes the loss from all outputs. Each micro-batch then runs again, from the same
        seed, and takes its rows of the loss's gradient."""
        parts = self.survey(forwards)
        if self.changed and self.training.loss_reads_any(self.changed, losses):
            return self.sum_means(list(map(chained, forwards, losses)))
        start = self.replica.now()
        try:
            wholes = [self.whole_loss(member, losses[member], parts[member]) for member in self.members]
        except Exception as error:  # Every rank has the same outputs, and so the same error.
            self.training.give_up_whole_batch(error)
            self.undo(start)
            return self.sum_means(list(map(chained, forwards, losses)))
        self.replica.take_changes()

        def visit(batch: MicroBatch, member: int, is_last: bool) -> Outcome:
            with self.training.autocast():
                outputs = forwards[member](batch.data)
            self.backward(wholes[member].surrogate(outputs, batch.number), member, is_last)
            return Outcome(wholes[member].sums if batch.number == 0 else {}, batch.rows, None)

        return self.sweep(visit, learns=True), None

    def sweep(self, visit: Visit, learns: bool) -> list[tuple[int, list[Any]]]:
        """Visits all micro-batches, and leaves the modules' state as one process would after all in order.

        The ranks work in parallel while forward changes no state, and otherwise take turns. If forward
        changes some unexpectedly, the sweep is undone and repeated in turns. Collective.
        """
        start, training = self.replica.now(), self.training
        needs_turns = self.name in training.takes_turns
        tries_turns = len(self.working) > 1 and (self.is_thorough or needs_turns)
        self.sweeps += 1
        local = Sweep(self, visit, learns)
        in_turns = tries_turns and local.take_turns(needs_turns)
        reports = local.finish(overlaps=not self.is_thorough)

        self.changed = frozenset().union(*(report.changes.slots for report in reports))
        changers = [rank for rank, report in enumerate(reports) if report.changes.slots]
        is_stale = (
            bool(changers) and changers[0] != self.working[-1] and not any(r.has_collectives for r in reports)
        )
        if is_stale:
            training.take_turns_for(
                self.name, reports[changers[0]].changes.slots, is_lasting=not self.is_thorough
            )
        else:
            training.takes_turns.discard(self.name)
        if is_stale and not in_turns:
            self.undo(start)
            return self.sweep(visit, learns)
        if changers and not in_turns:
            self.replica.follow(changers[0], [report.changes for report in reports])
        local.merge_statistics(any(report.has_statistics for report in reports))
        return [result for report in reports for result in report.results]

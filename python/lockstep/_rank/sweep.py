"""Takes a rank through its micro-batches once, beside the other ranks or in turn with them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from lockstep._rank.loader import MicroBatch
from lockstep._rank.replica import Changes
from lockstep._state import Slot
from lockstep._trees import map_tensors

if TYPE_CHECKING:
    from lockstep._rank.update import Update

# A visit gets a micro-batch, a member, and whether its gradients may leave at once.
Visit = Callable[[MicroBatch, int, bool], Any]


class Report(NamedTuple):
    """A rank sends its Report to the others when it has been through its micro-batches."""

    results: list[tuple[int, list[Any]]]  # Each micro-batch has its slice, and a result for each member.
    changes: Changes
    has_statistics: bool
    has_collectives: bool


class Sweep:
    """A Sweep is one rank's part of one pass over a global batch."""

    def __init__(self, update: "Update", visit: Visit, learns: bool) -> None:
        self.update, self.visit, self.learns = update, visit, learns
        self.training, self.process, self.replica = update.training, update.process, update.replica
        self.collectives = self.process.collectives
        self.results: list[tuple[int, list[Any]]] | None = None
        self.changes: set[Slot] = set()
        self.statistics: dict[int, torch.Tensor] = {}  # keyed by slice

    def has_collectives(self) -> bool:
        return self.process.collectives != self.collectives

    def run(self, overlaps: bool) -> None:
        """Computes this rank's micro-batches. The last slice is left open, since its end sends gradients."""
        update, training, statistics = self.update, self.training, self.replica.statistics
        weights, self.results = self.replica.mark_weights(update.is_thorough), []
        for index in training.local_slices:
            if self.learns:
                update.engine.begin_slice(update.indices)
            batches = [batch for batch in update.batches if batch.slice == index]
            for batch in batches:
                is_last = overlaps and batch is batches[-1]
                self.results.append(
                    (index, [self.visit_member(batch, member, is_last) for member in update.members])
                )
            if statistics.take_motion():
                self.statistics[index] = statistics.end_slice() if training.slices > 1 else statistics.read()
            if self.learns and index != training.local_slices[-1]:
                update.engine.end_slice(update.indices, index)
        self.changes = self.replica.take_changes(update.is_thorough, weights)

    def visit_member(self, batch: MicroBatch, member: int, is_last: bool) -> Any:
        self.training.seed(*self.update.key, batch.number)
        if self.update.originals and (member > 0 or self.update.sweeps > 1):
            original = self.update.originals[batch.number - self.update.batches[0].number]
            batch = batch._replace(data=map_tensors(torch.clone, original))
        return self.visit(batch, member, is_last)

    def take_turns(self, is_needed: bool) -> bool:
        """Has each rank compute after the one before, from its state, and returns whether all have.

        The rest are left to compute together if the user's code makes a collective call. They also are if the
        first rank changes nothing, unless an earlier sweep has shown that taking turns `is_needed`.
        """
        for rank in self.update.working:
            message = None
            if rank == self.process.rank:
                self.run(overlaps=False)
                if self.has_collectives():
                    return False
                message = self.replica.pack(self.changes) if self.changes else None
            messages = self.process.meet_unless_needed(
                f"the turn of rank {rank} in {self.update.name}", message
            )
            if messages is None or not (is_needed := is_needed or messages[rank] is not None):
                return False
            if rank != self.process.rank and messages[rank] is not None:
                self.replica.unpack(messages[rank])
        return True

    def finish(self, overlaps: bool) -> list[Report]:
        """Computes, unless this rank has had its turn, and completes the gradients' sums. Collective."""
        update = self.update
        if self.results is None:
            self.run(overlaps and not self.training.has_collectives)
        assert self.results is not None
        report = Report(
            self.results, self.replica.summary_of(self.changes), bool(self.statistics), self.has_collectives()
        )
        reports = self.process.meet_after_work(f"the end of {update.name}", report)
        self.training.has_collectives |= any(report.has_collectives for report in reports)
        if self.learns:
            update.engine.end_slice(update.indices, self.training.local_slices[-1])
            update.engine.finish_sums(update.indices)
        return reports

    def merge_statistics(self, have_moved: bool) -> None:
        if self.training.slices > 1 and have_moved:
            self.replica.statistics.merge(self.process, self.statistics, self.training.slices)
        elif have_moved:
            self.replica.statistics.values = self.statistics[0]

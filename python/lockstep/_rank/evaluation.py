"""Evaluates a data set on all ranks, to the result of one process."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from lockstep._rank.loader import Loader, MicroBatch, deal
from lockstep._rank.process import Process
from lockstep._rank.replica import Replica
from lockstep._samples import keeping_generators


@contextlib.contextmanager
def in_evaluation_mode(modules: Iterable[nn.Module]) -> Iterator[None]:
    roots = list(modules)
    modes = [(part, part.training) for root in roots for part in root.modules()]
    was_training = [root for root in roots if root.training]
    try:
        for root in roots:
            root.eval()
        yield
    finally:
        for root in was_training:
            root.train()  # A module's own train() may do more than set the mode.
        for part, mode in modes:
            part.training = mode


def evaluate(
    process: Process,
    replica: Replica,
    modules: Iterable[nn.Module],
    loader: Loader,
    ids: torch.Tensor,
    batch_size: int,
    compute: Callable[[MicroBatch], Any],
    is_stopped: Callable[[], bool] = lambda: False,
) -> list[Any] | None:
    """Returns what `compute` gives for this rank's micro-batches, or None if any rank `is_stopped`. The
    ranks' shares follow each other. Collective.

    If evaluation changes the modules' state, that would depend on the shares. Rank 0 then takes all.
    """
    modules = list(modules)
    process.engine.enter("evaluation")
    replica.follow(0, process.meet("an evaluation", replica.changes_outside_updates()))
    start = replica.now()
    for ranks in (process.size, 1):
        batches = deal(ids, batch_size, ranks, range(process.rank, min(process.rank + 1, ranks)))
        results, collectives = [], process.collectives
        with keeping_generators(), in_evaluation_mode(modules), torch.no_grad():
            for (batch,) in loader.load((0, [batch]) for batch in batches):
                if is_stopped():
                    break
                process.seed(batch.number)
                results.append(compute(batch))
        report = (
            len(results) < len(batches),
            process.collectives != collectives,
            replica.changes_outside_updates(),
        )
        stops, have_collectives, changes = zip(
            *process.meet_after_work("the end of an evaluation", report), strict=True
        )
        if any(stops):
            replica.go_back_to(start)
            return None
        if ranks == 1 or any(have_collectives) or not any(one.slots or one.has_statistics for one in changes):
            break
        replica.go_back_to(start)
    replica.follow(0, changes)
    return results
